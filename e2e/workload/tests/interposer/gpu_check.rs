//! A rehearsal of `gpu-check`: its pack, with NVIDIA's real libraries where a GPU container has them.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use serde_json::Value;

use crate::container::{Container, DRIVER_ROOT, PROGRAMS, built, mount};

const OUT: &str = "/dev/out";

/// With the pack in `/dev/pack`.
fn gpu_machine() -> Container {
    let container = Container::on("real-r550", 0);
    // gpu-check preloads the library itself, and measures without it.
    container.stop_preloading();
    fs::create_dir_all("/dev/local/nvidia").unwrap();
    for name in ["bin", "lib64"] {
        symlink(format!("{DRIVER_ROOT}/usr/{name}"), format!("/dev/local/nvidia/{name}")).unwrap();
    }
    mount("overlay", "/usr/local", libc::MS_RDONLY, "lowerdir=/dev/local:/usr/local");

    let mut pack = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../gpu-check/pack"));
    pack.env("VRAMSHARE_BUILT", "1").env("CARGO_TARGET_DIR", built("vramshare").ancestors().nth(2).unwrap());
    assert!(pack.arg("/dev/pack").output().unwrap().status.success());
    container
}

/// Returns the exit status and what was printed.
fn check(arguments: &[&str]) -> (Option<i32>, String) {
    let path = format!("{PROGRAMS}:{}", std::env::var("PATH").unwrap());
    let mut run = Command::new("/dev/pack/run");
    let output =
        run.args(arguments).current_dir("/").env_clear().envs([("PATH", &*path), ("OUT", OUT)]).output().unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[track_caller]
fn assert_says(printed: &str, parts: &[&str]) {
    let words = printed.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(parts.iter().all(|part| words.contains(part)), "{printed}");
}

#[test]
fn all_that_needs_no_context_passes_and_the_answers_are_recorded() {
    let _machine = gpu_machine();
    let (status, printed) = check(&["--workload", "gpu-alloc --serve"]);
    assert_eq!(status, Some(2), "{printed}");
    assert_says(
        &printed,
        &[
            "driver 550.",
            "under /usr/local/nvidia",
            "ok discovery: 2 GPUs agree",
            "ok process list: 4096Mi listed, 4096Mi in use",
            "ok virtual memory refused after 3840Mi",
            "ok exported memory refused after 3840Mi",
            "ok end of a process",
            "NOT RUN plain memory cuDevicePrimaryCtxRetain failed",
            "ok nvidia-smi shows the share",
            "ok custom: 3840Mi granted, 3840Mi charged, 3840Mi in use",
            " 0 failed",
        ],
    );
    assert!(fs::read_dir(OUT).unwrap().count() <= 8);

    let recording =
        Command::new("gzip").args(["-dc", &format!("{OUT}/answers-cuda.jsonl.gz")]).output().unwrap().stdout;
    let requests: Vec<Value> =
        String::from_utf8(recording).unwrap().lines().map(|line| line.parse().unwrap()).collect();
    let answers_at = |path: Value| {
        let areas = requests.iter().flat_map(|request| request["areas"].as_array().unwrap());
        areas.filter(|area| area["path"] == path).map(|area| area["answer"].to_string()).collect::<String>()
    };
    // The GPU's name, in a command's parameters, and the SM version, in a list that those point to.
    assert!(answers_at([16].into()).contains("4e56494449412041313030"));
    assert!(answers_at([16, 8].into()).contains("0208"));
}

#[test]
fn a_workload_that_escapes_fails() {
    let _machine = gpu_machine();
    let (status, printed) = check(&["--only", "interposer", "--workload", "gpu-alloc --serve --bypass"]);
    assert_eq!(status, Some(1), "{printed}");
    assert_says(&printed, &["4352Mi were granted under a limit of 4096Mi"]);
}

#[test]
fn a_workload_that_hangs_ends_with_the_deadline() {
    let _machine = gpu_machine();
    let (status, printed) = check(&["--only", "node", "--workload", "sleep 600", "--seconds", "8"]);
    assert_eq!(status, Some(2), "{printed}");
    assert_says(&printed, &["NOT RUN process list: it ran out of time"]);
}

#[test]
fn a_missing_framework_is_not_a_failure() {
    // Without its site packages, Python has no PyTorch on any machine.
    let _machine = gpu_machine();
    let (status, printed) = check(&["--only", "node", "--workload", "python3 -BSE /dev/pack/workload.py torch"]);
    assert_eq!(status, Some(2), "{printed}");
    assert_says(&printed, &["NOT RUN process list: missing: No module named 'torch'"]);
}
