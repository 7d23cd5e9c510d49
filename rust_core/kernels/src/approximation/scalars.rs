//! A tensor as multiples of one step, and the quantizer that low-rank factors also use.

use half::bf16;

use crate::codec::sparse_integers::{self, SparseVector};
use crate::codec::vectors::{VectorCoding, decode_vectors, encode_vectors};
use crate::codec::wire::{Reader, write_length_prefixed};
use crate::layout::SEGMENT_LEN;
use crate::linalg::dot;
use crate::simd::{LANES, vectorized};
use crate::{Error, Result};

/// A longer tensor is coded as sparse lists, which are faster, but have a table in each segment.
const MAX_RANGE_CODED_LEN: usize = 4096;
/// A tensor of this many values keeps its segments encoded, since a decoded non-zero takes eight bytes.
const MIN_ENCODED_LEN: usize = 1 << 20;
/// A magnitude is rounded up from this fraction on. Above one half, more values become zero, which saves
/// more bits than a coarser step with the same error would.
const ROUNDING_THRESHOLD: f32 = 0.6;
/// The number of values from which the error and the size of a step are estimated.
const SAMPLE_LEN: usize = 4096;

/// Returns `value` rounded to an integer, with a dead zone.
#[inline(always)]
fn round_with_dead_zone(value: f32) -> f32 {
    (value.abs() + (1.0 - ROUNDING_THRESHOLD)).floor().copysign(value)
}

/// Rounds values to multiples of a step, and fits the factor that restores them with the least error.
struct Quantizer {
    step: f32,
    overlap: f64,
    energy: f64,
}

impl Quantizer {
    fn new(step: f32) -> Self {
        // With a step that the format can hold, fine quantization loses nothing when the factor is rounded.
        Self { step: bf16::from_f32(step).to_f32(), overlap: 0.0, energy: 0.0 }
    }

    /// Replaces `values` with their multiples of the step.
    fn round(&mut self, values: &mut [f32]) {
        let inverse_step = self.step.recip();
        let mut errors = [0.0; 64 * LANES];
        vectorized!(_ => for batch in values.chunks_mut(errors.len()) {
            for (value, error) in batch.iter_mut().zip(&mut errors) {
                let scaled = *value * inverse_step;
                *value = round_with_dead_zone(scaled);
                *error = scaled - *value;
            }
            self.overlap += f64::from(dot(batch, &errors));
            self.energy += f64::from(dot(batch, batch));
        });
    }

    fn fit_factor(&self) -> bf16 {
        bf16::from_f64(f64::from(self.step) * (1.0 + self.overlap / self.energy.max(1.0)))
    }
}

/// Rounds `values` to multiples of about `step`, in place, leaving the multiples. Returns the factor that
/// restores them with the least error.
pub fn quantize_in_place(values: &mut [f32], step: f32) -> bf16 {
    let mut quantizer = Quantizer::new(step);
    quantizer.round(values);
    quantizer.fit_factor()
}

/// Returns the coarsest step at which the error of `values` has about the norm `max_error`, and an estimate
/// of their size in bits at that step.
pub fn choose_step(values: &[f32], max_error: f64) -> (f32, f64) {
    let unit = (max_error / (values.len() as f64).sqrt()) as f32;
    let mut sample: Vec<_> = if values.len() <= SAMPLE_LEN {
        values.to_vec()
    } else {
        // Multiples of the golden ratio spread evenly over rows and columns of any length.
        let position = |index: u64| ((index * 0x9e37_79b9 % (1 << 32) * values.len() as u64) >> 32) as usize;
        (0..SAMPLE_LEN as u64).map(|index| values[position(index)]).collect()
    };
    // Steps are in multiples of `unit`. The sample is not, so its scale is rounded like the tensor's.
    let mut scratch = sample.clone();
    let mut is_acceptable = |step: f32| {
        scratch.copy_from_slice(&sample);
        let factor = quantize_in_place(&mut scratch, step * unit).to_f32();
        vectorized!(_ => {
            scratch.iter_mut().zip(&sample).for_each(|(error, value)| *error = (value - factor * *error) / unit);
            dot(&scratch, &scratch) <= sample.len() as f32
        })
    };
    // The lower end is always acceptable. The upper end limits the harm of a sample that misses the few
    // large values of a sparse tensor.
    let (mut low, mut high) = (ROUNDING_THRESHOLD.recip(), 16.0f32);
    for _ in 0..7 {
        let middle = (low * high).sqrt();
        *if is_acceptable(middle) { &mut low } else { &mut high } = middle;
    }
    quantize_in_place(&mut sample, low * unit);
    (low * unit, estimate_bits_per_value(&sample) * values.len() as f64)
}

