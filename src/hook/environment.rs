//! Under Docker or Podman: take limits from the container's environment, as the NVIDIA toolkit's hook does.

use anyhow::{Context, Result, ensure};
use vramshare_api::Mib;
use vramshare_core::allotment::Limits;
use vramshare_enforce::cgroup::Cgroup;
use vramshare_enforce::nvml::Nvml;
use vramshare_enforce::share::{LIMIT_VARIABLE, REQUEST_VARIABLE};
use vramshare_enforce::startup::Process;

use crate::oci::State;
use crate::timeout::{self, Wait};

pub fn apply(gpus: &[String], state: &State, nvml: &Nvml) -> Result<()> {
    let limits = limits(&state.config()?.process)?;
    timeout::note(Wait::Driver);
    let Some(limits) = limits else {
        // A container that asks for no limit must start on any host, so this may fail.
        let clear = |cgroup: Cgroup| gpus.iter().try_for_each(|gpu| nvml.clear_limits(gpu, &cgroup.path));
        let _ = Cgroup::of_process(state.pid).and_then(clear);
        return Ok(());
    };
    let cgroup = Cgroup::of_process(state.pid)?;
    gpus.iter().try_for_each(|gpu| nvml.set_limits(gpu, &cgroup.path, limits))
}

fn limits(process: &Process) -> Result<Option<Limits>> {
    let request = amount(process, REQUEST_VARIABLE)?;
    let hard = amount(process, LIMIT_VARIABLE)?;
    let Some(soft) = request.or(hard) else { return Ok(None) };
    ensure!(
        hard.is_none_or(|hard| soft <= hard),
        "{REQUEST_VARIABLE}={} is above {LIMIT_VARIABLE}; lower the request or raise the limit",
        soft.0
    );
    Ok(Some(Limits { soft, hard }))
}

fn amount(process: &Process, name: &str) -> Result<Option<Mib>> {
    let read = |value: &str| {
        let amount = value.trim().parse().ok().map(Mib).filter(|amount| *amount <= Mib::MAX);
        amount.with_context(|| format!("{name} is {value:?}; give a whole number of MiB, such as 8192 for 8Gi"))
    };
    process.variable(name).map(read).transpose()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(entries: &str) -> Result<Option<(u64, Option<u64>)>> {
        let environment: Vec<String> = entries.split(';').map(|entry| format!("NVIDIA_GPU_MEMORY_{entry}")).collect();
        let process = serde_json::from_value(serde_json::json!({"env": environment}))?;
        Ok(limits(&process)?.map(|limits| (limits.soft.0, limits.hard.map(|hard| hard.0))))
    }

    #[test]
    fn the_variables_mean_what_they_mean_to_the_toolkit() {
        assert_eq!(read("LIMITS=1").unwrap(), None);
        assert_eq!(read("LIMIT=4096").unwrap(), Some((4096, Some(4096))));
        assert_eq!(read("REQUEST=1024").unwrap(), Some((1024, None)));
        assert_eq!(read("REQUEST=1024;LIMIT=9;LIMIT=4096\r").unwrap(), Some((1024, Some(4096))));
    }

    #[test]
    fn anything_else_fails_the_container() {
        for entries in ["LIMIT=4Gi", "LIMIT=-1", "LIMIT=", "LIMIT=1.5", "LIMIT=17592186044416", "REQUEST=2;LIMIT=1"] {
            assert!(read(entries).unwrap_err().to_string().contains(LIMIT_VARIABLE), "{entries}");
        }
    }
}
