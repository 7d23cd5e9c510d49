//! The alphabet of the sparse integer coder, and the serialized form of its code table.
//!
//! The octave of a positive integer is the floor of its base-2 logarithm.

use super::huffman;
use super::wire::Reader;
use crate::{Error, Result};

/// The length in bits of the longest code.
pub const MAX_CODE_BITS: usize = 10;
/// Symbol `m * DISTANCE_OCTAVES + d` stands for a magnitude in octave `m` at a distance in octave `d`.
pub const DISTANCE_OCTAVES: usize = 16;
pub const MAGNITUDE_OCTAVES: usize = 32;
pub const SYMBOL_COUNT: usize = DISTANCE_OCTAVES * MAGNITUDE_OCTAVES;

/// The bit lengths of an encoded symbol, one per byte: the total, the code, the distance's raw bits and the
/// magnitude's raw bits.
#[derive(Clone, Copy)]
pub struct SymbolLayout(pub u32);

impl SymbolLayout {
    /// The entry for bits that match no code. Its distance exceeds the length of any segment, so decoding
    /// fails.
    pub const INVALID: Self = Self::new(DISTANCE_OCTAVES - 1, 0);

    pub const fn new(symbol: usize, code_bits: u8) -> Self {
        let (distance, magnitude) = ((symbol % DISTANCE_OCTAVES) as u8, (symbol / DISTANCE_OCTAVES) as u8);
        Self(u32::from_le_bytes([code_bits + distance + 1 + magnitude, code_bits, distance, magnitude]))
    }

    #[inline(always)]
    pub fn total_bits(self) -> usize {
        self.0 as usize & 0xff
    }

    /// Returns the bit lengths of the code, the distance's raw bits and the magnitude's raw bits.
    #[inline(always)]
    pub fn field_bits(self) -> (u32, u32, u32) {
        (self.0 >> 8 & 15, self.0 >> 16 & 15, self.0 >> 24 & 31)
    }
}

/// Appends the code table for `symbols`, which are ascending (symbol, code length) pairs, to `out`.
///
/// The table is one byte with the number of magnitude octaves and then, for each of them, the number of
/// distance octaves and their code lengths, in four bits each.
pub fn write_table(out: &mut Vec<u8>, symbols: &[(usize, u8)]) {
    let mut rows = vec![Vec::new(); symbols.last().map_or(0, |last| last.0 / DISTANCE_OCTAVES + 1)];
    for &(symbol, length) in symbols {
        rows[symbol / DISTANCE_OCTAVES].resize(symbol % DISTANCE_OCTAVES, 0);
        rows[symbol / DISTANCE_OCTAVES].push(length);
    }
    out.push(rows.len() as u8);
    let nibbles: Vec<u8> =
        rows.into_iter().flat_map(|row| [row.len() as u8].into_iter().chain(row)).collect();
    out.extend(nibbles.chunks(2).map(|pair| pair[0] | pair.get(1).map_or(0, |high| high << 4)));
}

/// Parses a code table. Returns the decoding table, which is indexed by as many input bits as the longest
/// code has.
pub fn read_table(reader: &mut Reader) -> Result<Vec<SymbolLayout>> {
    let row_count = usize::from(reader.read_byte()?);
    if row_count > MAGNITUDE_OCTAVES {
        return Err(Error::Corrupted("a code table is too large"));
    }
    let mut pending_nibble = None;
    let mut read_nibble = || match pending_nibble.take() {
        Some(high) => Ok(high),
        None => reader.read_byte().inspect(|byte| pending_nibble = Some(byte >> 4)).map(|byte| byte & 15),
    };
    let mut symbols = Vec::with_capacity(64);
    for row in 0..row_count {
        for column in 0..usize::from(read_nibble()?) {
            symbols.push((row * DISTANCE_OCTAVES + column, read_nibble()?));
        }
    }
    symbols.retain(|symbol| symbol.1 > 0);
    let codes = huffman::assign_codes(&symbols, MAX_CODE_BITS)?;
    let mut table =
        vec![SymbolLayout::INVALID; 1 << symbols.iter().map(|symbol| symbol.1).max().unwrap_or(0)];
    for (&(symbol, length), code) in symbols.iter().zip(codes) {
        let entry = SymbolLayout::new(symbol, length);
        table[usize::from(code)..].iter_mut().step_by(1 << length).for_each(|slot| *slot = entry);
    }
    Ok(table)
}
