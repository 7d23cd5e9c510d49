//! The model that devices download: a fixed-point copy that tracks the server's model.
//!
//! A tensor's unit, a power of two, is fixed when the tensor is sent in full. Each round then adds a multiple
//! of a power of two of that unit. The sums are integer sums, so deltas combine exactly and every processor
//! computes the same bits. A tensor that grows too large for its unit, or shrinks too close to it, gets a
//! new one.
#![forbid(unsafe_code)]

mod accumulate;
mod delta;
mod fixed_point;
mod initializer;
mod operation;
mod planning;

pub use delta::combine;
use delta::{Delta, VersionId};
use fixed_point::FixedPointTensor;
use initializer::{DrawStream, find_initializers};
use operation::Operation;

use crate::approximation::{self, MAX_EXACT_LEN};
use crate::codec::rounding::RoundingRng;
use crate::codec::wire::{Checksum, Reader};
use crate::crypto::Key;
use crate::update::MAX_UNQUANTIZED_LEN;
use crate::{Error, Result, parallel};

/// A snapshot is written in parts of at least this size.
const MIN_PART_BYTES: usize = 1 << 20;

#[derive(Clone)]
enum PublishedTensor {
    Exact(Vec<f32>),
    FixedPoint(FixedPointTensor),
}

/// The encoded operations on each tensor.
type Plans = Vec<Vec<Vec<u8>>>;

/// One immutable version of the model.
#[derive(Clone)]
pub struct PublishedModel {
    tensors: Vec<PublishedTensor>,
    sizes: Vec<usize>,
    digest: Key,
}

impl PublishedModel {
    /// Creates a version from `tensors` and computes its digest.
    fn new(tensors: Vec<PublishedTensor>, sizes: &[usize]) -> Self {
        let mut hasher = blake3::Hasher::new();
        for (tensor, &size) in tensors.iter().zip(sizes) {
            let (unit_exponent, values) = match tensor {
                PublishedTensor::Exact(values) => (i16::MIN, bytemuck::cast_slice(values)),
                PublishedTensor::FixedPoint(fixed_point) => {
                    (fixed_point.unit_exponent, bytemuck::cast_slice(&fixed_point.integers))
                }
            };
            // Hashed separately, the values start at a chunk boundary, where BLAKE3 uses its full SIMD width.
            let values = blake3::hash(values);
            hasher
                .update(&(size as u64).to_le_bytes())
                .update(&unit_exponent.to_le_bytes())
                .update(values.as_bytes());
        }
        Self { tensors, sizes: sizes.to_vec(), digest: hasher.finalize().into() }
    }

    /// Creates version 0 from the flat `model`. For each tensor, `sizes` holds its number of values, and
    /// `exact` whether it is always sent as float32.
    ///
    /// # Errors
    ///
    /// Fails if the lengths of the arguments do not match, or a value is not finite.
    pub fn from_weights(model: &[f32], sizes: &[usize], exact: &[bool]) -> Result<Self> {
        check_flag_count(exact, sizes)?;
        let to_tensor = |(values, &exact): (&[f32], &bool)| {
            if exact || values.len() <= MAX_UNQUANTIZED_LEN {
                PublishedTensor::Exact(values.to_vec())
            } else {
                PublishedTensor::FixedPoint(FixedPointTensor::quantize(values, 0.0, None))
            }
        };
        Ok(Self::new(split_tensors(model, sizes)?.into_iter().zip(exact).map(to_tensor).collect(), sizes))
    }

    /// Creates a version 0 that is near `model`, and returns it with a compact snapshot. Random values that
    /// torch drew from one of `seeds` take almost no space in it. `row_counts` has each tensor's first
    /// extent.
    /// Other large tensors are rounded to the relative `step`, or keep their precision if it is 0.
    ///
    /// # Errors
    ///
    /// Fails as [`Self::from_weights`] does.
    pub fn approximate_weights(
        model: &[f32],
        sizes: &[usize],
        row_counts: &[usize],
        exact: &[bool],
        seeds: &[u64],
        step: f64,
    ) -> Result<(Self, Vec<u8>)> {
        check_flag_count(exact, sizes)?;
        check_row_counts(row_counts, sizes)?;
        let targets = split_tensors(model, sizes)?;
        let initializers = find_initializers(&targets, seeds);
        let mut draws = DrawStream::default();
        let plan_tensor = |(index, values): (usize, &&[f32])| {
            if exact[index] || values.len() <= MAX_EXACT_LEN {
                return vec![encode_exact(values)];
            }
            planning::plan_first_version(values, row_counts[index], step, initializers[index], &mut draws)
        };
        Self::apply_plans(None, sizes, targets.iter().enumerate().map(plan_tensor).collect())
    }

