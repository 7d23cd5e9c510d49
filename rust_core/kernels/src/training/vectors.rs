//! Loops over slices that are often only a few vectors long, where a library call would cost the most.

use fearless_simd::{Simd, SimdBase, SimdFloat, f32x8, f32x16};

use crate::simd::{LANES, load, pad_vector};

/// Returns the first [`LANES`] of `values`, padded with zeros if there are fewer.
#[inline(always)]
pub(super) fn load_partial<S: Simd>(simd: S, values: &[f32]) -> f32x16<S> {
    match values.first_chunk() {
        Some(values) => load(simd, values),
        None => load(simd, &pad_vector(values)),
    }
}

/// Writes as many lanes of `vector` as fit to the start of `target`.
#[inline(always)]
pub(super) fn store_partial<S: Simd>(target: &mut [f32], vector: f32x16<S>) {
    match target.first_chunk_mut() {
        Some(target) => *target = vector.into(),
        None => target.copy_from_slice(&vector.to_array()[..target.len()]),
    }
}

/// Adds `factor * source` to `target`, which has the same length.
#[inline(always)]
pub(super) fn add_scaled<S: Simd>(simd: S, target: &mut [f32], source: &[f32], factor: f32) {
    let (source_vectors, source_rest) = source[..target.len()].as_chunks::<8>();
    let (target_vectors, target_rest) = target.as_chunks_mut::<8>();
    for (target, source) in target_vectors.iter_mut().zip(source_vectors) {
        let previous = f32x8::load_array_ref(simd, target);
        *target = f32x8::load_array_ref(simd, source).mul_add(factor, previous).into();
    }
    for (target, source) in target_rest.iter_mut().zip(source_rest) {
        *target += factor * source;
    }
}

/// Copies `source` to `target`, which has the same length. A negative zero becomes positive.
#[inline(always)]
pub(super) fn copy_values<S: Simd>(simd: S, target: &mut [f32], source: &[f32]) {
    let (source_vectors, source_rest) = source[..target.len()].as_chunks::<8>();
    let (target_vectors, target_rest) = target.as_chunks_mut::<8>();
    // The additions prevent the compiler from replacing these loops with calls of memcpy.
    for (target, source) in target_vectors.iter_mut().zip(source_vectors) {
        *target = (f32x8::load_array_ref(simd, source) + 0.0).into();
    }
    for (target, source) in target_rest.iter_mut().zip(source_rest) {
        *target = source + 0.0;
    }
}

/// Returns the sum of `values`.
#[inline(always)]
pub(super) fn compute_sum<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let (vectors, rest) = values.as_chunks::<LANES>();
    // Independent sums hide the latency of an addition.
    let (groups, other_vectors) = vectors.as_chunks::<4>();
    let mut partial_sums = [f32x16::splat(simd, 0.0); 4];
    for group in groups {
        for index in 0..4 {
            partial_sums[index] += load(simd, &group[index]);
        }
    }
    let mut sums = (partial_sums[0] + partial_sums[1]) + (partial_sums[2] + partial_sums[3]);
    for vector in other_vectors {
        sums += load(simd, vector);
    }
    rest.iter().fold(sums.reduce_sum(), |sum, value| sum + value)
}
