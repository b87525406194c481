//! Something for each of some leaves, found again in a later walk.

use super::LeafId;
use crate::error::{Result, bail};

/// A map from leaves that is fastest when they are asked for in the order in which they were added,
/// as they are when `walk_mut` mirrors `walk`.
#[derive(Debug)]
pub(crate) struct ByLeaf<T> {
    ids: Vec<LeafId>,
    /// `None` once taken.
    pub items: Vec<Option<T>>,
    next: usize,
    /// The indices in the order of their ids, made when first needed.
    sorted: Vec<usize>,
}

impl<T> Default for ByLeaf<T> {
    fn default() -> Self {
        Self { ids: Vec::new(), items: Vec::new(), next: 0, sorted: Vec::new() }
    }
}

impl<T> ByLeaf<T> {
    pub fn new(ids: Vec<LeafId>, items: Vec<T>) -> Self {
        Self { ids, items: items.into_iter().map(Some).collect(), ..Self::default() }
    }

    pub fn push(&mut self, id: LeafId, item: T) {
        self.ids.push(id);
        self.items.push(Some(item));
    }

    /// The index of the leaf's item, if it has one.
    pub fn find(&mut self, id: LeafId) -> Option<usize> {
        if self.ids.get(self.next) != Some(&id) {
            if self.sorted.len() != self.ids.len() {
                self.sorted = (0..self.ids.len()).collect();
                self.sorted.sort_unstable_by_key(|&index| self.ids[index]);
            }
            let found = self.sorted.binary_search_by_key(&id, |&index| self.ids[index]);
            self.next = self.sorted[found.ok()?];
        }
        self.next += 1;
        Some(self.next - 1)
    }

    pub fn expect_all_taken(&self) -> Result<()> {
        if self.items.iter().any(Option::is_some) {
            bail!(InvalidTree, "a hand-written `walk_mut` leaves out leaves that its `walk` has");
        }
        Ok(())
    }
}
