//! Keys in order and the tensors that they name. No change takes a pass over all of them.

use std::{fmt, iter};

use foldhash::HashSet;
use foldhash::fast::RandomState;
use indexmap::IndexMap;

use crate::error::Result;
use crate::tensor::AnyTensor;
use crate::tree::{Walker, WalkerMut};

type Keys = IndexMap<String, Link, RandomState>;

#[derive(Clone, Default)]
pub(super) struct Table {
    /// A removal in constant time disturbs the map's order, so a ring of links holds the true one.
    keys: Keys,
    /// Where the ring starts.
    first: usize,
    slots: Vec<AnyTensor>,
    /// How many keys name each slot.
    counts: Vec<usize>,
    /// The slots whose tensors are known to be no parameters.
    pub state: HashSet<usize>,
    /// The slots that no key names.
    free: Vec<usize>,
}

/// A key's slot, and the indices of the keys before and after it.
#[derive(Clone, Copy)]
struct Link {
    slot: usize,
    before: usize,
    after: usize,
}

/// A table that has its keys, and waits for its tensors.
pub(super) struct Unfilled(Table);

impl Unfilled {
    pub fn filled(self, slots: Vec<AnyTensor>) -> Table {
        Table { slots, ..self.0 }
    }
}

impl Table {
    /// `keys` differ, and each has the index of its tensor. Every tensor has a key.
    pub fn new<'a>(tensors: Vec<AnyTensor>, keys: impl Iterator<Item = (&'a str, usize)>) -> Self {
        Self::of_keys(tensors.len(), keys).filled(tensors)
    }

    /// The same, for `count` tensors that are still to come.
    pub fn of_keys<'a>(count: usize, keys: impl Iterator<Item = (&'a str, usize)>) -> Unfilled {
        let mut table = Self { counts: vec![0; count], ..Self::default() };
        table.keys.reserve(count);
        keys.for_each(|(key, slot)| drop(table.point(key.into(), slot)));
        Unfilled(table)
    }

    pub fn get(&self, key: &str) -> Option<&AnyTensor> {
        Some(&self.slots[self.keys.get(key)?.slot])
    }

    pub fn get_mut(&mut self, key: &str) -> Option<&mut AnyTensor> {
        Some(&mut self.slots[self.keys.get(key)?.slot])
    }

    /// Gives `key` a tensor of its own, and returns the one that it named.
    pub fn insert(&mut self, key: String, tensor: AnyTensor) -> Option<AnyTensor> {
        // A key that was known to be no parameter stays so with its new tensor.
        let was_state = self.keys.get(&key).is_some_and(|link| self.state.contains(&link.slot));
        let slot = self.free.pop().unwrap_or(self.slots.len());
        match self.slots.get_mut(slot) {
            Some(free) => *free = tensor,
            None => self.slots.push(tensor),
        }
        self.state.extend(was_state.then_some(slot));
        self.counts.resize(self.slots.len(), 0);
        self.point(key, slot)
    }

    /// Makes `alias` name the tensor of `key`, and tells whether there is one.
    pub fn tie(&mut self, alias: &str, key: &str) -> bool {
        let slot = self.keys.get(key).map(|link| link.slot);
        slot.map(|slot| self.point(alias.into(), slot)).is_some()
    }

    pub fn remove(&mut self, key: &str) -> Option<AnyTensor> {
        let (gap, _, &Link { slot, before, after }) = self.keys.get_full(key)?;
        self.join(before, after);
        if self.first == gap {
            self.first = after;
        }
        // The last entry is about to move into the gap, so its neighbours must point there.
        let last = self.keys.len() - 1;
        if last != gap {
            let Link { before, after, .. } = self.keys[last];
            (self.keys[before].after, self.keys[after].before) = (gap, gap);
            if self.first == last {
                self.first = gap;
            }
        }
        self.keys.swap_remove_index(gap);
        Some(self.release(slot))
    }

    /// A key that is there already keeps its place in the order.
    fn point(&mut self, key: String, slot: usize) -> Option<AnyTensor> {
        self.counts[slot] += 1;
        let new = self.keys.len();
        let last = self.keys.get_index(self.first).map_or(new, |(_, first)| first.before);
        let entry = self.keys.entry(key);
        let is_new = entry.index() == new;
        let link = entry.or_insert(Link { slot, before: new, after: new });
        let former = std::mem::replace(&mut link.slot, slot);
        if is_new {
            self.join(last, new);
            self.join(new, self.first);
        }
        (!is_new).then(|| self.release(former))
    }

    fn join(&mut self, before: usize, after: usize) {
        (self.keys[before].after, self.keys[after].before) = (after, before);
    }

    /// Takes note that one key fewer names `slot`.
    fn release(&mut self, slot: usize) -> AnyTensor {
        self.counts[slot] -= 1;
        if self.counts[slot] > 0 {
            return self.slots[slot].clone();
        }
        self.free.push(slot);
        self.state.remove(&slot);
        let nothing = AnyTensor::lazy(self.slots[slot].dtype(), &[]);
        std::mem::replace(&mut self.slots[slot], nothing)
    }

    pub fn iter(&self) -> StateDictIter<'_> {
        StateDictIter { table: self, next: self.first, left: self.keys.len() }
    }

    /// Each key and its tensor, with the position of that tensor's first key if this is not it.
    pub fn entries(&self) -> impl Iterator<Item = (&str, &AnyTensor, Option<usize>)> {
        let mut firsts = vec![None; self.slots.len()];
        in_order(&self.keys, self.first).enumerate().map(move |(n, (key, slot))| {
            let first = *firsts[slot].get_or_insert(n);
            (key, &self.slots[slot], (first != n).then_some(first))
        })
    }

    pub fn walk(&self, walker: &mut Walker<'_>) -> Result<()> {
        in_order(&self.keys, self.first).try_for_each(|(key, slot)| {
            walker.state(self.state.contains(&slot), |walker| match self.counts[slot] {
                1 => walker.field(key, &self.slots[slot]),
                _ => walker.tied_field(key, &self.slots[slot]),
            })
        })
    }

    pub fn walk_mut(&mut self, walker: &mut WalkerMut<'_>) -> Result<()> {
        in_order(&self.keys, self.first).try_for_each(|(key, slot)| match self.counts[slot] {
            1 => walker.field(key, &mut self.slots[slot]),
            _ => walker.tied_field(key, &mut self.slots[slot]),
        })
    }
}

/// Goes once around the ring, and gives each key with its slot.
fn in_order(keys: &Keys, first: usize) -> impl Iterator<Item = (&str, usize)> {
    let ring = iter::successors(keys.get_index(first), |(_, link)| keys.get_index(link.after));
    ring.take(keys.len()).map(|(key, link)| (&**key, link.slot))
}

/// The iterator of [`StateDict::iter`](super::StateDict::iter).
#[derive(Clone)]
pub struct StateDictIter<'a> {
    table: &'a Table,
    next: usize,
    left: usize,
}

impl<'a> Iterator for StateDictIter<'a> {
    type Item = (&'a str, &'a AnyTensor);

    fn next(&mut self) -> Option<Self::Item> {
        self.left = self.left.checked_sub(1)?;
        let (key, link) = self.table.keys.get_index(self.next)?;
        self.next = link.after;
        Some((key, &self.table.slots[link.slot]))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.left, Some(self.left))
    }
}

impl ExactSizeIterator for StateDictIter<'_> {}

impl fmt::Debug for StateDictIter<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.clone()).finish()
    }
}
