//! Holds an allocation to its claim's `distinctAttribute`, which some schedulers ignore for shared devices.

use anyhow::{Result, ensure};
use k8s_openapi::api::resource::v1::{DeviceAttribute, ResourceClaim};
use vramshare_api::{claim, device_uuid};

/// `attribute` gives what is published for a GPU, by its UUID, under a qualified name.
pub fn check(claim: &ResourceClaim, attribute: impl Fn(&str, &str) -> Option<DeviceAttribute>) -> Result<()> {
    let allocated = claim::allocated(claim)?;
    let constraints = claim.spec.iter().flat_map(|spec| &spec.devices).flat_map(|it| it.constraints.iter().flatten());
    for constraint in constraints {
        let Some(name) = &constraint.distinct_attribute else { continue };
        let mut earlier = Vec::new();
        for result in
            allocated.iter().map(|it| it.result).filter(|it| claim::applies(&constraint.requests, &it.request))
        {
            let gpu = device_uuid(&result.device);
            let value = attribute(&gpu, name);
            for (other, other_value) in &earlier {
                let advice = "ask for each GPU in a request of its own, without count, and recreate the pod";
                ensure!(
                    gpu != *other,
                    "the scheduler gave it {gpu} twice, against its distinctAttribute {name}; {advice}"
                );
                ensure!(
                    value.is_none() || value != *other_value,
                    "the scheduler gave it {other} and {gpu}, which agree in its distinctAttribute {name}; {advice}"
                );
            }
            earlier.push((gpu, value));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use vramshare_api::DRIVER;

    use super::*;

    /// The requests `a`, `b/x` and `c` get these devices. A GPU's attribute is the first letter of its name.
    fn outcome(devices: [&str; 3], constrained: &[&str]) -> String {
        let exactly = |name| json!({"name": name, "exactly": {"deviceClassName": DRIVER}});
        let alternatives = json!({"name": "b", "firstAvailable": [{"name": "x", "deviceClassName": DRIVER}]});
        let constraints =
            json!([{"matchAttribute": "any/other"}, {"distinctAttribute": "any/letter", "requests": constrained}]);
        let result = |(request, device)| json!({"request": request, "driver": DRIVER, "pool": "node", "device": format!("gpu-{device}")});
        let results: Vec<_> = ["a", "b/x", "c"].into_iter().zip(devices).map(result).collect();
        let claim = json!({"spec": {"devices": {"requests": [exactly("a"), alternatives, exactly("c")], "constraints": constraints}},
            "status": {"allocation": {"devices": {"results": results}}}});
        let letter =
            |gpu: &str, _: &str| Some(DeviceAttribute { string: Some(gpu[4..5].into()), ..Default::default() });
        check(&serde_json::from_value(claim).unwrap(), letter).map_or_else(|error| error.to_string(), |()| "ok".into())
    }

    #[test]
    fn only_the_constrained_requests_must_differ() {
        for (devices, constrained, expected) in [
            (["a1", "b1", "c1"], &[][..], "ok"),
            (["a1", "b1", "a1"], &[], "GPU-a1 twice"),
            (["a1", "b1", "a1"], &["a", "b"], "ok"),
            (["a1", "a1", "c1"], &["a", "b"], "GPU-a1 twice"),
            (["a1", "a2", "c1"], &["a", "b/x"], "GPU-a1 and GPU-a2, which agree"),
        ] {
            let outcome = outcome(devices, constrained);
            assert!(outcome.contains(expected), "{devices:?} {constrained:?}: {outcome}");
        }
    }
}
