//! Inner products of a few `int8` and `int4` rows, on x86 without AVX-512. The vector lanes are columns, so
//! the rows are neither transposed nor padded to a multiple of the lanes, as they are for outer products.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::floats::{add_scaled_tile, sum_lanes};
use super::{Scratch, TILE_SIDE, TileSums};
use crate::layout::{BLOCK_LEN, split_range};
use crate::simd::{aligned_slice, vectorized};
use crate::update_matrix::SegmentColumns;

/// The maximum number of rows. With more, outer products are faster.
pub const MAX_ROWS: usize = 24;

/// One block from each row of a band.
type BandBlock = [[i16; BLOCK_LEN]; TILE_SIDE];

/// Adds the inner products over the columns in `range` to `tiles`. All rows must be block-quantized.
pub fn add_products(
    columns: &SegmentColumns,
    range: Range<usize>,
    scratch: &mut Scratch,
    tiles: &mut TileSums,
) {
    let n = columns.segments.len();
    // The rows that complete the last band keep stale integers, and a factor of zero.
    let bands = aligned_slice::<BandBlock>(&mut scratch.panel, tiles.band_count);
    let mut factors = [[0.0; TILE_SIDE]; MAX_ROWS / TILE_SIDE];
    let mut buffer = [0; BLOCK_LEN];
    vectorized!(simd => for range in split_range(range, BLOCK_LEN) {
        for (row, (segment, widened)) in columns.segments.iter().zip(bands.as_flattened_mut()).enumerate() {
            let (scale, integers) = segment.read_block_integers(range.start, &mut buffer);
            widened.iter_mut().zip(integers).for_each(|(wide, &integer)| *wide = integer.into());
            factors.as_flattened_mut()[row] = f64::from(scale) * columns.matrix.scales[row];
            segment.prefetch(range.end, BLOCK_LEN);
        }
        for band in 0..bands.len() {
            for (tile, other_band) in tiles.run_mut(band, &(band..bands.len())).iter_mut().zip(band..) {
                let sums = sum_tile(simd, bands, [band, other_band], n);
                add_scaled_tile(simd, sums, &factors[band], &factors[other_band], tile);
            }
        }
    });
}

/// Returns the inner products of each row in `band` with each row in `other_band`. It may omit those below
/// the diagonal, or beyond `n` rows. A block's products are at most 2²² in magnitude, so float32 represents
/// them.
#[inline(always)]
fn sum_tile<S: Simd>(
    simd: S,
    bands: &[BandBlock],
    [band, other_band]: [usize; 2],
    n: usize,
) -> [f32; TILE_SIDE * TILE_SIDE] {
    let lanes = S::i16s::LEN;
    let mut floats = [[S::f32s::splat(simd, 0.0); TILE_SIDE]; TILE_SIDE];
    for (row, column) in [(0, 0), (0, 2), (2, 0), (2, 2)] {
        if !(band * TILE_SIDE + row..n).contains(&(other_band * TILE_SIDE + column)) {
            continue;
        }
        let (left, right) = (&bands[band][row..row + 2], &bands[other_band][column..column + 2]);
        let mut sums = [[S::i32s::splat(simd, 0); 2]; 2];
        for step in 0..BLOCK_LEN / lanes {
            for i in 0..2 {
                let a = S::i16s::from_slice(simd, &left[i][step * lanes..][..lanes]);
                for j in 0..2 {
                    sums[i][j] +=
                        a.pairwise_dot_product(S::i16s::from_slice(simd, &right[j][step * lanes..][..lanes]));
                }
            }
        }
        for i in 0..2 {
            for j in 0..2 {
                floats[row + i][column + j] = sums[i][j].to_float();
            }
        }
    }
    sum_lanes(floats.as_flattened_mut())
}
