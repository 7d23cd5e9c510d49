//! Bindings for the splitting of text tables into columns.

use fedge_kernels::table::{self, Column, ColumnKind, Layout, MAX_DIGIT_GROUPS};
use numpy::PyArray1;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// The distinct texts, the codes and the numbers of a column.
type ColumnArrays<'py> = (Vec<Vec<u8>>, Bound<'py, PyArray1<isize>>, Bound<'py, PyArray1<f64>>);

fn convert_column(py: Python<'_>, column: Column) -> ColumnArrays<'_> {
    (column.texts, PyArray1::from_vec(py, column.codes), PyArray1::from_vec(py, column.numbers))
}

/// Return the number of records, and (texts, codes, numbers) for each (index, kind) of `requests`.
///
/// Return None if a record is irregular.
/// A kind is "text", "digits", or for numbers their decimal mark: ".", "," or "" if it is unknown.
#[pyfunction]
fn split_table_block<'py>(
    py: Python<'py>,
    block: &[u8],
    delimiter: u8,
    column_count: usize,
    header_records: Vec<Vec<Vec<u8>>>,
    requests: Vec<(usize, String)>,
) -> PyResult<Option<(usize, Vec<ColumnArrays<'py>>)>> {
    let mut columns = Vec::new();
    for (index, kind) in requests {
        let kind = match kind.as_str() {
            "text" => ColumnKind::Text,
            "digits" => ColumnKind::DigitGroups,
            "." | "," | "" => ColumnKind::Number { decimal_mark: kind.bytes().next() },
            _ => return Err(PyValueError::new_err(format!("{kind:?} is not a kind of column"))),
        };
        columns.push((index, Column::new(kind)));
    }
    let layout = Layout { delimiter, column_count, header_records: &header_records };
    let record_count = py.detach(|| table::split_block(block, &layout, &mut columns));
    let arrays = columns.into_iter().map(|(_, column)| convert_column(py, column));
    Ok(record_count.map(|count| (count, arrays.collect())))
}

/// Return (texts, codes, numbers) of `cells`, as `split_table_block` does for the kind "digits".
#[pyfunction]
fn split_digit_groups<'py>(py: Python<'py>, cells: Vec<Vec<u8>>) -> ColumnArrays<'py> {
    let mut column = Column::new(ColumnKind::DigitGroups);
    py.detach(|| cells.iter().for_each(|cell| column.push(cell)));
    convert_column(py, column)
}

/// Return the CRC-32 of `data`, continuing from `checksum`. It equals `zlib.crc32`, and is faster.
#[pyfunction]
fn update_crc32(data: &[u8], checksum: u32) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(checksum);
    hasher.update(data);
    hasher.finalize()
}

/// Adds this module's functions and constants to `module`.
pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("MAX_DIGIT_GROUPS", MAX_DIGIT_GROUPS)?;
    module.add_function(wrap_pyfunction!(update_crc32, module)?)?;
    module.add_function(wrap_pyfunction!(split_table_block, module)?)?;
    module.add_function(wrap_pyfunction!(split_digit_groups, module)?)
}
