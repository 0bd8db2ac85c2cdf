//! What admission makes of pods, workloads and quotas.

use e2e::manifest::PODS;
use e2e::{Node, assert_contains, eventually, wait_for};
use serde_json::{Value, json};
use vramshare_api::quota::GATE;

use crate::team::Team;
use crate::{MEMORY, REQUEST, annotated, dry_run, pod};

const GPU: &str = "nvidia.com/gpu";
const GPUMEM: &str = "nvidia.com/gpumem";
const GPUCORES: &str = "nvidia.com/gpucores";

fn with(limits: Value, annotations: Value) -> Value {
    annotated(pod("dry", limits), annotations)
}

/// Each workload kind around this pod, with the path of its collection.
fn workloads(pod: &Value) -> Vec<(String, Value)> {
    let labels = json!({"app": "dry"});
    let template =
        json!({"metadata": {"labels": labels, "annotations": pod["metadata"]["annotations"]}, "spec": pod["spec"]});
    let mut job = json!({"template": template});
    job["template"]["spec"]["restartPolicy"] = "Never".into();
    let app = json!({"selector": {"matchLabels": labels}, "template": template});
    let kinds = [
        ("apis/apps", "deployments", app.clone()),
        ("apis/apps", "statefulsets", app.clone()),
        ("apis/apps", "daemonsets", app.clone()),
        ("apis/apps", "replicasets", app),
        ("apis/batch", "cronjobs", json!({"schedule": "@daily", "jobTemplate": {"spec": job}})),
        ("apis/batch", "jobs", job),
        ("api", "replicationcontrollers", json!({"template": template})),
    ];
    let workload = |(group, kind, spec)| {
        (
            format!("/{group}/v1/namespaces/default/{kind}?dryRun=All"),
            json!({"metadata": {"name": "dry"}, "spec": spec}),
        )
    };
    kinds.map(workload).into()
}

pub fn shares_become_claims(node: &Node) {
    let choices = json!({"nvidia.com/use-gputype": "A100, Tesla T4,", "nvidia.com/nouse-gpuuuid": "GPU-12"});
    let cases = [
        (json!({MEMORY: "8Gi"}), json!({}), "1.limit-8192mi"),
        (json!({MEMORY: "16G", REQUEST: "1.5Gi", GPU: 2}), json!({}), "2.limit-15259mi.request-1536mi"),
        (json!({REQUEST: 2147483648_u64}), json!({}), "1.request-2048mi"),
        (json!({}), json!({MEMORY: "8Gi"}), "1.limit-8192mi"),
        (json!({GPU: 2}), json!({MEMORY: "8Gi", REQUEST: "2Gi"}), "2.limit-8192mi.request-2048mi"),
        (json!({MEMORY: "4Gi"}), json!({MEMORY: "8Gi", REQUEST: "2Gi"}), "1.limit-4096mi.request-2048mi"),
        (json!({GPUMEM: 3000, GPUCORES: 0}), json!({}), "1.limit-3000mi"),
        (json!({GPU: 1, GPUMEM: 0}), json!({}), "1"),
        (json!({GPU: 2, GPUCORES: 100, "nvidia.com/gpumem-percentage": 100}), json!({}), "2"),
        (json!({GPU: 1}), choices, "1.is-a100-type.is-tesla-t4-type.not-gpu-12-uuid"),
    ];
    for (mut limits, annotations, end) in cases {
        limits["cpu"] = 1.into();
        let pod = with(limits, annotations);
        let stored = dry_run(node, &pod).unwrap_or_else(|error| panic!("{end}: {error}"));
        let name = format!("vramshare.gpus-{end}");
        assert_eq!(
            stored["spec"]["resourceClaims"],
            json!([{"name": "vramshare-main", "resourceClaimTemplateName": name}])
        );
        let resources =
            json!({"limits": {"cpu": "1"}, "requests": {"cpu": "1"}, "claims": [{"name": "vramshare-main"}]});
        assert_eq!(stored["spec"]["containers"][0]["resources"], resources);
        // As after a restore from a backup.
        assert_eq!(dry_run(node, &stored).unwrap()["spec"], stored["spec"]);

        let template = json!({"metadata": {"name": name}, "spec": {"spec": {"devices": vramshare_api::shorthand::devices(&name).unwrap()}}});
        node.create("/apis/resource.k8s.io/v1/namespaces/default/resourceclaimtemplates?dryRun=All", &template);
        workloads(&pod).iter().for_each(|(path, workload)| drop(node.create(path, workload)));
    }

    let mut two = with(json!({}), json!({MEMORY: "8Gi"}));
    let second = json!({"name": "n".repeat(63), "image": "x", "resources": {"limits": {GPU: 1}}});
    two["spec"]["containers"].as_array_mut().unwrap().push(second);
    let containers = &dry_run(node, &two).unwrap()["spec"]["containers"];
    assert_eq!([0, 1].map(|index| containers[index]["resources"]["claims"].is_array()), [false, true]);
}

