//! Runs elementwise instructions on one chunk of elements at a time, with the last result in registers.

use fearless_simd::{Select, Simd, SimdBase, SimdFloat, f32x16};

use super::functions;
use crate::simd::{LANES, load, prefetch_at, vectorized};

/// The accumulator fills 12 of AVX2's 16 registers, and 24 of NEON's 32.
const VECTOR_COUNT: usize = 6;
pub(super) const CHUNK_LEN: usize = VECTOR_COUNT * LANES;
const PREFETCH_DISTANCE: usize = 5 * CHUNK_LEN;
/// The opcode that writes or adds its operand to an output. The others index [`OPERATIONS`], from 1.
pub(super) const STORE: usize = 0;
pub(super) const LAST_OPCODE: usize = OPERATIONS.len();

/// `left` and `right` are slots: first the inputs, and then the registers. So is `target`, except for
/// [`STORE`], where it is the index of an output. A unary operation has its operand in both.
#[derive(Clone, Copy)]
pub(super) struct Instruction {
    pub opcode: usize,
    pub target: usize,
    pub left: usize,
    pub right: usize,
}

/// What a step does to the accumulator, which is the left operand unless the name says `Reversed`. A boolean
/// is 0 or 1.
#[derive(Clone, Copy, PartialEq)]
#[rustfmt::skip]
enum Operation {
    Load, Spill, Store, Square,
    Add, Sub, Mul, Div, Max, Min, Greater, GreaterOrEqual, Equal, Keep, Drop,
    ReversedSub, ReversedDiv, Less, LessOrEqual, ReversedKeep, ReversedDrop,
    Relu, Neg, Sqrt, Reciprocal, Exp, Sigmoid, Tanh, Erf, Abs, Not,
}

/// Each opcode's operation, and if it is binary, the one that has the accumulator as its right operand.
#[rustfmt::skip]
const OPERATIONS: [(Operation, Option<Operation>); 21] = {
    use Operation::*;
    [
        (Add, Some(Add)), (Sub, Some(ReversedSub)), (Mul, Some(Mul)), (Div, Some(ReversedDiv)),
        (Max, Some(Max)), (Min, Some(Min)), (Greater, Some(Less)), (GreaterOrEqual, Some(LessOrEqual)),
        (Equal, Some(Equal)), (Keep, Some(ReversedKeep)), (Drop, Some(ReversedDrop)),
        (Relu, None), (Neg, None), (Sqrt, None), (Reciprocal, None), (Exp, None), (Sigmoid, None),
        (Tanh, None), (Erf, None), (Abs, None), (Not, None),
    ]
};

/// An operation, and the slot that it reads or spills to, or the output that it stores to.
#[derive(Clone, Copy)]
pub(super) struct Step(Operation, usize);

/// Translates the valid `instructions`, which have `slot_count` slots, to steps.
pub(super) fn translate_instructions(instructions: &[Instruction], slot_count: usize) -> Vec<Step> {
    let mut steps = Vec::new();
    let mut accumulated_slot = None;
    for &Instruction { opcode, target, left, right } in instructions {
        let (operation, reversed) =
            if opcode == STORE { (Operation::Store, None) } else { OPERATIONS[opcode - 1] };
        let reversed = reversed.filter(|_| accumulated_slot == Some(right) && left != right);
        if reversed.is_none() && accumulated_slot != Some(left) {
            steps.push(Step(Operation::Load, left));
        }
        steps.push(match (operation, reversed) {
            (_, Some(reversed)) => Step(reversed, left),
            (Operation::Store, _) => Step(operation, target),
            (Operation::Mul, _) if left == right => Step(Operation::Square, left),
            _ => Step(operation, right),
        });
        accumulated_slot = Some(if opcode == STORE { left } else { target });
        if opcode != STORE {
            steps.push(Step(Operation::Spill, target));
        }
    }
    // Most results are read only from the accumulator.
    let mut is_read = vec![false; slot_count];
    steps.reverse();
    steps.retain(|&Step(operation, slot)| match operation {
        Operation::Spill => std::mem::take(&mut is_read[slot]),
        Operation::Store | Operation::Square => true,
        _ => {
            is_read[slot] |= !OPERATIONS.contains(&(operation, None));
            true
        }
    });
    steps.reverse();
    steps
}

/// Where a slot's values are, for the elements of the current block.
#[derive(Clone, Copy)]
pub(super) enum Source<'a> {
    /// One chunk for all elements, which the buffer holds at the slot's index.
    Chunk,
    /// The buffer, from this offset.
    Buffer(usize),
    Input(&'a [f32]),
}

/// Where the values that an output receives for the current block go.
#[derive(Clone, Copy)]
pub(super) enum Target {
    /// The buffer, from this offset.
    Buffer(usize),
    /// The output itself, from this offset.
    Output(usize),
}

/// The memory of a block of at least [`CHUNK_LEN`] elements.
pub(super) struct Block<'a, 'b> {
    pub len: usize,
    pub sources: &'a [Source<'a>],
    pub targets: &'a [Target],
    pub buffer: &'a mut [f32],
    pub outputs: &'a mut [&'b mut [f32]],
}

/// An unrolled loop. One loop that the compiler left rolled would move the accumulator to memory for all.
macro_rules! for_each_vector {
    ($index:ident => $body:expr) => {
        for_each_vector!($index in [0, 1, 2, 3, 4, VECTOR_COUNT - 1] => $body)
    };
    ($index:ident in [$($value:expr),*] => $body:expr) => {{
        $(let $index = $value; $body;)*
    }};
}

