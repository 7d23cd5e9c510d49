//! Selection of the float32 value at a given rank, in as many columns at once as a vector has bytes.
//!
//! The high half of each value is split into two byte *digits* that compare in the same order as the values.
//! The result's digits are found one after the other, each by a binary search that counts the keys below a
//! threshold. Usually few rows then have a *candidate*, a value with the same high half, so only those rows
//! are searched for the low half. The time is linear in the number of rows, and the result is exact.

use std::array::from_fn;
use std::ops::Range;

use fearless_simd::prelude::*;

use crate::simd::aligned_slice;

/// The maximum number of rows, since ranks are 16-bit integers.
pub(crate) const MAX_ROWS: usize = i16::MAX as usize - UNROLL;
/// The number of vectors of float32 in a row of a strip.
pub(crate) const ROW_VECTORS: usize = 4;
/// The number of passes that the digits of a high half take. A low half seldom needs a search.
pub(crate) const STEP_COUNT: usize = 16;
/// The number of lowest candidates that are kept in registers. A higher rank among them needs a search.
const KEPT_CANDIDATES: usize = 4;
/// The number of rows that one loop iteration counts.
const UNROLL: usize = 8;
/// The number of rows whose count fits in a byte.
const MAX_COUNTED_ROWS: usize = 255 / UNROLL * UNROLL;

/// A 16-bit number for each column: those of the even bytes of a vector, then those of the odd ones.
type Halves<S> = [<S as Simd>::i16s; 2];

/// As many columns of every row as a vector has bytes.
pub(crate) trait Strip: Copy {
    /// The stored form of a row.
    type Row;

    /// Returns the range `rows` of the rows.
    fn get_rows<S: Simd>(self, rows: Range<usize>) -> impl Iterator<Item = Self::Row>;

    fn decode_row<S: Simd>(simd: S, row: Self::Row) -> [S::f32s; ROW_VECTORS];
}

impl Strip for &[f32] {
    type Row = Self;

    #[inline(always)]
    fn get_rows<S: Simd>(self, rows: Range<usize>) -> impl Iterator<Item = Self> {
        self[rows.start * S::i8s::LEN..rows.end * S::i8s::LEN].chunks_exact(S::i8s::LEN)
    }

    #[inline(always)]
    fn decode_row<S: Simd>(simd: S, row: Self) -> [S::f32s; ROW_VECTORS] {
        let mut vectors = [S::f32s::splat(simd, 0.0); ROW_VECTORS];
        for (vector, values) in vectors.iter_mut().zip(row[..S::i8s::LEN].chunks_exact(S::f32s::LEN)) {
            *vector = S::f32s::from_slice(simd, values);
        }
        vectors
    }
}

/// The buffers that one thread reuses.
#[derive(Default)]
pub(crate) struct Scratch {
    digits: Vec<u8>,
    candidate_rows: Vec<u16>,
}

