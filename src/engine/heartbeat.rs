//! Keeping a call cancellable while it waits for a server.
//!
//! Progress is reported as chunks are finished, and a stalled request finishes none. So whatever may
//! wait for long calls [`beat`] now and then. On the calling thread that repeats the last report, and
//! on every thread of the call it tells whether the callback has cancelled.

use std::cell::{Cell, RefCell};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};

use super::Observer;
use crate::error::{Result, bail};

/// The time between two beats.
pub(crate) const INTERVAL: Duration = Duration::from_millis(100);

thread_local! {
    /// The call that this thread works for, if that has a callback.
    static CALL: RefCell<Option<Call>> = const { RefCell::new(None) };
    static LAST_BEAT: Cell<Option<Instant>> = const { Cell::new(None) };
}

#[derive(Clone, Default)]
struct Call {
    shared: Arc<Shared>,
    /// A conversion has two. Threads other than the caller's have none.
    observers: Vec<Observer>,
}

#[derive(Default)]
struct Shared {
    is_cancelled: AtomicBool,
    is_remote: AtomicBool,
}

/// Puts the earlier call back, also after a panic.
struct Restore(Option<Call>);

impl Drop for Restore {
    fn drop(&mut self) {
        CALL.set(self.0.take());
    }
}

fn current() -> Option<Call> {
    CALL.try_with(|call| call.borrow().clone()).ok().flatten()
}

impl Observer {
    /// Runs a whole load or save, whose waits this observer may cut short.
    pub fn watch<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if !self.start() {
            return work();
        }
        let mut call = current().unwrap_or_default();
        call.observers.push(self.clone());
        let (shared, _restore) = (call.shared.clone(), Restore(CALL.replace(Some(call))));
        // A request that was given up has come back through layers that know only I/O errors.
        work().map_err(|it| if shared.is_cancelled.load(Relaxed) { it.cancelled() } else { it })
    }
}

/// Runs `work` as no part of this thread's call, so that it is not cancelled with that.
pub(crate) fn apart<T>(work: impl FnOnce() -> T) -> T {
    let _restore = Restore(CALL.take());
    work()
}

/// Runs a user's callback, which says whether to stop. Calls that it makes are none of this call's.
pub(super) fn ask(callback: impl FnOnce() -> bool) -> bool {
    let Some(Call { shared, .. }) = current() else { return callback() };
    let stops = shared.is_cancelled.load(Relaxed) || apart(callback);
    shared.is_cancelled.fetch_or(stops, Relaxed) || stops
}

/// Says that the call has made a request. Only then is a report ever repeated.
#[cfg(feature = "remote")]
pub(crate) fn note_request() {
    current().inspect(|call| call.shared.is_remote.store(true, Relaxed));
}

/// Sets the figures that the next beat reports.
#[cfg(feature = "remote")]
pub(crate) fn note_progress(done: u64, total: u64) {
    current().iter().flat_map(|call| &call.observers).for_each(|it| it.note(done, total));
}

/// Fails if the call has been cancelled.
pub(crate) fn beat() -> Result<()> {
    let Some(Call { shared, observers }) = current() else { return Ok(()) };
    // The callback may be what panicked.
    let may_report = shared.is_remote.load(Relaxed) && !thread::panicking();
    if may_report && LAST_BEAT.get().is_none_or(|at| at.elapsed() >= INTERVAL) {
        LAST_BEAT.set(Some(Instant::now()));
        observers.iter().try_for_each(Observer::repeat)?;
    }
    if shared.is_cancelled.load(Relaxed) {
        bail!(Cancelled, "cancelled by the progress callback");
    }
    Ok(())
}

/// Starts a thread that works for this thread's call.
pub(crate) fn spawn<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    work: impl FnOnce() -> T + Send + 'scope,
) -> io::Result<ScopedJoinHandle<'scope, T>> {
    let call = current().map(|Call { shared, .. }| Call { shared, observers: Vec::new() });
    thread::Builder::new().spawn_scoped(scope, || {
        CALL.set(call);
        work()
    })
}

/// Waits for a thread from [`spawn`], which learns of a cancellation by itself.
pub(super) fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    while current().is_some() && !thread.is_finished() && beat().is_ok() {
        thread::sleep(Duration::from_micros(200));
    }
    thread.join().unwrap_or_else(|payload| std::panic::resume_unwind(payload))
}

/// The next message of such a thread, or `None` if it has ended.
#[cfg_attr(not(any(feature = "mpi", feature = "remote")), expect(dead_code))]
pub(crate) fn receive<T>(messages: &Receiver<T>) -> Option<T> {
    loop {
        match messages.recv_timeout(INTERVAL) {
            Err(RecvTimeoutError::Timeout) => _ = beat(),
            received => return received.ok(),
        }
    }
}
