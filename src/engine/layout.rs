//! Deciding where each tensor of a batch will lie.

use std::cell::LazyCell;
use std::collections::btree_map::{BTreeMap, Entry};

use crate::device::Device;
use crate::error::{Bytes, Result, bail};
use crate::memory::registry::{self, Location};
use crate::memory::{ALIGNMENT, LARGE, is_pageable};

/// Small tensors are kept apart by size, so that labels or biases that are kept do not hold the
/// room of their inputs or weights. Each size class starts at one of these padded lengths.
const CLASS_STARTS: [usize; 6] = [0, ALIGNMENT, 1 << 10, 4 << 10, 16 << 10, 64 << 10];

/// The last class. A tensor of it leaves a hole that is worth filling.
const MEDIUM: usize = CLASS_STARTS.len() - 1;

fn size_class(len: usize) -> usize {
    let padded = len.min(LARGE).next_multiple_of(ALIGNMENT);
    CLASS_STARTS[1..].iter().filter(|&&start| padded >= start).count()
}

/// A buffer to be made.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    pub device: Device,
    pub len: usize,
    /// One thread must get all of its pieces, front to back.
    pub in_order: bool,
}

/// Bytes `offset..offset + len` of item `item`, which belong at `at..at + len` of a chunk.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Piece {
    pub item: usize,
    pub offset: usize,
    pub at: usize,
    pub len: usize,
}

impl Piece {
    /// The length of a chunk that ends with the last of `pieces`.
    pub fn end_of(pieces: &[Self]) -> usize {
        pieces.last().map_or(0, |last| last.at + last.len)
    }

    /// The same bytes, in a chunk that has no room between them.
    pub fn back_to_back(pieces: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let place = |end: &mut usize, piece: Self| {
            Some(Self { at: std::mem::replace(end, *end + piece.len), ..piece })
        };
        pieces.into_iter().scan(0, place).collect()
    }
}

/// One allocation to be made: a large tensor, or small ones side by side.
pub(super) struct Slab {
    pub device: Device,
    /// A multiple of [`ALIGNMENT`].
    pub len: usize,
    /// Whole items, front to back until [`group_by_size`](Self::group_by_size).
    pub pieces: Vec<Piece>,
}

impl Slab {
    pub fn total(slabs: &[Self]) -> u64 {
        slabs.iter().fold(0, |sum, slab| sum.saturating_add(slab.len as u64))
    }

    pub fn push(&mut self, item: usize, len: usize) {
        self.pieces.push(Piece { item, offset: 0, at: self.len, len });
        self.len += len.next_multiple_of(ALIGNMENT);
    }

    pub fn has_small_tensors(&self) -> bool {
        self.pieces.first().is_some_and(|piece| (1..LARGE).contains(&piece.len))
    }

    /// Splits off as many leading pieces as fit in `room`, a multiple of [`ALIGNMENT`].
    pub fn split_front(&mut self, room: usize) -> Self {
        let count = self.pieces.partition_point(|piece| piece.at + piece.len <= room);
        let len = self.pieces.get(count).map_or(self.len, |next| next.at);
        let pieces = self.pieces.drain(..count).collect();
        self.pieces.iter_mut().for_each(|piece| piece.at -= len);
        self.len -= len;
        Self { device: self.device, len, pieces }
    }

    /// Lays the size classes out one after another, and leaves the list of pieces in its order, so
    /// that one read of a file still serves many. It parts no neighbours without padding, because
    /// a read goes straight into those.
    pub fn group_by_size(&mut self) {
        let is_padded = |piece: &Piece| !piece.len.is_multiple_of(ALIGNMENT);
        let mut borders = (self.pieces.windows(2))
            .filter(|pair| size_class(pair[0].len) != size_class(pair[1].len))
            .peekable();
        if borders.peek().is_none() || !borders.all(|pair| pair.iter().any(is_padded)) {
            return;
        }
        let mut next = [0; CLASS_STARTS.len()];
        for piece in &self.pieces {
            for start in &mut next[size_class(piece.len) + 1..] {
                *start += piece.len.next_multiple_of(ALIGNMENT);
            }
        }
        for piece in &mut self.pieces {
            let at = &mut next[size_class(piece.len)];
            piece.at = *at;
            *at += piece.len.next_multiple_of(ALIGNMENT);
        }
    }
}

