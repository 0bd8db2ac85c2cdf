//! A running test cluster.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, Once};

use kube::config::Kubeconfig;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde_json::Value;
use tokio::runtime::Runtime;
use vramshare_enforce::files::{names_in, optional};

use crate::manifest::{self, CLAIMS, PODS};

pub fn repo() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap()
}

/// `target/debug` or `target/release`, whichever this program was built in.
pub fn programs() -> PathBuf {
    let own = std::env::current_exe().unwrap();
    own.ancestors().find(|path| path.ends_with("debug") || path.ends_with("release")).unwrap().into()
}

/// How a pod's containers are run. Every node serves all of these.
#[derive(Clone, Copy, Debug)]
pub struct Sandbox {
    /// In place of runc.
    pub crun: bool,
    pub user_namespace: bool,
}

impl Sandbox {
    pub const RUNC: Self = Self { crun: false, user_namespace: false };
    pub const CRUN: Self = Self { crun: true, user_namespace: false };
    pub const RUNC_USERNS: Self = Self { crun: false, user_namespace: true };
    pub const CRUN_USERNS: Self = Self { crun: true, user_namespace: true };

    /// The same pod, run in this way.
    pub fn around(self, mut pod: Value) -> Value {
        pod["spec"]["runtimeClassName"] = self.crun.then_some("crun").into();
        pod["spec"]["hostUsers"] = (!self.user_namespace).into();
        pod
    }
}

/// Stopped when dropped. The thread that starts it, and that thread's children, join its network.
pub struct Node {
    name: String,
    env: Vec<(String, String)>,
    root: PathBuf,
    pub runtime: Runtime,
    client: Option<kube::Client>,
}

#[derive(Debug)]
pub struct Outcome {
    pub code: i32,
    /// Standard output, then standard error.
    pub text: String,
}

impl Outcome {
    pub fn of(command: &mut Command, input: &str) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        // A command may end without reading its input.
        let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
        let output = child.wait_with_output().unwrap();
        Self {
            code: output.status.code().unwrap_or(-1),
            text: String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into(),
        }
    }

    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.code, 0, "{}", self.text);
        self.text
    }

    #[track_caller]
    pub fn failure(self) -> String {
        assert_ne!(self.code, 0, "{}", self.text);
        self.text
    }
}

impl Node {
    pub fn up(profile: &str) -> Self {
        Self::up_with(&[profile], &[])
    }

    /// With the CRD but no chart. `service("start", "daemon")` then runs the daemon outside a pod.
    pub fn up_bare(profile: &str) -> Self {
        let node = Self::up_with(&[profile], &[("VRAMSHARE_CHART", "none")]);
        node.sh("kubectl apply -f crds && kubectl wait --for=condition=Established -f crds");
        node
    }

