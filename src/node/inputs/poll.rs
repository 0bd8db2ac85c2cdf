//! Keeps the inventory current, from a thread of its own, since any NVML call can hang.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::watch;
use vramshare_api::policy::EnforcementSetting;
use vramshare_api::report::{ComputeMode, Problem, ProblemKind};
use vramshare_core::claims::Claims;
use vramshare_core::gpu::{Fault, Gpu};
use vramshare_enforce::driver_root::find_nvml;

use super::discover::{Driver, Purpose};
use super::hook_trial::HookTrial;
use super::inventory::{Discovery, Inventory};
use super::policy::Settings;
use super::program;
use super::sessions::Sessions;
use super::toolkit::Toolkit;
use super::xids::Listeners;
use crate::config::{Paths, RunOptions};
use crate::tasks::{blocking, set_if_changed};

const STEP: Duration = Duration::from_secs(1);
const STEPS_BETWEEN_POLLS: u32 = 5;
const STEPS_AFTER_FAILURE: u32 = 2;
/// Opening the driver takes this long on some hosts without persistence mode.
const SLOWEST_OPEN: Duration = Duration::from_secs(30);
const STUCK_AFTER: Duration = Duration::from_secs(15);
/// How long a fatal Xid counts where the driver says that nothing more is needed, and where it cannot say.
const XID_LIFETIME: Duration = Duration::from_secs(5);
const XID_LIFETIME_WITHOUT_ADVICE: Duration = Duration::from_secs(600);

type InventorySender = watch::Sender<Arc<Inventory>>;

pub struct Poller {
    paths: Arc<Paths>,
    purpose: Purpose,
    toolkit: Toolkit,
    hook_trial: HookTrial,
    settings: watch::Receiver<Settings>,
    sessions: Arc<Sessions>,
    listeners: Listeners,
    claims: watch::Receiver<Claims>,
    inventory: InventorySender,
    /// Each beat says how long the next may take.
    heartbeat: watch::Sender<Duration>,
    last_open: Duration,
    slowest_open: Duration,
    /// By physical GPU.
    xids: HashMap<String, FatalXid>,
}

struct FatalXid {
    number: u64,
    /// Its lifetime starts then, so that a slow poll cannot miss it.
    first_published: Option<Instant>,
}

impl Poller {
    pub fn new(
        paths: Arc<Paths>,
        options: &RunOptions,
        [hook, toolkit_hook]: [&Path; 2],
        settings: watch::Receiver<Settings>,
        claims: watch::Receiver<Claims>,
        sessions: Arc<Sessions>,
    ) -> (Self, watch::Receiver<Arc<Inventory>>) {
        let (inventory, receiver) = watch::channel(Arc::default());
        let poller = Self {
            purpose: Purpose::Serve { may_set_limits: !options.enforcement_off },
            toolkit: Toolkit::new(paths.clone(), options.driver_spec.clone(), toolkit_hook.into()),
            hook_trial: HookTrial::new(paths.clone(), hook),
            listeners: Listeners::new(sessions.clone()),
            heartbeat: watch::Sender::new(STUCK_AFTER),
            last_open: Duration::ZERO,
            slowest_open: Duration::ZERO,
            xids: HashMap::new(),
            paths,
            settings,
            sessions,
            claims,
            inventory,
        };
        (poller, receiver)
    }

    /// The hook must be installed by now.
    pub async fn run(self) -> Result<()> {
        let stalls = report_stalls(self.heartbeat.subscribe(), self.inventory.clone());
        tokio::try_join!(stalls, blocking(move || self.keep_polling())).map(drop)
    }