fn largest_allocation(device: Device) -> Result<usize> {
    let Location::Backend(card) = registry::locate(device)? else { return Ok(usize::MAX) };
    card.largest_allocation().map_err(|error| error.context(format_args!("cannot query {device}")))
}

#[inline]
fn check_fit(device: Device, len: usize, most: usize) -> Result<()> {
    if len > most {
        bail!(
            Limit,
            "a tensor of {} ({len} bytes) is past the largest buffer on {device}, {} ({most} bytes)",
            Bytes(len as u64),
            Bytes(most as u64)
        );
    }
    Ok(())
}

/// Refuses early a large tensor that [`arrange`] would, for a caller that still knows its path.
#[inline]
pub(crate) fn check_size(device: Device, len: usize) -> Result<()> {
    if len < LARGE {
        return Ok(());
    }
    // Any other failure is the device's fault and not this tensor's, and `arrange` reports it.
    largest_allocation(device).map_or(Ok(()), |largest| check_fit(device, len, largest))
}

/// Packs requests into slabs, in order. Items share a slab only if `origin` agrees on them, so that
/// one kind of copy can fill it.
pub(super) fn arrange(
    requests: &[Request],
    slab_len: usize,
    origin: impl Fn(usize) -> Option<Device>,
) -> Result<Vec<Slab>> {
    let mut slabs: Vec<Slab> = Vec::new();
    // By memory and origin, the slab that takes each size class. Empty tensors keep no bytes alive.
    let mut open = BTreeMap::<_, [Option<usize>; CLASS_STARTS.len()]>::new();
    let mut limits = BTreeMap::new();
    let is_interleaved = LazyCell::new(|| {
        let is_border = |pair: &&[Request]| size_class(pair[0].len) != size_class(pair[1].len);
        requests.windows(2).filter(is_border).count() > CLASS_STARTS.len()
    });
    let mut items = requests.iter().enumerate().peekable();
    let kind = |item, request: &Request| (request.device, origin(item));
    // Neighbours are mostly of one kind, and share the look-ups.
    while let Some(&(item, request)) = items.peek() {
        let current @ (device, from) = kind(item, request);
        let largest = match limits.entry(device) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => *new.insert(largest_allocation(device)?),
        };
        let slab_len = slab_len.min(largest);
        let open = open.entry((device.memory(), from)).or_default();
        // Neighbours in a file, on a GPU or in pinned memory come in one read or copy, but only if
        // they share a slab. Classes that lie apart there already can stay apart.
        let keeps_neighbours = from.is_none_or(|from| !is_pageable(from) && *is_interleaved);
        while let Some((item, &Request { len, .. })) =
            items.next_if(|&(item, request)| kind(item, request) == current)
        {
            if isize::try_from(len).is_err() {
                bail!(OutOfMemory, "{device} has no room for {len} bytes");
            }
            check_fit(device, len, largest)?;
            let padded = len.next_multiple_of(ALIGNMENT);
            let open = match size_class(len) {
                1..MEDIUM if keeps_neighbours => &mut open[1],
                class => &mut open[class],
            };
            let shared = open.filter(|&open| len < LARGE && slabs[open].len + padded <= slab_len);
            let index = shared.unwrap_or_else(|| {
                slabs.push(Slab { device, len: 0, pieces: Vec::new() });
                slabs.len() - 1
            });
            if len < LARGE {
                *open = Some(index);
            }
            slabs[index].push(item, len);
        }
    }
    Ok(slabs)
}
