//! The predictions and contexts of [`super::context_model`], with one table lookup for each integer instead of
//! several adaptive binary decisions. The encoder selects a fixed distribution for each context.

use super::context_model::{
    ACTIVITY_PRIOR, CONTEXT_COUNT, MAX_CLASS, MIN_EXPONENT, Predictor, check_magnitude, classify_magnitude,
    classify_mean_magnitude, count_raw_bits, get_class_magnitude, get_context_index,
};
use super::error_distributions::{
    Distribution, ESCAPE_SYMBOL, MIN_SCALE_EXPONENT, SCALE_COUNT, TAIL_COUNT, ZERO_SYMBOL,
};
use super::tans::{BitReader, BitWriter, STATE_BITS, SYMBOL_COUNT, Table};
use crate::Result;
use crate::linalg::dot;
use crate::simd::vectorized;

const FRACTION_CLASS_COUNT: usize = 3;
/// For each class of a prediction's fraction, the center of the errors. A stream selects one row.
const CENTERS: [[usize; FRACTION_CLASS_COUNT]; 4] = [[0, 0, 0], [0, 2, 3], [1, 3, 5], [1, 4, 7]];
/// The encoder tries the scales that are this close to a context's expected one.
const MAX_SCALE_CHANGE: i32 = 4;
/// No error has more bits, even in a corrupted stream.
const MAX_ERROR_BITS: u32 = 26;

/// How often each symbol occurs, by context and by the class of the fraction.
type Histograms = [[[f32; SYMBOL_COUNT]; FRACTION_CLASS_COUNT]; CONTEXT_COUNT];

/// The distributions of all contexts.
#[derive(Clone, Copy, Default)]
struct Selection {
    tail: usize,
    center_row: usize,
    /// The difference of each context's scale from its nominal one, relative to that of the previous context.
    scale_changes: [i32; CONTEXT_COUNT],
}

impl Selection {
    /// Returns the selection that encodes `histograms` in about the fewest bits.
    #[inline(always)]
    fn fit(histograms: &Histograms, has_fractions: bool) -> Self {
        let fit_scales = |tail, center_row| {
            let (mut selection, mut offset, mut total_cost) =
                (Self { tail, center_row, ..Self::default() }, 0, 0.0);
            let fraction_class_count = if has_fractions { FRACTION_CLASS_COUNT } else { 1 };
            for (context, counts) in
                histograms.iter().enumerate().filter(|(_, counts)| **counts != [[0.0; _]; _])
            {
                let compute_cost = |change: i32| {
                    let costs = (0..fraction_class_count).map(|fraction_class| {
                        dot(
                            &counts[fraction_class],
                            &selection.get_distribution(context, offset + change, fraction_class).costs,
                        )
                    });
                    (costs.sum::<f32>() + count_signed_bits(change) as f32, change)
                };
                let (cost, change) = find_minimum((-MAX_SCALE_CHANGE..=MAX_SCALE_CHANGE).map(compute_cost));
                selection.scale_changes[context] = change;
                offset += change;
                total_cost += cost;
            }
            (total_cost, selection)
        };
        let center_row = if has_fractions { 2 } else { 0 };
        let best = find_minimum((0..TAIL_COUNT).map(|tail| fit_scales(tail, center_row)));
        if !has_fractions {
            return best.1;
        }
        find_minimum([0, 1, 3].map(|row| fit_scales(best.1.tail, row)).into_iter().chain([best])).1
    }

    /// Codes the selection with `code_bits(bit_count, value)`.
    fn code(self, mut code_bits: impl FnMut(u32, u32) -> u32) -> Self {
        let tail = code_bits(TAIL_COUNT.ilog2(), self.tail as u32) as usize;
        let center_row = code_bits(CENTERS.len().ilog2(), self.center_row as u32) as usize;
        let mut scale_changes = self.scale_changes;
        let count = scale_changes.iter().rposition(|&change| change != 0).map_or(0, |index| index + 1);
        let count = code_bits(CONTEXT_COUNT.ilog2() + 1, count as u32) as usize;
        for change in scale_changes.iter_mut().take(count) {
            *change = code_signed(&mut code_bits, *change);
        }
        Self { tail, center_row, scale_changes }
    }

