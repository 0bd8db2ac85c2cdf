//! Finds the running containers of claims by the markers that CDI mounted in them. It needs no hook and no API server.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use vramshare_enforce::{cgroup, files};

use crate::config::Paths;

/// The runtime's mounts come first, and fit many times over. A container with a user namespace can add its own.
const MOST_MOUNTINFO_BYTES: u64 = 1 << 20;
const MOST_TRIES: u32 = 8;

#[derive(Default)]
pub struct RunningContainer {
    pub cgroup: PathBuf,
    /// Claim UID and index.
    pub shares: Vec<(String, usize)>,
    pub pod_uid: String,
    pub name: String,
}

pub fn all(paths: &Paths) -> Result<Vec<RunningContainer>> {
    let mut pids: Vec<u32> = files::names_in(Path::new("/proc"))?.iter().filter_map(|name| name.parse().ok()).collect();
    pids.sort_unstable();
    Ok(of_processes(paths, pids))
}

/// A process that has changed its root shows no markers, so a few of each container's are tried.
pub fn of_processes(paths: &Paths, pids: Vec<u32>) -> Vec<RunningContainer> {
    let mut tries_left: HashMap<PathBuf, u32> = HashMap::new();
    let mut containers = Vec::new();
    for pid in pids {
        let Some(cgroup) = container_of(pid) else { continue };
        let tries = tries_left.entry(cgroup.clone()).or_insert(MOST_TRIES);
        if *tries == 0 {
            continue;
        }
        let found = with_markers(paths, pid);
        *tries = if found.is_some() { 0 } else { *tries - 1 };
        containers.extend(found.map(|container| RunningContainer { cgroup, ..container }));
    }
    containers
}

fn with_markers(paths: &Paths, pid: u32) -> Option<RunningContainer> {
    let device = paths.run_dir.metadata().ok()?.dev();
    let mounts = mountinfo(pid)?;
    let container = parse(&mounts, &format!("{}:{}", rustix::fs::major(device), rustix::fs::minor(device)));
    // One that still has the host's root is being started, and its hook may not have finished.
    (!container.shares.is_empty() && root_of(&mounts) != root_of(&mountinfo(1)?)).then_some(container)
}

fn mountinfo(pid: u32) -> Option<String> {
    let mut text = Vec::new();
    File::open(format!("/proc/{pid}/mountinfo")).ok()?.take(MOST_MOUNTINFO_BYTES).read_to_end(&mut text).ok()?;
    Some(String::from_utf8_lossy(&text).into())
}

/// The device and the directory that are mounted at `/`.
fn root_of(mountinfo: &str) -> Option<[&str; 2]> {
    mounts(mountinfo).find(|[.., target]| *target == "/").map(|[device, source, _]| [device, source])
}

/// Each with its device, its source on that, and its target.
fn mounts(mountinfo: &str) -> impl Iterator<Item = [&str; 3]> {
    mountinfo.lines().filter_map(|line| line.split(' ').skip(2).take(3).collect::<Vec<_>>().try_into().ok())
}

fn container_of(pid: u32) -> Option<PathBuf> {
    container_cgroup(&cgroup::path_of(pid).ok()?)
}

/// Runtimes name a container's cgroup after its 64-digit ID, and crun adds a level. Deeper levels are the container's own.
fn container_cgroup(path: &Path) -> Option<PathBuf> {
    let outermost = path.ancestors().filter(|ancestor| is_named_after_id(ancestor)).last()?;
    let under_crun = outermost.join("container");
    Some(if path.starts_with(&under_crun) { under_crun } else { outermost.into() })
}

fn is_named_after_id(cgroup: &Path) -> bool {
    let name = cgroup.file_name().unwrap_or_default().as_encoded_bytes();
    name.split(|byte| !byte.is_ascii_hexdigit()).any(|digits| digits.len() == 64)
}

/// `device` is that of our run directory. A pod's own volume at a marker's place is on another.
fn parse(mountinfo: &str, device: &str) -> RunningContainer {
    let mut container = RunningContainer::default();
    for [source_device, source, target] in mounts(mountinfo) {
        if source_device == device && source.trim_end_matches("//deleted").ends_with("/mark") {
            container.shares.extend(share_of_marker(target));
        }
        // The kubelet mounts each container's termination log from there.
        if let [.., "pods", pod_uid, "containers", name, _] = source.split('/').collect::<Vec<_>>()[..] {
            container.pod_uid = pod_uid.into();
            container.name = name.into();
        }
    }
    container
}

/// Only its name counts, since a link in the image can move its directory.
fn share_of_marker(mount_point: &str) -> Option<(String, usize)> {
    let (claim, index) = mount_point.rsplit_once('/')?.1.rsplit_once('.')?;
    Some((claim.into(), index.parse().ok()?))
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
    fn only_our_own_mounts_count_as_markers() {
        let mountinfo = "1 0 0:25 /vramshare/mark /.vramshare/shares/real.1 ro - tmpfs none rw
2 0 8:1 /var/lib/kubelet/pods/p/volumes/x/mark /.vramshare/shares/forged.0 rw - ext4 /dev/sda1 rw
3 0 8:1 /var/lib/kubelet/pods/p/containers/main/f00 /dev/termination-log rw - ext4 /dev/sda1 rw";
        let container = parse(mountinfo, "0:25");
        assert_eq!(container.shares, [("real".into(), 1)]);
        assert_eq!([container.pod_uid, container.name], ["p", "main"]);
    }

    #[test]
    fn no_names_of_a_pods_own_volumes_pass_for_a_marker() {
        let words = ["/mark", "/", ".0", "uid", "0:25", "\\040", "\\012", "//deleted", "pods", "containers", "é", "\r"];
        let mut random = fastrand::Rng::with_seed(1);
        let mut path = || (0..random.usize(..12)).map(|_| random.choice(words).unwrap()).collect::<String>();
        for _ in 0..5000 {
            let line = format!("2 0 8:1 /{} /{} rw - ext4 {} rw", path(), path(), path());
            assert_eq!(parse(&line, "0:25").shares, [], "{line}");
        }
    }
}
