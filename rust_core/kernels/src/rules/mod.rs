//! Aggregation rules, which combine many updates into one, and the clipping and mixing that may precede them.

mod decorrelated_mean;
mod geometric_median;
mod int8_strips;
mod krum;
mod mean;
mod order_statistics;
mod selected_means;
mod strips;
mod trim_bounds;
mod weighted_sum;

use std::sync::Arc;

use order_statistics::Statistic;

use crate::mixing::Mixing;
use crate::update::Schema;
pub use crate::update_matrix::Row;
use crate::update_matrix::UpdateMatrix;
use crate::{Error, Result, pairwise};

/// An aggregation rule. `f` is the number of malicious updates that it tolerates.
pub enum Rule {
    /// The mean with one weight for each update, or with equal weights.
    Mean(Option<Vec<f64>>),
    Median,
    TrimmedMean {
        f: usize,
    },
    /// The mean of the `m` updates with the best Krum scores, by default `n - f`. With `m = 1`, this is Krum.
    MultiKrum {
        f: usize,
        m: Option<usize>,
    },
    Bulyan {
        f: usize,
    },
    GeometricMedian,
    DecorrelatedMean {
        f: usize,
    },
}

impl Rule {
    fn f(&self) -> Option<usize> {
        match *self {
            Self::TrimmedMean { f }
            | Self::MultiKrum { f, .. }
            | Self::Bulyan { f }
            | Self::DecorrelatedMean { f } => Some(f),
            _ => None,
        }
    }

    /// Returns the minimum number of updates that the rule needs.
    pub fn min_updates(&self) -> usize {
        let (multiplier, offset) = match self {
            Self::MultiKrum { .. } => (2, 3),
            Self::Bulyan { .. } => (4, 3),
            _ => (2, 1),
        };
        self.f().unwrap_or(0).saturating_mul(multiplier).saturating_add(offset)
    }
}

/// The bound on each update's L2 norm.
#[derive(Clone, Copy)]
pub enum Clip {
    Norm(f64),
    /// Clips to the (f + 1)-th largest norm, which `f` malicious updates cannot raise above an honest
    /// update's norm.
    Adaptive,
}

/// The steps before a rule: first clipping, then mixing.
#[derive(Clone, Copy, Default)]
pub struct Preprocessing {
    pub clip: Option<Clip>,
    /// The `f` of nearest-neighbor mixing. Zero disables mixing.
    pub mix: usize,
}

/// The indices of the updates that were clipped, and of those that the rule excluded, in ascending order.
#[derive(Default)]
pub struct AggregationReport {
    pub clipped: Vec<usize>,
    pub excluded: Vec<usize>,
}

/// An aggregation whose arguments have been validated.
pub struct Aggregation<'a> {
    rows: UpdateMatrix<'a>,
    rule: Rule,
    preprocessing: Preprocessing,
}

impl<'a> Aggregation<'a> {
    /// Validates the arguments, without reading the values of `updates`.
    ///
    /// # Errors
    ///
    /// Fails if the updates' schemas differ, there are too few or too many updates for `rule`, or `m`, `mix`
    /// or `clip` is out of range.
    pub fn new(updates: Vec<impl Into<Row<'a>>>, rule: Rule, preprocessing: Preprocessing) -> Result<Self> {
        let rows = UpdateMatrix::new(updates.into_iter().map(Into::into).collect())?;
        let n = rows.len();
        let min_updates = rule.min_updates();
        let mix = preprocessing.mix;
        let invalid_argument = |message| Err(Error::InvalidArgument(message));
        if let Some(f) = rule.f()
            && n < min_updates
        {
            return invalid_argument(format!(
                "with f = {f} this rule needs at least {min_updates} updates, but there are {n}"
            ));
        }
        if mix > (n - 1) / 2 {
            return invalid_argument(format!("mix must be below half of the {n} updates, but is {mix}"));
        }
        if let Rule::MultiKrum { m: Some(m), .. } = rule
            && !(1..=n).contains(&m)
        {
            return invalid_argument(format!("m must be from 1 to the number of updates, {n}, but is {m}"));
        }
        if let Some(Clip::Norm(bound)) = preprocessing.clip
            && (bound.is_nan() || bound <= 0.0)
        {
            return invalid_argument(format!("clip must be positive, but is {bound}"));
        }
        let is_pairwise = mix > 0 || !matches!(rule, Rule::Mean(_) | Rule::Median | Rule::TrimmedMean { .. });
        if is_pairwise && n > pairwise::MAX_ROWS {
            return Err(Error::TooLarge {
                what: "updates for a rule that compares all pairs",
                limit: pairwise::MAX_ROWS,
            });
        }
        Ok(Self { rows, rule, preprocessing })
    }

