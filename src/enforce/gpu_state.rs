//! A GPU's config and its containers, in files that last until a reboot.
//!
//! The daemon replaces the config without the GPU's lock, so that unprepare never waits for a stuck NVML call. The
//! list of containers changes only under that lock, and whoever takes it reads the config afterwards.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use vramshare_api::Mib;
use vramshare_core::allotment::{Allotments, ContainerId};
use vramshare_core::gpu_config::GpuConfig;

use crate::arrivals::{Arrivals, Arrived};
use crate::cgroup::Cgroup;
use crate::container::{ConsumerShare, LimitedContainer};
use crate::files::{self, Durability, Stamp};
use crate::mechanism::Limiter;

const CONFIG: &str = "terms.v1.json";
const CONTAINERS: &str = "holders.v1.json";
const NEEDS_SEARCH: &str = "needs-search";

#[derive(Clone)]
pub struct GpuStateDir {
    pub gpu: String,
    directory: PathBuf,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Containers {
    pub running: Vec<LimitedContainer>,
    /// Those that have ended, until the daemon has cleaned up after them.
    pub ended: Vec<LimitedContainer>,
    /// This and the next are those of the [`Allotments`].
    capacity: Mib,
    #[serde(default)]
    foreign: Mib,
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

impl GpuStateDir {
    pub fn new(run_directory: &Path, gpu: &str) -> Self {
        Self { gpu: gpu.into(), directory: run_directory.join("gpus").join(gpu) }
    }

    pub fn all(run_directory: &Path) -> Vec<Self> {
        let gpus = files::names_in(&run_directory.join("gpus")).unwrap_or_default();
        gpus.iter().map(|gpu| Self::new(run_directory, gpu)).collect()
    }

    pub fn config(&self) -> Result<GpuConfig> {
        self.read(CONFIG)?.with_context(|| format!("{} has no state here; is the vramshare daemon running?", self.gpu))
    }

    pub fn write_config(&self, config: &GpuConfig) -> Result<()> {
        if !config.enforced {
            self.set_needs_search(true)?;
        }
        self.write(CONFIG, config)
    }

    /// Whether containers may run that are not listed, as after the kill switch, until the watchdog has looked for them.
    pub fn needs_search(&self) -> bool {
        self.directory.join(NEEDS_SEARCH).exists()
    }

    pub fn set_needs_search(&self, needs_search: bool) -> Result<()> {
        let path = self.directory.join(NEEDS_SEARCH);
        if needs_search { files::create_if_missing(&path).map(drop) } else { files::remove(&path) }
    }

    pub fn arrivals(&self) -> Arrivals {
        Arrivals::new(&self.directory)
    }

    /// With those that have arrived.
    pub fn containers(&self) -> Result<Containers> {
        let (listed, arrived) = self.listed_and_arrived()?;
        Ok(listed.with(&arrived))
    }

    /// An arrival is removed after the list has it, so reading in this order misses none.
    pub(crate) fn listed_and_arrived(&self) -> Result<(Containers, Arrived)> {
        let arrived = self.arrivals().read()?;
        Ok((self.read(CONTAINERS)?.unwrap_or_default(), arrived))
    }

    /// The caller holds the GPU's lock.
    pub(crate) fn write_containers(&self, containers: &Containers) -> Result<()> {
        self.write(CONTAINERS, containers)
    }

    pub fn containers_stamp(&self) -> Option<Stamp> {
        Stamp::of(&self.directory.join(CONTAINERS))
    }

    /// Whether a new reservation could concern any container. It never waits, and in doubt says yes.
    pub fn may_have_borrowers(&self) -> bool {
        let Ok(_lock) = self.lock(Duration::ZERO) else { return true };
        let Ok(containers) = self.containers() else { return true };
        let may_borrow = |container: &LimitedContainer| {
            let bounds = container.bounds();
            bounds.may_borrow() || container.grandfathered > bounds.request
        };
        self.needs_search() || containers.running.iter().any(may_borrow)
    }

    /// Forgets containers that cannot be read, so that they can be found again.
    pub fn discard_unreadable_containers(&self, timeout: Duration) -> Result<()> {
        let _lock = self.lock(timeout)?;
        if self.containers().is_ok() { Ok(()) } else { files::remove(&self.directory.join(CONTAINERS)) }
    }

    pub(crate) fn lock(&self, timeout: Duration) -> Result<File> {
        files::lock(&self.directory.join("lock"), Some(timeout))
    }

    fn read<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let path = self.directory.join(name);
        let context = || format!("cannot read {}", path.display());
        let Some(json) = files::optional(fs::read(&path)).with_context(context)? else { return Ok(None) };
        serde_json::from_slice(&json).map(Some).with_context(context)
    }

    fn write(&self, name: &str, value: &impl Serialize) -> Result<()> {
        files::replace(&self.directory.join(name), &serde_json::to_vec(value)?, 0o600, Durability::UntilReboot)
            .map(drop)
    }
}

impl Containers {
    pub fn get(&self, id: ContainerId) -> Option<&LimitedContainer> {
        self.running.iter().find(|container| container.id() == id)
    }

    /// Empty if no container runs in this cgroup.
    pub fn limiters_of(&self, cgroup: &Cgroup) -> Vec<&Limiter> {
        self.get(ContainerId(cgroup.inode)).map(LimitedContainer::limiters).unwrap_or_default()
    }

