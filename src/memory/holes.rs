//! The room that dropped tensors leave in a slab that others still use.
//!
//! A tensor's address is stable, so those others cannot be moved together. On Linux the pages of a
//! hole in ordinary host memory go back to the system. No other allocation can be freed in part, so
//! there a later batch fills the hole.
//!
//! Most slabs lose all of their tensors in one go, and that must stay cheap. So a drop only notes
//! its range in the slab. The drop that leaves a quarter of a slab's tensors *thins* it: it hands
//! those ranges on, with an event for the GPU work that may still use them. If the slab is still
//! alive when that work is done, a [`sweep`] turns them into holes. So no copy into a hole waits
//! for a kernel, and a sweep never touches the user's streams.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};
use std::{mem, ptr};

use super::buffer::{Allocation, Block, Buffer};
use super::cuda::PendingWork;
use super::{is_pageable, ledger, lock};
use crate::device::Device;

/// The most thinned slabs whose pages wait for a sweep. One more, and the drop itself sweeps.
const MAX_UNSWEPT_SLABS: usize = 4;

/// Holes are filled only once a memory has more bytes of them than this. Filling one takes a copy
/// of its own, and keeps a slab alive that might have been freed a moment later.
const TOLERATED_HOLE_BYTES: usize = 8 << 20;

/// A hole of this size is worth that copy.
const WORTH_A_COPY: usize = 128 << 10;

/// No allocation is dropped under this lock, because dropping one takes it.
static MEMORIES: Mutex<BTreeMap<Device, Holes>> = Mutex::new(BTreeMap::new());

fn with_holes<T>(memory: Device, use_them: impl FnOnce(&mut Holes) -> T) -> T {
    use_them(lock(&MEMORIES).entry(memory).or_default())
}

fn releases_pages(memory: Device) -> bool {
    cfg!(target_os = "linux") && is_pageable(memory)
}

/// How much of a slab is in use, and the dropped ranges that have not been handed on yet.
#[derive(Default)]
pub(crate) struct Occupancy {
    used: usize,
    dropped: Vec<Range<usize>>,
    dropped_bytes: usize,
    /// [`Holes`] may know of the slab.
    was_thinned: bool,
}

impl Occupancy {
    pub fn full(len: usize) -> Self {
        Self { used: len, ..Self::default() }
    }

    /// Gives all the dropped ranges if this drop thins the slab.
    fn note_drop(&mut self, range: Range<usize>) -> Option<Vec<Range<usize>>> {
        self.used -= range.len();
        self.dropped_bytes += range.len();
        match self.dropped.last_mut() {
            Some(last) if last.end == range.start => last.end = range.end,
            _ => self.dropped.push(range),
        }
        (self.dropped_bytes / 3 >= self.used).then(|| self.take_dropped())
    }

    fn put_back(&mut self, ranges: Vec<Range<usize>>) {
        self.dropped_bytes += ranges.iter().map(Range::len).sum::<usize>();
        self.dropped.extend(ranges);
    }

    fn take_dropped(&mut self) -> Vec<Range<usize>> {
        let rest = Self { used: self.used, was_thinned: true, ..Self::default() };
        mem::replace(self, rest).dropped
    }
}

/// Dropped ranges of a slab, which can be holes once `work` is done.
struct Vacated {
    slab: Weak<Allocation>,
    ranges: Vec<Range<usize>>,
    work: PendingWork,
}

/// Notes that no tensor has `range` of an allocation any more.
pub(crate) fn vacate(slab: &Arc<Allocation>, range: Range<usize>) {
    // The last tensor takes the whole slab with it.
    let Some(occupancy) = slab.occupancy.as_ref().filter(|_| Arc::strong_count(slab) > 1) else {
        return;
    };
    let Some(ranges) = lock(occupancy).note_drop(range) else { return };
    let memory = slab.charge.memory();
    let work = match &slab.block {
        Block::Cuda(block) => block.pending_work(),
        _ => Ok(Some(PendingWork::default())),
    };
    let work = match work {
        Ok(Some(work)) => work,
        // The next drop takes these ranges along.
        Ok(None) => return lock(occupancy).put_back(ranges),
        Err(error) => {
            return log::warn!("cannot reuse the room of dropped tensors on {memory}: {error}");
        }
    };
    let unswept = with_holes(memory, |holes| {
        holes.keep_for_sweep(Vacated { slab: Arc::downgrade(slab), ranges, work });
        holes.thinned.len()
    });
    if unswept > MAX_UNSWEPT_SLABS {
        release_pages(memory);
    }
}

