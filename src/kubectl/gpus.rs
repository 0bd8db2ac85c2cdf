//! The published GPUs, and what claims have reserved on each, as the scheduler counts it.

use std::collections::{BTreeMap, HashMap};

use k8s_openapi::api::resource::v1::{DeviceTaint, ResourcePool};
use serde::Deserialize;
use serde::de::IntoDeserializer;
use vramshare_api::quantity::Quantity;
use vramshare_api::{DRIVER, Mib, Mode};

use crate::claims::{self, Claim};
use crate::cluster::{Answer, Cluster, DRA, Refusal};

#[derive(Clone, Debug, Default)]
pub struct PublishedGpu {
    pub node: String,
    /// Its name in the slice.
    pub name: String,
    pub product: Option<String>,
    pub mode: Option<Mode>,
    pub is_mig: bool,
    /// A GPU that is offered only whole publishes none.
    pub size: Option<Mib>,
    pub is_shared: bool,
    pub max_shares: u64,
    /// The keys of the taints that keep new claims off it.
    pub taints: Vec<String>,
    pub reserved: Mib,
    pub shares: u64,
    pub is_taken_whole: bool,
}

impl PublishedGpu {
    pub fn free(&self) -> Option<Mib> {
        Some(if self.is_taken_whole { Mib(0) } else { self.size? - self.reserved })
    }

    pub fn has_share_left(&self) -> bool {
        !self.is_taken_whole && self.shares < self.max_shares
    }
}

/// As much of the cluster's GPUs and claims as the user may see.
pub struct ClusterGpus {
    /// In the order of node and name. Their reservations are those of `claims`.
    pub gpus: Answer<Vec<PublishedGpu>>,
    pub claims: Answer<Vec<Claim>>,
    /// Whether `claims` are those of all namespaces. If not, the reservations are too low.
    pub has_all_claims: bool,
}

impl ClusterGpus {
    pub async fn load(cluster: &Cluster, node: Option<&str>) -> Self {
        let of_node = node.map(|node| format!(",spec.nodeName={node}")).unwrap_or_default();
        let claims = async {
            match cluster.list(&format!("{DRA}/resourceclaims"), "").await {
                Err(refusal) if refusal.is_forbidden() => {
                    (cluster.list(&cluster.namespaced(DRA, "resourceclaims"), "").await, false)
                }
                all => (all, true),
            }
        };
        let selector = format!("spec.driver={DRIVER}{of_node}");
        let (slices, (claims, is_all)) = tokio::join!(Slice::list(cluster, &selector), claims);
        let gpus = slices.map(|slices| gpus(slices, claims.as_deref().unwrap_or_default()));
        Self { gpus, has_all_claims: is_all && claims.is_ok(), claims }
    }
}

fn gpus(slices: Vec<Slice>, claims: &[Claim]) -> Vec<PublishedGpu> {
    let mut newest = HashMap::new();
    for ResourcePool { name, generation, .. } in slices.iter().map(|slice| &slice.spec.pool) {
        let known = newest.entry(name).or_insert(generation);
        *known = generation.max(known);
    }
    let mut gpus = BTreeMap::new();
    for Slice { spec } in slices.iter().filter(|it| *newest[&it.spec.pool.name] == it.spec.pool.generation) {
        gpus.extend(spec.devices.iter().map(|it| ((&spec.pool.name, &it.name), it.to_gpu(&spec.pool.name))));
    }
    for result in claims.iter().flat_map(Claim::results).filter(|result| !claims::is_admin(result)) {
        let Some(gpu) = gpus.get_mut(&(&result.pool, &result.device)) else { continue };
        gpu.shares += 1;
        gpu.is_taken_whole |= result.share_id.is_none();
        gpu.reserved = gpu.reserved + claims::reserved(result).unwrap_or_default();
    }
    gpus.into_values().collect()
}

