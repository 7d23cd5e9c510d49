//! Reads the cells of RFC 4180 records, skipping the spaces before each.
//!
//! A number is parsed in place, which finds its end too. A CSV crate would need a separate pass over each byte,
//! which takes as long as all of the other work.

use memchr::{memchr, memchr3};

use super::number::parse_number_prefix;

const MAX_CELL_BYTES: usize = 1 << 17;

/// A position in a block. After each cell, `input` starts with `delimiter` or a line break.
pub struct Scanner<'a> {
    pub input: &'a [u8],
    pub delimiter: u8,
    /// The last cell that had a doubled quote.
    pub unescaped: Vec<u8>,
}

impl<'a> Scanner<'a> {
    /// Returns whether the next record starts with `cells`.
    pub fn is_at_record(&self, cells: &[Vec<u8>]) -> bool {
        let first_byte = cells.first().and_then(|cell| cell.first());
        if first_byte.is_some_and(|byte| *byte != b'"' && self.get_content().1.first() != Some(byte)) {
            return false;
        }
        let mut scanner = Scanner { unescaped: vec![], ..*self };
        cells.iter().enumerate().all(|(index, cell)| {
            (index == 0 || scanner.skip_delimiter()) && scanner.read_cell() == Some(cell)
        })
    }

    /// Consumes the next cell if it is a plain number, and returns its value.
    #[inline(always)]
    pub fn read_number(&mut self, decimal_mark: Option<u8>) -> Option<f64> {
        let (is_quoted, content) = self.get_content();
        let decimal_mark = decimal_mark.filter(|&mark| is_quoted || mark != self.delimiter);
        let (number, size) = parse_number_prefix(content, decimal_mark)?;
        self.end_cell(if is_quoted { content[size..].strip_prefix(b"\"")? } else { &content[size..] })?;
        Some(number)
    }

    /// Consumes the next cell, and returns it without quotes. Returns `None` if it is malformed.
    #[inline(always)]
    pub fn read_cell(&mut self) -> Option<&[u8]> {
        let (is_quoted, content) = self.get_content();
        let size =
            if is_quoted { memchr(b'"', content) } else { memchr3(self.delimiter, b'\n', b'\r', content) }?;
        let mut rest = &content[size + usize::from(is_quoted)..];
        let is_escaped = is_quoted && rest.first() == Some(&b'"');
        if is_escaped {
            content[..size].clone_into(&mut self.unescaped);
            while rest.first() == Some(&b'"') {
                let size = 1 + memchr(b'"', &rest[1..])?;
                self.unescaped.extend(&rest[..size]);
                rest = &rest[size + 1..];
            }
        }
        self.end_cell(rest)?;
        Some(if is_escaped { &self.unescaped } else { &content[..size] })
            .filter(|cell| cell.len() <= MAX_CELL_BYTES)
    }

    /// Consumes a delimiter, and returns whether there was one.
    #[inline(always)]
    pub fn skip_delimiter(&mut self) -> bool {
        self.input.strip_prefix(&[self.delimiter]).inspect(|rest| self.input = rest).is_some()
    }

    /// Consumes any empty cells and the line break. Returns `None` if a cell is not empty.
    pub fn skip_record_end(&mut self) -> Option<()> {
        while self.skip_delimiter() {
            self.read_cell().filter(|cell| cell.is_empty())?;
        }
        self.input = self.input.strip_prefix(b"\r\n").or(self.input.get(1..))?;
        Some(())
    }

    /// Returns whether the next cell is quoted, and the input after its indent and opening quote.
    #[inline(always)]
    fn get_content(&self) -> (bool, &'a [u8]) {
        let mut input = self.input;
        while let [b' ', rest @ ..] = input {
            input = rest;
        }
        input.strip_prefix(b"\"").map_or((false, input), |content| (true, content))
    }

    /// Moves to `rest` if a cell may end there.
    #[inline(always)]
    fn end_cell(&mut self, rest: &'a [u8]) -> Option<()> {
        let byte = *rest.first()?;
        (byte == self.delimiter || byte == b'\n' || byte == b'\r').then(|| self.input = rest)
    }
}
