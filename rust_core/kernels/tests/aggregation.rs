//! The rules on `int8` payloads against a scalar float64 reference. These tests need no Python, so they also
//! run cross-compiled under qemu.

use fedge_kernels::dtype::Dtype;
use fedge_kernels::payload::{self, Codec, EncodeOptions, Payload};
use fedge_kernels::rules::{Aggregation, Preprocessing, Rule};
use fedge_kernels::simd;
use fedge_kernels::update::{Form, Tensor, Update};

/// Two whole blocks and one partial block.
const BLOCK_LENS: [usize; 3] = [256, 256, 77];
const TENSOR_LEN: usize = BLOCK_LENS[0] + BLOCK_LENS[1] + BLOCK_LENS[2];

/// Calls `test` with the name of each available level, while that level is selected.
fn for_each_level(mut test: impl FnMut(&str)) {
    static SELECTION: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _guard = SELECTION.lock();
    for name in simd::available_levels() {
        simd::set_level(name).unwrap();
        test(name);
    }
}

/// Returns `n` payloads and their values. A quarter of the integers are `min_integer`, and every fifth
/// payload has huge scales.
fn make_payloads(n: usize, min_integer: i8) -> (Vec<Vec<u8>>, Vec<Vec<f64>>) {
    let tensor = Tensor::in_memory("", &[TENSOR_LEN], Dtype::F32, &[0; 4 * TENSOR_LEN]);
    let options =
        EncodeOptions { codec: Codec::Int8, seed: 0, exact_indices: vec![], step: 4.0, tolerance: 0.5 };
    let zeros =
        payload::encode(&Update { form: Form::Array, tensors: vec![tensor] }, &options).unwrap().concat();
    let header = &zeros[..zeros.len() - TENSOR_LEN - 4 * BLOCK_LENS.len() - 4];
    let mut state = 1u64;
    let mut random = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 56) as u8
    };
    let make_payload = |row| {
        let (mut body, mut values) = (Vec::new(), Vec::new());
        for len in BLOCK_LENS {
            let scale = (1.0 + f32::from(random()) / 4096.0) * if row % 5 == 4 { 1e30 } else { 1e-3 };
            body.extend(scale.to_le_bytes());
            for _ in 0..len {
                let integer = if random() < 64 { min_integer } else { (random() as i8).max(min_integer) };
                body.push(integer as u8);
                values.push(f64::from(f32::from(integer) * scale));
            }
        }
        ([header, &body, &crc32fast::hash(&body).to_le_bytes()].concat(), values)
    };
    (0..n).map(make_payload).unzip()
}

/// Returns the result of `rule`, and the indices of the excluded payloads.
fn aggregate(payloads: &[Vec<u8>], rule: Rule) -> fedge_kernels::Result<(Vec<f32>, Vec<usize>)> {
    let updates = payloads.iter().map(|bytes| Payload::parse(bytes).unwrap().update).collect();
    let mut result = vec![0.0; TENSOR_LEN];
    let aggregation = Aggregation::new(updates, rule, Preprocessing::default())?;
    let report = aggregation.run(vec![bytemuck::cast_slice_mut(&mut result)])?;
    Ok((result, report.excluded))
}

#[test]
fn mean_matches_float64_and_rejects_corrupted_payloads() {
    for n in [3, 10, 27] {
        let (payloads, rows) = make_payloads(n, i8::MIN);
        // The weights of the huge rows make them about as large as the others.
        let weights: Vec<_> =
            (0..n).map(|row| (row + 1) as f64 * if row % 5 == 4 { 1e-33 } else { 1.0 }).collect();
        let total_weight: f64 = weights.iter().sum();
        for_each_level(|level| {
            let result = aggregate(&payloads, Rule::Mean(Some(weights.clone()))).unwrap().0;
            for (index, actual) in result.into_iter().enumerate() {
                let terms = rows.iter().zip(&weights).map(|(row, weight)| row[index] * weight / total_weight);
                let tolerance = 4e-7 * terms.clone().map(f64::abs).sum::<f64>();
                assert!((f64::from(actual) - terms.sum::<f64>()).abs() <= tolerance, "{level}, n = {n}");
            }
            for offset in [1, 5, 70, 300, 590, 605] {
                let mut corrupted = payloads.clone();
                corrupted[1..3]
                    .iter_mut()
                    .for_each(|payload| *payload.iter_mut().nth_back(offset - 1).unwrap() ^= 1);
                let error = aggregate(&corrupted, Rule::Mean(None)).unwrap_err().to_string();
                assert!(error.contains("update 1") && error.contains("checksum"), "{level}: {error}");
            }
        });
    }
}

#[test]
fn trimmed_mean_matches_sorted_columns() {
    for (n, f) in [(11, 3), (19, 3), (33, 7), (45, 9), (70, 15), (50, 24), (51, 25), (130, 26)] {
        let (payloads, rows) = make_payloads(n, i8::MIN);
        let compute_expected = |index: usize| {
            let mut column: Vec<_> = rows.iter().map(|row| row[index]).collect();
            column.sort_by(f64::total_cmp);
            column[f..n - f].iter().sum::<f64>() / (n - 2 * f) as f64
        };
        let expected: Vec<_> = (0..TENSOR_LEN).map(compute_expected).collect();
        for_each_level(|level| {
            let result = aggregate(&payloads, Rule::TrimmedMean { f }).unwrap().0;
            for (actual, expected) in result.into_iter().zip(&expected) {
                let error = (f64::from(actual) - expected).abs();
                assert!(error <= 1e-7 * expected.abs() + 1e-15, "{level}, n = {n}, f = {f}");
            }
        });
    }
}

#[test]
fn multi_krum_ranks_like_float64() {
    for (n, f, min_integer) in [(23, 5, -127), (10, 2, i8::MIN), (53, 11, i8::MIN)] {
        let (payloads, rows) = make_payloads(n, min_integer);
        let compute_score = |row: &Vec<f64>| {
            let measure = |other: &Vec<f64>| row.iter().zip(other).map(|(a, b)| (a - b).powi(2)).sum();
            let mut distances: Vec<f64> = rows.iter().map(measure).collect();
            distances.sort_by(f64::total_cmp);
            distances[..n - f - 1].iter().sum::<f64>()
        };
        let mut order: Vec<_> = (0..n).collect();
        order.sort_by_cached_key(|&row| compute_score(&rows[row]).to_bits());
        for m in [1, n / 2, n - f] {
            let mut expected = order[m..].to_vec();
            expected.sort_unstable();
            for_each_level(|level| {
                let excluded = aggregate(&payloads, Rule::MultiKrum { f, m: Some(m) }).unwrap().1;
                assert_eq!(excluded, expected, "{level}, n = {n}, m = {m}");
            });
        }
    }
}
