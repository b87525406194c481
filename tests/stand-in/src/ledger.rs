//! What a test can see and set: counters, violations and faults.

use std::fmt::Display;

use crate::config::switch;
use crate::status::Status;

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        #[derive(Default)]
        pub struct Counters {
            $($(#[$doc])* pub $name: u64,)*
        }

        impl Counters {
            pub fn get(&self, name: &str) -> Option<u64> {
                match name {
                    $(stringify!($name) => Some(self.$name),)*
                    _ => None,
                }
            }
        }
    };
}

counters! {
    violations,
    calls,
    /// Times that the host waited for a stream, an event or a context.
    syncs,
    faults_fired,
    /// Calls of `cuEventRecord`.
    event_records,
    allocs,
    host_allocs,
    h2d_copies,
    h2d_bytes,
    d2h_copies,
    d2h_bytes,
    d2d_copies,
    /// The part of `d2d_copies` that went from one GPU to another.
    peer_copies,
    /// Calls of `cuMemPoolSetAccess`.
    pool_grants,
    /// Times that a pool had to map memory.
    pool_growths,
    /// Bytes copied between a GPU and host memory that is not pinned.
    pageable_bytes,
    live_allocations,
    live_device_bytes,
    peak_device_bytes,
    live_pinned_bytes,
    pinned_bytes_peak,
    live_events,
    live_streams,
    pending_ops,
}

#[derive(Clone, Copy)]
pub enum Fault {
    Alloc,
    HostAlloc,
    Copy,
}

#[derive(Default)]
pub struct Ledger {
    pub count: Counters,
    /// The call that is being served.
    pub call: &'static str,
    /// For each `Fault`, the calls until it fires.
    fuses: [Option<u64>; 3],
}

impl Ledger {
    /// Reports a broken rule that a real driver would let pass.
    pub fn violation(&mut self, what: impl Display) {
        const PRINTED: u64 = 100;
        self.count.violations += 1;
        if self.count.violations <= PRINTED {
            eprintln!("strict-cuda: VIOLATION in {}: {what}", self.call);
        }
        if switch("STRICT_CUDA_ABORT") {
            std::process::abort();
        }
    }

    /// Reports a broken rule that also fails the call, since a `Drop` would swallow the status.
    pub fn refuse(&mut self, status: Status, what: impl Display) -> Status {
        self.violation(what);
        status
    }

    pub fn arm(&mut self, fault: Fault, nth: u64) {
        self.fuses[fault as usize] = nth.checked_sub(1);
    }

    /// Whether this call is the one to fail.
    pub fn fires(&mut self, fault: Fault) -> bool {
        let fuse = &mut self.fuses[fault as usize];
        let fires = *fuse == Some(0);
        *fuse = fuse.and_then(|left| left.checked_sub(1));
        self.count.faults_fired += u64::from(fires);
        fires
    }
}
