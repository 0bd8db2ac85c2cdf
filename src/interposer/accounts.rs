//! What one process holds, and the shares that pay for it.

use core::ffi::c_int;

use crate::exports::{self, Exports};
use crate::objects::{Gpu, Memory, Moment, Objects, Release};
use crate::rm::{self, Batch, DmaBufExport, Handle, MAX_GPUS, Name, Report, Uuid};
use crate::share::Share;
use crate::table::Table;
use crate::text::explain_refusal;

pub struct Accounts {
    shares: Shares,
    objects: Objects,
    /// The descriptor on which each client lives.
    clients: Table<c_int>,
    /// True until the process makes an address space on a GPU, which CUDA does as it starts and NVML never does.
    pub only_watches: bool,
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

    #[inline(always)]
    fn settle(&mut self, reservation: Reservation, held: u64) {
        if let Some(share) = self.get(reservation.gpu) {
            share.settle(reservation.bytes, held);
        }
    }

    fn exports(&mut self, gpu: Gpu) -> Option<&Exports> {
        self.get(gpu)?.exports()
    }

    /// `fd` is the descriptor of the handles' client.
    fn releaser(&mut self, fd: c_int) -> impl FnMut(Release) {
        move |release| self.release(fd, release)
    }

    #[inline(always)]
    fn release(&mut self, fd: c_int, Release { name, gpu, memory, is_last }: Release) {
        match (memory, self.exports(gpu)) {
            (Memory::Own { id, .. }, Some(exports)) => exports.own_handle_freed(name, id, is_last),
            (Memory::Kept { lock }, Some(exports)) => exports.let_go(fd, lock),
            (_, None) => {}
        }
        if let (Memory::Own { bytes, .. }, true) = (memory, is_last) {
            self.exchange(gpu, bytes, 0);
        }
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
        let shares = Shares([const { None }; MAX_GPUS]);
        Self { shares, objects: Objects::new(), clients: Table::new(), only_watches: true }
    }

    pub fn add_client(&mut self, fd: c_int, client: Handle) {
        self.free(fd, Name { client, handle: client }, Moment::now());
        self.forget_closed_clients(fd);
        self.clients.insert(client.into(), fd);
    }

    pub fn add_device(&mut self, fd: c_int, name: Name, uuid: Uuid) {
        if let Some(gpu) = self.shares.index_of(uuid) {
            self.objects.add_device(name, gpu, self.shares.releaser(fd));
        }
    }

    pub fn add_subdevice(&mut self, fd: c_int, name: Name, device: Handle) {
        self.objects.add_child(name, device, None, self.shares.releaser(fd));
    }

    #[inline(always)]
    pub fn reserve(&mut self, fd: c_int, name: Name, parent: Handle, bytes: u64) -> Option<Reservation> {
        self.objects.prepare_for(name);
        let Some(gpu) = self.objects.gpu_of(name.sibling(parent)) else {
            explain_refusal("the request", "names a device that this process was not seen to open");
            return None;
        };
        let is_granted = self.shares.get(gpu)?.reserve(name.client, bytes)
            || (self.forget_closed_clients(fd) && self.shares.get(gpu)?.reserve(name.client, bytes));
        is_granted.then_some(Reservation { gpu, bytes })
    }

    pub fn cancel(&mut self, reservation: Reservation) {
        self.shares.settle(reservation, 0);
    }

    /// Turns a reservation into memory of the size that the driver really granted.
    #[inline(always)]
    pub fn commit(&mut self, fd: c_int, reservation: Reservation, name: Name, parent: Handle, bytes: u64) {
        // If another thread has freed the parent meanwhile, the memory went with it.
        let held = self
            .objects
            .add_child(name, parent, Some(Memory::new(bytes)), self.shares.releaser(fd))
            .map_or(0, |()| bytes);
        self.shares.settle(reservation, held);
    }