    /// NVML is let go between polls, so that a GPU without claims can be reset and an idle driver unloaded.
    fn keep_polling(mut self) -> Result<()> {
        let mut known = Vec::new();
        loop {
            // The kernel's driver can be replaced only while no claim holds it. Until then a probe that passed stands.
            if !self.has_claims() {
                known.clear();
            }
            let start = Instant::now();
            let opened = Driver::open(&self.paths.mounted_driver_root(), self.purpose);
            // The driver stays open while the toolkit runs, which would otherwise have to start it again.
            let steps = match opened.and_then(|driver| Ok((driver.discover(&known)?, driver))) {
                Ok((found, _driver)) => {
                    let steps = self.note_time_to_open(start.elapsed());
                    known = found.gpus.clone();
                    let inventory = self.inventory_of(found);
                    let is_sound = inventory.problem.is_none();
                    publish(&self.inventory, inventory);
                    if is_sound { steps } else { STEPS_AFTER_FAILURE }
                }
                Err(error) => {
                    known.clear();
                    self.toolkit.forget();
                    publish(&self.inventory, self.inventory_without_nvml(&error));
                    STEPS_AFTER_FAILURE
                }
            };
            self.wait(steps);
        }
    }

    /// Gives the steps until the next poll. A driver that is slow to open twice running is left closed most of the time.
    fn note_time_to_open(&mut self, time: Duration) -> u32 {
        let time = time.min(SLOWEST_OPEN);
        let usual = self.last_open.min(time);
        self.last_open = time;
        self.slowest_open = self.slowest_open.max(time);
        STEPS_BETWEEN_POLLS.max(usual.as_secs() as u32 * 4)
    }

    fn inventory_of(&mut self, mut found: Discovery) -> Inventory {
        let reaches_any = !found.gpus.is_empty();
        for gpu in &mut found.gpus {
            gpu.fault = self.fault_of(gpu);
        }
        self.add_lost(&mut found);
        let mut inventory = Inventory { is_known: true, problem: None, found, edits: self.last().edits.clone() };
        if !reaches_any {
            inventory.problem = Some(self.driver_problem(ProblemKind::Gpus, "NVML reaches no GPU".into()));
            return inventory;
        }

        if let Err((problem, fault)) = self.equip(&mut inventory) {
            inventory.problem = Some(problem);
            for gpu in &mut inventory.found.gpus {
                gpu.fault.get_or_insert(fault);
            }
        }
        inventory
    }

    /// Finds and tries what a container needs besides its GPU.
    fn equip(&mut self, inventory: &mut Inventory) -> Result<(), (Problem, Fault)> {
        self.heartbeat.send_replace(program::TIMEOUT + STUCK_AFTER);
        let edits = self.toolkit.edits(&inventory.found);
        inventory.edits = edits
            .map_err(|error| (self.driver_problem(ProblemKind::Toolkit, format!("{error:#}")), Fault::DriverFiles))?;

        // Under the kill switch our hook is not run, but a noexec mount stops the toolkit's too.
        let is_off = self.settings.borrow().policy.enforcement == EnforcementSetting::Off;
        self.heartbeat.send_replace(program::TIMEOUT + STUCK_AFTER);
        match self.hook_trial.check(&inventory.found.driver_version) {
            Err(problem) if !is_off || problem.kind == ProblemKind::NoExec => Err((problem, Fault::Hook)),
            _ => Ok(()),
        }
    }

    /// Under WSL no setting would mend the problem, so its message would only mislead.
    fn driver_problem(&self, kind: ProblemKind, message: String) -> Problem {
        if self.paths.mounted(Path::new("/dev/dxg")).exists() {
            let message = "this node runs under WSL, where Windows drives the GPUs and no limit can be enforced";
            return Problem { kind: ProblemKind::Wsl, message: message.into() };
        }
        Problem { kind, message }
    }

