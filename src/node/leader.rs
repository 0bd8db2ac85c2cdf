//! During an upgrade two daemons serve the kubelet, but only the leader does the rest.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use vramshare_enforce::files;

use crate::inputs::snapshot::Inputs;
use crate::sockets::Socket;
use crate::tasks::{Tasks, blocking};

const LOOK_AGAIN_AFTER: Duration = Duration::from_secs(1);

/// Waits for the lock, and then runs the tasks that `start` adds.
pub async fn lead(lock: PathBuf, start: impl FnOnce(&mut Tasks)) -> Result<()> {
    let _lock = blocking(move || files::lock(&lock, None)).await?;
    let mut tasks = Tasks::default();
    start(&mut tasks);
    Err(tasks.first_to_end().await)
}

/// Fails when this daemon cannot use the GPUs and another is registered, which frees the lock for that one.
///
/// A broken daemon can get the lock first after a reboot, or while the working one restarts.
pub async fn make_way_if_broken(mut inputs: Inputs, registration: Socket) -> Result<()> {
    loop {
        inputs.inventory.wait_for(|inventory| inventory.problem.is_some()).await?;
        ensure!(!registration.another_daemon_listens()?, "this daemon is broken, and makes way for another");
        tokio::time::sleep(LOOK_AGAIN_AFTER).await;
    }
}
