//! Each form of request, sent through a copy of the library in the test's own process.

use std::io::Write;
use std::os::fd::AsRawFd;
use std::ptr::null_mut;

use gpu_alloc::client::{Client, Ioctl, open_device};
use sim_driver::abi::*;
use vramshare_interposer::layout::{LEDGER, PROCESS_OVERHEAD};

use crate::container::{Container, MIB};

/// What is left of the limit after the overhead.
pub const ROOM: u64 = 1024 * MIB;
pub const DEVICE: Handle = 0xd;
const SUBDEVICE: Handle = 0x5d;

pub fn set_up() -> (Container, Client) {
    let container = Container::with_limit(ROOM + PROCESS_OVERHEAD);
    let client = open(container.load_library());
    (container, client)
}

pub fn open(ioctl: Ioctl) -> Client {
    let client = Client::open(ioctl, 0).unwrap();
    client.subdevice(client.device(DEVICE, 0).unwrap(), SUBDEVICE).unwrap();
    client.address_space(DEVICE).unwrap();
    client
}

pub fn used(client: &Client) -> u64 {
    ROOM - client.sizes(SUBDEVICE, [FB_HEAP_FREE]).unwrap()[0]
}

pub fn heap_allocation(function: u32, bytes: u64, flags: u32, attr: u32) -> Heap {
    let mut request = Heap { parent: DEVICE, function, ..Heap::default() };
    let allocation = request.as_allocation().unwrap();
    (*allocation.flags, *allocation.attr, *allocation.size) = (flags, attr, bytes);
    if function == HEAP_ALLOC_TILED {
        let tiled = request.as_tiled();
        (tiled.height, tiled.pitch, tiled.size) = ((bytes / MIB) as u32, MIB as i32, 0);
    }
    request
}

#[test]
fn freeing_an_ancestor_frees_its_memory_only() {
    let (_container, client) = set_up();
    let other = open(client.ioctl);
    other.memory(SUBDEVICE, 0, MIB).unwrap();
    for (ancestor, left) in [(SUBDEVICE, 11), (DEVICE, 1), (0, 1)] {
        let doomed = open(client.ioctl);
        doomed.memory(DEVICE, 0, 10 * MIB).unwrap();
        doomed.memory(SUBDEVICE, 0, 100 * MIB).unwrap();
        doomed.free(if ancestor == 0 { doomed.handle } else { ancestor }).unwrap();
        assert_eq!(used(&client), left * MIB);
    }
}

#[test]
fn closing_a_descriptor_frees_its_memory() {
    let (_container, client) = set_up();
    open(client.ioctl).memory(DEVICE, 0, ROOM).unwrap();
    assert_eq!(used(&client), 0);
    open(client.ioctl).memory(DEVICE, 0, ROOM).unwrap();
    assert!(client.memory(DEVICE, 0, ROOM).is_ok());
}

#[test]
fn duplicates_are_charged_once_until_the_last_is_freed() {
    let (_container, client) = set_up();
    let other = open(client.ioctl);
    let original = client.memory(DEVICE, 0, ROOM).unwrap();
    let near = client.dup(SUBDEVICE, 0, client.handle, original).unwrap();
    other.dup(DEVICE, 0, client.handle, near).unwrap();
    for handle in [original, near] {
        client.free(handle).unwrap();
        assert_eq!(used(&client), ROOM);
    }
    other.free(DEVICE).unwrap();
    assert_eq!(used(&client), 0);
}

#[test]
fn each_place_of_an_exported_file_keeps_its_own_memory() {
    let (_container, client) = set_up();
    let (file, other_file) = (open_device("ctl").unwrap(), open_device("ctl").unwrap());
    let handles = [1, 10, 100, 200].map(|size| client.memory(DEVICE, 0, size * MIB).unwrap());
    client.export(&file, DEVICE, 1, &handles[..2]).unwrap();
    client.export(&other_file, DEVICE, 2, &handles[2..3]).unwrap();
    handles[..3].iter().for_each(|handle| client.free(*handle).unwrap());
    assert_eq!(used(&client), 311 * MIB);

    let imported = client.import(&file, 2, DEVICE).unwrap();
    client.export(&file, DEVICE, 1, &[handles[3], 0]).unwrap();
    client.free(handles[3]).unwrap();
    assert_eq!(used(&client), 310 * MIB, "the first was replaced, and the second lives on as an import");
    client.free(imported).unwrap();
    drop(other_file);
    assert_eq!(used(&client), 200 * MIB);
    drop(file);
    assert_eq!(used(&client), 0);
}

