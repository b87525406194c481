//! Running jobs on several threads.

use std::collections::VecDeque;
use std::panic;
use std::sync::{Condvar, Mutex, PoisonError, mpsc};
use std::thread::{self, Scope, ScopedJoinHandle};

use super::heartbeat;
use crate::error::{Error, Result};
use crate::memory::{Tuning, lock};

/// Each thread works through its own stretch of the jobs, which keeps reads sequential and threads
/// off each other's huge pages. One that runs out takes from the end of the longest stretch.
struct Queues<J> {
    stretches: Vec<VecDeque<J>>,
    failure: Option<Error>,
}

impl<J> Queues<J> {
    fn take(&mut self, thread: usize) -> Option<J> {
        let own = self.stretches.get_mut(thread)?.pop_front();
        own.or_else(|| self.stretches.iter_mut().max_by_key(|jobs| jobs.len())?.pop_back())
    }

    fn fail(&mut self, error: Error) {
        self.stretches.clear();
        self.failure.get_or_insert(error);
    }
}

/// Gives each of `works` a thread, if the system has one, and sleeps until all of those run.
///
/// Linux may queue a new thread behind its busy parent for milliseconds, while another core is idle.
/// A parent that wakes up is put on that core.
fn start<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    works: impl IntoIterator<Item = impl FnOnce() -> T + Send + 'scope>,
) -> Vec<ScopedJoinHandle<'scope, T>> {
    let (waiting, all_run) = mpsc::channel::<()>();
    let mut threads = Vec::new();
    for work in works {
        let waiting = waiting.clone();
        threads.extend(heartbeat::spawn(scope, move || {
            drop(waiting);
            work()
        }));
    }
    drop(waiting);
    let _ = all_run.recv();
    threads
}

/// Runs every job on at most `threads` threads, this one included, and stops at the first error.
/// `work` is told whether it runs on this thread.
pub(crate) fn run<J: Send>(
    jobs: Vec<J>,
    threads: usize,
    work: impl Fn(J, bool) -> Result<()> + Sync,
) -> Result<()> {
    let threads = threads.min(jobs.len());
    if threads <= 1 {
        return jobs.into_iter().try_for_each(|job| work(job, true));
    }
    let share = jobs.len().div_ceil(threads);
    let mut jobs = jobs.into_iter();
    let stretches = (0..threads).map(|_| jobs.by_ref().take(share).collect()).collect();
    let queues = Mutex::new(Queues { stretches, failure: None });
    let take = |thread| lock(&queues).take(thread);
    let drain = |thread| {
        while let Some(job) = take(thread) {
            if let Err(error) = work(job, thread == 0) {
                lock(&queues).fail(error);
            }
        }
    };
    thread::scope(|scope| {
        // If the system has no thread to give, the others take its stretch.
        let others = start(scope, (1..threads).map(|n| move || drain(n)));
        drain(0);
        others.into_iter().for_each(heartbeat::join);
    });
    lock(&queues).failure.take().map_or(Ok(()), Err)
}

/// Runs `here` on this thread, and beside it `aside`, which does a little for each of `tensors`.
pub(crate) fn join<A: Send, B>(
    tensors: usize,
    aside: impl Fn() -> A + Sync,
    here: impl FnOnce() -> B,
) -> (A, B) {
    const WORTH_A_THREAD: usize = 2048;
    if tensors < WORTH_A_THREAD || Tuning::current().threads_for(2) < 2 {
        return (aside(), here());
    }
    thread::scope(|scope| {
        let thread = start(scope, [&aside]).pop();
        let here = here();
        (thread.map_or_else(&aside, heartbeat::join), here)
    })
}

/// Lets only `count` threads at a time do something.
pub(crate) struct Slots {
    pub count: usize,
    taken: Mutex<usize>,
    freed: Condvar,
}

impl Slots {
    pub fn new(count: usize) -> Self {
        Self { count, taken: Mutex::new(0), freed: Condvar::new() }
    }

    pub fn with_one<T>(&self, work: impl FnOnce() -> T) -> T {
        while !self.try_take() {
            // The holders learn of a cancellation by themselves.
            let _ = heartbeat::beat();
        }
        let done = panic::catch_unwind(panic::AssertUnwindSafe(work));
        *lock(&self.taken) -= 1;
        self.freed.notify_one();
        done.unwrap_or_else(|payload| panic::resume_unwind(payload))
    }

    fn try_take(&self) -> bool {
        let is_full = |taken: &mut usize| *taken == self.count;
        let waited = self.freed.wait_timeout_while(lock(&self.taken), heartbeat::INTERVAL, is_full);
        let (mut taken, wait) = waited.unwrap_or_else(PoisonError::into_inner);
        *taken += usize::from(!wait.timed_out());
        !wait.timed_out()
    }
}
