//! Access to a torch tensor's memory through DLPack's C exchange API, which creates no Python object.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::slice;

use fedge_kernels::dtype::Dtype;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyCapsule, PyType};

const MAJOR_VERSION: u32 = 1;
const CPU_DEVICE_TYPE: i32 = 1;
/// The `DLDataTypeCode` for each of `Dtype::ALL`.
const TYPE_CODES: [u8; Dtype::ALL.len()] = [2, 2, 2, 4, 0, 0, 0, 0, 1, 1, 1, 1, 6];

/// `DLTensor` of dlpack.h.
#[repr(C)]
struct DlTensor {
    data: *mut u8,
    device_type: i32,
    device_id: i32,
    dimension_count: i32,
    type_code: u8,
    type_bits: u8,
    type_lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

type ExportTensor = unsafe extern "C" fn(*mut ffi::PyObject, *mut DlTensor) -> c_int;

/// The start of `DLPackExchangeAPI` of dlpack.h.
#[repr(C)]
struct ExchangeApi {
    major_version: u32,
    minor_version: u32,
    unused: [*const c_void; 4],
    export_tensor: Option<ExportTensor>,
}

/// The classes of plain tensors and their export function. Other subclasses may not own their values.
struct TorchApi {
    classes: [Py<PyType>; 2],
    export_tensor: ExportTensor,
    /// `Tensor.is_neg`. DLPack omits the lazy negation of a view such as `z.conj().imag`.
    is_negated: Py<PyAny>,
}

impl TorchApi {
    fn load(py: Python<'_>) -> Option<Self> {
        let import_class =
            |module, name| py.import(module).ok()?.getattr(name).ok()?.cast_into::<PyType>().ok();
        let classes = [import_class("torch", "Tensor")?, import_class("torch.nn", "Parameter")?];
        let capsule = classes[0].getattr("__dlpack_c_exchange_api__").ok()?.cast_into::<PyCapsule>().ok()?;
        let api = capsule.pointer_checked(Some(c"dlpack_exchange_api")).ok()?.cast::<ExchangeApi>().as_ptr();
        // SAFETY: a capsule of this name points to a static table. Its major version determines its layout.
        let export_tensor =
            unsafe { if (*api).major_version == MAJOR_VERSION { (*api).export_tensor } else { None } }?;
        let is_negated = classes[0].getattr("is_neg").ok()?.unbind();
        Some(Self { classes: classes.map(Bound::unbind), export_tensor, is_negated })
    }
}

/// The memory of a contiguous CPU tensor. It is valid until the tensor is modified.
pub struct TensorView<'a> {
    pub data: *mut u8,
    pub shape: &'a [i64],
    pub dtype: Dtype,
}

/// Returns the memory of `object`, or `None` unless it is a torch tensor that the kernels can read in place.
#[inline]
pub fn view_tensor<'a>(object: &'a Bound<'_, PyAny>) -> Option<TensorView<'a>> {
    static API: PyOnceLock<Option<TorchApi>> = PyOnceLock::new();
    let py = object.py();
    // Only an object that torch defines may cause torch to be imported.
    if API.get(py).is_none()
        && object.get_type().module().ok()?.to_str().ok()?.split('.').next() != Some("torch")
    {
        return None;
    }
    let api = API.get_or_init(py, || TorchApi::load(py)).as_ref()?;
    if api.classes.iter().all(|class| class.as_ptr() != object.get_type_ptr().cast())
        || api.is_negated.bind(py).call1((object,)).ok()?.is_truthy().ok()?
    {
        return None;
    }
    let mut tensor = MaybeUninit::uninit();
    // SAFETY: the object is a tensor. The function fills `tensor`, or else sets a Python exception.
    let tensor = unsafe {
        if (api.export_tensor)(object.as_ptr(), tensor.as_mut_ptr()) != 0 {
            drop(PyErr::take(py));
            return None;
        }
        tensor.assume_init()
    };
    let dtype = Dtype::ALL.into_iter().find(|&dtype| {
        TYPE_CODES[dtype as usize] == tensor.type_code && 8 * dtype.size() == usize::from(tensor.type_bits)
    })?;
    let [shape, strides] = [tensor.shape, tensor.strides].map(|values| match tensor.dimension_count {
        0 => &[][..],
        // SAFETY: torch gives both arrays this length, and they live as long as the tensor.
        count => unsafe { slice::from_raw_parts(values, count as usize) },
    });
    let is_contiguous = shape
        .iter()
        .zip(strides)
        .rev()
        .try_fold(1, |expected, (&extent, &stride)| {
            (stride == expected || extent == 1).then_some(expected * extent)
        })
        .is_some();
    let is_in_memory =
        tensor.device_type == CPU_DEVICE_TYPE && !tensor.data.is_null() && tensor.type_lanes == 1;
    let data = tensor.data.wrapping_add(tensor.byte_offset as usize);
    (is_in_memory && is_contiguous).then_some(TensorView { data, shape, dtype })
}
