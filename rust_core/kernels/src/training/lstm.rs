//! One direction of an LSTM layer over a whole sequence, and its gradients.
//!
//! The weights have shape [4 × hidden, hidden + features + 1]: their rows are torch's four gates, and their
//! columns multiply the step's *operand*, which is its hidden state, its input and a 1. They are packed once
//! for all steps, and the activations of a step are computed while its product is in the cache.

use std::ops::Range;

use fearless_simd::{Simd, f32x16};

use super::allocation::{AlignedBuffer, collect_vector};
use super::functions::{sigmoid, tanh};
use super::matrix_product::{Product, Strip};
use super::vectors::{add_scaled, copy_values, load_partial, store_partial};
use super::{MAX_PARAMETER, Operator, Tensor, create_shape_error};
use crate::simd::{LANES, vectorized};
use crate::{Result, parallel};

const GATE_COUNT: usize = 4;
/// The saved values of a unit: its four gates, its previous cell state, and the tanh of its next one.
const SAVED_COUNT: usize = GATE_COUNT + 2;
/// The weight gradient is accumulated after about this many pairs of an example and a step.
const CHUNK_ROWS: usize = 256;

pub(super) struct Lstm {
    thread_count: usize,
    /// Forward: (x, hidden state, cell state, weights) → (output, hidden state, cell state, saved values).
    /// Backward: (gradients of the first three of those outputs, weights, saved values) → gradients of the
    /// four inputs. Sequences have shape [batch, steps, size], and states [batch, hidden].
    is_backward: bool,
    is_reversed: bool,
    /// If false, the gradient of x is zero.
    needs_input_gradient: bool,
    step_count: usize,
    feature_count: usize,
    hidden_size: usize,
}

/// The sequence and the two states of the examples that one thread processes.
type Examples<T> = [T; 3];

impl Lstm {
    /// Parses the fields of [`Lstm`] after `thread_count`, in order.
    pub fn parse(parameters: &[usize], thread_count: usize) -> Option<Self> {
        let &[is_backward @ 0..=1, is_reversed @ 0..=1, needs_input_gradient @ 0..=1, ref sizes @ ..] =
            parameters
        else {
            return None;
        };
        let &[step_count, feature_count, hidden_size] = sizes else { return None };
        sizes.iter().all(|size| (1..MAX_PARAMETER).contains(size)).then_some(Self {
            thread_count,
            is_backward: is_backward == 1,
            is_reversed: is_reversed == 1,
            needs_input_gradient: needs_input_gradient == 1,
            step_count,
            feature_count,
            hidden_size,
        })
    }

    fn get_operand_len(&self) -> usize {
        self.hidden_size + self.feature_count + 1
    }

    /// Returns the number of gates, after padding the units to whole vectors.
    fn get_gates_len(&self) -> usize {
        GATE_COUNT * self.hidden_size.next_multiple_of(LANES)
    }

    /// Returns the number of saved values for one step of one example, apart from its operand.
    fn get_activations_len(&self) -> usize {
        SAVED_COUNT * self.hidden_size.next_multiple_of(LANES)
    }

    fn get_saved_len(&self) -> usize {
        self.get_activations_len() + self.get_operand_len().next_multiple_of(LANES)
    }

    /// Returns the position among the gates of the weights' `row`. A vector of units has its gates adjacent.
    fn locate_gate(&self, row: usize) -> usize {
        let (gate, unit) = (row / self.hidden_size, row % self.hidden_size);
        (unit / LANES * GATE_COUNT + gate) * LANES + unit % LANES
    }

    /// Returns the range of the `size` values of `example` in a sequence, at the step that runs `order`-th.
    fn locate_step(&self, example: usize, order: usize, size: usize) -> Range<usize> {
        let step = if self.is_reversed { self.step_count - 1 - order } else { order };
        let start = (example * self.step_count + step) * size;
        start..start + size
    }

    /// Returns the number of columns of the weights whose operand needs a gradient.
    fn count_differentiated_columns(&self) -> usize {
        self.hidden_size + if self.needs_input_gradient { self.feature_count } else { 0 }
    }

