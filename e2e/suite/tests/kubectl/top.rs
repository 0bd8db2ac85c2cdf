//! `top`, on pods made with `template`.

use e2e::manifest::{self, CLAIMS, PODS};
use e2e::{Node, assert_contains, eventually, fleet};
use serde_json::{Value, json};

use crate::{assert_only_the_version_fails, json, says, try_vram, vram};

/// They reserve 58Gi of 80Gi. The user `tenant` may read only the namespace `team`.
pub fn start_pods(node: &Node) {
    node.sh("kubectl create namespace team
        kubectl -n team create role reader --verb=get,list --resource=pods,events,resourceclaims,resourceclaimtemplates
        kubectl -n team create rolebinding reader --role=reader --user=tenant");
    let pods = [
        ("default", "vllm", "--limit 40Gi"),
        ("default", "notebook", "--request 8Gi --limit 16Gi"),
        ("default", "embedder", "--limit 4Gi"),
        ("team", "whisper", "--limit 6Gi"),
    ];
    for (namespace, name, flags) in pods {
        node.sh(&format!("kubectl vram template -n {namespace} {flags} {name} | kubectl apply -f -"));
        node.create(&format!("/api/v1/namespaces/{namespace}/pods"), &pod_from_template(name, name));
    }
    node.sh("kubectl wait --for=condition=Ready --timeout=90s pods -A -l '!app.kubernetes.io/name'");
    assert_eq!(node.limits("notebook"), "8Gi/16Gi");
    node.sh("kubectl vram template --count 2 --limit 8Gi --consumers 2 pair -o json | kubectl apply -f -");
}

pub fn pod_from_template(name: &str, template: &str) -> Value {
    let mut pod = manifest::pod(name, &["gpu"]);
    pod["spec"]["resourceClaims"] = json!([{"name": "gpu", "resourceClaimTemplateName": template}]);
    pod
}

pub fn shows_live_use(node: &Node) {
    let _held = [("vllm", "36Gi"), ("notebook", "10Gi"), ("embedder", "1536Mi")]
        .map(|(pod, size)| node.workload(pod, &[]).holding(size));
    let rows = ["47.5Gi 58Gi 80Gi 22Gi", "notebook ███ 10Gi 8Gi 16Gi", "vllm ███████████▒ 36Gi 40Gi 40Gi"];
    assert!(!says(node, "top", &rows).success().contains("whisper"));
    says(node, "top", &["1 claim outside namespace default"]);
    says(node, "top -A", &["default/vllm", "team/whisper ▒▒ 0 6Gi 6Gi"]);
    says(node, "top -o wide", &[&node.gpu(0), "4/48 cgroup", "notebook (main)"]);

    let report = json(node, "top -A");
    let (gpu, notebook) = (&report["gpus"][0], &report["gpus"][0]["holders"][1]);
    assert_eq!([&gpu["uuid"], &gpu["reserved"], &gpu["free"]], [&*node.gpu(0), "58Gi", "22Gi"]);
    assert_eq!([&notebook["pods"][0], &notebook["used"], &notebook["ceiling"]], ["notebook", "10Gi", "16Gi"]);
    assert_eq!(serde_saphyr::from_str::<Value>(&vram(node, "top -A -o yaml")).unwrap(), report);
}

pub fn shows_a_tenant_its_own(node: &Node) {
    let left_out = ["whisper - 6Gi 6Gi", "GPU sizes and other GPUs are left out", "GPU totals are left out", "Use is"];
    for arguments in ["top -n team --as tenant", "top -A -n team --as tenant"] {
        assert!(!says(node, arguments, &left_out).success().contains("vllm"));
    }
    let gpu = &json(node, "top -n team --as tenant")["gpus"][0];
    assert!(["size", "reserved", "free", "used"].iter().all(|figure| gpu[figure].is_null()), "{gpu}");
    assert_eq!(
        try_vram(node, "top --as tenant").failure(),
        "error: you may not list ResourceClaims in namespace default\n"
    );
    let unseen = ["gates", "install", "admission", "nodes", "gpus", "daemon"].map(|topic| format!("unknown {topic}"));
    assert_only_the_version_fails(says(node, "doctor -n team --as tenant", &unseen.each_ref().map(String::as_str)));
}

pub fn shows_use_only_with_the_documented_role(node: &Node) {
    node.sh("kubectl create clusterrole lister --verb=list --resource=pods,resourceclaims,resourceslices
        kubectl create clusterrolebinding lister --clusterrole=lister --user=operator");
    says(node, "top --as operator", &["vllm", "you may not reach the daemon by pods/portforward"]);
    node.sh("kubectl create rolebinding -n vramshare operator --role=vramshare-usage-reader --user=operator");
    eventually("use is shown", || json(node, "top --as operator")["gpus"][0]["used"].is_string());
}

pub fn survives_a_malformed_claim(node: &Node) {
    let devices = manifest::devices(json!({"limit": "16GB\u{1b}[2J", "capacity": "1Gi"}));
    crate::explain::create_unvalidated(node, &manifest::claim("malformed", devices));
    node.create(PODS, &manifest::pod("malformed", &["malformed"]));
    let text = says(node, "top", &["! claim malformed:", "not a Kubernetes quantity", "vllm"]).success();
    assert!(!text.contains('\u{1b}'));
    says(node, "explain malformed", &["has not started", "fail prepare", "not a Kubernetes quantity"]);
    assert!(node.get(&format!("{CLAIMS}/malformed"))["status"]["allocation"].is_object());
}

pub fn covers_a_fleet(node: &Node) {
    fleet::populate(node, 1);
    fleet::populate(node, 3);
    eventually("all GPUs are listed", || json(node, "top -A")["gpus"].as_array().unwrap().len() == 25);
    says(node, "top -A", &["team-3/job-23 (no pod)", "fleet-0002: no daemon runs there"]);
    says(node, "explain pending", &["wants 100Gi; the most free on one GPU is 92Gi on fleet-0000."]);
    let one_node = vram(node, "top -A --node fleet-0001");
    assert_contains(&one_node, "job-8 ");
    assert!(!one_node.contains("gpu-node") && !one_node.contains("job-7 "), "{one_node}");
    fleet::populate(node, 50);
    says(node, "top -A", &["above 50 nodes; choose one with --node"]);
}
