//! The conversion of a Python update to the kernels' `Update`.

use fedge_kernels::payload::Payload;
use fedge_kernels::rules::Row;
use fedge_kernels::update::{Form, Tensor, Update};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyByteArray, PyBytes, PyDict, PyList, PyMapping, PyMemoryView, PyString, PyTuple, PyType};

use crate::arrays::{Array, ArrayMemory, Buffer};

/// The Python objects that own an update's memory, kept alive while the kernels borrow it.
pub enum UpdateBuffers<'py> {
    Payload(Buffer),
    Array(Array<'py>),
    Arrays(Form, Vec<(Option<PyBackedStr>, Array<'py>)>),
}

impl<'py> UpdateBuffers<'py> {
    /// Takes references to the arrays or the payload in `update`.
    pub fn new(update: &Bound<'py, PyAny>) -> PyResult<Self> {
        if update.is_exact_instance_of::<PyBytes>() {
            update.extract().map(Self::Payload)
        } else if let Some(array) = Array::borrow(update) {
            Ok(Self::Array(array))
        } else if update.is_instance_of::<PyList>() || update.is_instance_of::<PyTuple>() {
            let arrays = update.try_iter()?.map(|tensor| Ok((None, extract_array(&tensor?)?)));
            Ok(Self::Arrays(Form::List, arrays.collect::<PyResult<_>>()?))
        } else if is_payload(update)? {
            update.extract().map(Self::Payload)
        } else if let Ok(dict) = update.cast_exact::<PyDict>() {
            Self::from_dict(&dict.copy()?)
        } else if let Ok(mapping) = update.cast::<PyMapping>() {
            Self::from_dict(&PyDict::from_sequence(mapping.items()?.as_any())?)
        } else {
            extract_array(update).map(Self::Array)
        }
    }

    fn from_dict(dict: &Bound<'py, PyDict>) -> PyResult<Self> {
        let extract_entry = |(name, tensor): (Bound<'py, PyAny>, Bound<'py, PyAny>)| {
            let name_error =
                |_| PyTypeError::new_err(format!("a tensor's name must be a string, but is {name:?}"));
            Ok((Some(name.extract().map_err(name_error)?), extract_array(&tensor)?))
        };
        Ok(Self::Arrays(Form::Dict, dict.iter().map(extract_entry).collect::<PyResult<_>>()?))
    }

    /// Returns the update that borrows these buffers. Fails if a payload's header is invalid.
    pub fn as_update(&self) -> fedge_kernels::Result<Update<'_>> {
        match self {
            Self::Payload(buffer) => Ok(Payload::parse(buffer.as_bytes())?.update),
            Self::Array(array) => Ok(Update { form: Form::Array, tensors: vec![borrow_tensor("", array)] }),
            Self::Arrays(form, arrays) => {
                let tensors =
                    arrays.iter().map(|(name, array)| borrow_tensor(name.as_deref().unwrap_or(""), array));
                Ok(Update { form: *form, tensors: tensors.collect() })
            }
        }
    }
}

/// The buffers of all updates of an aggregation.
pub struct MatrixBuffers<'py> {
    /// The buffers of each update, or `None` if it has the form, names, order, shapes and types of the first.
    updates: Vec<Option<UpdateBuffers<'py>>>,
    /// The arrays of the updates that are `None`, in order.
    similar_arrays: Vec<ArrayMemory<'py>>,
}

impl<'py> MatrixBuffers<'py> {
    /// Takes references to the arrays or the payload of each update in `list`.
    pub fn new(list: &Bound<'py, PyList>) -> PyResult<Self> {
        let (mut updates, mut arrays) = (Vec::with_capacity(list.len()), Vec::new());
        for update in list {
            let array_count = arrays.len();
            let is_similar = match updates.first() {
                Some(Some(UpdateBuffers::Arrays(form, first))) => {
                    arrays.reserve(first.len() * list.len().saturating_sub(updates.len()));
                    push_similar(&update, *form, first, &mut arrays).is_some()
                }
                Some(Some(UpdateBuffers::Array(first))) => {
                    first.borrow_similar(update.clone()).map(|array| arrays.push(array)).is_some()
                }
                _ => false,
            };
            updates.push(if is_similar {
                None
            } else {
                arrays.truncate(array_count);
                Some(UpdateBuffers::new(&update)?)
            });
        }
        Ok(Self { updates, similar_arrays: arrays })
    }

