//! Rules that rank the values of each column: the median, the trimmed mean, and Bulyan's second stage.
//!
//! A few hundred columns are copied at a time into *strips*. A strip has four vectors of columns from every
//! row. It is sorted by a network if there are few rows, and otherwise only the boundary ranks are selected.

use std::ops::Range;
use std::sync::OnceLock;

use fearless_simd::prelude::*;

use super::int8_strips::copy_strips;
use super::selected_means::{
    count_selected_ranks, count_steps, select_mean, store_means, store_trimmed_means,
};
use super::strips::{Sortable, Strips, get_width};
use super::trim_bounds;
use crate::layout::{BLOCK_LEN, split_range};
use crate::radix_select;
use crate::simd::{aligned_slice, vectorized};
use crate::sorting_network::{SortingNetwork, WIRE_VECTORS};
use crate::update_matrix::{ColumnSpan, SegmentColumns, UpdateMatrix};
use crate::{Result, parallel};

/// The number of rows, for each rank to select, from which selection is faster than the sorting network.
const MIN_ROWS_PER_RANK: usize = 33;

/// A statistic of a column's sorted values.
#[derive(Clone, Copy)]
pub enum Statistic {
    /// The mean after removing this many values from each end.
    Trimmed(usize),
    /// The mean of this many values nearest to the median. A tie goes to the lower value.
    NearMedian(usize),
}

/// How a statistic of float32 values is computed. Each number is the count of values to trim from each end.
#[derive(Clone, Copy)]
enum Method {
    Sort,
    /// Finds the bounds with [`trim_bounds`].
    Merge(usize),
    /// Finds the bounds with [`radix_select`].
    Select(usize),
}

impl Method {
    /// Returns the fastest method for `statistic` over `n` rows.
    fn choose(statistic: Statistic, n: usize) -> Self {
        let Statistic::Trimmed(f) = statistic else { return Self::Sort };
        if f < trim_bounds::MAX_KEPT && n > 16 && n > 2 * trim_bounds::get_kept_count(f) {
            Self::Merge(f)
        } else if (count_selected_ranks(n, f) * MIN_ROWS_PER_RANK..=radix_select::MAX_ROWS).contains(&n) {
            Self::Select(f)
        } else {
            Self::Sort
        }
    }
}

/// The buffers that one thread reuses.
#[derive(Default)]
struct Scratch {
    row: Vec<u8>,
    strips: Vec<u8>,
    selection: radix_select::Scratch,
    results: Vec<u8>,
}

/// Computes one statistic over a fixed set of rows.
struct Reducer<'a> {
    row_indices: &'a [usize],
    statistic: Statistic,
    /// It is built on first use, since selection does not need it.
    network: OnceLock<SortingNetwork>,
}

/// Writes the `statistic` of each column, over the rows in `row_indices`, to `outputs`.
pub fn write_statistic(
    rows: &UpdateMatrix,
    row_indices: &[usize],
    statistic: Statistic,
    outputs: Vec<&mut [u8]>,
) -> Result<()> {
    let n = row_indices.len();
    let reducer = Reducer { row_indices, statistic, network: OnceLock::new() };
    let method = Method::choose(statistic, n);
    let span_width = rows.span_width();
    let outputs = rows.schema.split_outputs(outputs).into_iter().flat_map(|output| {
        output.bytes.chunks_mut(span_width * output.dtype.size()).map(move |bytes| (output.dtype, bytes))
    });
    let jobs = rows.spans().into_iter().zip(outputs).collect();
    // Read one block of columns at a time, or more if their strips still fit in the L1 cache.
    let width = (20 / n).clamp(1, 4) * BLOCK_LEN;
    let workload = 4 * n * rows.column_count();
    let get_size = |(span, _): &(ColumnSpan, _)| span.columns.len();
    let finite = parallel::map_batched(
        workload,
        jobs,
        span_width,
        get_size,
        |scratch: &mut Scratch, (span, (dtype, bytes))| {
            let columns = rows.open(&span)?;
            let is_wide = columns.is_wide();
            let mut finite = true;
            for (range, bytes) in split_range(span.columns, width).zip(bytes.chunks_mut(width * dtype.size()))
            {
                finite &= match method {
                    _ if is_wide => reducer.sort::<f64>(&columns, range.clone(), scratch),
                    Method::Merge(f) => reducer.merge(f, &columns, range.clone(), scratch),
                    Method::Select(f) if !columns.int8_rows.is_empty() => {
                        reducer.select_int8(f, &columns, range.clone(), scratch)
                    }
                    Method::Select(f) => reducer.select(f, &columns, range.clone(), scratch),
                    Method::Sort => reducer.sort::<f32>(&columns, range.clone(), scratch),
                };
                let results = aligned_slice::<f64>(&mut scratch.results, range.len());
                // A float64 sum of float32 values cannot overflow.
                finite &= !is_wide || results.iter().fold(true, |finite, result| finite & result.is_finite());
                dtype.write(results, bytes);
            }
            Ok(finite)
        },
    )?;
    if finite.contains(&false) { Err(rows.diagnose_non_finite()) } else { Ok(()) }
}

