//! Tile kernels for inner products in float32 and for squared distances in float64.

use std::array::from_fn;
use std::ops::Range;

use fearless_simd::{f32x16, f64x8, prelude::*, u32x16};

use super::panel::{Panel, Slab, write_row};
use super::{CACHED_BANDS, Scratch, TILE_SIDE, Tile, TileSums, low_precision};
use crate::dtype::{Dtype, Real};
use crate::layout::{BLOCK_LEN, split_range};
use crate::simd::{LANES, aligned_slice, vectorized};
use crate::update_matrix::SegmentColumns;

/// Adds the inner products of the centered rows over the columns in `range` to `tiles`.
///
/// `row_order` lists the center row and then every row. With `LOW_PRECISION`, the rows are first rounded to
/// 16 bits.
pub fn add_products<const LOW_PRECISION: bool>(
    columns: &SegmentColumns,
    row_order: &[usize],
    range: Range<usize>,
    scratch: &mut Scratch,
    tiles: &mut TileSums,
) {
    let pack = if columns.is_wide() { pack_centered::<f64> } else { pack_centered::<f32> };
    let mut factors = vec![0.0; tiles.band_count * TILE_SIDE];
    // A deep panel gains little with few rows, and a shallow one has less rounding error.
    let width = if tiles.band_count > CACHED_BANDS / 2 { 3 * BLOCK_LEN } else { 2 * BLOCK_LEN };
    for range in split_range(range, if LOW_PRECISION { low_precision::PANEL_COLUMNS } else { width }) {
        let prefetch_next = columns.prefetcher(&range, tiles.tiles.len());
        let mut panel = pack(columns, row_order, range, scratch, &mut factors);
        if LOW_PRECISION {
            tiles.quantization_error = tiles
                .quantization_error
                .max(vectorized!(simd => low_precision::quantize_panel(simd, &mut panel, &mut factors)));
        }
        vectorized!(simd => {
            add_product_tiles::<_, LOW_PRECISION>(simd, &panel, &factors, tiles, prefetch_next)
        });
    }
}

/// Packs each row minus the center row as float32. Each row's entry in `factors` is set to the scale that was
/// divided out to keep its products in range.
fn pack_centered<'a, T: Real>(
    columns: &SegmentColumns,
    row_order: &[usize],
    range: Range<usize>,
    scratch: &'a mut Scratch,
    factors: &mut [f64],
) -> Panel<'a, f32> {
    let mut panel = Panel::new(&mut scratch.panel, row_order.len() - 1, range.len());
    let center = aligned_slice::<T>(&mut scratch.center, range.len());
    columns.for_each_row(row_order, range, &mut scratch.row, &mut |position, values: &[T]| {
        let Some(row) = position.checked_sub(1) else { return center.copy_from_slice(values) };
        factors[row] = write_centered(values, center, panel.band_mut(row / TILE_SIDE), row);
    });
    panel
}

/// Writes `values - center` to `row` of `slabs` as float32. Returns the scale that was divided out to keep
/// products in range.
pub fn write_centered<T: Real, const ROWS: usize>(
    values: &[T],
    center: &[T],
    slabs: &mut [[[f32; LANES]; ROWS]],
    row: usize,
) -> f64 {
    let max_abs = vectorized!(simd => write_difference(simd, slabs, row, values, center));
    // Only float64 input can give a zero maximum by underflow.
    let in_range = (1e-12..1e12).contains(&max_abs) || (max_abs == 0.0 && T::DTYPE == Dtype::F32);
    if in_range { 1.0 } else { write_scaled_difference(slabs, row, values, center) }
}

/// Writes `values - center` to `row` of `slabs`. Returns the largest magnitude, or NaN.
#[inline(always)]
fn write_difference<S: Simd, T: Real, const ROWS: usize>(
    simd: S,
    slabs: &mut [[[f32; LANES]; ROWS]],
    row: usize,
    values: &[T],
    center: &[T],
) -> f32 {
    let mut maxima = u32x16::splat(simd, 0);
    write_row(
        slabs,
        row,
        values,
        center,
        #[inline(always)]
        |values, center| {
            let differences = f32x16::from_fn(
                simd,
                #[inline(always)]
                |lane| (values[lane] - center[lane]).into() as f32,
            );
            maxima = maxima.max(differences.abs().to_bits());
            differences.to_array()
        },
    );
    f32::from_bits(maxima.reduce_max())
}