    /// Returns `weights` as the packed right operand of each step's product.
    fn pack_weights(&self, weights: &[f32]) -> Result<AlignedBuffer> {
        let (operand_len, gates_len) = (self.get_operand_len(), self.get_gates_len());
        let differentiated_count = self.count_differentiated_columns();
        let column_count =
            if self.is_backward { differentiated_count.next_multiple_of(LANES) } else { operand_len };
        let mut buffer = AlignedBuffer::create_zeros(&[column_count, gates_len])?;
        let (packed, _) = buffer.as_chunks_mut::<LANES>();
        for (row, values) in weights.chunks(operand_len).enumerate() {
            let gate = self.locate_gate(row);
            if self.is_backward {
                for (strip, values) in values[..differentiated_count].chunks(LANES).enumerate() {
                    packed[strip * gates_len + gate][..values.len()].copy_from_slice(values);
                }
            } else {
                for (vector, &value) in packed[gate / LANES * operand_len..].iter_mut().zip(values) {
                    vector[gate % LANES] = value;
                }
            }
        }
        Ok(buffer)
    }

    /// Runs the forward pass. `saved` is ordered by step and then by example.
    #[inline(always)]
    fn run_forward<S: Simd>(
        &self,
        simd: S,
        weights: &[f32],
        [x, initial_hidden, initial_cell]: Examples<&[f32]>,
        [output, hidden, cell]: Examples<&mut [f32]>,
        saved: &mut [f32],
    ) -> Result<()> {
        let Self { hidden_size, feature_count, .. } = *self;
        let example_count = hidden.len() / hidden_size;
        let (operand_len, saved_len) = (self.get_operand_len(), self.get_saved_len());
        let (activations_len, gates_len) = (self.get_activations_len(), self.get_gates_len());
        let gates_stride = gates_len + LANES; // A power of two would map every row to one cache set.
        let mut gates = AlignedBuffer::create_zeros(&[example_count, gates_stride])?;
        let offsets = (0..example_count).map(|row| (row * saved_len + activations_len, row * gates_stride));
        let product = Product::create_packed(collect_vector(offsets)?, operand_len, gates_len);
        hidden.copy_from_slice(initial_hidden);
        cell.copy_from_slice(initial_cell);

        for (order, saved) in saved.chunks_mut(example_count * saved_len).enumerate() {
            for (example, saved) in saved.chunks_mut(saved_len).enumerate() {
                let (state, rest) = saved[activations_len..].split_at_mut(hidden_size);
                copy_values(simd, state, &hidden[example * hidden_size..]);
                let (input, ones) = rest.split_at_mut(feature_count);
                copy_values(simd, input, &x[self.locate_step(example, order, feature_count)]);
                ones.fill(1.0);
            }
            product.multiply_packed(saved, weights, &mut gates);
            for (example, saved) in saved.chunks_mut(saved_len).enumerate() {
                let hidden = &mut hidden[example * hidden_size..][..hidden_size];
                let cell = &mut cell[example * hidden_size..][..hidden_size];
                let gates =
                    gates[example * gates_stride..].as_chunks::<LANES>().0.as_chunks::<GATE_COUNT>().0;
                let saved = saved.as_chunks_mut::<LANES>().0.as_chunks_mut::<SAVED_COUNT>().0;
                // Separate loops have short dependency chains, so the processor overlaps their iterations.
                for ((cell, gates), saved) in cell.chunks_mut(LANES).zip(gates).zip(&mut *saved) {
                    let input_gate = sigmoid(load_partial(simd, &gates[0]));
                    let forget_gate = sigmoid(load_partial(simd, &gates[1]));
                    let candidate = tanh(load_partial(simd, &gates[2]));
                    let previous_cell = load_partial(simd, cell);
                    store_partial(cell, forget_gate * previous_cell + input_gate * candidate);
                    saved[0] = input_gate.into();
                    saved[1] = forget_gate.into();
                    saved[2] = candidate.into();
                    saved[4] = previous_cell.into();
                }
                let states = hidden.chunks_mut(LANES).zip(cell.chunks(LANES));
                for (((hidden, cell), gates), saved) in states.zip(gates).zip(saved) {
                    let output_gate = sigmoid(load_partial(simd, &gates[3]));
                    let activated_cell = tanh(load_partial(simd, cell));
                    store_partial(hidden, output_gate * activated_cell);
                    saved[3] = output_gate.into();
                    saved[5] = activated_cell.into();
                }
                copy_values(simd, &mut output[self.locate_step(example, order, hidden_size)], hidden);
            }
        }
        Ok(())
    }

