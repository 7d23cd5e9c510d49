//! Pairwise key agreement (X25519) and Shamir secret sharing.

use vsss_rs::Gf256;
use x25519_dalek::{PublicKey, StaticSecret};

use crate::crypto::{Key, derive_key};
use crate::{Error, Result};

/// Returns the X25519 public key that belongs to `secret`.
pub fn public_key(secret: &Key) -> Key {
    PublicKey::from(&StaticSecret::from(*secret)).to_bytes()
}

/// Derives the key for `context` that the owners of `secret` and of `public_key` share.
///
/// # Errors
///
/// Fails if `public_key` has low order, since anyone could then compute the shared key.
pub fn derive_shared_key(secret: &Key, public_key: &Key, context: &[u8]) -> Result<Key> {
    let shared_secret = StaticSecret::from(*secret).diffie_hellman(&PublicKey::from(*public_key));
    if !shared_secret.was_contributory() {
        return Err(Error::Corrupted("a public key has low order, so the shared key would not be secret"));
    }
    Ok(derive_key(shared_secret.as_bytes(), context))
}

/// Splits `secret` into `count` shares, any `threshold` of which reconstruct it.
///
/// Share `i` is the byte `i + 1`, followed by one byte for each byte of `secret`. Bytes are shared
/// independently, so concatenated slices of shares are shares of the same slices of the secrets.
///
/// # Errors
///
/// Fails if `threshold` or `count` is out of range, or the operating system's random number generator fails.
pub fn split_secret(secret: &[u8], threshold: usize, count: usize) -> Result<Vec<Vec<u8>>> {
    Gf256::split_bytes(threshold, count, secret, super::new_secure_rng()?).map_err(to_share_error)
}

/// Reconstructs the secret from `shares`.
///
/// # Errors
///
/// Fails if the shares are malformed.
pub fn combine_shares(shares: &[Vec<u8>]) -> Result<Vec<u8>> {
    Gf256::combine_bytes(shares).map_err(to_share_error)
}

fn to_share_error(error: vsss_rs::Error) -> Error {
    Error::InvalidArgument(format!("the secret shares are invalid: {error}"))
}
