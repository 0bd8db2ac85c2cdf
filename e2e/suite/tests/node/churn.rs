//! The promise under churn: no allocation within a request is refused, and none above a limit is granted.

use e2e::manifest::{CLAIMS, PODS};
use e2e::{Node, Workload, eventually};
use serde_json::{Value, json};
use vramshare_api::Mib;

use crate::set_daemon_present;

const GPU_MIB: u64 = 80 * 1024;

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
    /// Starts, allocations within a request, loans, refusals.
    counts: [u32; 4],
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
    fn start(&mut self) {
        let unreserved = GPU_MIB - self.tenants.iter().map(|tenant| tenant.request).sum::<u64>();
        if unreserved < 2048 {
            return self.end();
        }
        let request = self.random.u64(2048..=unreserved.min(24_000));
        let limit = [None, Some(request), Some(request + self.random.u64(..40_000))][self.random.usize(..3)];
        let name = format!("tenant-{}", self.counts[0]);
        let mut fields = json!({"request": Mib(request)});
        if let Some(limit) = limit {
            fields["limit"] = json!(Mib(limit));
        }
        self.node.submit(&name, fields);

        // Most borrowers make room once the reservation is known, which spares the test ten seconds each time.
        let record = self.node.record_file(&self.node.uid(&name));
        eventually("the claim is recorded", || record.exists());
        let borrowed = |tenant: &Tenant| tenant.used().saturating_sub(tenant.request);
        while self.tenants.iter().map(borrowed).sum::<u64>() > unreserved - request {
            let willing = self.tenants.iter_mut().filter(|tenant| !tenant.is_stubborn && borrowed(tenant) > 0);
            let Some(tenant) = willing.max_by_key(|tenant| borrowed(tenant)) else { break };
            tenant.free();
        }
        let had_to_stop = self.tenants.iter().map(borrowed).sum::<u64>() > unreserved - request;
        self.node.wait_until_running(&name);

        for tenant in self.tenants.extract_if(.., |tenant| tenant.workload.ask("info").is_empty()).collect::<Vec<_>>() {
            assert!(had_to_stop && borrowed(&tenant) > 0, "{} was stopped needlessly", tenant.name);
            self.delete(tenant);
        }
        let (workload, is_stubborn) = (self.node.workload(&name, &[]), self.random.u8(..8) == 0);
        self.tenants.push(Tenant { name, request, limit, workload, blocks: Vec::new(), is_stubborn });
        self.counts[0] += 1;
        // The neighbours grab what they can before the newcomer asks.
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
        let tenant = &mut self.tenants[index];
        let to_request = tenant.request.saturating_sub(tenant.used() + self.overhead);
        let mut size = if to_request > 0 && self.random.bool() { to_request } else { self.random.u64(1..50_000) };
        // Greedy: it halves the size until something is granted.
        while size > 0 {
            let (answer, total) = (tenant.workload.ask(&format!("alloc {size}Mi")), tenant.used() + size);
            if answer == "granted" {
                assert!(
                    tenant.limit.is_none_or(|limit| total <= limit),
                    "{} got {total}Mi, above its limit",
                    tenant.name
                );
                self.counts[if total <= tenant.request { 1 } else { 2 }] += 1;
                return tenant.blocks.push(size);
            }
            assert_eq!(answer, "out of memory", "{}", tenant.name);
            assert!(
                size > to_request,
                "{} was refused {total}Mi, within its request of {}Mi",
                tenant.name,
                tenant.request
            );
            (self.counts[3], size) = (self.counts[3] + 1, size / 2);
        }
    }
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
    let random = fastrand::Rng::with_seed(setting("VRAMSHARE_SEED", 5));
    let mut churn = Churn { node: &node, random, overhead, tenants: Vec::new(), counts: [0; 4] };
    for _ in 0..setting("VRAMSHARE_STEPS", 500) {
        match churn.random.u8(..100) {
            _ if churn.tenants.len() < 2 => churn.start(),
            0..5 => churn.start(),
            5..8 => churn.end(),
            8..10 => {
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
    println!("{profile}: starts, allocations within a request, loans, refusals: {:?}", churn.counts);
    assert!(churn.counts.iter().all(|count| *count >= 15), "too little happened: {:?}", churn.counts);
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
