//! ResourceSlices, with only the fields that the plugin reads.

use k8s_openapi::api::resource::v1::{DeviceTaint, ResourcePool};
use serde::Deserialize;
use serde::de::IntoDeserializer;
use vramshare_api::quantity::Quantity;
use vramshare_api::{Mib, Mode};

use crate::cluster::{Answer, Cluster, DRA, Refusal};

#[derive(Deserialize)]
pub struct Slice {
    pub spec: SliceSpec,
}

impl Slice {
    pub async fn list(cluster: &Cluster, selector: &str) -> Answer<Vec<Self>> {
        match cluster.list(&format!("{DRA}/resourceslices"), &format!("fieldSelector={selector}")).await {
            Err(refusal) if refusal.is_not_found() => {
                Err(Refusal { message: "the cluster does not serve resource.k8s.io/v1".into(), ..refusal })
            }
            answer => answer,
        }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SliceSpec {
    pub driver: String,
    pub node_name: Option<String>,
    pub pool: ResourcePool,
    #[serde(default)]
    pub devices: Vec<SliceDevice>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SliceDevice {
    pub name: String,
    attributes: Attributes,
    capacity: Capacities,
    pub allow_multiple_allocations: bool,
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

    pub fn product(&self) -> Option<&str> {
        self.attributes.product_name.string.as_deref()
    }

    pub fn mode(&self) -> Option<Mode> {
        let text = self.attributes.enforcement.string.as_deref()?;
        let mode: Result<Mode, serde_json::Error> = Mode::deserialize(text.into_deserializer());
        mode.ok()
    }

    pub fn is_mig(&self) -> bool {
        self.attributes.r#type.string.as_deref() == Some("mig")
    }

    pub fn memory(&self) -> Option<Mib> {
        self.capacity.memory.value.parse().ok()
    }

    pub fn shares(&self) -> Option<u64> {
        self.capacity.shares.value.parse::<Quantity>().ok()?.count()
    }

    /// The keys of the taints that keep new claims off it.
    pub fn taint_keys(&self) -> Vec<String> {
        self.taints.iter().filter(|taint| taint.effect != "None").map(|taint| taint.key.clone()).collect()
    }
}
