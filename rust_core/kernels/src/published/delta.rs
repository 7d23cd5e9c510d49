//! The serialized form of a delta between two model versions: a record of operations for each tensor. A
//! snapshot is a delta that replaces every tensor.

use super::PublishedTensor;
use super::fixed_point::FixedPointTensor;
use super::initializer::DrawStream;
use super::operation::{self, Kind, Operation};
use crate::codec::wire::{FormatTag, Reader, append_checksum, verify_checksum, write_varint};
use crate::{Error, Result};

const TAG: FormatTag = FormatTag { magic: *b"fM", version: 1, name: "model delta or snapshot" };
/// The kind of a record that has any number of operations but one.
const SEQUENCE_KIND: u8 = Kind::ALL.len() as u8;
/// This limits the work that a record can cause.
const MAX_OPERATIONS: usize = 4096;
/// The sum of several approximations takes at least this many bits per value.
const MIN_SUM_BITS: usize = 5;

/// The first bytes of a version's digest. All zeros means no version, which is the base of a snapshot.
pub type VersionId = [u8; 8];

/// Appends the record of a tensor of `size` values with these encoded `operations`.
pub fn write_record(out: &mut Vec<u8>, size: usize, operations: &[Vec<u8>]) {
    if let [operation] = operations {
        out.push(operation[0]);
        write_varint(out, size);
        out.extend_from_slice(&operation[1..]);
    } else {
        out.push(SEQUENCE_KIND);
        write_varint(out, size);
        write_varint(out, operations.len());
        operations.iter().for_each(|operation| out.extend_from_slice(operation));
    }
}

/// Parses all of `reader` as one record for each of the tensor `sizes`.
pub fn parse_records<'a>(mut reader: Reader<'a>, sizes: &[usize]) -> Result<Vec<Vec<Operation<'a>>>> {
    let value_count = sizes.iter().fold(0usize, |sum, &size| sum.saturating_add(size));
    let mut parse_record = |&size: &usize| {
        let is_sequence = reader.0.first() == Some(&SEQUENCE_KIND);
        let kind = if is_sequence {
            reader.read_byte().map(|_| None)
        } else {
            reader.read_choice(&Kind::ALL).map(Some)
        }?;
        let actual_size = reader.read_varint()?;
        if actual_size != size {
            return Err(Error::Mismatch(format!(
                "a tensor has {actual_size} values, but should have {size}"
            )));
        }
        let count = if is_sequence { reader.read_varint()? } else { 1 };
        if count > MAX_OPERATIONS {
            return Err(Error::TooLarge { what: "operations on a tensor", limit: MAX_OPERATIONS });
        }
        let parse_operation = |_| {
            let kind = kind.map_or_else(|| reader.read_choice(&Kind::ALL), Ok)?;
            Operation::parse(&mut reader, kind, size, value_count)
        };
        (0..count).map(parse_operation).collect()
    };
    let records = sizes.iter().map(&mut parse_record).collect::<Result<_>>()?;
    reader.expect_end().map(|()| records)
}

/// Returns the result of `operations` on `base`. Fails if there is neither a base nor an operation.
pub fn apply_operations<'a>(
    base: Option<PublishedTensor>,
    operations: impl IntoIterator<Item = &'a Operation<'a>>,
    draws: &mut DrawStream,
) -> Result<PublishedTensor> {
    let apply = |tensor, operation: &Operation| operation.apply(tensor, draws).map(Some);
    operations.into_iter().try_fold(base, apply)?.ok_or(Error::BaseMismatch)
}

/// Returns the bytes of a delta before its records.
pub fn encode_header(from: VersionId, to: VersionId) -> Vec<u8> {
    [&TAG.to_bytes(), &from[..], &to].concat()
}

/// Returns a complete delta: the format tag, the two version IDs, the records in `body`, and a checksum.
pub fn frame_records(from: VersionId, to: VersionId, mut body: Vec<u8>) -> Vec<u8> {
    body.splice(..0, encode_header(from, to));
    append_checksum(body, 0)
}

