//! Bytes that are lent to another framework, or borrowed from one.
#![allow(unsafe_code)]

use std::any::Any;
use std::ffi::c_void;
use std::ptr::{self, NonNull};

use crate::device::Device;
use crate::error::{Result, bail};
use crate::memory::buffer::{Allocation, Block, Buffer, Place};
use crate::memory::cuda::Users;
use crate::memory::cuda::exchange as gpu;
pub(crate) use crate::memory::cuda::exchange::Receiver;
use crate::memory::host::HostBlock;
use crate::memory::ledger::Charge;
use crate::memory::registry::{self, Location};

/// Keeps bytes alive and unchanged by us, for as long as another framework has their address.
pub(crate) struct Loan(Buffer);

impl Loan {
    /// Lends the bytes and gives their address. Bytes to be written are first made the buffer's own.
    pub fn new(
        mut buffer: Buffer,
        writable: bool,
        receiver: &Receiver,
    ) -> Result<(Self, *mut c_void)> {
        if writable {
            buffer.unshare()?;
        }
        buffer.mark_as_viewed();
        if let Some(own) = buffer.host_mut().map(<[u8]>::as_mut_ptr) {
            return Ok((Self(buffer), own.cast()));
        }
        let address = match buffer.place() {
            Place::Host(shared) => shared.as_ptr().cast_mut().cast(),
            Place::Cuda(span) => {
                ptr::without_provenance_mut(gpu::lend(span, buffer.len(), receiver)? as usize)
            }
            Place::Backend(..) => {
                bail!(WrongDevice, "memory on {} has no address to lend", buffer.memory())
            }
        };
        Ok((Self(buffer), address))
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if !self.0.memory().is_host()
            && let Place::Cuda(span) = self.0.place()
            && let Err(error) = gpu::take_back(span.block)
        {
            log::warn!("cannot wait for {}, where lent memory came back: {error}", self.0.memory());
        }
    }
}

impl Buffer {
    /// Takes in another framework's bytes on the CPU or a CUDA GPU. Unless they are `writable`,
    /// the first write copies them.
    ///
    /// # Safety
    ///
    /// While `owner` lives, `start` points at `len` initialised bytes on `device`. Nothing else
    /// writes them while this buffer reads, or uses them while it writes.
    pub(crate) unsafe fn borrow(
        device: Device,
        (start, len): (NonNull<u8>, usize),
        writable: bool,
        owner: impl Any + Send + Sync,
        receiver: &Receiver,
    ) -> Result<Self> {
        let (block, users) = match registry::locate(device)? {
            Location::Host => {
                // SAFETY: the caller's promise.
                (Block::Host(unsafe { HostBlock::from_owner(start, len, owner) }), Users::default())
            }
            Location::Cuda(ordinal) => {
                let (start, owner) = (start.addr().get() as u64, Box::new(owner));
                // SAFETY: the caller's promise.
                let (block, users) = unsafe { gpu::borrow(ordinal, start, len, owner, receiver) }?;
                (Block::Cuda(block), users)
            }
            _ => bail!(WrongDevice, "{device} is not an NVIDIA GPU"),
        };
        let allocation = Allocation::new(block, Charge::unlimited(device, len as u64));
        Ok(Self::borrowed(allocation, len, users, writable))
    }
}
