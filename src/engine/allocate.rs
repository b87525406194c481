//! Getting the memory for a batch: holes in earlier slabs, and new allocations.
#![allow(unsafe_code)]

use std::collections::BTreeMap;

use super::layout::{Piece, Slab};
use crate::device::Device;
use crate::error::{Bytes, Error, ErrorKind, Result};
use crate::memory::buffer::{Allocation, Block, Buffer};
use crate::memory::cuda::{self, DeviceBlock};
use crate::memory::holes::Occupancy;
use crate::memory::host::HostBlock;
use crate::memory::ledger::Charge;
use crate::memory::registry::{self, Location};
use crate::memory::{holes, recycle};

/// Slabs, and the memory of each, which is still to be filled.
#[derive(Default)]
pub(super) struct Batch {
    /// It comes first, so that a drop waits before the buffers give their holes back.
    unfinished: WaitOnDrop,
    pub slabs: Vec<Slab>,
    pub buffers: Vec<Buffer>,
}

impl Batch {
    /// Slabs for a packed tree, each of which is one allocation whatever its size.
    pub fn packed(slabs: Vec<Slab>) -> Result<Self> {
        let each = slabs.chunks(1).map(|slab| Ok(allocate(slab, true)?.remove(0)));
        Ok(Self { buffers: each.collect::<Result<_>>()?, slabs, ..Self::default() })
    }

    /// `origin` tells the memory that an item is in now, if any.
    pub fn allocate(slabs: Vec<Slab>, origin: impl Fn(usize) -> Option<Device>) -> Result<Self> {
        let mut by_memory = BTreeMap::<Device, Vec<Slab>>::new();
        for slab in slabs {
            by_memory.entry(slab.device.memory()).or_default().push(slab);
        }
        let mut batch = Self::default();
        for (memory, mut group) in by_memory {
            // A copy within one memory is made to get out of a slab.
            let may_move = |slab: &Slab| origin(slab.pieces[0].item) != Some(memory);
            let reused = move_into_holes(memory, &mut group, may_move);
            if !reused.is_empty() {
                batch.unfinished.memories.push(memory);
            }
            let fresh = allocate(&group, false)?;
            for (mut slab, buffer) in group.into_iter().zip(fresh).chain(reused) {
                if origin(slab.pieces[0].item).is_none() {
                    slab.group_by_size();
                }
                batch.slabs.push(slab);
                batch.buffers.push(buffer);
            }
        }
        Ok(batch)
    }

    /// Cuts each slab's filled buffer into one for each request, in the requests' order.
    pub fn finish(mut self) -> Vec<Buffer> {
        self.unfinished.memories.clear();
        let mut parts = vec![None; self.slabs.iter().map(|slab| slab.pieces.len()).sum()];
        for (slab, whole) in self.slabs.iter().zip(self.buffers) {
            let (allocation, start) = whole.into_allocation();
            for &Piece { item, at, len, .. } in &slab.pieces {
                let at = start + at;
                // SAFETY: no two pieces overlap, and all lie within the slab's length.
                parts[item] = Some(unsafe { Buffer::new(allocation.clone(), at..at + len) });
            }
        }
        // Unlike `flatten`, this keeps the vector's memory.
        parts.into_iter().map_while(|part| part).collect()
    }
}

/// Waits for the copies to some memories if a batch ends early, by an error or a panic. A late copy
/// into a hole would otherwise overwrite the next tensor that is put there.
#[derive(Default)]
struct WaitOnDrop {
    memories: Vec<Device>,
}

impl Drop for WaitOnDrop {
    fn drop(&mut self) {
        for &memory in &self.memories {
            // The batch has an error to report already.
            let _ = registry::synchronize(memory);
        }
    }
}

/// Gives each hole that was taken with the pieces for it, and leaves the other pieces in `slabs`.
fn move_into_holes(
    memory: Device,
    slabs: &mut Vec<Slab>,
    may_move: impl Fn(&Slab) -> bool,
) -> Vec<(Slab, Buffer)> {
    let mut taken = Vec::new();
    let Some(shortest) = holes::shortest_worth_filling(memory, Slab::total(slabs)) else {
        return taken;
    };
    for slab in slabs.iter_mut().filter(|slab| slab.has_small_tensors() && may_move(slab)) {
        // A shorter hole will do if it takes a quarter of the slab.
        let shortest = shortest.min(slab.len / 4);
        while let Some(first) = slab.pieces.first() {
            let (lens, mut front) = ((shortest.min(slab.len).max(first.len), slab.len), None);
            let hole = holes::take(memory, lens, |len| front.insert(slab.split_front(len)).len);
            let Some(filled) = front.zip(hole) else { break };
            taken.push(filled);
        }
    }
    slabs.retain(|slab| !slab.pieces.is_empty());
    taken
}

/// Allocates a buffer for each slab. They are all in one memory.
fn allocate(slabs: &[Slab], is_packed: bool) -> Result<Vec<Buffer>> {
    let Some(&Slab { device, .. }) = slabs.first() else { return Ok(Vec::new()) };
    let total = Slab::total(slabs);
    let explain = |error: Error| match error.kind() {
        ErrorKind::OutOfMemory => {
            error.context(format_args!("{device} has no room for {}", Bytes(total)))
        }
        _ => error.context(format_args!("cannot allocate on {device}")),
    };
    let location = registry::locate(device)?;
    let charge = Charge::new(device, total).map_err(explain)?;
    let mut pageable = Vec::new().into_iter();
    if matches!(location, Location::Host) {
        let lens: Vec<usize> = slabs.iter().map(|slab| slab.len).filter(|&len| len > 0).collect();
        pageable = recycle::allocate(&lens).map_err(explain)?.into_iter();
    }
    // Mapping a GPU's memory takes about as long as filling it, so the threads that fill it do that
    // as they go. A batch that may not fit finds out first.
    let maps_later = match location {
        Location::Cuda(ordinal) if total > 16 << 20 => {
            cuda::has_room(ordinal, total.saturating_add(total / 8))?
        }
        _ => false,
    };
    let mut block = |len| -> Result<Block> {
        Ok(match (&location, len) {
            (Location::Host | Location::Pinned, 0) => Block::Host(HostBlock::empty()),
            (Location::Host, _) => Block::Host(pageable.next().expect("one for each length")),
            (Location::Pinned, _) => Block::Host(cuda::pin(len)?),
            (&Location::Cuda(ordinal), _) => {
                let block = DeviceBlock::new(ordinal, len, !is_packed)?;
                if len == 0 || !maps_later {
                    block.allocate()?;
                }
                Block::Cuda(block)
            }
            (Location::Backend(_), 0) => Block::Nothing,
            (Location::Backend(card), _) => Block::Backend(card.allocate(len)?),
        })
    };
    let whole = |&Slab { len, ref pieces, .. }: &Slab| {
        let mut allocation = Allocation::new(block(len)?, charge.split_off(len));
        let leaves_holes = pieces.len() > 1 && len > 0 && !is_packed;
        allocation.occupancy = leaves_holes.then(|| Occupancy::full(len).into());
        allocation.is_packed = is_packed;
        Ok(Buffer::whole(allocation, len))
    };
    slabs.iter().map(whole).collect::<Result<_>>().map_err(explain)
}
