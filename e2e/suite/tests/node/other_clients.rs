//! Claims as other clients, drivers and schedulers write them.

use e2e::manifest::{self, CLAIMS, PODS};
use e2e::{Node, assert_contains, eventually};
use serde_json::json;

/// With spaces and keys out of order, as Python writes JSON. The capacity keeps admission from rewriting it.
const AS_WRITTEN: &str = r#"{"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": "raw"},
  "spec": {"devices": {
    "requests": [{"name": "gpu", "exactly": {"deviceClassName": "gpu.vramshare.io", "capacity": {"requests": {"memory": "2Gi"}}}}],
    "config": [{"opaque": {"driver": "gpu.vramshare.io",
      "parameters": {"kind": "GpuMemory", "apiVersion": "vramshare.io/v1alpha1", "request": "2Gi", "limit": "4Gi"}}}]}}}"#;

#[test]
fn status_is_written_and_constraints_are_held_whoever_wrote_the_claim() {
    let node = Node::up("h100x8");
    let status = |claim: &str| node.get(&format!("{CLAIMS}/{claim}"))["status"]["devices"].clone();
    node.try_sh(&format!("kubectl create --raw {CLAIMS} -f -"), AS_WRITTEN).success();
    node.create(PODS, &manifest::pod("raw", &["raw"]));
    node.wait_until_running("raw");
    eventually("the status is there", || status("raw")[0]["data"]["limit"] == "4Gi");

    // Another driver's entry stays as it is, both when ours is added and when it is changed.
    let mut devices = manifest::devices(json!({"request": "2Gi", "limit": "8Gi", "capacity": "2Gi"}));
    let network = json!({"name": "net", "exactly": {"deviceClassName": "net.example.com"}});
    devices["requests"].as_array_mut().unwrap().push(network);
    let card = json!({"request": "net", "driver": "net.example.com", "pool": "gpu-node", "device": "eth1"});
    let results = json!([manifest::share("gpu", &node.gpu(1), "2Gi"), card]);
    let mixed = node.runtime.block_on(node.allocate("mixed", devices, results));
    let theirs = json!({"driver": "net.example.com", "pool": "gpu-node", "device": "eth1", "data": {"a": "<b>"},
        "networkData": {"interfaceName": "eth1"}});
    node.call("PATCH", &format!("{CLAIMS}/mixed/status"), &json!({"status": {"devices": [theirs]}})).unwrap();
    let theirs = status("mixed")[0].clone();
    node.prepare(&mixed).unwrap();
    eventually("ours is added", || status("mixed")[1]["data"]["limit"] == "8Gi");
    node.set_policy(json!({"maxLimitRatio": 2}));
    eventually("ours is changed", || status("mixed")[1]["data"]["limit"] == "4Gi");
    assert_eq!((&status("mixed")[0], status("mixed").as_array().unwrap().len()), (&theirs, 2));

    let prepare_pair = |name: &str, attribute: &str, gpus: [usize; 2]| {
        let mut devices = manifest::devices(json!({"limit": "2Gi", "capacity": "2Gi"}));
        let mut second = devices["requests"][0].clone();
        second["name"] = "second".into();
        devices["requests"].as_array_mut().unwrap().push(second);
        devices["constraints"] = json!([{"distinctAttribute": format!("gpu.vramshare.io/{attribute}")}]);
        let results =
            [("gpu", gpus[0]), ("second", gpus[1])].map(|(it, gpu)| manifest::share(it, &node.gpu(gpu), "2Gi"));
        node.prepare(&node.runtime.block_on(node.allocate(name, devices, json!(results))))
    };
    assert_contains(&prepare_pair("twice", "uuid", [2, 2]).unwrap_err(), "twice, against its distinctAttribute");
    assert_contains(&prepare_pair("alike", "productName", [2, 3]).unwrap_err(), "which agree in its distinctAttribute");
    prepare_pair("apart", "uuid", [2, 3]).unwrap();
}
