//! The updates of one call as the rows of a matrix, which rules read a few columns at a time.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::codec::block_quantization::{BitWidth, check_scales};
use crate::codec::wire::CHECKSUM_BYTES;
use crate::dtype::Real;
use crate::layout::{BLOCK_LEN, MAX_GROUP_LEN, SEGMENT_LEN, split_range};
use crate::mixing::Mixing;
use crate::parity::Parity;
use crate::segment::{NormStats, Segment, SegmentData};
use crate::simd::{aligned_slice, vectorized};
use crate::update::{Coding, Schema, Tensor, Update};
use crate::{Error, Result, parallel};

/// The number of segments from which their [`Parity`] is cheaper to verify than each checksum.
const MIN_PARITY_ROWS: usize = 6;
/// The size of a segment, in bytes, from which the same holds.
const MIN_PARITY_BYTES: usize = 512;

/// One update of an aggregation.
pub enum Row<'a> {
    Update(Update<'a>),
    /// The bytes of each tensor of an update that is otherwise the same as the first: in its form, and in the
    /// names, order, shapes, types and fixed-width codings of its tensors. With many small tensors, this is
    /// much cheaper to build than an [`Update`].
    LikeFirst(Vec<&'a [u8]>),
    /// Like `LikeFirst` for a single tensor, without an allocation.
    SingleLikeFirst(&'a [u8]),
}

impl<'a> Row<'a> {
    /// Creates a row that differs from the first only in the bytes of its `tensors`.
    pub fn from_tensor_bytes(mut tensors: impl ExactSizeIterator<Item = &'a [u8]>) -> Self {
        match tensors.len() {
            1 => Self::SingleLikeFirst(tensors.next().expect("there is one tensor")),
            _ => Self::LikeFirst(tensors.collect()),
        }
    }
}

impl<'a> From<Update<'a>> for Row<'a> {
    fn from(update: Update<'a>) -> Self {
        Self::Update(update)
    }
}

/// Updates with a common schema, and the clipping and mixing that are applied when they are read.
pub(crate) struct UpdateMatrix<'a> {
    rows: Vec<Row<'a>>,
    column_count: usize,
    /// The schema of the result.
    pub schema: Arc<Schema>,
    /// The clipping factor of each update, which is 1 if it is not clipped.
    pub scales: Vec<f64>,
    pub mixing: Option<Mixing>,
    /// Whether there are no checksums left to verify. The first pass over all segments verifies them.
    is_verified: AtomicBool,
}

/// A range of columns within one segment. It starts at a block boundary.
#[derive(Clone)]
pub(crate) struct ColumnSpan {
    pub tensor_index: usize,
    pub segment_index: usize,
    pub columns: Range<usize>,
}

impl<'a> UpdateMatrix<'a> {
    /// Aligns `updates` to the schema of the first. Fails if there are none or their schemas differ.
    pub fn new(mut rows: Vec<Row<'a>>) -> Result<Self> {
        let Some(Row::Update(first)) = rows.first() else { return Err(Error::NoUpdates) };
        let (mut schema, column_count) = (first.schema(), first.value_count());
        let has_no_checksums =
            |update: &Update| update.tensors.iter().all(|tensor| matches!(tensor.coding, Coding::Memory));
        let mut is_in_memory = has_no_checksums(first);
        for (index, row) in rows.iter_mut().enumerate().skip(1) {
            if let Row::Update(update) = row {
                schema.align(update).map_err(|error| error.in_update(index))?;
                schema.promote(update);
                is_in_memory &= has_no_checksums(update);
            }
        }
        Ok(Self {
            scales: vec![1.0; rows.len()],
            rows,
            column_count,
            schema: Arc::new(schema.into_result_schema()),
            mixing: None,
            is_verified: AtomicBool::new(is_in_memory),
        })
    }

