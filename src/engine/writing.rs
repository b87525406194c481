//! Writing to a buffer, which first takes a copy if a clone shares its bytes.

use std::mem;
use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::{Observer, copy, copy_into};
use crate::error::{Result, bail};
use crate::memory::backend::{DeviceMemory, MemoryRef};
use crate::memory::buffer::{Buffer, Place};
use crate::memory::cuda::CudaMut;

impl Buffer {
    /// Gives this buffer bytes of its own, if a clone shares them.
    pub fn unshare(&mut self) -> Result<()> {
        if !self.is_exclusive() {
            self.expect_movable()?;
            self.copy_out()?;
        }
        Ok(())
    }

    /// Copies the bytes if they may change in place: another framework's, or a packed tree's.
    pub fn into_owned(mut self) -> Result<Self> {
        if self.is_borrowed() || self.is_packed() {
            self.copy_out()?;
        }
        Ok(self)
    }

    /// Takes the bytes of a buffer of the same length and memory. User code or another framework may
    /// hold the address, so they are written in place, unless a clone needs the old ones.
    pub fn overwrite(&mut self, new: Self) -> Result<()> {
        let len = self.len();
        if len == 0 || self.position() == new.position() {
            return Ok(());
        }
        if let (Some(from), Some(to)) = (new.host(), self.host_mut()) {
            to.copy_from_slice(from);
            return Ok(());
        }
        if !self.is_exclusive() {
            self.expect_movable()?;
            return new.into_owned().map(|new| *self = new);
        }
        let mut targets = vec![mem::replace(self, new.clone())];
        let copied = copy_into(&mut targets, &[&new], &Observer::default());
        *self = targets.remove(0);
        copied
    }

    /// Clones copy a packed tensor, so only a move that was planned by hand can share one.
    fn expect_movable(&self) -> Result<()> {
        if self.is_packed() {
            bail!(InvalidTree, "the tensor is packed, and a move of it is under way");
        }
        Ok(())
    }

    /// Moves the bytes to a new allocation in the same memory.
    fn copy_out(&mut self) -> Result<()> {
        let new = copy(&[(self, self.memory())], &Observer::default())?.remove(0);
        if self.holds_bools() {
            new.mark_as_bools();
        }
        *self = new;
        Ok(())
    }

    /// Like [`backend`](Self::backend), once a write there can disturb no other tensor.
    pub fn backend_mut<M: DeviceMemory>(&mut self) -> Result<MemoryRef<'_, M>> {
        self.downcast::<M>()?;
        if let Place::Backend(block, _) = self.place()
            && block.is_written_whole()?
            // Even a slab's last tensor may get new neighbours.
            && self.allocation().occupancy.is_some()
        {
            self.copy_out()?;
        }
        self.unshare()?;
        self.backend()
    }

    /// Lends the bytes to work on `stream` that may write to them.
    pub fn cuda_mut<T>(&mut self, stream: &Arc<CudaStream>) -> Result<CudaMut<'_, T>> {
        self.span_for(stream)?;
        self.unshare()?;
        CudaMut::new(self.span_for(stream)?, self.len(), stream)
    }
}
