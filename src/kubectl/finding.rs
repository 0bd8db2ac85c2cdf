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
    let level_width = "unknown".len();
    let topic_width = findings.iter().map(|finding| finding.topic.len()).max().unwrap_or(0);
    let text_width = WIDTH - level_width - topic_width - 2 * table::GAP;
    let mut rows = Vec::new();
    for finding in findings {
        for (index, line) in lines(finding, text_width, is_wide).into_iter().enumerate() {
            if index == 0 {
                rows.push(vec![finding.level.label(), Cell::new(BOLD, finding.topic), line]);
            } else {
                rows.push(vec![Cell::default(), Cell::default(), line]);
            }
        }
    }
    table::render(&rows, 0..0)
}

/// The message, and below it the fix.
fn lines(finding: &Finding, width: usize, is_wide: bool) -> Vec<Cell> {
    const FIX_LABEL: &str = "fix: ";
    let mut message = finding.message.clone();
    if !finding.nodes.is_empty() {
        let nodes = if is_wide { finding.nodes.join(", ") } else { text::some_of(&finding.nodes) };
        message = format!("{nodes}: {message}");
    }
    let mut lines: Vec<Cell> = text::wrap(&message, width).iter().map(|line| Cell::new(PLAIN, line)).collect();
    if let Some(fix) = &finding.fix {
        let indent = " ".repeat(FIX_LABEL.len());
        for (index, line) in text::wrap(fix, width - FIX_LABEL.len()).iter().enumerate() {
            let label = if index == 0 { FIX_LABEL } else { &indent };
            lines.push(Cell::new(CYAN, label).and(PLAIN, line));
        }
    }
    lines
}
