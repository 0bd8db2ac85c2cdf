//! The formats of `--output`.

use anyhow::Result;
use clap::ValueEnum;
use serde::Serialize;

use crate::terminal::is_control;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Output {
    Wide,
    Json,
    Yaml,
}

/// `data` as JSON or YAML if that was asked for, or else the text for people.
pub fn format(output: Option<Output>, data: &impl Serialize, for_people: impl FnOnce() -> String) -> Result<String> {
    let mut text = match output {
        Some(Output::Json) => serde_json::to_string_pretty(data)? + "\n",
        Some(Output::Yaml) => serde_saphyr::to_string(data)?,
        Some(Output::Wide) | None => return Ok(for_people()),
    };
    // Control characters are dropped, since JSON escapes only those of ASCII.
    text.retain(|character| character == '\n' || !is_control(character));
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::table::Cell;
    use crate::terminal::PLAIN;

    #[test]
    fn control_characters_reach_no_format() {
        let hostile = "a\x1b[2J\u{9b}1m\u{202e}\r\nb\x07";
        assert_eq!(Cell::new(PLAIN, hostile).to_string(), "a[2J1m  b");
        for output in [Output::Json, Output::Yaml] {
            let text = format(Some(output), &[hostile], String::new).unwrap();
            assert!(!text.contains(['\x1b', '\u{9b}', '\u{202e}', '\r', '\x07']), "{text:?}");
        }
    }
}
