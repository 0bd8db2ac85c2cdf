//! The promise under churn: no allocation within a request is refused, none above a limit is granted, and no container is
//! stopped without need.

use std::collections::BTreeMap;

use e2e::manifest::{self, CLAIMS, PODS};
use e2e::{Node, Workload, eventually};
use serde_json::{Value, json};
use vramshare_api::Mib;

use crate::{ENFORCEMENT, heal, inject, set_daemon_present};

const GPU_MIB: u64 = 80 * 1024;
const NUISANCE_MIB: u64 = 1024;
const LEAST_REQUEST: u64 = 2048;

struct Tenant {
    name: String,
    request: u64,
    limit: Option<u64>,
    workload: Workload,
    blocks: Vec<u64>,
    /// It keeps borrowed memory until it is stopped.
    is_stubborn: bool,
}

struct Churn<'a> {
    node: &'a Node,
    random: fastrand::Rng,
    /// What each process is charged before it allocates.
    overhead: u64,
    tenants: Vec<Tenant>,
    counts: BTreeMap<&'static str, u32>,
}

struct Newcomer {
    name: String,
    request: u64,
    limit: Option<u64>,
}

impl Tenant {
    fn used(&self) -> u64 {
        self.blocks.iter().sum()
    }

    fn free(&mut self) {
        if self.blocks.pop().is_some() {
            assert_eq!(self.workload.ask("free"), "freed");
        }
    }
}

