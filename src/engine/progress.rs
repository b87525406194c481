//! Telling the user how far a long call has come.

use std::fmt;
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};

use super::heartbeat;
use crate::error::{Result, bail};
use crate::memory::lock;

/// How far a load, save or move has come.
///
/// A callback gets one on the calling thread after each chunk, and cancels the call by returning
/// [`ControlFlow::Break`]. While the call waits for a server, it gets the last one again ten times a
/// second. That is 0 of 1 before any size is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    done: u64,
    total: u64,
}

impl Progress {
    /// Bytes finished.
    pub fn done(self) -> u64 {
        self.done
    }

    /// Bytes in all.
    pub fn total(self) -> u64 {
        self.total
    }
}

struct Callback<F: ?Sized = dyn FnMut(Progress) -> ControlFlow<()> + Send> {
    last: Progress,
    call: F,
}

/// The user's progress callback, if there is one.
#[derive(Clone, Default)]
pub(crate) struct Observer(Option<Arc<Mutex<Callback>>>);

impl Observer {
    /// Its total is not 0, which would read as finished.
    const UNKNOWN: Progress = Progress { done: 0, total: 1 };

    pub fn new(call: impl FnMut(Progress) -> ControlFlow<()> + Send + 'static) -> Self {
        Self(Some(Arc::new(Mutex::new(Callback { last: Self::UNKNOWN, call }))))
    }

    pub fn report(&self, done: u64, total: u64) -> Result<()> {
        if self.0.is_some() && heartbeat::ask(|| self.call(Progress { done, total }).is_break()) {
            bail!(Cancelled, "cancelled by the progress callback, after {done} bytes");
        }
        Ok(())
    }

    /// An observer for one part of a job of `total` bytes, of which `before` are finished.
    pub fn part(&self, before: u64, total: u64) -> Self {
        let Some(whole) = self.0.is_some().then(|| self.clone()) else { return Self(None) };
        Self::new(move |part| whole.call(Progress { done: before + part.done, total }))
    }

    fn call(&self, progress: Progress) -> ControlFlow<()> {
        let Some(mut callback) = self.0.as_deref().map(lock) else {
            return ControlFlow::Continue(());
        };
        callback.last = progress;
        (callback.call)(progress)
    }

    /// Forgets the figures of an earlier call, and says whether there is a callback.
    pub(super) fn start(&self) -> bool {
        self.note(Self::UNKNOWN.done, Self::UNKNOWN.total);
        self.0.is_some()
    }

    pub(super) fn note(&self, done: u64, total: u64) {
        self.0.iter().for_each(|callback| lock(callback).last = Progress { done, total });
    }

    pub(super) fn repeat(&self) -> Result<()> {
        let last = self.0.as_ref().map(|callback| lock(callback).last);
        last.map_or(Ok(()), |Progress { done, total }| self.report(done, total))
    }
}

impl fmt::Debug for Observer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.is_some() { "Some(..)" } else { "None" })
    }
}
