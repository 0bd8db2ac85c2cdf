//! A namespace's budgets: the keys of ours in its ResourceQuotas.

use k8s_openapi::api::core::v1::ResourceQuota;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity as Text;
use serde::Serialize;

use crate::Mib;
use crate::quantity::Quantity;

/// The scheduling gate behind which a pod waits for room.
pub const GATE: &str = "vramshare.io/quota";
/// The reason of the Event that says why.
pub const WAITING: &str = "GpuQuotaExceeded";
/// The name of the controller's Deployment, and of its Lease.
pub const CONTROLLER: &str = "vramshare-controller";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Key {
    Reserved,
    Limits,
    /// HAMi's name for [`Self::Limits`], which counts in MiB.
    Hami,
}

impl Key {
    pub fn name(self) -> &'static str {
        match self {
            Self::Reserved => "vramshare.io/memory",
            Self::Limits => "limits.vramshare.io/memory",
            Self::Hami => "limits.nvidia.com/gpumem",
        }
    }

    /// What is no count reads as zero, so that a mistake allows nothing.
    fn read(self, Text(text): &Text) -> Mib {
        let count = text.parse().ok().and_then(Quantity::count).unwrap_or(0);
        if self == Self::Hami { Mib(count) } else { Mib::floor(count) }
    }

    pub fn write(self, amount: Mib) -> String {
        if self == Self::Hami { amount.0.to_string() } else { amount.to_string() }
    }
}

impl Serialize for Key {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Budget {
    pub namespace: String,
    /// The ResourceQuota's name.
    pub quota: String,
    pub key: Key,
    pub hard: Mib,
    /// `None` until the controller has written it.
    pub used: Option<Mib>,
}

pub fn budgets(quota: &ResourceQuota) -> Vec<Budget> {
    let hard = quota.spec.as_ref().and_then(|spec| spec.hard.as_ref());
    let used = quota.status.as_ref().and_then(|status| status.used.as_ref());
    let budget = |key: Key| {
        Some(Budget {
            hard: key.read(hard?.get(key.name())?),
            used: used.and_then(|used| used.get(key.name())).map(|text| key.read(text)),
            namespace: quota.metadata.namespace.clone()?,
            quota: quota.metadata.name.clone()?,
            key,
        })
    };
    [Key::Reserved, Key::Limits, Key::Hami].into_iter().filter_map(budget).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn budgets_round_down_and_hami_counts_in_mib() {
        let hard = json!({"pods": "5", "vramshare.io/memory": "16G", "limits.vramshare.io/memory": "-1",
            "limits.nvidia.com/gpumem": "3k"});
        let quota = json!({"metadata": {"name": "gpus", "namespace": "team"}, "spec": {"hard": hard}});
        let budgets = budgets(&serde_json::from_value(quota).unwrap());
        assert_eq!(Vec::from_iter(budgets.iter().map(|budget| budget.hard)), [Mib(15258), Mib(0), Mib(3000)]);
    }
}