    /// Runs the backward pass, and returns the weights' gradient with shape [operand, padded gates].
    #[inline(always)]
    fn run_backward<S: Simd>(
        &self,
        simd: S,
        weights: &[f32],
        [output_gradient, final_hidden_gradient, final_cell_gradient]: Examples<&[f32]>,
        [x_gradient, hidden_gradient, cell_gradient]: Examples<&mut [f32]>,
        saved: &[f32],
    ) -> Result<AlignedBuffer> {
        let Self { hidden_size, feature_count, .. } = *self;
        let example_count = hidden_gradient.len() / hidden_size;
        let (operand_len, saved_len) = (self.get_operand_len(), self.get_saved_len());
        let (activations_len, gates_len) = (self.get_activations_len(), self.get_gates_len());
        let chunk_rows = example_count * (CHUNK_ROWS / example_count).clamp(1, self.step_count);
        let (gates_stride, operands_stride) = (gates_len + LANES, chunk_rows + LANES);
        let column_count = self.count_differentiated_columns().next_multiple_of(LANES);
        // The gradients of the gates in the current chunk, and its transposed operands.
        let mut gate_gradients = AlignedBuffer::create_zeros(&[chunk_rows, gates_stride])?;
        let mut operands = AlignedBuffer::create_zeros(&[operand_len, operands_stride])?;
        let mut operand_gradients = AlignedBuffer::create_zeros(&[example_count, column_count])?;
        let mut weight_gradient = AlignedBuffer::create_zeros(&[operand_len, gates_len])?;
        let offsets = (0..example_count).map(|row| (row * gates_stride, row * column_count));
        let step_product = Product::create_packed(collect_vector(offsets)?, gates_len, column_count);
        let offsets = (0..operand_len).map(|row| (row * operands_stride, row * gates_len));
        let mut weight_product = Product {
            row_offsets: collect_vector(offsets)?,
            inner_size: 0, // The number of rows in the current chunk.
            column_count: gates_len,
            right_stride: gates_stride,
        };
        let mut strip = Strip::default();
        hidden_gradient.copy_from_slice(final_hidden_gradient);
        cell_gradient.copy_from_slice(final_cell_gradient);
        x_gradient.fill(0.0);

        for (order, saved) in saved.chunks(example_count * saved_len).enumerate().rev() {
            let first_row = weight_product.inner_size;
            for (example, saved) in saved.chunks(saved_len).enumerate() {
                let row = first_row + example;
                let hidden_gradient = &mut hidden_gradient[example * hidden_size..][..hidden_size];
                let output_gradient = &output_gradient[self.locate_step(example, order, hidden_size)];
                add_scaled(simd, hidden_gradient, output_gradient, 1.0);
                let cell_gradient = &mut cell_gradient[example * hidden_size..][..hidden_size];
                let targets = &mut gate_gradients[row * gates_stride..];
                compute_gate_gradients(simd, saved, hidden_gradient, cell_gradient, targets);
                let columns = operands.chunks_exact_mut(operands_stride);
                columns.zip(&saved[activations_len..]).for_each(|(column, &value)| column[row] = value);
            }
            let step_gradients = &gate_gradients[first_row * gates_stride..];
            step_product.multiply_packed(step_gradients, weights, &mut operand_gradients);
            for (example, gradients) in operand_gradients.chunks(column_count).enumerate() {
                copy_values(simd, &mut hidden_gradient[example * hidden_size..][..hidden_size], gradients);
                if self.needs_input_gradient {
                    let target = &mut x_gradient[self.locate_step(example, order, feature_count)];
                    copy_values(simd, target, &gradients[hidden_size..]);
                }
            }
            weight_product.inner_size += example_count;
            if weight_product.inner_size == chunk_rows || order == 0 {
                weight_product.accumulate(&operands, &gate_gradients, &mut weight_gradient, &mut strip);
                weight_product.inner_size = 0;
            }
        }
        Ok(weight_gradient)
    }
}

