//! Range coding of integer vectors of equal length, such as the factors of a low-rank matrix.
//!
//! Each integer is predicted from its neighbors, which helps where positions are pixels or time steps. The
//! prediction's error is coded under its expected magnitude: the vector's mean, times the relative magnitude
//! that earlier vectors had at this position. The model uses only IEEE basic operations, so every processor
//! derives the same probabilities.

use nalgebra::{Matrix3, Vector3};

use super::range_coder::{BitCoder, Probability};
use crate::linalg::dot;
use crate::simd::vectorized;
use crate::{Error, Result};

pub const MAX_MAGNITUDE: i32 = 1 << 20;

/// Magnitudes are classified in half octaves, from 2^MIN_EXPONENT up.
pub(super) const MIN_EXPONENT: i32 = -5;
pub(super) const MAX_CLASS: usize = 50;
const MAGNITUDE_CLASS_BITS: u32 = 6;
/// From this class on, which starts at 2, each further octave adds one raw low bit to an error.
const RAW_BITS_CLASS: usize = 2 * (1 - MIN_EXPONENT) as usize;
pub(super) const CONTEXT_COUNT: usize = RAW_BITS_CLASS + 8;
/// The unary code of an error's high part doubles its bucket size after this many steps.
const LINEAR_STEP_COUNT: usize = 6;
/// The number of average vectors that the relative magnitude of a position starts from.
pub(super) const ACTIVITY_PRIOR: f32 = 3.0;

const LAG_BITS: u32 = 7;
const COEFFICIENT_BITS: u32 = 6;
/// Predictions and coefficients are in units of 2^-FRACTION_BITS.
const FRACTION_BITS: u32 = 4;

/// Predicts an integer from those at distances 1, `lag` and `lag + 1` before it.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Predictor {
    lag: usize,
    coefficients: [i32; 3],
}

impl Predictor {
    /// Fits a predictor to the vectors of length `len` in `integers`, or returns zero coefficients if it
    /// would save less than it costs.
    pub fn fit(integers: &[i32], len: usize) -> Self {
        if len < 32 {
            return Self::default();
        }
        let sample_len = integers.len().min(4096);
        let mut values: Vec<_> = integers[..sample_len].iter().map(|&integer| integer as f32).collect();
        for vector in values.chunks_mut(len) {
            let scale = dot(vector, vector).max(1.0).sqrt().recip();
            vector.iter_mut().for_each(|value| *value *= scale);
        }
        let lag_count = (1 << LAG_BITS).min(len / 2);
        let mut correlations = vec![0.0; lag_count + 1];
        vectorized!(_ => for (lag, correlation) in correlations.iter_mut().enumerate() {
            *correlation = dot(&values[lag..], &values);
        });
        let solve = |lag: usize| {
            let lags = [1, lag, lag + 1];
            let covariance = Matrix3::from_fn(|row, column| correlations[lags[row].abs_diff(lags[column])]);
            let targets = Vector3::from(lags.map(|lag| correlations[lag]));
            let coefficients = covariance.try_inverse()? * targets;
            Some((coefficients.dot(&targets) / correlations[0], lag, coefficients))
        };
        match (2..lag_count).filter_map(solve).max_by(|a, b| a.0.total_cmp(&b.0)) {
            // The explained fraction of the variance must exceed what chance gives.
            Some((explained, lag, coefficients)) if explained > 0.03 + 40.0 / sample_len as f32 => {
                let limit = 1 << (COEFFICIENT_BITS - 1);
                let quantize = |value: f32| (value * (1 << FRACTION_BITS) as f32).round() as i32;
                let coefficients = coefficients.map(|value| quantize(value).clamp(-limit, limit - 1)).into();
                Self { lag, coefficients }
            }
            _ => Self::default(),
        }
    }

    /// Codes the predictor with `code_bits(bit_count, value)`.
    pub fn code(self, mut code_bits: impl FnMut(u32, u32) -> u32) -> Self {
        if code_bits(1, u32::from(self != Self::default())) == 0 {
            return Self::default();
        }
        let lag = code_bits(LAG_BITS, self.lag as u32) as usize;
        let bias = 1 << (COEFFICIENT_BITS - 1);
        let code_coefficient = |value| code_bits(COEFFICIENT_BITS, (value + bias) as u32) as i32 - bias;
        Self { lag, coefficients: self.coefficients.map(code_coefficient) }
    }

