//! Frees that may wait for the whole GPU, done on a thread of their own so that no drop blocks.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;
use std::{process, thread};

use crate::memory::lock;

/// Says whether it is done. If not, it is tried again a little later.
type Chore = Box<dyn FnMut() -> bool + Send>;

struct Chores {
    waiting: VecDeque<Chore>,
    has_thread: bool,
    /// How many times a chore was queued, and how many times one was tried.
    queued: u64,
    tried: u64,
}

static CHORES: Mutex<Chores> =
    Mutex::new(Chores { waiting: VecDeque::new(), has_thread: false, queued: 0, tried: 0 });
static TRIED: Condvar = Condvar::new();
/// The process that had the first chore. A forked child has no thread to wait for.
static PROCESS: AtomicU32 = AtomicU32::new(0);

pub(super) fn defer(chore: impl FnMut() -> bool + Send + 'static) {
    if PROCESS.compare_exchange(0, process::id(), Relaxed, Relaxed).is_ok() {
        // The driver registered its own hook earlier, so it shuts down after this one has run.
        crate::sys::at_exit(finish_at_exit);
    }
    let mut chores = lock(&CHORES);
    chores.waiting.push_back(Box::new(chore));
    chores.queued += 1;
    if !chores.has_thread {
        // If the system has no thread to give, the next chore asks again.
        chores.has_thread = thread::Builder::new().name("paramtree-free".into()).spawn(run).is_ok();
    }
}

fn run() {
    loop {
        let mut chores = lock(&CHORES);
        let Some(mut chore) = chores.waiting.pop_front() else {
            chores.has_thread = false;
            return;
        };
        drop(chores);
        if !chore() {
            thread::sleep(Duration::from_millis(1));
            defer(chore);
        }
        lock(&CHORES).tried += 1;
        TRIED.notify_all();
    }
}

/// Waits until each chore so far has been tried, and says whether there was one.
pub(super) fn finish() -> bool {
    finish_within(Duration::MAX)
}

fn finish_within(patience: Duration) -> bool {
    let chores = lock(&CHORES);
    let (queued, were_any) = (chores.queued, chores.tried < chores.queued);
    let waited =
        TRIED.wait_timeout_while(chores, patience, |it| it.has_thread && it.tried < queued);
    drop(waited.unwrap_or_else(PoisonError::into_inner));
    were_any
}

extern "C" fn finish_at_exit() {
    if PROCESS.load(Relaxed) == process::id() {
        finish_within(Duration::from_secs(5));
    }
}
