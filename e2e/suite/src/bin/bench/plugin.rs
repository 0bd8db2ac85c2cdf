//! A DRA plugin as the kubelet meets it. The kubelet and containerd are stopped, so that only the plugin is measured.

use std::fs;
use std::time::{Duration, SystemTime};

use e2e::manifest::{self, CLAIMS};
use e2e::{Node, Plugin, wait_for};
use futures::future::join_all;
use serde_json::{Value, json};
use vramshare_api::DRIVER;
use vramshare_api::kubelet::dra::Claim;
use vramshare_enforce::files::{self, Durability};

use crate::report::Report;
use crate::{hook, median, median_time, milliseconds, until};

const CGROUP: &str = "/sys/fs/cgroup/subject";
const BURST: usize = 64;

pub struct Subject {
    pub command: String,
    /// `None` for ours, whose name changes with each start.
    pub socket: Option<String>,
    pub driver: String,
}

struct Running<'a> {
    node: &'a Node,
    subject: &'a Subject,
    plugin: Plugin,
    devices: Vec<String>,
    /// Allocated claims that are prepared and unprepared again and again.
    probes: Vec<Claim>,
    in_place: Vec<Claim>,
    start_up: f64,
}

/// Prepare and unprepare, p50.
type Latency = (f64, f64);

struct Figures {
    start_up: f64,
    binary: f64,
    idle_memory: f64,
    empty: Latency,
    burst: (f64, usize),
    loaded: Latency,
    loaded_burst: (f64, usize),
    loaded_memory: f64,
}

pub fn measure(report: &mut Report, peer: Option<&Subject>, peer_hook: Option<&str>) {
    let node = Node::up_bare("h100x8");
    let spec = json!({"maxSharesPerGpu": 1024, "minRequest": "64Mi"});
    node.apply(&json!({"apiVersion": "vramshare.io/v1alpha1", "kind": "GpuSharingPolicy", "metadata": {"name": "default"}, "spec": spec}));
    ["kubelet", "containerd", "scheduler", "controllers"].iter().for_each(|service| node.service("stop", service));
    let peer = peer.map(|peer| Running::start(&node, peer).common_cases(|_| ()));

    let subject = Subject {
        command: "vramshare run --node-name gpu-node --driver-root /run/nvidia/driver --driver-spec /run/nvidia/driver/cdi.json".into(),
        socket: None,
        driver: DRIVER.into(),
    };
    let mut running = Running::start(&node, &subject);
    report.add("CPU, idle", "%", cpu_percent(&node)).under(0.1);
    hook::measure(report, &node, peer_hook);
    let mut floor = 0.0;
    let ours = running.common_cases(|running| floor = running.floor(report));
    let theirs = |figure: fn(&Figures) -> f64| peer.as_ref().map(figure);

    report.add("Prepare, back to back, p50", "ms", ours.empty.0).beats(theirs(|it| it.empty.0), 2.0).within(
        1.3,
        "the floor",
        floor,
    );
    report.add("Unprepare, p50", "ms", ours.empty.1).beats(theirs(|it| it.empty.1), 3.0);
    report.add("Prepare with 256 in place, p50", "ms", ours.loaded.0).beats(theirs(|it| it.loaded.0), 100.0).within(
        1.2,
        "empty",
        ours.empty.0,
    );
    report.add("64 prepares at once", "ms", ours.burst.0).beats(theirs(|it| it.burst.0), 50.0);
    report
        .add("64 prepares at once with 256 in place", "ms", ours.loaded_burst.0)
        .beats(theirs(|it| it.loaded_burst.0), 50.0);
    let failures = |it: &Figures| (it.burst.1 + it.loaded_burst.1) as f64;
    report.add("Failures among those", "", failures(&ours)).under(1.0);
    if let Some(peer) = &peer {
        report.add("The peer's failures among those", "", failures(peer));
    }
    report.add("Start to published slice", "ms", ours.start_up).beats(theirs(|it| it.start_up), 10.0);
    report.add("Resident memory, idle", "MiB", ours.idle_memory).beats(theirs(|it| it.idle_memory), 3.0);
    report
        .add("Resident memory, peak with 256 claims", "MiB", ours.loaded_memory)
        .beats(theirs(|it| it.loaded_memory), 3.0);
    report.add("Daemon binary", "MB", ours.binary).beats(theirs(|it| it.binary), 4.0);

    for (from, to) in [(0, 26), (26, 256)] {
        hook::start_containers(&node, &running.in_place[from..to]);
        report.add(format!("CPU with {to} watched containers"), "%", cpu_percent(&node)).under(1.0);
        let scrape =
            || assert_eq!(node.daemon_page("/metrics").matches("\nvramshare_container_used_bytes").count(), to);
        report.add(format!("Metrics scrape with {to} containers, p50"), "ms", median_time(30, scrape));
    }
    report.add("Prepare beside 256 running containers, p50", "ms", running.latency().0);
    hook::end_containers(&node);
    running.fill_to(2560);
    report.add("Prepare with 2,560 in place, p50", "ms", running.latency().0).within(1.2, "empty", ours.empty.0);
}

