//! A matrix as a sum of scaled outer products of integer vectors.

use fearless_simd::{Simd, SimdBase, f32x16};
use half::bf16;
use nalgebra::DMatrixViewMut;

use super::scalars::read_scale;
use crate::codec::vectors::{VectorCoding, decode_vectors, encode_vectors};
use crate::codec::wire::{Reader, write_varint};
use crate::linalg::{Matrix, dot, max_abs, multiply, view, view_transposed};
use crate::simd::{LANES, load, vectorized};
use crate::{Error, Result};

/// This limits the work that a payload can cause, which is the rank times the number of values.
pub const MAX_RANK: usize = 64;
/// The squared norm of a sum of components must be at least this fraction of theirs. Otherwise rounding
/// errors could make the expanded matrix far larger than its computed norm.
const MIN_ENERGY_RATIO: f64 = 1e-4;

/// The matrix `left * diag(scales) * right^T`. Both factors hold integers, in one column per component.
#[derive(Debug)]
pub struct Factors {
    pub scales: Vec<bf16>,
    pub left: Matrix,
    pub right: Matrix,
}

impl Factors {
    pub fn rank(&self) -> usize {
        self.scales.len()
    }

    /// Appends the number of rows, the scales, and both factors in one stream, whose coding it returns.
    pub fn write(&self, out: &mut Vec<u8>) -> VectorCoding {
        write_varint(out, self.left.nrows());
        self.scales.iter().for_each(|scale| out.extend(scale.to_le_bytes()));
        let to_vectors =
            |factor: &Matrix| (factor.as_slice().iter().map(|&value| value as i32).collect(), factor.nrows());
        encode_vectors(&mut [&self.left, &self.right].map(to_vectors), out)
    }

    /// Parses all of `reader` as a matrix of `len` values with this `rank`.
    pub fn parse(mut reader: Reader, len: usize, rank: usize, coding: VectorCoding) -> Result<Self> {
        let row_count = reader.read_varint()?;
        if row_count == 0
            || !len.is_multiple_of(row_count)
            || rank > MAX_RANK.min(row_count).min(len / row_count)
        {
            return Err(Error::Corrupted("the shape or the rank of a factorization is invalid"));
        }
        let scales = (0..rank).map(|_| read_scale(&mut reader)).collect::<Result<_>>()?;
        let factors = decode_vectors(coding, reader.0, [(rank, row_count), (rank, len / row_count)])?;
        let [left, right] = factors.map(|integers| {
            let len = integers.len() / rank;
            Matrix::from_vec(len, rank, integers.into_iter().map(|integer| integer as f32).collect())
        });
        Ok(Self { scales, left, right })
    }

    pub fn max_abs_bound(&self) -> f64 {
        // At least 1, so that the bound also covers the product of a scale and one factor.
        let get_bound = |factor: &Matrix, index: usize| {
            f64::from(max_abs(&factor.as_slice()[index * factor.nrows()..][..factor.nrows()])).max(1.0)
        };
        let bounds = self.scales.iter().enumerate().map(|(index, scale)| {
            scale.to_f64().abs() * get_bound(&self.left, index) * get_bound(&self.right, index)
        });
        // The margin covers the rounding errors of the expansion.
        bounds.sum::<f64>() * 1.001
    }

    /// Returns the squared norm, from the Gram matrices of the factors. Fails if the components cancel.
    pub fn compute_sum_of_squares(&self) -> Result<f64> {
        let (left, right) = (compute_gram(&self.left), compute_gram(&self.right));
        let scales: Vec<_> = self.scales.iter().map(|scale| scale.to_f64()).collect();
        let products = left
            .component_mul(&right)
            .map_with_location(|row, column, product| product * scales[row] * scales[column]);
        if products.sum() >= MIN_ENERGY_RATIO * products.trace() {
            Ok(products.sum())
        } else {
            Err(Error::Corrupted("the components of a factorization cancel each other"))
        }
    }

    /// Computes `out += sign * values[start..]`. The order of the operations is fixed, and none is fused.
    pub fn expand_onto(&self, sign: f32, mut start: usize, mut out: &mut [f32]) {
        let column_count = self.right.nrows();
        let scales: Vec<_> = self.scales.iter().map(|scale| sign * scale.to_f32()).collect();
        let mut terms = Vec::with_capacity(self.rank());
        vectorized!(simd => while !out.is_empty() {
            let (row, column) = (start / column_count, start % column_count);
            let part = out.split_off_mut(..out.len().min(column_count - column)).expect("the length fits");
            start += part.len();
            terms.clear();
            for (index, right) in self.right.as_slice().chunks_exact(column_count).enumerate() {
                let factor = scales[index] * self.left[(row, index)];
                if factor != 0.0 {
                    terms.push((factor, &right[column..]));
                }
            }
            add_terms(simd, &terms, part);
        });
    }

    /// Computes `sums += weight * values` as one matrix product that accumulates into `sums`.
    pub fn add_to(&self, weight: f64, sums: &mut [f64]) {
        let (left, right) = self.widen(weight);
        // Contiguous rows are the contiguous columns of the transpose.
        let mut transposed = DMatrixViewMut::from_slice(sums, right.nrows(), left.nrows());
        transposed.gemm(1.0, &right, &left.transpose(), 1.0);
    }

