//! An interpreter for fused elementwise expressions and their sums, with numpy's broadcasting.
//!
//! This module finds each block of elements in the tensors, and `elementwise_steps` computes it.

use std::mem::replace;

use fearless_simd::Simd;

use super::allocation::AlignedBuffer;
use super::elementwise_steps::{
    Block, CHUNK_LEN, Instruction, LAST_OPCODE, STORE, Source, Step, Target, run_steps,
    translate_instructions,
};
use super::vectors::{add_scaled, compute_sum, copy_values};
use super::{Operator, Tensor, create_shape_error};
use crate::simd::vectorized;
use crate::{Result, parallel};

/// The limit on a block that is part of one row. The values that it sums stay in the L1 cache.
const MAX_BLOCK_LEN: usize = 12 * CHUNK_LEN;
/// The limit on a block of several rows, for which the broadcast inputs must be expanded.
const MAX_MERGED_LEN: usize = 6 * CHUNK_LEN;

struct Output {
    /// A bit for each axis that is summed.
    reduced_axes: usize,
    keeps_axes: bool,
    is_mean: bool,
}

impl Output {
    /// Returns the output's shape if the inputs broadcast to `shape`.
    fn reduce_shape(&self, shape: &[usize], keeps_axes: bool) -> Vec<usize> {
        let reduce_axis = |(axis, &size): (usize, &usize)| match self.reduced_axes.checked_shr(axis as u32) {
            Some(bits) if bits & 1 == 1 => keeps_axes.then_some(1),
            _ => Some(size),
        };
        shape.iter().enumerate().filter_map(reduce_axis).collect()
    }
}

pub(super) struct Program {
    thread_count: usize,
    input_count: usize,
    slot_count: usize,
    outputs: Vec<Output>,
    steps: Vec<Step>,
}

/// A loop over the elements, with the stride of each input and then of each output.
#[derive(Clone)]
struct Loop {
    size: usize,
    strides: Vec<usize>,
}

impl Program {
    /// Parses the input count, the output count, each [`Output`] and each [`Instruction`].
    pub fn parse(parameters: &[usize], thread_count: usize) -> Option<Self> {
        let &[input_count, output_count, ref rest @ ..] = parameters else { return None };
        let (outputs, instructions) = rest.split_at_checked(output_count.checked_mul(3)?)?;
        let outputs = outputs.as_chunks().0.iter().map(|&[reduced_axes, keeps_axes, is_mean]| Output {
            reduced_axes,
            keeps_axes: keeps_axes != 0,
            is_mean: is_mean != 0,
        });
        let (instructions, []) = instructions.as_chunks() else { return None };
        let mut slot_count = input_count;
        let mut stored_outputs = Vec::new();
        for &[opcode, target, left, right] in instructions {
            let is_register =
                (input_count..=slot_count).contains(&target) && target != left && target != right;
            if opcode > LAST_OPCODE || left.max(right) >= slot_count || (opcode != STORE && !is_register) {
                return None;
            }
            match opcode {
                STORE => stored_outputs.push(target),
                _ => slot_count = slot_count.max(target.checked_add(1)?),
            }
        }
        let instructions = instructions.iter().map(|&[opcode, target, left, right]| Instruction {
            opcode,
            target,
            left,
            right,
        });
        stored_outputs.into_iter().eq(0..output_count).then(|| Self {
            thread_count,
            input_count,
            slot_count,
            outputs: outputs.collect(),
            steps: translate_instructions(&instructions.collect::<Vec<_>>(), slot_count),
        })
    }

    /// Returns the shape to which `inputs` broadcast.
    fn broadcast_shapes(&self, inputs: &[Tensor]) -> Result<Vec<usize>> {
        let mut shape = vec![1; inputs.iter().map(|input| input.shape.len()).max().unwrap_or(0)];
        let mut is_valid = inputs.len() == self.input_count;
        for input in inputs {
            for (size, &input_size) in shape.iter_mut().rev().zip(input.shape.iter().rev()) {
                is_valid &= *size == 1 || input_size == 1 || *size == input_size;
                *size = if input_size == 1 { *size } else { input_size };
            }
        }
        if is_valid { Ok(shape) } else { Err(create_shape_error(inputs)) }
    }

