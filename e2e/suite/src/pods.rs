//! Pods and claims in the default namespace, and what they leave on the node.

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::path::PathBuf;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde_json::{Value, json};
use vramshare_api::kubelet::dra::Claim;
use vramshare_enforce::files::names_in;

use crate::manifest::{self, CLAIMS, PODS};
use crate::{Node, Outcome, eventually, wait_for};

const PLUGIN_DIRECTORY: &str = "/var/lib/kubelet/plugins/gpu.vramshare.io";

impl Node {
    /// Creates a claim and a pod of this name. `fields` are those of [`manifest::devices`].
    #[track_caller]
    pub fn submit(&self, name: &str, fields: Value) {
        self.create(CLAIMS, &manifest::claim(name, manifest::devices(fields)));
        self.create(PODS, &manifest::pod(name, &[name]));
    }

    #[track_caller]
    pub fn run(&self, name: &str, fields: Value) {
        self.submit(name, fields);
        self.wait_until_running(name);
    }

    /// Creates a claim and allocates it in the scheduler's place, which before 1.35 mishandles several shared GPUs.
    pub async fn allocate(&self, name: &str, devices: Value, results: Value) -> Claim {
        let mut claim = self.request("POST", CLAIMS, &manifest::claim(name, devices)).await.unwrap();
        let mut config = claim["spec"]["devices"]["config"].clone();
        config.as_array_mut().into_iter().flatten().for_each(|entry| entry["source"] = "FromClaim".into());
        claim["status"] = json!({"allocation": {"devices": {"results": results, "config": config}}});
        self.request("PUT", &format!("{CLAIMS}/{name}/status"), &claim).await.unwrap();
        Claim { namespace: "default".into(), name: name.into(), uid: claim["metadata"]["uid"].as_str().unwrap().into() }
    }

    /// An allocated claim with a limit of `memory` on one GPU.
    pub fn allocate_share(&self, name: &str, gpu: &str, memory: &str) -> Claim {
        let devices = manifest::devices(json!({"limit": memory, "capacity": memory}));
        self.runtime.block_on(self.allocate(name, devices, json!([manifest::share("gpu", gpu, memory)])))
    }

    pub fn pod(&self, name: &str) -> Value {
        self.get(&format!("{PODS}/{name}"))
    }

    /// `target` is `pod` or `pod/container`, here and wherever a container is named.
    pub fn container_status(&self, target: &str) -> Value {
        let (pod, container) = target.split_once('/').unwrap_or((target, "main"));
        let status = &self.pod(pod)["status"];
        let all =
            ["containerStatuses", "initContainerStatuses"].iter().filter_map(|list| status[list].as_array()).flatten();
        all.into_iter().find(|status| status["name"] == container).cloned().unwrap_or_default()
    }

    pub fn is_running(&self, target: &str) -> bool {
        self.container_status(target)["state"]["running"].is_object()
    }

    #[track_caller]
    pub fn wait_until_running(&self, target: &str) {
        eventually(&format!("{target} runs"), || self.is_running(target));
    }

    /// Where the container's cgroup is visible here, if it is running.
    pub fn cgroup(&self, target: &str) -> Option<PathBuf> {
        self.cgroup_of(&self.container_status(target))
    }

    pub(crate) fn cgroup_of(&self, container_status: &Value) -> Option<PathBuf> {
        let id = container_status["containerID"].as_str()?.strip_prefix("containerd://")?;
        Some(self.path(&format!("/sys/fs/cgroup/services/containerd/{id}"))).filter(|path| path.exists())
    }

    /// Kills a container, and waits until its successor runs.
    #[track_caller]
    pub fn restart(&self, target: &str) {
        let old = wait_for("the container runs", || self.cgroup(target));
        fs::write(old.join("cgroup.kill"), "1").unwrap();
        eventually(&format!("{target} has restarted"), || {
            self.cgroup(target).is_some_and(|new| new != old) && self.is_running(target)
        });
    }

    /// Runs a shell script in a container.
    pub fn exec(&self, target: &str, script: &str) -> Outcome {
        let (pod, container) = target.split_once('/').unwrap_or((target, "main"));
        Outcome::of(self.cluster("exec").args(["kubectl", "exec", pod, "-c", container, "--", "sh", "-c", script]), "")
    }

