//! Telling the user how far a long call has come.

use std::fmt;
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};

use crate::error::{Result, bail};
use crate::memory::lock;

/// How far a load, save or move has come.
///
/// A callback gets one on the calling thread after each chunk, and cancels the call by returning
/// [`ControlFlow::Break`].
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

type Callback = dyn FnMut(Progress) -> ControlFlow<()> + Send;

/// The user's progress callback, if there is one.
#[derive(Clone, Default)]
pub(crate) struct Observer(Option<Arc<Mutex<Callback>>>);

impl Observer {
    pub fn new(callback: impl FnMut(Progress) -> ControlFlow<()> + Send + 'static) -> Self {
        Self(Some(Arc::new(Mutex::new(callback))))
    }

    pub fn report(&self, done: u64, total: u64) -> Result<()> {
        if self.call(Progress { done, total }).is_break() {
            bail!(Cancelled, "cancelled by the progress callback, at {done} of {total} bytes");
        }
        Ok(())
    }

    /// An observer for one part of a job of `total` bytes, of which `before` are finished.
    pub fn part(&self, before: u64, total: u64) -> Self {
        let whole = self.clone();
        Self::new(move |part| whole.call(Progress { done: before + part.done, total }))
    }

    fn call(&self, progress: Progress) -> ControlFlow<()> {
        self.0.as_ref().map_or(ControlFlow::Continue(()), |callback| lock(callback)(progress))
    }
}

impl fmt::Debug for Observer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.is_some() { "Some(..)" } else { "None" })
    }
}
