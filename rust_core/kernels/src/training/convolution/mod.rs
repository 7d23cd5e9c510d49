//! 2-D convolutions and their gradients, on activations of shape [channels, rows, columns, batch].
//!
//! Each input row is expanded along the columns only, into a panel that stays in the cache (Cho and Brand,
//! "MEC: Memory-efficient convolution", 2017). Each kernel row then takes one matrix product with that panel,
//! and rows in the padding cost nothing. `direct` has the cases for which that is slower.

mod direct;

use std::ops::Range;

use fearless_simd::Simd;

use super::allocation::{AlignedBuffer, collect_vector, reserve_vector};
use super::matrix_product::{Product, Strip};
use super::vectors::{add_scaled, copy_values};
use super::{MAX_PARAMETER, Operator, Tensor, create_shape_error};
use crate::simd::vectorized;
use crate::{Result, parallel};

/// A forward pass with at most this many kernel rows, and products in each, is faster without matrices.
const MAX_DIRECT_TAPS: usize = 16;

/// Some groups, the same channels of each, and the part of the result that holds those.
type Job<'a> = (Range<usize>, Range<usize>, &'a mut [f32]);

/// What is computed. For each group, with C input and M output channels, the tensors are as follows.
#[derive(Clone, Copy, PartialEq)]
enum Pass {
    /// (input, weights [M, kernel rows, C, kernel columns]) → output
    Forward,
    /// (output gradient, weights [C, kernel rows, kernel columns, M]) → input gradient
    InputGradient,
    /// (input, output gradient [rows, columns, batch, M]) → [C, kernel rows, kernel columns, M]
    WeightGradient,
}

/// The sliding windows along one spatial axis.
struct Axis {
    input_size: usize,
    output_size: usize,
    kernel_size: usize,
    stride: usize,
    padding: usize,
    dilation: usize,
}

impl Axis {
    fn parse(parameters: &[usize]) -> Option<Self> {
        let &[input_size, output_size, kernel_size, stride, padding, dilation] = parameters else {
            return None;
        };
        let is_valid = ![input_size, output_size, kernel_size, stride, dilation].contains(&0);
        is_valid.then_some(Self { input_size, output_size, kernel_size, stride, padding, dilation })
    }

    /// Returns the output indices at which `tap` is outside the padding, and its input index at the first.
    fn find_windows(&self, tap: usize) -> (Range<usize>, usize) {
        let offset = tap * self.dilation;
        let start = self.padding.saturating_sub(offset).div_ceil(self.stride);
        let end = (self.input_size + self.padding).saturating_sub(offset).div_ceil(self.stride);
        (start..end.min(self.output_size), start * self.stride + offset - self.padding)
    }

    /// Returns the number of pairs of a tap and an output index that are outside the padding.
    fn count_windows(&self) -> usize {
        (0..self.kernel_size).map(|tap| self.find_windows(tap).0.len()).sum()
    }
}

pub(super) struct Convolution {
    pass: Pass,
    thread_count: usize,
    group_count: usize,
    /// The numbers of input and output channels in one group.
    input_channels: usize,
    output_channels: usize,
    rows: Axis,
    columns: Axis,
}

/// A range of an input row, and where it appears in a channel of the panel.
struct Run {
    row_offset: usize,
    panel_offset: usize,
    len: usize,
}

/// The offsets that all channels share at one batch size.
struct Indices {
    batch_size: usize,
    runs: Vec<Run>,
    /// Each (input row, kernel row, output row) that takes a product, in ascending order.
    row_uses: Vec<(usize, usize, usize)>,
}

impl Convolution {
    /// Parses the pass, the group count, a group's input and output channels, and each [`Axis`].
    pub fn parse(parameters: &[usize], thread_count: usize) -> Option<Self> {
        let &[pass, group_count @ (1..), input_channels @ (1..), output_channels @ (1..), ref axes @ ..] =
            parameters
        else {
            return None;
        };
        if parameters.iter().any(|&value| value >= MAX_PARAMETER) {
            return None;
        }
        let pass = *[Pass::Forward, Pass::InputGradient, Pass::WeightGradient].get(pass)?;
        let (rows, columns) = axes.split_at_checked(6)?;
        let (rows, columns) = (Axis::parse(rows)?, Axis::parse(columns)?);
        Some(Self { pass, thread_count, group_count, input_channels, output_channels, rows, columns })
    }

