//! The node's prepared claims, with sums for each GPU that are kept as claims come and go.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use vramshare_api::Mib;

use crate::prepared::{Access, PreparedClaim, PreparedDevice, Resources, share_key};

#[derive(Debug, Default)]
pub struct Claims {
    by_uid: HashMap<String, Arc<PreparedClaim>>,
    /// Only GPUs that a claim holds are here.
    by_gpu: BTreeMap<String, OnGpu>,
}

#[derive(Debug, Default)]
struct OnGpu {
    reservations: Reservations,
    /// By [`share_key`].
    shares: BTreeMap<String, Resources>,
}

/// What the claims on one GPU add up to. Admin access does not count.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Reservations {
    pub reserved: Mib,
    /// How many allocations have each kind of access.
    pub shared: u32,
    pub exclusive: u32,
    /// How many of either kind no limit bounds.
    pub unlimited: u32,
}

impl Reservations {
    pub fn of(device: &PreparedDevice) -> Self {
        let unlimited = device.resources.is_none().into();
        match device.access {
            Access::Shared { reserved } => Self { reserved, shared: 1, exclusive: 0, unlimited },
            Access::Exclusive => Self { reserved: Mib(0), shared: 0, exclusive: 1, unlimited },
            Access::Admin => Self::default(),
        }
    }

    pub fn add(&mut self, device: &PreparedDevice) {
        let Self { reserved, shared, exclusive, unlimited } = Self::of(device);
        self.reserved = self.reserved + reserved;
        self.shared += shared;
        self.exclusive += exclusive;
        self.unlimited += unlimited;
    }

    fn remove(&mut self, device: &PreparedDevice) {
        let Self { reserved, shared, exclusive, unlimited } = Self::of(device);
        self.reserved = self.reserved - reserved;
        self.shared -= shared;
        self.exclusive -= exclusive;
        self.unlimited -= unlimited;
    }
}

impl Claims {
    pub fn get(&self, uid: &str) -> Option<&Arc<PreparedClaim>> {
        self.by_uid.get(uid)
    }

    pub fn to_vec(&self) -> Vec<Arc<PreparedClaim>> {
        self.by_uid.values().cloned().collect()
    }

    pub fn is_empty(&self) -> bool {
        self.by_uid.is_empty()
    }

    pub fn held_gpus(&self) -> impl Iterator<Item = &String> {
        self.by_gpu.keys()
    }

    pub fn holds(&self, gpu: &str) -> bool {
        self.by_gpu.contains_key(gpu)
    }

    pub fn reservations(&self, gpu: &str) -> Reservations {
        self.by_gpu.get(gpu).map(|on_gpu| on_gpu.reservations).unwrap_or_default()
    }

    /// By [`share_key`].
    pub fn shares(&self, gpu: &str) -> BTreeMap<String, Resources> {
        self.by_gpu.get(gpu).map(|on_gpu| on_gpu.shares.clone()).unwrap_or_default()
    }

    /// Replaces any claim with the same UID.
    pub fn insert(&mut self, claim: Arc<PreparedClaim>) {
        self.remove(&claim.uid);
        for (index, device) in claim.devices.iter().enumerate() {
            if device.access == Access::Admin {
                continue;
            }
            let on_gpu = self.by_gpu.entry(device.gpu.clone()).or_default();
            on_gpu.reservations.add(device);
            if let Some(resources) = device.resources {
                on_gpu.shares.insert(share_key(&claim.uid, index), resources);
            }
        }
        self.by_uid.insert(claim.uid.clone(), claim);
    }

    pub fn remove(&mut self, uid: &str) -> Option<Arc<PreparedClaim>> {
        let claim = self.by_uid.remove(uid)?;
        for (index, device) in claim.devices.iter().enumerate() {
            let Some(on_gpu) = self.by_gpu.get_mut(&device.gpu) else { continue };
            on_gpu.reservations.remove(device);
            on_gpu.shares.remove(&share_key(uid, index));
            if on_gpu.reservations == Reservations::default() {
                self.by_gpu.remove(&device.gpu);
            }
        }
        Some(claim)
    }
}