/// Runs `steps` on each element of `block`.
#[inline(never)]
pub(super) fn run_steps(steps: &[Step], block: Block) {
    vectorized!(simd => run_chunks(simd, steps, block));
}

#[inline(always)]
fn run_chunks<S: Simd>(simd: S, steps: &[Step], Block { len, sources, targets, buffer, outputs }: Block) {
    let (zero, one) = (f32x16::splat(simd, 0.0), f32x16::splat(simd, 1.0));
    let mut accumulator = [zero; VECTOR_COUNT];
    for start in (0..len).step_by(CHUNK_LEN) {
        let start = start.min(len - CHUNK_LEN); // The last chunk may repeat elements.
        for &Step(operation, slot) in steps {
            macro_rules! apply {
                (|$a:pat_param| $value:expr) => {
                    for_each_vector!(index => {
                        let $a = accumulator[index];
                        accumulator[index] = $value;
                    })
                };
                (|$a:pat_param, $b:pat_param| $value:expr) => {{
                    let values = match sources[slot] {
                        Source::Chunk => &buffer[slot * CHUNK_LEN..],
                        Source::Buffer(offset) => &buffer[offset + start..],
                        Source::Input(values) => {
                            let offset = size_of::<f32>() * (start + PREFETCH_DISTANCE);
                            prefetch_at(bytemuck::cast_slice(values), offset, size_of::<f32>() * CHUNK_LEN);
                            &values[start..]
                        }
                    };
                    let (vectors, _) = values[..CHUNK_LEN].as_chunks();
                    for_each_vector!(index => {
                        let ($a, $b) = (accumulator[index], load(simd, &vectors[index]));
                        accumulator[index] = $value;
                    })
                }};
            }
            match operation {
                Operation::Spill | Operation::Store => {
                    let values = match (operation == Operation::Store).then(|| targets[slot]) {
                        None => &mut buffer[slot * CHUNK_LEN..],
                        Some(Target::Buffer(offset)) => &mut buffer[offset + start..],
                        Some(Target::Output(offset)) => &mut outputs[slot][offset + start..],
                    };
                    let (vectors, _) = values[..CHUNK_LEN].as_chunks_mut::<LANES>();
                    for_each_vector!(index => vectors[index] = accumulator[index].into());
                }
                Operation::Load => apply!(|_, b| b),
                Operation::Square => apply!(|a| a * a),
                Operation::Add => apply!(|a, b| a + b),
                Operation::Sub => apply!(|a, b| a - b),
                Operation::Mul => apply!(|a, b| a * b),
                Operation::Div => apply!(|a, b| a / b),
                // Both keep a NaN in either operand.
                Operation::Max => apply!(|a, b| a.simd_eq(a).select(a.simd_gt(b).select(a, b), a)),
                Operation::Min => apply!(|a, b| a.simd_eq(a).select(a.simd_lt(b).select(a, b), a)),
                Operation::Greater => apply!(|a, b| a.simd_gt(b).select(one, zero)),
                Operation::GreaterOrEqual => apply!(|a, b| a.simd_ge(b).select(one, zero)),
                Operation::Equal => apply!(|a, b| a.simd_eq(b).select(one, zero)),
                Operation::Keep => apply!(|a, b| b.simd_eq(zero).select(zero, a)),
                Operation::Drop => apply!(|a, b| b.simd_eq(zero).select(a, zero)),
                Operation::ReversedSub => apply!(|a, b| b - a),
                Operation::ReversedDiv => apply!(|a, b| b / a),
                Operation::Less => apply!(|a, b| a.simd_lt(b).select(one, zero)),
                Operation::LessOrEqual => apply!(|a, b| a.simd_le(b).select(one, zero)),
                Operation::ReversedKeep => apply!(|a, b| a.simd_eq(zero).select(zero, b)),
                Operation::ReversedDrop => apply!(|a, b| a.simd_eq(zero).select(b, zero)),
                Operation::Relu => apply!(|a| a.simd_lt(zero).select(zero, a)),
                Operation::Neg => apply!(|a| -a),
                Operation::Sqrt => apply!(|a| a.sqrt()),
                Operation::Reciprocal => apply!(|a| one / a),
                Operation::Exp | Operation::Sigmoid | Operation::Tanh | Operation::Erf => {
                    let mut chunk = [[0.0; LANES]; VECTOR_COUNT];
                    for_each_vector!(index => chunk[index] = accumulator[index].into());
                    apply_function(simd, operation, &mut chunk);
                    for_each_vector!(index => accumulator[index] = load(simd, &chunk[index]));
                }
                Operation::Abs => apply!(|a| a.abs()),
                Operation::Not => apply!(|a| a.simd_eq(zero).select(one, zero)),
            }
        }
    }
}

/// Applies a transcendental `operation` to `chunk`. If inlined, its registers would displace the accumulator.
#[inline(never)]
fn apply_function<S: Simd>(simd: S, operation: Operation, chunk: &mut [[f32; LANES]; VECTOR_COUNT]) {
    macro_rules! apply {
        ($function:path) => {
            for_each_vector!(index => chunk[index] = $function(load(simd, &chunk[index])).into())
        };
    }
    simd.vectorize(
        #[inline(always)]
        || match operation {
            Operation::Exp => apply!(functions::exp),
            Operation::Sigmoid => apply!(functions::sigmoid),
            Operation::Tanh => apply!(functions::tanh),
            _ => apply!(functions::erf),
        },
    );
}
