//! What one process holds, and the shares that pay for it.

use core::ffi::c_int;

use crate::objects::{Gpu, Moment, Objects};
use crate::rm::{self, Handle, MAX_GPUS, Name, Report, Uuid};
use crate::share::Share;
use crate::table::Table;
use crate::text::explain_refusal;

pub struct Accounts {
    shares: Shares,
    objects: Objects,
    /// The descriptor on which each client lives.
    clients: Table<c_int>,
}

/// By [`Gpu`], in the order of first use.
struct Shares([Option<Share>; MAX_GPUS]);

impl Shares {
    fn index_of(&mut self, uuid: Uuid) -> Option<Gpu> {
        let is_same = |share: &Share| share.uuid.iter().eq(&uuid);
        self.0.iter_mut().position(|share| is_same(share.get_or_insert_with(|| Share::new(uuid)))).map(|at| at as Gpu)
    }

    fn get(&mut self, gpu: Gpu) -> Option<&mut Share> {
        self.0.get_mut(usize::from(gpu))?.as_mut()
    }

    fn exchange(&mut self, gpu: Gpu, old: u64, new: u64) {
        if let Some(share) = self.get(gpu) {
            share.exchange(old, new);
        }
    }

    fn releaser(&mut self) -> impl FnMut(Gpu, u64) {
        |gpu, bytes| self.exchange(gpu, bytes, 0)
    }
}

/// Bytes charged for an allocation that the driver has yet to answer.
#[derive(Clone, Copy)]
pub struct Reservation {
    gpu: Gpu,
    bytes: u64,
}

impl Accounts {
    pub const fn new() -> Self {
        Self { shares: Shares([const { None }; MAX_GPUS]), objects: Objects::new(), clients: Table::new() }
    }

    pub fn add_client(&mut self, fd: c_int, client: Handle) {
        self.free(Name { client, handle: client }, Moment::now());
        self.forget_closed_clients(fd);
        self.clients.insert(client.into(), fd);
    }

    pub fn add_device(&mut self, name: Name, uuid: Uuid) {
        if let Some(gpu) = self.shares.index_of(uuid) {
            self.objects.add_device(name, gpu, self.shares.releaser());
        }
    }

    pub fn add_subdevice(&mut self, name: Name, device: Handle) {
        self.objects.add_child(name, device, None, self.shares.releaser());
    }

    pub fn reserve(&mut self, fd: c_int, name: Name, parent: Handle, bytes: u64) -> Option<Reservation> {
        self.objects.prepare_for(name);
        let Some(gpu) = self.objects.gpu_of(name.sibling(parent)) else {
            explain_refusal("the request", "names a device that this process was not seen to open");
            return None;
        };
        let is_granted = self.shares.get(gpu)?.reserve(bytes)
            || (self.forget_closed_clients(fd) && self.shares.get(gpu)?.reserve(bytes));
        is_granted.then_some(Reservation { gpu, bytes })
    }

    pub fn cancel(&mut self, reservation: Reservation) {
        self.shares.exchange(reservation.gpu, reservation.bytes, 0);
    }

    /// Turns a reservation into memory of the size that the driver really granted.
    pub fn settle(&mut self, reservation: Reservation, name: Name, parent: Handle, bytes: u64) {
        // If another thread has freed the parent meanwhile, the memory went with it.
        let held = self.objects.add_child(name, parent, Some(bytes), self.shares.releaser()).map_or(0, |()| bytes);
        if held != reservation.bytes {
            self.shares.exchange(reservation.gpu, reservation.bytes, held);
        }
    }

    pub fn duplicate(&mut self, name: Name, parent: Handle, source: Name) {
        self.objects.duplicate(name, parent, source, self.shares.releaser());
    }

    pub fn free(&mut self, name: Name, before: Moment) {
        self.objects.remove(name, before, self.shares.releaser());
    }

    pub fn report(&mut self, fd: c_int, object: Name) -> Option<Report> {
        self.forget_closed_clients(fd);
        self.shares.get(self.objects.gpu_of(object)?)?.report()
    }

    /// Closing a descriptor frees its clients without any `ioctl`, so the driver has to be asked. Says if any had gone.
    #[cold]
    fn forget_closed_clients(&mut self, current_fd: c_int) -> bool {
        let mut found = false;
        self.clients.retain(|client, fd| {
            let client = client as Handle;
            // The program may have moved on to a duplicate of the descriptor.
            if let Some(live_fd) = [*fd, current_fd].into_iter().find(|&fd| rm::has_client(fd, client)) {
                *fd = live_fd;
                return true;
            }
            self.objects.remove(Name { client, handle: client }, Moment::now(), self.shares.releaser());
            found = true;
            false
        });
        found
    }
}
