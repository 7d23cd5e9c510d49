//! The geometric median, by smoothed Weiszfeld iterations (Pillutla et al., 2022).
//!
//! Every iterate is a weighted mean of the rows, so only the weights are stored. With many rows, they often
//! converge in a few passes over the data. Otherwise the iterations run on the Gram matrix, at a cost that
//! does not depend on the number of columns.

use super::{nth_smallest, weighted_sum};
use crate::dtype::Real;
use crate::layout::{MAX_GROUP_LEN, split_range};
use crate::pair_matrix::PairMatrix;
use crate::pairwise;
use crate::simd::{LANES, vectorized};
use crate::update_matrix::{SegmentColumns, UpdateMatrix};
use crate::{Error, Result, parallel};

/// The iterate has converged when it is this close to its limit, relative to its distance to a typical row.
const TOLERANCE: f64 = 1e-7;
/// The lower bound on a row's distance, in the same units as `TOLERANCE`.
const SMOOTHING: f64 = 1e-9;
const MAX_ITERATIONS: usize = 5000;
/// Up to this number of rows, the Gram matrix costs no more than the passes over the data.
const MAX_GRAM_ONLY_ROWS: usize = 48;

/// Computes the weights with which the mean of `rows` is their geometric median.
pub fn compute_weights(rows: &UpdateMatrix) -> Result<Vec<f64>> {
    if rows.len() > MAX_GRAM_ONLY_ROWS
        && let Some(weights) = iterate_on_data(rows)?
    {
        return Ok(weights);
    }
    solve_on_gram(rows).map(|(_, weights)| weights)
}

/// Returns the Gram matrix of `rows` around a row near their geometric median, and the weights of that
/// median.
pub(super) fn solve_on_gram(rows: &UpdateMatrix) -> Result<(PairMatrix, Vec<f64>)> {
    let mut center = pairwise::find_typical_row(rows)?;
    let mut attempt_count = 0;
    // The products are accurate enough only if their center is about as close to the median as the nearest
    // row is.
    loop {
        let products = pairwise::compute_centered_products(rows, center)?.ok_or(Error::Overflow)?;
        let (weights, distances) = iterate_on_gram(&products);
        let nearest =
            (0..rows.len()).min_by(|&a, &b| distances[a].total_cmp(&distances[b])).unwrap_or(center);
        attempt_count += 1;
        if distances[center] <= 4.0 * distances[nearest] || attempt_count == 8 {
            return Ok((products, weights));
        }
        center = nearest;
    }
}

/// Returns weights proportional to `1 / max(distance, smoothing * median distance)`, and the harmonic mean of
/// those smoothed distances.
fn compute_weiszfeld_weights(distances: &[f64], smoothing: f64) -> (Vec<f64>, f64) {
    let min_distance = (smoothing * nth_smallest(distances, distances.len() / 2)).max(1e-300);
    let total: f64 = distances.iter().map(|distance| 1.0 / distance.max(min_distance)).sum();
    let weights = distances.iter().map(|distance| 1.0 / distance.max(min_distance) / total).collect();
    (weights, distances.len() as f64 / total)
}

/// Iterates on the Gram matrix `products`. Returns the weights, and each row's distance from the weighted
/// mean.
fn iterate_on_gram(products: &PairMatrix) -> (Vec<f64>, Vec<f64>) {
    let mut distances: Vec<_> = products.diagonal().iter().map(|square| square.sqrt()).collect();
    // Start among the nearer half of the rows, but not on a row, which the iterate would leave very slowly.
    let mut weights = compute_weiszfeld_weights(&distances, 1.0).0;
    for _ in 0..MAX_ITERATIONS {
        (_, distances) = compute_mean_distances(products, &weights);
        let (next_weights, scale) = compute_weiszfeld_weights(&distances, SMOOTHING);
        let step = step_bound(&weights, &next_weights, &distances);
        weights = next_weights;
        // Convergence can be slow, so the step must be well below the tolerance.
        if step <= TOLERANCE / 100.0 * scale {
            break;
        }
    }
    (weights, distances)
}

/// Returns each row's inner product with the mean under `weights`, and its distance from that mean.
pub(super) fn compute_mean_distances(products: &PairMatrix, weights: &[f64]) -> (Vec<f64>, Vec<f64>) {
    let mean_products: Vec<_> = (0..weights.len()).map(|row| dot(products.row(row), weights)).collect();
    let mean_square = dot(&mean_products, weights);
    let distances = (0..weights.len())
        .map(|row| (products.row(row)[row] - 2.0 * mean_products[row] + mean_square).max(0.0).sqrt())
        .collect();
    (mean_products, distances)
}

