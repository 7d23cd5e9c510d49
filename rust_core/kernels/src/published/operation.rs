//! The operations that change one tensor, and their encodings. Each encoding starts with its kind.

use std::ops::Range;

use super::fixed_point::{FixedPointTensor, UNIT_EXPONENTS};
use super::initializer::{DrawStream, Initializer, compute_max_offset};
use super::{PublishedTensor, check_finite};
use crate::approximation::Approximation;
use crate::codec::sparse_integers::{self, SparseVector};
use crate::codec::wire::{Reader, write_length_prefixed};
use crate::dtype::Dtype;
use crate::layout::SEGMENT_LEN;
use crate::{Error, Result, parallel};

/// The cost of entropy-coding a value, relative to reading it.
const ENCODING_COST: usize = 8;
/// The number of values that are encoded at once. All segments together would double the output's memory.
pub const BATCH_LEN: usize = 64 * SEGMENT_LEN;

/// The type of an operation. The discriminant is its code in a delta.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Exact,
    Replace,
    Add,
    AddApproximation,
    Rescale,
    Initialize,
}

impl Kind {
    pub const ALL: [Self; 6] =
        [Self::Exact, Self::Replace, Self::Add, Self::AddApproximation, Self::Rescale, Self::Initialize];

    /// Returns whether the result is independent of the earlier tensor.
    pub fn replaces_tensor(self) -> bool {
        matches!(self, Self::Exact | Self::Replace | Self::Initialize)
    }
}

/// Encodes the operation that replaces a tensor with `tensor`.
pub fn encode_replacement(tensor: &PublishedTensor) -> Vec<u8> {
    let mut out = start_replacement(tensor);
    write_values(&mut out, tensor, 0..usize::MAX);
    out
}

/// Returns the part of [`encode_replacement`] before the values.
pub fn start_replacement(tensor: &PublishedTensor) -> Vec<u8> {
    match tensor {
        PublishedTensor::Exact(_) => vec![Kind::Exact as u8],
        PublishedTensor::FixedPoint(fixed_point) => start_with_unit(Kind::Replace, fixed_point.unit_exponent),
    }
}

/// Appends the values that `tensor` has from `start` to `end`. `start` must be a segment boundary.
pub fn write_values(out: &mut Vec<u8>, tensor: &PublishedTensor, Range { start, end }: Range<usize>) {
    match tensor {
        PublishedTensor::Exact(values) => {
            out.extend_from_slice(bytemuck::cast_slice(&values[start..end.min(values.len())]))
        }
        PublishedTensor::FixedPoint(FixedPointTensor { integers, .. }) => {
            write_integers(out, &integers[start..end.min(integers.len())])
        }
    }
}

/// Encodes the operation that adds `integers` units, modulo 2^32 so that no sum can overflow.
pub fn encode_addition(integers: &[i32]) -> Vec<u8> {
    let mut out = vec![Kind::Add as u8];
    write_integers(&mut out, integers);
    out
}

/// Encodes the operation that rounds `approximation` to integers, and adds them in steps of 2^`shift` units.
pub fn encode_approximation(shift: u8, approximation: &Approximation) -> Vec<u8> {
    let mut out = vec![Kind::AddApproximation as u8, shift];
    write_length_prefixed(&mut out, &approximation.encode());
    out
}

/// Encodes the operation that converts a tensor to the unit 2^`unit_exponent`.
pub fn encode_rescaling(unit_exponent: i16) -> Vec<u8> {
    start_with_unit(Kind::Rescale, unit_exponent)
}

/// Encodes the operation that replaces a tensor with the values of `initializer`, rounded to steps of
/// 2^`shift` units.
pub fn encode_initialization(unit_exponent: i16, shift: u8, initializer: &Initializer) -> Vec<u8> {
    let mut out = start_with_unit(Kind::Initialize, unit_exponent);
    out.push(shift);
    initializer.write(&mut out);
    out
}

fn start_with_unit(kind: Kind, unit_exponent: i16) -> Vec<u8> {
    [&[kind as u8][..], &unit_exponent.to_le_bytes()].concat()
}

/// Appends `integers` to `out` in segments. Each segment omits the low bits that are zero in all its
/// integers.
fn write_integers(out: &mut Vec<u8>, integers: &[i32]) {
    let encode_segment = |segment: &[i32]| {
        let shift = segment.iter().fold(0, |bits, integer| bits | integer).trailing_zeros() % 32;
        let shifted: Vec<_> = segment.iter().map(|integer| integer >> shift).collect();
        Ok((shift, sparse_integers::encode(&SparseVector::from_dense(&shifted))))
    };
    for batch in integers.chunks(BATCH_LEN) {
        let encoded = parallel::map(ENCODING_COST * batch.len(), batch.chunks(SEGMENT_LEN), encode_segment);
        for (shift, bytes) in encoded.expect("encoding cannot fail") {
            out.push(shift as u8);
            write_length_prefixed(out, &bytes);
        }
    }
}

