//! Krum (Blanchard et al., 2017), and the iterated Krum that is Bulyan's first stage (El Mhamdi et al.,
//! 2018).
//!
//! A row's score is the sum of its squared distances to its `n - f - 2` nearest rows. Both functions select
//! the same rows as float64 distances would, and break ties by the lower index.

use super::nth_smallest;
use crate::pairwise::{self, DistanceBounds, GramMode};
use crate::update_matrix::UpdateMatrix;
use crate::{Result, parallel};

/// The lower and upper bounds on a row's score.
type ScoreBounds = (f64, f64);

/// Returns the indices of the `m` rows with the lowest scores, in ascending order. Fast inner products bound
/// each score, and exact distances are computed only for the rows that the bounds leave undecided.
pub fn select_best(rows: &UpdateMatrix, f: usize, m: usize) -> Result<Vec<usize>> {
    let n = rows.len();
    let neighbor_count = n - f - 2;
    let center = pairwise::find_typical_row(rows)?;
    let (mut bounds, is_low_precision) =
        compute_score_bounds(rows, GramMode::LowPrecision(center), neighbor_count)?;
    // This shortcut comes after the products, because computing them also validates the rows.
    if m == n {
        return Ok(rows.row_indices());
    }
    // Exact distances from a quarter of the rows cost as much as float32 products of all rows.
    if is_low_precision && find_near_cutoff(&bounds, m).len() > n / 4 {
        bounds = compute_score_bounds(rows, GramMode::OptionallyCentered(center), neighbor_count)?.0;
    }
    // Scores are usually close to the midpoint of their bounds, so the first pass is usually enough.
    for find_candidates in [find_near_cutoff, find_undecided] {
        let candidates = find_candidates(&bounds, m);
        compute_exact_scores(rows, &candidates, neighbor_count, &mut bounds)?;
    }
    let mut selected = rows.row_indices();
    selected.sort_by(|&a, &b| bounds[a].0.total_cmp(&bounds[b].0));
    selected.truncate(m);
    selected.sort_unstable();
    Ok(selected)
}

/// Returns the rows without an exact score whose bounds do not decide whether they are among the best `m`.
fn find_undecided(bounds: &[ScoreBounds], m: usize) -> Vec<usize> {
    let (low, high): (Vec<_>, Vec<_>) = bounds.iter().copied().unzip();
    // A row is selected if at most m rows can score as low, and excluded if m rows certainly score lower.
    let (selection_threshold, exclusion_threshold) = (nth_smallest(&low, m), nth_smallest(&high, m - 1));
    let is_undecided = |&row: &usize| {
        low[row] < high[row] && high[row] >= selection_threshold && low[row] <= exclusion_threshold
    };
    (0..bounds.len()).filter(is_undecided).collect()
}

/// Returns the undecided rows whose bounds reach the estimated scores of the last selected row and the first
/// excluded row.
fn find_near_cutoff(bounds: &[ScoreBounds], m: usize) -> Vec<usize> {
    let midpoints: Vec<_> = bounds.iter().map(|(low, high)| low / 2.0 + high / 2.0).collect();
    let (last_selected, first_excluded) = (nth_smallest(&midpoints, m - 1), nth_smallest(&midpoints, m));
    let is_near = |&row: &usize| bounds[row].0 <= first_excluded && bounds[row].1 >= last_selected;
    find_undecided(bounds, m).into_iter().filter(is_near).collect()
}

/// Replaces the `bounds` of the rows in `candidates`, which must be ascending, by their exact scores.
fn compute_exact_scores(
    rows: &UpdateMatrix,
    candidates: &[usize],
    neighbor_count: usize,
    bounds: &mut [ScoreBounds],
) -> Result<()> {
    if candidates.is_empty() {
        return Ok(());
    }
    let others = (0..rows.len()).filter(|row| candidates.binary_search(row).is_err());
    let row_order: Vec<_> = candidates.iter().copied().chain(others).collect();
    let distances = pairwise::compute_distances(rows, &row_order, candidates.len())?;
    for (position, &row) in candidates.iter().enumerate() {
        let mut sorted = distances.row(position).to_vec();
        sorted.sort_unstable_by(f64::total_cmp);
        let score = sorted[..=neighbor_count].iter().sum();
        bounds[row] = (score, score);
    }
    Ok(())
}

