//! Bindings for the model that devices download.

use fedge_kernels::published::{self, PublishedModel};
use numpy::prelude::*;
use numpy::{PyArray1, PyReadwriteArray1};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::arrays::Buffer;
use crate::errors::to_py_error;

/// One immutable version of the model that devices download.
#[pyclass(frozen, module = "fedge._core")]
struct Published(PublishedModel);

/// Calls `kernel` on the values of `model` without the GIL. Fails with a `TypeError` unless `model` is a
/// flat, contiguous float32 array.
fn with_flat_model<T: Send>(
    model: &Bound<'_, PyAny>,
    kernel: impl FnOnce(&[f32]) -> fedge_kernels::Result<T> + Send,
) -> PyResult<T> {
    let type_error = || PyTypeError::new_err("the model must be a flat, contiguous float32 array");
    let vector = model.cast::<PyArray1<f32>>().map_err(|_| type_error())?.try_readonly()?;
    let values = vector.as_slice().map_err(|_| type_error())?;
    model.py().detach(|| kernel(values)).map_err(to_py_error)
}

#[pymethods]
impl Published {
    /// Create version 0 from the flat float32 `model`. For each tensor, `sizes` holds its number of values,
    /// and `exact` whether it is always sent as float32.
    #[staticmethod]
    fn first(model: &Bound<'_, PyAny>, sizes: Vec<usize>, exact: Vec<bool>) -> PyResult<Self> {
        with_flat_model(model, |model| PublishedModel::from_weights(model, &sizes, &exact)).map(Self)
    }

    /// Return a version 0 that is near `model`, and a compact snapshot of it. `row_counts` holds each
    /// tensor's first extent. Random values that torch drew from one of `seeds` take almost no space.
    /// Other large tensors are rounded to `step` times the root mean square of their smallest row or column.
    #[staticmethod]
    fn approximate(
        model: &Bound<'_, PyAny>,
        sizes: Vec<usize>,
        row_counts: Vec<usize>,
        exact: Vec<bool>,
        seeds: Vec<u64>,
        step: f64,
    ) -> PyResult<(Self, Vec<u8>)> {
        with_flat_model(model, |model| {
            PublishedModel::approximate_weights(model, &sizes, &row_counts, &exact, &seeds, step)
        })
        .map(|(first, bytes)| (Self(first), bytes))
    }

    /// Return the next version and the delta to it, in the auto codec. It leaves about `tolerance` times the
    /// difference from `model`. `row_counts` holds each tensor's first extent.
    fn approach(
        &self,
        model: &Bound<'_, PyAny>,
        row_counts: Vec<usize>,
        tolerance: f64,
    ) -> PyResult<(Self, Vec<u8>)> {
        with_flat_model(model, |model| self.0.approach(model, &row_counts, tolerance))
            .map(|(next, bytes)| (Self(next), bytes))
    }

    /// Load the version in `snapshot`, whose tensors have these `sizes`. Raise ValueError if it is corrupted.
    #[staticmethod]
    fn load(py: Python<'_>, snapshot: Buffer, sizes: Vec<usize>) -> PyResult<Self> {
        py.detach(|| PublishedModel::load(snapshot.as_bytes(), &sizes)).map(Self).map_err(to_py_error)
    }

    /// Return the next version and the delta to it. Each tensor moves in multiples of a quantization step
    /// near `step` times the root mean square of its difference from `model`. With a `seed`, rounding is
    /// stochastic and unbiased.
    #[pyo3(signature = (model, step = 2.0, seed = None))]
    fn toward(&self, model: &Bound<'_, PyAny>, step: f64, seed: Option<u64>) -> PyResult<(Self, Vec<u8>)> {
        with_flat_model(model, |model| self.0.advance_to(model, step, seed))
            .map(|(next, bytes)| (Self(next), bytes))
    }

    /// Return `load(snapshot, sizes).toward(model, step, seed)`, with only one version in memory.
    #[staticmethod]
    fn load_toward(
        snapshot: Buffer,
        sizes: Vec<usize>,
        model: &Bound<'_, PyAny>,
        step: f64,
        seed: u64,
    ) -> PyResult<(Self, Vec<u8>)> {
        let snapshot = snapshot.as_bytes();
        with_flat_model(model, |model| {
            PublishedModel::load(snapshot, &sizes)?.into_advanced(model, step, Some(seed))
        })
        .map(|(next, bytes)| (Self(next), bytes))
    }

    /// Return the version that results from the delta `difference`. Raise ValueError if it is corrupted or
    /// starts from another version.
    fn apply(&self, py: Python<'_>, difference: Buffer) -> PyResult<Self> {
        py.detach(|| self.0.apply(difference.as_bytes())).map(Self).map_err(to_py_error)
    }

    /// Serialize this version for `load`.
    fn snapshot<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        // Unlike a `Vec`, a BytesIO becomes a bytes object without a copy.
        let buffer = py.import("io")?.call_method0("BytesIO")?.unbind();
        let mut result = Ok(());
        py.detach(|| {
            self.0.write_snapshot(|part| {
                if result.is_ok() {
                    result = Python::attach(|py| buffer.call_method1(py, "write", (part,)).map(drop));
                }
            })
        });
        result?;
        buffer.bind(py).call_method0("getvalue")
    }

    /// Return whether the first weights equal the flat float32 `model`.
    fn starts_with(&self, model: &Bound<'_, PyAny>) -> PyResult<bool> {
        with_flat_model(model, |model| Ok(self.0.starts_with(model)))
    }

    /// Return the weights as a new flat float32 array.
    fn weights<'py>(&self, py: Python<'py>) -> Bound<'py, PyArray1<f32>> {
        // Unlike Rust's allocator, numpy's requests huge pages, which take far fewer faults.
        let weights = PyArray1::zeros(py, self.0.value_count(), false);
        self.write_weights(weights.readwrite()).expect("the array is contiguous, and has the right length");
        weights
    }

    /// Overwrite the flat float32 `output` with the weights. Raise ValueError if it has another length.
    fn write_weights(&self, mut output: PyReadwriteArray1<'_, f32>) -> PyResult<()> {
        if output.len() != self.0.value_count() {
            return Err(PyValueError::new_err(format!("output must have {} values", self.0.value_count())));
        }
        let (py, output) = (output.py(), output.as_slice_mut()?);
        py.detach(|| self.0.write_weights(output));
        Ok(())
    }

    /// Add `factor` times the weights to the flat float32 `sums`. Raise ValueError if it has another length.
    fn add_weights(&self, factor: f32, mut sums: PyReadwriteArray1<'_, f32>) -> PyResult<()> {
        let (py, sums) = (sums.py(), sums.as_slice_mut()?);
        py.detach(|| self.0.add_weights(factor, sums)).map_err(to_py_error)
    }

    /// The 32-byte hash of this version's content, which is the same on every processor.
    #[getter]
    fn digest(&self) -> [u8; 32] {
        self.0.digest()
    }
}

/// Combine the consecutive deltas in `differences` into one, for tensors of these `sizes`. Raise ValueError
/// if one is corrupted or out of order.
#[pyfunction]
fn combine(py: Python<'_>, differences: Vec<Buffer>, sizes: Vec<usize>) -> PyResult<Vec<u8>> {
    let differences: Vec<_> = differences.iter().map(Buffer::as_bytes).collect();
    py.detach(|| published::combine(&differences, &sizes)).map_err(to_py_error)
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Published>()?;
    module.add_function(wrap_pyfunction!(combine, module)?)
}
