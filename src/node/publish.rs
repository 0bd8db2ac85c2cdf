//! Keeps the node's ResourceSlice as it should be. It writes only when something differs.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use futures::StreamExt;
use k8s_openapi::api::resource::v1::{Device, ResourcePool, ResourceSlice, ResourceSliceSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use kube::api::{ListParams, PostParams};
use kube::runtime::watcher;
use kube::{Api, ResourceExt};
use vramshare_api::report::Reason;
use vramshare_api::{DRIVER, Mode};

use crate::client::{API_TIMEOUT, RETRY_PAUSE, watch_stream};
use crate::daemon::Node;
use crate::gpus::Discovery;
use crate::offer::Offer;
use crate::slice;

pub const TOPIC: &str = "the ResourceSlice";

/// The fields that the API server keeps. It drops those behind a closed feature gate without a word.
#[derive(Clone, Copy, PartialEq)]
struct Served {
    sharing: bool,
    taints: bool,
}

struct Publisher {
    node: Arc<Node>,
    api: Api<ResourceSlice>,
    selector: String,
    served: Option<Served>,
    /// What the slice was last made from, and the slice as the API server then stored it.
    published: Option<(Discovery, Vec<Offer>, Option<ResourceSlice>)>,
    /// The last Event of each kind for each GPU.
    announced: BTreeMap<(String, &'static str), (Reason, String)>,
}

pub async fn run(node: Arc<Node>) {
    let selector = format!("spec.nodeName={},spec.driver={DRIVER}", node.options.node_name);
    let api = Api::<ResourceSlice>::all(node.client.clone());
    let mut slices = watch_stream(api.clone(), &selector);
    let (mut inventory, mut settings, mut holds) = (node.inventory.clone(), node.settings.clone(), node.holds.clone());
    let mut is_registered = node.is_registered.subscribe();
    let mut publisher = Publisher { node, api, selector, served: None, published: None, announced: BTreeMap::new() };
    let mut has_listed = false;
    loop {
        let outcome =
            tokio::time::timeout(API_TIMEOUT, publisher.reconcile()).await.context("the API server does not answer");
        let outcome = outcome.flatten().context("cannot publish the ResourceSlice");
        if outcome.is_err() || publisher.published.is_some() {
            publisher.node.report(TOPIC, &outcome);
        }
        tokio::select! {
            _ = inventory.changed() => {}
            _ = settings.changed() => {}
            _ = holds.changed() => {}
            _ = is_registered.changed() => publisher.published = None,
            () = tokio::time::sleep(RETRY_PAUSE), if outcome.is_err() => {}
            Some(event) = slices.next() => match event {
                // A watch that starts again suggests a restarted API server, perhaps with other gates.
                watcher::Event::InitDone if std::mem::replace(&mut has_listed, true) => {
                    (publisher.served, publisher.published) = (None, None);
                }
                watcher::Event::Apply(slice) if publisher.is_own_write(&slice) => {}
                watcher::Event::Init | watcher::Event::InitApply(_) => {}
                _ => publisher.published = None,
            }
        }
    }
}

impl Publisher {
    fn is_own_write(&self, slice: &ResourceSlice) -> bool {
        let stored = self.published.as_ref().and_then(|(.., stored)| stored.as_ref());
        stored.is_some_and(|stored| stored.resource_version() == slice.resource_version())
    }

    async fn reconcile(&mut self) -> Result<()> {
        // Until the policy has been read, a default could publish what the administrator excluded.
        let Some(node_uid) = self.node.settings.borrow().node_uid.clone() else { return Ok(()) };
        let served = match self.served {
            Some(served) => served,
            None => *self.served.insert(self.probe().await?),
        };
        let (found, offers) = {
            let (inventory, settings, holds) =
                (self.node.inventory.borrow(), self.node.settings.borrow(), self.node.holds.borrow());
            let hold = |uuid| holds.get(uuid).copied().unwrap_or_default();
            let offer = |gpu| Offer::new(gpu, &settings.policy, hold(&gpu.uuid), served.sharing);
            let offers: Vec<Offer> = inventory.found.gpus.iter().map(offer).collect();
            let is_current = self.published.as_ref().is_some_and(|(a, b, _)| (a, b) == (&inventory.found, &offers));
            ((inventory.is_known && !is_current).then(|| inventory.found.clone()), offers)
        };
        let problem =
            self.node.inventory.borrow().problem.as_ref().map(|why| format!("no GPU takes new claims: {why}"));
        self.note(
            "",
            "driver",
            Reason::GpuUnavailable,
            problem,
            Some((Reason::GpuRecovered, "the NVIDIA driver works".into())),
        );
        let Some(found) = found else { return Ok(()) };
        let devices = slice::devices(&found, &offers, served.taints, *self.node.is_registered.borrow());
        let stored = self.write(self.slice(devices, Some(node_uid))).await?;
        self.announce(&found, &offers);
        self.published = Some((found, offers, stored));
        Ok(())
    }

    /// A dry run shows what would be dropped before any claim can rely on it.
    async fn probe(&self) -> Result<Served> {
        let taints = Some(vec![slice::taint()]);
        let device =
            Device { name: "probe".into(), allow_multiple_allocations: Some(true), taints, ..Default::default() };
        let dry_run = PostParams { dry_run: true, ..Default::default() };
        let stored = self.api.create(&dry_run, &self.slice(vec![device], None)).await?;
        let device = stored.spec.devices.into_iter().flatten().next().unwrap_or_default();
        Ok(Served { sharing: device.allow_multiple_allocations.is_some(), taints: device.taints.is_some() })
    }

    fn slice(&self, devices: Vec<Device>, node_uid: Option<String>) -> ResourceSlice {
        let name = &self.node.options.node_name;
        let owner = |uid| OwnerReference {
            api_version: "v1".into(),
            kind: "Node".into(),
            name: name.clone(),
            uid,
            controller: Some(true),
            block_owner_deletion: None,
        };
        let prefix: String = format!("00000-{DRIVER}-{name}").chars().take(56).collect();
        ResourceSlice {
            metadata: ObjectMeta {
                generate_name: Some(format!("{}-", prefix.trim_end_matches(['.', '-']))),
                owner_references: node_uid.map(|uid| vec![owner(uid)]),
                ..Default::default()
            },
            spec: ResourceSliceSpec {
                driver: DRIVER.into(),
                node_name: Some(name.clone()),
                pool: ResourcePool { name: name.clone(), generation: 1, resource_slice_count: 1 },
                devices: Some(devices),
                ..Default::default()
            },
        }
    }

    /// Leaves the node with this one slice, or with none if it has no devices.
    async fn write(&self, mut wanted: ResourceSlice) -> Result<Option<ResourceSlice>> {
        let mut existing = self.api.list(&ListParams::default().fields(&self.selector)).await?.items;
        let has_devices = wanted.spec.devices.iter().flatten().next().is_some();
        let kept = existing.pop_if(|slice| has_devices && slice.spec.pool.name == wanted.spec.pool.name);
        for surplus in existing {
            self.api.delete(&surplus.name_any(), &Default::default()).await?;
        }
        let Some(kept) = kept else {
            return Ok(if has_devices { Some(self.api.create(&Default::default(), &wanted).await?) } else { None });
        };
        wanted.spec.pool.generation = kept.spec.pool.generation;
        if comparable(&kept) == comparable(&wanted) {
            return Ok(Some(kept));
        }
        wanted.spec.pool.generation += 1;
        wanted.metadata = ObjectMeta { owner_references: wanted.metadata.owner_references, ..kept.metadata };
        Ok(Some(self.api.replace(&wanted.name_any(), &Default::default(), &wanted).await?))
    }

    fn announce(&mut self, found: &Discovery, offers: &[Offer]) {
        let is_off = offers.iter().any(|offer| offer.mode == Mode::Off);
        let off =
            is_off.then(|| "GPU memory limits are not enforced on this node; scheduling still counts memory".into());
        if !offers.is_empty() {
            self.note(
                "",
                "switch",
                Reason::EnforcementOff,
                off,
                Some((Reason::EnforcementOn, "GPU memory limits are enforced again".into())),
            );
        }
        for (gpu, offer) in found.gpus.iter().zip(offers).filter(|(_, offer)| !offer.is_excluded) {
            let uuid = &gpu.uuid;
            let whole = offer.whole_reason.as_ref().filter(|_| gpu.parent.is_none());
            self.note(
                uuid,
                "whole",
                Reason::GpuNotShared,
                whole.map(|why| format!("{uuid} is offered only whole: {why}")),
                None,
            );
            let fault = offer.fault.as_ref().map(|why| format!("{uuid} takes no new claims: {why}"));
            self.note(
                uuid,
                "fault",
                Reason::GpuUnavailable,
                fault,
                Some((Reason::GpuRecovered, format!("{uuid} takes claims again"))),
            );
        }
    }

    /// Raises an Event when a state begins or changes, and `ending` when it is over.
    fn note(
        &mut self,
        gpu: &str,
        topic: &'static str,
        reason: Reason,
        state: Option<String>,
        ending: Option<(Reason, String)>,
    ) {
        let key = (gpu.to_owned(), topic);
        let event = match state.map(|message| (reason, message)) {
            Some(event) => (self.announced.insert(key, event.clone()).as_ref() != Some(&event)).then_some(event),
            None => self.announced.remove(&key).and(ending),
        };
        if let Some((reason, message)) = event {
            self.node.events.on_node(reason, message);
        }
    }
}

/// Without the time that the API server adds to a taint.
fn comparable(slice: &ResourceSlice) -> (ResourceSliceSpec, &[OwnerReference]) {
    let mut spec = slice.spec.clone();
    let taints = spec.devices.iter_mut().flatten().flat_map(|device| device.taints.iter_mut().flatten());
    taints.for_each(|taint| taint.time_added = None);
    (spec, slice.owner_references())
}
