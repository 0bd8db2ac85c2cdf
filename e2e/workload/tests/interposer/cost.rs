//! What many exports cost the calls that follow them.

use std::fs::File;
use std::time::Duration;

use gpu_alloc::client::{Client, open_device};

use crate::container::{MIB, eventually};
use crate::requests::{DEVICE, ROOM, set_up, used};

/// Within the usual limit of 1,024 descriptors.
const MANY: usize = 500;

/// The least processor time of this thread over several runs. It leaves out the simulated driver and other tests.
fn cost(mut work: impl FnMut()) -> Duration {
    let now = || {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the call fills in this structure.
        assert_eq!(unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) }, 0);
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    };
    let run = |_| {
        let start = now();
        work();
        now() - start
    };
    (0..20).map(run).min().unwrap()
}

/// Files that alone keep 1Mi each.
fn exports(client: &Client, count: usize) -> Vec<File> {
    let export = |_| {
        let (file, handle) = (open_device("ctl").unwrap(), client.memory(DEVICE, 0, MIB).unwrap());
        client.export(&file, DEVICE, 0, &[handle]).unwrap();
        client.free(handle).unwrap();
        file
    };
    (0..count).map(export).collect()
}

#[test]
fn many_exports_add_little_to_an_export_an_import_or_a_query() {
    let (_container, client) = set_up();
    let costs = |files: &[File]| {
        [
            cost(|| drop(exports(&client, 1))),
            cost(|| client.free(client.import(files.last().unwrap(), 0, DEVICE).unwrap()).unwrap()),
            cost(|| assert!(used(&client) > 0)),
        ]
    };
    let (few, many) = (costs(&exports(&client, 1)), costs(&exports(&client, MANY)));
    assert!(few.iter().zip(many).all(|(few, many)| many < *few * 8), "from {few:?} to {many:?}");
}

#[test]
fn among_many_exports_a_close_counts_soon_for_queries_and_at_once_for_allocations() {
    let (_container, client) = set_up();
    let mut files = exports(&client, 100);
    assert_eq!(used(&client), 100 * MIB);
    files.pop();
    eventually(|| (used(&client) == 99 * MIB).then_some(()));
    files.pop();
    assert!(client.memory(DEVICE, 0, ROOM - 98 * MIB).is_ok());
}
