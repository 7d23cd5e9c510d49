//! The building blocks of the stored formats: a format tag, variable-length integers and checksums.

use crate::{Error, Result};

pub const CHECKSUM_BYTES: usize = 4;

/// The first three bytes of a format, and the format's name for error messages.
pub struct FormatTag {
    pub magic: [u8; 2],
    pub version: u8,
    pub name: &'static str,
}

impl FormatTag {
    pub fn to_bytes(&self) -> Vec<u8> {
        vec![self.magic[0], self.magic[1], self.version]
    }
}

/// Appends `number` to `out` as LEB128: seven bits per byte, least significant first.
pub fn write_varint(out: &mut Vec<u8>, mut number: usize) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

/// Appends the length of `bytes` and then `bytes` to `out`.
pub fn write_length_prefixed(out: &mut Vec<u8>, bytes: &[u8]) {
    write_varint(out, bytes.len());
    out.extend_from_slice(bytes);
}

/// A running CRC-32. It is constant under a fuzzer, which could not otherwise produce valid input.
pub struct Checksum(crc32fast::Hasher);

impl Checksum {
    pub fn new(seed: u32) -> Self {
        Self(crc32fast::Hasher::new_with_initial(seed))
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn finish(self) -> [u8; CHECKSUM_BYTES] {
        if cfg!(fuzzing) { [0; CHECKSUM_BYTES] } else { self.0.finalize().to_le_bytes() }
    }
}

fn compute_checksum(bytes: &[u8], seed: u32) -> [u8; CHECKSUM_BYTES] {
    let mut checksum = Checksum::new(seed);
    checksum.update(bytes);
    checksum.finish()
}

/// Appends a checksum to `bytes`. A segment passes its index as `seed`, so that swapped segments fail
/// verification.
pub fn append_checksum(mut bytes: Vec<u8>, seed: u32) -> Vec<u8> {
    bytes.extend(compute_checksum(&bytes, seed));
    bytes
}

/// Verifies the checksum that [`append_checksum`] added, and returns the bytes before it.
pub fn verify_checksum(bytes: &[u8], seed: u32) -> Result<&[u8]> {
    let (body, stored) = bytes.split_last_chunk().ok_or(Error::Truncated)?;
    if compute_checksum(body, seed) == *stored {
        Ok(body)
    } else {
        Err(Error::Corrupted("a checksum does not match"))
    }
}

/// A cursor over the bytes that remain to be parsed. Every read fails with [`Error::Truncated`] if too few
/// remain.
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        self.0.split_off(..len).ok_or(Error::Truncated)
    }

    pub fn read_array<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.take(N)?.try_into().expect("took N bytes"))
    }

    pub fn read_byte(&mut self) -> Result<u8> {
        Ok(self.take(1)?[0])
    }

    /// Reads a format tag, and fails unless it equals `tag`.
    pub fn expect_tag(&mut self, tag: &FormatTag) -> Result<()> {
        if self.read_array()? != tag.magic {
            return Err(Error::WrongMagic(tag.name));
        }
        let version = self.read_byte()?;
        if version == tag.version { Ok(()) } else { Err(Error::UnsupportedVersion(version)) }
    }

    /// Reads a LEB128 integer. It saturates at `usize::MAX`, so that the caller's own limit rejects a huge
    /// value.
    pub fn read_varint(&mut self) -> Result<usize> {
        Ok(self.read_wide_varint()?.try_into().unwrap_or(usize::MAX))
    }

    /// Reads a LEB128 integer of up to 70 bits, whatever the size of a `usize` is.
    pub fn read_wide_varint(&mut self) -> Result<u128> {
        let mut number = 0;
        for shift in (0..70).step_by(7) {
            let byte = self.read_byte()?;
            number |= u128::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(number);
            }
        }
        Err(Error::Corrupted("a variable-length integer is too long"))
    }

    pub fn read_length_prefixed(&mut self) -> Result<&'a [u8]> {
        let len = self.read_varint()?;
        self.take(len)
    }

    /// Reads one byte and returns the item of `choices` at that index.
    pub fn read_choice<T: Copy>(&mut self, choices: &[T]) -> Result<T> {
        choices.get(usize::from(self.read_byte()?)).copied().ok_or(Error::Corrupted("a code is unknown"))
    }

    /// Fails if any bytes remain.
    pub fn expect_end(self) -> Result<()> {
        if self.0.is_empty() { Ok(()) } else { Err(Error::Corrupted("there are trailing bytes")) }
    }
}
