//! Bytes on devices, and which devices exist. Only this folder calls a driver.
//!
//! A [`Buffer`] is one tensor's part of an allocation. [`holes`] deals with the room that dropped
//! tensors leave in an allocation that they shared.

pub mod backend;
pub(crate) mod buffer;
mod cgroup;
pub(crate) mod cuda;
pub(crate) mod foreign;
pub(crate) mod holes;
pub(crate) mod host;
mod info;
pub(crate) mod ledger;
pub(crate) mod recycle;
pub(crate) mod registry;
mod tuning;
#[cfg(feature = "wgpu")]
pub(crate) mod wgpu;

pub(crate) use buffer::Buffer;
pub(crate) use host::{NoPadding, grow_to, zeroed_vec};
pub use info::{DeviceInfo, list_devices};
pub use registry::{get_device, get_optional_device};
pub use tuning::Tuning;

use crate::device::{Device, DeviceType};

/// Every tensor that the library allocates starts at a multiple of this, as `cudaMalloc`'s do.
pub(crate) const ALIGNMENT: usize = 256;

/// From this size on a tensor owns its allocation, so that dropping it frees it.
pub(crate) const LARGE: usize = 1 << 20;

/// Whether this is ordinary host memory, which no GPU reads or writes directly.
pub(crate) fn is_pageable(memory: Device) -> bool {
    memory.is_host() && memory.device_type() != DeviceType::Pinned
}

/// Locks a mutex whose data no panic can leave half changed.
pub(crate) fn lock<T: ?Sized>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
