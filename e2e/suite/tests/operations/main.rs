//! Running vramshare from day to day: the examples, ways in for existing clusters, and monitoring.

mod examples;
mod monitoring;
mod ports;
mod prometheus;

use serde_json::Value;

fn documents(yaml: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(yaml).unwrap()
}

fn read(path: &str) -> String {
    std::fs::read_to_string(e2e::repo().join(path)).unwrap()
}

#[track_caller]
fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap()
}
