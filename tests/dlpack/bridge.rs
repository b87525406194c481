//! A C interface to a few tensor calls, through which tests/python/exchange.py trades tensors with
//! NumPy, PyTorch and JAX. A handle is a boxed tensor, and null is a failure.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_void};
use std::ptr;

use paramtree::dlpack::{DlPack, Stream};
use paramtree::{AnyTensor, Device, Result};

fn report<T>(outcome: Result<T>) -> Option<T> {
    outcome.inspect_err(|error| eprintln!("paramtree: {error}")).ok()
}

/// `managed` is a `DLManagedTensorVersioned*`, on the terms of [`DlPack::from_raw`].
#[unsafe(no_mangle)]
unsafe extern "C" fn tensor_import(managed: *mut c_void) -> Option<Box<AnyTensor>> {
    // SAFETY: the caller's promise.
    let pack = unsafe { DlPack::from_raw(managed, Stream::DEFAULT) };
    report(pack.and_then(DlPack::into_tensor)).map(Box::new)
}

#[unsafe(no_mangle)]
extern "C" fn tensor_lend(tensor: &AnyTensor) -> *mut c_void {
    report(DlPack::read_only(tensor, Stream::DEFAULT)).map_or(ptr::null_mut(), DlPack::into_raw)
}

#[unsafe(no_mangle)]
extern "C" fn tensor_give(tensor: Box<AnyTensor>) -> *mut c_void {
    report(DlPack::writable(*tensor, Stream::DEFAULT)).map_or(ptr::null_mut(), DlPack::into_raw)
}

/// `managed` is a `DLManagedTensor*`, on the same terms.
#[unsafe(no_mangle)]
unsafe extern "C" fn tensor_import_unversioned(managed: *mut c_void) -> Option<Box<AnyTensor>> {
    // SAFETY: the caller's promise.
    let pack = unsafe { DlPack::from_raw_unversioned(managed, Stream::DEFAULT) };
    report(pack.and_then(DlPack::into_tensor)).map(Box::new)
}

#[unsafe(no_mangle)]
extern "C" fn tensor_lend_unversioned(tensor: &AnyTensor) -> *mut c_void {
    let pack = report(DlPack::read_only(tensor, Stream::DEFAULT));
    pack.map_or(ptr::null_mut(), DlPack::into_raw_unversioned)
}

/// A copy in memory that Rust allocated.
#[unsafe(no_mangle)]
extern "C" fn tensor_copy(tensor: &AnyTensor) -> Option<Box<AnyTensor>> {
    let copy = |bytes: Vec<u8>| AnyTensor::from_bytes(tensor.dtype(), tensor.shape(), &bytes);
    report(tensor.to_bytes().and_then(copy)).map(Box::new)
}

/// `name` is a C string, such as `float32` or `torch.bfloat16`.
#[unsafe(no_mangle)]
unsafe extern "C" fn tensor_has_dtype(tensor: &AnyTensor, name: *const c_char) -> bool {
    // SAFETY: the caller's promise.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    report(name.parse()) == Some(tensor.dtype())
}

#[unsafe(no_mangle)]
extern "C" fn tensor_f32_address(tensor: &AnyTensor) -> *const f32 {
    report(tensor.view()).map_or(ptr::null(), |view| view.as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn tensor_f32_fill(tensor: &mut AnyTensor, value: f32) -> bool {
    report(tensor.view_mut()).map(|mut view| view.fill(value)).is_some()
}

#[unsafe(no_mangle)]
extern "C" fn tensor_drop(_: Box<AnyTensor>) {}

#[unsafe(no_mangle)]
extern "C" fn allocated_bytes() -> u64 {
    Device::CPU.allocated_bytes()
}
