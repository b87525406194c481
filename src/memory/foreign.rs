//! Every call into a [`Backend`]. That is another crate's code, so a panic there becomes an error:
//! unwinding from a free would otherwise stop a commit half way.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;

use super::backend::{Backend, DeviceMemory};
use super::{ALIGNMENT, DeviceInfo};
use crate::error::{Result, err};

/// One of a backend's devices.
#[derive(Clone)]
pub(crate) struct ForeignDevice {
    pub backend: Arc<dyn Backend>,
    pub index: usize,
}

impl ForeignDevice {
    pub fn info(&self) -> Result<DeviceInfo> {
        contain(|| self.backend.info(self.index))
    }

    /// A backend that cannot say is not trusted with `auto`.
    pub fn is_software(&self) -> bool {
        contain(|| Ok(self.backend.is_software(self.index))).unwrap_or(true)
    }

    /// A multiple of [`ALIGNMENT`].
    pub fn largest_allocation(&self) -> Result<usize> {
        let bytes = contain(|| self.backend.largest_allocation(self.index))?;
        Ok(bytes - bytes % ALIGNMENT)
    }

    pub fn allocate(&self, len: usize) -> Result<ForeignBlock> {
        contain(|| self.backend.allocate(self.index, len)).map(|memory| ForeignBlock(Some(memory)))
    }

    pub fn synchronize(&self) -> Result<()> {
        contain(|| self.backend.synchronize(self.index))
    }
}

/// One of a backend's allocations. It is `None` only while it is dropped.
pub(crate) struct ForeignBlock(Option<Box<dyn DeviceMemory>>);

impl ForeignBlock {
    fn memory(&self) -> &dyn DeviceMemory {
        self.0.as_deref().expect("not dropped yet")
    }

    pub fn downcast<M: DeviceMemory>(&self) -> Option<&M> {
        (self.memory() as &dyn Any).downcast_ref()
    }

    pub fn is_written_whole(&self) -> Result<bool> {
        contain(|| Ok(self.memory().is_written_whole()))
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        contain(|| self.memory().write(offset, bytes))
    }

    pub fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        contain(|| self.memory().read(offset, out))
    }

    pub fn copy_from(&self, offset: usize, source: &Self, from: usize, len: usize) -> Result<bool> {
        contain(|| self.memory().copy_from(offset, source.memory(), from, len))
    }

    /// Waits for the user's work on this memory. Only a read is promised to, so this makes a short one.
    pub fn wait_for_users(&self, offset: usize) -> Result<()> {
        self.read(offset, &mut [0; ALIGNMENT])
    }
}

impl Drop for ForeignBlock {
    fn drop(&mut self) {
        let memory = self.0.take();
        let freed = contain(|| {
            drop(memory);
            Ok(())
        });
        if let Err(error) = freed {
            log::warn!("cannot free device memory: {error}");
        }
    }
}

pub(crate) fn contain<T>(call: impl FnOnce() -> Result<T>) -> Result<T> {
    panic::catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| payload.downcast_ref::<&str>().copied());
        Err(err!(Driver, "the backend panicked: {}", text.unwrap_or("no message")))
    })
}
