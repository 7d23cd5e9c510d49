//! The conversion of kernel errors to Python exceptions.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// Converts `error` to a `ValueError` with the same message.
pub fn to_py_error(error: impl std::error::Error) -> PyErr {
    PyValueError::new_err(error.to_string())
}
