//! Moves a GPU's containers from their ceilings to those of a new division.
//!
//! The ceilings in force never add up to more than the GPU, wherever a rebalance is cut short. So all drops come before
//! any rise, and use is read again after a drop, because a borrower can grow until its ceiling has fallen.

use anyhow::{Context, Result};
use vramshare_api::{Borrowing, Bounds, Mib};

use crate::allotment::{Allotment, Allotments, ContainerId, Limits, Reading};
use crate::ceilings::divide;
use crate::gpu_config::GpuConfig;

/// Borrowers that keep growing could prolong a rebalance for ever, so after this many readings it goes on without.
const MAX_READINGS: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Lower(ContainerId, Limits),
    /// Read use, and take another step. Nothing follows it.
    Read,
    /// Store the allotments. This comes before any rise, so that a crash leaves a ceiling too low and never too high.
    Save,
    /// Set a container's first limits.
    Start(ContainerId, Limits),
    Raise(ContainerId, Limits),
}

/// Carries actions out.
pub trait Executor {
    /// Gives the hard limit that then holds. That is higher than asked where the driver takes none below current use.
    fn set(&mut self, container: ContainerId, limits: Limits) -> Result<Option<Mib>>;
    fn read(&mut self) -> Result<Reading>;
    fn save(&mut self, allotments: &Allotments) -> Result<()>;
}

/// The request and no loan. That is reserved, so a container can have it whatever the others' ceilings are.
pub fn first_limits(config: &GpuConfig, bounds: Bounds) -> Limits {
    let request = bounds.request.min(config.size);
    if config.enforced { Limits { soft: request, hard: Some(request) } } else { Limits::default() }
}

/// Decides the next actions, and changes the allotments to what they will be afterwards.
pub fn step(config: &GpuConfig, allotments: &mut Allotments, reading: Option<&Reading>) -> Vec<Action> {
    let division = divide(config, allotments, reading.unwrap_or(&Reading::unknown(allotments)));
    let limits_of = |id: &ContainerId, allotment: &Allotment| Limits {
        hard: division.ceilings[id],
        ..first_limits(config, allotment.bounds)
    };

    let mut actions = Vec::new();
    for (id, allotment) in &mut allotments.by_container {
        let limits = limits_of(id, allotment);
        if allotment.limits.is_some_and(|old| limits.hard_bytes() < old.hard_bytes()) {
            allotment.limits = Some(limits);
            actions.push(Action::Lower(*id, limits));
        }
    }
    // Without a reading each container counted as full, so growth cannot have outdated the division.
    if !actions.is_empty() && reading.is_some() {
        actions.push(Action::Read);
        return actions;
    }

    actions.push(Action::Save);
    for (id, allotment) in &mut allotments.by_container {
        let limits = limits_of(id, allotment);
        match allotment.limits.replace(limits) {
            None => actions.push(Action::Start(*id, limits)),
            Some(old) if old != limits => actions.push(Action::Raise(*id, limits)),
            Some(_) => {}
        }
        allotment.grandfathered = allotment.grandfathered.max(limits.hard.unwrap_or(Mib::MAX));
    }
    allotments.capacity = division.capacity;
    actions
}

/// Brings every ceiling in line with the config. Use is read only where it can change a ceiling.
pub fn rebalance(config: &GpuConfig, allotments: &mut Allotments, executor: &mut impl Executor) -> Result<()> {
    let reading = if depends_on_use(config, allotments) { press_and_read(allotments, executor).ok() } else { None };
    run(config, allotments, executor, reading)
}

/// The same with a fresh reading, which also ends the recalls that have been answered.
pub fn follow_use(config: &GpuConfig, allotments: &mut Allotments, executor: &mut impl Executor) -> Result<()> {
    let reading = press_and_read(allotments, executor).ok();
    if let Some(reading) = &reading {
        end_answered_recalls(allotments, reading);
    }
    run(config, allotments, executor, reading)
}

/// Raises one container towards its even part, as far as memory is lent to nobody else. It reads no use and moves no other
/// ceiling, so it takes the same time beside any number of borrowers.
pub fn lend_spare(
    config: &GpuConfig,
    allotments: &mut Allotments,
    id: ContainerId,
    executor: &mut impl Executor,
) -> Result<()> {
    let idle = Reading { foreign: allotments.foreign, ..nothing_used(allotments) };
    let even_part = divide(config, allotments, &idle).ceilings.remove(&id).flatten();
    let requests = allotments.by_container.values().map(|allotment| allotment.bounds.request).sum();
    let spare = room_beside(config, allotments, &Reading::unknown(allotments)) - config.reserved.max(requests);

    let allotment = allotments.by_container.get_mut(&id).context("the container is unknown")?;
    let Some(old) = allotment.limits else { return Ok(()) };
    let ceiling = match config.borrowing {
        Borrowing::Unreserved => old.hard.map(|hard| (hard + spare).min(even_part.unwrap_or(config.size)).max(hard)),
        Borrowing::Idle => even_part,
    };
    let limits = Limits { hard: ceiling, ..old };
    allotment.limits = Some(limits);
    allotment.grandfathered = allotment.grandfathered.max(ceiling.unwrap_or(Mib::MAX));
    executor.save(allotments)?;
    executor.set(id, limits).map(drop)
}

