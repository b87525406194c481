//! Making a batch of buffers: laying it out, allocating it, and filling it on several threads.
//!
//! [`produce`] is the one way in. [`copy`] is `produce` with other buffers as the source, and
//! [`gather`] is the one way out.

mod allocate;
mod copy;
#[cfg(feature = "dlpack")]
pub(crate) mod exchange;
mod fill;
mod layout;
mod produce;
mod progress;
mod repack;
mod workers;
mod writing;

pub(crate) use copy::{copy, gather};
pub(crate) use fill::Filler;
pub(crate) use layout::{Piece, Request, check_size};
pub(crate) use produce::produce;
pub(crate) use progress::Observer;
pub use progress::Progress;
pub(crate) use repack::{SlabCensus, repack};
pub(crate) use workers::join;
