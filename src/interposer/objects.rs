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

    fn next() -> Self {
        Self(CLOCK.fetch_add(1, Relaxed) + 1)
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

    /// Records a device or subdevice, or with `bytes` memory.
    pub fn add(&mut self, name: Name, parent: Handle, gpu: Gpu, bytes: Option<u64>, release: impl FnMut(Gpu, u64)) {
        let born = Moment::next();
        let memory = bytes.map(|bytes| Memory { id: born.0, bytes });
        self.insert(name, Object { parent, grandparent: 0, gpu, born, memory }, release);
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
        self.insert(name, Object { parent, born: Moment::next(), ..source }, release);
    }

    /// Forgets an object or client with its descendants, as they were `before` the driver freed them. Since then
    /// another thread may have used the same handles again.
    pub fn remove(&mut self, name: Name, before: Moment, mut release: impl FnMut(Gpu, u64)) {
        let Self { by_name, duplicates } = self;
        let mut let_go = |object: Object| {
            let Some(Memory { id, bytes }) = object.memory else { return };
            match duplicates.get(id) {
                None => release(object.gpu, bytes),
                Some(1) => drop(duplicates.remove(id)),
                Some(count) => *count -= 1,
            }
        };
        let is_client = name.handle == name.client;
        if !is_client {
            let Some(&mut object) = by_name.get(key(name)).filter(|object| object.born <= before) else { return };
            by_name.remove(key(name));
            // Memory has no descendants of interest, which spares the common case the search below.
            if object.memory.is_some() {
                return let_go(object);
            }
        }
        by_name.retain(|key, object| {
            let descends = is_client || object.parent == name.handle || object.grandparent == name.handle;
            let goes = (key >> 32) as Handle == name.client && descends && object.born <= before;
            if goes {
                let_go(*object);
            }
            !goes
        });
    }

    /// An object that cannot be recorded stays charged, which errs on the side of the limit.
    fn insert(&mut self, name: Name, object: Object, release: impl FnMut(Gpu, u64)) {
        // The driver never grants a live handle, so an older record is of something freed that we have yet to hear of.
        self.remove(name, Moment::now(), release);
        let grandparent = self.by_name.get(key(name.sibling(object.parent))).map_or(0, |parent| parent.parent);
        self.by_name.insert(key(name), Object { grandparent, ..object });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_free_spares_the_next_user_of_its_handle() {
        let (mut objects, mut released) = (Objects::new(), Vec::new());
        let name = Name { client: 1, handle: 3 };
        objects.add(name, 2, 0, Some(10), |_, bytes| released.push(bytes));
        let before = Moment::now();
        objects.add(name, 2, 0, Some(20), |_, bytes| released.push(bytes));
        objects.remove(name, before, |_, bytes| released.push(bytes));
        assert_eq!(released, [10]);
        objects.remove(name, Moment::now(), |_, bytes| released.push(bytes));
        assert_eq!(released, [10, 20]);
    }
}
