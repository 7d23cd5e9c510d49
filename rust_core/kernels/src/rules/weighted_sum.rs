//! The weighted sum of a small group of segments. They are read together, so that the sums stay in registers
//! and several memory streams are active.

use std::convert::identity;
use std::ops::Range;

use fearless_simd::{f32x16, f64x8, prelude::*};

use crate::codec::block_quantization::{BitWidth, SCALE_BYTES, split_scale};
use crate::codec::entropy::{BitmapWord, WORD_BITS};
use crate::dtype::{Dtype, Real};
use crate::layout::{BLOCK_LEN, MAX_GROUP_LEN, split_range};
use crate::parity::{LINE_BYTES, Parity};
use crate::segment::{Segment, SegmentData};
use crate::simd::{LANES, PREFETCH_BYTES, convert_int8, prefetch_at, vectorized};

/// The number of float32 columns that are summed in registers at a time.
const STRIP_LEN: usize = 2 * LANES;
/// The number of `int8` columns that are summed in registers at a time. One line of parity is added with
/// each.
const INT8_STRIP_LEN: usize = LINE_BYTES;

pub type Group<T> = smallvec::SmallVec<[T; MAX_GROUP_LEN]>;
/// A weight, and the bytes of a row from the first column to add.
type WeightedRow<'a> = (f64, &'a [u8]);

/// The destination of the sums of a group.
trait Sums {
    /// Receives the float64 sums of the strip of columns from index `start`, of which only `lanes` count.
    fn receive<S: Simd>(&mut self, simd: S, start: usize, lanes: Range<usize>, sums: [f64x8<S>; 4]);

    /// Like [`Self::receive`], for float32 sums.
    #[inline(always)]
    fn receive_floats<S: Simd>(&mut self, simd: S, start: usize, lanes: Range<usize>, sums: [f32x16<S>; 2]) {
        let (low, high) = (sums[0].widen(), sums[1].widen());
        self.receive(simd, start, lanes, [low.0, low.1, high.0, high.1]);
    }
}

impl Sums for [f64] {
    #[inline(always)]
    fn receive<S: Simd>(&mut self, simd: S, start: usize, lanes: Range<usize>, sums: [f64x8<S>; 4]) {
        if lanes == (0..STRIP_LEN) {
            return add_vectors(simd, sums, &mut self[start..start + STRIP_LEN]);
        }
        let sums = [sums[0].to_array(), sums[1].to_array(), sums[2].to_array(), sums[3].to_array()];
        let totals = &mut self[start + lanes.start..];
        totals.iter_mut().zip(&sums.as_flattened()[lanes]).for_each(|(total, sum)| *total += sum);
    }
}

/// The bytes of a float32 result, which is complete after one group.
struct FloatOutput<'a> {
    bytes: &'a mut [u8],
    /// The sum of zero times each value, which is NaN unless all are finite.
    zeros: [f32; LANES],
}

impl Sums for FloatOutput<'_> {
    #[inline(always)]
    fn receive<S: Simd>(&mut self, simd: S, start: usize, lanes: Range<usize>, [a, b, c, d]: [f64x8<S>; 4]) {
        self.receive_floats(simd, start, lanes, [a.narrow(b), c.narrow(d)]);
    }

    #[inline(always)]
    fn receive_floats<S: Simd>(
        &mut self,
        simd: S,
        start: usize,
        lanes: Range<usize>,
        [low, high]: [f32x16<S>; 2],
    ) {
        self.zeros = (high.mul_add(0.0, low * 0.0) + f32x16::load_array(simd, self.zeros)).to_array();
        let (out, sums) = (&mut self.bytes[4 * start..], [low.to_array(), high.to_array()]);
        if lanes.end == STRIP_LEN {
            out[..4 * STRIP_LEN].copy_from_slice(bytemuck::bytes_of(&sums));
        } else {
            out[..4 * lanes.end].copy_from_slice(&bytemuck::bytes_of(&{ sums })[..4 * lanes.end]);
        }
    }
}

