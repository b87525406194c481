//! The user's streams that may have work queued on a tensor.
//!
//! An event is recorded when somebody has to wait, not when a guard is dropped. So a forgotten
//! guard changes nothing, and a program that stays on one stream pays for no events at all.

use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::{Arc, Mutex};

use cudarc::driver::CudaStream;

use super::context::{Context, Event, Stream};
use crate::error::{Error, Result, err};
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
        let (later, earlier) = (self.stream(), earlier.stream());
        match (later.is_captured(), earlier.is_captured()) {
            (false, false) => later.follow(earlier),
            // A graph cannot wait for what is outside it, so the host does.
            (true, false) => earlier.mark()?.wait(),
            (true, true) if !later.raw.is_null() && !earlier.raw.is_null() => later.follow(earlier),
            (_, true) => Err(being_captured()),
        }
    }
}

fn being_captured() -> Error {
    err!(InvalidInput, "a stream that uses the tensor is being captured into a graph")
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
    /// `None` if one of the streams is being captured.
    pub(super) fn on(streams: &[Arc<Lease>]) -> Result<Option<Self>> {
        let mark = |lease: &Arc<Lease>| {
            Ok(lease.stream().mark_unless_captured()?.map(|event| (event, lease.clone())))
        };
        streams.iter().map(mark).collect::<Result<Option<_>>>().map(|marks| marks.map(Self))
    }

    /// The work that must end before `access` to these tensors. It takes one event for each stream.
    pub fn before<'a>(access: Access, users: impl Iterator<Item = &'a Users>) -> Result<Self> {
        let mut streams = Vec::new();
        users.for_each(|users| users.add_to(access, &mut streams));
        Self::on(&streams)?.ok_or_else(being_captured)
    }

    /// Puts later work on `stream` behind this.
    pub(super) fn precede(&self, stream: Stream) -> Result<()> {
        self.0.iter().try_for_each(|(event, _)| stream.wait_for(event))
    }

    pub fn is_done(&self) -> bool {
        self.0.iter().all(|(event, _)| event.has_happened())
    }

    pub fn wait(&self) -> Result<()> {
        self.0.iter().try_for_each(|(event, _)| event.wait())
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    Read,
    Write,
}

/// The streams that were given a guard on a tensor since it was last written.
#[derive(Default)]
pub(crate) struct Users(Mutex<Streams>);

#[derive(Clone, Default)]
struct Streams {
    all: Vec<Arc<Lease>>,
    /// So many of the first had a guard that can write.
    writers: usize,
    /// They used different parts of the tensor, so a reader may not have waited for every writer.
    is_joined: bool,
}

impl Users {
    /// Lets `stream` read, after the last write.
    pub(super) fn read(&self, stream: &Arc<CudaStream>) -> Result<Arc<Lease>> {
        let mut streams = lock(&self.0);
        let known = streams.all.iter().find(|lease| lease.holds(stream)).cloned();
        let has_waited = !streams.is_joined && !is_per_thread(stream);
        if let Some(lease) = known.as_ref().filter(|_| has_waited) {
            return Ok(lease.clone());
        }
        if streams.all.len() >= REMEMBERED {
            streams.forget_idle()?;
        }
        let lease = known.clone().unwrap_or_else(|| Lease::new(stream));
        streams.all[..streams.writers].iter().try_for_each(|writer| lease.follow(writer))?;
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
        (streams.writers, streams.is_joined) = (1, false);
        Ok(lease)
    }

    /// Those of a tensor that is made of `parts`.
    pub fn joined<'a>(parts: impl Iterator<Item = &'a Self> + Clone) -> Self {
        let mut all = Vec::new();
        parts.clone().for_each(|part| part.add_to(Access::Read, &mut all));
        let writers = all.len();
        parts.for_each(|part| part.add_to(Access::Write, &mut all));
        Self(Mutex::new(Streams { all, writers, is_joined: true }))
    }

    /// Takes on the users of a tensor that this one was [joined](Self::joined) into.
    pub fn inherit(&self, whole: &Self) {
        lock(&self.0).clone_from(&lock(&whole.0));
    }

    /// Adds each stream that `access` has to wait for, and that `into` lacks.
    pub(super) fn add_to(&self, access: Access, into: &mut Vec<Arc<Lease>>) {
        let Streams { all, writers, .. } = &*lock(&self.0);
        for lease in if access == Access::Read { &all[..*writers] } else { &all[..] } {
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
                self.writers -= usize::from(index < self.writers);
            }
        }
        Ok(())
    }
}
