//! The chart, rendered with no cluster at hand.

use std::process::Command;

use e2e::{Outcome, assert_contains, repo};
use serde_json::{Value, json};

fn helm_template(arguments: &[&str], values: &str) -> Outcome {
    let mut command = Command::new(repo().join("e2e/with-tools"));
    command.args(["helm", "template", "deploy/helm/vramshare", "--kube-version=1.34.0", "--values=-"]).args(arguments);
    Outcome::of(command.current_dir(repo()), values)
}

pub fn render(arguments: &[&str]) -> Vec<Value> {
    serde_saphyr::from_multiple(&helm_template(arguments, "").success()).unwrap()
}

pub fn named<'a>(objects: &'a [Value], name: &str) -> Vec<&'a Value> {
    objects.iter().filter(|object| object["metadata"]["name"] == name).collect()
}

/// The first object of a kind, with these values in a file.
fn rendered(kind: &str, values: &str) -> Value {
    let objects: Vec<Value> = serde_saphyr::from_multiple(&helm_template(&[], values).success()).unwrap();
    objects.into_iter().find(|object| object["kind"] == kind).unwrap_or_default()
}

#[test]
fn the_mutating_policy_takes_the_newest_version_served() {
    let served = |version| format!("--api-versions=admissionregistration.k8s.io/{version}/MutatingAdmissionPolicy");
    let versions = |arguments: &[&str]| {
        Vec::from_iter(named(&render(arguments), "vramshare-reserve").iter().map(|it| it["apiVersion"].clone()))
    };
    assert_eq!(versions(&[]), [""; 0]);
    assert_eq!(versions(&[&served("v1beta1")]), ["admissionregistration.k8s.io/v1beta1"; 2]);
    assert_eq!(versions(&[&served("v1"), &served("v1beta1")]), ["admissionregistration.k8s.io/v1"; 2]);
    for version in ["--kube-version=1.36.2", "--kube-version=v1.36.0-gke.1200", "--kube-version=v1.37.1+k3s1"] {
        assert_eq!(versions(&[version]), ["admissionregistration.k8s.io/v1"; 2]);
    }
}

#[test]
fn gke_and_openshift_get_what_they_need_unasked() {
    let scope = &rendered("ResourceQuota", "")["spec"]["scopeSelector"]["matchExpressions"][0];
    assert_eq!(scope["values"], json!(["system-node-critical"]));
    assert_eq!(rendered("ResourceQuota", "priorityClassName: high"), Value::Null);

    let constraint = json!({"apiGroups": ["security.openshift.io"], "resources": ["securitycontextconstraints"],
        "resourceNames": ["privileged"], "verbs": ["use"]});
    assert!(rendered("ClusterRole", "controller: {enabled: false}")["rules"].as_array().unwrap().contains(&constraint));
}

#[test]
fn the_usual_values_reach_the_daemon_set() {
    let digest = format!("sha256:{}", "0a".repeat(32));
    let values = format!(
        "image: {{tag: 20270104, digest: '{digest}'}}
podAnnotations: {{port: 9411, scrape: true}}
podLabels: {{team: ml, app.kubernetes.io/name: other}}
updateStrategy: {{rollingUpdate: {{maxUnavailable: 1}}}}
extraEnv: [{{name: SIZE, value: 10000000}}]
hookDir: /opt/hooks/"
    );
    let spec = &rendered("DaemonSet", &values)["spec"];
    assert_eq!(spec["updateStrategy"], json!({"rollingUpdate": {"maxUnavailable": 1}}));
    let (metadata, pod) = (&spec["template"]["metadata"], &spec["template"]["spec"]);
    assert_eq!(metadata["annotations"], json!({"port": "9411", "scrape": "true"}));
    assert_eq!([&metadata["labels"]["team"], &metadata["labels"]["app.kubernetes.io/name"]], ["ml", "vramshare"]);
    let container = &pod["containers"][0];
    assert_eq!(container["image"], format!("vramshare:20270104@{digest}"));
    for (list, entry) in [
        (&container["env"], json!({"name": "SIZE", "value": "10000000"})),
        (&container["env"], json!({"name": "VRAMSHARE_HOOK_DIR", "value": "/opt/hooks"})),
        (&container["volumeMounts"], json!({"name": "hooks", "mountPath": "/opt/hooks/gpu.vramshare.io"})),
        (
            &pod["volumes"],
            json!({"name": "hooks", "hostPath": {"path": "/opt/hooks/gpu.vramshare.io", "type": "DirectoryOrCreate"}}),
        ),
    ] {
        assert!(list.as_array().unwrap().contains(&entry), "{entry} is not in {list}");
    }
}

#[test]
fn a_node_must_match_both_the_affinity_and_a_gpu_label() {
    let required = |terms| json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
    let zone = json!({"key": "zone", "operator": "Exists"});
    let own = json!({"nodeAffinity": required(json!([{"matchExpressions": [zone]}])), "podAntiAffinity": {}});
    let affinity = |labels: &[&str]| {
        let values = json!({"affinity": own, "gpuNodeLabels": labels}).to_string();
        rendered("DaemonSet", &values)["spec"]["template"]["spec"]["affinity"].take()
    };
    let term = |key| {
        json!({"matchExpressions": [
            {"key": key, "operator": "Exists"}, {"key": key, "operator": "NotIn", "values": ["false"]}, zone]})
    };
    let both = json!({"nodeAffinity": required(json!([term("a"), term("b")])), "podAntiAffinity": {}});
    assert_eq!(affinity(&["a", "b"]), both);
    assert_eq!(affinity(&[]), own);
}

#[test]
fn the_policy_leaves_the_field_of_the_kill_switch_alone() {
    for (setting, spec) in [
        ("Auto", json!({})),
        ("Cgroup", json!({"mechanism": "Cgroup"})),
        ("Off", json!({"enforcement": "Off"})),
        ("'Off'", json!({"enforcement": "Off"})),
    ] {
        assert_eq!(rendered("GpuSharingPolicy", &format!("policy: {{enforcement: {setting}}}"))["spec"], spec);
    }
}

#[test]
fn a_typo_in_the_values_is_refused() {
    for (setting, part) in [
        ("admission.reserv=false", "reserv"),
        ("policy.maxShares=3", "maxShares"),
        ("policy.enforcement=off", "enforcement"),
        ("driverroot=/", "driverroot"),
        ("hookDir=opt", "hookDir"),
        ("image.digest=0a0a", "digest"),
    ] {
        assert_contains(&helm_template(&["--set", setting], "").failure(), part);
    }
}
