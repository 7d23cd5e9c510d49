//! The inner product or the squared distance of every pair of rows.
//!
//! As in a blocked matrix product, a thread packs a *panel* of columns from all rows, and then processes it
//! in *tiles* of four rows by four. A *band* is a group of four consecutive rows.

mod distance_bounds;
mod farthest_rows;
mod floats;
#[cfg(target_arch = "x86_64")]
mod integers;
mod low_precision;
#[cfg(target_arch = "aarch64")]
mod neon_integers;
#[cfg(target_arch = "x86_64")]
mod outer_products;
mod panel;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod quantized_blocks;
#[cfg(target_arch = "x86_64")]
mod row_products;

use std::ops::Range;

pub(crate) use distance_bounds::DistanceBounds;
use distance_bounds::Gram;
pub(crate) use farthest_rows::find_farthest_rows;

use crate::layout::{BLOCK_LEN, split_range};
use crate::pair_matrix::PairMatrix;
use crate::segment::add_scaled;
use crate::update_matrix::{SegmentColumns, UpdateMatrix};
use crate::{Result, parallel, simd};

/// The maximum number of rows. Their distance matrix takes 2 GiB.
pub(crate) const MAX_ROWS: usize = 1 << 14;
/// The number of rows on each side of a tile.
const TILE_SIDE: usize = 4;
/// The number of bands that stay in the L2 cache while all other bands are streamed past them.
const CACHED_BANDS: usize = 24;
/// The number of rows from which low-precision products save more time than a second pass for near ties
/// costs.
const MIN_LOW_PRECISION_ROWS: usize = 256;

/// The number of rows from which float32 outer products save more time than transposing the rows costs.
#[cfg(target_arch = "x86_64")]
const MIN_OUTER_PRODUCT_ROWS: usize = 128;

type Tile = [f64; TILE_SIDE * TILE_SIDE];

/// The sums for the tiles on and above the diagonal, in the first `top_bands` of `band_count` bands.
struct TileSums {
    band_count: usize,
    top_bands: usize,
    tiles: Vec<Tile>,
    /// The largest relative error of any kernel that added to the sums.
    product_error: f64,
    /// The largest error with which any kernel rounded a row, relative to the row's norm.
    quantization_error: f64,
}

impl TileSums {
    fn new(n: usize, top_rows: usize) -> Self {
        let band_count = n.div_ceil(TILE_SIDE);
        let top_bands = top_rows.div_ceil(TILE_SIDE);
        // Writing the zeros maps the pages at once. Reading them first would map a shared page, whose
        // replacement interrupts every other thread.
        let zeros = [std::hint::black_box(0.0); TILE_SIDE * TILE_SIDE];
        let tiles =
            std::iter::repeat_n(zeros, top_bands * band_count - top_bands * (top_bands - 1) / 2).collect();
        Self { band_count, top_bands, tiles, product_error: 0.0, quantization_error: 0.0 }
    }

    /// Records that a kernel rounded each float32 sum `term_count` times, and a few times more to center the
    /// rows and to add the sums.
    fn record_roundings(&mut self, term_count: usize) {
        self.product_error = self.product_error.max((term_count + 8) as f64 * f64::from(f32::EPSILON) / 2.0);
    }

    /// Returns the index in `tiles` of the tile for two bands, where `band <= other_band`.
    fn index(&self, band: usize, other_band: usize) -> usize {
        band * self.band_count - band * (band + 1) / 2 + other_band
    }

