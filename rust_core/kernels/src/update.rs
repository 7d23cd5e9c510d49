//! The kernels' view of an update: borrowed tensors, stored either in arrays or in a payload.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use smallvec::SmallVec;

use crate::approximation::Approximation;
use crate::codec::block_quantization::BitWidth;
use crate::dtype::Dtype;
use crate::layout::SEGMENT_LEN;
use crate::{Error, Result};

/// Tensors with at most this many values are never quantized, since that would save less than a message's
/// overhead.
pub const MAX_UNQUANTIZED_LEN: usize = 128;

pub type Shape = SmallVec<[usize; 4]>;

/// The Python container that holds an update's tensors. The discriminant is the form's code in a payload.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    Array,
    List,
    Dict,
}

impl Form {
    pub(crate) const ALL: [Self; 3] = [Self::Array, Self::List, Self::Dict];

    fn description(self) -> &'static str {
        ["one array", "a list of arrays", "a dict of arrays"][self as usize]
    }
}

/// The encoding of a tensor's bytes. In all but `Memory` and `Approximate`, each segment ends with a
/// checksum.
#[derive(Clone, Debug)]
pub(crate) enum Coding {
    Memory,
    Exact,
    Blocks(BitWidth),
    /// Segment `i` occupies the bytes `bounds[i]..bounds[i + 1]`.
    Entropy {
        step: f32,
        bounds: Box<[usize]>,
    },
    /// The bytes encode the whole tensor, and the header's checksum covers them. They are decoded on first
    /// use.
    Approximate(Arc<OnceLock<Approximation>>),
}

/// A tensor whose bytes are borrowed from an array or a payload.
#[derive(Clone, Debug)]
pub struct Tensor<'a> {
    /// The tensor's key. It is empty unless the update is a dict.
    pub name: &'a str,
    pub shape: Shape,
    pub dtype: Dtype,
    pub(crate) len: usize,
    pub(crate) coding: Coding,
    pub(crate) bytes: &'a [u8],
}

impl<'a> Tensor<'a> {
    /// Creates a tensor that borrows `bytes`, the values of a C-contiguous array.
    ///
    /// # Panics
    ///
    /// Panics if the length of `bytes` does not match `shape` and `dtype`.
    pub fn in_memory(name: &'a str, shape: &[usize], dtype: Dtype, bytes: &'a [u8]) -> Self {
        let len = shape.iter().product();
        assert_eq!(len * dtype.size(), bytes.len());
        Self { name, shape: Shape::from_slice(shape), dtype, len, coding: Coding::Memory, bytes }
    }

    /// Returns the decoded approximation, if the tensor is stored as one. Fails if it is corrupted.
    pub(crate) fn decode_approximation(&self) -> Result<Option<&Approximation>> {
        let Coding::Approximate(cache) = &self.coding else { return Ok(None) };
        if cache.get().is_none() {
            let decoded = Approximation::decode(self.bytes, self.len, self.dtype.max_quantized_abs())?;
            cache.get_or_init(|| decoded);
        }
        Ok(cache.get())
    }

    /// Returns the range of segment indices.
    pub(crate) fn segments(&self) -> Range<usize> {
        0..self.len.div_ceil(SEGMENT_LEN)
    }

    /// Returns the number of values in segment `index`.
    pub(crate) fn segment_len(&self, index: usize) -> usize {
        SEGMENT_LEN.min(self.len - index * SEGMENT_LEN)
    }
}

/// One device's update.
#[derive(Clone, Debug)]
pub struct Update<'a> {
    pub form: Form,
    pub tensors: Vec<Tensor<'a>>,
}

impl Update<'_> {
    /// Returns the number of values in all tensors.
    pub fn value_count(&self) -> usize {
        self.tensors.iter().map(|tensor| tensor.len).sum()
    }

    pub fn schema(&self) -> Schema {
        let to_spec = |tensor: &Tensor| TensorSpec {
            name: tensor.name.into(),
            shape: tensor.shape.clone(),
            dtype: tensor.dtype,
        };
        Schema { form: self.form, specs: self.tensors.iter().map(to_spec).collect() }
    }

    /// Given that this update was parsed from `payload`, returns the bytes of each tensor of the payload
    /// `other`, if it has the same header and only fixed-width tensors.
    pub fn locate_tensors<'b>(
        &self,
        payload: &[u8],
        other: &'b [u8],
    ) -> Option<impl ExactSizeIterator<Item = &'b [u8]>> {
        let is_fixed_width = |tensor: &Tensor| matches!(tensor.coding, Coding::Exact | Coding::Blocks(_));
        let sizes = self.tensors.iter().map(|tensor| tensor.bytes.len());
        if other.len() != payload.len() || !self.tensors.iter().all(is_fixed_width) {
            return None;
        }
        let mut body = other.strip_prefix(&payload[..payload.len() - sizes.clone().sum::<usize>()])?;
        Some(sizes.map(move |size| body.split_off(..size).expect("the sizes are equal")))
    }

    /// Returns the tensor index and the segment index of every segment.
    pub(crate) fn segments(&self) -> impl Iterator<Item = (usize, usize)> {
        self.tensors
            .iter()
            .enumerate()
            .flat_map(|(index, tensor)| tensor.segments().map(move |segment| (index, segment)))
    }
}

