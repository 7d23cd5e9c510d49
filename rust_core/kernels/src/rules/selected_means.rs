//! The median and the trimmed mean of a strip, from the values at their boundary ranks.

use fearless_simd::prelude::*;

use crate::radix_select::{self, ROW_VECTORS, Selector, Strip};
use crate::simd::aligned_slice;
use crate::sorting_network::WIRE_VECTORS;

/// The number of rows that are clamped at a time, so that they stay in the L1 cache.
const CLAMPED_ROWS: usize = 32;

/// Returns the number of ranks that [`select_mean`] selects.
pub fn count_selected_ranks(n: usize, f: usize) -> usize {
    if n - 2 * f <= 2 { 1 } else { 2 }
}

/// Returns the number of times that [`select_mean`] calls `prefetch_next`.
pub fn count_steps(n: usize, f: usize) -> usize {
    count_selected_ranks(n, f) * radix_select::STEP_COUNT
}

/// Writes the mean of each column of `strip`, without its `f` lowest and highest of `n` values, to `results`.
#[inline(always)]
pub fn select_mean<S: Simd, T: Strip>(
    simd: S,
    strip: T,
    (n, f): (usize, usize),
    (scratch, buffer): (&mut radix_select::Scratch, &mut Vec<u8>),
    results: &mut [f64],
    prefetch_next: &mut impl FnMut(),
) {
    let mut selector = Selector::new(simd, strip, n, scratch);
    let mut bounds = [[S::f32s::splat(simd, 0.0); ROW_VECTORS]; 2];
    for (bound, rank) in bounds.iter_mut().zip([f, n - 1 - f]).take(count_selected_ranks(n, f)) {
        *bound = selector.select_rank(simd, rank, prefetch_next);
    }
    let low = bounds[0];
    let mut sums = [[S::f64s::splat(simd, 0.0); 2]; ROW_VECTORS];
    let count = n - 2 * f;
    if count == 1 {
        for part in 0..ROW_VECTORS {
            sums[part] = low[part].widen().into();
        }
    } else if count == 2 {
        // The upper middle value is the least value above the lower one, unless the two are equal.
        let infinity = S::f32s::splat(simd, f32::INFINITY);
        let mut successors = [infinity; ROW_VECTORS];
        let mut greater_counts = [S::i32s::splat(simd, 0); ROW_VECTORS];
        for row in strip.get_rows::<S>(0..n) {
            for (part, values) in T::decode_row(simd, row).into_iter().enumerate() {
                let is_greater = values.simd_gt(low[part]);
                successors[part] = successors[part].min(is_greater.select(values, infinity));
                greater_counts[part] -= is_greater.to_vector();
            }
        }
        for part in 0..ROW_VECTORS {
            let high = greater_counts[part].simd_gt(f as i32).select(successors[part], low[part]);
            let (low, high) = (low[part].widen(), high.widen());
            sums[part] = [low.0 + high.0, low.1 + high.1];
        }
    } else {
        return store_trimmed_means(simd, strip, (n, f), bounds, buffer, results);
    }
    store_means::<S>(sums, count, &mut results[..S::i8s::LEN]);
}

/// Writes the mean of each column of `strip`, without its `f` lowest and highest of `n` values, to `results`.
/// `low` and `high` are the extreme values that remain.
///
/// Each trimmed value is clamped to a bound, which is then subtracted, so no huge value enters the sum.
#[inline(always)]
pub fn store_trimmed_means<S: Simd, T: Strip>(
    simd: S,
    strip: T,
    (n, f): (usize, usize),
    [low, high]: [[S::f32s; WIRE_VECTORS]; 2],
    buffer: &mut Vec<u8>,
    results: &mut [f64],
) {
    let (lanes, width) = (S::f32s::LEN, WIRE_VECTORS * S::f32s::LEN);
    let mut sums = [[S::f64s::splat(simd, 0.0); 2]; WIRE_VECTORS];
    // Clamping is a separate pass, because x86 converts to float64 faster from memory than from a register.
    let clamped = aligned_slice::<f32>(buffer, CLAMPED_ROWS * width);
    for start in (0..n).step_by(CLAMPED_ROWS) {
        let rows = &mut clamped[..CLAMPED_ROWS.min(n - start) * width];
        for (row, out) in strip.get_rows::<S>(start..n).zip(rows.chunks_exact_mut(width)) {
            for (part, values) in T::decode_row(simd, row).into_iter().enumerate() {
                values.max(low[part]).min(high[part]).store_slice(&mut out[part * lanes..][..lanes]);
            }
        }
        for row in rows.chunks_exact(width) {
            for (sums, values) in sums.iter_mut().zip(row.chunks_exact(lanes)) {
                // Doubling is exact, and moves the additions off the execution ports that the conversions
                // use.
                let values = S::f32s::from_slice(simd, values).widen();
                *sums = [values.0.mul_add(2.0, sums[0]), values.1.mul_add(2.0, sums[1])];
            }
        }
    }
    for part in 0..WIRE_VECTORS {
        let (lowest, highest) = (low[part].widen(), high[part].widen());
        sums[part][0] = sums[part][0] * 0.5 - (lowest.0 + highest.0) * f as f64;
        sums[part][1] = sums[part][1] * 0.5 - (lowest.1 + highest.1) * f as f64;
    }
    store_means::<S>(sums, n - 2 * f, &mut results[..width]);
}

/// Writes `sums` divided by `count` to `results`. If `results` has only four vectors, the second vector of
/// each pair is ignored.
#[inline(always)]
pub fn store_means<S: Simd>(sums: [[S::f64s; 2]; WIRE_VECTORS], count: usize, results: &mut [f64]) {
    for (sums, results) in sums.into_iter().zip(results.chunks_exact_mut(results.len() / WIRE_VECTORS)) {
        for (sums, results) in sums.into_iter().zip(results.chunks_exact_mut(S::f64s::LEN)) {
            // The product is the same as the quotient, and is faster.
            let means = if count <= 2 { sums * (1.0 / count as f64) } else { sums / count as f64 };
            means.store_slice(results);
        }
    }
}
