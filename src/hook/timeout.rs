//! Ends a hook that takes too long, and says what it was waiting for.
//!
//! An alarm costs less than a thread, and the hook is in the start of every container.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use vramshare_api::report::HOOK_PREFIX;
use vramshare_enforce::refusal::RefusalFile;

/// How long the hook tries to get a container its loan. After that the daemon does.
const SECONDS_FOR_A_LOAN: u32 = 2;

#[derive(Clone, Copy)]
pub enum Wait {
    NodeFiles,
    ContainerFiles,
    OtherConsumer,
    Driver,
    /// The container has its limits, and starts whatever happens now.
    Loan,
}

/// By [`Wait`].
const MESSAGES: [&str; 4] = [
    "timed out waiting for files on the node. Fix: Check the disk of the kubelet's directory",
    "timed out waiting for the container's own files. Fix: Check its image and its volumes",
    "timed out waiting for another container of the same claim to start. Fix: Read that container's Events",
    "timed out waiting for the NVIDIA driver. Fix: Check nvidia-smi on the node",
];

static WAIT: AtomicUsize = AtomicUsize::new(Wait::NodeFiles as usize);
static REFUSAL_FILE: OnceLock<RefusalFile> = OnceLock::new();

pub fn start(seconds: u32) {
    // SAFETY: the handler has the signature that `signal` expects, and is async-signal-safe.
    unsafe {
        libc::signal(libc::SIGALRM, give_up as *const () as libc::sighandler_t);
        libc::alarm(seconds);
    }
}

/// Names what the hook waits for from here on.
pub fn note(wait: Wait) {
    WAIT.store(wait as usize, Ordering::SeqCst);
    if let Wait::Loan = wait {
        start(SECONDS_FOR_A_LOAN);
    }
}

pub fn also_report_to(file: RefusalFile) {
    let _ = REFUSAL_FILE.set(file);
}

/// Says why the container is refused. A signal handler may call this.
pub fn report(message: &str) {
    let parts = [HOOK_PREFIX, message, "\n"].map(|part| std::io::IoSlice::new(part.as_bytes()));
    let _ = rustix::io::writev(rustix::stdio::stderr(), &parts);
    if let Some(file) = REFUSAL_FILE.get() {
        file.write(message);
    }
}

/// A rebalance may be cut short anywhere, so ending in the middle of one is safe.
extern "C" fn give_up(_signal: libc::c_int) {
    let message = MESSAGES.get(WAIT.load(Ordering::SeqCst)).inspect(|message| report(message));
    // SAFETY: the call is async-signal-safe.
    unsafe { libc::_exit(message.is_some().into()) }
}
