//! Runs rebalances on a model GPU whose containers allocate and free between any two actions, whose readings fail, and
//! whose rebalances are cut short. The promise is checked after every action.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRng};
use vramshare_api::{Bounds, Mib};

use crate::allotment::{Allotment, Allotments, ContainerId, Limits, Reading};
use crate::gpu_config::GpuConfig;
use crate::rebalance::{Action, Executor, first_limits, follow_use, is_balanced, lend_spare, rebalance, room, step};

const GPU: Mib = Mib::gib(80);

#[derive(Clone, Copy, Debug)]
enum Event {
    /// A claim is prepared, and its container starts once there is room.
    Reserve(Bounds),
    /// These three pick one of the running containers.
    End(usize),
    GetStuck(usize),
    SetLargestLoan(usize, Mib),
    WatchdogTick,
}

struct Container {
    ceiling: Mib,
    used: Mib,
}

struct Model {
    /// As the driver's cgroup limits do. The interposer takes any ceiling.
    refuses_limits_below_use: bool,
    is_calm: bool,
    /// A container whose ceiling can no longer be set.
    stuck: Option<ContainerId>,
    random: TestRng,
    containers: BTreeMap<ContainerId, Container>,
    /// The claims whose prepare waits for room, and those whose container is about to start.
    waiting: Vec<Bounds>,
    admitted: Vec<Bounds>,
    saved: Allotments,
    last_id: u64,
}

impl Executor for Model {
    fn set(&mut self, id: ContainerId, limits: Limits) -> Result<Option<Mib>> {
        self.meanwhile()?;
        ensure!(self.stuck != Some(id), "it is stuck");
        let container = self.containers.get_mut(&id).unwrap();
        let floor = if self.refuses_limits_below_use { container.used } else { Mib(0) };
        container.ceiling = limits.hard.unwrap_or(GPU).max(floor);
        let in_force = container.ceiling;
        self.check_the_promise();
        Ok(Some(in_force))
    }

    fn read(&mut self) -> Result<Reading> {
        self.meanwhile()?;
        let by_container = self.containers.iter().map(|(&id, container)| (id, container.used)).collect();
        Ok(Reading { by_container, ..Reading::default() })
    }

    fn save(&mut self, allotments: &Allotments) -> Result<()> {
        self.meanwhile()?;
        self.saved = allotments.clone();
        Ok(())
    }
}

impl Model {
    /// What can happen before any action: containers fill their ceilings or free memory, and the action fails.
    fn meanwhile(&mut self) -> Result<()> {
        if self.is_calm {
            return Ok(());
        }
        for container in self.containers.values_mut() {
            match self.random.next_u32() % 12 {
                0 => container.used = container.used.max(container.ceiling),
                1 => container.used = Mib(container.used.0 / 2),
                _ => {}
            }
        }
        ensure!(!self.random.next_u32().is_multiple_of(16), "it failed");
        Ok(())
    }

    fn check_the_promise(&self) {
        let in_force: Mib = self.containers.values().map(|container| container.ceiling.max(container.used)).sum();
        let promised: Mib = self.admitted.iter().map(|bounds| bounds.request).sum();
        assert!(in_force + promised <= GPU, "{in_force} can be taken and {promised} is promised: {:?}", self.saved);
    }

    fn config(&self) -> GpuConfig {
        let running = self.saved.by_container.values().map(|allotment| &allotment.bounds);
        let all = running.chain(&self.waiting).chain(&self.admitted);
        GpuConfig::example(all.map(|bounds| bounds.request).sum())
    }

    fn pick(&self, number: usize) -> Option<ContainerId> {
        self.containers.keys().cycle().nth(number).copied()
    }

    fn happen(&mut self, event: Event) {
        match event {
            Event::Reserve(bounds) if self.config().reserved + bounds.request <= GPU => self.waiting.push(bounds),
            Event::Reserve(_) => {}
            Event::End(number) => {
                let Some(id) = self.pick(number) else { return };
                self.containers.remove(&id);
                self.saved.by_container.remove(&id);
            }
            Event::GetStuck(number) => self.stuck = self.pick(number),
            Event::SetLargestLoan(number, loan) => {
                let Some(id) = self.pick(number) else { return };
                let bounds = &mut self.saved.by_container.get_mut(&id).unwrap().bounds;
                bounds.limit = Some(bounds.request + loan);
            }
            Event::WatchdogTick => drop(follow_use(&self.config(), &mut self.saved.clone(), self)),
        }
    }

