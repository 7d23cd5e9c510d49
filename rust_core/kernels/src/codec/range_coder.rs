//! A binary range coder with adaptive probabilities. One trait serves both directions, so a model of the
//! data is written once.

use std::hint::select_unpredictable;

/// The number of observations after which a probability adapts at a constant rate.
const MAX_COUNT: usize = 255;
/// The number of observations that an initial probability is worth.
const PRIOR_COUNT: u16 = 12;
/// 2^16 divided by one more than each count.
const ADAPTATION_RATES: [i32; MAX_COUNT + 1] = {
    let mut rates = [0; MAX_COUNT + 1];
    let mut count = 0;
    while count <= MAX_COUNT {
        rates[count] = (1 << 16) / (count as i32 + 1);
        count += 1;
    }
    rates
};
const MIN_RANGE: u64 = 1 << 32;

/// The estimated probability that a bit is set.
#[derive(Clone, Copy)]
pub struct Probability {
    /// In units of 2^-16, and never 0 or 1.
    value: u16,
    count: u16,
}

impl Probability {
    pub const EVEN: Self = Self::new(0.5);

    pub const fn new(probability: f32) -> Self {
        Self { value: (probability.clamp(0.002, 0.998) * 65536.0) as u16, count: PRIOR_COUNT }
    }

    #[inline(always)]
    fn update(&mut self, bit: bool) {
        let (value, target) = (i32::from(self.value), select_unpredictable(bit, 65536 - 64, 64));
        self.value =
            (value + (((target - value) * ADAPTATION_RATES[self.count as usize & MAX_COUNT]) >> 16)) as u16;
        self.count += u16::from(usize::from(self.count) < MAX_COUNT);
    }
}

/// An encoder or a decoder of bits.
pub trait BitCoder {
    const IS_ENCODER: bool;

    /// Encodes `bit` and returns it, or ignores `bit` and returns the next decoded one.
    fn code_fixed(&mut self, probability: Probability, bit: bool) -> bool;

    /// Codes `bit`, and moves `probability` toward it.
    #[inline(always)]
    fn code(&mut self, probability: &mut Probability, bit: bool) -> bool {
        let bit = self.code_fixed(*probability, bit);
        probability.update(bit);
        bit
    }

    /// Codes the low `bit_count` bits of `value`, with all values equally likely.
    #[inline(always)]
    fn code_uniform(&mut self, bit_count: u32, value: u32) -> u32 {
        let mut result = 0;
        for index in (0..bit_count).rev() {
            result = result << 1 | u32::from(self.code_fixed(Probability::EVEN, value >> index & 1 == 1));
        }
        result
    }
}

/// Splits `range`. Returns the size of the lower part, which stands for a set bit.
#[inline(always)]
fn split_range(range: u64, probability: Probability) -> u64 {
    (range >> 16) * u64::from(probability.value)
}

pub struct Encoder {
    /// The leading bits of the interval's lower end, most significant first.
    words: Vec<u32>,
    /// Its next 64 bits.
    low: u64,
    range: u64,
}

impl Encoder {
    pub fn new() -> Self {
        Self { words: Vec::new(), low: 0, range: u64::MAX }
    }

    /// Returns the shortest bytes that decode to the same bits. The decoder reads zeros after their end.
    pub fn finish(mut self) -> Vec<u8> {
        // The interval contains a multiple of the largest power of two that does not exceed its size.
        self.advance(self.low.wrapping_neg() % (1 << self.range.ilog2()));
        self.words.push((self.low >> 32) as u32);
        let mut bytes: Vec<_> = self.words.iter().flat_map(|word| word.to_be_bytes()).collect();
        bytes.truncate(bytes.iter().rposition(|&byte| byte != 0).map_or(0, |index| index + 1));
        bytes
    }

    /// Adds `distance` to the lower end, and propagates any carry.
    #[inline(always)]
    fn advance(&mut self, distance: u64) {
        let mut has_carry;
        (self.low, has_carry) = self.low.overflowing_add(distance);
        let mut words = self.words.iter_mut().rev();
        while has_carry && let Some(word) = words.next() {
            (*word, has_carry) = word.overflowing_add(1);
        }
    }
}

impl BitCoder for Encoder {
    const IS_ENCODER: bool = true;

    #[inline(always)]
    fn code_fixed(&mut self, probability: Probability, bit: bool) -> bool {
        let split = split_range(self.range, probability);
        self.advance(select_unpredictable(bit, 0, split));
        self.range = select_unpredictable(bit, split, self.range - split);
        if self.range < MIN_RANGE {
            self.words.push((self.low >> 32) as u32);
            self.low <<= 32;
            self.range <<= 32;
        }
        bit
    }
}

/// Decodes any bytes without failing. The caller limits how many bits it reads.
pub struct Decoder<'a> {
    bytes: &'a [u8],
    /// The distance of the encoded number from the interval's lower end.
    offset: u64,
    range: u64,
}

impl<'a> Decoder<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        let mut decoder = Self { bytes, offset: 0, range: u64::MAX };
        (0..2).for_each(|_| decoder.read_word());
        decoder
    }

    #[inline(always)]
    fn read_word(&mut self) {
        for _ in 0..4 {
            self.offset = self.offset << 8 | u64::from(self.bytes.split_off_first().copied().unwrap_or(0));
        }
    }
}

impl BitCoder for Decoder<'_> {
    const IS_ENCODER: bool = false;

    #[inline(always)]
    fn code_fixed(&mut self, probability: Probability, _: bool) -> bool {
        let split = split_range(self.range, probability);
        let bit = self.offset < split;
        self.offset -= select_unpredictable(bit, 0, split);
        self.range = select_unpredictable(bit, split, self.range - split);
        if self.range < MIN_RANGE {
            self.read_word();
            self.range <<= 32;
        }
        bit
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn round_trip_is_close_to_the_entropy() {
        for (density, bit_count) in
            [(0.0, 500), (1.0, 500), (0.5, 0), (0.5, 7), (0.01, 90_000), (0.3, 90_000)]
        {
            let hash = |index: u32| blake3::hash(&index.to_le_bytes()).as_bytes()[0];
            let bits: Vec<_> = (0..bit_count).map(|index| f64::from(hash(index)) < 256.0 * density).collect();
            let (mut encoder, mut probability) = (Encoder::new(), Probability::EVEN);
            for &bit in &bits {
                encoder.code(&mut probability, bit);
            }
            let bytes = encoder.finish();
            let (mut decoder, mut probability) = (Decoder::new(&bytes), Probability::EVEN);
            assert!(bits.iter().all(|&bit| decoder.code(&mut probability, false) == bit));

            let set_count = bits.iter().filter(|&&bit| bit).count() as f64;
            let cost =
                |count: f64| if count > 0.0 { count * (f64::from(bit_count) / count).log2() } else { 0.0 };
            let entropy_bytes = (cost(set_count) + cost(f64::from(bit_count) - set_count)) / 8.0;
            assert!(bytes.len() as f64 <= 1.03 * entropy_bytes + 8.0, "{} bytes at {density}", bytes.len());
        }
    }
}
