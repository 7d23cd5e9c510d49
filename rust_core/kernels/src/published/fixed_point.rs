//! One tensor in fixed point.
//!
//! The residual is the difference between the target values and the tensor's current weights.

use std::ops::RangeInclusive;

use crate::codec::rounding::RoundingRng;
use crate::layout::BATCH_LEN;
use crate::linalg::max_abs;
use crate::simd::{LANES, vectorized};

/// The valid exponents of a unit: from that of float32's smallest value to the one that its largest value
/// needs.
pub const UNIT_EXPONENTS: RangeInclusive<i16> = -149..=127 - PRECISION_BITS;
/// A new unit is this many bits below the largest weight, which is the precision of float32.
const PRECISION_BITS: i16 = 24;
/// The largest step, as a power of two of the unit.
const MAX_SHIFT: i16 = 29;
/// Adding this constant rounds to the nearest integer, and leaves that integer in the low bits.
const ROUNDING_BIAS: f64 = (3u64 << 51) as f64;

/// Only the conversion of `integer` rounds: every unit is a float32, and so is each of its multiples that is
/// subnormal.
#[inline(always)]
fn convert_to_weight(integer: i32, unit: f32) -> f32 {
    (integer as f32 * unit).clamp(f32::MIN, f32::MAX)
}

/// A tensor whose weight `i` is `integers[i] * 2^unit_exponent`.
#[derive(Clone)]
pub struct FixedPointTensor {
    pub unit_exponent: i16,
    pub integers: Vec<i32>,
}

impl FixedPointTensor {
    pub fn zeros(unit_exponent: i16, len: usize) -> Self {
        Self { unit_exponent, integers: vec![0; len] }
    }

    /// Chooses a unit for `values`, and rounds them to a multiple of `step`, or to the unit if that is
    /// larger.
    pub fn quantize(values: &[f32], step: f64, rng: Option<RoundingRng>) -> Self {
        let mut tensor = Self::zeros(choose_unit_exponent(max_abs(values)), values.len());
        tensor.integers = tensor.quantize_residual(values, step, rng);
        tensor
    }

    /// Returns the shift whose step is the nearest to `step`.
    pub fn choose_shift(&self, step: f64) -> u8 {
        (floor_log2(step * std::f64::consts::SQRT_2) - self.unit_exponent).clamp(0, MAX_SHIFT) as u8
    }

    /// Returns 2^`shift` units.
    pub fn get_step(&self, shift: u8) -> f64 {
        power_of_two(self.unit_exponent + i16::from(shift))
    }

    /// Adds `values * 2^exponent` from index `start`, each rounded to the nearest multiple of 2^`shift` units.
    pub fn add_rounded(&mut self, start: usize, values: &[f32], exponent: i16, shift: u8) {
        let to_steps = power_of_two(exponent - self.unit_exponent - i16::from(shift));
        vectorized!(_ => for (integer, &value) in self.integers[start..].iter_mut().zip(values) {
            let steps = (f64::from(value) * to_steps + ROUNDING_BIAS).to_bits() as i32;
            *integer = integer.wrapping_add(steps << shift);
        });
    }

    /// Converts the integers to the unit 2^`unit_exponent`, rounding them if that is larger.
    pub fn rescale(&mut self, unit_exponent: i16) {
        let factor = power_of_two(self.unit_exponent - unit_exponent);
        self.integers.iter_mut().for_each(|integer| *integer = (f64::from(*integer) * factor).round() as i32);
        self.unit_exponent = unit_exponent;
    }

    /// Returns the sum of squares and the maximum magnitude of the residual to `values`.
    pub fn measure_residual(&self, values: &[f32]) -> (f64, f64) {
        let unit = power_of_two(self.unit_exponent);
        let (mut squares, mut maxima) = ([0.0; LANES], [0.0; LANES]);
        let mut add = |lane: usize, value: f32, integer: i32| {
            let residual = (f64::from(value) - round_to_float32(integer) * unit).abs();
            squares[lane] += residual * residual;
            maxima[lane] = if residual > maxima[lane] { residual } else { maxima[lane] };
        };
        let (values, integers) = (values.as_chunks::<LANES>(), self.integers.as_chunks::<LANES>());
        vectorized!(_ => for (values, integers) in values.0.iter().zip(integers.0) {
            (0..LANES).for_each(|lane| add(lane, values[lane], integers[lane]));
        });
        values.1.iter().zip(integers.1).for_each(|(&value, &integer)| add(0, value, integer));
        (squares.iter().sum(), maxima.into_iter().fold(0.0, f64::max))
    }