    #[inline(always)]
    fn get_distribution(
        &self,
        context: usize,
        scale_offset: i32,
        fraction_class: usize,
    ) -> &'static Distribution {
        let raw_bit_count = count_raw_bits(context) as i32;
        let scale =
            2 * context as i32 + 1 + 4 * (MIN_EXPONENT - MIN_SCALE_EXPONENT - raw_bit_count) + scale_offset;
        let center = if raw_bit_count == 0 { CENTERS[self.center_row][fraction_class] } else { 0 };
        Distribution::get(self.tail, scale.clamp(0, SCALE_COUNT as i32 - 1) as usize, center)
    }

    /// Returns the table of each context and class of the fraction.
    fn get_tables(&self) -> [[&'static Table; FRACTION_CLASS_COUNT]; CONTEXT_COUNT] {
        let mut offset = 0;
        std::array::from_fn(|context| {
            offset += self.scale_changes[context];
            std::array::from_fn(|fraction_class| {
                self.get_distribution(context, offset, fraction_class).get_table()
            })
        })
    }
}

#[inline(always)]
fn find_minimum<T>(candidates: impl Iterator<Item = (f32, T)>) -> (f32, T) {
    candidates.min_by(|a, b| a.0.total_cmp(&b.0)).expect("there are candidates")
}

/// Returns the length of `integer` in [`code_signed`].
#[inline(always)]
fn count_signed_bits(integer: i32) -> u32 {
    integer.unsigned_abs().checked_ilog2().map_or(1, |bit_count| 2 * bit_count + 3)
}

/// Codes `integer` as a flag if it is zero, and otherwise in an Elias gamma code with a sign.
#[inline(always)]
fn code_signed(code_bits: &mut impl FnMut(u32, u32) -> u32, integer: i32) -> i32 {
    let (magnitude, mut bit_count) = (integer.unsigned_abs(), 0);
    while bit_count < MAX_ERROR_BITS && code_bits(1, u32::from(magnitude >> bit_count > 0)) == 1 {
        bit_count += 1;
    }
    let Some(bit_count) = bit_count.checked_sub(1) else { return 0 };
    let magnitude = (1 << bit_count | code_bits(bit_count, magnitude)) as i32;
    if code_bits(1, u32::from(integer < 0)) == 1 { -magnitude } else { magnitude }
}

/// Codes each of `classes` as its difference from the previous one.
fn code_mean_classes(mut code_bits: impl FnMut(u32, u32) -> u32, classes: &mut [usize]) {
    let mut previous = classify_magnitude(1.0) as i32;
    for class in classes {
        previous =
            (previous + code_signed(&mut code_bits, *class as i32 - previous)).clamp(0, MAX_CLASS as i32);
        *class = previous as usize;
    }
}

/// The relative magnitude that earlier vectors had at each position.
struct Activities {
    values: Vec<f32>,
    vector_count: usize,
}

impl Activities {
    fn new(len: usize) -> Self {
        Self { values: vec![ACTIVITY_PRIOR; len], vector_count: 0 }
    }

    /// Fills `classes` with the expected magnitudes of a vector whose mean magnitude is in `mean_class`.
    #[inline(always)]
    fn classify(&self, mean_class: usize, classes: &mut [u8]) {
        let factor = get_class_magnitude(mean_class) / (ACTIVITY_PRIOR + self.vector_count as f32);
        for (class, activity) in classes.iter_mut().zip(&self.values) {
            *class = classify_magnitude(activity * factor) as u8;
        }
    }