    /// Returns all tiles in a cache-friendly order, as runs of one band paired with a range of other bands.
    fn runs(&self) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
        let top_bands = self.top_bands;
        split_range(0..self.band_count, CACHED_BANDS).flat_map(move |run| {
            (0..top_bands.min(run.end)).map(move |band| (band, run.start.max(band)..run.end))
        })
    }

    /// Returns the tiles that pair `band` with each of `other_bands`.
    fn run_mut(&mut self, band: usize, other_bands: &Range<usize>) -> &mut [Tile] {
        let start = self.index(band, other_bands.start);
        &mut self.tiles[start..start + other_bands.len()]
    }

    /// Writes one row of the symmetric matrix to `out`. The row must be in the top bands.
    fn read_row(&self, row: usize, out: &mut [f64]) {
        let (band, offset) = (row / TILE_SIDE, row % TILE_SIDE);
        let (left, right) = out.split_at_mut(band * TILE_SIDE);
        for (other_band, out) in left.as_chunks_mut::<TILE_SIDE>().0.iter_mut().enumerate() {
            let rows = self.tiles[self.index(other_band, band)].as_chunks::<TILE_SIDE>().0;
            *out = std::array::from_fn(|column| rows[column][offset]);
        }
        for (out, tile) in right.chunks_mut(TILE_SIDE).zip(&self.tiles[self.index(band, band)..]) {
            out.iter_mut().zip(&tile[offset * TILE_SIDE..]).for_each(|(value, &sum)| *value = sum);
        }
        for (column, value) in right[..offset].iter_mut().enumerate() {
            *value = self.tiles[self.index(band, band)][column * TILE_SIDE + offset];
        }
    }

    /// Expands the tiles to the first `top_rows` rows of a symmetric `n` by `n` matrix.
    fn to_matrix(&self, n: usize, top_rows: usize) -> PairMatrix {
        let mut values = vec![0.0; top_rows * n];
        values.chunks_mut(n).enumerate().for_each(|(row, out)| self.read_row(row, out));
        PairMatrix::new(n, values)
    }
}

/// The buffers that one thread reuses.
#[derive(Default)]
struct Scratch {
    row: Vec<u8>,
    center: Vec<u8>,
    panel: Vec<u8>,
}

/// Adds the contribution of a range of columns to the tile sums.
type Kernel<'a> = dyn Fn(&SegmentColumns, Range<usize>, &mut Scratch, &mut TileSums) + Sync + 'a;

/// Runs `kernel` on all columns in parallel, and returns the total sums for the first `top_rows` of `n` rows.
fn accumulate(rows: &UpdateMatrix, n: usize, top_rows: usize, kernel: &Kernel) -> Result<TileSums> {
    let workload = rows.column_count().saturating_mul(n * (1 + top_rows / 8));
    // Each partition has its own sums, so the result does not depend on thread scheduling. Large matrices get
    // few partitions.
    let partition_count =
        parallel::thread_count().max(if n <= 256 { 16 } else { 1 }).min(2.max((1 << 26) / (n * top_rows)));
    let partitions = rows.partition_columns(partition_count.min(1 + workload / (1 << 19)));
    let sums = parallel::map_with(workload, partitions, |scratch, partition| {
        let mut tiles = TileSums::new(n, top_rows);
        for span in partition {
            kernel(&rows.open(&span)?, span.columns.clone(), scratch, &mut tiles);
        }
        Ok(tiles)
    })?;
    rows.mark_verified();
    let add = |mut total: TileSums, part: TileSums| {
        add_scaled(1.0, part.tiles.as_flattened(), total.tiles.as_flattened_mut());
        TileSums {
            product_error: total.product_error.max(part.product_error),
            quantization_error: total.quantization_error.max(part.quantization_error),
            ..total
        }
    };
    Ok(sums.into_iter().reduce(add).unwrap_or_else(|| TileSums::new(n, top_rows)))
}

/// Computes the float64 squared distances from each of the first `top_rows` rows in `row_order` to all its
/// rows, in that order.
pub(crate) fn compute_distances(
    rows: &UpdateMatrix,
    row_order: &[usize],
    top_rows: usize,
) -> Result<PairMatrix> {
    let tiles = accumulate(rows, row_order.len(), top_rows, &|columns, range, scratch, tiles| {
        floats::add_distances(columns, row_order, range, scratch, tiles);
    })?;
    // The distance between finite rows can overflow float64. Rules treat that as a very large distance.
    if !tiles.tiles.as_flattened().iter().all(|distance| distance.is_finite()) {
        rows.compute_norms()?;
    }
    Ok(tiles.to_matrix(row_order.len(), top_rows))
}

/// How the rows are transformed before their products are computed. Each variant holds the index of the
/// center row.
pub(crate) enum GramMode {
    /// Subtracts this row from every row, so that similar rows lose no precision to their common part.
    Centered(usize),
    /// Like `Centered`, but some columns may stay uncentered if that is faster. Distances are not affected.
    OptionallyCentered(usize),
    /// Like `OptionallyCentered`, and the rows may also be rounded to 16 bits if that is faster.
    LowPrecision(usize),
}

