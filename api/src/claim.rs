//! Reading a claim: what is refused, which config applies to a request, and what the claim table makes of it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::resource::v1::{
    CapacityRequirements, DeviceClaim, DeviceRequestAllocationResult, OpaqueDeviceConfiguration, ResourceClaim,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity as Text;

use crate::parameters::{GIVE_NOTHING, GpuMemory};
use crate::quantity::Quantity;
use crate::{API_VERSION, DRIVER, MEMORY, Mib, SHARES};

/// An `exactly` request, or one alternative of a `firstAvailable`.
pub struct Request<'a> {
    /// `request` or `request/subrequest`.
    pub name: String,
    pub class: &'a str,
    pub capacity: Option<&'a BTreeMap<String, Text>>,
}

pub fn requests(spec: &DeviceClaim) -> Vec<Request<'_>> {
    fn request<'a>(name: String, class: &'a str, capacity: &'a Option<CapacityRequirements>) -> Request<'a> {
        Request { name, class, capacity: capacity.as_ref().and_then(|capacity| capacity.requests.as_ref()) }
    }
    let mut all = Vec::new();
    for parent in spec.requests.iter().flatten() {
        all.extend(parent.exactly.iter().map(|it| request(parent.name.clone(), &it.device_class_name, &it.capacity)));
        for it in parent.first_available.iter().flatten() {
            all.push(request(format!("{}/{}", parent.name, it.name), &it.device_class_name, &it.capacity));
        }
    }
    all
}

/// The name by which containers ask for a request: without `/subrequest`.
pub fn parent(request: &str) -> &str {
    request.split_once('/').map_or(request, |(parent, _)| parent)
}

/// Refuses what admission refuses in a claim or template. `is_ours` picks the requests for our GPUs.
pub fn validate(spec: &DeviceClaim, is_ours: impl Fn(&Request) -> bool) -> Result<()> {
    for opaque in spec.config.iter().flatten().filter_map(|config| ours(&config.opaque)) {
        parse(opaque)?;
    }
    for request in requests(spec).iter().filter(|request| is_ours(request)) {
        asked(spec, request).with_context(|| format!("request {:?}", request.name))?;
    }
    Ok(())
}

/// Refuses what admission refuses in a DeviceClass's parameters.
pub fn parse_class_config(opaque: &OpaqueDeviceConfiguration) -> Result<GpuMemory> {
    let memory = parse(opaque).context("DeviceClass")?;
    ensure!(memory.request.is_none(), "a DeviceClass cannot reserve memory; move request to the claim, or use limit");
    Ok(memory)
}

/// What the claim itself says of one request: its winning config and its explicit `capacity.requests.memory`.
pub fn asked(spec: &DeviceClaim, request: &Request) -> Result<(Option<GpuMemory>, Option<Mib>)> {
    // Nobody would read such an entry, and the request would silently take a whole GPU.
    for OpaqueDeviceConfiguration { driver, parameters } in spec.config.iter().flatten().flat_map(|it| &it.opaque) {
        let is_astray = driver != DRIVER && parameters.0["apiVersion"] == API_VERSION;
        ensure!(!is_astray, "GpuMemory parameters are addressed to driver {driver:?}; it must be {DRIVER}");
    }
    let mut configs = spec.config.iter().flatten().filter(|config| applies(&config.requests, &request.name));
    let config = configs.rfind(|config| ours(&config.opaque).is_some()).and_then(|config| config.opaque.as_ref());
    let config = config.map(parse).transpose()?;

    let mut capacity = None;
    for (name, Text(text)) in request.capacity.into_iter().flatten() {
        match name.as_str() {
            MEMORY => capacity = Some(Mib::parse_positive(text).context("capacity.requests.memory")?),
            SHARES => ensure!(
                text.parse().is_ok_and(|shares: Quantity| shares == Quantity::ONE),
                "capacity.requests.shares is {text:?}; each allocation takes exactly 1, so leave it out"
            ),
            _ => bail!("capacity.requests has {name:?}, which no GPU publishes; the capacities are memory and shares"),
        }
    }
    match (config, capacity) {
        (Some(GpuMemory { request: Some(request), .. }), Some(capacity)) if request != capacity => {
            bail!("request {request} disagrees with capacity.requests.memory {capacity}; give only one of them")
        }
        (Some(GpuMemory { limit: Some(limit), .. }), Some(capacity)) if capacity > limit => {
            bail!("capacity.requests.memory {capacity} is above limit {limit}; lower the request or raise the limit")
        }
        (Some(config), None) if config == GpuMemory::default() => {
            bail!("its parameters have only consumers: 1, so {GIVE_NOTHING}")
        }
        _ => Ok((config, capacity)),
    }
}

