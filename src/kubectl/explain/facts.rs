//! Gathers what the user may see of one pod.

use std::cmp::Reverse;

use futures::future::join_all;
use k8s_openapi::api::core::v1::{Event, Pod, PodCondition, PodSpec, PodStatus};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use serde::de::IgnoredAny;
use vramshare_api::shorthand::TEMPLATE_PREFIX;

use crate::claims::Claim;
use crate::cluster::{Answer, CORE, Cluster, DRA, Refusal};
use crate::finding::{Finding, Level};

/// One pod, with its claims and Events.
pub struct PodFacts {
    pub spec: PodSpec,
    pub status: PodStatus,
    pub claims: Vec<Claim>,
    /// About the claims that could not be had.
    pub claim_findings: Vec<Finding>,
    /// The newest first.
    pub events: Answer<Vec<Event>>,
}

impl PodFacts {
    pub async fn load(cluster: &Cluster, pod: Pod) -> Self {
        let uid = pod.uid().unwrap_or_default();
        let spec = pod.spec.unwrap_or_default();
        let status = pod.status.unwrap_or_default();
        let fetches = claim_sources(&spec, &status).into_iter().map(|source| source.fetch(cluster));
        let (events, fetched) = tokio::join!(list_events(cluster, &uid), join_all(fetches));

        let mut claims = Vec::new();
        let mut claim_findings = Vec::new();
        for outcome in fetched {
            match outcome {
                Ok(claim) => claims.push(claim),
                Err(finding) => claim_findings.push(finding),
            }
        }
        Self { spec, status, claims, claim_findings, events }
    }

    /// The newest Event with this reason.
    pub fn event(&self, reason: impl ToString) -> Option<&Event> {
        let reason = Some(reason.to_string());
        self.events.iter().flatten().find(|event| event.reason == reason)
    }

    pub fn event_message(&self, reason: impl ToString) -> Option<&str> {
        self.event(reason)?.message.as_deref()
    }

    pub fn condition(&self, kind: &str) -> Option<&PodCondition> {
        self.status.conditions.iter().flatten().find(|condition| condition.type_ == kind)
    }
}

async fn list_events(cluster: &Cluster, pod_uid: &str) -> Answer<Vec<Event>> {
    let query = format!("fieldSelector=involvedObject.uid={pod_uid}");
    let mut events: Vec<Event> = cluster.list(&cluster.namespaced(CORE, "events"), &query).await?;
    events.sort_by_key(|event| Reverse(last_seen(event)));
    Ok(events)
}

/// The old Events API fills in one field, and the new one another.
fn last_seen(event: &Event) -> Option<Timestamp> {
    match &event.last_timestamp {
        Some(time) => Some(time.0),
        None => event.event_time.as_ref().map(|time| time.0),
    }
}

enum ClaimSource<'a> {
    Claim(&'a str),
    /// No claim has been made from it yet.
    Template(&'a str),
}

fn claim_sources<'a>(spec: &'a PodSpec, status: &'a PodStatus) -> Vec<ClaimSource<'a>> {
    let mut sources = Vec::new();
    for entry in spec.resource_claims.iter().flatten() {
        if let Some(name) = &entry.resource_claim_name {
            sources.push(ClaimSource::Claim(name));
        } else if let Some(name) = generated_claim(status, &entry.name) {
            sources.push(ClaimSource::Claim(name));
        } else if let Some(name) = &entry.resource_claim_template_name {
            sources.push(ClaimSource::Template(name));
        }
    }
    if let Some(extended) = &status.extended_resource_claim_status {
        sources.push(ClaimSource::Claim(&extended.resource_claim_name));
    }
    sources
}

/// The name of the claim that was made from a template for this entry of the pod's `resourceClaims`.
fn generated_claim<'a>(status: &'a PodStatus, entry: &str) -> Option<&'a str> {
    let generated = status.resource_claim_statuses.iter().flatten().find(|generated| generated.name == entry)?;
    generated.resource_claim_name.as_deref()
}

impl ClaimSource<'_> {
    async fn fetch(self, cluster: &Cluster) -> Result<Claim, Finding> {
        match self {
            Self::Claim(name) => {
                let claim = cluster.get(&cluster.namespaced(DRA, &format!("resourceclaims/{name}"))).await;
                let fix = "Create it, or correct resourceClaimName.";
                claim.map_err(|refusal| not_fetched(&format!("ResourceClaim {name}"), &refusal, fix))
            }
            Self::Template(name) => Err(check_template(cluster, name).await),
        }
    }
}

async fn check_template(cluster: &Cluster, name: &str) -> Finding {
    let path = cluster.namespaced(DRA, &format!("resourceclaimtemplates/{name}"));
    match cluster.get::<IgnoredAny>(&path).await {
        Ok(_) => Level::Warn.of("claim", format!("No claim has been made from {name} yet.")),
        Err(refusal) if name.starts_with(TEMPLATE_PREFIX) => {
            let fix = "The vramshare controller makes it. Run `kubectl vram doctor`.";
            not_fetched(&format!("ResourceClaimTemplate {name}"), &refusal, fix)
        }
        Err(refusal) => {
            let command = format!("kubectl vram template -n {} --limit 8Gi {name}", cluster.namespace);
            let fix = format!("Create it, for example: {command} | kubectl apply -f -");
            not_fetched(&format!("ResourceClaimTemplate {name}"), &refusal, &fix)
        }
    }
}

fn not_fetched(object: &str, refusal: &Refusal, fix_if_missing: &str) -> Finding {
    if refusal.is_not_found() {
        Level::Fail.of("claim", format!("{object} does not exist in this namespace.")).fix(fix_if_missing)
    } else {
        Level::Unknown.of("claim", format!("Not seen: {}.", refusal.of(&format!("read {object}"))))
    }
}
