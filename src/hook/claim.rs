//! Under Kubernetes: gives the container each of a claim's shares, and puts its limits in force.
//!
//! A request is reserved from prepare on, so the container gets it without the GPU's lock. Only a loan needs that.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use vramshare_api::report::FIX_SEPARATOR;
use vramshare_core::prepared::share_key;
use vramshare_core::rebalance::first_limits;
use vramshare_enforce::cgroup::Cgroup;
use vramshare_enforce::container::{ConsumerShare, LimitedContainer};
use vramshare_enforce::gpu_state::GpuStateDir;
use vramshare_enforce::locked_gpu::LockedGpu;
use vramshare_enforce::mechanism::{self, Limiter, Place};
use vramshare_enforce::nvml::Nvml;
use vramshare_enforce::refusal::RefusalFile;
use vramshare_enforce::share::{self, Share};

use crate::oci::State;
use crate::privileged;
use crate::timeout::{self, Wait};

/// How long a borrower's start waits for the GPU's lock. Without it, the daemon gives the loan within a second.
const WAIT_FOR_A_LOAN: Duration = Duration::from_millis(20);
/// The same for a container with several shares. The lock's holder may know only the first, and overwrite their sum.
const WAIT_FOR_A_SUM: Duration = Duration::from_secs(1);
/// Beside more borrowers the hook lends only what is spare, and leaves it to the daemon to lower their ceilings.
const MOST_BORROWERS_MOVED: usize = 8;
/// While no daemon cleans up after ended containers, the hook keeps their list this short.
const MOST_ENDED: usize = 64;

#[derive(Default)]
pub struct Claim {
    /// `namespace/name`.
    pub name: String,
    pub uid: String,
    pub run_directory: PathBuf,
    pub plugin_directory: PathBuf,
    pub shares: Vec<Share>,
    pub only_mounted: bool,
    /// The claim's GPUs on which the container could inherit the limit of an ended one.
    pub gpus_to_clear: Vec<String>,
    /// The minor numbers of all the node's GPUs, where a privileged container could reach one that is not its own.
    pub node_gpus: Vec<u32>,
}

/// A container that has its request on a GPU.
struct Started {
    container: LimitedContainer,
    is_crowded: bool,
}

/// How it comes by its ceiling.
#[derive(PartialEq)]
enum Settlement {
    AsItIs,
    FromSpare,
    Rebalance,
}

impl Claim {
    pub fn has_work(&self) -> bool {
        !self.gpus().is_empty() || !self.node_gpus.is_empty()
    }

    pub fn gpus(&self) -> Vec<String> {
        self.shares.iter().map(|share| &share.gpu).chain(&self.gpus_to_clear).cloned().collect()
    }

    pub fn apply(&self, state: &State, nvml: &Nvml) -> Result<()> {
        let is_complete =
            !self.uid.is_empty() && self.run_directory.is_absolute() && self.plugin_directory.is_absolute();
        ensure!(is_complete, "a claim needs --claim-uid, --run-dir and --plugin-dir");
        let container = state.container_name(self.namespace());
        timeout::also_report_to(RefusalFile { run_directory: self.run_directory.clone(), container });
        let cgroup = Cgroup::of_process(state.pid)?;

        if !self.node_gpus.is_empty() {
            timeout::note(Wait::ContainerFiles);
            privileged::hide_other_gpus(&self.node_gpus, state)?;
        }
        for gpu in &self.gpus_to_clear {
            // The hook of another of the container's claims may have set a limit a moment ago.
            let containers = self.directory(gpu).containers()?;
            timeout::note(Wait::Driver);
            mechanism::clear_inherited_limits(nvml, gpu, &cgroup, &containers.limiters_of(&cgroup))?;
        }
        let mut given = Vec::new();
        for share in &self.shares {
            if !self.only_mounted || state.has_mount_at(&share::marker(&self.uid, share.index))? {
                given.push((share, self.give_request(share, state, &cgroup, nvml)?));
            }
        }

        timeout::note(Wait::Loan);
        for (share, started) in given {
            // Whatever fails here, the daemon does later.
            let _ = settle(&self.directory(&share.gpu), started, nvml);
        }
        Ok(())
    }

