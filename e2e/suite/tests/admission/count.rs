//! A `count` of shares, which each scheduler before 1.37 gets wrong in its own way.

use e2e::manifest::{self, CLAIMS, PODS, config};
use e2e::{Node, assert_contains, eventually};
use serde_json::{Value, json};
use vramshare_api::{DRIVER, MIG_CLASS};

use crate::{EXTRA_CLASS, TEMPLATES, chart, dry_run, template};

/// A claim's devices, and the first minor version that may have them.
fn cases() -> Vec<(Value, u32)> {
    let spec = |class, count: u32| json!({"deviceClassName": class, "count": count, "capacity": {"requests": {"memory": "1Gi"}}});
    let shares = |name, count| json!({"name": name, "exactly": spec(DRIVER, count)});
    let whole = json!({"name": "a", "exactly": {"deviceClassName": DRIVER, "count": 4}});
    let apart = |scope: &[&str]| json!([{"requests": scope, "distinctAttribute": "gpu.vramshare.io/uuid"}]);
    let mut alternative = spec(DRIVER, 2);
    alternative["name"] = "x".into();
    let fallback = json!({"name": "a", "firstAvailable": [alternative, {"name": "y", "deviceClassName": DRIVER}]});
    vec![
        (json!({"requests": [whole]}), 34),
        (json!({"requests": [whole, shares("b", 1)], "constraints": apart(&[])}), 34),
        (json!({"requests": [shares("a", 1), shares("b", 1)], "constraints": apart(&[])}), 34),
        (json!({"requests": [{"name": "a", "exactly": spec(MIG_CLASS, 2)}]}), 34),
        (json!({"requests": [{"name": "a", "exactly": spec("nic.example.com", 2)}]}), 34),
        (json!({"requests": [shares("a", 2)], "constraints": apart(&[])}), 35),
        (json!({"requests": [shares("a", 2), shares("b", 1)], "constraints": apart(&["a"])}), 35),
        (json!({"requests": [fallback], "constraints": apart(&["a/x", "a/y"])}), 35),
        (json!({"requests": [shares("a", 2)]}), 36),
        (json!({"requests": [fallback]}), 36),
        (json!({"requests": [whole], "config": [config(json!({"limit": "1Gi"}), &[])]}), 36),
        (json!({"requests": [{"name": "a", "exactly": spec(EXTRA_CLASS, 2)}]}), 36),
        (json!({"requests": [shares("a", 4)], "constraints": apart(&[])}), 36),
        (json!({"requests": [shares("a", 2), shares("b", 1)], "constraints": apart(&[])}), 37),
        (json!({"requests": [fallback, shares("b", 1)], "constraints": apart(&["a/x", "b"])}), 37),
    ]
}

/// This cluster's own policy comes first. Those of newer versions are then put in its place.
pub fn is_refused_where_the_scheduler_mishandles_it(node: &Node) {
    let cases = cases();
    let try_claim = |devices: &Value| dry_run(node, CLAIMS, &manifest::claim("trial", devices.clone()));
    for minor in 34..=36 {
        if minor > 34 {
            let version = format!("--kube-version=1.{minor}.0");
            let objects = chart::render(&[&version, &format!("--set=admission.deviceClasses={{{EXTRA_CLASS}}}")]);
            let spec = &chart::named(&objects, "vramshare-count")[0]["spec"];
            let path = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies/vramshare-count";
            node.call("PATCH", path, &json!({"spec": spec})).unwrap();
        }
        let message = format!("Kubernetes 1.{minor} mishandles this count of shares; write one request for each GPU");
        let always_refused = &cases.last().unwrap().0;
        eventually("the policy is in force", || try_claim(always_refused).is_err_and(|it| it.contains(&message)));

        for (devices, first_minor) in &cases {
            for outcome in [try_claim(devices), dry_run(node, TEMPLATES, &template("trial", devices.clone()))] {
                match outcome {
                    Ok(_) => assert!(minor >= *first_minor, "1.{minor} admits {devices}"),
                    Err(refusal) => {
                        assert!(minor < *first_minor, "1.{minor} refuses {devices}: {refusal}");
                        assert_contains(&refusal, &message);
                    }
                }
            }
        }
    }
    assert!(chart::named(&chart::render(&["--kube-version=1.37.0"]), "vramshare-count").is_empty());
}

/// On one GPU, the forms with several that are admitted must leave the scheduler alive.
pub fn what_is_admitted_does_not_crash_the_scheduler(node: &Node) {
    let whole = json!({"deviceClassName": DRIVER, "count": 2});
    node.create(CLAIMS, &manifest::claim("two", json!({"requests": [{"name": "gpu", "exactly": whole}]})));
    node.create(PODS, &manifest::pod("two", &["two"]));
    node.wait_for_event("two", "cannot allocate all claims");
    node.end("two");

    let all = json!({"deviceClassName": DRIVER, "allocationMode": "All", "capacity": {"requests": {"memory": "1Gi"}}});
    node.create(CLAIMS, &manifest::claim("all", json!({"requests": [{"name": "gpu", "exactly": all}]})));
    node.create(PODS, &manifest::pod("all", &["all"]));
    node.wait_until_running("all");
    node.end("all");
}
