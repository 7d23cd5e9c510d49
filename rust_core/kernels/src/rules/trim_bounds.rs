//! The bounds of a trimmed mean that trims few values. One pass over a strip keeps the few lowest and the few
//! highest keys of each column, by merging sorted groups of rows into them.

use fearless_simd::prelude::*;

use super::strips::Sortable;
use crate::sorting_network::{WIRE_VECTORS, sort_vectors};

/// The maximum number of keys that are kept at each end.
pub const MAX_KEPT: usize = 16;

/// Returns the number of keys to keep at each end to trim `f` values. It is also the number of rows in a
/// group.
pub fn get_kept_count(f: usize) -> usize {
    (f + 1).next_multiple_of(4)
}

/// Returns the values at ranks `f` and `n - 1 - f` in each column of `strip`, which has `n` rows of the bits
/// of floats, and spare rows that complete the last group. Calls `on_step` before each vector of each group.
#[inline(always)]
pub fn find_bounds<S: Simd>(
    simd: S,
    strip: &mut [i32],
    n: usize,
    f: usize,
    on_step: &mut impl FnMut(),
) -> [[S::f32s; WIRE_VECTORS]; 2] {
    let width = WIRE_VECTORS * S::i32s::LEN;
    let strip = &mut strip[..n.next_multiple_of(get_kept_count(f)) * width];
    strip[n * width..].fill(i32::MAX);
    let [mut low, mut high] = [[S::f32s::splat(simd, 0.0); WIRE_VECTORS]; 2];
    for (part, (low, high)) in low.iter_mut().zip(&mut high).enumerate() {
        (*low, *high) = match get_kept_count(f) {
            4 => merge_groups::<S, 4>(simd, strip, part, n, f, on_step),
            8 => merge_groups::<S, 8>(simd, strip, part, n, f, on_step),
            12 => merge_groups::<S, 12>(simd, strip, part, n, f, on_step),
            _ => merge_groups::<S, MAX_KEPT>(simd, strip, part, n, f, on_step),
        };
    }
    [low, high]
}

/// Returns the bounds of the vector of columns at index `part`.
#[inline(always)]
fn merge_groups<S: Simd, const KEPT: usize>(
    simd: S,
    strip: &[i32],
    part: usize,
    n: usize,
    f: usize,
    on_step: &mut impl FnMut(),
) -> (S::f32s, S::f32s) {
    let (lanes, width) = (S::i32s::LEN, WIRE_VECTORS * S::i32s::LEN);
    // `lowest` is in descending order and `highest` in ascending order.
    let (mut lowest, mut highest) = ([S::i32s::splat(simd, 0); KEPT], [S::i32s::splat(simd, i32::MIN); KEPT]);
    for (index, rows) in strip.chunks_exact(KEPT * width).rev().enumerate() {
        on_step();
        let mut group = [S::i32s::splat(simd, 0); KEPT];
        for i in 0..KEPT {
            let bits = S::i32s::from_slice(simd, &rows[i * width..][..width][part * lanes..][..lanes]);
            group[i] = f32::convert_bits::<S>(bits);
        }
        sort_vectors(&mut group);
        if index == 0 {
            // The spare rows are now at the end of the group.
            let spare_count = strip.len() / width - n;
            for i in 0..KEPT {
                lowest[KEPT - 1 - i] = group[i];
                if i + spare_count < KEPT {
                    highest[i + spare_count] = group[i];
                }
            }
        } else {
            merge_group::<S, KEPT, false>(&mut lowest, &group);
            merge_group::<S, KEPT, true>(&mut highest, &group);
        }
    }
    let (low, high) = (lowest[KEPT - 1 - f], highest[KEPT - 1 - f]);
    (f32::convert_bits::<S>(low).bitcast(), f32::convert_bits::<S>(high).bitcast())
}

/// Replaces `kept` by the most extreme half of it and the ascending `group`, with the most extreme key last.
#[inline(always)]
fn merge_group<S: Simd, const KEPT: usize, const IS_HIGH: bool>(
    kept: &mut [S::i32s; KEPT],
    group: &[S::i32s; KEPT],
) {
    let mut keys = *kept;
    for i in 0..KEPT {
        keys[i] = if IS_HIGH { keys[i].max(group[KEPT - 1 - i]) } else { keys[i].min(group[i]) };
    }
    // The keys are bitonic, so half-cleaners sort them.
    macro_rules! clean {
        ($($stride:literal)*) => {$(
            for i in 0..KEPT {
                if i & $stride == 0 && i + $stride < KEPT {
                    let (low, high) = (keys[i].min(keys[i + $stride]), keys[i].max(keys[i + $stride]));
                    (keys[i], keys[i + $stride]) = if IS_HIGH { (low, high) } else { (high, low) };
                }
            }
        )*};
    }
    clean!(8 4 2 1);
    *kept = keys;
}
