//! Fixed Huffman codes for the bytes of a bitmap. The codes differ in the density of set bits that they
//! expect, and in how strongly those bits cluster.
//!
//! Storing a table for 256 symbols in each segment would cost more bytes and more time than it could save.

use std::array::from_fn;
use std::sync::LazyLock;

use bytemuck::pod_read_unaligned;

use super::huffman;
use super::wire::{Reader, write_varint};
use crate::layout::SEGMENT_LEN;
use crate::simd::vectorized;
use crate::{Error, Result};

const MAX_CODE_BITS: usize = 11;
/// Each table lookup depends on the previous one, so each byte of a word is in a separate stream, and the
/// streams are decoded in an interleaved order.
const STREAM_COUNT: usize = 8;
/// The number of codes that one unaligned 64-bit load always contains.
const BURST_LEN: usize = 5;

/// The encoding and decoding tables of one Huffman code.
struct ByteCode {
    lengths: [u8; 256],
    codes: Vec<u16>,
    /// Maps the next `MAX_CODE_BITS` bits to the code's length and the decoded byte.
    table: [[u8; 2]; 1 << MAX_CODE_BITS],
}

static CODES: LazyLock<Vec<ByteCode>> = LazyLock::new(|| {
    (1..=16).flat_map(|ones| [0, 2, 6, 16].map(|reinforcement| ByteCode::new(ones, reinforcement))).collect()
});

impl ByteCode {
    /// Builds the code for bits drawn from a Pólya urn: `ones` of its 32 balls are ones, and each draw adds
    /// `reinforcement` balls of the drawn value.
    fn new(ones: u64, reinforcement: u64) -> Self {
        let rising_product = |balls: u64, draws: u32| {
            (0..draws.into()).map(|i: u64| balls + i * reinforcement).product::<u64>()
        };
        let likelihood = |byte: u8| {
            rising_product(ones, byte.count_ones()) * rising_product(32 - ones, byte.count_zeros())
        };
        let counts = from_fn(|byte| 1 + (likelihood(byte as u8) / (rising_product(32, 8) >> 24)) as u32);
        let lengths = huffman::compute_lengths(&counts, MAX_CODE_BITS);
        let symbols: Vec<_> = lengths.into_iter().enumerate().collect();
        let codes = huffman::assign_codes(&symbols, MAX_CODE_BITS).expect("a Huffman code");
        let mut table = [[0; 2]; 1 << MAX_CODE_BITS];
        for (&(byte, length), &code) in symbols.iter().zip(&codes) {
            table[code.into()..]
                .iter_mut()
                .step_by(1 << length)
                .for_each(|slot| *slot = [length, byte as u8]);
        }
        Self { lengths, codes, table }
    }
}

/// A bit buffer that is filled least significant bit first.
#[derive(Default)]
pub struct BitWriter {
    words: Vec<u64>,
    partial_word: u64,
    len: usize,
}

impl BitWriter {
    /// Appends the low `count` bits of `bits`, whose other bits must be zero.
    #[inline(always)]
    pub fn push(&mut self, bits: u64, count: usize) {
        let combined = u128::from(bits) << (self.len % 64) | u128::from(self.partial_word);
        self.partial_word = combined as u64;
        if self.len % 64 + count >= 64 {
            self.words.push(self.partial_word);
            self.partial_word = (combined >> 64) as u64;
        }
        self.len += count;
    }

    /// Appends the bits to `out`, padded with zeros to a whole byte.
    pub fn write_to(mut self, out: &mut Vec<u8>) {
        self.words.push(self.partial_word);
        out.extend_from_slice(&bytemuck::cast_slice(&self.words)[..self.len.div_ceil(8)]);
    }
}

