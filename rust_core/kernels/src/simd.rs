//! Run-time selection of the instruction set (the SIMD level), and helpers for vectorized kernels.
//!
//! A kernel is one `#[inline(always)]` function, generic over [`Simd`]. `vectorized!` compiles it for each
//! level and selects one at run time. The closures and functions that it calls must also be inlined, or they
//! are compiled for the baseline instruction set.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use fearless_simd::{Level, f32x16, i8x16, i32x16, prelude::*};

use crate::{Error, Result};

/// The number of lanes in a portable vector. It is the same at every level, so the order of additions is too.
pub(crate) const LANES: usize = 16;
/// The distance by which prefetching runs ahead in each of several rows that are read together.
pub(crate) const PREFETCH_BYTES: usize = 384;

static LEVELS: LazyLock<Vec<(&str, Level)>> = LazyLock::new(|| {
    let best = Level::new();
    #[cfg(target_arch = "x86_64")]
    let levels = [
        ("avx512", best.as_avx512().map(Level::Avx512)),
        ("avx2", best.as_avx2().map(Level::Avx2)),
        ("sse4.2", best.as_sse4_2().map(Level::Sse4_2)),
        ("sse2", best.as_sse2().map(Level::Sse2)),
    ];
    #[cfg(not(target_arch = "x86_64"))]
    let levels = [(if cfg!(target_arch = "aarch64") { "neon" } else { "portable" }, Some(best))];
    levels.into_iter().filter_map(|(name, level)| Some((name, level?))).collect()
});
static SELECTED_INDEX: AtomicUsize = AtomicUsize::new(0);

/// Returns the names of the levels that this processor supports, fastest first.
pub fn available_levels() -> Vec<&'static str> {
    LEVELS.iter().map(|level| level.0).collect()
}

/// Returns the name of the selected level.
pub fn level_name() -> &'static str {
    LEVELS[SELECTED_INDEX.load(Relaxed)].0
}

/// Selects the level `name` for the whole process.
///
/// # Errors
///
/// Returns [`Error::InvalidArgument`] if `name` is not one of [`available_levels`].
pub fn set_level(name: &str) -> Result<()> {
    let index = LEVELS.iter().position(|level| level.0 == name).ok_or_else(|| {
        Error::InvalidArgument(format!(
            "this processor has no SIMD level {name:?}: choose from {:?}",
            available_levels()
        ))
    })?;
    SELECTED_INDEX.store(index, Relaxed);
    Ok(())
}

/// Returns the selected level.
pub(crate) fn level() -> Level {
    LEVELS[SELECTED_INDEX.load(Relaxed)].1
}

/// Calls `test` with the name of each available level, while that level is selected.
#[cfg(test)]
pub(crate) fn for_each_level(mut test: impl FnMut(&str)) {
    static SELECTION: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _guard = SELECTION.lock();
    for name in available_levels().into_iter().rev() {
        set_level(name).expect("the level is available");
        test(name);
    }
}

/// Evaluates `$kernel` at the selected level, with `$simd` bound to that level's token. Kernels that share a
/// level-dependent layout pass the same `level`, since another thread may select a different one between
/// them.
macro_rules! vectorized {
    (level = $level:expr, $simd:pat => $kernel:expr) => {
        fearless_simd::dispatch!($level, $simd => $kernel)
    };
    ($simd:pat => $kernel:expr) => {
        fearless_simd::dispatch!($crate::simd::level(), $simd => $kernel)
    };
}
pub(crate) use vectorized;

#[inline(always)]
pub(crate) fn load<S: Simd>(simd: S, values: &[f32; LANES]) -> f32x16<S> {
    f32x16::load_array_ref(simd, values)
}

/// Converts `bytes`, which are signed integers, to float32.
#[inline(always)]
pub(crate) fn convert_int8<S: Simd>(simd: S, bytes: &[u8]) -> f32x16<S> {
    // x86 widens as it loads, whereas NEON needs fewer instructions for one whole vector of bytes.
    let integers = if cfg!(target_arch = "aarch64") {
        let (low, high) = i8x16::from_slice(simd, bytemuck::cast_slice(&bytes[..LANES])).widen();
        let (low, high) = (low.widen(), high.widen());
        low.0.combine(low.1).combine(high.0.combine(high.1))
    } else {
        i32x16::from_fn(simd, |lane| (bytes[lane] as i8).into())
    };
    integers.to_float()
}

/// Returns `remainder`, which is shorter than a vector, padded with zeros to [`LANES`] values.
#[inline(always)]
pub(crate) fn pad_vector<T: Copy + Default>(remainder: &[T]) -> [T; LANES] {
    let mut vector = [T::default(); LANES];
    vector[..remainder.len()].copy_from_slice(remainder);
    vector
}

/// Hints to the processor to load `bytes` into the cache.
#[inline(always)]
pub(crate) fn prefetch(bytes: &[u8]) {
    prefetch_at(bytes, 0, bytes.len());
}

/// Hints to the processor to load `size` bytes from `offset` into the cache. They may lie past the end of
/// `bytes`.
#[inline(always)]
#[allow(unsafe_code)]
pub(crate) fn prefetch_at(bytes: &[u8], offset: usize, size: usize) {
    for line in 0..size.div_ceil(64) {
        let address = bytes.as_ptr().wrapping_add(offset + 64 * line);
        // SAFETY: every x86-64 processor has this instruction. It has no observable effect at any address.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
        }
        // SAFETY: every AArch64 processor has this instruction. It has no observable effect at any address.
        #[cfg(target_arch = "aarch64")]
        unsafe {
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        }
        let _ = address;
    }
}

/// Returns `len` items of `buffer` that start at a cache line boundary, and grows `buffer` if needed. The
/// items are not cleared.
pub(crate) fn aligned_slice<T: bytemuck::Pod>(buffer: &mut Vec<u8>, len: usize) -> &mut [T] {
    let size = len * size_of::<T>();
    if buffer.len() < size + 64 {
        *buffer = vec![0; size + 64];
    }
    let start = buffer.as_ptr().align_offset(64);
    bytemuck::cast_slice_mut(&mut buffer[start..start + size])
}
