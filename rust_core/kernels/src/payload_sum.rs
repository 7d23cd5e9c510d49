//! The weighted sum of a round's validated payloads.
//!
//! Entropy decoding is the largest cost of an approximation, so validation keeps its result for the sum. The
//! factors of many payloads are multiplied at once, since a product of low rank is bound by memory access.
#![forbid(unsafe_code)]

use std::sync::{Arc, OnceLock};

use crate::approximation::Approximation;
use crate::layout::SEGMENT_LEN;
use crate::linalg::{max_abs, multiply, view_columns, view_rows};
use crate::segment::add_scaled;
use crate::update::{Coding, Tensor, Update};
use crate::{Error, Result, parallel};

/// A longer tensor of scalars decodes quickly, and would take much memory.
const MAX_CACHED_SCALAR_COUNT: usize = 4096;
/// A batch of factors is multiplied once it has this rank, or as many values as its tensor.
const BATCH_RANK: usize = 256;
/// The limit on the values in the batches of all tensors.
const MAX_BATCHED_VALUES: usize = 1 << 21;
/// A larger product is computed in blocks of rows.
const MAX_PRODUCT_LEN: usize = 1 << 19;
/// A batch's largest scale becomes this, which leaves float32 room for the integers and for far smaller scales.
const MAX_FLOAT32_SCALE: f64 = (1u64 << 60) as f64;

enum CachedTensor {
    Scalars(Arc<OnceLock<Approximation>>),
    Factors { scales: Vec<f64>, left: Vec<i8>, right: Vec<i8> },
}

/// The entropy-coded approximations of one payload, decoded and in a compact form.
pub struct DecodedTensors(Vec<Option<CachedTensor>>);

impl DecodedTensors {
    /// Takes the tensors that validating `update` has decoded. It omits factors that exceed eight bits.
    pub fn new(update: &Update) -> Self {
        let narrow = |values: &[f32]| {
            (max_abs(values) <= i8::MAX.into()).then(|| {
                // Adding this constant leaves an integer in the low bits, and vectorizes unlike a cast.
                values.iter().map(|&value| (value + (3 << 22) as f32).to_bits() as i8).collect()
            })
        };
        let cache_tensor = |tensor: &Tensor| {
            let Coding::Approximate(decoded) = &tensor.coding else { return None };
            match decoded.get()? {
                Approximation::Factors(factors) => Some(CachedTensor::Factors {
                    scales: factors.scales.iter().map(|scale| scale.to_f64()).collect(),
                    left: narrow(factors.left.as_slice())?,
                    right: narrow(factors.right.as_slice())?,
                }),
                _ => (tensor.len <= MAX_CACHED_SCALAR_COUNT).then(|| CachedTensor::Scalars(decoded.clone())),
            }
        };
        Self(update.tensors.iter().map(cache_tensor).collect())
    }

    /// Returns an upper bound on the memory of the tensors, which were taken from `update`.
    pub fn count_bytes(&self, update: &Update) -> usize {
        let sizes = self.0.iter().zip(&update.tensors).map(|(cached, tensor)| match cached {
            Some(CachedTensor::Factors { scales, left, right }) => {
                8 * scales.len() + left.len() + right.len()
            }
            Some(CachedTensor::Scalars(_)) => size_of::<Approximation>() + 8 * tensor.len,
            None => 0,
        });
        sizes.sum::<usize>() + size_of_val(&self.0[..])
    }
}

/// The factors that await multiplication into one tensor's sums, with one column for each component.
#[derive(Default)]
struct FactorBatch {
    scales: Vec<f64>,
    left: Vec<f32>,
    right: Vec<f32>,
}

impl FactorBatch {
    /// Appends `weight * left * diag(scales) * right^T`. A batch of another shape goes into `sums` first.
    fn push<T: Copy + Into<f32>>(
        &mut self,
        weight: f64,
        (scales, left, right): (&[f64], &[T], &[T]),
        sums: &mut [f64],
    ) {
        if self.left.len() != self.scales.len() * (left.len() / scales.len()) {
            self.flush(sums);
        }
        self.scales.extend(scales.iter().map(|scale| weight * scale));
        self.left.extend(left.iter().map(|&value| value.into()));
        self.right.extend(right.iter().map(|&value| value.into()));
    }

