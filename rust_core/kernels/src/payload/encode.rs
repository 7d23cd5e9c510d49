//! Encoding of an update as a payload.

use std::borrow::Cow;

use super::Codec;
use super::parse::{self, TAG};
use crate::approximation::{self, Approximation};
use crate::codec::block_quantization::{self, BitWidth};
use crate::codec::entropy;
use crate::codec::rounding::RoundingRng;
use crate::codec::wire::{CHECKSUM_BYTES, append_checksum, write_length_prefixed, write_varint};
use crate::dtype::Dtype;
use crate::layout::BATCH_LEN;
use crate::segment::{NormStats, Segment, SegmentData};
use crate::simd::vectorized;
use crate::update::{Coding, Form, MAX_UNQUANTIZED_LEN, Tensor, Update};
use crate::{Error, Result, parallel};

/// The valid values of [`EncodeOptions::step`]. Together with the limit on a tensor's size, they keep every
/// integer within 32 bits.
const STEP_RANGE: std::ops::RangeInclusive<f64> = 1e-3..=1e3;
/// The cost of quantizing a value, relative to reading it.
const QUANTIZATION_COST: usize = 4;

/// The parameters of [`encode`].
pub struct EncodeOptions {
    pub codec: Codec,
    /// The seed for stochastic rounding.
    pub seed: u64,
    /// The indices of the tensors that are not quantized, in ascending order.
    pub exact_indices: Vec<usize>,
    /// The entropy codec's quantization step, in units of a tensor's root mean square.
    pub step: f64,
    /// The auto codec's error in the largest tensor, as a fraction of its norm.
    pub tolerance: f64,
}

/// Encodes `update`. Returns the payload as parts that the caller concatenates.
///
/// # Errors
///
/// Fails if an option is out of range, or if `update` is already a payload, exceeds the format's limits
/// or has a value that is not finite.
pub fn encode(update: &Update, options: &EncodeOptions) -> Result<Vec<Vec<u8>>> {
    write_payload(update, options, &approximate_tensors(update, options)?)
}

/// Encodes the flat `values` with the auto codec, as a list of tensors with these `shapes`. Then replaces
/// them with the residual, which is their difference from the decoded payload.
///
/// # Errors
///
/// Fails as [`encode`] does, and if the number of values does not match `shapes`.
pub fn encode_and_subtract(
    mut values: &mut [f32],
    shapes: &[Vec<usize>],
    exact_indices: Vec<usize>,
    tolerance: f64,
) -> Result<Vec<Vec<u8>>> {
    let options = EncodeOptions { codec: Codec::Auto, seed: 0, exact_indices, step: 1.0, tolerance };
    let parts: Vec<_> =
        shapes.iter().filter_map(|shape| values.split_off_mut(..shape.iter().product())).collect();
    if parts.len() != shapes.len() || !values.is_empty() {
        return Err(Error::Mismatch("the number of values does not match the shapes".into()));
    }
    let tensors = parts.iter().zip(shapes);
    let tensors =
        tensors.map(|(part, shape)| Tensor::in_memory("", shape, Dtype::F32, bytemuck::cast_slice(part)));
    let update = Update { form: Form::List, tensors: tensors.collect() };
    let approximations = approximate_tensors(&update, &options)?;
    let payload = write_payload(&update, &options, &approximations)?;
    for (part, approximation) in parts.into_iter().zip(approximations) {
        match approximation {
            Some(approximation) => approximation.expand_onto(-1.0, 0, part),
            None => part.fill(0.0),
        }
    }
    Ok(payload)
}

/// Validates the arguments, and returns the approximation of each tensor that the auto codec does not store
/// exactly.
fn approximate_tensors(update: &Update, options: &EncodeOptions) -> Result<Vec<Option<Approximation>>> {
    approximation::check_tolerance(options.tolerance)?;
    if !STEP_RANGE.contains(&options.step) {
        return Err(Error::InvalidArgument(format!(
            "step must be from 0.001 to 1000, but is {}",
            options.step
        )));
    }
    if update.tensors.iter().any(|tensor| !matches!(tensor.coding, Coding::Memory)) {
        return Err(Error::InvalidArgument("the update is already a payload: decode it first".into()));
    }
    parse::check_limits(&update.tensors)?;
    if options.codec != Codec::Auto {
        return Ok(Vec::new());
    }
    let max_len = update.tensors.iter().map(|tensor| tensor.len).max().unwrap_or(0);
    let jobs = update.tensors.iter().enumerate();
    parallel::map(QUANTIZATION_COST * update.value_count(), jobs, |(index, tensor)| {
        if tensor.len <= approximation::MAX_EXACT_LEN || must_be_exact(tensor, index, options) {
            return Ok(None);
        }
        let norm = tensor.norm_stats()?.sum_of_squares.sqrt();
        let values = match bytemuck::try_cast_slice(tensor.bytes) {
            Ok(values) if tensor.dtype == Dtype::F32 => Cow::Borrowed(values),
            _ => {
                let mut values = vec![0.0; tensor.len];
                tensor.dtype.read(tensor.bytes, &mut values);
                Cow::Owned(values)
            }
        };
        let tolerance = approximation::allocate_tolerance(options.tolerance, tensor.len, max_len);
        let limit = f64::from(tensor.dtype.max_quantized_abs());
        let fitted = Approximation::fit(&values, tensor.shape[0], norm, tolerance);
        Ok(fitted.filter(|approximation| approximation.max_abs_bound() <= limit))
    })
}

/// Returns whether no codec may quantize `tensor`, which is at `index`.
fn must_be_exact(tensor: &Tensor, index: usize, options: &EncodeOptions) -> bool {
    !tensor.dtype.is_float() || options.exact_indices.binary_search(&index).is_ok()
}

