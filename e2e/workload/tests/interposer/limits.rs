//! Where limits come from and what they cover.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use vramshare_interposer::layout::{LEDGER, LEDGER_BYTES, LIBRARY_PATH, LIMIT, NO_CEILING, ROOT};

use crate::container::{Container, DRIVER_ROOT, MIB, mount};
use crate::program::{Library, Program, gpu_alloc};

crate::under_each_library!(
    refusal_is_exact_quiet_and_recoverable,
    the_limit_covers_all_processes_and_their_overheads,
    each_gpu_has_its_own_limit_or_none,
    a_running_process_follows_its_limit,
    what_the_gpu_lacks_is_neither_shown_nor_charged,
    a_borrower_sees_its_limit_as_the_total_and_its_ceiling_in_what_is_free,
    a_neighbours_managed_memory_neither_takes_nor_hides_the_request,
    any_user_is_limited_on_a_read_only_root,
    damaged_files_refuse_with_one_line_until_they_are_mended,
);

const NOBODY: u32 = 54321;

fn refusal_is_exact_quiet_and_recoverable(library: Library) {
    let _container = library.container(4096 * MIB);
    let mut program = library.start();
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

fn the_limit_covers_all_processes_and_their_overheads(library: Library) {
    let _container = library.container(4096 * MIB);
    let mut first = library.holding("2Gi");
    let mut second = library.start();
    second.expect(
        "info -> total 4096 free 1536
         alloc 1537Mi -> out of memory
         alloc 1Gi -> granted",
    );
    first.expect("info -> total 4096 free 512\nfree -> freed");
    second.expect("alloc 2560Mi -> granted");
}

fn each_gpu_has_its_own_limit_or_none(library: Library) {
    let container = library.container(1024 * MIB);
    let (small, large) = (&container.gpus[0], &container.gpus[1]);
    library.start().expect(&format!("alloc 70Gi {large} -> granted\ninfo {large} -> total 81920 free 10240"));
    container.add_share(1, 2048 * MIB);
    Program::from(library.command().env("CUDA_VISIBLE_DEVICES", "1,0")).expect(&format!(
        "alloc 1Gi {large} -> granted
         alloc 1Gi {small} -> out of memory
         info {small} -> total 1024 free 768
         free -> freed
         info {large} -> total 2048 free 1792"
    ));
}

fn a_running_process_follows_its_limit(library: Library) {
    let container = library.container(4096 * MIB);
    let mut program = library.holding("3Gi");
    container.move_limit(1024 * MIB);
    program.expect("info -> total 1024 free 0\nalloc 1Mi -> out of memory");
    container.move_limit(NO_CEILING);
    program.expect("alloc 7Gi -> granted\ninfo -> total 81920 free 71680");
    container.move_limit(11 * 1024 * MIB);
    program.expect("info -> total 11264 free 768");
}

fn what_the_gpu_lacks_is_neither_shown_nor_charged(library: Library) {
    let _container = library.container(4096 * MIB);
    let mut neighbour = Program::from(gpu_alloc().arg("--bypass"));
    neighbour.expect("alloc 79Gi -> granted");
    let mut program = library.start();
    program.expect("info -> total 4096 free 1024\nalloc 2Gi -> out of memory");
    neighbour.expect("free -> freed");
    program.expect("alloc 3840Mi -> granted");
}

fn a_borrower_sees_its_limit_as_the_total_and_its_ceiling_in_what_is_free(library: Library) {
    let container = library.container(2048 * MIB);
    container.set_bounds(1024 * MIB, 8192 * MIB);
    let mut program = library.start();
    program.expect("info -> total 8192 free 1792\nalloc 2Gi -> out of memory");
    container.move_limit(8192 * MIB);
    program.expect("info -> total 8192 free 7936\nalloc 7Gi -> granted");
}

fn a_neighbours_managed_memory_neither_takes_nor_hides_the_request(library: Library) {
    let container = library.container(8192 * MIB);
    container.set_bounds(4096 * MIB, 8192 * MIB);
    let mut neighbour = Program::from(gpu_alloc().arg("--bypass"));
    neighbour.expect("managed 80Gi -> granted\ninfo -> total 81920 free 0");
    library.start().expect(
        "info -> total 8192 free 3840
         alloc 3Gi -> granted
         info -> total 8192 free 768
         managed 20Gi -> granted
         alloc 768Mi -> granted
         info -> total 8192 free 0",
    );
}

#[test]
fn the_real_nvidia_smi_shows_the_share_and_no_overhead_of_its_own() {
    for profile in ["real-r535", "real-r550"] {
        let look = move || {
            let container = Container::on(profile, 4096 * MIB);
            container.add_share(1, 2048 * MIB);
            let figures = || {
                let mut command = Command::new(format!("{DRIVER_ROOT}/usr/bin/nvidia-smi"));
                command.args(["--query-gpu=memory.total,memory.used,memory.free", "--format=csv,noheader,nounits"]);
                String::from_utf8(
                    command.env("LD_LIBRARY_PATH", format!("{DRIVER_ROOT}/usr/lib64")).output().unwrap().stdout,
                )
            };
            assert_eq!(figures().unwrap(), "4096, 0, 4096\n2048, 0, 2048\n");
            let _program = Library::Cuda(profile).holding("1Gi");
            assert_eq!(figures().unwrap(), "4096, 1280, 2816\n2048, 0, 2048\n");
        };
        std::thread::spawn(look).join().unwrap();
    }
}

fn any_user_is_limited_on_a_read_only_root(library: Library) {
    let _container = library.container(1024 * MIB);
    mount("", "/", libc::MS_BIND | libc::MS_REMOUNT | libc::MS_RDONLY, "");
    let status = |size| library.command().arg(size).uid(NOBODY).gid(NOBODY).output().unwrap().status.code();
    assert_eq!(["768Mi", "769Mi", "769"].map(status), [Some(0), Some(1), Some(2)]);
}

fn damaged_files_refuse_with_one_line_until_they_are_mended(library: Library) {
    let container = library.container(1024 * MIB);
    let remove = |path: &Path| fs::remove_file(path).unwrap();
    let empty = |path: &Path| fs::write(path, "").unwrap();
    let forbid = |path: &Path| fs::set_permissions(path, Permissions::from_mode(0o600)).unwrap();
    let scribble =
        |path: &Path| fs::write(path, &[0x77; LEDGER_BYTES][..path.metadata().unwrap().len() as usize]).unwrap();
    for kind in [LIMIT, LEDGER] {
        for damage in [remove, empty, forbid, scribble] {
            let path = container.file(0, kind);
            damage(&path);
            let mut program = Program::from(library.command().uid(NOBODY));
            program.expect("alloc 1Mi -> out of memory\nalloc 1Mi -> out of memory\ninfo -> total 81920 free 0");
            container.add_share(0, 1024 * MIB);
            program.expect("alloc 768Mi -> granted");
            let line = format!("vramshare: refusing GPU memory: {} is missing or broken\n", path.display());
            assert_eq!(program.complaints(), line);
        }
    }
}

/// libcuda would have opened every GPU's files by then, and they stay mapped.
#[test]
fn losing_the_whole_directory_lifts_no_limit() {
    let container = Container::with_limit(1024 * MIB);
    let mut program = Program::start();
    program.expect(&format!("info {} -> total 81920 free 81920", container.gpus[1]));
    // SAFETY: the path is a C string.
    assert_eq!(unsafe { libc::umount2(c"/.vramshare".as_ptr(), libc::MNT_DETACH) }, 0);
    fs::remove_dir(ROOT).unwrap();
    program.expect("alloc 1Mi -> out of memory");
    assert!(program.complaints().contains(ROOT));
}

#[test]
fn ordinary_programs_notice_nothing() {
    let _container = Container::with_limit(1024 * MIB);
    // `stty` reports the `errno` of its `ioctl`.
    let script = "grep -o -m1 /.vramshare.* /proc/self/maps; echo | stty size 2>&1";
    let output = Command::new("sh").args(["-c", script]).env("LC_ALL", "C").output().unwrap();
    let expected = format!("{LIBRARY_PATH}\nstty: 'standard input': Inappropriate ioctl for device\n");
    assert_eq!(String::from_utf8_lossy(&output.stdout), expected);
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
}