    fn build_indices(&self, batch_size: usize) -> Result<Indices> {
        let Self { rows, columns, .. } = self;
        let run_count = if columns.stride == 1 { columns.kernel_size } else { columns.count_windows() };
        let mut runs = reserve_vector(run_count)?;
        for tap in 0..columns.kernel_size {
            let (windows, first_column) = columns.find_windows(tap);
            let run_windows = if columns.stride == 1 { windows.len().max(1) } else { 1 };
            runs.extend(windows.step_by(run_windows).enumerate().map(|(index, window)| Run {
                row_offset: (first_column + index * columns.stride) * batch_size,
                panel_offset: (tap * columns.output_size + window) * batch_size,
                len: run_windows * batch_size,
            }));
        }
        let mut row_uses = reserve_vector(rows.count_windows())?;
        for tap in 0..rows.kernel_size {
            let (windows, first_row) = rows.find_windows(tap);
            row_uses.extend(
                windows.enumerate().map(|(index, window)| (first_row + index * rows.stride, tap, window)),
            );
        }
        row_uses.sort_unstable();
        Ok(Indices { batch_size, runs, row_uses })
    }

    /// Returns the layout of the product for one kernel row, if `channel_count` channels are computed.
    fn build_product(&self, channel_count: usize, batch_size: usize) -> Result<Product> {
        let Self { rows, columns, output_channels, .. } = self;
        let line_len = columns.output_size * batch_size;
        let plane_len = rows.output_size * line_len;
        let width = columns.kernel_size;
        // The offset in the weights and the offset in the panel, for each input channel and kernel column.
        let taps = (0..channel_count * width).map(|index| {
            ((index / width * rows.kernel_size * width + index % width) * output_channels, index * line_len)
        });
        let (row_offsets, inner_size, right_stride) = if self.pass == Pass::Forward {
            let inner_size = self.input_channels * width;
            let filters = (0..channel_count).map(|m| (m * rows.kernel_size * inner_size, m * plane_len));
            (collect_vector(filters)?, inner_size, line_len)
        } else {
            (collect_vector(taps)?, *output_channels, plane_len)
        };
        Ok(Product { row_offsets, inner_size, column_count: line_len, right_stride })
    }

    /// Returns whether [`Self::compute_directly`] replaces [`Self::compute_channels`].
    fn is_direct(&self) -> bool {
        let row_taps = self.input_channels * self.columns.kernel_size;
        let has_few_taps = row_taps.max(self.rows.kernel_size) <= MAX_DIRECT_TAPS;
        self.output_channels == 1
            || self.pass == Pass::WeightGradient
            || (self.pass == Pass::Forward && has_few_taps)
    }

    /// Returns the number of channels per group along the first axis of the result.
    fn count_result_channels(&self) -> usize {
        if self.pass == Pass::Forward { self.output_channels } else { self.input_channels }
    }

