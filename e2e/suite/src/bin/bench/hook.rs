//! The hook as a process, and containers for the watchdog to watch. A container here is a process in a cgroup.

use std::fs;
use std::process::{Command, Stdio};
use std::time::Duration;

use e2e::manifest::{self, config, request, share};
use e2e::{Node, programs};
use serde_json::{Value, json};
use vramshare_api::kubelet::dra::Claim;

use crate::report::Report;
use crate::{median, milliseconds};

const CONTAINERS: &str = "/sys/fs/cgroup/containers";

pub fn measure(report: &mut Report, node: &Node, peer_hook: Option<&str>) {
    let time = |command: &str| -> f64 {
        node.try_sh(&format!("{} --time-hook", programs().join("bench").display()), command)
            .success()
            .trim()
            .parse()
            .unwrap()
    };
    report.add("Floor: running /bin/true", "ms", time("/bin/true"));
    for gpus in [1, 8] {
        let mut devices =
            json!({"requests": [request("gpu")], "config": [config(json!({"request": "4Gi", "limit": "8Gi"}), &[])]});
        devices["requests"][0]["exactly"]["count"] = gpus.into();
        let results: Value = (0..gpus).map(|index| share("gpu", &node.gpu(index), "4Gi")).collect();
        let claim = node.runtime.block_on(node.allocate(&format!("hook-{gpus}"), devices, results));
        node.prepare(&claim).unwrap();
        // The peer's hook runs once for each GPU.
        let peer = peer_hook.map(|command| time(command) * gpus as f64);
        report.add(format!("Hook process, {gpus} GPU(s), p50"), "ms", time(&command(node, &claim))).beats(peer, 2.0);
        node.unprepare(&claim).unwrap();
        node.call("DELETE", &format!("{}/{}", manifest::CLAIMS, claim.name), &Value::Null).unwrap();
    }
}

/// The hook's path and arguments in a claim's CDI file.
fn command(node: &Node, claim: &Claim) -> String {
    let spec: Value = fs::read_to_string(node.cdi_file(&claim.uid)).unwrap().parse().unwrap();
    let hook = &spec["containerEdits"]["hooks"][0];
    let words = [&hook["path"]].into_iter().chain(&hook["args"].as_array().unwrap()[1..]);
    words.map(|word| word.as_str().unwrap()).collect::<Vec<_>>().join(" ")
}

/// Each run is for a new container, whose predecessor has ended.
pub fn time_here() {
    let line = std::io::read_to_string(std::io::stdin()).unwrap();
    let words: Vec<&str> = line.split(' ').collect();
    let times = (0..61).map(|run| {
        let mut container = Command::new("sleep").arg("60").spawn().unwrap();
        let cgroup = format!("{CONTAINERS}/{}-{run}", std::process::id());
        fs::create_dir_all(&cgroup).unwrap();
        fs::write(format!("{cgroup}/cgroup.procs"), container.id().to_string()).unwrap();
        fs::write("/run/state.json", json!({"pid": container.id(), "bundle": "/run"}).to_string()).unwrap();
        let mut hook = Command::new(words[0]);
        hook.args(&words[1..]).env_clear().stdin(fs::File::open("/run/state.json").unwrap()).stdout(Stdio::null());
        std::thread::sleep(Duration::from_millis(100));
        let time = milliseconds(|| assert!(hook.status().unwrap().success()));
        container.kill().and_then(|()| container.wait()).unwrap();
        fs::remove_dir(cgroup).unwrap();
        time
    });
    println!("{}", median(times));
}

/// One for each claim, registered by its hook and holding memory.
pub fn start_containers(node: &Node, claims: &[Claim]) {
    let start = |claim: &Claim| {
        let (hook, cgroup) = (command(node, claim), format!("{CONTAINERS}/{}", claim.uid));
        let gpu = &hook[hook.find("GPU-").unwrap()..][..40];
        format!(
            r#"mkdir -p {cgroup}
            (echo $BASHPID >{cgroup}/cgroup.procs; echo "{{\"pid\": $BASHPID, \"bundle\": \"/run\", \"annotations\":
                {{\"io.kubernetes.cri.sandbox-name\": \"{}\"}}}}" >/run/state.json; {hook} </run/state.json
                setsid -f gpu-alloc 100Mi --hold --gpu {gpu} >/dev/null 2>&1 </dev/null)
            "#,
            claim.name
        )
    };
    let script: String = claims.iter().map(start).collect();
    node.try_sh("bash -e", &script).success();
}

pub fn end_containers(node: &Node) {
    node.sh(&format!("echo 1 >{CONTAINERS}/cgroup.kill; sleep 2; rmdir {CONTAINERS}/*/"));
}