    #[inline(always)]
    fn add_vector(&mut self, mean_class: usize, errors: &[i32]) {
        let inverse_mean = get_class_magnitude(mean_class).recip();
        for (activity, error) in self.values.iter_mut().zip(errors) {
            *activity += error.abs() as f32 * inverse_mean;
        }
        self.vector_count += 1;
    }
}

/// Returns the class of a prediction's `fraction`, and its sign. An error is coded times that sign.
#[inline(always)]
fn classify_fraction(fraction: i32) -> (usize, i32) {
    const CLASSES: [u8; 16] = [0, 0, 0, 1, 1, 1, 2, 2, 2, 2, 2, 1, 1, 1, 0, 0];
    (usize::from(CLASSES[fraction as usize % 16]), fraction >> 31 | 1)
}

/// Returns `error` rounded to a multiple of 2^`raw_bit_count`, in that unit, and its raw bits.
#[inline(always)]
fn split_error(error: i32, raw_bit_count: u32) -> (i32, u32) {
    let shifted = error + ((1 << raw_bit_count) >> 1);
    (shifted >> raw_bit_count, shifted as u32)
}

#[inline(always)]
fn get_symbol(high_part: i32) -> usize {
    if high_part.abs() < ZERO_SYMBOL as i32 {
        (high_part + ZERO_SYMBOL as i32) as usize
    } else {
        ESCAPE_SYMBOL
    }
}

/// Writes `integers` as consecutive vectors of length `len`. No magnitude may exceed
/// [`super::context_model::MAX_MAGNITUDE`].
pub fn encode_vectors(writer: &mut BitWriter, integers: &[i32], len: usize) {
    let predictor = Predictor::fit(integers, len).code(|bit_count, value| writer.write(bit_count, value));
    let has_fractions = predictor != Predictor::default();
    let (mut errors, mut classes, mut fraction_classes) =
        (integers.to_vec(), vec![0; integers.len()], vec![0; integers.len()]);
    let (mut activities, mut mean_classes) = (Activities::new(len), Vec::new());
    let selection = vectorized!(_ => {
        for (vector_index, vector) in integers.chunks(len).enumerate() {
            let span = vector_index * len..(vector_index + 1) * len;
            let (errors, classes, fraction_classes) = (&mut errors[span.clone()], &mut classes[span.clone()], &mut fraction_classes[span]);
            for index in 0..if has_fractions { len } else { 0 } {
                let (prediction, fraction) = predictor.predict(&vector[..index]);
                let (fraction_class, sign) = classify_fraction(fraction);
                (errors[index], fraction_classes[index]) = (sign * (vector[index] - prediction), fraction_class as u8);
            }
            let mean_class = classify_mean_magnitude(errors.iter().copied());
            mean_classes.push(mean_class);
            activities.classify(mean_class, classes);
            activities.add_vector(mean_class, errors);
        }
        let mut counts = [[[0u32; SYMBOL_COUNT]; FRACTION_CLASS_COUNT]; CONTEXT_COUNT];
        for ((&error, &class), &fraction_class) in errors.iter().zip(&classes).zip(&fraction_classes) {
            let symbol = get_symbol(split_error(error, count_raw_bits(class.into())).0);
            counts[get_context_index(class.into())][usize::from(fraction_class)][symbol] += 1;
        }
        Selection::fit(&counts.map(|counts| counts.map(|counts| counts.map(|count| count as f32))), has_fractions)
    });
    code_mean_classes(|bit_count, value| writer.write(bit_count, value), &mut mean_classes);
    let tables = selection.code(|bit_count, value| writer.write(bit_count, value)).get_tables();
    // The states are computed in reverse, and their bits written in order.
    let (mut state, mut transitions) = (0, vec![(0u8, false, 0u16); errors.len()]);
    for (((&error, &class), &fraction_class), transition) in
        errors.iter().zip(&classes).zip(&fraction_classes).zip(&mut transitions).rev()
    {
        let table = tables[get_context_index(class.into())][usize::from(fraction_class)];
        let symbol = get_symbol(split_error(error, count_raw_bits(class.into())).0);
        let symbol = if table.has_symbol(symbol) { symbol } else { ESCAPE_SYMBOL };
        let (bit_count, bits) = table.encode(&mut state, symbol);
        *transition = (bit_count as u8, symbol == ESCAPE_SYMBOL, bits as u16);
    }
    writer.write(STATE_BITS, state);
    for ((&error, &class), (bit_count, is_escape, bits)) in errors.iter().zip(&classes).zip(transitions) {
        writer.write(bit_count.into(), bits.into());
        let raw_bit_count = count_raw_bits(class.into());
        if is_escape {
            code_signed(&mut |bit_count, value| writer.write(bit_count, value), error);
        } else if raw_bit_count > 0 {
            writer.write(raw_bit_count, split_error(error, raw_bit_count).1);
        }
    }
}