/// Forgets the holes of an allocation that is being freed.
pub(crate) fn forget(slab: &Allocation) {
    if slab.occupancy.as_ref().is_some_and(|occupancy| lock(occupancy).was_thinned) {
        let id = ptr::from_ref(slab).addr();
        // Its events are destroyed after the lock is released.
        let _unswept = with_holes(slab.charge.memory(), |holes| {
            while let Some((&(_, start), _)) = holes.ends.range((id, 0)..(id + 1, 0)).next() {
                holes.remove(id, start);
            }
            holes.thinned.remove(&id)
        });
    }
}

/// Gives the system the pages that it can have, so that the ledger tells what is held.
pub(crate) fn release_pages(memory: Device) {
    if releases_pages(memory) {
        sweep(memory, false);
    }
}

/// Turns what was dropped from a memory's thinned slabs into holes. Ranges that a GPU may still be
/// using are left for a later sweep, unless this one `waits` for them.
fn sweep(memory: Device, waits: bool) {
    let thinned = with_holes(memory, |holes| mem::take(&mut holes.thinned));
    for vacated in thinned.into_values().flatten() {
        let Some(slab) = vacated.slab.upgrade() else { continue };
        if !waits && !vacated.work.is_done() {
            with_holes(memory, |holes| holes.keep_for_sweep(vacated));
            continue;
        }
        let Vacated { mut ranges, work, .. } = vacated;
        if waits && let Err(error) = work.wait() {
            log::warn!("cannot reuse the room of dropped tensors on {memory}: {error}");
            continue;
        }
        ranges.extend(take_idle_ranges(&slab));
        ranges.sort_unstable_by_key(|range| range.start);
        for run in ranges.chunk_by(|a, b| a.end == b.start) {
            let new = run[0].start..run[run.len() - 1].end;
            let hole = with_holes(memory, |holes| holes.add(&slab, new.clone()));
            if let (Block::Host(block), true) = (&slab.block, releases_pages(memory)) {
                // SAFETY: no tensor lies in a hole, and none is put into one of this memory.
                slab.charge.give_back(unsafe { block.release(hole, new) });
            }
        }
    }
}

/// What was dropped since a slab was last thinned, unless a stream may be using it.
fn take_idle_ranges(slab: &Allocation) -> Vec<Range<usize>> {
    // With this lock, no drop can add a range between the question and the taking.
    let Some(mut occupancy) = slab.occupancy.as_ref().map(lock) else { return Vec::new() };
    match &slab.block {
        Block::Cuda(block) if block.has_outlasted_users() => Vec::new(),
        _ => occupancy.take_dropped(),
    }
}

/// Readies the holes of `memory` for a batch of `total` bytes. If they are to be filled, gives the
/// length from which one is worth it.
pub(crate) fn shortest_worth_filling(memory: Device, total: u64) -> Option<usize> {
    // Without the holes such a batch would fail, so it waits for them, and takes the smallest too.
    let is_tight = ledger::limit_and_room(memory).is_some_and(|(_, room)| room < total);
    sweep(memory, is_tight);
    let are_many = || with_holes(memory, |holes| holes.bytes) > TOLERATED_HOLE_BYTES;
    let shortest = if is_tight { 0 } else { WORTH_A_COPY };
    (!releases_pages(memory) && (is_tight || are_many())).then_some(shortest)
}

/// Takes the smallest hole of `wanted` bytes, or else the largest, if it has `least`. `use_front`
/// is told its length, and says how much of that it needs.
pub(crate) fn take(
    memory: Device,
    (least, wanted): (usize, usize),
    use_front: impl FnOnce(usize) -> usize,
) -> Option<Buffer> {
    with_holes(memory, |holes| {
        loop {
            let fitting = holes.slabs.range((wanted, 0, 0)..).next();
            let (&(len, id, start), slab) = fitting.or(holes.slabs.last_key_value())?;
            if len < least {
                return None;
            }
            let slab = slab.upgrade();
            holes.remove(id, start);
            let Some(slab) = slab else { continue };
            let used = start..start + use_front(len).min(len);
            if used.len() < len {
                holes.add(&slab, used.end..start + len);
            }
            slab.occupancy.iter().for_each(|occupancy| lock(occupancy).used += used.len());
            // SAFETY: the range was a hole, and is one no more.
            return Some(unsafe { Buffer::new(slab, used) });
        }
    })
}

/// The holes of one memory. A slab is known by the address of its [`Allocation`].
#[derive(Default)]
struct Holes {
    /// By slab and start.
    ends: BTreeMap<(usize, usize), usize>,
    /// By length, slab and start.
    slabs: BTreeMap<(usize, usize, usize), Weak<Allocation>>,
    bytes: usize,
    /// By slab, what waits for a sweep.
    thinned: BTreeMap<usize, Vec<Vacated>>,
}

impl Holes {
    fn keep_for_sweep(&mut self, vacated: Vacated) {
        self.thinned.entry(vacated.slab.as_ptr().addr()).or_default().push(vacated);
    }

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
}
