//! Ordering GPU memory that passes to or from another framework.

use std::any::Any;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::{CudaStream, result};

use super::block::{DeviceBlock, Span};
use super::context::Stream;
use super::driver::Gpu;
use super::users::{Access, Users};
use crate::error::{Result, bail};

/// The stream on which the receiver will first use the memory.
#[derive(Clone, Debug)]
pub(crate) enum Receiver {
    /// The legacy default stream, which is also ordered with every per-thread one.
    Default,
    Cudarc(Arc<CudaStream>),
    /// The handle of a stream, which whoever made this keeps alive.
    Handle(usize),
    /// The receiver orders its own work.
    Unordered,
}

impl Receiver {
    /// The stream, if it is known only by its handle.
    fn raw(&self, gpu: &Gpu) -> Result<Option<Stream>> {
        let raw = match self {
            Self::Default => ptr::null_mut(),
            &Self::Handle(handle) => ptr::with_exposed_provenance_mut(handle),
            Self::Cudarc(stream) if stream.context().ordinal() != gpu.ordinal => bail!(
                WrongDevice,
                "the tensor is on cuda:{}, and the stream on cuda:{}",
                gpu.ordinal,
                stream.context().ordinal()
            ),
            Self::Cudarc(_) | Self::Unordered => return Ok(None),
        };
        Ok(Some(Stream { raw, ..gpu.stream }))
    }
}

/// Puts the receiver behind all work on a tensor without blocking, and gives the tensor's address.
pub(crate) fn lend(span: Span<'_>, len: usize, receiver: &Receiver) -> Result<u64> {
    let mut users = Vec::new();
    span.users.add_to(Access::Write, &mut users);
    let stream = match (receiver.raw(span.block.gpu)?, receiver) {
        (None, Receiver::Cudarc(stream)) => Some(span.users.read(stream)?.stream()),
        (raw, _) => raw,
    };
    if let Some(stream) = stream {
        users.iter().try_for_each(|user| stream.follow(user.stream()))?;
    }
    Ok(span.block.address(span.offset, len))
}

/// Waits for the whole GPU, as `cudaFree` does. A framework lets go of a tensor while its kernels
/// are still queued, and does not say on which streams.
pub(crate) fn take_back(block: &DeviceBlock) -> Result<()> {
    let _current = block.gpu.stream.context.enter()?;
    Ok(result::ctx::synchronize()?)
}

/// Takes in another framework's memory, which is ready on the receiver's stream.
///
/// # Safety
///
/// While `owner` lives, `start` is the address of `len` bytes on that GPU.
pub(crate) unsafe fn borrow(
    ordinal: usize,
    start: u64,
    len: usize,
    owner: Box<dyn Any + Send + Sync>,
    receiver: &Receiver,
) -> Result<(DeviceBlock, Users)> {
    let (gpu, users) = (Gpu::open(ordinal)?, Users::default());
    match (receiver.raw(gpu)?, receiver) {
        // A bare handle cannot be kept alive for later users to wait for, so the host waits now.
        (Some(stream), _) => stream.mark()?.wait()?,
        (None, Receiver::Cudarc(stream)) => drop(users.write(stream)?),
        (None, _) => {}
    }
    // SAFETY: the caller's promise.
    Ok((unsafe { DeviceBlock::borrowed(gpu, start, len, owner) }, users))
}
