//! Our quantity parser against the API server's, on seeded random text.

use e2e::Node;
use e2e::manifest::{self, CLAIMS};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::json;
use vramshare_api::Mib;
use vramshare_api::quantity::{MAX_LENGTH, Quantity};

use crate::{dry_run, reservations, try_claim};

/// Kubernetes reads these, and we refuse them on purpose: it takes a number without digits for zero, trims spaces, and
/// bounds neither the exponent nor the length.
const ONLY_KUBERNETES_READS: [&str; 7] = ["Gi", ".", "+", "-.e3", " 8Gi", "1e100", "1e-100"];

pub fn are_read_alike(node: &Node) {
    let too_long = format!("1.{}Gi", "0".repeat(MAX_LENGTH));
    for text in ONLY_KUBERNETES_READS.into_iter().chain([&*too_long]) {
        assert!(as_kubernetes_stores(node, text).is_some() && text.parse::<Quantity>().is_err(), "{text}");
        assert_eq!(as_admission_reserves(node, text), None, "{text}");
    }

    let texts = prop_oneof![
        r"\+?[0-9]{1,4}(\.[0-9]{0,30})?([MGT]i?|[eE]\+?0?[6-9])",
        r"[0-9]{7,16}(\.[0-9]{0,12})?(Ki|[kmun]|e-[0-9])?",
        r"[-+]?[0-9]{0,3}\.?[0-9]{1,20}([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,2})?",
        r"[-+]{0,2}[0-9][0-9.,_]{0,3}[eEkKgGmMiIbB+-]{0,3}[0-9]?",
        // A billionth of a byte around a whole MiB, where a float would round wrongly.
        (1..=Mib::MAX.0).prop_map(|mib| format!("{}.000000001", Mib(mib).bytes())),
        (1..=Mib::MAX.0).prop_map(|mib| format!("{}.999999999", Mib(mib).bytes() - 1)),
    ];
    let config = Config { cases: 500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let outcome = TestRunner::new(config).run(&texts, |text| {
        let (ours, theirs) = (text.parse::<Quantity>().ok(), as_kubernetes_stores(node, &text));
        prop_assert_eq!(ours.is_some(), theirs.is_some());
        // Far above 1Pi, Kubernetes clamps some values and prints others without their unit.
        if ours.is_some_and(|ours| ours <= Mib::MAX.into()) && !text.starts_with('-') {
            prop_assert_eq!(ours, theirs.map(|stored| stored.parse().unwrap()));
        }
        prop_assert_eq!(Mib::parse_positive(&text).ok(), as_admission_reserves(node, &text));
        Ok(())
    });
    outcome.unwrap();
}

/// In another driver's request, which no policy of ours touches.
fn as_kubernetes_stores(node: &Node, text: &str) -> Option<String> {
    let mut devices = manifest::devices(json!({"capacity": text}));
    devices["requests"][0]["exactly"]["deviceClassName"] = "nic.example.com".into();
    let claim = dry_run(node, CLAIMS, &manifest::claim("trial", devices));
    claim.map(|claim| reservations(&claim["spec"]["devices"])).ok()
}

fn as_admission_reserves(node: &Node, text: &str) -> Option<Mib> {
    match try_claim(node, json!({"limit": text})) {
        Ok(claim) => Some(reservations(&claim["spec"]["devices"]).parse().unwrap()),
        Err(refusal) => {
            e2e::assert_contains(&refusal, "denied request: GpuMemory parameters: limit: ");
            None
        }
    }
}
