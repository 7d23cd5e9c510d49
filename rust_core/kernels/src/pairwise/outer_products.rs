//! Tile kernels whose vector lanes are rows, so that no sum across lanes is needed. They make the best use of
//! the 16 registers that x86 has without AVX-512.
//!
//! A *group* is as many consecutive rows as a vector has 32-bit lanes. The panel stores each group as one
//! vector for each *word* of its rows: a float32 value, or two 16-bit integers.

use std::ops::Range;

use fearless_simd::{Level, f64x4, prelude::*};

use super::{Scratch, TILE_SIDE, TileSums, floats};
use crate::dtype::Real;
use crate::layout::{BLOCK_LEN, split_range};
use crate::simd::{LANES, aligned_slice, prefetch, prefetch_at};
use crate::update_matrix::SegmentColumns;

/// The number of words in a row of a panel. The groups on the right of a tile then fit in the L1 cache.
const PANEL_WORDS: usize = 256;
/// The number of words in a block of integers.
const BLOCK_WORDS: usize = BLOCK_LEN / 2;
/// The number of blocks of integers in a row of a panel.
const PANEL_BLOCKS: usize = PANEL_WORDS / BLOCK_WORDS;
/// The number of float32 products that are summed before they are added to a total. It bounds the rounding
/// error.
const RUN_LEN: usize = 64;
/// The maximum number of rows in a group.
const MAX_GROUP_LEN: usize = 8;
/// The number of groups on the right of a tile. With more, the sums and operands would not fit in 16
/// registers.
const TILE_GROUPS: usize = 2;
/// The number of bands on the left of the tiles that stay in the L2 cache while all groups pass on the right.
const CACHED_BANDS: usize = 64;
/// The distance by which prefetching runs ahead in the groups on the left of the tiles.
const LEFT_PREFETCH_BYTES: usize = 1024;

/// The vectors of one tile: a row for each row of the band on the left, and a column for each group on the
/// right.
type TileVectors<V, const GROUPS: usize> = [[V; GROUPS]; TILE_SIDE];

/// Evaluates `$kernel` with `$simd` bound to AVX2 if `$level` has it, and otherwise to SSE2.
macro_rules! with_narrow_vectors {
    ($level:expr, $simd:ident => $kernel:expr) => {
        match $level.as_avx2() {
            Some($simd) => $simd.vectorize(
                #[inline(always)]
                || $kernel,
            ),
            None => {
                let $simd = $level.as_sse2().expect("every x86-64 processor has SSE2");
                $simd.vectorize(
                    #[inline(always)]
                    || $kernel,
                )
            }
        }
    };
}

/// A value that starts at a cache line boundary.
#[repr(align(64))]
struct Aligned<T>(T);

/// The transposed words of all rows, group by group.
struct Panel<'a> {
    level: Level,
    words: &'a mut [i32],
    /// The number of words in use in each row. It is a multiple of [`LANES`].
    depth: usize,
    /// For each block of integers, or once for floats, the factor of each row.
    factors: [Vec<f64>; PANEL_BLOCKS],
    /// For each block of integers, minus the sum that a row's own words add to a product. See
    /// [`add_integer_tile`].
    corrections: [Vec<i32>; PANEL_BLOCKS],
}

impl<'a> Panel<'a> {
    fn new(buffer: &'a mut Vec<u8>, row_count: usize) -> Self {
        let padded_count = row_count.next_multiple_of(MAX_GROUP_LEN);
        Self {
            level: crate::simd::level(),
            words: aligned_slice(buffer, padded_count * PANEL_WORDS),
            depth: 0,
            factors: std::array::from_fn(|_| vec![0.0; padded_count]),
            corrections: std::array::from_fn(|_| vec![0; padded_count]),
        }
    }

    /// Returns the vectors of `group` for the range of `words`.
    #[inline(always)]
    fn get_group<S: Simd>(&self, group: usize, words: &Range<usize>) -> &[i32] {
        &self.words[(group * PANEL_WORDS + words.start) * S::i32s::LEN..][..words.len() * S::i32s::LEN]
    }
}

/// Adds the inner products over the columns in `range` to `tiles`. All rows must be block-quantized.
pub fn add_integer_products(
    columns: &SegmentColumns,
    range: Range<usize>,
    scratch: &mut Scratch,
    tiles: &mut TileSums,
) {
    let mut panel = Panel::new(&mut scratch.panel, columns.segments.len());
    for range in split_range(range, PANEL_BLOCKS * BLOCK_LEN) {
        panel.depth = range.len().div_ceil(2).next_multiple_of(LANES);
        with_narrow_vectors!(panel.level, simd => pack_integers(simd, columns, range.clone(), &mut panel));
        with_narrow_vectors!(panel.level, simd => add_tiles::<_, true>(simd, &panel, columns, &range, tiles));
    }
}