/// Encodes `words` with the code that gives the shortest output. Appends the code's index, the bit length of
/// each stream, and the streams to `out`.
pub fn write_words(out: &mut Vec<u8>, words: &[u64]) {
    let words: &[[u8; STREAM_COUNT]] = bytemuck::cast_slice(words);
    let mut counts = [0u32; 256];
    words.as_flattened().iter().for_each(|&byte| counts[usize::from(byte)] += 1);
    let encoded_bits = |code: &ByteCode| {
        vectorized!(_ => {
            counts.iter().zip(&code.lengths).map(|(count, &bits)| count * u32::from(bits)).sum::<u32>()
        })
    };
    let (index, code) =
        CODES.iter().enumerate().min_by_key(|code| encoded_bits(code.1)).expect("there are codes");
    out.push(index as u8);
    let mut bits = BitWriter::default();
    for stream in 0..STREAM_COUNT {
        let start = bits.len;
        for burst in words.chunks(BURST_LEN) {
            let bytes = burst.iter().map(|word| usize::from(word[stream]));
            let (codes, count) = bytes.fold((0, 0), |(codes, count), byte| {
                (codes | u64::from(code.codes[byte]) << count, count + usize::from(code.lengths[byte]))
            });
            bits.push(codes, count);
        }
        write_varint(out, bits.len - start);
    }
    bits.write_to(out);
}

/// Decodes `count` words that [`write_words`] wrote. They must cover at most one segment.
pub fn read_words(reader: &mut Reader, count: usize) -> Result<Vec<u64>> {
    let code = CODES.get(usize::from(reader.read_byte()?)).ok_or(Error::Corrupted("a code is unknown"))?;
    let mut bounds = [0; STREAM_COUNT + 1];
    for stream in 0..STREAM_COUNT {
        bounds[stream + 1] = bounds[stream] + reader.read_varint()?.min(count * MAX_CODE_BITS);
    }
    // Reads of a corrupted stream stay within this padding.
    let bytes =
        [reader.take(bounds[STREAM_COUNT].div_ceil(8))?, &[0; SEGMENT_LEN / 64 * MAX_CODE_BITS / 8 + 8]]
            .concat();
    let mut words = vec![0; count];
    let mut bit_offsets = from_fn(|stream| bounds[stream]);
    let (bursts, rest) = bytemuck::cast_slice_mut(&mut words).as_chunks_mut::<BURST_LEN>();
    vectorized!(_ => {
        for burst in bursts {
            read_burst(code, &bytes, &mut bit_offsets, burst);
        }
        read_burst(code, &bytes, &mut bit_offsets, rest);
    });
    if bit_offsets == bounds[1..] {
        Ok(words)
    } else {
        Err(Error::Corrupted("a segment has the wrong length"))
    }
}

/// Decodes up to `BURST_LEN` words and advances `bit_offsets`. It decodes the even streams and then the odd
/// ones, because the compiler would combine adjacent streams in a vector, which is slower.
#[inline(always)]
fn read_burst(
    code: &ByteCode,
    bytes: &[u8],
    bit_offsets: &mut [usize; STREAM_COUNT],
    words: &mut [[u8; STREAM_COUNT]],
) {
    for parity in 0..2 {
        let mut windows = [0; STREAM_COUNT / 2];
        for (i, window) in windows.iter_mut().enumerate() {
            let bit = bit_offsets[parity + 2 * i];
            // The top bit is a sentinel. It shifts down with the codes, so it counts the bits consumed.
            *window = pod_read_unaligned::<u64>(&bytes[bit / 8..bit / 8 + 8]) >> (bit % 8) | 1 << 63;
        }
        for word in words.iter_mut() {
            for (i, window) in windows.iter_mut().enumerate() {
                let entry = u16::from_le_bytes(code.table[*window as usize % code.table.len()]);
                *window = window.wrapping_shr(entry.into());
                word[parity + 2 * i] = (entry >> 8) as u8;
            }
        }
        for (i, window) in windows.into_iter().enumerate() {
            bit_offsets[parity + 2 * i] += window.leading_zeros() as usize;
        }
    }
}
