//! NVIDIA GPUs. Nothing outside this folder calls the driver.
//!
//! It is built on cudarc's `result` layer and owns its allocations, events and frees, because the
//! safe layer does not order two streams that read one slice, does not guard a pinned buffer during
//! a copy, and frees in whichever context happens to be current.
//!
//! Three rules keep it sound:
//!
//! 1. Each GPU has one stream for all of our allocations and copies, so those are in order.
//! 2. A read or a free of a tensor follows its [`Users`].
//! 3. Host memory stays borrowed until a copy that uses it has finished.
#![allow(unsafe_code)]

mod block;
mod context;
mod driver;
#[cfg(feature = "dlpack")]
pub(crate) mod exchange;
mod guard;
mod peer;
mod queue;
mod ring;
mod users;

pub(crate) use block::{DeviceBlock, Span};
pub(crate) use driver::PendingFrees;
pub(crate) use driver::{VISIBLE_DEVICES, device_count, find_driver, has_started, visible_devices};
pub(crate) use driver::{info, synchronize, trim};
pub use guard::{CudaMut, CudaRef};
pub(crate) use peer::can_copy_directly;
pub(crate) use ring::{RingBuffer, pin};
pub(crate) use users::{PendingWork, Users};
