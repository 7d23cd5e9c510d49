//! Convolutions that read each tap's line straight from a padded copy of the last few input rows.
//!
//! A sum stays in registers over all of its taps. That suits a filter with few taps, such as a depthwise one
//! or a network's first, for which a matrix product for each kernel row would mostly load and store sums.

use std::ops::Range;

use fearless_simd::{Simd, SimdBase, SimdFloat, f32x16};

use super::super::allocation::{AlignedBuffer, collect_vector, reserve_vector};
use super::super::matrix_product::{Product, Strip};
use super::super::vectors::{copy_values, load_partial, store_partial};
use super::{Axis, Convolution, Job, Pass, Run};
use crate::Result;
use crate::simd::{LANES, load, vectorized};

/// The tile of a single filter has this many vectors, and any other has one for each of this many filters.
const TILE_SIZE: usize = 4;

/// An offset in the weights and an offset in a [`RowCache`]. A tap's are the sums of its row's and column's.
type Offsets = (usize, usize);

/// Recent rows of some channels, with shape [rows, channels, stride, width, batch]. The columns are padded
/// with zeros and sorted by their remainder modulo the stride, so that each tap reads one contiguous line.
struct RowCache {
    values: AlignedBuffer,
    /// The source row in each slot.
    rows: Vec<Option<usize>>,
    runs: Vec<Run>,
    channel_count: usize,
    channel_len: usize,
    phase_len: usize,
    source_row_len: usize,
}

impl RowCache {
    /// Returns a cache of `slot_count` rows of `column_count` columns, each padded to `stride * width`.
    fn new(
        [slot_count, channel_count, stride, width, batch_size]: [usize; 5],
        column_count: usize,
        padding: usize,
    ) -> Result<Self> {
        let len =
            [slot_count, channel_count, stride, width, batch_size].into_iter().fold(1, usize::saturating_mul);
        // The last tile of a line may extend past it.
        let values = AlignedBuffer::create_zeros(&[len.saturating_add(TILE_SIZE * LANES)])?;
        let used_count = column_count.min((stride * width).saturating_sub(padding));
        let run_columns = if stride == 1 { used_count.max(1) } else { 1 };
        let runs = (0..used_count).step_by(run_columns).map(|column| Run {
            row_offset: column * batch_size,
            panel_offset: ((column + padding) % stride * width + (column + padding) / stride) * batch_size,
            len: run_columns * batch_size,
        });
        Ok(Self {
            values,
            rows: collect_vector((0..slot_count).map(|_| None))?,
            runs: collect_vector(runs)?,
            channel_count,
            channel_len: stride * width * batch_size,
            phase_len: width * batch_size,
            source_row_len: column_count * batch_size,
        })
    }

    /// Returns the offset of `row` of `planes`, which holds the channels, and copies it unless it is cached.
    #[inline(always)]
    fn load_row<S: Simd>(&mut self, simd: S, planes: &[f32], row: usize) -> usize {
        let slot = row % self.rows.len();
        let offset = slot * self.channel_count * self.channel_len;
        if self.rows[slot].replace(row) != Some(row) {
            let plane_len = planes.len() / self.channel_count;
            for channel in 0..self.channel_count {
                let source = &planes[channel * plane_len + row * self.source_row_len..];
                let target = &mut self.values[offset + channel * self.channel_len..];
                for run in &self.runs {
                    copy_values(simd, &mut target[run.panel_offset..][..run.len], &source[run.row_offset..]);
                }
            }
        }
        offset
    }
}

impl Axis {
    /// Returns the distance from the first tap to the last.
    fn get_reach(&self) -> usize {
        (self.kernel_size - 1) * self.dilation
    }

    /// Returns the input index of `tap` at `output_index`, unless that is in the padding.
    fn find_input(&self, output_index: usize, tap: usize) -> Option<usize> {
        let index = (output_index * self.stride + tap * self.dilation).checked_sub(self.padding)?;
        (index < self.input_size).then_some(index)
    }

    /// Returns the output index at which `tap` reads `input_index`, if there is one.
    fn find_output(&self, input_index: usize, tap: usize) -> Option<usize> {
        let distance = (input_index + self.padding).checked_sub(tap * self.dilation)?;
        let index = distance / self.stride;
        (distance.is_multiple_of(self.stride) && index < self.output_size).then_some(index)
    }
}

