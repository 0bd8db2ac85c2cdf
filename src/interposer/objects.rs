//! The part of the driver's object tree that matters for memory: devices, their subdevices, and memory under either.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use crate::rm::{Handle, Name};
use crate::table::Table;

/// Counts recorded objects. It is read without the process's lock.
static CLOCK: AtomicU64 = AtomicU64::new(0);

/// Orders a free against the creation of objects.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub struct Moment(u64);

impl Moment {
    pub fn now() -> Self {
        Self(CLOCK.load(Relaxed))
    }

    /// Only the holder of the lock writes, so this need not be one atomic step.
    fn next() -> Self {
        let next = CLOCK.load(Relaxed) + 1;
        CLOCK.store(next, Relaxed);
        Self(next)
    }
}

/// An index into the process's GPUs.
pub type Gpu = u8;

#[derive(Clone, Copy)]
struct Object {
    parent: Handle,
    grandparent: Handle,
    gpu: Gpu,
    born: Moment,
    memory: Option<Memory>,
}

#[derive(Clone, Copy)]
struct Memory {
    /// The same for all duplicates.
    id: u64,
    bytes: u64,
}

/// Methods that may drop the last reference to memory pass its GPU and size to `release`.
pub struct Objects {
    by_name: Table<Object>,
    /// How many references beyond the first, for memory that has any.
    duplicates: Table<u32>,
}

fn key(name: Name) -> u64 {
    u64::from(name.client) << 32 | u64::from(name.handle)
}

impl Objects {
    pub const fn new() -> Self {
        Self { by_name: Table::new(), duplicates: Table::new() }
    }

    pub fn gpu_of(&mut self, name: Name) -> Option<Gpu> {
        self.by_name.get(key(name)).map(|object| object.gpu)
    }

    pub fn prepare_for(&mut self, name: Name) {
        self.by_name.prefetch(key(name));
    }

    pub fn add_device(&mut self, name: Name, gpu: Gpu, release: impl FnMut(Gpu, u64)) {
        let device = Object { parent: name.client, grandparent: 0, gpu, born: Moment::next(), memory: None };
        self.insert(name, device, release);
    }

    /// Records memory of this size, or else a subdevice. `None` if the parent is unknown.
    #[inline(always)]
    pub fn add_child(
        &mut self,
        name: Name,
        parent: Handle,
        bytes: Option<u64>,
        release: impl FnMut(Gpu, u64),
    ) -> Option<()> {
        let &mut Object { parent: grandparent, gpu, .. } = self.by_name.get(key(name.sibling(parent)))?;
        let born = Moment::next();
        let memory = bytes.map(|bytes| Memory { id: born.0, bytes });
        self.insert(name, Object { parent, grandparent, gpu, born, memory }, release);
        Some(())
    }

    /// Memory of another process is unknown here, and stays charged to its creator.
    pub fn duplicate(&mut self, name: Name, parent: Handle, source: Name, release: impl FnMut(Gpu, u64)) {
        let Some(&mut source) = self.by_name.get(key(source)) else { return };
        if let Some(Memory { id, .. }) = source.memory {
            let count = self.duplicates.get(id).map_or(1, |count| count.saturating_add(1));
            if self.duplicates.insert(id, count).is_none() {
                return;
            }
        }
        let grandparent = self.by_name.get(key(name.sibling(parent))).map_or(0, |parent| parent.parent);
        self.insert(name, Object { parent, grandparent, born: Moment::next(), ..source }, release);
    }

    /// Forgets an object or client with its descendants, as they were `before` the driver freed them. Since then
    /// another thread may have used the same handles again.
    #[inline(always)]
    pub fn remove(&mut self, name: Name, before: Moment, release: impl FnMut(Gpu, u64)) {
        if name.handle == name.client {
            self.remove_descendants(name, before, release);
        } else if let Some(object) = self.by_name.remove_if(key(name), |object| object.born <= before) {
            self.clean_up_after(name, object, before, release);
        }
    }

    /// An object that cannot be recorded stays charged, which errs on the side of the limit.
    #[inline(always)]
    fn insert(&mut self, name: Name, object: Object, release: impl FnMut(Gpu, u64)) {
        // The driver never grants a live handle, so an older record is of something freed that we have yet to hear of.
        if let Some(Some(stale)) = self.by_name.insert(key(name), object) {
            self.clean_up_after(name, stale, object.born, release);
        }
    }

    #[inline(always)]
    fn clean_up_after(&mut self, name: Name, object: Object, before: Moment, release: impl FnMut(Gpu, u64)) {
        match object.memory {
            Some(memory) => memory.let_go(object.gpu, &mut self.duplicates, release),
            None => self.remove_descendants(name, before, release),
        }
    }

    /// Searches all objects, which programs cause only when they give up a GPU.
    #[cold]
    fn remove_descendants(&mut self, ancestor: Name, before: Moment, mut release: impl FnMut(Gpu, u64)) {
        self.by_name.retain(|key, object| {
            let client = (key >> 32) as Handle;
            let descends =
                client == ancestor.client && [client, object.parent, object.grandparent].contains(&ancestor.handle);
            let goes = descends && object.born <= before;
            if let (true, Some(memory)) = (goes, object.memory) {
                memory.let_go(object.gpu, &mut self.duplicates, &mut release);
            }
            !goes
        });
    }
}

impl Memory {
    #[inline(always)]
    fn let_go(self, gpu: Gpu, duplicates: &mut Table<u32>, release: impl FnOnce(Gpu, u64)) {
        match duplicates.get(self.id) {
            None => release(gpu, self.bytes),
            Some(count) => {
                *count -= 1;
                duplicates.remove_if(self.id, |count| *count == 0);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_free_spares_the_next_user_of_its_handle() {
        let (mut objects, mut released) = (Objects::new(), Vec::new());
        let name = Name { client: 1, handle: 3 };
        objects.add_device(name.sibling(2), 0, |_, bytes| released.push(bytes));
        objects.add_child(name, 2, Some(10), |_, bytes| released.push(bytes));
        let before = Moment::now();
        objects.add_child(name, 2, Some(20), |_, bytes| released.push(bytes));
        objects.remove(name, before, |_, bytes| released.push(bytes));
        assert_eq!(released, [10]);
        objects.remove(name, Moment::now(), |_, bytes| released.push(bytes));
        assert_eq!(released, [10, 20]);
    }
}
