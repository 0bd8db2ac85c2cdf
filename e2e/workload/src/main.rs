//! A workload that allocates from the simulated driver with the real driver's requests, or with `--cuda` through
//! libcuda's `cuMemCreate`.

mod allocator;
mod session;

use std::ffi::c_int;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use gpu_alloc::client::{Ioctl, by_system_call, through_libc};

use session::{OUT_OF_MEMORY, Session};

const USAGE: &str = "usage: gpu-alloc (SIZE [--hold] | --info | --serve) [--gpu UUID] [--bypass | --cuda]";

fn main() -> ExitCode {
    run().unwrap_or_else(|error| {
        eprintln!("gpu-alloc: {error:#}");
        ExitCode::from(2)
    })
}

fn run() -> Result<ExitCode> {
    let (mut action, mut gpu, mut hold, mut ioctl) = (None, None, false, through_libc as Ioctl);
    let mut uses_cuda = false;
    let mut args = std::env::args().skip(1);
    while let Some(arg) = args.next() {
        match arg.as_str() {
            "--gpu" => gpu = Some(args.next().context(USAGE)?),
            "--hold" => hold = true,
            "--cuda" => uses_cuda = true,
            "--bypass" => ioctl = by_system_call,
            "--info" | "--serve" if action.is_none() => action = Some(arg),
            _ if action.is_none() && !arg.starts_with("--") => action = Some(arg),
            _ => bail!(USAGE),
        }
    }
    let action = action.context(USAGE)?;

    end_on_request();
    let mut session = Session::open(ioctl, gpu, uses_cuda)?;
    match action.as_str() {
        "--info" => println!("{}", session.info(None)?),
        "--serve" => {
            for line in std::io::stdin().lines() {
                println!("{}", session.answer(&line?).unwrap_or_else(|error| format!("error: {error:#}")));
            }
        }
        size => {
            let verdict = session.alloc(size, None)?;
            println!("{size} {verdict}");
            if verdict == OUT_OF_MEMORY {
                return Ok(ExitCode::FAILURE);
            }
            if hold {
                sleep_until_killed();
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// PID 1 ignores a signal for which it has no handler.
fn end_on_request() {
    extern "C" fn end(signal: c_int) {
        // SAFETY: `_exit` may be called from a signal handler.
        unsafe { libc::_exit(128 + signal) }
    }
    for signal in [libc::SIGTERM, libc::SIGINT] {
        // SAFETY: the handler only exits.
        unsafe { libc::signal(signal, end as *const () as usize) };
    }
}

fn sleep_until_killed() -> ! {
    loop {
        std::thread::park();
    }
}
