//! `vramshare`, the node daemon.

mod cdi;
mod claims;
mod client;
mod config;
mod daemon;
mod events;
mod gpus;
mod http;
mod inspect;
mod install;
mod kubelet;
mod metrics;
mod offer;
mod policy;
mod publish;
mod slice;
mod watchdog;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

use config::Config;

#[derive(Parser)]
#[command(version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    config: Config,
}

#[derive(Subcommand)]
enum Command {
    /// Publish this node's GPUs and serve the kubelet
    Run(config::RunOptions),
    /// List claims, CDI files, holders and the limits in force; exit 1 on any mismatch
    Inspect,
    /// Print the GPUs that NVML reports, as JSON
    Discover,
}

fn main() -> ExitCode {
    run(Cli::parse()).unwrap_or_else(|error| {
        eprintln!("vramshare: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(Cli { command, config }: Cli) -> Result<ExitCode> {
    match command {
        Command::Run(options) => {
            tracing_subscriber::fmt()
                .json()
                .flatten_event(true)
                .with_target(false)
                .with_max_level(options.log_level)
                .init();
            // One thread is plenty: disk and NVML calls, which can stall, run on others.
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let outcome = runtime.block_on(daemon::run(config, options));
            runtime.shutdown_background();
            outcome?;
        }
        Command::Inspect => return inspect::run(&config),
        Command::Discover => {
            let driver = gpus::discover::Driver::open(&config.mounted(&config.driver_root), true)?;
            println!("{}", serde_json::to_string_pretty(&driver.discover(&[])?)?);
        }
    }
    Ok(ExitCode::SUCCESS)
}
