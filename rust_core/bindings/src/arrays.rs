//! Access to the memory of numpy arrays, torch tensors and byte buffers as slices.
//!
//! As with numpy's own functions, the caller must not modify an input from another thread during a call.

use std::slice;

use fedge_kernels::dtype::Dtype;
use fedge_kernels::update::{Form, Schema, Shape};
use numpy::npyffi::{NpyTypes, PY_ARRAY_API, get_type_object, npy_intp};
use numpy::prelude::*;
use numpy::{PyArrayDescr, PyUntypedArray};
use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyDict, PyList};

use crate::dlpack;
use crate::errors::to_py_error;

/// The numpy kind character for each of `Dtype::ALL`. Numpy has no bfloat16, so it is passed as two raw
/// bytes.
const NUMPY_KINDS: &[u8; Dtype::ALL.len()] = b"fffViiiiuuuub";

/// The values of a contiguous array or tensor, and a reference to the object that keeps them allocated.
pub struct ArrayMemory<'py> {
    owner: Bound<'py, PyAny>,
    start: *mut u8,
    size: usize,
}

impl ArrayMemory<'_> {
    pub fn as_bytes(&self) -> &[u8] {
        // SAFETY: the values are contiguous, `start` is not null, and the owner keeps them allocated.
        unsafe { slice::from_raw_parts(self.start, self.size) }
    }
}

/// Returns the pointers to the type descriptor and to the values of `array`. Neither is null.
#[inline(always)]
fn get_pointers(array: &Bound<'_, PyUntypedArray>) -> (*const (), *mut u8) {
    // SAFETY: the pointer refers to a live array object.
    let fields = unsafe { &(*array.as_array_ptr()).fields };
    (fields.descr as _, fields.data.cast())
}

/// A C-contiguous numpy array or torch tensor of a type that the kernels support.
pub struct Array<'py> {
    pub memory: ArrayMemory<'py>,
    pub shape: Shape,
    pub dtype: Dtype,
    /// The type descriptor of a numpy array.
    descriptor: Option<*const ()>,
}

impl<'py> Array<'py> {
    /// Returns `object` without a copy, or `None` if it is not an array that the kernels can read in place.
    /// A subclass of numpy's array is not, because it may have a mask.
    pub fn borrow(object: &Bound<'py, PyAny>) -> Option<Self> {
        let (start, shape, dtype, descriptor) = if let Ok(array) = object.cast_exact::<PyUntypedArray>() {
            let descriptor = array.dtype();
            let (kind, size) = (descriptor.kind(), descriptor.itemsize());
            let is_readable = array.is_c_contiguous()
                && descriptor.is_native_byteorder() != Some(false)
                && !descriptor.has_fields();
            let dtype = Dtype::ALL
                .into_iter()
                .find(|&dtype| is_readable && NUMPY_KINDS[dtype as usize] == kind && dtype.size() == size)?;
            let (descriptor, start) = get_pointers(array);
            (start, Shape::from_slice(array.shape()), dtype, Some(descriptor))
        } else {
            let tensor = dlpack::view_tensor(object)?;
            (tensor.data, tensor.shape.iter().map(|&extent| extent as usize).collect(), tensor.dtype, None)
        };
        let size = shape.iter().product::<usize>() * dtype.size();
        Some(Self { memory: ArrayMemory { owner: object.clone(), start, size }, shape, dtype, descriptor })
    }

