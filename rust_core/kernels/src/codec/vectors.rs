//! Streams of integer vectors, in whichever of two codings suits their size.

use super::range_coder::{Decoder, Encoder};
use super::tans::{BitReader, BitWriter};
use super::{context_model, table_model};
use crate::Result;

/// With fewer non-zero integers, selecting tables costs more bytes than adapting, and saves little time.
const MIN_TABLED_COUNT: usize = 300;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum VectorCoding {
    /// The range coder of [`context_model`].
    Adaptive,
    /// The tables of [`table_model`], which decode two to four times as fast.
    Tabled,
}

/// Integers, and the length of the vectors that they form.
pub type Vectors = (Vec<i32>, usize);

/// Appends `groups` to `out` as one stream, and returns its coding.
///
/// # Panics
///
/// Panics if a magnitude exceeds [`context_model::MAX_MAGNITUDE`].
pub fn encode_vectors(groups: &mut [Vectors], out: &mut Vec<u8>) -> VectorCoding {
    let count_nonzero = |(integers, _): &Vectors| integers.iter().filter(|&&integer| integer != 0).count();
    let integers = groups.iter().flat_map(|(integers, _)| integers);
    let max_magnitude = integers.fold(0, |maximum, integer| integer.unsigned_abs().max(maximum));
    assert!(
        max_magnitude <= context_model::MAX_MAGNITUDE as u32,
        "the magnitude {max_magnitude} is too large"
    );
    if groups.iter().map(count_nonzero).sum::<usize>() < MIN_TABLED_COUNT {
        let mut encoder = Encoder::new();
        for (integers, len) in groups {
            context_model::code_vectors(&mut encoder, integers, *len).expect("the magnitudes are bounded");
        }
        out.extend(encoder.finish());
        return VectorCoding::Adaptive;
    }
    let mut writer = BitWriter::default();
    groups.iter().for_each(|(integers, len)| table_model::encode_vectors(&mut writer, integers, *len));
    out.extend(writer.finish());
    VectorCoding::Tabled
}

/// Decodes the stream in `bytes`. Each of `shapes` holds the number of vectors in a group, and their length.
///
/// # Errors
///
/// Fails if a magnitude exceeds [`context_model::MAX_MAGNITUDE`].
pub fn decode_vectors<const N: usize>(
    coding: VectorCoding,
    bytes: &[u8],
    shapes: [(usize, usize); N],
) -> Result<[Vec<i32>; N]> {
    let mut groups = shapes.map(|(count, len)| vec![0; count * len]);
    let mut pairs = groups.iter_mut().zip(shapes);
    if coding == VectorCoding::Adaptive {
        let mut decoder = Decoder::new(bytes);
        pairs
            .try_for_each(|(integers, (_, len))| context_model::code_vectors(&mut decoder, integers, len))?;
    } else {
        let padded_bytes = [bytes, &BitReader::PADDING].concat();
        let mut reader = BitReader::new(&padded_bytes);
        pairs.try_for_each(|(integers, (_, len))| table_model::decode_vectors(&mut reader, integers, len))?;
    }
    Ok(groups)
}

#[cfg(test)]
mod tests {
    use super::context_model::MAX_MAGNITUDE;
    use super::*;

    /// Returns values that are uniform in [0, 1).
    fn make_uniform(count: usize, seed: u32) -> Vec<f64> {
        let mut bytes = vec![0; 4 * count];
        blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut bytes);
        bytes.as_chunks().0.iter().map(|&word| f64::from(u32::from_le_bytes(word)) / 2f64.powi(32)).collect()
    }

    /// Returns nearly Gaussian integers. With `smoothness`, each keeps that fraction of the previous value.
    fn make_integers(count: usize, deviation: f64, smoothness: f64) -> Vec<i32> {
        let mut value = 0.0;
        let advance = |terms: &[f64]| {
            value = smoothness * value + deviation * (terms.iter().sum::<f64>() - 6.0);
            (value as i32).clamp(-MAX_MAGNITUDE, MAX_MAGNITUDE)
        };
        make_uniform(12 * count, 0).chunks(12).map(advance).collect()
    }

    fn encode_and_verify(integers: &[i32], len: usize) -> (VectorCoding, Vec<u8>) {
        let mut bytes = Vec::new();
        let coding = encode_vectors(&mut [(integers.to_vec(), len), (vec![0, -1], 1)], &mut bytes);
        let decoded = decode_vectors(coding, &bytes, [(integers.len() / len, len), (2, 1)]).unwrap();
        assert_eq!(decoded, [integers, &[0, -1]]);
        (coding, bytes)
    }

    #[test]
    fn tables_are_as_small_as_the_range_coder_at_every_magnitude() {
        for deviation in [0.6, 1.0, 2.0, 5.0, 40.0, 5e3, 1e5] {
            for smoothness in [0.0, 0.9] {
                let mut integers = make_integers(8000, deviation, smoothness);
                let (coding, bytes) = encode_and_verify(&integers, 800);
                let mut encoder = Encoder::new();
                context_model::code_vectors(&mut encoder, &mut integers, 800).unwrap();
                let ratio = bytes.len() as f64 / encoder.finish().len() as f64;
                assert!(
                    coding == VectorCoding::Tabled && ratio < 1.02,
                    "{ratio} at {deviation}, {smoothness}"
                );
            }
        }
    }

    #[test]
    fn outliers_and_extreme_shapes_round_trip() {
        for (count, len) in [(1, 1), (600, 1), (600, 2), (3000, 50), (3000, 3000)] {
            for (deviation, smoothness) in [(0.0, 0.0), (2.0, 0.0), (2.0, 0.95), (1e7, 0.0), (1e7, -0.95)] {
                let mut integers = make_integers(count, deviation, smoothness);
                encode_and_verify(&integers, len);
                (integers[count / 2], integers[count / 3]) = (-MAX_MAGNITUDE, MAX_MAGNITUDE);
                encode_and_verify(&integers, len);
            }
        }
        encode_and_verify(&[7; 4000], 400);
    }

    /// The tables are part of the format, so they must be the same on every processor and in every release.
    #[test]
    fn arbitrary_bytes_decode_to_fixed_bounded_integers() {
        let mut hasher = crc32fast::Hasher::new();
        for seed in 0..3000 {
            // Few set bits give small changes of scale, so that most streams are valid.
            let density = [0.1, 0.3, 0.5, 0.9][seed as usize % 4];
            let to_byte =
                |bits: &[f64]| bits.iter().fold(0, |byte, &bit| byte << 1 | u8::from(bit < density));
            let bytes: Vec<_> = make_uniform(8 * (seed as usize % 90), seed).chunks(8).map(to_byte).collect();
            if let Ok([integers]) = decode_vectors(VectorCoding::Tabled, &bytes, [(4, 50)]) {
                assert!(integers.iter().all(|integer| integer.abs() <= MAX_MAGNITUDE));
                hasher.update(bytemuck::cast_slice(&integers));
            }
        }
        assert_eq!(hasher.finalize(), 997_159_004);
    }
}
