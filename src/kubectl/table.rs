//! Styled text in aligned columns.

use std::fmt::Write;
use std::ops::Range;

use anstyle::Style;

use crate::terminal::clean;

/// The spaces between two columns.
pub const GAP: usize = 2;

/// Styled text that knows its width.
#[derive(Clone, Default)]
pub struct Cell {
    text: String,
    width: usize,
}

impl Cell {
    pub fn new(style: Style, text: &str) -> Self {
        Self::default().and(style, text)
    }

    pub fn and(mut self, style: Style, text: &str) -> Self {
        let text = clean(text);
        self.width += text.chars().count();
        let _ = write!(self.text, "{style}{text}{style:#}");
        self
    }
}

impl std::fmt::Display for Cell {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.text.fmt(formatter)
    }
}

/// A row of one cell runs across all columns.
pub fn render(rows: &[Vec<Cell>], right_aligned: Range<usize>) -> String {
    let widths = column_widths(rows);
    let mut text = String::new();
    for row in rows {
        // Spaces are written only when text follows, so that no line ends in them.
        let mut pending_spaces = 0;
        for (column, cell) in row.iter().enumerate() {
            let padding = widths[column].saturating_sub(cell.width);
            let padding_before = if right_aligned.contains(&column) { padding } else { 0 };
            pending_spaces += padding_before;
            if cell.width > 0 {
                text.push_str(&" ".repeat(pending_spaces));
                text.push_str(&cell.text);
                pending_spaces = 0;
            }
            pending_spaces += padding - padding_before + GAP;
        }
        text.push('\n');
    }
    text
}

fn column_widths(rows: &[Vec<Cell>]) -> Vec<usize> {
    let columns = rows.iter().map(Vec::len).max().unwrap_or(0);
    let mut widths = vec![0; columns];
    for row in rows.iter().filter(|row| row.len() > 1) {
        for (column, cell) in row.iter().enumerate() {
            widths[column] = widths[column].max(cell.width);
        }
    }
    widths
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::terminal::RED;

    #[test]
    fn columns_align_whatever_their_style() {
        let row = |cells: &[&str]| cells.iter().map(|text| Cell::new(RED, text)).collect();
        let text = render(&[row(&["█", "1", "x"]), row(&["a remark across"]), row(&["abc", "100", ""])], 1..2);
        assert_eq!(anstream::adapter::strip_str(&text).to_string(), "█      1  x\na remark across\nabc  100\n");
    }
}
