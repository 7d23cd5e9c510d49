//! Addition of a version's weights to a vector, without a float32 copy.

use super::{PublishedModel, PublishedTensor};
use crate::{Error, Result};

impl PublishedModel {
    /// Computes `sums += factor * weights`, with the weights that [`Self::write_weights`] gives.
    ///
    /// # Errors
    ///
    /// Fails unless `sums` has [`Self::value_count`] values.
    pub fn add_weights(&self, factor: f32, mut sums: &mut [f32]) -> Result<()> {
        if sums.len() != self.value_count() {
            return Err(Error::Mismatch(format!("sums must have {} values", self.value_count())));
        }
        for (tensor, &size) in self.tensors.iter().zip(&self.sizes) {
            let sums = sums.split_off_mut(..size).expect("sums holds value_count() values");
            let add = |sum: &mut f32, weight: f32| *sum += factor * weight;
            match tensor {
                PublishedTensor::Exact(values) => {
                    sums.iter_mut().zip(values).for_each(|(sum, &weight)| add(sum, weight))
                }
                PublishedTensor::FixedPoint(fixed_point) => fixed_point.scatter_weights(sums, add),
            }
        }
        Ok(())
    }
}
