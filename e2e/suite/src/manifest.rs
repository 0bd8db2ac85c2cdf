//! Objects as users write them, in the default namespace.

use serde_json::{Value, json};
use vramshare_api::{API_VERSION, DRIVER};

pub const PODS: &str = "/api/v1/namespaces/default/pods";
pub const CLAIMS: &str = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims";
pub const WORKLOAD: &str = "localhost/vramshare-workload:dev";

/// A config entry with these `GpuMemory` fields, for the requests named or else for all.
pub fn config(mut fields: Value, requests: &[&str]) -> Value {
    (fields["apiVersion"], fields["kind"]) = (API_VERSION.into(), "GpuMemory".into());
    json!({"requests": requests, "opaque": {"driver": DRIVER, "parameters": fields}})
}

pub fn request(name: &str) -> Value {
    json!({"name": name, "exactly": {"deviceClassName": DRIVER}})
}

/// One request, `gpu`. The field `capacity` becomes its `capacity.requests.memory`, and the rest its parameters.
pub fn devices(mut fields: Value) -> Value {
    let mut request = request("gpu");
    if let Some(memory) = fields.as_object_mut().unwrap().remove("capacity") {
        request["exactly"]["capacity"] = json!({"requests": {"memory": memory}});
    }
    let config = Vec::from_iter((fields != json!({})).then(|| config(fields, &[])));
    json!({"requests": [request], "config": config})
}

pub fn claim(name: &str, devices: Value) -> Value {
    json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": name}, "spec": {"devices": devices}})
}

/// A container that sleeps. `claims` are `claim` or `claim/request`.
pub fn container(name: &str, claims: &[&str]) -> Value {
    let reference = |text: &&str| match text.split_once('/') {
        Some((name, request)) => json!({"name": name, "request": request}),
        None => json!({"name": text}),
    };
    json!({"name": name, "image": WORKLOAD, "resources": {"claims": claims.iter().map(reference).collect::<Vec<_>>()}})
}

/// A pod whose container `main` has these claims.
pub fn pod(name: &str, claims: &[&str]) -> Value {
    let references: Vec<Value> =
        claims.iter().map(|claim| json!({"name": claim, "resourceClaimName": claim})).collect();
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": {
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": false,
        "resourceClaims": references,
        "containers": [container("main", claims)],
    }})
}

/// An allocation result as the scheduler writes it for a share.
pub fn share(request: &str, gpu: &str, memory: &str) -> Value {
    json!({"request": request, "driver": DRIVER, "pool": "gpu-node", "device": vramshare_api::device_name(gpu),
        "shareID": format!("00000000-0000-4000-8000-{:012x}", fastrand::u64(..1 << 48)),
        "consumedCapacity": {"memory": memory, "shares": "1"}})
}
