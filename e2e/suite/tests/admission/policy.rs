//! The GpuSharingPolicy CRD. The daemon must be able to read whatever it lets in.

use e2e::{Node, assert_contains, eventually};
use serde_json::{Value, from_value, json};
use vramshare_api::policy::{GpuSharingPolicySpec, MechanismSetting};
use vramshare_api::{API_VERSION, Mib};

use crate::dry_run;

/// The spec as it would be stored.
fn admit(node: &Node, spec: &Value) -> Result<Value, String> {
    let policy =
        json!({"apiVersion": API_VERSION, "kind": "GpuSharingPolicy", "metadata": {"name": "trial"}, "spec": spec});
    dry_run(node, "/apis/vramshare.io/v1alpha1/gpusharingpolicies", &policy).map(|policy| policy["spec"].clone())
}

pub fn mistakes_are_refused(node: &Node) {
    for (field, values, message) in [
        ("minRequest", json!([0, 3000, "3000m", "-1Gi", "16GB", "16Ei", "Gi", "1e2000000000"]), "from 1Mi to 1Pi"),
        ("memoryOverride", json!(["0", "128GB"]), "from 1Mi to 1Pi"),
        ("reservedMemory", json!([512, "1gi", "1GB"]), "must be 0 or a quantity"),
        ("maxLimitRatio", json!([0.5, 0, -2]), "greater than or equal to 1"),
        ("maxSharesPerGpu", json!([0]), "greater than or equal to 1"),
        ("enforcement", json!(["off", "None", true]), "supported values"),
        ("mechanism", json!(["Auto", "cgroup"]), "supported values"),
        ("borrowing", json!(["idle"]), "supported values"),
        ("excludeGpus", json!([["0"], ["GPU-1"]]), "should match"),
    ] {
        for value in values.as_array().unwrap() {
            let refusal = admit(node, &json!({field: value})).expect_err(field);
            assert_contains(&refusal, &format!("spec.{field}"));
            assert_contains(&refusal, message);
            assert!(!refusal.contains(r#"Invalid value: """#), "{refusal}");
        }
    }
}

pub fn what_is_stored_can_be_read(node: &Node) {
    assert_eq!(admit(node, &json!({})), Ok(json!(GpuSharingPolicySpec::default())));

    let full = json!(GpuSharingPolicySpec {
        memory_override: Some(Mib::gib(128)),
        max_limit_ratio: Some(1.5),
        mechanism: Some(MechanismSetting::Cgroup),
        ..Default::default()
    });
    assert_eq!(admit(node, &full), Ok(full.clone()));
    let values = json!([
        null, false, 0, -1, 2.0, 1.5, 8589934592u64, 8589934592.0, 1e30, "", "0", "+0.Gi", "1e-99", "1.5Gi", "1E9", "1Pi",
        [], [null], {}, {"a": null}, {"a": 1},
    ]);
    for field in full.as_object().unwrap().keys() {
        for value in values.as_array().unwrap() {
            let Ok(stored) = admit(node, &json!({field: value})) else { continue };
            from_value::<GpuSharingPolicySpec>(stored).unwrap_or_else(|error| panic!("{field}: {value}: {error}"));
        }
    }
}

pub fn off_needs_no_quotes(node: &Node) {
    let policy = "apiVersion: vramshare.io/v1alpha1\nkind: GpuSharingPolicy\nmetadata: {name: stop}\n\
        spec: {priority: 7, enforcement: Off}";
    node.try_sh("kubectl apply -f -", policy).success();
    node.wait_for_device("/attributes/enforcement/string", "off");

    let table = node.sh("kubectl get gsp");
    let rows = Vec::from_iter(table.lines().map(|row| Vec::from_iter(row.split_whitespace())));
    assert_eq!(rows[0], ["NAME", "PRIORITY", "ENFORCEMENT", "MECHANISM", "BORROWING", "SHARES", "NODES", "AGE"]);
    assert_eq!(rows[1][..7], ["default", "0", "Auto", "Interposer", "Unreserved", "1000", "{}"]);
    assert_eq!(rows[2][..3], ["stop", "7", "false"]);
}

/// The API server stores 1000 as 1k.
pub fn an_equal_slice_is_not_written_again(node: &Node) {
    node.set_policy(json!({"maxSharesPerGpu": 1000}));
    node.wait_for_device("/capacity/shares/value", "1k");
    let slice = node.slices().remove(0);
    let path = format!("/apis/resource.k8s.io/v1/resourceslices/{}", slice["metadata"]["name"].as_str().unwrap());

    // A second slice makes the daemon compare the first. It keeps the last by name, and deletes the other.
    let mut surplus = json!({"metadata": {"name": "0"}, "spec": slice["spec"]});
    surplus["spec"]["devices"] = json!([]);
    node.create("/apis/resource.k8s.io/v1/resourceslices", &surplus);
    eventually("the second slice has gone", || node.slices().len() == 1);
    node.set_policy(json!({"minRequest": "2Gi"}));
    node.wait_for_device("/capacity/memory/requestPolicy/validRange/min", "2Gi");
    let generation = |slice: &Value| slice["spec"]["pool"]["generation"].as_u64().unwrap();
    assert_eq!(generation(&node.get(&path)), generation(&slice) + 1);
}

pub fn the_chart_survives_the_kill_switch(node: &Node) {
    let wait_for_mode = |mode| node.wait_for_device("/attributes/enforcement/string", mode);
    let switch = |setting: &str| {
        let patch = json!({"spec": {"enforcement": setting}});
        node.sh(&format!("kubectl patch gpusharingpolicy default --type merge -p '{patch}'"));
    };
    let enforcement = || node.sh("kubectl get gsp default -o jsonpath={.spec.enforcement}");
    node.upgrade(&["--set=policy.enforcement=Interposer"]);
    wait_for_mode("interposer");
    switch("Off");
    wait_for_mode("off");

    node.upgrade(&["--set=policy.enforcement=Interposer,policy.maxSharesPerGpu=7"]);
    node.wait_for_device("/capacity/shares/value", "7");
    assert_eq!(enforcement(), "Off");
    node.sh("helm rollback -n vramshare vramshare");
    node.wait_for_device("/capacity/shares/value", "48");
    assert_eq!(enforcement(), "Off");

    switch("Auto");
    wait_for_mode("interposer");
}