/// Writes the gradients of one example's gates to `targets`, and moves `cell_gradient` back by one step.
#[inline(always)]
fn compute_gate_gradients<S: Simd>(
    simd: S,
    saved: &[f32],
    hidden_gradient: &[f32],
    cell_gradient: &mut [f32],
    targets: &mut [f32],
) {
    let saved = saved.as_chunks::<LANES>().0.as_chunks::<SAVED_COUNT>().0;
    let targets = targets.as_chunks_mut::<LANES>().0.as_chunks_mut::<GATE_COUNT>().0;
    let gradients = hidden_gradient.chunks(LANES).zip(cell_gradient.chunks_mut(LANES));
    for (((hidden_gradient, cell_gradient), saved), targets) in gradients.zip(saved).zip(targets) {
        let input_gate: f32x16<S> = load_partial(simd, &saved[0]);
        let (forget_gate, candidate) = (load_partial(simd, &saved[1]), load_partial(simd, &saved[2]));
        let (output_gate, activated_cell) = (load_partial(simd, &saved[3]), load_partial(simd, &saved[5]));
        let hidden = load_partial(simd, hidden_gradient);
        let cell = load_partial(simd, cell_gradient)
            + hidden * output_gate * (1.0 - activated_cell * activated_cell);
        targets[0] = (cell * candidate * (input_gate * (1.0 - input_gate))).into();
        targets[1] = (cell * load_partial(simd, &saved[4]) * (forget_gate * (1.0 - forget_gate))).into();
        targets[2] = (cell * input_gate * (1.0 - candidate * candidate)).into();
        targets[3] = (hidden * activated_cell * (output_gate * (1.0 - output_gate))).into();
        store_partial(cell_gradient, cell * forget_gate);
    }
}

impl Operator for Lstm {
    fn count_inputs(&self) -> usize {
        4 + usize::from(self.is_backward)
    }

    fn compute_output_shapes(&self, inputs: &[Tensor]) -> Result<Vec<Vec<usize>>> {
        let batch_size = *inputs.first().and_then(|input| input.shape.first()).unwrap_or(&0);
        let [x, output, saved] = [self.feature_count, self.hidden_size, self.get_saved_len()]
            .map(|size| vec![batch_size, self.step_count, size]);
        let state = vec![batch_size, self.hidden_size];
        let weights = vec![GATE_COUNT * self.hidden_size, self.get_operand_len()];
        let (input_shapes, output_shapes) = match self.is_backward {
            false => (vec![&x, &state, &state, &weights], [&output, &state, &state, &saved]),
            true => (vec![&output, &state, &state, &weights, &saved], [&x, &state, &state, &weights]),
        };
        if batch_size == 0 || !inputs.iter().map(|input| input.shape).eq(input_shapes) {
            return Err(create_shape_error(inputs));
        }
        Ok(output_shapes.map(Vec::clone).into())
    }

    fn run(&self, inputs: &[Tensor], outputs: Vec<&mut [f32]>) -> Result<()> {
        self.compute_output_shapes(inputs)?;
        let Ok([sequence, hidden, cell, last_output]) = <[_; 4]>::try_from(outputs) else {
            return Err(create_shape_error(inputs));
        };
        let weights = self.pack_weights(inputs[3].values)?;
        // The threads share the examples, in the same way in both passes.
        let batch_size = inputs[0].shape[0];
        let examples_per_job = batch_size.div_ceil(self.thread_count);
        let get_job_len = |len: usize| len / batch_size * examples_per_job;
        let get_job_input = |index: usize, job: usize| {
            let values = inputs[index].values;
            values.chunks(get_job_len(values.len())).nth(job).expect("each input has every example")
        };
        let [sequences, hiddens, cells] =
            [sequence, hidden, cell].map(|values| values.chunks_mut(get_job_len(values.len())));
        let jobs = sequences.zip(hiddens).zip(cells).enumerate().map(|(job, ((sequence, hidden), cell))| {
            (job, [0, 1, 2].map(|index| get_job_input(index, job)), [sequence, hidden, cell])
        });
        let workload = weights.len().saturating_mul(batch_size * self.step_count) / 4;
        if !self.is_backward {
            let jobs = jobs.zip(last_output.chunks_mut(get_job_len(last_output.len())));
            parallel::map(workload, jobs, |((_, inputs, outputs), saved)| {
                // `saved` is this job's part of the last output.
                vectorized!(simd => self.run_forward(simd, &weights, inputs, outputs, saved))
            })?;
            return Ok(());
        }
        let gradients = parallel::map(workload, jobs, |(job, inputs, outputs)| {
            let saved = get_job_input(4, job);
            vectorized!(simd => self.run_backward(simd, &weights, inputs, outputs, saved))
        })?;
        last_output.fill(0.0);
        for gradient in &gradients {
            for (row, targets) in last_output.chunks_mut(self.get_operand_len()).enumerate() {
                let values = gradient[self.locate_gate(row)..].iter().step_by(self.get_gates_len());
                targets.iter_mut().zip(values).for_each(|(target, value)| *target += value);
            }
        }
        Ok(())
    }
}
