//! Finds the running containers of claims by the marks that CDI mounted in them. It needs no hook and no API server.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use vramshare_enforce::share::MARKS;
use vramshare_enforce::{cgroup, files};
use vramshare_interposer::layout::LIBRARY_PATH;

use crate::config::Config;

#[derive(Debug, Default, PartialEq)]
pub struct Marked {
    pub pid: u32,
    pub cgroup: PathBuf,
    /// Claim UID and index.
    pub shares: Vec<(String, usize)>,
    pub has_library: bool,
    pub pod_uid: String,
    pub name: String,
}

pub fn all(config: &Config) -> Result<Vec<Marked>> {
    let mut pids: Vec<u32> = files::names_in(Path::new("/proc"))?.iter().filter_map(|name| name.parse().ok()).collect();
    pids.sort_unstable();
    let mut seen = HashSet::new();
    let first_of_each = pids.into_iter().filter(|pid| container_of(*pid).is_some_and(|cgroup| seen.insert(cgroup)));
    Ok(first_of_each.filter_map(|pid| of_process(config, pid)).collect())
}

pub fn of_process(config: &Config, pid: u32) -> Option<Marked> {
    let device = config.run_dir.metadata().ok()?.dev();
    let device = format!("{}:{}", rustix::fs::major(device), rustix::fs::minor(device));
    let mounts = fs::read(format!("/proc/{pid}/mountinfo")).ok()?;
    let marked = Marked { pid, cgroup: container_of(pid)?, ..parse(&String::from_utf8_lossy(&mounts), &device) };
    (!marked.shares.is_empty()).then_some(marked)
}

fn container_of(pid: u32) -> Option<PathBuf> {
    container_cgroup(&cgroup::path_of(pid).ok()?)
}

/// Runtimes name a container's cgroup after its 64-digit ID, and crun adds a level. Deeper levels are the container's own.
fn container_cgroup(path: &Path) -> Option<PathBuf> {
    let has_id = |path: &&Path| {
        path.file_name()
            .is_some_and(|name| name.as_encoded_bytes().split(|c| !c.is_ascii_hexdigit()).any(|run| run.len() == 64))
    };
    let outermost = path.ancestors().filter(has_id).last()?;
    Some(Some(outermost.join("container")).filter(|inner| path.starts_with(inner)).unwrap_or(outermost.into()))
}

/// `device` is that of our run directory. A pod's own volume at a mark's place is on another.
fn parse(mountinfo: &str, device: &str) -> Marked {
    let mut marked = Marked::default();
    for line in mountinfo.lines() {
        let [_, _, source_device, source, target, ..] = line.split(' ').collect::<Vec<_>>()[..] else { continue };
        let mark = target.strip_prefix(MARKS).and_then(|rest| rest.strip_prefix('/')?.rsplit_once('.'));
        if let Some((claim, index)) =
            mark.filter(|_| source_device == device && source.trim_end_matches("//deleted").ends_with("/mark"))
        {
            marked.shares.extend(index.parse().map(|index| (claim.into(), index)));
        }
        marked.has_library |= target == LIBRARY_PATH;
        // The kubelet mounts each container's termination log from there.
        if let [.., "pods", pod_uid, "containers", name, _] = source.split('/').collect::<Vec<_>>()[..] {
            (marked.pod_uid, marked.name) = (pod_uid.into(), name.into());
        }
    }
    marked
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_containers_cgroup_is_found_under_each_runtime() {
        let id = "ab".repeat(32);
        for (container, below) in [
            (format!("/k8s.io/{id}"), ""),
            (format!("/kubepods.slice/kubepods-pod1.slice/cri-containerd-{id}.scope"), "init.scope"),
            (format!("/kubepods.slice/crio-{id}.scope/container"), &format!("docker/{id}")),
        ] {
            assert_eq!(container_cgroup(&Path::new(&container).join(below)), Some(container.into()));
        }
        assert_eq!(container_cgroup(Path::new("/user.slice/session-1.scope")), None);
    }

    #[test]
    fn only_our_own_mounts_count_as_marks() {
        let mountinfo = "1 0 0:25 /vramshare/mark /opt/vramshare/shares/real.1 ro - tmpfs none rw
2 0 8:1 /var/lib/kubelet/pods/p/volumes/x/mark /opt/vramshare/shares/forged.0 rw - ext4 /dev/sda1 rw
3 0 8:1 /var/lib/kubelet/pods/p/containers/main/f00 /dev/termination-log rw - ext4 /dev/sda1 rw";
        let expected =
            Marked { shares: vec![("real".into(), 1)], pod_uid: "p".into(), name: "main".into(), ..Marked::default() };
        assert_eq!(parse(mountinfo, "0:25"), expected);
    }
}
