//! What happens to objects after their first `kubectl apply`.

use std::fs;
use std::path::PathBuf;

use e2e::manifest::{self, CLAIMS, PODS, config, devices};
use e2e::{Node, Outcome, assert_contains, eventually, programs};
use serde_json::{Value, json};
use vramshare_api::DRIVER;

use crate::{CLASSES, TEMPLATES, class, dry_run, reservations, template};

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

/// A claim and a template of one name, and a command that applies them.
struct Manifest {
    name: String,
    file: PathBuf,
    command: String,
}

impl Manifest {
    /// One for each way of applying.
    fn all(node: &Node, prefix: &str) -> [Self; 4] {
        let chart = node.state().join("app");
        fs::create_dir_all(chart.join("templates")).unwrap();
        fs::write(chart.join("Chart.yaml"), "{apiVersion: v2, name: app, version: 1.0.0}").unwrap();
        let file = chart.join("templates/objects.yaml");
        [
            ("client", format!("kubectl apply -f {}", file.display())),
            ("server", format!("kubectl apply --server-side -f {}", file.display())),
            ("helm", format!("helm upgrade --install {prefix}-server {}", chart.display())),
            ("helm-client", format!("helm upgrade --install {prefix}-client --server-side=false {}", chart.display())),
        ]
        .map(|(way, command)| Self { name: format!("{prefix}-{way}"), file: file.clone(), command })
    }

    fn apply(&self, node: &Node, limit: &str, version: &str) -> Outcome {
        let alternatives = json!({"name": "b", "firstAvailable": [{"name": "c", "deviceClassName": DRIVER}]});
        let devices = json!({"requests": [manifest::request("a"), alternatives], "config": [config(json!({"limit": limit}), &[])]});
        let objects =
            [manifest::claim(&self.name, devices.clone()), template(&self.name, devices)].map(|mut object| {
                object["metadata"]["labels"] = json!({"version": version});
                format!("# An object\n{object}\n")
            });
        fs::write(&self.file, objects.join("---\n")).unwrap();
        node.try_sh(&self.command, "")
    }

    #[track_caller]
    fn assert_applies_again(&self, node: &Node, reserved_in_template: &str) {
        for version in ["1", "2"] {
            self.apply(node, "16G", version).success();
        }
        let [claim, template] = [CLAIMS, TEMPLATES].map(|collection| node.get(&format!("{collection}/{}", self.name)));
        assert_eq!([&claim["metadata"]["labels"]["version"], &template["metadata"]["labels"]["version"]], ["2"; 2]);
        assert_eq!(reservations(&claim["spec"]["devices"]), "15259Mi 15259Mi");
        assert_eq!(reservations(&template["spec"]["spec"]["devices"]), reserved_in_template);
        assert_contains(&self.apply(node, "8Gi", "2").failure(), "immutable");
    }
}

/// Stores manifests under the mutating policy of the last release, which reserved in templates too.
pub fn apply_manifests_as_released(node: &Node) {
    let chart = programs().join("released/source/deploy/helm/vramshare");
    assert!(chart.exists(), "the release is not built; run `e2e/build released`");
    let served = "--api-versions=admissionregistration.k8s.io/v1beta1/MutatingAdmissionPolicy";
    let policy = format!("helm template {} {served} -s templates/admission-reserve.yaml", chart.display());
    node.sh(&format!("{policy} | kubectl create -f -"));
    eventually("templates get a reservation", || reserves_in_templates(node));
    for manifest in Manifest::all(node, "released") {
        manifest.apply(node, "16G", "1").success();
    }
    node.sh(&format!("{policy} | kubectl delete -f -"));
    eventually("templates get no reservation", || !reserves_in_templates(node));
}

fn reserves_in_templates(node: &Node) -> bool {
    let stored = dry_run(node, TEMPLATES, &template("trial", devices(json!({"limit": "1Gi"}))));
    stored.is_ok_and(|stored| reservations(&stored["spec"]["spec"]["devices"]) == "1Gi")
}

pub fn manifests_can_be_applied_again(node: &Node) {
    for manifest in Manifest::all(node, "released") {
        manifest.assert_applies_again(node, "15259Mi 15259Mi");
    }
    for manifest in Manifest::all(node, "new") {
        manifest.apply(node, "16G", "1").success();
        manifest.assert_applies_again(node, "- -");
    }
}

pub fn a_copy_with_a_higher_limit_never_becomes_a_loan(node: &Node) {
    let copy = |kind: &str, edit: &str| {
        let edit = format!("s/name: original/name: copy/; /uid:\\|resourceVersion:/d; {edit}");
        node.try_sh(&format!("kubectl get {kind} original -o yaml | sed '{edit}' | kubectl create -f -"), "")
    };
    let small = devices(json!({"limit": "8Gi"}));
    node.create(TEMPLATES, &template("original", small.clone()));
    copy("resourceclaimtemplate", "s/limit: 8Gi/limit: 36Gi/").success();
    node.create(PODS, &pod_from("copy"));
    node.wait_until_running("copy");
    assert_eq!(node.limits("copy"), "36Gi/36Gi");
    node.end("copy");

    node.create(CLAIMS, &manifest::claim("original", small));
    let refusal = copy("resourceclaim", "s/limit: 8Gi/limit: 36Gi/").failure();
    assert_contains(&refusal, "8Gi was reserved for the claim that this one is a copy of; remove it");
    copy("resourceclaim", "").success();

    // The release's reservation in a template looks just like one that its author wrote.
    let raised = "kubectl get resourceclaimtemplate released-client -o yaml | sed 's/limit: 16G/limit: 36Gi/; s/released-client/raised/'";
    eventually("a copy of the release's template is warned of", || {
        node.sh(&format!("{raised} | kubectl create --dry-run=server -f -"))
            .contains("reserves only 15259Mi and borrows")
    });
    for flags in ["--limit 8Gi --consumers 2", "--request 8Gi --limit 36Gi"] {
        let printed = node.sh(&format!("kubectl vram template {flags} plain | kubectl create --dry-run=server -f -"));
        assert!(!printed.contains("Warning"), "{printed}");
    }

    let unfinished = fs::read_to_string(e2e::repo().join("deploy/examples/quickstart.yaml")).unwrap();
    let unfinished = unfinished.split("---").next().unwrap().replace("limit: 8Gi", "limit: ");
    for command in ["apply", "apply --server-side", "create"] {
        assert_contains(&node.try_sh(&format!("kubectl {command} -f -"), &unfinished).failure(), "such as 8Gi");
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