impl Reducer<'_> {
    /// Like [`Self::select`], for a small `f`.
    fn merge(&self, f: usize, columns: &SegmentColumns, range: Range<usize>, scratch: &mut Scratch) -> bool {
        let n = self.row_indices.len();
        let group_count = n.div_ceil(trim_bounds::get_kept_count(f));
        let mut strips = Strips::<f32>::new(
            &mut scratch.strips,
            group_count * trim_bounds::get_kept_count(f),
            range.len(),
        );
        let finite = strips.fill::<false>(columns, self.row_indices, range.clone(), &mut scratch.row);
        let results = aligned_slice::<f64>(&mut scratch.results, strips.width * strips.count);
        let mut prefetch_next = columns.prefetcher(&range, strips.count * group_count * WIRE_VECTORS);
        let width = strips.width;
        vectorized!(level = strips.level, simd => {
            for (strip, results) in strips.iter_mut().zip(results.chunks_exact_mut(width)) {
                let bounds = trim_bounds::find_bounds(simd, strip, n, f, &mut prefetch_next);
                let strip: &[f32] = bytemuck::cast_slice(strip);
                store_trimmed_means(simd, strip, (n, f), bounds, &mut scratch.row, results);
            }
        });
        finite
    }

    /// Writes the means of the columns in `range`, without the `f` lowest and highest values, to
    /// `scratch.results`. Returns whether all values were finite.
    fn select(&self, f: usize, columns: &SegmentColumns, range: Range<usize>, scratch: &mut Scratch) -> bool {
        let n = self.row_indices.len();
        let mut strips = Strips::<f32>::new(&mut scratch.strips, n, range.len());
        let finite = strips.fill::<false>(columns, self.row_indices, range.clone(), &mut scratch.row);
        let results = aligned_slice::<f64>(&mut scratch.results, strips.width * strips.count);
        let mut prefetch_next = columns.prefetcher(&range, strips.count * count_steps(n, f));
        let width = strips.width;
        vectorized!(level = strips.level, simd => {
            for (strip, results) in strips.iter_mut().zip(results.chunks_exact_mut(width)) {
                let strip: &[f32] = bytemuck::cast_slice(strip);
                let buffers = (&mut scratch.selection, &mut scratch.row);
                select_mean(simd, strip, (n, f), buffers, results, &mut prefetch_next);
            }
        });
        finite
    }

    /// Like [`Self::select`], for one block of `int8` rows.
    fn select_int8(
        &self,
        f: usize,
        columns: &SegmentColumns,
        range: Range<usize>,
        scratch: &mut Scratch,
    ) -> bool {
        let n = self.row_indices.len();
        let results = aligned_slice::<f64>(&mut scratch.results, BLOCK_LEN);
        vectorized!(simd => {
            let width = get_width::<f32, _>(simd);
            let mut prefetch_next = columns.prefetcher(&range, range.len().div_ceil(width) * count_steps(n, f));
            let buffer = &mut scratch.strips;
            let strips = copy_strips(simd, &columns.int8_rows, self.row_indices, &range, buffer);
            for (strip, results) in strips.zip(results.chunks_exact_mut(width)) {
                let buffers = (&mut scratch.selection, &mut scratch.row);
                select_mean(simd, strip, (n, f), buffers, results, &mut prefetch_next);
            }
        });
        true
    }

    /// Writes the statistics of the columns in `range` to `scratch.results`, and returns whether all values
    /// were finite.
    fn sort<T: Sortable>(
        &self,
        columns: &SegmentColumns,
        range: Range<usize>,
        scratch: &mut Scratch,
    ) -> bool {
        let n = self.row_indices.len();
        let network = self.network.get_or_init(|| {
            SortingNetwork::new(n, |rank| match self.statistic {
                Statistic::Trimmed(f) => usize::from(rank >= f) + usize::from(rank >= n - f),
                Statistic::NearMedian(_) => rank,
            })
        });
        let mut strips = Strips::<T>::new(&mut scratch.strips, n, range.len());
        let finite = strips.fill::<true>(columns, self.row_indices, range.clone(), &mut scratch.row);
        let results = aligned_slice::<f64>(&mut scratch.results, strips.width * strips.count);
        let mut prefetch_next = columns.prefetcher(&range, strips.count * network.step_count());
        let width = strips.width;
        vectorized!(level = strips.level, simd => {
            for (strip, results) in strips.iter_mut().zip(results.chunks_exact_mut(width)) {
                self.sort_strip::<T, _>(simd, network, strip, results, &mut prefetch_next);
            }
        });
        finite
    }

    /// Sorts the `keys` of a strip, and writes the statistic of each column to `results`.
    #[inline(always)]
    fn sort_strip<T: Sortable, S: Simd>(
        &self,
        simd: S,
        network: &SortingNetwork,
        keys: &mut [T::Key],
        results: &mut [f64],
        prefetch_next: &mut impl FnMut(),
    ) {
        let n = self.row_indices.len();
        let lanes = T::Keys::<S>::LEN;
        let width = WIRE_VECTORS * lanes;
        keys[n * width..][..width].fill(T::MAX_KEY);
        network.run::<S, T::Keys<S>>(simd, keys, prefetch_next);
        let mut sums = [[S::f64s::splat(simd, -0.0); 2]; WIRE_VECTORS];
        let count = match self.statistic {
            Statistic::Trimmed(f) => {
                for wire in keys[f * width..(n - f) * width].chunks_exact(width) {
                    for (part, sums) in sums.iter_mut().enumerate() {
                        let values = load_wire::<T, S>(simd, &wire[part * lanes..], 0);
                        *sums = [sums[0] + values[0], sums[1] + values[1]];
                    }
                }
                n - 2 * f
            }
            Statistic::NearMedian(count) => {
                for (part, sums) in sums.iter_mut().enumerate() {
                    *sums = sum_near_median::<T, S>(simd, &keys[part * lanes..], n, count);
                }
                count
            }
        };
        store_means::<S>(sums, count, &mut results[..width]);
    }
}

