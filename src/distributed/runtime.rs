//! Starting MPI, and ending it.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::rc::Rc;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use mpi::Threading;
use mpi::attribute::CommAttribute;
use mpi::environment::{self, Universe};
use mpi::request::Request;
use mpi::topology::{AnyCommunicator, SimpleCommunicator};

use super::agree::Ballot;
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
        sys::at_successful_exit(finalize);
    }
    GROUPS.fetch_add(1, SeqCst);
    Ok((duplicate(), Membership(PhantomData)))
}

impl Drop for Membership {
    fn drop(&mut self) {
        GROUPS.fetch_sub(1, SeqCst);
    }
}

/// The last votes of dropped groups. MPI drops this as it begins to end, whoever started it.
#[derive(Clone, Default)]
struct Unfinished(Rc<RefCell<Vec<Request<'static, Ballot>>>>);

impl CommAttribute for Unfinished {}

impl Drop for Unfinished {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Request::wait_without_status);
    }
}

pub(super) fn finish_later(vote: Request<'static, Ballot>) {
    let (_one_thread, mut own) = (lock(&UNIVERSE), SimpleCommunicator::self_comm());
    if own.get_attr::<Unfinished>().is_none() {
        own.set_attr(Unfinished::default());
    }
    if let Some(Unfinished(votes)) = own.get_attr() {
        let all = votes.take().into_iter().chain([vote]);
        votes.replace(all.filter_map(|vote| vote.test().err()).collect());
    }
}

/// A rank that fails, or exits with a group left, would wait here for ranks that wait for it. If it simply
/// ends, the launcher stops them.
extern "C" fn finalize() {
    if GROUPS.load(SeqCst) == 0 && !environment::is_finalized() {
        lock(&UNIVERSE).take();
    }
}