/// One of our GPUs in a claim's allocation, with all that the claim and its class say about it.
#[derive(Debug)]
pub struct Allocated<'a> {
    pub result: &'a DeviceRequestAllocationResult,
    /// What the scheduler reserved. `None` where it gave the device whole.
    pub consumed: Option<Mib>,
    pub config: GpuMemory,
    /// The explicit `capacity.requests.memory`.
    pub capacity: Option<Mib>,
}

impl Allocated<'_> {
    /// Whether the claim says nothing about memory, and so has the whole GPU with no hook and no library.
    pub fn is_whole(&self) -> bool {
        self.config == GpuMemory::default() && self.capacity.is_none()
    }

    /// The hard limit of the claim table, before the policy and the GPU's size bound it.
    pub fn limit(&self) -> Option<Mib> {
        match self.config {
            GpuMemory { limit: Some(limit), .. } => Some(limit),
            GpuMemory { request: Some(_), .. } => None,
            _ if self.is_whole() => None,
            _ => self.consumed.or(self.capacity),
        }
    }
}

/// Our GPUs in the claim's allocation, in its order.
pub fn allocated(claim: &ResourceClaim) -> Result<Vec<Allocated<'_>>> {
    let allocation = claim.status.as_ref().and_then(|status| status.allocation.as_ref()?.devices.as_ref());
    let allocation = allocation.context("the claim is not allocated")?;
    let spec = claim.spec.as_ref().and_then(|spec| spec.devices.as_ref()).context("the claim has no requests")?;
    validate(spec, |_| false)?;
    let requests = requests(spec);

    let read = |result| {
        let DeviceRequestAllocationResult { request: name, consumed_capacity, .. }: &_ = result;
        let request = requests.iter().find(|request| request.name == *name).context("the claim has no such request")?;
        let (own_config, capacity) = asked(spec, request)?;
        let from_class = allocation.config.iter().flatten().filter(|config| config.source == "FromClass");
        let class_config = from_class
            .filter(|config| applies(&config.requests, name))
            .filter_map(|config| ours(&config.opaque))
            .next_back();
        let config = match own_config {
            Some(config) => config,
            None => class_config.map(parse_class_config).transpose()?.unwrap_or_default(),
        };
        let consumed = consumed_capacity.as_ref().and_then(|consumed| consumed.get(MEMORY));
        let consumed = consumed.map(|Text(text)| Mib::parse_positive(text)).transpose();
        let consumed = consumed.context("the scheduler reserved an amount that is not sane")?;
        Ok::<_, anyhow::Error>(Allocated { result, consumed, config, capacity })
    };
    let results = allocation.results.iter().flatten().filter(|result| result.driver == DRIVER);
    results.map(|result| read(result).with_context(|| format!("request {:?}", result.request))).collect()
}

fn ours(opaque: &Option<OpaqueDeviceConfiguration>) -> Option<&OpaqueDeviceConfiguration> {
    opaque.as_ref().filter(|opaque| opaque.driver == DRIVER)
}

fn parse(opaque: &OpaqueDeviceConfiguration) -> Result<GpuMemory> {
    GpuMemory::parse(&opaque.parameters.0).context("GpuMemory parameters")
}

/// Whether a config's or constraint's list of requests covers this one.
pub fn applies(scope: &Option<Vec<String>>, request: &str) -> bool {
    let scope = scope.as_deref().unwrap_or_default();
    scope.is_empty() || scope.iter().any(|name| name == request || name == parent(request))
}
