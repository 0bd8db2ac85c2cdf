//! A table of exports that is too large to sweep on every query.

use std::fs::File;

use gpu_alloc::client::{Client, open_device};

use crate::container::{MIB, eventually};
use crate::requests::{DEVICE, ROOM, set_up, used};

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
fn among_many_exports_a_close_counts_soon_for_queries_and_at_once_for_allocations() {
    let (_container, client) = set_up();
    let mut files = exports(&client, 100);
    assert_eq!(used(&client), 100 * MIB);
    files.pop();
    eventually(|| (used(&client) == 99 * MIB).then_some(()));
    files.pop();
    assert!(client.memory(DEVICE, 0, ROOM - 98 * MIB).is_ok());
}
