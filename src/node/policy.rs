//! Follows the GpuSharingPolicy that applies to this node.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use futures::StreamExt;
use k8s_openapi::api::core::v1::Node;
use kube::core::{DeserializeGuard, PartialObjectMeta};
use kube::runtime::watcher::Event;
use kube::{Api, Client, ResourceExt};
use tokio::sync::watch;
use vramshare_api::policy::{Enforcement, GpuSharingPolicy, GpuSharingPolicySpec as Policy, select};
use vramshare_api::report::Reason;
use vramshare_enforce::files::{self, Sync};

use crate::client::watch_stream;
use crate::config::{Config, RunOptions};
use crate::daemon::{blocking, set_if_changed};
use crate::events::Events;

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub policy: Policy,
    /// `None` until the API server has shown the node and the policies. Until then `policy` is the last one seen.
    pub node_uid: Option<String>,
}

struct Follower {
    saved_at: PathBuf,
    saved: Option<Policy>,
    enforcement_off: bool,
}

pub fn start(client: Client, config: &Config, options: &RunOptions, events: Events) -> watch::Receiver<Settings> {
    let saved_at = config.plugin_dir().join("policy.json");
    let saved = std::fs::read(&saved_at).ok().and_then(|json| serde_json::from_slice(&json).ok());
    let mut follower = Follower { saved_at, saved, enforcement_off: options.enforcement_off };
    let (sender, receiver) = watch::channel(follower.settings(follower.saved.clone().unwrap_or_default(), None));

    let mut policy_events = watch_stream(Api::<DeserializeGuard<GpuSharingPolicy>>::all(client.clone()), "");
    let mut node_events =
        watch_stream(Api::<PartialObjectMeta<Node>>::all(client), &format!("metadata.name={}", options.node_name));
    tokio::spawn(async move {
        let (mut node, mut policies) = (None, Policies::default());
        loop {
            tokio::select! {
                Some(event) = policy_events.next() => policies.update(event, &events),
                Some(event) = node_events.next() => if let Event::Apply(seen) | Event::InitApply(seen) = event {
                    node = Some(seen);
                },
            }
            let (Some(node), Some(policies)) = (&node, &policies.listed) else { continue };
            let winner = select(policies.values(), node.labels());
            let policy = winner.map(|policy| policy.spec.clone()).unwrap_or_default();
            if set_if_changed(&sender, follower.settings(policy.clone(), node.uid())) {
                tracing::info!(policy = winner.map(|policy| policy.name_any()), "a policy applies");
            }
            if let Err(error) = follower.save(policy).await {
                tracing::warn!("a restart without the API server would use an older policy: {error:#}");
            }
        }
    });
    receiver
}

impl Follower {
    fn settings(&self, policy: Policy, node_uid: Option<String>) -> Settings {
        let enforcement = if self.enforcement_off { Enforcement::Off } else { policy.enforcement };
        Settings { policy: Policy { enforcement, ..policy }, node_uid }
    }

    async fn save(&mut self, policy: Policy) -> Result<()> {
        if self.saved.as_ref() != Some(&policy) {
            let (path, json) = (self.saved_at.clone(), serde_json::to_vec_pretty(&policy)?);
            blocking(move || {
                let _lock = files::lock(&path.with_extension("lock"), crate::daemon::LOCK_PATIENCE)?;
                files::replace(&path, &json, 0o644, Sync::ToDisk)
            })
            .await?;
            self.saved = Some(policy);
        }
        Ok(())
    }
}

#[derive(Default)]
struct Policies {
    /// By name. `None` until the first list is complete.
    listed: Option<BTreeMap<String, GpuSharingPolicy>>,
    listing: BTreeMap<String, GpuSharingPolicy>,
}

impl Policies {
    fn update(&mut self, event: Event<DeserializeGuard<GpuSharingPolicy>>, events: &Events) {
        // A policy that cannot be read counts as it last could.
        let readable = |policy: DeserializeGuard<GpuSharingPolicy>| {
            let name = policy.name_any();
            let policy = policy.0.map_err(|invalid| {
                events.on_node(
                    Reason::InvalidPolicy,
                    format!("GpuSharingPolicy {name} cannot be read: {}", invalid.error),
                );
            });
            Some((name.clone(), policy.ok().or_else(|| self.listed.as_ref()?.get(&name).cloned())?))
        };
        match event {
            Event::Init => self.listing.clear(),
            Event::InitApply(policy) => self.listing.extend(readable(policy)),
            Event::InitDone => self.listed = Some(std::mem::take(&mut self.listing)),
            Event::Apply(policy) => {
                let policy = readable(policy);
                self.listed.get_or_insert_default().extend(policy);
            }
            Event::Delete(policy) => drop(self.listed.get_or_insert_default().remove(&policy.name_any())),
        }
    }
}
