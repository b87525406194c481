//! Starting MPI, and ending it.

use std::marker::PhantomData;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use mpi::Threading;
use mpi::environment::{self, Universe};
use mpi::topology::SimpleCommunicator;

use crate::error::{Result, bail};
use crate::memory::lock;
use crate::sys;

/// Set if it was this library that started MPI.
static UNIVERSE: Mutex<Option<Universe>> = Mutex::new(None);
static GROUPS: AtomicUsize = AtomicUsize::new(0);

/// Counts a group. It keeps that on its thread, which is all that some builds of MPI allow.
pub(super) struct Membership(PhantomData<*const ()>);

pub(super) fn join(
    duplicate: impl FnOnce() -> SimpleCommunicator,
) -> Result<(SimpleCommunicator, Membership)> {
    let mut universe = lock(&UNIVERSE);
    if environment::is_finalized() {
        bail!(InvalidInput, "MPI has ended, and cannot start again");
    }
    if let Some((started, _)) = mpi::initialize_with_threading(Threading::Multiple) {
        *universe = Some(started);
        sys::at_exit(finalize);
    }
    GROUPS.fetch_add(1, SeqCst);
    Ok((duplicate(), Membership(PhantomData)))
}

impl Drop for Membership {
    fn drop(&mut self) {
        GROUPS.fetch_sub(1, SeqCst);
    }
}

/// A rank that exits with a group left would wait here for ranks that wait for it. If it simply
/// ends, the launcher stops them.
extern "C" fn finalize() {
    if GROUPS.load(SeqCst) == 0 && !environment::is_finalized() {
        lock(&UNIVERSE).take();
    }
}
