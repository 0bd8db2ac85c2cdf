//! Ends a hook that takes too long, and says what it was waiting for.
//!
//! A thread does this, since one that hangs in the driver may not wake for a signal's handler.

use std::sync::{Condvar, Mutex};
use std::time::{Duration, Instant};

use vramshare_api::report::{FIX_SEPARATOR, HOOK_PREFIX};
use vramshare_enforce::refusal::RefusalFile;

/// How long the hook tries to get a container its loan. After that the daemon does.
const TIME_FOR_A_LOAN: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub enum Wait {
    NodeFiles,
    ContainerFiles,
    OtherConsumer,
    Driver,
    /// The container has its limits, and starts whatever happens now.
    Loan,
}

struct Progress {
    wait: Wait,
    deadline: Option<Instant>,
    refusal_file: Option<RefusalFile>,
}

static PROGRESS: Mutex<Progress> = Mutex::new(Progress { wait: Wait::NodeFiles, deadline: None, refusal_file: None });
static DEADLINE_MOVED: Condvar = Condvar::new();

pub fn start(seconds: u32) {
    PROGRESS.lock().unwrap().deadline = Some(Instant::now() + Duration::from_secs(seconds.into()));
    std::thread::spawn(|| {
        let mut progress = PROGRESS.lock().unwrap();
        while let Some(left) = progress.deadline.and_then(|deadline| deadline.checked_duration_since(Instant::now())) {
            progress = DEADLINE_MOVED.wait_timeout(progress, left).unwrap().0;
        }
        give_up(&progress);
    });
}

/// Names what the hook waits for from here on.
pub fn note(wait: Wait) {
    let mut progress = PROGRESS.lock().unwrap();
    progress.wait = wait;
    if let Wait::Loan = wait {
        progress.deadline = Some(Instant::now() + TIME_FOR_A_LOAN);
        DEADLINE_MOVED.notify_one();
    }
}

pub fn also_report_to(file: RefusalFile) {
    PROGRESS.lock().unwrap().refusal_file = Some(file);
}

/// Says why the container is refused.
pub fn report(message: &str) {
    PROGRESS.lock().unwrap().report(message);
}

impl Progress {
    fn report(&self, message: &str) {
        eprintln!("{HOOK_PREFIX}{message}");
        if let Some(file) = &self.refusal_file {
            // The hook is failing already.
            let _ = file.write(message);
        }
    }
}

fn give_up(progress: &Progress) -> ! {
    let (what, fix) = match progress.wait {
        Wait::NodeFiles => ("files on the node", "Check the disk of the kubelet's directory"),
        Wait::ContainerFiles => ("the container's own files", "Check its image and its volumes"),
        Wait::OtherConsumer => ("another container of the same claim to start", "Read that container's Events"),
        Wait::Driver => ("the NVIDIA driver", "Check nvidia-smi on the node"),
        // A rebalance may be cut short anywhere.
        Wait::Loan => exit(0),
    };
    progress.report(&format!("timed out waiting for {what}{FIX_SEPARATOR}{fix}"));
    exit(1)
}

/// Without the libraries' own clean-up, which would wait for the driver too.
fn exit(code: i32) -> ! {
    // SAFETY: the call has no preconditions.
    unsafe { libc::_exit(code) }
}
