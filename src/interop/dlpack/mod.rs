//! Sharing host and CUDA tensors with NumPy, PyTorch, CuPy, JAX and others, without a copy.
//!
//! A [`DlPack`] owns one `DLManagedTensorVersioned`, the struct in a `dltensor_versioned` capsule.
//! JAX needs the [older struct](DlPack::into_raw_unversioned). The memory lives until both sides have let go.
//!
//! ```
//! use paramtree::dlpack::{DlPack, Stream};
//! use paramtree::{Tensor, ndarray::array};
//!
//! let mut weight = Tensor::from(array![1.0_f32, 2.0]);
//! let raw = DlPack::read_only(&weight, Stream::DEFAULT)?.into_raw();
//!
//! // SAFETY: the pointer is ours to give, and nobody writes through it.
//! let seen = unsafe { DlPack::from_raw(raw, Stream::DEFAULT) }?.into_tensor()?;
//! assert_eq!(seen.view::<f32>()?.as_ptr(), weight.view()?.as_ptr());
//!
//! weight.view_mut()?.fill(0.0); // copies first, as after a clone
//! assert_eq!(seen.view::<f32>()?.sum(), 3.0);
//! # Ok::<(), paramtree::Error>(())
//! ```
#![allow(unsafe_code)]

mod codes;
mod import;
mod stream;
mod unversioned;

use std::ffi::c_void;
use std::{fmt, ptr};

use dlpark::DlpackFlags;
use dlpark::metadata::Dynamic;
use dlpark::versioned::Dlpack as Managed;

pub use stream::Stream;

use crate::device::Device;
use crate::engine::exchange::Loan;
use crate::error::{Error, Result, err};
use crate::tensor::AnyTensor;

/// A tensor on its way to or from another framework. Dropping it lets go of the memory.
pub struct DlPack {
    managed: Managed,
    /// GPU data is ready for work on this stream.
    stream: Stream,
}

impl DlPack {
    /// Exports a tensor with the read-only flag, and copies it only if it is packed.
    ///
    /// The export counts as a clone: a later write to the tensor copies it first, so the consumer
    /// keeps today's values. The consumer must not write. PyTorch does not enforce the flag, so
    /// give it a [`writable`](Self::writable) export if it might.
    pub fn read_only(tensor: &AnyTensor, stream: Stream) -> Result<Self> {
        Self::export(tensor.clone(), DlpackFlags::READ_ONLY, stream)
    }

    /// Gives a tensor away, for the consumer to read and write. Like any write, this copies data
    /// that a clone shares.
    pub fn writable(tensor: impl Into<AnyTensor>, stream: Stream) -> Result<Self> {
        Self::export(tensor.into(), DlpackFlags::empty(), stream)
    }

    fn export(tensor: AnyTensor, flags: DlpackFlags, stream: Stream) -> Result<Self> {
        let (device, dtype) = (codes::from_device(tensor.device())?, tensor.dtype());
        let (shape, is_empty) = (tensor.shape().to_vec(), tensor.is_empty());
        let writable = !flags.contains(DlpackFlags::READ_ONLY);
        let (loan, address) = Loan::new(tensor.into_buffer()?, writable, &stream.0)?;
        let mut draft = Dynamic::compact(shape).initialize(Box::new(loan)).map_err(Error::other)?;
        draft.set_data(if is_empty { ptr::null_mut() } else { address });
        draft.set_device(device).set_dtype(codes::from_dtype(dtype)?);
        draft.set_flags(flags).map_err(Error::other)?;
        // SAFETY: the loan keeps the dense data alive, and is its only holder if it is writable.
        Ok(Self { managed: unsafe { draft.finish() }, stream })
    }

    /// Hands over the `DLManagedTensorVersioned*`. Whoever takes it calls its deleter, once.
    #[must_use = "the memory leaks unless the deleter is called"]
    pub fn into_raw(self) -> *mut c_void {
        self.managed.into_raw().cast()
    }

    /// Takes over a `DLManagedTensorVersioned*` that its producer made ready on `stream`.
    ///
    /// A null pointer or another major version is an error. After any error, here or in
    /// [`into_tensor`](Self::into_tensor), the deleter has been called.
    ///
    /// # Safety
    ///
    /// 1. The pointer is null, or a tensor that follows the protocol and that nobody else will
    ///    delete. Its deleter may run on any thread.
    /// 2. The other side does not write to the data while a tensor made from it, or a clone of
    ///    one, is being read: while a view or guard lives, or during a copy or a save.
    /// 3. Without the read-only flag, it also does not read the data while this side writes.
    /// 4. What it writes to `bool`s from now on is 0 or 1. On a GPU, where they are not checked,
    ///    they are so already.
    pub unsafe fn from_raw(managed: *mut c_void, stream: Stream) -> Result<Self> {
        // SAFETY: the caller's first promise.
        let managed = unsafe { Managed::from_raw(managed.cast()) }.map_err(malformed)?;
        Ok(Self { managed, stream })
    }

    /// Imports it as a tensor on `cpu` or `cuda:N`.
    ///
    /// Dense, aligned data is shared. Writes go to it in place, unless it is read-only or the
    /// tensor has been cloned: then the first write copies it. Other host data is copied now, as
    /// are `bool`s with a byte above 1. Other GPU data is an error.
    pub fn into_tensor(self) -> Result<AnyTensor> {
        import::tensor(self)
    }

    /// Whether it has the read-only flag.
    pub fn is_read_only(&self) -> bool {
        self.managed.flags().contains(DlpackFlags::READ_ONLY)
    }
}

impl fmt::Debug for DlPack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DlPack").field("read_only", &self.is_read_only()).finish_non_exhaustive()
    }
}

/// A device's type code and index in the protocol, as `__dlpack_device__` returns them.
pub fn device_code(device: Device) -> Result<(u32, i32)> {
    codes::from_device(device).map(|device| (device.device_type.0, device.device_id))
}

fn malformed(reason: impl fmt::Display) -> Error {
    err!(InvalidInput, "cannot import the DLPack tensor: {reason}")
}