/// Writes `values - center`, divided by its largest magnitude, to `row` of `slabs`. Returns that magnitude.
fn write_scaled_difference<T: Real, const ROWS: usize>(
    slabs: &mut [[[f32; LANES]; ROWS]],
    row: usize,
    values: &[T],
    center: &[T],
) -> f64 {
    let difference = |value: T, center: T| value.into() - center.into();
    let magnitudes =
        values.iter().zip(center).map(|(&value, &center)| f64::abs(difference(value, center)).to_bits());
    let max_abs = f64::from_bits(magnitudes.max().unwrap_or(0));
    let inverse = 1.0 / max_abs.max(f64::MIN_POSITIVE);
    write_row(slabs, row, values, center, |values, center| {
        from_fn(|i| (difference(values[i], center[i]) * inverse) as f32)
    });
    max_abs
}

/// Adds the inner products of the rows of `panel`, times their `factors`, to `tiles`.
#[inline(always)]
fn add_product_tiles<S: Simd, const LOW_PRECISION: bool>(
    simd: S,
    panel: &Panel<f32>,
    factors: &[f64],
    tiles: &mut TileSums,
    mut prefetch_next: impl FnMut(),
) {
    tiles.record_roundings(if LOW_PRECISION { 0 } else { panel.depth * LANES / S::f32s::LEN });
    let factors = factors.as_chunks::<TILE_SIDE>().0;
    for (band, other_bands) in tiles.runs() {
        for (tile, other_band) in tiles.run_mut(band, &other_bands).iter_mut().zip(other_bands) {
            prefetch_next();
            let sums = if LOW_PRECISION {
                low_precision::sum_tile(simd, panel.band(band), panel.band(other_band))
            } else {
                sum_tile::<S, S::f32s, f32, false>(simd, panel, band, other_band)
            };
            add_scaled_tile(simd, sums, &factors[band], &factors[other_band], tile);
        }
    }
}

/// Adds each of `sums`, times the factors of its two rows, to `tile`.
#[inline(always)]
pub fn add_scaled_tile<S: Simd>(
    simd: S,
    sums: [f32; TILE_SIDE * TILE_SIDE],
    left_factors: &[f64; TILE_SIDE],
    right_factors: &[f64; TILE_SIDE],
    tile: &mut Tile,
) {
    let (low, high) = f32x16::load_array(simd, sums).widen();
    let right_factors = f64x8::from_fn(simd, |index| right_factors[index % TILE_SIDE]);
    for (half, (tile, sums)) in tile.as_chunks_mut().0.iter_mut().zip([low, high]).enumerate() {
        let left_factors = f64x8::from_fn(simd, |index| left_factors[2 * half + index / TILE_SIDE]);
        sums.mul_add(left_factors * right_factors, f64x8::load_array_ref(simd, tile)).store_array(tile);
    }
}

/// Adds the squared distances between the rows in `row_order`, over the columns in `range`, to `tiles`.
pub fn add_distances(
    columns: &SegmentColumns,
    row_order: &[usize],
    range: Range<usize>,
    scratch: &mut Scratch,
    tiles: &mut TileSums,
) {
    let pack = if columns.is_wide() { pack_f64::<f64> } else { pack_f64::<f32> };
    for range in split_range(range, BLOCK_LEN) {
        let prefetch_next = columns.prefetcher(&range, tiles.tiles.len());
        let panel = pack(columns, row_order, range, scratch);
        vectorized!(simd => add_distance_tiles(simd, &panel, tiles, prefetch_next));
    }
}

