//! Each GPU's and container's figures, for the usage page and the metrics.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use vramshare_api::report::{ContainerUsage, GpuUsage};
use vramshare_core::claims::{Claims, Reservations};
use vramshare_core::gpu::Gpu;
use vramshare_core::offer::Offer;
use vramshare_enforce::container::LimitedContainer;
use vramshare_enforce::gpu_state::Containers;
use vramshare_enforce::meter::Usage;

use crate::inputs::snapshot::Snapshot;

/// What the watchdog last saw on each GPU that it watches.
#[derive(Clone, Default)]
pub struct Readings {
    seen: Arc<Mutex<HashMap<String, Seen>>>,
    /// Why it cannot see or act on some of them.
    faults: Arc<Mutex<BTreeMap<String, String>>>,
}

struct Seen {
    containers: Arc<Containers>,
    /// `None` if the reading failed.
    usage: Option<Usage>,
}

impl Readings {
    pub fn set(&self, gpu: &str, containers: Arc<Containers>, usage: Option<Usage>) {
        self.seen.lock().unwrap().insert(gpu.into(), Seen { containers, usage });
    }

    pub fn remove(&self, gpu: &str) {
        self.seen.lock().unwrap().remove(gpu);
    }

    /// Gives those of before.
    pub fn replace_faults(&self, faults: BTreeMap<String, String>) -> BTreeMap<String, String> {
        std::mem::replace(&mut self.faults.lock().unwrap(), faults)
    }
}

pub fn gpus(snapshot: &Snapshot, claims: &Claims, readings: &Readings, sharing_is_served: bool) -> Vec<GpuUsage> {
    let (seen, faults) = (readings.seen.lock().unwrap(), readings.faults.lock().unwrap());
    let of_gpu = |gpu: &Gpu| {
        let reservations = claims.reservations(&gpu.uuid);
        let offer = Offer::published(gpu, &snapshot.policy, reservations, sharing_is_served);
        GpuUsage {
            watchdog_fault: faults.get(&gpu.uuid).cloned(),
            ..gpu_usage(gpu, offer, reservations, seen.get(&gpu.uuid))
        }
    };
    snapshot.inventory.found.gpus.iter().map(of_gpu).collect()
}

fn gpu_usage(gpu: &Gpu, offer: Offer, reservations: Reservations, seen: Option<&Seen>) -> GpuUsage {
    let usage = seen.and_then(|seen| seen.usage.as_ref());
    let containers = seen.map_or(&[][..], |seen| &seen.containers.running);
    // A container with the whole GPU has no limit, so all its memory would pass for unexplained.
    let usage_if_all_limited = usage.filter(|_| reservations.unlimited == 0);
    let reserved = match offer.capacity {
        Some(capacity) if reservations.exclusive > 0 => capacity,
        _ => reservations.reserved,
    };
    GpuUsage {
        uuid: gpu.uuid.clone(),
        compute_mode: gpu.compute_mode,
        mode: offer.enforcement.mode(),
        mode_reason: offer.enforcement_reason,
        max_shares: if offer.whole_reason.is_some() { 1 } else { offer.max_shares },
        whole_reason: offer.whole_reason,
        fault: offer.fault,
        watchdog_fault: None,
        capacity: offer.capacity,
        reserved,
        shares: reservations.shared + reservations.exclusive,
        used: usage.map(|usage| usage.reading.total),
        unexplained: usage_if_all_limited.and_then(|usage| usage.unexplained),
        unexplained_pinned: usage_if_all_limited.map(|usage| usage.reading.foreign),
        containers: containers.iter().map(|container| container_usage(container, usage)).collect(),
    }
}

fn container_usage(container: &LimitedContainer, usage: Option<&Usage>) -> ContainerUsage {
    ContainerUsage {
        namespace: container.name.namespace.clone(),
        pod: container.name.pod.clone(),
        container: container.name.container.clone(),
        claims: container.shares.iter().map(|share| share.claim.clone()).collect(),
        bounds: container.bounds(),
        ceiling: container.ceiling(),
        used: usage.and_then(|usage| usage.reading.used_by(container.id())),
    }
}
