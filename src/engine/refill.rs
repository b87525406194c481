//! Filling buffers that hold tensors already, so that their addresses stay.

use std::collections::BTreeSet;
use std::panic::{self, AssertUnwindSafe};

use super::allocate::Batch;
use super::fill::{Filler, fill};
use super::layout::{Request, Slab};
use super::{Observer, check_size, copy_into};
use crate::device::Device;
use crate::error::{Result, err};
use crate::memory::buffer::Place;
use crate::memory::cuda::{Access, PendingWork};
use crate::memory::{Buffer, Tuning, registry};

/// [`produce`](super::produce()) into `targets`, one for each request, which no clone shares. After
/// an error or a panic they hold a mix of old and new bytes.
pub(crate) fn refill(
    targets: &mut Vec<Buffer>,
    requests: &[Request],
    observer: &Observer,
    filler: &dyn Filler,
) -> Result<()> {
    wait_for_users(targets)?;
    let tuning = Tuning::current();
    let (slabs, mut joined) = join_neighbours(std::mem::take(targets), tuning.chunk_bytes);
    let fill = || fill(&slabs, &mut joined, requests, filler, observer, tuning);
    let filled = panic::catch_unwind(AssertUnwindSafe(fill));
    if !matches!(filled, Ok(Ok(()))) {
        // A late copy would land under the user's next kernel.
        let memories: BTreeSet<_> = slabs.iter().map(|slab| slab.device).collect();
        memories.into_iter().for_each(|memory| drop(registry::synchronize(memory)));
    }
    let items = slabs.iter().flat_map(|slab| &slab.pieces).map(|piece| piece.item);
    let mut parts: Vec<_> = items.zip(joined.into_iter().flat_map(Buffer::into_parts)).collect();
    parts.sort_unstable_by_key(|&(item, _)| item);
    targets.extend(parts.into_iter().map(|(_, part)| part));
    filled.unwrap_or_else(|payload| panic::resume_unwind(payload))
}

/// Waits until no work of the user's reads or writes these buffers.
pub(crate) fn wait_for_users(buffers: &[Buffer]) -> Result<()> {
    PendingWork::before(Access::Write, buffers.iter().map(Buffer::users))?.wait()?;
    let mut lent: Vec<_> = buffers.iter().filter(|it| it.was_lent() && it.len() > 0).collect();
    lent.dedup_by_key(|buffer| buffer.position().0);
    lent.into_iter().try_for_each(|buffer| match buffer.place() {
        Place::Backend(block, offset) => block.wait_for_users(offset),
        _ => Ok(()),
    })
}

/// Makes a slab of each run of neighbours that fits in a chunk, so that one copy fills it.
fn join_neighbours(buffers: Vec<Buffer>, chunk_bytes: usize) -> (Vec<Slab>, Vec<Buffer>) {
    let mut buffers: Vec<_> = buffers.into_iter().enumerate().collect();
    buffers.sort_by_key(|(_, buffer)| (buffer.position(), buffer.len()));
    let mut runs = Vec::<(Slab, Vec<Buffer>)>::new();
    for (item, buffer) in buffers {
        let (device, len) = (buffer.memory(), buffer.len());
        let continues = runs.last().is_some_and(|(slab, parts)| {
            slab.len + len <= chunk_bytes
                && parts.last().is_some_and(|it| it.is_followed_by(&buffer))
        });
        if !continues {
            runs.push((Slab { device, len: 0, pieces: Vec::new() }, Vec::new()));
        }
        let (slab, parts) = runs.last_mut().expect("one was just added");
        slab.push(item, len);
        parts.push(buffer);
    }
    // The caller chose the order of the items.
    runs.sort_by_key(|(slab, _)| slab.pieces[0].item);
    let join = |parts| Buffer::join(parts).ok().expect("they are neighbours with no clone");
    runs.into_iter().map(|(slab, parts)| (slab, join(parts))).unzip()
}

/// One allocation with a buffer for each length, side by side, that never moves. Each is a copy of
/// the buffer beside its length, or else zeros, as the padding is.
pub(crate) fn pack(device: Device, items: &[(usize, Option<&Buffer>)]) -> Result<Vec<Buffer>> {
    let mut slab = Slab { device, len: 0, pieces: Vec::new() };
    items.iter().enumerate().for_each(|(item, &(len, _))| slab.push(item, len));
    let len = slab.len;
    check_size(device, len).map_err(|error| err!(Limit, "it cannot be one buffer: {error}"))?;
    let mut batch = Batch::packed(vec![slab])?;

    let mut whole = Slab { device, len: 0, pieces: Vec::new() };
    whole.push(0, len);
    let (request, observer) = (Request { device, len, in_order: false }, Observer::default());
    fill(&[whole], &mut batch.buffers, &[request], &super::zeros, &observer, Tuning::current())?;

    let (mut buffers, mut targets) = (Vec::new(), Vec::new());
    for (buffer, (_, source)) in batch.finish().into_iter().zip(items) {
        let (kept, target) =
            if source.is_some() { (None, Some(buffer)) } else { (Some(buffer), None) };
        buffers.push(kept);
        targets.extend(target);
    }
    let sources: Vec<_> = items.iter().filter_map(|&(_, source)| source).collect();
    copy_into(&mut targets, &sources, &observer)?;
    let mut copies = targets.into_iter();
    Ok(buffers.into_iter().filter_map(|zeros| zeros.or_else(|| copies.next())).collect())
}
