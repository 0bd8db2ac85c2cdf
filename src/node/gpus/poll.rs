//! Keeps the inventory current, from a thread of its own, since any NVML call can hang.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nvml_wrapper::EventSet;
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use tokio::sync::watch;

use super::discover::Driver;
use super::toolkit::Toolkit;
use super::{Discovery, Fault, Gpu, Inventory};
use crate::claims::Holds;
use crate::daemon::set_if_changed;

const STEP: Duration = Duration::from_secs(1);
const STEPS_BETWEEN_POLLS: u32 = 5;
const SLOWEST_OPEN: Duration = Duration::from_secs(30);
const STUCK_AFTER: Duration = Duration::from_secs(15);
/// Double-bit and uncontained ECC errors, failed row remapping, NVLink, the bus, and the GPU's own processors. An
/// application's faults, such as 13, 31 and 43, are not among them.
const FATAL_XIDS: [u64; 10] = [48, 62, 64, 74, 79, 95, 119, 120, 140, 143];
/// How long a fatal Xid counts where the driver says that nothing more is needed, and where it cannot say.
const XID_HOLD: Duration = Duration::from_secs(5);
const XID_HOLD_WITHOUT_ADVICE: Duration = Duration::from_secs(600);

struct Poller {
    toolkit: Toolkit,
    tries_limits: bool,
    holds: watch::Receiver<Holds>,
    inventory: watch::Sender<Inventory>,
    /// Carries how long it last took to open the driver and discover: half a minute on some hosts without persistence mode.
    heartbeat: watch::Sender<Duration>,
    idle_steps: u32,
    xids: HashMap<String, (u64, Instant)>,
}

pub fn start(toolkit: Toolkit, tries_limits: bool, holds: watch::Receiver<Holds>) -> watch::Receiver<Inventory> {
    let ((inventory, receiver), (heartbeat, beats)) =
        (watch::channel(Inventory::default()), watch::channel(Duration::ZERO));
    tokio::spawn(report_stalls(beats, inventory.clone()));
    std::thread::spawn(move || {
        Poller {
            toolkit,
            tries_limits,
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
    fn run(mut self) {
        loop {
            let outcome = self.hold_driver();
            if let Err(error) = &outcome {
                self.toolkit.forget();
                let mut failed =
                    Inventory { is_known: true, problem: Some(format!("{error:#}")), ..Default::default() };
                // Prepared claims keep their CDI files current, the kill switch included, through a passing fault.
                if self.has_claims() {
                    let last = self.inventory.borrow();
                    (failed.found, failed.edits) = (last.found.clone(), last.edits.clone());
                    failed.found.gpus.iter_mut().for_each(|gpu| gpu.fault = Some(Fault::Lost));
                }
                publish(&self.inventory, failed);
            }
            for _ in 0..if outcome.is_ok() { self.idle_steps } else { 2 } {
                self.heartbeat.send_modify(|_| ());
                std::thread::sleep(STEP);
                if self.has_claims() {
                    break;
                }
            }
        }
    }

    fn has_claims(&self) -> bool {
        !self.holds.borrow().is_empty()
    }

    /// Polls once, and on for as long as there are claims: an open driver makes hooks quick and reports Xids. Without
    /// claims it is let go, so that it can be unloaded.
    fn hold_driver(&mut self) -> Result<()> {
        let start = Instant::now();
        let driver = Driver::open(&self.toolkit.mounted_driver_root(), self.tries_limits)?;
        let mut gpus = self.poll(&driver, &[])?;
        let time_to_open = start.elapsed().min(SLOWEST_OPEN);
        // A driver that is slow to open twice running is left closed most of the time.
        let usual = self.heartbeat.send_replace(time_to_open).min(time_to_open);
        self.idle_steps = STEPS_BETWEEN_POLLS.max(usual.as_secs() as u32 * 4);
        let events = self.has_claims().then(|| watch_xids(&driver)).flatten();
        for step in 1.. {
            if !self.has_claims() {
                break;
            }
            self.heartbeat.send_modify(|_| ());
            if self.wait_for_fatal_xid(events.as_ref()) || step % STEPS_BETWEEN_POLLS == 0 {
                gpus = self.poll(&driver, &gpus)?;
            }
        }
        Ok(())
    }

    fn wait_for_fatal_xid(&mut self, events: Option<&EventSet>) -> bool {
        match events.map(|events| events.wait(STEP.as_millis() as u32)) {
            Some(Ok(event)) => match (event.event_data, event.device.uuid()) {
                (Some(XidError::Value(xid)), uuid) if FATAL_XIDS.contains(&xid) => {
                    self.xids.extend(uuid.map(|uuid| (uuid, (xid, Instant::now()))));
                    return true;
                }
                (xid, uuid) => tracing::debug!(?xid, ?uuid, "an application caused an Xid"),
            },
            Some(Err(NvmlError::Timeout)) => {}
            _ => std::thread::sleep(STEP),
        }
        false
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

fn watch_xids<'a>(driver: &'a Driver) -> Option<EventSet<'a>> {
    let devices =
        || (0..driver.nvml.device_count().unwrap_or(0)).filter_map(|index| driver.nvml.device_by_index(index).ok());
    let register =
        |set, device: &nvml_wrapper::Device<'a>| device.register_events(EventTypes::CRITICAL_XID_ERROR, set).ok();
    // A refusal destroys the set, so each GPU is first tried with a set of its own.
    let mut willing =
        devices().filter(|device| driver.nvml.create_event_set().is_ok_and(|set| register(set, device).is_some()));
    willing.try_fold(driver.nvml.create_event_set().ok()?, |set, device| register(set, &device))
}
