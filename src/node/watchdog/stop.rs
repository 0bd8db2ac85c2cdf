//! Carries out verdicts.

use std::collections::BTreeSet;

use anyhow::{Error, Result, bail};
use vramshare_api::Mib;
use vramshare_api::bounds::or_none;
use vramshare_api::report::{EventDetails, Reason};
use vramshare_core::allotment::ContainerId;
use vramshare_core::verdict::{Cause, Verdict};
use vramshare_enforce::container::{ContainerName, LimitedContainer};
use vramshare_enforce::gpu_state::Containers;

use super::handles::{WatchedGpu, naming};
use crate::events::Notice;

#[derive(Default)]
pub struct Stopper {
    /// Those that have been stopped and have yet to end.
    stopped: BTreeSet<ContainerId>,
}

impl Stopper {
    /// Gives the failures.
    pub fn run(&mut self, gpu: &WatchedGpu, containers: &Containers, verdicts: Vec<Verdict>) -> Vec<Error> {
        self.stopped.retain(|id| containers.get(*id).is_some());
        let failure = |verdict: Verdict| {
            let container = containers.get(verdict.container)?;
            self.stop(gpu, verdict).err().map(|error| naming(container, error))
        };
        verdicts.into_iter().filter_map(failure).collect()
    }

    /// Looks once more, under the lock and with nothing remembered, since a stop cannot be undone.
    fn stop(&mut self, gpu: &WatchedGpu, verdict: Verdict) -> Result<()> {
        let Verdict { container: id, cause, .. } = verdict;
        let mut locked = gpu.lock()?;
        // This withdraws a recall that is no longer needed. What fails in it concerns other containers' limits.
        let _ = locked.follow_use();
        let usage = locked.usage()?;
        let (Some(container), Some(used)) = (locked.containers.get(id), usage.reading.used_by(id)) else {
            return Ok(());
        };
        if !verdict.stands(&locked.config, &locked.containers.allotments(), &usage.reading) {
            return Ok(());
        }
        if cause == Cause::Bypass && container.has_obeyed(used, usage.processes[&id]) {
            return Ok(());
        }
        container.cgroup.kill()?;
        if !self.stopped.insert(id) {
            bail!("it has been stopped, and still holds {used}");
        }
        gpu.reporters.metrics.count_action(cause.label());
        let ContainerName { namespace, pod, pod_uid, .. } = &container.name;
        gpu.reporters.events.on_pod(namespace, pod, pod_uid, notice(container, used, gpu.uuid(), cause));
        Ok(())
    }
}

fn notice(container: &LimitedContainer, used: Mib, gpu: &str, cause: Cause) -> Notice {
    let (explanation, fix) = if container.is_trespassing() {
        ("None of its claims has this GPU", "Use only the GPUs of its claims")
    } else {
        (cause.explanation(), cause.fix())
    };
    let what = format!(
        "Stopped container {:?}: it used {used} of {gpu}, with request {} and ceiling {}. {explanation}",
        container.name.container,
        container.bounds().request,
        or_none(container.ceiling()),
    );
    Notice {
        reason: Reason::GpuMemoryExceeded,
        message: format!("{what}. {fix}."),
        details: EventDetails { gpu: Some(gpu.into()), cause: Some(what), fix: Some(fix.into()) },
    }
}
