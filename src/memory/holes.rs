//! The room that dropped tensors leave in a slab that others still use.
//!
//! A tensor's address is stable, so those others cannot be moved together. On Linux the pages of a
//! hole in ordinary host memory go back to the system. No other allocation can be freed in part, so
//! there a later batch fills the hole.
//!
//! Most slabs lose all of their tensors in one go, and that must stay cheap. So a drop only notes
//! its range in the slab. When three quarters of a slab's tensors have gone it counts as *thinned*,
//! and a later [`sweep`] turns those ranges into holes if it is still alive.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};
use std::{mem, ptr};

use super::buffer::{Allocation, Block, Buffer};
use super::layout::Slab;
use super::{cuda, ledger, lock};
use crate::device::{Device, DeviceType};
use crate::error::Result;

/// The most thinned slabs of one memory that wait for a sweep.
const WAITING: usize = 4;

/// Up to this many bytes of holes are left alone. Filling one takes a copy of its own, and keeps
/// a slab alive that might have been freed a moment later.
const SLACK: usize = 8 << 20;

/// A hole of this size is worth that copy. So is one that takes a quarter of a new slab.
const WORTH_A_COPY: usize = 128 << 10;

/// No allocation is dropped under this lock, because dropping one takes it.
static MEMORIES: Mutex<BTreeMap<Device, Holes>> = Mutex::new(BTreeMap::new());

fn with_holes<T>(memory: Device, use_them: impl FnOnce(&mut Holes) -> T) -> T {
    use_them(lock(&MEMORIES).entry(memory).or_default())
}

fn releases_pages(memory: Device) -> bool {
    cfg!(target_os = "linux") && memory.is_host() && memory.device_type() != DeviceType::Pinned
}

/// How much of a slab is in use, and what was dropped since its last sweep.
#[derive(Default)]
pub(super) struct Occupancy {
    used: usize,
    dropped: Vec<Range<usize>>,
    dropped_bytes: usize,
    is_thinned: bool,
    was_swept: bool,
}

impl Occupancy {
    pub fn full(len: usize) -> Self {
        Self { used: len, ..Self::default() }
    }

    /// Says whether this is the drop that thins the slab.
    fn note_drop(&mut self, range: Range<usize>) -> bool {
        self.used -= range.len();
        self.dropped_bytes += range.len();
        match self.dropped.last_mut() {
            Some(last) if last.end == range.start => last.end = range.end,
            _ => self.dropped.push(range),
        }
        self.dropped_bytes / 3 >= self.used && !mem::replace(&mut self.is_thinned, true)
    }

    fn take_dropped(&mut self) -> Vec<Range<usize>> {
        let swept = Self { used: self.used, was_swept: true, ..Self::default() };
        mem::replace(self, swept).dropped
    }
}

/// Notes that nothing uses `range` of an allocation any more.
pub(super) fn vacate(slab: &Arc<Allocation>, range: Range<usize>) {
    // The last tensor takes the whole slab with it.
    let Some(occupancy) = slab.occupancy.as_ref().filter(|_| Arc::strong_count(slab) > 1) else {
        return;
    };
    if !lock(occupancy).note_drop(range) {
        return;
    }
    let memory = slab.charge.memory();
    let waiting = with_holes(memory, |Holes { thinned, .. }| {
        thinned.retain(|slab| slab.strong_count() > 0);
        thinned.push(Arc::downgrade(slab));
        thinned.len()
    });
    if waiting > WAITING {
        sweep(memory);
    }
}

/// Forgets the holes of an allocation that is being freed.
pub(super) fn forget(slab: &Allocation) {
    if slab.occupancy.as_ref().is_some_and(|occupancy| lock(occupancy).was_swept) {
        let id = ptr::from_ref(slab).addr();
        with_holes(slab.charge.memory(), |holes| {
            while let Some((&(_, start), _)) = holes.ends.range((id, 0)..(id + 1, 0)).next() {
                holes.remove(id, start);
            }
        });
    }
}

/// Gives the system the pages that it can have, so that the ledger tells what is held.
pub(super) fn release_pages(memory: Device) {
    if releases_pages(memory) {
        sweep(memory);
    }
}

