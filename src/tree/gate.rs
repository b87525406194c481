//! The lock of a [`Shared`](super::Shared) node.
//!
//! It differs from an `RwLock` in two ways. It knows which threads hold it, so a thread that would
//! wait for itself gets an error. And a thread can reserve it, which keeps the others out between
//! the walks of one move.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, ThreadId};
use std::time::Duration;

use smallvec::SmallVec;

use crate::error::{Result, bail};
use crate::memory::lock;

thread_local! {
    /// How many passes this thread holds, of any gate.
    static PASSES: Cell<usize> = const { Cell::new(0) };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Access {
    Read,
    /// Reading that must not nest in itself, as it would in a cycle.
    ReadOnce,
    Write,
    /// Keeps other threads out, and still lets this one read and write.
    Reserve,
}

impl Access {
    fn only_reads(self) -> bool {
        matches!(self, Self::Read | Self::ReadOnce)
    }
}

#[derive(Debug, Default)]
pub(super) struct Gate {
    state: Mutex<State>,
    released: Condvar,
}

#[derive(Debug, Default)]
struct State {
    holders: SmallVec<[(ThreadId, Access); 2]>,
    waiting_writers: usize,
}

/// Access to a gate, given back when dropped.
#[derive(Debug)]
pub(super) struct Pass {
    gate: Arc<Gate>,
    holder: (ThreadId, Access),
    this_thread: PhantomData<*const ()>,
}

impl Gate {
    /// Waits for other threads. It fails if this thread is in its own way.
    pub fn pass(self: &Arc<Self>, access: Access) -> Result<Pass> {
        loop {
            if let Some(pass) = self.pass_within(access, Duration::MAX)? {
                return Ok(pass);
            }
        }
    }

    /// Like `pass`, with `None` in place of waiting longer than `patience`.
    pub fn pass_within(
        self: &Arc<Self>,
        access: Access,
        patience: Duration,
    ) -> Result<Option<Pass>> {
        let holder = (thread::current().id(), access);
        let mut state = lock(&self.state);
        state.check_own(holder)?;
        if state.must_wait(holder) && !patience.is_zero() {
            let writer = usize::from(!access.only_reads());
            state.waiting_writers += writer;
            let waited =
                self.released.wait_timeout_while(state, patience, |it| it.must_wait(holder));
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
            state.waiting_writers -= writer;
            // Readers that gave way to this writer need not any longer.
            self.released.notify_all();
        }
        Ok((!state.must_wait(holder)).then(|| self.admit(&mut state, holder)))
    }

    fn admit(self: &Arc<Self>, state: &mut State, holder: (ThreadId, Access)) -> Pass {
        state.holders.push(holder);
        PASSES.set(PASSES.get() + 1);
        Pass { gate: self.clone(), holder, this_thread: PhantomData }
    }
}

impl State {
    fn check_own(&self, (me, wanted): (ThreadId, Access)) -> Result<()> {
        if wanted == Access::ReadOnce && self.holders.contains(&(me, wanted)) {
            bail!(
                InvalidTree,
                "the `Shared` node contains itself; only a checkpoint can hold that"
            );
        }
        let in_the_way =
            |held: Access| held == Access::Write || (held.only_reads() && !wanted.only_reads());
        if self.holders.iter().any(|&(thread, held)| thread == me && in_the_way(held)) {
            bail!(InvalidTree, "this thread has the `Shared` node locked; drop its guard first");
        }
        Ok(())
    }

    fn must_wait(&self, (me, wanted): (ThreadId, Access)) -> bool {
        let both_read = |held: Access| held.only_reads() && wanted.only_reads();
        // Readers give way so that writers do not starve, unless a writer may be waiting for them.
        let gives_way = wanted.only_reads() && self.waiting_writers > 0 && PASSES.get() == 0;
        gives_way || self.holders.iter().any(|&(thread, held)| thread != me && !both_read(held))
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        let mut state = lock(&self.gate.state);
        if let Some(index) = state.holders.iter().position(|&holder| holder == self.holder) {
            state.holders.swap_remove(index);
        }
        PASSES.set(PASSES.get() - 1);
        self.gate.released.notify_all();
    }
}
