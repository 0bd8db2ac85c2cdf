//! `make bench`: measures the release build on real nodes, beside the floor and any peer.

mod cluster;
mod container;
mod controller;
mod hook;
mod plugin;
mod report;

use std::path::PathBuf;
use std::time::Instant;

use clap::{Parser, ValueEnum};

use plugin::Subject;
use report::Report;

#[derive(Parser)]
struct Options {
    /// The parts to run [default: all]
    #[arg(value_enum)]
    parts: Vec<Part>,
    /// A shell command that runs another DRA plugin on the node, in the foreground
    #[arg(long, requires_all = ["peer_socket", "peer_driver"])]
    peer_command: Option<String>,
    /// That plugin's DRA socket
    #[arg(long)]
    peer_socket: Option<String>,
    /// That plugin's driver name
    #[arg(long)]
    peer_driver: Option<String>,
    /// A command that does nothing in the peer's hook program, such as `nvidia-cdi-hook noop`
    #[arg(long)]
    peer_hook: Option<String>,
    /// Times the hooks that standard input describes. The benchmark runs this on the node.
    #[arg(long, hide = true)]
    time_hook: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// Calls on the plugin's socket, start-up, memory, the hook and the watchdog
    Plugin,
    /// The hook beside restarting borrowers
    Restarts,
    /// Pod starts, admission, reaction times and load on the API server
    Pods,
    /// Pods that ask in one line, quotas, and the controller with 1,000 and 10,000 claims
    Controller,
    /// kubectl vram on 100 and 1,000 nodes
    Kubectl,
}

fn main() {
    let options = Options::parse();
    if options.time_hook {
        return hook::time_here();
    }
    let (mut report, runs) = (Report::default(), |part| options.parts.is_empty() || options.parts.contains(&part));
    let peer = options.peer_command.zip(options.peer_driver);
    let peer = peer.map(|(command, driver)| Subject { command, socket: options.peer_socket, driver });
    if runs(Part::Plugin) {
        plugin::measure(&mut report, peer.as_ref(), options.peer_hook.as_deref());
    }
    if runs(Part::Restarts) {
        hook::measure_among_restarts(&mut report);
    }
    if runs(Part::Pods) {
        cluster::pods(&mut report);
    }
    if runs(Part::Controller) {
        controller::at_work(&mut report);
        controller::at_rest(&mut report);
    }
    if runs(Part::Kubectl) {
        cluster::kubectl(&mut report);
    }
    let path: PathBuf = e2e::programs().with_file_name("bench.json");
    std::fs::write(&path, serde_json::to_vec_pretty(&report).unwrap()).unwrap();
    println!("{report}\nNVML is simulated. The figures are also in {}.", path.display());
}

fn milliseconds<T>(action: impl FnOnce() -> T) -> f64 {
    let start = Instant::now();
    action();
    start.elapsed().as_secs_f64() * 1000.0
}

fn median(samples: impl IntoIterator<Item = f64>) -> f64 {
    let mut samples = Vec::from_iter(samples);
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

/// The median time of `count` runs.
fn median_time<T>(count: usize, mut action: impl FnMut() -> T) -> f64 {
    median((0..count).map(|_| milliseconds(&mut action)))
}

/// Polls more closely than tests do.
fn until(mut is_true: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_true() {
        assert!(start.elapsed() < e2e::PATIENCE * 3, "timed out");
        std::thread::sleep((start.elapsed() / 50).max(std::time::Duration::from_millis(1)));
    }
}
