//! A cluster that stores mutating policies and does not run them, as one does before 1.36 with their gate off.

use e2e::manifest::{self, PODS};
use e2e::{Node, assert_contains, eventually};
use serde_json::json;
use vramshare_api::quota::WAITING;

use crate::quotas::says;
use crate::team::Team;
use crate::{MEMORY, annotated, dry_run, pod};

pub fn shares_are_refused_and_quotas_hold(node: &Node) {
    node.sh("kubectl delete mutatingadmissionpolicybindings --all");
    let asking = annotated(pod("early", json!({})), json!({MEMORY: "8Gi"}));
    eventually("it is refused", || dry_run(node, &asking).is_err_and(|why| why.contains("not turned into a claim")));
    says(node, "kubectl vram doctor", &["warn admission The cluster does not convert pods"]);

    let team = Team::new(node, "ungated", json!({MEMORY: "8Gi"}));
    let whole = pod("whole", json!({"nvidia.com/gpu": 1}));
    assert_contains(&team.kubectl("create -f -", &whole).failure(), "needs the scheduling gate");
    for (name, amount) in [("over", "9Gi"), ("within", "8Gi")] {
        team.create(&manifest::claim(name, manifest::devices(json!({"capacity": amount}))));
        team.create(&manifest::pod(name, &[name]));
    }
    node.wait_for_event("over", WAITING);
    team.wait_until_placed(&["within"]);

    // As before vramshare was installed.
    node.sh("kubectl delete validatingadmissionpolicybinding vramshare-pods");
    eventually("it is accepted", || node.call("POST", PODS, &asking).is_ok());
    says(
        node,
        "kubectl vram explain early",
        &["fail claim It asks for vramshare.io/memory, which was not turned into"],
    );
}
