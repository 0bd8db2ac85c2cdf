//! `explain`, beside the pods of `top::start_pods`.

use e2e::manifest::{self, CLAIMS, PODS};
use e2e::{Node, eventually};
use serde_json::{Value, json};

use crate::top::pod_from_template;
use crate::{json, says, try_vram};

/// Creates a claim as a cluster without the validating policies would.
pub fn create_unvalidated(node: &Node, claim: &Value) {
    node.sh("kubectl delete validatingadmissionpolicybindings --all");
    eventually("the claim is accepted", || node.call("POST", CLAIMS, claim).is_ok());
}

pub fn pending_pods(node: &Node) {
    let with_request = |name: &str, request: Value| {
        create_unvalidated(node, &manifest::claim(name, json!({"requests": [{"name": "gpu", "exactly": request}]})));
        manifest::pod(name, &[name])
    };
    let class = vramshare_api::DRIVER;
    let misspelt = json!({"deviceClassName": class, "capacity": {"requests": {"vram": "1Gi"}}});
    let no_such_gpu = json!({"deviceClassName": class, "capacity": {"requests": {"memory": "1Gi"}},
        "selectors": [{"cel": {"expression": "device.attributes['gpu.vramshare.io'].architecture == 'Volta'"}}]});
    let mut greedy = pod_from_template("greedy", "embedder");
    greedy["spec"]["containers"][0]["resources"]["requests"] = json!({"cpu": "1000"});
    let cases = [
        (
            pod_from_template("big", "vllm"),
            "wants 40Gi; the most free on one GPU is 22Gi on gpu-node. fix: Request 22Gi",
        ),
        (manifest::pod("no-claim", &["absent"]), "ResourceClaim absent does not exist"),
        (pod_from_template("no-template", "absent"), "ResourceClaimTemplate absent does not exist"),
        (with_request("no-class", json!({"deviceClassName": "absent"})), "DeviceClass absent, which does not exist"),
        (with_request("misspelt", misspelt), "\"vram\", which no GPU publishes"),
        (with_request("choosy", no_such_gpu), "It still found no devices"),
        (greedy, "GPU is not the reason. It says: \"0/1 nodes are available: 1 Insufficient cpu.\""),
    ];
    cases.iter().for_each(|(pod, _)| drop(node.create(PODS, pod)));
    for (pod, reason) in &cases {
        says(node, &format!("explain {}", pod["metadata"]["name"].as_str().unwrap()), &["is pending.", reason])
            .success();
    }
    assert_eq!(json(node, "explain pod/big")["findings"][0]["level"], "fail");
    assert_eq!(try_vram(node, "explain absent").failure(), "error: namespace default has no pod absent\n");

    node.set_policy(json!({"maxSharesPerGpu": 4}));
    node.wait_for_device("/capacity/shares/value", "4");
    node.create("/api/v1/namespaces/team/pods", &pod_from_template("fifth", "whisper"));
    says(node, "explain -n team fifth", &["has the memory, but its shares are used up: 4 taken", "maxSharesPerGpu"]);
    says(node, "explain -n team fifth --as tenant", &["unknown gpu", "wants 6Gi", "cannot allocate all claims"]);
    node.set_policy(json!({"maxSharesPerGpu": 48}));
}

pub fn pods_with_a_node(node: &Node) {
    node.submit("crowded", json!({"limit": "1Gi", "consumers": 4}));
    let claim = node.pod("embedder")["status"]["resourceClaimStatuses"][0]["resourceClaimName"].take();
    let mut second = manifest::pod("second", &[claim.as_str().unwrap()]);
    second["spec"]["restartPolicy"] = "Never".into();
    node.create(PODS, &second);

    let healthy = ["is running on gpu-node", "has 8Gi of GPU-", "with a limit of 16Gi, in cgroup mode."];
    assert!(!says(node, "explain notebook", &healthy).success().contains("fail"));
    says(
        node,
        "explain second",
        &["failed to start", "of pod \"default/embedder\". fix: Give each pod its own claim", "`consumers`."],
    );
    says(node, "explain crowded", &["fail prepare", "1Gi among 4 consumers gives each 256Mi"]);
}

/// In interposer mode, where a program can go round its limit.
pub fn a_pod_stopped_by_the_watchdog(node: &Node) {
    node.run("rogue", json!({"limit": "2Gi"}));
    let _held = node.workload("rogue", &["--bypass"]).holding("4Gi");
    says(node, "explain rogue", &["fail watchdog Stopped container \"main\": it used 4Gi", "fix: Raise the limit"]);
}
