//! Addition of a payload to a vector, without a decoded copy.

use crate::layout::SEGMENT_LEN;
use crate::update::Update;
use crate::{Error, Result, parallel};

/// Computes `sums += factor * update`, where `sums` holds the concatenated tensors.
///
/// # Errors
///
/// Fails if `sums` has another length than `update`, or if a segment is corrupted. `sums` may then have
/// changed.
pub fn add_decoded(update: &Update, factor: f32, mut sums: &mut [f32]) -> Result<()> {
    if sums.len() != update.value_count() {
        return Err(Error::Mismatch(format!("sums must have {} values", update.value_count())));
    }
    for tensor in &update.tensors {
        let sums = sums.split_off_mut(..tensor.len).expect("sums holds value_count() values");
        let jobs = sums.chunks_mut(SEGMENT_LEN).enumerate().collect();
        parallel::map_with(tensor.len, jobs, |values: &mut Vec<f32>, (index, sums)| {
            values.resize(sums.len(), 0.0);
            tensor.open(index)?.read(0, values);
            sums.iter_mut().zip(&*values).for_each(|(sum, value)| *sum += factor * value);
            Ok(())
        })?;
    }
    Ok(())
}
