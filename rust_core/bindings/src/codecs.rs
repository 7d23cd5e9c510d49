//! Bindings for encoding, decoding and validating payloads.

use std::io::Write;

use fedge_kernels::byte_planes;
use fedge_kernels::dtype::Dtype;
use fedge_kernels::payload::{self, EncodeOptions, Payload};
use numpy::PyReadwriteArray1;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::arrays::{Buffer, build_update};
use crate::errors::to_py_error;
use crate::updates::UpdateBuffers;

/// Encode `update` as a payload. `exact` holds the ascending indices of the tensors that are not quantized.
#[pyfunction]
fn encode<'py>(
    update: &Bound<'py, PyAny>,
    codec: &str,
    seed: u64,
    exact: Vec<usize>,
    step: f64,
    tolerance: f64,
) -> PyResult<Bound<'py, PyBytes>> {
    let py = update.py();
    let options = EncodeOptions {
        codec: codec.parse().map_err(to_py_error)?,
        seed,
        exact_indices: exact,
        step,
        tolerance,
    };
    let buffers = UpdateBuffers::new(update)?;
    let update = buffers.as_update().map_err(to_py_error)?;
    let parts = py.detach(|| payload::encode(&update, &options)).map_err(to_py_error)?;
    join_parts(py, &parts)
}

/// Encode the flat float32 `values` with the auto codec, as tensors of these `shapes`, and replace them with
/// their difference from the decoded payload.
#[pyfunction]
fn encode_and_subtract<'py>(
    mut values: PyReadwriteArray1<'py, f32>,
    shapes: Vec<Vec<usize>>,
    exact: Vec<usize>,
    tolerance: f64,
) -> PyResult<Bound<'py, PyBytes>> {
    let py = values.py();
    let values = values.as_slice_mut()?;
    let parts = py.detach(|| payload::encode_and_subtract(values, &shapes, exact, tolerance));
    join_parts(py, &parts.map_err(to_py_error)?)
}

fn join_parts<'py>(py: Python<'py>, parts: &[Vec<u8>]) -> PyResult<Bound<'py, PyBytes>> {
    // Under the stable ABI, `new_with_writer` would hold the payload once more.
    PyBytes::new_with(py, parts.iter().map(Vec::len).sum(), |mut output| {
        Ok(parts.iter().try_for_each(|part| output.write_all(part))?)
    })
}

/// Decode `payload` to numpy arrays.
#[pyfunction]
fn decode(py: Python<'_>, payload: Buffer) -> PyResult<Bound<'_, PyAny>> {
    let update = Payload::parse(payload.as_bytes()).map_err(to_py_error)?.update;
    let schema = update.schema();
    Ok(build_update(py, &schema, |outputs| payload::decode(&update, &schema, outputs))?.0)
}

/// Overwrite the flat float32 `output` with the concatenated tensors of `payload`.
#[pyfunction]
fn decode_into(payload: Buffer, mut output: PyReadwriteArray1<'_, f32>) -> PyResult<()> {
    let update = Payload::parse(payload.as_bytes()).map_err(to_py_error)?.update;
    let (py, mut output) = (output.py(), output.as_slice_mut()?);
    if output.len() != update.value_count() {
        return Err(PyValueError::new_err(format!("output must have {} values", update.value_count())));
    }
    let mut schema = update.schema();
    schema.specs.iter_mut().for_each(|spec| spec.dtype = Dtype::F32);
    let outputs = schema.specs.iter().filter_map(|spec| output.split_off_mut(..spec.shape.iter().product()));
    let outputs = outputs.map(bytemuck::cast_slice_mut).collect();
    py.detach(|| payload::decode(&update, &schema, outputs)).map_err(to_py_error)
}

/// Add `factor` times the concatenated tensors of `payload` to the flat float32 `sums`.
#[pyfunction]
fn add_decoded(payload: Buffer, factor: f32, mut sums: PyReadwriteArray1<'_, f32>) -> PyResult<()> {
    let update = Payload::parse(payload.as_bytes()).map_err(to_py_error)?.update;
    let (py, sums) = (sums.py(), sums.as_slice_mut()?);
    py.detach(|| payload::add_decoded(&update, factor, sums)).map_err(to_py_error)
}

/// Validate `payload` against `shapes`, and return its codec's name and each tensor's L2 norm.
#[pyfunction]
fn inspect(py: Python<'_>, payload: Buffer, shapes: Vec<Vec<usize>>) -> PyResult<(&'static str, Vec<f64>)> {
    let mut payload = Payload::parse(payload.as_bytes()).map_err(to_py_error)?;
    Ok((payload.codec.name(), py.detach(|| payload.inspect(&shapes)).map_err(to_py_error)?))
}

/// Overwrite `output`, whose elements have `item_size` bytes, with the chunk of frozen weights in `stream`.
#[pyfunction]
fn decompress_planes(
    stream: Buffer,
    item_size: usize,
    mut output: PyReadwriteArray1<'_, u8>,
) -> PyResult<()> {
    let py = output.py();
    let (stream, output) = (stream.as_bytes(), output.as_slice_mut()?);
    py.detach(|| byte_planes::decompress_planes(stream, item_size, output)).map_err(to_py_error)
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("MAX_UNQUANTIZED_SIZE", fedge_kernels::update::MAX_UNQUANTIZED_LEN)?;
    module.add_function(wrap_pyfunction!(encode, module)?)?;
    module.add_function(wrap_pyfunction!(encode_and_subtract, module)?)?;
    module.add_function(wrap_pyfunction!(decode, module)?)?;
    module.add_function(wrap_pyfunction!(decode_into, module)?)?;
    module.add_function(wrap_pyfunction!(add_decoded, module)?)?;
    module.add_function(wrap_pyfunction!(decompress_planes, module)?)?;
    module.add_function(wrap_pyfunction!(inspect, module)?)
}