#[test]
fn a_single_export_keeps_its_memory_and_is_never_replaced() {
    let (_container, client) = set_up();
    let file = open_device("ctl").unwrap();
    for (size, outcome) in [(1, Ok(())), (10, Err(STATE_IN_USE))] {
        let object = client.memory(DEVICE, 0, size * MIB).unwrap();
        let mut params = ExportOne { device: DEVICE, object, fd: file.as_raw_fd(), ..ExportOne::default() };
        // SAFETY: the parameters hold no pointer.
        assert_eq!(unsafe { client.control(client.handle, &mut params) }, outcome);
        client.free(object).unwrap();
        assert_eq!(used(&client), MIB);
    }
    drop(file);
    assert_eq!(used(&client), 0);
}

#[test]
fn a_handle_that_is_used_again_is_not_taken_for_its_exported_forerunner() {
    let (_container, client) = set_up();
    let files = [1, 10].map(|size| {
        let file = open_device("ctl").unwrap();
        client.memory(DEVICE, 7, size * MIB).unwrap();
        let duplicate = client.dup(DEVICE, 0, client.handle, 7).unwrap();
        client.export(&file, DEVICE, 0, &[7, duplicate]).unwrap();
        [7, duplicate].into_iter().for_each(|handle| client.free(handle).unwrap());
        file
    });
    assert_eq!(used(&client), 11 * MIB);
    let [first, _second] = files;
    drop(first);
    assert_eq!(used(&client), 10 * MIB);
}

#[test]
fn closed_exports_make_room_in_the_table() {
    let (container, client) = set_up();
    for _ in 0..300 {
        let handle = client.memory(DEVICE, 0, MIB).unwrap();
        client.export(&open_device("ctl").unwrap(), DEVICE, 0, &[handle]).unwrap();
        client.free(handle).unwrap();
    }
    let entries_ever_used = std::fs::read(container.second_file(0, LEDGER)).unwrap()[..8].try_into().unwrap();
    assert!(u64::from_ne_bytes(entries_ever_used) <= 4);
}

#[test]
fn heap_control_is_charged_for_video_memory_only() {
    let (_container, client) = set_up();
    for function in [HEAP_ALLOC_SIZE, HEAP_ALLOC_TILED, HEAP_ALLOC_RANGE] {
        assert_eq!(client.heap(heap_allocation(function, ROOM + MIB, 0, 0)).err(), Some(NO_MEMORY));
        let mut granted = client.heap(heap_allocation(function, ROOM, 0, 0)).unwrap();
        for (flags, attr) in [(FLAG_VIRTUAL, 0), (0, ATTR_LOCATION_PCI), (0, ATTR_LOCATION_ANY)] {
            client.heap(heap_allocation(function, 2 * ROOM, flags, attr)).unwrap();
        }
        assert_eq!(used(&client), ROOM);

        let mut free = Heap { parent: DEVICE, function: HEAP_FREE, ..Heap::default() };
        free.as_free().handle = *granted.as_allocation().unwrap().handle;
        client.heap(free).unwrap();
        assert_eq!(used(&client), 0);
    }
}

#[test]
fn short_and_wrapped_requests_are_charged_at_the_size_granted() {
    let (_container, client) = set_up();
    let allocate = |size, wrapped| {
        let mut params = MemoryParams { size, alignment: 2 * MIB, ..MemoryParams::default() };
        let (parent, class, params) = (DEVICE, CLASS_VIDEO_MEMORY, address(&mut params));
        let mut request = ShortAlloc { client: client.handle, parent, class, params, ..ShortAlloc::default() };
        let (escape, size) = (ShortAlloc::ESCAPE, size_of::<ShortAlloc>() as u32);
        // SAFETY: the pointers are to the locals above.
        unsafe {
            if wrapped {
                client.send(Transfer { escape, size, argument: address(&mut request) }).unwrap();
            } else {
                request = client.send(request).unwrap();
            }
        }
        request.status
    };
    for wrapped in [false, true] {
        assert_eq!([1, ROOM, u64::MAX].map(|size| allocate(size, wrapped)), [OK, NO_MEMORY, NO_MEMORY]);
    }
    assert_eq!(used(&client), 4 * MIB);
}

