//! A weighted mean that accumulates one update at a time, in memory that does not grow with the number of
//! updates.

use crate::approximation::Approximation;
use crate::dtype::Dtype;
use crate::layout::SEGMENT_LEN;
use crate::segment::Segment;
use crate::update::{Coding, Schema, Tensor, Update};
use crate::{Error, Result, parallel};

/// A validated part of a tensor, which one thread adds.
enum Part<'a> {
    Segment(Segment<'a>),
    /// A whole tensor, which is added without being expanded.
    Approximation(&'a Approximation),
}

/// Returns the number of values in each [`Part`] of `tensor` but the last.
fn get_part_len(tensor: &Tensor) -> usize {
    if matches!(tensor.coding, Coding::Approximate(_)) { tensor.len.max(1) } else { SEGMENT_LEN }
}

/// The running float64 sums and the total weight of the updates added so far.
#[derive(Clone, Default)]
pub struct StreamingMean {
    schema: Option<Schema>,
    /// The weighted sum of each tensor.
    sums: Vec<Vec<f64>>,
    /// An upper bound on the magnitude of every sum, used to reject an update before it causes an overflow.
    max_abs_bound: f64,
    weight: f64,
    count: u64,
}

impl StreamingMean {
    /// Returns the sum of the weights.
    pub fn weight(&self) -> f64 {
        self.weight
    }

    /// Returns the number of updates.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// Adds `update` with `weight`.
    ///
    /// # Errors
    ///
    /// Fails, leaving the state unchanged, if `weight` is not positive and finite, if `update` is invalid or
    /// has another schema, or if a sum could overflow.
    pub fn add(&mut self, update: Update, weight: f64) -> Result<()> {
        if !(weight > 0.0 && weight.is_finite()) {
            return Err(Error::InvalidArgument(format!(
                "the weight must be positive and finite, but is {weight}"
            )));
        }
        self.accumulate(update, weight, weight, 1)
    }

    /// Adds all the updates that `other` has accumulated.
    ///
    /// # Errors
    ///
    /// Fails, leaving the state unchanged, if the schemas differ or a sum could overflow.
    pub fn merge(&mut self, other: &Self) -> Result<()> {
        let Some(schema) = &other.schema else { return Ok(()) };
        let sums = schema.specs.iter().zip(&other.sums);
        let tensors = sums.map(|(spec, sum)| {
            Tensor::in_memory(&spec.name, &spec.shape, Dtype::F64, bytemuck::cast_slice(sum))
        });
        let mut merged = self.schema.clone().unwrap_or_else(|| schema.clone());
        let other_sums = Update { form: schema.form, tensors: tensors.collect() };
        self.accumulate(other_sums, 1.0, other.weight, other.count)?;
        // The sums were added as float64, but the result's types must follow those of the original updates.
        let mut other_specs: Vec<_> = schema.specs.iter().collect();
        other_specs.sort_by_key(|spec| &spec.name);
        let mut specs: Vec<_> = merged.specs.iter_mut().collect();
        specs.sort_by(|a, b| a.name.cmp(&b.name));
        for (spec, other_spec) in specs.into_iter().zip(other_specs) {
            spec.dtype = spec.dtype.promote(other_spec.dtype);
        }
        self.schema = Some(merged);
        Ok(())
    }

    /// Adds `factor * update` to the sums, and records it as `count` updates of total `weight`.
    fn accumulate(&mut self, mut update: Update, factor: f64, weight: f64, count: u64) -> Result<()> {
        if let Some(schema) = &self.schema {
            schema.align(&mut update)?;
        }
        let part_indices = update.tensors.iter().flat_map(|tensor| {
            let part_count = tensor.len.div_ceil(get_part_len(tensor));
            (0..part_count).map(move |index| (tensor, index))
        });
        let parts = parallel::map(update.value_count(), part_indices, |(tensor, index)| {
            if let Some(approximation) = tensor.decode_approximation()? {
                return Ok((approximation.max_abs_bound(), Part::Approximation(approximation)));
            }
            let segment = tensor.open(index)?;
            Ok((segment.norm_stats()?.max_abs, Part::Segment(segment)))
        })?;
        let max_abs_bound = self.max_abs_bound + factor * parts.iter().map(|part| part.0).fold(0.0, f64::max);
        if !(max_abs_bound.is_finite() && (self.weight + weight).is_finite()) {
            return Err(Error::Overflow);
        }
        if self.schema.is_none() {
            self.sums = update.tensors.iter().map(|tensor| vec![0.0; tensor.len]).collect();
        }
        self.schema.get_or_insert_with(|| update.schema()).promote(&update);
        self.max_abs_bound = max_abs_bound;
        self.weight += weight;
        self.count += count;
        let tensor_sums = self.sums.iter_mut().zip(&update.tensors);
        let sums = tensor_sums.flat_map(|(sum, tensor)| sum.chunks_mut(get_part_len(tensor)));
        parallel::map(update.value_count(), sums.zip(&parts), |(sums, (_, part))| {
            match part {
                Part::Segment(segment) => segment.add_to(factor, 0, sums),
                Part::Approximation(approximation) => approximation.add_to(factor, sums),
            }
            Ok(())
        })?;
        Ok(())
    }

    /// Returns the schema of the mean.
    ///
    /// # Errors
    ///
    /// Returns [`Error::NoUpdates`] if no update has been added.
    pub fn schema(&self) -> Result<Schema> {
        self.schema.clone().map(Schema::into_result_schema).ok_or(Error::NoUpdates)
    }

    /// Writes the mean to `outputs`, one array for each tensor of [`Self::schema`].
    ///
    /// # Errors
    ///
    /// Returns [`Error::NoUpdates`] if no update has been added.
    pub fn write_mean(&self, outputs: Vec<&mut [u8]>) -> Result<()> {
        let sums = self.sums.iter().flat_map(|sum| sum.chunks(SEGMENT_LEN));
        for (output, sums) in self.schema()?.split_outputs(outputs).into_iter().zip(sums) {
            let means: Vec<_> = sums.iter().map(|sum| sum / self.weight).collect();
            output.dtype.write(&means, output.bytes);
        }
        Ok(())
    }

    /// Returns the weighted sums of all tensors, concatenated.
    ///
    /// # Errors
    ///
    /// Returns [`Error::NoUpdates`] if no update has been added.
    pub fn weighted_sums(&self) -> Result<Vec<f64>> {
        self.schema.as_ref().map(|_| self.sums.concat()).ok_or(Error::NoUpdates)
    }
}