    /// Returns the rows that borrow these buffers. Fails if a payload's header is invalid.
    pub fn borrow_rows(&self) -> fedge_kernels::Result<Vec<Row<'_>>> {
        let mut rows = Vec::with_capacity(self.updates.len());
        let mut arrays = self.similar_arrays.iter().map(ArrayMemory::as_bytes);
        for (index, update) in self.updates.iter().enumerate() {
            let similar_row = match (rows.first(), &self.updates[0], update) {
                (Some(Row::Update(first)), _, None) => {
                    Some(Row::from_tensor_bytes(arrays.by_ref().take(first.tensors.len())))
                }
                (
                    Some(Row::Update(first)),
                    Some(UpdateBuffers::Payload(first_payload)),
                    Some(UpdateBuffers::Payload(payload)),
                ) => first
                    .locate_tensors(first_payload.as_bytes(), payload.as_bytes())
                    .map(Row::from_tensor_bytes),
                _ => None,
            };
            rows.push(match similar_row {
                Some(row) => row,
                None => {
                    let update = update.as_ref().expect("the first update has its own buffers");
                    update.as_update().map_err(|error| error.in_update(index))?.into()
                }
            });
        }
        Ok(rows)
    }
}

/// Appends the arrays of `update` to `arrays`. Returns `None`, possibly after appending some, unless it has
/// this `form` and the names, order, shapes and types of `first`.
fn push_similar<'py>(
    update: &Bound<'py, PyAny>,
    form: Form,
    first: &[(Option<PyBackedStr>, Array<'py>)],
    arrays: &mut Vec<ArrayMemory<'py>>,
) -> Option<()> {
    let mut expected = first.iter();
    let mut push = |name: Option<&str>, tensor| {
        let (_, array) = expected.next().filter(|(expected_name, _)| expected_name.as_deref() == name)?;
        arrays.push(array.borrow_similar(tensor)?);
        Some(())
    };
    if form == Form::Dict {
        static ORDERED_DICT: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        // Any other subclass may return items that differ from those it stores.
        let ordered_dict = ORDERED_DICT.import(update.py(), "collections", "OrderedDict").ok()?;
        let is_plain = update.is_exact_instance_of::<PyDict>() || update.is_exact_instance(ordered_dict);
        for (name, tensor) in update.cast::<PyDict>().ok().filter(|_| is_plain)? {
            push(Some(name.cast_exact::<PyString>().ok()?.to_str().ok()?), tensor)?;
        }
    } else {
        update.cast_exact::<PyList>().ok()?.iter().try_for_each(|tensor| push(None, tensor))?;
    }
    expected.next().is_none().then_some(())
}

fn borrow_tensor<'a>(name: &'a str, array: &'a Array) -> Tensor<'a> {
    Tensor::in_memory(name, &array.shape, array.dtype, array.as_bytes())
}

fn is_payload(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    static MMAP: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    Ok(object.is_instance_of::<PyBytes>()
        || object.is_instance_of::<PyMemoryView>()
        || object.is_instance_of::<PyByteArray>()
        || object.is_instance(MMAP.import(object.py(), "mmap", "mmap")?)?)
}

/// Returns `tensor` as an array that the kernels can read. Python code converts what they cannot read in
/// place, such as a strided array.
pub fn extract_array<'py>(tensor: &Bound<'py, PyAny>) -> PyResult<Array<'py>> {
    static CONVERT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    if let Some(array) = Array::borrow(tensor) {
        return Ok(array);
    }
    let converted = CONVERT.import(tensor.py(), "fedge._tensors", "as_array")?.call1((tensor,))?;
    Array::borrow(&converted).ok_or_else(|| match converted.getattr("dtype") {
        Ok(dtype) => {
            PyTypeError::new_err(format!("a tensor must hold real numbers, but its type is {dtype}"))
        }
        Err(error) => error,
    })
}
