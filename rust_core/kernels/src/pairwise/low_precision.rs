//! Inner products of rows rounded to 16-bit integers, which AVX-512 computes twice as fast as float32.

use fearless_simd::{f32x16, i16x32, i32x16, prelude::*};

use super::TILE_SIDE;
use super::floats::sum_lanes;
use super::panel::{Panel, Slab};
use crate::layout::BLOCK_LEN;
use crate::simd::load;

/// The number of columns in a panel. Each lane sums 1/16 of them, and fewer terms allow finer rounding.
pub const PANEL_COLUMNS: usize = 4 * BLOCK_LEN;
/// The maximum norm of a lane's integers. It is below the square root of 2³¹, so that no inner product
/// overflows.
const MAX_LANE_NORM: f32 = 46_300.0;

/// Rounds each row of `panel` to 16-bit integers, stored two per lane in the first half of its band, and
/// multiplies its entry in `factors` by the integers' unit. Returns the largest rounding error of a row,
/// relative to its new norm.
#[inline(always)]
pub fn quantize_panel<S: Simd>(simd: S, panel: &mut Panel<f32>, factors: &mut [f64]) -> f64 {
    let zero = f32x16::splat(simd, 0.0);
    let mut quantization_error = 0.0f32;
    for (band, factors) in factors.as_chunks_mut::<TILE_SIDE>().0.iter_mut().enumerate() {
        let slabs = panel.band_mut(band);
        let (mut squares, mut maxima) = ([zero; TILE_SIDE], [zero; TILE_SIDE]);
        for slab in slabs.iter() {
            for row in 0..TILE_SIDE {
                let values = load(simd, &slab[row]);
                squares[row] = values.mul_add(values, squares[row]);
                maxima[row] = maxima[row].max(values.abs());
            }
        }
        let mut scales = [0.0; TILE_SIDE];
        for row in 0..TILE_SIDE {
            let scale =
                (MAX_LANE_NORM / squares[row].reduce_max().sqrt()).min(32_767.0 / maxima[row].reduce_max());
            scales[row] = if scale.is_finite() { scale } else { 1.0 };
            factors[row] /= f64::from(scales[row]);
        }
        let mut squared_errors = [zero; TILE_SIDE];
        for pair in 0..slabs.len().div_ceil(2) {
            let halves = [slabs[2 * pair], slabs.get(2 * pair + 1).copied().unwrap_or_default()];
            for row in 0..TILE_SIDE {
                let mut integers = [i32x16::splat(simd, 0); 2];
                for half in 0..2 {
                    let scaled = load(simd, &halves[half][row]) * scales[row];
                    let rounded = scaled.round_ties_even();
                    squared_errors[row] = (scaled - rounded).mul_add(scaled - rounded, squared_errors[row]);
                    integers[half] = rounded.to_int();
                }
                slabs[pair][row] = bytemuck::cast((integers[0] & 0xffff | integers[1] << 16).to_array());
            }
        }
        for row in 0..TILE_SIDE {
            // This is NaN for a row of zeros, which `max` ignores.
            quantization_error = quantization_error
                .max((squared_errors[row].reduce_sum() / squares[row].reduce_sum()).sqrt() / scales[row]);
        }
    }
    // The margins cover the change in the norm itself, and the float32 rounding in centering and scaling.
    f64::from(1.01 * quantization_error + 4.0 * f32::EPSILON)
}

/// Returns the inner product of each row in the quantized band `left` with each row in `right`.
#[inline(always)]
pub fn sum_tile<S: Simd>(simd: S, left: &[Slab<f32>], right: &[Slab<f32>]) -> [f32; TILE_SIDE * TILE_SIDE] {
    let mut sums = [i32x16::splat(simd, 0); TILE_SIDE * TILE_SIDE];
    for (left, right) in left.iter().zip(right).take(left.len().div_ceil(2)) {
        for i in 0..TILE_SIDE {
            let a: i16x32<S> = load(simd, &left[i]).bitcast();
            for j in 0..TILE_SIDE {
                sums[i * TILE_SIDE + j] +=
                    a.pairwise_dot_product(load(simd, &right[j]).bitcast::<i16x32<S>>());
            }
        }
    }
    let mut floats = [f32x16::splat(simd, 0.0); TILE_SIDE * TILE_SIDE];
    for (float, sum) in floats.iter_mut().zip(sums) {
        *float = sum.to_float();
    }
    sum_lanes(&mut floats)
}
