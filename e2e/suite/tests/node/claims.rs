//! What a claim is given.

use std::time::Duration;

use e2e::manifest::{self, CLAIMS, PODS, config, container, request, share};
use e2e::{Node, assert_contains, eventually};
use serde_json::{Value, json};

use crate::{ENFORCEMENT, MEMORY, cdi_text};

#[test]
fn the_claim_table_holds_in_pods() {
    let node = Node::up("h100");
    let device = &node.devices()[0];
    assert_eq!(
        (device.pointer(MEMORY).unwrap(), device.pointer(ENFORCEMENT).unwrap()),
        (&json!("80Gi"), &json!("cgroup"))
    );

    node.run("request", json!({"request": "8Gi"}));
    assert_eq!(node.limits("request"), "8Gi/none");
    assert!(node.allocates("request", "80Gi"));
    node.end("request");

    let rows = [
        ("both", json!({"request": "8Gi", "limit": "12Gi"}), "8Gi/12Gi", 12288),
        ("limit", json!({"limit": "1.5Gi"}), "1536Mi/1536Mi", 1536),
        ("capacity", json!({"capacity": "16G"}), "15259Mi/15259Mi", 15259),
        ("capacity-and-limit", json!({"capacity": "4Gi", "limit": "6Gi"}), "4Gi/6Gi", 6144),
        ("tiny", json!({"limit": "100Mi"}), "1Gi/1Gi", 1024),
    ];
    rows.iter().for_each(|(name, fields, ..)| node.submit(name, fields.clone()));
    for (name, _, limits, mib) in rows {
        node.wait_until_running(name);
        assert_eq!(node.limits(name), limits);
        let script = format!("gpu-alloc {mib}Mi && ! gpu-alloc {}Mi && [ $NVIDIA_GPU_MEMORY_LIMIT = {mib} ]", mib + 1);
        node.exec(name, &script).success();
    }

    let spec: Value = cdi_text(&node, "both").parse().unwrap();
    assert_eq!(spec["annotations"]["vramshare.io/claim"], "default/both");
    let facts = ["gpu", "request", "limit"]
        .map(|name| spec["devices"][0]["annotations"][format!("vramshare.io/{name}")].clone());
    assert_eq!(facts, [json!(node.gpu(0)), json!("8Gi"), json!("12Gi")]);
    assert_eq!(node.sh("cdi-check /run/cdi/*.json").lines().count(), 6);
    let applied = json!({"request": "8Gi", "limit": "12Gi", "mode": "cgroup"});
    eventually("the status is written", || {
        node.get(&format!("{CLAIMS}/both"))["status"]["devices"][0]["data"] == applied
    });
    assert_contains(
        &node.sh("kubectl exec -n vramshare ds/vramshare -- vramshare inspect"),
        "read back: soft limit 8Gi and hard limit 12Gi",
    );
    assert_contains(&node.sh("kubectl logs -n vramshare ds/vramshare | grep default/both"), r#""pod":"both""#);

    node.submit("whole", json!({}));
    node.wait_for_event("whole", "cannot allocate all claims");
    ["both", "limit", "capacity", "capacity-and-limit", "tiny"].iter().for_each(|name| node.end(name));
    node.wait_until_running("whole");
    assert_eq!(node.limits("whole"), "unset");
    assert!(!cdi_text(&node, "whole").contains("--share"));
    node.exec(
        "whole",
        "gpu-alloc 80Gi && [ -c /dev/nvidia2 ] && [ -c /dev/nvidiactl ] && [ $NVIDIA_VISIBLE_DEVICES = void ]",
    )
    .success();
    node.end_all();
}

#[test]
fn the_node_does_not_rely_on_admission() {
    let node = Node::up_with(&["h100", "--set", "admission.reserve=false,admission.validate=false"], &[]);

    for (name, fields, cause) in [
        (
            "bytes",
            json!({"capacity": "1Gi", "limit": "3000"}),
            r#"limit: "3000" is below 1Mi; a bare number counts bytes: did you mean 3000Mi?"#,
        ),
        ("typo", json!({"capacity": "1Gi", "limt": "1Gi"}), r#"unknown field "limt""#),
        ("backwards", json!({"capacity": "2Gi", "request": "2Gi", "limit": "1Gi"}), "request 2Gi is above limit 1Gi"),
        ("endless", json!({"capacity": "16Ei"}), "capacity.requests.memory"),
    ] {
        node.submit(name, fields);
        node.wait_for_event(name, "FailedPrepareDynamicResources");
        assert_contains(&node.sh(&format!("kubectl describe pod {name}")), cause);
    }
    assert_eq!(node.traces(), [""; 0]);
    node.end_all();

    node.run("unreserved", json!({"limit": "12Gi"}));
    assert_eq!(node.limits("unreserved"), "12Gi/12Gi");
    assert_contains(&node.wait_for_event("unreserved", "WholeGpuReserved"), "capacity.requests.memory: 12Gi");
    node.end_all();

    // The node's own account, against a scheduler that books 140Gi of 80Gi.
    let [first, second] = ["first", "second"].map(|name| node.allocate_share(name, &node.gpu(0), "70Gi"));
    let (small, huge) =
        (node.allocate_share("small", &node.gpu(0), "1Gi"), node.allocate_share("huge", &node.gpu(0), "81Gi"));
    let plugin = node.plugin();
    node.runtime.block_on(async {
        let answers = plugin.prepare_all(&[first.clone(), huge]).await.unwrap();
        assert_eq!(answers[0], plugin.prepare(&first).await);
        assert_contains(answers[1].as_ref().unwrap_err(), "81Gi is more than the GPU's 80Gi");
        let make_room = async {
            tokio::time::sleep(Duration::from_secs(1)).await;
            plugin.prepare(&small).await.expect("a waiting claim holds no lock");
            assert!(!node.cdi_file(&second.uid).exists());
            plugin.unprepare(&first).await.unwrap();
        };
        tokio::join!(plugin.prepare(&second), make_room).0.unwrap();
        assert_contains(&plugin.prepare(&first).await.unwrap_err(), "it needs 70Gi, and other claims leave 9Gi");
        for claim in [&second, &second, &small, &first] {
            plugin.unprepare(claim).await.unwrap();
        }
    });
    node.end_all();
}

#[test]
fn a_pod_gains_nothing_from_its_own_environment_and_class_config_applies() {
    let node = Node::up("h100");
    node.create(CLAIMS, &manifest::claim("greedy", manifest::devices(json!({"limit": "4Gi"}))));
    let mut pod = manifest::pod("greedy", &["greedy"]);
    pod["spec"]["containers"][0]["env"] = json!([
        {"name": "NVIDIA_GPU_MEMORY_LIMIT", "value": "80000"},
        {"name": "NVIDIA_GPU_MEMORY_REQUEST", "value": "80000"},
        {"name": "CUDA_DISABLE_CONTROL_DP", "value": "true"},
    ]);
    node.create(PODS, &pod);
    node.wait_until_running("greedy");
    assert_eq!(node.limits("greedy"), "4Gi/4Gi");
    assert!(!node.allocates("greedy", "5Gi"));

    let selectors = json!([{"cel": {"expression": "device.driver == 'gpu.vramshare.io'"}}]);
    let class_config = json!([{"opaque": config(json!({"limit": "6Gi"}), &[])["opaque"]}]);
    node.apply(&json!({"apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass", "metadata": {"name": "capped"},
        "spec": {"selectors": selectors, "config": class_config}}));
    for (name, fields, limits) in [
        ("by-class", json!({"capacity": "2Gi"}), "2Gi/6Gi"),
        ("by-claim", json!({"capacity": "2Gi", "limit": "9Gi"}), "2Gi/9Gi"),
    ] {
        let mut devices = manifest::devices(fields);
        devices["requests"][0]["exactly"]["deviceClassName"] = "capped".into();
        node.create(CLAIMS, &manifest::claim(name, devices));
        node.create(PODS, &manifest::pod(name, &[name]));
        node.wait_for_limits(name, limits);
    }

    let alternative = |name: &str| json!({"name": name, "deviceClassName": "gpu.vramshare.io"});
    let requests = json!([{"name": "gpu", "firstAvailable": [alternative("big"), alternative("small")]}]);
    let configs = [config(json!({"limit": "10Gi"}), &["gpu"]), config(json!({"limit": "79Gi"}), &["gpu/big"])];
    node.create(CLAIMS, &manifest::claim("fallback", json!({"requests": requests, "config": configs})));
    let mut pod = manifest::pod("fallback", &["fallback"]);
    pod["spec"]["containers"] = json!([container("main", &["fallback/gpu"])]);
    node.create(PODS, &pod);
    node.wait_for_limits("fallback", "10Gi/10Gi");

    node.sh("kubectl label namespace default resource.kubernetes.io/admin-access=true");
    let mut devices = manifest::devices(json!({"capacity": "1Gi"}));
    devices["requests"][0]["exactly"]["adminAccess"] = true.into();
    node.create(CLAIMS, &manifest::claim("monitor", devices));
    node.create(PODS, &manifest::pod("monitor", &["monitor"]));
    node.wait_until_running("monitor");
    assert_eq!(node.limits("monitor"), "unset");
    assert_contains(&node.daemon_page("/usage"), r#""reserved":"18Gi""#);
    node.end_all();
}

#[test]
fn several_gpus_keep_their_own_limits() {
    let node = Node::up("h100x8");
    assert_eq!(node.devices().len(), 8);
    let (first, second) = (node.gpu(0), node.gpu(5));
    let configs = [config(json!({"request": "4Gi", "limit": "20Gi"}), &[]), config(json!({"limit": "8Gi"}), &["b"])];
    let devices = json!({"requests": [request("a"), request("b")], "config": configs});
    node.runtime.block_on(node.allocate(
        "pair",
        devices,
        json!([share("a", &first, "4Gi"), share("b", &second, "8Gi")]),
    ));
    node.create(PODS, &manifest::pod("pair", &["pair"]));
    node.wait_until_running("pair");

    let cgroup = node.cgroup("pair").unwrap();
    assert_eq!([0, 5, 1].map(|gpu| node.cgroup_limits(&cgroup, gpu)), ["4Gi/20Gi", "8Gi/8Gi", "unset"]);
    assert!(
        node.allocates("pair", &format!("20Gi --gpu {first}"))
            && !node.allocates("pair", &format!("9Gi --gpu {second}"))
    );
    let seen = node.exec("pair", "echo /dev/nvidia[0-9] $NVIDIA_GPU_MEMORY_REQUEST $NVIDIA_GPU_MEMORY_LIMIT").success();
    assert_eq!(seen.trim(), "/dev/nvidia2 /dev/nvidia7 4096 8192");
    assert_eq!(cdi_text(&node, "pair").matches("createRuntime").count(), 1);

    let mut devices = manifest::devices(json!({"limit": "1Gi"}));
    devices["requests"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "nic", "exactly": {"deviceClassName": "nic.example.com"}}));
    devices["config"]
        .as_array_mut()
        .unwrap()
        .push(json!({"opaque": {"driver": "nic.example.com", "parameters": {"limit": "fast"}}}));
    let nic = json!({"request": "nic", "driver": "nic.example.com", "pool": "fabric", "device": "eth0"});
    let mixed = node.runtime.block_on(node.allocate("mixed", devices, json!([nic, share("gpu", &first, "1Gi")])));
    let prepared = node.prepare(&mixed).unwrap();
    assert_eq!(prepared.iter().map(|device| &device.request_names[..]).collect::<Vec<_>>(), [["gpu"]]);
    let known = node.sh("cdi-check /run/cdi/*.json");
    prepared[0].cdi_device_ids.iter().for_each(|id| assert_contains(&known, id));
    node.unprepare(&mixed).unwrap();
    node.end_all();

    let names = |node: &Node| node.devices().iter().map(|device| device["name"].clone()).collect::<Vec<_>>();
    let before = names(&node);
    node.configure(|machine| drop(machine.gpus.remove(0)));
    eventually("the other GPUs keep their names", || names(&node) == before[1..]);
}

#[test]
fn a_gpu_without_a_memory_figure_is_whole_until_the_policy_gives_one() {
    let node = Node::up("gb10");
    let device = &node.devices()[0];
    assert!(device["capacity"].is_null() && device["allowMultipleAllocations"].is_null(), "{device:#}");
    assert!(device["attributes"]["architecture"].is_null());
    assert_contains(&node.wait_for_event("gpu-node", "GpuNotShared"), "memoryOverride");

    node.run("whole", json!({}));
    assert!(node.allocates("whole", "100Gi"));
    node.set_policy(json!({"memoryOverride": "100Gi"}));
    node.wait_for_event("gpu-node", "a claim that got it whole still holds it");
    node.end("whole");
    node.wait_for_device(MEMORY, "100Gi");
    ["a", "b"].iter().for_each(|name| node.run(name, json!({"limit": "50Gi"})));
    assert_eq!(node.limits("b"), "50Gi/50Gi");
    node.end("a");

    node.run("borrower", json!({"request": "5Gi"}));
    let borrower = node.workload("borrower", &[]).holding("40Gi");
    node.set_policy(json!({"memoryOverride": "60Gi"}));
    node.wait_for_limits("borrower", "5Gi/40Gi");
    drop(borrower);
    node.wait_for_limits("borrower", "5Gi/10Gi");
    node.end_all();
}

#[test]
fn without_the_feature_gates_gpus_are_whole_and_sick_ones_withdrawn() {
    let node = Node::up_with(&["h100"], &[("VRAMSHARE_GATES", "MutatingAdmissionPolicy=true")]);
    assert_contains(&node.wait_for_event("gpu-node", "GpuNotShared"), "DRAConsumableCapacity");
    node.run("limited", json!({"limit": "8Gi"}));
    assert_eq!(node.limits("limited"), "8Gi/8Gi");
    let slice = &node.slices()[0];
    assert!(slice["metadata"]["generation"] == 1 && slice["spec"]["devices"][0]["capacity"].is_null(), "{slice:#}");

    node.configure(|machine| machine.gpus[0].recovery_action = 1);
    eventually("the GPU is withdrawn", || node.devices().is_empty());
    node.configure(|machine| machine.gpus[0].recovery_action = 0);
    node.wait_for_device(ENFORCEMENT, "cgroup");
    node.end_all();
}
