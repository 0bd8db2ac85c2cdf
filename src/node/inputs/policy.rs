//! Follows the GpuSharingPolicy that applies to this node.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use futures::StreamExt;
use k8s_openapi::api::core::v1::Node;
use kube::core::{DeserializeGuard, PartialObjectMeta};
use kube::runtime::watcher::Event;
use kube::{Api, Client, ResourceExt};
use tokio::sync::watch;
use vramshare_api::policy::{EnforcementSetting, GpuSharingPolicy, GpuSharingPolicySpec as Policy, select};
use vramshare_api::report::Reason;
use vramshare_enforce::files::{self, Durability};

use crate::client::watch_stream;
use crate::config::{LOCK_TIMEOUT, Paths, RunOptions};
use crate::events::{Events, Notice};
use crate::tasks::{blocking, set_if_changed};

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub policy: Arc<Policy>,
    /// `None` until the API server has shown the node and the policies. Until then `policy` is the last one seen.
    pub node_uid: Option<String>,
}

pub struct PolicyFollower {
    node_name: String,
    enforcement_off: bool,
    events: Events,
    settings: watch::Sender<Settings>,
    saved_at: PathBuf,
    saved: Option<Policy>,
    /// By name. `None` until the first list is complete.
    policies: Option<BTreeMap<String, GpuSharingPolicy>>,
    /// The list that is arriving.
    listing: BTreeMap<String, GpuSharingPolicy>,
}

impl PolicyFollower {
    pub fn new(paths: &Paths, options: &RunOptions, events: Events) -> (Self, watch::Receiver<Settings>) {
        let saved_at = paths.plugin_dir().join("policy.json");
        let saved: Option<Policy> = std::fs::read(&saved_at).ok().and_then(|json| serde_json::from_slice(&json).ok());
        let policy = with_kill_switch(saved.clone().unwrap_or_default(), options.enforcement_off);
        let (settings, receiver) = watch::channel(Settings { policy, node_uid: None });
        let follower = Self {
            node_name: options.node_name.clone(),
            enforcement_off: options.enforcement_off,
            policies: None,
            listing: BTreeMap::new(),
            events,
            settings,
            saved_at,
            saved,
        };
        (follower, receiver)
    }

    pub async fn run(mut self, client: Client) -> Result<()> {
        let mut policy_events = watch_stream(Api::<DeserializeGuard<GpuSharingPolicy>>::all(client.clone()), "");
        let own_node = format!("metadata.name={}", self.node_name);
        let mut node_events = watch_stream(Api::<PartialObjectMeta<Node>>::all(client), &own_node);
        let mut node = None;
        loop {
            tokio::select! {
                Some(event) = policy_events.next() => self.update(event),
                Some(event) = node_events.next() => if let Event::Apply(seen) | Event::InitApply(seen) = event {
                    node = Some(seen);
                },
            }
            let (Some(node), Some(policies)) = (&node, &self.policies) else { continue };
            let winner = select(policies.values(), node.labels());
            let policy = winner.map(|policy| policy.spec.clone()).unwrap_or_default();
            let in_force = with_kill_switch(policy.clone(), self.enforcement_off);
            if set_if_changed(&self.settings, Settings { policy: in_force, node_uid: node.uid() }) {
                tracing::info!(policy = winner.map(|policy| policy.name_any()), "a policy applies");
            }
            if let Err(error) = self.save(policy).await {
                tracing::warn!("a restart without the API server would use an older policy: {error:#}");
            }
        }
    }

    fn update(&mut self, event: Event<DeserializeGuard<GpuSharingPolicy>>) {
        match event {
            Event::Init => self.listing.clear(),
            Event::InitApply(policy) => {
                let entry = self.readable(policy);
                self.listing.extend(entry);
            }
            Event::InitDone => self.policies = Some(std::mem::take(&mut self.listing)),
            Event::Apply(policy) => {
                let entry = self.readable(policy);
                self.policies.get_or_insert_default().extend(entry);
            }
            Event::Delete(policy) => {
                self.policies.get_or_insert_default().remove(&policy.name_any());
            }
        }
    }

    /// A policy with its name. One that cannot be read counts as it last could.
    fn readable(&self, policy: DeserializeGuard<GpuSharingPolicy>) -> Option<(String, GpuSharingPolicy)> {
        let name = policy.name_any();
        let policy = match policy.0 {
            Ok(policy) => policy,
            Err(invalid) => {
                let message = format!("GpuSharingPolicy {name} cannot be read: {}", invalid.error);
                self.events.on_node(Notice::new(Reason::InvalidPolicy, message));
                self.policies.as_ref()?.get(&name)?.clone()
            }
        };
        Some((name, policy))
    }

    async fn save(&mut self, policy: Policy) -> Result<()> {
        if self.saved.as_ref() == Some(&policy) {
            return Ok(());
        }
        let path = self.saved_at.clone();
        let json = serde_json::to_vec_pretty(&policy)?;
        blocking(move || {
            let _lock = files::lock(&path.with_extension("lock"), Some(LOCK_TIMEOUT))?;
            files::replace(&path, &json, 0o644, Durability::OnDisk)
        })
        .await?;
        self.saved = Some(policy);
        Ok(())
    }
}

fn with_kill_switch(mut policy: Policy, enforcement_off: bool) -> Arc<Policy> {
    if enforcement_off {
        policy.enforcement = EnforcementSetting::Off;
    }
    Arc::new(policy)
}
