//! What a hook needs of a container, without a runtime's own cost: a process with a cgroup, mounts and a bundle.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use e2e::{Node, programs};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_bind, mount_change};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use serde_json::{Value, json};

use crate::milliseconds;

pub const CGROUPS: &str = "/sys/fs/cgroup/containers";
pub const BUNDLE: &str = "/run/bundle";

/// With the workload's image, and as many mounts as the toolkit adds.
pub fn make_bundle(node: &Node) {
    let mounts: Value = (0..100)
        .map(|index| format!("/usr/lib/x86_64-linux-gnu/libnvidia-{index}.so.615.71.09"))
        .map(|path| json!({"destination": path, "source": path, "options": ["ro", "nosuid", "nodev", "rbind"]}))
        .collect();
    let process = json!({"args": ["gpu-alloc"], "env": ["PATH=/bin"], "cwd": "/", "user": {"uid": 1000, "gid": 1000}});
    let script = format!(
        "mkdir -p {BUNDLE}/rootfs/.vramshare; cd {BUNDLE}; cat >config.json
        tar -xOf {}/images/vramshare-workload.tar layer.tar | tar -xC rootfs",
        programs().display()
    );
    let config = json!({"root": {"path": "rootfs"}, "process": process, "mounts": mounts});
    node.try_sh(&script, &config.to_string()).success();
}

/// On the node. It ends when dropped.
pub struct Container {
    process: Child,
    cgroup: PathBuf,
}

impl Container {
    /// With the mounts of a claim's CDI spec.
    pub fn new(spec: &Value) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let edits = [&spec["containerEdits"], &spec["devices"][0]["containerEdits"]];
        let mounts: Vec<Value> =
            edits.iter().filter_map(|edits| edits["mounts"].as_array().cloned()).flatten().collect();
        let mut sleep = Command::new("sleep");
        // SAFETY: glibc's allocator works in the child of a `fork`, and nothing else there takes a lock.
        let process = unsafe { sleep.arg("60").pre_exec(move || make_mounts(&mounts)) }.spawn().unwrap();
        let cgroup =
            Path::new(CGROUPS).join(format!("{}-{}", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed)));
        fs::create_dir_all(&cgroup).unwrap();
        fs::write(cgroup.join("cgroup.procs"), process.id().to_string()).unwrap();
        Self { process, cgroup }
    }

    /// In milliseconds.
    pub fn time_hook(&self, command: &[&str]) -> f64 {
        let state = format!("{BUNDLE}/state-{}.json", self.process.id());
        fs::write(&state, json!({"pid": self.process.id(), "bundle": BUNDLE}).to_string()).unwrap();
        let mut hook = Command::new(command[0]);
        hook.args(&command[1..]).env_clear().stdin(File::open(&state).unwrap()).stdout(Stdio::null());
        fs::remove_file(state).unwrap();
        milliseconds(|| assert!(hook.status().unwrap().success()))
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
        fs::remove_dir(&self.cgroup).unwrap();
    }
}

fn make_mounts(mounts: &[Value]) -> std::io::Result<()> {
    // SAFETY: the process has one thread.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?;
    mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    for entry in mounts {
        let source = Path::new(entry["hostPath"].as_str().unwrap());
        let target = format!("{BUNDLE}/rootfs{}", entry["containerPath"].as_str().unwrap());
        if entry["type"] == "tmpfs" {
            fs::create_dir_all(&target)?;
            mount("tmpfs", &target, "tmpfs", MountFlags::empty(), c"mode=755")?;
        } else if source.is_file() {
            File::create(&target)?;
            mount_bind(source, &target)?;
        }
    }
    Ok(())
}
