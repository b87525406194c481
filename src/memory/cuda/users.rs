//! The user's streams that may have work queued on a tensor.
//!
//! An event is recorded when somebody has to wait, not when a guard is dropped. So a forgotten
//! guard changes nothing, and a program that stays on one stream pays for no events at all.

use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::{Arc, Mutex};

use cudarc::driver::CudaStream;

use super::context::{Context, Event, Stream};
use crate::error::Result;
use crate::memory::lock;

/// Past this many streams, those without a guard are waited for and let go.
const REMEMBERED: usize = 16;

/// Keeps one of the user's streams alive.
#[derive(Debug)]
pub(super) struct Lease(ManuallyDrop<Arc<CudaStream>>);

impl Lease {
    fn new(stream: &Arc<CudaStream>) -> Arc<Self> {
        Arc::new(Self(ManuallyDrop::new(stream.clone())))
    }

    pub fn cudarc(&self) -> &Arc<CudaStream> {
        &self.0
    }

    /// The per-thread stream's handle means another stream on each thread. The legacy stream is
    /// ordered with all of those, so it stands in for them.
    pub fn stream(&self) -> Stream {
        let raw = if is_per_thread(&self.0) { ptr::null_mut() } else { self.0.cu_stream() };
        Stream { context: Context::of(&self.0), raw }
    }

    pub fn holds(&self, stream: &CudaStream) -> bool {
        self.0.cu_stream() == stream.cu_stream() && Context::of(&self.0) == Context::of(stream)
    }

    /// Orders `self` after `earlier`, unless they are sure to be one stream.
    fn follow(&self, earlier: &Self) -> Result<()> {
        if earlier.holds(&self.0) && !is_per_thread(&self.0) {
            return Ok(());
        }
        self.stream().follow(earlier.stream())
    }
}

fn is_per_thread(stream: &CudaStream) -> bool {
    stream.cu_stream().addr() == 2
}

impl Drop for Lease {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        if let Some(last) = Arc::into_inner(unsafe { ManuallyDrop::take(&mut self.0) }) {
            // cudarc would leave the stream's context current.
            let _current = Context::of(&last).enter();
            drop(last);
        }
    }
}

/// What some of the user's streams had queued at one moment. Each lease keeps its event's context
/// alive.
#[derive(Default)]
pub(crate) struct PendingWork(Vec<(Event, Arc<Lease>)>);

impl PendingWork {
    pub(super) fn on(streams: &[Arc<Lease>]) -> Result<Self> {
        let mark = |lease: &Arc<Lease>| Ok((lease.stream().mark()?, lease.clone()));
        streams.iter().map(mark).collect::<Result<_>>().map(Self)
    }

    pub fn is_done(&self) -> bool {
        self.0.iter().all(|(event, _)| event.has_happened())
    }

    pub fn wait(self) -> Result<()> {
        self.0.into_iter().try_for_each(|(event, _lease)| event.wait())
    }
}

/// The streams that were given a guard on a tensor since it was last written.
#[derive(Default)]
pub(crate) struct Users(Mutex<Streams>);

#[derive(Default)]
struct Streams {
    all: Vec<Arc<Lease>>,
    /// The first of `all` had a guard that can write. The others have waited for it.
    written: bool,
}

impl Users {
    /// Lets `stream` read, after the last write.
    pub(super) fn read(&self, stream: &Arc<CudaStream>) -> Result<Arc<Lease>> {
        let mut streams = lock(&self.0);
        let known = streams.all.iter().find(|lease| lease.holds(stream)).cloned();
        if let Some(lease) = known.as_ref().filter(|_| !is_per_thread(stream)) {
            return Ok(lease.clone());
        }
        if streams.all.len() >= REMEMBERED {
            streams.forget_idle()?;
        }
        let lease = known.clone().unwrap_or_else(|| Lease::new(stream));
        if streams.written {
            lease.follow(&streams.all[0])?;
        }
        if known.is_none() {
            streams.all.push(lease.clone());
        }
        Ok(lease)
    }

    /// Lets `stream` write, after every other use. No other guard may be alive.
    pub(super) fn write(&self, stream: &Arc<CudaStream>) -> Result<Arc<Lease>> {
        let mut streams = lock(&self.0);
        let known = streams.all.iter().find(|lease| lease.holds(stream)).cloned();
        let lease = known.unwrap_or_else(|| Lease::new(stream));
        streams.all.iter().try_for_each(|earlier| lease.follow(earlier))?;
        streams.all.clear();
        streams.all.push(lease.clone());
        streams.written = true;
        Ok(lease)
    }

    /// Adds each of these streams that `into` lacks.
    pub(super) fn add_to(&self, into: &mut Vec<Arc<Lease>>) {
        for lease in &lock(&self.0).all {
            if !into.iter().any(|known| known.holds(&lease.0)) {
                into.push(lease.clone());
            }
        }
    }
}

impl Streams {
    fn forget_idle(&mut self) -> Result<()> {
        for index in (0..self.all.len()).rev() {
            if Arc::strong_count(&self.all[index]) == 1 {
                self.all[index].stream().synchronize()?;
                self.all.remove(index);
                self.written &= index > 0;
            }
        }
        Ok(())
    }
}
