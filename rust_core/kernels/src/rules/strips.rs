//! A few hundred columns of every row, rearranged so that the values of a few vectors of columns are
//! contiguous.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use fearless_simd::{Level, i32x16, prelude::*};

use super::int8_strips::for_each_block;
use crate::dtype::{Dtype, Real};
use crate::layout::BLOCK_LEN;
use crate::simd::{LANES, aligned_slice, convert_int8, vectorized};
use crate::sorting_network::WIRE_VECTORS;
use crate::update_matrix::SegmentColumns;

/// The width of a strip at the widest SIMD level.
const MAX_WIDTH: usize = 64;

/// A float type that is sorted as integer keys in the same order, whose minimum and maximum are cheaper to
/// compute.
pub trait Sortable: Real {
    type Key: Pod + Ord + SimdIntElement;
    type Keys<S: Simd>: SimdInt<S, Element = Self::Key>;
    const MAX_KEY: Self::Key;
    const INFINITY: Self::Key;
    /// Converts the bits of floats to keys, or keys back to bits.
    fn convert_bits<S: Simd>(bits: Self::Keys<S>) -> Self::Keys<S>;
    /// Converts `keys` to float64 values. Only float32 needs the second vector.
    fn to_floats<S: Simd>(keys: Self::Keys<S>) -> [S::f64s; 2];
}

impl Sortable for f32 {
    type Key = i32;
    type Keys<S: Simd> = S::i32s;
    const MAX_KEY: i32 = i32::MAX;
    const INFINITY: i32 = f32::INFINITY.to_bits().cast_signed();

    #[inline(always)]
    fn convert_bits<S: Simd>(bits: S::i32s) -> S::i32s {
        convert_float32_bits(bits)
    }

    #[inline(always)]
    fn to_floats<S: Simd>(keys: S::i32s) -> [S::f64s; 2] {
        Self::convert_bits::<S>(keys).bitcast::<S::f32s>().widen().into()
    }
}

impl Sortable for f64 {
    type Key = i64;
    type Keys<S: Simd> = S::i64s;
    const MAX_KEY: i64 = i64::MAX;
    const INFINITY: i64 = f64::INFINITY.to_bits().cast_signed();

    #[inline(always)]
    fn convert_bits<S: Simd>(bits: S::i64s) -> S::i64s {
        bits ^ ((bits >> 63) & i64::MAX)
    }

    #[inline(always)]
    fn to_floats<S: Simd>(keys: S::i64s) -> [S::f64s; 2] {
        [Self::convert_bits::<S>(keys).bitcast(); 2]
    }
}

/// Strips of `width` columns. Each has all rows in order, and then at least one spare row.
pub struct Strips<'a, T: Sortable> {
    keys: &'a mut [T::Key],
    pub level: Level,
    pub width: usize,
    pub count: usize,
    strip_len: usize,
}

impl<'a, T: Sortable> Strips<'a, T> {
    /// Lays out the strips of `row_count` rows and `column_count` columns in `buffer`.
    pub fn new(buffer: &'a mut Vec<u8>, row_count: usize, column_count: usize) -> Self {
        let level = crate::simd::level();
        let width = vectorized!(level = level, simd => get_width::<T, _>(simd));
        // An odd number of rows spreads the parts of one row over the cache sets.
        let (count, strip_len) = (column_count.div_ceil(width), ((row_count + 1) | 1) * width);
        Self { keys: aligned_slice(buffer, count * strip_len), level, width, count, strip_len }
    }

    #[inline(always)]
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut [T::Key]> {
        self.keys.chunks_exact_mut(self.strip_len)
    }