    fn inventory_without_nvml(&self, error: &anyhow::Error) -> Inventory {
        let is_installed = find_nvml(&self.paths.mounted_driver_root()).is_ok();
        let kind = if is_installed { ProblemKind::DriverStart } else { ProblemKind::NoDriver };
        let problem = Some(self.driver_problem(kind, format!("{error:#}")));
        if !self.has_claims() {
            return Inventory { is_known: true, problem, ..Inventory::default() };
        }
        // The GPUs stay listed, so that prepared claims keep their CDI files current, the kill switch included.
        let mut inventory = Inventory { is_known: true, problem, ..Inventory::clone(&self.last()) };
        for gpu in &mut inventory.found.gpus {
            // After the driver's package is upgraded no new NVML starts, but one that is running still works.
            let uuid = gpu.physical_uuid();
            let still_works = self.sessions.of(uuid).memory(uuid).is_ok();
            gpu.fault = Some(if still_works { Fault::DriverFiles } else { Fault::Lost });
        }
        inventory
    }

    fn fault_of(&mut self, gpu: &Gpu) -> Option<Fault> {
        let lifetime = match gpu.needs_recovery {
            Some(true) => Duration::MAX,
            Some(false) => XID_LIFETIME,
            None => XID_LIFETIME_WITHOUT_ADVICE,
        };
        if let Some(xid) = self.xids.get_mut(gpu.physical_uuid())
            && xid.first_published.get_or_insert_with(Instant::now).elapsed() < lifetime
        {
            return Some(Fault::Xid(xid.number));
        }
        if gpu.needs_recovery == Some(true) {
            return Some(Fault::NeedsRecovery);
        }
        (gpu.compute_mode == ComputeMode::Prohibited).then_some(Fault::ComputeProhibited)
    }

    /// A GPU that has gone stays listed, as lost, while NVML counts one that it cannot reach or a claim holds it.
    fn add_lost(&self, found: &mut Discovery) {
        for gpu in &self.last().found.gpus {
            let is_gone = !found.gpus.iter().any(|other| other.uuid == gpu.uuid);
            if is_gone && (found.unreachable > 0 || self.claims.borrow().holds(&gpu.uuid)) {
                found.gpus.push(Gpu { fault: Some(Fault::Lost), ..gpu.clone() });
            }
        }
        found.gpus.sort_by(|a, b| (&a.pci_address, &a.uuid).cmp(&(&b.pci_address, &b.uuid)));
    }

    /// A fatal Xid ends the wait.
    fn wait(&mut self, steps: u32) {
        for _ in 0..steps {
            self.heartbeat.send_replace(STUCK_AFTER + self.slowest_open * 3);
            let inventory = self.last();
            let held = self.claims.borrow().held_gpus().map(|uuid| inventory.physical_uuid(uuid).to_owned()).collect();
            self.listeners.follow(held);
            if let Some((gpu, number)) = self.listeners.next(STEP) {
                self.xids.insert(gpu, FatalXid { number, first_published: None });
                return;
            }
        }
    }

    fn last(&self) -> Arc<Inventory> {
        self.inventory.borrow().clone()
    }

    fn has_claims(&self) -> bool {
        self.claims.borrow().held_gpus().next().is_some()
    }
}

async fn report_stalls(mut beats: watch::Receiver<Duration>, inventory: InventorySender) -> Result<()> {
    loop {
        let timeout = *beats.borrow_and_update();
        if let Ok(beat) = tokio::time::timeout(timeout, beats.changed()).await {
            beat?;
            continue;
        }
        let mut stalled = Inventory::clone(&inventory.borrow());
        for gpu in &mut stalled.found.gpus {
            gpu.fault = Some(Fault::DriverStuck);
        }
        let message = format!("a call to the NVIDIA driver has not returned for {timeout:.0?}");
        let problem = Some(Problem { kind: ProblemKind::Gpus, message });
        publish(&inventory, Inventory { is_known: true, problem, ..stalled });
    }
}

fn publish(sender: &InventorySender, inventory: Inventory) {
    let inventory = Arc::new(inventory);
    if !set_if_changed(sender, inventory.clone()) {
        return;
    }
    match &inventory.problem {
        Some(problem) => tracing::warn!("{}", problem.message),
        None => tracing::info!(gpus = inventory.found.gpus.len(), "the inventory changed"),
    }
}