/// Adds the inner products of the centered rows over the columns in `range` to `tiles`. `row_order` lists the
/// center row and then every row.
pub fn add_float_products(
    columns: &SegmentColumns,
    row_order: &[usize],
    range: Range<usize>,
    scratch: &mut Scratch,
    tiles: &mut TileSums,
) {
    tiles.record_roundings(RUN_LEN + PANEL_WORDS / RUN_LEN);
    let pack = if columns.is_wide() { pack_floats::<f64> } else { pack_floats::<f32> };
    let mut panel = Panel::new(&mut scratch.panel, columns.segments.len());
    for range in split_range(range, PANEL_WORDS) {
        panel.depth = range.len().next_multiple_of(LANES);
        pack(columns, row_order, range.clone(), [&mut scratch.row, &mut scratch.center], &mut panel);
        with_narrow_vectors!(panel.level, simd => {
            add_tiles::<_, false>(simd, &panel, columns, &range, tiles)
        });
    }
}

/// Packs each row minus the center row as float32.
fn pack_floats<T: Real>(
    columns: &SegmentColumns,
    row_order: &[usize],
    range: Range<usize>,
    [row_buffer, center_buffer]: [&mut Vec<u8>; 2],
    panel: &mut Panel,
) {
    let center = aligned_slice::<T>(center_buffer, range.len());
    let mut staged = Aligned([[[0.0; LANES]; PANEL_WORDS / LANES]; MAX_GROUP_LEN]);
    columns.for_each_row(row_order, range, row_buffer, &mut |position, values: &[T]| {
        let Some(row) = position.checked_sub(1) else { return center.copy_from_slice(values) };
        let slabs = staged.0[row % MAX_GROUP_LEN].as_chunks_mut::<1>().0;
        panel.factors[0][row] = floats::write_centered(values, center, slabs, 0);
        if (row + 1) % MAX_GROUP_LEN == 0 || position + 1 == row_order.len() {
            let out = &mut panel.words[row / MAX_GROUP_LEN * MAX_GROUP_LEN * PANEL_WORDS..];
            with_narrow_vectors!(panel.level, simd => {
                transpose_rows(simd, bytemuck::cast_ref(&staged.0), panel.depth, out)
            });
        }
    });
}

/// Writes the first `depth` words of `rows` to `out`, as the groups of a panel.
#[inline(always)]
fn transpose_rows<S: Simd>(
    simd: S,
    rows: &[[i32; PANEL_WORDS]; MAX_GROUP_LEN],
    depth: usize,
    out: &mut [i32],
) {
    let lanes = S::i32s::LEN;
    for (rows, out) in rows.chunks_exact(lanes).zip(out.chunks_exact_mut(lanes * PANEL_WORDS)) {
        for (index, out) in out[..depth * lanes].chunks_exact_mut(lanes * lanes).enumerate() {
            let mut vectors = [S::i32s::splat(simd, 0); MAX_GROUP_LEN];
            for row in 0..lanes {
                vectors[row] = S::i32s::from_slice(simd, &rows[row][index * lanes..][..lanes]);
            }
            let vectors = transpose::<S>(vectors);
            for word in 0..lanes {
                vectors[word].store_slice(&mut out[word * lanes..][..lanes]);
            }
        }
    }
}

/// Transposes the square matrix in the first of `vectors`.
#[inline(always)]
fn transpose<S: Simd>(mut vectors: [S::i32s; MAX_GROUP_LEN]) -> [S::i32s; MAX_GROUP_LEN] {
    let lanes = S::i32s::LEN;
    for _ in 0..lanes.ilog2() {
        let previous = vectors;
        for row in 0..lanes / 2 {
            (vectors[2 * row], vectors[2 * row + 1]) = previous[row].interleave(previous[row + lanes / 2]);
        }
    }
    vectors
}

