//! Waiting for the asynchronous clients, from any thread.

use std::pin::pin;
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use std::{env, io};

use tokio::runtime::{Builder, Runtime};
use tokio::{task, time};

use crate::engine::heartbeat;
use crate::memory::Tuning;

/// The threads that drive the connections. They start with the first request.
pub(super) fn runtime() -> io::Result<&'static Runtime> {
    static RUNTIME: OnceLock<Runtime> = OnceLock::new();
    if let Some(runtime) = RUNTIME.get() {
        return Ok(runtime);
    }
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(Tuning::current().threads_for(8)).thread_name("paramtree-net");
    if let Err(second) = RUNTIME.set(builder.enable_all().build()?) {
        second.shutdown_background();
    }
    runtime()
}

/// Polls `future` on this thread, so that it can write to the caller's memory.
///
/// tokio's own `block_on` panics inside another runtime. There the task's budget must not apply
/// either, since the task cannot yield to have it filled again.
pub(super) fn wait<T>(future: impl Future<Output = T>) -> io::Result<T> {
    // A cancelled save still has to clear up, and a server that is well answers in this time.
    const GRACE: Duration = Duration::from_secs(1);
    let (runtime, began, mut future) = (runtime()?, Instant::now(), pin!(future));
    heartbeat::note_request();
    loop {
        let context = runtime.enter();
        let slice = time::timeout(heartbeat::INTERVAL, &mut future);
        if let Ok(outcome) = pollster::block_on(task::unconstrained(slice)) {
            return Ok(outcome);
        }
        drop(context);
        if let Some(cancelled) = heartbeat::beat().err().filter(|_| began.elapsed() >= GRACE) {
            return Err(io::Error::other(cancelled));
        }
    }
}

/// How long a server may be silent before the request is made again: the seconds in `variable`, or 30.
pub(super) fn patience(variable: &str) -> Duration {
    let seconds = env::var(variable).ok().and_then(|text| text.trim().parse::<f64>().ok());
    let seconds = seconds.filter(|seconds| *seconds > 0.0).unwrap_or(30.0);
    Duration::from_secs_f64(seconds.min(86_400.0))
}

pub(super) const TIMEOUT: &str = "PARAMTREE_READ_TIMEOUT";

/// How often a request is made before its failure stands.
pub(super) const ATTEMPTS: u32 = 6;

/// The wait after the first failure. It doubles after each further one.
pub(super) const FIRST_PAUSE: Duration = Duration::from_millis(200);
