//! Capturing a stream into a graph, and the calls that spoil that.

use std::collections::HashMap;

use super::stream::Lane;
use super::{Driver, Handle, Work, this_thread};
use crate::status::{Outcome, Status, require};

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

/// The calls that a capture forbids, unless the calling thread has relaxed its mode.
const UNSAFE: [&str; 10] = [
    "cuEventQuery",
    "cuEventSynchronize",
    "cuMemAlloc",
    "cuMemAllocFromPoolAsync",
    "cuMemFree",
    "cuMemFreeAsync",
    "cuMemFreeHost",
    "cuMemHostAlloc",
    "cuMemPoolTrimTo",
    "cuStreamSynchronize",
];

#[derive(Default)]
pub struct Captures {
    /// By stream.
    open: HashMap<Handle, Capture>,
    /// Each thread's mode.
    modes: HashMap<u64, u32>,
    graphs: HashMap<Handle, Vec<Work>>,
}

pub struct Capture {
    thread: u64,
    mode: u32,
    /// `None` once it is spoilt.
    graph: Option<Vec<Work>>,
}

impl Captures {
    pub fn holds(&self, stream: Handle) -> bool {
        self.open.contains_key(&stream)
    }

    pub fn graph_of(&mut self, stream: Handle) -> Option<&mut Vec<Work>> {
        self.open.get_mut(&stream)?.graph.as_mut()
    }

    pub fn exchange_mode(&mut self, mode: u32) -> u32 {
        self.modes.insert(this_thread(), mode).unwrap_or(GLOBAL)
    }
}

impl Driver {
    pub fn begin_capture(&mut self, lane: Lane, mode: u32) -> Outcome {
        let capture = Capture { thread: this_thread(), mode, graph: Some(Vec::new()) };
        require(self.captures.open.insert(lane.handle, capture).is_none())
    }

    pub fn end_capture(&mut self, lane: Lane) -> Outcome<Handle> {
        let capture = self.captures.open.remove(&lane.handle).ok_or(Status::InvalidValue)?;
        let handle = self.new_handle();
        self.captures.graphs.insert(handle, capture.graph.ok_or(Status::CaptureInvalidated)?);
        Ok(handle)
    }

    pub fn launch_graph(&mut self, graph: Handle, lane: Lane) -> Outcome {
        let graph = self.captures.graphs.get(&graph).ok_or(Status::InvalidHandle)?.clone();
        graph.into_iter().for_each(|work| self.submit(lane, work));
        Ok(())
    }

    /// Refuses the call that is being served, if some capture forbids it.
    pub fn check_captures(&mut self) -> Outcome {
        let (me, call) = (this_thread(), self.ledger.call);
        let mine = self.captures.modes.get(&me).copied().unwrap_or(GLOBAL);
        let forbids = |_, capture: &Capture| {
            let applies = capture.thread == me || (capture.mode, mine) == (GLOBAL, GLOBAL);
            let is_strict = applies && mine != RELAXED && capture.mode != RELAXED;
            call == "cuCtxSynchronize" || (is_strict && UNSAFE.contains(&call))
        };
        let is_forbidden = self.captures.open.iter().any(|(&stream, it)| forbids(stream, it));
        if is_forbidden { Err(self.spoil(forbids)) } else { Ok(()) }
    }

    pub fn spoil(&mut self, is_hit: impl Fn(Handle, &Capture) -> bool) -> Status {
        let hit = self.captures.open.iter_mut().filter(|(stream, it)| is_hit(**stream, it));
        hit.for_each(|(_, capture)| capture.graph = None);
        self.ledger.refuse(Status::CaptureUnsupported, "the call spoils the capture of a graph")
    }
}
