//! A kernel that only reads memory. Benchmarks compare the rules' throughput with it.

use crate::simd::vectorized;
use crate::{Result, parallel};

/// The number of interleaved read streams. A single stream does not saturate memory bandwidth.
const STREAM_COUNT: usize = 8;

/// Returns the wrapping sum of the 64-bit words in `bytes`, computed on the same threads as a rule. Up to 511
/// trailing bytes are not read.
pub fn read_all(bytes: &[u8]) -> Result<u64> {
    let sums = parallel::map(bytes.len() / 4, bytes.chunks(1 << 20), |chunk| {
        let lines = chunk.as_chunks::<64>().0;
        let lines_per_stream = lines.len() / STREAM_COUNT;
        let mut sums = [0u64; 8];
        vectorized!(_ => for line in 0..lines_per_stream {
            for stream in 0..STREAM_COUNT {
                let words: [u64; 8] = bytemuck::cast(lines[stream * lines_per_stream + line]);
                for lane in 0..8 {
                    sums[lane] = sums[lane].wrapping_add(words[lane]);
                }
            }
        });
        Ok(sums)
    })?;
    Ok(sums.into_iter().flatten().fold(0, u64::wrapping_add))
}