/// Computes `sums += weight * segment[start..]` for each of at most [`MAX_GROUP_LEN`] pairs in `group`. With
/// `parity`, `start` must be 0, and the first lines of the segments may be added to it.
pub fn add_group<'a>(
    group: impl ExactSizeIterator<Item = (f64, &'a Segment<'a>)>,
    start: usize,
    sums: &mut [f64],
    parity: Option<&mut Parity>,
) {
    let group_len = group.len();
    let (mut floats, mut blocks, mut bitmaps) = (Group::new(), Group::new(), Group::new());
    let len = sums.len();
    let words_end = len / WORD_BITS * WORD_BITS;
    for (weight, segment) in group {
        let vectorized_len = match &segment.values {
            SegmentData::Plain(Dtype::F32, bytes) if len >= STRIP_LEN => {
                floats.push((weight, &bytes[4 * start..]));
                len
            }
            SegmentData::Blocks(BitWidth::Eight, bytes) => {
                blocks.push((weight, &bytes[BitWidth::Eight.encoded_size(start)..]));
                len
            }
            SegmentData::Entropy(entropy) if !entropy.bitmap.is_empty() => {
                bitmaps.push((weight * f64::from(entropy.step) / 2.0, entropy.bitmap_from(start)));
                entropy
                    .list
                    .scatter(start, &mut sums[..words_end], |sum, value| *sum += weight * f64::from(value));
                words_end
            }
            _ => 0,
        };
        if vectorized_len < len {
            segment.add_to(weight, start + vectorized_len, &mut sums[vectorized_len..]);
        }
    }
    if !floats.is_empty() {
        vectorized!(simd => sum_floats(simd, &floats, len, sums));
    }
    if !blocks.is_empty() {
        let parity = parity.filter(|_| blocks.len() == group_len);
        vectorized!(simd => sum_blocks(simd, &blocks, len, sums, parity));
    }
    if !bitmaps.is_empty() {
        vectorized!(simd => add_bitmaps(simd, &bitmaps, sums.as_chunks_mut().0));
    }
}

/// If all segments in `group` are float32 or all are `int8`, writes their weighted sum directly to `out` as
/// float32, and returns whether it is finite. It may then add their first lines to `parity`.
pub fn write_floats<'a>(
    group: impl Iterator<Item = (f64, &'a Segment<'a>)>,
    out: &mut [u8],
    parity: Option<&mut Parity>,
) -> Option<bool> {
    let (mut floats, mut blocks) = (Group::new(), Group::new());
    for (weight, segment) in group {
        match segment.values {
            SegmentData::Plain(Dtype::F32, bytes) => floats.push((weight, bytes)),
            SegmentData::Blocks(BitWidth::Eight, bytes) => blocks.push((weight, bytes)),
            _ => return None,
        }
    }
    let len = out.len() / 4;
    let mut output = FloatOutput { bytes: out, zeros: [0.0; LANES] };
    if blocks.is_empty() && len >= STRIP_LEN {
        vectorized!(simd => sum_floats(simd, &floats, len, &mut output));
    } else if floats.is_empty() {
        vectorized!(simd => sum_blocks(simd, &blocks, len, &mut output, parity));
    } else {
        return None;
    }
    Some(output.zeros == [0.0; LANES])
}

/// Sums `len` columns of the weighted float32 `rows` in float64. `len` must be at least [`STRIP_LEN`].
#[inline(always)]
fn sum_floats<S: Simd>(simd: S, rows: &[WeightedRow], len: usize, sums: &mut (impl Sums + ?Sized)) {
    for column in (0..len).step_by(STRIP_LEN) {
        // The last strip overlaps the previous one instead of being short.
        let start = column.min(len - STRIP_LEN);
        let mut vectors = [f64x8::splat(simd, 0.0); 4];
        for &(weight, row) in rows {
            let values: [[f32; LANES]; 2] =
                bytemuck::pod_read_unaligned(&row[4 * start..4 * (start + STRIP_LEN)]);
            prefetch_at(row, 4 * start + PREFETCH_BYTES, 4 * STRIP_LEN);
            for half in 0..2 {
                let [low, high] = f32::widen(simd, &values[half]);
                vectors[2 * half] = low.mul_add(weight, vectors[2 * half]);
                vectors[2 * half + 1] = high.mul_add(weight, vectors[2 * half + 1]);
            }
        }
        sums.receive(simd, start, column - start..STRIP_LEN, vectors);
    }
}

/// One block of a weighted `int8` row.
#[derive(Clone, Copy)]
struct WeightedBlock<'a> {
    /// The row's weight times the block's scale.
    factor: f32,
    integers: &'a [u8; BLOCK_LEN],
    /// The row's next lines for the parity. They lag behind the integers, since they include the scales.
    lines: &'a [u8; BLOCK_LEN],
}