    /// Returns the next version and the delta to it, which leaves about `tolerance` times the difference from
    /// `model`. `row_counts` has each tensor's first extent.
    ///
    /// # Errors
    ///
    /// Fails if `tolerance` is out of range, or if `model` has the wrong length or a value that is not
    /// finite.
    pub fn approach(&self, model: &[f32], row_counts: &[usize], tolerance: f64) -> Result<(Self, Vec<u8>)> {
        approximation::check_tolerance(tolerance)?;
        check_row_counts(row_counts, &self.sizes)?;
        let max_len = self.sizes.iter().copied().max().unwrap_or(0);
        let plans = self.plan_with(model, |index, tensor, values| {
            let tolerance = approximation::allocate_tolerance(tolerance, values.len(), max_len);
            planning::plan_approximation(tensor, values, row_counts[index], tolerance)
        })?;
        Self::apply_plans(Some(self.clone()), &self.sizes, plans)
    }

    /// Returns the next version, which approximates `model`, and the delta to it. With a `seed`, rounding is
    /// stochastic and unbiased.
    ///
    /// # Errors
    ///
    /// Fails if `step` is not positive and finite, or if `model` has the wrong length or a value that is not
    /// finite.
    pub fn advance_to(&self, model: &[f32], step: f64, seed: Option<u64>) -> Result<(Self, Vec<u8>)> {
        let plans = self.plan_rounding(model, step, seed)?;
        Self::apply_plans(Some(self.clone()), &self.sizes, plans)
    }

    /// Like [`Self::advance_to`], but the next version reuses this one's memory.
    ///
    /// # Errors
    ///
    /// Fails as [`Self::advance_to`] does.
    pub fn into_advanced(self, model: &[f32], step: f64, seed: Option<u64>) -> Result<(Self, Vec<u8>)> {
        let (plans, sizes) = (self.plan_rounding(model, step, seed)?, self.sizes.clone());
        Self::apply_plans(Some(self), &sizes, plans)
    }

    fn plan_rounding(&self, model: &[f32], step: f64, seed: Option<u64>) -> Result<Plans> {
        if !(step > 0.0 && step.is_finite()) {
            return Err(Error::InvalidArgument(format!("step must be positive and finite, but is {step}")));
        }
        self.plan_with(model, |index, tensor, values| {
            // Unbiased payloads hold a small tensor exactly, so no device has measured a step for it.
            let step = if values.len() <= MAX_UNQUANTIZED_LEN { 0.0 } else { step };
            vec![planning::plan_rounding(
                tensor,
                values,
                step,
                seed.map(|seed| RoundingRng::new(seed, index, 0)),
            )]
        })
    }

    /// Returns the operations that lead to the next version. `plan_tensor` gives those for a fixed-point
    /// tensor, from its index, the tensor and its part of `model`.
    fn plan_with(
        &self,
        model: &[f32],
        plan_tensor: impl Fn(usize, &FixedPointTensor, &[f32]) -> Vec<Vec<u8>> + Sync,
    ) -> Result<Plans> {
        let jobs = self.tensors.iter().zip(split_tensors(model, &self.sizes)?).enumerate();
        parallel::map(model.len(), jobs, |(index, (tensor, values))| match tensor {
            PublishedTensor::Exact(_) => Ok(vec![encode_exact(values)]),
            PublishedTensor::FixedPoint(fixed_point) => Ok(plan_tensor(index, fixed_point, values)),
        })
    }

    /// Returns the version that each tensor's encoded operations in `plans` make of `base`, and the delta.
    fn apply_plans(base: Option<Self>, sizes: &[usize], plans: Plans) -> Result<(Self, Vec<u8>)> {
        let mut body = Vec::new();
        sizes
            .iter()
            .zip(plans)
            .for_each(|(&size, operations)| delta::write_record(&mut body, size, &operations));
        let base_id = base.as_ref().map(Self::version_id).unwrap_or_default();
        let next = Self::apply_records(base, sizes, &delta::parse_records(Reader(&body), sizes)?)?;
        let bytes = delta::frame_records(base_id, next.version_id(), body);
        Ok((next, bytes))
    }

    fn apply_records(base: Option<Self>, sizes: &[usize], records: &[Vec<Operation>]) -> Result<Self> {
        let mut draws = DrawStream::default();
        let mut bases = base.into_iter().flat_map(|base| base.tensors);
        let tensors =
            records.iter().map(|operations| delta::apply_operations(bases.next(), operations, &mut draws));
        Ok(Self::new(tensors.collect::<Result<_>>()?, sizes))
    }

    /// Serializes this version, as a delta that needs no base.
    pub fn snapshot(&self) -> Vec<u8> {
        let mut out = Vec::new();
        self.write_snapshot(|part| out.extend_from_slice(part));
        out
    }

    /// Passes consecutive parts of [`Self::snapshot`] to `write`, and holds only one at a time.
    pub fn write_snapshot(&self, mut write: impl FnMut(&[u8])) {
        let mut checksum = Checksum::new(0);
        let mut out = delta::encode_header(VersionId::default(), self.version_id());
        for (tensor, &size) in self.tensors.iter().zip(&self.sizes) {
            delta::write_record(&mut out, size, &[operation::start_replacement(tensor)]);
            for start in (0..size).step_by(operation::BATCH_LEN) {
                operation::write_values(&mut out, tensor, start..size.min(start + operation::BATCH_LEN));
                if out.len() >= MIN_PART_BYTES {
                    checksum.update(&out);
                    write(&out);
                    out.clear();
                }
            }
        }
        checksum.update(&out);
        out.extend(checksum.finish());
        write(&out);
    }