/// Turns what was dropped from a memory's thinned slabs into holes.
fn sweep(memory: Device) {
    let thinned = with_holes(memory, |holes| mem::take(&mut holes.thinned));
    for slab in thinned.iter().filter_map(Weak::upgrade) {
        let Some(occupancy) = &slab.occupancy else { continue };
        let mut dropped = lock(occupancy).take_dropped();
        if let Block::Cuda(block) = &slab.block
            && let Err(error) = block.queue_frees_behind_users()
        {
            log::warn!("cannot reuse the room of dropped tensors on {memory}: {error}");
            continue;
        }
        dropped.sort_unstable_by_key(|range| range.start);
        for run in dropped.chunk_by(|a, b| a.end == b.start) {
            let new = run[0].start..run[run.len() - 1].end;
            let hole = with_holes(memory, |holes| holes.add(&slab, new.clone()));
            if let (Block::Host(block), true) = (&slab.block, releases_pages(memory)) {
                // SAFETY: no tensor lies in a hole, and none is put into one of this memory.
                slab.charge.give_back(unsafe { block.release(hole, new) });
            }
        }
    }
}

/// Moves pieces from `slabs`, which are all for one memory, into its holes, if that is called for.
/// Gives each hole that was taken with the pieces for it, and leaves the rest in `slabs`.
pub(super) fn reuse(
    slabs: &mut Vec<Slab>,
    may_move: impl Fn(&Slab) -> bool,
) -> Result<Vec<(Slab, Buffer)>> {
    let memory = slabs[0].device.memory();
    let room = ledger::limit_and_room(memory).map_or(u64::MAX, |(_, room)| room);
    let is_tight = room < Slab::total(slabs);
    if is_tight {
        sweep(memory);
    }
    let mut taken = Vec::new();
    if !releases_pages(memory) && (is_tight || with_holes(memory, |holes| holes.bytes) > SLACK) {
        for slab in slabs.iter_mut().filter(|slab| slab.has_small_tensors() && may_move(slab)) {
            let least = if is_tight { 0 } else { WORTH_A_COPY.min(slab.len / 4) };
            while let Some(part) = with_holes(memory, |holes| holes.take(slab, least)) {
                taken.push(part);
            }
        }
        slabs.retain(|slab| !slab.pieces.is_empty());
    }
    if let Some(ordinal) = memory.cuda_index().filter(|_| !taken.is_empty()) {
        cuda::follow_frees(ordinal as usize)?;
    }
    // This comes last, so that a batch does not wait for the kernels on what was dropped just now.
    sweep(memory);
    Ok(taken)
}

/// The holes of one memory. A slab is known by the address of its [`Allocation`].
#[derive(Default)]
struct Holes {
    /// By slab and start.
    ends: BTreeMap<(usize, usize), usize>,
    /// By length, slab and start.
    slabs: BTreeMap<(usize, usize, usize), Weak<Allocation>>,
    bytes: usize,
    thinned: Vec<Weak<Allocation>>,
}

impl Holes {
    /// Gives the hole that `range` and its neighbours make together.
    fn add(&mut self, slab: &Arc<Allocation>, range: Range<usize>) -> Range<usize> {
        let (id, Range { mut start, mut end }) = (Arc::as_ptr(slab).addr(), range);
        if let Some((&(_, earlier), &its_end)) = self.ends.range((id, 0)..(id, start)).next_back()
            && its_end == start
        {
            self.remove(id, earlier);
            start = earlier;
        }
        end = self.remove(id, end).unwrap_or(end);
        self.ends.insert((id, start), end);
        self.slabs.insert((end - start, id, start), Arc::downgrade(slab));
        self.bytes += end - start;
        start..end
    }

    /// Gives the end of the hole that was there, if one was.
    fn remove(&mut self, id: usize, start: usize) -> Option<usize> {
        let end = self.ends.remove(&(id, start))?;
        self.slabs.remove(&(end - start, id, start));
        self.bytes -= end - start;
        Some(end)
    }

    /// Takes the smallest hole that holds all of `new`, or else the largest, if it has `least` bytes.
    /// The leading pieces of `new` that fit go with it.
    fn take(&mut self, new: &mut Slab, least: usize) -> Option<(Slab, Buffer)> {
        let least = least.min(new.len).max(new.pieces.first()?.len);
        loop {
            let fitting = self.slabs.range((new.len, 0, 0)..).next();
            let (&(len, id, start), slab) = fitting.or(self.slabs.last_key_value())?;
            if len < least {
                return None;
            }
            let slab = slab.upgrade();
            self.remove(id, start);
            let Some(slab) = slab else { continue };
            let part = new.split_front(len);
            let used = start..start + part.len;
            if part.len < len {
                self.add(&slab, used.end..start + len);
            }
            slab.occupancy.iter().for_each(|occupancy| lock(occupancy).used += part.len);
            // SAFETY: the range was a hole, and is one no more.
            return Some((part, unsafe { Buffer::new(slab, used) }));
        }
    }
}
