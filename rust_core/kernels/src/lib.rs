//! The per-parameter and per-byte computations of fedge, with no dependency on Python.
//!
//! Updates are encoded by [`payload`] and aggregated by [`rules`] or [`streaming`]. [`published`] encodes the
//! model that devices download. [`crypto`] and [`privacy`] protect messages and updates.
//! [`training`] speeds up the gradient graph on a device, and [`table`] the reading of its data.
#![deny(unsafe_code)]

#[cfg(target_endian = "big")]
compile_error!("arrays are read in place as little-endian bytes");

mod approximation;
pub mod bandwidth;
pub mod byte_planes;
mod codec;
pub mod crypto;
pub mod dtype;
mod error;
mod layout;
pub mod linalg;
mod mixing;
mod pair_matrix;
mod pairwise;
pub mod parallel;
mod parity;
pub mod payload;
pub mod payload_sum;
pub mod privacy;
pub mod published;
mod radix_select;
pub mod rules;
mod segment;
pub mod simd;
mod sorting_network;
pub mod streaming;
pub mod table;
pub mod training;
pub mod update;
mod update_matrix;

pub use error::{Error, Result};
