//! The fixed-width codecs, `int8` and `int4`. A block is a float32 scale followed by its integers, so each
//! block can be decoded independently.

use fearless_simd::prelude::*;

use super::rounding::RoundingRng;
use crate::dtype::Real;
use crate::layout::BLOCK_LEN;
use crate::simd::vectorized;
use crate::{Error, Result};

pub const SCALE_BYTES: usize = 4;

/// The number of bits per quantized value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BitWidth {
    Eight,
    /// Byte `i` of a block of `n` values holds value `i` in its low nibble and value `i + ceil(n / 2)` in its
    /// high nibble.
    Four,
}

impl BitWidth {
    /// Returns the size in bytes of `len` encoded values, including their scales.
    #[inline(always)]
    pub fn encoded_size(self, len: usize) -> usize {
        len.div_ceil(BLOCK_LEN) * SCALE_BYTES + if self == Self::Eight { len } else { len.div_ceil(2) }
    }

    /// Returns the largest integer that the encoder uses. The format can also represent `-max_integer - 1`.
    fn max_integer(self) -> f32 {
        if self == Self::Eight { 127.0 } else { 7.0 }
    }

    fn is_valid_scale(self, scale: f32, limit: f32) -> bool {
        scale >= 0.0 && scale * (self.max_integer() + 1.0) <= limit
    }
}

/// Returns the scale of `block` and the bytes of its integers.
#[inline(always)]
pub fn split_scale(block: &[u8]) -> (f32, &[u8]) {
    let (scale, integers) = block.split_first_chunk().expect("a block starts with its scale");
    (f32::from_le_bytes(*scale), integers)
}

/// Checks the scale of every block in `bytes`. Fails if one is negative or NaN, or if a decoded value could
/// exceed `limit`.
pub fn check_scales(width: BitWidth, bytes: &[u8], limit: f32) -> Result<()> {
    // As integers, negative scales and NaN are greater than every valid scale. Adding zero clears the sign of
    // −0.
    let get_bits = |block| (split_scale(block).0 + 0.0).to_bits();
    let blocks = bytes.chunks_exact(width.encoded_size(BLOCK_LEN));
    let last_bits = if blocks.remainder().is_empty() { 0 } else { get_bits(blocks.remainder()) };
    let max_scale = f32::from_bits(blocks.map(get_bits).fold(last_bits, u32::max));
    if width.is_valid_scale(max_scale, limit) { Ok(()) } else { Err(Error::NotFinite) }
}

/// Quantizes a segment of `value_count` values. `read_values(start, out)` must fill `out` with the values
/// from index `start`.
///
/// # Errors
///
/// Returns [`Error::NotFinite`] if a value is not finite, or could decode to more than `limit`.
pub fn encode(
    width: BitWidth,
    value_count: usize,
    read_values: impl Fn(usize, &mut [f32]),
    rng: RoundingRng,
    limit: f32,
) -> Result<Vec<u8>> {
    let mut out = Vec::with_capacity(width.encoded_size(value_count) + super::wire::CHECKSUM_BYTES);
    let mut values = [0.0; BLOCK_LEN];
    let mut integers = [0; BLOCK_LEN];
    for start in (0..value_count).step_by(BLOCK_LEN) {
        let len = BLOCK_LEN.min(value_count - start);
        read_values(start, &mut values[..len]);
        values[len..].fill(0.0);
        let scale = vectorized!(simd => quantize(simd, width, rng, start, &values, &mut integers));
        if !width.is_valid_scale(scale, limit) {
            return Err(Error::NotFinite);
        }
        out.extend(scale.to_le_bytes());
        match width {
            BitWidth::Eight => out.extend_from_slice(&integers[..len]),
            BitWidth::Four => {
                let (low, high) = integers.split_at(len.div_ceil(2));
                out.extend(low.iter().zip(high).map(|(low, high)| low & 15 | high << 4));
            }
        }
    }
    Ok(out)
}

/// Rounds `values`, which begin at index `start` of their segment, to integers in `out`. Returns the scale.
#[inline(always)]
fn quantize<S: Simd>(
    simd: S,
    width: BitWidth,
    rng: RoundingRng,
    start: usize,
    values: &[f32; BLOCK_LEN],
    out: &mut [u8; BLOCK_LEN],
) -> f32 {
    // Magnitudes keep their order when compared as integers, and NaN is greater than all of them.
    let max_abs = f32::from_bits(values.iter().fold(0, |max_abs, value| max_abs.max(value.abs().to_bits())));
    let scale = max_abs / width.max_integer();
    let scale = if scale < f32::MIN_POSITIVE && max_abs > 0.0 { f32::MIN_POSITIVE } else { scale };
    let mut integers = [0; BLOCK_LEN];
    let step_and_bound = (scale.max(f32::MIN_POSITIVE), width.max_integer());
    rng.round(simd, start, values.as_chunks().0, step_and_bound, integers.as_chunks_mut().0);
    for (byte, &integer) in out.iter_mut().zip(&integers) {
        *byte = integer as u8;
    }
    scale
}

/// Decodes the blocks at the start of `bytes` to fill `out`.
pub fn read<T: Real>(width: BitWidth, bytes: &[u8], out: &mut [T]) {
    vectorized!(_ => {
        let blocks = bytes.chunks(width.encoded_size(BLOCK_LEN));
        for (block, out) in blocks.zip(out.chunks_mut(BLOCK_LEN)) {
            unpack_block(width, block, out, #[inline(always)] |integer, scale| {
                (f32::from(integer) * scale).into()
            });
        }
    });
}

/// Fills `out` with `convert(integer, scale)` for each integer in `block`.
#[inline(always)]
pub fn unpack_block<T>(width: BitWidth, block: &[u8], out: &mut [T], convert: impl Fn(i8, f32) -> T) {
    let (scale, bytes) = split_scale(block);
    if width == BitWidth::Eight {
        for (out, &byte) in out.iter_mut().zip(bytes) {
            *out = convert(byte as i8, scale);
        }
    } else {
        let (low, high) = out.split_at_mut(bytes.len());
        for (out, &byte) in low.iter_mut().zip(bytes) {
            *out = convert((byte as i8) << 4 >> 4, scale);
        }
        for (out, &byte) in high.iter_mut().zip(bytes) {
            *out = convert(byte as i8 >> 4, scale);
        }
    }
}