impl Convolution {
    /// Computes `job` for a forward pass or a weight gradient, or for the input gradient of single filters.
    pub(super) fn compute_directly(&self, inputs: [&[f32]; 2], batch_size: usize, job: Job) -> Result<()> {
        match self.pass {
            Pass::Forward => vectorized!(simd => self.compute_output(simd, inputs, batch_size, job)),
            Pass::InputGradient => {
                vectorized!(simd => self.compute_input_gradient(simd, inputs, batch_size, job))
            }
            Pass::WeightGradient => {
                vectorized!(simd => self.compute_weight_gradient(simd, inputs, batch_size, job))
            }
        }
    }

    /// Returns a cache for `channel_count` input channels, and the offsets of each channel's column taps.
    /// In the weights, the channels are `channel_stride` apart.
    fn create_input_cache(
        &self,
        channel_count: usize,
        channel_stride: usize,
        batch_size: usize,
    ) -> Result<(RowCache, Vec<Offsets>)> {
        let Self { rows, columns, .. } = self;
        let width = columns.output_size + columns.get_reach() / columns.stride;
        let slot_count = rows.input_size.min(rows.get_reach() + 1);
        let shape = [slot_count, channel_count, columns.stride, width, batch_size];
        let cache = RowCache::new(shape, columns.input_size, columns.padding)?;
        let taps = (0..channel_count * columns.kernel_size).map(|index| {
            let (channel, tap) = (index / columns.kernel_size, index % columns.kernel_size);
            let distance = tap * columns.dilation;
            let offset = distance % columns.stride * cache.phase_len + distance / columns.stride * batch_size;
            (channel * channel_stride + tap, channel * cache.channel_len + offset)
        });
        let taps = collect_vector(taps)?;
        Ok((cache, taps))
    }

