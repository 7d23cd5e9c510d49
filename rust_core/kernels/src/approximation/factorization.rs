//! Chooses the rank and the quantization steps of a low-rank approximation, by reverse water-filling.
//!
//! An energy is a squared norm, as a fraction of the matrix's. The fewest bits for a total error result if
//! quantization adds the same noise to each entry of each factor, and if components with little more energy
//! than their noise are dropped.

use half::bf16;

use super::factors::{Factors, MAX_RANK};
use super::scalars::quantize_in_place;
use crate::codec::context_model::MAX_MAGNITUDE;
use crate::linalg::{
    Matrix, TruncatedSvd, max_abs, multiply, view, view_columns, view_rows, view_transposed,
};

/// The number of singular vectors that are added at a time.
const BLOCK_RANK: usize = 8;
/// The basis has this many times as many vectors as there are components, so that those have converged.
const OVERSAMPLING: f64 = 2.0;
/// A component must have this many times the energy of its noise to be worth its bits.
const MIN_SIGNAL_TO_NOISE: f64 = 2.2;
/// The bits per value that scalar quantization takes beyond the rate-distortion bound.
const QUANTIZER_EXCESS_BITS: f64 = 0.3;
/// A matrix with fewer rows or columns is not factorized.
const MIN_SIDE_LEN: usize = 4;
/// Below this tolerance, the precision of a scale would limit that of its component.
const MIN_FACTOR_TOLERANCE: f64 = 0.005;
/// Below this noise, float32 cannot resolve the singular values.
const MIN_NOISE_ENERGY: f64 = 1e-6;
/// The square of a step, divided by the variance of the error that the quantizer makes with it.
const SQUARED_STEP_PER_VARIANCE: f64 = 11.0;

/// How many components are sent, and how precisely.
struct Allocation {
    rank: usize,
    /// The energy of the quantization noise in each component.
    noise_energy: f64,
    /// The estimated size, divided by the total length of a component's two vectors.
    bits_per_position: f64,
}

/// Returns the coarsest allocation to components with these descending `energies` whose error has at most
/// `max_error_energy`, or `None` if there is none.
fn allocate_bits(energies: &[f64], max_error_energy: f64) -> Option<Allocation> {
    let mut dropped_energy = 1.0;
    let allocations = energies.iter().zip(1..).filter_map(|(&energy, rank)| {
        dropped_energy -= energy;
        let noise_energy =
            ((max_error_energy - dropped_energy) / rank as f64).min(energy / MIN_SIGNAL_TO_NOISE);
        let count_bits = |energy: &f64| 0.5 * (energy / noise_energy).log2() + QUANTIZER_EXCESS_BITS;
        (noise_energy >= MIN_NOISE_ENERGY).then(|| Allocation {
            rank,
            noise_energy,
            bits_per_position: energies[..rank].iter().map(count_bits).sum(),
        })
    });
    allocations.min_by(|a, b| a.bits_per_position.total_cmp(&b.bits_per_position))
}