/// Computes the bounds on every row's score. Also returns whether the rows were rounded to low precision.
fn compute_score_bounds(
    rows: &UpdateMatrix,
    mode: GramMode,
    neighbor_count: usize,
) -> Result<(Vec<ScoreBounds>, bool)> {
    let n = rows.len();
    let Some(gram) = pairwise::compute_gram(rows, mode)? else {
        return Ok((vec![(0.0, f64::INFINITY); n], false));
    };
    let bounds = parallel::map_batched(
        32 * n * n,
        rows.row_indices(),
        // Consecutive rows share their tiles of the Gram matrix.
        8,
        |_| 1,
        |distances: &mut DistanceBounds, row| {
            gram.bound_distances(row, distances);
            // The sum over any set of rows is an upper bound on the sum over the nearest ones.
            distances.partition(neighbor_count + 1);
            let nearest = distances.iter().take(neighbor_count + 1);
            Ok(nearest.fold((0.0, 0.0), |sums, (_, low, high)| (sums.0 + low, sums.1 + high)))
        },
    )?;
    Ok((bounds, gram.is_low_precision()))
}

/// Runs Krum `n - 2f` times, each time on the rows not yet selected. Returns the selected indices in
/// ascending order.
pub fn select_iteratively(rows: &UpdateMatrix, f: usize) -> Result<Vec<usize>> {
    let n = rows.len();
    if f == 0 {
        return Ok(rows.row_indices());
    }
    let distances = pairwise::compute_distances(rows, &rows.row_indices(), n)?;
    let mut is_remaining = vec![true; n];
    let mut candidates =
        parallel::map(64 * n * n, 0..n, |row| Ok(Candidate::new(row, distances.row(row), f)))?;
    for _ in 0..n - 2 * f {
        let neighbor_count = candidates.len().saturating_sub(f + 2).max(1);
        let threshold = candidates
            .iter()
            .map(|candidate| candidate.score + candidate.error_bound)
            .fold(f64::INFINITY, f64::min);
        let mut best = (f64::INFINITY, 0);
        for (position, candidate) in candidates.iter_mut().enumerate() {
            if !candidate.is_above(threshold)
                && candidate.recompute_score(&is_remaining, neighbor_count) < best.0
            {
                best = (candidate.score, position);
            }
        }
        let selected = candidates.remove(best.1).row;
        is_remaining[selected] = false;
        for candidate in &mut candidates {
            candidate.remove_neighbor(selected, &is_remaining, neighbor_count);
        }
    }
    Ok((0..n).filter(|&row| !is_remaining[row]).collect())
}

/// A row whose score is updated by subtraction, and recomputed whenever it could be the lowest.
struct Candidate<'a> {
    row: usize,
    distances: &'a [f64],
    /// The other rows, nearest first.
    neighbors: Vec<u32>,
    /// The score is the sum over the remaining rows in `neighbors[..end]`.
    end: usize,
    score: f64,
    /// An upper bound on the rounding error that subtraction has added to the score.
    error_bound: f64,
}

impl<'a> Candidate<'a> {
    fn new(row: usize, distances: &'a [f64], f: usize) -> Self {
        let n = distances.len();
        let mut neighbors: Vec<_> = (0..n as u32).filter(|&other| other as usize != row).collect();
        neighbors.sort_unstable_by_key(|&other| (distances[other as usize].to_bits(), other));
        let mut candidate = Self { row, distances, neighbors, end: 0, score: 0.0, error_bound: 0.0 };
        candidate.recompute_score(&vec![true; n], n - f - 2);
        candidate
    }

    /// Returns whether the score is certainly above `threshold`.
    fn is_above(&self, threshold: f64) -> bool {
        self.score - self.error_bound > threshold
    }

    /// Recomputes and returns the score over the nearest `neighbor_count` remaining rows.
    fn recompute_score(&mut self, is_remaining: &[bool], neighbor_count: usize) -> f64 {
        self.score = 0.0;
        let others = self.neighbors.iter().enumerate().filter(|(_, other)| is_remaining[**other as usize]);
        for (position, &other) in others.take(neighbor_count) {
            self.score += self.distances[other as usize];
            self.end = position + 1;
        }
        self.error_bound = self.score * 2.0 * is_remaining.len() as f64 * f64::EPSILON;
        self.score
    }

    /// Updates the score after the row `removed` is selected. The score then has one neighbor fewer:
    /// `removed` if it was a neighbor, and otherwise the farthest one.
    fn remove_neighbor(&mut self, removed: usize, is_remaining: &[bool], neighbor_count: usize) {
        if neighbor_count == 1 {
            self.error_bound = f64::INFINITY;
            return;
        }
        let is_counted = |other: u32| is_remaining[other as usize] || other as usize == removed;
        while !is_counted(self.neighbors[self.end - 1]) {
            self.end -= 1;
        }
        let farthest = self.neighbors[self.end - 1] as usize;
        let key = |other: usize| (self.distances[other].to_bits(), other);
        self.score -= self.distances[removed].min(self.distances[farthest]);
        self.end -= usize::from(key(removed) >= key(farthest));
    }
}
