//! Memory that outlives its first handle: by export, import or duplicate.

use vramshare_interposer::layout::LEDGER;

use crate::container::{Container, MIB};
use crate::program::{Library, Program};

crate::under_each_library!(
    exported_memory_stays_charged_until_its_descriptor_closes,
    imported_memory_is_charged_once_and_outlives_its_creator,
);

/// What the container is charged, as seen by a new process that has yet to pay its own overhead.
fn charged_mib() -> u64 {
    4096 - 256 - Program::start().ask("info").rsplit(' ').next().unwrap().parse::<u64>().unwrap()
}

pub fn export(program: &mut Program) -> String {
    program.ask("export").strip_prefix("exported ").unwrap().into()
}

fn exported_memory_stays_charged_until_its_descriptor_closes(library: Library) {
    let _container = library.container(4096 * MIB);
    let mut program = library.start();
    for _ in 0..3 {
        program.expect("alloc 1Gi -> granted");
        export(&mut program);
        program.expect("free -> freed");
    }
    program.expect("alloc 1Gi -> out of memory\ninfo -> total 4096 free 768\nclose -> closed\nalloc 1Gi -> granted");
    export(&mut program);
    export(&mut program);
    assert_eq!(charged_mib(), 256 + 3072, "two exports of a live handle add nothing");
    program.expect("close -> closed\nclose -> closed\nalloc 1Gi -> out of memory");
    drop(program);
    assert_eq!(charged_mib(), 0);
}

fn imported_memory_is_charged_once_and_outlives_its_creator(library: Library) {
    let _container = library.container(4096 * MIB);
    let mut creator = library.holding("512Mi");
    export(&mut creator);
    creator.expect("alloc 2Gi -> granted");
    let (exported, mut importer, mut last) = (export(&mut creator), library.start(), library.start());
    importer.expect(&format!("import {exported} -> imported\nimport {exported} -> imported"));
    assert_eq!(charged_mib(), 256 + 512 + 2048);
    drop(creator);
    assert_eq!(charged_mib(), 2048);
    importer.expect("free -> freed\nalloc 2Gi -> out of memory");

    // An import can be passed on.
    if library == Library::None {
        last.expect(&format!("import {} -> imported", export(&mut importer)));
        importer.expect("close -> closed\nfree -> freed");
        assert_eq!(charged_mib(), 2048);
        importer = last;
    }
    importer.expect("free -> freed\nalloc 3840Mi -> granted");
}

#[test]
fn an_inherited_descriptor_keeps_its_memory_charged() {
    let _container = Container::with_limit(4096 * MIB);
    let mut creator = Program::holding("2Gi");
    let exported = export(&mut creator);
    let (pid, fd) = exported.split_once(' ').unwrap();
    let process = rustix::process::Pid::from_raw(pid.parse().unwrap()).unwrap();
    let process = rustix::process::pidfd_open(process, rustix::process::PidfdFlags::empty()).unwrap();
    let copy = rustix::process::pidfd_getfd(process, fd.parse().unwrap(), rustix::process::PidfdGetfdFlags::empty());
    drop(creator);
    assert_eq!(charged_mib(), 2048);
    drop(copy.unwrap());
    assert_eq!(charged_mib(), 0);
}

#[test]
fn another_processs_duplicate_is_charged_once_whoever_lets_go_first() {
    let _container = Container::with_limit(4096 * MIB);
    for creator_ends in [false, true] {
        let mut creator = Program::holding("2Gi");
        let name = creator.ask("name");
        let [mut first, mut second, mut third] = [(); 3].map(|()| Program::start());
        first.expect(&format!("dup {name} -> duplicated"));
        second.expect(&format!("dup {name} -> duplicated"));
        third.expect(&format!("dup {} -> duplicated", first.ask("name")));
        assert_eq!(charged_mib(), 256 + 2048);
        if !creator_ends {
            creator.expect("free -> freed");
            assert_eq!(charged_mib(), 256 + 2048);
        }
        drop((creator, first));
        second.expect("free -> freed");
        assert_eq!(charged_mib(), 2048);
        third.expect("free -> freed");
        assert_eq!(charged_mib(), 0);
    }
}

/// The hook of release 0.1.0 makes no table.
#[test]
fn without_a_table_an_export_stays_charged_until_its_process_ends() {
    let container = Container::with_limit(4096 * MIB);
    std::fs::remove_file(container.second_file(0, LEDGER)).unwrap();
    let mut program = Program::holding("2Gi");
    export(&mut program);
    program.expect("free -> freed\nalloc 2Gi -> out of memory\nalloc 1Gi -> granted\nfree -> freed");
    assert_eq!(charged_mib(), 256 + 2048);
    drop(program);
    assert_eq!(charged_mib(), 0);
}
