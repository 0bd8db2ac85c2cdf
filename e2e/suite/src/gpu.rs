//! The simulated driver's side of things, which owes nothing to the daemon's own account.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Stdio};

use serde::de::DeserializeOwned;
use serde_json::Value;
use sim_driver::{Call, Client, Code, Limits, Machine, SOCKET_NAME};
use vramshare_api::Mib;

use crate::{Node, eventually};

impl Node {
    pub fn driver<T: DeserializeOwned>(&self, call: &Call) -> Result<T, Code> {
        Client::connect(&self.path("/run/nvidia/driver").join(SOCKET_NAME)).unwrap().call(call)
    }

    pub fn machine(&self) -> Machine {
        self.driver(&Call::Inspect).unwrap()
    }

    pub fn gpu(&self, index: usize) -> String {
        self.machine().gpus[index].uuid.clone()
    }

    /// Changes the simulated machine, waiting where the driver refuses because it is in use.
    #[track_caller]
    pub fn configure(&self, change: impl FnOnce(&mut Machine)) {
        let mut machine = self.machine();
        change(&mut machine);
        eventually("the driver accepts the change", || {
            self.driver::<()>(&Call::Configure { machine: machine.clone() }).is_ok()
        });
    }

    /// A cgroup that is visible here, as the driver knows it.
    pub fn cgroup_for_driver(&self, cgroup: &Path) -> PathBuf {
        Path::new("/").join(cgroup.strip_prefix(self.path("/")).unwrap())
    }

    /// `soft/hard`, such as `8Gi/12Gi` or `8Gi/none`, or `unset` where nothing limits the cgroup. `gone` once that has.
    pub fn cgroup_limits(&self, cgroup: &Path, gpu: usize) -> String {
        match self.driver(&Call::GetLimits { gpu: self.gpu(gpu), cgroup: self.cgroup_for_driver(cgroup) }) {
            Ok(Limits { soft: 0, hard: u64::MAX, .. }) | Err(Code::NotSupported) => "unset".into(),
            Ok(Limits { soft, hard: u64::MAX, .. }) => format!("{}/none", Mib::ceil(soft)),
            Ok(Limits { soft, hard, .. }) => format!("{}/{}", Mib::ceil(soft), Mib::ceil(hard)),
            Err(Code::OperatingSystem) => "gone".into(),
            Err(code) => panic!("the driver answers {code:?}"),
        }
    }

    /// A figure of the first GPU in the daemon's `/usage`, such as `/containers/0/ceiling`.
    #[track_caller]
    pub fn wait_for_usage(&self, pointer: &str, amount: &str) {
        eventually(&format!("{pointer} is {amount}"), || {
            let usage: Value = self.daemon_page("/usage").parse().unwrap_or_default();
            usage["gpus"][0].pointer(pointer).is_some_and(|found| found == amount)
        });
    }

    /// A running container's cgroup limits on the first GPU.
    #[track_caller]
    pub fn limits(&self, target: &str) -> String {
        self.cgroup_limits(&self.cgroup(target).expect("the container runs"), 0)
    }

    #[track_caller]
    pub fn wait_for_limits(&self, target: &str, limits: &str) {
        let has_limits = || self.cgroup(target).is_some_and(|cgroup| self.cgroup_limits(&cgroup, 0) == limits);
        eventually(&format!("{target} has the limits {limits}"), has_limits);
    }

    /// Whether `gpu-alloc` with these arguments is granted its memory in a container.
    #[track_caller]
    pub fn allocates(&self, target: &str, arguments: &str) -> bool {
        let outcome = self.exec(target, &format!("gpu-alloc {arguments}"));
        assert!(outcome.text.contains(if outcome.code == 0 { "granted" } else { "out of memory" }), "{outcome:?}");
        outcome.code == 0
    }

    /// Starts `gpu-alloc --serve` in a pod, with any further flags.
    pub fn workload(&self, pod: &str, flags: &[&str]) -> Workload {
        let mut command = self.cluster("exec");
        command.args(["kubectl", "exec", "-i", pod, "-c", "main", "--", "gpu-alloc", "--serve"]).args(flags);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        Workload { answers: BufReader::new(child.stdout.take().unwrap()), child }
    }
}

/// A process in a container that holds GPU memory until it is dropped.
pub struct Workload {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Workload {
    /// The answer to `alloc SIZE`, `free` or `info`. It is empty if the container has been stopped.
    pub fn ask(&mut self, line: &str) -> String {
        self.send(line);
        self.answer()
    }

    /// The two halves of `ask`, for a request that stalls.
    pub fn send(&self, line: &str) {
        let _ = writeln!(self.child.stdin.as_ref().unwrap(), "{line}");
    }

    pub fn answer(&mut self) -> String {
        let mut answer = String::new();
        let _ = self.answers.read_line(&mut answer);
        answer.trim().into()
    }

    #[track_caller]
    pub fn holding(mut self, size: &str) -> Self {
        assert_eq!(self.ask(&format!("alloc {size}")), "granted");
        self
    }
}

impl Drop for Workload {
    fn drop(&mut self) {
        // Waiting closes its input, on which it ends.
        let _ = self.child.wait();
    }
}
