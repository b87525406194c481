//! NVIDIA GPUs. Nothing outside this folder calls the driver.
//!
//! It is built on cudarc's `result` layer and owns its allocations, events and frees, because the
//! safe layer does not order two streams that read one slice, does not guard a pinned buffer during
//! a copy, and frees in whichever context happens to be current.
//!
//! Three rules keep it sound:
//!
//! 1. Each GPU has one stream for our allocations and the copies to it, so those are in order.
//! 2. A copy or a free of a tensor follows its [`Users`]. For a copy it is the host that waits, so
//!    that no kernel holds up the copies of other threads.
//! 3. Host memory stays borrowed until a copy that uses it has finished.
#![allow(unsafe_code)]

mod block;
mod chores;
mod context;
mod driver;
#[cfg(feature = "dlpack")]
pub(crate) mod exchange;
mod guard;
#[cfg(feature = "nccl")]
pub(crate) mod nccl;
mod peer;
mod pool;
mod queue;
mod ring;
mod users;
#[cfg(feature = "nccl")]
mod widen;

pub(crate) use block::{DeviceBlock, Span};
pub(crate) use driver::{VISIBLE_DEVICES, device_count, find_driver, has_started, visible_devices};
pub(crate) use driver::{has_room, info, synchronize};
pub use guard::{CudaMut, CudaRef};
pub(crate) use peer::can_copy_directly;
pub(crate) use pool::{PendingFrees, Streaming, release_all, release_surplus};
pub(crate) use ring::{RingBuffer, pin};
pub(crate) use users::{Access, PendingWork, Users};
