//! The hook as a process, and containers for the watchdog to watch.

use std::fs;
use std::time::Duration;

use e2e::manifest::{self, config, request, share};
use e2e::{Node, programs};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use vramshare_api::kubelet::dra::Claim;

use crate::container::{self, BUNDLE, CGROUPS, Container};
use crate::median;
use crate::report::Report;

/// A container that starts again and again, and the hook that is timed in each start.
#[derive(Serialize, Deserialize)]
struct Restarts {
    command: String,
    spec: Value,
    count: usize,
    pause: Duration,
}

pub fn measure(report: &mut Report, node: &Node, peer_hook: Option<&str>) {
    container::make_bundle(node);
    let time = |command: &str| {
        let pause = Duration::from_millis(100);
        median(time_all(node, &[Restarts { command: command.into(), spec: Value::Null, count: 61, pause }]))
    };
    report.add("Floor: running /bin/true", "ms", time("/bin/true"));
    for gpus in [1, 8] {
        let claim = borrower(node, &format!("hook-{gpus}"), gpus, json!({"request": "4Gi", "limit": "8Gi"}));
        // The peer's hook runs once for each GPU.
        let peer = peer_hook.map(|command| time(command) * gpus as f64);
        report.add(format!("Hook process, {gpus} GPU(s), p50"), "ms", time(&command(node, &claim))).beats(peer, 2.0);
        end(node, &claim);
    }
}

/// All of a GPU's 48 shares borrow without a limit, and each restarts once a second.
pub fn measure_among_restarts(report: &mut Report) {
    for (profile, mode) in [("h100", "cgroup"), ("h100-r580", "interposer")] {
        let node = Node::up_bare(profile);
        ["kubelet", "containerd", "scheduler", "controllers"].iter().for_each(|service| node.service("stop", service));
        node.service("start", "daemon");
        container::make_bundle(&node);
        let claims: Vec<Claim> =
            (0..48).map(|index| borrower(&node, &format!("borrower-{index}"), 1, json!({"request": "1Gi"}))).collect();
        let restarts = |claims: &[Claim]| -> Vec<Restarts> {
            let pause = Duration::from_secs(1);
            claims
                .iter()
                .map(|it| Restarts { command: command(&node, it), spec: spec(&node, it), count: 20, pause })
                .collect()
        };
        report.add(format!("Hook alone, {mode}, p50"), "ms", median(time_all(&node, &restarts(&claims[..1]))));
        let mut times = time_all(&node, &restarts(&claims));
        times.sort_by(f64::total_cmp);
        let case = format!("Hook beside 47 restarting borrowers, {mode}");
        report.add(format!("{case}, p50"), "ms", times[times.len() / 2]);
        report.add(format!("{case}, p99"), "ms", times[times.len() * 99 / 100]).under(50.0);
    }
}

/// A prepared claim with a request for each of the first `gpus` GPUs.
fn borrower(node: &Node, name: &str, gpus: usize, fields: Value) -> Claim {
    let memory = fields["request"].as_str().unwrap().to_owned();
    let names = || (0..gpus).map(|index| (index, format!("gpu-{index}")));
    let requests: Value = names().map(|(_, name)| request(&name)).collect();
    let results: Value = names().map(|(index, name)| share(&name, &node.gpu(index), &memory)).collect();
    let devices = json!({"requests": requests, "config": [config(fields, &[])]});
    let claim = node.runtime.block_on(node.allocate(name, devices, results));
    node.prepare(&claim).unwrap();
    claim
}

fn end(node: &Node, claim: &Claim) {
    node.unprepare(claim).unwrap();
    node.call("DELETE", &format!("{}/{}", manifest::CLAIMS, claim.name), &Value::Null).unwrap();
}

fn spec(node: &Node, claim: &Claim) -> Value {
    fs::read_to_string(node.cdi_file(&claim.uid)).unwrap().parse().unwrap()
}

/// The hook's path and arguments, for a container that has all of a claim's requests.
fn command(node: &Node, claim: &Claim) -> String {
    let spec = spec(node, claim);
    let hook = &spec["containerEdits"]["hooks"][0];
    let words = [&hook["path"]].into_iter().chain(&hook["args"].as_array().unwrap()[1..]);
    words.map(|word| word.as_str().unwrap()).filter(|word| *word != "--only-mounted").collect::<Vec<_>>().join(" ")
}

fn time_all(node: &Node, all: &[Restarts]) -> Vec<f64> {
    let program = format!("{} --time-hook", programs().join("bench").display());
    serde_json::from_str(&node.try_sh(&program, &json!(all).to_string()).success()).unwrap()
}

/// The other end of [`time_all`]. The containers' starts are spread evenly over a pause.
pub fn time_here() {
    let all: Vec<Restarts> = serde_json::from_reader(std::io::stdin()).unwrap();
    let restart = |index: usize, Restarts { command, spec, count, pause }: &Restarts| {
        std::thread::sleep(*pause * index as u32 / all.len() as u32);
        let start = |_| {
            let container = Container::new(spec);
            // Its own start is over by then.
            std::thread::sleep(Duration::from_millis(20));
            let time = container.time_hook(&command.split(' ').collect::<Vec<_>>());
            std::thread::sleep(*pause);
            time
        };
        (0..*count).map(start).collect::<Vec<f64>>()
    };
    let times: Vec<f64> = std::thread::scope(|scope| {
        let threads: Vec<_> =
            all.iter().enumerate().map(|(index, it)| scope.spawn(move || restart(index, it))).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    println!("{}", json!(times));
}

/// One for each claim, registered by its hook and holding memory.
pub fn start_containers(node: &Node, claims: &[Claim]) {
    let start = |claim: &Claim| {
        let (hook, cgroup) = (command(node, claim), format!("{CGROUPS}/{}", claim.uid));
        let gpu = &hook[hook.find("GPU-").unwrap()..][..40];
        format!(
            r#"mkdir -p {cgroup}
            (echo $BASHPID >{cgroup}/cgroup.procs; echo "{{\"pid\": $BASHPID, \"bundle\": \"{BUNDLE}\", \"annotations\":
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
    node.sh(&format!("echo 1 >{CGROUPS}/cgroup.kill; sleep 2; rmdir {CGROUPS}/*/"));
}