/// The API server shuffles its policies whenever one changes. The one called `round` shows that it has.
pub fn a_converted_pod_is_gated_in_any_order_of_policies(node: &Node) {
    const API: &str = "admissionregistration.k8s.io/v1beta1";
    let pods = Team::new(node, "shuffled", json!({MEMORY: "8Gi"})).path("pods?dryRun=All");
    let metadata = json!({"name": "round"});
    let binding = json!({"policyName": "round"});
    node.apply(
        &json!({"apiVersion": API, "kind": "MutatingAdmissionPolicyBinding", "metadata": metadata, "spec": binding}),
    );
    for round in 0..6 {
        let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]});
        let patch = format!("[JSONPatch{{op: 'add', path: '/spec/hostname', value: '{round}'}}]");
        node.apply(&json!({"apiVersion": API, "kind": "MutatingAdmissionPolicy", "metadata": metadata, "spec": {
            "reinvocationPolicy": "Never",
            "matchConstraints": {"resourceRules": [rule]},
            "mutations": [{"patchType": "JSONPatch", "jsonPatch": {"expression": patch}}],
        }}));
        let stored = wait_for("the policy is in force", || {
            Some(node.create(&pods, &pod("dry", json!({MEMORY: "1Gi"}))))
                .filter(|it| it["spec"]["hostname"] == *round.to_string())
        });
        assert_eq!(stored["spec"]["schedulingGates"], json!([{"name": GATE}]));
    }
    node.sh("kubectl delete mutatingadmissionpolicybinding round");
    eventually("it has gone", || dry_run(node, &pod("dry", json!({}))).unwrap()["spec"]["hostname"].is_null());
}

pub fn other_pods_stay_as_they_are(node: &Node) {
    let many = Value::from_iter((0..5000).map(|index| (format!("a{index}"), "")));
    let cases = [
        (json!({GPU: "1"}), json!({"hami.io/gpu-scheduler-policy": "spread"})),
        (json!({"nvidia.com/mig-1g.5gb": "1"}), json!({"nvidia.com/use-gputype": "A100"})),
        (json!({"example.com/fpga": "1"}), many),
    ];
    for (limits, annotations) in cases {
        let spec = &dry_run(node, &with(limits.clone(), annotations)).unwrap()["spec"];
        assert_eq!(spec["containers"][0]["resources"], json!({"limits": limits, "requests": limits}));
        assert!(spec["resourceClaims"].is_null() && spec["schedulingGates"].is_null());
    }
}

