//! Allocations on a GPU.

use std::any::Any;
use std::sync::{Arc, Mutex};

use cudarc::driver::{CudaSlice, result, sys};

use super::context::Context;
use super::driver::{self, Gpu};
use super::queue::Queue;
use super::users::{Lease, PendingWork, Users};
use crate::error::{Result, err};
use crate::memory::lock;

/// One allocation, freed after all work that is known to use it.
pub(crate) struct DeviceBlock {
    pub(super) gpu: Gpu,
    start: sys::CUdeviceptr,
    len: usize,
    /// The streams that used tensors which have since been dropped.
    outlasts: Mutex<Vec<Arc<Lease>>>,
    /// Another framework's hold on the memory, which frees it in our place when dropped.
    owner: Option<Box<dyn Any + Send + Sync>>,
}

/// A place in a block, and who uses the tensor there.
#[derive(Clone, Copy)]
pub(crate) struct Span<'a> {
    pub block: &'a DeviceBlock,
    pub offset: usize,
    pub users: &'a Users,
}

impl Span<'_> {
    pub fn skip(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes, ..self }
    }
}

impl DeviceBlock {
    /// The contents are arbitrary, and only our own stream may touch them before it is waited for.
    pub fn allocate(ordinal: usize, len: usize) -> Result<Self> {
        let gpu = Gpu::open(ordinal)?;
        let _current = gpu.stream.context.enter()?;
        let start = match (len, gpu.has_pools) {
            (0, _) => 0,
            // SAFETY: the stream is alive, and its context is current.
            (_, true) => unsafe { result::malloc_async(gpu.stream.raw, len) }?,
            // SAFETY: the context is current.
            (_, false) => unsafe { result::malloc_sync(len) }?,
        };
        Ok(Self { gpu, start, len, outlasts: Mutex::default(), owner: None })
    }

    /// Takes over a slice's memory. Its stream counts as the last to write.
    pub fn adopt<T>(slice: CudaSlice<T>) -> Result<(Self, Users)> {
        // cudarc makes this context current to release the slice. Moved, the slice is dropped first.
        let _current = Context::of(slice.stream()).enter()?;
        let slice = slice;
        driver::device_count().map_err(|reason| err!(DeviceUnavailable, "{reason}"))?;
        let (gpu, len, users) = (Gpu::open(slice.ordinal())?, slice.num_bytes(), Users::default());
        // The block keeps the lease for good: the memory may belong to that stream's context.
        let outlasts = Mutex::new(vec![users.write(slice.stream())?]);
        Ok((Self { gpu, start: slice.leak(), len, outlasts, owner: None }, users))
    }

    /// # Safety
    ///
    /// While `owner` lives, `start` is the address of `len` bytes on `gpu`.
    #[cfg(feature = "dlpack")]
    pub(super) unsafe fn borrowed(
        gpu: Gpu,
        start: sys::CUdeviceptr,
        len: usize,
        owner: Box<dyn Any + Send + Sync>,
    ) -> Self {
        Self { gpu, start, len, outlasts: Mutex::default(), owner: Some(owner) }
    }

    pub fn ordinal(&self) -> usize {
        self.gpu.ordinal
    }

    /// Puts the free after the work of a dropped tensor's users.
    pub fn outlast(&self, users: Users) {
        users.add_to(&mut lock(&self.outlasts));
    }

    /// Whether a stream has used any of the tensors that were dropped from this block.
    pub fn has_outlasted_users(&self) -> bool {
        !lock(&self.outlasts).is_empty()
    }

    /// The work that those streams have queued so far.
    pub fn pending_work(&self) -> Result<PendingWork> {
        PendingWork::on(&lock(&self.outlasts))
    }

    /// Queues copies on this block's GPU, and waits for them.
    pub fn queue<'env>(&self, add: impl FnOnce(&mut Queue<'env>) -> Result<()>) -> Result<()> {
        Queue::run(self.gpu, add)
    }

    /// The address of `len` bytes at `offset`.
    pub(super) fn address(&self, offset: usize, len: usize) -> sys::CUdeviceptr {
        assert!(offset <= self.len && len <= self.len - offset);
        self.start + offset as u64
    }

    fn free(&mut self) -> Result<()> {
        let users = lock(&self.outlasts);
        // Only a block that was never handed out can have copies of ours in flight.
        let stream = if users.is_empty() { self.gpu.stream } else { self.gpu.frees };
        let _current = stream.context.enter()?;
        users.iter().try_for_each(|user| stream.follow(user.stream()))?;
        if self.owner.is_some() {
            Ok(stream.synchronize()?)
        } else if self.gpu.has_pools {
            // SAFETY: the free is queued behind every use of the block.
            Ok(unsafe { result::free_async(self.start, stream.raw) }?)
        } else {
            stream.synchronize()?;
            // SAFETY: every use of the block has finished.
            Ok(unsafe { result::free_sync(self.start) }?)
        }
    }
}

impl Drop for DeviceBlock {
    fn drop(&mut self) {
        if self.start != 0
            && let Err(error) = self.free()
        {
            // Work on the memory may still be queued, so its owner must not free it either.
            std::mem::forget(self.owner.take());
            log::warn!("cannot free {} bytes on cuda:{}: {error}", self.len, self.gpu.ordinal);
        }
    }
}
