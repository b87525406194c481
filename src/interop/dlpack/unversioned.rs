//! `DLManagedTensor`, the struct from before DLPack 1.0, and the only one that JAX speaks.

use std::ffi::c_void;

use dlpark::DlpackFlags;
use dlpark::ffi::{DLManagedTensor, DLManagedTensorVersioned, DLPackVersion};
use dlpark::{legacy, versioned};

use super::{DlPack, Stream, malformed};
use crate::error::Result;

impl DlPack {
    /// Hands over a `DLManagedTensor*`, for a `dltensor` capsule. Whoever takes it calls its
    /// deleter, once.
    ///
    /// That struct has no read-only flag, so give it to a consumer that may write only if the
    /// export is [`writable`](Self::writable).
    #[must_use = "the memory leaks unless the deleter is called"]
    pub fn into_raw_unversioned(self) -> *mut c_void {
        unsafe extern "C" fn delete(outer: *mut DLManagedTensor) {
            // SAFETY: it is the box from below, and its context the tensor that was given up there.
            drop(unsafe { versioned::Dlpack::from_raw(Box::from_raw(outer).manager_ctx.cast()) });
        }
        let inner = self.managed.into_raw();
        // SAFETY: the tensor is alive until `delete`.
        let dl_tensor = unsafe { (*inner).dl_tensor };
        let outer = DLManagedTensor { dl_tensor, manager_ctx: inner.cast(), deleter: Some(delete) };
        Box::into_raw(Box::new(outer)).cast()
    }

    /// Takes over a `DLManagedTensor*`. It cannot say whether it may be written, so it counts as
    /// read-only, and the first write to the tensor copies it.
    ///
    /// # Safety
    ///
    /// As for [`from_raw`](Self::from_raw).
    pub unsafe fn from_raw_unversioned(managed: *mut c_void, stream: Stream) -> Result<Self> {
        unsafe extern "C" fn delete(outer: *mut DLManagedTensorVersioned) {
            // SAFETY: it is the box from below, and its context the tensor that was taken over there.
            drop(unsafe { legacy::Dlpack::from_raw(Box::from_raw(outer).manager_ctx.cast()) });
        }
        // SAFETY: the caller's first promise.
        let inner =
            unsafe { legacy::Dlpack::from_raw(managed.cast()) }.map_err(malformed)?.into_raw();
        let outer = DLManagedTensorVersioned {
            // Up to 1.1, null strides mean C order, as they do in the older struct.
            version: DLPackVersion { major: 1, minor: 0 },
            manager_ctx: inner.cast(),
            deleter: Some(delete),
            flags: DlpackFlags::READ_ONLY,
            // SAFETY: the tensor is alive until `delete`.
            dl_tensor: unsafe { (*inner).dl_tensor },
        };
        // SAFETY: it describes the same data, on the same terms.
        unsafe { Self::from_raw(Box::into_raw(Box::new(outer)).cast(), stream) }
    }
}
