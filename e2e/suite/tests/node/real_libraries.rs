//! The main job with NVIDIA's own NVML, libcuda and nvidia-smi. Only the kernel module beneath them is simulated.

use e2e::manifest::{self, PODS, config, request, share};
use e2e::{Node, assert_contains, eventually};
use serde_json::json;
use sim_driver::{Call, Code};

use crate::{ENFORCEMENT, MEMORY, assert_undisturbed, wait_until_stopped};

/// A line for each GPU: total and used MiB.
fn nvidia_smi(node: &Node, pod: &str) -> String {
    node.exec(pod, "nvidia-smi --query-gpu=memory.total,memory.used --format=csv,noheader,nounits").success()
}

#[test]
fn a_pod_sees_its_limit_is_refused_there_and_recovers() {
    let node = Node::up("real-r550");
    node.wait_for_device(ENFORCEMENT, "interposer");
    node.wait_for_device(MEMORY, "80Gi");
    node.wait_for_device("/attributes/cudaDriverVersion/version", "12.4.0");
    node.run("pod", json!({"limit": "4Gi"}));
    assert_eq!(nvidia_smi(&node, "pod"), "4096, 0\n");

    let mut cuda = node.workload("pod", &["--cuda"]).holding("3Gi");
    assert_eq!(nvidia_smi(&node, "pod"), "4096, 3328\n");
    assert_eq!(
        [cuda.ask("alloc 1Gi"), cuda.ask("free"), cuda.ask("alloc 3840Mi")],
        ["out of memory", "freed", "granted"]
    );
    // Without a context it is in no process list.
    node.wait_for_usage("/containers/0/used", "3840Mi");
    drop(cuda);

    let listed = node.workload("pod", &["--bypass"]).holding("2Gi");
    node.wait_for_usage("/containers/0/used", "2Gi");
    assert_undisturbed(&node, "pod");
    let cheat = listed.holding("8Gi");
    assert_contains(&wait_until_stopped(&node, "pod"), "it used 10Gi");
    drop(cheat);
    assert_eq!(node.daemon_page("/readyz"), "ok\n");
    node.end_all();
}

#[test]
fn two_gpus_take_different_limits() {
    let node = Node::up("real-r550");
    let devices = json!({"requests": [request("small"), request("large")],
        "config": [config(json!({"limit": "2Gi"}), &["small"]), config(json!({"limit": "6Gi"}), &["large"])]});
    let results = json!([share("small", &node.gpu(0), "2Gi"), share("large", &node.gpu(1), "6Gi")]);
    node.runtime.block_on(node.allocate("both", devices, results));
    node.create(PODS, &manifest::pod("pod", &["both"]));
    node.wait_until_running("pod");
    assert_eq!(nvidia_smi(&node, "pod"), "2048, 0\n6144, 0\n");
    let allocates = |gpu, size| node.allocates("pod", &format!("{size} --cuda --gpu {}", node.gpu(gpu)));
    assert!(allocates(0, "1792Mi") && !allocates(0, "2Gi") && allocates(1, "5888Mi") && !allocates(1, "6Gi"));
    node.end_all();
}

#[test]
fn a_claim_holds_only_its_own_gpu_open() {
    let node = Node::up("real-r550");
    let reset = |gpu| node.driver::<()>(&Call::Reset { gpu: node.gpu(gpu) });
    let claim = node.allocate_share("claim", &node.gpu(1), "4Gi");
    node.create(PODS, &manifest::pod("pod", &[&claim.name]));
    node.wait_until_running("pod");
    eventually("the watchdog reads the claimed GPU", || node.daemon_page("/usage").contains(r#""used":"0""#));
    // Discovery opens every GPU, but only for a moment.
    for _ in 0..3 {
        assert_eq!(reset(1), Err(Code::InUse));
        eventually("the other GPU can be reset", || reset(0).is_ok());
        std::thread::sleep(std::time::Duration::from_secs(2));
    }

    // The hook, here as Docker runs it, opens no other GPU either.
    let script = r#"mkdir /sys/fs/cgroup/container /run/bundle; echo $$ >/sys/fs/cgroup/container/cgroup.procs
        echo '{}' >/run/bundle/config.json
        echo "{\"pid\": $$, \"bundle\": \"/run/bundle\"}" | strace -f -z -e trace=openat \
            vramshare-hook apply-cuda-memory-limits --driver-root /run/nvidia/driver --gpu-id "#;
    let opened = node.sh(&format!("{script} {}", node.gpu(1)));
    let has_opened = |gpu: usize| opened.contains(&format!("\"/dev/nvidia{}\"", node.machine().gpus[gpu].minor));
    assert!(has_opened(1) && !has_opened(0), "{opened}");

    node.end_all();
    eventually("the GPU is let go with its last claim", || reset(1).is_ok());
    assert_eq!(
        node.sh("vramshare discover --driver-root /run/nvidia/driver | true || true"),
        "",
        "a closed pipe is no error"
    );
}
