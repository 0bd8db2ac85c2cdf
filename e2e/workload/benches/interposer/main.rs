//! What the built library adds to an `ioctl`: the last part of `make bench`.
//!
//! Short batches through the library and through the C library alternate, and the median of their differences is shown.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/interposer/container.rs"]
mod container;
mod trap;

use std::ffi::c_int;
use std::os::fd::AsRawFd;
use std::time::Instant;

use gpu_alloc::client::{Client, Ioctl};

use container::{Container, MIB};

const DEVICE: u32 = 1;
const BATCHES: usize = 4001;
const BATCH: u32 = 100;

fn compare(what: &str, goal: f64, library: Ioctl, mut operation: impl FnMut(Ioctl)) {
    // SAFETY: this is the C library's `ioctl`, as the library was not preloaded into this process.
    let plain = unsafe { std::mem::transmute::<*const (), Ioctl>(libc::ioctl as *const ()) };
    let mut time = |ioctl| {
        let start = Instant::now();
        (0..BATCH).for_each(|_| operation(std::hint::black_box(ioctl)));
        start.elapsed().as_nanos() as f64 / f64::from(BATCH)
    };
    let pairs = (0..BATCHES).map(|_| (time(plain), time(library)));
    let (mut base, mut added): (Vec<_>, Vec<_>) = pairs.map(|(without, with)| (without, with - without)).unzip();
    base.sort_by(f64::total_cmp);
    added.sort_by(f64::total_cmp);
    let [low, median, high] = [1, 2, 3].map(|quarter| added[BATCHES * quarter / 4]);
    let verdict = if median < goal { "met" } else { "MISSED" };
    let base = base[BATCHES / 2];
    println!("{what:<33} {median:+6.1} ns (quartiles {low:+.1}, {high:+.1}) on {base:.0} ns; goal {goal} ns {verdict}");
}

fn main() {
    let container = Container::with_limit(64 * 1024 * MIB);
    let library = container.load_library();

    let (pipe, _writer) = std::io::pipe().unwrap();
    compare("unrelated ioctl", 5.0, library, |ioctl| {
        let mut waiting: c_int = 0;
        // SAFETY: the request writes one integer.
        assert_eq!(unsafe { ioctl(pipe.as_raw_fd(), libc::FIONREAD, (&raw mut waiting).cast()) }, 0);
    });

    // A filter stays with its thread, so each driver gets a new one.
    let in_thread = |work: &mut (dyn FnMut() + Send)| std::thread::scope(|scope| scope.spawn(work).join().unwrap());
    let mut clients = [(); 2].map(|()| Client::open(library, 0).unwrap());
    clients.iter().for_each(|client| assert_eq!(client.device(DEVICE, 0), Ok(DEVICE)));
    in_thread(&mut || {
        println!("over a driver that answers at once:");
        trap::filter_requests(libc::SECCOMP_RET_ERRNO).unwrap();
        allocate_and_free(&mut clients[0], library);
    });
    in_thread(&mut || {
        println!("over a driver that answers from a signal handler:");
        trap::grant_from_a_handler().unwrap();
        allocate_and_free(&mut clients[1], library);
    });
}

fn allocate_and_free(client: &mut Client, library: Ioctl) {
    let mut handles = DEVICE + 1..;
    for (live, more) in [(10, 10), (10_000, 9990)] {
        for handle in handles.by_ref().take(more) {
            client.memory(DEVICE, handle, MIB).unwrap();
        }
        compare(&format!("allocation and free, {live} live"), 150.0, library, |ioctl| {
            client.ioctl = ioctl;
            client.free(client.memory(DEVICE, handles.next().unwrap(), MIB).unwrap()).unwrap();
        });
        client.ioctl = library;
    }
    // The figures mean something only if the library was counting.
    assert!(client.memory(DEVICE, 0, 60 * 1024 * MIB).is_err());
    client.free(DEVICE).unwrap();
}
