//! Shares that a pod asks for in its limits or annotations.
//!
//! Admission replaces them with a claim from a template whose name says all that was asked, such as
//! `vramshare.gpus-1.limit-8192mi.is-a100-type`. The controller makes the template from that name alone.

use serde_json::{Value, json};

use crate::parameters::GpuMemory;
use crate::{DRIVER, MEMORY, Mib};

/// Begins the names of those templates.
pub const TEMPLATE_PREFIX: &str = "vramshare.gpus-";
/// The name of a limit, as a resource and as an annotation. That of a request begins with it.
pub const LIMIT_NAME: &str = "vramshare.io/memory";
/// The reason of the Event which says that the controller could not make a pod's template.
pub const TEMPLATE_REFUSED: &str = "GpuTemplateRefused";
/// The most requests that a claim can have.
const MAX_GPUS: usize = 32;

/// The `devices` of the template of this name, if it is one of those names.
pub fn devices(template: &str) -> Option<Value> {
    // The words end up in CEL strings.
    if !template.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.')) {
        return None;
    }
    let mut words = template.strip_prefix(TEMPLATE_PREFIX)?.split('.').peekable();
    let gpus: usize = words.next()?.parse().ok().filter(|gpus| (1..=MAX_GPUS).contains(gpus))?;
    let mut amount = |field: &str| {
        let read = |word: &str| word.strip_prefix(field)?.strip_suffix("mi")?.parse().ok().map(Mib);
        words.next_if(|word| read(word).is_some()).and_then(read)
    };
    let memory = GpuMemory { limit: amount("limit-"), request: amount("request-"), consumers: 1 };

    let mut request = json!({"deviceClassName": DRIVER, "selectors": selectors(words)?});
    let mut devices = json!({});
    if let Some(reserved) = memory.request.or(memory.limit) {
        GpuMemory::parse(&memory.to_json()).ok()?;
        request["capacity"] = json!({"requests": {MEMORY: reserved}});
        devices["config"] = json!([{"opaque": {"driver": DRIVER, "parameters": memory.to_json()}}]);
    }
    // Schedulers before 1.36 mishandle `count` on shared GPUs.
    devices["requests"] = (0..gpus).map(|index| json!({"name": format!("gpu-{index}"), "exactly": request})).collect();
    if gpus > 1 {
        devices["constraints"] = json!([{"distinctAttribute": format!("{DRIVER}/uuid")}]);
    }
    Some(devices)
}

/// As in HAMi, a type is any part of the product's name, and a GPU must match one entry of each `is` list.
fn selectors<'a>(words: impl Iterator<Item = &'a str>) -> Option<Vec<Value>> {
    let mut lists = std::collections::BTreeMap::<_, Vec<_>>::new();
    for word in words {
        let (verb, rest) = word.split_once('-')?;
        let (text, subject) = rest.rsplit_once('-')?;
        lists.entry((verb, subject)).or_default().push(text);
    }
    let selector = |((verb, subject), texts): ((&str, &str), Vec<&str>)| {
        let (attribute, pattern) = match subject {
            "type" => ("productName", texts.join("|").replace('-', "[- _]")),
            "uuid" => ("uuid", format!("^({})$", texts.join("|"))),
            _ => return None,
        };
        let sign = match verb {
            "is" => "",
            "not" => "!",
            _ => return None,
        };
        // With `orValue` the API server could not bound the cost, and would refuse it.
        let value = format!("device.attributes['{DRIVER}'].{attribute}");
        let test = format!("{sign}(has({value}) && {value}.matches('(?i){pattern}'))");
        Some(json!({"cel": {"expression": test}}))
    };
    lists.into_iter().map(selector).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_gives_one_request_for_each_gpu() {
        let devices = devices("vramshare.gpus-2.limit-8192mi.request-2048mi").unwrap();
        assert_eq!(devices["requests"][1]["exactly"]["capacity"]["requests"]["memory"], "2Gi");
        assert_eq!(devices["config"][0]["opaque"]["parameters"]["limit"], "8Gi");
        assert_eq!(devices["constraints"][0]["distinctAttribute"], "gpu.vramshare.io/uuid");
    }

    #[test]
    fn a_name_without_amounts_gives_a_whole_gpu() {
        let devices = devices("vramshare.gpus-1.is-a10--type.is-t4-type.not-gpu-12-uuid").unwrap();
        let request = &devices["requests"][0]["exactly"];
        assert!(devices["config"].is_null() && request["capacity"].is_null());
        let test = |index: usize| request["selectors"][index]["cel"]["expression"].as_str().unwrap();
        assert!(test(0).starts_with('(') && test(0).contains("('(?i)a10[- _]|t4')"), "{}", test(0));
        assert!(test(1).starts_with('!') && test(1).contains("('(?i)^(gpu-12)$')"), "{}", test(1));
    }

    #[test]
    fn other_names_give_nothing() {
        let ends = ["0", "33", "1.limit-0mi", "1.limit-8gi", "1.limit-1mi.request-2mi", "1.is-'-type", "1.is-a-size"];
        ends.iter().for_each(|end| assert_eq!(devices(&format!("{TEMPLATE_PREFIX}{end}")), None, "{end}"));
        assert_eq!(devices("small-gpu"), None);
    }
}
