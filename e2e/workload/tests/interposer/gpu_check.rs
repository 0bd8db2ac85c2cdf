//! A rehearsal of `gpu-check`: its pack, with NVIDIA's real libraries where a GPU container has them.

use std::fs;
use std::process::Command;

use serde_json::Value;
use vramshare_interposer::LIBRARY;
use vramshare_interposer::layout::LIMIT;

use crate::container::{Container, DRIVER_ROOT, MIB, PROGRAMS, built, mount};
use crate::program::{GRANTED, Program, gpu_alloc};

const OUT: &str = "/dev/out";

/// With the pack in `/dev/pack`.
fn gpu_machine() -> Container {
    machine_with("real-r550")
}

fn machine_with(profile: &str) -> Container {
    let container = Container::on(profile, 0);
    // gpu-check preloads the library itself, and measures without it.
    container.stop_preloading();
    let names = ["bin", "lib64"];
    names.iter().for_each(|name| fs::create_dir_all(format!("/dev/local/nvidia/{name}")).unwrap());
    mount("overlay", "/usr/local", libc::MS_RDONLY, "lowerdir=/dev/local:/usr/local");
    for name in names {
        // The stand-ins have no programs.
        let source = format!("{DRIVER_ROOT}/usr/{name}");
        fs::create_dir_all(&source).unwrap();
        mount(&source, &format!("/usr/local/nvidia/{name}"), libc::MS_BIND, "");
    }

    let mut pack = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../gpu-check/pack"));
    pack.env("VRAMSHARE_BUILT", "1").env("CARGO_TARGET_DIR", built("vramshare").ancestors().nth(2).unwrap());
    assert!(pack.arg("/dev/pack").output().unwrap().status.success());
    assert!(fs::read("/dev/pack/bin/libvramshare.so").unwrap() == LIBRARY, "the pack has another build's library");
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

/// Puts a shell script ahead of the driver's program.
fn replace_nvidia_smi(script: &str) {
    // A file written here could still be open in the child of another test, and so refuse to run.
    let install = format!("printf '#!/bin/sh\\n%s' \"$0\" >{PROGRAMS}/nvidia-smi && chmod 755 {PROGRAMS}/nvidia-smi");
    assert!(Command::new("sh").args(["-c", &install, script]).status().unwrap().success());
}

/// Runs Python beside the pack's modules, and returns what it printed.
fn python(script: &str, environment: &[(&str, &str)]) -> String {
    let mut python = Command::new("python3");
    python.args(["-Bc", script]).current_dir("/dev/pack").envs(environment.iter().copied());
    let output = python.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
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
            "NOT RUN recorded answers:",
            "those of cuda end early: cuDevicePrimaryCtxRetain failed",
            "ok the GPU is kept open: /dev/nvidia2",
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

#[test]
fn eviction_is_tried_only_on_request_and_last() {
    // Only the stand-in libraries can make a context.
    let machine = machine_with("h100");
    replace_nvidia_smi(&format!(
        "case $1 in -q) echo info | gpu-alloc --serve;; *uuid*) echo {}, H100, [N/A], 615.30.02;; *) echo 0;; esac",
        machine.gpus[0]
    ));
    let arguments = ["--only", "interposer", "--workload", "gpu-alloc --serve", "--eviction"];
    let (_, printed) = check(&arguments[..4]);
    assert_says(&printed, &["ok recorded answers", "n/a the GPU is kept open"]);
    assert!(!printed.contains("makes way"), "{printed}");

    let (_, printed) = check(&arguments);
    let last_check = printed.lines().nth_back(1).unwrap();
    assert_says(last_check, &["ok managed memory makes way: 4096Mi of it lowered the free figure"]);
}

#[test]
fn an_nvidia_smi_that_hangs_ends_with_the_deadline() {
    let _machine = gpu_machine();
    replace_nvidia_smi("exec sleep 600");
    let (status, printed) = check(&["--seconds", "2"]);
    assert_eq!(status, Some(2), "{printed}");
    assert_says(&printed, &["NOT RUN everything: it ran out of time"]);
}

#[test]
fn a_hang_in_cleaning_up_and_a_timeout_are_not_run() {
    let _machine = gpu_machine();
    let script = "
import pathlib, results, subprocess, time
def hang_twice():
    try: time.sleep(30)
    finally: time.sleep(30)
runner = results.Results(pathlib.Path('/dev/out'), 2)
runner.run('slow', lambda: subprocess.run(['sleep', '30'], timeout=0.01))
runner.run('stuck', hang_twice)
assert time.monotonic() < runner.deadline + 15";
    assert_says(&python(script, &[]), &["NOT RUN slow: Command", "NOT RUN stuck: it ran out of time"]);
}

#[test]
fn a_recording_of_a_program_that_fails_is_kept_and_fails() {
    let _machine = gpu_machine();
    replace_nvidia_smi(&format!("{DRIVER_ROOT}/usr/bin/nvidia-smi \"$@\" && [ -z \"$RM_RECORDING\" ]"));
    let (status, printed) = check(&["--only", "node"]);
    assert_eq!(status, Some(1), "{printed}");
    assert_says(&printed, &["FAILED recorded answers:", "but nvml ended with status 1"]);
    assert!(fs::metadata(format!("{OUT}/answers-nvml.jsonl.gz")).unwrap().len() > 1000);
}

#[test]
fn the_recorder_does_not_take_its_own_writes_for_answers() {
    let _machine = gpu_machine();
    // A request of unknown length, which the driver refuses, at the top of the heap, where the next block will go.
    let script = "
import ctypes, os
libc, uvm = ctypes.CDLL(None), os.open('/dev/nvidia-uvm', os.O_RDWR)
libc.malloc.restype = ctypes.c_void_p
top = max(libc.malloc(4096) for _ in range(1000)) + 4096 - 64
ctypes.memset(top, 1, 64)
libc.ioctl(uvm, 0xfff, ctypes.c_void_p(top))";
    python(script, &[("LD_PRELOAD", "/dev/pack/bin/librm_recorder.so"), ("RM_RECORDING", "/dev/recording")]);
    let request: Value = fs::read_to_string("/dev/recording").unwrap().parse().unwrap();
    assert_eq!(request["areas"], Value::Array(Vec::new()));
}

#[test]
fn a_share_has_its_bounds_beside_its_limit() {
    let machine = gpu_machine();
    let script = "
import gpu, interposer, programs
programs.use_driver(programs.find_driver_root())
share = interposer.Share(gpu.list_gpus()[0])
share.reset()
print(list(share.file('limit.bounds').read_bytes()))";
    machine.set_bounds(4096 * MIB, 4096 * MIB);
    let expected = fs::read(machine.second_file(0, LIMIT)).unwrap();
    assert_eq!(python(script, &[]).trim(), format!("{expected:?}"));
}

#[test]
fn verify_touches_no_more_managed_memory_than_is_really_free() {
    let container = Container::on("h100-r580", 4096 * MIB);
    container.set_bounds(4096 * MIB, 4096 * MIB);
    let verify = || {
        let mut command = Command::new(built("vramshare"));
        command.args(["verify", "--limit=4Gi"]).env("LD_LIBRARY_PATH", format!("{DRIVER_ROOT}/usr/lib64"));
        String::from_utf8(command.output().unwrap().stdout).unwrap()
    };
    assert_says(&verify(), &["ok managed memory 512Mi were allowed", "The limit is seen, holds and is given back."]);

    // Of the GPU's 80Gi, this leaves 512Mi for the context and 200Mi more.
    let mut neighbour = Program::from(gpu_alloc().arg("--bypass"));
    assert_eq!(neighbour.ask(&format!("alloc {}Mi", 80 * 1024 - 712)), GRANTED);
    assert_says(&verify(), &["ok managed memory 100Mi were allowed"]);
    assert_eq!(neighbour.ask("alloc 100Mi"), GRANTED);
    assert_says(&verify(), &["NOT RUN managed memory only 100Mi of the GPU are free"]);
}