/// Returns an upper bound on the distance between the iterates with `weights` and `next_weights`.
fn step_bound(weights: &[f64], next_weights: &[f64], distances: &[f64]) -> f64 {
    weights
        .iter()
        .zip(next_weights)
        .zip(distances)
        .map(|((old, new), distance)| (new - old).abs() * distance)
        .sum()
}

/// Iterates by passes over the data, starting from zero. Returns the weights, or `None` as soon as the steps
/// do not shrink quickly.
fn iterate_on_data(rows: &UpdateMatrix) -> Result<Option<Vec<f64>>> {
    let mut weights = compute_weiszfeld_weights(&compute_distances_to_mean(rows, None)?, SMOOTHING).0;
    let mut previous_step = None;
    loop {
        let distances = compute_distances_to_mean(rows, Some(&weights))?;
        let (next_weights, scale) = compute_weiszfeld_weights(&distances, SMOOTHING);
        let step = step_bound(&weights, &next_weights, &distances) / scale;
        let rate = previous_step.map_or(0.1, |previous_step| step / previous_step);
        if !(step < 0.1 && rate <= 0.1) {
            return Ok(None);
        }
        if step * rate <= TOLERANCE {
            return Ok(Some(next_weights));
        }
        weights = next_weights;
        previous_step = Some(step);
    }
}

/// Computes each row's distance from the mean with `weights`, or from zero if `weights` is `None`.
fn compute_distances_to_mean(rows: &UpdateMatrix, weights: Option<&[f64]>) -> Result<Vec<f64>> {
    let row_indices = rows.row_indices();
    let resolved_weights = weights.map(|weights| rows.resolve_weights(weights)).unwrap_or_default();
    let parts = parallel::map_with(rows.len() * rows.column_count(), rows.spans(), |buffer, span| {
        let columns = rows.open(&span)?;
        let add = if columns.is_wide() { add_squares::<f64> } else { add_squares::<f32> };
        let mut squares = vec![0.0; rows.len()];
        for range in split_range(span.columns, 2048) {
            let mut point = vec![0.0; range.len()];
            for (weights, segments) in
                resolved_weights.chunks(MAX_GROUP_LEN).zip(columns.segments.chunks(MAX_GROUP_LEN))
            {
                weighted_sum::add_group(weights.iter().copied().zip(segments), range.start, &mut point, None);
            }
            add(&columns, &row_indices, range.start, &point, buffer, &mut squares);
        }
        Ok(squares)
    })?;
    let distances: Vec<_> =
        row_indices.iter().map(|&row| parts.iter().map(|part| part[row]).sum::<f64>().sqrt()).collect();
    if distances.iter().all(|distance| distance.is_finite()) {
        Ok(distances)
    } else {
        Err(rows.diagnose_non_finite())
    }
}

/// Adds each row's squared distance from `point`, over the columns from `start`, to `squares`.
fn add_squares<T: Real>(
    columns: &SegmentColumns,
    row_indices: &[usize],
    start: usize,
    point: &[f64],
    buffer: &mut Vec<u8>,
    squares: &mut [f64],
) {
    columns.for_each_row(row_indices, start..start + point.len(), buffer, &mut |row, values: &[T]| {
        squares[row] +=
            sum_pairs(values, point, |value, coordinate| (value - coordinate) * (value - coordinate));
    });
}

pub(super) fn dot(a: &[f64], b: &[f64]) -> f64 {
    sum_pairs(a, b, |a, b| a * b)
}

/// Returns the sum of `term(a[i], b[i])`, in the same order at every SIMD level.
fn sum_pairs<T: Real>(a: &[T], b: &[f64], term: impl Fn(f64, f64) -> f64) -> f64 {
    let (a, b) = (a.as_chunks::<{ 2 * LANES }>(), b.as_chunks::<{ 2 * LANES }>());
    let lanes = vectorized!(_ => {
        let mut lanes = [0.0; 2 * LANES];
        for (a, b) in a.0.iter().zip(b.0) {
            for lane in 0..2 * LANES {
                lanes[lane] += term(a[lane].into(), b[lane]);
            }
        }
        lanes
    });
    lanes.into_iter().chain(a.1.iter().zip(b.1).map(|(&a, &b)| term(a.into(), b))).sum()
}
