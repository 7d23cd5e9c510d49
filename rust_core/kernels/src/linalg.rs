//! Dense linear algebra on nalgebra: products of strided views, orthonormalization, and a truncated SVD.
//!
//! Products use the processor's fused multiply-add if it has one, so their last bits differ between
//! processors. Nothing that two machines must agree on may be computed here.
#![forbid(unsafe_code)]

use nalgebra::{DMatrix, DMatrixView, Dyn, RealField};

use crate::simd::{LANES, vectorized};

/// An owned matrix, whose columns are contiguous.
pub type Matrix<T = f32> = DMatrix<T>;
pub type MatrixView<'a, T = f32> = DMatrixView<'a, T, Dyn, Dyn>;

/// Returns `values` as a matrix of `row_count` contiguous rows. Its transpose is `view_columns`.
pub fn view_rows<T: RealField>(values: &[T], row_count: usize) -> MatrixView<'_, T> {
    let column_count = values.len() / row_count;
    MatrixView::from_slice_with_strides(values, row_count, column_count, column_count, 1)
}

/// Returns `values` as a matrix of `column_count` contiguous columns.
pub fn view_columns<T: RealField>(values: &[T], column_count: usize) -> MatrixView<'_, T> {
    let row_count = values.len() / column_count;
    MatrixView::from_slice_with_strides(values, row_count, column_count, 1, row_count)
}

/// Returns a view of `matrix`, which must have a column.
pub fn view<T: RealField>(matrix: &Matrix<T>) -> MatrixView<'_, T> {
    view_columns(matrix.as_slice(), matrix.ncols())
}

/// Returns a view of the transpose of `matrix`, which must have a column.
pub fn view_transposed<T: RealField>(matrix: &Matrix<T>) -> MatrixView<'_, T> {
    view_rows(matrix.as_slice(), matrix.ncols())
}

/// Returns `factor * left * right`.
pub fn multiply<T: RealField>(factor: T, left: MatrixView<T>, right: MatrixView<T>) -> Matrix<T> {
    let mut product = Matrix::zeros(left.nrows(), right.ncols());
    if left.ncols().min(left.nrows()).min(right.ncols()) > 5 {
        product.gemm(factor, &left, &right, T::zero());
    } else {
        // nalgebra multiplies thin matrices with a kernel that needs contiguous columns.
        product.gemm(factor, &left.clone_owned(), &right.clone_owned(), T::zero());
    }
    product
}

/// Returns the largest magnitude in `values`.
pub fn max_abs(values: &[f32]) -> f32 {
    f32::from_bits(
        vectorized!(_ => values.iter().fold(0, |maximum, value| maximum.max(value.abs().to_bits()))),
    )
}

/// Returns the dot product of `a` and `b`.
#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut sums = [0.0; LANES];
    let (a, b) = (a.as_chunks::<LANES>(), b[..a.len()].as_chunks::<LANES>());
    for (a, b) in a.0.iter().zip(b.0) {
        (0..LANES).for_each(|lane| sums[lane] += a[lane] * b[lane]);
    }
    sums.iter().sum::<f32>() + a.1.iter().zip(b.1).map(|(a, b)| a * b).sum::<f32>()
}

/// Makes each column of `matrix` from `first_column` on orthonormal to all columns before it. A column in
/// their span becomes zero.
pub fn orthonormalize(matrix: &mut Matrix, first_column: usize) {
    let (row_count, column_count) = matrix.shape();
    vectorized!(_ => for index in first_column..column_count {
        let (earlier, rest) = matrix.as_mut_slice().split_at_mut(index * row_count);
        let column = &mut rest[..row_count];
        let mut squared_norm = dot(column, column);
        // A projection that cancels most of the column leaves rounding errors, so it is repeated.
        let mut scale = 0.0;
        for _ in 0..3 {
            for other in earlier.chunks_exact(row_count) {
                let overlap = dot(column, other);
                column.iter_mut().zip(other).for_each(|(value, other)| *value -= overlap * other);
            }
            let previous = std::mem::replace(&mut squared_norm, dot(column, column));
            if squared_norm > 1e-3 * previous && squared_norm > 1e-30 {
                scale = squared_norm.sqrt().recip();
                break;
            }
        }
        column.iter_mut().for_each(|value| *value *= scale);
    });
}

