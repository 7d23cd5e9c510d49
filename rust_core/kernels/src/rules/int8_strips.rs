//! Strips of `int8` rows that stay encoded. They take a quarter of the cache that float32 strips do, which
//! saves more time than decoding each row on every pass costs.

use std::ops::Range;

use fearless_simd::prelude::*;

use crate::codec::block_quantization::{BitWidth, SCALE_BYTES, split_scale};
use crate::layout::BLOCK_LEN;
use crate::radix_select::{ROW_VECTORS, Strip};
use crate::simd::{LANES, aligned_slice, convert_int8, prefetch_at};

/// The number of rows by which prefetching runs ahead.
const PREFETCH_ROWS: usize = 12;

/// Calls `visit(position, block_index, scale, integers)` for each block of `columns` in each of the `int8`
/// `rows` in `row_indices`. The position is the index into `row_indices`. A short block is padded with zeros.
#[inline(always)]
pub fn for_each_block(
    rows: &[&[u8]],
    row_indices: &[usize],
    columns: &Range<usize>,
    mut visit: impl FnMut(usize, usize, f32, &[u8; BLOCK_LEN]),
) {
    const BLOCK_SIZE: usize = SCALE_BYTES + BLOCK_LEN;
    let (start, size) =
        (BitWidth::Eight.encoded_size(columns.start), BitWidth::Eight.encoded_size(columns.len()));
    let mut padded = [0; BLOCK_SIZE];
    for (position, &row) in row_indices.iter().enumerate() {
        if let Some(&upcoming_row) = row_indices.get(position + PREFETCH_ROWS) {
            prefetch_at(rows[upcoming_row], start, BLOCK_SIZE);
        }
        for (block_index, mut block) in rows[row][start..start + size].chunks(BLOCK_SIZE).enumerate() {
            if block.len() < BLOCK_SIZE {
                padded[..block.len()].copy_from_slice(block);
                block = &padded;
            }
            let (scale, integers) = split_scale(&block[..BLOCK_SIZE]);
            visit(position, block_index, scale, &integers.as_chunks().0[0]);
        }
    }
}

/// One vector of integers from each row, and the scale of each.
#[derive(Clone, Copy)]
pub struct Int8Strip<'a> {
    integers: &'a [u8],
    scales: &'a [f32],
}

impl<'a> Strip for Int8Strip<'a> {
    type Row = (&'a [u8], &'a f32);

    #[inline(always)]
    fn get_rows<S: Simd>(self, rows: Range<usize>) -> impl Iterator<Item = Self::Row> {
        let width = S::i8s::LEN;
        self.integers[rows.start * width..rows.end * width].chunks_exact(width).zip(&self.scales[rows])
    }

    #[inline(always)]
    fn decode_row<S: Simd>(simd: S, (integers, &scale): Self::Row) -> [S::f32s; ROW_VECTORS] {
        let mut values = [[0.0; LANES]; ROW_VECTORS];
        for (values, integers) in values.iter_mut().zip(integers[..S::i8s::LEN].chunks_exact(LANES)) {
            *values = (convert_int8(simd, integers) * scale).to_array();
        }
        <&[f32]>::decode_row(simd, values.as_flattened())
    }
}

/// Copies `columns`, at most one block, of each of the `int8` `rows` in `row_indices` to `buffer`, and
/// returns their strips.
#[inline(always)]
pub fn copy_strips<'a, S: Simd>(
    _: S,
    rows: &[&[u8]],
    row_indices: &[usize],
    columns: &Range<usize>,
    buffer: &'a mut Vec<u8>,
) -> impl Iterator<Item = Int8Strip<'a>> + use<'a, S> {
    let (n, width) = (row_indices.len(), S::i8s::LEN);
    // An odd number of rows spreads the parts of one row over the cache sets.
    let (strip_len, size) = ((n | 1) * width, (n | 1) * BLOCK_LEN);
    let (strips, scales) = aligned_slice::<u8>(buffer, size + n * SCALE_BYTES).split_at_mut(size);
    let scales = bytemuck::cast_slice_mut(scales);
    for_each_block(
        rows,
        row_indices,
        columns,
        #[inline(always)]
        |position, _, scale, integers| {
            scales[position] = scale;
            for (strip, integers) in integers.chunks_exact(width).enumerate() {
                strips[strip * strip_len + position * width..][..width].copy_from_slice(integers);
            }
        },
    );
    let (strips, scales) = (strips.chunks_exact(strip_len).take(columns.len().div_ceil(width)), &*scales);
    strips.map(move |integers| Int8Strip { integers, scales })
}
