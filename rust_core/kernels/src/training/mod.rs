//! Operators that replace parts of a graph on a device: fused elementwise expressions, convolutions and LSTM
//! layers. `fedge/model/kernels` generates their integer codes.
//!
//! All tensors are float32 and row-major. No result depends on the number of threads that computes it, except
//! by rounding.

mod allocation;
mod convolution;
mod elementwise;
mod elementwise_steps;
mod functions;
mod lstm;
mod matrix_product;
mod vectors;
mod winograd;

use crate::{Error, Result};

/// The limit on each size in a code, which keeps the product of any two within a `usize`.
const MAX_PARAMETER: usize = 1 << (usize::BITS / 2 - 1);

/// An input of an operator.
#[derive(Clone, Copy)]
pub struct Tensor<'a> {
    pub shape: &'a [usize],
    pub values: &'a [f32],
}

/// A computation from input tensors to output tensors.
pub trait Operator: Sync {
    /// Returns the number of input tensors.
    fn count_inputs(&self) -> usize;

    /// Returns the shape of each output.
    ///
    /// # Errors
    ///
    /// Returns [`Error::InvalidArgument`] if the number or the shapes of `inputs` do not fit the operator.
    fn compute_output_shapes(&self, inputs: &[Tensor]) -> Result<Vec<Vec<usize>>>;

    /// Overwrites `outputs`, which must have the sizes from [`Operator::compute_output_shapes`].
    ///
    /// # Errors
    ///
    /// Returns [`Error::InvalidArgument`] if `inputs` do not fit the operator, or if there is no memory.
    fn run(&self, inputs: &[Tensor], outputs: Vec<&mut [f32]>) -> Result<()>;
}

/// Returns the operator that `code` describes: its kind, its maximum number of threads and its parameters.
///
/// # Errors
///
/// Returns [`Error::InvalidArgument`] if `code` is invalid.
pub fn parse_operator(code: &[i64]) -> Result<Box<dyn Operator>> {
    let code: Option<Vec<usize>> = code.iter().map(|&value| usize::try_from(value).ok()).collect();
    let operator: Option<Box<dyn Operator>> = match code.as_deref() {
        Some(&[0, thread_count @ (1..), ref parameters @ ..]) => {
            elementwise::Program::parse(parameters, thread_count).map(|program| Box::new(program) as _)
        }
        Some(&[1, thread_count @ (1..), ref parameters @ ..]) => {
            convolution::Convolution::parse(parameters, thread_count).map(|kernel| Box::new(kernel) as _)
        }
        Some(&[2, thread_count @ (1..), ref parameters @ ..]) => {
            lstm::Lstm::parse(parameters, thread_count).map(|kernel| Box::new(kernel) as _)
        }
        Some(&[3, thread_count @ (1..)]) => Some(Box::new(winograd::Winograd { thread_count })),
        _ => None,
    };
    operator.ok_or_else(|| Error::InvalidArgument("the code of a kernel is invalid".into()))
}

fn create_shape_error(inputs: &[Tensor]) -> Error {
    let shapes: Vec<_> = inputs.iter().map(|input| input.shape).collect();
    Error::InvalidArgument(format!("a kernel cannot take inputs of the shapes {shapes:?}"))
}
