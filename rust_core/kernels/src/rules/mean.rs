//! The weighted mean.

use super::weighted_sum::{self, Group};
use crate::dtype::Dtype;
use crate::layout::{BATCH_LEN, MAX_GROUP_LEN};
use crate::parity::Parity;
use crate::segment::{Segment, add_scaled};
use crate::simd::{aligned_slice, prefetch, vectorized};
use crate::update::OutputSegment;
use crate::update_matrix::UpdateMatrix;
use crate::{Error, Result, parallel, payload};

/// The rows to sum, and the weight of each.
#[derive(Clone, Copy)]
struct Terms<'a> {
    row_indices: &'a [usize],
    weights: &'a [f64],
}

/// Scales `weights` to sum to one. Fails unless there are `n` of them, all finite and non-negative, and not
/// all zero.
pub fn normalize_weights(weights: &[f64], n: usize) -> Result<Vec<f64>> {
    if weights.len() != n {
        return Err(Error::InvalidArgument(format!("there are {n} updates, but {} weights", weights.len())));
    }
    if let Some(invalid) = weights.iter().find(|weight| !(weight.is_finite() && **weight >= 0.0)) {
        return Err(Error::InvalidArgument(format!(
            "weights must be finite and not negative, but one is {invalid}"
        )));
    }
    let max_weight = weights.iter().copied().fold(0.0, f64::max);
    if max_weight == 0.0 {
        return Err(Error::InvalidArgument("the weights are all zero".into()));
    }
    let total: f64 = weights.iter().map(|weight| weight / max_weight).sum();
    Ok(weights.iter().map(|weight| weight / max_weight / total).collect())
}

/// Writes the mean of `rows` with the normalized `weights` to `outputs`. Rows of zero weight are read too, so
/// that every row is validated.
pub fn write_mean(rows: &UpdateMatrix, weights: &[f64], outputs: Vec<&mut [u8]>) -> Result<()> {
    write_sum(
        rows,
        Terms { row_indices: &rows.row_indices(), weights: &rows.resolve_weights(weights) },
        outputs,
    )
}

/// Like [`write_mean`], but skips the rows of zero weight, which the caller must have validated.
pub fn write_mean_of_validated(rows: &UpdateMatrix, weights: &[f64], outputs: Vec<&mut [u8]>) -> Result<()> {
    let (row_indices, weights): (Vec<_>, Vec<_>) =
        rows.resolve_weights(weights).into_iter().enumerate().filter(|term| term.1 > 0.0).unzip();
    match (&row_indices[..], &weights[..]) {
        (&[row], [1.0]) => payload::decode(&rows.get_update(row), &rows.schema, outputs)
            .map_err(|error| error.in_update(row)),
        (row_indices, weights) => write_sum(rows, Terms { row_indices, weights }, outputs),
    }
}

/// Writes the weighted sum of the rows in `terms` to `outputs`.
fn write_sum(rows: &UpdateMatrix, terms: Terms, outputs: Vec<&mut [u8]>) -> Result<()> {
    let output_segments = rows.schema.split_outputs(outputs);
    let term_count = terms.weights.len();
    let workload = term_count * rows.column_count();
    // Many short rows give too few segments to distribute among threads, so the rows are also partitioned.
    let partition_count = (16 / output_segments.len().max(1)).min(term_count / 64);
    let finite = if partition_count > 1 {
        let partition_len = term_count.div_ceil(partition_count).next_multiple_of(MAX_GROUP_LEN);
        let partitions = terms.row_indices.chunks(partition_len).zip(terms.weights.chunks(partition_len));
        let jobs =
            output_segments.iter().flat_map(|output| partitions.clone().map(move |terms| (output, terms)));
        let mut parts = parallel::map(workload, jobs, |(output, (row_indices, weights))| {
            let mut sums = vec![0.0; output.len()];
            add_rows(rows, output, Terms { row_indices, weights }, &mut sums).map(|()| sums)
        })?;
        let finish = |(output, parts): (OutputSegment, &mut [Vec<f64>])| {
            let (sums, rest) = parts.split_first_mut().expect("there are several partitions");
            rest.iter().for_each(|part| add_scaled(1.0, part, sums));
            store_sums(sums, output.dtype, output.bytes)
        };
        output_segments.into_iter().zip(parts.chunks_mut(partitions.len())).map(finish).collect()
    } else {
        parallel::map_batched(
            workload,
            output_segments,
            rows.span_width(),
            OutputSegment::len,
            |buffer, output| write_segment(rows, output, terms, buffer),
        )?
    };
    if finite.contains(&false) { Err(rows.diagnose_non_finite()) } else { Ok(()) }
}