    /// The containers that run with a share, other than the one in `cgroup`.
    pub fn other_consumers(&self, cgroup: &Cgroup, claim: &str, index: usize) -> Vec<&LimitedContainer> {
        let is_other = |container: &&LimitedContainer| container.cgroup != *cgroup && container.holds(claim, index);
        self.running.iter().filter(is_other).filter(|container| container.cgroup.is_alive()).collect()
    }

    pub(crate) fn with(mut self, arrived: &Arrived) -> Self {
        for arrival in &arrived.containers {
            self.add(arrival);
        }
        self.retire_predecessors(&Vec::from_iter(arrived.containers.iter().flat_map(|arrival| &arrival.shares)));
        self
    }

    /// One that has ended must not count against a share beside its successor.
    pub(crate) fn retire_predecessors(&mut self, shares: &[&ConsumerShare]) {
        self.retire(|it| shares.iter().any(|share| it.holds(&share.claim, share.index)) && !it.cgroup.is_alive());
    }

    /// Changes nothing for an arrival that has been added before.
    fn add(&mut self, arrival: &LimitedContainer) {
        let mut all = self.running.iter_mut().chain(&mut self.ended);
        let Some(known) = all.find(|known| known.cgroup == arrival.cgroup) else {
            return self.running.push(arrival.clone());
        };
        for share in &arrival.shares {
            if !known.holds(&share.claim, share.index) {
                known.give(share.clone());
                known.grandfathered = known.grandfathered.max(known.bounds().request);
                // The hook and a rebalance may both have set its limits, in either order.
                known.limits = None;
            }
        }
    }

    /// Moves the containers for which `has_ended` is true to `ended`.
    pub fn retire(&mut self, has_ended: impl Fn(&LimitedContainer) -> bool) {
        self.ended.extend(self.running.extract_if(.., |container| has_ended(container)));
    }

    pub fn allotments(&self) -> Allotments {
        let by_container = self.running.iter().map(|container| (container.id(), container.allotment())).collect();
        Allotments { by_container, capacity: self.capacity, foreign: self.foreign }
    }

    pub(crate) fn set_allotments(&mut self, allotments: &Allotments) {
        for container in &mut self.running {
            if let Some(allotment) = allotments.by_container.get(&container.id()) {
                container.limits = allotment.limits;
                container.grandfathered = allotment.grandfathered;
            }
        }
        self.capacity = allotments.capacity;
        self.foreign = allotments.foreign;
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use vramshare_api::Bounds;
    use vramshare_core::prepared::Resources;

    use super::*;

    /// Every later release must open this.
    fn format_1() -> Value {
        let interposer = json!({"interposer": {"directory": "/d", "name": "1-2"}});
        json!({"capacity": "80Gi", "ended": [], "running": [{
            "container": {"namespace": "team", "pod": "model", "pod_uid": "p", "name": "main"},
            "cgroup": {"path": "/sys/fs/cgroup/a", "inode": 7},
            "parts": [
                {"claim": "u", "index": 0, "request": "8Gi", "limit": "12Gi", "limiter": "cgroup"},
                {"claim": "v", "index": 1, "request": "0", "limit": "2Gi", "limiter": interposer},
            ],
            "limits": {"soft": "8Gi", "hard": "14Gi"},
            "allowed": "14Gi",
        }]})
    }

    fn read(stored: &Value) -> Containers {
        serde_json::from_str(&stored.to_string()).unwrap()
    }

    #[test]
    fn format_1_opens_whole() {
        let containers = read(&format_1());
        let container = containers.get(ContainerId(7)).unwrap();
        assert_eq!(container.bounds().to_string(), "request 8Gi, limit 14Gi");
        assert!(matches!(container.limiters()[..], [Limiter::Interposer(_), Limiter::Cgroup]));
        assert_eq!(json!(containers)["running"], format_1()["running"]);
    }

    #[test]
    fn a_newer_releases_fields_and_limiters_are_kept() {
        let mut newer = format_1();
        newer["foreign"] = "0".into();
        newer["cycle"] = 20.into();
        newer["running"][0]["peak"] = "3Gi".into();
        newer["running"][0]["parts"][0]["compute"] = json!({"request": 30});
        newer["running"][0]["parts"][0]["limiter"] = json!({"firmware": {"slot": 3}});
        assert_eq!(json!(read(&newer)), newer);

        newer["running"][0]["parts"][1]["limiter"] = json!({"interposer": {"name": 7}});
        assert!(serde_json::from_value::<Containers>(newer).is_err(), "damage does not pass for a newer limiter");
    }

    #[test]
    fn a_share_follows_the_config_but_a_surplus_consumer_gets_no_request() {
        let config = r#"{"enforced":true,"borrowing":"Idle","size":"80Gi","capacity":"80Gi","reserved":"8Gi"}"#;
        let mut config: GpuConfig = serde_json::from_str(config).unwrap();
        let container = read(&format_1()).running.remove(0);
        assert!(!container.needs_resize(&config));

        let resources = Resources { memory: Bounds::fixed(Mib::gib(20)), consumers: 2 };
        config.shares = [("u.0".into(), resources), ("v.1".into(), resources)].into();
        let desired: Vec<_> = container.shares.iter().map(|share| share.desired_bounds(&config).to_string()).collect();
        assert_eq!(desired, ["request 10Gi, limit 10Gi", "request 0, limit 10Gi"]);
    }
}
