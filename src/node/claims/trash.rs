//! Removes the directories of ended claims, apart from unprepare and without the node's lock.
//!
//! Release 0.1.0 let containers write there, so a directory can be of any size and depth.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::watch;
use vramshare_core::claims::Claims;
use vramshare_enforce::files;
use vramshare_enforce::share::claim_directory;

use super::node_lock::NodeLock;
use crate::config::Paths;
use crate::tasks::blocking;

const PAUSE: Duration = Duration::from_secs(1);

pub async fn run(paths: Arc<Paths>, node_lock: NodeLock, mut claims: watch::Receiver<Claims>) -> Result<()> {
    loop {
        claims.mark_unchanged();
        if let Err(error) = sweep(paths.plugin_dir().into(), &node_lock, &claims).await {
            tracing::warn!("cannot remove the files of ended claims: {error:#}");
        }
        tokio::time::sleep(PAUSE).await;
        claims.changed().await?;
    }
}

async fn sweep(plugin_directory: Arc<Path>, node_lock: &NodeLock, claims: &watch::Receiver<Claims>) -> Result<()> {
    let (all_claims, trash) = (claim_directory(&plugin_directory, ""), plugin_directory.join("trash"));
    let mut ended = blocking(move || files::names_in(&all_claims)).await?;
    ended.retain(|uid| claims.borrow().get(uid).is_none());

    let mut outcome = Ok(());
    for uid in ended {
        let (directory, trash) = (claim_directory(&plugin_directory, &uid), trash.clone());
        // It is moved under the lock, since the claim may be prepared again.
        let moved = node_lock.run(move |locked, _| {
            if !locked.store.knows(&uid) {
                fs::create_dir_all(&trash)?;
                move_into(&trash, &directory)?;
            }
            Ok(())
        });
        outcome = outcome.and(moved.await);
    }
    outcome.and(blocking(move || Ok(files::optional(empty(&trash)).map(drop)?)).await)
}

/// Each directory's own directories are moved to the top before it is removed, so depth costs no stack or descriptors.
fn empty(trash: &Path) -> io::Result<()> {
    loop {
        // One that cannot be removed does not hold up the rest.
        let outcomes: Vec<_> = fs::read_dir(trash)?.map(|directory| remove_one(trash, &directory?.path())).collect();
        if outcomes.iter().all(Result::is_err) {
            return outcomes.into_iter().collect();
        }
    }
}

fn remove_one(trash: &Path, directory: &Path) -> io::Result<()> {
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            move_into(trash, &entry.path())?;
        } else {
            fs::remove_file(entry.path())?;
        }
    }
    fs::remove_dir(directory)
}

/// No two directories have the same inode.
fn move_into(trash: &Path, directory: &Path) -> io::Result<()> {
    fs::rename(directory, trash.join(directory.symlink_metadata()?.ino().to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tree_of_any_depth_is_removed_and_no_link_is_followed() {
        let root = tempfile::tempdir().unwrap();
        let [trash, tree, above, bystander] = ["trash", "tree", "above", "bystander"].map(|it| root.path().join(it));
        for directory in [&trash, &tree, &bystander.join("kept")] {
            fs::create_dir_all(directory).unwrap();
        }
        std::os::unix::fs::symlink(&bystander, tree.join("link")).unwrap();
        for _ in 0..20_000 {
            fs::create_dir(&above).unwrap();
            fs::rename(&tree, above.join("d")).unwrap();
            fs::rename(&above, &tree).unwrap();
        }
        move_into(&trash, &tree).unwrap();
        empty(&trash).unwrap();
        assert!(files::names_in(&trash).unwrap().is_empty() && bystander.join("kept").exists());
    }
}