/// Computes the Gram matrix of the rows. Returns `None` if the values are finite but their products overflow.
pub(crate) fn compute_gram(rows: &UpdateMatrix, mode: GramMode) -> Result<Option<Gram>> {
    let (GramMode::Centered(center) | GramMode::OptionallyCentered(center) | GramMode::LowPrecision(center)) =
        mode;
    let n = rows.len();
    let row_order = [vec![center], rows.row_indices()].concat();
    let use_low_precision = matches!(mode, GramMode::LowPrecision(_))
        && n >= MIN_LOW_PRECISION_ROWS
        && simd::level_name() == "avx512";
    let add_floats =
        if use_low_precision { floats::add_products::<true> } else { floats::add_products::<false> };
    let sums = accumulate(rows, n, n, &|columns, range, scratch, tiles| {
        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        if !matches!(mode, GramMode::Centered(_)) && columns.is_block_quantized() {
            return add_integer_products(columns, range, scratch, tiles);
        }
        #[cfg(target_arch = "x86_64")]
        if n >= MIN_OUTER_PRODUCT_ROWS && simd::level().as_avx512().is_none() {
            return outer_products::add_float_products(columns, &row_order, range, scratch, tiles);
        }
        add_floats(columns, &row_order, range, scratch, tiles);
    })?;
    let get_square =
        |row| sums.tiles[sums.index(row / TILE_SIDE, row / TILE_SIDE)][row % TILE_SIDE * (TILE_SIDE + 1)];
    let squares: Vec<_> = (0..n).map(get_square).collect();
    if squares.iter().all(|square| (4.0 * square).is_finite()) {
        Ok(Some(Gram { sums, squares }))
    } else {
        rows.compute_norms().map(|_| None)
    }
}

/// Computes the inner products of the rows minus the row `center`. Returns `None` if they overflow.
pub(crate) fn compute_centered_products(rows: &UpdateMatrix, center: usize) -> Result<Option<PairMatrix>> {
    // Integer products are faster, and so accurate that they can usually be centered afterward.
    match compute_gram(rows, GramMode::OptionallyCentered(center))?.and_then(|gram| gram.center_on(center)) {
        Some(products) => Ok(Some(products)),
        None => Ok(compute_gram(rows, GramMode::Centered(center))?.map(|gram| gram.to_matrix())),
    }
}

/// Adds the inner products of block-quantized rows over the columns in `range` to `tiles`, without decoding
/// them.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
fn add_integer_products(
    columns: &SegmentColumns,
    range: Range<usize>,
    scratch: &mut Scratch,
    tiles: &mut TileSums,
) {
    // These sums are exact. The error term is for the other kernels, which round each value to float32.
    tiles.product_error = tiles.product_error.max(2.0 * f64::from(f32::EPSILON));
    #[cfg(target_arch = "x86_64")]
    match simd::level().as_avx512() {
        Some(avx512) => integers::add_products(avx512, columns, range, scratch, tiles),
        None if columns.segments.len() <= row_products::MAX_ROWS => {
            row_products::add_products(columns, range, scratch, tiles)
        }
        None => outer_products::add_integer_products(columns, range, scratch, tiles),
    }
    #[cfg(target_arch = "aarch64")]
    neon_integers::add_products(columns, range, scratch, tiles);
}

/// Returns the index of a row that is likely to be among the majority: the one whose sample of values has the
/// median sum.
pub(crate) fn find_typical_row(rows: &UpdateMatrix) -> Result<usize> {
    let Some(span) = rows.spans().into_iter().max_by_key(|span| span.columns.len()) else { return Ok(0) };
    let sample = split_range(span.columns.clone(), BLOCK_LEN).next().expect("a span is not empty");
    let mut sums = Vec::new();
    // The pass that uses this row verifies the segments.
    let columns = rows.open_unverified(&span)?;
    columns.for_each_row(&rows.row_indices(), sample, &mut Vec::new(), &mut |row, values: &[f64]| {
        sums.push((values.iter().step_by(4).sum::<f64>(), row));
    });
    Ok(sums.select_nth_unstable_by(rows.len() / 2, |a, b| a.0.total_cmp(&b.0)).1.1)
}
