//! Gives each GPU in use a watchdog thread, so that a call that hangs on one holds up no other.

use std::collections::HashMap;
use std::thread::JoinHandle;

use anyhow::Result;
use vramshare_enforce::gpu_state::GpuStateDir;

use super::gpu::{TICK, Watchdog};
use super::handles::{Handles, Reporters};

pub async fn run(mut handles: Handles, reporters: Reporters) -> Result<()> {
    let mut threads: HashMap<String, JoinHandle<()>> = HashMap::new();
    // An earlier daemon may have left containers on a GPU that no claim holds any more.
    let mut wanted: Vec<String> = GpuStateDir::all(&handles.paths.run_dir).into_iter().map(|dir| dir.gpu).collect();
    loop {
        // A thread ends only when its GPU is idle. A panic in one ends the daemon.
        threads.retain(|_, thread| !thread.is_finished());
        wanted.extend(handles.claims.borrow_and_update().held_gpus().cloned());
        for gpu in wanted.drain(..) {
            threads.entry(gpu).or_insert_with_key(|gpu| {
                let watchdog = Watchdog::new(handles.clone(), reporters.clone(), gpu);
                std::thread::spawn(|| watchdog.run())
            });
        }
        // While there are threads this looks every tick, since one may be just ending as a claim arrives.
        tokio::time::sleep(TICK).await;
        if threads.is_empty() {
            handles.claims.changed().await?;
        }
    }
}