    /// Returns the integer that is predicted to follow `earlier`, and the prediction's signed fraction.
    #[inline(always)]
    pub fn predict(self, earlier: &[i32]) -> (i32, i32) {
        self.predict_after(earlier.last().copied().unwrap_or(0), earlier)
    }

    /// Like [`Self::predict`], for a caller that holds the `last` of `earlier` in a register.
    #[inline(always)]
    pub fn predict_after(self, last: i32, earlier: &[i32]) -> (i32, i32) {
        let get = |distance: usize| earlier.get(earlier.len().wrapping_sub(distance)).copied().unwrap_or(0);
        let [a, b, c] = self.coefficients;
        let sum = b * get(self.lag) + c * get(self.lag + 1) + a * last;
        let rounded = (sum + (1 << (FRACTION_BITS - 1))) >> FRACTION_BITS;
        (rounded, sum - (rounded << FRACTION_BITS))
    }
}

/// Fails if the magnitude of `integer` exceeds [`MAX_MAGNITUDE`].
#[inline(always)]
pub(super) fn check_magnitude(integer: i32) -> Result<()> {
    if integer.abs() <= MAX_MAGNITUDE {
        Ok(())
    } else {
        Err(Error::Corrupted("a quantized value is out of range"))
    }
}

/// Returns the half octave of `magnitude`.
#[inline(always)]
pub(super) fn classify_magnitude(magnitude: f32) -> usize {
    ((magnitude.to_bits() >> 22) as i32 - 2 * (127 + MIN_EXPONENT)).clamp(0, MAX_CLASS as i32) as usize
}

/// Returns the class of the mean magnitude of `errors`.
#[inline(always)]
pub(super) fn classify_mean_magnitude(errors: impl ExactSizeIterator<Item = i32>) -> usize {
    let count = errors.len();
    classify_magnitude(errors.map(|error| u64::from(error.unsigned_abs())).sum::<u64>() as f32 / count as f32)
}

/// Returns the middle of the magnitudes in `class`.
pub(super) const fn get_class_magnitude(class: usize) -> f32 {
    f32::from_bits((class as u32 + 2 * (127 + MIN_EXPONENT) as u32) << 22 | 1 << 21)
}

/// Returns the number of raw low bits of an error in `class`.
#[inline(always)]
pub(super) const fn count_raw_bits(class: usize) -> u32 {
    class.saturating_sub(RAW_BITS_CLASS) as u32 / 2
}

/// Returns the context of an error in `class`. The largest classes differ only in their raw bits.
#[inline(always)]
pub(super) fn get_context_index(class: usize) -> usize {
    class.min(CONTEXT_COUNT - 2 + class % 2)
}

/// The probabilities for errors of one expected magnitude. `is_nonzero` and `is_toward_fraction` have one
/// for each size of the prediction's fraction.
#[derive(Clone, Copy)]
struct Context {
    is_nonzero: [Probability; 3],
    is_toward_fraction: [Probability; 3],
    is_larger: [Probability; LINEAR_STEP_COUNT],
}

impl Context {
    /// Returns probabilities near those of a Gaussian error whose mean magnitude is in `class`.
    fn new(class: usize) -> Self {
        let magnitude = get_class_magnitude(class);
        let high_part = magnitude / (1 << count_raw_bits(class)) as f32;
        let is_larger = high_part * high_part / (high_part * high_part + 2.5);
        Self {
            is_nonzero: [Probability::new(magnitude / (0.35 + (magnitude * magnitude + 0.4).sqrt())); 3],
            is_toward_fraction: [Probability::EVEN; 3],
            is_larger: [Probability::new(is_larger.max(0.05)); LINEAR_STEP_COUNT],
        }
    }

    /// Codes the `error` of a prediction with this `fraction`. The result is meaningless, but bounded, if
    /// the input is corrupted.
    #[inline(always)]
    fn code_error(
        &mut self,
        coder: &mut impl BitCoder,
        raw_bit_count: u32,
        fraction: i32,
        error: i32,
    ) -> i32 {
        let fraction_class = fraction.unsigned_abs() as usize / 3;
        if !coder.code(&mut self.is_nonzero[fraction_class], error != 0) {
            return 0;
        }
        let is_toward =
            coder.code(&mut self.is_toward_fraction[fraction_class], (error < 0) == (fraction < 0));
        let (mut lower_bound, mut bit_count, mut step) = (1, raw_bit_count, 0);
        while bit_count < 25
            && coder.code(
                &mut self.is_larger[step.min(LINEAR_STEP_COUNT - 1)],
                error.unsigned_abs() >= lower_bound + (1 << bit_count),
            )
        {
            lower_bound += 1 << bit_count;
            step += 1;
            bit_count += u32::from(step >= LINEAR_STEP_COUNT);
        }
        let magnitude =
            lower_bound + coder.code_uniform(bit_count, error.unsigned_abs().wrapping_sub(lower_bound));
        std::hint::select_unpredictable(is_toward == (fraction < 0), -(magnitude as i32), magnitude as i32)
    }
}

