//! Under Kubernetes: register the container as a holder of a claim's shares and put its ceilings in force.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use vramshare_api::Mode;
use vramshare_enforce::account::Account;
use vramshare_enforce::cgroup::Cgroup;
use vramshare_enforce::holder::{Container, Holder, Limiter, Part};
use vramshare_enforce::interposer_files::InterposerFiles;
use vramshare_enforce::nvml::Nvml;
use vramshare_enforce::share::{self, Share};

use crate::oci::{Config, State};

#[derive(Default)]
pub struct Claim {
    /// `namespace/name`.
    pub name: String,
    pub uid: String,
    pub run_directory: PathBuf,
    pub plugin_directory: PathBuf,
    pub shares: Vec<Share>,
    pub only_mounted: bool,
    /// The claim's GPUs that take cgroup limits, but on which it sets none.
    pub gpus_to_clear: Vec<String>,
}

impl Claim {
    pub fn gpus(&self) -> Vec<String> {
        self.shares.iter().map(|share| &share.gpu).chain(&self.gpus_to_clear).cloned().collect()
    }

    pub fn apply(&self, state: &State, nvml: &Nvml) -> Result<()> {
        let is_complete =
            !self.uid.is_empty() && self.run_directory.is_absolute() && self.plugin_directory.is_absolute();
        ensure!(is_complete, "--share and --clear-gpu need --claim-uid, --run-dir and --plugin-dir");
        let cgroup = Cgroup::of_process(state.pid)?;
        let container = state.container(self.name.split('/').next().unwrap_or_default());
        let needs_config = self.only_mounted || self.shares.iter().any(|share| share.mode == Mode::Interposer);
        let config = if needs_config { state.config()? } else { Config::default() };

        for gpu in &self.gpus_to_clear {
            // The hook of another of the container's claims may have set a limit a moment ago.
            let holders = Account::new(&self.run_directory, gpu).holders()?.running;
            if !holders.iter().any(|holder| holder.cgroup == cgroup && holder.is_limited_by_cgroup()) {
                nvml.clear_limits(gpu, &cgroup.path)?;
            }
        }
        for share in &self.shares {
            let mark = share::mark(&self.uid, share.index);
            if self.only_mounted && !config.mounts.iter().any(|mount| mount.destination == mark) {
                continue;
            }
            let limiter = if share.mode == Mode::Interposer {
                let directory = share::claim_directory(&self.plugin_directory, &self.uid);
                Limiter::Interposer(InterposerFiles::new(
                    &directory,
                    &share.gpu,
                    &state.bundle.join(&config.root.path),
                )?)
            } else {
                Limiter::Cgroup
            };
            let part = Part::of(&self.uid, share, limiter);

            let account = Account::new(&self.run_directory, &share.gpu);
            // NVML starts before the lock is taken, or containers that start together would wait for one another.
            if part.limiter == Limiter::Cgroup {
                nvml.warm_up(&share.gpu)?;
            } else if part.limit != Some(part.request) || account.holders()?.running.iter().any(Holder::may_borrow) {
                // Ceilings can be divided without a reading of use, only less generously.
                let _ = nvml.warm_up(&share.gpu);
            }
            // The hook's own timeout ends the wait.
            let mut account = account.lock(nvml, Duration::MAX)?;
            check_room(share, &account.fellow_consumers(&cgroup, &part))?;
            if let Limiter::Interposer(files) = &part.limiter {
                files.create()?;
            }
            account.admit(&container, &cgroup, part);
            account.settle()?;
        }
        Ok(())
    }
}

fn check_room(share: &Share, fellows: &[Container]) -> Result<()> {
    if fellows.len() < share.consumers as usize {
        return Ok(());
    }
    let holders: Vec<String> = fellows.iter().take(3).map(Container::to_string).collect();
    bail!(
        "its share of {} allows {} container(s) at once and is held by {}. Give each pod its own claim with a \
         ResourceClaimTemplate, give a sidecar a request of its own, use `strategy: Recreate` in a Deployment, or \
         raise `consumers`",
        share.gpu,
        share.consumers,
        holders.join(", ")
    )
}
