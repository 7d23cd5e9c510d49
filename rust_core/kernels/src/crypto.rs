//! Digests, authenticated encryption (sealing) and signatures, composed from library primitives.
//!
//! HPKE (RFC 9180) encrypts a device's first message and exports the key that the two sides then share. Later
//! messages use XChaCha20-Poly1305, whose nonces are long enough to be random, so neither side has to store a
//! counter. Ed25519 signs the messages that have many receivers.
#![forbid(unsafe_code)]

use chacha20poly1305::XChaCha20Poly1305;
use chacha20poly1305::aead::inout::InOutBuf;
use chacha20poly1305::aead::{AeadInOut, KeyInit};
use ed25519_dalek::{Signature, Signer, SigningKey, VerifyingKey};
use hpke::aead::ChaCha20Poly1305;
use hpke::kdf::HkdfSha256;
use hpke::kem::X25519HkdfSha256 as X25519;
use hpke::{Deserializable, Kem, OpModeR, OpModeS, Serializable};

/// A 256-bit key, secret or digest.
pub type Key = [u8; 32];

const NONCE_BYTES: usize = 24;
const TAG_BYTES: usize = 16;
/// The number of bytes that [`seal`] adds to a message.
pub const OVERHEAD_BYTES: usize = NONCE_BYTES + TAG_BYTES;
const SHARED_KEY_LABEL: &[u8] = b"fedge shared key";

/// The reason why a message could not be sealed, opened or verified.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum CryptoError {
    #[error("the message is truncated, altered, or sealed with another key")]
    NotAuthentic,
    #[error("the public key is not valid")]
    InvalidPublicKey,
    #[error("the operating system's random number generator failed")]
    RngFailure,
}

/// Returns the BLAKE3 hash of `data`.
pub fn compute_digest(data: &[u8]) -> Key {
    blake3::hash(data).into()
}

/// Derives an independent key for each `purpose` from `secret`, so that only one secret has to be stored.
pub fn derive_key(secret: &Key, purpose: &[u8]) -> Key {
    blake3::keyed_hash(secret, purpose).into()
}

/// Returns the HPKE public key that belongs to `secret`.
pub fn sealing_public_key(secret: &Key) -> Key {
    X25519::derive_keypair(secret).1.to_bytes().into()
}

/// Encrypts `message` to `public_key`. Returns the sealed bytes and the shared key, which
/// [`open_with_secret_key`] also returns.
///
/// # Errors
///
/// Returns [`CryptoError::InvalidPublicKey`] if `public_key` is not valid.
pub fn seal_to_public_key(
    public_key: &Key,
    context: &[u8],
    message: &[u8],
) -> Result<(Vec<u8>, Key), CryptoError> {
    let run_hpke = || -> Result<_, hpke::HpkeError> {
        let public_key = <X25519 as Kem>::PublicKey::from_bytes(public_key)?;
        let (encapsulated, mut sender) =
            hpke::setup_sender::<ChaCha20Poly1305, HkdfSha256, X25519>(&OpModeS::Base, &public_key, context)?;
        let mut shared_key = Key::default();
        sender.export(SHARED_KEY_LABEL, &mut shared_key)?;
        Ok(([&encapsulated.to_bytes()[..], &sender.seal(message, b"")?].concat(), shared_key))
    };
    run_hpke().map_err(|_| CryptoError::InvalidPublicKey)
}

