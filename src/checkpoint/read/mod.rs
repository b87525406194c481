//! The one reading path of all formats: from a catalog's views to dense little-endian bytes.
//!
//! A [`Recipe`] says what to read. A [`Reader`] gives any range of its bytes, and [`read_all`]
//! runs many readers on all cores, straight into the memory of their devices.

mod batch;
mod blob;
mod checksum;
mod expansion;
mod held;
mod reader;
mod recipe;
mod strided;

pub(crate) use batch::{Job, read_all, total_bytes};
pub(crate) use checksum::Verified;
pub(crate) use held::Held;
pub(crate) use reader::{Reader, Session};
pub(crate) use recipe::Recipe;

use crate::error::{Bytes, Result, err};

/// Bytes handled at a time: few enough to stay in the L2 cache between a read and its cast or
/// checksum, and enough to hide the cost of the system call.
pub(crate) const BLOCK: usize = 256 << 10;

/// The first `len` bytes of `buffer`, which grows if it must. A file chooses `len`, so running out
/// of memory is an error.
pub(crate) fn room(buffer: &mut Vec<u8>, len: usize) -> Result<&mut [u8]> {
    if let Some(more) = len.checked_sub(buffer.len()) {
        buffer.try_reserve_exact(more).map_err(|_| {
            err!(OutOfMemory, "the host has no room for a buffer of {}", Bytes(len as u64))
        })?;
        buffer.resize(len, 0);
    }
    Ok(&mut buffer[..len])
}
