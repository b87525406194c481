//! Bytes on devices: allocating them, filling them and copying them.
//!
//! [`produce`] is the one way in. It lays a batch out in slabs, allocates it, and has several
//! threads fill it a chunk at a time. [`copy`] is `produce` with other buffers as the source, and
//! [`gather`] is the one way out. [`holes`] deals with the room that dropped tensors leave in slabs.

mod allocate;
pub mod backend;
mod buffer;
mod cgroup;
mod copy;
pub(crate) mod cuda;
#[cfg(feature = "dlpack")]
pub(crate) mod exchange;
mod fill;
mod foreign;
mod holes;
mod host;
mod info;
mod layout;
mod ledger;
mod produce;
mod progress;
mod recycle;
mod registry;
mod repack;
mod tuning;
#[cfg(feature = "wgpu")]
pub(crate) mod wgpu;
mod workers;
mod writing;

pub(crate) use buffer::Buffer;
pub(crate) use copy::{copy, gather};
pub(crate) use host::{NoPadding, grow_to, zeroed_vec};
pub use info::{DeviceInfo, list_devices};
pub(crate) use layout::{Piece, Request, check_size};
pub(crate) use produce::produce;
pub(crate) use progress::Observer;
pub use progress::Progress;
pub(crate) use recycle::Recycler;
pub(crate) use registry::release_unused;
pub use registry::{get_device, get_optional_device};
pub(crate) use repack::{SlabCensus, repack};
pub use tuning::Tuning;
pub(crate) use workers::both;

use crate::device::{Device, DeviceType};

/// Every tensor that the library allocates starts at a multiple of this, as `cudaMalloc`'s do.
pub(crate) const ALIGNMENT: usize = 256;

/// Whether this is ordinary host memory, which no GPU reads or writes directly.
fn is_pageable(memory: Device) -> bool {
    memory.is_host() && memory.device_type() != DeviceType::Pinned
}

/// Locks a mutex whose data no panic can leave half changed.
pub(crate) fn lock<T: ?Sized>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