    /// Deletes a pod and the claim of its name, and waits until both have gone.
    #[track_caller]
    pub fn end(&self, name: &str) {
        let paths = [PODS, CLAIMS].map(|collection| format!("{collection}/{name}"));
        paths.iter().for_each(|path| drop(self.call("DELETE", path, &Value::Null)));
        eventually(&format!("{name} has gone"), || paths.iter().all(|path| self.get(path).is_null()));
    }

    pub fn uid(&self, claim: &str) -> String {
        self.get(&format!("{CLAIMS}/{claim}"))["metadata"]["uid"].as_str().unwrap().into()
    }

    pub fn cdi_file(&self, uid: &str) -> PathBuf {
        self.path(&format!("/run/cdi/gpu.vramshare.io-claim_{uid}.json"))
    }

    pub fn plugin_file(&self, name: &str) -> PathBuf {
        self.path(PLUGIN_DIRECTORY).join(name)
    }

    pub fn record_file(&self, uid: &str) -> PathBuf {
        self.plugin_file(&format!("claims/{uid}.json"))
    }

    /// Every file on the node that belongs to a claim or a container.
    pub fn traces(&self) -> Vec<String> {
        let directories = ["claims", "damaged", "shares"].map(|name| self.plugin_file(name));
        let mut traces: Vec<String> =
            directories.iter().chain([&self.path("/run/cdi")]).flat_map(|it| names_in(it).unwrap()).collect();
        traces.retain(|name| name != "gpu.vramshare.io-driver.json");
        for gpu in names_in(&self.path("/run/vramshare/gpus")).unwrap() {
            let holders = fs::read_to_string(self.path(&format!("/run/vramshare/gpus/{gpu}/holders.v1.json")));
            traces.extend(holders.ok().filter(|holders| holders.contains("cgroup")));
        }
        traces
    }

    /// Deletes all pods and claims, and checks that nothing of them stays on the node.
    #[track_caller]
    pub fn end_all(&self) {
        for collection in [PODS, CLAIMS] {
            self.call("DELETE", collection, &Value::Null).unwrap();
        }
        eventually("all pods have gone", || self.list(PODS).is_empty());
        eventually("nothing is left on the node", || self.traces().is_empty());
    }

    /// The body of one of the daemon's HTTP pages, or a line that says why there is none. It needs no API server.
    pub fn daemon_page(&self, page: &str) -> String {
        let fetch = |mut stream: TcpStream| {
            stream.write_all(format!("GET {page} HTTP/1.0\r\n\r\n").as_bytes())?;
            io::read_to_string(stream)
        };
        match self.connect_to_daemon().and_then(fetch) {
            Ok(response) => response.split_once("\r\n\r\n").map_or("the answer is cut short", |(_, body)| body).into(),
            Err(error) => format!("the daemon does not answer: {error}"),
        }
    }

    /// Over its loopback, as a port-forward does. A daemon outside a pod comes first, and then the oldest.
    fn connect_to_daemon(&self) -> io::Result<TcpStream> {
        let connect = || TcpStream::connect(("127.0.0.1", 9410));
        let connect_inside = |process: &PathBuf| {
            let network = File::open(process.join("ns/net"))?;
            let enter = || Ok(move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network))?);
            std::thread::scope(|scope| scope.spawn(|| enter().and_then(|()| connect())).join().unwrap())
        };
        connect().or_else(|error| self.daemon_processes().iter().find_map(|it| connect_inside(it).ok()).ok_or(error))
    }

    /// The directories in `/proc` of the daemons' processes, oldest first.
    pub fn daemon_processes(&self) -> Vec<PathBuf> {
        let all = self.path("/proc");
        let mut ids: Vec<u32> = names_in(&all).unwrap().iter().filter_map(|name| name.parse().ok()).collect();
        ids.sort_unstable();
        let is_daemon = |process: &PathBuf| {
            fs::read_to_string(process.join("cmdline")).is_ok_and(|line| {
                line.split_once('\0')
                    .is_some_and(|(program, rest)| program.ends_with("vramshare") && rest.starts_with("run\0"))
            })
        };
        ids.iter().map(|id| all.join(id.to_string())).filter(is_daemon).collect()
    }
}
