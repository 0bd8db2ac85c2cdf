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
use vramshare_api::claim;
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
pub struct AllocatedDevice {
    pub node: String,
    /// The GPU's name in the slice.
    pub name: String,
    /// `None` where nothing is reserved by amount, even if there is a limit.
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

    pub fn pods(&self) -> Vec<String> {
        let pods = self.status.reserved_for.iter().filter(|consumer| consumer.resource == "pods");
        pods.map(|pod| pod.name.clone()).collect()
    }

    pub fn devices(&self) -> Result<DeviceClaim> {
        Ok(decode::<ResourceClaimSpec>(&self.spec)?.devices.unwrap_or_default())
    }

    /// Our GPUs in its allocation.
    pub fn results(&self) -> impl Iterator<Item = &DeviceRequestAllocationResult> {
        let results = self.status.allocation.iter().flat_map(|allocation| &allocation.devices.results);
        results.filter(|result| result.driver == DRIVER)
    }

    /// A claim that cannot be read still gives its devices, each with the problem.
    pub fn allocated_devices(&self) -> Vec<AllocatedDevice> {
        match self.read_devices() {
            Ok(devices) => devices,
            Err(error) => {
                let with_problem =
                    |result| AllocatedDevice { problem: Some(format!("{error:#}")), ..self.device(result, None) };
                self.results().map(with_problem).collect()
            }
        }
    }

    fn read_devices(&self) -> Result<Vec<AllocatedDevice>> {
        let decoded = self.decoded()?;
        let mut devices = Vec::new();
        for allocated in claim::allocated(&decoded)? {
            let is_whole = allocated.is_whole() && !is_admin(allocated.result);
            devices.push(AllocatedDevice { is_whole, ..self.device(allocated.result, allocated.limit()) });
        }
        Ok(devices)
    }

    fn device(&self, result: &DeviceRequestAllocationResult, written_limit: Option<Mib>) -> AllocatedDevice {
        let mut device = AllocatedDevice {
            node: result.pool.clone(),
            name: result.device.clone(),
            request: reserved(result),
            limit: written_limit,
            is_whole: false,
            mode: None,
            problem: None,
        };
        // The node's amounts win, since it has applied the policy's bounds.
        if let Some(applied) = self.applied(result) {
            device.request = applied.request;
            device.limit = applied.limit;
            device.mode = Some(applied.mode);
        }
        device
    }

    /// As much as [`claim::allocated`] reads.
    fn decoded(&self) -> Result<ResourceClaim> {
        let raw_config = self.status.allocation.as_ref().and_then(|allocation| allocation.devices.config.as_deref());
        let config = raw_config.map(decode).transpose()?;
        let results = Some(self.results().cloned().collect());
        let devices = Some(DeviceAllocationResult { results, config });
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
            let device = &claim.allocated_devices()[0];
            assert_eq!(device.request, Some(Mib::gib(8)));
            assert!(device.problem.as_ref().unwrap().contains(problem));
        }
        let overflowed = allocated("a", "bad", "-9223372036854775808", r#""limit": "1Gi""#);
        assert!(overflowed.allocated_devices()[0].problem.as_ref().unwrap().contains("not sane"));
    }
}
