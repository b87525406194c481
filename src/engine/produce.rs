//! Allocating a batch of buffers and filling it, all or nothing.

use std::collections::BTreeSet;

use super::Observer;
use super::allocate::Batch;
use super::fill::{Filler, fill};
use super::layout::{self, Request};
use crate::error::Result;
use crate::memory::Tuning;
use crate::memory::buffer::Buffer;

/// Makes one buffer for each request, and has several threads call `filler` on chunks of them.
///
/// A chunk is the buffer's own memory on the host, and a ring buffer on its way to a GPU. Either may
/// hold old data, so the filler sets every byte of its pieces. It must not start another transfer,
/// which could wait for the ring buffer that it was given.
pub(crate) fn produce(
    requests: &[Request],
    observer: &Observer,
    filler: &dyn Filler,
) -> Result<Vec<Buffer>> {
    let (tuning, origin) = (Tuning::current(), |item| filler.origin(item));
    let slabs = layout::arrange(requests, tuning.chunk_bytes, origin)?;
    let memories: BTreeSet<_> = slabs.iter().map(|slab| slab.device.memory()).collect();
    let filled = Batch::allocate(slabs, origin).and_then(|mut batch| {
        fill(&batch.slabs, &mut batch.buffers, requests, filler, observer, tuning)?;
        Ok(batch.finish())
    });
    filled.inspect_err(|_| memories.into_iter().for_each(|memory| drop(memory.release_memory())))
}
