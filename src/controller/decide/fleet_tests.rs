//! What claims count for, from objects as the API server has them.

use serde_json::{Value, from_value, json};
use vramshare_api::{DRIVER, Mib};

use super::charge::{Charge, UNKNOWN};
use super::claim::{Claim, GRANT};
use super::fleet::{Class, Device, Fleet, Kind};

const SHARED: Kind = Kind::Shared { minimum: Mib::gib(1) };

fn gib(reserved: u64, limit: u64) -> Charge {
    Charge { reserved: Mib::gib(reserved), limit: Mib::gib(limit) }
}

fn config(mut fields: Value) -> Value {
    (fields["apiVersion"], fields["kind"]) = ("vramshare.io/v1alpha1".into(), "GpuMemory".into());
    json!([{"opaque": {"driver": DRIVER, "parameters": fields}}])
}

fn fleet() -> Fleet {
    let devices = [("small", SHARED, 24), ("large", SHARED, 80), ("old", Kind::Whole, 16), ("mig", Kind::Mig, 10)];
    let devices = devices.map(|(name, kind, size)| (name.into(), Device { kind, size: Mib::gib(size) })).into();
    let class = |name: &str, test: &str, config: Value| {
        let class = json!({"metadata": {"name": name}, "spec": {"selectors": [{"cel": {"expression": test}}], "config": config}});
        Some((name.into(), Class::of(&from_value(class).unwrap(), &["listed".into()])?))
    };
    let classes = [
        class("generous", "device.driver == 'gpu.vramshare.io'", config(json!({"limit": "40Gi"}))),
        class("listed", "true", Value::Null),
        class("nic", "device.driver == 'dra.net'", Value::Null),
    ];
    Fleet::new([devices].iter(), classes.into_iter().flatten().collect())
}

fn request(class: &str, capacity: Option<&str>) -> Value {
    json!({"name": "gpu", "deviceClassName": class, "capacity": capacity.map(|it| json!({"requests": {"memory": it}}))})
}

fn exactly(request: Value, config: Value) -> Value {
    json!({"metadata": {"uid": "1"}, "spec": {"devices": {"requests": [{"name": "gpu", "exactly": request}], "config": config}}})
}

fn read(claim: Value) -> Claim {
    Claim::of(&from_value(claim).unwrap())
}

#[test]
fn an_open_claim_counts_as_the_most_that_it_could_get() {
    let with = |field: &str, value: Value| {
        let mut request = request(DRIVER, Some("2Gi"));
        request[field] = value;
        request
    };
    let cases = [
        (request(DRIVER, Some("8Gi")), Value::Null, gib(8, 8)),
        (request(DRIVER, Some("1Mi")), Value::Null, gib(1, 1)),
        (request(DRIVER, Some("2Gi")), config(json!({"limit": "30Gi"})), gib(2, 30)),
        (request(DRIVER, Some("2Gi")), config(json!({"limit": "1Ti"})), gib(2, 80)),
        (request(DRIVER, Some("2Gi")), config(json!({"request": "2Gi"})), gib(2, 80)),
        (request(DRIVER, None), Value::Null, gib(80, 80)),
        (request(DRIVER, Some("-1Gi")), Value::Null, gib(80, 80)),
        (request(DRIVER, Some("100Gi")), Value::Null, gib(100, 100)),
        (request("mig.vramshare.io", Some("1Gi")), Value::Null, gib(10, 10)),
        (request("generous", Some("12Gi")), Value::Null, gib(12, 40)),
        (request("listed", Some("2Gi")), Value::Null, gib(10, 10)),
        (request("nic", None), Value::Null, Charge::NONE),
        (with("count", 3.into()), Value::Null, gib(6, 6)),
        (with("count", i64::MAX.into()), Value::Null, Charge::both(UNKNOWN)),
        (with("allocationMode", "All".into()), Value::Null, gib(8, 8)),
        (with("adminAccess", true.into()), Value::Null, Charge::NONE),
    ];
    for (request, config, most) in cases {
        assert_eq!(fleet().most(&read(exactly(request.clone(), config))), most, "{request}");
    }
    let mut alternatives = [request(DRIVER, Some("4Gi")), request(DRIVER, Some("48Gi"))];
    alternatives[0]["name"] = "other".into();
    let claim = json!({"spec": {"devices": {"requests": [{"name": "gpu", "firstAvailable": alternatives}]}}});
    assert_eq!(fleet().most(&read(claim)), gib(48, 48));
}

#[test]
fn with_no_gpu_published_only_a_share_can_be_told() {
    let most = |capacity| Fleet::default().most(&read(exactly(request(DRIVER, capacity), Value::Null)));
    assert_eq!([most(Some("8Gi")), most(None)], [gib(8, 8), Charge::both(UNKNOWN)]);
}

#[test]
fn an_allocated_claim_counts_as_what_it_holds() {
    let held = |device: &str, consumed: Option<&str>, config: Value| {
        let mut claim = exactly(request(DRIVER, consumed), config);
        let result = |driver| {
            json!({"request": "gpu", "driver": driver, "pool": "node", "device": device,
                "consumedCapacity": consumed.map(|it| json!({"memory": it}))})
        };
        claim["status"] = json!({"allocation": {"devices": {"results": [result("dra.net"), result(DRIVER)]}}});
        fleet().held(&read(claim))
    };
    assert_eq!(held("small", Some("8Gi"), Value::Null), gib(8, 8));
    assert_eq!(held("small", Some("2Gi"), config(json!({"request": "2Gi"}))), gib(2, 24));
    assert_eq!(held("small", Some("2Gi"), config(json!({"limt": "4Gi"}))), gib(2, 24));
    assert_eq!(held("old", None, Value::Null), gib(16, 16));
    assert_eq!(held("mig", None, Value::Null), gib(10, 10));
    assert_eq!(held("withdrawn", None, Value::Null), gib(80, 80));
}

#[test]
fn a_grant_does_not_pass_to_a_copy() {
    let text = Claim { uid: "1".into(), ..Claim::default() }.grant_text(gib(2, 8), &["gpu".into()]);
    let grant = |uid: &str| read(json!({"metadata": {"uid": uid, "annotations": {GRANT: text}}})).grant;
    assert_eq!([grant("1"), grant("2")], [Some(gib(2, 8)), None]);
}