    /// Returns the residual to `values` in units, rounded to a multiple of the power of two nearest to
    /// `step`. Rounding is stochastic and unbiased with an `rng`, and otherwise to the nearest multiple.
    pub fn quantize_residual(&self, values: &[f32], step: f64, rng: Option<RoundingRng>) -> Vec<i32> {
        let shift = i16::from(self.choose_shift(step));
        let (to_units, to_steps) = (power_of_two(-self.unit_exponent), power_of_two(-shift));
        let mut residuals = vec![0; values.len()];
        let mut uniforms = [0.5; BATCH_LEN];
        let batches = residuals
            .chunks_mut(BATCH_LEN)
            .zip(values.chunks(BATCH_LEN))
            .zip(self.integers.chunks(BATCH_LEN));
        vectorized!(simd => for (batch_index, ((residuals, values), integers)) in batches.enumerate() {
            if let Some(rng) = rng {
                rng.fill_uniform(simd, batch_index * BATCH_LEN, uniforms.as_chunks_mut().0);
            }
            for (((residual, &value), &integer), &uniform) in
                residuals.iter_mut().zip(values).zip(integers).zip(&uniforms)
            {
                let steps = (f64::from(value) * to_units - round_to_float32(integer)) * to_steps;
                *residual = ((steps + (f64::from(uniform) - 0.5) + ROUNDING_BIAS).to_bits() as i32) << shift;
            }
        });
        residuals
    }

    /// Fills `out` with the weights as float32.
    pub fn write_weights(&self, out: &mut [f32]) {
        self.scatter_weights(out, |slot, weight| *slot = weight);
    }

    /// Returns whether the first weights equal `values`, which must not be longer than the tensor.
    pub fn starts_with(&self, values: &[f32]) -> bool {
        let unit = power_of_two(self.unit_exponent) as f32;
        values.iter().zip(&self.integers).all(|(&value, &integer)| value == convert_to_weight(integer, unit))
    }

    /// Calls `apply(slot, weight)` for each slot of `out`.
    #[inline(always)]
    pub fn scatter_weights(&self, out: &mut [f32], apply: impl Fn(&mut f32, f32)) {
        let unit = power_of_two(self.unit_exponent) as f32;
        vectorized!(_ => for (slot, &integer) in out.iter_mut().zip(&self.integers) {
            apply(slot, convert_to_weight(integer, unit));
        });
    }
}

/// Rounds `integer` as `write_weights` does, so that an unchanged weight has a zero residual.
#[inline(always)]
fn round_to_float32(integer: i32) -> f64 {
    f64::from(integer as f32)
}

/// Returns the exponent of the unit for weights up to `max_abs`.
pub fn choose_unit_exponent(max_abs: f32) -> i16 {
    (floor_log2(max_abs.into()) - PRECISION_BITS).max(*UNIT_EXPONENTS.start())
}

/// Returns the floor of `log2(value)`. It is read from the bits, since `log2` may differ between processors.
fn floor_log2(value: f64) -> i16 {
    (value.to_bits() >> 52) as i16 - 1023
}

fn power_of_two(exponent: i16) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn weights_are_the_rounded_exact_products_at_every_unit() {
        let mut integers = vec![0, 1, -1, i32::MIN, i32::MAX];
        integers.extend((0..31).flat_map(|shift| [0x7fff_ffbf >> shift, -0x4000_00c0 >> shift]));
        for unit_exponent in UNIT_EXPONENTS {
            let mut weights = vec![0.0; integers.len()];
            FixedPointTensor { unit_exponent, integers: integers.clone() }.write_weights(&mut weights);
            for (weight, &integer) in weights.into_iter().zip(&integers) {
                let product = f64::from(integer) * power_of_two(unit_exponent);
                assert_eq!(weight.to_bits(), (product as f32).clamp(f32::MIN, f32::MAX).to_bits());
            }
        }
    }
}
