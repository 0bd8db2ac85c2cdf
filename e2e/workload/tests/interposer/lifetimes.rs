//! Processes that die, fork, exec and start together.

use std::time::Duration;

use crate::container::{Container, MIB, eventually};
use crate::program::{GRANTED, Program, REFUSED};

#[test]
fn sigkill_at_any_instant_loses_nothing() {
    let _container = Container::with_limit(4096 * MIB);
    let mut survivor = Program::holding("1Gi");
    let churn = "alloc 1Gi\nalloc 1Gi\ninfo\nfree\nfree\n".repeat(200);
    for round in 0..100 {
        let mut victims = [(); 2].map(|()| Program::start());
        victims.iter_mut().for_each(|victim| victim.tell(&churn));
        // From before the library has loaded until well into the churn.
        std::thread::sleep(Duration::from_micros(round * 150));
        drop(victims);
        survivor.expect("alloc 2816Mi -> granted\nalloc 1Mi -> out of memory\nfree -> freed");
    }
}

#[test]
fn a_child_has_its_own_account_and_keeps_its_parents_alive() {
    let _container = Container::with_limit(4096 * MIB);
    let mut observer = Program::start();
    let mut family = Program::holding("1Gi");
    assert!(family.ask("fork").starts_with("forked"));
    family.expect("info -> total 4096 free 2560\nalloc 512Mi -> granted");
    observer.expect("info -> total 4096 free 1792");

    // The child inherited the parent's descriptor, and with it the memory.
    family.kill();
    observer.expect("info -> total 4096 free 1792");
    family.expect("free -> freed");
    observer.expect("info -> total 4096 free 2304");

    // The child ends with its input.
    drop(family);
    eventually(|| (observer.ask("info") == "total 4096 free 3840").then_some(()));
}

#[test]
fn exec_returns_everything() {
    let _container = Container::with_limit(4096 * MIB);
    let mut program = Program::holding("3Gi");
    program.expect("exec -> restarted\nalloc 3840Mi -> granted");
}

#[test]
fn three_hundred_starts_fill_the_limit_exactly() {
    let _container = Container::with_limit(100 * 512 * MIB);
    let mut programs: Vec<_> = (0..300).map(|_| Program::start()).collect();
    programs.iter_mut().for_each(|program| program.tell("alloc 256Mi"));
    let answers: Vec<_> = programs.iter_mut().map(Program::listen).collect();
    let count = |wanted| answers.iter().filter(|answer| *answer == wanted).count();
    assert_eq!([GRANTED, REFUSED].map(count), [100, 200]);
    drop(programs);
    Program::start().expect("info -> total 51200 free 50944");
}
