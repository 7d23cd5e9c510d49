//! Payloads: updates serialized as bytes. docs/compression.md specifies the format.
#![forbid(unsafe_code)]

mod accumulate;
mod encode;
mod parse;

use std::str::FromStr;

pub use accumulate::add_decoded;
pub use encode::{EncodeOptions, encode, encode_and_subtract};
pub use parse::{Payload, decode};

use crate::Error;

/// A quantization method. The discriminant is the codec's code in a payload.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Codec {
    None,
    Int8,
    Int4,
    Entropy,
    Auto,
}

impl Codec {
    pub const ALL: [Self; 5] = [Self::None, Self::Int8, Self::Int4, Self::Entropy, Self::Auto];

    pub fn name(self) -> &'static str {
        ["none", "int8", "int4", "entropy", "auto"][self as usize]
    }
}

impl FromStr for Codec {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Self::ALL.into_iter().find(|codec| codec.name() == name).ok_or_else(|| {
            Error::InvalidArgument(format!(
                "there is no codec {name:?}: choose auto, entropy, int8, int4 or none"
            ))
        })
    }
}
