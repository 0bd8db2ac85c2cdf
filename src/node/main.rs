//! `vramshare`, the node daemon.

mod cdi;
mod claims;
mod client;
mod config;
mod controller;
mod daemon;
mod events;
mod http;
mod inputs;
mod inspect;
mod kubelet;
mod leader;
mod outputs;
mod readiness;
mod sockets;
mod tasks;
mod watchdog;

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

use config::Paths;
use inputs::discover::{Driver, Purpose};

#[derive(Parser)]
#[command(version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    paths: Paths,
}

#[derive(Subcommand)]
enum Command {
    /// Publish this node's GPUs and serve the kubelet
    Run(config::RunOptions),
    /// Hold namespaces to their quotas, and supply the claims of pods that ask for a share in one line
    Controller {
        #[command(flatten)]
        options: vramshare_controller::Options,
        #[command(flatten)]
        service: config::ServiceOptions,
    },
    /// List claims, CDI files, containers and the limits in force; exit 1 on any mismatch
    Inspect,
    /// Print the GPUs that NVML reports, as JSON
    Discover,
    /// In a container with a limit, check on the real GPU that it is seen, holds and is given back
    ///
    /// Exits with 1 if a check fails, and with 2 if one could not be run.
    Verify(vramshare_verify::Options),
    /// Write the built-in libvramshare.so to standard output
    #[command(hide = true)]
    Library,
}

fn main() -> ExitCode {
    run(Cli::parse()).unwrap_or_else(|error| {
        eprintln!("vramshare: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(Cli { command, paths }: Cli) -> Result<ExitCode> {
    if !matches!(command, Command::Run(_) | Command::Controller { .. }) {
        end_quietly_on_a_closed_pipe();
    }
    match command {
        Command::Run(options) => serve(options.service.log_level, daemon::run(paths, options))?,
        Command::Controller { options, service } => serve(service.log_level, controller::run(options, service))?,
        Command::Inspect => return inspect::run(&paths),
        Command::Verify(options) => return Ok(vramshare_verify::run(&options)),
        Command::Library => std::io::stdout().write_all(vramshare_interposer::LIBRARY)?,
        Command::Discover => {
            let driver = Driver::open(&paths.mounted_driver_root(), Purpose::Look)?;
            println!("{}", serde_json::to_string_pretty(&driver.discover(&[])?)?);
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn serve(log_level: tracing::Level, service: impl Future<Output = Result<()>>) -> Result<()> {
    tracing_subscriber::fmt()
        .json()
        .flatten_event(true)
        .with_current_span(false)
        .with_span_list(false)
        .with_target(false)
        .with_max_level(log_level)
        .init();
    tasks::abort_on_panic();
    // One thread is plenty: disk and NVML calls, which can stall, run on others.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(service);
    // It is never shut down, since threads that hang in the driver, or still use it, end only with the process.
    std::mem::forget(runtime);
    outcome
}

/// Rust ignores SIGPIPE, so `vramshare discover | head` would panic.
fn end_quietly_on_a_closed_pipe() {
    // SAFETY: the default action runs no code of ours.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
}