/// Packs the columns in `range` of the rows in `row_order` as float64.
fn pack_f64<'a, T: Real>(
    columns: &SegmentColumns,
    row_order: &[usize],
    range: Range<usize>,
    scratch: &'a mut Scratch,
) -> Panel<'a, f64> {
    let mut panel = Panel::new(&mut scratch.panel, row_order.len(), range.len());
    columns.for_each_row(row_order, range, &mut scratch.row, &mut |row, values: &[T]| {
        vectorized!(simd => {
            write_row(panel.band_mut(row / TILE_SIDE), row, values, values, #[inline(always)] |values, _| {
                let [low, high] = T::widen(simd, values);
                bytemuck::cast([low.to_array(), high.to_array()])
            })
        });
    });
    panel
}

#[inline(always)]
fn add_distance_tiles<S: Simd>(
    simd: S,
    panel: &Panel<f64>,
    tiles: &mut TileSums,
    mut prefetch_next: impl FnMut(),
) {
    for (band, other_bands) in tiles.runs() {
        for (tile, other_band) in tiles.run_mut(band, &other_bands).iter_mut().zip(other_bands) {
            prefetch_next();
            let sums = sum_tile::<S, S::f64s, f64, true>(simd, panel, band, other_band);
            for index in 0..TILE_SIDE * TILE_SIDE {
                tile[index] += sums[index];
            }
        }
    }
}

/// Returns the sum of products, or with `DISTANCE` of squared differences, for each pair of a row in `band`
/// and a row in `other_band`.
#[inline(always)]
fn sum_tile<S: Simd, V: SimdFloat<S, Element = T>, T: Real, const DISTANCE: bool>(
    simd: S,
    panel: &Panel<T>,
    band: usize,
    other_band: usize,
) -> [T; TILE_SIDE * TILE_SIDE] {
    let mut sums = [[V::splat(simd, T::default()); TILE_SIDE]; TILE_SIDE];
    let (left, right) = (panel.band(band), panel.band(other_band));
    // Without AVX-512, x86 has only 16 vector registers, so it computes half a tile at a time.
    if cfg!(target_arch = "x86_64") && size_of::<V>() < 64 {
        sum_rows::<S, V, T, DISTANCE, 0, 2>(simd, left, right, &mut sums);
        sum_rows::<S, V, T, DISTANCE, 2, TILE_SIDE>(simd, left, right, &mut sums);
    } else {
        sum_rows::<S, V, T, DISTANCE, 0, TILE_SIDE>(simd, left, right, &mut sums);
    }
    sum_lanes(sums.as_flattened_mut())
}

/// Accumulates rows `FROM..TO` of a tile into `sums`.
#[inline(always)]
fn sum_rows<
    S: Simd,
    V: SimdFloat<S, Element = T>,
    T: Real,
    const DISTANCE: bool,
    const FROM: usize,
    const TO: usize,
>(
    simd: S,
    left: &[Slab<T>],
    right: &[Slab<T>],
    sums: &mut [[V; TILE_SIDE]; TILE_SIDE],
) {
    for (left, right) in left.iter().zip(right) {
        for part in 0..LANES / V::LEN {
            let mut b = sums[0];
            for j in 0..TILE_SIDE {
                b[j] = V::from_slice(simd, &right[j][part * V::LEN..][..V::LEN]);
            }
            for i in FROM..TO {
                let a = V::from_slice(simd, &left[i][part * V::LEN..][..V::LEN]);
                for j in 0..TILE_SIDE {
                    let (x, y) = if DISTANCE { (a - b[j], a - b[j]) } else { (a, b[j]) };
                    sums[i][j] = x.mul_add(y, sums[i][j]);
                }
            }
        }
    }
}

/// Returns the sum of the lanes of each of 16 `vectors`, all with the same tree of additions.
#[inline(always)]
pub fn sum_lanes<S: Simd, V: SimdFloat<S, Element = T>, T: Real>(vectors: &mut [V]) -> [T; 16] {
    macro_rules! halve {
        ($($count:literal)*) => {$(
            if $count * V::LEN >= 16 {
                for i in 0..$count {
                    let (even, odd) = vectors[2 * i].deinterleave(vectors[2 * i + 1]);
                    vectors[i] = even + odd;
                }
            }
        )*};
    }
    halve!(8 4 2 1);
    let mut sums = [T::default(); 16];
    for i in 0..16 / V::LEN {
        vectors[i].store_slice(&mut sums[i * V::LEN..][..V::LEN]);
    }
    sums
}
