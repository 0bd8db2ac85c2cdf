//! The GpuSharingPolicy CRD. The daemon must be able to read whatever it lets in.

use e2e::{Node, assert_contains};
use serde_json::{Value, from_value, json};
use vramshare_api::policy::GpuSharingPolicySpec;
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
        ("reservedMemory", json!([512, "1gi"]), "must be 0 or a quantity"),
        ("maxLimitRatio", json!([0.5, 0, -2]), "greater than or equal to 1"),
        ("maxSharesPerGpu", json!([0]), "greater than or equal to 1"),
        ("enforcement", json!(["off", "None", true]), "supported values"),
        ("borrowing", json!(["idle"]), "supported values"),
        ("excludeGpus", json!([["0"], ["GPU-1"]]), "should match"),
    ] {
        for value in values.as_array().unwrap() {
            let refusal = admit(node, &json!({field: value})).expect_err(field);
            assert_contains(&refusal, &format!("spec.{field}"));
            assert_contains(&refusal, message);
        }
    }
}

pub fn what_is_stored_can_be_read(node: &Node) {
    assert_eq!(admit(node, &json!({})), Ok(json!(GpuSharingPolicySpec::default())));

    let full = json!(GpuSharingPolicySpec {
        memory_override: Some(Mib::gib(128)),
        max_limit_ratio: Some(1.5),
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
    assert_eq!(rows[0], ["NAME", "PRIORITY", "ENFORCEMENT", "BORROWING", "SHARES", "NODES", "AGE"]);
    assert_eq!(rows[1][..6], ["default", "0", "Auto", "Unreserved", "48", "{}"]);
    assert_eq!(rows[2][..3], ["stop", "7", "false"]);
}