    /// Computes `result`, which is the channels `channels` of each group in `groups`.
    #[inline(always)]
    fn compute_channels<S: Simd>(
        &self,
        simd: S,
        inputs: &[Tensor],
        indices: &Indices,
        (groups, channels, result): Job,
    ) -> Result<()> {
        let Self { pass, rows, columns, .. } = self;
        let row_len = columns.input_size * indices.batch_size;
        let plane_len = rows.input_size * row_len;
        let line_len = columns.output_size * indices.batch_size;
        let panel_channels = if *pass == Pass::Forward { 0..self.input_channels } else { channels.clone() };
        let panel =
            &mut *AlignedBuffer::create_zeros(&[panel_channels.len(), columns.kernel_size, line_len])?;
        let channel_len = columns.kernel_size * line_len;
        let product = self.build_product(channels.len(), indices.batch_size)?;
        let mut strip = Strip::default();
        let kernel_row_len = columns.kernel_size * self.output_channels;

        for (group, result) in groups.clone().zip(result.chunks_mut(result.len() / groups.len())) {
            let [first, second] = [0, 1].map(|index| {
                let len = inputs[index].values.len() / self.group_count;
                &inputs[index].values[group * len..][..len]
            });
            let weights = &second[second.len() / self.count_result_channels() * channels.start..];
            result.fill(0.0);
            for uses in indices.row_uses.chunk_by(|left, right| left.0 == right.0) {
                let row = uses[0].0;
                if *pass == Pass::InputGradient {
                    panel.fill(0.0);
                } else {
                    for (channel, target) in panel_channels.clone().zip(panel.chunks_mut(channel_len)) {
                        let source = &first[channel * plane_len + row * row_len..];
                        for run in &indices.runs {
                            let target = &mut target[run.panel_offset..][..run.len];
                            copy_values(simd, target, &source[run.row_offset..]);
                        }
                    }
                }
                for &(_, tap, window) in uses {
                    if *pass == Pass::Forward {
                        let target = &mut result[window * line_len..];
                        product.accumulate(&weights[tap * product.inner_size..], panel, target, &mut strip);
                    } else {
                        let gradient = &first[window * line_len..];
                        product.accumulate(&weights[tap * kernel_row_len..], gradient, panel, &mut strip);
                    }
                }
                if *pass == Pass::InputGradient {
                    for (channel, source) in panel.chunks(channel_len).enumerate() {
                        let target = &mut result[channel * plane_len + row * row_len..];
                        for run in &indices.runs {
                            let target = &mut target[run.row_offset..][..run.len];
                            add_scaled(simd, target, &source[run.panel_offset..], 1.0);
                        }
                    }
                }
            }
        }
        Ok(())
    }
}

impl Operator for Convolution {
    fn count_inputs(&self) -> usize {
        2
    }

    fn compute_output_shapes(&self, inputs: &[Tensor]) -> Result<Vec<Vec<usize>>> {
        let Self { rows, columns, group_count, input_channels, output_channels, .. } = self;
        let batch_size = *inputs.first().and_then(|input| input.shape.last()).unwrap_or(&0);
        let input = [group_count * input_channels, rows.input_size * columns.input_size, batch_size];
        let output = [group_count * output_channels, rows.output_size * columns.output_size, batch_size];
        let weights = [input[0], rows.kernel_size * columns.kernel_size, *output_channels];
        let (expected_shapes, result_shape) = match self.pass {
            Pass::Forward => ([input, weights], output),
            Pass::InputGradient => ([output, weights], input),
            Pass::WeightGradient => ([input, output], weights),
        };
        let expected_sizes = expected_shapes
            .map(|shape| shape.into_iter().try_fold(1, usize::checked_mul).filter(|&size| size > 0));
        if !inputs.iter().map(|input| Some(input.values.len())).eq(expected_sizes) {
            return Err(create_shape_error(inputs));
        }
        Ok(vec![result_shape.to_vec()])
    }

    fn run(&self, inputs: &[Tensor], mut outputs: Vec<&mut [f32]>) -> Result<()> {
        self.compute_output_shapes(inputs)?;
        let result = outputs.remove(0);
        let batch_size = inputs[0].shape[inputs[0].shape.len() - 1];
        let channel_count = self.count_result_channels();
        // The threads share the groups, or else the channels of the only group.
        let part_count = if self.group_count > 1 { self.group_count } else { channel_count };
        let (parts_per_job, part_len) = (part_count.div_ceil(self.thread_count), result.len() / part_count);
        let tap_count = self.rows.kernel_size * self.columns.kernel_size;
        let workload = inputs[0].values.len().saturating_mul(tap_count * channel_count.div_ceil(4));
        let jobs = result.chunks_mut(parts_per_job * part_len).enumerate().map(|(index, result)| {
            let parts = index * parts_per_job..index * parts_per_job + result.len() / part_len;
            if self.group_count > 1 { (parts, 0..channel_count, result) } else { (0..1, parts, result) }
        });
        if self.is_direct() {
            let values = [inputs[0].values, inputs[1].values];
            parallel::map(workload, jobs, |job| self.compute_directly(values, batch_size, job))?;
            return Ok(());
        }
        let indices = self.build_indices(batch_size)?;
        parallel::map(
            workload,
            jobs,
            |job| vectorized!(simd => self.compute_channels(simd, inputs, &indices, job)),
        )?;
        Ok(())
    }
}
