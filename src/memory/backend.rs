//! Adding an accelerator's memory from another crate.
//!
//! Implement [`Backend`] and [`DeviceMemory`], and [`register`] the backend. Moves, loads, saves and
//! placement then work on its devices, batched and all or nothing. Both traits are safe: the library
//! only ever passes them byte slices, checks what comes back, and turns a panic into an error.
//! Kernels reach a tensor's allocation through [`backend_memory`](crate::AnyTensor::backend_memory).
//!
//! ```
//! use std::sync::Mutex;
//!
//! use paramtree::backend::{self, Backend, DeviceMemory};
//! use paramtree::{DeviceInfo, DeviceResident, Result, Tensor, Vendor, ndarray::array};
//!
//! struct Card;
//! struct Block(Mutex<Vec<u8>>);
//!
//! impl Backend for Card {
//!     fn vendor(&self) -> Vendor {
//!         Vendor::Ascend
//!     }
//!     fn device_count(&self) -> Result<usize> {
//!         Ok(1)
//!     }
//!     fn info(&self, _index: usize) -> Result<DeviceInfo> {
//!         Ok(DeviceInfo::new("Pretend card"))
//!     }
//!     fn allocate(&self, _index: usize, len: usize) -> Result<Box<dyn DeviceMemory>> {
//!         Ok(Box::new(Block(Mutex::new(vec![0; len]))))
//!     }
//! }
//!
//! impl DeviceMemory for Block {
//!     fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
//!         self.0.lock().unwrap()[offset..][..bytes.len()].copy_from_slice(bytes);
//!         Ok(())
//!     }
//!     fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
//!         out.copy_from_slice(&self.0.lock().unwrap()[offset..][..out.len()]);
//!         Ok(())
//!     }
//! }
//!
//! backend::register(Card)?;
//! let mut weights = Tensor::from(array![1.0_f32, 2.0]);
//! weights.to_device("npu:0")?;
//! assert_eq!(weights.to_array()?, array![1.0, 2.0]);
//!
//! let place = weights.backend_memory::<Block>()?;
//! assert_eq!(place.memory().0.lock().unwrap()[place.offset()..][..4], 1.0_f32.to_le_bytes());
//! # Ok::<(), paramtree::Error>(())
//! ```

use std::any::Any;
use std::fmt;

use super::DeviceInfo;
pub use super::registry::register;
use crate::device::Vendor;
use crate::error::Result;

/// One vendor's devices. An `index` counts that vendor's cards alone, from 0.
pub trait Backend: Send + Sync + 'static {
    /// Whose cards these are.
    fn vendor(&self) -> Vendor;

    /// How many there are. It is asked once, when the backend is registered.
    fn device_count(&self) -> Result<usize>;

    /// A card's name and memory.
    fn info(&self, index: usize) -> Result<DeviceInfo>;

    /// Whether the CPU emulates this card. `auto` never picks one that it does.
    fn is_software(&self, index: usize) -> bool {
        let _ = index;
        false
    }

    /// The most bytes in one allocation. Slabs stay within it, and a larger tensor is a
    /// [`Limit`](crate::ErrorKind::Limit) error.
    fn largest_allocation(&self, index: usize) -> Result<usize> {
        let _ = index;
        Ok(usize::MAX)
    }

    /// Allocates `len` bytes, a multiple of 256 above 0: one large tensor, or a slab of small ones.
    ///
    /// A full card should answer [`OutOfMemory`](crate::ErrorKind::OutOfMemory).
    fn allocate(&self, index: usize, len: usize) -> Result<Box<dyn DeviceMemory>>;

    /// Waits for earlier writes to land. It is called once at the end of each batch, and an error
    /// undoes the batch.
    fn synchronize(&self, index: usize) -> Result<()> {
        let _ = index;
        Ok(())
    }
}

/// An allocation on a [`Backend`]'s device, freed when it is dropped.
///
/// Offsets and lengths are multiples of 256 inside the allocation. Several threads may call at
/// once, and their writes never overlap. After a failure, it may be dropped before its copies have
/// landed.
pub trait DeviceMemory: Any + Send + Sync {
    /// Copies `bytes` to `offset`. The copy may land as late as [`Backend::synchronize`]. Kernels may
    /// meanwhile be using other parts of the allocation.
    fn write(&self, offset: usize, bytes: &[u8]) -> Result<()>;

    /// Fills `out` from `offset`, after any work that the user queued on this memory.
    fn read(&self, offset: usize, out: &mut [u8]) -> Result<()>;

    /// Copies `len` bytes of `source` to `offset` without the host, and says whether it could. If
    /// not, the library reads and writes them.
    ///
    /// `source` may be any backend's, on any device: cast it to `&dyn Any` and downcast it. The
    /// copy comes after the user's work on `source`, and may land as late as a write. As with a
    /// write, other parts of this allocation may be in use.
    fn copy_from(
        &self,
        offset: usize,
        source: &dyn DeviceMemory,
        source_offset: usize,
        len: usize,
    ) -> Result<bool> {
        let _ = (offset, source, source_offset, len);
        Ok(false)
    }

    /// Whether a kernel that writes to part of this allocation cannot read another part. If so,
    /// [`backend_memory_mut`](crate::AnyTensor::backend_memory_mut) takes a tensor out of its slab.
    fn is_written_whole(&self) -> bool {
        false
    }
}

/// A tensor's part of a backend's allocation, which other tensors may share.
pub struct MemoryRef<'a, M> {
    pub(super) memory: &'a M,
    pub(super) offset: usize,
    pub(super) byte_len: usize,
}

impl<'a, M> MemoryRef<'a, M> {
    /// What [`Backend::allocate`] returned.
    pub fn memory(&self) -> &'a M {
        self.memory
    }

    /// Where the tensor starts in it: a multiple of 256.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// The tensor's bytes. The padding up to the next multiple of 256 is the tensor's too.
    pub fn byte_len(&self) -> usize {
        self.byte_len
    }
}

impl<M> Clone for MemoryRef<'_, M> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<M> Copy for MemoryRef<'_, M> {}

impl<M> fmt::Debug for MemoryRef<'_, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "MemoryRef({} bytes at {})", self.byte_len, self.offset)
    }
}