/// Writes `sums` to `out` as `dtype`, and returns whether all are finite.
fn store_sums(sums: &[f64], dtype: Dtype, out: &mut [u8]) -> bool {
    dtype.write(sums, out);
    vectorized!(_ => sums.iter().fold(true, |finite, sum| finite & sum.is_finite()))
}

/// Writes one segment of the weighted sum, and returns whether it is finite.
fn write_segment(
    rows: &UpdateMatrix,
    output: OutputSegment,
    terms: Terms,
    buffer: &mut Vec<u8>,
) -> Result<bool> {
    if terms.weights.len() > MAX_GROUP_LEN {
        let sums = aligned_slice(buffer, output.len());
        sums.fill(0.0);
        add_rows(rows, &output, terms, sums)?;
        return Ok(store_sums(sums, output.dtype, output.bytes));
    }
    // With a single group, each batch of sums is final at once, so it never leaves the L1 cache.
    let mut finite = true;
    let value_size = output.dtype.size();
    for_each_group(rows, (output.tensor_index, output.segment_index), terms, |weights, segments, parity| {
        let group = weights.iter().copied().zip(segments);
        if output.dtype == Dtype::F32
            && let Some(is_finite) = weighted_sum::write_floats(group.clone(), output.bytes, parity)
        {
            finite = is_finite;
            return;
        }
        for (batch, out) in output.bytes.chunks_mut(BATCH_LEN * value_size).enumerate() {
            prefetch(out);
            let sums = aligned_slice(buffer, out.len() / value_size);
            sums.fill(0.0);
            weighted_sum::add_group(group.clone(), batch * BATCH_LEN, sums, None);
            finite &= store_sums(sums, output.dtype, out);
        }
    })?;
    Ok(finite)
}

/// Adds the weighted rows in `terms` to `sums`, for the segment of `output`.
fn add_rows(rows: &UpdateMatrix, output: &OutputSegment, terms: Terms, sums: &mut [f64]) -> Result<()> {
    for_each_group(rows, (output.tensor_index, output.segment_index), terms, |weights, segments, parity| {
        weighted_sum::add_group(weights.iter().copied().zip(segments), 0, sums, parity);
    })
}

/// Calls `read(weights, segments, parity)` for each group of rows in `terms`, and verifies the segments.
fn for_each_group(
    rows: &UpdateMatrix,
    (tensor_index, segment_index): (usize, usize),
    terms: Terms,
    mut read: impl FnMut(&[f64], &[Segment], Option<&mut Parity>),
) -> Result<()> {
    let mut upcoming_groups = terms.row_indices.chunks(MAX_GROUP_LEN);
    let mut prefetch_group = || {
        for &row in upcoming_groups.next().unwrap_or_default() {
            let (tensor, bytes) = rows.get_tensor(row, tensor_index);
            tensor.prefetch(bytes, segment_index);
        }
    };
    prefetch_group();
    rows.check_segments(terms.row_indices, (tensor_index, segment_index), |positions, parity| {
        prefetch_group();
        let mut segments = Group::new();
        for &row in &terms.row_indices[positions.clone()] {
            segments.push(rows.open_segment(row, tensor_index, segment_index)?);
        }
        read(&terms.weights[positions], &segments, parity);
        Ok(())
    })
}