/// A parsed delta, with one record for each tensor.
pub struct Delta<'a> {
    pub from: VersionId,
    pub to: VersionId,
    pub records: Vec<Vec<Operation<'a>>>,
}

impl<'a> Delta<'a> {
    /// Verifies the checksum of `bytes`, and parses one record for each of the tensor `sizes`.
    pub fn parse(bytes: &'a [u8], sizes: &[usize]) -> Result<Self> {
        Reader(bytes).expect_tag(&TAG)?;
        let mut reader = Reader(verify_checksum(bytes, 0)?);
        reader.expect_tag(&TAG)?;
        let (from, to) = (reader.read_array()?, reader.read_array()?);
        Ok(Self { from, to, records: parse_records(reader, sizes)? })
    }
}

/// Combines consecutive `deltas` into one with the same effect. `sizes` holds the number of values in each
/// tensor.
///
/// # Errors
///
/// Fails if `deltas` is empty, or if one is corrupted or does not start from the version at which the
/// previous one ends.
pub fn combine(deltas: &[&[u8]], sizes: &[usize]) -> Result<Vec<u8>> {
    let parsed = deltas.iter().map(|bytes| Delta::parse(bytes, sizes)).collect::<Result<Vec<_>>>()?;
    let (Some(first), Some(last)) = (parsed.first(), parsed.last()) else {
        return Err(Error::InvalidArgument("there are no deltas to combine".into()));
    };
    if parsed.windows(2).any(|pair| pair[0].to != pair[1].from) {
        return Err(Error::BaseMismatch);
    }
    let (mut body, mut draws) = (Vec::new(), DrawStream::default());
    for (index, &size) in sizes.iter().enumerate() {
        let operations: Vec<_> = parsed.iter().flat_map(|delta| &delta.records[index]).collect();
        // The operations before the tensor's last replacement have no effect.
        let start = operations.iter().rposition(|operation| operation.kind.replaces_tensor()).unwrap_or(0);
        write_record(&mut body, size, &shorten_operations(&operations[start..], size, &mut draws)?);
    }
    Ok(frame_records(first.from, last.to, body))
}

/// Returns the encodings of `operations` on a tensor of `size` values, or of their sum if that is shorter.
fn shorten_operations(
    operations: &[&Operation],
    size: usize,
    draws: &mut DrawStream,
) -> Result<Vec<Vec<u8>>> {
    let is_replaced = operations.first().is_some_and(|operation| operation.kind.replaces_tensor());
    // A rescaling rounds the integers, so additions cannot be moved across it.
    let rescaling_index = operations.iter().rposition(|operation| operation.kind == Kind::Rescale);
    if let (Some(index), false) = (rescaling_index, is_replaced) {
        let (before, after) = (&operations[..index], &operations[index + 1..]);
        let mut encodings: Vec<_> =
            before.iter().chain(&operations[index..=index]).map(|operation| operation.encode()).collect();
        encodings.extend(shorten_operations(after, size, draws)?);
        return Ok(encodings);
    }
    let byte_count: usize = operations.iter().map(|operation| 1 + operation.content.len()).sum();
    let is_dense = operations.iter().all(|operation| matches!(operation.kind, Kind::Replace | Kind::Add));
    let must_shorten = operations.len() > MAX_OPERATIONS / 2;
    if operations.len() > 1 && (is_dense || must_shorten || 8 * byte_count > MIN_SUM_BITS * size) {
        let zeros = PublishedTensor::FixedPoint(FixedPointTensor::zeros(0, size));
        let sum = match apply_operations(Some(zeros), operations.iter().copied(), draws)? {
            PublishedTensor::FixedPoint(sum) if !is_replaced => operation::encode_addition(&sum.integers),
            tensor => operation::encode_replacement(&tensor),
        };
        if must_shorten || sum.len() < byte_count {
            return Ok(vec![sum]);
        }
    }
    Ok(operations.iter().map(|operation| operation.encode()).collect())
}