impl Churn<'_> {
    fn unreserved(&self) -> u64 {
        GPU_MIB - NUISANCE_MIB - self.tenants.iter().map(|tenant| tenant.request).sum::<u64>()
    }

    /// Creates a pod that reserves some of `room`, and waits until the node has accepted its claim.
    fn submit(&mut self, room: u64) -> Newcomer {
        let request = self.random.u64(LEAST_REQUEST..=room.min(24_000));
        let limit = [None, Some(request), Some(request + self.random.u64(..40_000))][self.random.usize(..3)];
        let name = format!("tenant-{}", self.count("pod"));
        let mut fields = json!({"request": Mib(request)});
        if let Some(limit) = limit {
            fields["limit"] = json!(Mib(limit));
        }
        self.node.submit(&name, fields);
        let record = self.node.record_file(&self.node.uid(&name));
        eventually("the claim is recorded", || record.exists());
        Newcomer { name, request, limit }
    }

    /// Gives how often this has happened.
    fn count(&mut self, what: &'static str) -> u32 {
        *self.counts.entry(what).and_modify(|count| *count += 1).or_insert(1)
    }

    /// The ways of starting take turns, so that even a short run has each of them.
    fn start(&mut self) {
        let room = self.unreserved();
        if room < 2 * LEAST_REQUEST {
            return self.end();
        }
        let newcomers = match self.count("start") % 8 {
            _ if self.tenants.is_empty() => vec![self.submit(room)],
            1 => return self.submit_and_withdraw(room),
            3 => {
                self.count("overlapping recalls");
                vec![self.submit(room / 2), self.submit(room / 2)]
            }
            5 => vec![self.submit_during_a_slow_allocation(room)],
            7 => vec![self.submit_as_enforcement_returns(room)],
            _ => vec![self.submit(room)],
        };
        self.make_room_for(newcomers);
    }

    fn submit_and_withdraw(&mut self, room: u64) {
        self.count("withdrawal");
        let name = self.submit(room).name;
        self.node.end(&name);
        self.tenants.iter_mut().for_each(|tenant| assert_ne!(tenant.workload.ask("info"), "", "{}", tenant.name));
    }

    fn submit_during_a_slow_allocation(&mut self, room: u64) -> Newcomer {
        self.count("slow allocation");
        let index = self.random.usize(..self.tenants.len());
        let size =
            self.tenants[index].blocks.pop().inspect(|_| assert_eq!(self.tenants[index].workload.ask("free"), "freed"));
        let size = size.unwrap_or(1024);
        inject(self.node, "Ioctl", None, None);
        self.tenants[index].workload.send(&format!("alloc {size}Mi"));
        let newcomer = self.submit(room);
        heal(self.node);
        let answer = self.tenants[index].workload.answer();
        self.check_answer(index, size, &answer);
        newcomer
    }

    /// While enforcement is off, a tenant takes all that is free, whatever its limit.
    fn submit_as_enforcement_returns(&mut self, room: u64) -> Newcomer {
        self.count("kill switch");
        self.node.set_policy(json!({"enforcement": "Off"}));
        self.node.wait_for_device(ENFORCEMENT, "off");
        self.tenants[0].free();
        let free = GPU_MIB - self.tenants.iter().map(Tenant::used).sum::<u64>();
        eventually("the limit is lifted", || self.tenants[0].workload.ask(&format!("alloc {free}Mi")) == "granted");
        self.node.set_policy(json!({"enforcement": "Auto"}));
        eventually("enforcement is back", || self.node.devices()[0].pointer(ENFORCEMENT).unwrap() != "off");
        let newcomer = self.submit(room);
        assert_eq!(self.tenants[0].workload.ask("free"), "freed");
        newcomer
    }

    fn make_room_for(&mut self, newcomers: Vec<Newcomer>) {
        let lendable = self.unreserved() - newcomers.iter().map(|newcomer| newcomer.request).sum::<u64>();
        // Most borrowers make room once the reservation is known, which spares the test ten seconds each time.
        let borrowed = |tenant: &Tenant| tenant.used().saturating_sub(tenant.request);
        while self.tenants.iter().map(borrowed).sum::<u64>() > lendable {
            let willing = self.tenants.iter_mut().filter(|tenant| !tenant.is_stubborn && borrowed(tenant) > 0);
            let Some(tenant) = willing.max_by_key(|tenant| borrowed(tenant)) else { break };
            tenant.free();
        }
        let had_to_stop = self.tenants.iter().map(borrowed).sum::<u64>() > lendable;
        newcomers.iter().for_each(|newcomer| self.node.wait_until_running(&newcomer.name));

        for tenant in self.tenants.extract_if(.., |tenant| tenant.workload.ask("info").is_empty()).collect::<Vec<_>>() {
            assert!(had_to_stop && borrowed(&tenant) > 0, "{} was stopped needlessly", tenant.name);
            self.delete(tenant);
        }
        for Newcomer { name, request, limit } in newcomers {
            let (workload, is_stubborn) = (self.node.workload(&name, &[]), self.random.u8(..8) == 0);
            self.tenants.push(Tenant { name, request, limit, workload, blocks: Vec::new(), is_stubborn });
        }
        // The neighbours grab what they can before the newcomers ask.
        (0..self.tenants.len()).for_each(|index| self.allocate_for(index));
    }

    fn restart_container(&mut self) {
        let index = self.random.usize(..self.tenants.len());
        let tenant = &mut self.tenants[index];
        self.node.restart(&tenant.name);
        (tenant.workload, tenant.blocks) = (self.node.workload(&tenant.name, &[]), Vec::new());
    }

    fn end(&mut self) {
        let tenant = self.tenants.swap_remove(self.random.usize(..self.tenants.len()));
        self.delete(tenant);
    }

    /// By force, so that its successor races its unprepare.
    fn delete(&self, tenant: Tenant) {
        drop(tenant.workload);
        for path in [format!("{PODS}/{}?gracePeriodSeconds=0", tenant.name), format!("{CLAIMS}/{}", tenant.name)] {
            self.node.call("DELETE", &path, &Value::Null).unwrap();
        }
    }

    fn allocate(&mut self) {
        let index = self.random.usize(..self.tenants.len());
        self.allocate_for(index);
    }

    fn allocate_for(&mut self, index: usize) {
        let to_request = self.unused_request(index);
        let mut size = if to_request > 0 && self.random.bool() { to_request } else { self.random.u64(1..50_000) };
        // Greedy: it halves the size until something is granted.
        while size > 0 {
            let answer = self.tenants[index].workload.ask(&format!("alloc {size}Mi"));
            if self.check_answer(index, size, &answer) {
                return;
            }
            size /= 2;
        }
    }

    fn unused_request(&self, index: usize) -> u64 {
        self.tenants[index].request.saturating_sub(self.tenants[index].used() + self.overhead)
    }

    /// Holds an answer to the promise, and says whether the memory was granted.
    fn check_answer(&mut self, index: usize, size: u64, answer: &str) -> bool {
        let Tenant { name, request, limit, .. } = &self.tenants[index];
        let total = self.tenants[index].used() + size;
        if answer != "granted" {
            assert_eq!(answer, "out of memory", "{name}");
            assert!(size > self.unused_request(index), "{name} was refused {total}Mi of its request of {request}Mi");
            self.count("refusal");
            return false;
        }
        assert!(limit.is_none_or(|limit| total <= limit), "{name} got {total}Mi, above its limit");
        self.count(if total <= *request { "allocation within a request" } else { "loan" });
        self.tenants[index].blocks.push(size);
        true
    }
}

