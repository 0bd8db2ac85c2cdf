//! `verify`: runs `vramshare verify` in a pod with a claim, and removes both again.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::{Value, json};
use vramshare_api::Mib;

use crate::cluster::{CORE, Cluster, DRA};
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

/// Without `has_namespace` the pod runs beside the daemons, where their image can be pulled.
pub async fn run(
    mut cluster: Cluster,
    options: &VerifyOptions,
    has_namespace: bool,
    output: Option<Output>,
) -> Result<ExitCode> {
    let daemons = daemons::list(&cluster, options.node.as_deref()).await;
    let daemons = daemons.map_err(|refusal| anyhow!(refusal.of("list the daemons' pods")))?;
    let place = options.node.as_ref().map_or("any node".into(), |node| format!("node {node}"));
    let daemon = daemons.into_values().max_by_key(|daemon| daemon.is_ready());
    let daemon = daemon.with_context(|| format!("vramshare does not run on {place}; see `kubectl vram doctor`"))?.0;
    if !has_namespace {
        cluster.namespace = daemon.namespace().unwrap_or_default();
    }

    let (templates, pods) = (cluster.namespaced(DRA, "resourceclaimtemplates"), cluster.namespaced(CORE, "pods"));
    let mut template = template::with_limit(options.limit)?;
    template["metadata"] = json!({"generateName": "vramshare-verify-"});
    let created = cluster.create(&templates, &template).await;
    let created = created.map_err(|refusal| anyhow!(refusal.of("create a ResourceClaimTemplate")))?;
    let name = created["metadata"]["name"].as_str().unwrap_or_default();

    let is_data = matches!(output, Some(Output::Json | Output::Yaml));
    let work = async {
        let pod = pod(name, &json!(daemon)["spec"], options.node.as_deref(), is_data);
        cluster.create(&pods, &pod).await.map_err(|refusal| anyhow!(refusal.of("create a pod")))?;
        let exit_code = wait_for_exit(&cluster, name, options.timeout).await?;
        let log = cluster.page(&format!("{pods}/{name}/log")).await;
        print_report(&log.map_err(|refusal| anyhow!(refusal.of("read the pod's log")))?, output)?;
        // Any other code means that the program was stopped, as the watchdog does when a limit does not hold.
        Ok(ExitCode::from(if matches!(exit_code, 0 | 2) { exit_code as u8 } else { 1 }))
    };
    let outcome =
        tokio::select! { outcome = work => outcome, _ = tokio::signal::ctrl_c() => Err(anyhow!("interrupted")) };
    for path in [format!("{pods}/{name}"), format!("{templates}/{name}")] {
        if let Some(refusal) = cluster.delete(&path).await.err().filter(|refusal| !refusal.is_not_found()) {
            eprintln!("warning: {}", terminal::clean(&refusal.of(&format!("delete {path}"))));
        }
    }
    outcome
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
    let (path, start) = (format!("{}/{name}", cluster.namespaced(CORE, "pods")), Instant::now());
    loop {
        let pod: Pod = cluster.get(&path).await.map_err(|refusal| anyhow!(refusal.of("read the pod")))?;
        let state = pod.status.and_then(|status| status.container_statuses?.pop()?.state).unwrap_or_default();
        let timeout = if state.running.is_some() { time_to_start.saturating_add(TIME_TO_RUN) } else { time_to_start };
        match state.terminated {
            Some(ended) if ended.reason.as_deref() != Some("StartError") => return Ok(ended.exit_code),
            None if start.elapsed() < timeout => tokio::time::sleep(POLL).await,
            _ => {
                explain::run(cluster, name, None).await?;
                bail!("the pod did not run to its end");
            }
        }
    }
}

fn print_report(log: &str, output: Option<Output>) -> Result<()> {
    let as_text = || log.lines().map(|line| terminal::clean(line) + "\n").collect();
    // What a library wrote to stderr may come before the report.
    let data = log.find("{\n").and_then(|start| serde_json::from_str::<Value>(&log[start..]).ok());
    terminal::print(&output::format(output.filter(|_| data.is_some()), &data, as_text)?)
}
