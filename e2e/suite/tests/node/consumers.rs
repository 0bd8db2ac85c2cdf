//! One budget for a claim, however many containers ask for it.

use e2e::manifest::{self, CLAIMS, PODS, WORKLOAD, config, container, request};
use e2e::{Node, assert_contains, eventually};
use serde_json::json;

use crate::set_daemon_present;

#[test]
fn containers_of_one_pod_share_a_claim_only_as_it_allows() {
    let node = Node::up("h100");
    let mut names = ["init", "twins", "halves", "one", "two"].into_iter();
    for fields in [
        json!({"limit": "8Gi"}),
        json!({"limit": "8Gi"}),
        json!({"request": "4Gi", "limit": "8Gi", "consumers": 2}),
        json!({"limit": "2Gi"}),
        json!({"request": "3Gi", "limit": "5Gi"}),
    ] {
        node.create(CLAIMS, &manifest::claim(names.next().unwrap(), manifest::devices(fields)));
    }

    let mut pod = manifest::pod("init", &["init"]);
    pod["spec"]["initContainers"] = json!([{"name": "setup", "image": WORKLOAD, "resources": {"claims": [{"name": "init"}]},
        "command": ["sh", "-c", "gpu-alloc 8Gi && ! gpu-alloc 9Gi"]}]);
    node.create(PODS, &pod);
    for name in ["twins", "halves"] {
        let mut pod = manifest::pod(name, &[name]);
        pod["spec"]["containers"] = json!([container("main", &[name]), container("other", &[name])]);
        node.create(PODS, &pod);
    }
    node.create(PODS, &manifest::pod("sum", &["one", "two"]));

    let configs = [config(json!({"limit": "6Gi"}), &["model"]), config(json!({"limit": "1Gi"}), &["helper"])];
    node.create(
        CLAIMS,
        &manifest::claim("sidecar", json!({"requests": [request("model"), request("helper")], "config": configs})),
    );
    let (mut pod, mut sidecar) = (manifest::pod("sidecar", &["sidecar"]), container("helper", &["sidecar/helper"]));
    sidecar["restartPolicy"] = "Always".into();
    (pod["spec"]["initContainers"], pod["spec"]["containers"]) =
        (json!([sidecar]), json!([container("main", &["sidecar/model"])]));
    node.create(PODS, &pod);

    node.wait_for_limits("init", "8Gi/8Gi");
    node.restart("init");
    assert_eq!(node.limits("init"), "8Gi/8Gi");
    assert!(!node.events("init").iter().any(|event| event.starts_with("Failed:")), "{:#?}", node.events("init"));

    let refusal = node.wait_for_event("twins", "allows 1 container(s) at once");
    for part in [r#"container "main" of pod "default/twins""#, "ResourceClaimTemplate", "sidecar", "strategy: Recreate"]
    {
        assert_contains(&refusal, part);
    }
    assert!(!node.is_running("twins/other"));
    ["halves/main", "halves/other"].iter().for_each(|target| node.wait_for_limits(target, "2Gi/4Gi"));
    node.wait_for_limits("sum", "5Gi/7Gi");
    node.wait_for_limits("sidecar/main", "6Gi/6Gi");
    node.wait_for_limits("sidecar/helper", "1Gi/1Gi");
    node.end_all();
}

#[test]
fn pods_that_start_together_without_the_daemon_get_no_more_than_the_parts() {
    let node = Node::up("h100");
    node.run("named", json!({"limit": "9Gi", "consumers": 3}));

    // The kubelet admits no pod while the daemon is away, so these wait in an init container until it has gone.
    let pods: Vec<String> = (0..6).map(|index| format!("joiner-{index}")).collect();
    for name in &pods {
        let mut pod = manifest::pod(name, &["named"]);
        pod["spec"]["restartPolicy"] = "Never".into();
        pod["spec"]["volumes"] = json!([{"name": "run", "hostPath": {"path": "/run"}}]);
        pod["spec"]["initContainers"] = json!([{"name": "gate", "image": WORKLOAD,
            "command": ["sh", "-c", "until [ -e /host/go ]; do sleep 0.1; done"],
            "volumeMounts": [{"name": "run", "mountPath": "/host"}]}]);
        node.create(PODS, &pod);
    }
    pods.iter().for_each(|name| node.wait_until_running(&format!("{name}/gate")));
    set_daemon_present(&node, false);
    node.sh("touch /run/go");
    let has_failed = |name: &String| node.pod(name)["status"]["phase"] == "Failed";
    eventually("each pod runs or was refused", || pods.iter().all(|name| node.is_running(name) || has_failed(name)));
    let running: Vec<&String> = pods.iter().filter(|name| node.is_running(name)).collect();
    assert_eq!(running.iter().map(|name| node.limits(name)).collect::<Vec<_>>(), ["3Gi/3Gi"; 2]);

    node.restart("named");
    assert_eq!(node.limits("named"), "3Gi/3Gi");
    set_daemon_present(&node, true);
    node.end_all();
}