/// Packs the blocks in `range` of every row as 16-bit integers.
#[inline(always)]
fn pack_integers<S: Simd>(simd: S, columns: &SegmentColumns, range: Range<usize>, panel: &mut Panel) {
    let lanes = S::i32s::LEN;
    let mut unpacked = [[0; BLOCK_LEN]; MAX_GROUP_LEN];
    for (group, segments) in columns.segments.chunks(lanes).enumerate() {
        for (block, range) in split_range(range.clone(), BLOCK_LEN).enumerate() {
            let mut rows = [&[0; BLOCK_LEN]; MAX_GROUP_LEN];
            for (lane, (segment, unpacked)) in segments.iter().zip(&mut unpacked).enumerate() {
                let row = group * lanes + lane;
                let (scale, integers) = segment.read_block_integers(range.start, unpacked);
                rows[lane] = integers;
                panel.factors[block][row] = f64::from(scale) * columns.matrix.scales[row];
            }
            let out = &mut panel.words[(group * PANEL_WORDS + block * BLOCK_WORDS) * lanes..];
            let mut corrections = S::i32s::splat(simd, 0);
            for (index, out) in out[..BLOCK_WORDS * lanes].chunks_exact_mut(2 * lanes * lanes).enumerate() {
                let mut vectors = [corrections; MAX_GROUP_LEN];
                for row in 0..lanes {
                    vectors[row] =
                        S::i8s::from_slice(simd, &rows[row][4 * index * lanes..][..4 * lanes]).bitcast();
                }
                let vectors = transpose::<S>(vectors);
                for quad in 0..lanes {
                    let pairs: S::i16s = vectors[quad].bitcast();
                    let (even, odd) = (pairs << 8 >> 8, pairs >> 8);
                    corrections -= even.pairwise_dot_product(odd);
                    even.bitcast::<S::i32s>().store_slice(&mut out[2 * quad * lanes..][..lanes]);
                    odd.bitcast::<S::i32s>().store_slice(&mut out[(2 * quad + 1) * lanes..][..lanes]);
                }
            }
            corrections.store_slice(&mut panel.corrections[block][group * lanes..][..lanes]);
        }
    }
}

/// Adds the products of all pairs of rows in `panel` to `tiles`, and prefetches the columns after `range`.
#[inline(always)]
fn add_tiles<S: Simd, const IS_INTEGER: bool>(
    simd: S,
    panel: &Panel,
    columns: &SegmentColumns,
    range: &Range<usize>,
    tiles: &mut TileSums,
) {
    let group_bands = S::i32s::LEN / TILE_SIDE;
    let group_count = tiles.band_count.div_ceil(group_bands);
    let step_count = tiles.band_count * group_count.div_ceil(TILE_GROUPS) / 2;
    let mut prefetch_next = columns.prefetcher(range, step_count);
    for bands in split_range(0..tiles.band_count, CACHED_BANDS) {
        // The first groups pair with the fewest bands, so the remainder goes there.
        for end in (bands.start / group_bands + 1..=group_count).rev().step_by(TILE_GROUPS) {
            for band in bands.start..bands.end.min(end * group_bands) {
                prefetch_next();
                let first = end.saturating_sub(TILE_GROUPS).max(band / group_bands);
                let other_bands = band.max(first * group_bands)..tiles.band_count.min(end * group_bands);
                prefetch(bytemuck::cast_slice(tiles.run_mut(band, &other_bands)));
                match (IS_INTEGER, end - first) {
                    (true, 1) => add_integer_tile::<S, 1>(simd, panel, band, first, tiles),
                    (true, _) => add_integer_tile::<S, TILE_GROUPS>(simd, panel, band, first, tiles),
                    (false, 1) => add_float_tile::<S, 1>(simd, panel, band, first, tiles),
                    (false, _) => add_float_tile::<S, TILE_GROUPS>(simd, panel, band, first, tiles),
                }
            }
        }
    }
}

