//! ResourceClaims. What their authors wrote freely stays undecoded until it is needed: that is quick, and a malformed
//! claim then harms no other.

use anyhow::{Context, Result};
use k8s_openapi::api::resource::v1::{
    AllocationResult, DeviceAllocationResult, DeviceClaim, DeviceRequestAllocationResult, ResourceClaim,
    ResourceClaimConsumerReference, ResourceClaimSpec, ResourceClaimStatus,
};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use vramshare_api::claim::{self, Allocated};
use vramshare_api::report::Applied;
use vramshare_api::{DRIVER, MEMORY, Mib, Mode};

use crate::cluster::Metadata;

#[derive(Deserialize)]
pub struct Claim {
    pub metadata: Metadata,
    spec: Box<RawValue>,
    #[serde(default)]
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    allocation: Option<Allocation>,
    reserved_for: Vec<ResourceClaimConsumerReference>,
    devices: Vec<DeviceStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Allocation {
    devices: Devices,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Devices {
    results: Vec<DeviceRequestAllocationResult>,
    config: Option<Box<RawValue>>,
}

#[derive(Deserialize)]
struct DeviceStatus {
    driver: String,
    device: String,
    #[serde(rename = "shareID")]
    share_id: Option<String>,
    data: Option<Box<RawValue>>,
}

/// What a claim has of one GPU.
pub struct AllocatedDevice<'a> {
    pub result: &'a DeviceRequestAllocationResult,
    pub request: Option<Mib>,
    pub limit: Option<Mib>,
    /// It is the whole GPU, with no limit.
    pub is_whole: bool,
    /// Known once the node has prepared the claim.
    pub mode: Option<Mode>,
    /// Why the claim cannot be read.
    pub problem: Option<String>,
}

impl Claim {
    pub fn is_allocated(&self) -> bool {
        self.status.allocation.is_some()
    }

    pub fn pods(&self) -> Vec<&str> {
        self.status.reserved_for.iter().filter(|it| it.resource == "pods").map(|it| &*it.name).collect()
    }

    pub fn devices(&self) -> Result<DeviceClaim> {
        Ok(decode::<ResourceClaimSpec>(&self.spec)?.devices.unwrap_or_default())
    }

    /// Our GPUs in its allocation.
    pub fn results(&self) -> impl Iterator<Item = &DeviceRequestAllocationResult> {
        self.status.allocation.iter().flat_map(|it| &it.devices.results).filter(|result| result.driver == DRIVER)
    }

    pub fn allocated_devices(&self) -> Vec<AllocatedDevice<'_>> {
        let decoded = self.decoded();
        let allocated = decoded.as_ref().map(claim::allocated);
        let allocated = allocated.as_ref().map_err(|error| *error).and_then(Result::as_ref);
        let share = |(index, result)| {
            let written: Option<&Allocated> = allocated.ok().map(|all| &all[index]);
            // The node's word wins, since it has applied the policy's bounds.
            let applied = self.applied(result);
            AllocatedDevice {
                result,
                request: applied.as_ref().map_or(reserved(result), |applied| applied.request),
                limit: applied.as_ref().map_or(written.and_then(Allocated::limit), |applied| applied.limit),
                is_whole: written.is_some_and(Allocated::is_whole) && !is_admin(result),
                mode: applied.map(|applied| applied.mode),
                problem: allocated.err().map(|error| format!("{error:#}")),
            }
        };
        self.results().enumerate().map(share).collect()
    }

    /// As much as [`claim::allocated`] reads.
    fn decoded(&self) -> Result<ResourceClaim> {
        let config = self.status.allocation.as_ref().and_then(|it| it.devices.config.as_deref());
        let results = Some(self.results().cloned().collect());
        let devices = Some(DeviceAllocationResult { results, config: config.map(decode).transpose()? });
        let allocation = Some(AllocationResult { devices, ..Default::default() });
        let status = Some(ResourceClaimStatus { allocation, ..Default::default() });
        Ok(ResourceClaim { spec: Some(decode(&self.spec)?), status, ..Default::default() })
    }

    fn applied(&self, result: &DeviceRequestAllocationResult) -> Option<Applied> {
        let mut entries = self.status.devices.iter().filter(|entry| entry.driver == DRIVER);
        let entry = entries.find(|entry| entry.device == result.device && entry.share_id == result.share_id)?;
        decode(entry.data.as_ref()?).ok()
    }
}

/// What the scheduler reserved. `None` if it gave the GPU whole, or if the amount is not sane.
pub fn reserved(result: &DeviceRequestAllocationResult) -> Option<Mib> {
    result.consumed_capacity.as_ref()?.get(MEMORY)?.0.parse().ok()
}

/// Admin access reserves nothing.
pub fn is_admin(result: &DeviceRequestAllocationResult) -> bool {
    result.admin_access == Some(true)
}

fn decode<T: DeserializeOwned>(raw: &RawValue) -> Result<T> {
    serde_json::from_str(raw.get()).context("its parameters cannot be read")
}

#[cfg(test)]
pub mod tests {
    use serde_json::json;

    use super::*;

    /// A claim with a share of `gpu-0` on `node-0`. `fields` is JSON text that ends its parameters.
    pub fn allocated(namespace: &str, name: &str, reserved: &str, fields: &str) -> Claim {
        let parameters = json!({"apiVersion": vramshare_api::API_VERSION, "kind": "GpuMemory", "more": 0});
        let claim = json!({
            "metadata": {"namespace": namespace, "name": name, "uid": name},
            "spec": {"devices": {
                "requests": [{"name": "gpu", "exactly": {"deviceClassName": DRIVER}}],
                "config": [{"opaque": {"driver": DRIVER, "parameters": parameters}}],
            }},
            "status": {
                "reservedFor": [{"resource": "pods", "name": name, "uid": "1"}],
                "allocation": {"devices": {"results": [{"request": "gpu", "driver": DRIVER, "pool": "node-0",
                    "device": "gpu-0", "shareID": "1", "consumedCapacity": {"memory": reserved}}]}},
            },
        });
        serde_json::from_str(&claim.to_string().replace(r#""more":0"#, fields)).unwrap()
    }

    #[test]
    fn a_malformed_claim_still_counts_what_it_reserves() {
        let too_deep = format!(r#""limit": {}{}"#, "[".repeat(500), "]".repeat(500));
        for (fields, problem) in [(r#""limit": "16GB""#, "16GB"), (&too_deep, "cannot be read")] {
            let claim = allocated("a", "bad", "8Gi", fields);
            let share = &claim.allocated_devices()[0];
            assert_eq!(share.request, Some(Mib::gib(8)));
            assert!(share.problem.as_ref().unwrap().contains(problem));
        }
        let overflowed = allocated("a", "bad", "-9223372036854775808", r#""limit": "1Gi""#);
        assert!(overflowed.allocated_devices()[0].problem.as_ref().unwrap().contains("not sane"));
    }
}
