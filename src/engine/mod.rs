//! Making a batch of buffers: laying it out, allocating it, and filling it on several threads.
//!
//! [`produce()`] fills new buffers, and [`refill()`] ones that exist. [`copy()`] and [`copy_into`] do the
//! same with other buffers as the source. [`gather`] is the one way out.

mod allocate;
mod copy;
#[cfg(feature = "dlpack")]
pub(crate) mod exchange;
mod fill;
pub(crate) mod heartbeat;
mod layout;
mod produce;
mod progress;
mod refill;
mod repack;
mod workers;
mod writing;

pub(crate) use copy::{copy, copy_into, gather, gather_settled, writes_to};
pub(crate) use fill::{Filler, zeros};
pub(crate) use layout::{Piece, Request, check_size};
pub(crate) use produce::produce;
pub(crate) use progress::Observer;
pub use progress::Progress;
pub(crate) use refill::{pack, refill, wait_for_users};
pub(crate) use repack::{SlabCensus, repack};
pub(crate) use workers::{Slots, join, run as run_jobs};