/// Whether [`follow_use`] would change no allotment after this reading.
pub fn is_balanced(config: &GpuConfig, allotments: &Allotments, reading: &Reading) -> bool {
    let mut after = allotments.clone();
    end_answered_recalls(&mut after, reading);
    step(config, &mut after, Some(reading));
    after.by_container == allotments.by_container
}

/// How much can be reserved beside what borrowers hold or can take.
pub fn room(config: &GpuConfig, allotments: &mut Allotments, executor: &mut impl Executor) -> Result<Mib> {
    if !config.enforced || config.borrowing == Borrowing::Idle {
        return Ok(Mib::MAX);
    }
    let at_least = room_beside(config, allotments, &Reading::unknown(allotments));
    if at_least >= config.reserved {
        return Ok(at_least);
    }
    let reading = press_and_read(allotments, executor)?;
    Ok(room_beside(config, allotments, &reading))
}

fn room_beside(config: &GpuConfig, allotments: &Allotments, reading: &Reading) -> Mib {
    let mut borrowed = Mib(0);
    for (&id, allotment) in &allotments.by_container {
        // An unused ceiling counts too: its container may have freed memory only for a moment.
        let ceiling = allotment.ceiling().unwrap_or(config.size);
        let can_hold = allotment.legitimate_use(reading.used_by(id)).max(ceiling);
        borrowed = borrowed + (can_hold - allotment.bounds.request);
    }
    let capacity = allotments.capacity.max(config.capacity);
    // Only borrowers are waited for, since foreign memory may never come back.
    if borrowed == Mib(0) { capacity } else { capacity.min(config.size - reading.foreign) - borrowed }
}

fn run(
    config: &GpuConfig,
    allotments: &mut Allotments,
    executor: &mut impl Executor,
    mut reading: Option<Reading>,
) -> Result<()> {
    let mut outcome = Ok(());
    let mut readings = 1;
    let mut actions = step(config, allotments, reading.as_ref()).into_iter();
    while let Some(action) = actions.next() {
        match action {
            // A drop that fails holds up nobody else: its container counts as full until a later try works.
            Action::Lower(container, limits) => drop(executor.set(container, limits)),
            Action::Read => {
                readings += 1;
                reading = if readings <= MAX_READINGS { press_and_read(allotments, executor).ok() } else { None };
                actions = step(config, allotments, reading.as_ref()).into_iter();
            }
            Action::Save => executor.save(allotments)?,
            // A container must not start without its limits, but the others still get their rises.
            Action::Start(container, limits) => outcome = outcome.and(executor.set(container, limits).map(drop)),
            // A rise that fails leaves a ceiling too low, until the watchdog sets it again.
            Action::Raise(container, limits) => drop(executor.set(container, limits)),
        }
    }
    outcome
}

/// Sets each lowered ceiling again, and then reads use.
///
/// A container whose ceiling the driver still refuses counts as using the limit that holds instead, since it can take
/// that much back at any moment. For the same reason, the use of one whose ceiling cannot be set at all is unknown.
fn press_and_read(allotments: &mut Allotments, executor: &mut impl Executor) -> Result<Reading> {
    let mut still_higher = Vec::new();
    let mut not_set = Vec::new();
    for (&id, allotment) in allotments.by_container.iter().filter(|(_, allotment)| allotment.has_been_lowered()) {
        let Some(limits) = allotment.limits else { continue };
        match executor.set(id, limits) {
            Ok(Some(in_force)) if in_force.bytes() > limits.hard_bytes() => still_higher.push((id, in_force)),
            Ok(_) => {}
            Err(_) => not_set.push(id),
        }
    }
    let mut reading = executor.read()?;
    for (id, in_force) in still_higher {
        reading.by_container.entry(id).and_modify(|used| *used = in_force.max(*used));
    }
    reading.by_container.retain(|id, _| !not_set.contains(id));
    allotments.foreign = reading.foreign;
    Ok(reading)
}

fn end_answered_recalls(allotments: &mut Allotments, reading: &Reading) {
    for (&id, allotment) in &mut allotments.by_container {
        if let Some(ceiling) = allotment.ceiling() {
            allotment.grandfathered = ceiling.max(allotment.legitimate_use(reading.used_by(id)));
        }
    }
}

/// Whether an empty GPU and a full one would be divided differently.
fn depends_on_use(config: &GpuConfig, allotments: &Allotments) -> bool {
    let full = Reading { foreign: config.size, ..Reading::default() };
    divide(config, allotments, &nothing_used(allotments)) != divide(config, allotments, &full)
}

fn nothing_used(allotments: &Allotments) -> Reading {
    Reading { by_container: allotments.by_container.keys().map(|&id| (id, Mib(0))).collect(), ..Reading::default() }
}