    /// Adds the product of the factors to `sums`, and empties the batch. The product is computed in float32,
    /// like the expansion of one payload.
    fn flush(&mut self, sums: &mut [f64]) {
        let rank = self.scales.len();
        let max_scale = self.scales.iter().fold(0.0, |maximum, scale| scale.abs().max(maximum));
        if max_scale > 0.0 {
            let (row_count, column_count) = (self.left.len() / rank, self.right.len() / rank);
            for (column, scale) in self.left.chunks_mut(row_count).zip(&self.scales) {
                let scale = (scale / max_scale * MAX_FLOAT32_SCALE) as f32;
                column.iter_mut().for_each(|value| *value *= scale);
            }
            let (left, right) = (view_rows(&self.left, rank), view_columns(&self.right, rank));
            let block_row_count = MAX_PRODUCT_LEN.div_ceil(column_count);
            for (index, sums) in sums.chunks_mut(block_row_count * column_count).enumerate() {
                // Contiguous rows are the contiguous columns of the transpose.
                let product =
                    multiply(1.0, right, left.columns(index * block_row_count, sums.len() / column_count));
                add_scaled(max_scale / MAX_FLOAT32_SCALE, product.as_slice(), sums);
            }
        }
        self.scales.clear();
        self.left.clear();
        self.right.clear();
    }
}

/// Computes `sums += weight * tensor`, or appends the tensor's factors to `batch`.
fn add_tensor(
    tensor: &Tensor,
    cached: Option<&CachedTensor>,
    weight: f64,
    batch: &mut FactorBatch,
    sums: &mut [f64],
) -> Result<()> {
    let approximation = match cached {
        Some(CachedTensor::Factors { scales, left, right }) => {
            batch.push(weight, (scales, left, right), sums);
            return Ok(());
        }
        Some(CachedTensor::Scalars(decoded)) => decoded.get(),
        None => tensor.decode_approximation()?,
    };
    match approximation {
        Some(Approximation::Factors(factors)) => {
            let scales: Vec<_> = factors.scales.iter().map(|scale| scale.to_f64()).collect();
            batch.push(weight, (&scales, factors.left.as_slice(), factors.right.as_slice()), sums);
        }
        Some(scalars) => scalars.add_to(weight, sums),
        None => {
            parallel::map(tensor.len, sums.chunks_mut(SEGMENT_LEN).enumerate(), |(index, sums)| {
                tensor.open(index).map(|segment| segment.add_to(weight, 0, sums))
            })?;
        }
    }
    Ok(())
}

/// One term of [`add_updates`]: an update, its weight, and any tensors that were decoded from it.
pub type Term<'a> = (Update<'a>, f64, Option<&'a DecodedTensors>);

/// Adds the weighted `terms` to the flat `sums`. The result does not depend on which tensors were decoded
/// before. Unlike [`crate::streaming`], this does not check that the values are finite.
///
/// # Errors
///
/// Fails if an update is corrupted, or if the updates differ in their shapes or do not fill `sums`.
pub fn add_updates<'a>(terms: impl Iterator<Item = Result<Term<'a>>>, mut sums: &mut [f64]) -> Result<()> {
    let mut terms = terms.peekable();
    let Some(Ok((first, ..))) = terms.peek() else {
        return terms.next().map_or(Err(Error::NoUpdates), |term| term.map(drop));
    };
    let (schema, value_count) = (first.schema(), first.value_count());
    if value_count != sums.len() {
        return Err(Error::Mismatch(format!("expected {} values, but got {value_count}", sums.len())));
    }
    let parts = first.tensors.iter().filter_map(|tensor| sums.split_off_mut(..tensor.len));
    let mut parts: Vec<_> = parts.map(|sums| (sums, FactorBatch::default())).collect();
    let size_divisor = value_count.div_ceil(MAX_BATCHED_VALUES).max(1);
    for term in terms {
        let (mut update, weight, decoded) = term?;
        schema.align(&mut update)?;
        // A job drops its tensor, which frees what it has decoded.
        let jobs = update.tensors.into_iter().zip(&mut parts).enumerate();
        parallel::map(value_count, jobs, |(index, (tensor, (sums, batch)))| {
            let cached = decoded.and_then(|decoded| decoded.0.get(index)?.as_ref());
            add_tensor(&tensor, cached, weight, batch, sums)?;
            if batch.scales.len() >= BATCH_RANK
                || batch.left.len() + batch.right.len() > sums.len() / size_divisor
            {
                batch.flush(sums);
            }
            Ok(())
        })?;
    }
    parallel::map(value_count, parts, |(sums, mut batch)| {
        batch.flush(sums);
        Ok(())
    })
    .map(drop)
}