    /// Copies the columns in `range` of the rows in `row_indices`: as sortable keys with `AS_KEYS`, and
    /// otherwise as the bits of floats. Returns whether all values are finite.
    pub fn fill<const AS_KEYS: bool>(
        &mut self,
        columns: &SegmentColumns,
        row_indices: &[usize],
        range: Range<usize>,
        row_buffer: &mut Vec<u8>,
    ) -> bool {
        if const { matches!(T::DTYPE, Dtype::F32) } && !columns.int8_rows.is_empty() {
            vectorized!(level = self.level, simd => {
                self.decode_int8_rows::<_, AS_KEYS>(simd, columns, row_indices, range)
            });
            return true;
        }
        let mut finite = true;
        vectorized!(level = self.level, simd => {
            columns.for_each_row(row_indices, range, row_buffer, &mut |position, values: &[T]| {
                finite &= simd.vectorize(#[inline(always)] || self.store_row::<_, AS_KEYS>(simd, position, values));
            });
        });
        finite
    }

    /// Decodes the columns in `range` of `int8` rows directly into the strips.
    #[inline(always)]
    fn decode_int8_rows<S: Simd, const AS_KEYS: bool>(
        &mut self,
        simd: S,
        columns: &SegmentColumns,
        row_indices: &[usize],
        range: Range<usize>,
    ) {
        let width = get_width::<f32, S>(simd);
        let (keys, strip_len) = (bytemuck::cast_slice_mut::<_, i32>(self.keys), self.strip_len);
        let (block_strips, strip_count) = (BLOCK_LEN / width, self.count);
        for_each_block(
            &columns.int8_rows,
            row_indices,
            &range,
            #[inline(always)]
            |position, block_index, scale, integers| {
                for (strip, integers) in
                    (block_index * block_strips..strip_count).zip(integers.chunks_exact(width))
                {
                    let keys = &mut keys[strip * strip_len + position * width..][..width];
                    for part in 0..width / LANES {
                        let bits: i32x16<S> =
                            (convert_int8(simd, &integers[part * LANES..]) * scale).bitcast();
                        let converted = if AS_KEYS { convert_float32_bits(bits) } else { bits };
                        converted.store_slice(&mut keys[part * LANES..][..LANES]);
                    }
                }
            },
        );
    }

    /// Stores `values` as the row at `position`, and returns whether all are finite.
    #[inline(always)]
    fn store_row<S: Simd, const AS_KEYS: bool>(&mut self, simd: S, position: usize, values: &[T]) -> bool {
        let (lanes, width) = (T::Keys::<S>::LEN, get_width::<T, S>(simd));
        let (keys, strip_len) = (&mut *self.keys, self.strip_len);
        let abs_mask = T::Keys::<S>::splat(simd, T::MAX_KEY);
        let mut maxima = T::Keys::<S>::splat(simd, T::Key::zeroed());
        let mut offset = position * width;
        for_each_padded_chunk(
            bytemuck::cast_slice(values),
            width,
            #[inline(always)]
            |values| {
                let keys = &mut keys[offset..offset + width];
                for part in 0..WIRE_VECTORS {
                    let bits = T::Keys::<S>::from_slice(simd, &values[part * lanes..][..lanes]);
                    maxima = maxima.max(bits & abs_mask);
                    let converted = if AS_KEYS { T::convert_bits::<S>(bits) } else { bits };
                    converted.store_slice(&mut keys[part * lanes..][..lanes]);
                }
                offset += strip_len;
            },
        );
        maxima.simd_lt(T::Keys::<S>::splat(simd, T::INFINITY)).all_true()
    }
}

/// Converts the bits of float32 values to keys, or keys back to bits.
#[inline(always)]
fn convert_float32_bits<S: Simd, V: SimdInt<S, Element = i32>>(bits: V) -> V {
    bits ^ ((bits >> 31) & i32::MAX)
}

/// Returns the number of columns in a strip.
#[inline(always)]
pub fn get_width<T: Sortable, S: Simd>(_: S) -> usize {
    WIRE_VECTORS * T::Keys::<S>::LEN
}

/// Calls `visit` with each `width` of `items`. The last chunk is padded with zeros.
#[inline(always)]
fn for_each_padded_chunk<U: Pod>(items: &[U], width: usize, mut visit: impl FnMut(&[U])) {
    let mut chunks = items.chunks_exact(width);
    for chunk in &mut chunks {
        visit(&chunk[..width]);
    }
    if !chunks.remainder().is_empty() {
        let mut padded = [U::zeroed(); MAX_WIDTH];
        padded[..chunks.remainder().len()].copy_from_slice(chunks.remainder());
        visit(&padded[..width]);
    }
}
