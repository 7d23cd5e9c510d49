//! Allocations whose size comes from a plan. They return an error where `Vec` would abort the process.

use std::collections::TryReserveError;
use std::ops::{Deref, DerefMut};

use crate::{Error, Result};

const CACHE_LINE_LEN: usize = 16;

fn create_memory_error(error: TryReserveError) -> Error {
    Error::InvalidArgument(format!("a kernel has no memory for its buffers: {error}"))
}

/// Returns an empty vector that can take `capacity` items without another allocation.
pub(super) fn reserve_vector<T>(capacity: usize) -> Result<Vec<T>> {
    let mut vector = Vec::new();
    vector.try_reserve_exact(capacity).map_err(create_memory_error)?;
    Ok(vector)
}

/// Returns `items` in a new vector.
pub(super) fn collect_vector<T>(items: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let mut vector = reserve_vector(items.len())?;
    vector.extend(items);
    Ok(vector)
}

/// Floats that start at a cache line boundary.
pub(super) struct AlignedBuffer {
    values: Vec<f32>,
    start: usize,
}

impl AlignedBuffer {
    /// Returns zeros for an array of `shape`.
    pub fn create_zeros(shape: &[usize]) -> Result<Self> {
        let len = shape.iter().copied().fold(1, usize::saturating_mul);
        let mut values: Vec<f32> = reserve_vector(len.saturating_add(CACHE_LINE_LEN))?;
        let start = values.as_ptr().align_offset(CACHE_LINE_LEN * size_of::<f32>());
        values.resize(start + len, 0.0);
        Ok(Self { values, start })
    }
}

impl Deref for AlignedBuffer {
    type Target = [f32];

    #[inline(always)]
    fn deref(&self) -> &[f32] {
        &self.values[self.start..]
    }
}

impl DerefMut for AlignedBuffer {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.values[self.start..]
    }
}
