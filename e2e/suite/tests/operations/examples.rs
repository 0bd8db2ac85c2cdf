//! The files of deploy/examples, and manifests written for NVIDIA's device plugin.

use e2e::manifest::{self, CLAIMS, PODS, WORKLOAD};
use e2e::{Node, assert_contains, eventually, wait_for};
use serde_json::{Value, json};

use crate::{documents, items, read};

/// An example's objects, with the sleeping workload in every container.
fn example(name: &str) -> Vec<Value> {
    let mut objects = documents(&read(&format!("deploy/examples/{name}.yaml")));
    for object in &mut objects {
        let pointer = if object["kind"] == "Pod" { "/spec" } else { "/spec/template/spec" };
        let Some(pod) = object.pointer_mut(pointer) else { continue };
        pod["terminationGracePeriodSeconds"] = 1.into();
        for list in ["initContainers", "containers"] {
            for container in pod[list].as_array_mut().into_iter().flatten() {
                (container["image"], container["command"]) = (WORKLOAD.into(), json!(["sleep", "inf"]));
            }
        }
    }
    objects
}

/// Applies an example, checks it once this many pods run, and deletes it.
fn with_example(node: &Node, name: &str, count: usize, check: impl FnOnce(&[String])) {
    let list = json!({"apiVersion": "v1", "kind": "List", "items": example(name)});
    node.apply(&list);
    check(&wait_for(&format!("the pods of {name} run"), || {
        let pods = node.list(PODS);
        // The 1.34 scheduler sometimes refuses the second of two pods that arrive together, and retries only on a change.
        if pods.iter().any(|pod| pod["status"]["conditions"][0]["reason"] == "Unschedulable") {
            node.sh("kubectl label --overwrite node gpu-node nudge=$RANDOM");
        }
        let names = pods.into_iter().map(|pod| pod["metadata"]["name"].as_str().unwrap().to_owned());
        Some(Vec::from_iter(names.filter(|name| node.is_running(name)))).filter(|running| running.len() == count)
    }));
    node.try_sh("kubectl delete --wait=false -f -", &list.to_string()).success();
    node.end_all();
}

#[test]
fn on_one_gpu() {
    let node = &Node::up_with(&["h100", "--set", "extendedResource=true"], &[]);
    with_example(node, "quickstart", 1, |pods| {
        assert_eq!(node.limits(&pods[0]), "8Gi/8Gi");
        assert!(node.allocates(&pods[0], "7Gi") && !node.allocates(&pods[0], "9Gi"));
    });
    with_example(node, "vllm", 2, |pods| pods.iter().for_each(|pod| assert_eq!(node.limits(pod), "36Gi/36Gi")));
    with_example(node, "sidecar", 1, |_| {
        assert_eq!([node.limits("with-sidecar"), node.limits("with-sidecar/sidecar")], ["16Gi/16Gi", "2Gi/2Gi"]);
    });
    with_example(node, "fallback", 2, |pods| {
        assert_eq!([node.limits(&pods[0]), node.limits(&pods[1])], ["48Gi/48Gi", "24Gi/24Gi"]);
        assert_eq!(node.exec(&pods[1], "echo $NVIDIA_GPU_MEMORY_LIMIT").success(), "24576\n");
    });
    with_example(node, "notebooks", 4, |pods| {
        pods.iter().for_each(|pod| node.wait_for_limits(pod, "8Gi/20Gi"));
        node.set_policy(json!({"borrowing": "Idle"}));
        pods.iter().for_each(|pod| node.wait_for_limits(pod, "8Gi/40Gi"));
    });
    an_extended_resource_is_a_whole_gpu(node);
}

fn an_extended_resource_is_a_whole_gpu(node: &Node) {
    let mut pod = manifest::pod("unchanged", &[]);
    pod["spec"]["containers"][0]["resources"] = json!({"limits": {"nvidia.com/gpu": 1}});
    node.create(PODS, &pod);
    node.wait_until_running("unchanged");
    assert_eq!(node.limits("unchanged"), "unset");
    assert!(node.allocates("unchanged", "79Gi"));
    node.submit("neighbour", json!({"limit": "1Gi"}));
    node.wait_for_event("neighbour", "cannot allocate all claims");
}

#[test]
fn on_several_gpus() {
    let node = &Node::up("h100x8");
    two_gpus_have_different_limits(node);
    mig_instances_stand_in_for_their_gpu(node);
}

fn two_gpus_have_different_limits(node: &Node) {
    let [claim, pod] = example("two-gpus").try_into().unwrap();
    let admitted = node.create(&format!("{CLAIMS}?dryRun=All"), &claim);
    let result = |(gpu, request): (usize, &Value)| {
        let memory = request["exactly"]["capacity"]["requests"]["memory"].as_str().unwrap();
        manifest::share(request["name"].as_str().unwrap(), &node.gpu(gpu), memory)
    };
    let results = items(&admitted["spec"]["devices"]["requests"]).iter().enumerate().map(result).collect();
    node.runtime.block_on(node.allocate("two-gpus", claim["spec"]["devices"].clone(), results));
    node.apply(&pod);
    node.wait_until_running("two-gpus");
    let cgroup = node.cgroup("two-gpus").unwrap();
    assert_eq!([0, 1, 2].map(|gpu| node.cgroup_limits(&cgroup, gpu)), ["40Gi/40Gi", "8Gi/8Gi", "unset"]);
    node.end_all();
}

fn mig_instances_stand_in_for_their_gpu(node: &Node) {
    let (parent, instances) = (node.gpu(0), [1, 2].map(|it| format!("MIG-0000000{it}-aaaa-4bbb-8ccc-000000000000")));
    let attribute = |device: &Value, name: &str| device["attributes"][name]["string"].as_str().unwrap().to_owned();
    let of_type = |name| Vec::from_iter(node.devices().into_iter().filter(|it| attribute(it, "type") == name));
    node.configure(|machine| machine.gpus[0].mig = Some(instances.to_vec()));
    eventually("the instances are published", || of_type("mig").len() == instances.len());

    for (device, uuid) in of_type("mig").iter().zip(&instances) {
        assert_eq!([&attribute(device, "uuid"), &attribute(device, "parentUUID")], [uuid, &parent]);
        assert!(device["allowMultipleAllocations"].is_null() && device["taints"].is_null(), "{device}");
    }
    let others = Vec::from_iter((1..8).map(|index| node.gpu(index)));
    assert_eq!(Vec::from_iter(of_type("gpu").iter().map(|device| attribute(device, "uuid"))), others);

    with_example(node, "mig", 1, |pods| {
        assert_eq!(node.limits(&pods[0]), "unset");
        assert_contains(&node.exec(&pods[0], "ls /dev").success(), &format!("nvidia{}", node.machine().gpus[0].minor));
        let capabilities = node.exec(&pods[0], "ls /dev/nvidia-caps").success();
        assert_eq!(capabilities.lines().count(), 1, "the pod reaches both instances: {capabilities}");
    });
}