/// Returns the entropy of the octaves of `integers`, plus their signs and low bits.
fn estimate_bits_per_value(integers: &[f32]) -> f64 {
    let mut counts = [0usize; 33];
    for integer in integers {
        counts[32 - (integer.abs() as u32).leading_zeros() as usize] += 1;
    }
    let fractions = counts.map(|count| count as f64 / integers.len() as f64);
    let costs = (0..).zip(fractions).filter(|(_, fraction)| *fraction > 0.0);
    costs.map(|(bit_count, fraction)| fraction * (f64::from(bit_count) - fraction.log2())).sum()
}

/// Reads a scale, and fails unless it is finite.
pub fn read_scale(reader: &mut Reader) -> Result<bf16> {
    let scale = bf16::from_le_bytes(reader.read_array()?);
    if scale.is_finite() { Ok(scale) } else { Err(Error::NotFinite) }
}

/// The non-zero integers of one segment.
#[derive(Debug)]
enum ScalarSegment {
    Decoded(SparseVector<i32>),
    Encoded { bytes: Box<[u8]>, len: usize, max_abs: u32, sum_of_squares: u128 },
}

impl ScalarSegment {
    /// Stores `integers`, a segment of `len` values in a tensor of `tensor_len`. `encode` gives their bytes.
    fn new(
        integers: SparseVector<i32>,
        len: usize,
        tensor_len: usize,
        encode: impl FnOnce(&SparseVector<i32>) -> Vec<u8>,
    ) -> Self {
        if tensor_len < MIN_ENCODED_LEN {
            return Self::Decoded(integers);
        }
        let bytes = encode(&integers).into();
        let decoded = Self::Decoded(integers);
        Self::Encoded {
            bytes,
            len,
            max_abs: decoded.max_abs(),
            sum_of_squares: decoded.compute_sum_of_squares(),
        }
    }

    fn max_abs(&self) -> u32 {
        match self {
            Self::Decoded(integers) => {
                integers.values.iter().fold(0, |maximum, integer| integer.unsigned_abs().max(maximum))
            }
            Self::Encoded { max_abs, .. } => *max_abs,
        }
    }

    fn compute_sum_of_squares(&self) -> u128 {
        let square = |integer: &i32| u128::from(u64::from(integer.unsigned_abs()).pow(2));
        match self {
            Self::Decoded(integers) => integers.values.iter().map(square).sum(),
            Self::Encoded { sum_of_squares, .. } => *sum_of_squares,
        }
    }

    /// Calls `apply(item, integer)` for each non-zero integer.
    #[inline(always)]
    fn scatter<T>(&self, out: &mut [T], apply: impl Fn(&mut T, i32)) {
        match self {
            Self::Decoded(integers) => integers.scatter(0, out, apply),
            Self::Encoded { bytes, len, .. } => sparse_integers::decode(bytes, *len, |integer| integer)
                .expect("the bytes were decoded or encoded before")
                .scatter(0, out, apply),
        }
    }
}

/// A tensor whose values are `scale` times integers.
#[derive(Debug)]
pub struct Scalars {
    len: usize,
    scale: bf16,
    /// It is empty if all values are zero.
    segments: Vec<ScalarSegment>,
}

impl Scalars {
    pub fn zeros(len: usize) -> Self {
        Self { len, scale: bf16::ZERO, segments: Vec::new() }
    }

