//! Allocations on a GPU.

use std::any::Any;
use std::mem;
use std::sync::{Arc, Mutex, OnceLock};

use cudarc::driver::{CudaSlice, DriverError, result, sys};

use super::chores;
use super::context::Context;
use super::driver::{self, Gpu};
use super::queue::Queue;
use super::users::{Access, Lease, PendingWork, Users};
use crate::error::{Result, err};
use crate::memory::lock;

/// One allocation, freed after all work that is known to use it.
pub(crate) struct DeviceBlock {
    pub(super) gpu: &'static Gpu,
    /// Set by [`allocate`](Self::allocate).
    start: OnceLock<Result<sys::CUdeviceptr, DriverError>>,
    len: usize,
    /// The streams that used tensors which have since been dropped.
    outlasts: Mutex<Vec<Arc<Lease>>>,
    owner: Owner,
}

/// Who gave the memory, and takes it back.
enum Owner {
    OurPool,
    /// The pool of an adopted slice.
    OtherPool,
    Driver,
    /// Another framework's hold on it, which frees it when dropped.
    #[expect(dead_code, reason = "it is only dropped")]
    Framework(Box<dyn Any + Send + Sync>),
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
    /// A block that has yet to be [allocated](Self::allocate). IPC refuses `pooled` memory.
    pub fn new(ordinal: usize, len: usize, pooled: bool) -> Result<Self> {
        let gpu = Gpu::open(ordinal)?;
        let owner = if pooled && gpu.pool.is_some() { Owner::OurPool } else { Owner::Driver };
        Ok(Self { gpu, start: OnceLock::new(), len, outlasts: Mutex::default(), owner })
    }

    /// Gets the memory, at the first call. Its contents are arbitrary, and only our own stream may
    /// touch them before it is waited for.
    pub fn allocate(&self) -> Result<()> {
        let Gpu { stream, pool, .. } = self.gpu;
        let attempt = || {
            let _current = stream.context.enter()?;
            match (pool, &self.owner) {
                _ if self.len == 0 => Ok(0),
                (Some(pool), Owner::OurPool) => pool.allocate(self.len, *stream),
                // SAFETY: the context is current.
                _ => unsafe { result::malloc_sync(self.len) },
            }
        };
        // Dropped tensors may hold the room until their kernels have run.
        let again = |error| match self.gpu.finish_frees() {
            Ok(true) => attempt(),
            _ => Err(error),
        };
        Ok(self.start.get_or_init(|| attempt().or_else(again)).map(drop)?)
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
        let owner = if gpu.pool.is_some() { Owner::OtherPool } else { Owner::Driver };
        Ok((Self { gpu, start: Ok(slice.leak()).into(), len, outlasts, owner }, users))
    }

    /// # Safety
    ///
    /// While `owner` lives, `start` is the address of `len` bytes on `gpu`.
    #[cfg(feature = "dlpack")]
    pub(super) unsafe fn borrowed(
        gpu: &'static Gpu,
        start: sys::CUdeviceptr,
        len: usize,
        owner: Box<dyn Any + Send + Sync>,
    ) -> Self {
        let (start, owner) = (Ok(start).into(), Owner::Framework(owner));
        Self { gpu, start, len, outlasts: Mutex::default(), owner }
    }

    pub fn ordinal(&self) -> usize {
        self.gpu.ordinal
    }

    /// Puts the free after the work of a dropped tensor's users.
    pub fn outlast(&self, users: Users) {
        users.add_to(Access::Write, &mut lock(&self.outlasts));
    }

    /// Whether a stream has used any of the tensors that were dropped from this block.
    pub fn has_outlasted_users(&self) -> bool {
        !lock(&self.outlasts).is_empty()
    }

    /// The work that those streams have queued so far, unless one is being captured.
    pub fn pending_work(&self) -> Result<Option<PendingWork>> {
        PendingWork::on(&lock(&self.outlasts))
    }

    /// Queues copies to this block's GPU, and waits for them.
    pub fn queue<'env>(&self, add: impl FnOnce(&mut Queue<'env>) -> Result<()>) -> Result<()> {
        Queue::run(self.gpu.stream, add)
    }

    /// The same for copies to the host, which then hold up no upload.
    pub fn downloads<'env>(&self, add: impl FnOnce(&mut Queue<'env>) -> Result<()>) -> Result<()> {
        Queue::run(self.gpu.downloads, add)
    }

    /// The address of `len` bytes at `offset`.
    pub(super) fn address(&self, offset: usize, len: usize) -> sys::CUdeviceptr {
        assert!(offset <= self.len && len <= self.len - offset);
        self.start.get().and_then(|start| start.ok()).expect("it was allocated") + offset as u64
    }
}

impl Drop for DeviceBlock {
    fn drop(&mut self) {
        let Some(&Ok(start @ 1..)) = self.start.get() else { return };
        let users = mem::take(&mut *lock(&self.outlasts));
        let owner = Some(mem::replace(&mut self.owner, Owner::Driver));
        let mut dropped = Dropped { gpu: self.gpu, start, len: self.len, users, owner };
        // The driver waits for the whole GPU before it frees memory that is in no pool.
        if matches!(dropped.owner, Some(Owner::Driver)) || !dropped.try_free() {
            chores::defer(move || dropped.try_free());
        }
    }
}

/// Memory that no tensor has any more.
struct Dropped {
    gpu: &'static Gpu,
    start: sys::CUdeviceptr,
    len: usize,
    users: Vec<Arc<Lease>>,
    owner: Option<Owner>,
}

impl Dropped {
    /// Says `false` if a stream that used it is being captured, so that this has to come later.
    fn try_free(&mut self) -> bool {
        let Some(work) = PendingWork::on(&self.users).transpose() else { return false };
        if let Err(error) = work.and_then(|work| self.free_after(&work)) {
            // Work on the memory may still be queued, so its owner must not free it either.
            mem::forget(self.owner.take());
            log::warn!("cannot free {} bytes on cuda:{}: {error}", self.len, self.gpu.ordinal);
        }
        (self.owner, self.users) = (None, Vec::new());
        true
    }

    fn free_after(&self, work: &PendingWork) -> Result<()> {
        // Only a block that was never handed out can have copies of ours in flight.
        let stream = if self.users.is_empty() { self.gpu.stream } else { self.gpu.frees };
        let _current = stream.context.enter()?;
        if let Some(Owner::OurPool | Owner::OtherPool) = self.owner {
            work.precede(stream)?;
            // SAFETY: the free is queued behind every use of the block.
            unsafe { result::free_async(self.start, stream.raw) }?;
        } else {
            work.wait()?;
            self.gpu.stream.synchronize()?;
        }
        match (&self.owner, &self.gpu.pool) {
            (Some(Owner::OurPool), Some(pool)) => pool.note_free(self.len),
            // SAFETY: every use of the block has finished.
            (Some(Owner::Driver), _) => unsafe { result::free_sync(self.start) }?,
            _ => {}
        }
        Ok(())
    }
}
