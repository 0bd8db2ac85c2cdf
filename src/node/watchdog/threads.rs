//! Gives each GPU in use a watchdog thread, so that a call that hangs on one holds up no other.

use std::collections::BTreeMap;
use std::thread::JoinHandle;

use anyhow::{Result, anyhow};
use vramshare_api::report::{EventDetails, ProblemKind, Reason};
use vramshare_enforce::gpu_state::GpuStateDir;

use super::alarm::Alarm;
use super::gpu::{TICK, Watchdog};
use super::handles::{Handles, Reporters};
use crate::events::Notice;
use crate::readiness::Problems;

const FIX: &str = "Check nvidia-smi on the node, and read the daemon's log";

struct Thread {
    handle: JoinHandle<()>,
    alarm: Alarm,
}

pub async fn run(mut handles: Handles, reporters: Reporters, problems: Problems) -> Result<()> {
    let mut threads: BTreeMap<String, Thread> = BTreeMap::new();
    // An earlier daemon may have left containers on a GPU that no claim holds any more.
    let mut wanted: Vec<String> = GpuStateDir::all(&handles.paths.run_dir).into_iter().map(|dir| dir.gpu).collect();
    loop {
        // A thread ends only when its GPU is idle. A panic in one ends the daemon.
        threads.retain(|_, thread| !thread.handle.is_finished());
        wanted.extend(handles.claims.borrow_and_update().held_gpus().cloned());
        for gpu in wanted.drain(..) {
            threads.entry(gpu).or_insert_with_key(|gpu| {
                let (watchdog, alarm) = (Watchdog::new(handles.clone(), reporters.clone(), gpu), Alarm::default());
                Thread { alarm: alarm.clone(), handle: std::thread::spawn(|| watchdog.run(alarm)) }
            });
        }
        let faults = threads.iter().filter_map(|(gpu, thread)| Some((gpu.clone(), thread.alarm.tick()?)));
        announce(faults.collect(), &reporters, &problems);

        // While there are threads this looks every tick, since one may be just ending as a claim arrives.
        tokio::time::sleep(TICK).await;
        if threads.is_empty() {
            handles.claims.changed().await?;
        }
    }
}

/// `faults` has the reason for each GPU whose alarm is on.
fn announce(faults: BTreeMap<String, String>, reporters: &Reporters, problems: &Problems) {
    // Anybody can read the readiness page, so it does not say whose container it is.
    let first = faults.keys().next().map(|gpu| anyhow!("the watchdog cannot see or act on {gpu}"));
    problems.report(ProblemKind::Watchdog, &first.map_or(Ok(()), Err));

    let known = reporters.readings.replace_faults(faults.clone());
    for (gpu, reason) in faults.into_iter().filter(|(gpu, _)| !known.contains_key(gpu)) {
        reporters.events.on_node(Notice {
            reason: Reason::WatchdogFailing,
            message: format!("The watchdog cannot see or act on {gpu}: {reason}. {FIX}."),
            details: EventDetails { gpu: Some(gpu), cause: Some(reason), fix: Some(FIX.into()) },
        });
    }
}
