//! Checks that no input makes the delta parser panic, and that every accepted delta gives a valid model
//! version.
#![no_main]

use std::sync::LazyLock;

use fedge_kernels::published::{PublishedModel, combine};

const TENSOR_SIZES: [usize; 3] = [130, 2, 200];
const ROW_COUNTS: [usize; 3] = [13, 1, 10];
const VALUE_COUNT: usize = 332;

static BASE: LazyLock<PublishedModel> =
    LazyLock::new(|| PublishedModel::from_weights(&[1.0; VALUE_COUNT], &TENSOR_SIZES, &[false; 3]).unwrap());

/// Applies `bytes` as a delta and loads it as a snapshot, and checks the round trips of each resulting
/// version.
fn check_delta(bytes: &[u8]) {
    let _ = combine(&[bytes, bytes], &TENSOR_SIZES);
    let applied = BASE.apply(bytes);
    if let Ok(next) = &applied {
        assert_eq!(BASE.apply(&combine(&[bytes], &TENSOR_SIZES).unwrap()).unwrap().digest(), next.digest());
    }
    for version in [applied, PublishedModel::load(bytes, &TENSOR_SIZES)].into_iter().flatten() {
        let mut weights = [0.0; VALUE_COUNT];
        version.write_weights(&mut weights);
        assert_eq!(
            PublishedModel::load(&version.snapshot(), &TENSOR_SIZES).unwrap().digest(),
            version.digest()
        );
        // This fails unless the weights are finite.
        let (next, delta) = version.advance_to(&weights, 2.0, None).unwrap();
        assert_eq!(version.apply(&delta).unwrap().digest(), next.digest());
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check_delta(bytes);
    // Reuse the input as two models, and as bit flips in the deltas that lead to them.
    let Some((corruptions, values)) = bytes.split_first_chunk::<8>() else { return };
    let mut model: Vec<_> = values.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect();
    model.resize(2 * VALUE_COUNT, 1.5);
    let Ok((middle, first_delta)) = BASE.advance_to(&model[..VALUE_COUNT], 2.0, None) else { return };
    let Ok((last, second_delta)) = middle.advance_to(&model[VALUE_COUNT..], 2.0, None) else { return };
    let combined = combine(&[&first_delta, &second_delta], &TENSOR_SIZES).unwrap();
    assert_eq!(BASE.apply(&combined).unwrap().digest(), last.digest());
    let (first, snapshot) = PublishedModel::approximate_weights(
        &model[..VALUE_COUNT],
        &TENSOR_SIZES,
        &ROW_COUNTS,
        &[false; 3],
        &[],
        0.0,
    )
    .unwrap();
    let tolerance = f64::from(corruptions[0]) / 256.0;
    let (second, approximate_delta) = first.approach(&model[VALUE_COUNT..], &ROW_COUNTS, tolerance).unwrap();
    let chain = combine(&[&snapshot, &approximate_delta], &TENSOR_SIZES).unwrap();
    assert_eq!(PublishedModel::load(&chain, &TENSOR_SIZES).unwrap().digest(), second.digest());
    let from_base = BASE.approach(&model[..VALUE_COUNT], &ROW_COUNTS, tolerance).unwrap().1;
    for mut bytes in [first_delta, combined, last.snapshot(), chain, from_base] {
        for &[offset, flip_mask] in corruptions.as_chunks().0 {
            let offset = usize::from(offset) % bytes.len();
            bytes[offset] ^= flip_mask;
        }
        check_delta(&bytes);
    }
});
