//! A validated segment of a tensor, readable from any block boundary. Every kernel reads its input through
//! this module.

use std::ops::Range;

use fearless_simd::prelude::*;

use crate::codec::block_quantization::{self, BitWidth};
use crate::codec::entropy::EntropySegment;
use crate::codec::wire;
use crate::dtype::{Dtype, Real};
use crate::layout::{BATCH_LEN, SEGMENT_LEN, split_range};
use crate::simd::{LANES, PREFETCH_BYTES, pad_vector, prefetch, prefetch_at, vectorized};
use crate::update::{Coding, Tensor};
use crate::{Error, Result, parallel};

/// A segment's values in their stored encoding.
pub(crate) enum SegmentData<'a> {
    /// Unquantized values, which have not been checked for NaN or infinity.
    Plain(Dtype, &'a [u8]),
    Blocks(BitWidth, &'a [u8]),
    Entropy(Box<EntropySegment>),
    /// A part of an approximation, for the rules that need each value.
    Expanded(Vec<f32>),
}

/// Up to `SEGMENT_LEN` consecutive values of a tensor.
pub(crate) struct Segment<'a> {
    pub len: usize,
    pub values: SegmentData<'a>,
}

/// The sum of squares and the maximum magnitude of a set of values.
#[derive(Clone, Copy, Default)]
pub(crate) struct NormStats {
    pub sum_of_squares: f64,
    pub max_abs: f64,
}

impl std::iter::Sum for NormStats {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        let merge = |a: Self, b: Self| Self {
            sum_of_squares: a.sum_of_squares + b.sum_of_squares,
            max_abs: a.max_abs.max(b.max_abs),
        };
        parts.fold(Self::default(), merge)
    }
}

impl Coding {
    /// Returns the size in bytes of a fixed-width segment of `len` values, including its checksum.
    #[inline]
    pub(crate) fn stored_size(&self, dtype: Dtype, len: usize) -> usize {
        match self {
            Self::Memory => len * dtype.size(),
            Self::Exact => len * dtype.size() + wire::CHECKSUM_BYTES,
            Self::Blocks(width) => width.encoded_size(len) + wire::CHECKSUM_BYTES,
            Self::Entropy { .. } | Self::Approximate(_) => unreachable!("the header gives the size"),
        }
    }
}