    /// Returns the number of rows.
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    fn get_first(&self) -> &Update<'a> {
        let Row::Update(first) = &self.rows[0] else { unreachable!("the constructor checks the first row") };
        first
    }

    /// Returns a tensor that describes one tensor of `row`, and the bytes of the latter.
    #[inline(always)]
    pub fn get_tensor(&self, row: usize, tensor_index: usize) -> (&Tensor<'a>, &'a [u8]) {
        match &self.rows[row] {
            Row::Update(update) => (&update.tensors[tensor_index], update.tensors[tensor_index].bytes),
            Row::LikeFirst(bytes) => (&self.get_first().tensors[tensor_index], bytes[tensor_index]),
            Row::SingleLikeFirst(bytes) => (&self.get_first().tensors[tensor_index], bytes),
        }
    }

    pub fn get_update(&self, row: usize) -> Update<'a> {
        let tensors = (0..self.schema.specs.len()).map(|index| self.get_tensor(row, index));
        let tensors = tensors.map(|(tensor, bytes)| Tensor { bytes, ..tensor.clone() });
        Update { form: self.schema.form, tensors: tensors.collect() }
    }

    /// Opens one segment of `row` without verifying it.
    #[inline(always)]
    pub fn open_segment(&self, row: usize, tensor_index: usize, segment_index: usize) -> Result<Segment<'a>> {
        let (tensor, bytes) = self.get_tensor(row, tensor_index);
        // If decoding fails, a checksum mismatch is the more useful error.
        let explain = |error: Error| tensor.check(bytes, segment_index).err().unwrap_or(error).in_update(row);
        tensor.open_unchecked(bytes, segment_index).map_err(explain)
    }

    pub fn row_indices(&self) -> Vec<usize> {
        (0..self.len()).collect()
    }

    /// Returns the number of values in an update.
    pub fn column_count(&self) -> usize {
        self.column_count
    }

    /// Computes the L2 norm of each update before clipping and mixing. Fails on the first update that is
    /// corrupted or not finite.
    pub fn compute_norms(&self) -> Result<Vec<f64>> {
        parallel::map(self.len() * self.column_count(), 0..self.len(), |row| {
            let parts = self.get_first().segments().map(|(tensor_index, segment_index)| {
                self.check_segment(row, tensor_index, segment_index)?;
                let segment = self.open_segment(row, tensor_index, segment_index)?;
                segment.norm_stats().map_err(|error| error.in_update(row))
            });
            let total: NormStats = parts.sum::<Result<_>>()?;
            Ok(total.sum_of_squares.sqrt())
        })
        .inspect(|_| self.mark_verified())
    }

    /// Records that every segment has been verified.
    pub fn mark_verified(&self) {
        self.is_verified.store(true, Relaxed);
    }

    /// Verifies one segment of `row`, unless an earlier pass did.
    #[inline]
    fn check_segment(&self, row: usize, tensor_index: usize, segment_index: usize) -> Result<()> {
        if self.is_verified.load(Relaxed) {
            return Ok(());
        }
        let (tensor, bytes) = self.get_tensor(row, tensor_index);
        tensor.check(bytes, segment_index).map_err(|error| error.in_update(row))
    }

    /// Verifies one segment of each row in `row_indices`, unless an earlier pass did.
    ///
    /// Calls `read(positions, parity)` before it verifies each group of rows, so that their bytes are in the
    /// cache by then. The positions are indices into `row_indices`. `read` may add the group's first lines to
    /// `parity`.
    pub fn check_segments(
        &self,
        row_indices: &[usize],
        (tensor_index, segment_index): (usize, usize),
        mut read: impl FnMut(Range<usize>, Option<&mut Parity>) -> Result<()>,
    ) -> Result<()> {
        let check_each = |row_indices: &[usize]| {
            row_indices.iter().try_for_each(|&row| self.check_segment(row, tensor_index, segment_index))
        };
        let mut groups = split_range(0..row_indices.len(), MAX_GROUP_LEN);
        let Some(size) = self.get_parity_size(row_indices, tensor_index, segment_index) else {
            return groups.try_for_each(|group| {
                read(group.clone(), None).and_then(|()| check_each(&row_indices[group]))
            });
        };
        let mut parity = Parity::new(row_indices.len(), size, segment_index as u32);
        let mut has_valid_scales = true;
        for group in groups {
            read(group.clone(), Some(&mut parity))?;
            let mut segments = [&[][..]; MAX_GROUP_LEN];
            for (segment, &row) in segments.iter_mut().zip(&row_indices[group.clone()]) {
                let (tensor, bytes) = self.get_tensor(row, tensor_index);
                *segment = tensor.get_segment_bytes(bytes, segment_index);
            }
            parity.finish_group(&segments[..group.len()]);
            for (segment, &row) in segments.iter().zip(&row_indices[group]) {
                let tensor = self.get_tensor(row, tensor_index).0;
                if let Coding::Blocks(width) = tensor.coding {
                    let blocks = &segment[..size - CHECKSUM_BYTES];
                    has_valid_scales &= check_scales(width, blocks, tensor.dtype.max_quantized_abs()).is_ok();
                }
            }
        }
        if has_valid_scales && parity.is_valid() { Ok(()) } else { check_each(row_indices) }
    }

    /// Returns the size in bytes of one segment of each row in `row_indices`, if they should be verified by
    /// their parity. That requires a fixed-width coding and equal sizes.
    fn get_parity_size(
        &self,
        row_indices: &[usize],
        tensor_index: usize,
        segment_index: usize,
    ) -> Option<usize> {
        if row_indices.len() < MIN_PARITY_ROWS || self.is_verified.load(Relaxed) {
            return None;
        }
        let mut sizes = row_indices.iter().map(|&row| match self.get_tensor(row, tensor_index).0 {
            tensor @ Tensor { coding: Coding::Exact | Coding::Blocks(_), .. } => {
                tensor.coding.stored_size(tensor.dtype, tensor.segment_len(segment_index))
            }
            _ => 0,
        });
        sizes.next().filter(|&size| size >= MIN_PARITY_BYTES && sizes.all(|other| other == size))
    }

    /// Returns the error that explains a non-finite result. Kernels check only their results, which is
    /// cheaper than checking their inputs, and call this on failure.
    pub fn diagnose_non_finite(&self) -> Error {
        self.compute_norms().err().unwrap_or(Error::Overflow)
    }

    /// Returns the number of columns in a span: a whole segment, unless that leaves too few spans to
    /// distribute among threads.
    pub fn span_width(&self) -> usize {
        // Each span decodes the whole of a variable-length segment again.
        let is_variable =
            |tensor: &Tensor| matches!(tensor.coding, Coding::Entropy { .. } | Coding::Approximate(_));
        let span_count = if self.get_first().tensors.iter().any(is_variable) { 8 } else { 16 };
        let target_width = (self.column_count() / span_count).next_power_of_two();
        if self.len() * self.column_count() < 1 << 18 {
            SEGMENT_LEN
        } else {
            target_width.clamp(BLOCK_LEN, SEGMENT_LEN)
        }
    }

    /// Splits all columns into spans.
    pub fn spans(&self) -> Vec<ColumnSpan> {
        let first = self.get_first();
        let width = self.span_width();
        let split_segment = |(tensor_index, segment_index): (usize, usize)| {
            let all_columns = 0..first.tensors[tensor_index].segment_len(segment_index);
            split_range(all_columns, width).map(move |columns| ColumnSpan {
                tensor_index,
                segment_index,
                columns,
            })
        };
        first.segments().flat_map(split_segment).collect()
    }

    /// Splits all columns into at most `partition_count` lists of spans with about the same number of
    /// columns.
    pub fn partition_columns(&self, partition_count: usize) -> Vec<Vec<ColumnSpan>> {
        let first = self.get_first();
        let partition_len = self.column_count().div_ceil(partition_count);
        let mut partitions = vec![Vec::new(); partition_count];
        let mut assigned_count = 0;
        for (tensor_index, segment_index) in first.segments() {
            let (mut start, len) = (0, first.tensors[tensor_index].segment_len(segment_index));
            while start < len {
                let free_count = partition_len - assigned_count % partition_len;
                let columns = start..len.min(start + free_count.next_multiple_of(BLOCK_LEN));
                let partition = &mut partitions[assigned_count / partition_len];
                (start, assigned_count) = (columns.end, assigned_count + columns.len());
                partition.push(ColumnSpan { tensor_index, segment_index, columns });
            }
        }
        partitions.retain(|partition| !partition.is_empty());
        partitions
    }

    /// Opens, in every row, the segment that contains `span`. Only the first span of a segment verifies it,
    /// so values are meaningful only once all spans have been opened.
    pub fn open(&self, span: &ColumnSpan) -> Result<SegmentColumns<'_>> {
        if span.columns.start == 0 && !self.is_verified.load(Relaxed) {
            self.check_segments(&self.row_indices(), (span.tensor_index, span.segment_index), |_, _| Ok(()))?;
        }
        self.open_unverified(span)
    }

    /// Like [`Self::open`], but verifies nothing.
    pub fn open_unverified(&self, span: &ColumnSpan) -> Result<SegmentColumns<'_>> {
        let mut segments = Vec::with_capacity(self.len());
        let mut int8_rows = Vec::new();
        for row in 0..self.len() {
            let segment = self.open_segment(row, span.tensor_index, span.segment_index)?;
            if let SegmentData::Blocks(BitWidth::Eight, bytes) = segment.values {
                int8_rows.reserve_exact(self.len() - int8_rows.len());
                int8_rows.push(bytes);
            }
            segments.push(segment);
        }
        if int8_rows.len() < self.len()
            || self.mixing.is_some()
            || self.scales.iter().any(|&scale| scale != 1.0)
        {
            int8_rows.clear();
        }
        Ok(SegmentColumns { matrix: self, segments, int8_rows })
    }

    /// Converts `weights` on the clipped and mixed rows to the equivalent weights on the original updates.
    pub fn resolve_weights(&self, weights: &[f64]) -> Vec<f64> {
        let weights =
            self.mixing.as_ref().map_or_else(|| weights.to_vec(), |mixing| mixing.resolve_weights(weights));
        weights.iter().zip(&self.scales).map(|(weight, scale)| weight * scale).collect()
    }
}

