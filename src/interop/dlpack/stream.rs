//! The protocol's `stream` argument.

use std::sync::Arc;

use cudarc::driver::CudaStream;

use crate::engine::exchange::Receiver;
use crate::error::{Result, bail};

/// The CUDA stream on which the consumer will first use a tensor. Host tensors ignore it.
///
/// An export makes that stream wait for the tensor's earlier work, and does not block. An import on
/// a cudarc stream does not block either; on any other, it waits for the stream.
#[derive(Clone, Debug)]
pub struct Stream(pub(super) Receiver);

impl Stream {
    /// The legacy default stream, which is what `stream=None` means.
    pub const DEFAULT: Self = Self(Receiver::Default);

    /// Reads the number that `__dlpack__` was given: 1 and 2 are the default streams, -1 asks for
    /// no ordering, and a larger number is a stream's handle.
    ///
    /// # Safety
    ///
    /// 1. A handle is that of a stream on the tensor's GPU, alive until the export is made or the
    ///    import has become a tensor.
    /// 2. With -1, the caller orders the work of the two sides.
    pub unsafe fn from_code(code: i64) -> Result<Self> {
        Ok(Self(match (code, usize::try_from(code)) {
            (-1, _) => Receiver::Unordered,
            (1 | 2, _) => Receiver::Default,
            (3.., Ok(handle)) => Receiver::Handle(handle),
            _ => bail!(InvalidInput, "{code} is not a DLPack stream; the default stream is 1"),
        }))
    }

    /// The number to pass to a producer's `__dlpack__` for a CUDA tensor.
    pub fn code(&self) -> i64 {
        match &self.0 {
            Receiver::Unordered => -1,
            Receiver::Default => 1,
            Receiver::Handle(handle) => *handle as i64,
            // To the driver, 0 is the default stream too. The protocol forbids it.
            Receiver::Cudarc(stream) => stream.cu_stream().expose_provenance().max(1) as i64,
        }
    }
}

impl From<&Arc<CudaStream>> for Stream {
    fn from(stream: &Arc<CudaStream>) -> Self {
        Self(Receiver::Cudarc(stream.clone()))
    }
}
