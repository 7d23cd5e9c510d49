//! The units into which a tensor is divided. The stored formats depend on the segment and block lengths.

use std::ops::Range;

/// The number of values in a segment, the unit that is checksummed, entropy-coded and assigned to a thread.
pub(crate) const SEGMENT_LEN: usize = 1 << 14;
/// The number of values in a block. In the `int8` and `int4` codecs, they share one scale.
pub(crate) const BLOCK_LEN: usize = 256;
/// The number of values converted at a time, so that they stay in the L1 cache.
pub(crate) const BATCH_LEN: usize = 4 * BLOCK_LEN;
/// The maximum number of rows that are read together, as concurrent memory streams.
pub(crate) const MAX_GROUP_LEN: usize = 10;

/// Splits `range` into consecutive ranges of length `width`. The last one may be shorter.
pub(crate) fn split_range(range: Range<usize>, width: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(width).map(move |start| start..range.end.min(start + width))
}
