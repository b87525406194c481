//! Copies that borrow their memory until they have finished.

use std::marker::PhantomData;

use cudarc::driver::{result, sys};

use super::block::{DeviceBlock, Span};
use super::context::Stream;
use crate::error::Result;
use crate::memory::ALIGNMENT;

/// Takes copies for one of our streams. As with `thread::scope`, all that they borrow outlives the
/// call to [`run`](Self::run), which waits for them after an error or a panic too.
///
/// The caller has waited for the user's work on both sides.
pub(crate) struct Queue<'env> {
    stream: Stream,
    finished: bool,
    invariant: PhantomData<fn(&'env ()) -> &'env ()>,
}

impl<'env> Queue<'env> {
    pub(super) fn run(stream: Stream, add: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let _current = stream.context.enter()?;
        let mut queue = Self { stream, finished: false, invariant: PhantomData };
        add(&mut queue)?;
        // An event, so as not to wait for what other threads queue from now on.
        stream.mark()?.wait()?;
        queue.finished = true;
        Ok(())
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
        let (address, stream) = (to.address(offset, len), self.stream.raw);
        // SAFETY: the parts are borrowed until the queue is waited for, and nothing writes to the
        // padding between them. `address` checked the destination.
        Ok(unsafe { sys::cuMemcpyHtoDAsync_v2(address, start.cast(), len, stream) }.result()?)
    }

    pub fn download(&mut self, from: Span<'env>, out: &'env mut [u8]) -> Result<()> {
        let address = from.block.address(from.offset, out.len());
        // SAFETY: both sides are in bounds, and borrowed until the queue is waited for.
        Ok(unsafe { result::memcpy_dtoh_async(out, address, self.stream.raw) }?)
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
        let (here, there) = (self.stream, from.block.gpu.stream);
        // SAFETY: both sides are in bounds, and borrowed until the queue is waited for.
        let queued = unsafe {
            if here.context == there.context {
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
            let _ = self.stream.synchronize();
        }
    }
}
