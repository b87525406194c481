//! Thread counts and buffer sizes.

use std::num::NonZero;
use std::sync::{LazyLock, Mutex};

use super::{LARGE, lock};

static CURRENT: Mutex<Tuning> = Mutex::new(Tuning::new());

/// Asking reads files, which takes longer than moving a small tree.
static CORES: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, NonZero::get));

/// How many threads and how much pinned memory loads and moves use.
///
/// The defaults scale with the cores. A value out of range is brought into it.
///
/// ```
/// paramtree::Tuning::new().threads(4).chunk_bytes(8 << 20).apply();
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "nothing changes until `apply` is called"]
pub struct Tuning {
    threads: Option<usize>,
    pub(crate) chunk_bytes: usize,
    ring_buffers: Option<usize>,
}

impl Tuning {
    /// The defaults.
    pub const fn new() -> Self {
        Self { threads: None, chunk_bytes: 4 << 20, ring_buffers: None }
    }

    /// The most threads that one call uses, the caller's included. The default is one for each
    /// core, up to 64, and 16 for a file that is not in the page cache.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads.max(1)), ..self }
    }

    /// The size of one copy, one slab and one ring buffer: whole MiB, from 1 MiB to 1 GiB. The
    /// default is 4 MiB.
    pub fn chunk_bytes(self, bytes: usize) -> Self {
        let chunk_bytes = bytes.clamp(LARGE, 1 << 30).next_multiple_of(LARGE);
        Self { chunk_bytes, ..self }
    }

    /// The most buffers in the pinned ring, which all threads share. The default is two for each
    /// thread, up to 32. Each is pinned when first needed, and kept.
    pub fn ring_buffers(self, buffers: usize) -> Self {
        Self { ring_buffers: Some(buffers.max(1)), ..self }
    }

    /// Makes these the settings of the whole process, for calls that start from now on.
    pub fn apply(self) {
        *lock(&CURRENT) = self;
    }

    pub(crate) fn current() -> Self {
        *lock(&CURRENT)
    }

    /// How many threads to use for work that could keep `useful` of them busy.
    pub(crate) fn threads_for(self, useful: usize) -> usize {
        if useful <= 1 { 1 } else { useful.min(self.threads.unwrap_or_else(|| CORES.min(64))) }
    }

    /// How many threads to use for work that mostly waits, and so needs no core for each.
    pub(crate) fn at_most(self, wanted: usize) -> usize {
        self.threads.map_or(wanted, |most| most.min(wanted))
    }

    pub(crate) fn ring_len(self) -> usize {
        self.ring_buffers.unwrap_or_else(|| 2 * self.threads_for(16))
    }
}

impl Default for Tuning {
    fn default() -> Self {
        Self::new()
    }
}
