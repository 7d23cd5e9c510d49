//! Bounds on squared distances, from inner products that are fast but inexact.

use super::TileSums;
use crate::pair_matrix::PairMatrix;

/// The low bits of a sort key, which hold a row index.
const INDEX_MASK: u64 = super::MAX_ROWS as u64 - 1;
/// The least squared distance between two rows, relative to their squared norms, that float64 products
/// resolve as well as float32 products of centered rows do.
const MIN_RELATIVE_DISTANCE: f64 = 1e-6;

/// The inner products of rows that were each rounded by at most `sums.quantization_error` times their norm.
/// Product (i, j) has a further error of at most `sums.product_error` times the norms of rows i and j.
pub(crate) struct Gram {
    pub(super) sums: TileSums,
    /// The product of each row with itself.
    pub(super) squares: Vec<f64>,
}

impl Gram {
    pub fn to_matrix(&self) -> PairMatrix {
        self.sums.to_matrix(self.squares.len(), self.squares.len())
    }

    /// Returns the products of the rows minus the row `center`, or `None` if cancellation would leave too few
    /// digits.
    pub fn center_on(&self, center: usize) -> Option<PairMatrix> {
        let (n, center_square) = (self.squares.len(), self.squares[center]);
        let mut center_products = vec![0.0; n];
        self.sums.read_row(center, &mut center_products);
        let is_resolved = |row: usize| {
            let squares = self.squares[row] + center_square;
            row == center || squares - 2.0 * center_products[row] >= MIN_RELATIVE_DISTANCE * squares
        };
        if !(0..n).all(is_resolved) {
            return None;
        }
        let mut values = vec![0.0; n * n];
        for (row, values) in values.chunks_mut(n).enumerate() {
            self.sums.read_row(row, values);
            for (value, product) in values.iter_mut().zip(&center_products) {
                *value = (*value - product) - (center_products[row] - center_square);
            }
        }
        Some(PairMatrix::new(n, values))
    }

    /// Returns whether the rows were rounded to 16 bits.
    pub fn is_low_precision(&self) -> bool {
        self.sums.quantization_error > 0.0
    }

    /// Writes the bounds on the squared distances from `row` to `bounds`.
    pub fn bound_distances(&self, row: usize, bounds: &mut DistanceBounds) {
        let DistanceBounds { lows, highs, .. } = bounds;
        let TileSums { product_error, quantization_error, .. } = self.sums;
        lows.resize(self.squares.len(), 0.0);
        highs.resize(self.squares.len(), 0.0);
        self.sums.read_row(row, lows);
        let row_square = self.squares[row];
        for ((low, high), square) in lows.iter_mut().zip(highs.iter_mut()).zip(&self.squares) {
            let (distance, error) =
                (square + row_square - 2.0 * *low, 2.0 * product_error * (square + row_square));
            let lower = distance - error;
            (*low, *high) = (if lower > 0.0 { lower } else { 0.0 }, (distance + error).abs());
        }
        if self.is_low_precision() {
            for ((low, high), square) in lows.iter_mut().zip(highs.iter_mut()).zip(&self.squares) {
                // These bounds follow from the triangle inequality.
                let error = quantization_error * (square.sqrt() + row_square.sqrt());
                (*low, *high) = ((low.sqrt() - error).max(0.0).powi(2), (high.sqrt() + error).powi(2));
            }
        }
        (lows[row], highs[row]) = (0.0, 0.0);
    }
}

/// The lower and upper bounds on the squared distances from one row to every row.
#[derive(Default)]
pub(crate) struct DistanceBounds {
    lows: Vec<f64>,
    highs: Vec<f64>,
    /// The bits of each lower bound, rounded down to make room for its row index. They sort as the floats do.
    keys: Vec<u64>,
}

impl DistanceBounds {
    /// Orders the rows so that the first `count` have the least lower bounds. `count` must be below the
    /// number of rows.
    pub fn partition(&mut self, count: usize) {
        self.keys.clear();
        self.keys
            .extend(self.lows.iter().enumerate().map(|(row, low)| low.to_bits() & !INDEX_MASK | row as u64));
        self.keys.select_nth_unstable(count);
    }

    /// Returns each row's index, lower bound and upper bound, in the order of the last [`Self::partition`].
    pub fn iter(&self) -> impl Iterator<Item = (usize, f64, f64)> {
        self.keys.iter().map(|key| {
            let row = (key & INDEX_MASK) as usize;
            (row, f64::from_bits(key & !INDEX_MASK), self.highs[row])
        })
    }
}