/// The name, shape and type of a tensor.
#[derive(Clone, Debug, PartialEq)]
pub struct TensorSpec {
    pub name: String,
    pub shape: Shape,
    pub dtype: Dtype,
}

/// The structure of an update: its form, and the name, shape and type of each tensor.
#[derive(Clone, Debug, PartialEq)]
pub struct Schema {
    pub form: Form,
    pub specs: Vec<TensorSpec>,
}

impl Schema {
    /// Checks that `update` has this schema's form and shapes, and sorts a dict's tensors into this schema's
    /// order.
    pub(crate) fn align(&self, update: &mut Update) -> Result<()> {
        let mismatch = |message| Err(Error::Mismatch(message));
        if update.form != self.form {
            return mismatch(format!(
                "expected {}, but got {}",
                self.form.description(),
                update.form.description()
            ));
        }
        let tensors = &mut update.tensors;
        if tensors.len() != self.specs.len() {
            return mismatch(format!("expected {} tensors, but got {}", self.specs.len(), tensors.len()));
        }
        if self.form == Form::Dict
            && tensors.iter().zip(&self.specs).any(|(tensor, spec)| tensor.name != spec.name)
        {
            let indices: HashMap<_, _> =
                self.specs.iter().zip(0..).map(|(spec, index)| (&*spec.name, index)).collect();
            if let Some(unexpected) = tensors.iter().find(|tensor| !indices.contains_key(tensor.name)) {
                return mismatch(format!("unexpected tensor named {:?}", unexpected.name));
            }
            tensors.sort_by_cached_key(|tensor| indices[tensor.name]);
        }
        for (index, (tensor, spec)) in tensors.iter().zip(&self.specs).enumerate() {
            if tensor.shape != spec.shape {
                let label =
                    if self.form == Form::Dict { format!("{:?}", spec.name) } else { index.to_string() };
                let (actual, expected) = (&tensor.shape, &spec.shape);
                return mismatch(format!(
                    "tensor {label} has shape {actual:?}, but should have {expected:?}"
                ));
            }
        }
        Ok(())
    }

    /// Widens the types so that they can also represent the values of `update`, which must be aligned.
    pub(crate) fn promote(&mut self, update: &Update) {
        for (spec, tensor) in self.specs.iter_mut().zip(&update.tensors) {
            spec.dtype = spec.dtype.promote(tensor.dtype);
        }
    }

    /// Returns the schema of an aggregate. Integer tensors alongside float tensors are a model's counters and
    /// stay integers. If there are only integer tensors, they become float64, so that their mean is not
    /// rounded.
    pub(crate) fn into_result_schema(mut self) -> Self {
        if !self.specs.iter().any(|spec| spec.dtype.is_float()) {
            self.specs.iter_mut().for_each(|spec| spec.dtype = Dtype::F64);
        }
        self
    }

    /// Splits `outputs`, the bytes of one array for each tensor, into segments.
    pub(crate) fn split_outputs<'o>(&self, outputs: Vec<&'o mut [u8]>) -> Vec<OutputSegment<'o>> {
        let mut segments = Vec::with_capacity(outputs.len());
        for (tensor_index, (spec, bytes)) in self.specs.iter().zip(outputs).enumerate() {
            let dtype = spec.dtype;
            let chunks = bytes.chunks_mut(SEGMENT_LEN * dtype.size()).enumerate();
            segments.extend(chunks.map(|(segment_index, bytes)| OutputSegment {
                tensor_index,
                segment_index,
                dtype,
                bytes,
            }));
        }
        segments
    }
}

/// The destination for one segment of a result.
pub(crate) struct OutputSegment<'o> {
    pub tensor_index: usize,
    pub segment_index: usize,
    pub dtype: Dtype,
    pub bytes: &'o mut [u8],
}

impl OutputSegment<'_> {
    /// Returns the number of values.
    pub fn len(&self) -> usize {
        self.bytes.len() / self.dtype.size()
    }
}
