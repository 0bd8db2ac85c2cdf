//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, Parser, Subcommand, ValueEnum};
use k8s_openapi::jiff::SignedDuration;

use crate::{template, top, verify};

/// See and share GPU memory in a cluster that runs vramshare.
#[derive(Parser)]
#[command(name = "kubectl-vram", bin_name = "kubectl vram", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Output format
    #[arg(short, long, global = true, value_name = "FORMAT")]
    pub output: Option<Output>,
    #[command(flatten)]
    pub connection: Connection,
}

#[derive(Subcommand)]
pub enum Command {
    /// Show each GPU's memory and the pods that hold it
    Top(top::Options),
    /// Say why a pod is pending, failed to start or was stopped, and what to do
    Explain {
        /// The pod's name
        #[arg(value_parser = |text: &str| name(text.strip_prefix("pod/").unwrap_or(text)))]
        pod: String,
    },
    /// Print a ResourceClaimTemplate that is ready to apply
    Template(template::Options),
    /// Check the cluster, before or after installing vramshare
    Doctor {
        /// Check this node only
        #[arg(long, value_parser = name)]
        node: Option<String>,
    },
    /// Check on a real GPU that a limit is seen, holds and is given back
    ///
    /// Exits with 1 if a check fails, and with 2 if one could not be run.
    Verify(verify::Options),
    /// Print a shell's completion script for kubectl-vram
    Completion { shell: clap_complete::Shell },
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Output {
    Wide,
    Json,
    Yaml,
}

#[derive(Args)]
#[command(next_help_heading = "Cluster")]
pub struct Connection {
    /// The namespace, instead of the context's
    #[arg(short, long, global = true, value_parser = name)]
    pub namespace: Option<String>,
    /// The kubeconfig context to use
    #[arg(long, global = true)]
    pub context: Option<String>,
    /// The kubeconfig file to use
    #[arg(long, global = true, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The user to impersonate
    #[arg(long = "as", global = true)]
    pub user: Option<String>,
    /// A group to impersonate; may be repeated
    #[arg(long = "as-group", global = true, value_name = "GROUP", requires = "user")]
    pub groups: Vec<String>,
    /// How long to wait for each answer; 0 waits for ever
    #[arg(long, global = true, value_name = "TIME", default_value = "15s", value_parser = timeout)]
    pub request_timeout: Duration,
}

/// Names become parts of URLs, so they are checked first.
pub fn name(text: &str) -> Result<String> {
    let is_label = |label: &str| {
        let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
        !label.is_empty() && label.trim_matches('-') == label && label.bytes().all(is_allowed)
    };
    ensure!(
        text.len() <= 253 && text.split('.').all(is_label),
        "a name has up to 253 lower-case letters, digits, dashes and dots, and a letter or digit at each end"
    );
    Ok(text.into())
}

pub fn timeout(text: &str) -> Result<Duration> {
    let with_unit = || text.parse::<SignedDuration>().ok()?.try_into().ok();
    let timeout = text.parse().ok().map(Duration::from_secs).or_else(with_unit).context("give a time such as 30s")?;
    Ok(if timeout.is_zero() { Duration::MAX } else { timeout })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_cannot_change_a_url() {
        assert!(["a", "web-0", "ip-10-0-0-1.internal"].iter().all(|text| name(text).is_ok()));
        assert!(["", "..", "a/b", "a?b", "Web", "-a", "a."].iter().all(|text| name(text).is_err()));
    }

    #[test]
    fn timeouts_are_read_as_kubectl_reads_them() {
        for (text, milliseconds) in [("5", 5000), ("500ms", 500), ("1m30s", 90_000)] {
            assert_eq!(timeout(text).unwrap().as_millis(), milliseconds);
        }
        assert_eq!(timeout("0").unwrap(), Duration::MAX);
        assert!(timeout("-1s").is_err() && timeout("soon").is_err());
    }
}
