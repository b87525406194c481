//! Checking another framework's tensor, and then sharing or copying it.

use std::ptr::NonNull;

use dlpark::TensorRef;
use ndarray::{ArrayViewD, ArrayViewMutD, Axis, IxDyn, ShapeBuilder};

use super::{DlPack, codes, malformed};
use crate::device::Device;
use crate::dtype::{DType, Shape, are_bools, byte_len};
use crate::engine::{self, Observer, Request};
use crate::error::Result;
use crate::memory::Buffer;
use crate::tensor::AnyTensor;

pub(super) fn tensor(pack: DlPack) -> Result<AnyTensor> {
    let writable = !pack.is_read_only();
    let theirs = pack.managed.validate().map_err(malformed)?;
    let (dtype, device) = (codes::to_dtype(theirs.dtype())?, codes::to_device(theirs.device())?);
    let shape = theirs.shape().iter().map(|&axis| usize::try_from(axis).map_err(malformed));
    let shape = shape.collect::<Result<Shape>>()?;
    let len = byte_len(dtype, &shape)?;
    let finish = |buffer| AnyTensor::from_buffer(dtype, &shape, device, buffer);
    if len == 0 {
        return allocate(device, 0).map(finish);
    }

    let layout = Layout::read(&theirs, dtype, &shape)?;
    let is_aligned = layout.first.addr().get().is_multiple_of(dtype.size());
    let buffer = if layout.is_dense() && is_aligned {
        let (bytes, DlPack { managed, stream }) = ((layout.first, len), pack);
        // SAFETY: `managed` owns these dense bytes, on the terms that `from_raw` was promised.
        let shared = unsafe { Buffer::borrow(device, bytes, writable, managed, &stream.0) }?;
        match shared.host() {
            // They are mended in a copy, since they are not ours to change.
            Some(bytes) if dtype == DType::Bool && !are_bools(bytes) => {
                return AnyTensor::from_bytes(dtype, &shape, bytes);
            }
            _ => shared,
        }
    } else if device.is_host() {
        // SAFETY: `pack` is alive, and `from_raw` was promised that it describes its data.
        unsafe { layout.copy(dtype, len) }?
    } else {
        return Err(malformed(format_args!(
            "it is on {device} and not dense and aligned in C order (shape {shape:?}, strides \
             {:?}); make a contiguous copy of it first",
            layout.strides
        )));
    };
    Ok(finish(buffer))
}

fn allocate(device: Device, len: usize) -> Result<Buffer> {
    let request = Request { device, len, in_order: false };
    Ok(engine::produce(&[request], &Observer::default(), &|_: &[_], _: &mut [u8]| Ok(()))?
        .remove(0))
}

/// Where the elements of a tensor that has some lie. Their offsets in bytes fit in an `isize`.
struct Layout<'a> {
    first: NonNull<u8>,
    shape: &'a [usize],
    /// In elements. An axis of length 1 has 0, whatever the producer said.
    strides: Vec<isize>,
}

impl<'a> Layout<'a> {
    fn read(theirs: &TensorRef<'_>, dtype: DType, shape: &'a [usize]) -> Result<Self> {
        let too_far = || malformed("its strides or its offset reach past the address space");
        let mut reach = dtype.size() as u128;
        let mut strides = Vec::with_capacity(shape.len());
        for (&len, &stride) in shape.iter().zip(&*theirs.strides_or_compact().map_err(malformed)?) {
            let stride = if len == 1 { 0 } else { stride };
            reach += u128::from(stride.unsigned_abs()) * ((len - 1) * dtype.size()) as u128;
            isize::try_from(reach).map_err(|_| too_far())?;
            strides.push(stride as isize);
        }
        let data = NonNull::new(theirs.data_ptr().cast::<u8>().cast_mut());
        let data = data.ok_or_else(|| malformed("it has elements, but a null data pointer"))?;
        let offset = usize::try_from(theirs.byte_offset()).ok();
        let first =
            offset.and_then(|offset| data.addr().checked_add(offset)).ok_or_else(too_far)?;
        Ok(Self { first: data.with_addr(first), shape, strides })
    }

    fn is_dense(&self) -> bool {
        let mut axes = self.shape.iter().zip(&self.strides).rev();
        let step = |dense: usize, (&len, &stride): (&usize, &isize)| {
            (len == 1 || stride == dense as isize).then_some(dense * len)
        };
        axes.try_fold(1, step).is_some()
    }

    /// The elements in C order, in `len` bytes of our own.
    ///
    /// # Safety
    ///
    /// Each element is readable host memory of this dtype's size, which nothing is writing.
    unsafe fn copy(&self, dtype: DType, len: usize) -> Result<Buffer> {
        let mut buffer = allocate(Device::CPU, len)?;
        let out = buffer.host_mut().expect("a new buffer on the CPU");
        // SAFETY: the caller's promise.
        unsafe {
            match dtype.size() {
                1 => self.copy_to::<1>(out),
                2 => self.copy_to::<2>(out),
                4 => self.copy_to::<4>(out),
                8 => self.copy_to::<8>(out),
                16 => self.copy_to::<16>(out),
                size => Err(malformed(format_args!("cannot gather elements of {size} bytes"))),
            }
        }?;
        Ok(buffer)
    }

    /// # Safety
    ///
    /// As for [`copy`](Self::copy), with elements of `N` bytes.
    unsafe fn copy_to<const N: usize>(&self, out: &mut [u8]) -> Result<()> {
        // ndarray takes no negative strides, so it starts at the far end of those axes.
        let reversed = || (0..self.shape.len()).filter(|&axis| self.strides[axis] < 0);
        let back = reversed().map(|axis| self.strides[axis] * (self.shape[axis] - 1) as isize);
        let lowest = self.first.as_ptr().cast::<[u8; N]>().wrapping_offset(back.sum());
        let strides: Vec<usize> = self.strides.iter().map(|stride| stride.unsigned_abs()).collect();
        let layout = IxDyn(self.shape).strides(IxDyn(&strides));
        // SAFETY: these are the caller's elements. Arrays of bytes need no alignment.
        let mut view = unsafe { ArrayViewD::from_shape_ptr(layout, lowest) };
        reversed().for_each(|axis| view.invert_axis(Axis(axis)));
        ArrayViewMutD::from_shape(self.shape, out.as_chunks_mut::<N>().0)?.assign(&view);
        Ok(())
    }
}