/// Decrypts the output of [`seal_to_public_key`]. Returns the message and the shared key.
///
/// # Errors
///
/// Returns [`CryptoError::NotAuthentic`] if `sealed` was altered, or sealed with another key or `context`.
pub fn open_with_secret_key(
    secret: &Key,
    context: &[u8],
    sealed: &[u8],
) -> Result<(Vec<u8>, Key), CryptoError> {
    let (encapsulated, ciphertext) = sealed.split_first_chunk::<32>().ok_or(CryptoError::NotAuthentic)?;
    let run_hpke = || -> Result<_, hpke::HpkeError> {
        let mut receiver = hpke::setup_receiver::<ChaCha20Poly1305, HkdfSha256, X25519>(
            &OpModeR::Base,
            &X25519::derive_keypair(secret).0,
            &<X25519 as Kem>::EncappedKey::from_bytes(encapsulated)?,
            context,
        )?;
        let mut shared_key = Key::default();
        receiver.export(SHARED_KEY_LABEL, &mut shared_key)?;
        Ok((receiver.open(ciphertext, b"")?, shared_key))
    };
    run_hpke().map_err(|_| CryptoError::NotAuthentic)
}

/// Encrypts `message` and writes the nonce, the ciphertext and the tag to `sealed`. The tag also
/// authenticates `context`.
///
/// # Errors
///
/// Fails if `sealed` is not [`OVERHEAD_BYTES`] longer than `message`, or if no random nonce is available.
pub fn seal(key: &Key, context: &[u8], message: &[u8], sealed: &mut [u8]) -> Result<(), CryptoError> {
    let (nonce, rest) = sealed.split_first_chunk_mut::<NONCE_BYTES>().ok_or(CryptoError::NotAuthentic)?;
    let (ciphertext, tag) = rest.split_last_chunk_mut::<TAG_BYTES>().ok_or(CryptoError::NotAuthentic)?;
    getrandom::fill(nonce).map_err(|_| CryptoError::RngFailure)?;
    let buffer = InOutBuf::new(message, ciphertext).map_err(|_| CryptoError::NotAuthentic)?;
    *tag = XChaCha20Poly1305::new(key.into())
        .encrypt_inout_detached(&(*nonce).into(), context, buffer)
        .map_err(|_| CryptoError::NotAuthentic)?
        .into();
    Ok(())
}

/// Decrypts the output of [`seal`] into `message`, which must be [`OVERHEAD_BYTES`] shorter than `sealed`.
///
/// # Errors
///
/// Returns [`CryptoError::NotAuthentic`] if `sealed` was altered, or sealed with another `key` or `context`.
pub fn open(key: &Key, context: &[u8], sealed: &[u8], message: &mut [u8]) -> Result<(), CryptoError> {
    let (nonce, rest) = sealed.split_first_chunk::<NONCE_BYTES>().ok_or(CryptoError::NotAuthentic)?;
    let (ciphertext, tag) = rest.split_last_chunk::<TAG_BYTES>().ok_or(CryptoError::NotAuthentic)?;
    let buffer = InOutBuf::new(ciphertext, message).map_err(|_| CryptoError::NotAuthentic)?;
    XChaCha20Poly1305::new(key.into())
        .decrypt_inout_detached(nonce.into(), context, buffer, tag.into())
        .map_err(|_| CryptoError::NotAuthentic)
}

/// Returns the Ed25519 public key that belongs to `secret`.
pub fn signing_public_key(secret: &Key) -> Key {
    SigningKey::from_bytes(secret).verifying_key().to_bytes()
}

/// Returns the signature of `message`, followed by `message`.
pub fn sign(secret: &Key, message: &[u8]) -> Vec<u8> {
    [&SigningKey::from_bytes(secret).sign(message).to_bytes()[..], message].concat()
}

/// Verifies the output of [`sign`] and returns the message in it.
///
/// # Errors
///
/// Fails if `public_key` is not valid or the signature does not match.
pub fn verify<'a>(public_key: &Key, signed: &'a [u8]) -> Result<&'a [u8], CryptoError> {
    let (signature, message) = signed.split_first_chunk().ok_or(CryptoError::NotAuthentic)?;
    VerifyingKey::from_bytes(public_key)
        .map_err(|_| CryptoError::InvalidPublicKey)?
        .verify_strict(message, &Signature::from_bytes(signature))
        .map_err(|_| CryptoError::NotAuthentic)?;
    Ok(message)
}
