//! Verification of many checksummed segments of one size, with two CRCs in all instead of one for each.
//!
//! A CRC is linear: a valid segment is a multiple of the CRC's polynomial, and so is any XOR of shifted valid
//! segments. As in RAID 6, one parity is the XOR of the segments, and the other shifts each by its index.
//! The two fail whenever one or two of the segments' own checksums do. The errors of three or more segments
//! go undetected only if they cancel in both parities, which is 64 bits of checksum.

use fearless_simd::{prelude::*, u8x64};

use crate::simd::{PREFETCH_BYTES, prefetch_at, vectorized};

/// The number of bytes in a line, the unit by which each segment is shifted from the previous one.
pub(crate) const LINE_BYTES: usize = 64;

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Line([u8; LINE_BYTES]);

/// The parities of segments that are added one group at a time.
pub(crate) struct Parity {
    plain: Vec<Line>,
    shifted: Vec<Line>,
    seed: u32,
    /// The number of segments in the completed groups.
    segment_count: usize,
    /// The number of lines that have been added from each segment of the current group.
    line_count: usize,
}

impl Parity {
    /// Creates the parities for `segment_count` segments of `size` bytes, which include a checksum from
    /// `seed`. `size` must be at least [`LINE_BYTES`].
    pub fn new(segment_count: usize, size: usize, seed: u32) -> Self {
        let allocate = |extra_count| vec![Line([0; LINE_BYTES]); size / LINE_BYTES + extra_count];
        Self { plain: allocate(1), shifted: allocate(segment_count), seed, segment_count: 0, line_count: 0 }
    }

    /// Adds the next line of each of `group`, which `get_line` returns, and calls `visit` with each item. A
    /// kernel that reads the segments anyway adds their first lines this way, on execution ports that would
    /// be idle.
    #[inline(always)]
    pub fn add_lines<S: Simd, T>(
        &mut self,
        simd: S,
        group: &[T],
        get_line: impl Fn(&T) -> &[u8; LINE_BYTES],
        mut visit: impl FnMut(&T),
    ) {
        let plain = &mut self.plain[self.line_count].0;
        let shifted = &mut self.shifted[self.segment_count + self.line_count..][..group.len()];
        self.line_count += 1;
        let mut sum = u8x64::load_array_ref(simd, plain);
        for (item, Line(shifted)) in group.iter().zip(shifted) {
            let line = u8x64::load_array_ref(simd, get_line(item));
            sum ^= line;
            (u8x64::load_array_ref(simd, shifted) ^ line).store_array(shifted);
            visit(item);
        }
        sum.store_array(plain);
    }

    /// Adds the bytes of the segments in `group` that [`Self::add_lines`] has not, and starts the next group.
    pub fn finish_group(&mut self, group: &[&[u8]]) {
        let size = group[0].len();
        vectorized!(simd => {
            for line in self.line_count..size / LINE_BYTES {
                self.add_lines(
                    simd,
                    group,
                    #[inline(always)]
                    |segment| &segment.as_chunks().0[line],
                    #[inline(always)]
                    |segment| prefetch_at(segment, line * LINE_BYTES + PREFETCH_BYTES, LINE_BYTES),
                );
            }
            // Each segment's remainder is the end of its last `LINE_BYTES` bytes.
            let mask = [[0; LINE_BYTES], [u8::MAX; LINE_BYTES]].as_flattened();
            let mask = u8x64::from_slice(simd, &mask[size % LINE_BYTES..][..LINE_BYTES]);
            for (index, segment) in group.iter().enumerate() {
                let mut tail = (u8x64::from_slice(simd, &segment[size - LINE_BYTES..]) & mask).to_array();
                // A CRC-32 inverts its seed and its result. Without both inversions it is linear.
                tail[LINE_BYTES - 4..].iter_mut().for_each(|byte| *byte = !*byte);
                self.add_bytes(index, size - LINE_BYTES, tail);
                self.add_bytes(index, 0, (!self.seed).to_le_bytes());
            }
        });
        (self.segment_count, self.line_count) = (self.segment_count + group.len(), 0);
    }

    /// Adds `bytes` at `offset` of the segment at `index` in the current group.
    #[inline(always)]
    fn add_bytes<const SIZE: usize>(&mut self, index: usize, offset: usize, bytes: [u8; SIZE]) {
        for lines in [&mut self.plain[..], &mut self.shifted[self.segment_count + index..]] {
            let sums = &mut bytemuck::cast_slice_mut::<_, u8>(lines)[offset..offset + SIZE];
            sums.iter_mut().zip(bytes).for_each(|(sum, byte)| *sum ^= byte);
        }
    }

    /// Returns whether the checksums of the segments in all completed groups match.
    pub fn is_valid(&self) -> bool {
        [&self.plain, &self.shifted].into_iter().all(|lines| {
            let mut hasher = crc32fast::Hasher::new_with_initial(u32::MAX);
            hasher.update(bytemuck::cast_slice(lines));
            hasher.finalize() == u32::MAX
        })
    }
}

#[test]
fn parity_detects_errors_that_are_equal_or_shifted_by_a_line() {
    use crate::codec::wire::append_checksum;

    let check = |segments: &[Vec<u8>]| {
        let mut parity = Parity::new(segments.len(), segments[0].len(), 7);
        for group in segments.chunks(4) {
            parity.finish_group(&group.iter().map(Vec::as_slice).collect::<Vec<_>>());
        }
        parity.is_valid()
    };
    crate::simd::for_each_level(|level| {
        for len in [187usize, 188, 189, 191, 192, 250] {
            let make_segment =
                |row: usize| append_checksum((0..len).map(|i| (i * i + 31 * row) as u8).collect(), 7);
            let segments: Vec<_> = (0..6).map(make_segment).collect();
            assert!(check(&segments) && check(&segments[..5]), "{level}, len = {len}");
            for offset in 0..len + 4 {
                let patterns: [&[_]; 4] = [
                    &[(5, offset)],
                    &[(1, offset), (4, offset)],
                    &[(3, offset), (4, offset.abs_diff(LINE_BYTES))],
                    &[(0, offset), (1, offset), (2, offset), (3, offset)],
                ];
                for pattern in patterns {
                    let mut corrupted = segments.clone();
                    pattern.iter().for_each(|&(row, offset)| corrupted[row][offset] ^= 16);
                    assert!(!check(&corrupted), "{level}, len = {len}, {pattern:?}");
                }
            }
        }
    });
}