pub fn mistakes_are_refused_in_every_kind(node: &Node) {
    let limits = [
        (json!({MEMORY: 3000}), "did you mean 3000Mi?"),
        (json!({MEMORY: 0}), "is below 1Mi"),
        (json!({MEMORY: "2Pi"}), "is above 1Pi"),
        (json!({MEMORY: "4Gi", REQUEST: "8Gi"}), "request 8Gi is above limit 4Gi"),
        (json!({MEMORY: "4Gi", GPU: 33}), "give 1 to 32"),
        (json!({MEMORY: "4Gi", GPU: 0}), "give 1 to 32"),
        (json!({"vramshare.io/memroy": "4Gi"}), "did you mean vramshare.io/memory?"),
        (json!({"gpu.vramshare.io/request": "4Gi"}), "did you mean vramshare.io/memory-request?"),
        (json!({MEMORY: "4Gi", "vramshare.io/compute": 30}), "vramshare.io/compute: compute is not shared"),
        (json!({GPUMEM: "8Gi"}), "it counts MiB"),
        (json!({GPUMEM: 3000, MEMORY: "4Gi"}), "keep one"),
        (json!({GPUMEM: 3000, GPUCORES: 30}), "nvidia.com/gpucores is 30"),
        (json!({GPUMEM: 3000, GPUCORES: 100}), "takes a whole GPU"),
        (json!({"nvidia.com/gpumem-percentage": 50}), "gpumem-percentage has no equivalent"),
        (json!({GPU: 1, "nvidia.com/priority": 1}), "nvidia.com/priority has no equivalent"),
    ];
    let annotations = [
        (json!({MEMORY: "16GB"}), "did you mean 16Gi?"),
        (json!({MEMORY: ""}), "not a Kubernetes quantity"),
        (json!({"vramshare.io/limit": "4Gi"}), "did you mean vramshare.io/memory?"),
        (json!({"vramshare.io/compute": "30"}), "compute is not shared"),
        (json!({"nvidia.com/numa-bind": "true"}), "numa-bind has no equivalent"),
        (json!({"nvidia.com/vgpu-mode": "mig"}), "vgpu-mode has no equivalent"),
        (json!({"hami.io/gpu-scheduler-policy": "spread"}), "gpu-scheduler-policy has no equivalent"),
        (json!({"nvidia.com/use-gputype": "A100')"}), "may hold only letters"),
        (json!({"nvidia.com/use-gpuuuid": "GPU-0123456789,".repeat(20)}), "use a claim with a selector"),
    ];
    let mut placed = with(json!({MEMORY: "4Gi"}), json!({}));
    placed["spec"]["nodeName"] = "gpu-node".into();
    let limits = limits.map(|(limits, hint)| (with(limits, json!({})), hint));
    let annotations = annotations.map(|(annotations, hint)| (with(json!({GPUMEM: 0}), annotations), hint));
    for (pod, hint) in limits.into_iter().chain(annotations).chain([(placed, "use a nodeSelector")]) {
        for (path, object) in workloads(&pod).into_iter().chain([(format!("{PODS}?dryRun=All"), pod)]) {
            assert_contains(&node.call("POST", &path, &object).expect_err(hint), hint);
        }
    }

    let mut unequal = pod("dry", json!({MEMORY: "8Gi"}));
    unequal["spec"]["containers"][0]["resources"]["requests"] = json!({MEMORY: "2Gi"});
    assert_contains(&dry_run(node, &unequal).unwrap_err(), "must be equal to vramshare.io/memory limit");
    let (path, deployment) = workloads(&pod("dry", json!({}))).remove(0);
    let misplaced = annotated(deployment, json!({MEMORY: "8Gi"}));
    assert_contains(&node.call("POST", &path, &misplaced).unwrap_err(), "metadata of the pod template");
}

pub fn quotas_that_would_count_nothing_are_refused(node: &Node) {
    let create = |spec: Value| {
        let quota = json!({"metadata": {"name": "dry"}, "spec": spec});
        node.call("POST", "/api/v1/namespaces/default/resourcequotas?dryRun=All", &quota)
    };
    let cases = [
        ("requests.vramshare.io/memory", "8Gi", "use vramshare.io/memory for reserved memory"),
        (REQUEST, "8Gi", "use vramshare.io/memory for reserved memory"),
        ("requests.nvidia.com/gpumem", "3000", "use limits.nvidia.com/gpumem"),
        ("limits.nvidia.com/gpumem", "8Gi", "it counts MiB"),
        ("limits.nvidia.com/gpucores", "50", "compute is not shared"),
        ("vramshare.io/compute", "50", "compute is not shared"),
        (MEMORY, "3000", "did you mean 3000Mi?"),
    ];
    for (key, amount, hint) in cases {
        assert_contains(&create(json!({"hard": {key: amount}})).expect_err(key), hint);
    }
    assert_contains(
        &create(json!({"hard": {MEMORY: "8Gi"}, "scopes": ["Terminating"]})).unwrap_err(),
        "without scopes",
    );
    create(json!({"hard": {MEMORY: 0, "limits.nvidia.com/gpumem": 30000, "requests.nvidia.com/gpu": 1,
        "gpu.vramshare.io.deviceclass.resource.k8s.io/devices": 4}}))
    .unwrap();
    create(json!({})).unwrap();
}