    /// Returns the schema of the result.
    pub fn schema(&self) -> Arc<Schema> {
        self.rows.schema.clone()
    }

    /// Writes the result to `outputs`, one array for each tensor of [`Self::schema`].
    ///
    /// # Errors
    ///
    /// Fails if an update is corrupted or not finite, the mean's weights are invalid, or a sum overflows.
    pub fn run(mut self, outputs: Vec<&mut [u8]>) -> Result<AggregationReport> {
        let n = self.rows.len();
        let all_rows = self.rows.row_indices();
        let clipped = self.apply_clipping()?;
        if self.preprocessing.mix > 0 {
            let excluded = pairwise::find_farthest_rows(&self.rows, self.preprocessing.mix)?;
            self.rows.mixing = Some(Mixing::new(&excluded));
        }
        let rows = &self.rows;
        let mut rule_weights = Vec::new();
        let selected = match self.rule {
            Rule::DecorrelatedMean { f } => {
                rule_weights = decorrelated_mean::compute_weights(rows, f)?;
                (0..n).filter(|&row| rule_weights[row] > 0.0).collect()
            }
            Rule::MultiKrum { f, m } => krum::select_best(rows, f, m.unwrap_or(n - f))?,
            Rule::Bulyan { f } => krum::select_iteratively(rows, f)?,
            _ => all_rows.clone(),
        };
        let is_selected = |row: &usize| selected.binary_search(row).is_ok();
        match &self.rule {
            Rule::Mean(Some(weights)) => {
                mean::write_mean(rows, &mean::normalize_weights(weights, n)?, outputs)
            }
            Rule::Mean(None) | Rule::MultiKrum { .. } => {
                let weight_of = |row| if is_selected(row) { 1.0 / selected.len() as f64 } else { 0.0 };
                let weights: Vec<_> = all_rows.iter().map(weight_of).collect();
                mean::write_mean_of_validated(rows, &weights, outputs)
            }
            Rule::GeometricMedian => {
                mean::write_mean_of_validated(rows, &geometric_median::compute_weights(rows)?, outputs)
            }
            Rule::DecorrelatedMean { .. } => mean::write_mean_of_validated(rows, &rule_weights, outputs),
            Rule::Median => {
                order_statistics::write_statistic(rows, &all_rows, Statistic::Trimmed((n - 1) / 2), outputs)
            }
            Rule::TrimmedMean { f } => {
                order_statistics::write_statistic(rows, &all_rows, Statistic::Trimmed(*f), outputs)
            }
            Rule::Bulyan { f } => {
                order_statistics::write_statistic(rows, &selected, Statistic::NearMedian(n - 4 * f), outputs)
            }
        }?;
        let excluded = all_rows.into_iter().filter(|row| !is_selected(row)).collect();
        Ok(AggregationReport { clipped, excluded })
    }

    /// Sets the clipping factors of the rows, and returns the indices of the clipped rows.
    fn apply_clipping(&mut self) -> Result<Vec<usize>> {
        let Some(clip) = self.preprocessing.clip else { return Ok(Vec::new()) };
        let norms = self.rows.compute_norms()?;
        let bound = match clip {
            Clip::Norm(bound) => bound,
            Clip::Adaptive => {
                let default_f =
                    if self.preprocessing.mix > 0 { self.preprocessing.mix } else { (norms.len() - 1) / 2 };
                nth_smallest(&norms, norms.len() - 1 - self.rule.f().unwrap_or(default_f))
            }
        };
        let clipped: Vec<_> = (0..norms.len()).filter(|&row| norms[row] > bound).collect();
        clipped.iter().for_each(|&row| self.rows.scales[row] = bound / norms[row]);
        Ok(clipped)
    }
}

/// Returns the value at index `rank` of the sorted `values`.
fn nth_smallest(values: &[f64], rank: usize) -> f64 {
    *values.to_vec().select_nth_unstable_by(rank, f64::total_cmp).1
}