/// An operation that is parsed, but not yet decoded.
pub struct Operation<'a> {
    pub kind: Kind,
    /// The encoding after the kind.
    pub content: &'a [u8],
    size: usize,
    unit_exponent: i16,
    /// The shift and the encoded bytes of each segment, or of the whole tensor.
    parts: Vec<(u8, &'a [u8])>,
    initializer: Option<Initializer>,
}

impl<'a> Operation<'a> {
    /// Parses the content of an operation on a tensor of `size` values, in a model of `value_count` values.
    pub fn parse(reader: &mut Reader<'a>, kind: Kind, size: usize, value_count: usize) -> Result<Self> {
        let start = reader.0;
        let has_unit = matches!(kind, Kind::Replace | Kind::Rescale | Kind::Initialize);
        let unit_exponent = if has_unit { i16::from_le_bytes(reader.read_array()?) } else { 0 };
        let (mut parts, mut initializer) = (Vec::new(), None);
        match kind {
            Kind::Exact => parts.push((0, reader.take(size.saturating_mul(4))?)),
            Kind::Replace | Kind::Add => {
                for _ in 0..size.div_ceil(SEGMENT_LEN) {
                    parts.push((reader.read_byte()?, reader.read_length_prefixed()?));
                }
            }
            Kind::AddApproximation => parts.push((reader.read_byte()?, reader.read_length_prefixed()?)),
            Kind::Rescale => {}
            Kind::Initialize => {
                parts.push((reader.read_byte()?, &[]));
                initializer = Some(Initializer::parse(reader, compute_max_offset(value_count))?);
            }
        }
        if !UNIT_EXPONENTS.contains(&unit_exponent) || parts.iter().any(|part| part.0 >= 32) {
            return Err(Error::Corrupted("an exponent is out of range"));
        }
        let content = &start[..start.len() - reader.0.len()];
        Ok(Self { kind, content, size, unit_exponent, parts, initializer })
    }

    /// Returns the kind followed by the content.
    pub fn encode(&self) -> Vec<u8> {
        [&[self.kind as u8], self.content].concat()
    }

    /// Returns the result of this operation on `base`. Fails if it is corrupted, or if it changes a tensor
    /// and `base` is not in fixed point.
    pub fn apply(&self, base: Option<PublishedTensor>, draws: &mut DrawStream) -> Result<PublishedTensor> {
        let mut tensor = match (self.kind, base) {
            (Kind::Exact, _) => {
                let mut values = vec![0.0; self.size];
                Dtype::F32.read(self.parts[0].1, &mut values);
                return check_finite(&values).map(|()| PublishedTensor::Exact(values));
            }
            (Kind::Replace | Kind::Initialize, _) => FixedPointTensor::zeros(self.unit_exponent, self.size),
            (_, Some(PublishedTensor::FixedPoint(tensor))) => tensor,
            _ => return Err(Error::BaseMismatch),
        };
        if let Some(initializer) = &self.initializer {
            let mut values = vec![0.0; self.size];
            initializer.fill(draws, &mut values);
            tensor.add_rounded(0, &values, 0, self.parts[0].0);
        } else if self.kind == Kind::AddApproximation {
            let (shift, bytes) = self.parts[0];
            let approximation = Approximation::decode(bytes, self.size, f32::MAX)?;
            let mut buffer = vec![0.0; self.size.min(SEGMENT_LEN)];
            for start in (0..self.size).step_by(SEGMENT_LEN) {
                let values = &mut buffer[..SEGMENT_LEN.min(self.size - start)];
                values.fill(0.0);
                approximation.expand_onto(1.0, start, values);
                tensor.add_rounded(start, values, tensor.unit_exponent + i16::from(shift), shift);
            }
        } else if self.kind == Kind::Rescale {
            tensor.rescale(self.unit_exponent);
        } else {
            let jobs = tensor.integers.chunks_mut(SEGMENT_LEN).zip(&self.parts);
            parallel::map(self.size, jobs, |(sums, &(shift, bytes))| {
                let increments = sparse_integers::decode(bytes, sums.len(), move |integer| integer << shift)?;
                increments.scatter(0, sums, |sum, increment| *sum = sum.wrapping_add(increment));
                Ok(())
            })?;
        }
        Ok(PublishedTensor::FixedPoint(tensor))
    }
}
