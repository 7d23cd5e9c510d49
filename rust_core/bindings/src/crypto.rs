//! Bindings for digests, authenticated encryption and signatures.

use fedge_kernels::crypto::{self, Key};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::errors::to_py_error;

/// For a smaller message, reacquiring the GIL from a busy thread takes longer than the computation.
const MIN_DETACH_BYTES: usize = 1 << 15;

/// Runs `compute`, and releases the GIL meanwhile if `data` is large.
fn detach_if_large<T: Send>(py: Python<'_>, data: &[u8], compute: impl FnOnce() -> T + Send) -> T {
    if data.len() < MIN_DETACH_BYTES { compute() } else { py.detach(compute) }
}

/// Return the 32-byte BLAKE3 hash of `data`.
#[pyfunction]
fn compute_digest(py: Python<'_>, data: &[u8]) -> Key {
    detach_if_large(py, data, || crypto::compute_digest(data))
}

/// Derive an independent 32-byte key for `purpose` from `secret`.
#[pyfunction]
fn derive_key(secret: Key, purpose: &[u8]) -> Key {
    crypto::derive_key(&secret, purpose)
}

/// Return the public key of `secret` for `seal_to_public_key`.
#[pyfunction]
fn get_sealing_public_key(secret: Key) -> Key {
    crypto::sealing_public_key(&secret)
}

/// Encrypt `message` to the key `public`, and return the sealed bytes and a new shared key.
#[pyfunction]
fn seal_to_public_key(public: Key, context: &[u8], message: &[u8]) -> PyResult<(Vec<u8>, Key)> {
    crypto::seal_to_public_key(&public, context, message).map_err(to_py_error)
}

/// Decrypt the output of `seal_to_public_key`, and return the message and the shared key. Raise ValueError if
/// `sealed` is not authentic.
#[pyfunction]
fn open_with_secret_key(secret: Key, context: &[u8], sealed: &[u8]) -> PyResult<(Vec<u8>, Key)> {
    crypto::open_with_secret_key(&secret, context, sealed).map_err(to_py_error)
}

/// Encrypt `message` with `key`, and authenticate it together with `context`.
#[pyfunction(name = "seal")]
fn seal_message<'py>(
    py: Python<'py>,
    key: Key,
    context: &[u8],
    message: &[u8],
) -> PyResult<Bound<'py, PyBytes>> {
    PyBytes::new_with(py, message.len() + crypto::OVERHEAD_BYTES, |sealed| {
        detach_if_large(py, message, || crypto::seal(&key, context, message, sealed)).map_err(to_py_error)
    })
}

/// Decrypt the output of `seal`. Raise ValueError if `sealed` is not authentic.
#[pyfunction]
fn unseal<'py>(py: Python<'py>, key: Key, context: &[u8], sealed: &[u8]) -> PyResult<Bound<'py, PyBytes>> {
    PyBytes::new_with(py, sealed.len().saturating_sub(crypto::OVERHEAD_BYTES), |message| {
        detach_if_large(py, sealed, || crypto::open(&key, context, sealed, message)).map_err(to_py_error)
    })
}

/// Return the public key of `secret` for `verify`.
#[pyfunction]
fn get_signing_public_key(secret: Key) -> Key {
    crypto::signing_public_key(&secret)
}

/// Return the signature of `message`, followed by `message`.
#[pyfunction]
fn sign(secret: Key, message: &[u8]) -> Vec<u8> {
    crypto::sign(&secret, message)
}

/// Return the message in `signed`. Raise ValueError unless its signature matches the key `public`.
#[pyfunction]
fn verify(public: Key, signed: &[u8]) -> PyResult<&[u8]> {
    crypto::verify(&public, signed).map_err(to_py_error)
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(compute_digest, module)?)?;
    module.add_function(wrap_pyfunction!(derive_key, module)?)?;
    module.add_function(wrap_pyfunction!(get_sealing_public_key, module)?)?;
    module.add_function(wrap_pyfunction!(seal_to_public_key, module)?)?;
    module.add_function(wrap_pyfunction!(open_with_secret_key, module)?)?;
    module.add_function(wrap_pyfunction!(seal_message, module)?)?;
    module.add_function(wrap_pyfunction!(unseal, module)?)?;
    module.add_function(wrap_pyfunction!(get_signing_public_key, module)?)?;
    module.add_function(wrap_pyfunction!(sign, module)?)?;
    module.add_function(wrap_pyfunction!(verify, module)?)
}
