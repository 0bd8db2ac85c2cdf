//! Text for a terminal. Whatever came from the cluster passes through [`clean`] on its way there.

use std::io::{self, Write};

use anstyle::{AnsiColor, Style};
use anyhow::Result;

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
    stdout.write_all(text.as_bytes())?;
    Ok(stdout.flush()?)
}

/// Writes one line to standard error.
pub fn print_error(error: &anyhow::Error) -> io::Result<()> {
    writeln!(io::stderr(), "error: {}", clean(&format!("{error:#}")))
}

/// One line that cannot move the cursor, change colours or reorder what follows.
pub fn clean(text: &str) -> String {
    let spaced = text.chars().map(|character| if character.is_whitespace() { ' ' } else { character });
    spaced.filter(|character| !is_control(*character)).collect()
}

pub fn is_control(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}
