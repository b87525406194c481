//! Streams and events. Both are only moments in the schedule.

use super::work::Work;
use super::{Driver, Gpu, Handle, this_thread};
use crate::schedule::{Job, Moment};
use crate::status::{Outcome, Status};

pub struct Stream {
    context: Handle,
    gpu: Gpu,
    kind: Kind,
    /// Its handle is gone, but its work may not be done.
    destroyed: bool,
    end: Moment,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Legacy,
    PerThread(u64),
    Blocking,
    NonBlocking,
}

impl Stream {
    /// The legacy stream takes turns with every other stream of its context that did not opt out.
    fn takes_turns_with(&self, other: &Self) -> bool {
        let kinds = [self.kind, other.kind];
        self.context == other.context
            && kinds.contains(&Kind::Legacy)
            && !kinds.contains(&Kind::NonBlocking)
    }
}

pub struct Event {
    context: Handle,
    moment: Moment,
    polled: bool,
    /// It was recorded on this stream while that was captured.
    captured: Option<Handle>,
}

/// A stream that is known to exist.
#[derive(Clone, Copy)]
pub struct Lane {
    pub handle: Handle,
    pub context: Handle,
    pub gpu: Gpu,
}

impl Driver {
    pub fn create_stream(&mut self, blocking: bool) -> Outcome<Handle> {
        let context = self.current()?;
        self.ledger.count.live_streams += 1;
        self.add_stream(context, if blocking { Kind::Blocking } else { Kind::NonBlocking })
    }

    fn add_stream(&mut self, context: Handle, kind: Kind) -> Outcome<Handle> {
        self.streams.retain(|_, old| !(old.destroyed && self.schedule.has_passed(&old.end)));
        let (handle, gpu) = (self.new_handle(), self.gpu_of(context)?);
        let stream = Stream { context, gpu, kind, destroyed: false, end: Moment::default() };
        self.streams.insert(handle, stream);
        Ok(handle)
    }

    pub fn destroy_stream(&mut self, handle: Handle) -> Outcome {
        let lane = self.lane(handle)?;
        if lane.handle != handle {
            return Err(self.ledger.refuse(Status::InvalidHandle, "the stream is a default one"));
        }
        self.streams.entry(handle).and_modify(|stream| stream.destroyed = true);
        self.ledger.count.live_streams -= 1;
        Ok(())
    }

    /// Looks a stream up. The three lowest handles mean a default stream of the current context.
    pub fn lane(&mut self, handle: Handle) -> Outcome<Lane> {
        let handle = match handle {
            0 | 1 => self.default_stream(Kind::Legacy)?,
            2 => self.default_stream(Kind::PerThread(this_thread()))?,
            created => created,
        };
        match self.streams.get(&handle) {
            Some(&Stream { context, gpu, destroyed: false, .. }) => {
                Ok(Lane { handle, context, gpu })
            }
            _ => Err(self.ledger.refuse(Status::InvalidHandle, "the stream was destroyed")),
        }
    }

    /// As `lane`, for calls that need the stream's context to be current.
    pub fn current_lane(&mut self, handle: Handle) -> Outcome<Lane> {
        let (context, lane) = (self.current()?, self.lane(handle)?);
        if lane.context != context {
            self.ledger.violation("wrong context: the stream's is not the current one");
        }
        Ok(lane)
    }

    fn default_stream(&mut self, kind: Kind) -> Outcome<Handle> {
        let context = self.current()?;
        match self
            .streams
            .iter()
            .find(|(_, stream)| (stream.context, stream.kind) == (context, kind))
        {
            Some((&handle, _)) => Ok(handle),
            None => self.add_stream(context, kind),
        }
    }

    /// The moment at which the next thing on this stream may start.
    fn next_turn(&self, lane: Lane) -> Moment {
        let stream = &self.streams[&lane.handle];
        let mut turn = stream.end.clone();
        for other in self.streams.values().filter(|other| stream.takes_turns_with(other)) {
            self.schedule.join(&mut turn, &other.end);
        }
        turn
    }

    fn set_end(&mut self, lane: Lane, end: Moment) {
        self.streams.entry(lane.handle).and_modify(|stream| stream.end = end);
    }

