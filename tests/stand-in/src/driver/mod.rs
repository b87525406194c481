//! The state of the whole machine, and the rules that calls are held to.

mod capture;
mod context;
mod memory;
mod stream;
mod work;

use std::collections::{BTreeMap, HashMap};

pub use self::memory::Pool;
pub use self::work::Work;
use crate::config::{Card, Config};
use crate::ledger::Ledger;
use crate::schedule::Schedule;
use crate::status::{Outcome, Status};

/// A context, stream or event. No number is used twice, so a stale handle is always noticed.
pub type Handle = usize;

/// A GPU's ordinal, once it is checked.
pub type Gpu = usize;

pub struct Driver {
    pub ledger: Ledger,
    pub config: Config,
    /// `cuInit` has been called.
    pub started: bool,
    last_handle: Handle,
    contexts: HashMap<Handle, context::Context>,
    /// Each thread's stack of contexts.
    stacks: HashMap<u64, Vec<Handle>>,
    streams: HashMap<Handle, stream::Stream>,
    events: HashMap<Handle, stream::Event>,
    /// Each thread's time, which passes while it waits for a kernel.
    clocks: HashMap<u64, u64>,
    pub captures: capture::Captures,
    /// The bytes on each GPU that are in no pool.
    unpooled: Vec<u64>,
    /// First the default pool of each GPU.
    pub pools: Vec<memory::Pool>,
    /// Device and pinned allocations, by address.
    blocks: BTreeMap<u64, memory::Block>,
    next_address: u64,
    schedule: Schedule<work::Work>,
}

impl Driver {
    pub fn new() -> Self {
        let config = Config::from_env();
        Self {
            ledger: Ledger::default(),
            started: false,
            last_handle: 0x10_0000,
            contexts: HashMap::new(),
            stacks: HashMap::new(),
            streams: HashMap::new(),
            events: HashMap::new(),
            clocks: HashMap::new(),
            captures: capture::Captures::default(),
            unpooled: vec![0; config.cards.len()],
            pools: (0..config.cards.len()).map(memory::Pool::new).collect(),
            blocks: BTreeMap::new(),
            next_address: memory::DEVICE_ADDRESSES.start,
            schedule: Schedule::new(),
            config,
        }
    }

    /// Like the real driver, it takes the environment as the first `cuInit` finds it.
    pub fn start(&mut self) {
        if !self.started {
            let earlier = std::mem::replace(self, Self { started: true, ..Self::new() });
            self.ledger = earlier.ledger;
        }
    }

    pub fn gpu(&self, ordinal: i32) -> Outcome<Gpu> {
        let gpu = usize::try_from(ordinal).ok().filter(|&gpu| gpu < self.config.cards.len());
        gpu.ok_or(Status::InvalidDevice)
    }

    pub fn card(&self, ordinal: i32) -> Outcome<Card> {
        Ok(self.config.cards[self.gpu(ordinal)?])
    }

    pub fn clock(&mut self) -> &mut u64 {
        self.clocks.entry(this_thread()).or_default()
    }

    pub fn new_handle(&mut self) -> Handle {
        self.last_handle += 8;
        self.last_handle
    }
}

/// Names the calling thread. It has no destructor, so it also works while the thread ends.
fn this_thread() -> u64 {
    use std::sync::atomic::{AtomicU64, Ordering};
    static THREADS: AtomicU64 = AtomicU64::new(0);
    thread_local!(static THIS: u64 = THREADS.fetch_add(1, Ordering::Relaxed));
    THIS.with(|this| *this)
}
