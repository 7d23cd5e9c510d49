//! Plain numbers: an optional sign, digits with a decimal mark, and an optional exponent.

use lexical_parse_float::format::STANDARD;
use lexical_parse_float::{FromLexicalWithOptions, Options};

const POWERS_OF_TEN: [f64; 16] =
    [1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15];
const PERIOD_OPTIONS: Options = Options::new();
const COMMA_OPTIONS: Options = Options::builder().decimal_point(b',').build_strict();

/// Returns the number that `input` starts with and its size in bytes, if it is in the range of `f32`.
///
/// `decimal_mark` is a period or a comma. Without it, a number has none.
#[inline(always)]
pub fn parse_number_prefix(input: &[u8], decimal_mark: Option<u8>) -> Option<(f64, usize)> {
    parse_short_number(input, decimal_mark).or_else(|| parse_any_number(input, decimal_mark))
}

/// Handles up to 15 digits without an exponent, three times as fast as `parse_any_number`.
///
/// The digits and the power of ten are exact in `f64`, so their quotient is correctly rounded.
#[inline(always)]
fn parse_short_number(input: &[u8], decimal_mark: Option<u8>) -> Option<(f64, usize)> {
    let sign_size = usize::from(*input.first()? == b'-');
    let mut rest = &input[sign_size..];
    let mut digits = 0_i64;
    let mut read_digits = |rest: &mut &[u8]| {
        let size = rest.len();
        while let [byte @ b'0'..=b'9', tail @ ..] = rest {
            digits = digits.wrapping_mul(10).wrapping_add((byte - b'0').into());
            *rest = tail;
        }
        size - rest.len()
    };
    let integer_size = read_digits(&mut rest);
    let mut fraction_size = 0;
    if Some(*rest.first()?) == decimal_mark {
        rest = &rest[1..];
        fraction_size = read_digits(&mut rest);
    }
    let is_short = (1..POWERS_OF_TEN.len()).contains(&(integer_size + fraction_size));
    if !is_short || matches!(rest.first(), Some(b'e' | b'E')) {
        return None;
    }
    // Setting the sign bit avoids a branch that signed data would mispredict.
    let magnitude = digits as f64 / POWERS_OF_TEN[fraction_size];
    Some((f64::from_bits(magnitude.to_bits() | (sign_size as u64) << 63), input.len() - rest.len()))
}

fn parse_any_number(input: &[u8], decimal_mark: Option<u8>) -> Option<(f64, usize)> {
    let options = if decimal_mark == Some(b',') { &COMMA_OPTIONS } else { &PERIOD_OPTIONS };
    let (number, size) = f64::from_lexical_partial_with_options::<STANDARD>(input, options).ok()?;
    let is_ambiguous = decimal_mark.is_none() && input[..size].contains(&b'.');
    (size > 0 && !is_ambiguous && number.abs() <= f64::from(f32::MAX)).then_some((number, size))
}