    /// Returns both factors in float64, with `weight` and the scales multiplied into the left one.
    fn widen(&self, weight: f64) -> (Matrix<f64>, Matrix<f64>) {
        let widen = |factor: &Matrix| {
            let values = factor.as_slice().iter().map(|&value| f64::from(value));
            Matrix::from_vec(factor.nrows(), factor.ncols(), values.collect())
        };
        let mut left = widen(&self.left);
        left.column_iter_mut()
            .zip(&self.scales)
            .for_each(|(mut column, scale)| column *= weight * scale.to_f64());
        (left, widen(&self.right))
    }
}

/// Adds each `factor * vector` of `terms` to `out`, in order.
#[inline(always)]
fn add_terms<S: Simd>(simd: S, terms: &[(f32, &[f32])], out: &mut [f32]) {
    let tiled_len = add_terms_in_tiles::<S, 4>(simd, terms, out, 0);
    let tiled_len = add_terms_in_tiles::<S, 1>(simd, terms, out, tiled_len);
    if tiled_len < out.len() {
        for (factor, vector) in terms {
            let pairs = out[tiled_len..].iter_mut().zip(&vector[tiled_len..]);
            pairs.for_each(|(slot, value)| *slot += factor * value);
        }
    }
}

/// Adds `terms` to `out[start..]` in tiles of `WIDTH` vectors, which stay in registers for all terms. Returns
/// the index after the last whole tile.
#[inline(always)]
fn add_terms_in_tiles<S: Simd, const WIDTH: usize>(
    simd: S,
    terms: &[(f32, &[f32])],
    out: &mut [f32],
    mut start: usize,
) -> usize {
    for tile in out[start..].as_chunks_mut::<LANES>().0.as_chunks_mut::<WIDTH>().0 {
        let mut sums = [f32x16::splat(simd, 0.0); WIDTH];
        for (sum, values) in sums.iter_mut().zip(&*tile) {
            *sum = load(simd, values);
        }
        let end = start + WIDTH * LANES;
        for &(factor, vector) in terms {
            let vectors = vector[start..end].as_chunks().0;
            for index in 0..WIDTH {
                sums[index] += load(simd, &vectors[index]) * factor;
            }
        }
        for (values, sum) in tile.iter_mut().zip(&sums) {
            sum.store_array(values);
        }
        start = end;
    }
    start
}

/// Returns the inner products of the columns of `factor`.
fn compute_gram(factor: &Matrix) -> Matrix<f64> {
    let (len, rank) = factor.shape();
    // Sums of integers are exact in float32 while they stay below 2^24.
    if max_abs(factor.as_slice()).powi(2) * len as f32 >= (1 << f32::MANTISSA_DIGITS) as f32 {
        let wide = factor.map(f64::from);
        return multiply(1.0, view_transposed(&wide), view(&wide));
    }
    let mut gram = Matrix::zeros(rank, rank);
    let columns = factor.as_slice().chunks_exact(len).enumerate();
    vectorized!(_ => for (index, column) in columns.clone() {
        for (other_index, other) in columns.clone().take(index + 1) {
            gram[(index, other_index)] = dot(column, other).into();
        }
    });
    gram.fill_upper_triangle_with_lower_triangle();
    gram
}

#[cfg(test)]
mod tests {
    use super::*;

    fn make_factors(scales: [f32; 2]) -> Factors {
        let left = Matrix::from_fn(5, 2, |row, _| row as f32 - 1.0);
        Factors { scales: scales.map(bf16::from_f32).into(), left, right: Matrix::repeat(6, 2, 3.0) }
    }

    #[test]
    fn components_that_cancel_are_rejected() {
        assert_eq!(make_factors([2.0, -1.0]).compute_sum_of_squares(), Ok(15.0 * 54.0));
        assert!(make_factors([1e30, -1e30]).compute_sum_of_squares().is_err());
    }

    #[test]
    fn expansion_has_the_bits_of_a_scalar_loop() {
        let make_factor = |len| Matrix::from_fn(len, 3, |row, column| ((row * 7 + column) % 11) as f32 - 4.0);
        for column_count in [3, 16, 64, 101, 150] {
            let scales = [0.3, -1.7e-3, 41.0].map(bf16::from_f32).into();
            let factors = Factors { scales, left: make_factor(4), right: make_factor(column_count) };
            let compute_value = |index: usize| {
                (0..3).fold(0.1, |sum, component| {
                    let left =
                        -factors.scales[component].to_f32() * factors.left[(index / column_count, component)];
                    sum + left * factors.right[(index % column_count, component)]
                })
            };
            let mut actual = vec![0.1; 4 * column_count - 3];
            factors.expand_onto(-1.0, 2, &mut actual);
            assert_eq!(actual, (2..4 * column_count - 1).map(compute_value).collect::<Vec<_>>());
        }
    }

    #[test]
    fn invalid_shape_or_rank_is_rejected() {
        let mut bytes = Vec::new();
        let coding = make_factors([2.0, -1.0]).write(&mut bytes);
        assert_eq!(Factors::parse(Reader(&bytes), 30, 2, coding).unwrap().right, Matrix::repeat(6, 2, 3.0));
        for (len, rank) in [(31, 2), (0, 2), (5, 2), (30, 6), (30, usize::MAX)] {
            assert!(Factors::parse(Reader(&bytes), len, rank, coding).is_err(), "{len} values, rank {rank}");
        }
    }
}
