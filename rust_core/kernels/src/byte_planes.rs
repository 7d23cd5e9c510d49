//! Decodes a chunk of frozen weights: a zlib stream of each element's first byte, then its second, and so on.

use zlib_rs::{InflateConfig, ReturnCode, decompress_slice};

use crate::{Error, Result};

/// Overwrites `output`, which has elements of `item_size` bytes, with those in `stream`.
///
/// # Errors
///
/// Returns [`Error::Corrupted`] unless `stream` is intact and has the size of `output`, and
/// [`Error::InvalidArgument`] unless `item_size` is 1, 2, 4 or 8.
pub fn decompress_planes(stream: &[u8], item_size: usize, output: &mut [u8]) -> Result<()> {
    let interleave = match item_size {
        1 => interleave_planes::<1>,
        2 => interleave_planes::<2>,
        4 => interleave_planes::<4>,
        8 => interleave_planes::<8>,
        _ => return Err(Error::InvalidArgument(format!("item_size is {item_size}, not 1, 2, 4 or 8"))),
    };
    let mut buffer = vec![0; output.len()];
    let (planes, code) = decompress_slice(&mut buffer, stream, InflateConfig::default());
    if code != ReturnCode::Ok || planes.len() != output.len() {
        return Err(Error::Corrupted("a chunk is invalid or has the wrong size"));
    }
    interleave(planes, output);
    Ok(())
}

fn interleave_planes<const ITEM_SIZE: usize>(planes: &[u8], output: &mut [u8]) {
    let (elements, _) = output.as_chunks_mut::<ITEM_SIZE>();
    let element_count = elements.len();
    let planes: [&[u8]; ITEM_SIZE] =
        std::array::from_fn(|position| &planes[position * element_count..][..element_count]);
    for index in 0..element_count {
        elements[index] = std::array::from_fn(|position| planes[position][index]);
    }
}