/// A strip whose high halves have been split into digits.
pub(crate) struct Selector<'a, T> {
    strip: T,
    row_count: usize,
    /// One plane of rows for each digit of the high halves, the more significant first.
    high_digits: [&'a [i8]; 2],
    /// The same for the low halves, in the rows that have a candidate.
    low_digits: [&'a mut [i8]; 2],
    /// The space for the keys of a search.
    keys: &'a mut [i8],
    candidate_rows: &'a mut Vec<u16>,
}

impl<'a, T: Strip> Selector<'a, T> {
    /// Splits the `row_count` rows of `strip`, whose values must be finite.
    #[inline(always)]
    pub fn new<S: Simd>(simd: S, strip: T, row_count: usize, scratch: &'a mut Scratch) -> Self {
        let width = S::i8s::LEN;
        let plane_len = row_count.next_multiple_of(UNROLL) * width;
        let mut planes = aligned_slice(&mut scratch.digits, 5 * plane_len).chunks_exact_mut(plane_len);
        let [first, second, keys, third, fourth] = from_fn(|_| planes.next().expect("there are five planes"));
        first[row_count * width..].fill(i8::MAX);
        second[row_count * width..].fill(i8::MAX);
        let digits = first.chunks_exact_mut(width).zip(second.chunks_exact_mut(width));
        for (row, (first, second)) in strip.get_rows::<S>(0..row_count).zip(digits) {
            let [high, low] =
                convert_digits::<S>(split_bytes::<S>(split_halves::<S>(T::decode_row(simd, row))[0]));
            high.store_slice(first);
            low.store_slice(second);
        }
        let candidate_rows = &mut scratch.candidate_rows;
        Self {
            strip,
            row_count,
            high_digits: [first, second],
            low_digits: [third, fourth],
            keys,
            candidate_rows,
        }
    }

    /// Returns the value at `rank` in each column. Calls `on_step` before each of [`STEP_COUNT`] passes.
    #[inline(always)]
    pub fn select_rank<S: Simd>(
        &mut self,
        simd: S,
        rank: usize,
        on_step: &mut impl FnMut(),
    ) -> [S::f32s; ROW_VECTORS] {
        let mut ranks = [S::i16s::splat(simd, rank as i16); 2];
        let digits = search_digits(simd, self.high_digits, self.keys, &mut ranks, on_step);
        self.find_candidate_rows(simd, digits);
        let high = join_bytes::<S>(convert_digits::<S>(digits));
        let low = self.select_low_halves(simd, high, ranks);
        let [a, b] = transpose_halves::<S>([low[0].bitcast(), high[0].bitcast()]);
        let [c, d] = transpose_halves::<S>([low[1].bitcast(), high[1].bitcast()]);
        [a.bitcast(), b.bitcast(), c.bitcast(), d.bitcast()]
    }

    /// Lists the rows that have these `digits` in any column.
    #[inline(always)]
    fn find_candidate_rows<S: Simd>(&mut self, simd: S, digits: [S::i8s; 2]) {
        const WORD_BITS: usize = u64::BITS as usize;
        let ([first, second], width) = (self.high_digits, S::i8s::LEN);
        self.candidate_rows.clear();
        for (word, (first, second)) in
            first.chunks(WORD_BITS * width).zip(second.chunks(WORD_BITS * width)).enumerate()
        {
            // The rows are collected as bits, since a store at a computed index would delay the later loads.
            let mut bits = 0u64;
            let groups = first.chunks_exact(UNROLL * width).zip(second.chunks_exact(UNROLL * width));
            for (group, (first, second)) in groups.enumerate() {
                let mut group_bits = 0;
                for row in (0..UNROLL).rev() {
                    let is_candidate = S::i8s::from_slice(simd, &first[row * width..][..width])
                        .simd_eq(digits[0])
                        & S::i8s::from_slice(simd, &second[row * width..][..width]).simd_eq(digits[1]);
                    group_bits = 2 * group_bits + u64::from(is_candidate.any_true());
                }
                bits |= group_bits << (group * UNROLL);
            }
            while bits != 0 {
                self.candidate_rows.push((word * WORD_BITS) as u16 + bits.trailing_zeros() as u16);
                bits &= bits - 1;
            }
        }
        // Only a NaN has the digits of the padding.
        self.candidate_rows.retain(|&row| usize::from(row) < self.row_count);
    }

    /// Returns the low half at `ranks` among the values with the `high` halves, in the candidate rows.
    #[inline(always)]
    fn select_low_halves<S: Simd>(&mut self, simd: S, high: Halves<S>, mut ranks: Halves<S>) -> Halves<S> {
        let (width, row_count) = (S::i8s::LEN, self.candidate_rows.len());
        // An XOR with these masks makes the low halves compare like the values.
        let masks = [high[0] >> 15 ^ i16::MIN, high[1] >> 15 ^ i16::MIN];
        let (min_key, max_key) = (S::i16s::splat(simd, i16::MIN), S::i16s::splat(simd, i16::MAX));
        let (mut lowest, mut highest) = ([[max_key; KEPT_CANDIDATES]; 2], [min_key; 2]);
        let [first, second] = &mut self.low_digits;
        let digits = first.chunks_exact_mut(width).zip(second.chunks_exact_mut(width));
        for (&row, (first, second)) in self.candidate_rows.iter().zip(digits) {
            let row = self
                .strip
                .get_rows::<S>(row.into()..usize::from(row) + 1)
                .next()
                .expect("the range has a row");
            let [row_high, mut keys] = split_halves::<S>(T::decode_row(simd, row));
            for half in 0..2 {
                let (is_candidate, mut key) = (row_high[half].simd_eq(high[half]), keys[half] ^ masks[half]);
                highest[half] = highest[half].max(is_candidate.select(key, min_key));
                key = is_candidate.select(key, max_key);
                keys[half] = key;
                for kept in &mut lowest[half] {
                    (*kept, key) = (kept.min(key), kept.max(key));
                }
            }
            let [high_digit, low_digit] = split_bytes::<S>(keys);
            high_digit.store_slice(first);
            (low_digit ^ i8::MIN).store_slice(second);
        }
        let (mut keys, mut is_known) = (highest, S::mask16s::splat(simd, true));
        for half in 0..2 {
            for (rank, &key) in (0..).zip(&lowest[half]) {
                keys[half] = ranks[half].simd_eq(rank).select(key, keys[half]);
            }
            is_known &= ranks[half].simd_lt(KEPT_CANDIDATES as i16) | lowest[half][0].simd_eq(highest[half]);
        }
        if !is_known.all_true() {
            let plane_len = row_count.next_multiple_of(UNROLL) * width;
            first[row_count * width..plane_len].fill(i8::MAX);
            second[row_count * width..plane_len].fill(i8::MAX);
            let planes = [&first[..plane_len], &second[..plane_len]];
            let digits = search_digits(simd, planes, &mut self.keys[..plane_len], &mut ranks, &mut || ());
            keys = join_bytes::<S>([digits[0], digits[1] ^ i8::MIN]);
        }
        [keys[0] ^ masks[0], keys[1] ^ masks[1]]
    }
}

/// Returns the high halves and the low halves of the values in a row.
#[inline(always)]
fn split_halves<S: Simd>([a, b, c, d]: [S::f32s; ROW_VECTORS]) -> [Halves<S>; 2] {
    let [first_low, first_high] = transpose_halves::<S>([a.bitcast(), b.bitcast()]);
    let [second_low, second_high] = transpose_halves::<S>([c.bitcast(), d.bitcast()]);
    [[first_high.bitcast(), second_high.bitcast()], [first_low.bitcast(), second_low.bitcast()]]
}

/// Transposes the 2 × 2 halves that the same lane of two vectors holds. It is its own inverse.
#[inline(always)]
fn transpose_halves<S: Simd>([a, b]: [S::u32s; 2]) -> [S::u32s; 2] {
    [a & 0xffff | b << 16, a >> 16 | b & 0xffff_0000]
}

/// Transposes the 2 × 2 bytes that the same lane of two vectors holds. It is its own inverse.
#[inline(always)]
fn transpose_bytes<S: Simd>([a, b]: [S::u16s; 2]) -> [S::u16s; 2] {
    [a & 0xff | b << 8, a >> 8 | b & 0xff00]
}

/// Returns the high bytes and the low bytes of `halves`.
#[inline(always)]
fn split_bytes<S: Simd>(halves: Halves<S>) -> [S::i8s; 2] {
    let [low, high] = transpose_bytes::<S>([halves[0].bitcast(), halves[1].bitcast()]);
    [high.bitcast(), low.bitcast()]
}

/// The inverse of [`split_bytes`].
#[inline(always)]
fn join_bytes<S: Simd>([high, low]: [S::i8s; 2]) -> Halves<S> {
    let [even, odd] = transpose_bytes::<S>([low.bitcast(), high.bitcast()]);
    [even.bitcast(), odd.bitcast()]
}

/// Converts the two highest bytes of floats to signed digits, or digits back to bytes.
#[inline(always)]
fn convert_digits<S: Simd>([first, second]: [S::i8s; 2]) -> [S::i8s; 2] {
    let is_negative = first.simd_lt(0).to_vector();
    [first ^ (is_negative & i8::MAX), second ^ is_negative ^ i8::MIN]
}

/// Returns the two digits at `ranks` in each column of `planes`, and subtracts the number of lower pairs of
/// digits from `ranks`. `keys` is scratch space as long as a plane.
#[inline(always)]
fn search_digits<S: Simd>(
    simd: S,
    [first, second]: [&[i8]; 2],
    keys: &mut [i8],
    ranks: &mut Halves<S>,
    on_step: &mut impl FnMut(),
) -> [S::i8s; 2] {
    let (width, max_key) = (S::i8s::LEN, S::i8s::splat(simd, i8::MAX));
    let first_digits = search_digit(simd, first, ranks, on_step);
    // Several rows are loaded before any is stored, so that an in-order processor can overlap their
    // latencies.
    let rows = first.chunks_exact(4 * width).zip(second.chunks_exact(4 * width));
    for (keys, (first, second)) in keys.chunks_exact_mut(4 * width).zip(rows) {
        let mut filtered = [max_key; 4];
        for row in 0..4 {
            let is_equal = S::i8s::from_slice(simd, &first[row * width..][..width]).simd_eq(first_digits);
            filtered[row] =
                is_equal.select(S::i8s::from_slice(simd, &second[row * width..][..width]), max_key);
        }
        for row in 0..4 {
            filtered[row].store_slice(&mut keys[row * width..][..width]);
        }
    }
    [first_digits, search_digit(simd, keys, ranks, on_step)]
}

/// Returns the key at `ranks` in each column of `keys`, and subtracts the number of lower keys from `ranks`.
#[inline(always)]
fn search_digit<S: Simd>(simd: S, keys: &[i8], ranks: &mut Halves<S>, on_step: &mut impl FnMut()) -> S::i8s {
    let mut digits = S::i8s::splat(simd, i8::MIN);
    let mut lower_counts = [S::i16s::splat(simd, 0); 2];
    for bit in (0..8).rev() {
        on_step();
        let increment = S::i8s::splat(simd, 1 << bit);
        let counts = count_below(simd, keys, digits + increment, bit % 2 == 1);
        let is_above = [counts[0].simd_gt(ranks[0]), counts[1].simd_gt(ranks[1])];
        for half in 0..2 {
            lower_counts[half] = is_above[half].select(lower_counts[half], counts[half]);
        }
        let is_above = is_above[0].to_vector() & 0xff | is_above[1].to_vector() & !0xff;
        digits += increment & !is_above.bitcast::<S::i8s>();
    }
    *ranks = [ranks[0] - lower_counts[0], ranks[1] - lower_counts[1]];
    digits
}

/// Returns the number of `keys` below `thresholds` in each column. Consecutive passes alternate
/// `is_reversed`, so that each starts with the rows that are still in the L1 cache.
#[inline(always)]
fn count_below<S: Simd>(simd: S, keys: &[i8], thresholds: S::i8s, is_reversed: bool) -> Halves<S> {
    let width = S::i8s::LEN;
    let mut totals = [S::u16s::splat(simd, 0); 2];
    let mut chunks = keys.chunks(MAX_COUNTED_ROWS * width);
    while let Some(keys) = if is_reversed { chunks.next_back() } else { chunks.next() } {
        let mut counts = [S::i8s::splat(simd, 0); 4];
        for rows in keys.chunks_exact(UNROLL * width) {
            for row in 0..UNROLL {
                let keys = S::i8s::from_slice(simd, &rows[row * width..][..width]);
                counts[row % 4] -= thresholds.simd_gt(keys).to_vector();
            }
        }
        let counts: S::u16s = ((counts[0] + counts[1]) + (counts[2] + counts[3])).bitcast();
        totals = [totals[0] + (counts & 0xff), totals[1] + (counts >> 8)];
    }
    [totals[0].bitcast(), totals[1].bitcast()]
}

#[test]
fn selection_matches_sorted_columns() {
    #[inline(always)]
    fn check_ranks<S: Simd>(simd: S, n: usize, scratch: &mut Scratch, make_bits: &mut dyn FnMut() -> u32) {
        let width = S::i8s::LEN;
        let strip: Vec<_> = (0..n * width).map(|_| f32::from_bits(make_bits())).collect();
        let mut selector = Selector::new(simd, &strip[..], n, scratch);
        let ranks = [0, n / 2, n - 1];
        let selected = ranks.map(|rank| selector.select_rank(simd, rank, &mut || ()));
        for column in 0..width {
            let mut values = strip[column..].iter().step_by(width).collect::<Vec<_>>();
            values.sort_by(|a, b| a.total_cmp(b));
            for (rank, vectors) in ranks.iter().zip(&selected) {
                let actual = vectors[column / S::f32s::LEN][column % S::f32s::LEN];
                assert_eq!(actual.to_bits(), values[*rank].to_bits(), "n = {n}, rank = {rank}");
            }
        }
    }

    let (mut state, mut scratch) = (1u64, Scratch::default());
    crate::simd::for_each_level(|_| {
        // Distinct values, a few with each high half, many with it, the greatest digits, and only ties.
        let patterns =
            [(0xbfff_ffff, 0), (0x800f_ffff, 0), (0x8000_ffff, 0), (0x8001_0003, 0x7f7e_ff00), (1 << 31, 0)];
        for (random_mask, set_bits) in patterns {
            for n in [3, 67, 259] {
                let mut make_bits = || {
                    state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                    (state >> 32) as u32 & random_mask | set_bits
                };
                crate::simd::vectorized!(simd => check_ranks(simd, n, &mut scratch, &mut make_bits));
            }
        }
    });
}
