//! A tabled ANS coder (Duda, 2013). One lookup decodes a symbol, and each symbol may use another table.

/// Frequencies sum to the number of states, 2^STATE_BITS.
pub const STATE_BITS: u32 = 10;
const STATE_COUNT: usize = 1 << STATE_BITS;
pub const SYMBOL_COUNT: usize = 32;

pub type Frequencies = [u16; SYMBOL_COUNT];

/// Returns frequencies in about the proportions of `weights`. That of a rare symbol is zero, except the first's.
pub fn normalize_weights(weights: [f64; SYMBOL_COUNT]) -> Frequencies {
    let scale = STATE_COUNT as f64 / weights.iter().sum::<f64>();
    let mut frequencies = weights.map(|weight| (weight * scale + 0.7) as u16);
    frequencies[0] = frequencies[0].max(1);
    let total: u16 = frequencies.iter().sum();
    let largest = frequencies.iter_mut().max().expect("there are symbols");
    *largest = *largest + STATE_COUNT as u16 - total;
    frequencies
}

/// What a state decodes to. The next state is `base` plus `bit_count` bits of the stream.
#[derive(Clone, Copy, Default)]
#[repr(C, align(4))]
struct Transition {
    base: u16,
    bit_count: u8,
    symbol: u8,
}

/// The code of one distribution.
pub struct Table {
    transitions: [Transition; STATE_COUNT],
    /// The states, sorted by symbol.
    states: [u16; STATE_COUNT],
    /// The index in `states` at which each symbol begins.
    offsets: [u16; SYMBOL_COUNT],
    frequencies: Frequencies,
}

impl Table {
    pub fn new(frequencies: Frequencies) -> Self {
        let mut offsets = [0; SYMBOL_COUNT];
        let mut occurrences = Vec::with_capacity(STATE_COUNT);
        for (symbol, frequency) in frequencies.into_iter().enumerate() {
            offsets[symbol] = occurrences.len() as u16;
            // Sorting by this key spreads each symbol evenly over the states.
            let get_key = |rank| ((2 * u32::from(rank) + 1) << 16) / u32::from(frequency);
            occurrences.extend((0..frequency).map(|rank| (get_key(rank), symbol as u8, rank)));
        }
        occurrences.sort();
        let (mut transitions, mut states) = ([Transition::default(); STATE_COUNT], [0; STATE_COUNT]);
        for (state, (_, symbol, rank)) in occurrences.into_iter().enumerate() {
            let quotient = frequencies[usize::from(symbol)] + rank;
            let bit_count = STATE_BITS - quotient.ilog2();
            let base = (quotient << bit_count) - STATE_COUNT as u16;
            transitions[state] = Transition { base, bit_count: bit_count as u8, symbol };
            states[usize::from(offsets[usize::from(symbol)] + rank)] = state as u16;
        }
        Self { transitions, states, offsets, frequencies }
    }

    #[inline(always)]
    pub fn has_symbol(&self, symbol: usize) -> bool {
        self.frequencies[symbol] > 0
    }

    /// Replaces `state` with the one that decodes to `symbol` before it. Returns the number and the value of
    /// the bits that the decoder then reads. The table must have `symbol`.
    #[inline(always)]
    pub fn encode(&self, state: &mut u32, symbol: usize) -> (u32, u32) {
        let (value, frequency) = (*state + STATE_COUNT as u32, u32::from(self.frequencies[symbol]));
        let max_bit_count = frequency.leading_zeros() + STATE_BITS - 31;
        let bit_count = max_bit_count - u32::from(value < frequency << max_bit_count);
        let rank = (value >> bit_count) - frequency;
        *state = self.states[usize::from(self.offsets[symbol]) + rank as usize].into();
        (bit_count, value % (1 << bit_count))
    }

    /// Returns the symbol of `state`, and advances `state`.
    #[inline(always)]
    pub fn decode(&self, state: &mut u32, reader: &mut BitReader) -> usize {
        let transition = self.transitions[*state as usize % STATE_COUNT];
        *state = u32::from(transition.base) + reader.read(transition.bit_count.into());
        transition.symbol.into()
    }
}

/// Writes bits, least significant first.
#[derive(Default)]
pub struct BitWriter {
    bytes: Vec<u8>,
    pending: u64,
    pending_count: u32,
}

impl BitWriter {
    /// Writes the low `bit_count` bits of `value`, fewer than 32, and returns them.
    #[inline(always)]
    pub fn write(&mut self, bit_count: u32, value: u32) -> u32 {
        let value = value % (1 << bit_count);
        self.pending |= u64::from(value) << self.pending_count;
        self.pending_count += bit_count;
        if self.pending_count >= 32 {
            self.bytes.extend((self.pending as u32).to_le_bytes());
            self.pending >>= 32;
            self.pending_count -= 32;
        }
        value
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.bytes.extend(&self.pending.to_le_bytes()[..self.pending_count.div_ceil(8) as usize]);
        self.bytes
    }
}

/// Reads what [`BitWriter`] wrote, and zeros after its end.
#[derive(Clone, Copy)]
pub struct BitReader<'a> {
    /// The stream, followed by [`Self::PADDING`].
    bytes: &'a [u8],
    position: usize,
}

impl<'a> BitReader<'a> {
    pub const PADDING: [u8; 8] = [0; 8];

    pub fn new(padded_bytes: &'a [u8]) -> Self {
        Self { bytes: padded_bytes, position: 0 }
    }

    /// Reads `bit_count` bits, fewer than 32.
    #[inline(always)]
    pub fn read(&mut self, bit_count: u32) -> u32 {
        let start = self.position / 8;
        let word = self.bytes.get(start..start + 8).map_or([0; 8], |word| word.try_into().expect("8 bytes"));
        let value = (u64::from_le_bytes(word) >> (self.position % 8)) as u32 % (1 << bit_count);
        self.position = self.position.wrapping_add(bit_count as usize);
        value
    }
}
