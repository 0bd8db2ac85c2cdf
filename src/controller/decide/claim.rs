//! The little that the controller keeps of a claim.

use k8s_openapi::api::resource::v1::{DeviceClaim, DeviceRequestAllocationResult, ResourceClaim};
use kube::ResourceExt;
use vramshare_api::parameters::GpuMemory;
use vramshare_api::{DRIVER, MEMORY, Mib, claim};

use super::charge::Charge;

/// The annotation without which admission lets no claim under a quota be allocated: `RESERVED,LIMIT,UID,REQUEST...`.
/// The UID keeps it from passing to a copy of the claim. Only the requests that it names may get our devices.
pub const GRANT: &str = "controller.vramshare.io/grant";
/// The annotation that names the controller's template from which a claim was made.
pub const MADE_FROM: &str = "controller.vramshare.io/template";
/// The scheduler's annotation on the claims that it makes for extended resources.
const EXTENDED: &str = "resource.kubernetes.io/extended-resource-claim";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Claim {
    pub uid: String,
    pub grant: Option<Charge>,
    pub granted_requests: Vec<String>,
    /// The alternatives of each request. Empty once it is allocated.
    pub wants: Vec<Vec<Want>>,
    /// Our devices in its allocation, if it has one.
    pub holds: Option<Vec<Hold>>,
    /// The UID of the pod whose extended resources it stands for.
    pub extended_for: Option<String>,
    pub template: Option<String>,
    pub is_deleted: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Want {
    /// `request` or `request/subrequest`.
    pub name: String,
    pub class: String,
    /// `None` is all devices of a node.
    pub count: Option<u64>,
    pub capacity: Option<Mib>,
    pub config: Option<GpuMemory>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Hold {
    pub device: String,
    /// `None` is the whole device, here and in `limit`.
    pub reserved: Option<Mib>,
    pub limit: Option<Mib>,
}

impl Claim {
    pub fn of(claim: &ResourceClaim) -> Self {
        let uid = claim.uid().unwrap_or_default();
        let annotations = claim.annotations();
        let holds = holds(claim);
        let spec = claim.spec.as_ref().and_then(|spec| spec.devices.as_ref());
        let owner = claim.owner_references().first().filter(|_| annotations.contains_key(EXTENDED));
        let (grant, requests) = annotations.get(GRANT).and_then(|text| read_grant(text, &uid)).unzip();
        Self {
            grant,
            granted_requests: requests.unwrap_or_default(),
            wants: spec.filter(|_| holds.is_none()).map(wants).unwrap_or_default(),
            extended_for: owner.map(|pod| pod.uid.clone()),
            template: annotations.get(MADE_FROM).cloned(),
            is_deleted: claim.metadata.deletion_timestamp.is_some(),
            holds,
            uid,
        }
    }

    pub fn grant_text(&self, Charge { reserved, limit }: Charge, requests: &[String]) -> String {
        format!("{reserved},{limit},{},{}", self.uid, requests.join(","))
    }

    pub fn is_allocated_for(&self, pod_uid: &str) -> bool {
        self.holds.is_some() && self.extended_for.as_deref() == Some(pod_uid)
    }
}

fn read_grant(text: &str, uid: &str) -> Option<(Charge, Vec<String>)> {
    let mut parts = text.split(',');
    let charge = Charge { reserved: parts.next()?.parse().ok()?, limit: parts.next()?.parse().ok()? };
    (parts.next()? == uid).then(|| (charge, parts.map(String::from).collect()))
}

/// A request that cannot be read counts as whole devices. One with admin access reserves nothing.
fn wants(spec: &DeviceClaim) -> Vec<Vec<Want>> {
    let mut requests = claim::requests(spec).into_iter();
    let mut want = |mode: &Option<String>, count: Option<i64>| {
        let request = requests.next()?;
        let (config, capacity) = claim::asked(spec, &request).unwrap_or((Some(GpuMemory::default()), None));
        let count = (mode.as_deref() != Some("All")).then(|| count.unwrap_or(1).unsigned_abs());
        Some(Want { class: request.class.into(), name: request.name, count, capacity, config })
    };
    let mut wants = Vec::new();
    for parent in spec.requests.iter().flatten() {
        let mut alternatives = Vec::with_capacity(1);
        if let Some(it) = &parent.exactly {
            alternatives.extend(want(&it.allocation_mode, it.count).filter(|_| it.admin_access != Some(true)));
        }
        alternatives.extend(parent.first_available.iter().flatten().flat_map(|it| want(&it.allocation_mode, it.count)));
        wants.push(alternatives);
    }
    wants.shrink_to_fit();
    wants
}

fn holds(claim: &ResourceClaim) -> Option<Vec<Hold>> {
    let allocation = claim.status.as_ref()?.allocation.as_ref()?;
    let results = allocation.devices.iter().flat_map(|devices| devices.results.iter().flatten());
    // The node refuses a claim that cannot be read, but the scheduler has reserved for it all the same.
    let mut limits = claim::allocated(claim).unwrap_or_default().into_iter().map(|allocated| allocated.limit());
    let hold = |result: &DeviceRequestAllocationResult| {
        let limit = limits.next().flatten();
        let consumed = result.consumed_capacity.as_ref().and_then(|consumed| consumed.get(MEMORY));
        let reserved = consumed.and_then(|text| Mib::parse_positive(&text.0).ok());
        (result.admin_access != Some(true)).then(|| Hold { device: result.device.clone(), reserved, limit })
    };
    let mut holds: Vec<Hold> = results.filter(|result| result.driver == DRIVER).filter_map(hold).collect();
    holds.shrink_to_fit();
    Some(holds)
}
