//! A large cluster that exists only in the API server, for timing `kubectl vram`.

use futures::{StreamExt, stream};
use serde_json::{Value, json};
use vramshare_api::{DRIVER, device_name};

use crate::{Node, manifest};

const DRA: &str = "/apis/resource.k8s.io/v1";
const PREFIX: &str = "fleet-";
const GPUS_PER_NODE: usize = 8;
const NAMESPACES: usize = 20;
const NODES_AT_ONCE: usize = 32;

/// Grows the fleet to this many nodes of 8 GPUs, each GPU with one allocated claim.
///
/// The pod `pending` in `default` wants 100Gi. The fleet's GPUs have 140Gi with at most 92Gi free, and no profile of the
/// real node has one that large.
pub fn populate(node: &Node, nodes: usize) {
    let is_ours = |slice: &&Value| slice["metadata"]["name"].as_str().unwrap().starts_with(PREFIX);
    let existing = node.slices().iter().filter(is_ours).count();
    if existing == 0 {
        for index in 0..NAMESPACES {
            node.create("/api/v1/namespaces", &json!({"metadata": {"name": format!("team-{index}")}}));
        }
        node.submit("pending", json!({"limit": "100Gi", "capacity": "100Gi"}));
    }
    let add = stream::iter(existing..nodes).for_each_concurrent(NODES_AT_ONCE, |index| add_node(node, index));
    node.runtime.block_on(add);
}

async fn add_node(node: &Node, index: usize) {
    let name = format!("{PREFIX}{index:04}");
    let numbers = index * GPUS_PER_NODE..(index + 1) * GPUS_PER_NODE;
    let slice = json!({"metadata": {"name": name}, "spec": {
        "driver": DRIVER,
        "nodeName": name,
        "pool": {"name": name, "generation": 1, "resourceSliceCount": 1},
        "devices": numbers.clone().map(device).collect::<Vec<_>>(),
    }});
    node.request("POST", &format!("{DRA}/resourceslices"), &slice).await.unwrap();
    for number in numbers {
        add_claim(node, &name, number).await;
    }
}

/// It is reserved for no pod, since the controller manager releases the claims of pods that do not exist.
async fn add_claim(node: &Node, pool: &str, gpu: usize) {
    let (name, memory) = (format!("job-{gpu}"), format!("{}Gi", 48 + gpu % 11 * 8));
    let claims = format!("{DRA}/namespaces/team-{}/resourceclaims", gpu % NAMESPACES);
    let claim = manifest::claim(&name, manifest::devices(json!({"limit": memory, "capacity": memory})));
    let mut claim = node.request("POST", &claims, &claim).await.unwrap();
    let (mut share, mut config) =
        (manifest::share("gpu", &uuid(gpu), &memory), claim["spec"]["devices"]["config"].clone());
    (share["pool"], config[0]["source"]) = (pool.into(), "FromClaim".into());
    claim["status"] = json!({"allocation": {"devices": {"results": [share], "config": config}}});
    node.request("PUT", &format!("{claims}/{name}/status"), &claim).await.unwrap();
}

fn uuid(gpu: usize) -> String {
    format!("GPU-{gpu:08x}-0000-4000-8000-000000000000")
}

/// With as many attributes as a real one, since they are most of a slice's size.
fn device(gpu: usize) -> Value {
    json!({
        "name": device_name(&uuid(gpu)),
        "allowMultipleAllocations": true,
        "attributes": {
            "type": {"string": "gpu"},
            "uuid": {"string": uuid(gpu)},
            "enforcement": {"string": "cgroup"},
            "productName": {"string": "NVIDIA H200"},
            "brand": {"string": "Nvidia"},
            "architecture": {"string": "Hopper"},
            "cudaComputeCapability": {"version": "9.0.0"},
            "cudaDriverVersion": {"version": "13.0.0"},
            "driverVersion": {"version": "615.0.0"},
            "resource.kubernetes.io/pciBusID": {"string": format!("0000:{:02x}:00.0", gpu % GPUS_PER_NODE)},
            "resource.kubernetes.io/pcieRoot": {"string": "pci0000:00"},
            "resource.kubernetes.io/numaNode": {"int": 0},
        },
        "capacity": {
            "memory": {"value": "140Gi", "requestPolicy": {"default": "140Gi", "validRange": {"min": "512Mi", "step": "1Mi"}}},
            "shares": {"value": "48", "requestPolicy": {"default": "1", "validValues": ["1"]}},
        },
    })
}
