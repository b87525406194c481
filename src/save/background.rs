//! Background saves whose result nobody asks for: the handle is dropped, or the program ends.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Once};
use std::task::Waker;
use std::time::{Duration, Instant};
use std::{panic, process, thread};

use crate::error::{Error, Result, escaped};
use crate::memory::lock;
use crate::sys;

/// How long the end of the program waits for one call of a progress callback. It may be waiting
/// for the very thread that is exiting.
const STUCK_AFTER: Duration = Duration::from_secs(5);

/// The saves that are running, or have failed without anyone being told.
static UNSETTLED: Mutex<BTreeMap<u64, Record>> = Mutex::new(BTreeMap::new());

static CALLBACKS_BEGUN: AtomicU64 = AtomicU64::new(0);
static CALLBACKS_ENDED: AtomicU64 = AtomicU64::new(0);

struct Record {
    /// A forked child inherits the records, but none of the saves.
    process: u32,
    path: String,
    failure: Option<String>,
}

/// A save on a thread of its own, which the end of the program waits for.
#[derive(Debug)]
pub(super) struct Background {
    number: u64,
    thread: thread::JoinHandle<Result<()>>,
    /// Whom to wake at the end. It is `None` from then on.
    waker: Arc<Mutex<Option<Waker>>>,
}

impl Background {
    pub fn spawn(path: &str, save: impl FnOnce() -> Result<()> + Send + 'static) -> Result<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        static HOOK: Once = Once::new();
        HOOK.call_once(|| sys::at_exit(finish_all));

        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        let record = Record { process: process::id(), path: path.into(), failure: None };
        lock(&UNSETTLED).insert(number, record);
        let waker = Arc::new(Mutex::new(Some(Waker::noop().clone())));
        let to_wake = waker.clone();
        let thread = thread::Builder::new().name("paramtree-save".into()).spawn(move || {
            let outcome = panic::catch_unwind(panic::AssertUnwindSafe(save));
            match &outcome {
                Ok(Err(error)) => note_failure(number, error),
                // A panic has printed its own message.
                Ok(Ok(())) | Err(_) => settle(number),
            }
            let waker = lock(&to_wake).take();
            waker.into_iter().for_each(Waker::wake);
            outcome.unwrap_or_else(|panic| panic::resume_unwind(panic))
        });
        Ok(Self { number, thread: thread.inspect_err(|_| settle(number))?, waker })
    }

    pub fn is_finished(&self) -> bool {
        self.thread.is_finished()
    }

    pub fn has_ended_or_wakes(&self, waker: &Waker) -> bool {
        lock(&self.waker).as_mut().map(|own| own.clone_from(waker)).is_none()
    }

    /// Waits for the result, which is then the caller's to report.
    pub fn join(self) -> thread::Result<Result<()>> {
        let outcome = self.thread.join();
        settle(self.number);
        outcome
    }
}

fn note_failure(number: u64, error: &Error) {
    lock(&UNSETTLED).entry(number).and_modify(|record| record.failure = Some(error.to_string()));
}

fn settle(number: u64) {
    lock(&UNSETTLED).remove(&number);
}

/// Shows an error that has no caller to go to: in the log if that takes it, and else on stderr.
pub(super) fn report(error: &Error) {
    if log::log_enabled!(log::Level::Error) {
        log::error!("{error}");
    } else {
        print(&error.to_string());
    }
}

fn print(message: &str) {
    // There is nowhere left to report a failure to.
    let _ = writeln!(io::stderr(), "paramtree: {}", escaped(message));
}

/// Runs a save's callback, so that [`finish_all`] can tell if it never returns.
pub(super) fn watching<T>(callback: impl FnOnce() -> T) -> T {
    struct Ended;
    impl Drop for Ended {
        fn drop(&mut self) {
            CALLBACKS_ENDED.fetch_add(1, Ordering::Relaxed);
        }
    }
    CALLBACKS_BEGUN.fetch_add(1, Ordering::Relaxed);
    let _ended = Ended;
    callback()
}

/// Runs as the program ends. It does not log, since a logger's thread-local state is gone by then.
extern "C" fn finish_all() {
    // Another thread may go on starting saves for as long as we wait.
    let Some(&last) = lock(&UNSETTLED).keys().next_back() else { return };
    let is_ours =
        |&(&number, record): &(&u64, &Record)| number <= last && record.process == process::id();
    let calls = || [&CALLBACKS_BEGUN, &CALLBACKS_ENDED].map(|count| count.load(Ordering::Relaxed));
    let (mut seen, mut since) = (calls(), Instant::now());
    while lock(&UNSETTLED).iter().filter(is_ours).any(|(_, record)| record.failure.is_none())
        && since.elapsed() < STUCK_AFTER
    {
        thread::sleep(Duration::from_millis(2));
        let now @ [begun, ended] = calls();
        if now != seen || begun == ended {
            (seen, since) = (now, Instant::now());
        }
    }
    for (_, Record { path, failure, .. }) in lock(&UNSETTLED).iter().filter(is_ours) {
        match failure {
            Some(failure) => print(failure),
            None => print(&format!(
                "cannot save {path}: the program ended, and a progress callback did not return"
            )),
        }
    }
}