/// Returns the first vector of values on `wire` as float64.
#[inline(always)]
fn load_wire<T: Sortable, S: Simd>(simd: S, keys: &[T::Key], wire: usize) -> [S::f64s; 2] {
    let lanes = T::Keys::<S>::LEN;
    T::to_floats::<S>(T::Keys::<S>::from_slice(simd, &keys[wire * WIRE_VECTORS * lanes..][..lanes]))
}

/// Sums the `count` values nearest to the median of `n` sorted wires. They form a window, which slides up
/// past each value that is farther from the median than the value that would replace it.
#[inline(always)]
fn sum_near_median<T: Sortable, S: Simd>(simd: S, keys: &[T::Key], n: usize, count: usize) -> [S::f64s; 2] {
    let zero = S::f64s::splat(simd, 0.0);
    let (lower_middle, upper_middle) =
        (load_wire::<T, S>(simd, keys, (n - 1) / 2), load_wire::<T, S>(simd, keys, n / 2));
    let (mut window_starts, mut sums) = ([zero; 2], [zero; 2]);
    for rank in 0..n - count {
        let (low, high) = (load_wire::<T, S>(simd, keys, rank), load_wire::<T, S>(simd, keys, rank + count));
        for half in 0..2 {
            let median = lower_middle[half] * 0.5 + upper_middle[half] * 0.5;
            window_starts[half] += (median - low[half]).simd_gt(high[half] - median).select(zero + 1.0, zero);
        }
    }
    for rank in 0..n {
        let values = load_wire::<T, S>(simd, keys, rank);
        for half in 0..2 {
            let in_window = window_starts[half].simd_le(rank as f64)
                & window_starts[half].simd_gt(rank as f64 - count as f64);
            sums[half] += in_window.select(values[half], zero);
        }
    }
    sums
}
