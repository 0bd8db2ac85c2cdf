//! Keeps the node's files right. It follows the inputs at once, and undoes other changes within two seconds.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use vramshare_api::report::ProblemKind;

use super::node_lock::{LockedNode, NodeLock};
use crate::config::Paths;
use crate::inputs::snapshot::{Inputs, Snapshot};
use crate::readiness::Problems;
use crate::sockets::Socket;

const CHECK_EVERY: Duration = Duration::from_secs(2);

pub struct Repairer {
    pub paths: Arc<Paths>,
    pub node_lock: NodeLock,
    pub inputs: Inputs,
    /// This daemon's, beside which any other daemon has its own.
    pub socket: Socket,
    pub problems: Problems,
}

impl Repairer {
    pub async fn run(mut self) -> Result<()> {
        let mut has_pruned = false;
        loop {
            self.check_directories()?;
            self.problems.report(ProblemKind::Files, &self.node_lock.run(repair).await);
            if !has_pruned {
                has_pruned = self.prune().await.unwrap_or(false);
            }
            tokio::select! {
                () = self.inputs.changed() => {}
                () = tokio::time::sleep(CHECK_EVERY) => {}
            }
        }
    }

    /// A container's mount stays on a directory that was removed, and only a restart mounts the new one.
    fn check_directories(&self) -> Result<()> {
        for directory in [&self.paths.cdi_dir, &self.paths.run_dir] {
            let is_removed = fs::metadata(directory).is_ok_and(|metadata| metadata.nlink() == 0);
            ensure!(!is_removed, "{} was removed on the host; restarting to make it again", directory.display());
        }
        Ok(())
    }

    /// Removes the hooks and libraries of other releases, once no claim or daemon can use them. Says whether it did.
    async fn prune(&self) -> Result<bool> {
        let socket = self.socket.clone();
        let prune = move |locked: &mut LockedNode, _: &Snapshot| {
            if !locked.store.is_empty() || socket.another_daemon_listens()? {
                return Ok(false);
            }
            locked.files.installer.remove_other_releases()?;
            Ok(true)
        };
        self.node_lock.run(prune).await
    }
}

pub fn repair(locked: &mut LockedNode, snapshot: &Snapshot) -> Result<()> {
    let records = locked.store.repair();
    let files = locked.write_files(snapshot, |files, sources| files.repair(sources));
    records.and(files)
}
