//! Text for a terminal. Whatever came from the cluster passes through [`clean`] on its way there.

use std::fmt::Write as _;
use std::io::Write as _;

use anstyle::{AnsiColor, Style};
use anyhow::Result;
use serde::Serialize;

use crate::cli::Output;

pub const WIDTH: usize = 100;
pub const PLAIN: Style = Style::new();
pub const BOLD: Style = PLAIN.bold();
pub const DIM: Style = PLAIN.dimmed();
pub const RED: Style = AnsiColor::Red.on_default();
pub const GREEN: Style = AnsiColor::Green.on_default();
pub const YELLOW: Style = AnsiColor::Yellow.on_default();
pub const CYAN: Style = AnsiColor::Cyan.on_default();

/// Styles are dropped unless the output is a terminal and NO_COLOR is unset.
pub fn print(text: &str) -> Result<()> {
    let mut stdout = anstream::stdout().lock();
    Ok(stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush())?)
}

/// `data` as JSON or YAML if that was asked for, or else the text for people.
pub fn format(output: Option<Output>, data: &impl Serialize, for_people: impl FnOnce() -> String) -> Result<String> {
    let mut text = match output {
        Some(Output::Json) => serde_json::to_string_pretty(data)? + "\n",
        Some(Output::Yaml) => serde_saphyr::to_string(data)?,
        Some(Output::Wide) | None => return Ok(for_people()),
    };
    // JSON escapes only the control characters of ASCII.
    text.retain(|character| character == '\n' || !is_control(character));
    Ok(text)
}

/// One line that cannot move the cursor, change colours or reorder what follows.
pub fn clean(text: &str) -> String {
    let spaced = text.chars().map(|character| if character.is_whitespace() { ' ' } else { character });
    spaced.filter(|character| !is_control(*character)).collect()
}

fn is_control(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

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

/// Aligns cells in columns, those in `right` to the right. A row of one cell runs across all columns.
pub fn table(rows: &[Vec<Cell>], right: std::ops::Range<usize>) -> String {
    let mut widths = vec![0; rows.iter().map(Vec::len).max().unwrap_or(0)];
    for row in rows.iter().filter(|row| row.len() > 1) {
        widths.iter_mut().zip(row).for_each(|(width, cell)| *width = cell.width.max(*width));
    }
    let mut text = String::new();
    for row in rows {
        // Spaces are owed until text follows, so that no line ends in them.
        let mut owed = 0;
        for (column, cell) in row.iter().enumerate() {
            let padding = widths[column].saturating_sub(cell.width);
            let before = if right.contains(&column) { padding } else { 0 };
            owed += before;
            if cell.width > 0 {
                text.extend([&" ".repeat(std::mem::take(&mut owed)), &*cell.text]);
            }
            owed += padding - before + 2;
        }
        text.push('\n');
    }
    text
}

/// Breaks at spaces only, so that a long name can still be copied.
pub fn wrap(text: &str, width: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in clean(text).split_whitespace() {
        match lines.last_mut() {
            Some(line) if line.chars().count() + word.chars().count() < width => line.extend([" ", word]),
            _ => lines.push(word.into()),
        }
    }
    lines
}

/// Drops the middle, since generated names differ at their ends.
pub fn shorten(text: &str, width: usize) -> String {
    let length = text.chars().count();
    if length <= width {
        return text.into();
    }
    let head = width / 2;
    text.chars().take(head).chain(['…']).chain(text.chars().skip(length - (width - head - 1))).collect()
}

/// `1 GPU`, `2 GPUs`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The first few names, and how many more there are.
pub fn some_of(names: &[impl AsRef<str>]) -> String {
    const SHOWN: usize = 3;
    let shown = names.iter().take(SHOWN).map(AsRef::as_ref).collect::<Vec<_>>().join(", ");
    if names.len() > SHOWN { format!("{shown} and {} more", names.len() - SHOWN) } else { shown }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_reach_no_format() {
        let hostile = "a\x1b[2J\u{9b}1m\u{202e}\r\nb\x07";
        assert_eq!(Cell::new(PLAIN, hostile).to_string(), "a[2J1m  b");
        for output in [Output::Json, Output::Yaml] {
            let text = format(Some(output), &[hostile], String::new).unwrap();
            assert!(!text.contains(['\x1b', '\u{9b}', '\u{202e}', '\r', '\x07']), "{text:?}");
        }
    }

    #[test]
    fn columns_align_whatever_their_style() {
        let row = |cells: &[&str]| cells.iter().map(|text| Cell::new(RED, text)).collect();
        let text = table(&[row(&["█", "1", "x"]), row(&["a remark across"]), row(&["abc", "100", ""])], 1..2);
        assert_eq!(anstream::adapter::strip_str(&text).to_string(), "█      1  x\na remark across\nabc  100\n");
    }

    #[test]
    fn long_text_is_wrapped_or_shortened() {
        assert_eq!(wrap("one two three unbreakable", 7), ["one two", "three", "unbreakable"]);
        assert_eq!(shorten("trainer-7d9f8-x2k4q", 12), "traine…x2k4q");
        assert_eq!(some_of(&["a", "b", "c", "d", "e"]), "a, b, c and 2 more");
    }
}
