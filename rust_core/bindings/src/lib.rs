//! The extension module `fedge._core`. Each function converts its arguments, releases the GIL and calls a
//! kernel.
//!
//! The doc comments of exported items become Python docstrings, so they follow Python's conventions.

use pyo3::prelude::*;

mod arrays;
mod codecs;
mod cpu_config;
mod crypto;
mod custom_operator;
mod dlpack;
mod errors;
mod payload_sum;
mod privacy;
mod published;
mod rules;
mod sketch;
mod streaming;
mod table;
mod updates;

#[pymodule]
fn _core(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("PROFILE", if cfg!(debug_assertions) { "debug" } else { "release" })?;
    module.add_class::<sketch::SketchBases>()?;
    module.add_class::<streaming::Accumulator>()?;
    codecs::register(module)?;
    cpu_config::register(module)?;
    payload_sum::register(module)?;
    privacy::register(module)?;
    published::register(module)?;
    rules::register(module)?;
    crypto::register(module)?;
    table::register(module)?;
    // PyO3 lists every name in `__all__`, which the stubs would then have to repeat.
    module.delattr("__all__")
}
