//! The report, which names the GPU and its software but no host, pod or user.

use std::fmt;

use serde::Serialize;
use vramshare_api::Mib;

use crate::probe::Identity;

#[derive(Serialize)]
#[serde(tag = "result", content = "detail", rename_all = "camelCase")]
pub enum Verdict {
    Passed(String),
    Failed(String),
    NotRun(String),
}

#[derive(Serialize)]
pub struct Check {
    pub name: &'static str,
    #[serde(flatten)]
    pub verdict: Verdict,
}

/// `None` stands for what could not be measured.
#[derive(Clone, Copy, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Cost {
    /// What it takes out of the limit.
    pub charged: Option<Mib>,
    /// What the GPU loses to it.
    pub real: Option<Mib>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub vramshare: &'static str,
    pub kernel: String,
    pub driver: String,
    pub gpu: Option<Identity>,
    pub is_interposer_loaded: bool,
    pub request: Option<Mib>,
    pub limit: Option<Mib>,
    pub checks: Vec<Check>,
    pub process: Cost,
    pub context: Cost,
}

impl Report {
    pub fn add(&mut self, name: &'static str, verdict: Verdict) {
        self.checks.push(Check { name, verdict });
    }

    pub fn exit_code(&self) -> u8 {
        let any = |is: fn(&Verdict) -> bool| self.checks.iter().any(|check| is(&check.verdict));
        if any(|verdict| matches!(verdict, Verdict::Failed(_))) {
            1
        } else if any(|verdict| matches!(verdict, Verdict::NotRun(_))) {
            2
        } else {
            0
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        writeln!(formatter, "vramshare {}, Linux {}, NVIDIA driver {}", self.vramshare, self.kernel, self.driver)?;
        if let Some(gpu) = &self.gpu {
            writeln!(formatter, "{}, {}, CUDA {}", gpu.name, gpu.uuid, gpu.cuda_version)?;
        }
        if let (Some(request), Some(limit)) = (self.request, self.limit) {
            let interposer = if self.is_interposer_loaded { "with" } else { "without" };
            writeln!(formatter, "Request {request}, limit {limit}, {interposer} the interposer")?;
        }
        writeln!(formatter)?;
        for check in &self.checks {
            let (word, detail) = match &check.verdict {
                Verdict::Passed(detail) => ("ok", detail),
                Verdict::Failed(detail) => ("FAILED", detail),
                Verdict::NotRun(detail) => ("NOT RUN", detail),
            };
            writeln!(formatter, "{word:<8} {:<18} {detail}", check.name)?;
        }
        let conclusion = match self.exit_code() {
            0 => "The limit is seen, holds and is given back.",
            1 => "A check failed. Attach this report to a bug.",
            _ => "No check failed, but some could not be run.",
        };
        writeln!(formatter, "\n{conclusion}")
    }
}