/// Sums `len` columns of the weighted `int8` `rows` in float32, whose rounding error over one group is far
/// below that of 8-bit quantization. Adds as many bytes of each row to `parity` as its whole blocks have
/// values.
#[inline(always)]
fn sum_blocks<'a, S: Simd>(
    simd: S,
    rows: &[WeightedRow<'a>],
    len: usize,
    sums: &mut (impl Sums + ?Sized),
    mut parity: Option<&mut Parity>,
) {
    let mut blocks =
        [WeightedBlock { factor: 0.0, integers: &[0; BLOCK_LEN], lines: &[0; BLOCK_LEN] }; MAX_GROUP_LEN];
    let blocks = &mut blocks[..rows.len()];
    let block_count = len / BLOCK_LEN;
    let mut whole_blocks = [(0.0, &[][..], &[][..]); MAX_GROUP_LEN];
    for (whole_blocks, &(weight, row)) in whole_blocks.iter_mut().zip(rows) {
        let encoded = &row.as_chunks::<{ SCALE_BYTES + BLOCK_LEN }>().0[..block_count];
        *whole_blocks = (weight, encoded, &row.as_chunks().0[..block_count]);
    }
    let split_block = |weight: f64, bytes: &'a [u8]| {
        let (scale, integers) = split_scale(bytes);
        ((weight * f64::from(scale)) as f32, integers)
    };
    for index in 0..block_count {
        for (block, &(weight, encoded, lines)) in blocks.iter_mut().zip(&whole_blocks) {
            let (factor, integers) = split_block(weight, &encoded[index]);
            *block = WeightedBlock { factor, integers: &integers.as_chunks().0[0], lines: &lines[index] };
        }
        for strip in 0..BLOCK_LEN / INT8_STRIP_LEN {
            let [low, high] = sum_strip(simd, blocks, strip, parity.as_deref_mut());
            let start = index * BLOCK_LEN + strip * INT8_STRIP_LEN;
            sums.receive_floats(simd, start, 0..STRIP_LEN, low);
            sums.receive_floats(simd, start + STRIP_LEN, 0..STRIP_LEN, high);
        }
    }
    let rest = len - len % BLOCK_LEN..len;
    if !rest.is_empty() {
        let mut padded = [[0; BLOCK_LEN]; MAX_GROUP_LEN];
        for ((block, &(weight, row)), padded) in blocks.iter_mut().zip(rows).zip(&mut padded) {
            let (factor, integers) = split_block(weight, &row[BitWidth::Eight.encoded_size(rest.start)..]);
            padded[..rest.len()].copy_from_slice(&integers[..rest.len()]);
            (block.factor, block.integers) = (factor, padded);
        }
        for (strip, columns) in split_range(rest, INT8_STRIP_LEN).enumerate() {
            for (columns, vectors) in
                split_range(columns, STRIP_LEN).zip(sum_strip(simd, blocks, strip, None))
            {
                sums.receive_floats(simd, columns.start, 0..columns.len(), vectors);
            }
        }
    }
}

/// Returns the sums of the strip at index `strip` of `blocks`, and adds the line at that index to `parity`.
#[inline(always)]
fn sum_strip<S: Simd>(
    simd: S,
    blocks: &[WeightedBlock],
    strip: usize,
    parity: Option<&mut Parity>,
) -> [[f32x16<S>; 2]; 2] {
    let strip = strip % (BLOCK_LEN / INT8_STRIP_LEN);
    let mut sums = [[f32x16::splat(simd, 0.0); 2]; 2];
    let mut add_block = identity(
        #[inline(always)]
        |block: &WeightedBlock| {
            let integers = &block.integers.as_chunks::<INT8_STRIP_LEN>().0[strip];
            prefetch_at(integers, PREFETCH_BYTES, INT8_STRIP_LEN);
            for (sum, integers) in sums.as_flattened_mut().iter_mut().zip(integers.chunks_exact(LANES)) {
                *sum = convert_int8(simd, integers).mul_add(block.factor, *sum);
            }
        },
    );
    match parity {
        Some(parity) => parity.add_lines(simd, blocks, |block| &block.lines.as_chunks().0[strip], add_block),
        None => {
            for block in blocks {
                add_block(block)
            }
        }
    }
    sums
}

/// Adds the bitmaps in `rows` to `sums`. Each factor is half of the row's weight times its step.
#[inline(always)]
fn add_bitmaps<S: Simd>(simd: S, rows: &[(f64, &[BitmapWord])], sums: &mut [[f64; WORD_BITS]]) {
    for (word, sums) in sums.iter_mut().enumerate() {
        let mut vectors = [f64x8::splat(simd, 0.0); 8];
        for &(factor, row) in rows {
            let values = row[word].doubled_values(simd);
            for i in 0..8 {
                vectors[i] = values[i].mul_add(factor, vectors[i]);
            }
        }
        add_vectors(simd, vectors, sums);
    }
}

#[inline(always)]
fn add_vectors<S: Simd, const N: usize>(simd: S, vectors: [f64x8<S>; N], sums: &mut [f64]) {
    let sums = sums.as_chunks_mut().0;
    for i in 0..N {
        (f64x8::load_array_ref(simd, &sums[i]) + vectors[i]).store_array(&mut sums[i]);
    }
}
