//! `gpu-check`, as far as the simulated driver can take it, and the traces that it saves.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::container::{Container, PROGRAMS, built};
use crate::program::Program;

const GPU_CHECK: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../gpu-check");

/// Sends a trace's requests through the library, which must answer each as it did then.
fn replay(trace: &str) {
    let limit = trace.lines().find_map(|line| line.strip_prefix("# limit ")).unwrap().parse().unwrap();
    let container = Container::with_limit(limit);
    (1..container.gpus.len()).for_each(|gpu| container.add_share(gpu, limit));
    Program::start().expect(trace);
}

/// Returns the exit status, what was printed, and the trace.
fn check(workload: &str) -> (Option<i32>, String, String) {
    let container = Container::with_limit(0);
    // gpu-check preloads the library itself, and measures without it.
    container.stop_preloading();
    let stand_ins = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/interposer");
    let output = Command::new(format!("{GPU_CHECK}/run"))
        .args(["--only", "interposer", "--workload", workload])
        .env("PATH", format!("{PROGRAMS}:{stand_ins}:{}", std::env::var("PATH").unwrap()))
        .env("CARGO_TARGET_DIR", built("examples/librm_trace.so").ancestors().nth(3).unwrap())
        .envs([("GPU_UUID", container.gpus[0].as_str()), ("OUT", "/dev/out")])
        .output()
        .unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code(), printed, fs::read_to_string("/dev/out/custom.trace").unwrap_or_default())
}

#[test]
fn passes_a_limited_workload_and_saves_a_trace_that_replays() {
    let (status, printed, trace) = std::thread::spawn(|| check("gpu-alloc --serve")).join().unwrap();
    assert_eq!(status, Some(0), "{printed}");
    assert!(printed.contains("3840Mi granted, 3840Mi charged, 3840Mi in use"), "{printed}");
    assert!(trace.contains("-> out of memory"), "{trace}");
    replay(&trace);
}

#[test]
fn fails_a_workload_that_escapes() {
    let (status, printed, _) = check("gpu-alloc --serve --bypass");
    assert_eq!(status, Some(1), "{printed}");
    assert!(printed.contains("4352Mi were granted under a limit of 4096Mi"), "{printed}");
    assert!(printed.contains("allocating requests, the library 0"), "{printed}");
}

#[test]
fn is_incomplete_without_a_framework() {
    // Without its site packages, Python has no PyTorch on any machine.
    let (status, printed, _) = check(&format!("python3 -BSE {GPU_CHECK}/workload.py torch"));
    assert_eq!(status, Some(2), "{printed}");
    assert!(printed.contains("NOT RUN custom: missing: No module named 'torch'"), "{printed}");
}

#[test]
fn saved_traces_replay() {
    let traces: Vec<_> = Path::new(GPU_CHECK).join("traces").read_dir().unwrap().collect();
    assert!(!traces.is_empty());
    for path in traces.into_iter().map(|entry| entry.unwrap().path()) {
        let thread = std::thread::Builder::new().name(path.display().to_string());
        thread.spawn(|| replay(&fs::read_to_string(path).unwrap())).unwrap().join().unwrap();
    }
}