    /// Runs `loops`, of which there are at least two, innermost first.
    #[inline(always)]
    fn run_loops<S: Simd>(
        &self,
        simd: S,
        loops: &[Loop],
        inputs: &[&[f32]],
        outputs: &mut [&mut [f32]],
    ) -> Result<()> {
        let [columns, rows, outer_loops @ ..] = loops else { unreachable!("there are two loops") };
        let block_rows = (MAX_MERGED_LEN / columns.size).clamp(1, rows.size);
        let block_len = (block_rows * columns.size).min(MAX_BLOCK_LEN).next_multiple_of(CHUNK_LEN);
        let tensor_count = inputs.len() + outputs.len();
        // A chunk for each slot, and then a block for each tensor.
        let locate_block = |tensor: usize| self.slot_count * CHUNK_LEN + tensor * block_len;
        let buffer = &mut *AlignedBuffer::create_zeros(&[locate_block(tensor_count)])?;
        let mut sources = vec![Source::Chunk; self.slot_count];
        let mut targets = vec![Target::Output(0); outputs.len()];
        // The offset and the length of each input's values that the buffer holds.
        let mut buffered_ranges = vec![(usize::MAX, 0); inputs.len()];
        let mut bases = vec![0; tensor_count];

        for mut outer_index in 0..outer_loops.iter().map(|outer| outer.size).product() {
            bases.fill(0);
            for outer in outer_loops {
                let index = outer_index % outer.size;
                bases.iter_mut().zip(&outer.strides).for_each(|(base, stride)| *base += index * stride);
                outer_index /= outer.size;
            }
            for row in (0..rows.size).step_by(block_rows) {
                for column in (0..columns.size).step_by(MAX_BLOCK_LEN) {
                    let (height, width) =
                        (block_rows.min(rows.size - row), MAX_BLOCK_LEN.min(columns.size - column));
                    let len = height * width;
                    // Returns a tensor's offset, its row stride, and whether it is constant in a row.
                    let locate = |index: usize| {
                        let (row_stride, column_stride) = (rows.strides[index], columns.strides[index]);
                        (
                            bases[index] + row * row_stride + column * column_stride,
                            row_stride,
                            column_stride == 0,
                        )
                    };
                    for (index, input) in inputs.iter().enumerate() {
                        let (offset, stride, is_constant) = locate(index);
                        if is_constant && (height == 1 || stride == 0) {
                            sources[index] = Source::Chunk;
                            if replace(&mut buffered_ranges[index], (offset, 0)) != (offset, 0) {
                                buffer[index * CHUNK_LEN..][..CHUNK_LEN].fill(input[offset]);
                            }
                        } else if !is_constant && (height == 1 || stride == width) && len >= CHUNK_LEN {
                            sources[index] = Source::Input(&input[offset..]);
                        } else {
                            sources[index] = Source::Buffer(locate_block(index));
                            if replace(&mut buffered_ranges[index], (offset, len)) == (offset, len) {
                                continue;
                            }
                            let block = &mut buffer[locate_block(index)..][..len];
                            for (row, target) in block.chunks_mut(width).enumerate() {
                                match is_constant {
                                    true => target.fill(input[offset + row * stride]),
                                    false => copy_values(simd, target, &input[offset + row * stride..]),
                                }
                            }
                        }
                    }
                    for (index, (target, output)) in
                        (inputs.len()..).zip(targets.iter_mut().zip(&self.outputs))
                    {
                        *target = match output.reduced_axes == 0 && len >= CHUNK_LEN {
                            true => Target::Output(locate(index).0),
                            false => Target::Buffer(locate_block(index)),
                        };
                    }
                    let (sources, targets) = (&sources, &targets);
                    run_steps(
                        &self.steps,
                        Block { len: len.max(CHUNK_LEN), sources, targets, buffer, outputs },
                    );
                    for (index, target) in targets.iter().enumerate() {
                        let &Target::Buffer(start) = target else { continue };
                        let (offset, stride, is_summed) = locate(inputs.len() + index);
                        let (values, output) = (&buffer[start..][..len], &mut outputs[index][offset..]);
                        if self.outputs[index].reduced_axes == 0 {
                            output[..len].copy_from_slice(values);
                            continue;
                        }
                        for (row, values) in values.chunks(width).enumerate() {
                            match is_summed {
                                true => output[row * stride] += compute_sum(simd, values),
                                false => add_scaled(simd, &mut output[row * stride..][..width], values, 1.0),
                            }
                        }
                    }
                }
            }
        }
        Ok(())
    }
}

