//! Converted pods on the node.

use e2e::manifest::{self, CLAIMS, PODS, WORKLOAD};
use e2e::{Node, assert_contains, eventually};
use serde_json::{Value, json};

use crate::{MEMORY, annotated, pod};

const TEMPLATES: &str = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaimtemplates";

pub fn containers_get_their_own_shares_and_can_be_applied_again(node: &Node) {
    let container =
        |name: &str, limit: &str| json!({"name": name, "image": WORKLOAD, "resources": {"limits": {MEMORY: limit}}});
    let (mut sidecar, mut same, mut other) =
        (container("sidecar", "2Gi"), container("same", "4Gi"), container("other", "3Gi"));
    sidecar["restartPolicy"] = "Always".into();
    same["command"] = json!(["sh", "-c", "gpu-alloc 3584Mi && ! gpu-alloc 5Gi"]);
    other["command"] = json!(["sh", "-c", "gpu-alloc 2Gi && ! gpu-alloc 3584Mi"]);
    let mut many = pod("many", json!({MEMORY: "4Gi", "nvidia.com/gpu": 1}));
    many["spec"]["initContainers"] = json!([sidecar, same, other]);
    many["spec"]["containers"].as_array_mut().unwrap().push(manifest::container("own", &["own"]));
    many["spec"]["resourceClaims"] = json!([{"name": "own", "resourceClaimName": "own"}]);
    // Its share adds to that of the claim that it has already.
    let mut noted = annotated(manifest::pod("noted", &["beside"]), json!({MEMORY: "6Gi"}));
    for claim in ["own", "beside"] {
        node.create(CLAIMS, &manifest::claim(claim, manifest::devices(json!({"limit": "1Gi"}))));
    }

    for pod in [&many, &noted] {
        node.apply(pod);
        node.wait_until_running(pod["metadata"]["name"].as_str().unwrap());
        node.apply(pod);
        node.try_sh("kubectl apply --server-side --force-conflicts -f -", &pod.to_string()).success();
    }
    for (target, gib) in [("many", 4), ("many/sidecar", 2), ("many/own", 1), ("noted", 7)] {
        node.wait_for_limits(target, &format!("{gib}Gi/{gib}Gi"));
    }
    assert_eq!(
        node.pod("many")["spec"]["resourceClaims"].as_array().unwrap().len(),
        4,
        "`same` has a claim of its own"
    );

    many["spec"]["containers"][0]["resources"]["limits"][MEMORY] = "5Gi".into();
    assert_contains(&node.try_sh("kubectl apply -f -", &many.to_string()).failure(), "pod updates may not change");
    noted["metadata"]["annotations"][MEMORY] = "5Gi".into();
    noted["spec"] = Value::Null;
    let patch = json!({"metadata": noted["metadata"]});
    assert_contains(&node.call("PATCH", &format!("{PODS}/noted"), &patch).unwrap_err(), "share cannot change");
    node.end_all();
}

pub fn deployment(name: &str, replicas: u64, pod: &Value) -> Value {
    json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": {
        "replicas": replicas,
        "selector": {"matchLabels": {"app": name}},
        "template": {"metadata": {"labels": {"app": name}, "annotations": pod["metadata"]["annotations"]}, "spec": pod["spec"]},
    }})
}

pub fn a_new_amount_is_a_rollout(node: &Node) {
    for (amount, template) in [("8Gi", "vramshare.gpus-1.limit-8192mi"), ("12Gi", "vramshare.gpus-1.limit-12288mi")] {
        node.apply(&deployment("server", 1, &pod("", json!({MEMORY: amount}))));
        node.sh("kubectl rollout status deployment/server --timeout=60s");
        eventually("the old pod has gone", || node.list(PODS).len() == 1);
        node.wait_for_limits(node.list(PODS)[0]["metadata"]["name"].as_str().unwrap(), &format!("{amount}/{amount}"));
        eventually("only its template is left", || {
            node.list(TEMPLATES).iter().map(|it| &it["metadata"]["name"]).eq([template])
        });
    }
    node.sh("kubectl delete deployment/server");
}

pub fn nothing_is_left(node: &Node) {
    let all = |kind: &str| node.list(&format!("/apis/resource.k8s.io/v1/{kind}"));
    eventually("all claims and templates have gone", || {
        all("resourceclaims").is_empty() && all("resourceclaimtemplates").is_empty()
    });
}
