//! Processes that die, fork, exec and start together.

use std::time::Duration;

use crate::container::{Container, MIB, eventually};
use crate::program::{GRANTED, Library, Program, REFUSED};

crate::under_each_library!(
    sigkill_at_any_instant_loses_nothing,
    exec_returns_everything,
    many_starts_at_once_fill_the_limit_exactly
);

fn sigkill_at_any_instant_loses_nothing(library: Library) {
    let _container = library.container(4096 * MIB);
    let mut survivor = library.holding("1Gi");
    let churn = "alloc 1Gi\nexport\nalloc 1Gi\ninfo\nfree\nfree\nclose\n".repeat(200);
    // libcuda is slow to start, so fewer rounds cover a longer time.
    let (rounds, step) = if library == Library::None { (100, 200) } else { (20, 10_000) };
    for round in 0..rounds {
        let mut victims = [(); 2].map(|()| library.start());
        victims.iter_mut().for_each(|victim| victim.tell(&churn));
        // From before the library has loaded until well into the churn.
        std::thread::sleep(Duration::from_micros(round * step));
        drop(victims);
        survivor.expect("alloc 2816Mi -> granted\nalloc 1Mi -> out of memory\nfree -> freed");
    }
}

#[test]
fn where_a_fork_wipes_nothing_a_child_still_has_its_own_account() {
    // gVisor answers so. The filter refuses every `madvise`, which is only ever advice.
    let step = |code: u32, k: u32, jf: u8| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, libc::SYS_madvise as u32, 1),
        step(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EINVAL as u32, 0),
        step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the program outlives the call.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, u64::from(libc::SECCOMP_MODE_FILTER), &program) }, 0);
    a_child_has_its_own_account_and_keeps_its_parents_alive();
}

/// libcuda refuses to work in a forked child.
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

fn exec_returns_everything(library: Library) {
    let _container = library.container(4096 * MIB);
    let mut program = library.holding("3Gi");
    program.expect("exec -> restarted\nalloc 3840Mi -> granted");
}

fn many_starts_at_once_fill_the_limit_exactly(library: Library) {
    let fitting = if library == Library::None { 100 } else { 10 };
    let _container = library.container(fitting * 512 * MIB);
    let mut programs: Vec<_> = (0..3 * fitting).map(|_| library.start()).collect();
    programs.iter_mut().for_each(|program| program.tell("alloc 256Mi"));
    let answers: Vec<_> = programs.iter_mut().map(Program::listen).collect();
    let count = |wanted| answers.iter().filter(|answer| *answer == wanted).count() as u64;
    assert_eq!([GRANTED, REFUSED].map(count), [fitting, 2 * fitting]);
    drop(programs);
    library.start().expect(&format!("info -> total {} free {}", fitting * 512, fitting * 512 - 256));
}
