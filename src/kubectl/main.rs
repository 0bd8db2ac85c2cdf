//! `kubectl vram`: who holds each GPU's memory, why a pod waits, and whether the cluster is fit to share GPUs.

mod claims;
mod cli;
mod cluster;
mod complete;
mod connection;
mod daemons;
mod doctor;
mod explain;
mod finding;
mod forward;
mod gpus;
mod output;
mod parsers;
mod proxy;
mod quotas;
mod slices;
mod table;
mod template;
mod terminal;
mod text;
mod top;
mod verify;

use std::io;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use cli::{Cli, Command};
use cluster::Cluster;

/// What a shell reports for a program that SIGPIPE ended.
const CLOSED_PIPE: u8 = 141;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match run().await {
        Ok(code) => code,
        Err(error) if is_closed_pipe(&error) => CLOSED_PIPE.into(),
        Err(error) => complain(&error, ExitCode::FAILURE),
    }
}

fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

fn complain(error: &anyhow::Error, code: ExitCode) -> ExitCode {
    let _ = terminal::print_error(error);
    code
}

async fn run() -> Result<ExitCode> {
    if let Some(words) = complete::words_from_kubectl() {
        terminal::print(&complete::answer(&words).await)?;
        return Ok(ExitCode::SUCCESS);
    }
    let Cli { command, connection, output } = Cli::parse();
    let connect = || Cluster::connect(&connection);
    match command {
        Command::Top(options) => top::run(&connect().await?, &options, output).await?,
        Command::Explain { pod } => explain::run(&connect().await?, &pod, output).await?,
        Command::Template(options) => template::run(&options, connection.namespace.as_deref(), output)?,
        Command::Doctor { node } => return doctor::run(&connect().await?, node.as_deref(), output).await,
        Command::Verify(options) => {
            let outcome = verify::run(&connection, &options, output).await;
            return Ok(outcome.unwrap_or_else(|error| complain(&error, verify::NOT_RUN.into())));
        }
        Command::Completion { shell } => terminal::print(&complete::script(shell))?,
    }
    Ok(ExitCode::SUCCESS)
}