/// Factorizes `values`, a matrix of `row_count` rows with this `norm`, with an error of about `tolerance *
/// norm`. Returns `None` if that would take more than `max_bits`.
pub fn fit_factors(
    values: &[f32],
    row_count: usize,
    norm: f64,
    tolerance: f64,
    max_bits: f64,
) -> Option<Factors> {
    let column_count = values.len() / row_count;
    let short_len = row_count.min(column_count);
    if short_len < MIN_SIDE_LEN || tolerance < MIN_FACTOR_TOLERANCE {
        return None;
    }
    // The singular vectors are computed along the shorter side.
    let is_wide = row_count <= column_count;
    let (matrix, transposed) = (view_rows(values, row_count), view_columns(values, row_count));
    let (wide, tall) = if is_wide { (matrix, transposed) } else { (transposed, matrix) };
    let mut svd = TruncatedSvd::new(wide, tall, norm.recip() as f32);
    let max_bits_per_position = max_bits / (row_count + column_count + 24) as f64;
    let max_basis_rank = (2 * MAX_RANK).min(short_len);
    let max_rank = max_bits_per_position.min(MAX_RANK as f64);
    let max_error_energy = tolerance * tolerance;
    let mut basis_rank = 2 * BLOCK_RANK;
    let (allocation, energies, vectors) = loop {
        while svd.rank() < basis_rank.min(max_basis_rank) {
            svd.extend(BLOCK_RANK.min(max_basis_rank - svd.rank()));
        }
        let (energies, vectors) = svd.decompose();
        let allocation = allocate_bits(&energies[..svd.rank().min(MAX_RANK)], max_error_energy);
        // Only the leading half of the singular values has converged. No later one is larger than its last,
        // which bounds the rank from below. Each component costs at least one bit per position.
        let (leading, _) = energies.split_at(svd.rank().div_ceil(2));
        let missing_energy = 1.0 - leading.iter().sum::<f64>() - max_error_energy;
        let min_rank = leading.len() as f64 + missing_energy / leading[leading.len() - 1];
        let rank = allocation
            .as_ref()
            .map_or(min_rank.max(leading.len() as f64), |allocation| allocation.rank as f64);
        let needed = (rank * OVERSAMPLING + 4.0) as usize;
        let is_exhausted = svd.rank() == max_basis_rank || min_rank > max_rank;
        match allocation {
            Some(allocation) if is_exhausted || needed <= svd.rank() => {
                break (allocation, energies, vectors);
            }
            None if is_exhausted => return None,
            _ => basis_rank = needed.clamp(svd.rank() * 5 / 4, 2 * svd.rank()),
        }
    };
    if allocation.bits_per_position > max_bits_per_position {
        return None;
    }
    let noise_step =
        (SQUARED_STEP_PER_VARIANCE * allocation.noise_energy / (row_count + column_count) as f64).sqrt();
    let mut short = vectors.columns(0, allocation.rank).into_owned();
    for (vector, energy) in short.as_mut_slice().chunks_mut(short_len).zip(energies) {
        quantize_vector(vector, (noise_step / energy.sqrt()) as f32);
    }
    let (long, scales) = fit_long_factor(&svd, &short, noise_step, norm)?;
    let (left, right) = if is_wide { (short, long) } else { (long, short) };
    let is_bounded = left.amax().max(right.amax()) <= MAX_MAGNITUDE as f32;
    is_bounded.then_some(Factors { scales, left, right })
}

/// Fits the other factor to the quantized `short` one by least squares, and quantizes it with `noise_step`.
/// Returns it with the components' scales, or `None` if the columns of `short` are nearly dependent.
fn fit_long_factor(
    svd: &TruncatedSvd,
    short: &Matrix,
    noise_step: f64,
    norm: f64,
) -> Option<(Matrix, Vec<bf16>)> {
    let gram = multiply(1.0, view_transposed(short), view(short)).cast::<f64>();
    let inverse = gram.clone().cholesky()?.inverse();
    if inverse.diagonal().component_mul(&gram.diagonal()).max() > 10.0 {
        return None;
    }
    let dual = multiply(1.0, view(short), view(&inverse.cast()));
    let mut long = svd.project(view(&dual));
    let long_len = long.nrows();
    let scales = long.as_mut_slice().chunks_mut(long_len).enumerate().map(|(index, vector)| {
        vector.iter_mut().for_each(|value| *value *= norm as f32);
        quantize_vector(vector, (norm * noise_step / gram[(index, index)].sqrt()) as f32)
    });
    let scales = scales.collect();
    Some((long, scales))
}

/// Quantizes `vector` in place, and returns its scale. The step is limited, or a constant vector would
/// vanish.
fn quantize_vector(vector: &mut [f32], step: f32) -> bf16 {
    quantize_in_place(vector, step.min(max_abs(vector)).max(f32::MIN_POSITIVE))
}
