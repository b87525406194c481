//! Contexts and events.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ptr;

use cudarc::driver::{CudaStream, DriverError, result, sys};

use crate::error::Result;

/// A context's handle. Whoever makes one keeps the context alive while it is in use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Context(pub sys::CUcontext);

/// A stream's handle, with its context. Whoever makes one keeps both alive while it is in use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Stream {
    pub context: Context,
    pub raw: sys::CUstream,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}
// SAFETY: as above.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

/// Puts the thread's context back when dropped: the user's own CUDA code depends on it.
///
/// It pops, and never sets the earlier context, which the user may have destroyed.
pub(super) struct Current {
    pushed: Option<Context>,
    /// The thread's capture mode, if this guard relaxed it.
    mode: Option<sys::CUstreamCaptureMode>,
    this_thread: PhantomData<*const ()>,
}

impl Context {
    /// The context of one of the user's streams.
    pub fn of(stream: &CudaStream) -> Self {
        Self(stream.context().cu_ctx())
    }

    fn is_current(self) -> Result<bool, DriverError> {
        Ok(result::ctx::get_current()? == Some(self.0))
    }

    /// Makes the context current until the guard is dropped.
    ///
    /// It also relaxes the thread's capture mode. Otherwise a wait or an allocation of ours would
    /// spoil a graph that any other thread is capturing.
    pub fn enter(self) -> Result<Current, DriverError> {
        let pushed = (!self.is_current()?).then_some(self);
        if pushed.is_some() {
            // SAFETY: the context is alive.
            unsafe { sys::cuCtxPushCurrent_v2(self.0) }.result()?;
        }
        let relaxed = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        let mode = if IS_RELAXED.replace(true) { None } else { Some(exchange_mode(relaxed)) };
        Ok(Current { pushed, mode, this_thread: PhantomData })
    }
}

thread_local! {
    static IS_RELAXED: Cell<bool> = const { Cell::new(false) };
}

fn exchange_mode(mut mode: sys::CUstreamCaptureMode) -> sys::CUstreamCaptureMode {
    // SAFETY: the argument is a valid mode, and a place for the earlier one.
    let _ = unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) };
    mode
}

impl Drop for Current {
    fn drop(&mut self) {
        if let Some(mode) = self.mode {
            exchange_mode(mode);
            IS_RELAXED.set(false);
        }
        // A context that was destroyed meanwhile has popped itself.
        if self.pushed.is_some_and(|context| context.is_current() == Ok(true)) {
            // SAFETY: the argument is a place for the handle.
            let _ = unsafe { sys::cuCtxPopCurrent_v2(&mut ptr::null_mut()) };
        }
    }
}

impl Stream {
    /// An event that happens when the work queued so far is done.
    pub fn mark(self) -> Result<Event> {
        let _current = self.context.enter()?;
        // A blocking wait leaves the core to the threads that fill the ring.
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32
            | sys::CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32;
        let mut raw = ptr::null_mut();
        // SAFETY: `raw` is a place for the handle.
        unsafe { sys::cuEventCreate(&mut raw, flags) }.result()?;
        let event = Event { context: self.context, raw };
        // SAFETY: both are alive and of one context.
        unsafe { result::event::record(event.raw, self.raw) }?;
        Ok(event)
    }

    /// [`mark`](Self::mark) for a stream of the user's, or `None` while it is being captured. An
    /// event there would stand for part of the graph, and waiting for it would spoil the capture.
    pub fn mark_unless_captured(self) -> Result<Option<Event>> {
        let _current = self.context.enter()?;
        let event = (!self.is_captured()).then(|| self.mark()).transpose()?;
        // Another thread may begin a capture in between.
        Ok(event.filter(|_| !self.is_captured()))
    }

    pub fn is_captured(self) -> bool {
        let _current = self.context.enter();
        let none = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut status = none;
        // SAFETY: the stream is alive, and `status` is a place for the answer.
        match unsafe { sys::cuStreamIsCapturing(self.raw, &mut status) } {
            // The default stream, while one that takes turns with it is captured.
            sys::CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT => true,
            _ => status != none,
        }
    }

    /// Makes later work on this stream wait for what is queued on `other` now.
    pub fn follow(self, other: Self) -> Result<()> {
        self.wait_for(&other.mark()?)
    }

    pub fn wait_for(self, event: &Event) -> Result<()> {
        let _current = self.context.enter()?;
        let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: both are alive. The driver lets an event be destroyed while a wait is pending.
        Ok(unsafe { result::stream::wait_event(self.raw, event.raw, flags) }?)
    }

    pub fn synchronize(self) -> Result<(), DriverError> {
        let _current = self.context.enter()?;
        // SAFETY: the stream is alive.
        unsafe { result::stream::synchronize(self.raw) }
    }
}

pub(super) struct Event {
    context: Context,
    raw: sys::CUevent,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

impl Event {
    pub fn has_happened(&self) -> bool {
        // SAFETY: the event is alive.
        self.context.enter().is_ok_and(|_current| unsafe { result::event::query(self.raw) }.is_ok())
    }

    pub fn wait(&self) -> Result<()> {
        let _current = self.context.enter()?;
        // SAFETY: the event is alive.
        Ok(unsafe { result::event::synchronize(self.raw) }?)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Ok(_current) = self.context.enter() {
            // SAFETY: nothing else has the handle.
            let _ = unsafe { result::event::destroy(self.raw) };
        }
    }
}