    /// False if the memory does not fit the limit.
    pub fn duplicate(&mut self, fd: c_int, name: Name, parent: Handle, source: Name) -> bool {
        let size = || rm::size_of_video_memory(fd, name);
        self.objects.duplicate(name, parent, source, self.shares.releaser(fd)).is_some()
            || self.keep(fd, name, parent, |exports| exports.keep_duplicate(fd, name, source, size)).is_some()
            // A duplicate within the process brings nothing new into the container.
            || self.clients.get(source.client.into()).is_some()
            || self.adopt(fd, name, parent)
    }

    /// False if some of the memory does not fit the limit.
    pub fn import(&mut self, fd: c_int, client: Handle, batch: Batch) -> bool {
        batch.imported().all(|(place, handle)| {
            let name = Name { client, handle };
            self.keep(fd, name, batch.parent, |exports| exports.keep_import(fd, name, batch.fd, place)).is_some()
                || self.adopt(fd, name, batch.parent)
        })
    }

    /// Each object replaces what was in its place, and a handle of zero only empties that.
    pub fn export(&mut self, client: Handle, batch: Batch) {
        let device = self.objects.gpu_of(Name { client, handle: batch.parent });
        for (place, handle) in batch.objects() {
            let name = Name { client, handle };
            let exported = self.objects.memory_of(name);
            let Some(gpu) = exported.map(|(gpu, _)| gpu).or(device) else { continue };
            let recorded = self.shares.exports(gpu).and_then(|exports| {
                if !batch.is_fresh {
                    exports.empty_place(batch.fd, place);
                }
                exports.keep_export(batch.fd, place, name, exported?.1)
            });
            // An export that cannot be followed stays charged until this process ends.
            if let (None, Some((_, Memory::Own { id, .. }))) = (recorded, exported) {
                self.objects.add_reference(id);
            }
        }
    }

    /// The memory stays charged from here on. A dma-buf has an inode of its own, so no lock tells us of its close.
    #[cold]
    pub fn export_to_dma_buf(&mut self, export: &DmaBufExport) {
        for handle in export.handles() {
            match self.objects.memory_of(Name { client: export.client, handle }) {
                Some((_, Memory::Own { id, .. })) => _ = self.objects.add_reference(id),
                Some((_, Memory::Kept { lock })) => {
                    if let Some(&mut fd) = self.clients.get(export.client.into()) {
                        exports::keep_until_closed(fd, lock);
                    }
                }
                None => {}
            }
        }
    }

    /// Records a handle of memory that the container already pays for. `None` if no GPU's table gives a lock.
    fn keep(&mut self, fd: c_int, name: Name, parent: Handle, lock: impl Fn(&Exports) -> Option<u64>) -> Option<()> {
        let near = self.objects.gpu_of(name.sibling(parent))?;
        // A handle under one GPU's device may be of a peer's memory.
        let mut gpus = [near].into_iter().chain((0..MAX_GPUS as Gpu).filter(|&gpu| gpu != near));
        let (gpu, lock) = gpus.find_map(|gpu| Some((gpu, lock(self.shares.exports(gpu)?)?)))?;
        self.objects.add_child(name, parent, Some(Memory::Kept { lock }), self.shares.releaser(fd))?;
        self.objects.set_gpu(name, gpu)
    }

    /// Charges video memory from outside as if this process had allocated it, since its owner may let go of it unseen.
    /// False if it does not fit.
    fn adopt(&mut self, fd: c_int, name: Name, parent: Handle) -> bool {
        let Some(bytes) = rm::size_of_video_memory(fd, name) else { return true };
        let Some(reservation) = self.reserve(fd, name, parent, bytes) else { return false };
        self.commit(fd, reservation, name, parent, bytes);
        true
    }

    pub fn free(&mut self, fd: c_int, name: Name, before: Moment) {
        self.objects.remove(name, before, self.shares.releaser(fd));
    }

    pub fn report(&mut self, fd: c_int, object: Name) -> Option<Report> {
        self.forget_closed_clients(fd);
        self.shares.get(self.objects.gpu_of(object)?)?.report(self.only_watches)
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
            self.objects.remove(Name { client, handle: client }, Moment::now(), self.shares.releaser(current_fd));
            found = true;
            false
        });
        found
    }
}
