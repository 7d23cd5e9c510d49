//! The per-parameter computations of secure aggregation and differential privacy, built on library
//! primitives.
#![forbid(unsafe_code)]

pub mod keys;
pub mod masks;
pub mod noise;
pub mod rotation;
pub mod sketch;

use chacha20::ChaCha20Rng;
use chacha20::rand_core::SeedableRng;

use crate::{Error, Result};

/// Returns a cryptographically secure generator, seeded by the operating system.
fn new_secure_rng() -> Result<ChaCha20Rng> {
    let mut key = [0; 32];
    getrandom::fill(&mut key).map_err(|error| {
        Error::InvalidArgument(format!("the operating system's random number generator failed: {error}"))
    })?;
    Ok(ChaCha20Rng::from_seed(key))
}
