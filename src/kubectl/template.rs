//! `template`: a ResourceClaimTemplate. It needs no cluster.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use vramshare_api::parameters::GpuMemory;
use vramshare_api::{DRIVER, MEMORY, Mib};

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
    /// How many GPUs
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
    let &TemplateOptions { request, limit, consumers, count, .. } = options;
    let parameters = GpuMemory { request, limit, consumers }.to_json();
    GpuMemory::parse(&parameters)?;
    let reserved = request.or(limit);
    ensure!(reserved.is_some() || consumers == 1, "--consumers divides a request or limit; give one of them");

    let mut devices = json!({"requests": [{"name": "gpu", "exactly": {"deviceClassName": options.class}}]});
    if let Some(reserved) = reserved {
        // The capacity is spelt out, since not every cluster serves the admission policy that would add it.
        devices["requests"][0]["exactly"]["capacity"] = json!({"requests": {MEMORY: reserved}});
        devices["config"] = json!([{"opaque": {"driver": DRIVER, "parameters": parameters}}]);
    }
    if count > 1 {
        devices["requests"][0]["exactly"]["count"] = json!(count);
        // The GPUs must differ, since two shares could otherwise land on one.
        devices["constraints"] = json!([{"distinctAttribute": format!("{DRIVER}/uuid")}]);
    }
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
        Ok(template(&options, None)?["spec"]["spec"]["devices"].take())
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
