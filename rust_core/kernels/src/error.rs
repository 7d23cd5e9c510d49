//! The error type for invalid updates, payloads and arguments.

pub type Result<T> = std::result::Result<T, Error>;

/// The reason why a kernel rejected its input. The bindings raise each one as a `ValueError`.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// The magic bytes are not those of the named format.
    #[error("the bytes are not a fedge {0}")]
    WrongMagic(&'static str),
    #[error("format version {0} is unknown to this fedge: install the same release on both sides")]
    UnsupportedVersion(u8),
    #[error("the data is truncated")]
    Truncated,
    #[error("the data is corrupted: {0}")]
    Corrupted(&'static str),
    #[error("the size is too large: the limit is {limit} {what}")]
    TooLarge { what: &'static str, limit: usize },
    #[error("a value is not finite: it is NaN or infinity, or too large for its type")]
    NotFinite,
    #[error("a sum overflows float64: scale the values or the weights down")]
    Overflow,
    #[error("there are no updates to aggregate")]
    NoUpdates,
    #[error("the delta starts from another version of the model")]
    BaseMismatch,
    /// The form, shapes or types of the tensors differ from the expected ones.
    #[error("{0}")]
    Mismatch(String),
    #[error("{0}")]
    InvalidArgument(String),
    /// An error in the update at the given index.
    #[error("update {0}: {1}")]
    InUpdate(usize, Box<Error>),
}

impl Error {
    /// Wraps this error with the `index` of the update that caused it.
    pub fn in_update(self, index: usize) -> Self {
        Self::InUpdate(index, Box::new(self))
    }
}