/// The few fields of a ResourceSlice that are needed here.
#[derive(Deserialize)]
pub struct Slice {
    pub spec: SliceSpec,
}

impl Slice {
    pub async fn list(cluster: &Cluster, selector: &str) -> Answer<Vec<Self>> {
        let slices = cluster.list(&format!("{DRA}/resourceslices"), &format!("fieldSelector={selector}")).await;
        slices.map_err(|refusal| match refusal.is_not_found() {
            true => Refusal { message: "the cluster does not serve resource.k8s.io/v1".into(), ..refusal },
            false => refusal,
        })
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SliceSpec {
    pub driver: String,
    pub node_name: Option<String>,
    pool: ResourcePool,
    #[serde(default)]
    pub devices: Vec<SliceDevice>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SliceDevice {
    name: String,
    attributes: Attributes,
    capacity: Capacities,
    allow_multiple_allocations: bool,
    taints: Vec<DeviceTaint>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Attributes {
    r#type: Attribute,
    uuid: Attribute,
    product_name: Attribute,
    enforcement: Attribute,
}

#[derive(Default, Deserialize)]
struct Attribute {
    string: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Capacities {
    memory: Capacity,
    shares: Capacity,
}

#[derive(Default, Deserialize)]
struct Capacity {
    value: String,
}

impl SliceDevice {
    pub fn uuid(&self) -> Option<&str> {
        self.attributes.uuid.string.as_deref()
    }

    fn to_gpu(&self, node: &str) -> PublishedGpu {
        let Attributes { r#type, product_name, enforcement, .. } = &self.attributes;
        let mode = |text: &str| -> Result<Mode, serde_json::Error> { Mode::deserialize(text.into_deserializer()) };
        let max_shares = self.capacity.shares.value.parse().ok().and_then(Quantity::count);
        PublishedGpu {
            node: node.into(),
            name: self.name.clone(),
            product: product_name.string.clone(),
            mode: enforcement.string.as_deref().and_then(|text| mode(text).ok()),
            is_mig: r#type.string.as_deref() == Some("mig"),
            size: self.capacity.memory.value.parse().ok(),
            is_shared: self.allow_multiple_allocations,
            max_shares: max_shares.unwrap_or(1),
            taints: self.taints.iter().filter(|it| it.effect != "None").map(|it| it.key.clone()).collect(),
            ..PublishedGpu::default()
        }
    }
}

#[cfg(test)]
pub mod tests {
    use serde_json::json;

    use super::*;
    use crate::claims::tests::allocated;

    /// An 80Gi GPU called `gpu-0`, with one share.
    pub fn h100(node: &str, reserved_gib: u64) -> PublishedGpu {
        let (size, reserved) = (Some(Mib::gib(80)), Mib::gib(reserved_gib));
        let named = PublishedGpu {
            node: node.into(),
            name: "gpu-0".into(),
            mode: Some(Mode::Cgroup),
            ..PublishedGpu::default()
        };
        PublishedGpu { size, reserved, is_shared: true, shares: 1, max_shares: 48, ..named }
    }

    #[test]
    fn reservations_add_up_on_the_newest_slice() {
        let slice = |generation, device: &str| {
            let capacity = json!({"memory": {"value": "80Gi"}, "shares": {"value": "1k"}});
            let pool = json!({"name": "node-0", "generation": generation, "resourceSliceCount": 1});
            let spec = json!({"driver": DRIVER, "pool": pool, "devices": [{"name": device, "capacity": capacity}]});
            serde_json::from_value(json!({"spec": spec})).unwrap()
        };
        let claims = ["8Gi", "2Gi"].map(|size| allocated("a", "b", size, r#""limit": "8Gi""#));
        let [gpu] = &gpus(vec![slice(2, "gpu-0"), slice(1, "gpu-old")], &claims)[..] else { panic!() };
        assert_eq!((gpu.free(), gpu.shares, gpu.max_shares), (Some(Mib::gib(70)), 2, 1000));
    }
}
