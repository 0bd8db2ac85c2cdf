//! The cluster's GPUs and classes, and from them what a claim holds or could get.

use std::collections::{BTreeMap, HashMap};

use k8s_openapi::api::resource::v1::{Device as Published, DeviceClass, ResourceSlice};
use kube::ResourceExt;
use vramshare_api::parameters::GpuMemory;
use vramshare_api::{DRIVER, MEMORY, MIG_CLASS, Mib, SIZE, claim};

use super::charge::{Charge, UNKNOWN};
use super::claim::{Claim, Hold, Want};
use super::pod::Pod;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Device {
    pub kind: Kind,
    pub size: Mib,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// The scheduler raises a smaller request to the minimum.
    Shared {
        minimum: Mib,
    },
    Whole,
    Mig,
}

/// A node's devices, by name.
pub type Devices = Vec<(String, Device)>;

pub fn devices(slice: &ResourceSlice) -> Devices {
    slice.spec.devices.iter().flatten().map(|published| (published.name.clone(), device(published))).collect()
}

fn device(published: &Published) -> Device {
    let attribute = |name| published.attributes.as_ref()?.get(name);
    let capacity = published.capacity.as_ref().and_then(|capacity| capacity.get(MEMORY));
    let range = capacity.and_then(|capacity| capacity.request_policy.as_ref()?.valid_range.as_ref());
    let kind = if attribute("type").and_then(|it| it.string.as_deref()) == Some("mig") {
        Kind::Mig
    } else if published.allow_multiple_allocations == Some(true) {
        Kind::Shared { minimum: range.and_then(|range| range.min.0.parse().ok()).unwrap_or_default() }
    } else {
        Kind::Whole
    };
    let size = capacity.and_then(|capacity| capacity.value.0.parse().ok());
    let size = size.or_else(|| Some(Mib(attribute(SIZE)?.int?.try_into().ok()?)));
    Device { kind, size: size.unwrap_or(UNKNOWN) }
}

/// A DeviceClass that selects our devices.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Class {
    pub config: Option<GpuMemory>,
    pub extended_resource: Option<String>,
}

impl Class {
    /// It is ours if a selector names the driver, or if it is among `listed`. The claims of any other get no grant, so
    /// admission keeps our devices from them.
    pub fn of(class: &DeviceClass, listed: &[String]) -> Option<Self> {
        let spec = class.spec.as_ref()?;
        let mut tests = spec.selectors.iter().flatten().filter_map(|selector| selector.cel.as_ref());
        let is_ours = listed.contains(&class.name_any()) || tests.any(|test| test.expression.contains(DRIVER));
        let mut configs = spec.config.iter().flatten().filter_map(|config| config.opaque.as_ref());
        let config = configs.rfind(|opaque| opaque.driver == DRIVER);
        is_ours.then(|| Self {
            config: config.and_then(|opaque| claim::parse_class_config(opaque).ok()),
            extended_resource: spec.extended_resource_name.clone(),
        })
    }
}

#[derive(Default)]
pub struct Fleet {
    sizes: HashMap<String, Mib>,
    /// Each distinct device, with the most devices on any node that has one.
    models: BTreeMap<Device, u64>,
    classes: HashMap<String, Class>,
}

impl Fleet {
    pub fn new<'a>(nodes: impl Iterator<Item = &'a Devices>, classes: HashMap<String, Class>) -> Self {
        let mut fleet = Self { classes, ..Self::default() };
        for devices in nodes {
            for (name, device) in devices {
                fleet.sizes.insert(name.clone(), device.size);
                let most = fleet.models.entry(*device).or_default();
                *most = (*most).max(devices.len() as u64);
            }
        }
        fleet
    }

    /// What an allocated claim holds.
    pub fn held(&self, claim: &Claim) -> Charge {
        let charge = |Hold { device, reserved, limit }: &Hold| {
            let size = self.sizes.get(device).copied().filter(|size| *size != UNKNOWN);
            // A device that is withdrawn, or has no size, counts as the largest.
            let size = size.or_else(|| self.models.keys().map(|it| it.size).filter(|size| *size != UNKNOWN).max());
            let whole = size.unwrap_or(UNKNOWN);
            match *reserved {
                Some(reserved) => share(reserved, *limit, whole.max(reserved)),
                None => Charge::both(whole),
            }
        };
        claim.holds.iter().flatten().map(charge).sum()
    }

    /// The most that a claim could get. Selectors are not evaluated, so any device of its class may be the one.
    pub fn most(&self, claim: &Claim) -> Charge {
        let most =
            |alternatives: &Vec<Want>| alternatives.iter().map(|it| self.most_of(it)).fold(Charge::NONE, Charge::max);
        claim.wants.iter().map(most).sum()
    }

    /// The requests that [`Self::most`] counts.
    pub fn counted_requests(&self, claim: &Claim) -> Vec<String> {
        let counted = claim.wants.iter().flatten().filter(|want| self.most_of(want) != Charge::NONE);
        counted.map(|want| want.name.clone()).collect()
    }

    /// The most that a pod's extended resources could get.
    pub fn most_extended(&self, pod: &Pod) -> Charge {
        let is_served = |resource: &str, class: &str| {
            let alias = self.classes.get(class).and_then(|class| class.extended_resource.as_deref());
            resource.ends_with(class) || alias == Some(resource)
        };
        let served = pod.extended.iter().filter(|it| is_served(it.resource, it.class));
        served.map(|it| self.most_of(&Want { class: it.class.into(), count: Some(it.count), ..Want::default() })).sum()
    }

    fn most_of(&self, want: &Want) -> Charge {
        let class = self.classes.get(&want.class);
        // The chart's own classes count even while they are missing, since they may be back before the pod is placed.
        if class.is_none() && ![DRIVER, MIG_CLASS].contains(&&*want.class) {
            return Charge::NONE;
        }
        let config = want.config.or(class.and_then(|class| class.config)).unwrap_or_default();
        let limit = config.limit.or(want.capacity.filter(|_| config.request.is_none()));
        let on = |(device, per_node): (&Device, &u64)| {
            let is_in_class = match device.kind {
                Kind::Mig => want.class != DRIVER,
                _ => want.class != MIG_CLASS,
            };
            let each = match (device.kind, want.capacity) {
                _ if !is_in_class => return None,
                (_, Some(capacity)) if capacity > device.size => return None,
                // It publishes no capacity, so no request for one matches it.
                (Kind::Whole, Some(_)) => return None,
                (Kind::Shared { minimum }, Some(capacity)) => share(capacity.max(minimum), limit, device.size),
                _ => Charge::both(device.size),
            };
            Some(each.times(want.count.unwrap_or(*per_node)))
        };
        self.models.iter().filter_map(on).reduce(Charge::max).unwrap_or_else(|| {
            // No such device is published yet. A share still has its amounts, so an autoscaler gets to see its pod.
            let reserved = want.capacity.filter(|_| want.class == DRIVER).unwrap_or(UNKNOWN);
            share(reserved, limit, UNKNOWN).times(want.count.unwrap_or(u64::MAX))
        })
    }
}

/// A share's limit counts as no less than its reservation, and as no more than its GPU.
fn share(reserved: Mib, limit: Option<Mib>, size: Mib) -> Charge {
    Charge { reserved, limit: limit.unwrap_or(size).min(size).max(reserved) }
}
