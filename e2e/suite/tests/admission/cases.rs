//! What admission and the node must both make of a claim.

use e2e::manifest::{config, devices, request};
use serde_json::{Value, json};
use vramshare_api::{DRIVER, MIG_CLASS};

use crate::EXTRA_CLASS;

const OTHER: &str = "nic.example.com";

/// A claim's devices, and what each request then reserves.
pub fn accepted() -> Vec<(Value, String)> {
    let limit = |amount: &str, scope: &[&str]| config(json!({"limit": amount}), scope);
    let pair = |configs: &[Value]| json!({"requests": [request("a"), request("b")], "config": configs});
    let foreign =
        json!({"opaque": {"driver": OTHER, "parameters": {"apiVersion": [], "limit": "16GB", "request": {}}}});
    let cases = [
        (json!({}), ""),
        (json!({"config": [limit("1Gi", &[])]}), ""),
        (devices(json!({})), "-"),
        (devices(json!({"request": "8Gi", "limit": "12Gi"})), "8Gi"),
        (devices(json!({"limit": "12Gi"})), "12Gi"),
        (devices(json!({"request": "8Gi"})), "8Gi"),
        (devices(json!({"capacity": "4Gi"})), "4Gi"),
        (devices(json!({"capacity": "4Gi", "limit": "12Gi"})), "4Gi"),
        (devices(json!({"capacity": "4096Mi", "request": "4Gi"})), "4Gi"),
        (devices(json!({"limit": "1Mi"})), "1Mi"),
        (devices(json!({"limit": "1Pi"})), "1Pi"),
        (devices(json!({"limit": "1.5Gi"})), "1536Mi"),
        (devices(json!({"limit": 8589934592u64})), "8Gi"),
        (devices(json!({"limit": 8589934592.5})), "8193Mi"),
        // Amounts are compared after rounding.
        (devices(json!({"capacity": "16G", "request": "15259Mi"})), "16G"),
        (devices(json!({"request": "15259Mi", "limit": "16G"})), "15259Mi"),
        (devices(json!({"limit": "8Gi", "consumers": 256})), "8Gi"),
        (devices(json!({"consumers": 2.0})), "-"),
        (devices(json!({"capacity": "4Gi", "consumers": 1})), "4Gi"),
        (with_capacity(DRIVER, json!({"shares": "1"}), &[limit("8Gi", &[])]), "8Gi"),
        (with_capacity(DRIVER, json!({}), &[limit("8Gi", &[])]), "8Gi"),
        (pair(&[limit("1Gi", &[])]), "1Gi 1Gi"),
        (pair(&[limit("1Gi", &["b"])]), "- 1Gi"),
        (pair(&[limit("1Gi", &[]), limit("2Gi", &["b"])]), "1Gi 2Gi"),
        (pair(&[limit("2Gi", &["b"]), limit("1Gi", &[])]), "1Gi 1Gi"),
        (pair(&[config(json!({"request": "1Gi"}), &[]), limit("2Gi", &["a"])]), "2Gi 1Gi"),
        (pair(&[limit("1Gi", &[]), config(json!({"consumers": 2}), &["a"])]), "- 1Gi"),
        (pair(&[limit("1Gi", &[]), foreign.clone()]), "1Gi 1Gi"),
        (
            json!({"requests": [alternatives("gpu", &[DRIVER, MIG_CLASS, OTHER, DRIVER]), request("b")],
                "config": [limit("1Gi", &["gpu"]), limit("2Gi", &["gpu/3"])]}),
            "1Gi - - 2Gi -",
        ),
        (with_capacity(EXTRA_CLASS, json!({}), &[limit("8Gi", &[])]), "8Gi"),
        (with_capacity(MIG_CLASS, json!({"memory": "10Gi"}), &[]), "10Gi"),
        (with_capacity(OTHER, json!({"memory": "3", "lanes": "4"}), &[foreign]), "3"),
        (with_capacity(OTHER, json!({"memory": "3"}), &[limit("8Gi", &[])]), "3"),
    ];
    let all = cases.into_iter().map(|(devices, reserved)| (devices, reserved.into()));
    all.chain([(largest(), ["15259Mi"; 256].join(" "))]).collect()
}

