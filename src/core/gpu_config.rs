//! A GPU's desired state. The daemon writes it, and the hook and the watchdog put it in force.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use vramshare_api::{Borrowing, Mib};

use crate::prepared::Resources;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuConfig {
    /// False under the kill switch.
    pub enforced: bool,
    pub borrowing: Borrowing,
    pub max_limit_ratio: Option<f64>,
    /// The GPU's usable memory.
    pub size: Mib,
    /// What may be reserved or lent: the size less what the policy holds back.
    pub capacity: Mib,
    /// By all claims, whether or not a container holds them now.
    pub reserved: Mib,
    /// What each share should have, by its key. A container whose share is not here keeps the amounts that it has.
    #[serde(default)]
    pub shares: BTreeMap<String, Resources>,
}

#[cfg(test)]
impl GpuConfig {
    /// An 80Gi GPU under the default policy.
    pub fn example(reserved: Mib) -> Self {
        Self {
            enforced: true,
            borrowing: Borrowing::Unreserved,
            max_limit_ratio: None,
            size: Mib::gib(80),
            capacity: Mib::gib(80),
            reserved,
            shares: BTreeMap::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_opens_and_later_fields_are_passed_over() {
        let first = r#"{"enforced":true,"borrowing":"Unreserved","max_limit_ratio":null,"size":"80Gi","capacity":"80Gi","reserved":"8Gi"}"#;
        for text in [first.to_owned(), first.replace('}', r#","timeslices":[1]}"#)] {
            assert_eq!(serde_json::from_str::<GpuConfig>(&text).unwrap(), GpuConfig::example(Mib::gib(8)));
        }
    }
}
