//! A column of cells, stored as numbers and as codes into a dictionary of texts.

use rustc_hash::FxHashMap;

use super::number::parse_number_prefix;

/// A date, a time with a fraction, and an offset from UTC have this many runs of digits.
pub const MAX_DIGIT_GROUPS: usize = 9;

/// How a [`Column`] stores a cell.
#[derive(Clone, Copy)]
pub enum ColumnKind {
    /// As a code.
    Text,
    /// As a number if it is a plain one in the range of `f32`, and otherwise as a code. Without a
    /// `decimal_mark`, no number that has a period or a comma is plain.
    Number { decimal_mark: Option<u8> },
    /// As the values of its runs of digits, and the code of its template, in which each digit is a 9.
    DigitGroups,
}

/// The cells of one column.
pub struct Column {
    pub(super) kind: ColumnKind,
    /// For each cell: nothing, one number (NaN if it has a code), or [`MAX_DIGIT_GROUPS`] numbers.
    pub numbers: Vec<f64>,
    /// Each cell's index in `texts`, or -1 for a plain number. Trailing -1s are left out.
    pub codes: Vec<isize>,
    /// The distinct texts, in the order of their first occurrence.
    pub texts: Vec<Vec<u8>>,
    code_by_text: FxHashMap<Vec<u8>, isize>,
    template: Vec<u8>,
}

impl Column {
    /// Returns an empty column.
    pub fn new(kind: ColumnKind) -> Self {
        let code_by_text = FxHashMap::default();
        Self { kind, numbers: vec![], codes: vec![], texts: vec![], code_by_text, template: vec![] }
    }

    /// Reserves memory for `cell_count` more cells.
    pub fn reserve(&mut self, cell_count: usize) {
        match self.kind {
            ColumnKind::Text => self.codes.reserve(cell_count),
            ColumnKind::Number { .. } => self.numbers.reserve(cell_count),
            ColumnKind::DigitGroups => self.numbers.reserve(cell_count * MAX_DIGIT_GROUPS),
        }
    }

    /// Appends `cell`.
    pub fn push(&mut self, cell: &[u8]) {
        let mut text = cell;
        match self.kind {
            ColumnKind::Text => {}
            ColumnKind::Number { decimal_mark } => {
                let literal = cell.trim_ascii();
                match parse_number_prefix(literal, decimal_mark) {
                    Some((number, size)) if size == literal.len() => return self.numbers.push(number),
                    _ => self.codes.resize(self.numbers.len(), -1),
                }
                self.numbers.push(f64::NAN);
            }
            ColumnKind::DigitGroups => {
                cell.clone_into(&mut self.template);
                self.numbers.extend(extract_digit_groups(&mut self.template));
                text = &self.template;
            }
        }
        // Most cells equal the one above, and comparing is faster than hashing.
        let previous_code = self.codes.last().filter(|&&code| code >= 0 && self.texts[code as usize] == text);
        let code = previous_code.or_else(|| self.code_by_text.get(text)).copied().unwrap_or_else(|| {
            let code = self.texts.len() as isize;
            self.texts.push(text.to_vec());
            self.code_by_text.insert(text.to_vec(), code);
            code
        });
        self.codes.push(code);
    }
}

/// Replaces each digit of `cell` by a 9, and returns the values of its first runs of up to 19 digits.
fn extract_digit_groups(cell: &mut [u8]) -> [f64; MAX_DIGIT_GROUPS] {
    let mut values = [0.0; MAX_DIGIT_GROUPS];
    let mut group_count = 0;
    let mut index = 0;
    while index < cell.len() {
        let start = index;
        let mut value = 0_u64;
        while let Some(byte @ b'0'..=b'9') = cell.get_mut(index) {
            value = value.wrapping_mul(10).wrapping_add((*byte - b'0').into());
            *byte = b'9';
            index += 1;
        }
        if index > start && group_count < MAX_DIGIT_GROUPS {
            values[group_count] = value as f64;
            group_count += 1;
        }
        index += 1;
    }
    values
}
