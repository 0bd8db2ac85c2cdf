//! `verify`: runs `vramshare verify` in a pod with a claim, and removes both again.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use k8s_openapi::api::core::v1::{ContainerState, Pod};
use kube::ResourceExt;
use serde_json::{Value, json};
use vramshare_api::Mib;

use crate::cluster::{CORE, Cluster, DRA};
use crate::connection::Connection;
use crate::output::{self, Output};
use crate::parsers;
use crate::{daemons, explain, template, terminal};

/// The exit code for what could not be run.
pub const NOT_RUN: u8 = 2;
const POLL: Duration = Duration::from_millis(250);
/// `vramshare verify` ends within a minute.
const TIME_TO_RUN: Duration = Duration::from_secs(70);

#[derive(clap::Args)]
#[group(skip)]
pub struct VerifyOptions {
    /// The node to try [default: any with room]
    #[arg(long, value_parser = parsers::name)]
    node: Option<String>,
    /// The claim's limit
    #[arg(long, value_name = "SIZE", default_value = "4Gi", value_parser = Mib::parse_positive, allow_hyphen_values = true)]
    limit: Mib,
    /// How long the pod may take to start
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = parsers::timeout)]
    timeout: Duration,
}

pub async fn run(connection: &Connection, options: &VerifyOptions, output: Option<Output>) -> Result<ExitCode> {
    let mut cluster = Cluster::connect(connection).await?;
    let daemon = find_daemon(&cluster, options.node.as_deref()).await?;
    // By default the pod runs beside the daemons, where their image can be pulled.
    if connection.namespace.is_none() {
        cluster.namespace = daemon.namespace().unwrap_or_default();
    }

    let name = create_template(&cluster, options.limit).await?;
    let outcome = tokio::select! {
        outcome = run_pod(&cluster, &name, &daemon, options, output) => outcome,
        _ = tokio::signal::ctrl_c() => Err(anyhow!("interrupted")),
    };
    remove(&cluster, &cluster.namespaced(CORE, &format!("pods/{name}"))).await;
    remove(&cluster, &cluster.namespaced(DRA, &format!("resourceclaimtemplates/{name}"))).await;
    outcome
}

/// The pod of a daemon, and of a ready one if there is any.
async fn find_daemon(cluster: &Cluster, node: Option<&str>) -> Result<Pod> {
    let daemons = daemons::list(cluster, node).await;
    let daemons = daemons.map_err(|refusal| anyhow!(refusal.of("list the daemons' pods")))?;
    let working = daemons.into_values().filter_map(|pods| pods.into_iter().next());
    let Some(daemon) = working.max_by_key(|daemon| daemon.is_ready()) else {
        let place = node.map_or("any node".into(), |node| format!("node {node}"));
        bail!("vramshare does not run on {place}; see `kubectl vram doctor`");
    };
    Ok(daemon.pod)
}

/// Returns its name, which the pod takes too.
async fn create_template(cluster: &Cluster, limit: Mib) -> Result<String> {
    let mut template = template::with_limit(limit)?;
    template["metadata"] = json!({"generateName": "vramshare-verify-"});
    let created = cluster.create(&cluster.namespaced(DRA, "resourceclaimtemplates"), &template).await;
    let created = created.map_err(|refusal| anyhow!(refusal.of("create a ResourceClaimTemplate")))?;
    Ok(created["metadata"]["name"].as_str().unwrap_or_default().into())
}

async fn run_pod(
    cluster: &Cluster,
    name: &str,
    daemon: &Pod,
    options: &VerifyOptions,
    output: Option<Output>,
) -> Result<ExitCode> {
    let pods = cluster.namespaced(CORE, "pods");
    let is_data = matches!(output, Some(Output::Json | Output::Yaml));
    let pod = pod(name, &json!(daemon)["spec"], options.node.as_deref(), is_data);
    cluster.create(&pods, &pod).await.map_err(|refusal| anyhow!(refusal.of("create a pod")))?;
    let exit_code = wait_for_exit(cluster, name, options.timeout).await?;

    let log = cluster.page(&format!("{pods}/{name}/log")).await;
    let log = log.map_err(|refusal| anyhow!(refusal.of("read the pod's log")))?;
    print_report(&log, output)?;
    Ok(match u8::try_from(exit_code) {
        Ok(0) => ExitCode::SUCCESS,
        Ok(NOT_RUN) => NOT_RUN.into(),
        // Any other code is a failure, since the watchdog stops the program when a limit does not hold.
        _ => ExitCode::FAILURE,
    })
}

async fn remove(cluster: &Cluster, path: &str) {
    if let Err(refusal) = cluster.delete(path).await
        && !refusal.is_not_found()
    {
        eprintln!("warning: {}", terminal::clean(&refusal.of(&format!("delete {path}"))));
    }
}

/// An unprivileged pod with the daemon's image. The chart's `templates/test.yaml` has the same one.
fn pod(name: &str, daemon: &Value, node: Option<&str>, is_data: bool) -> Value {
    let command: &[&str] = if is_data { &["vramshare", "verify", "--json"] } else { &["vramshare", "verify"] };
    let affinity = node.map(|node| {
        let terms = json!([{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}]);
        json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}})
    });
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": false,
        "affinity": affinity,
        "tolerations": daemon["tolerations"],
        "imagePullSecrets": daemon["imagePullSecrets"],
        "resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": name}],
        "containers": [{
            "name": "verify",
            "image": daemon["containers"][0]["image"],
            "imagePullPolicy": daemon["containers"][0]["imagePullPolicy"],
            "command": command,
            "resources": {"claims": [{"name": "gpu"}]},
            "securityContext": {
                "runAsNonRoot": true, "runAsUser": 65534, "allowPrivilegeEscalation": false,
                "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]},
                "seccompProfile": {"type": "RuntimeDefault"},
            },
        }],
    }})
}

/// For a pod that does not start, this prints why.
async fn wait_for_exit(cluster: &Cluster, name: &str, time_to_start: Duration) -> Result<i32> {
    let path = cluster.namespaced(CORE, &format!("pods/{name}"));
    let start = Instant::now();
    loop {
        let pod: Pod = cluster.get(&path).await.map_err(|refusal| anyhow!(refusal.of("read the pod")))?;
        let state = container_state(&pod).cloned().unwrap_or_default();
        if let Some(end) = state.terminated {
            if end.reason.as_deref() == Some("StartError") {
                break;
            }
            return Ok(end.exit_code);
        }
        let timeout = if state.running.is_some() { time_to_start.saturating_add(TIME_TO_RUN) } else { time_to_start };
        if start.elapsed() >= timeout {
            break;
        }
        tokio::time::sleep(POLL).await;
    }
    explain::run(cluster, name, None).await?;
    bail!("the pod did not run to its end");
}

fn container_state(pod: &Pod) -> Option<&ContainerState> {
    let containers = pod.status.as_ref()?.container_statuses.as_ref()?;
    containers.last()?.state.as_ref()
}

/// A log without a report in JSON is printed as it is, whatever format was asked for.
fn print_report(log: &str, output: Option<Output>) -> Result<()> {
    let as_text: String = log.lines().map(|line| terminal::clean(line) + "\n").collect();
    match json_report(log) {
        Some(report) => terminal::print(&output::format(output, &report, || as_text)?),
        None => terminal::print(&as_text),
    }
}

/// Skips what comes before the report, since a library may have written to stderr.
fn json_report(log: &str) -> Option<Value> {
    let start = log.find("{\n")?;
    serde_json::from_str(&log[start..]).ok()
}