impl<'a> Tensor<'a> {
    /// Returns segment `index` of `bytes`, including its checksum.
    ///
    /// In this and the next methods, `bytes` are this tensor's, or those of another tensor with the same
    /// type, length and fixed-width coding.
    #[inline(always)]
    pub(crate) fn get_segment_bytes<'b>(&self, bytes: &'b [u8], index: usize) -> &'b [u8] {
        let size = |len| self.coding.stored_size(self.dtype, len);
        match &self.coding {
            Coding::Entropy { bounds, .. } => &bytes[bounds[index]..bounds[index + 1]],
            _ => &bytes[index * size(SEGMENT_LEN)..][..size(self.segment_len(index))],
        }
    }

    /// Prefetches the start of segment `index` of `bytes`, or all of it if it is entropy-coded, since such a
    /// segment is short and is read in full when it is opened.
    #[inline(always)]
    pub(crate) fn prefetch(&self, bytes: &[u8], index: usize) {
        match self.coding {
            Coding::Entropy { .. } => prefetch(self.get_segment_bytes(bytes, index)),
            Coding::Approximate(_) => (),
            _ => prefetch_at(bytes, index * self.coding.stored_size(self.dtype, SEGMENT_LEN), PREFETCH_BYTES),
        }
    }

    /// Verifies the checksum and the scales of segment `index` of `bytes`. Afterward, only
    /// [`SegmentData::Plain`] can contain a NaN.
    pub(crate) fn check(&self, bytes: &[u8], index: usize) -> Result<()> {
        let verified = || wire::verify_checksum(self.get_segment_bytes(bytes, index), index as u32);
        match self.coding {
            Coding::Memory => Ok(()),
            Coding::Approximate(_) => self.decode_approximation().map(drop),
            Coding::Blocks(width) => {
                block_quantization::check_scales(width, verified()?, self.dtype.max_quantized_abs())
            }
            Coding::Exact | Coding::Entropy { .. } => verified().map(drop),
        }
    }

    /// Opens segment `index` of `bytes` without verifying it. Reading it is memory-safe, but the values are
    /// meaningless unless [`Self::check`] succeeds.
    #[inline(always)]
    pub(crate) fn open_unchecked(&self, bytes: &'a [u8], index: usize) -> Result<Segment<'a>> {
        let len = self.segment_len(index);
        let get_body = || {
            let stored = self.get_segment_bytes(bytes, index);
            &stored[..stored.len().saturating_sub(wire::CHECKSUM_BYTES)]
        };
        let values = match self.coding {
            Coding::Memory => SegmentData::Plain(self.dtype, self.get_segment_bytes(bytes, index)),
            Coding::Exact => SegmentData::Plain(self.dtype, get_body()),
            Coding::Blocks(width) => SegmentData::Blocks(width, get_body()),
            Coding::Entropy { step, .. } => SegmentData::Entropy(Box::new(EntropySegment::decode(
                get_body(),
                len,
                step,
                self.dtype.max_quantized_abs(),
            )?)),
            Coding::Approximate(_) => {
                let approximation = self.decode_approximation()?.expect("the coding is approximate");
                let mut values = vec![0.0; len];
                approximation.expand_onto(1.0, index * SEGMENT_LEN, &mut values);
                SegmentData::Expanded(values)
            }
        };
        Ok(Segment { len, values })
    }

    /// Verifies and opens segment `index`.
    pub(crate) fn open(&self, index: usize) -> Result<Segment<'a>> {
        self.check(self.bytes, index)?;
        self.open_unchecked(self.bytes, index)
    }

    /// Computes the norm statistics of the whole tensor, which also validates every segment. The maximum of
    /// an approximation is an upper bound.
    pub(crate) fn norm_stats(&self) -> Result<NormStats> {
        if let Some(approximation) = self.decode_approximation()? {
            let sum_of_squares = approximation.compute_sum_of_squares()?;
            return Ok(NormStats { sum_of_squares, max_abs: approximation.max_abs_bound() });
        }
        let parts = parallel::map(self.len, self.segments(), |index| self.open(index)?.norm_stats())?;
        Ok(parts.into_iter().sum())
    }
}