/// Reads one error whose expected magnitude is in `class`.
#[inline(always)]
fn decode_error(reader: &mut BitReader, state: &mut u32, table: &Table, class: u8) -> i32 {
    let symbol = table.decode(state, reader);
    let high_part = symbol as i32 - ZERO_SYMBOL as i32;
    if symbol == ESCAPE_SYMBOL {
        return code_signed(&mut |bit_count, _| reader.read(bit_count), 0);
    }
    match count_raw_bits(class.into()) {
        0 => high_part,
        bit_count => (high_part << bit_count) + reader.read(bit_count) as i32 - (1 << (bit_count - 1)),
    }
}

/// Fills `integers` with what [`encode_vectors`] wrote.
///
/// # Errors
///
/// Fails if a magnitude exceeds [`super::context_model::MAX_MAGNITUDE`].
pub fn decode_vectors(reader: &mut BitReader, integers: &mut [i32], len: usize) -> Result<()> {
    let predictor = Predictor::default().code(|bit_count, _| reader.read(bit_count));
    let mut mean_classes = vec![0; integers.len() / len];
    code_mean_classes(|bit_count, _| reader.read(bit_count), &mut mean_classes);
    let tables = Selection::default().code(|bit_count, _| reader.read(bit_count)).get_tables();
    let tables: [_; 64] = std::array::from_fn(|class| tables[get_context_index(class)]);
    let (mut activities, mut classes, mut errors) = (Activities::new(len), vec![0; len], vec![0; len]);
    let mut state = reader.read(STATE_BITS);
    for (vector, mean_class) in integers.chunks_mut(len).zip(mean_classes) {
        vectorized!(_ => activities.classify(mean_class, &mut classes));
        (*reader, state) = if predictor == Predictor::default() {
            vectorized!(_ => {
                // Local copies stay in registers.
                let (mut reader, mut state) = (*reader, state);
                for (error, &class) in errors.iter_mut().zip(&classes) {
                    *error = decode_error(&mut reader, &mut state, tables[usize::from(class % 64)][0], class);
                }
                vector.copy_from_slice(&errors);
                check_magnitude(errors.iter().fold(0, |maximum, error| error.abs().max(maximum))).map(|()| (reader, state))
            })?
        } else {
            vectorized!(_ => {
                let (mut reader, mut state, mut previous) = (*reader, state, 0);
                for (index, (error, &class)) in errors.iter_mut().zip(&classes).enumerate() {
                    let (prediction, fraction) = predictor.predict_after(previous, &vector[..index]);
                    let (fraction_class, sign) = classify_fraction(fraction);
                    *error = decode_error(&mut reader, &mut state, tables[usize::from(class % 64)][fraction_class], class);
                    previous = prediction + sign * *error;
                    check_magnitude(previous)?;
                    vector[index] = previous;
                }
                Ok((reader, state))
            })?
        };
        vectorized!(_ => activities.add_vector(mean_class, &errors));
    }
    Ok(())
}
