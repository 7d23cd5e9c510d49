//! Bindings for the aggregation rules.

use fedge_kernels::rules::{Aggregation, Clip, Preprocessing, Row, Rule};
use fedge_kernels::update::{Form, Tensor, Update};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::arrays::{Array, build_update_as};
use crate::errors::to_py_error;
use crate::updates::{MatrixBuffers, extract_array};

/// Returns the rule called `name`. Fails if it is unknown, lacks its `f`, or is given another rule's
/// argument.
fn parse_rule(name: &str, f: Option<usize>, m: Option<usize>, weights: Option<Vec<f64>>) -> PyResult<Rule> {
    let rule_error = |problem: &str| PyValueError::new_err(format!("the rule {name:?} {problem}"));
    if (weights.is_some() && name != "mean") || (m.is_some() && name != "multi_krum") {
        return Err(rule_error("got another rule's argument: weights are for mean, and m is for multi_krum"));
    }
    let require_f = || f.ok_or_else(|| rule_error("needs f, the number of malicious updates to tolerate"));
    Ok(match name {
        "mean" => Rule::Mean(weights),
        "median" => Rule::Median,
        "trimmed_mean" => Rule::TrimmedMean { f: require_f()? },
        "krum" => Rule::MultiKrum { f: require_f()?, m: Some(1) },
        "multi_krum" => Rule::MultiKrum { f: require_f()?, m },
        "bulyan" => Rule::Bulyan { f: require_f()? },
        "geometric_median" => Rule::GeometricMedian,
        "decorrelated_mean" => Rule::DecorrelatedMean { f: require_f()? },
        _ => return Err(rule_error("is unknown: fedge.aggregate.RULES lists them")),
    })
}

/// Returns one update for each index of the first axis of `matrix`.
fn split_rows<'a>(matrix: &'a Array) -> Vec<Row<'a>> {
    let Some((&n, shape)) = matrix.shape.split_first() else { return Vec::new() };
    let row_bytes = matrix.as_bytes().len() / n.max(1);
    let get_row = |index| {
        let bytes = &matrix.as_bytes()[index * row_bytes..][..row_bytes];
        match index {
            0 => {
                Update { form: Form::Array, tensors: vec![Tensor::in_memory("", shape, matrix.dtype, bytes)] }
                    .into()
            }
            _ => Row::SingleLikeFirst(bytes),
        }
    };
    (0..n).map(get_row).collect()
}

/// The result, the indices of the clipped updates, and the indices of the excluded updates.
type AggregationOutput<'py> = (Bound<'py, PyAny>, Vec<usize>, Vec<usize>);

/// Aggregate `updates` with the rule `name`, and return the result and the indices of the clipped and the
/// excluded updates. `fedge.aggregate.apply` documents the parameters.
#[pyfunction]
#[pyo3(signature = (name, updates, f, m, weights, clip, adaptive, mix, as_torch = false))]
#[expect(clippy::too_many_arguments, reason = "they are the keywords of the Python function")]
fn aggregate<'py>(
    name: &str,
    updates: &Bound<'py, PyAny>,
    f: Option<usize>,
    m: Option<usize>,
    weights: Option<Vec<f64>>,
    clip: Option<f64>,
    adaptive: bool,
    mix: usize,
    as_torch: bool,
) -> PyResult<AggregationOutput<'py>> {
    let rule = parse_rule(name, f, m, weights)?;
    let preprocessing =
        Preprocessing { clip: if adaptive { Some(Clip::Adaptive) } else { clip.map(Clip::Norm) }, mix };
    let (buffers, matrix);
    let rows = if let Ok(list) = updates.cast::<PyList>() {
        buffers = MatrixBuffers::new(list)?;
        buffers.borrow_rows().map_err(to_py_error)?
    } else {
        matrix = extract_array(updates)?;
        split_rows(&matrix)
    };
    let aggregation = Aggregation::new(rows, rule, preprocessing).map_err(to_py_error)?;
    let schema = aggregation.schema();
    let (result, report) =
        build_update_as(updates.py(), &schema, as_torch, |outputs| aggregation.run(outputs))?;
    Ok((result, report.clipped, report.excluded))
}

/// Return the minimum number of updates that the rule `name` needs to tolerate `f` malicious ones.
#[pyfunction]
fn get_min_updates(name: &str, f: Option<usize>) -> PyResult<usize> {
    Ok(parse_rule(name, f, None, None)?.min_updates())
}

/// Read all of `values` and return a checksum, to measure memory bandwidth.
#[pyfunction]
fn read_all(py: Python<'_>, values: &Bound<'_, PyAny>) -> PyResult<u64> {
    let values = extract_array(values)?;
    let bytes = values.as_bytes();
    py.detach(|| fedge_kernels::bandwidth::read_all(bytes)).map_err(to_py_error)
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(aggregate, module)?)?;
    module.add_function(wrap_pyfunction!(get_min_updates, module)?)?;
    module.add_function(wrap_pyfunction!(read_all, module)?)
}
