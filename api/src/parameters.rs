//! `GpuMemory`, the opaque parameters of a claim or a DeviceClass.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use crate::quantity::text_of;
use crate::{API_VERSION, Mib};

pub const KIND: &str = "GpuMemory";
/// As many pods as can share one claim.
pub const MAX_CONSUMERS: u32 = 256;
pub(crate) const GIVE_NOTHING: &str =
    "they give nothing; set limit to an amount such as 8Gi, or remove them to take a whole GPU";
const FIELDS: [&str; 3] = ["request", "limit", "consumers"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GpuMemory {
    pub request: Option<Mib>,
    pub limit: Option<Mib>,
    pub consumers: u32,
}

impl Default for GpuMemory {
    fn default() -> Self {
        Self { request: None, limit: None, consumers: 1 }
    }
}

impl GpuMemory {
    pub fn parse(parameters: &Value) -> Result<Self> {
        for (field, expected) in [("apiVersion", API_VERSION), ("kind", KIND)] {
            ensure!(parameters[field] == expected, "{field} is {}; it must be {expected}", parameters[field]);
        }
        let mut memory = Self::default();
        for (field, value) in parameters.as_object().into_iter().flatten() {
            let amount = || text_of(value).and_then(|text| Mib::parse_positive(&text)).context(field.clone());
            match field.as_str() {
                "apiVersion" | "kind" => {}
                "request" => memory.request = Some(amount()?),
                "limit" => memory.limit = Some(amount()?),
                "consumers" => memory.consumers = consumers(value)?,
                _ => bail!("unknown field {field:?}; {KIND} has request, limit and consumers"),
            }
        }
        // kubectl drops a field that has no value, so this is what an empty `limit:` becomes.
        ensure!(FIELDS.iter().any(|field| parameters.get(field).is_some()), GIVE_NOTHING);
        if let (Some(request), Some(limit)) = (memory.request, memory.limit) {
            ensure!(request <= limit, "request {request} is above limit {limit}; lower the request or raise the limit");
        }
        Ok(memory)
    }

    pub fn to_json(self) -> Value {
        let mut parameters = json!({"apiVersion": API_VERSION, "kind": KIND});
        for (field, amount) in [("request", self.request), ("limit", self.limit)] {
            if let Some(amount) = amount {
                parameters[field] = json!(amount);
            }
        }
        if self.consumers != 1 {
            parameters["consumers"] = json!(self.consumers);
        }
        parameters
    }

    /// The JSON schema, for editors.
    pub fn schema() -> Value {
        let amount = |description: &str| {
            json!({"description": description, "examples": ["8Gi"], "anyOf": [
                {"type": "string", "pattern": r"^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$"},
                {"type": "number", "minimum": Mib(1).bytes(), "maximum": Mib::MAX.bytes()},
            ]})
        };
        json!({
            "$schema": "http://json-schema.org/draft-07/schema#",
            "title": KIND,
            "description": "How much of each GPU's memory a claim reserves and may use.",
            "type": "object",
            "required": ["apiVersion", "kind"],
            "anyOf": FIELDS.map(|field| json!({"required": [field]})),
            "additionalProperties": false,
            "properties": {
                "apiVersion": {"const": API_VERSION},
                "kind": {"const": KIND},
                "request": amount("Memory reserved on each GPU, from 1Mi to 1Pi. The default is the limit."),
                "limit": amount("Memory past which allocations fail, from 1Mi to 1Pi. A request alone has no limit."),
                "consumers": {"type": "integer", "minimum": 1, "maximum": MAX_CONSUMERS, "default": 1,
                    "description": "How many containers may hold the share at once. Each gets an equal part."},
            },
        })
    }
}

fn consumers(value: &Value) -> Result<u32> {
    // As in JSON schemas, 2.0 is a whole number.
    (1..=MAX_CONSUMERS)
        .find(|&count| value.as_f64() == Some(count.into()))
        .with_context(|| format!("consumers is {value}; give a whole number from 1 to {MAX_CONSUMERS}, without quotes"))
}