    pub(super) fn enqueue(&mut self, lane: Lane, job: Job<Work>) {
        let mut end = self.next_turn(lane);
        end.1 = end.1.max(*self.clock()) + if let Work::Spin(time) = job.work { time } else { 0 };
        if let Some(rival) = self.schedule.push(&mut end, job) {
            self.ledger
                .violation(format_args!("race: not ordered after {rival} on another stream"));
        }
        self.set_end(lane, end);
        self.ledger.count.pending_ops = self.schedule.len() as u64;
    }

    pub fn finish_stream(&mut self, lane: Lane) {
        let stream = &self.streams[&lane.handle];
        let end =
            if stream.kind == Kind::Legacy { self.next_turn(lane) } else { stream.end.clone() };
        self.run_until(&end);
    }

    pub fn finish_context(&mut self, context: Handle) {
        let mut end = Moment::default();
        for stream in self.streams.values().filter(|stream| stream.context == context) {
            self.schedule.join(&mut end, &stream.end);
        }
        self.run_until(&end);
    }

    /// The time at which every stream is idle.
    pub(super) fn end_of_all(&self) -> u64 {
        self.streams.values().map(|stream| stream.end.1).max().unwrap_or(0)
    }

    pub(super) fn forget_streams_and_events(&mut self, context: Handle) {
        self.streams.retain(|_, stream| stream.context != context);
        self.events.retain(|_, event| event.context != context);
    }

    pub fn create_event(&mut self) -> Outcome<Handle> {
        let (context, handle) = (self.current()?, self.new_handle());
        self.events.insert(
            handle,
            Event { context, moment: Moment::default(), polled: false, captured: None },
        );
        self.ledger.count.live_events += 1;
        Ok(handle)
    }

    pub fn destroy_event(&mut self, handle: Handle) -> Outcome {
        self.event(handle)?;
        self.events.remove(&handle);
        self.ledger.count.live_events -= 1;
        Ok(())
    }

    fn event(&mut self, handle: Handle) -> Outcome<&mut Event> {
        let gone = "the event, or its context, was destroyed";
        self.events.get_mut(&handle).ok_or_else(|| self.ledger.refuse(Status::InvalidHandle, gone))
    }

    pub fn record(&mut self, event: Handle, lane: Lane) -> Outcome {
        if self.event(event)?.context != lane.context {
            let what = "wrong context: the event's is not the stream's";
            return Err(self.ledger.refuse(Status::InvalidHandle, what));
        }
        let moment = self.next_turn(lane);
        self.set_end(lane, moment.clone());
        let captured = self.captures.holds(lane.handle).then_some(lane.handle);
        *self.event(event)? = Event { context: lane.context, moment, polled: false, captured };
        Ok(())
    }

    pub fn make_wait(&mut self, lane: Lane, event: Handle) -> Outcome {
        if self.event(event)?.captured != Some(lane.handle) {
            self.expect_uncaptured(event)?;
            // A graph cannot depend on work outside it.
            if self.captures.holds(lane.handle) {
                return Err(self.spoil(|captured, _| captured == lane.handle));
            }
        }
        let mut end = self.event(event)?.moment.clone();
        self.schedule.join(&mut end, &self.streams[&lane.handle].end);
        self.set_end(lane, end);
        Ok(())
    }

    /// A real driver can take another stream into a capture. Nothing here means to.
    fn expect_uncaptured(&mut self, event: Handle) -> Outcome {
        let Some(stream) = self.event(event)?.captured else { return Ok(()) };
        Err(self.spoil(|captured, _| captured == stream))
    }

    pub fn finish_event(&mut self, event: Handle) -> Outcome {
        self.expect_uncaptured(event)?;
        let moment = self.event(event)?.moment.clone();
        self.run_until(&moment);
        Ok(())
    }

    /// Says "not ready" once, so that both answers get tested and a polling loop still ends.
    pub fn poll_event(&mut self, event: Handle) -> Outcome {
        let asked_before = std::mem::replace(&mut self.event(event)?.polled, true);
        if !asked_before && !self.schedule.has_passed(&self.events[&event].moment) {
            return Err(Status::NotReady);
        }
        // Asking takes no time.
        let now = *self.clock();
        self.finish_event(event).inspect(|()| *self.clock() = now)
    }
}
