//! Page-locked memory, and the ring of it that copies pass through.
//!
//! Pinning is ten times slower than copying, so the ring's buffers are pinned once and kept.

use std::collections::VecDeque;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, PoisonError};

use cudarc::driver::{result, sys};

use super::block::DeviceBlock;
use super::chores;
use super::context::{Context, Event};
use super::driver::Gpu;
use crate::error::{Bytes, Error, Result, err};
use crate::memory::host::HostBlock;
use crate::memory::{Tuning, lock};

/// The bytes that were dropped and wait to be freed. On a GPU that is never idle, a program could
/// pin them faster than that happens, so past [`MOST_UNFREED`] a new allocation waits.
static UNFREED: AtomicUsize = AtomicUsize::new(0);
const MOST_UNFREED: usize = 256 << 20;

/// Allocates page-locked memory that every GPU can use.
pub(crate) fn pin(len: usize) -> Result<HostBlock> {
    if UNFREED.load(Relaxed) > MOST_UNFREED {
        chores::finish();
    }
    let context = Gpu::any()?.stream.context;
    let _current = context.enter()?;
    // SAFETY: the context is current. Not write-combined, which the CPU reads very slowly.
    let start = unsafe { result::malloc_host(len, sys::CU_MEMHOSTALLOC_PORTABLE) };
    let start = start.map_err(|error| {
        Error::from(error).context(format_args!("cannot pin {} of host memory", Bytes(len as u64)))
    })?;
    let start =
        NonNull::new(start.cast::<u8>()).ok_or_else(|| err!(OutOfMemory, "nothing was pinned"))?;
    let owner = Pinned { context, address: start.as_ptr().expose_provenance(), len };
    // SAFETY: the driver gave `len` bytes of mapped pages, and `Pinned` alone frees them.
    Ok(unsafe { HostBlock::from_owner(start, len, owner) })
}

struct Pinned {
    context: Context,
    address: usize,
    len: usize,
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let Self { context, address, len } = *self;
        UNFREED.fetch_add(len, Relaxed);
        // The driver waits for the whole GPU before it frees such memory.
        chores::defer(move || {
            if let Ok(_current) = context.enter() {
                // SAFETY: it came from `malloc_host`, and every copy of ours that used it has landed.
                let _ = unsafe { result::free_host(ptr::with_exposed_provenance_mut(address)) };
            }
            UNFREED.fetch_sub(len, Relaxed);
            true
        });
    }
}

struct Ring {
    /// Oldest first, so the one at the front is the likeliest to have landed.
    resting: VecDeque<Staging>,
    taken: usize,
}

static RING: Mutex<Ring> = Mutex::new(Ring { resting: VecDeque::new(), taken: 0 });
static RETURNED: Condvar = Condvar::new();

struct Staging {
    memory: HostBlock,
    /// The end of the upload that still reads the memory.
    in_flight: Option<Event>,
}

impl Staging {
    fn is_idle(&self) -> bool {
        self.in_flight.as_ref().is_none_or(Event::has_happened)
    }

    fn land(&mut self) -> Result<()> {
        self.in_flight.take().map_or(Ok(()), |event| event.wait())
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let _ = self.land();
    }
}

/// One buffer of the ring, which goes back when dropped. A thread holds one at most, or threads
/// could wait for each other's.
pub(crate) struct RingBuffer(Option<Staging>);

impl RingBuffer {
    /// Waits for a buffer of `tuning`'s chunk size that no copy is using.
    pub fn take(tuning: Tuning) -> Result<Self> {
        let limit = tuning.ring_len();
        let mut ring = (RETURNED.wait_while(lock(&RING), |ring| ring.taken >= limit))
            .unwrap_or_else(PoisonError::into_inner);
        ring.taken += 1;
        let room = limit - ring.taken;
        // Rather than wait for an upload, pin another buffer while the ring may still grow.
        let idle = ring.resting.iter().position(Staging::is_idle);
        let reused = idle.or((ring.resting.len() > room).then_some(0));
        let mut buffer = Self(reused.and_then(|index| ring.resting.remove(index)));
        let keep = room.min(ring.resting.len());
        let surplus = ring.resting.split_off(keep);
        drop(ring);
        drop(surplus);

        buffer.0.take_if(|staging| staging.memory.len() != tuning.chunk_bytes);
        match &mut buffer.0 {
            Some(staging) => staging.land()?,
            None => buffer.0 = Some(Staging { memory: pin(tuning.chunk_bytes)?, in_flight: None }),
        }
        Ok(buffer)
    }

    fn staging(&mut self) -> &mut Staging {
        self.0.as_mut().expect("`take` filled it")
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.staging().memory.bytes_mut()
    }

    /// Starts copying the first `len` bytes to a GPU, and returns without waiting.
    pub fn upload(mut self, len: usize, to: &DeviceBlock, offset: usize) -> Result<()> {
        let stream = to.gpu.stream;
        let _current = stream.context.enter()?;
        let bytes = &self.bytes_mut()[..len];
        // SAFETY: the staging is neither reused nor freed before the event below, and the block's free
        // goes on this same stream.
        unsafe { result::memcpy_htod_async(to.address(offset, len), bytes, stream.raw) }?;
        match stream.mark() {
            Ok(event) => self.staging().in_flight = Some(event),
            Err(error) => {
                stream.synchronize()?;
                return Err(error);
            }
        }
        Ok(())
    }
}

impl Drop for RingBuffer {
    fn drop(&mut self) {
        let mut ring = lock(&RING);
        ring.taken -= 1;
        ring.resting.extend(self.0.take());
        RETURNED.notify_all();
    }
}