    /// `arguments` and `env` are those of `e2e/cluster up`.
    pub fn up_with(arguments: &[&str], env: &[(&str, &str)]) -> Self {
        static BUILD: Once = Once::new();
        static COUNT: AtomicU32 = AtomicU32::new(0);
        // A start takes both cores, and two at once would starve the tests that are running.
        static STARTING: Mutex<()> = Mutex::new(());
        assert!(rustix::process::geteuid().is_root(), "the test cluster needs root; use `make test`");
        let build = programs().file_name().unwrap().to_str().unwrap().to_owned();
        if std::env::var_os("VRAMSHARE_BUILT").is_none() {
            let mut command = Command::new(repo().join("e2e/build"));
            // Build scripts watch the variables that cargo sets for a test, and would all run again.
            let of_this_test = |name: &String| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
            for name in std::env::vars().map(|(name, _)| name).filter(of_this_test) {
                command.env_remove(name);
            }
            BUILD.call_once(|| drop(Outcome::of(command.env("VRAMSHARE_BUILD", &build), "").success()));
        }

        let name = format!("test-{}-{}", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
        let own = [("VRAMSHARE_CLUSTER", &*name), ("VRAMSHARE_BUILT", "1"), ("VRAMSHARE_BUILD", &build)];
        let env = own.iter().chain(env).map(|&(key, value)| (key.into(), value.into())).collect();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let mut node = Self { name, env, root: PathBuf::new(), runtime, client: None };
        let outcome = STARTING.lock().map(|_turn| Outcome::of(node.cluster("up").args(arguments), ""));
        outcome.unwrap().success();

        let process = Path::new("/proc").join(fs::read_to_string(node.state().join("pid")).unwrap().trim());
        node.root = process.join("root");
        move_into_link_name_space(
            File::open(process.join("ns/net")).unwrap().as_fd(),
            Some(LinkNameSpaceType::Network),
        )
        .unwrap();
        let kubeconfig = Kubeconfig::read_from(node.state().join("kubeconfig")).unwrap();
        node.client = Some(node.runtime.block_on(async {
            let mut config = kube::Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await.unwrap();
            (config.proxy_url, config.default_retry) = (None, false);
            kube::Client::try_from(config).unwrap()
        }));
        node
    }

    /// As [`Self::submit`], with the pod in this sandbox.
    #[track_caller]
    pub fn submit_in(&self, sandbox: Sandbox, name: &str, fields: Value) {
        self.create(CLAIMS, &manifest::claim(name, manifest::devices(fields)));
        self.create(PODS, &sandbox.around(manifest::pod(name, &[name])));
    }

    pub fn client(&self) -> &kube::Client {
        self.client.as_ref().unwrap()
    }

    /// The directory with the cluster's kubeconfig and logs.
    pub fn state(&self) -> PathBuf {
        programs().with_file_name("cluster").join(&self.name)
    }

    /// Where a path on the node is visible here. Say `/run`: the link `/var/run` would lead out of the node.
    pub fn path(&self, path: &str) -> PathBuf {
        self.root.join(path.trim_start_matches('/'))
    }

    /// `e2e/cluster VERB`, run from the repository's root.
    pub fn cluster(&self, verb: &str) -> Command {
        let mut command = Command::new(repo().join("e2e/cluster"));
        command.arg(verb).envs(self.env.iter().cloned()).current_dir(repo());
        command
    }

    /// Runs a shell script on the node.
    pub fn try_sh(&self, script: &str, input: &str) -> Outcome {
        Outcome::of(self.cluster("exec").args(["bash", "-euo", "pipefail", "-c", script]), input)
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.try_sh(script, "").success()
    }

    #[track_caller]
    pub fn service(&self, verb: &str, name: &str) {
        Outcome::of(self.cluster("service").args([verb, name]), "").success();
    }

    /// Upgrades the chart, and waits until only the new daemon is left.
    #[track_caller]
    pub fn upgrade(&self, helm_arguments: &[&str]) {
        self.assert_no_daemon_panicked();
        Outcome::of(self.cluster("install").args(helm_arguments), "").success();
        self.wait_for_rollout();
    }

    #[track_caller]
    pub fn wait_for_rollout(&self) {
        self.sh("kubectl rollout status -n vramshare daemonset/vramshare --timeout=90s");
        let daemons = "/api/v1/namespaces/vramshare/pods?labelSelector=app.kubernetes.io/name%3Dvramshare";
        crate::eventually("the old daemon has gone", || self.list(daemons).len() <= 1);
    }

    /// A pod's log goes with the pod, so this comes before a daemon's pod is removed, and at the end of every test.
    #[track_caller]
    pub fn assert_no_daemon_panicked(&self) {
        assert_eq!(self.daemon_panic(), None);
    }

    fn daemon_panic(&self) -> Option<String> {
        let mut logs = vec![self.state().join("daemon.log")];
        let pods = self.path("/var/log/pods");
        for pod in names_in(&pods).unwrap().iter().filter(|pod| pod.starts_with("vramshare_")) {
            let directory = pods.join(pod).join("vramshare");
            logs.extend(names_in(&directory).unwrap().iter().map(|name| directory.join(name)));
        }
        for log in logs {
            let text = optional(fs::read_to_string(log)).unwrap().unwrap_or_default();
            if let Some(start) = text.find("panicked at") {
                return Some(text[start..].into());
            }
        }
        None
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let script = "tail -n 20 /var/log/pods/vramshare_*/*/*.log \"$(dirname \"$KUBECONFIG\")\"/{daemon,driver,kubelet,containerd}.log 2>/dev/null || true
                timeout 5 kubectl get pods -A; timeout 5 kubectl get events --field-selector type=Warning | tail -n 20";
            eprintln!("{}", self.try_sh(script, "").text);
        }
        let panic = self.daemon_panic();
        let outcome = Outcome::of(&mut self.cluster("down"), "");
        if !std::thread::panicking() {
            assert_eq!(panic, None);
            outcome.success();
        }
    }
}
