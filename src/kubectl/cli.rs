//! The command line.

use clap::{Parser, Subcommand};

use crate::connection::Connection;
use crate::output::Output;
use crate::parsers::name;
use crate::template::TemplateOptions;
use crate::top::TopOptions;
use crate::verify::VerifyOptions;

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
    Top(TopOptions),
    /// Say why a pod is pending, failed to start or was stopped, and what to do
    Explain {
        /// The pod's name
        #[arg(value_parser = |text: &str| name(text.strip_prefix("pod/").unwrap_or(text)))]
        pod: String,
    },
    /// Print a ResourceClaimTemplate that is ready to apply
    Template(TemplateOptions),
    /// Check the cluster, before or after installing vramshare
    Doctor {
        /// Check this node only
        #[arg(long, value_parser = name)]
        node: Option<String>,
    },
    /// Check on a real GPU that a limit is seen, holds and is given back
    ///
    /// Exits with 1 if a check fails, and with 2 if one could not be run.
    Verify(VerifyOptions),
    /// Print a shell's completion script for kubectl-vram
    Completion { shell: clap_complete::Shell },
}