    /// As prepare does.
    fn wait_for_room(&mut self) -> Result<()> {
        let config = self.config();
        let mut allotments = self.saved.clone();
        rebalance(&config, &mut allotments, self)?;
        let room = room(&config, &mut allotments, self)?;
        let others: Mib = self.waiting[1..].iter().map(|bounds| bounds.request).sum();
        if config.reserved - others <= room {
            self.admitted.push(self.waiting.remove(0));
            self.check_the_promise();
        }
        Ok(())
    }

    /// As the hook does: the container gets its request with no rebalance, and a loan if the GPU's lock is free.
    fn start_container(&mut self) {
        let Some(bounds) = self.admitted.pop() else { return };
        self.last_id += 1;
        let (id, request) = (ContainerId(self.last_id), bounds.request);
        self.containers.insert(id, Container { ceiling: request, used: Mib(0) });
        let limits = Some(first_limits(&self.config(), bounds));
        self.saved.by_container.insert(id, Allotment { bounds, limits, grandfathered: request });
        self.check_the_promise();
        let _ = match self.random.next_u32() % 3 {
            0 => rebalance(&self.config(), &mut self.saved.clone(), self),
            1 => lend_spare(&self.config(), &mut self.saved.clone(), id, self),
            _ => Ok(()),
        };
    }
}

fn any_event() -> impl Strategy<Value = Event> {
    let largest_loan = || prop_oneof![Just(0), 0..80u64].prop_map(Mib::gib);
    let bounds = ((1..20u64).prop_map(Mib::gib), proptest::option::of(largest_loan()));
    prop_oneof![
        3 => bounds.prop_map(|(request, loan)| Event::Reserve(Bounds { request, limit: loan.map(|it| request + it) })),
        1 => (0..8usize).prop_map(Event::End),
        1 => (0..8usize).prop_map(Event::GetStuck),
        1 => (0..8usize, largest_loan()).prop_map(|(number, loan)| Event::SetLargestLoan(number, loan)),
        3 => Just(Event::WatchdogTick),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(12), failure_persistence: None, cases: 2000, ..Default::default() })]

    #[test]
    fn the_ceilings_in_force_fit_the_gpu_after_every_action(
        events in proptest::collection::vec(any_event(), 1..40),
        refuses_limits_below_use in any::<bool>(),
        random in Just(()).prop_perturb(|(), random| random),
    ) {
        let mut model = Model {
            refuses_limits_below_use,
            is_calm: false,
            stuck: None,
            random,
            containers: BTreeMap::new(),
            waiting: Vec::new(),
            admitted: Vec::new(),
            saved: Allotments::default(),
            last_id: 0,
        };
        for event in events {
            model.happen(event);
            if !model.waiting.is_empty() {
                let _ = model.wait_for_room();
            }
            model.start_container();
        }

        // Left in peace, it comes to rest with every request granted.
        model.is_calm = true;
        prop_assert!(follow_use(&model.config(), &mut model.saved.clone(), &mut model).is_ok(), "one holds up the rest");
        model.stuck = None;
        for _ in 0..2 {
            model.happen(Event::WatchdogTick);
        }
        let reading = model.read().unwrap();
        prop_assert!(is_balanced(&model.config(), &model.saved, &reading));
        for allotment in model.saved.by_container.values() {
            prop_assert!(allotment.ceiling().unwrap_or(GPU) >= allotment.bounds.request);
        }
    }
}

#[test]
fn a_second_borrower_starts_only_after_the_first_is_lowered_and_read_again() {
    let (first, second) = (ContainerId(1), ContainerId(2));
    let bounds = Bounds { request: Mib::gib(10), limit: None };
    let limits = |ceiling| Limits { soft: bounds.request, hard: Some(Mib::gib(ceiling)) };
    let by_container = [
        (first, Allotment { bounds, limits: Some(limits(70)), grandfathered: Mib::gib(70) }),
        (second, Allotment { bounds, limits: None, grandfathered: Mib(0) }),
    ];
    let mut allotments = Allotments { by_container: by_container.into(), ..Allotments::default() };
    let mut step_with = |used| {
        let reading =
            Reading { by_container: [(first, Mib::gib(used)), (second, Mib(0))].into(), ..Reading::default() };
        step(&GpuConfig::example(Mib::gib(20)), &mut allotments, Some(&reading))
    };

    assert_eq!(step_with(10), [Action::Lower(first, limits(40)), Action::Read]);
    // It grew before the drop, and keeps what it got.
    assert_eq!(step_with(50), [Action::Save, Action::Raise(first, limits(60)), Action::Start(second, limits(20))]);
}
