//! The table of results.

use std::fmt;

use serde::Serialize;

#[derive(Default, Serialize)]
pub struct Report {
    rows: Vec<Row>,
}

#[derive(Serialize)]
pub struct Row {
    case: String,
    unit: &'static str,
    ours: f64,
    peer: Option<f64>,
    goals: Vec<Goal>,
}

#[derive(Serialize)]
struct Goal {
    text: String,
    /// `None` where it takes a peer to tell.
    met: Option<bool>,
}

impl Report {
    pub fn add(&mut self, case: impl Into<String>, unit: &'static str, ours: f64) -> &mut Row {
        self.rows.push(Row { case: case.into(), unit, ours, peer: None, goals: Vec::new() });
        let row = self.rows.last_mut().unwrap();
        eprintln!("{}: {} {unit}", row.case, figure(ours));
        row
    }
}

impl Row {
    pub fn beats(&mut self, peer: Option<f64>, factor: f64) -> &mut Self {
        self.peer = peer;
        self.goal(format!("{factor}× the peer"), peer.map(|peer| peer / self.ours >= factor))
    }

    pub fn within(&mut self, factor: f64, name: &str, base: f64) -> &mut Self {
        self.goal(format!("within {factor}× of {name} ({:.2}×)", self.ours / base), Some(self.ours <= factor * base))
    }

    pub fn under(&mut self, bound: f64) -> &mut Self {
        self.goal(format!("under {bound} {}", self.unit), Some(self.ours < bound))
    }

    fn goal(&mut self, text: String, met: Option<bool>) -> &mut Self {
        self.goals.push(Goal { text, met });
        self
    }
}

/// Three significant digits, and no fewer than the whole part.
fn figure(value: f64) -> String {
    let decimals = if value.fract() == 0.0 { 0.0 } else { (2.0 - value.abs().log10().floor()).clamp(0.0, 3.0) };
    format!("{value:.*}", decimals as usize)
}

impl fmt::Display for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let goal = |goal: &Goal| {
            format!("{}: {}", goal.text, goal.met.map_or("no peer", |met| if met { "met" } else { "MISSED" }))
        };
        writeln!(formatter, "{:<58}{:>13}{:>13}{:>8}  GOAL", "CASE", "VRAMSHARE", "PEER", "RATIO")?;
        for Row { case, unit, ours, peer, goals } in &self.rows {
            let amount = |value: f64| format!("{} {unit}", figure(value));
            let (ratio, peer) =
                peer.map(|peer| (format!("{}×", figure(peer / ours)), amount(peer))).unwrap_or_default();
            let goals = goals.iter().map(goal).collect::<Vec<_>>().join("; ");
            writeln!(formatter, "{case:<58}{:>13}{peer:>13}{ratio:>8}  {goals}", amount(*ours))?;
        }
        Ok(())
    }
}
