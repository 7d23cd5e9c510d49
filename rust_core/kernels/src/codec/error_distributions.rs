//! The fixed family of distributions from which [`super::table_model`] selects. They are part of the format,
//! and use only IEEE basic operations, so every processor derives the same frequencies.

use std::sync::OnceLock;

use super::tans::{Frequencies, SYMBOL_COUNT, Table, normalize_weights};

/// The symbol of an integer that has none of its own.
pub const ESCAPE_SYMBOL: usize = 0;
/// Any other symbol is its integer plus this.
pub const ZERO_SYMBOL: usize = SYMBOL_COUNT / 2;
/// A scale is a mean magnitude, in quarter octaves from 2^MIN_SCALE_EXPONENT up.
pub const SCALE_COUNT: usize = 36;
pub const MIN_SCALE_EXPONENT: i32 = -6;
/// The distributions are Student's, whose density is a power of a parabola. These are the powers' logarithms.
const TAIL_SQUARING_COUNTS: [u32; 4] = [5, 3, 2, 1];
pub const TAIL_COUNT: usize = TAIL_SQUARING_COUNTS.len();
/// The centers of the distributions divide the range from 0 to 1/2 into this many steps.
pub const CENTER_COUNT: usize = 8;
/// The estimated number of bits that follow the escape symbol.
const ESCAPE_BITS: f32 = 6.0;

/// One member of the family.
pub struct Distribution {
    frequencies: Frequencies,
    /// The number of bits that each symbol takes.
    pub costs: [f32; SYMBOL_COUNT],
    table: OnceLock<Box<Table>>,
}

impl Distribution {
    /// Returns the member with these indices, which is computed on first use.
    pub fn get(tail: usize, scale: usize, center: usize) -> &'static Self {
        static FAMILY: [[OnceLock<Box<[Distribution; CENTER_COUNT]>>; SCALE_COUNT]; TAIL_COUNT] =
            [const { [const { OnceLock::new() }; SCALE_COUNT] }; TAIL_COUNT];
        let create_members = || {
            let width = find_width(tail, scale);
            let get_center = |index| index as f64 / (2 * CENTER_COUNT) as f64;
            Box::new(std::array::from_fn(|index| Self::new(compute_weights(tail, width, get_center(index)))))
        };
        &FAMILY[tail][scale].get_or_init(create_members)[center]
    }

    fn new(weights: [f64; SYMBOL_COUNT]) -> Self {
        let frequencies = normalize_weights(weights);
        let total = f32::from(frequencies.iter().sum::<u16>());
        let compute_cost = |frequency| (total / f32::from(frequency)).log2();
        let escape_cost = compute_cost(frequencies[ESCAPE_SYMBOL]) + ESCAPE_BITS;
        let mut costs =
            frequencies.map(|frequency| if frequency > 0 { compute_cost(frequency) } else { escape_cost });
        costs[ESCAPE_SYMBOL] = escape_cost;
        Self { frequencies, costs, table: OnceLock::new() }
    }

    pub fn get_table(&self) -> &Table {
        self.table.get_or_init(|| Box::new(Table::new(self.frequencies)))
    }
}

/// Returns the relative probability of each symbol.
fn compute_weights(tail: usize, width: f64, center: f64) -> [f64; SYMBOL_COUNT] {
    std::array::from_fn(|symbol| {
        let distance = (symbol as f64 - ZERO_SYMBOL as f64 - center) / width;
        let base = 1.0 / (1.0 + distance * distance);
        (0..TAIL_SQUARING_COUNTS[tail]).fold(base, |power, _| power * power)
    })
}

/// Returns the width at which a centered distribution has the mean magnitude of `scale`, by bisection.
fn find_width(tail: usize, scale: usize) -> f64 {
    let magnitude =
        (1 << (scale / 4)) as f64 * [1.0, 1.19, 1.41, 1.68][scale % 4] / f64::from(1 << -MIN_SCALE_EXPONENT);
    let (mut low, mut high) = (0.1, 100.0f64);
    for _ in 0..12 {
        let middle = (low * high).sqrt();
        let weights = compute_weights(tail, middle, 0.0).into_iter().enumerate();
        let excess: f64 =
            weights.map(|(symbol, weight)| weight * (symbol.abs_diff(ZERO_SYMBOL) as f64 - magnitude)).sum();
        *if excess < 0.0 { &mut low } else { &mut high } = middle;
    }
    low
}
