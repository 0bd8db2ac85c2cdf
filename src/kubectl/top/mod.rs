//! `top`: each GPU with the pods that hold it.

mod report;
mod view;

use std::collections::{BTreeSet, HashMap};
use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use futures::future::join_all;
use vramshare_api::report::NodeUsage;

use crate::cluster::{Cluster, MAX_PROXIED_NODES};
use crate::gpus::ClusterGpus;
use crate::output::{self, Output};
use crate::parsers;
use crate::{daemons, terminal, text};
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
    let frame = async || {
        let report = gather(cluster, options).await?;
        output::format(output, &report, || view::render(&report, output == Some(Output::Wide)))
    };
    let mut start = Instant::now();
    let mut text = frame().await?;
    if !options.watch {
        return terminal::print(&text);
    }
    let (before, after) = match output {
        Some(Output::Json) => ("", ""),
        Some(Output::Yaml) => ("---\n", ""),
        _ if std::io::stdout().is_terminal() => (CLEAR_SCREEN, ""),
        _ => ("", "\n"),
    };
    loop {
        // Not through `print`, which drops escape sequences under NO_COLOR.
        std::io::stdout().write_all(before.as_bytes())?;
        terminal::print(&(text + after))?;
        text = loop {
            // A large cluster is asked less often.
            tokio::time::sleep(REFRESH.max(start.elapsed() * 4).min(REFRESH * 10)).await;
            start = Instant::now();
            match frame().await {
                Ok(text) => break text,
                Err(error) => writeln!(std::io::stderr(), "error: {}", terminal::clean(&format!("{error:#}")))?,
            }
        };
    }
}

async fn gather(cluster: &Cluster, options: &TopOptions) -> Result<TopReport> {
    let node = options.node.as_deref();
    let cluster_gpus = ClusterGpus::load(cluster, node).await;
    let refusals = [cluster_gpus.gpus.as_ref().err(), cluster_gpus.claims.as_ref().err()];
    if let Some(refusal) = refusals.iter().flatten().find(|refusal| !refusal.is_forbidden()) {
        return Err((*refusal).clone().into());
    }
    if let [Some(_), Some(refusal)] = refusals {
        return Err(anyhow!(refusal.of(&format!("list ResourceClaims in namespace {}", cluster.namespace))));
    }
    let namespace = (!options.all_namespaces || !cluster_gpus.has_all_claims).then_some(&*cluster.namespace);
    let mut report = TopReport::new(&cluster_gpus, namespace, node);
    let nodes = report.gpus.iter().map(|gpu| gpu.node.clone()).collect();
    let (usages, notes) = live_use(cluster, nodes).await;
    report.add_use(&usages);
    report.notes.extend(notes.map(|why| format!("Use is left out {why}.")));
    Ok(report)
}

/// By node, and why any is missing.
async fn live_use(cluster: &Cluster, nodes: BTreeSet<String>) -> (HashMap<String, NodeUsage>, Option<String>) {
    let none = |why| (HashMap::new(), why);
    let only = match nodes.len() {
        0 => return none(None),
        1 => nodes.first().map(String::as_str),
        2..=MAX_PROXIED_NODES => None,
        _ => return none(Some(format!("above {MAX_PROXIED_NODES} nodes; choose one with --node"))),
    };
    let daemons = match daemons::list(cluster, only).await {
        Ok(daemons) => daemons,
        Err(refusal) => return none(Some(format!("because {}", refusal.of("list the daemons' pods")))),
    };
    let ask = async |node: &String| match daemons.get(node) {
        Some(daemon) => daemon.usage(cluster).await.map_err(|refusal| refusal.of("reach the daemon by pods/proxy")),
        None => Err("no daemon runs there".into()),
    };
    let (mut usages, mut silent, mut first_reason) = (HashMap::new(), Vec::new(), None);
    for (node, answer) in nodes.iter().zip(join_all(nodes.iter().map(ask)).await) {
        match answer {
            Ok(usage) => drop(usages.insert(node.clone(), usage)),
            Err(reason) => {
                silent.push(node);
                first_reason.get_or_insert(reason);
            }
        }
    }
    (usages, first_reason.map(|reason| format!("for {}: {reason}", text::some_of(&silent))))
}
