//! `explain`: gathers what the user may see of one pod. The reasoning is in the modules below.

mod fit;
mod pending;
mod placed;

use anyhow::{Result, anyhow};
use futures::future::join_all;
use k8s_openapi::api::core::v1::{Event, Pod, PodSpec, PodStatus};
use kube::ResourceExt;
use serde::de::IgnoredAny;
use serde_json::json;

use crate::claims::Claim;
use crate::cluster::{Answer, CORE, Cluster, DRA};
use crate::finding::{self, Finding, Level};
use crate::output::{self, Output};
use crate::table::Cell;
use crate::terminal::{self, BOLD};

/// One pod, with its claims and Events.
struct PodFacts {
    spec: PodSpec,
    status: PodStatus,
    claims: Vec<Claim>,
    /// About the claims that could not be had.
    claim_findings: Vec<Finding>,
    /// The newest first.
    events: Answer<Vec<Event>>,
}

pub async fn run(cluster: &Cluster, name: &str, output: Option<Output>) -> Result<()> {
    let namespace = &cluster.namespace;
    let pod = cluster.get(&cluster.namespaced(CORE, &format!("pods/{name}"))).await;
    let pod: Pod = pod.map_err(|refusal| match refusal.is_not_found() {
        true => anyhow!("namespace {namespace} has no pod {name}"),
        false => refusal.into(),
    })?;
    let pod = PodFacts::load(cluster, pod).await;
    let (state, findings) = match &pod.spec.node_name {
        None => ("is pending".into(), pending::explain(cluster, &pod).await),
        Some(node) => (format!("{} on {node}", placed::state(&pod)), placed::explain(&pod)),
    };
    let summary = format!("Pod {namespace}/{name} {state}.");
    let data = json!({"namespace": namespace, "pod": name, "summary": summary, "findings": findings});
    let for_people = || format!("{}\n\n{}", Cell::new(BOLD, &summary), finding::render(&findings, true));
    terminal::print(&output::format(output, &data, for_people)?)
}

impl PodFacts {
    async fn load(cluster: &Cluster, pod: Pod) -> Self {
        let query = format!("fieldSelector=involvedObject.uid={}", pod.uid().unwrap_or_default());
        let (spec, status) = (pod.spec.unwrap_or_default(), pod.status.unwrap_or_default());
        let path = cluster.namespaced(CORE, "events");
        let claims = join_all(sources(&spec, &status).into_iter().map(|source| source.fetch(cluster)));
        let (mut events, claims) = tokio::join!(cluster.list::<Event>(&path, &query), claims);
        let time = |it: &Event| it.last_timestamp.as_ref().map(|it| it.0).or(it.event_time.as_ref().map(|it| it.0));
        events.iter_mut().for_each(|events| events.sort_by_key(|event| std::cmp::Reverse(time(event))));

        let mut pod = Self { spec, status, claims: Vec::new(), claim_findings: Vec::new(), events };
        for claim in claims {
            match claim {
                Ok(claim) => pod.claims.push(claim),
                Err(finding) => pod.claim_findings.push(finding),
            }
        }
        pod
    }

    /// The message of the newest Event with this reason.
    fn event(&self, reason: impl ToString) -> Option<&str> {
        let reason = Some(reason.to_string());
        self.events.iter().flatten().find(|event| event.reason == reason)?.message.as_deref()
    }
}

enum ClaimSource<'a> {
    Claim(&'a str),
    /// No claim has been made from it yet.
    Template(&'a str),
}

fn sources<'a>(spec: &'a PodSpec, status: &'a PodStatus) -> Vec<ClaimSource<'a>> {
    let listed = spec.resource_claims.iter().flatten().filter_map(|entry| {
        let generated = status.resource_claim_statuses.iter().flatten().find(|it| it.name == entry.name);
        let name = entry.resource_claim_name.as_deref().or_else(|| generated?.resource_claim_name.as_deref());
        name.map(ClaimSource::Claim).or(entry.resource_claim_template_name.as_deref().map(ClaimSource::Template))
    });
    let extended = status.extended_resource_claim_status.iter().map(|it| ClaimSource::Claim(&it.resource_claim_name));
    listed.chain(extended).collect()
}

impl ClaimSource<'_> {
    async fn fetch(self, cluster: &Cluster) -> Result<Claim, Finding> {
        let path = |resource, name| cluster.namespaced(DRA, &format!("{resource}/{name}"));
        let (kind, name, refusal, fix) = match self {
            Self::Claim(name) => match cluster.get(&path("resourceclaims", name)).await {
                Ok(claim) => return Ok(claim),
                Err(refusal) => ("ResourceClaim", name, refusal, "Create it, or correct resourceClaimName.".into()),
            },
            Self::Template(name) => match cluster.get::<IgnoredAny>(&path("resourceclaimtemplates", name)).await {
                Ok(_) => return Err(Level::Warn.of("claim", format!("No claim has been made from {name} yet."))),
                Err(refusal) => {
                    let namespace = &cluster.namespace;
                    let command =
                        format!("kubectl vram template -n {namespace} --limit 8Gi {name} | kubectl apply -f -");
                    ("ResourceClaimTemplate", name, refusal, format!("Create it, for example: {command}"))
                }
            },
        };
        Err(match refusal.is_not_found() {
            true => Level::Fail.of("claim", format!("{kind} {name} does not exist in this namespace.")).fix(fix),
            false => Level::Unknown.of("claim", format!("Not seen: {}.", refusal.of(&format!("read {kind} {name}")))),
        })
    }
}
