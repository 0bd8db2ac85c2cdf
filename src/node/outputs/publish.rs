//! Keeps the node's ResourceSlice as it should be. It writes only when something differs.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use futures::StreamExt;
use k8s_openapi::api::resource::v1::{Device, ResourcePool, ResourceSlice, ResourceSliceSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use kube::api::{ListParams, PostParams};
use kube::runtime::watcher;
use kube::{Api, Client, ResourceExt};
use tokio::sync::watch;
use vramshare_api::DRIVER;
use vramshare_api::quantity::Quantity;
use vramshare_api::report::ProblemKind;
use vramshare_core::claims::Claims;
use vramshare_core::offer::Offer;

use super::announce::Announcer;
use super::slice;
use crate::client::{API_TIMEOUT, retry_pause, watch_stream};
use crate::events::Events;
use crate::inputs::inventory::Inventory;
use crate::inputs::snapshot::{Inputs, Snapshot};
use crate::readiness::{Problems, Registration};

pub struct Publisher {
    pub client: Client,
    pub node_name: String,
    pub inputs: Inputs,
    pub claims: watch::Receiver<Claims>,
    pub registration: watch::Receiver<Registration>,
    pub sharing_is_served: watch::Sender<bool>,
    pub events: Events,
    pub problems: Problems,
}

/// What the publisher knows of the API server. `None` is to be found out again.
#[derive(Default)]
struct Known {
    served: Option<Served>,
    published: Option<Published>,
}

/// The fields that the API server keeps. It drops those behind a closed feature gate without a word.
#[derive(Clone, Copy)]
struct Served {
    sharing: bool,
    taints: bool,
}

/// What the slice was last made from.
struct Published {
    inventory: Arc<Inventory>,
    offers: BTreeMap<String, Offer>,
    /// That of the slice as the API server then stored it.
    resource_version: Option<String>,
}

impl Publisher {
    pub async fn run(mut self) -> Result<()> {
        self.problems.wait_for(ProblemKind::Slice, "the ResourceSlice");
        let mut slices = watch_stream(self.api(), &self.selector());
        let mut announcer = Announcer::new(self.events.clone());
        let mut known = Known::default();
        let mut has_listed = false;
        loop {
            let outcome = tokio::time::timeout(API_TIMEOUT, self.reconcile(&mut known, &mut announcer)).await;
            let outcome = outcome.context("the API server does not answer").flatten();
            let outcome = outcome.context("cannot publish the ResourceSlice");
            if outcome.is_err() || known.published.is_some() {
                self.problems.report(ProblemKind::Slice, &outcome);
            }
            tokio::select! {
                () = self.inputs.changed() => {}
                Ok(()) = self.claims.changed() => {}
                Ok(()) = self.registration.changed() => known.published = None,
                () = tokio::time::sleep(retry_pause()), if outcome.is_err() => {}
                Some(event) = slices.next() => match event {
                    watcher::Event::Init | watcher::Event::InitApply(_) => {}
                    // A watch that starts again suggests a restarted API server, perhaps with other gates.
                    watcher::Event::InitDone if has_listed => known = Known::default(),
                    watcher::Event::InitDone => {
                        has_listed = true;
                        known.published = None;
                    }
                    watcher::Event::Apply(slice) if known.is_own_write(&slice) => {}
                    watcher::Event::Apply(_) | watcher::Event::Delete(_) => known.published = None,
                }
            }
        }
    }

    async fn reconcile(&self, known: &mut Known, announcer: &mut Announcer) -> Result<()> {
        // Nothing is published until the policy has been read, since a default could offer what that excludes.
        let Some(node_uid) = self.inputs.settings.borrow().node_uid.clone() else { return Ok(()) };
        let served = match known.served {
            Some(served) => served,
            None => self.probe().await?,
        };
        known.served = Some(served);
        self.sharing_is_served.send_replace(served.sharing);

        let snapshot = self.inputs.snapshot();
        let offers = self.offers(&snapshot, served);
        let inventory = snapshot.inventory;
        announcer.driver(&inventory);
        let is_current =
            |published: &Published| Arc::ptr_eq(&published.inventory, &inventory) && published.offers == offers;
        if !inventory.is_known || known.published.as_ref().is_some_and(is_current) {
            return Ok(());
        }

        let is_registered = *self.registration.borrow() == Registration::Accepted;
        let devices = slice::devices(&inventory.found, &offers, served.taints, is_registered);
        let stored = self.write(self.slice(devices, Some(node_uid))).await?;
        announcer.offers(&inventory, &offers);
        let resource_version = stored.and_then(|slice| slice.resource_version());
        known.published = Some(Published { inventory, offers, resource_version });
        Ok(())
    }

    /// By UUID.
    fn offers(&self, snapshot: &Snapshot, served: Served) -> BTreeMap<String, Offer> {
        let claims = self.claims.borrow();
        let mut offers = BTreeMap::new();
        for gpu in &snapshot.inventory.found.gpus {
            let offer = Offer::published(gpu, &snapshot.policy, claims.reservations(&gpu.uuid), served.sharing);
            offers.insert(gpu.uuid.clone(), offer);
        }
        offers
    }

    fn api(&self) -> Api<ResourceSlice> {
        Api::all(self.client.clone())
    }

    fn selector(&self) -> String {
        format!("spec.nodeName={},spec.driver={DRIVER}", self.node_name)
    }

    /// A dry run shows what would be dropped before any claim can rely on it.
    async fn probe(&self) -> Result<Served> {
        let taints = Some(vec![slice::taint()]);
        let device =
            Device { name: "probe".into(), allow_multiple_allocations: Some(true), taints, ..Default::default() };
        let dry_run = PostParams { dry_run: true, ..Default::default() };
        let stored = self.api().create(&dry_run, &self.slice(vec![device], None)).await?;
        let device = stored.spec.devices.into_iter().flatten().next().unwrap_or_default();
        Ok(Served { sharing: device.allow_multiple_allocations.is_some(), taints: device.taints.is_some() })
    }

    fn slice(&self, devices: Vec<Device>, node_uid: Option<String>) -> ResourceSlice {
        let name = &self.node_name;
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
        let mut existing = self.api().list(&ListParams::default().fields(&self.selector())).await?.items;
        let has_devices = wanted.spec.devices.iter().flatten().next().is_some();
        let kept = existing.pop_if(|slice| has_devices && slice.spec.pool.name == wanted.spec.pool.name);
        for surplus in existing {
            self.api().delete(&surplus.name_any(), &Default::default()).await?;
        }
        let Some(kept) = kept else {
            if !has_devices {
                return Ok(None);
            }
            return Ok(Some(self.api().create(&Default::default(), &wanted).await?));
        };
        wanted.spec.pool.generation = kept.spec.pool.generation;
        if comparable(&kept) == comparable(&wanted) {
            return Ok(Some(kept));
        }
        wanted.spec.pool.generation += 1;
        wanted.metadata = ObjectMeta { owner_references: wanted.metadata.owner_references, ..kept.metadata };
        Ok(Some(self.api().replace(&wanted.name_any(), &Default::default(), &wanted).await?))
    }
}

impl Known {
    fn is_own_write(&self, slice: &ResourceSlice) -> bool {
        self.published.as_ref().is_some_and(|published| published.resource_version == slice.resource_version())
    }
}

/// Without what the API server changes: it adds a time to a taint, and rewrites 1000 as 1k and 1024Gi as 1Ti.
fn comparable(slice: &ResourceSlice) -> (ResourceSliceSpec, &[OwnerReference]) {
    let mut spec = slice.spec.clone();
    for device in spec.devices.iter_mut().flatten() {
        device.taints.iter_mut().flatten().for_each(|taint| taint.time_added = None);
        for capacity in device.capacity.iter_mut().flat_map(BTreeMap::values_mut) {
            write_plainly(&mut capacity.value.0);
            let Some(policy) = &mut capacity.request_policy else { continue };
            let minimum = policy.valid_range.as_mut().map(|range| &mut range.min);
            policy.default.iter_mut().chain(minimum).for_each(|quantity| write_plainly(&mut quantity.0));
        }
    }
    (spec, slice.owner_references())
}

fn write_plainly(quantity: &mut String) {
    if let Some(number) = quantity.parse().ok().and_then(Quantity::count) {
        *quantity = number.to_string();
    }
}
