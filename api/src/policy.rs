//! `GpuSharingPolicy`, the administrator's settings.

use std::collections::BTreeMap;

use kube::{CustomResource, ResourceExt};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use crate::{Borrowing, Mib};

/// How GPUs are shared on the nodes that it selects. Of the policies that match a node, the highest priority wins,
/// then the first name. The winner applies whole.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "vramshare.io",
    version = "v1alpha1",
    kind = "GpuSharingPolicy",
    shortname = "gsp",
    doc = "How vramshare shares the GPUs of a set of nodes. Changes apply without a restart.",
    printcolumn = r#"{"name": "Priority", "type": "integer", "jsonPath": ".spec.priority"}"#,
    printcolumn = r#"{"name": "Enforcement", "type": "string", "jsonPath": ".spec.enforcement"}"#,
    printcolumn = r#"{"name": "Mechanism", "type": "string", "jsonPath": ".spec.mechanism"}"#,
    printcolumn = r#"{"name": "Borrowing", "type": "string", "jsonPath": ".spec.borrowing"}"#,
    printcolumn = r#"{"name": "Shares", "type": "integer", "jsonPath": ".spec.maxSharesPerGpu"}"#,
    printcolumn = r#"{"name": "Nodes", "type": "string", "jsonPath": ".spec.nodeSelector"}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase", default)]
pub struct GpuSharingPolicySpec {
    /// Labels that a node must have, as in a pod's nodeSelector. Empty selects every node.
    pub node_selector: BTreeMap<String, String>,
    /// The matching policy with the highest priority wins.
    #[schemars(range(min = i32::MIN, max = i32::MAX))]
    pub priority: i32,
    /// How limits are enforced.
    pub enforcement: EnforcementSetting,
    /// The only mechanism to use while enforcement is Auto. Unset takes the best that works.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mechanism: Option<MechanismSetting>,
    /// How many allocations one GPU takes.
    #[schemars(range(min = 1, max = 1024))]
    pub max_shares_per_gpu: u32,
    /// Smaller requests and limits rise to this. A CUDA context alone can take over 512Mi.
    #[schemars(schema_with = "positive_amount")]
    pub min_request: Mib,
    /// Memory held back on each GPU, beyond what the NVIDIA driver reserves.
    #[schemars(schema_with = "amount_or_zero")]
    pub reserved_memory: Mib,
    /// The size of a GPU whose memory NVML cannot report, such as the GB10.
    #[schemars(schema_with = "positive_amount")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_override: Option<Mib>,
    /// Which memory a container may use between its request and its limit.
    pub borrowing: Borrowing,
    /// Caps every limit at this multiple of its request.
    #[schemars(range(min = 1))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_limit_ratio: Option<f64>,
    /// GPUs not to publish, by UUID or by PCI address such as 0000:3b:00.0.
    #[schemars(length(max = 1024), inner(regex(pattern = GPU_PATTERN)))]
    pub exclude_gpus: Vec<String>,
}

const GPU_PATTERN: &str = r"^((GPU|gpu|MIG|mig)-[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}|([0-9a-fA-F]{4,8}:)?[0-9a-fA-F]{2}:[0-9a-fA-F]{2}\.[0-7])$";

impl Default for GpuSharingPolicySpec {
    fn default() -> Self {
        Self {
            node_selector: BTreeMap::new(),
            priority: 0,
            enforcement: EnforcementSetting::Auto,
            mechanism: None,
            max_shares_per_gpu: 48,
            min_request: Mib::gib(1),
            reserved_memory: Mib(0),
            memory_override: None,
            borrowing: Borrowing::Unreserved,
            max_limit_ratio: None,
            exclude_gpus: Vec::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum EnforcementSetting {
    Auto,
    Cgroup,
    Interposer,
    Off,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum MechanismSetting {
    Cgroup,
    Interposer,
}

/// YAML reads a bare `Off` as `false`, and the kill switch must work as people type it.
impl<'de> Deserialize<'de> for EnforcementSetting {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = serde_json::Value::deserialize(deserializer)?;
        match value.as_str() {
            Some("Auto") => Ok(Self::Auto),
            Some("Cgroup") => Ok(Self::Cgroup),
            Some("Interposer") => Ok(Self::Interposer),
            Some("Off") => Ok(Self::Off),
            _ if value == false => Ok(Self::Off),
            _ => Err(serde::de::Error::custom(format!("enforcement is {value}; give Auto, Cgroup, Interposer or Off"))),
        }
    }
}

impl JsonSchema for EnforcementSetting {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Enforcement".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "x-kubernetes-preserve-unknown-fields": true,
            "enum": ["Auto", "Cgroup", "Interposer", "Off", false],
        })
    }
}

