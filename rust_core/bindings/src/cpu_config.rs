//! Bindings for the SIMD level and the number of threads that the kernels use.

use fedge_kernels::{parallel, simd};
use pyo3::prelude::*;

use crate::errors::to_py_error;

/// Return the names of the SIMD levels that this processor supports, fastest first.
#[pyfunction]
fn simd_levels() -> Vec<&'static str> {
    simd::available_levels()
}

/// Return the name of the SIMD level in use.
#[pyfunction]
fn simd_level() -> &'static str {
    simd::level_name()
}

/// Use the SIMD level `name` in the whole process. Raise ValueError unless it is one of `simd_levels()`.
#[pyfunction]
fn set_simd_level(name: &str) -> PyResult<()> {
    simd::set_level(name).map_err(to_py_error)
}

/// Return the maximum number of threads per call.
#[pyfunction]
fn threads() -> usize {
    parallel::thread_count()
}

/// Set the maximum number of threads per call to `count`. Zero selects one per core.
#[pyfunction]
fn set_threads(count: u16) {
    parallel::set_thread_count(count.into());
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(simd_levels, module)?)?;
    module.add_function(wrap_pyfunction!(simd_level, module)?)?;
    module.add_function(wrap_pyfunction!(set_simd_level, module)?)?;
    module.add_function(wrap_pyfunction!(threads, module)?)?;
    module.add_function(wrap_pyfunction!(set_threads, module)?)
}