/// Parameters that are wrong wherever they stand, and a part of the message.
pub fn wrong_parameters() -> Vec<(Value, &'static str)> {
    let fields = [
        (json!({"limit": 3000}), r#"limit: "3000" is below 1Mi; a bare number counts bytes: did you mean 3000Mi?"#),
        (json!({"request": "3000"}), r#"request: "3000" is below 1Mi"#),
        (json!({"limit": "3000m"}), "m means thousandths of a byte: did you mean 3000Mi?"),
        (json!({"limit": 0}), r#"limit: "0" is below 1Mi; give an amount such as 8Gi"#),
        (json!({"limit": 1.5}), "did you mean 1.5Mi?"),
        (json!({"limit": 0.5}), r#"limit: "0.5" is below 1Mi; give an amount such as 8Gi"#),
        (json!({"limit": "512KB"}), "quantity; give an amount such as 8Gi"),
        (json!({}), "they give nothing; set limit to an amount such as 8Gi, or remove them"),
        (json!({"limit": "1048575"}), "is below 1Mi"),
        (json!({"limit": "-1Gi"}), r#""-1Gi" is negative"#),
        (json!({"limit": "16Ei"}), r#""16Ei" is above 1Pi"#),
        (json!({"limit": "1125899906842625"}), "is above 1Pi"),
        (json!({"limit": 1e30}), "is above 1Pi"),
        (json!({"limit": "16GB"}), r#"limit: "16GB" is not a Kubernetes quantity; did you mean 16Gi?"#),
        (json!({"limit": "16gi"}), "did you mean 16Gi?"),
        (json!({"limit": "512 MiB"}), "did you mean 512Mi?"),
        (json!({"limit": "Gi"}), r#""Gi" is not a Kubernetes quantity"#),
        (json!({"limit": ""}), r#""" is not a Kubernetes quantity"#),
        (json!({"limit": "8Gi\n"}), r#""8Gi\n" is not a Kubernetes quantity"#),
        (json!({"limit": "1e-2000000000"}), "is not a Kubernetes quantity"),
        (json!({"limit": "9".repeat(9000)}), "a quantity of 9000 characters is too long"),
        (json!({"limit": null}), "quantity; give an amount such as 8Gi"),
        (json!({"limit": true}), "quantity; give an amount such as 8Gi"),
        (json!({"limit": ["8Gi"]}), "quantity; give an amount such as 8Gi"),
        (json!({"limit": {"memory": "8Gi"}}), "quantity; give an amount such as 8Gi"),
        (json!({"request": "9Gi", "limit": "8100Mi"}), "request 9Gi is above limit 8100Mi; lower the request"),
        (json!({"limits": "8Gi"}), r#"unknown field "limits"; GpuMemory has request, limit and consumers"#),
        (json!({"consumers": 0}), "consumers is 0; give a whole number from 1 to 256"),
        (json!({"consumers": 257}), "consumers is 257;"),
        (json!({"consumers": 1.5}), "consumers is 1.5;"),
        (json!({"consumers": "2"}), r#"consumers is "2";"#),
        (json!({"consumers": null}), "consumers is null;"),
    ];
    let whole = [
        (json!({"limit": "8Gi"}), "it must be vramshare.io/v1alpha1"),
        (json!({"apiVersion": "vramshare.io/v1", "kind": "GpuMemory"}), r#"apiVersion is "vramshare.io/v1";"#),
        (json!({"apiVersion": "vramshare.io/v1alpha1", "kind": 7}), "it must be GpuMemory"),
    ];
    let fields = fields.map(|(fields, message)| (config(fields, &[]), message));
    let whole = whole.map(|(it, message)| (json!({"opaque": {"driver": DRIVER, "parameters": it}}), message));
    fields.into_iter().chain(whole).collect()
}

/// A claim's devices, and a part of the message.
pub fn refused() -> Vec<(Value, &'static str)> {
    let memory = |class, amount: &str| with_capacity(class, json!({"memory": amount}), &[]);
    let mut astray = devices(json!({"limit": "8Gi"}));
    astray["config"][0]["opaque"]["driver"] = "vramshare.io".into();
    let mut late_mistake = largest();
    late_mistake["requests"][31]["firstAvailable"][7]["capacity"] = json!({"requests": {"memory": "16Ei"}});
    let overruled = [config(json!({"limit": "8GB"}), &[]), config(json!({"limit": "8Gi"}), &[])];

    let mut cases = vec![
        (memory(DRIVER, "3000"), "did you mean 3000Mi?"),
        (memory(DRIVER, "512"), r#"request "gpu": capacity.requests.memory: "512" is below 1Mi"#),
        (memory(DRIVER, "3000m"), "is below 1Mi"),
        (memory(DRIVER, "0"), "is below 1Mi"),
        (memory(DRIVER, "-1Gi"), "is negative"),
        (memory(DRIVER, "16Ei"), "is above 1Pi"),
        (memory(MIG_CLASS, "16Ei"), "is above 1Pi"),
        (memory(EXTRA_CLASS, "16Ei"), "is above 1Pi"),
        (memory(DRIVER, "1e300"), "is not a Kubernetes quantity"),
        (with_capacity(DRIVER, json!({"shares": "0"}), &[]), r#"capacity.requests.shares is "0";"#),
        (with_capacity(DRIVER, json!({"shares": "2"}), &[]), "each allocation takes exactly 1"),
        (with_capacity(DRIVER, json!({"memroy": "8Gi"}), &[]), r#"has "memroy", which no GPU publishes"#),
        (with_capacity(DRIVER, json!({"gpu.vramshare.io/memory": "8Gi"}), &[]), "which no GPU publishes"),
        (devices(json!({"capacity": "4Gi", "request": "8Gi"})), "8Gi disagrees with capacity.requests.memory 4Gi"),
        (devices(json!({"capacity": "9Gi", "limit": "8Gi"})), "capacity.requests.memory 9Gi is above limit 8Gi"),
        (with_capacity(DRIVER, json!({}), &overruled), "did you mean 8Gi?"),
        (devices(json!({"consumers": 1})), "only consumers: 1, so they give nothing"),
        (astray, r#"addressed to driver "vramshare.io"; it must be gpu.vramshare.io"#),
        (late_mistake, r#"/7": capacity.requests.memory: "#),
    ];
    let in_claim = |(config, message)| (with_capacity(DRIVER, json!({}), &[config]), message);
    cases.extend(wrong_parameters().into_iter().map(in_claim));
    cases
}

fn with_capacity(class: &str, capacity: Value, configs: &[Value]) -> Value {
    let exactly = json!({"deviceClassName": class, "capacity": {"requests": capacity}});
    json!({"requests": [{"name": "gpu", "exactly": exactly}], "config": configs})
}

/// A `firstAvailable` whose subrequests are named 0, 1 and so on.
fn alternatives(name: &str, classes: &[&str]) -> Value {
    let subrequest = |(index, class): (usize, _)| json!({"name": index.to_string(), "deviceClassName": class});
    json!({"name": name, "firstAvailable": Vec::from_iter(classes.iter().enumerate().map(subrequest))})
}

/// All that the API allows, to stay within CEL's cost limits: 32 requests of 8 alternatives, and 32 configs for all 32.
fn largest() -> Value {
    let names = Vec::from_iter((0..32).map(|index| format!("{index:063}")));
    let scope = Vec::from_iter(names.iter().map(String::as_str));
    json!({
        "requests": Vec::from_iter(names.iter().map(|name| alternatives(name, &[DRIVER; 8]))),
        "config": vec![config(json!({"request": "16G", "limit": "32G", "consumers": 2}), &scope); 32],
    })
}