fn positive_amount(_: &mut SchemaGenerator) -> Schema {
    amount_schema(
        "q.compareTo(quantity('1Mi')) >= 0",
        "must be a quantity from 1Mi to 1Pi, with a unit such as Mi or Gi: 512Mi, 2Gi",
    )
}

fn amount_or_zero(_: &mut SchemaGenerator) -> Schema {
    amount_schema(
        "(q.compareTo(quantity('0')) == 0 || q.compareTo(quantity('1Mi')) >= 0)",
        "must be 0 or a quantity from 1Mi to 1Pi, with a unit such as Mi or Gi: 512Mi, 2Gi",
    )
}

fn amount_schema(lower_bound: &str, message: &str) -> Schema {
    let rule = format!(
        "string(self).matches('^[+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{{1,2}})?$') \
         && [quantity(string(self))].all(q, {lower_bound} && q.compareTo(quantity('1Pi')) <= 0)"
    );
    json_schema!({
        "x-kubernetes-int-or-string": true,
        // kube would make it nullable, and the API server would then store a null instead of the default.
        "nullable": false,
        "maxLength": crate::quantity::MAX_LENGTH,
        // With the default reason the API server would print the value as "", since it has no single type.
        "x-kubernetes-validations": [{"rule": rule, "message": message, "reason": "FieldValueForbidden"}],
    })
}

impl GpuSharingPolicySpec {
    /// `enforcement`, with `mechanism` in place of `Auto`.
    pub fn demand(&self) -> EnforcementSetting {
        match (self.enforcement, self.mechanism) {
            (EnforcementSetting::Auto, Some(MechanismSetting::Cgroup)) => EnforcementSetting::Cgroup,
            (EnforcementSetting::Auto, Some(MechanismSetting::Interposer)) => EnforcementSetting::Interposer,
            (setting, _) => setting,
        }
    }

    /// Whether `excludeGpus` names this GPU. PCI addresses count as lspci and nvidia-smi print them too.
    pub fn excludes(&self, uuid: &str, pci_address: Option<&str>) -> bool {
        let without_zero_domain = |address: &str| {
            let domain_and_rest = address.split_once(':').filter(|(_, rest)| rest.contains(':'));
            let (domain, rest) = domain_and_rest.unwrap_or(("", address));
            format!("{}:{rest}", domain.trim_start_matches('0')).to_ascii_lowercase()
        };
        self.exclude_gpus.iter().any(|entry| {
            entry.eq_ignore_ascii_case(uuid) || pci_address.map(without_zero_domain) == Some(without_zero_domain(entry))
        })
    }
}

/// The policy that applies to a node with these labels.
pub fn select<'a>(
    policies: impl IntoIterator<Item = &'a GpuSharingPolicy>,
    labels: &BTreeMap<String, String>,
) -> Option<&'a GpuSharingPolicy> {
    policies
        .into_iter()
        .filter(|policy| policy.spec.node_selector.iter().all(|(key, value)| labels.get(key) == Some(value)))
        .min_by_key(|policy| (std::cmp::Reverse(policy.spec.priority), policy.name_any()))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn the_highest_priority_wins_and_then_the_first_name() {
        let policy = |name, spec| GpuSharingPolicy::new(name, from_value(spec).unwrap());
        let policies = [
            policy("default", json!({})),
            policy("b", json!({"priority": 5, "nodeSelector": {"pool": "x"}})),
            policy("a", json!({"priority": 5, "nodeSelector": {"pool": "x"}})),
            policy("c", json!({"priority": 9, "nodeSelector": {"pool": "x", "zone": "z"}})),
        ];
        let winner = |labels| select(&policies, &from_value(labels).unwrap()).unwrap().name_any();
        assert_eq!(winner(json!({})), "default");
        assert_eq!(winner(json!({"pool": "x"})), "a");
        assert_eq!(winner(json!({"pool": "x", "zone": "z"})), "c");
    }

    #[test]
    fn a_pci_address_matches_however_tools_print_it() {
        let excludes = |entry: &str| {
            GpuSharingPolicySpec { exclude_gpus: vec![entry.into()], ..Default::default() }
                .excludes("GPU-ab", Some("0000:3b:00.0"))
        };
        assert!(["0000:3b:00.0", "00000000:3B:00.0", "3b:00.0", "GPU-ab", "gpu-AB"].into_iter().all(excludes));
        assert!(!["0001:3b:00.0", "3c:00.0", "GPU-ac"].into_iter().any(excludes));
    }
}
