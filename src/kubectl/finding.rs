//! What `explain` and `doctor` report.

use serde::Serialize;

use crate::table::{self, Cell};
use crate::terminal::{BOLD, CYAN, DIM, GREEN, PLAIN, RED, WIDTH, YELLOW};
use crate::text;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    /// A fact that is neither good nor bad.
    Note,
    /// It could not be seen.
    Unknown,
    Warn,
    Fail,
}

impl Level {
    pub fn of(self, topic: &'static str, message: impl Into<String>) -> Finding {
        Finding { level: self, topic, nodes: Vec::new(), message: message.into(), fix: None }
    }

    fn label(self) -> Cell {
        match self {
            Self::Ok => Cell::new(GREEN, "ok"),
            Self::Note => Cell::new(DIM, "note"),
            Self::Unknown => Cell::new(CYAN, "unknown"),
            Self::Warn => Cell::new(YELLOW, "warn"),
            Self::Fail => Cell::new(RED.bold(), "fail"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Finding {
    pub level: Level,
    pub topic: &'static str,
    /// The nodes of which this is true. Empty if it is not about nodes.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<String>,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
}

impl Finding {
    pub fn fix(self, fix: impl Into<String>) -> Self {
        Self { fix: Some(fix.into()), ..self }
    }
}

/// `is_wide` names every node.
pub fn render(findings: &[Finding], is_wide: bool) -> String {
    let topic_width = findings.iter().map(|finding| finding.topic.len()).max().unwrap_or(0);
    let width = WIDTH - "unknown".len() - topic_width - 4;
    let mut rows = Vec::new();
    for Finding { level, topic, nodes, message, fix } in findings {
        let names = if is_wide { nodes.join(", ") } else { text::some_of(nodes) };
        let message = if nodes.is_empty() { message.clone() } else { format!("{names}: {message}") };
        let mut lead = [level.label(), Cell::new(BOLD, topic)];
        let mut add = |text| rows.push(std::mem::take(&mut lead).into_iter().chain([text]).collect());
        text::wrap(&message, width).iter().for_each(|line| add(Cell::new(PLAIN, line)));
        for (index, line) in fix.iter().flat_map(|fix| text::wrap(fix, width - "fix: ".len())).enumerate() {
            add(Cell::new(CYAN, if index == 0 { "fix: " } else { "     " }).and(PLAIN, &line));
        }
    }
    table::render(&rows, 0..0)
}
