//! Bindings for the streaming mean.

use std::sync::{Mutex, MutexGuard};

use fedge_kernels::streaming::StreamingMean;
use numpy::PyArray1;
use pyo3::prelude::*;
use pyo3::sync::MutexExt;

use crate::arrays::build_update_as;
use crate::errors::to_py_error;
use crate::updates::UpdateBuffers;

/// The state of `fedge.aggregate.StreamingMean`, which documents the methods. A mutex makes it thread-safe.
#[pyclass(frozen, module = "fedge._core")]
#[derive(Default)]
pub struct Accumulator(Mutex<StreamingMean>);

impl Accumulator {
    fn lock(&self, py: Python<'_>) -> MutexGuard<'_, StreamingMean> {
        self.0.lock_py_attached(py).expect("kernels do not panic")
    }
}

#[pymethods]
impl Accumulator {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn add(&self, py: Python<'_>, update: &Bound<'_, PyAny>, weight: f64) -> PyResult<()> {
        let buffers = UpdateBuffers::new(update)?;
        let update = buffers.as_update().map_err(to_py_error)?;
        let mean = &mut *self.lock(py);
        py.detach(|| mean.add(update, weight)).map_err(to_py_error)
    }

    fn merge(&self, py: Python<'_>, other: &Self) -> PyResult<()> {
        // Copying `other` means that only one lock is held at a time, so two opposite merges cannot deadlock.
        let other = other.lock(py).clone();
        let mean = &mut *self.lock(py);
        py.detach(|| mean.merge(&other)).map_err(to_py_error)
    }

    #[pyo3(signature = (as_torch = false))]
    fn result<'py>(&self, py: Python<'py>, as_torch: bool) -> PyResult<Bound<'py, PyAny>> {
        let mean = &*self.lock(py);
        Ok(build_update_as(py, &mean.schema().map_err(to_py_error)?, as_torch, |outputs| {
            mean.write_mean(outputs)
        })?
        .0)
    }

    fn total<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArray1<f64>>> {
        Ok(PyArray1::from_vec(py, self.lock(py).weighted_sums().map_err(to_py_error)?))
    }

    #[getter]
    fn weight(&self, py: Python<'_>) -> f64 {
        self.lock(py).weight()
    }

    #[getter]
    fn count(&self, py: Python<'_>) -> u64 {
        self.lock(py).count()
    }
}
