//! A user's own work on a GPU. On a stand-in it stays queued until somebody waits for it.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DevicePtr, DevicePtrMut, result, sys};
use paramtree::ndarray::{Array1, Ix1};
use paramtree::{AnyTensor, DeviceResident, Element, Tensor};

use crate::gpu::Outcome;
pub use crate::spin::spin;

pub const LEN: usize = 1000;

/// Streams of GPU 0 that are not ordered with one another.
pub fn streams<const N: usize>() -> Outcome<[Arc<CudaStream>; N]> {
    let context = CudaContext::new(0)?;
    Ok(std::array::from_fn(|_| context.new_stream().unwrap()))
}

/// A context on GPU 0 that is not the primary one. It becomes current.
pub fn separate_context() -> Outcome<Arc<CudaContext>> {
    // cudarc offers this call for some CUDA versions only, though every driver has it.
    type Create = unsafe extern "C" fn(&mut sys::CUcontext, u32, sys::CUdevice) -> sys::CUresult;
    result::init()?;
    let (device, mut context) = (result::device::get(0)?, std::ptr::null_mut());
    // SAFETY: that is the function's type, and the new context has no other owner.
    unsafe {
        sys::culib().get::<Create>(b"cuCtxCreate_v2")?(&mut context, 0, device).result()?;
        Ok(CudaContext::from_raw_context(0, device, context)?)
    }
}

/// `LEN` bytes of one value, on GPU 0.
pub fn on_gpu(value: u8) -> Outcome<Tensor<u8, Ix1>> {
    Ok(Tensor::from(Array1::from_elem(LEN, value)).copy_to("cuda:0")?)
}

/// Queues far more work than any test takes to do its own, and gives the event at its end.
pub fn keep_busy(stream: &CudaStream) -> Outcome<CudaEvent> {
    spin(stream, 1500)?;
    Ok(stream.record_event(None)?)
}

/// Queues a write, as a kernel would. It comes late enough that whoever does not wait misses it.
pub fn fill(stream: &CudaStream, to: &mut impl DevicePtrMut<u8>, value: u8) -> Outcome {
    spin(stream, 20)?;
    stream.context().bind_to_thread()?;
    let len = to.len();
    let (address, _until_queued) = to.device_ptr_mut(stream);
    // SAFETY: the address is that of `len` bytes, lent for work on this stream.
    Ok(unsafe { result::memset_d8_async(address, value, len, stream.cu_stream()) }?)
}

pub fn address<T: Element>(tensor: &AnyTensor, stream: &Arc<CudaStream>) -> Outcome<u64> {
    Ok(tensor.cuda::<T>(stream)?.device_ptr(stream).0)
}
