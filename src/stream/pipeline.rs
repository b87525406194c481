//! Running jobs on one thread, a bounded number ahead of their consumer.

use std::collections::{HashMap, VecDeque};
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::{fmt, panic};

use crate::device::Device;
use crate::engine::Observer;
use crate::error::{Error, Result};
use crate::memory::cuda::{PendingFrees, Streaming};
use crate::memory::recycle::Recycler;
use crate::tree::{self, DeviceResident};

/// Brings a value to the device, given its place in the order and an observer that can cancel.
type Fetch<T> = dyn Fn(&mut T, usize, &Observer) -> Result<()> + Send + Sync;

/// An iterator whose next values are on their way to a device. [`Prefetch`](crate::Prefetch) makes
/// one.
///
/// An error comes at its value's place in the order, and the values after it still follow. Dropping
/// the iterator cancels the copy in flight and frees all that was fetched ahead.
#[must_use = "nothing is fetched until the first value is asked for"]
pub struct Prefetched<'a, T> {
    source: Box<dyn Iterator<Item = Result<T>> + 'a>,
    fetch: Arc<Fetch<T>>,
    streaming: Streaming,
    window: usize,
    /// One place for each value ahead: `None` if the worker has it, or why it never got there.
    ahead: VecDeque<Option<Error>>,
    taken: usize,
    worker: Option<Worker<T>>,
}

struct Worker<T> {
    jobs: Sender<(usize, T, PendingFrees)>,
    results: Receiver<Result<Outcome<T>>>,
    stop: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

enum Outcome<T> {
    Fetched(T),
    /// Another thread had one of its `Shared` nodes locked. That may be the consumer, which waits
    /// for the worker, so the worker must not wait in turn: the consumer fetches this one itself.
    Locked(T, usize),
}

impl<'a, T: DeviceResident + Send + 'static> Prefetched<'a, T> {
    pub(super) fn new(
        source: impl Iterator<Item = Result<T>> + 'a,
        device: Device,
        window: usize,
        fetch: impl Fn(&mut T, usize, &Observer) -> Result<()> + Send + Sync + 'static,
    ) -> Result<Self> {
        let (fetch, streaming) = (Arc::new(fetch), Streaming::to(device)?);
        let fetch_ahead = fetch.clone();
        let (jobs, inbox) = mpsc::channel::<(usize, _, PendingFrees)>();
        let (outbox, results) = mpsc::channel();
        let stop = Arc::new(AtomicBool::new(false));
        let (seen_in_copies, seen_between) = (stop.clone(), stop.clone());
        let observer = Observer::new(move |_| match seen_in_copies.load(Relaxed) {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        });
        let thread = thread::Builder::new().name("paramtree-prefetch".into()).spawn(move || {
            // Each value takes the host memory of the one that made room for it in the window.
            let mut recyclers = HashMap::<usize, Recycler>::new();
            for (index, mut value, frees) in
                inbox.iter().take_while(|_| !seen_between.load(Relaxed))
            {
                let recycler = recyclers.entry(index % window).or_default();
                // A dropped value takes room until the GPU has finished the work queued on it.
                let outcome = frees.wait().and_then(|()| {
                    let Some(_hold) = tree::try_hold(&value)? else {
                        return Ok(Outcome::Locked(value, index));
                    };
                    recycler.run(|| fetch_ahead(&mut value, index, &observer))?;
                    Ok(Outcome::Fetched(value))
                });
                let _ = outbox.send(outcome);
            }
        })?;
        let worker = Some(Worker { jobs, results, stop, thread });
        Ok(Self {
            source: Box::new(source.fuse()),
            fetch,
            streaming,
            window,
            ahead: VecDeque::new(),
            taken: 0,
            worker,
        })
    }
}

impl<T> Prefetched<'_, T> {
    fn deliver(&self, outcome: Outcome<T>) -> Result<T> {
        match outcome {
            Outcome::Fetched(value) => Ok(value),
            Outcome::Locked(mut value, index) => {
                (self.fetch)(&mut value, index, &Observer::default()).map(|()| value)
            }
        }
    }

    /// Ends the worker, and says whether it panicked.
    fn stop(&mut self) -> thread::Result<()> {
        let Some(Worker { jobs, stop, thread, .. }) = self.worker.take() else { return Ok(()) };
        stop.store(true, Relaxed);
        drop(jobs);
        thread.join()
    }
}

impl<T> Iterator for Prefetched<'_, T> {
    type Item = Result<T>;

    fn next(&mut self) -> Option<Result<T>> {
        let worker = self.worker.as_ref()?;
        // Only now has the consumer let go of the last value, so only now may another be fetched.
        for value in self.source.by_ref().take(self.window - self.ahead.len()) {
            let index = self.taken;
            self.taken += 1;
            let job = value.and_then(|value| Ok((index, value, self.streaming.pending_frees()?)));
            // Sending fails only if the worker has panicked, which shows below.
            self.ahead.push_back(job.map(|job| drop(worker.jobs.send(job))).err());
        }
        let fetched = match self.ahead.pop_front() {
            Some(Some(error)) => Some(Err(error)),
            Some(None) => worker.results.recv().ok().map(|outcome| self.deliver(outcome?)),
            None => None,
        };
        if fetched.is_none()
            && let Err(payload) = self.stop()
        {
            panic::resume_unwind(payload);
        }
        fetched
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let ((least, most), ahead) = (self.source.size_hint(), self.ahead.len());
        (least.saturating_add(ahead), most.and_then(|most| most.checked_add(ahead)))
    }
}

impl<T> Drop for Prefetched<'_, T> {
    fn drop(&mut self) {
        // A panic here concerned a value that nobody asked for.
        let _ = self.stop();
    }
}

impl<T> fmt::Debug for Prefetched<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Prefetched").field("window", &self.window).finish_non_exhaustive()
    }
}