    /// Returns whether the first weights equal `model`.
    pub fn starts_with(&self, mut model: &[f32]) -> bool {
        let mut tensors = self.tensors.iter().zip(&self.sizes);
        let is_equal = tensors.all(|(tensor, &size)| {
            let expected = model.split_off(..size.min(model.len())).expect("the length fits");
            match tensor {
                PublishedTensor::Exact(values) => values.starts_with(expected),
                PublishedTensor::FixedPoint(fixed_point) => fixed_point.starts_with(expected),
            }
        });
        is_equal && model.is_empty()
    }

    /// Deserializes the output of [`Self::snapshot`].
    ///
    /// # Errors
    ///
    /// Fails if `snapshot` is corrupted, needs a base version, or does not match the tensor `sizes`.
    pub fn load(snapshot: &[u8], sizes: &[usize]) -> Result<Self> {
        Self::decode_onto(None, snapshot, sizes)
    }

    /// Returns the version that results from applying `delta` to this one.
    ///
    /// # Errors
    ///
    /// Fails if `delta` is corrupted or starts from another version.
    pub fn apply(&self, delta: &[u8]) -> Result<Self> {
        Self::decode_onto(Some(self), delta, &self.sizes)
    }

    fn decode_onto(base: Option<&Self>, bytes: &[u8], sizes: &[usize]) -> Result<Self> {
        let delta = Delta::parse(bytes, sizes)?;
        if delta.from != base.map(Self::version_id).unwrap_or_default() {
            return Err(Error::BaseMismatch);
        }
        let next = Self::apply_records(base.cloned(), sizes, &delta.records)?;
        // Like the checksum, this check would reject nearly all of a fuzzer's input.
        if next.version_id() != delta.to && !cfg!(fuzzing) {
            return Err(Error::Corrupted("the digest of the resulting model does not match"));
        }
        Ok(next)
    }

    /// Returns the hash of this version's content, which is the same on every processor.
    pub fn digest(&self) -> Key {
        self.digest
    }

    fn version_id(&self) -> VersionId {
        *self.digest.first_chunk().expect("a version ID is shorter than a digest")
    }

    /// Returns the number of values in all tensors.
    pub fn value_count(&self) -> usize {
        self.sizes.iter().sum()
    }

    /// Fills `out` with the weights of all tensors.
    ///
    /// # Panics
    ///
    /// Panics if `out` is shorter than [`Self::value_count`].
    pub fn write_weights(&self, mut out: &mut [f32]) {
        for (tensor, &size) in self.tensors.iter().zip(&self.sizes) {
            let out = out.split_off_mut(..size).expect("out holds value_count() values");
            match tensor {
                PublishedTensor::Exact(values) => out.copy_from_slice(values),
                PublishedTensor::FixedPoint(fixed_point) => fixed_point.write_weights(out),
            }
        }
    }
}

fn encode_exact(values: &[f32]) -> Vec<u8> {
    operation::encode_replacement(&PublishedTensor::Exact(values.to_vec()))
}

fn check_flag_count(exact: &[bool], sizes: &[usize]) -> Result<()> {
    let (flag_count, tensor_count) = (exact.len(), sizes.len());
    if flag_count == tensor_count {
        return Ok(());
    }
    Err(Error::InvalidArgument(format!(
        "exact has {flag_count} entries, but there are {tensor_count} tensors"
    )))
}

fn check_row_counts(row_counts: &[usize], sizes: &[usize]) -> Result<()> {
    if row_counts.len() == sizes.len()
        && sizes.iter().zip(row_counts).all(|(size, &count)| size.is_multiple_of(count))
    {
        return Ok(());
    }
    Err(Error::InvalidArgument("row_counts must hold a divisor of each tensor's size".into()))
}

fn check_finite(values: &[f32]) -> Result<()> {
    if values.iter().fold(true, |finite, value| finite & value.is_finite()) {
        Ok(())
    } else {
        Err(Error::NotFinite)
    }
}

/// Splits `model` into tensors of these `sizes`. Fails if the total differs or a value is not finite.
fn split_tensors<'a>(mut model: &'a [f32], sizes: &[usize]) -> Result<Vec<&'a [f32]>> {
    let actual = model.len();
    let expected = sizes.iter().fold(0usize, |sum, &size| sum.saturating_add(size));
    if actual != expected {
        return Err(Error::Mismatch(format!(
            "the model has {actual} values, but its tensors have {expected}"
        )));
    }
    check_finite(model)?;
    Ok(sizes.iter().filter_map(|&size| model.split_off(..size)).collect())
}
