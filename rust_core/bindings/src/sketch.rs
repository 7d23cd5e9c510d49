//! Bindings for the low-rank sketch of secure aggregation. Arrays must be flat and contiguous.

use fedge_kernels::privacy::sketch::Bases;
use numpy::{PyArray1, PyReadonlyArray1, PyReadwriteArray1};
use pyo3::prelude::*;

use crate::errors::to_py_error;

type Vector<'py> = Bound<'py, PyArray1<f32>>;

/// The bases of one matrix's sketch: the `rank` vectors in each of `left` and `right`, orthonormalized.
#[pyclass(frozen, module = "fedge._core")]
pub struct SketchBases(Bases);

#[pymethods]
impl SketchBases {
    #[new]
    fn new(
        py: Python<'_>,
        left: PyReadonlyArray1<'_, f32>,
        right: PyReadonlyArray1<'_, f32>,
        rank: usize,
    ) -> PyResult<Self> {
        let (left, right) = (left.as_slice()?, right.as_slice()?);
        py.detach(|| Bases::new(left, right, rank)).map(Self).map_err(to_py_error)
    }

    /// Return the sketch of the row-major `matrix`, and replace `matrix` by what the sketch misses.
    fn project<'py>(&self, py: Python<'py>, mut matrix: PyReadwriteArray1<'_, f32>) -> PyResult<Vector<'py>> {
        let matrix = matrix.as_slice_mut()?;
        Ok(PyArray1::from_vec(py, py.detach(|| self.0.project(matrix)).map_err(to_py_error)?))
    }

    /// Return the part of a matrix that its `sketch` determines.
    fn reconstruct<'py>(&self, py: Python<'py>, sketch: PyReadonlyArray1<'_, f32>) -> PyResult<Vector<'py>> {
        let sketch = sketch.as_slice()?;
        Ok(PyArray1::from_vec(py, py.detach(|| self.0.reconstruct(sketch)).map_err(to_py_error)?))
    }

    /// Return the left and the right orthonormal vectors.
    fn get_vectors<'py>(&self, py: Python<'py>) -> (Vector<'py>, Vector<'py>) {
        let (left, right) = self.0.vectors();
        (PyArray1::from_slice(py, left), PyArray1::from_slice(py, right))
    }
}
