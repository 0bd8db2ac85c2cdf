//! What happens to objects after their first `kubectl apply`.

use std::fs;

use e2e::manifest::{self, CLAIMS, PODS, config, devices};
use e2e::{Node, assert_contains, eventually};
use serde_json::{Value, json};
use vramshare_api::DRIVER;

use crate::{CLASSES, TEMPLATES, class, reservations, template};

/// Sound and unsound, from before the policies, with the collection of each.
fn old_objects() -> Vec<(&'static str, Value)> {
    let mut objects = vec![(CLASSES, class("old", &config(json!({"request": "8Gi"}), &[])))];
    for (name, fields) in [("old", json!({"limit": "8Gi"})), ("old-wrong", json!({"capacity": "16Ei"}))] {
        objects.push((CLAIMS, manifest::claim(name, devices(fields.clone()))));
        objects.push((TEMPLATES, template(name, devices(fields))));
    }
    objects
}

pub fn create_old_objects(node: &Node) {
    node.apply(&list(old_objects().into_iter().map(|(_, mut object)| {
        object["metadata"]["finalizers"] = json!(["example.com/keep"]);
        object
    })));
}

pub fn old_objects_can_be_updated_and_deleted(node: &Node) {
    node.create(PODS, &pod_from("old"));
    node.create(PODS, &pod_from("old-wrong"));
    node.wait_until_running("old");
    assert_eq!(reserved_for(node, "old"), "8Gi");
    node.wait_for_event("old-wrong", "is above 1Pi");
    node.call("DELETE", PODS, &Value::Null).unwrap();

    let new_config = class("old", &config(json!({"request": "9Gi"}), &[]));
    assert_contains(&node.call("PATCH", &format!("{CLASSES}/old"), &new_config).unwrap_err(), "cannot reserve");

    for (collection, mut object) in old_objects() {
        let path = format!("{collection}/{}", object["metadata"]["name"].as_str().unwrap());
        let stored = node.get(&path);
        object["metadata"]["labels"] = json!({"team": "a"});
        assert_eq!(node.call("PATCH", &path, &object).unwrap()["spec"], stored["spec"]);
        node.call("DELETE", &path, &Value::Null).unwrap();
        node.call("PATCH", &path, &json!({"metadata": {"finalizers": null}})).unwrap();
        assert_eq!(node.get(&path), Value::Null);
    }
}

pub fn manifests_can_be_applied_again(node: &Node) {
    let chart = tempfile::tempdir().unwrap();
    fs::create_dir(chart.path().join("templates")).unwrap();
    fs::write(chart.path().join("Chart.yaml"), "{apiVersion: v2, name: app, version: 1.0.0}").unwrap();
    let file = chart.path().join("templates/objects.yaml");

    for (name, command) in [
        ("client", format!("kubectl apply -f {}", file.display())),
        ("server", format!("kubectl apply --server-side -f {}", file.display())),
        ("helm", format!("helm upgrade --install server {}", chart.path().display())),
        ("helm-client", format!("helm upgrade --install client --server-side=false {}", chart.path().display())),
    ] {
        let apply = |limit: &str, version: &str| {
            let requests = json!([manifest::request("a"), {"name": "b", "firstAvailable": [{"name": "c", "deviceClassName": DRIVER}]}]);
            let devices = json!({"requests": requests, "config": [config(json!({"limit": limit}), &[])]});
            let objects = [manifest::claim(name, devices.clone()), template(name, devices)].map(|mut object| {
                object["metadata"]["labels"] = json!({"version": version});
                object.to_string()
            });
            fs::write(&file, objects.map(|object| format!("# An object\n{object}\n")).join("---\n")).unwrap();
            node.try_sh(&command, "")
        };
        for version in ["1", "1", "2"] {
            apply("16G", version).success();
        }
        let claim = node.get(&format!("{CLAIMS}/{name}"));
        assert_eq!(claim["metadata"]["labels"]["version"], "2");
        assert_eq!(reservations(&claim["spec"]["devices"]), "15259Mi 15259Mi");
        assert_contains(&apply("8Gi", "2").failure(), "immutable");
    }
}

pub fn claims_made_by_kubernetes_pass(node: &Node) {
    node.create(TEMPLATES, &template("new", devices(json!({"request": "16G", "limit": "32G"}))));
    node.create(PODS, &pod_from("new"));
    node.wait_until_running("new");
    assert_eq!(reserved_for(node, "new"), "15259Mi");
    node.end("new");
    eventually("the GPU is free", || node.list(CLAIMS).iter().all(|claim| claim["status"]["allocation"].is_null()));

    let mut pod = manifest::pod("extended", &[]);
    pod["spec"]["containers"][0]["resources"] = json!({"limits": {"nvidia.com/gpu": 1}});
    node.create(PODS, &pod);
    node.wait_until_running("extended");
    assert_eq!(reserved_for(node, "extended"), node.devices()[0]["capacity"]["memory"]["value"]);
}

fn list(objects: impl Iterator<Item = Value>) -> Value {
    json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(objects)})
}

/// A pod with a claim from the template of its name.
fn pod_from(template: &str) -> Value {
    let mut pod = manifest::pod(template, &["gpu"]);
    pod["spec"]["resourceClaims"] = json!([{"name": "gpu", "resourceClaimTemplateName": template}]);
    pod
}

fn reserved_for(node: &Node, pod: &str) -> Value {
    let claims = node.list(CLAIMS);
    let claim = claims.iter().find(|claim| claim["status"]["reservedFor"][0]["name"] == pod).unwrap();
    claim["status"]["allocation"]["devices"]["results"][0]["consumedCapacity"]["memory"].clone()
}
