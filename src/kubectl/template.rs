//! `template`: a ResourceClaimTemplate. It needs no cluster.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use vramshare_api::parameters::GpuMemory;
use vramshare_api::{DRIVER, MEMORY, MIG_CLASS, Mib};

use crate::output::{self, Output};
use crate::parsers;
use crate::terminal;

#[derive(clap::Args)]
#[group(skip)]
#[command(after_help = "Example:\n  kubectl vram template --limit 8Gi small-gpu | kubectl apply -f -")]
pub struct TemplateOptions {
    /// The name by which pods refer to it, in resourceClaimTemplateName
    #[arg(value_parser = parsers::name)]
    name: String,
    /// Memory to reserve on each GPU [default: the limit, or else the whole GPU]
    #[arg(long, value_name = "SIZE", value_parser = Mib::parse_positive, allow_hyphen_values = true)]
    request: Option<Mib>,
    /// Memory past which allocations fail [default: none]
    #[arg(long, value_name = "SIZE", value_parser = Mib::parse_positive, allow_hyphen_values = true)]
    limit: Option<Mib>,
    /// How many containers may hold the share at once, each with an equal part
    #[arg(long, value_name = "N", default_value_t = 1)]
    consumers: u32,
    /// How many different GPUs
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=32))]
    count: u8,
    /// The DeviceClass
    #[arg(long, default_value = DRIVER, value_parser = parsers::name)]
    class: String,
}

pub fn run(options: &TemplateOptions, namespace: Option<&str>, output: Option<Output>) -> Result<()> {
    let format = if output == Some(Output::Json) { Output::Json } else { Output::Yaml };
    let template = template(options, namespace)?;
    terminal::print(&output::format(Some(format), &template, String::new)?)
}

/// One without a name, for one GPU of the default class.
pub fn with_limit(limit: Mib) -> Result<Value> {
    let options = TemplateOptions {
        name: String::new(),
        request: None,
        limit: Some(limit),
        consumers: 1,
        count: 1,
        class: DRIVER.into(),
    };
    template(&options, None)
}

fn template(options: &TemplateOptions, namespace: Option<&str>) -> Result<Value> {
    let devices = devices(options)?;
    let mut metadata = json!({"name": options.name});
    if let Some(namespace) = namespace {
        metadata["namespace"] = json!(namespace);
    }
    Ok(json!({
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaimTemplate",
        "metadata": metadata,
        "spec": {"spec": {"devices": devices}},
    }))
}

/// Has `config` and `constraints` only where nothing else can say the same, since Kueue before 0.18.2 refuses both.
fn devices(options: &TemplateOptions) -> Result<Value> {
    let &TemplateOptions { request, limit, consumers, count, .. } = options;
    let mut exactly = json!({"deviceClassName": options.class});
    let Some(reserved) = request.or(limit) else {
        ensure!(consumers == 1, "--consumers divides a request or limit; give one of them");
        if count > 1 {
            exactly["count"] = json!(count);
        }
        return Ok(json!({"requests": [{"name": "gpu", "exactly": exactly}]}));
    };
    let memory = GpuMemory::parse(&GpuMemory { request, limit, consumers }.to_json())?;

    // The capacity is spelt out, since Kueue counts it, and not every cluster serves the policy that would add it.
    exactly["capacity"] = json!({"requests": {MEMORY: reserved}});
    // Each GPU has a request of its own, since schedulers before 1.37 can put a count of shares on one GPU.
    let name = |index| if count == 1 { "gpu".into() } else { format!("gpu-{index}") };
    let requests: Vec<Value> = (0..count).map(|index| json!({"name": name(index), "exactly": exactly})).collect();
    let mut devices = json!({"requests": requests});
    if count > 1 {
        devices["constraints"] = json!([{"distinctAttribute": format!("{DRIVER}/uuid")}]);
    }

    // A capacity alone is the limit too. Were that repeated, raising one of the two would turn the guarantee into a loan.
    let rest = if limit == Some(reserved) { GpuMemory { consumers, ..GpuMemory::default() } } else { memory };
    // An administrator's class may hold a limit of its own, which only parameters overrule.
    let overrules_class = options.class != DRIVER && options.class != MIG_CLASS;
    if rest != GpuMemory::default() || overrules_class {
        let mut parameters = rest.to_json();
        if rest == GpuMemory::default() {
            parameters["consumers"] = json!(1);
        }
        devices["config"] = json!([{"opaque": {"driver": DRIVER, "parameters": parameters}}]);
    }
    Ok(devices)
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct CommandLine {
        #[command(flatten)]
        options: TemplateOptions,
    }

    fn devices(flags: &str) -> Result<Value> {
        let CommandLine { options } = CommandLine::try_parse_from(format!("template t {flags}").split_whitespace())?;
        super::devices(&options)
    }

    #[test]
    fn parameters_say_only_what_a_capacity_cannot() {
        for (flags, fields) in [
            ("--limit 8Gi", Value::Null),
            ("--request 8Gi --limit 8Gi", Value::Null),
            ("--count 2", Value::Null),
            ("--limit 10Gi --class mig.vramshare.io", Value::Null),
            ("--limit 8Gi --consumers 2", json!({"consumers": 2})),
            ("--limit 8Gi --class big.example.com", json!({"consumers": 1})),
            ("--request 8Gi", json!({"request": "8Gi"})),
            ("--request 8Gi --limit 12Gi", json!({"request": "8Gi", "limit": "12Gi"})),
        ] {
            let mut devices = devices(flags).unwrap();
            assert_eq!(devices.get("constraints"), None, "{flags}");
            let mut parameters =
                devices.pointer_mut("/config/0/opaque/parameters").map(Value::take).unwrap_or_default();
            if let Some(parameters) = parameters.as_object_mut() {
                parameters.retain(|field, _| field != "apiVersion" && field != "kind");
            }
            assert_eq!(parameters, fields, "{flags}");
        }
    }

    #[test]
    fn several_shares_are_requests_that_are_kept_apart() {
        let exactly = json!({"deviceClassName": DRIVER, "capacity": {"requests": {"memory": "8Gi"}}});
        let expected = json!({
            "requests": [{"name": "gpu-0", "exactly": exactly}, {"name": "gpu-1", "exactly": exactly}],
            "constraints": [{"distinctAttribute": "gpu.vramshare.io/uuid"}],
        });
        assert_eq!(devices("--limit 8Gi --count 2").unwrap(), expected);
        assert_eq!(devices("--count 2").unwrap()["requests"][0]["exactly"]["count"], 2);
    }

    #[test]
    fn the_request_or_else_the_limit_is_reserved() {
        let reserved = |flags| devices(flags).unwrap()["requests"][0]["exactly"]["capacity"]["requests"][MEMORY].take();
        assert_eq!(reserved("--request 8Gi --limit 12Gi"), "8Gi");
        assert_eq!(reserved("--limit 1.5Gi"), "1536Mi");
        assert_eq!(reserved(""), Value::Null);
    }

    #[test]
    fn mistakes_are_refused_with_their_fix() {
        for (flags, part) in [
            ("--request 12Gi --limit 8Gi", "lower the request"),
            ("--limit 16GB", "not a Kubernetes quantity"),
            ("--limit -1Gi", "negative"),
            ("--limit 8Gi --consumers 0", "from 1 to 256"),
            ("--consumers 2", "give one of them"),
        ] {
            let error = devices(flags).unwrap_err().to_string();
            assert!(error.contains(part), "{error}");
        }
    }
}
