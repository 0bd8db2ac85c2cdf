//! The claims table, and what fits.

use k8s_openapi::api::resource::v1::ResourceClaim;
use serde_json::{Value, from_value, json};
use vramshare_api::bounds::or_none;
use vramshare_api::policy::GpuSharingPolicySpec as Policy;
use vramshare_api::report::ComputeMode;
use vramshare_api::{DRIVER, Mib};

use crate::claims::Reservations;
use crate::fit::{self, Refusal};
use crate::gpu::Gpu;
use crate::plan::{plan, plan_again, replan};
use crate::prepared::Resources;

/// A claim with one request. `consumed` is what the scheduler reserved, and the others are what the claim says.
fn claim(consumed: Option<&str>, capacity: Option<&str>, own: Option<Value>, of_class: Option<Value>) -> ResourceClaim {
    let config = |mut parameters: Value, source: &str| {
        (parameters["apiVersion"], parameters["kind"]) = (json!("vramshare.io/v1alpha1"), json!("GpuMemory"));
        json!({"source": source, "opaque": {"driver": DRIVER, "parameters": parameters}})
    };
    let own: Vec<Value> = own.into_iter().map(|it| config(it, "FromClaim")).collect();
    let all: Vec<Value> = own.iter().cloned().chain(of_class.map(|it| config(it, "FromClass"))).collect();
    let capacity = capacity.map(|memory| json!({"requests": {"memory": memory}}));
    let requests = json!([{"name": "gpu", "exactly": {"deviceClassName": DRIVER, "capacity": capacity}}]);
    let result = json!({"request": "gpu", "driver": DRIVER, "pool": "node", "device": "gpu-a",
        "shareID": consumed.map(|_| "share"), "consumedCapacity": consumed.map(|memory| json!({"memory": memory}))});
    from_value(json!({
        "metadata": {"uid": "u", "namespace": "n", "name": "c"},
        "spec": {"devices": {"requests": requests, "config": own}},
        "status": {"allocation": {"devices": {"results": [result], "config": all}}},
    }))
    .unwrap()
}

fn outcome(claim: &ResourceClaim) -> String {
    match plan(claim, "node", Mib(512)).map(|prepared| prepared.devices[0].resources) {
        Ok(Some(Resources { memory, .. })) => format!("{}/{}", memory.request, or_none(memory.limit)),
        Ok(None) => "whole".into(),
        Err(error) => format!("{error:#}"),
    }
}

#[test]
fn a_capacity_sets_no_limit_on_a_mig_instance() {
    let on_a_gpu = json!(claim(None, Some("9Gi"), None, None)).to_string();
    assert_eq!(outcome(&serde_json::from_str(&on_a_gpu.replace("gpu-a", "mig-a")).unwrap()), "whole");
}

#[test]
fn the_claim_table() {
    let whole = Some("80Gi");
    for (consumed, capacity, own, of_class, expected) in [
        (whole, None, None, None, "whole"),
        (Some("8Gi"), Some("8Gi"), Some(json!({"request": "8Gi", "limit": "12Gi"})), None, "8Gi/12Gi"),
        (Some("8Gi"), Some("8Gi"), Some(json!({"limit": "8Gi"})), None, "8Gi/8Gi"),
        (Some("8Gi"), Some("8Gi"), Some(json!({"request": "8Gi"})), None, "8Gi/none"),
        (Some("15259Mi"), Some("16G"), None, None, "15259Mi/15259Mi"),
        (Some("8Gi"), Some("8Gi"), Some(json!({"limit": "12Gi"})), None, "8Gi/12Gi"),
        (Some("512Mi"), Some("100Mi"), Some(json!({"limit": "100Mi"})), None, "512Mi/512Mi"),
        // Without the mutating policy.
        (whole, None, Some(json!({"limit": "12Gi"})), None, "12Gi/12Gi"),
        (whole, None, Some(json!({"request": "8Gi"})), None, "80Gi/none"),
        // The claim's config replaces the class's whole, wherever it stands in the list.
        (Some("8Gi"), Some("8Gi"), None, Some(json!({"limit": "4Gi"})), "4Gi/4Gi"),
        (Some("8Gi"), Some("8Gi"), Some(json!({"request": "8Gi"})), Some(json!({"limit": "4Gi"})), "8Gi/none"),
        // On a GPU that is offered only whole.
        (None, None, None, None, "whole"),
        (None, None, Some(json!({"request": "8Gi", "limit": "12Gi"})), None, "8Gi/12Gi"),
        (whole, None, Some(json!({"consumers": 2})), None, "80Gi/80Gi"),
    ] {
        assert_eq!(outcome(&claim(consumed, capacity, own, of_class)), expected);
    }
}

