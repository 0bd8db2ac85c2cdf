//! The published GPUs, and what claims have reserved on each, as the scheduler counts it.

use std::collections::{BTreeMap, HashMap};

use vramshare_api::{DRIVER, Mib, Mode};

use crate::claims::{self, Claim};
use crate::cluster::{Answer, Cluster, DRA};
use crate::slices::{Slice, SliceDevice};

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
    fn new(node: &str, device: &SliceDevice) -> Self {
        Self {
            node: node.into(),
            name: device.name.clone(),
            product: device.product().map(String::from),
            mode: device.mode(),
            is_mig: device.is_mig(),
            size: device.memory(),
            is_shared: device.allow_multiple_allocations,
            max_shares: device.shares().unwrap_or(1),
            taints: device.taint_keys(),
            ..Self::default()
        }
    }

    pub fn free(&self) -> Option<Mib> {
        if self.is_taken_whole {
            return Some(Mib(0));
        }
        Some(self.size? - self.reserved)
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
        let mut selector = format!("spec.driver={DRIVER}");
        if let Some(node) = node {
            selector += &format!(",spec.nodeName={node}");
        }
        let all_claims = format!("{DRA}/resourceclaims");
        let (slices, mut claims) = tokio::join!(Slice::list(cluster, &selector), cluster.list(&all_claims, ""));
        let has_all_claims = claims.is_ok();
        if claims.as_ref().is_err_and(|refusal| refusal.is_forbidden()) {
            claims = cluster.list(&cluster.namespaced(DRA, "resourceclaims"), "").await;
        }
        let gpus = slices.map(|slices| published_gpus(&slices, claims.as_deref().unwrap_or_default()));
        Self { gpus, claims, has_all_claims }
    }
}

/// Only the newest generation of each pool counts, as it does for the scheduler.
fn published_gpus(slices: &[Slice], claims: &[Claim]) -> Vec<PublishedGpu> {
    let mut newest_generations = HashMap::new();
    for slice in slices {
        let pool = &slice.spec.pool;
        let newest = newest_generations.entry(&pool.name).or_insert(pool.generation);
        *newest = pool.generation.max(*newest);
    }

    let mut gpus = BTreeMap::new();
    for slice in slices {
        let pool = &slice.spec.pool;
        if pool.generation < newest_generations[&pool.name] {
            continue;
        }
        for device in &slice.spec.devices {
            gpus.insert((&pool.name, &device.name), PublishedGpu::new(&pool.name, device));
        }
    }

    for result in claims.iter().flat_map(Claim::results).filter(|result| !claims::is_admin(result)) {
        let Some(gpu) = gpus.get_mut(&(&result.pool, &result.device)) else { continue };
        gpu.shares += 1;
        gpu.is_taken_whole |= result.share_id.is_none();
        gpu.reserved = gpu.reserved + claims::reserved(result).unwrap_or_default();
    }
    gpus.into_values().collect()
}

#[cfg(test)]
pub mod tests {
    use serde_json::json;

    use super::*;
    use crate::claims::tests::allocated;

    /// An 80Gi GPU called `gpu-0`, with one share.
    pub fn h100(node: &str, reserved_gib: u64) -> PublishedGpu {
        PublishedGpu {
            node: node.into(),
            name: "gpu-0".into(),
            mode: Some(Mode::Cgroup),
            size: Some(Mib::gib(80)),
            reserved: Mib::gib(reserved_gib),
            is_shared: true,
            shares: 1,
            max_shares: 48,
            ..PublishedGpu::default()
        }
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
        let [gpu] = &published_gpus(&[slice(2, "gpu-0"), slice(1, "gpu-old")], &claims)[..] else { panic!() };
        assert_eq!((gpu.free(), gpu.shares, gpu.max_shares), (Some(Mib::gib(70)), 2, 1000));
    }
}
