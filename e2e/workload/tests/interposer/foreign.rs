//! Memory that comes from outside the container, by import or duplicate.

use std::os::fd::AsRawFd;

use gpu_alloc::client::{by_system_call, open_device};
use sim_driver::abi::*;

use crate::container::MIB;
use crate::exports::export;
use crate::program::Library;
use crate::requests::{DEVICE, ROOM, heap_allocation, open, set_up, used};

crate::under_each_library!(an_import_is_charged_to_the_importer_while_it_keeps_it);

fn an_import_is_charged_to_the_importer_while_it_keeps_it(library: Library) {
    let container = library.container(4096 * MIB);
    let mut importer = library.start();
    importer.expect("info -> total 4096 free 3840");
    container.stop_preloading();
    let mut outsider = library.holding("2Gi");
    importer.expect(&format!("import {} -> imported", export(&mut outsider)));
    outsider.expect("close -> closed\nfree -> freed\nalloc 2Gi -> granted");
    importer.expect("info -> total 4096 free 1792");

    let import = format!("import {}", export(&mut outsider));
    let refusal = importer.ask(&import);
    let expected = match library {
        Library::None => "status 0x51",
        Library::Cuda("real-r535" | "real-r550") => "CUDA_ERROR_INVALID_DEVICE",
        Library::Cuda(_) => "CUDA_ERROR_OUT_OF_MEMORY",
    };
    assert!(refusal.ends_with(expected), "{refusal}");
    importer.expect(&format!("free -> freed\n{import} -> imported\nfree -> freed\ninfo -> total 4096 free 3840"));
}

#[test]
fn a_duplicate_is_charged_once_however_it_is_passed_on() {
    let (_container, client) = set_up();
    let (outsider, sibling, file) = (open(by_system_call), open(client.ioctl), open_device("ctl").unwrap());
    let source = outsider.memory(DEVICE, 0, ROOM).unwrap();
    let first = client.dup(DEVICE, 0, outsider.handle, source).unwrap();
    outsider.free(source).unwrap();
    let second = sibling.dup(DEVICE, 0, client.handle, first).unwrap();
    sibling.export(&file, DEVICE, 0, &[second]).unwrap();
    let third = client.import(&file, 0, DEVICE).unwrap();
    drop(file);
    for (holder, handle) in [(&client, first), (&sibling, second), (&client, third)] {
        assert_eq!(used(&client), ROOM);
        holder.free(handle).unwrap();
    }
    assert_eq!(used(&client), 0);
}

#[test]
fn what_does_not_fit_leaves_no_handle_or_charge() {
    let (_container, client) = set_up();
    let (outsider, file) = (open(by_system_call), open_device("ctl").unwrap());
    let [small, large] = [MIB, 2 * ROOM].map(|size| outsider.memory(DEVICE, 0, size).unwrap());
    assert_eq!(client.dup(DEVICE, 1, outsider.handle, large), Err(NO_MEMORY));
    assert_eq!(client.free(1), Err(INVALID_OBJECT_HANDLE));

    // The driver ignores the handle that is offered for an empty place, so that one must survive.
    let own = client.memory(DEVICE, 0, 10 * MIB).unwrap();
    outsider.export(&file, DEVICE, 0, &[small, 0, large, small]).unwrap();
    let mut params = ImportMany { fd: file.as_raw_fd(), parent: DEVICE, count: 4, ..ImportMany::default() };
    params.objects[..4].copy_from_slice(&[1, own, 2, 3]);
    // SAFETY: the parameters hold no pointer.
    assert_eq!(unsafe { client.control(client.handle, &mut params) }, Err(NO_MEMORY));
    assert_eq!(used(&client), 10 * MIB);
    assert_eq!([1, 2, 3].map(|handle| client.free(handle)), [Err(INVALID_OBJECT_HANDLE); 3]);
    assert_eq!(client.free(own), Ok(()));
}

#[test]
fn other_objects_than_video_memory_are_not_charged() {
    let (_container, client) = set_up();
    let (outsider, file) = (open(by_system_call), open_device("ctl").unwrap());
    let mut granted = outsider.heap(heap_allocation(HEAP_ALLOC_SIZE, 2 * ROOM, 0, ATTR_LOCATION_PCI)).unwrap();
    let system_memory = *granted.as_allocation().unwrap().handle;
    outsider.export(&file, DEVICE, 0, &[system_memory]).unwrap();
    client.import(&file, 0, DEVICE).unwrap();
    for source in [system_memory, outsider.address_space(DEVICE).unwrap()] {
        client.dup(DEVICE, 0, outsider.handle, source).unwrap();
    }
    assert_eq!(used(&client), 0);
}

#[test]
fn a_duplicate_of_the_processs_own_uncharged_memory_is_not_charged() {
    let (_container, mut client) = set_up();
    let through_library = std::mem::replace(&mut client.ioctl, by_system_call);
    let unseen = client.memory(DEVICE, 0, 2 * ROOM).unwrap();
    client.ioctl = through_library;
    client.dup(DEVICE, 0, client.handle, unseen).unwrap();
    assert_eq!(used(&client), 0);
}

#[test]
fn the_containers_own_memory_is_not_charged_again_under_a_peer_gpu() {
    let (container, client) = set_up();
    container.add_share(1, 0);
    let (peer, file) = (client.device(0, 1).unwrap(), open_device("ctl").unwrap());
    let original = client.memory(DEVICE, 0, ROOM).unwrap();
    client.export(&file, DEVICE, 0, &[original]).unwrap();
    let imported = client.import(&file, 0, peer).unwrap();
    client.free(original).unwrap();
    drop(file);
    assert_eq!(used(&client), ROOM);
    client.free(imported).unwrap();
    assert_eq!(used(&client), 0);
}
