//! `top`: each GPU with the pods that hold it.

mod live_use;
mod report;
mod view;

use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use crate::cluster::Cluster;
use crate::gpus::ClusterGpus;
use crate::output::{self, Output};
use crate::{parsers, quotas, terminal};
use live_use::LiveUse;
use report::TopReport;

const REFRESH: Duration = Duration::from_secs(2);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
#[group(skip)]
pub struct TopOptions {
    /// List the pods of all namespaces
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Show this node only
    #[arg(long, value_parser = parsers::name)]
    node: Option<String>,
    /// Refresh until interrupted
    #[arg(short, long)]
    watch: bool,
}

pub async fn run(cluster: &Cluster, options: &TopOptions, output: Option<Output>) -> Result<()> {
    if options.watch {
        return watch(cluster, options, output).await;
    }
    terminal::print(&frame(cluster, options, output).await?)
}

/// Only an error in the first frame ends it. A later one is printed, and the next frame is tried.
async fn watch(cluster: &Cluster, options: &TopOptions, output: Option<Output>) -> Result<()> {
    let mut start = Instant::now();
    print_frame(&frame(cluster, options, output).await?, output)?;
    loop {
        // The pause grows with the time that a frame took, so that a large cluster is asked less often.
        tokio::time::sleep((start.elapsed() * 4).clamp(REFRESH, REFRESH * 10)).await;
        start = Instant::now();
        match frame(cluster, options, output).await {
            Ok(text) => print_frame(&text, output)?,
            Err(error) => terminal::print_error(&error)?,
        }
    }
}

/// Sets the frame apart from the others.
fn print_frame(text: &str, output: Option<Output>) -> Result<()> {
    match output {
        Some(Output::Json) => terminal::print(text),
        Some(Output::Yaml) => terminal::print(&format!("---\n{text}")),
        _ if std::io::stdout().is_terminal() => {
            // Not through `print`, which drops escape sequences under NO_COLOR.
            std::io::stdout().write_all(CLEAR_SCREEN.as_bytes())?;
            terminal::print(text)
        }
        _ => terminal::print(&format!("{text}\n")),
    }
}

async fn frame(cluster: &Cluster, options: &TopOptions, output: Option<Output>) -> Result<String> {
    let report = gather(cluster, options).await?;
    output::format(output, &report, || view::render(&report, output == Some(Output::Wide)))
}

async fn gather(cluster: &Cluster, options: &TopOptions) -> Result<TopReport> {
    let node = options.node.as_deref();
    let cluster_gpus = ClusterGpus::load(cluster, node).await;
    // One forbidden list only leaves figures out. Any other refusal is an error.
    match (&cluster_gpus.gpus, &cluster_gpus.claims) {
        (Err(refusal), _) | (_, Err(refusal)) if !refusal.is_forbidden() => return Err(refusal.clone().into()),
        (Err(_), Err(refusal)) => bail!(refusal.of(&format!("list ResourceClaims in namespace {}", cluster.namespace))),
        _ => {}
    }
    let lists_all_namespaces = options.all_namespaces && cluster_gpus.has_all_claims;
    let namespace = if lists_all_namespaces { None } else { Some(cluster.namespace.as_str()) };
    let mut report = TopReport::new(&cluster_gpus, namespace, node);

    match quotas::list(cluster, namespace).await {
        Ok(budgets) => report.quotas = budgets,
        Err(refusal) => report.notes.push(format!("Quotas are left out: {}.", refusal.of("list ResourceQuotas"))),
    }

    let nodes = report.gpus.iter().map(|gpu| gpu.node.as_str()).collect();
    let live_use = LiveUse::load(cluster, nodes).await;
    report.add_use(&live_use.by_node);
    report.notes.extend(live_use.note);
    Ok(report)
}
