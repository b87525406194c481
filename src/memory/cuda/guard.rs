//! Lending a tensor's GPU memory to cudarc.

use std::marker::PhantomData;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;

use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs, PushKernelArg, SyncOnDrop, sys,
};

use super::block::Span;
use super::users::Lease;
use crate::dtype::closed;
use crate::error::{Result, bail};

/// A tensor's elements on a GPU, for reading on one stream. [`Tensor::cuda`](crate::Tensor::cuda)
/// makes one.
///
/// Pass `&guard` to cuBLAS, to a copy or to a kernel launch on that stream. A launch cannot tell
/// its stream, so one on any other is not ordered with the tensor's other uses. Nor is cudarc's
/// `memcpy_dtod` to another GPU: synchronise that stream before the tensor is written or dropped.
#[derive(Debug)]
pub struct CudaRef<'a, T> {
    lent: Lent,
    borrow: PhantomData<&'a [T]>,
}

/// A tensor's elements on a GPU, for reading and writing on one stream.
/// [`Tensor::cuda_mut`](crate::Tensor::cuda_mut) makes one.
///
/// Pass `&mut guard` wherever cudarc takes a `&mut CudaSlice`. See [`CudaRef`] on streams.
#[derive(Debug)]
pub struct CudaMut<'a, T> {
    lent: Lent,
    borrow: PhantomData<&'a mut [T]>,
}

#[derive(Debug)]
struct Lent {
    address: sys::CUdeviceptr,
    /// In elements.
    len: usize,
    lease: Arc<Lease>,
}

impl Lent {
    fn new<T>(span: Span<'_>, bytes: usize, lease: Arc<Lease>) -> Self {
        Self { address: span.block.address(span.offset, bytes), len: bytes / size_of::<T>(), lease }
    }

    fn slice<T>(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let Range { start, end } = closed(range, self.len);
        if start > end || end > self.len {
            bail!(InvalidInput, "{start}..{end} is not a range within {} elements", self.len);
        }
        let address = self.address + (start * size_of::<T>()) as u64;
        Ok(Self { address, len: end - start, lease: self.lease.clone() })
    }

    /// The tensor does not know of any other stream, so the host waits on both sides of its work.
    fn on<'a>(&self, stream: &'a CudaStream) -> (sys::CUdeviceptr, SyncOnDrop<'a>) {
        if self.lease.holds(stream) {
            return (self.address, SyncOnDrop::Sync(None));
        }
        stream.context().record_err(self.lease.stream().synchronize());
        (self.address, SyncOnDrop::sync_stream(stream))
    }
}

impl<'a, T> CudaRef<'a, T> {
    pub(crate) fn new(span: Span<'a>, bytes: usize, stream: &Arc<CudaStream>) -> Result<Self> {
        Ok(Self {
            lent: Lent::new::<T>(span, bytes, span.users.read(stream)?),
            borrow: PhantomData,
        })
    }

    /// A guard on some of the elements, counted in C order.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<CudaRef<'a, T>> {
        Ok(CudaRef { lent: self.lent.slice::<T>(range)?, borrow: PhantomData })
    }
}

impl<'a, T> CudaMut<'a, T> {
    /// The span's tensor is borrowed mutably for `'a`, and shares its bytes with no other.
    pub(crate) fn new(span: Span<'a>, bytes: usize, stream: &Arc<CudaStream>) -> Result<Self> {
        Ok(Self {
            lent: Lent::new::<T>(span, bytes, span.users.write(stream)?),
            borrow: PhantomData,
        })
    }

    /// A guard for reading some of the elements, counted in C order.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<CudaRef<'_, T>> {
        Ok(CudaRef { lent: self.lent.slice::<T>(range)?, borrow: PhantomData })
    }

    /// A guard for writing some of the elements, counted in C order.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<CudaMut<'_, T>> {
        Ok(CudaMut { lent: self.lent.slice::<T>(range)?, borrow: PhantomData })
    }
}

macro_rules! readable {
    ($($guard:ident)*) => {$(
        impl<T> DeviceSlice<T> for $guard<'_, T> {
            fn len(&self) -> usize {
                self.lent.len
            }

            fn stream(&self) -> &Arc<CudaStream> {
                self.lent.lease.cudarc()
            }
        }

        impl<T> DevicePtr<T> for $guard<'_, T> {
            fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (sys::CUdeviceptr, SyncOnDrop<'a>) {
                self.lent.on(stream)
            }
        }

        // SAFETY: the argument is the device address, which lives in the guard for all of `'b`.
        unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b $guard<'_, T>> for LaunchArgs<'a> {
            fn arg(&mut self, guard: &'b $guard<'_, T>) -> &mut Self {
                self.arg(&guard.lent.address)
            }
        }
    )*};
}

readable!(CudaRef CudaMut);

impl<T> DevicePtrMut<T> for CudaMut<'_, T> {
    fn device_ptr_mut<'a>(
        &'a mut self,
        stream: &'a CudaStream,
    ) -> (sys::CUdeviceptr, SyncOnDrop<'a>) {
        self.lent.on(stream)
    }
}

// SAFETY: the argument is the device address, which lives in the guard for all of `'b`.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b mut CudaMut<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, guard: &'b mut CudaMut<'_, T>) -> &mut Self {
        self.arg(&guard.lent.address)
    }
}