    /// Returns the part of `values` that belongs to `group`.
    fn select_group<'a>(&self, values: &'a [f32], group: usize) -> &'a [f32] {
        select_channels(values, self.group_count, group..group + 1)
    }

    #[inline(always)]
    fn compute_output<S: Simd>(
        &self,
        simd: S,
        [input, weights]: [&[f32]; 2],
        batch_size: usize,
        (groups, filters, result): Job,
    ) -> Result<()> {
        let Self { rows, columns, input_channels, .. } = self;
        let (mut cache, column_taps) =
            self.create_input_cache(*input_channels, columns.kernel_size, batch_size)?;
        let mut row_taps = reserve_vector(rows.kernel_size)?;
        let line_len = columns.output_size * batch_size;
        let (plane_len, filter_len) = (rows.output_size * line_len, rows.kernel_size * column_taps.len());
        for (group, result) in groups.zip(result.chunks_mut(filters.len() * plane_len)) {
            let planes = self.select_group(input, group);
            let weights = &self.select_group(weights, group)[filters.start * filter_len..];
            cache.rows.fill(None);
            for row in 0..rows.output_size {
                row_taps.clear();
                for tap in 0..rows.kernel_size {
                    if let Some(input_row) = rows.find_input(row, tap) {
                        row_taps.push((tap * column_taps.len(), cache.load_row(simd, planes, input_row)));
                    }
                }
                let taps = [&row_taps[..], &column_taps];
                let mut filter = 0;
                while filter < filters.len() {
                    let weights = (&weights[filter * filter_len..], filter_len);
                    let lines = (&mut result[filter * plane_len + row * line_len..], plane_len, line_len);
                    if filter + TILE_SIZE <= filters.len() {
                        sum_taps::<S, TILE_SIZE, 1>(simd, taps, weights, &cache.values, lines);
                        filter += TILE_SIZE;
                    } else {
                        sum_taps::<S, 1, TILE_SIZE>(simd, taps, weights, &cache.values, lines);
                        filter += 1;
                    }
                }
            }
        }
        Ok(())
    }

    /// The input columns with one remainder modulo the stride are a convolution of the output gradient.
    #[inline(always)]
    fn compute_input_gradient<S: Simd>(
        &self,
        simd: S,
        [gradient, weights]: [&[f32]; 2],
        batch_size: usize,
        (groups, channels, result): Job,
    ) -> Result<()> {
        let Self { rows, columns, .. } = self;
        let Axis { stride, padding, dilation, .. } = *columns;
        let margin = columns.get_reach().div_ceil(stride);
        let width = margin + columns.input_size.div_ceil(stride) + padding.div_ceil(stride);
        let slot_count = rows.output_size.min(rows.get_reach() / rows.stride + 1);
        let mut cache = RowCache::new([slot_count, 1, 1, width, batch_size], columns.output_size, margin)?;
        let mut phases = reserve_vector(stride.min(columns.input_size))?;
        for phase in 0..stride.min(columns.input_size) {
            let mut taps = reserve_vector(columns.kernel_size)?;
            taps.extend((0..columns.kernel_size).filter_map(|tap| {
                let distance = margin * stride + phase + padding - tap * dilation;
                distance.is_multiple_of(stride).then_some((tap, distance / stride * batch_size))
            }));
            phases.push((taps, (columns.input_size - phase).div_ceil(stride) * batch_size));
        }
        let mut row_taps = reserve_vector(rows.kernel_size)?;
        let mut line = AlignedBuffer::create_zeros(&[phases[0].1])?;
        let (row_len, filter_len) = (columns.input_size * batch_size, rows.kernel_size * columns.kernel_size);
        let mut target_rows = result.chunks_mut(row_len);
        for group in groups {
            let plane = self.select_group(gradient, group);
            cache.rows.fill(None);
            for channel in channels.clone() {
                let weights = (&self.select_group(weights, group)[channel * filter_len..], filter_len);
                for (row, target) in (0..rows.input_size).zip(&mut target_rows) {
                    row_taps.clear();
                    for tap in 0..rows.kernel_size {
                        if let Some(output_row) = rows.find_output(row, tap) {
                            row_taps
                                .push((tap * columns.kernel_size, cache.load_row(simd, plane, output_row)));
                        }
                    }
                    for (phase, (column_taps, line_len)) in phases.iter().enumerate() {
                        let lines = (if stride == 1 { &mut *target } else { &mut *line }, 0, *line_len);
                        sum_taps::<S, 1, TILE_SIZE>(
                            simd,
                            [&row_taps, column_taps],
                            weights,
                            &cache.values,
                            lines,
                        );
                        if stride > 1 {
                            let targets = target[phase * batch_size..].chunks_mut(stride * batch_size);
                            for (index, target) in targets.enumerate() {
                                copy_values(simd, &mut target[..batch_size], &line[index * batch_size..]);
                            }
                        }
                    }
                }
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn compute_weight_gradient<S: Simd>(
        &self,
        simd: S,
        [input, gradient]: [&[f32]; 2],
        batch_size: usize,
        (groups, channels, result): Job,
    ) -> Result<()> {
        let Self { rows, columns, output_channels: filter_count, .. } = self;
        let channel_len = rows.kernel_size * columns.kernel_size;
        let (mut cache, column_taps) = self.create_input_cache(channels.len(), channel_len, batch_size)?;
        let (tap_count, line_len) = (channels.len() * channel_len, columns.output_size * batch_size);
        let mut product = Product {
            row_offsets: reserve_vector(tap_count)?,
            inner_size: line_len,
            column_count: *filter_count,
            right_stride: *filter_count,
        };
        let mut strip = Strip::default();
        // A single filter's sums stay vectors until the last row.
        let mut sums = AlignedBuffer::create_zeros(&[if *filter_count == 1 { tap_count } else { 0 }, LANES])?;
        let (sums, _) = sums.as_chunks_mut::<LANES>();
        for (group, result) in groups.zip(result.chunks_mut(tap_count * filter_count)) {
            let planes =
                select_channels(self.select_group(input, group), self.input_channels, channels.clone());
            cache.rows.fill(None);
            result.fill(0.0);
            sums.fill([0.0; LANES]);
            for (row, line) in self.select_group(gradient, group).chunks(line_len * filter_count).enumerate()
            {
                product.row_offsets.clear();
                for tap in 0..rows.kernel_size {
                    if let Some(input_row) = rows.find_input(row, tap) {
                        let row_offset = cache.load_row(simd, planes, input_row);
                        product.row_offsets.extend(column_taps.iter().map(|&(index, offset)| {
                            (row_offset + offset, (tap * columns.kernel_size + index) * filter_count)
                        }));
                    }
                }
                if *filter_count > 1 {
                    product.accumulate(&cache.values, line, result, &mut strip);
                    continue;
                }
                let mut rest = &product.row_offsets[..];
                while !rest.is_empty() {
                    rest = match rest.len() {
                        1 | 2 => add_dot_products::<S, 1>(simd, rest, &cache.values, line, sums),
                        3 | 4 | 6 | 9 => add_dot_products::<S, 3>(simd, rest, &cache.values, line, sums),
                        _ => add_dot_products::<S, 5>(simd, rest, &cache.values, line, sums),
                    };
                }
            }
            for (value, sum) in result.iter_mut().zip(&*sums) {
                *value = load(simd, sum).reduce_sum();
            }
        }
        Ok(())
    }
}

/// Returns the range `channels` of `values`, which has `channel_count` channels of equal length.
fn select_channels(values: &[f32], channel_count: usize, channels: Range<usize>) -> &[f32] {
    let channel_len = values.len() / channel_count;
    &values[channels.start * channel_len..channels.end * channel_len]
}

/// Overwrites one line for each of `FILTERS` filters with the weighted sum of the taps' lines in `values`.
/// The filters are `filter_stride` apart in `weights`, and their lines `line_stride` apart in `lines`.
#[inline(always)]
fn sum_taps<S: Simd, const FILTERS: usize, const VECTORS: usize>(
    simd: S,
    [row_taps, column_taps]: [&[Offsets]; 2],
    (weights, filter_stride): (&[f32], usize),
    values: &[f32],
    (lines, line_stride, line_len): (&mut [f32], usize, usize),
) {
    let filters: [&[f32]; FILTERS] =
        std::array::from_fn(|filter| &weights[filter * filter_stride..][..filter_stride]);
    for start in (0..line_len).step_by(VECTORS * LANES) {
        let mut sums = [[f32x16::splat(simd, 0.0); VECTORS]; FILTERS];
        for &(row_index, row_offset) in row_taps {
            let row = &values[row_offset + start..];
            for &(column_index, column_offset) in column_taps {
                let (vectors, _) = row[column_offset..][..VECTORS * LANES].as_chunks();
                for filter in 0..FILTERS {
                    let weight = filters[filter][row_index + column_index];
                    for index in 0..VECTORS {
                        sums[filter][index] =
                            load(simd, &vectors[index]).mul_add(weight, sums[filter][index]);
                    }
                }
            }
        }
        for (filter, sums) in sums.iter().enumerate() {
            let line = &mut lines[filter * line_stride..][..line_len];
            for (index, &sum) in sums.iter().enumerate() {
                if let Some(target) = line.get_mut(start + index * LANES..).filter(|rest| !rest.is_empty()) {
                    store_partial(target, sum);
                }
            }
        }
    }
}

/// For each of the first `COUNT` `taps`, an offset in `values` and an index in `sums`, adds the products of
/// its line with `line`. Returns the other taps.
#[inline(always)]
fn add_dot_products<'a, S: Simd, const COUNT: usize>(
    simd: S,
    taps: &'a [(usize, usize)],
    values: &[f32],
    line: &[f32],
    sums: &mut [[f32; LANES]],
) -> &'a [(usize, usize)] {
    let (vectors, remainder) = line.as_chunks::<LANES>();
    let mut tap_vectors = [vectors; COUNT];
    let mut totals = [f32x16::splat(simd, 0.0); COUNT];
    for tap in 0..COUNT {
        tap_vectors[tap] = &values[taps[tap].0..].as_chunks().0[..=vectors.len()];
        totals[tap] = load(simd, &sums[taps[tap].1]);
    }
    for index in 0..vectors.len() {
        let vector = load(simd, &vectors[index]);
        for tap in 0..COUNT {
            totals[tap] = load(simd, &tap_vectors[tap][index]).mul_add(vector, totals[tap]);
        }
    }
    if !remainder.is_empty() {
        let vector = load_partial(simd, remainder);
        for tap in 0..COUNT {
            totals[tap] = load(simd, &tap_vectors[tap][vectors.len()]).mul_add(vector, totals[tap]);
        }
    }
    for tap in 0..COUNT {
        sums[taps[tap].1] = totals[tap].into();
    }
    &taps[COUNT..]
}