/// Encodes `integers`, or decodes into them if they are zero, as consecutive vectors of length `len`.
///
/// # Errors
///
/// Fails if a magnitude exceeds [`MAX_MAGNITUDE`].
pub fn code_vectors<Coder: BitCoder>(coder: &mut Coder, integers: &mut [i32], len: usize) -> Result<()> {
    let predictor = if Coder::IS_ENCODER { Predictor::fit(integers, len) } else { Predictor::default() };
    let predictor = predictor.code(|bit_count, value| coder.code_uniform(bit_count, value));
    let mut contexts: [Context; CONTEXT_COUNT] = std::array::from_fn(Context::new);
    let mut activities = vec![ACTIVITY_PRIOR; len];
    for (vector_index, vector) in integers.chunks_mut(len).enumerate() {
        let errors = (0..len).map(|index| vector[index] - predictor.predict(&vector[..index]).0);
        let mean_class = if Coder::IS_ENCODER { classify_mean_magnitude(errors) } else { 0 };
        let mean = get_class_magnitude(coder.code_uniform(MAGNITUDE_CLASS_BITS, mean_class as u32) as usize);
        let (activity_to_magnitude, inverse_mean) =
            (mean / (ACTIVITY_PRIOR + vector_index as f32), mean.recip());
        for (index, activity) in activities.iter_mut().enumerate() {
            let (prediction, fraction) = predictor.predict(&vector[..index]);
            let class = classify_magnitude(*activity * activity_to_magnitude);
            let context = &mut contexts[get_context_index(class)];
            let error =
                context.code_error(coder, count_raw_bits(class), fraction, vector[index] - prediction);
            vector[index] = prediction + error;
            check_magnitude(vector[index])?;
            *activity += error.abs() as f32 * inverse_mean;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::super::range_coder::{Decoder, Encoder};
    use super::*;

    fn encode_and_verify(integers: &[i32], len: usize) -> usize {
        let mut encoder = Encoder::new();
        code_vectors(&mut encoder, &mut integers.to_vec(), len).unwrap();
        let bytes = encoder.finish();
        let mut decoded = vec![0; integers.len()];
        code_vectors(&mut Decoder::new(&bytes), &mut decoded, len).unwrap();
        assert_eq!(decoded, integers);
        bytes.len()
    }

    fn make_noise(count: usize, bound: i32) -> Vec<i32> {
        let hash = |index: usize| {
            u32::from_le_bytes(*blake3::hash(&index.to_le_bytes()).as_bytes().first_chunk().unwrap())
        };
        (0..count).map(|index| (hash(index) % (2 * bound as u32 + 1)) as i32 - bound).collect()
    }

    #[test]
    fn round_trip_at_every_magnitude() {
        for bound in [0, 1, 3, 40, 5000, MAX_MAGNITUDE] {
            for (count, len) in [(1, 1), (90, 3), (3000, 500)] {
                let mut integers = make_noise(count, bound);
                let entropy_bytes = count as f64 * f64::from(2 * bound + 1).log2() / 8.0;
                assert!(
                    count < 3000 || (encode_and_verify(&integers, len) as f64) < 1.15 * entropy_bytes + 30.0
                );
                integers[count / 2] = -MAX_MAGNITUDE;
                encode_and_verify(&integers, len);
            }
        }
    }

    #[test]
    fn periodic_vectors_are_predicted() {
        let noise = make_noise(3000, 40);
        let periodic: Vec<_> = (0..3000).map(|index| noise[index % 28]).collect();
        assert!(2 * encode_and_verify(&periodic, 1000) < encode_and_verify(&noise, 1000));
    }

    #[test]
    fn arbitrary_bytes_do_not_panic() {
        for seed in 0..2000u32 {
            let mut integers = [0; 200];
            let bytes = blake3::hash(&seed.to_le_bytes());
            if code_vectors(&mut Decoder::new(bytes.as_bytes()), &mut integers, 50).is_ok() {
                assert!(integers.iter().all(|integer| integer.abs() <= MAX_MAGNITUDE));
            }
        }
    }
}
