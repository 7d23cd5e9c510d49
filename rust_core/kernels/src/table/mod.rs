//! Splits a block of a text table into columns.
//!
//! Nothing here decides what a cell means. A cell that is not a plain number is passed on as text, and a block
//! with an irregular record is refused, so that the caller's general parser handles it.

mod column;
mod number;
mod scanner;

use memchr::memchr_iter;

pub use column::{Column, ColumnKind, MAX_DIGIT_GROUPS};
use scanner::Scanner;

/// The layout that every record of a block must have.
pub struct Layout<'a> {
    /// Spaces after it are skipped.
    pub delimiter: u8,
    /// Any further cells of a record must be empty.
    pub column_count: usize,
    /// The header and the rows of units, which must not occur in the block.
    pub header_records: &'a [Vec<Vec<u8>>],
}

/// Appends each record of `block` to `columns`, each of which is paired with the index of its cell.
///
/// Returns the number of records, or `None` if one is blank, unterminated, too long or against `layout`.
pub fn split_block(block: &[u8], layout: &Layout, columns: &mut [(usize, Column)]) -> Option<usize> {
    // The second bound keeps a block of blank lines from reserving much memory.
    let line_count = memchr_iter(b'\n', block).count().min(block.len() / layout.column_count.max(1));
    let mut columns_by_cell: Vec<Vec<&mut Column>> = (0..layout.column_count).map(|_| vec![]).collect();
    for (index, column) in columns {
        column.reserve(line_count);
        columns_by_cell.get_mut(*index)?.push(column);
    }
    let mut scanner = Scanner { input: block, delimiter: layout.delimiter, unescaped: vec![] };
    let mut record_count = 0;
    while !scanner.input.is_empty() {
        if layout.header_records.iter().any(|record| scanner.is_at_record(record)) {
            return None;
        }
        let mut is_blank = true;
        for (index, cell_columns) in columns_by_cell.iter_mut().enumerate() {
            if index > 0 && !scanner.skip_delimiter() {
                return None;
            }
            if let [column] = cell_columns.as_mut_slice()
                && let ColumnKind::Number { decimal_mark } = column.kind
                && let Some(number) = scanner.read_number(decimal_mark)
            {
                column.numbers.push(number);
                is_blank = false;
            } else {
                let cell = scanner.read_cell()?;
                is_blank = is_blank && !cell.iter().any(u8::is_ascii_graphic);
                cell_columns.iter_mut().for_each(|column| column.push(cell));
            }
        }
        scanner.skip_record_end().filter(|()| !is_blank)?;
        record_count += 1;
    }
    Some(record_count)
}
