//! Runs another program from the poller's thread.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::process::Command;

/// How long it may run.
pub const TIMEOUT: Duration = Duration::from_secs(30);

/// Its standard output. If it fails, the error has the last line of its standard error.
pub fn output(name: &str, command: &mut Command) -> Result<Vec<u8>> {
    let run = async { tokio::time::timeout(TIMEOUT, command.kill_on_drop(true).output()).await };
    let output = tokio::runtime::Handle::current()
        .block_on(run)
        .with_context(|| format!("{name} did not end within {TIMEOUT:?}"))?
        .with_context(|| format!("cannot start {name}"))?;
    let log = String::from_utf8_lossy(&output.stderr);
    let cause = log.lines().last().map_or_else(|| output.status.to_string(), String::from);
    ensure!(output.status.success(), "{name} failed: {cause}");
    Ok(output.stdout)
}