impl Segment<'_> {
    /// Fills `out` with the values from index `start`. Quantized values are read in whole blocks.
    pub fn read<T: Real>(&self, start: usize, out: &mut [T]) {
        match &self.values {
            SegmentData::Plain(dtype, bytes) => dtype.read(&bytes[start * dtype.size()..], out),
            SegmentData::Blocks(width, bytes) => {
                block_quantization::read(*width, &bytes[width.encoded_size(start)..], out)
            }
            SegmentData::Entropy(entropy) => entropy.read(start, out),
            SegmentData::Expanded(values) => Dtype::F32.read(bytemuck::cast_slice(&values[start..]), out),
        }
    }

    /// Returns the values without a copy, if they are stored as aligned values of type `T`.
    fn as_slice<T: Real>(&self) -> Option<&[T]> {
        match self.values {
            SegmentData::Plain(dtype, bytes) if dtype == T::DTYPE => bytemuck::try_cast_slice(bytes).ok(),
            _ => None,
        }
    }

    /// Returns `len` values from index `start`: borrowed if they are stored as `T`, and otherwise converted
    /// into `buffer`.
    pub fn view<'b, T: Real>(&'b self, start: usize, len: usize, buffer: &'b mut [T]) -> &'b [T] {
        if let Some(values) = self.as_slice() {
            return &values[start..start + len];
        }
        self.read(start, &mut buffer[..len]);
        &buffer[..len]
    }

    /// Prefetches `len` values from index `start`, unless they were decoded when the segment was opened.
    #[inline(always)]
    pub fn prefetch(&self, start: usize, len: usize) {
        let (bytes, offset, size) = match self.values {
            SegmentData::Plain(dtype, bytes) => (bytes, start * dtype.size(), len * dtype.size()),
            SegmentData::Blocks(width, bytes) => (bytes, width.encoded_size(start), width.encoded_size(len)),
            _ => return,
        };
        let bytes = bytes.get(offset..).unwrap_or_default();
        prefetch(&bytes[..bytes.len().min(size)]);
    }

    /// Returns whether the values need float64.
    pub fn is_wide(&self) -> bool {
        matches!(self.values, SegmentData::Plain(dtype, _) if dtype.is_wide())
    }

    /// Calls `visit(offset, values)` on consecutive batches of `columns`. The offset is relative to
    /// `columns.start`.
    fn for_each_batch<T: Real>(&self, columns: Range<usize>, mut visit: impl FnMut(usize, &[T])) {
        if let Some(values) = self.as_slice() {
            return visit(0, &values[columns]);
        }
        let mut batch = [T::default(); BATCH_LEN];
        for range in split_range(columns.clone(), BATCH_LEN) {
            visit(range.start - columns.start, self.view(range.start, range.len(), &mut batch));
        }
    }

    /// Computes the norm statistics, with the same bits at every SIMD level.
    ///
    /// # Errors
    ///
    /// Returns [`Error::NotFinite`] if a value is NaN or infinite.
    pub fn norm_stats(&self) -> Result<NormStats> {
        let mut lanes = LaneStats::default();
        match &self.values {
            SegmentData::Entropy(entropy) => {
                let step = if entropy.unit_count > 0 { f64::from(entropy.step.abs()) } else { 0.0 };
                lanes.squares[0] = entropy.unit_count as f64 * step * step;
                lanes.maxima[0] = step;
                lanes.add(&entropy.list.values);
            }
            _ if self.is_wide() => self.for_each_batch::<f64>(0..self.len, |_, batch| lanes.add(batch)),
            _ => self.for_each_batch::<f32>(0..self.len, |_, batch| lanes.add(batch)),
        }
        let total: NormStats = lanes
            .squares
            .into_iter()
            .zip(lanes.maxima)
            .map(|(sum_of_squares, max_abs)| NormStats { sum_of_squares, max_abs })
            .sum();
        if total.sum_of_squares.is_nan() || total.max_abs.is_infinite() {
            Err(Error::NotFinite)
        } else {
            Ok(total)
        }
    }

    /// Computes `sums += weight * values[start..]`.
    pub fn add_to(&self, weight: f64, start: usize, sums: &mut [f64]) {
        let columns = start..start + sums.len();
        match &self.values {
            SegmentData::Entropy(entropy) => {
                let add = move |sum: &mut f64, value| *sum += weight * f64::from(value);
                entropy.for_each_bitmap_value(start, sums, add);
                entropy.list.scatter(start, sums, add);
            }
            _ if self.is_wide() => self.for_each_batch::<f64>(columns, |offset, batch| {
                add_scaled(weight, batch, &mut sums[offset..])
            }),
            _ => self.for_each_batch::<f32>(columns, |offset, batch| {
                add_scaled(weight, batch, &mut sums[offset..])
            }),
        }
    }
}

/// Computes `sums += weight * values`.
pub(crate) fn add_scaled<T: Real>(weight: f64, values: &[T], sums: &mut [f64]) {
    vectorized!(_ => for (sum, &value) in sums.iter_mut().zip(values) {
        *sum += weight * value.into();
    });
}

/// Running norm statistics, kept per vector lane so that the order of additions is fixed.
#[derive(Default)]
struct LaneStats {
    squares: [f64; LANES],
    maxima: [f64; LANES],
}

impl LaneStats {
    fn add<T: Real>(&mut self, values: &[T]) {
        let (full_vectors, rest) = values.as_chunks::<LANES>();
        vectorized!(simd => {
            let (mut squares, mut maxima) = (f64::widen(simd, &self.squares), f64::widen(simd, &self.maxima));
            for vectors in [full_vectors, &[pad_vector(rest)]] {
                for vector in vectors {
                    for (half, values) in T::widen(simd, vector).into_iter().enumerate() {
                        squares[half] += values * values;
                        maxima[half] = maxima[half].max(values.abs());
                    }
                }
            }
            self.squares = bytemuck::cast([squares[0].to_array(), squares[1].to_array()]);
            self.maxima = bytemuck::cast([maxima[0].to_array(), maxima[1].to_array()]);
        });
    }
}
