//! Checks that no input makes the payload parser panic, and that a payload that passes inspection can be
//! decoded and aggregated.
#![no_main]

use fedge_kernels::dtype::Dtype;
use fedge_kernels::payload::{self, Codec, EncodeOptions, Payload};
use fedge_kernels::rules::{Aggregation, Clip, Preprocessing, Rule};
use fedge_kernels::streaming::StreamingMean;
use fedge_kernels::update::{Form, Schema, Tensor, Update};

/// Returns one zeroed buffer for each tensor of `schema`.
fn allocate_outputs(schema: &Schema) -> Vec<Vec<u8>> {
    schema
        .specs
        .iter()
        .map(|spec| vec![0; spec.shape.iter().product::<usize>() * spec.dtype.size()])
        .collect()
}

fn as_mut_slices(arrays: &mut [Vec<u8>]) -> Vec<&mut [u8]> {
    arrays.iter_mut().map(Vec::as_mut_slice).collect()
}

/// Runs `bytes` through the decoder, the streaming mean and a rule. Returns whether they pass inspection.
fn check_payload(bytes: &[u8]) -> bool {
    let Ok(mut payload) = Payload::parse(bytes) else { return false };
    // A server rejects shapes other than its model's before it decodes anything.
    if payload.update.value_count() > 40_000 {
        return false;
    }
    let schema = payload.update.schema();
    let decoded = payload::decode(&payload.update, &schema, as_mut_slices(&mut allocate_outputs(&schema)));
    let added = StreamingMean::default().add(payload.update.clone(), 3.0);
    if payload.inspect(&schema.specs.iter().map(|spec| spec.shape.to_vec()).collect::<Vec<_>>()).is_err() {
        return false;
    }
    decoded.and(added).unwrap();
    let rule = match bytes.len() % 7 {
        0 => Rule::Mean(None),
        1 => Rule::Median,
        2 => Rule::TrimmedMean { f: 1 },
        3 => Rule::MultiKrum { f: 1, m: None },
        4 => Rule::Bulyan { f: 1 },
        5 => Rule::DecorrelatedMean { f: 1 },
        _ => Rule::GeometricMedian,
    };
    let zeros = allocate_outputs(&schema);
    let tensors = schema
        .specs
        .iter()
        .zip(&zeros)
        .map(|(spec, zeros)| Tensor::in_memory("", &spec.shape, spec.dtype, zeros));
    let updates = [vec![payload.update; 4], vec![Update { form: Form::List, tensors: tensors.collect() }; 3]];
    let preprocessing = Preprocessing {
        clip: bytes.len().is_multiple_of(5).then_some(Clip::Norm(1.0)),
        mix: bytes.len() % 7 / 5,
    };
    let aggregation = Aggregation::new(updates.concat(), rule, preprocessing).unwrap();
    let mut result = allocate_outputs(&aggregation.schema());
    aggregation.run(as_mut_slices(&mut result)).unwrap();
    true
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check_payload(bytes);
    // Reuse the input as values, and corrupt their payload, which reaches deep into the parser.
    let Some((&[selector, offset, flip_mask], values)) = bytes.split_first_chunk() else { return };
    let dtype = Dtype::ALL[usize::from(selector) / 4 % 3];
    let mut values = values[..values.len() / 8 * 8].to_vec();
    values.resize(values.len() + [0, 600, 600, 70_000][usize::from(selector) / 64], 0);
    // The auto codec factorizes only a matrix.
    let len = values.len() / dtype.size();
    let row_count = (1..=24).rev().find(|count| len.is_multiple_of(*count)).unwrap();
    let tensor = Tensor::in_memory("", &[row_count, len / row_count], dtype, &values);
    // The entropy codec produces lists with a small step, and bitmaps with a large one.
    let step = [0.1, 1.0][usize::from(flip_mask) % 2];
    let codec = if offset % 2 == 0 { Codec::Auto } else { Codec::ALL[usize::from(selector) % 4] };
    let options = EncodeOptions { codec, seed: 0, exact_indices: vec![], step, tolerance: 0.7 * step };
    let Ok(parts) = payload::encode(&Update { form: Form::List, tensors: vec![tensor] }, &options) else {
        return;
    };
    let mut payload = parts.concat();
    assert!(check_payload(&payload) || dtype == Dtype::F64);
    let offset = usize::from(offset / 2) % payload.len();
    payload[offset] ^= flip_mask;
    check_payload(&payload);
});
