//! Keeps the inventory current, from a thread of its own, since any NVML call can hang.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tokio::sync::watch;

use super::discover::{Driver, Purpose};
use super::sessions::Sessions;
use super::toolkit::Toolkit;
use super::xids::Listeners;
use super::{Discovery, Fault, Gpu, Inventory};
use crate::claims::Holds;
use crate::daemon::set_if_changed;

const STEP: Duration = Duration::from_secs(1);
const STEPS_BETWEEN_POLLS: u32 = 5;
const STEPS_AFTER_FAILURE: u32 = 2;
const SLOWEST_OPEN: Duration = Duration::from_secs(30);
const STUCK_AFTER: Duration = Duration::from_secs(15);
/// How long a fatal Xid counts where the driver says that nothing more is needed, and where it cannot say.
const XID_HOLD: Duration = Duration::from_secs(5);
const XID_HOLD_WITHOUT_ADVICE: Duration = Duration::from_secs(600);

struct Poller {
    toolkit: Toolkit,
    purpose: Purpose,
    listeners: Listeners,
    holds: watch::Receiver<Holds>,
    inventory: watch::Sender<Inventory>,
    /// Carries how long it last took to open the driver and discover: half a minute on some hosts without persistence mode.
    heartbeat: watch::Sender<Duration>,
    idle_steps: u32,
    xids: HashMap<String, (u64, Instant)>,
}

pub fn start(
    toolkit: Toolkit,
    tries_limits: bool,
    holds: watch::Receiver<Holds>,
    sessions: Arc<Sessions>,
) -> watch::Receiver<Inventory> {
    let ((inventory, receiver), (heartbeat, beats)) =
        (watch::channel(Inventory::default()), watch::channel(Duration::ZERO));
    tokio::spawn(report_stalls(beats, inventory.clone()));
    std::thread::spawn(move || {
        Poller {
            toolkit,
            purpose: Purpose::Serve { tries_limits },
            listeners: Listeners::new(sessions),
            holds,
            inventory,
            heartbeat,
            idle_steps: STEPS_BETWEEN_POLLS,
            xids: HashMap::new(),
        }
        .run()
    });
    receiver
}

async fn report_stalls(mut beats: watch::Receiver<Duration>, inventory: watch::Sender<Inventory>) {
    loop {
        let patience = STUCK_AFTER + *beats.borrow() * 3;
        match tokio::time::timeout(patience, beats.changed()).await {
            Ok(Ok(())) => {}
            Ok(Err(_)) => return,
            Err(_) => {
                let mut stalled = inventory.borrow().clone();
                stalled.found.gpus.iter_mut().for_each(|gpu| gpu.fault = Some(Fault::DriverStuck));
                let problem = Some(format!("a call to the NVIDIA driver has not returned for {patience:.0?}"));
                publish(&inventory, Inventory { is_known: true, problem, ..stalled });
            }
        }
    }
}

fn publish(sender: &watch::Sender<Inventory>, inventory: Inventory) {
    let (problem, gpus) = (inventory.problem.clone(), inventory.found.gpus.len());
    match (set_if_changed(sender, inventory), problem) {
        (true, Some(problem)) => tracing::warn!("{problem}"),
        (true, None) => tracing::info!(gpus, "the inventory changed"),
        (false, _) => {}
    }
}

impl Poller {
    /// NVML is let go between polls, so that a GPU without claims can be reset and an idle driver unloaded.
    fn run(mut self) {
        let mut known = Vec::new();
        loop {
            // The driver can be replaced only while no claim holds it, so until then a trial that passed stays valid.
            if !self.has_claims() {
                known.clear();
            }
            match self.open_and_poll(&known) {
                Ok(gpus) => {
                    known = gpus;
                    self.wait(self.idle_steps);
                }
                Err(error) => {
                    known.clear();
                    self.report_failure(&error);
                    self.wait(STEPS_AFTER_FAILURE);
                }
            }
        }
    }

