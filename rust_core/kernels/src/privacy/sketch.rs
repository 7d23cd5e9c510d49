//! A low-rank sketch that is linear in its matrix, so that the sketches of a cohort can be summed under
//! masks.
//!
//! For orthonormal bases U and V, the sketch of a matrix M is UᵀM and (I - UUᵀ)MV. It determines all of M but
//! the remainder (I - UUᵀ)M(I - VVᵀ). Matrices are row-major, and each vector of a basis is contiguous.

use crate::linalg::{self, Matrix, multiply, view, view_columns, view_rows, view_transposed};
use crate::{Error, Result};

/// The bases U and V of one matrix.
pub struct Bases {
    left: Matrix,
    right: Matrix,
}

impl Bases {
    /// Orthonormalizes the `rank` vectors in each of `left` and `right`. A dependent vector becomes zero.
    ///
    /// # Errors
    ///
    /// Fails unless both slices hold `rank` nonempty vectors.
    pub fn new(left: &[f32], right: &[f32], rank: usize) -> Result<Self> {
        if [left, right].iter().any(|side| side.is_empty() || !side.len().is_multiple_of(rank)) {
            return Err(Error::InvalidArgument(format!("each basis must have {rank} vectors")));
        }
        let [left, right] = [left, right].map(|side| {
            let mut basis = Matrix::from_column_slice(side.len() / rank, rank, side);
            linalg::orthonormalize(&mut basis, 0);
            basis
        });
        Ok(Self { left, right })
    }

    /// Returns the sketch of `matrix`, and replaces `matrix` by the remainder.
    ///
    /// # Errors
    ///
    /// Fails if the size of `matrix` does not match the bases.
    pub fn project(&self, matrix: &mut [f32]) -> Result<Vec<f32>> {
        let row_count = self.left.nrows();
        check_len("matrix", matrix, row_count * self.right.nrows())?;
        let row_sketch = multiply(1.0, view_columns(matrix, row_count), view(&self.left));
        subtract(matrix, &multiply(1.0, view(&row_sketch), view_transposed(&self.left)));
        let column_sketch = multiply(1.0, view_rows(matrix, row_count), view(&self.right));
        subtract(matrix, &multiply(1.0, view(&self.right), view_transposed(&column_sketch)));
        Ok([row_sketch.as_slice(), column_sketch.as_slice()].concat())
    }

    /// Returns the part of a matrix that its `sketch` determines.
    ///
    /// # Errors
    ///
    /// Fails if the size of `sketch` does not match the bases.
    pub fn reconstruct(&self, sketch: &[f32]) -> Result<Vec<f32>> {
        check_len("sketch", sketch, self.left.len() + self.right.len())?;
        let (row_sketch, column_sketch) = sketch.split_at(self.right.len());
        let rank = self.left.ncols();
        // The columns of this transpose are the rows of the matrix.
        let mut transposed = multiply(1.0, view_columns(row_sketch, rank), view_transposed(&self.left));
        transposed += multiply(1.0, view(&self.right), view_rows(column_sketch, rank));
        Ok(transposed.data.into())
    }

    /// Returns the orthonormal vectors of U and of V.
    pub fn vectors(&self) -> (&[f32], &[f32]) {
        (self.left.as_slice(), self.right.as_slice())
    }
}

fn check_len(name: &str, values: &[f32], expected: usize) -> Result<()> {
    if values.len() == expected {
        return Ok(());
    }
    Err(Error::InvalidArgument(format!(
        "the {name} has {} values, and the bases need {expected}",
        values.len()
    )))
}

fn subtract(values: &mut [f32], other: &Matrix) {
    values.iter_mut().zip(other.as_slice()).for_each(|(value, other)| *value -= other);
}
