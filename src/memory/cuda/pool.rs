//! The library's own pool on each GPU, and when its idle memory goes back to the system.
//!
//! Mapping memory is slow, and the pool that cudarc uses unmaps all that is idle at every wait.

use std::sync::Mutex;

use cudarc::driver::sys::{self, CUmemPool_attribute as Attribute};
use cudarc::driver::{DriverError, result};

use super::chores;
use super::context::{Event, Stream};
use super::driver::Gpu;
use crate::device::Device;
use crate::error::Result;
use crate::memory::lock;

/// Idle bytes that stay mapped, which covers the batches of a training loop.
const IDLE_BYTES: u64 = 256 << 20;

pub(super) struct Pool {
    raw: sys::CUmemoryPool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    used: u64,
    /// The most that was in use since the last trim, and so may still be mapped.
    peak: u64,
    /// How many [`Streaming`]s there are. While there is one, all idle memory stays.
    streaming: usize,
}

impl State {
    /// The driver's threshold counts memory in use too, so it has to follow that.
    fn threshold(&self) -> u64 {
        if self.streaming > 0 { u64::MAX } else { self.used + IDLE_BYTES }
    }
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Pool {}
// SAFETY: as above.
unsafe impl Sync for Pool {}

impl Pool {
    /// The device's context is current.
    pub fn create(device: sys::CUdevice) -> Result<Self> {
        // `CUmemPoolProps`, whose fields have other names in each CUDA version: pinned memory,
        // with no shareable handle, on this device.
        let mut properties = [0_u64; size_of::<sys::CUmemPoolProps>() / 8];
        properties[..2].copy_from_slice(&[1, 1 | (device as u64) << 32]);
        // SAFETY: those are valid properties, of the right size and alignment.
        let raw = unsafe { result::mem_pool::create(properties.as_ptr().cast()) }?;
        let pool = Self { raw, state: Mutex::default() };
        // Or a new tensor could get memory whose free waits for a kernel, and wait with it.
        pool.set(Attribute::CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, 0)?;
        Ok(pool)
    }

    fn set(&self, attribute: Attribute, mut value: u64) -> Result<(), DriverError> {
        // SAFETY: the pool is alive. An attribute is a `u64`, or an `int` in its low bytes.
        unsafe { result::mem_pool::set_attribute(self.raw, attribute, (&raw mut value).cast()) }
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = lock(&self.state);
        change(&mut state);
        state.peak = state.peak.max(state.used);
        // A wrong threshold costs only time.
        let _ = self.set(Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, state.threshold());
    }

    /// The stream's context is current.
    pub fn allocate(&self, len: usize, stream: Stream) -> Result<sys::CUdeviceptr, DriverError> {
        // SAFETY: the pool and the stream are alive.
        let start = unsafe { result::mem_pool::alloc_async(self.raw, len, stream.raw) }?;
        self.update(|state| state.used += len as u64);
        Ok(start)
    }

    pub fn note_free(&self, len: usize) {
        self.update(|state| state.used -= len as u64);
    }
}

impl Gpu {
    /// Waits for the frees that wait for the user's work, and says whether there were any.
    pub(super) fn finish_frees(&self) -> Result<bool> {
        let (had_chores, frees) = (chores::finish(), self.frees.mark()?);
        let were_pending = !frees.has_happened();
        frees.wait().map(|()| had_chores || were_pending)
    }

    /// Unmaps idle memory, down to `keep` bytes in all.
    pub(super) fn trim(&self, keep: u64) -> Result<()> {
        let Some(pool) = &self.pool else { return Ok(()) };
        let _current = self.stream.context.enter()?;
        // Only a free that the host has seen finish counts. This stream waits for no kernel.
        self.stream.synchronize()?;
        // SAFETY: the pool is alive. Memory in use is left alone.
        Ok(unsafe { result::mem_pool::trim_to(pool.raw, keep as usize) }?)
    }
}

/// Gives back all the memory of dropped tensors, once their kernels have run.
pub(crate) fn release_all(device: Device) -> Result<()> {
    chores::finish();
    let Some(gpu) = Gpu::if_open(device) else { return Ok(()) };
    gpu.finish_frees()?;
    gpu.trim(0)
}

/// Gives back what is idle beyond the threshold, and waits for no kernel. The driver would do so
/// only at the program's next wait, which may never come.
pub(crate) fn release_surplus(device: Device) -> Result<()> {
    let Some(gpu @ Gpu { pool: Some(pool), .. }) = Gpu::if_open(device) else { return Ok(()) };
    let mut state = lock(&pool.state);
    if state.peak <= state.threshold() {
        return Ok(());
    }
    state.peak = state.used;
    drop(state);
    let trim = || {
        let keep = lock(&pool.state).threshold();
        gpu.trim(keep)
    };
    let frees = gpu.frees.mark()?;
    // A trim that fails costs only room, which the driver takes back when it needs it.
    chores::defer(move || {
        drop(frees.wait().and_then(|()| trim()));
        true
    });
    trim()
}

/// Values pass through a GPU one after another, so each is to get the memory of an earlier one.
pub(crate) struct Streaming(Option<&'static Gpu>);

impl Streaming {
    pub fn to(device: Device) -> Result<Self> {
        let ordinal = device.cuda_index().map(|ordinal| ordinal as usize);
        let ours = ordinal.filter(|&ordinal| ordinal < super::device_count().unwrap_or(0));
        let streaming = Self(ours.map(Gpu::open).transpose()?);
        streaming.update(|state| state.streaming += 1);
        Ok(streaming)
    }

    fn update(&self, change: fn(&mut State)) {
        if let Some(Gpu { pool: Some(pool), stream, .. }) = self.0 {
            let _current = stream.context.enter();
            pool.update(change);
        }
    }

    pub fn pending_frees(&self) -> Result<PendingFrees> {
        self.0.map(|gpu| gpu.frees.mark()).transpose().map(PendingFrees)
    }
}

impl Drop for Streaming {
    fn drop(&mut self) {
        self.update(|state| state.streaming -= 1);
    }
}

/// The frees on a device that still wait for the user's work, at one moment.
pub(crate) struct PendingFrees(Option<Event>);

impl PendingFrees {
    pub fn wait(self) -> Result<()> {
        self.0.map_or(Ok(()), |event| event.wait())
    }
}
