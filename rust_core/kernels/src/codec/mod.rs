//! The encodings of a single segment, from which payloads and model deltas are built.
#![forbid(unsafe_code)]

mod bitmap_codes;
pub mod block_quantization;
mod code_table;
pub mod context_model;
pub mod entropy;
mod error_distributions;
mod huffman;
mod range_coder;
pub mod rounding;
pub mod sparse_integers;
mod table_model;
mod tans;
pub mod vectors;
pub mod wire;
