//! Runs each case against the API server and against the node's validator.

use e2e::manifest::{self, CLAIMS, config};
use e2e::{Node, assert_contains};
use serde_json::{Value, from_value, json};
use vramshare_api::claim::{self, Request};
use vramshare_api::{DRIVER, MIG_CLASS};

use crate::cases;
use crate::{CLASSES, EXTRA_CLASS, TEMPLATES, class, dry_run, reservations, template};

pub fn claims_and_templates(node: &Node) {
    for (devices, reserved) in cases::accepted() {
        assert_eq!(validate(&devices), Ok(()), "{devices}");
        let [claim, template] =
            admit(node, &devices).map(|it| it.unwrap_or_else(|refusal| panic!("{refusal}: {devices}")));
        assert_eq!(reservations(&claim), reserved, "{devices}");
        assert_eq!(validate(&claim), Ok(()), "{claim}");
        assert_reserves_what_the_node_expects(&devices, &claim);
        let has_capacities = |devices| Vec::from_iter(reservations(devices).split(' ').map(|amount| amount != "-"));
        assert_eq!(has_capacities(&template), has_capacities(&devices), "the template was changed");
    }
    for (devices, message) in cases::refused() {
        for outcome in admit(node, &devices).into_iter().chain([validate(&devices).map(|()| devices.clone())]) {
            assert_contains(&outcome.expect_err(message), message);
        }
    }
    // The mutating policy runs before the API server's own checks, and must not hide their messages.
    for (parameters, message) in [(json!("8Gi"), "must be a valid JSON object"), (json!(null), "Required value")] {
        let config = json!({"opaque": {"driver": DRIVER, "parameters": parameters}});
        let requests = json!([manifest::request("gpu"), {}, {"name": "x", "firstAvailable": [{}]}]);
        for outcome in admit(node, &json!({"requests": requests, "config": [config]})) {
            assert_contains(&outcome.unwrap_err(), message);
        }
    }
}

pub fn classes(node: &Node) {
    let outcomes = |config: &Value| {
        let on_node = claim::parse_class_config(&from_value(config["opaque"].clone()).unwrap());
        [dry_run(node, CLASSES, &class("trial", config)).map(drop), on_node.map(drop).map_err(|it| format!("{it:#}"))]
    };
    assert_eq!(outcomes(&config(json!({"limit": "8Gi", "consumers": 2}), &[])), [Ok(()), Ok(())]);
    let reserving = (config(json!({"request": "8Gi"}), &[]), "a DeviceClass cannot reserve memory");
    for (config, message) in cases::wrong_parameters().into_iter().chain([reserving]) {
        for outcome in outcomes(&config) {
            assert_contains(&outcome.expect_err(message), message);
        }
    }
    let foreign = json!({"opaque": {"driver": "nic.example.com", "parameters": {"request": "3"}}});
    dry_run(node, CLASSES, &class("trial", &foreign)).unwrap();
}

/// What would be stored of these devices in a claim, and in a template.
fn admit(node: &Node, devices: &Value) -> [Result<Value, String>; 2] {
    [
        dry_run(node, CLAIMS, &manifest::claim("trial", devices.clone())).map(|it| it["spec"]["devices"].clone()),
        dry_run(node, TEMPLATES, &template("trial", devices.clone())).map(|it| it["spec"]["spec"]["devices"].clone()),
    ]
}

fn is_shared(request: &Request) -> bool {
    [DRIVER, EXTRA_CLASS].contains(&request.class)
}

fn validate(devices: &Value) -> Result<(), String> {
    claim::validate(&from_value(devices.clone()).unwrap(), |request| is_shared(request) || request.class == MIG_CLASS)
        .map_err(|error| format!("{error:#}"))
}

fn assert_reserves_what_the_node_expects(written: &Value, stored: &Value) {
    let read = |devices: &Value| {
        let devices = from_value(devices.clone()).unwrap();
        let requests = claim::requests(&devices).into_iter().filter(is_shared);
        Vec::from_iter(requests.map(|request| claim::asked(&devices, &request).unwrap()))
    };
    for ((config, capacity), (_, reserved)) in read(written).into_iter().zip(read(stored)) {
        assert_eq!(reserved, capacity.or(config.and_then(|it| it.request.or(it.limit))), "{written}");
    }
}
