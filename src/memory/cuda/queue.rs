//! Copies that borrow their memory until they have finished.

use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::{result, sys};

use super::block::{DeviceBlock, Span};
use super::context::Event;
use super::driver::Gpu;
use super::users::Lease;
use crate::error::Result;
use crate::memory::ALIGNMENT;

/// Takes copies for one GPU's stream. As with `thread::scope`, all that they borrow outlives the
/// call to [`run`](Self::run), which waits for them after an error or a panic too.
pub(crate) struct Queue<'env> {
    gpu: Gpu,
    followed: Vec<Arc<Lease>>,
    finished: bool,
    invariant: PhantomData<fn(&'env ()) -> &'env ()>,
}

impl<'env> Queue<'env> {
    pub(super) fn run(gpu: Gpu, add: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let _current = gpu.stream.context.enter()?;
        let mut queue = Self { gpu, followed: Vec::new(), finished: false, invariant: PhantomData };
        add(&mut queue)?;
        // An event, so as not to wait for what other threads queue from now on.
        gpu.stream.mark().and_then(Event::wait)?;
        queue.finished = true;
        Ok(())
    }

    /// Puts later copies behind the work of everyone who uses these tensors.
    pub fn follow<'a>(&mut self, spans: impl Iterator<Item = Span<'a>>) -> Result<()> {
        let known = self.followed.len();
        spans.for_each(|span| span.users.add_to(&mut self.followed));
        self.followed[known..].iter().try_for_each(|user| self.gpu.stream.follow(user.stream()))
    }

    /// One copy of page-locked parts that lie side by side in one allocation, padding included.
    pub fn upload(
        &mut self,
        mut parts: impl Iterator<Item = &'env [u8]>,
        to: &'env DeviceBlock,
        offset: usize,
    ) -> Result<()> {
        let Some(first) = parts.next() else { return Ok(()) };
        let start = first.as_ptr();
        let len = parts.fold(first.len(), |len, part| {
            let gap = part.as_ptr().addr().checked_sub(start.addr() + len);
            len + gap.filter(|&gap| gap < ALIGNMENT).expect("parts side by side") + part.len()
        });
        let (address, stream) = (to.address(offset, len), self.gpu.stream.raw);
        // SAFETY: the parts are borrowed until the queue is waited for, and nothing writes to the
        // padding between them. `address` checked the destination.
        Ok(unsafe { sys::cuMemcpyHtoDAsync_v2(address, start.cast(), len, stream) }.result()?)
    }

    pub fn download(&mut self, from: Span<'env>, out: &'env mut [u8]) -> Result<()> {
        let address = from.block.address(from.offset, out.len());
        // SAFETY: both sides are in bounds, and borrowed until the queue is waited for.
        Ok(unsafe { result::memcpy_dtoh_async(out, address, self.gpu.stream.raw) }?)
    }

    /// Copies to this GPU from itself or from another.
    pub fn copy(
        &mut self,
        from: Span<'env>,
        len: usize,
        to: &'env DeviceBlock,
        offset: usize,
    ) -> Result<()> {
        let (source, target) = (from.block.address(from.offset, len), to.address(offset, len));
        let (here, there) = (self.gpu.stream, from.block.gpu.stream);
        // SAFETY: both sides are in bounds, and borrowed until the queue is waited for.
        let queued = unsafe {
            if here == there {
                sys::cuMemcpyDtoDAsync_v2(target, source, len, here.raw)
            } else {
                sys::cuMemcpyPeerAsync(
                    target,
                    here.context.0,
                    source,
                    there.context.0,
                    len,
                    here.raw,
                )
            }
        };
        Ok(queued.result()?)
    }
}

impl Drop for Queue<'_> {
    fn drop(&mut self) {
        if !self.finished {
            // This fails only if the context is lost, and its copies with it.
            let _ = self.gpu.stream.synchronize();
        }
    }
}
