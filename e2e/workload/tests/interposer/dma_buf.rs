//! Memory that a dma-buf keeps alive.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use gpu_alloc::client::{Client, by_system_call, open_device};
use sim_driver::abi::*;

use crate::container::{MIB, eventually};
use crate::requests::{DEVICE, ROOM, open, set_up, used};

/// Of the first GPU, in the simulated driver's profiles.
const MINOR: &str = "2";

/// Sends a request to the GPU's own device node.
fn send<R: Request>(client: &Client, mut request: R, is_wrapped: bool) -> R {
    let node = open_device(MINOR).unwrap();
    let mut wrapper = Transfer { escape: R::ESCAPE, size: size_of::<R>() as u32, argument: address(&mut request) };
    let (number, argument) =
        if is_wrapped { (Transfer::NUMBER, address(&mut wrapper)) } else { (R::NUMBER, wrapper.argument) };
    // SAFETY: the number gives the argument's size, and the only pointer is to the request.
    assert_eq!(unsafe { (client.ioctl)(node.as_raw_fd(), number.into(), argument as _) }, 0);
    request
}

fn export(client: &Client, objects: &[Handle], is_short: bool, is_wrapped: bool) -> Result<OwnedFd, Status> {
    let (mut handles, count) = ([0; 128], objects.len() as u32);
    handles[..objects.len()].copy_from_slice(objects);
    macro_rules! send_as {
        ($layout:ident) => {{
            let request =
                $layout { fd: -1, client: client.handle, capacity: count, count, handles, ..$layout::default() };
            let answer = send(client, request, is_wrapped);
            (answer.status, answer.fd)
        }};
    }
    let (status, fd) = if is_short { send_as!(ShortExportDmaBuf) } else { send_as!(ExportDmaBuf) };
    // SAFETY: on success the driver has just made this descriptor.
    gpu_alloc::client::checked(status).map(|()| unsafe { OwnedFd::from_raw_fd(fd) })
}

#[test]
fn memory_stays_charged_after_each_form_of_export() {
    let (_container, client) = set_up();
    let mut kept = Vec::new();
    for (is_short, is_wrapped) in [(false, false), (false, true), (true, false), (true, true)] {
        let handles = [1, 10, 100].map(|size| client.memory(DEVICE, 0, size * MIB).unwrap());
        assert_eq!(export(&client, &[handles[2], 0xbad], is_short, is_wrapped).err(), Some(INVALID_OBJECT_HANDLE));
        kept.push(export(&client, &handles[..2], is_short, is_wrapped).unwrap());
        handles.into_iter().for_each(|handle| client.free(handle).unwrap());
        assert_eq!(used(&client), kept.len() as u64 * 11 * MIB);
    }
}

#[test]
fn imported_memory_stays_charged_too() {
    let (_container, client) = set_up();
    let (importer, file) = (open(client.ioctl), open_device("ctl").unwrap());
    let original = client.memory(DEVICE, 0, ROOM).unwrap();
    client.export(&file, DEVICE, 0, &[original]).unwrap();
    let imported = importer.import(&file, 0, DEVICE).unwrap();
    let dma_buf = export(&importer, &[imported], false, false).unwrap();
    client.free(original).unwrap();
    importer.free(imported).unwrap();
    drop(file);
    assert_eq!(used(&client), ROOM);
    drop((dma_buf, importer));
    assert_eq!(used(&client), 0);
}

#[test]
fn the_driver_frees_the_memory_when_the_dma_buf_is_closed() {
    let (_container, _) = set_up();
    let client = open(by_system_call);
    let free = || client.heap(Heap { parent: DEVICE, function: HEAP_INFO, ..Heap::default() }).unwrap().free;
    let (at_first, memory) = (free(), client.memory(DEVICE, 0, MIB).unwrap());
    let dma_buf = export(&client, &[memory], false, false).unwrap();
    client.free(memory).unwrap();
    assert_eq!(free(), at_first - MIB);
    drop(dma_buf);
    eventually(|| (free() == at_first).then_some(()));
}
