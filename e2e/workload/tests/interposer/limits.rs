//! Where limits come from and what they cover.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use vramshare_interposer::layout::{LEDGER_BYTES, LEDGERS, LIBRARY_PATH, LIMITS, NO_CEILING, ROOT};

use crate::container::{Container, MIB, mount};
use crate::program::{Program, gpu_alloc};

const NOBODY: u32 = 54321;

#[test]
fn refusal_is_exact_quiet_and_recoverable() {
    let _container = Container::with_limit(4096 * MIB);
    let mut program = Program::start();
    program.expect(
        "info -> total 4096 free 3840
         alloc 3841Mi -> out of memory
         alloc 3840Mi -> granted
         info -> total 4096 free 0
         alloc 1Mi -> out of memory
         free -> freed
         info -> total 4096 free 3840
         alloc 3840Mi -> granted",
    );
    assert_eq!(program.complaints(), "");
}

#[test]
fn the_limit_covers_all_processes_and_their_overheads() {
    let _container = Container::with_limit(4096 * MIB);
    let mut first = Program::holding("2Gi");
    let mut second = Program::start();
    second.expect(
        "info -> total 4096 free 1536
         alloc 1537Mi -> out of memory
         alloc 1Gi -> granted",
    );
    first.expect("info -> total 4096 free 512\nfree -> freed");
    second.expect("alloc 2560Mi -> granted");
}

#[test]
fn each_gpu_has_its_own_limit_or_none() {
    let container = Container::with_limit(1024 * MIB);
    container.add_share(5, 2048 * MIB);
    let (small, whole, large) = (&container.gpus[0], &container.gpus[2], &container.gpus[5]);
    Program::from(gpu_alloc().env("CUDA_VISIBLE_DEVICES", "5,0")).expect(&format!(
        "alloc 1Gi {large} -> granted
         alloc 1Gi {small} -> out of memory
         info {small} -> total 1024 free 768
         free -> freed
         info {large} -> total 2048 free 1792
         alloc 70Gi {whole} -> granted
         info {whole} -> total 81920 free 10240"
    ));
}

#[test]
fn a_running_process_follows_its_limit() {
    let container = Container::with_limit(4096 * MIB);
    let mut program = Program::holding("3Gi");
    container.move_limit(1024 * MIB);
    program.expect("info -> total 1024 free 0\nalloc 1Mi -> out of memory");
    container.move_limit(NO_CEILING);
    program.expect("alloc 7Gi -> granted\ninfo -> total 81920 free 71680");
    container.move_limit(11 * 1024 * MIB);
    program.expect("info -> total 11264 free 768");
}

#[test]
fn what_the_gpu_lacks_is_neither_shown_nor_charged() {
    let _container = Container::with_limit(4096 * MIB);
    let mut neighbour = Program::from(gpu_alloc().arg("--bypass"));
    neighbour.expect("alloc 79Gi -> granted");
    let mut program = Program::start();
    program.expect("info -> total 4096 free 1024\nalloc 2Gi -> out of memory");
    neighbour.expect("free -> freed");
    program.expect("alloc 3840Mi -> granted");
}

#[test]
fn any_user_is_limited_on_a_read_only_root() {
    let _container = Container::with_limit(1024 * MIB);
    mount("", "/", libc::MS_BIND | libc::MS_REMOUNT | libc::MS_RDONLY, "");
    let status = |size| gpu_alloc().arg(size).uid(NOBODY).gid(NOBODY).output().unwrap().status.code();
    assert_eq!(["768Mi", "769Mi", "769"].map(status), [Some(0), Some(1), Some(2)]);
}

#[test]
fn damaged_files_refuse_with_one_line_until_they_are_mended() {
    let container = Container::with_limit(1024 * MIB);
    let remove = |path: &Path| fs::remove_file(path).unwrap();
    let empty = |path: &Path| fs::write(path, "").unwrap();
    let forbid = |path: &Path| fs::set_permissions(path, Permissions::from_mode(0o600)).unwrap();
    let scribble =
        |path: &Path| fs::write(path, &[0x77; LEDGER_BYTES][..path.metadata().unwrap().len() as usize]).unwrap();
    for kind in [LIMITS, LEDGERS] {
        for damage in [remove, empty, forbid, scribble] {
            let path = container.file(0, kind);
            damage(&path);
            let mut program = Program::from(gpu_alloc().uid(NOBODY));
            program.expect("alloc 1Mi -> out of memory\nalloc 1Mi -> out of memory\ninfo -> total 81920 free 0");
            container.add_share(0, 1024 * MIB);
            program.expect("alloc 768Mi -> granted");
            let line = format!("vramshare: refusing GPU memory: {} is missing or broken\n", path.display());
            assert_eq!(program.complaints(), line);
        }
    }
}

#[test]
fn losing_the_whole_directory_lifts_no_limit() {
    let _container = Container::with_limit(1024 * MIB);
    let mut program = Program::start();
    program.expect("client 1 -> ok");
    mount("tmpfs", "/opt", 0, "");
    program.expect("alloc 1Mi -> out of memory");
    assert!(program.complaints().contains(ROOT));
}

#[test]
fn ordinary_programs_notice_nothing() {
    let _container = Container::with_limit(1024 * MIB);
    // `stty` reports the `errno` of its `ioctl`.
    let script = "grep -o -m1 /opt/vramshare.* /proc/self/maps; echo | stty size 2>&1";
    let output = Command::new("sh").args(["-c", script]).env("LC_ALL", "C").output().unwrap();
    let expected = format!("{LIBRARY_PATH}\nstty: 'standard input': Inappropriate ioctl for device\n");
    assert_eq!(String::from_utf8_lossy(&output.stdout), expected);
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
}
