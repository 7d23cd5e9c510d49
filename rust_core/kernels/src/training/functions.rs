//! Transcendental functions of vectors, without branches or library calls.
//!
//! Each has a relative error below 1e-6, and maps NaN to NaN.

use std::f32::consts::{FRAC_2_SQRT_PI, LOG2_E};

use fearless_simd::{Select, Simd, SimdBase, SimdFloat, f32x16};

/// Returns the polynomial with `coefficients`, highest degree first, at `x`.
#[inline(always)]
fn evaluate_polynomial<S: Simd, const N: usize>(coefficients: [f32; N], x: f32x16<S>) -> f32x16<S> {
    let mut sum = f32x16::splat(x.simd, coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = sum.mul_add(x, coefficient);
    }
    sum
}

/// Returns e^`x` as 2^n e^r, with |r| ≤ ln(2) / 2. It may round to 0 below 2e-38, and overflow at 2e38.
#[inline(always)]
pub(super) fn exp<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    // Adding this leaves n + 127, the biased exponent of 2^n, in the low bits.
    const ROUNDING_OFFSET: f32 = 12_582_912.0 + 127.0;
    // ln(2) in two parts. The first has few enough bits that its product with n is exact.
    const LN_2_PARTS: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    const TAYLOR_SERIES: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    // Whether `clamp` keeps a NaN depends on the instruction set.
    let x = x.simd_lt(-88.0).select(f32x16::splat(x.simd, -88.0), x);
    let x = x.simd_gt(89.0).select(f32x16::splat(x.simd, 89.0), x);
    let shifted = x.mul_add(LOG2_E, ROUNDING_OFFSET);
    let exponent = shifted - ROUNDING_OFFSET;
    let remainder = exponent.mul_add(-LN_2_PARTS[1], exponent.mul_add(-LN_2_PARTS[0], x));
    evaluate_polynomial(TAYLOR_SERIES, remainder) * f32x16::from_bits(shifted.to_bits() << 23)
}

#[inline(always)]
pub(super) fn sigmoid<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    1.0 / (exp(-x) + 1.0)
}

#[inline(always)]
pub(super) fn tanh<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    const TAYLOR_SERIES: [f32; 5] = [62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0];
    let near_zero = x * evaluate_polynomial(TAYLOR_SERIES, x * x);
    let elsewhere = (1.0 - 2.0 / (exp(x.abs() * 2.0) + 1.0)).copysign(x);
    x.abs().simd_lt(0.35).select(near_zero, elsewhere)
}

/// Returns the error function, as `x` times a ratio of polynomials in x² that minimizes the relative error.
#[inline(always)]
pub(super) fn erf<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    const NUMERATOR: [f32; 6] =
        [2.050_083e-6, 2.848_839_5e-4, 3.765_66e-3, 5.274_885_5e-2, 0.190_407_43, FRAC_2_SQRT_PI];
    const DENOMINATOR: [f32; 6] =
        [3.809_173_4e-5, 1.162_546_3e-3, 1.496_930_1e-2, 0.114_109_516, 0.502_076_9, 1.0];
    const SATURATION_POINT: f32 = 3.92; // From here on, the result rounds to 1.
    let square = x * x;
    let ratio = x * evaluate_polynomial(NUMERATOR, square) / evaluate_polynomial(DENOMINATOR, square);
    let is_saturated = x.abs().simd_ge(SATURATION_POINT) | ratio.abs().simd_gt(1.0);
    is_saturated.select(f32x16::splat(x.simd, 1.0).copysign(x), ratio)
}