/// A pod that fills all that it can write with rubbish, and crashes, over and over.
fn start_nuisance(node: &Node) {
    node.create(CLAIMS, &manifest::claim("nuisance", manifest::devices(json!({"limit": Mib(NUISANCE_MIB)}))));
    let mut pod = manifest::pod("nuisance", &["nuisance"]);
    let script = r"cd /.vramshare/GPU-* || cd /.vramshare
        for file in ledger ledger.exports; do tr '\0' '\377' </dev/zero | head -c 700000 1<>$file; done
        cat /dev/zero >>ledger; while mkdir d; do cd d; done; sleep 3; exit 1";
    pod["spec"]["containers"][0]["command"] = json!(["sh", "-c", script]);
    node.create(PODS, &pod);
    node.wait_until_running("nuisance");
}

/// `VRAMSHARE_SEED` and `VRAMSHARE_STEPS` give other and longer runs.
fn churn(profile: &str, overhead: u64) {
    let setting = |name, default| std::env::var(name).map_or(default, |value| value.parse().unwrap());
    let node = Node::up(profile);
    set_daemon_present(&node, false);
    let start_daemon = || {
        node.service("start", "daemon");
        eventually("the kubelet has found the daemon", || node.daemon_page("/livez") == "ok\n");
    };
    start_daemon();
    start_nuisance(&node);
    let random = fastrand::Rng::with_seed(setting("VRAMSHARE_SEED", 5));
    let mut churn = Churn { node: &node, random, overhead, tenants: Vec::new(), counts: BTreeMap::new() };
    for _ in 0..setting("VRAMSHARE_STEPS", 500) {
        match churn.random.u8(..100) {
            _ if churn.tenants.len() < 2 => churn.start(),
            0..5 => churn.start(),
            5..8 => churn.end(),
            8..10 => {
                churn.count("restart of the daemon");
                node.service("stop", "daemon");
                (0..3).for_each(|_| churn.allocate());
                start_daemon();
            }
            10 => churn.restart_container(),
            11..30 => {
                let index = churn.random.usize(..churn.tenants.len());
                churn.tenants[index].free();
            }
            _ => churn.allocate(),
        }
    }
    println!("{profile}: {:?}", churn.counts);
    let often = ["start", "allocation within a request", "loan", "refusal"].map(|what| (what, 15));
    let rarely = ["withdrawal", "overlapping recalls", "slow allocation", "kill switch", "restart of the daemon"];
    for (what, least) in often.into_iter().chain(rarely.map(|what| (what, 1))) {
        assert!(churn.counts.get(what) >= Some(&least), "too little happened: {:?}", churn.counts);
    }
    assert!(node.container_status("nuisance")["restartCount"].as_u64() > Some(2));
    drop(churn);
    node.end_all();
}

#[test]
fn with_cgroups_on_misc() {
    churn("h100", 0);
}

#[test]
fn with_cgroups_on_dmem() {
    churn("h100-dmem", 0);
}

#[test]
fn with_the_interposer() {
    churn("h100-r580", 256);
}