    /// Returns the memory of `object` if it is contiguous, and has the same class, type and shape as this
    /// array. That is faster than [`Self::borrow`].
    #[inline]
    pub fn borrow_similar(&self, object: Bound<'py, PyAny>) -> Option<ArrayMemory<'py>> {
        if object.get_type_ptr() != self.memory.owner.get_type_ptr() {
            return None;
        }
        let (start, is_similar) = if let Some(expected) = self.descriptor {
            // SAFETY: the object has the class of a numpy array.
            let array = unsafe { object.cast_unchecked::<PyUntypedArray>() };
            let (descriptor, start) = get_pointers(array);
            (start, descriptor == expected && array.is_c_contiguous() && array.shape().iter().eq(&self.shape))
        } else {
            let tensor = dlpack::view_tensor(&object)?;
            let shape = self.shape.iter().map(|&extent| extent as i64);
            (tensor.data, tensor.dtype == self.dtype && shape.eq(tensor.shape.iter().copied()))
        };
        is_similar.then_some(ArrayMemory { owner: object, start, size: self.memory.size })
    }

    /// Allocates an uninitialized numpy array.
    fn allocate(py: Python<'py>, shape: &[usize], dtype: Dtype) -> PyResult<ArrayMemory<'py>> {
        static DESCRIPTORS: PyOnceLock<Vec<Py<PyArrayDescr>>> = PyOnceLock::new();
        let describe = |dtype: Dtype| {
            PyArrayDescr::new(py, format!("{}{}", NUMPY_KINDS[dtype as usize] as char, dtype.size()))
        };
        let descriptors = DESCRIPTORS.get_or_try_init(py, || {
            Dtype::ALL.into_iter().map(|dtype| describe(dtype).map(Bound::unbind)).collect()
        })?;
        // SAFETY: numpy only reads the extents, which have the layout of `npy_intp`, and it steals the
        // reference to the descriptor.
        let array = unsafe {
            let array = PY_ARRAY_API.PyArray_NewFromDescr(
                py,
                get_type_object(py, NpyTypes::PyArray_Type),
                descriptors[dtype as usize].bind(py).clone().into_dtype_ptr(),
                shape.len() as _,
                shape.as_ptr().cast_mut().cast::<npy_intp>(),
                std::ptr::null_mut(),
                std::ptr::null_mut(),
                0,
                std::ptr::null_mut(),
            );
            Bound::from_owned_ptr_or_err(py, array)?
        };
        let (start, size) = (get_pointers(array.cast()?).1, shape.iter().product::<usize>() * dtype.size());
        Ok(ArrayMemory { owner: array, start, size })
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.memory.as_bytes()
    }
}

/// Like [`build_update_as`], for numpy arrays.
pub fn build_update<'py, T: Send>(
    py: Python<'py>,
    schema: &Schema,
    fill: impl FnOnce(Vec<&mut [u8]>) -> fedge_kernels::Result<T> + Send,
) -> PyResult<(Bound<'py, PyAny>, T)> {
    build_update_as(py, schema, false, fill)
}

/// Allocates the arrays of `schema`, and calls `fill` without the GIL. `fill` must write all their bytes.
/// Returns the arrays in the schema's form, as torch tensors if `as_torch` is true, and the result of `fill`.
pub fn build_update_as<'py, T: Send>(
    py: Python<'py>,
    schema: &Schema,
    as_torch: bool,
    fill: impl FnOnce(Vec<&mut [u8]>) -> fedge_kernels::Result<T> + Send,
) -> PyResult<(Bound<'py, PyAny>, T)> {
    static FROM_NUMPY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    static CONVERT_BFLOAT16: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let arrays = schema.specs.iter().map(|spec| Array::allocate(py, &spec.shape, spec.dtype));
    let arrays = arrays.collect::<PyResult<Vec<_>>>()?;
    // SAFETY: the arrays are new, so nothing else refers to their memory, and `fill` only writes to it.
    let outputs =
        arrays.iter().map(|array| unsafe { slice::from_raw_parts_mut(array.start, array.size) }).collect();
    let fill_result = py.detach(|| fill(outputs)).map_err(to_py_error)?;
    let mut arrays = arrays.into_iter().zip(&schema.specs).map(|(array, spec)| match spec.dtype {
        Dtype::BF16 => {
            CONVERT_BFLOAT16.import(py, "fedge._tensors", "convert_bfloat16")?.call1((array.owner, as_torch))
        }
        _ if as_torch => FROM_NUMPY.import(py, "torch", "from_numpy")?.call1((array.owner,)),
        _ => Ok(array.owner),
    });
    let update = match schema.form {
        Form::Array => arrays.next().expect("this form has one tensor")?,
        Form::List => PyList::new(py, arrays.collect::<PyResult<Vec<_>>>()?)?.into_any(),
        Form::Dict => {
            let dict = PyDict::new(py);
            schema
                .specs
                .iter()
                .zip(arrays)
                .try_for_each(|(spec, array)| dict.set_item(&spec.name, array?))?;
            dict.into_any()
        }
    };
    Ok((update, fill_result))
}

/// A contiguous byte buffer, such as `bytes`, a `memoryview` or a memory-mapped file.
pub enum Buffer {
    /// A `bytes` object, which is cheaper to borrow without the buffer protocol.
    Bytes(PyBackedBytes),
    Exported(PyUntypedBuffer),
}

impl FromPyObject<'_, '_> for Buffer {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if let Ok(bytes) = object.cast_exact::<PyBytes>() {
            return Ok(Self::Bytes(bytes.to_owned().into()));
        }
        let buffer = PyUntypedBuffer::get(&object)?;
        if buffer.item_size() != 1 {
            return Err(PyTypeError::new_err(
                "expected bytes, but got a buffer whose items are larger than one byte",
            ));
        }
        if !buffer.is_c_contiguous() {
            return Err(PyValueError::new_err("the bytes are not contiguous: pass bytes(buffer)"));
        }
        Ok(Self::Exported(buffer))
    }
}

impl Buffer {
    pub fn as_bytes(&self) -> &[u8] {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Exported(buffer) if buffer.len_bytes() == 0 => &[],
            // SAFETY: the buffer is contiguous, and its owner keeps the memory valid until the buffer is
            // released.
            Self::Exported(buffer) => unsafe {
                slice::from_raw_parts(buffer.buf_ptr().cast(), buffer.len_bytes())
            },
        }
    }
}