#[test]
fn refusals_name_their_cause() {
    for (consumed, own, of_class, expected) in [
        ("-9223372036854775808", None, None, "not sane"),
        ("0", None, None, "not sane"),
        ("4Gi", Some(json!({"request": "8Gi"})), None, "request 8Gi is above the 4Gi that the scheduler reserved"),
        ("1Gi", Some(json!({"limit": "1Gi", "consumers": 3})), None, "gives each 341Mi"),
        ("80Gi", None, Some(json!({"request": "8Gi"})), "a DeviceClass cannot reserve"),
    ] {
        let outcome = outcome(&claim(Some(consumed), None, own, of_class));
        assert!(outcome.contains(expected), "{outcome}");
    }
}

#[test]
fn a_raised_minimum_does_not_refuse_a_claim_that_was_prepared() {
    let claim = claim(Some("4Gi"), None, Some(json!({"limit": "4Gi", "consumers": 4})), None);
    assert!(plan(&claim, "node", Mib::gib(2)).is_err());
    assert_eq!(plan_again(&claim, "node", Mib::gib(2)).unwrap(), plan(&claim, "node", Mib(512)).unwrap());
}

#[test]
fn a_record_stands_when_the_claim_has_parameters_of_a_newer_release() {
    let with = |parameters| claim(Some("4Gi"), None, Some(parameters), None);
    let prepared = plan(&with(json!({"limit": "4Gi"})), "node", Mib(512)).unwrap();
    let newer = with(json!({"limit": "4Gi", "someday": 30}));
    assert_eq!(replan(&newer, &prepared, "node", Mib(512)).unwrap(), None);

    let moved = serde_json::from_str(&json!(newer).to_string().replace("gpu-a", "gpu-b")).unwrap();
    assert!(replan(&moved, &prepared, "node", Mib(512)).is_err());
}

#[test]
fn only_what_may_pass_is_waited_for() {
    let gpu = Gpu { uuid: "GPU-a".into(), usable: Some(Mib::gib(80)), ..Gpu::default() };
    let fit = |consumed: Option<&str>, is_limited: bool, others: Reservations| {
        let planned = plan(&claim(consumed, consumed.filter(|_| is_limited), None, None), "node", Mib(512)).unwrap();
        match fit::check(&planned, &Policy::default(), |_| Ok((&gpu, others))) {
            Ok(()) => "fits",
            Err(Refusal::NotYet(_)) => "wait",
            Err(Refusal::Final(_)) => "never",
        }
    };
    let shares = |gib, shared| Reservations { reserved: Mib::gib(gib), shared, ..Reservations::default() };

    assert_eq!(fit(Some("10Gi"), true, shares(70, 1)), "fits");
    assert_eq!(fit(Some("10241Mi"), true, shares(70, 1)), "wait");
    assert_eq!(fit(Some("81Gi"), true, shares(0, 0)), "never");
    assert_eq!(fit(Some("1Gi"), true, shares(48, 48)), "wait");
    assert_eq!(fit(Some("70Gi"), false, shares(1, 1)), "wait");
    assert_eq!(fit(None, false, shares(1, 1)), "wait");
    assert_eq!(fit(Some("1Gi"), true, Reservations { unlimited: 1, ..shares(70, 1) }), "wait");
    assert_eq!(fit(Some("1Gi"), true, Reservations { exclusive: 1, ..Reservations::default() }), "wait");
}

#[test]
fn a_gpu_that_admits_one_process_takes_one_claim() {
    let gpu = Gpu { usable: Some(Mib::gib(80)), compute_mode: ComputeMode::ExclusiveProcess, ..Gpu::default() };
    let planned = plan(&claim(Some("1Gi"), Some("1Gi"), None, None), "node", Mib(512)).unwrap();
    let fit = |others| fit::check(&planned, &Policy::default(), |_| Ok((&gpu, others)));
    assert!(fit(Reservations::default()).is_ok());
    let beside_another = fit(Reservations { reserved: Mib::gib(1), shared: 1, ..Reservations::default() });
    assert!(matches!(beside_another, Err(Refusal::NotYet(reason)) if reason.contains("EXCLUSIVE_PROCESS")));
}
