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
pub enum Memory {
    /// This process allocated it, or took it in from outside the container.
    /// `id` is the same for all its duplicates here.
    Own { id: u64, bytes: u64 },
    /// It came by import, or as a duplicate of another process's handle, and this handle has a lock that keeps it charged.
    Kept { lock: u64 },
}

/// A handle of memory that has gone.
pub struct Release {
    pub name: Name,
    pub gpu: Gpu,
    pub memory: Memory,
    /// Whether the process has no duplicate of it left.
    pub is_last: bool,
}

/// Methods that may drop a handle of memory tell `release` of it.
pub struct Objects {
    by_name: Table<Object>,
    /// How many references beyond the first, for own memory that has any.
    duplicates: Table<u32>,
}

impl Objects {
    pub const fn new() -> Self {
        Self { by_name: Table::new(), duplicates: Table::new() }
    }

    pub fn gpu_of(&mut self, name: Name) -> Option<Gpu> {
        self.by_name.get(name.key()).map(|object| object.gpu)
    }

    pub fn set_gpu(&mut self, name: Name, gpu: Gpu) -> Option<()> {
        self.by_name.get(name.key()).map(|object| object.gpu = gpu)
    }

    pub fn memory_of(&mut self, name: Name) -> Option<(Gpu, Memory)> {
        self.by_name.get(name.key()).and_then(|object| Some((object.gpu, object.memory?)))
    }

    pub fn prepare_for(&mut self, name: Name) {
        self.by_name.prefetch(name.key());
    }

    pub fn add_device(&mut self, name: Name, gpu: Gpu, release: impl FnMut(Release)) {
        let device = Object { parent: name.client, grandparent: 0, gpu, born: Moment::next(), memory: None };
        self.insert(name, device, release);
    }

    /// Records memory, or else a subdevice. `None` if the parent is unknown.
    #[inline(always)]
    pub fn add_child(
        &mut self,
        name: Name,
        parent: Handle,
        memory: Option<Memory>,
        release: impl FnMut(Release),
    ) -> Option<()> {
        let &mut Object { parent: grandparent, gpu, .. } = self.by_name.get(name.sibling(parent).key())?;
        self.insert(name, Object { parent, grandparent, gpu, born: Moment::next(), memory }, release);
        Some(())
    }

    /// Records a duplicate of own memory, or of an object that is no memory. `None` for any other source.
    pub fn duplicate(&mut self, name: Name, parent: Handle, source: Name, release: impl FnMut(Release)) -> Option<()> {
        let &mut source = self.by_name.get(source.key())?;
        match source.memory {
            Some(Memory::Own { id, .. }) => self.add_reference(id)?,
            Some(Memory::Kept { .. }) => return None,
            None => {}
        }
        let grandparent = self.by_name.get(name.sibling(parent).key()).map_or(0, |parent| parent.parent);
        self.insert(name, Object { parent, grandparent, born: Moment::next(), ..source }, release);
        Some(())
    }

    /// Keeps own memory charged until one more handle of it is freed.
    pub fn add_reference(&mut self, id: u64) -> Option<()> {
        let count = self.duplicates.get(id).map_or(1, |count| count.saturating_add(1));
        self.duplicates.insert(id, count).map(drop)
    }

    /// Forgets an object or client with its descendants, as they were `before` the driver freed them. Since then
    /// another thread may have used the same handles again.
    #[inline(always)]
    pub fn remove(&mut self, name: Name, before: Moment, release: impl FnMut(Release)) {
        if name.handle == name.client {
            self.remove_descendants(name, before, release);
        } else if let Some(object) = self.by_name.remove_if(name.key(), |object| object.born <= before) {
            self.clean_up_after(name, object, before, release);
        }
    }

    /// An object that cannot be recorded stays charged, which errs on the side of the limit.
    #[inline(always)]
    fn insert(&mut self, name: Name, object: Object, release: impl FnMut(Release)) {
        // The driver never grants a live handle, so an older record is of something freed that we have yet to hear of.
        if let Some(Some(stale)) = self.by_name.insert(name.key(), object) {
            self.clean_up_after(name, stale, object.born, release);
        }
    }

    #[inline(always)]
    fn clean_up_after(&mut self, name: Name, object: Object, before: Moment, mut release: impl FnMut(Release)) {
        match object.memory {
            Some(memory) => release(memory.let_go(name, object.gpu, &mut self.duplicates)),
            None => self.remove_descendants(name, before, release),
        }
    }

    /// Searches all objects, which programs cause only when they give up a GPU.
    #[cold]
    fn remove_descendants(&mut self, ancestor: Name, before: Moment, mut release: impl FnMut(Release)) {
        self.by_name.retain(|key, object| {
            let name = Name::from_key(key);
            let descends = name.client == ancestor.client
                && [name.client, object.parent, object.grandparent].contains(&ancestor.handle);
            let goes = descends && object.born <= before;
            if let (true, Some(memory)) = (goes, object.memory) {
                release(memory.let_go(name, object.gpu, &mut self.duplicates));
            }
            !goes
        });
    }
}

impl Memory {
    pub fn new(bytes: u64) -> Self {
        Self::Own { id: Moment::next().0, bytes }
    }

    #[inline(always)]
    fn let_go(self, name: Name, gpu: Gpu, duplicates: &mut Table<u32>) -> Release {
        let mut is_last = true;
        if let Self::Own { id, .. } = self
            && let Some(count) = duplicates.get(id)
        {
            *count -= 1;
            duplicates.remove_if(id, |count| *count == 0);
            is_last = false;
        }
        Release { name, gpu, memory: self, is_last }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_free_spares_the_next_user_of_its_handle() {
        let (mut objects, released) = (Objects::new(), std::cell::RefCell::new(Vec::new()));
        let note = |release: Release| {
            let Memory::Own { bytes, .. } = release.memory else { unreachable!() };
            released.borrow_mut().push(bytes);
        };
        let name = Name { client: 1, handle: 3 };
        objects.add_device(name.sibling(2), 0, note);
        objects.add_child(name, 2, Some(Memory::new(10)), note);
        let before = Moment::now();
        objects.add_child(name, 2, Some(Memory::new(20)), note);
        objects.remove(name, before, note);
        assert_eq!(*released.borrow(), [10]);
        objects.remove(name, Moment::now(), note);
        assert_eq!(*released.borrow(), [10, 20]);
    }
}