/// Returns the fewest loops, innermost first and at least one, that visit each element of `shape`.
fn build_loops<'a>(shape: &[usize], tensor_shapes: impl Iterator<Item = &'a [usize]> + Clone) -> Vec<Loop> {
    let mut loops: Vec<Loop> = Vec::new();
    for (depth, &size) in shape.iter().rev().enumerate().filter(|&(_, &size)| size != 1) {
        let compute_stride = |tensor_shape: &[usize]| match tensor_shape.len().checked_sub(depth + 1) {
            Some(axis) if tensor_shape[axis] != 1 => tensor_shape[axis + 1..].iter().product(),
            _ => 0,
        };
        let strides: Vec<usize> = tensor_shapes.clone().map(compute_stride).collect();
        match loops.last_mut() {
            Some(inner) if inner.strides.iter().zip(&strides).all(|(a, &b)| a * inner.size == b) => {
                inner.size *= size;
            }
            _ => loops.push(Loop { size, strides }),
        }
    }
    if loops.is_empty() {
        loops.push(Loop { size: 1, strides: vec![1; tensor_shapes.count()] });
    }
    loops
}

impl Operator for Program {
    fn count_inputs(&self) -> usize {
        self.input_count
    }

    fn compute_output_shapes(&self, inputs: &[Tensor]) -> Result<Vec<Vec<usize>>> {
        let shape = self.broadcast_shapes(inputs)?;
        Ok(self.outputs.iter().map(|output| output.reduce_shape(&shape, output.keeps_axes)).collect())
    }

    fn run(&self, inputs: &[Tensor], mut outputs: Vec<&mut [f32]>) -> Result<()> {
        let shape = self.broadcast_shapes(inputs)?;
        let element_count: usize = shape.iter().product();
        for (values, _) in
            outputs.iter_mut().zip(&self.outputs).filter(|(_, output)| output.reduced_axes != 0)
        {
            values.fill(0.0);
        }
        if element_count > 0 {
            let output_shapes: Vec<_> =
                self.outputs.iter().map(|output| output.reduce_shape(&shape, true)).collect();
            let shapes =
                inputs.iter().map(|input| input.shape).chain(output_shapes.iter().map(Vec::as_slice));
            let workload = element_count.saturating_mul(self.steps.len().div_ceil(4));
            let jobs =
                split_outermost_loop(&build_loops(&shape, shapes), inputs, &mut outputs, self.thread_count);
            parallel::map(
                workload,
                jobs,
                |mut job| vectorized!(simd => self.run_loops(simd, &job.0, &job.1, &mut job.2)),
            )?;
        }
        for (values, _) in outputs.iter_mut().zip(&self.outputs).filter(|(_, output)| output.is_mean) {
            let addend_count = (element_count / values.len().max(1)) as f32;
            values.iter_mut().for_each(|value| *value /= addend_count);
        }
        Ok(())
    }
}

type Job<'a> = (Vec<Loop>, Vec<&'a [f32]>, Vec<&'a mut [f32]>);

/// Divides the last of `loops` among up to `thread_count` jobs, unless an output is summed along it.
fn split_outermost_loop<'a>(
    loops: &[Loop],
    inputs: &[Tensor<'a>],
    outputs: &'a mut [&mut [f32]],
    thread_count: usize,
) -> Vec<Job<'a>> {
    let Loop { size, strides } = &loops[loops.len() - 1];
    let output_strides = &strides[inputs.len()..];
    let step = if output_strides.contains(&0) { *size } else { size.div_ceil(thread_count) };
    let mut chunks: Vec<_> = outputs.iter_mut().map(|output| &mut **output).collect();
    let create_job = |start: usize| {
        let mut job_loops = loops.to_vec();
        let job_size = step.min(size - start);
        job_loops[loops.len() - 1].size = job_size;
        if loops.len() == 1 {
            job_loops.push(Loop { size: 1, strides: vec![0; strides.len()] });
        }
        let job_inputs = inputs.iter().zip(strides).map(|(input, stride)| &input.values[start * stride..]);
        let job_outputs = chunks.iter_mut().zip(output_strides).map(|(rest, stride)| {
            let len = if job_size == *size { rest.len() } else { job_size * stride };
            rest.split_off_mut(..len).expect("the output has an element for each index")
        });
        (job_loops, job_inputs.collect(), job_outputs.collect())
    };
    (0..*size).step_by(step).map(create_job).collect()
}