    fn give_request(&self, share: &Share, state: &State, cgroup: &Cgroup, nvml: &Nvml) -> Result<Started> {
        let directory = self.directory(&share.gpu);
        timeout::note(Wait::OtherConsumer);
        let _turn = directory.arrivals().take_turn(&share_key(&self.uid, share.index))?;
        timeout::note(Wait::NodeFiles);
        let (config, containers) = (directory.config()?, directory.containers()?);
        check_consumers(share, &containers.other_consumers(cgroup, &self.uid, share.index))?;

        timeout::note(Wait::ContainerFiles);
        let place = Place { plugin_directory: &self.plugin_directory, claim: &self.uid, gpu: &share.gpu, cgroup };
        let limiter = Limiter::attach(share.mechanism, place, &containers.limiters_of(cgroup), || state.startup())?;
        let mut own = ConsumerShare::new(&self.uid, share.index, share.resources.per_consumer(), limiter);
        own.bounds = own.desired_bounds(&config);
        let is_crowded = containers.running.iter().filter(|it| it.bounds().may_borrow()).count() > MOST_BORROWERS_MOVED;
        // It may have another share of this GPU already.
        let known = containers.running.into_iter().find(|known| known.cgroup == *cgroup);
        let new = || LimitedContainer::new(state.container_name(self.namespace()), cgroup.clone());
        let mut container = known.unwrap_or_else(new);
        container.give(own.clone());

        timeout::note(Wait::Driver);
        container.start_with(first_limits(&config, container.bounds()), nvml, &share.gpu, &config)?;
        timeout::note(Wait::NodeFiles);
        directory.arrivals().add(&container, &own)?;
        Ok(Started { container, is_crowded })
    }

    fn directory(&self, gpu: &str) -> GpuStateDir {
        GpuStateDir::new(&self.run_directory, gpu)
    }

    fn namespace(&self) -> &str {
        self.name.split('/').next().unwrap_or_default()
    }
}

/// Enters the container in the GPU's list and gives it its loan, unless another has the GPU's lock.
fn settle(directory: &GpuStateDir, Started { container, is_crowded }: Started, nvml: &Nvml) -> Result<()> {
    let (patience, settlement) = match container.shares.len() {
        1 if !container.bounds().may_borrow() => (Duration::ZERO, Settlement::AsItIs),
        1 if is_crowded => (WAIT_FOR_A_LOAN, Settlement::FromSpare),
        1 => (WAIT_FOR_A_LOAN, Settlement::Rebalance),
        _ => (WAIT_FOR_A_SUM, Settlement::Rebalance),
    };
    if settlement == Settlement::Rebalance {
        // NVML starts before the lock is taken. Without it ceilings are divided too, only less generously.
        let _ = nvml.warm_up(&directory.gpu);
    }
    let mut locked = LockedGpu::lock(directory, nvml, patience)?;
    if locked.containers.ended.len() > MOST_ENDED {
        locked.clean_up(None);
    }
    match settlement {
        Settlement::AsItIs => locked.save_containers(),
        Settlement::FromSpare => locked.lend_spare(container.id()),
        Settlement::Rebalance => locked.rebalance(),
    }
}

fn check_consumers(share: &Share, others: &[&LimitedContainer]) -> Result<()> {
    let consumers = share.resources.consumers;
    if others.len() < consumers as usize {
        return Ok(());
    }
    let names: Vec<String> = others.iter().take(3).map(|other| other.name.to_string()).collect();
    bail!(
        "its share of {} allows {consumers} container(s) at once and is held by {}{FIX_SEPARATOR}Give each pod its own \
         claim with a ResourceClaimTemplate, give a sidecar a request of its own, use `strategy: Recreate` in a \
         Deployment, or raise `consumers`",
        share.gpu,
        names.join(", ")
    )
}
