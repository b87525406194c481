//! Where the data of a tensor on `disk` is.

use std::sync::Arc;

use super::AnyTensor;
use crate::device::Device;
use crate::dtype::DType;
use crate::engine::Observer;
use crate::error::Result;

/// The tensors that one load left in its checkpoint.
pub(crate) trait DiskSource: Send + Sync {
    /// Reads each of the numbered tensors to `device`, as the dtype beside its number.
    fn read(
        &self,
        items: &[(usize, DType)],
        device: Device,
        observer: &Observer,
    ) -> Result<Vec<AnyTensor>>;
}

/// Each tensor on `disk` has one, so any part of a model can be streamed, in any order, and always
/// gets its own weights.
pub(crate) struct OnDisk {
    pub source: Arc<dyn DiskSource>,
    pub item: usize,
}