/// Of one core, over 20 seconds.
fn cpu_percent(node: &Node) -> f64 {
    let used = || {
        let stat = fs::read_to_string(node.path(CGROUP).join("cpu.stat")).unwrap();
        stat.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap()
    };
    std::thread::sleep(Duration::from_secs(5));
    let before = used();
    std::thread::sleep(Duration::from_secs(20));
    (used() - before) / 20e6 * 100.0
}

impl<'a> Running<'a> {
    fn start(node: &'a Node, subject: &'a Subject) -> Self {
        let slices = format!("/apis/resource.k8s.io/v1/resourceslices?fieldSelector=spec.driver%3D{}", subject.driver);
        let launch = format!(
            "echo $$ >{CGROUP}/cgroup.procs; sleep 0.3; echo $EPOCHREALTIME >/run/started; exec {}",
            subject.command
        );
        let start_up = median((0..5).map(|_| {
            stop(node);
            node.call("DELETE", &slices, &Value::Null).unwrap();
            node.try_sh(r#"setsid -f bash -c "$(cat)" >"$(dirname "$KUBECONFIG")/daemon.log" 2>&1"#, &launch).success();
            until(|| !node.list(&slices).is_empty());
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
            (now - fs::read_to_string(node.path("/run/started")).unwrap().trim().parse::<f64>().unwrap()) * 1000.0
        }));
        let devices = node.list(&slices)[0]["spec"]["devices"].as_array().unwrap().clone();
        let devices = devices.iter().map(|device| device["name"].as_str().unwrap().into()).collect();
        let plugin = match &subject.socket {
            Some(socket) => wait_for("the peer listens", || node.runtime.block_on(Plugin::connect(&node.path(socket)))),
            None => node.plugin(),
        };
        let mut running = Self { node, subject, plugin, devices, probes: Vec::new(), in_place: Vec::new(), start_up };
        running.probes = running.allocate("probe", 0..BURST);
        running
    }

    /// Leaves 256 claims in place. `beside_latency` runs right after the empty node has been timed.
    fn common_cases(&mut self, beside_latency: impl FnOnce(&Self)) -> Figures {
        let (idle_memory, empty) = (self.memory("VmRSS"), self.latency());
        beside_latency(self);
        let burst = self.burst();
        self.fill_to(256);
        let (loaded, loaded_burst) = (self.latency(), self.burst());
        let binary = self.of_process("stat -Lc %s /proc/$pid/exe") / 1e6;
        Figures {
            start_up: self.start_up,
            binary,
            idle_memory,
            empty,
            burst,
            loaded,
            loaded_burst,
            loaded_memory: self.memory("VmHWM"),
        }
    }

    fn allocate(&self, prefix: &str, numbers: std::ops::Range<usize>) -> Vec<Claim> {
        let allocate = |number: usize| {
            let mut result = manifest::share("gpu", &self.devices[number % self.devices.len()], "128Mi");
            result["driver"] = self.subject.driver.clone().into();
            // Ours gets the fuller job: parameters to parse, and a hook to write.
            let fields = if self.subject.driver == DRIVER {
                json!({"capacity": "128Mi", "limit": "128Mi"})
            } else {
                json!({"capacity": "128Mi"})
            };
            let name = format!("{prefix}-{number}.{}", self.subject.driver);
            self.node.runtime.block_on(self.node.allocate(&name, manifest::devices(fields), json!([result])))
        };
        numbers.map(allocate).collect()
    }

    fn fill_to(&mut self, count: usize) {
        for claim in self.allocate("held", self.in_place.len()..count) {
            self.node.runtime.block_on(self.plugin.prepare(&claim)).unwrap();
            self.in_place.push(claim);
        }
        // Work that a plugin does after answering is over when the API server's objects stand still.
        let version = || {
            self.node.get(&format!("{CLAIMS}?limit=1"))["metadata"]["resourceVersion"]
                .as_str()
                .unwrap()
                .parse::<u64>()
                .unwrap()
        };
        until(|| {
            let before = version();
            std::thread::sleep(Duration::from_secs(2));
            version() - before < 5
        });
    }

    /// Up to 3,000 pairs of calls, for at most ten seconds.
    fn latency(&self) -> Latency {
        let start = std::time::Instant::now();
        let probes = self.probes.iter().cycle().take(3000).take_while(|_| start.elapsed() < Duration::from_secs(10));
        let pair = |claim| {
            let prepare = milliseconds(|| self.node.runtime.block_on(self.plugin.prepare(claim)).unwrap());
            (prepare, milliseconds(|| self.node.runtime.block_on(self.plugin.unprepare(claim)).unwrap()))
        };
        let (prepares, unprepares): (Vec<_>, Vec<_>) = probes.map(pair).unzip();
        (median(prepares), median(unprepares))
    }

    /// The time until the last call returns, and how many failed.
    fn burst(&self) -> (f64, usize) {
        let mut answers = Vec::new();
        let time = milliseconds(|| {
            answers = self.node.runtime.block_on(join_all(self.probes.iter().map(|it| self.plugin.prepare(it))))
        });
        self.probes.iter().for_each(|claim| self.node.runtime.block_on(self.plugin.unprepare(claim)).unwrap());
        (time, answers.iter().filter(|answer| answer.is_err()).count())
    }

    /// The four steps take turns as they do in a prepare, and the files are new each time as they are there.
    fn floor(&self, report: &mut Report) -> f64 {
        let (node, claim) = (self.node, format!("{CLAIMS}/{}", self.probes[0].name));
        let (record, spec) = (node.plugin_file("floor"), node.path("/run/floor"));
        let round = |_| {
            let times = [
                milliseconds(|| assert!(node.get(&claim).is_object())),
                milliseconds(|| node.runtime.block_on(self.plugin.ping())),
                milliseconds(|| files::replace(&record, &[b' '; 500], 0o600, Durability::OnDisk).unwrap()),
                milliseconds(|| files::replace(&spec, &[b' '; 2000], 0o600, Durability::UntilReboot).unwrap()),
            ];
            [&record, &spec].iter().for_each(|file| files::remove(file).unwrap());
            times
        };
        let rounds: Vec<[f64; 4]> = (0..3000).map(round).collect();
        let steps = ["GET of a claim", "empty gRPC call", "synced write", "plain write"].into_iter().enumerate();
        let mut sum = 0.0;
        for (step, name) in steps {
            let time = median(rounds.iter().map(|times| times[step]));
            report.add(format!("Floor: {name}"), "ms", time);
            sum += time;
        }
        sum
    }

    fn memory(&self, field: &str) -> f64 {
        self.of_process(&format!("awk '/^{field}/ {{print $2}}' /proc/$pid/status")) / 1024.0
    }

    fn of_process(&self, command: &str) -> f64 {
        self.node.sh(&format!("pid=$(tail -n 1 {CGROUP}/cgroup.procs); {command}")).trim().parse().unwrap()
    }
}

fn stop(node: &Node) {
    node.sh(&format!("mkdir -p {CGROUP}; echo 1 >{CGROUP}/cgroup.kill; until grep -q 'populated 0' {CGROUP}/cgroup.events; do :; done"));
}