/// Returns the parts of the payload of `update`, with `approximations` in place of their tensors.
fn write_payload(
    update: &Update,
    options: &EncodeOptions,
    approximations: &[Option<Approximation>],
) -> Result<Vec<Vec<u8>>> {
    let mut header = vec![options.codec as u8, update.form as u8];
    write_varint(&mut header, update.tensors.len());
    let mut parts = vec![Vec::new()];
    for (index, tensor) in update.tensors.iter().enumerate() {
        if update.form == Form::Dict {
            write_length_prefixed(&mut header, tensor.name.as_bytes());
        }
        header.push(tensor.dtype as u8);
        write_varint(&mut header, tensor.shape.len());
        tensor.shape.iter().for_each(|&extent| write_varint(&mut header, extent));
        if let Some(Some(approximation)) = approximations.get(index) {
            header.push(1);
            write_length_prefixed(&mut header, &approximation.encode());
        } else {
            parts.extend(encode_tensor(tensor, index, options, &mut header)?);
        }
    }
    let mut prefix = TAG.to_bytes();
    write_length_prefixed(&mut prefix, &header);
    parts[0] = append_checksum(prefix, 0);
    Ok(parts)
}

/// Returns the encoded segments of `tensor`, and appends the fields that describe their encoding to `header`.
fn encode_tensor(
    tensor: &Tensor,
    index: usize,
    options: &EncodeOptions,
    header: &mut Vec<u8>,
) -> Result<Vec<Vec<u8>>> {
    let make_rng = |segment| RoundingRng::new(options.seed, index, segment);
    let limit = tensor.dtype.max_quantized_abs();
    let encode_blocks = |width| {
        encode_segments(tensor, &|segment, segment_index| {
            let read = |start, out: &mut [f32]| segment.read(start, out);
            block_quantization::encode(width, segment.len, read, make_rng(segment_index), limit)
        })
    };
    let is_exact = tensor.len <= MAX_UNQUANTIZED_LEN || must_be_exact(tensor, index, options);
    let mut entropy_fields = Vec::new();
    let quantized = match if is_exact { Codec::None } else { options.codec } {
        Codec::None | Codec::Auto => None,
        Codec::Int8 => encode_blocks(BitWidth::Eight).ok(),
        Codec::Int4 => encode_blocks(BitWidth::Four).ok(),
        Codec::Entropy => compute_entropy_step(tensor, options.step)?
            .map(|step| {
                let parts = encode_segments(tensor, &|segment, segment_index| {
                    Ok(encode_entropy(segment, step, make_rng(segment_index)))
                })?;
                entropy_fields.extend(step.to_le_bytes());
                parts.iter().for_each(|part| write_varint(&mut entropy_fields, part.len()));
                Ok(parts)
            })
            .transpose()?,
    };
    header.push(quantized.is_some().into());
    header.extend(entropy_fields);
    // A tensor is also stored exactly if its values are so large that rounding up could overflow its type.
    quantized.map_or_else(|| encode_segments(tensor, &|segment, _| encode_exact(segment)), Ok)
}

/// Encodes a segment, given the segment and its index.
type SegmentEncoder<'a> = dyn Fn(&Segment, usize) -> Result<Vec<u8>> + Sync + 'a;

/// Encodes the segments of `tensor` in parallel, and appends a checksum to each.
fn encode_segments(tensor: &Tensor, encode_segment: &SegmentEncoder) -> Result<Vec<Vec<u8>>> {
    parallel::map(QUANTIZATION_COST * tensor.len, tensor.segments(), |segment_index| {
        let bytes = encode_segment(&tensor.open(segment_index)?, segment_index)?;
        let mut bytes = append_checksum(bytes, segment_index as u32);
        bytes.shrink_to_fit();
        Ok(bytes)
    })
}

/// Returns the unquantized bytes of `segment`. Fails if a value is not finite.
fn encode_exact(segment: &Segment) -> Result<Vec<u8>> {
    let SegmentData::Plain(_, bytes) = segment.values else { unreachable!("the update is not a payload") };
    segment.norm_stats()?;
    let mut out = Vec::with_capacity(bytes.len() + CHECKSUM_BYTES);
    out.extend_from_slice(bytes);
    Ok(out)
}

/// Returns `factor` times the root mean square of `tensor`, or `None` if a quantized value could overflow the
/// tensor's type.
fn compute_entropy_step(tensor: &Tensor, factor: f64) -> Result<Option<f32>> {
    let NormStats { sum_of_squares, max_abs } = tensor.norm_stats()?;
    let step = (factor * (sum_of_squares / tensor.len as f64).sqrt()).max(f32::MIN_POSITIVE.into());
    Ok((2.0 * (max_abs + step) <= tensor.dtype.max_quantized_abs().into()).then_some(step as f32))
}

/// Rounds `segment` stochastically to multiples of `step`, and entropy-codes the integers.
fn encode_entropy(segment: &Segment, step: f32, rng: RoundingRng) -> Vec<u8> {
    let mut values = [0.0; BATCH_LEN];
    let mut rounded = vec![0; segment.len.next_multiple_of(entropy::WORD_BITS)];
    for (start, out) in (0..).step_by(BATCH_LEN).zip(rounded.chunks_mut(BATCH_LEN)) {
        segment.read(start, &mut values[..BATCH_LEN.min(segment.len - start)]);
        let step_and_bound = (step, (1 << 30) as f32);
        vectorized!(simd => {
            rng.round(simd, start, values.as_chunks().0, step_and_bound, out.as_chunks_mut().0)
        });
    }
    rounded[segment.len..].fill(0);
    entropy::encode(&rounded)
}