    fn report_failure(&mut self, error: &anyhow::Error) {
        self.toolkit.forget();
        let mut failed = Inventory { is_known: true, problem: Some(format!("{error:#}")), ..Default::default() };
        // Prepared claims keep their CDI files current, the kill switch included, through a passing fault.
        if self.has_claims() {
            let last = self.inventory.borrow();
            (failed.found, failed.edits) = (last.found.clone(), last.edits.clone());
            failed.found.gpus.iter_mut().for_each(|gpu| gpu.fault = Some(Fault::Lost));
        }
        publish(&self.inventory, failed);
    }

    fn has_claims(&self) -> bool {
        !self.holds.borrow().is_empty()
    }

    /// A fatal Xid ends the wait.
    fn wait(&mut self, steps: u32) {
        for _ in 0..steps {
            self.heartbeat.send_modify(|_| ());
            let physical = |uuid: &String| self.inventory.borrow().physical_uuid(uuid).to_owned();
            let held = self.holds.borrow().keys().map(physical).collect();
            self.listeners.follow(held);
            if let Some((gpu, xid)) = self.listeners.next(STEP) {
                self.xids.insert(gpu, (xid, Instant::now()));
                return;
            }
        }
    }

    fn open_and_poll(&mut self, known: &[Gpu]) -> Result<Vec<Gpu>> {
        let start = Instant::now();
        let driver = Driver::open(&self.toolkit.mounted_driver_root(), self.purpose)?;
        let gpus = self.poll(&driver, known)?;
        let time_to_open = start.elapsed().min(SLOWEST_OPEN);
        // A driver that is slow to open twice running is left closed most of the time.
        let usual = self.heartbeat.send_replace(time_to_open).min(time_to_open);
        self.idle_steps = STEPS_BETWEEN_POLLS.max(usual.as_secs() as u32 * 4);
        Ok(gpus)
    }

    fn poll(&mut self, driver: &Driver, known: &[Gpu]) -> Result<Vec<Gpu>> {
        let mut found = driver.discover(known)?;
        let reachable = found.gpus.clone();
        self.heartbeat.send_modify(|_| ());
        for gpu in &mut found.gpus {
            gpu.fault = self.fault_of(gpu);
        }
        self.add_lost(&mut found);
        ensure!(!found.gpus.is_empty(), "NVML reports no usable GPU");
        let edits =
            if reachable.is_empty() { self.inventory.borrow().edits.clone() } else { self.toolkit.edits(&found)? };
        let problem = reachable.is_empty().then(|| "NVML reaches none of the GPUs".into());
        publish(&self.inventory, Inventory { is_known: true, problem, found, edits });
        Ok(reachable)
    }

    fn fault_of(&self, gpu: &Gpu) -> Option<Fault> {
        let hold = match gpu.needs_recovery {
            Some(true) => Duration::MAX,
            Some(false) => XID_HOLD,
            None => XID_HOLD_WITHOUT_ADVICE,
        };
        let xid = self.xids.get(gpu.parent.as_ref().unwrap_or(&gpu.uuid)).filter(|(_, at)| at.elapsed() < hold);
        xid.map(|(xid, _)| Fault::Xid(*xid)).or((gpu.needs_recovery == Some(true)).then_some(Fault::NeedsRecovery))
    }

    /// A GPU that has gone stays listed, as lost, while NVML counts one that it cannot reach or a claim holds it.
    fn add_lost(&self, found: &mut Discovery) {
        let holds = self.holds.borrow().clone();
        for (position, gpu) in self.inventory.borrow().found.gpus.iter().enumerate() {
            if (found.unreachable > 0 || holds.contains_key(&gpu.uuid))
                && !found.gpus.iter().any(|it| it.uuid == gpu.uuid)
            {
                found.gpus.insert(position.min(found.gpus.len()), Gpu { fault: Some(Fault::Lost), ..gpu.clone() });
            }
        }
    }
}
