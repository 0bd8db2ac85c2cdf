//! The policy that confines a daemon's token to its node.

use e2e::manifest::{self, CLAIMS, PODS};
use e2e::{Node, assert_contains, eventually};
use kube::config::Kubeconfig;
use serde_json::{Value, json};
use vramshare_api::DRIVER;

const SLICES: &str = "/apis/resource.k8s.io/v1/resourceslices";

/// `claim` is one that the node has prepared.
pub fn the_daemon_writes_only_for_its_node(node: &Node, claim: &str) {
    let client = daemons_client(node);
    let as_daemon = |method: &str, path: &str, body: Value| {
        let content_type = if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        let request = http::Request::builder().method(method).uri(format!("{path}?dryRun=All"));
        let request = request.header("content-type", content_type).body(body.to_string().into()).unwrap();
        node.runtime.block_on(client.request::<Value>(request)).map_err(|error| error.to_string())
    };

    as_daemon("POST", SLICES, slice(DRIVER, "gpu-node")).unwrap();
    eventually("the policy is active", || as_daemon("POST", SLICES, slice(DRIVER, "elsewhere")).is_err());
    let (remote, path) = (node.create(SLICES, &slice(DRIVER, "elsewhere")), format!("{SLICES}/elsewhere"));
    for outcome in [
        as_daemon("POST", SLICES, slice(DRIVER, "third")),
        as_daemon("POST", SLICES, slice("nic.example.com", "gpu-node")),
        as_daemon("PUT", &path, remote),
        as_daemon("DELETE", &path, json!({})),
    ] {
        assert_contains(&outcome.unwrap_err(), "slices of its own node");
    }

    let mut result = manifest::share("gpu", "GPU-1", "8Gi");
    result["pool"] = "elsewhere".into();
    node.runtime.block_on(node.allocate("remote", manifest::devices(json!({})), json!([result])));
    let patch =
        |claim: &str, status| as_daemon("PATCH", &format!("{CLAIMS}/{claim}/status"), json!({"status": status}));
    let report = |claim: &str| {
        let result = &node.get(&format!("{CLAIMS}/{claim}"))["status"]["allocation"]["devices"]["results"][0];
        let mut entry = json!({"data": {"limit": "1Gi"}});
        for field in ["driver", "pool", "device", "shareID"] {
            entry[field] = result[field].clone();
        }
        json!({"devices": [entry]})
    };
    patch(claim, report(claim)).unwrap();
    assert_contains(&patch("remote", report("remote")).unwrap_err(), "its own node's GPUs");
    assert_contains(&patch("remote", json!({"allocation": null})).unwrap_err(), "its own node's GPUs");
    node.call("DELETE", &path, &Value::Null).unwrap();

    for name in ["gpu-node", "elsewhere"] {
        let mut pod = manifest::pod(name, &[]);
        pod["spec"]["nodeName"] = name.into();
        node.create(PODS, &pod);
    }
    let bare = |name: &str| json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}});
    let look_at = |name: &str| as_daemon("PUT", &format!("{PODS}/{name}/status"), bare(name));
    look_at("gpu-node").unwrap();
    assert_contains(&look_at("elsewhere").unwrap_err(), "only those of its own node");
    assert_contains(&as_daemon("GET", &format!("{PODS}/gpu-node"), Value::Null).unwrap_err(), "cannot get");
    let write = http::Request::put(format!("{PODS}/gpu-node/status")).header("content-type", "application/json");
    let outcome =
        node.runtime.block_on(client.request::<Value>(write.body(bare("gpu-node").to_string().into()).unwrap()));
    assert_contains(&outcome.unwrap_err().to_string(), "may change no pod");
    for name in ["gpu-node", "elsewhere"] {
        node.call("DELETE", &format!("{PODS}/{name}?gracePeriodSeconds=0"), &Value::Null).unwrap();
    }
}

/// With a token bound to the daemon's pod, which is what names the node.
fn daemons_client(node: &Node) -> kube::Client {
    let pod = node.sh("kubectl -n vramshare get pods -o jsonpath={.items[0].metadata.name}");
    let token = node
        .sh(&format!("kubectl -n vramshare create token vramshare --bound-object-kind=Pod --bound-object-name={pod}"));
    let kubeconfig = Kubeconfig::read_from(node.state().join("kubeconfig")).unwrap();
    node.runtime.block_on(async {
        let mut config = kube::Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await.unwrap();
        (config.proxy_url, config.auth_info.token) = (None, Some(token.trim().into()));
        kube::Client::try_from(config).unwrap()
    })
}

fn slice(driver: &str, node: &str) -> Value {
    json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": {"name": node},
        "spec": {"driver": driver, "nodeName": node, "pool": {"name": node, "generation": 1, "resourceSliceCount": 1}}})
}
