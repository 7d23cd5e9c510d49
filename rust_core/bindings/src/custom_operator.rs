//! The onnxruntime custom operator `fedge.Kernel`, which runs a [`fedge_kernels::training::Operator`].
//!
//! onnxruntime loads this library by its path and calls [`RegisterCustomOps`]. A node has any number of
//! float32 inputs and outputs, and its integer attribute `code` selects the computation.

use std::ffi::{CString, c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::OnceLock;

use fedge_kernels::training::{Operator, Tensor, parse_operator};
use ort_sys::{
    ONNXTensorElementDataType, OrtApi, OrtApiBase, OrtCustomOp, OrtCustomOpInputOutputCharacteristic,
    OrtErrorCode, OrtKernelContext, OrtKernelInfo, OrtMemType, OrtSessionOptions, OrtStatusPtr, OrtValue,
};

const API_VERSION: u32 = 17;

type Status<T = ()> = Result<T, OrtStatusPtr>;

struct Kernel {
    api: &'static OrtApi,
    operator: Box<dyn Operator>,
}

/// Calls a function of onnxruntime's API, and returns early with its status if it fails.
macro_rules! call {
    ($api:ident.$function:ident($($argument:expr),*)) => {
        let status = ($api.$function)($($argument),*);
        if !status.0.is_null() {
            return Err(status);
        }
    };
}

/// Defines callbacks that each return a constant.
macro_rules! define_constant_callbacks {
    ($(fn $name:ident($($parameter:ty),*) -> $result:ty = $value:expr;)*) => {
        $(extern "system" fn $name(_: *const OrtCustomOp, $(_: $parameter),*) -> $result { $value })*
    };
}

define_constant_callbacks! {
    fn get_name() -> *const c_char = c"Kernel".as_ptr();
    fn get_provider() -> *const c_char = c"CPUExecutionProvider".as_ptr();
    fn get_type(usize) -> ONNXTensorElementDataType =
        ONNXTensorElementDataType::ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
    fn get_characteristic(usize) -> OrtCustomOpInputOutputCharacteristic =
        OrtCustomOpInputOutputCharacteristic::INPUT_OUTPUT_VARIADIC;
    fn get_memory_type(usize) -> OrtMemType = OrtMemType::OrtMemTypeDefault;
    fn get_type_count() -> usize = 1;
    fn get_one() -> c_int = 1;
}

static CUSTOM_OPERATOR: OrtCustomOp = OrtCustomOp {
    version: API_VERSION,
    CreateKernel: None,
    GetName: Some(get_name),
    GetExecutionProviderType: Some(get_provider),
    GetInputType: Some(get_type),
    GetInputTypeCount: Some(get_type_count),
    GetOutputType: Some(get_type),
    GetOutputTypeCount: Some(get_type_count),
    KernelCompute: None,
    KernelDestroy: Some(destroy_kernel),
    GetInputCharacteristic: Some(get_characteristic),
    GetOutputCharacteristic: Some(get_characteristic),
    GetInputMemoryType: Some(get_memory_type),
    GetVariadicInputMinArity: Some(get_one),
    GetVariadicInputHomogeneity: Some(get_one),
    GetVariadicOutputMinArity: Some(get_one),
    GetVariadicOutputHomogeneity: Some(get_one),
    CreateKernelV2: Some(create_kernel),
    KernelComputeV2: Some(run_kernel),
    InferOutputShapeFn: None,
    GetStartVersion: None,
    GetEndVersion: None,
};

/// Adds the operator to the session `options`. onnxruntime requires this name.
///
/// # Safety
///
/// Only onnxruntime, at version 1.17 or later, may call this function.
#[unsafe(no_mangle)]
pub unsafe extern "system" fn RegisterCustomOps(
    options: *mut OrtSessionOptions,
    api_base: *const OrtApiBase,
) -> OrtStatusPtr {
    /// The address of the domain. It must outlive every session, so it is created once and never released.
    static DOMAIN: OnceLock<usize> = OnceLock::new();
    // SAFETY: onnxruntime passes valid pointers, and its function table is static.
    unsafe {
        let api = &*((*api_base).GetApi)(API_VERSION);
        report_status(api, || {
            if DOMAIN.get().is_none() {
                let mut domain = ptr::null_mut();
                call!(api.CreateCustomOpDomain(c"fedge".as_ptr(), &mut domain));
                call!(api.CustomOpDomain_Add(domain, &CUSTOM_OPERATOR));
                DOMAIN.get_or_init(|| domain as usize);
            }
            call!(api.AddCustomOpDomain(options, *DOMAIN.wait() as *mut _));
            Ok(())
        })
    }
}

fn create_status(api: &OrtApi, message: impl ToString) -> OrtStatusPtr {
    let message = CString::new(message.to_string()).unwrap_or_default();
    // SAFETY: the message is a valid C string, which onnxruntime copies.
    unsafe { (api.CreateStatus)(OrtErrorCode::ORT_INVALID_ARGUMENT, message.as_ptr()) }
}

/// Runs `body`, and returns its error or its panic as a status. A null status means success.
fn report_status(api: &OrtApi, body: impl FnOnce() -> Status) -> OrtStatusPtr {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(result) => result.err().unwrap_or_default(),
        Err(_) => create_status(api, "a kernel panicked"),
    }
}