/// The same segment of every row.
pub(crate) struct SegmentColumns<'a> {
    pub matrix: &'a UpdateMatrix<'a>,
    pub segments: Vec<Segment<'a>>,
    /// The blocks of each row, if all rows are `int8` and there is no clipping or mixing. Otherwise empty.
    pub int8_rows: Vec<&'a [u8]>,
}

impl SegmentColumns<'_> {
    /// Returns whether any row's values need float64.
    pub fn is_wide(&self) -> bool {
        self.segments.iter().any(Segment::is_wide)
    }

    /// Calls `visit(position, values)` with the clipped and mixed `columns` of each row in `row_indices`. The
    /// position is the index into `row_indices`.
    pub fn for_each_row<T: Real>(
        &self,
        row_indices: &[usize],
        columns: Range<usize>,
        buffer: &mut Vec<u8>,
        visit: &mut dyn FnMut(usize, &[T]),
    ) {
        let (start, len) = (columns.start, columns.len());
        if let Some(mixing) = &self.matrix.mixing {
            let read = |row: usize, factor: f64, out: &mut [T]| self.read(row, start, factor, out);
            return mixing.for_each_row(row_indices, len, buffer, read, visit);
        }
        let buffer = aligned_slice(buffer, len);
        for (position, &row) in row_indices.iter().enumerate() {
            if let Some(&upcoming_row) = row_indices.get(position + 2) {
                self.segments[upcoming_row].prefetch(start, len.min(BLOCK_LEN));
            }
            if self.matrix.scales[row] == 1.0 {
                visit(position, self.segments[row].view(start, len, buffer));
            } else {
                self.read(row, start, 1.0, buffer);
                visit(position, buffer);
            }
        }
    }

    /// Returns a closure that prefetches the columns after `columns`, spread over `step_count` calls. A
    /// kernel calls it at each step, so that memory transfers overlap with computation.
    #[inline(always)]
    pub fn prefetcher(&self, columns: &Range<usize>, step_count: usize) -> impl FnMut() + use<'_> {
        let (next_start, len) = (columns.end, columns.len());
        let mut segments = self.segments.iter();
        let mut credit = 0;
        #[inline(always)]
        move || {
            credit += self.segments.len();
            while credit >= step_count.max(1) {
                credit -= step_count.max(1);
                if let Some(segment) = segments.next() {
                    segment.prefetch(next_start, len);
                }
            }
        }
    }

    /// Fills `out` with the clipped values of `row` from column `start`, times `factor`.
    fn read<T: Real>(&self, row: usize, start: usize, factor: f64, out: &mut [T]) {
        self.segments[row].read(start, out);
        let factor = factor * self.matrix.scales[row];
        vectorized!(_ => for value in out {
            *value = T::from_f64((*value).into() * factor);
        });
    }
}
