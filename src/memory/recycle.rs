//! Filling the host memory of a value that was dropped with one that comes after it.
//!
//! Fresh pages must be faulted in and zeroed, and later unmapped, which takes about as long as the
//! copy itself. The layers of a stream are mostly alike, so one's blocks fit the next.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use super::host::{HostBlock, Returned};
use super::lock;
use crate::error::Result;

/// The memory for one value at a time. Dropping it frees what has come back.
#[derive(Default)]
pub(crate) struct Recycler(Arc<Returned>);

struct Run {
    spare: Vec<HostBlock>,
    home: Weak<Returned>,
}

thread_local! {
    static RUN: RefCell<Option<Run>> = const { RefCell::new(None) };
}

impl Recycler {
    /// Runs `make`, whose tensors get what has come back since the last run. Whatever they do not
    /// need is freed, and so is whatever of that run comes back later.
    pub fn run<T>(&mut self, make: impl FnOnce() -> T) -> T {
        let last = std::mem::take(&mut self.0);
        let spare = std::mem::take(&mut *lock(&last));
        drop(last);
        RUN.set(Some(Run { spare, home: Arc::downgrade(&self.0) }));
        let made = make();
        RUN.set(None);
        made
    }
}

/// [`HostBlock::allocate`], unless a [`Recycler`] runs on this thread and has blocks that fit.
pub(crate) fn allocate(lens: &[usize]) -> Result<Vec<HostBlock>> {
    let recycled = RUN.try_with(|run| run.borrow_mut().as_mut().map(|run| run.allocate(lens)));
    recycled.ok().flatten().unwrap_or_else(|| HostBlock::allocate(lens))
}

impl Run {
    fn allocate(&mut self, lens: &[usize]) -> Result<Vec<HostBlock>> {
        let mut missing = Vec::new();
        let reuse = |&len: &usize| {
            let found = self.spare.iter().position(|block| block.len() == len);
            missing.extend(found.is_none().then_some(len));
            found.map(|at| self.spare.swap_remove(at))
        };
        let reused: Vec<_> = lens.iter().map(reuse).collect();
        if !missing.is_empty() {
            // The old value and the new one must not take room together.
            self.spare.clear();
        }
        let mut fresh = HostBlock::allocate(&missing)?.into_iter();
        let blocks = reused.into_iter().filter_map(|block| block.or_else(|| fresh.next()));
        Ok(blocks.map(|block| block.returning_to(self.home.clone())).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Blocks of these lengths, and what each began with before it was filled with `mark`.
    fn run(recycler: &mut Recycler, lens: &[usize], mark: u8) -> (Vec<HostBlock>, Vec<u8>) {
        let mut blocks = recycler.run(|| allocate(lens)).unwrap();
        let found = blocks.iter_mut().map(|b| std::mem::replace(&mut b.bytes_mut()[0], mark));
        let found = found.collect();
        (blocks, found)
    }

    #[test]
    fn only_dropped_blocks_of_the_last_run_are_reused() {
        let mut recycler = Recycler::default();
        assert_eq!(run(&mut recycler, &[256, 4 << 20, 512], 1).1, [0, 0, 0]);
        let (held, found) = run(&mut recycler, &[4 << 20, 768, 256], 2);
        assert_eq!(found, [1, 0, 1]);
        assert_eq!(run(&mut recycler, &[512, 256], 3).1, [0, 0]);
        drop(held);
        assert_eq!(lock(&recycler.0).len(), 2);
        assert_eq!(allocate(&[512]).unwrap()[0].bytes_mut()[0], 0);
    }
}
