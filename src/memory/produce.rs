//! Allocating a batch of buffers and filling it, all or nothing.

use std::collections::BTreeSet;

use super::allocate::Batch;
use super::buffer::Buffer;
use super::fill::{Supply, fill};
use super::layout::{self, Piece, Request};
use super::{Observer, Tuning, registry};
use crate::error::Result;

/// Makes one buffer for each request, and has several threads call `write` on chunks of them.
///
/// A chunk is the buffer's own memory on the host, and a ring buffer on its way to a GPU. Either may
/// hold old data, so `write` sets every byte of its pieces. It must not start another transfer,
/// which could wait for the ring buffer that it was given.
pub(crate) fn produce(
    requests: &[Request],
    observer: &Observer,
    write: &(impl Fn(&[Piece], &mut [u8]) -> Result<()> + Sync + ?Sized),
) -> Result<Vec<Buffer>> {
    struct Closure<F>(F);

    impl<F: Fn(&[Piece], &mut [u8]) -> Result<()> + Sync> Supply for Closure<F> {
        fn fill(&self, pieces: &[Piece], out: &mut [u8], _pinned: bool) -> Result<()> {
            self.0(pieces, out)
        }
    }

    produce_from(requests, observer, &Closure(write))
}

pub(super) fn produce_from(
    requests: &[Request],
    observer: &Observer,
    supply: &dyn Supply,
) -> Result<Vec<Buffer>> {
    let (tuning, origin) = (Tuning::current(), |item| supply.origin(item));
    let slabs = layout::pack(requests, tuning.chunk_bytes, origin)?;
    let memories: BTreeSet<_> = slabs.iter().map(|slab| slab.device.memory()).collect();
    let filled = Batch::allocate(slabs, origin).and_then(|mut batch| {
        fill(&batch.slabs, &mut batch.buffers, requests, supply, observer, tuning)?;
        Ok(batch.finish())
    });
    filled.inspect_err(|_| memories.into_iter().for_each(registry::release_unused))
}