unsafe extern "system" fn create_kernel(
    _: *const OrtCustomOp,
    api: *const OrtApi,
    info: *const OrtKernelInfo,
    kernel: *mut *mut c_void,
) -> OrtStatusPtr {
    // SAFETY: onnxruntime passes valid pointers, and `code` has the length that the first call reports.
    unsafe {
        let api = &*api;
        report_status(api, || {
            let mut len = 0;
            call!(api.KernelInfoGetAttributeArray_int64(info, c"code".as_ptr(), ptr::null_mut(), &mut len));
            let mut code = vec![0; len];
            call!(api.KernelInfoGetAttributeArray_int64(info, c"code".as_ptr(), code.as_mut_ptr(), &mut len));
            let operator = parse_operator(&code).map_err(|error| create_status(api, error))?;
            *kernel = Box::into_raw(Box::new(Kernel { api, operator })).cast();
            Ok(())
        })
    }
}

unsafe extern "system" fn destroy_kernel(kernel: *mut c_void) {
    // SAFETY: the pointer is from `create_kernel`, and onnxruntime destroys each kernel once.
    drop(unsafe { Box::from_raw(kernel.cast::<Kernel>()) });
}

unsafe extern "system" fn run_kernel(kernel: *mut c_void, context: *mut OrtKernelContext) -> OrtStatusPtr {
    // SAFETY: `kernel` is from `create_kernel`. onnxruntime has checked that all tensors are float32, and
    // keeps them alive during the call. An output overlaps no other tensor, and is written before it is read.
    unsafe {
        let Kernel { api, operator } = &*kernel.cast::<Kernel>();
        report_status(api, || {
            let mut input_count = 0;
            call!(api.KernelContext_GetInputCount(context, &mut input_count));
            let mut tensors = Vec::with_capacity(input_count);
            // Any further inputs only constrain the order of execution.
            for index in 0..input_count.min(operator.count_inputs()) {
                let mut value = ptr::null();
                call!(api.KernelContext_GetInput(context, index, &mut value));
                let shape = read_shape(api, value)?;
                tensors.push((get_data(api, value, &shape)?, shape));
            }
            let inputs: Vec<_> = tensors
                .iter()
                .map(|((data, len), shape)| Tensor { shape, values: slice::from_raw_parts(*data, *len) })
                .collect();
            let shapes =
                operator.compute_output_shapes(&inputs).map_err(|error| create_status(api, error))?;
            let mut outputs = Vec::with_capacity(shapes.len());
            for (index, shape) in shapes.iter().enumerate() {
                let sizes: Vec<_> = shape.iter().map(|&size| size as i64).collect();
                let mut value = ptr::null_mut();
                call!(api.KernelContext_GetOutput(context, index, sizes.as_ptr(), sizes.len(), &mut value));
                let (data, len) = get_data(api, value, shape)?;
                outputs.push(slice::from_raw_parts_mut(data, len));
            }
            operator.run(&inputs, outputs).map_err(|error| create_status(api, error))
        })
    }
}

/// Returns the shape of `value`, which must be null or a valid tensor.
unsafe fn read_shape(api: &OrtApi, value: *const OrtValue) -> Status<Vec<usize>> {
    if value.is_null() {
        return Err(create_status(api, "a kernel has an omitted input"));
    }
    // SAFETY: `sizes` has the length that onnxruntime reports.
    unsafe {
        let (mut info, mut rank) = (ptr::null_mut(), 0);
        call!(api.GetTensorTypeAndShape(value, &mut info));
        call!(api.GetDimensionsCount(info, &mut rank));
        let mut sizes = vec![0; rank];
        call!(api.GetDimensions(info, sizes.as_mut_ptr(), rank));
        (api.ReleaseTensorTypeAndShapeInfo)(info);
        Ok(sizes.into_iter().map(|size| size as usize).collect())
    }
}

/// Returns the address and the number of the elements of `value`, which must be null or a tensor of `shape`.
unsafe fn get_data(api: &OrtApi, value: *const OrtValue, shape: &[usize]) -> Status<(*mut f32, usize)> {
    if value.is_null() {
        return Err(create_status(api, "a kernel has an omitted output"));
    }
    let mut data = ptr::null_mut();
    // SAFETY: the function does not modify the tensor.
    unsafe {
        call!(api.GetTensorMutableData(value.cast_mut(), &mut data));
    }
    // An empty tensor has a null address, which a slice must not have.
    Ok((NonNull::new(data.cast()).unwrap_or(NonNull::dangling()).as_ptr(), shape.iter().product()))
}