#[test]
fn every_form_of_query_shows_the_share() {
    let (_container, client) = set_up();
    client.memory(DEVICE, 0, 24 * MIB).unwrap();
    let (total, free) = (ROOM + PROCESS_OVERHEAD, 1000 * MIB);
    let totals = [FB_RAM_SIZE, FB_TOTAL_RAM_SIZE, FB_HEAP_SIZE, FB_USABLE_RAM_SIZE];
    assert_eq!(client.sizes(SUBDEVICE, totals), Ok([total; 4]));

    let (bar1_size, untouched) = (5, u32::MAX);
    let mut entries = [FB_HEAP_SIZE, bar1_size, FB_HEAP_FREE].map(|index| FbEntry { index, value: untouched });
    // SAFETY: the list is as long as the count.
    unsafe { client.control(SUBDEVICE, &mut FbInfo { count: 3, entries: address(&mut entries) }) }.unwrap();
    assert_eq!(entries.map(|entry| entry.value), [(total >> 10) as u32, untouched, (free >> 10) as u32]);

    let heap = client.heap(Heap { parent: DEVICE, function: HEAP_INFO, ..Heap::default() }).unwrap();
    assert_eq!((heap.total, heap.free), (total, free));
}

#[test]
fn faulty_requests_get_the_drivers_own_answer() {
    let (_container, client) = set_up();
    let memory = client.memory(DEVICE, 0, MIB).unwrap();
    assert_eq!(client.free(0xbad), Err(INVALID_OBJECT_HANDLE));
    assert_eq!(client.memory(DEVICE, memory, 2 * MIB), Err(INVALID_OBJECT_HANDLE));
    // SAFETY: null pointers are the driver's to reject.
    unsafe {
        let alloc = Alloc { client: client.handle, parent: DEVICE, class: CLASS_VIDEO_MEMORY, ..Alloc::default() };
        assert_eq!(client.send(alloc).unwrap().status, INVALID_ARGUMENT);
        assert_eq!(client.control(SUBDEVICE, &mut FbInfo { count: 1, entries: 0 }), Err(INVALID_ARGUMENT));
        let mut overlong = FbInfoV2 { count: u32::MAX, ..FbInfoV2::default() };
        assert_eq!(client.control(SUBDEVICE, &mut overlong), Err(INVALID_ARGUMENT));
        assert!(client.send(Transfer { escape: Alloc::ESCAPE, size: 48, argument: 0 }).is_err());
    }
    assert_eq!(used(&client), MIB);
}

#[test]
fn other_descriptors_pass_through_unread() {
    let (reader, mut writer) = std::io::pipe().unwrap();
    let (_container, client) = set_up();
    writer.write_all(b"abc").unwrap();
    let mut waiting = 0;
    let failure = |result| (result, std::io::Error::last_os_error().raw_os_error().unwrap());
    // SAFETY: the first call gets its integer, and the others fail before anything is read.
    unsafe {
        assert_eq!((client.ioctl)(reader.as_raw_fd(), libc::FIONREAD, (&raw mut waiting).cast()), 0);
        assert_eq!(failure((client.ioctl)(-1, libc::FIONREAD, null_mut())), (-1, libc::EBADF));
        assert_eq!(failure((client.ioctl)(reader.as_raw_fd(), Alloc::NUMBER.into(), 8 as _)), (-1, libc::ENOTTY));
    }
    assert_eq!(waiting, 3);
}

#[test]
fn threads_that_reuse_handles_keep_the_accounts_exact() {
    let (_container, client) = set_up();
    let churn = || {
        for handle in (1..=3).cycle().take(500) {
            if client.memory(DEVICE, handle, 300 * MIB).is_ok() {
                client.free(handle).unwrap();
            }
        }
    };
    std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(churn))));
    assert_eq!(used(&client), 0);
    let held: Vec<_> = (0..1024).map(|_| client.memory(DEVICE, 0, MIB).unwrap()).collect();
    assert_eq!(client.memory(DEVICE, 0, 1), Err(NO_MEMORY));
    held.into_iter().for_each(|handle| client.free(handle).unwrap());
    assert_eq!(used(&client), 0);
}