/// A randomized block Krylov SVD (Musco and Musco, 2015), whose rank can be increased. It needs far fewer
/// passes than power iteration where the singular values are close together, as in a residual.
pub struct TruncatedSvd<'a> {
    matrix: MatrixView<'a>,
    transposed: MatrixView<'a>,
    /// The factor that gives `matrix` a Frobenius norm of 1.
    scale: f32,
    /// Orthonormal columns that approximately span the leading left singular vectors.
    basis: Matrix,
    /// `scale * transposed * basis`.
    projection: Matrix,
}

impl<'a> TruncatedSvd<'a> {
    /// Creates a decomposition of rank 0 of `scale * matrix`, whose transpose is `transposed`.
    pub fn new(matrix: MatrixView<'a>, transposed: MatrixView<'a>, scale: f32) -> Self {
        let (basis, projection) = (Matrix::zeros(matrix.nrows(), 0), Matrix::zeros(matrix.ncols(), 0));
        Self { matrix, transposed, scale, basis, projection }
    }

    pub fn rank(&self) -> usize {
        self.basis.ncols()
    }

    /// Increases the rank by `count`. The first call draws a fixed pseudorandom start, and each later one
    /// takes a Krylov step from the newest vectors, so `count` must not grow from one call to the next.
    pub fn extend(&mut self, count: usize) {
        let (rank, row_count, column_count) = (self.rank(), self.matrix.nrows(), self.matrix.ncols());
        let block = if rank == 0 {
            let mut state = 0u64;
            let start = Matrix::from_fn(column_count, count, |_, _| {
                // Knuth's 64-bit linear congruential generator.
                state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
                (state >> 32) as i32 as f32 / i32::MAX as f32
            });
            multiply(self.scale, self.matrix, view(&start))
        } else {
            let newest = &self.projection.as_slice()[(rank - count) * column_count..];
            multiply(self.scale, self.matrix, view_columns(newest, count))
        };
        append_columns(&mut self.basis, &block);
        orthonormalize(&mut self.basis, rank);
        let projection = self.project(view_columns(&self.basis.as_slice()[rank * row_count..], count));
        append_columns(&mut self.projection, &projection);
    }

    /// Returns the product of the scaled matrix's transpose and `vectors`.
    pub fn project(&self, vectors: MatrixView) -> Matrix {
        multiply(self.scale, self.transposed, vectors)
    }

    /// Returns the squared singular values in descending order, and the left singular vectors as columns.
    pub fn decompose(&self) -> (Vec<f64>, Matrix) {
        let gram = multiply(1.0, view_transposed(&self.projection), view(&self.projection));
        let eigen = gram.cast::<f64>().symmetric_eigen();
        let mut order: Vec<_> = (0..self.rank()).collect();
        order.sort_by(|&a, &b| eigen.eigenvalues[b].total_cmp(&eigen.eigenvalues[a]));
        let rotation = eigen.eigenvectors.select_columns(&order).cast::<f32>();
        let energies = order.iter().map(|&index| eigen.eigenvalues[index].max(0.0)).collect();
        (energies, multiply(1.0, view(&self.basis), view(&rotation)))
    }
}

fn append_columns(matrix: &mut Matrix, columns: &Matrix) {
    let mut values: Vec<_> = std::mem::take(matrix).data.into();
    values.extend_from_slice(columns.as_slice());
    *matrix = Matrix::from_vec(columns.nrows(), values.len() / columns.nrows(), values);
}