/// Adds the products of `band` with `GROUPS` groups from `first_group` to `tiles`.
///
/// It uses Winograd's identity, a₀b₀ + a₁b₁ = (a₀ + b₁)(a₁ + b₀) − a₀a₁ − b₀b₁. That replaces half of the
/// multiplications with additions, which more execution ports can run.
#[inline(always)]
fn add_integer_tile<S: Simd, const GROUPS: usize>(
    simd: S,
    panel: &Panel,
    band: usize,
    first_group: usize,
    tiles: &mut TileSums,
) {
    let lanes = S::i32s::LEN;
    let (left_group, first_lane) = (band * TILE_SIDE / lanes, band * TILE_SIDE % lanes);
    for (block, words) in split_range(0..panel.depth, BLOCK_WORDS).enumerate() {
        let corrections = &panel.corrections[block];
        let mut sums: TileVectors<_, GROUPS> = [[S::i32s::splat(simd, 0); GROUPS]; TILE_SIDE];
        for j in 0..GROUPS {
            let right = S::i32s::from_slice(simd, &corrections[(first_group + j) * lanes..][..lanes]);
            for i in 0..TILE_SIDE {
                sums[i][j] = right + corrections[band * TILE_SIDE + i];
            }
        }
        let left = panel.get_group::<S>(left_group, &words).chunks_exact(2 * lanes);
        let first = panel.get_group::<S>(first_group, &words).chunks_exact(2 * lanes);
        let last = panel.get_group::<S>(first_group + GROUPS - 1, &words).chunks_exact(2 * lanes);
        for (left, (first, last)) in left.zip(first.zip(last)) {
            // The left groups stream from an outer cache, and a hardware prefetcher stops at each page.
            prefetch_at(bytemuck::cast_slice(left), LEFT_PREFETCH_BYTES, 1);
            for i in 0..TILE_SIDE {
                let a0: S::i16s = S::i32s::splat(simd, left[first_lane + i]).bitcast();
                let a1: S::i16s = S::i32s::splat(simd, left[lanes + first_lane + i]).bitcast();
                for j in 0..GROUPS {
                    let right = [first, last][j];
                    let b0: S::i16s = S::i32s::from_slice(simd, &right[..lanes]).bitcast();
                    let b1: S::i16s = S::i32s::from_slice(simd, &right[lanes..]).bitcast();
                    sums[i][j] += (a0 + b1).pairwise_dot_product(a1 + b0);
                }
            }
        }
        add_scaled_sums(simd, &sums, &panel.factors[block], band, first_group, tiles);
    }
}

/// Adds the products of `band` with `GROUPS` groups from `first_group` to `tiles`.
#[inline(always)]
fn add_float_tile<S: Simd, const GROUPS: usize>(
    simd: S,
    panel: &Panel,
    band: usize,
    first_group: usize,
    tiles: &mut TileSums,
) {
    let lanes = S::f32s::LEN;
    let (left_group, first_lane) = (band * TILE_SIDE / lanes, band * TILE_SIDE % lanes);
    let zeros: TileVectors<_, GROUPS> = [[S::f32s::splat(simd, 0.0); GROUPS]; TILE_SIDE];
    let mut totals = zeros;
    let get_runs = |group| {
        bytemuck::cast_slice::<_, f32>(panel.get_group::<S>(group, &(0..panel.depth))).chunks(RUN_LEN * lanes)
    };
    let right = get_runs(first_group).zip(get_runs(first_group + GROUPS - 1));
    for (left, (first, last)) in get_runs(left_group).zip(right) {
        let mut sums = zeros;
        let right = first.chunks_exact(4 * lanes).zip(last.chunks_exact(4 * lanes));
        for (left, (first, last)) in left.chunks_exact(4 * lanes).zip(right) {
            prefetch_at(bytemuck::cast_slice(left), LEFT_PREFETCH_BYTES, size_of_val(left));
            for step in 0..4 {
                for i in 0..TILE_SIDE {
                    let a = S::f32s::splat(simd, left[step * lanes + first_lane + i]);
                    for j in 0..GROUPS {
                        let b = S::f32s::from_slice(simd, &[first, last][j][step * lanes..][..lanes]);
                        sums[i][j] = a.mul_add(b, sums[i][j]);
                    }
                }
            }
        }
        for i in 0..TILE_SIDE {
            for j in 0..GROUPS {
                totals[i][j] += sums[i][j];
            }
        }
    }
    add_scaled_sums(simd, &totals, &panel.factors[0], band, first_group, tiles);
}

/// Adds `sums`, times the `factors` of both rows, to those of their `tiles` that exist.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "`j` is the second index of `sums`")]
fn add_scaled_sums<S: Simd, V: SimdBase<S, Element: Into<f64>>, const GROUPS: usize>(
    simd: S,
    sums: &TileVectors<V, GROUPS>,
    factors: &[f64],
    band: usize,
    first_group: usize,
    tiles: &mut TileSums,
) {
    let (factors, group_bands) = (factors.as_chunks::<TILE_SIDE>().0, V::LEN / TILE_SIDE);
    let (left_factors, band_count) = (factors[band], tiles.band_count);
    let first_index = tiles.index(band, band);
    for j in 0..GROUPS {
        for part in 0..group_bands {
            let other_band = (first_group + j) * group_bands + part;
            if (band..band_count).contains(&other_band) {
                let right_factors = f64x4::load_array(simd, factors[other_band]);
                let tile = tiles.tiles[first_index + other_band - band].as_chunks_mut().0;
                for i in 0..TILE_SIDE {
                    let products = f64x4::from_fn(simd, |lane| sums[i][j][part * TILE_SIDE + lane].into());
                    let totals = f64x4::load_array(simd, tile[i]);
                    products.mul_add(right_factors * left_factors[i], totals).store_array(&mut tile[i]);
                }
            }
        }
    }
}