    pub fn quantize(values: &[f32], step: f32) -> Self {
        let mut quantizer = Quantizer::new(step);
        let mut multiples = vec![0.0; values.len().min(SEGMENT_LEN)];
        let mut integers = vec![0; multiples.len()];
        let segments = values.chunks(SEGMENT_LEN).map(|chunk| {
            let (multiples, integers) = (&mut multiples[..chunk.len()], &mut integers[..chunk.len()]);
            multiples.copy_from_slice(chunk);
            quantizer.round(multiples);
            vectorized!(_ => integers.iter_mut().zip(&*multiples).for_each(|(integer, &value)| *integer = value as i32));
            let non_zeros = SparseVector::from_dense(integers);
            ScalarSegment::new(non_zeros, chunk.len(), values.len(), sparse_integers::encode)
        });
        let segments = segments.collect();
        Self { len: values.len(), scale: quantizer.fit_factor(), segments }
    }

    /// Appends nothing if all values are zero. Otherwise appends the scale and the coded integers.
    pub fn write(&self, out: &mut Vec<u8>) -> VectorCoding {
        if !self.segments.is_empty() {
            out.extend(self.scale.to_le_bytes());
        }
        for segment in &self.segments {
            if self.len <= MAX_RANGE_CODED_LEN {
                let mut integers = vec![0; self.len];
                segment.scatter(&mut integers, |slot, integer| *slot = integer);
                return encode_vectors(&mut [(integers, self.len)], out); // MIN_TOLERANCE bounds the integers.
            }
            match segment {
                ScalarSegment::Decoded(integers) => {
                    write_length_prefixed(out, &sparse_integers::encode(integers))
                }
                ScalarSegment::Encoded { bytes, .. } => write_length_prefixed(out, bytes),
            }
        }
        VectorCoding::Adaptive
    }

    /// Parses all of `reader` as a tensor of `len` values.
    pub fn parse(mut reader: Reader, len: usize, coding: VectorCoding) -> Result<Self> {
        if reader.0.is_empty() || len == 0 {
            return reader.expect_end().map(|()| Self::zeros(len));
        }
        let scale = read_scale(&mut reader)?;
        if len <= MAX_RANGE_CODED_LEN {
            let [integers] = decode_vectors(coding, reader.0, [(1, len)])?;
            let segments = vec![ScalarSegment::Decoded(SparseVector::from_dense(&integers))];
            return Ok(Self { len, scale, segments });
        }
        let segments = (0..len).step_by(SEGMENT_LEN).map(|start| {
            let (bytes, segment_len) = (reader.read_length_prefixed()?, SEGMENT_LEN.min(len - start));
            let integers = sparse_integers::decode(bytes, segment_len, |integer| integer)?;
            Ok(ScalarSegment::new(integers, segment_len, len, |_| bytes.to_vec()))
        });
        let segments = segments.collect::<Result<_>>()?;
        reader.expect_end().map(|()| Self { len, scale, segments })
    }

    pub fn max_abs(&self) -> f64 {
        f64::from(self.segments.iter().map(ScalarSegment::max_abs).max().unwrap_or(0))
            * self.scale.to_f64().abs()
    }

    pub fn compute_sum_of_squares(&self) -> f64 {
        let total: u128 = self.segments.iter().map(ScalarSegment::compute_sum_of_squares).sum();
        total as f64 * self.scale.to_f64().powi(2)
    }

    /// Calls `apply(item, value)` for each non-zero value in `out`, which begins at the segment boundary
    /// `start`.
    pub fn scatter<T>(&self, start: usize, out: &mut [T], apply: impl Fn(&mut T, f32)) {
        let scale = self.scale.to_f32();
        for (out, segment) in out.chunks_mut(SEGMENT_LEN).zip(self.segments.iter().skip(start / SEGMENT_LEN))
        {
            segment.scatter(out, |item, integer| apply(item, integer as f32 * scale));
        }
    }
}
