//! The adaptive codec: each tensor as low-rank factors or as quantized scalars, whichever is smaller for a
//! given error. Payloads and model deltas both use it.
//!
//! The error is biased, so the sender must keep it and send it later.
#![forbid(unsafe_code)]

mod factorization;
mod factors;
mod scalars;

use factors::{Factors, MAX_RANK};
use scalars::Scalars;

use crate::codec::vectors::VectorCoding;
use crate::codec::wire::{Reader, write_varint};
use crate::{Error, Result};

/// A tensor with a smaller tolerance is stored exactly.
pub const MIN_TOLERANCE: f64 = 1e-4;
/// A tensor with at most this many values is smaller if it is stored exactly.
pub const MAX_EXACT_LEN: usize = 2;
/// A tensor that is smaller than this fraction of the largest one gets a lower tolerance, by this power of
/// the shortfall.
const LARGE_FRACTION: f64 = 0.125;
const SIZE_EXPONENT: f64 = 0.4;
/// The range of a tensor's norm in which float32 arithmetic on it neither overflows nor underflows.
const NORM_RANGE: std::ops::RangeInclusive<f64> = 1e-25..=1e25;

/// An encoding whose vectors are [`VectorCoding::Tabled`] adds this to its rank.
const TABLED_RANK_OFFSET: usize = MAX_RANK + 1;

/// Fails unless `tolerance` is at least 0 and below 1.
pub fn check_tolerance(tolerance: f64) -> Result<()> {
    if (0.0..1.0).contains(&tolerance) {
        return Ok(());
    }
    Err(Error::InvalidArgument(format!("tolerance must be at least 0 and below 1, but is {tolerance}")))
}

/// Returns the tolerance of a tensor of `len` values, if the largest tensor has `max_len` and `tolerance`.
/// Precision costs little in a small tensor, and each of its values has more effect on the model.
pub fn allocate_tolerance(tolerance: f64, len: usize, max_len: usize) -> f64 {
    // The odds are the number of messages by which the tolerance delays steady progress.
    let odds = tolerance / (1.0 - tolerance)
        * (len as f64 / max_len as f64 / LARGE_FRACTION).min(1.0).powf(SIZE_EXPONENT);
    odds / (1.0 + odds)
}

/// A lossy representation of one tensor.
#[derive(Debug)]
pub enum Approximation {
    Scalars(Scalars),
    Factors(Factors),
}

impl Approximation {
    /// Approximates the finite `values`, a matrix of `row_count` rows with this L2 `norm`, so that the
    /// error's norm is about `tolerance * norm`. Returns `None` if they should be stored exactly.
    pub fn fit(values: &[f32], row_count: usize, norm: f64, tolerance: f64) -> Option<Self> {
        if norm == 0.0 {
            return Some(Self::Scalars(Scalars::zeros(values.len())));
        }
        if tolerance < MIN_TOLERANCE || !NORM_RANGE.contains(&norm) {
            return None;
        }
        let (step, scalar_bits) = scalars::choose_step(values, tolerance * norm);
        Some(match factorization::fit_factors(values, row_count, norm, tolerance, scalar_bits) {
            Some(factors) => Self::Factors(factors),
            None => Self::Scalars(Scalars::quantize(values, step)),
        })
    }

    /// Returns the encoding, which starts with the rank, or with 0 for scalars.
    pub fn encode(&self) -> Vec<u8> {
        let (mut header, mut out) = (Vec::new(), Vec::new());
        let (rank, coding) = match self {
            Self::Scalars(scalars) => (0, scalars.write(&mut out)),
            Self::Factors(factors) => (factors.rank(), factors.write(&mut out)),
        };
        write_varint(&mut header, rank + if coding == VectorCoding::Tabled { TABLED_RANK_OFFSET } else { 0 });
        out.splice(..0, header);
        out
    }

    /// Decodes a tensor of `len` values. Fails if `bytes` is corrupted or a value could exceed `limit`.
    pub fn decode(bytes: &[u8], len: usize, limit: f32) -> Result<Self> {
        let mut reader = Reader(bytes);
        let (rank, coding) = match reader.read_varint()? {
            rank @ ..TABLED_RANK_OFFSET => (rank, VectorCoding::Adaptive),
            rank => (rank - TABLED_RANK_OFFSET, VectorCoding::Tabled),
        };
        let approximation = match rank {
            0 => Self::Scalars(Scalars::parse(reader, len, coding)?),
            _ => Self::Factors(Factors::parse(reader, len, rank, coding)?),
        };
        if approximation.max_abs_bound() <= limit.into() { Ok(approximation) } else { Err(Error::NotFinite) }
    }

    /// Returns an upper bound on the magnitudes of the values.
    pub fn max_abs_bound(&self) -> f64 {
        match self {
            Self::Scalars(scalars) => scalars.max_abs(),
            Self::Factors(factors) => factors.max_abs_bound(),
        }
    }

    /// Returns the sum of the squared values, without expanding them. Fails if factors cancel each other.
    pub fn compute_sum_of_squares(&self) -> Result<f64> {
        match self {
            Self::Scalars(scalars) => Ok(scalars.compute_sum_of_squares()),
            Self::Factors(factors) => factors.compute_sum_of_squares(),
        }
    }

    /// Computes `out += sign * values[start..]`, with the same bits on every processor.
    pub fn expand_onto(&self, sign: f32, start: usize, out: &mut [f32]) {
        match self {
            Self::Scalars(scalars) => scalars.scatter(start, out, |slot, value| *slot += sign * value),
            Self::Factors(factors) => factors.expand_onto(sign, start, out),
        }
    }

    /// Computes `sums += weight * values` for the whole tensor, without expanding it.
    pub fn add_to(&self, weight: f64, sums: &mut [f64]) {
        match self {
            Self::Scalars(scalars) => {
                scalars.scatter(0, sums, |sum, value| *sum += weight * f64::from(value))
            }
            Self::Factors(factors) => factors.add_to(weight, sums),
        }
    }
}
