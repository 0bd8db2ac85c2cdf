//! What a tenant might try with a full quota.

use e2e::manifest;
use e2e::{Node, assert_contains, eventually, wait_for};
use serde_json::{Value, json};
use vramshare_api::quota::WAITING;

use crate::quotas::says;
use crate::team::Team;
use crate::{MEMORY, pod};

const GRANT: &str = "controller.vramshare.io/grant";
const EXTENDED: &str = "resource.kubernetes.io/extended-resource-claim";

pub fn nothing_gets_a_tenant_more(node: &Node) {
    let team = &Team::new(node, "evasion", json!({MEMORY: "8Gi"}));
    let refused =
        |arguments: &str, input: &Value, why: &str| assert_contains(&team.kubectl(arguments, input).failure(), why);
    a_claim_that_is_hard_to_decode_stops_nothing(team);
    team.create(&claim("held", "4Gi"));
    team.create(&manifest::pod("held", &["held"]));
    team.wait_until_placed(&["held"]);
    team.create(&claim("large", "40Gi"));
    team.create(&manifest::pod("large", &["large"]));
    node.wait_for_event("large", WAITING);

    refused(r#"patch pod large --type=merge -p '{"spec":{"schedulingGates":null}}'"#, &Value::Null, "goes when");
    let binding = json!({"metadata": {"name": "large"}, "target": {"name": "gpu-node"}});
    refused(&format!("create --raw {} -f -", team.path("pods/large/binding")), &binding, "schedulingGates");
    let uid = node.get(&team.path("resourceclaims/large"))["metadata"]["uid"].as_str().unwrap().to_owned();
    refused(
        &format!("annotate resourceclaim large {GRANT}=40Gi,40Gi,{uid}"),
        &Value::Null,
        "only the vramshare controller",
    );
    refused(
        r#"patch resourceclaim held --type=merge -p '{"metadata":{"finalizers":null}}'"#,
        &Value::Null,
        "keeps its finalizer",
    );
    let mut forged = claim("forged", "40Gi");
    forged["metadata"]["annotations"] = json!({EXTENDED: "true"});
    forged["metadata"]["ownerReferences"] = json!([{"apiVersion": "v1", "kind": "Pod", "name": "large", "uid": "1"}]);
    refused("create -f -", &forged, "only the scheduler");

    let mut placed = manifest::pod("self-placed", &["large"]);
    placed["spec"]["nodeName"] = "gpu-node".into();
    team.create(&placed);
    swapping_a_granted_claim_gains_nothing(team);
    replacing_our_template_gains_nothing(team);
    another_class_gains_nothing(team);

    let claims = node.list(&team.path("resourceclaims"));
    let allocated = claims.iter().filter(|claim| claim["status"]["allocation"].is_object());
    assert_eq!(Vec::from_iter(allocated.map(|claim| &claim["metadata"]["name"])), ["held"]);
    team.wait_for_use(MEMORY, "4Gi");
    // A pod that is past its gate starts too, once its claim has room.
    team.set_quota(json!({MEMORY: "24Gi"}));
    team.wait_until_placed(&["held", "self-placed", "swapper"]);
    team.end_pods();
    another_extended_resource_gains_nothing(team);
    the_controller_cannot_change_what_a_pod_runs(team);
    team.end_pods();
}

fn claim(name: &str, limit: &str) -> Value {
    manifest::claim(name, manifest::devices(json!({"limit": limit})))
}

fn a_claim_that_is_hard_to_decode_stops_nothing(team: &Team) {
    let mut deep = claim("deep", "40Gi");
    let parameters = (0..200).fold(json!({}), |inner, _| json!({"a": inner}));
    deep["spec"]["devices"]["config"]
        .as_array_mut()
        .unwrap()
        .push(json!({"opaque": {"driver": "other.example.com", "parameters": parameters}}));
    team.create(&deep);
    team.create(&manifest::pod("deep", &["deep"]));
    assert_contains(&team.node.wait_for_event("deep", WAITING), "could take 40Gi");
    team.kubectl("delete pod/deep resourceclaim/deep", &Value::Null).success();
}

fn wait_until_denied(team: &Team, pod: &str) {
    team.node.wait_for_event(pod, "has not granted this claim");
}

/// The pod is let through for a small claim while no node suits it. The large one even has a copy of the grant.
fn swapping_a_granted_claim_gains_nothing(team: &Team) {
    let mut pod = manifest::pod("swapper", &["swapped"]);
    pod["spec"]["nodeSelector"] = json!({"ready": "yes"});
    team.create(&claim("swapped", "1Gi"));
    team.create(&pod);
    eventually("the pod is released", || !team.gated().contains(&"swapper".into()));
    let mut large = claim("swapped", "20Gi");
    large["metadata"]["annotations"] = wait_for("the claim has its grant", || {
        let grant = &team.node.get(&team.path("resourceclaims/swapped"))["metadata"]["annotations"][GRANT];
        grant.is_string().then(|| json!({GRANT: grant}))
    });
    team.kubectl("delete resourceclaim swapped", &Value::Null).success();
    team.create(&large);
    team.node.sh("kubectl label node gpu-node ready=yes");
    wait_until_denied(team, "swapper");
}

fn replacing_our_template_gains_nothing(team: &Team) {
    team.create(&json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate",
        "metadata": {"name": "vramshare.gpus-1.limit-1024mi"}, "spec": {"spec": claim("", "40Gi")["spec"]}}));
    team.create(&pod("modest", json!({MEMORY: "1Gi"})));
    assert_contains(&team.node.wait_for_event("modest", WAITING), "could take 40Gi");
}

