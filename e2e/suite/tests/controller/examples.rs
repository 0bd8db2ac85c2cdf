//! The files of deploy/examples that ask in one line. A chart's values are put into a pod as that chart puts them.

use e2e::manifest::{PODS, WORKLOAD};
use e2e::{Node, eventually, repo};
use serde_json::{Value, json};

use crate::team::Team;
use crate::{MEMORY, annotated, pod};

fn text(name: &str) -> String {
    let text = std::fs::read_to_string(repo().join(format!("deploy/examples/{name}.yaml"))).unwrap();
    text.replace("ubuntu:24.04", WORKLOAD).replace("infinity", "inf")
}

fn values(name: &str) -> Value {
    serde_saphyr::from_str(&text(name)).unwrap()
}

pub fn run(node: &Node) {
    let start = |pod: &Value, limits: &str| {
        node.wait_for_limits(node.create(PODS, pod)["metadata"]["name"].as_str().unwrap(), limits)
    };
    let end = || node.sh("kubectl delete pods --all --grace-period=1");
    start(&values("one-line"), "8Gi/8Gi");
    assert!(node.allocates("one-line", "7Gi") && !node.allocates("one-line", "9Gi"));
    start(&values("hami"), "3000Mi/3000Mi");
    let profiles = &values("jupyterhub-values")["singleuser"]["profileList"];
    for (index, limits) in ["2Gi/16Gi", "24Gi/24Gi"].into_iter().enumerate() {
        let profile = &profiles[index]["kubespawner_override"];
        let notebook = pod(&format!("jupyter-{index}"), profile["extra_resource_limits"].clone());
        start(&annotated(notebook, profile["extra_annotations"].clone()), limits);
    }
    node.create(
        PODS,
        &annotated(pod("picky", json!({MEMORY: "1Gi"})), json!({"nvidia.com/nouse-gputype": "nvidia h100"})),
    );
    node.wait_for_event("picky", "cannot allocate all claims");
    end();

    let model = &values("vllm-values")["servingEngineSpec"]["modelSpec"][0];
    for replica in 0..model["replicaCount"].as_u64().unwrap() {
        let server = pod(&format!("vllm-{replica}"), json!({"nvidia.com/gpu": model["requestGPU"]}));
        start(&annotated(server, model["podAnnotations"].clone()), "36Gi/36Gi");
    }
    end();

    node.try_sh("kubectl apply -f -", &text("two-teams")).success();
    let [research, serving] = ["research", "serving"].map(|name| Team { node, name });
    eventually("three pods have their GPU", || (research.placed().len(), serving.placed().len()) == (2, 1));
    eventually("the third trial waits", || research.gated().len() == 1);
    research.wait_for_use("limits.vramshare.io/memory", "40Gi");
    serving.wait_for_use(MEMORY, "40Gi");
    node.sh("kubectl delete -n research deployment/trials --cascade=orphan && kubectl delete -n research replicasets --all --cascade=orphan");
    [research, serving].iter().for_each(Team::end_pods);
}
