//! A hash table in pages of its own, since the program's allocator may be what called `ioctl`.

use core::marker::PhantomData;
use core::ptr::NonNull;

use crate::sys::{self, Mapping};

const FIRST_CAPACITY: usize = 64;

type Bucket<V> = Option<(u64, V)>;

/// Linear probing, at most half full. Removal closes the gap, so lookups stay short however long the table lives.
pub struct Table<V> {
    mapping: Option<Mapping>,
    /// Zero or a power of two.
    capacity: usize,
    length: usize,
    values: PhantomData<V>,
}

impl<V: Copy> Table<V> {
    pub const fn new() -> Self {
        Self { mapping: None, capacity: 0, length: 0, values: PhantomData }
    }

    pub fn get(&mut self, key: u64) -> Option<&mut V> {
        let index = self.place_of(key)?;
        self.buckets().get_mut(index)?.as_mut().map(|(_, value)| value)
    }

    /// Returns the value that it replaced. Fails only when the system is out of memory.
    pub fn insert(&mut self, key: u64, value: V) -> Option<Option<V>> {
        if self.length >= self.capacity / 2 {
            self.grow()?;
        }
        self.put(key, value)
    }

    pub fn remove_if(&mut self, key: u64, goes: impl FnOnce(&mut V) -> bool) -> Option<V> {
        let index = self.place_of(key)?;
        let (_, value) = self.buckets().get_mut(index)?.as_mut()?;
        if goes(value) { self.remove_at(index) } else { None }
    }

    /// Starts loading the key's bucket, which in a large table is seldom cached.
    pub fn prefetch(&mut self, key: u64) {
        let index = self.home_of(key);
        sys::prefetch(self.buckets().as_ptr().wrapping_add(index));
        sys::prefetch(self.buckets().as_ptr().wrapping_add(index + 1));
    }

    /// Removes the entries for which `keep` is false. It may see an entry that it keeps twice.
    pub fn retain(&mut self, mut keep: impl FnMut(u64, &mut V) -> bool) {
        let mut index = 0;
        while let Some(bucket) = self.buckets().get_mut(index) {
            if bucket.as_mut().is_none_or(|(key, value)| keep(*key, value)) {
                index += 1;
            } else {
                self.remove_at(index);
            }
        }
    }

    fn put(&mut self, key: u64, value: V) -> Option<Option<V>> {
        let index = self.place_of(key)?;
        let replaced = self.buckets().get_mut(index)?.replace((key, value));
        self.length += usize::from(replaced.is_none());
        Some(replaced.map(|(_, value)| value))
    }

    /// The bucket that holds the key, or else the one that would.
    fn place_of(&mut self, key: u64) -> Option<usize> {
        let mut index = self.home_of(key);
        while self.buckets().get(index)?.as_ref().is_some_and(|(other, _)| *other != key) {
            index = self.wrap(index + 1);
        }
        Some(index)
    }

    #[inline(always)]
    fn remove_at(&mut self, mut gap: usize) -> Option<V> {
        let (_, value) = self.buckets().get_mut(gap)?.take()?;
        self.length -= 1;
        let mut index = self.wrap(gap + 1);
        while let Some(&Some((key, _))) = self.buckets().get(index) {
            let passed_the_gap = self.wrap(index.wrapping_sub(self.home_of(key))) >= self.wrap(index.wrapping_sub(gap));
            if passed_the_gap {
                *self.buckets().get_mut(gap)? = self.buckets().get_mut(index)?.take();
                gap = index;
            }
            index = self.wrap(index + 1);
        }
        Some(value)
    }

    #[cold]
    fn grow(&mut self) -> Option<()> {
        let capacity = FIRST_CAPACITY.max(self.capacity * 2);
        let mapping = Mapping::zeroed(capacity * size_of::<Bucket<V>>()).ok()?;
        // SAFETY: the mapping has room for this many buckets.
        (0..capacity).for_each(|index| unsafe { mapping.start::<Bucket<V>>().add(index).write(None) });
        let mut old = core::mem::replace(self, Self { mapping: Some(mapping), capacity, ..Self::new() });
        old.buckets().iter().flatten().try_for_each(|&(key, value)| self.put(key, value).map(drop))
    }

    /// Fibonacci hashing, which spreads the consecutive handles that programs use.
    fn home_of(&self, key: u64) -> usize {
        ((u128::from(key.wrapping_mul(0x9e37_79b9_7f4a_7c15)) * self.capacity as u128) >> 64) as usize
    }

    fn wrap(&self, index: usize) -> usize {
        index & self.capacity.wrapping_sub(1)
    }

    fn buckets(&mut self) -> &mut [Bucket<V>] {
        let start = self.mapping.as_ref().map_or(NonNull::dangling().as_ptr(), Mapping::start);
        // SAFETY: `grow` wrote this many buckets, and without a mapping there are none.
        unsafe { core::slice::from_raw_parts_mut(start, self.capacity) }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn agrees_with_a_hash_map(
            keys in prop::collection::vec(any::<u64>(), 100),
            steps in prop::collection::vec((0..20, 0..100_usize, any::<u8>()), 0..400),
        ) {
            let (mut table, mut model) = (Table::new(), HashMap::new());
            for (step, key, value) in steps.into_iter().map(|(step, index, value)| (step, keys[index], value)) {
                match step {
                    0 => {
                        table.retain(|_, kept| *kept % 4 != value % 4);
                        model.retain(|_, kept| *kept % 4 != value % 4);
                    }
                    1..6 => prop_assert_eq!(table.remove_if(key, |_| true), model.remove(&key)),
                    _ => prop_assert_eq!(table.insert(key, value).unwrap(), model.insert(key, value)),
                }
                prop_assert_eq!(table.length, model.len());
            }
            for key in keys {
                prop_assert_eq!(table.get(key), model.get_mut(&key));
            }
        }
    }
}