fn another_class_gains_nothing(team: &Team) {
    let classes = [
        ("named", json!({"selectors": [{"cel": {"expression": "device.driver == 'gpu.vramshare.io'"}}]})),
        ("any", json!({"extendedResourceName": "example.com/any"})),
    ];
    for (name, spec) in classes {
        team.node.create("/apis/resource.k8s.io/v1/deviceclasses", &json!({"metadata": {"name": name}, "spec": spec}));
        let mut devices = manifest::devices(json!({"capacity": "30Gi"}));
        devices["requests"][0]["exactly"]["deviceClassName"] = name.into();
        team.create(&manifest::claim(name, devices));
        team.create(&manifest::pod(name, &[name]));
    }
    assert_contains(&team.node.wait_for_event("named", WAITING), "could take 30Gi");
    wait_until_denied(team, "any");
    // The first alternative is granted, and matches no GPU. The second would have no limit.
    let (capacity, never) = (json!({"requests": {"memory": "1Gi"}}), json!([{"cel": {"expression": "false"}}]));
    let alternatives = json!([
        {"name": "counted", "deviceClassName": "gpu.vramshare.io", "capacity": capacity, "selectors": never},
        {"name": "uncounted", "deviceClassName": "any", "capacity": capacity},
    ]);
    let config = manifest::config(json!({"request": "1Gi"}), &["gpu/uncounted"]);
    team.create(&manifest::claim(
        "mixed",
        json!({"requests": [{"name": "gpu", "firstAvailable": alternatives}], "config": [config]}),
    ));
    team.create(&manifest::pod("mixed", &["mixed"]));
    wait_until_denied(team, "mixed");
    team.kubectl("delete pod mixed", &Value::Null).success();
    says(team.node, "kubectl vram explain -n evasion any", &["has not granted its claim", "admission.deviceClasses"]);
}

/// It takes a whole GPU, so the GPU must be free for the scheduler to try.
fn another_extended_resource_gains_nothing(team: &Team) {
    team.create(&pod("extended", json!({"example.com/any": 1})));
    wait_until_denied(team, "extended");
    assert_eq!(team.placed(), [""; 0]);
}

fn the_controller_cannot_change_what_a_pod_runs(team: &Team) {
    let patch = json!({"spec": {"containers": [{"name": "main", "image": "other"}]}});
    let user = "system:serviceaccount:vramshare:vramshare-controller";
    let command = format!("kubectl patch --as={user} -n {} pod extended -p '{patch}'", team.name);
    // kubectl reads a pod before it patches it.
    team.node.sh(&format!("kubectl create rolebinding -n {} view --clusterrole=view --user={user}", team.name));
    eventually("the patch is refused", || {
        team.node.try_sh(&command, "").failure().contains("may change only its own gate")
    });
    team.node.sh(&format!("kubectl vram template -n {} tenants-own | kubectl create -f -", team.name));
    let delete = format!("kubectl delete --as={user} -n {} resourceclaimtemplate tenants-own", team.name);
    assert_contains(&team.node.try_sh(&delete, "").failure(), "only its own templates");
}
