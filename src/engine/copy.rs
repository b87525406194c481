//! Copying buffers between any two devices.

use std::collections::BTreeMap;

use super::Observer;
use super::fill::Filler;
use super::layout::{Piece, Request};
use super::produce::produce;
use super::refill::refill;
use crate::device::{Device, DeviceType};
use crate::error::Result;
use crate::memory::buffer::{Buffer, Place};
use crate::memory::cuda::{self, Access, DeviceBlock, PendingWork};
use crate::memory::foreign::ForeignBlock;
use crate::memory::host::zeroed_vec;
use crate::memory::registry::{self, Location};
use crate::memory::{ALIGNMENT, Tuning, is_pageable};

/// Copies each buffer to its device in one batch, all or nothing.
pub(crate) fn copy(items: &[(&Buffer, Device)], observer: &Observer) -> Result<Vec<Buffer>> {
    if items.iter().all(|(source, _)| is_pageable(source.memory())) {
        return copy_in_order(items, observer);
    }
    let order = keeping_neighbours(items);
    let sorted: Vec<_> = order.iter().map(|&n| items[n]).collect();
    let mut copies: Vec<_> = order.into_iter().zip(copy_in_order(&sorted, observer)?).collect();
    copies.sort_by_key(|&(n, _)| n);
    Ok(copies.into_iter().map(|(_, buffer)| buffer).collect())
}

fn copy_in_order(items: &[(&Buffer, Device)], observer: &Observer) -> Result<Vec<Buffer>> {
    let (copier, requests) = Copier::new(items, Spacing::Same)?;
    produce(&requests, observer, &copier)
}

/// Copies each source to the target of its length, as [`refill`] does.
pub(crate) fn copy_into(
    targets: &mut Vec<Buffer>,
    sources: &[&Buffer],
    observer: &Observer,
) -> Result<()> {
    let items: Vec<_> = sources.iter().copied().zip(targets.iter().map(Buffer::memory)).collect();
    let (copier, requests) = Copier::new(&items, Spacing::Unpadded)?;
    refill(targets, &requests, observer, &copier)
}

/// An order in which neighbours on a GPU or in pinned memory stay neighbours, so that one copy
/// carries them all. Allocations come as they are first met, so no address decides the layout.
fn keeping_neighbours(items: &[(&Buffer, Device)]) -> Vec<usize> {
    let mut first_met = BTreeMap::new();
    let rank = |(n, (source, _)): (usize, &(&Buffer, Device))| {
        let (memory, (allocation, start)) = (source.memory(), source.position());
        match is_pageable(memory) {
            true => (n, 0, n),
            false => (*first_met.entry(allocation).or_insert(n), start, n),
        }
    };
    let mut ranks: Vec<_> = items.iter().enumerate().map(rank).collect();
    ranks.sort_unstable();
    ranks.into_iter().map(|(.., n)| n).collect()
}

/// Reads pieces of buffers on any devices into `out`, with as few copies as their layout allows.
pub(crate) fn gather(parts: &[(&Buffer, Piece)], out: &mut [u8]) -> Result<()> {
    writes_to(parts.iter().map(|&(buffer, _)| buffer))?.wait()?;
    gather_settled(parts, out)
}

/// [`gather`] for a caller that has waited for the [`writes_to`] those buffers.
pub(crate) fn gather_settled(parts: &[(&Buffer, Piece)], out: &mut [u8]) -> Result<()> {
    read(parts.iter().copied(), out, None)
}

/// The user's work so far that may write to these buffers. While they are shared, no more can come.
pub(crate) fn writes_to<'a>(buffers: impl Iterator<Item = &'a Buffer>) -> Result<PendingWork> {
    let on_gpus = buffers.filter(|buffer| !buffer.memory().is_host());
    PendingWork::before(Access::Read, on_gpus.map(Buffer::users))
}

struct Copier<'a> {
    items: &'a [(&'a Buffer, Device)],
    spacing: Spacing,
    /// Whether a copy from one CUDA GPU to another can skip the ring.
    direct: BTreeMap<(usize, usize), bool>,
}

impl<'a> Copier<'a> {
    fn new(items: &'a [(&'a Buffer, Device)], spacing: Spacing) -> Result<(Self, Vec<Request>)> {
        let mut copier = Self { items, spacing, direct: BTreeMap::new() };
        let mut requests = Vec::with_capacity(items.len());
        for &(source, device) in items {
            copier.find_link(source, device)?;
            requests.push(Request { device, len: source.len(), in_order: false });
        }
        writes_to(items.iter().map(|&(source, _)| source))?.wait()?;
        Ok((copier, requests))
    }

    fn find_link(&mut self, source: &Buffer, to: Device) -> Result<()> {
        let pair = (source.memory().index(), to.index());
        if matches!(source.place(), Place::Cuda(_))
            && to.cuda_index().is_some()
            && !self.direct.contains_key(&pair)
        {
            let direct = matches!(registry::locate(to)?, Location::Cuda(_))
                && cuda::can_copy_directly(pair.0, pair.1)?;
            self.direct.insert(pair, direct);
        }
        Ok(())
    }

    fn parts(&self, pieces: &[Piece]) -> impl Iterator<Item = (&'a Buffer, Piece)> {
        pieces.iter().map(|&piece| (self.items[piece.item].0, piece))
    }
}

impl Filler for Copier<'_> {
    fn fill(&self, pieces: &[Piece], out: &mut [u8], pinned: bool) -> Result<()> {
        read(self.parts(pieces), out, pinned.then_some(self.spacing))
    }

    fn origin(&self, item: usize) -> Option<Device> {
        Some(self.items[item].0.memory())
    }

    fn send(&self, pieces: &[Piece], to: &DeviceBlock, offset: usize) -> Option<Result<()>> {
        let from = self.origin(pieces.first()?.item)?;
        // A slab that exists already may get its pieces from several places.
        pieces.iter().all(|piece| self.origin(piece.item) == Some(from)).then_some(())?;
        let pinned = from.device_type() == DeviceType::Pinned;
        let peer = from.cuda_index().and(self.direct.get(&(from.index(), to.ordinal())));
        if !pinned && peer != Some(&true) {
            return None;
        }
        let parts: Vec<_> = self.parts(pieces).collect();
        Some(to.queue(|queue| {
            runs(&parts, self.spacing).try_for_each(|run| match run.first.place() {
                Place::Cuda(span) => {
                    queue.copy(span.skip(run.offset), run.len, to, offset + run.at)
                }
                _ => queue.upload(run.host_parts(), to, offset + run.at),
            })
        }))
    }

    fn hand_over(&self, pieces: &[Piece], to: &ForeignBlock, offset: usize) -> Result<bool> {
        let parts: Vec<_> = self.parts(pieces).collect();
        for run in runs(&parts, self.spacing) {
            let Place::Backend(source, start) = run.first.place() else { return Ok(false) };
            let len = run.len.next_multiple_of(ALIGNMENT);
            // No backend is asked to copy within one allocation, which wgpu for one refuses.
            if len > 0
                && (std::ptr::eq(source, to)
                    || !to.copy_from(offset + run.at, source, start + run.offset, len)?)
            {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Pieces that lie side by side in one allocation, with only padding between them.
struct Run<'a, 'b> {
    parts: &'b [(&'a Buffer, Piece)],
    first: &'a Buffer,
    /// Where it starts in `first`.
    offset: usize,
    /// Where its first piece belongs.
    at: usize,
    len: usize,
}

/// A piece's allocation, and where in that it starts.
fn position((buffer, piece): &(&Buffer, Piece)) -> (usize, usize) {
    let (allocation, start) = buffer.position();
    (allocation, start + piece.offset)
}

/// What else the pieces of a run have in common.
#[derive(Clone, Copy, PartialEq)]
enum Spacing {
    Any,
    /// They are as far apart where they belong as where they are.
    Same,
    /// There is no padding on either side, so a copy of the run leaves the target's padding alone.
    Unpadded,
}

fn runs<'a, 'b>(
    parts: &'b [(&'a Buffer, Piece)],
    spacing: Spacing,
) -> impl Iterator<Item = Run<'a, 'b>> {
    let adjacent = move |a: &(&Buffer, Piece), b: &(&Buffer, Piece)| {
        let ((allocation, start), next) = (position(a), position(b));
        next == (allocation, (start + a.1.len).next_multiple_of(ALIGNMENT))
            && (spacing == Spacing::Any || b.1.at == a.1.at + (next.1 - start))
            && (spacing != Spacing::Unpadded || next.1 == start + a.1.len)
    };
    parts.chunk_by(adjacent).map(|parts| {
        let ((first, piece), last) = (parts[0], &parts[parts.len() - 1]);
        let len = position(last).1 + last.1.len - position(&parts[0]).1;
        Run { parts, first, offset: piece.offset, at: piece.at, len }
    })
}

impl<'a> Run<'a, '_> {
    fn host_parts(&self) -> impl Iterator<Item = &'a [u8]> {
        (self.parts.iter())
            .filter_map(|(buffer, piece)| Some(&buffer.host()?[piece.offset..][..piece.len]))
    }

    /// Copies each piece from an image of the run to where it belongs.
    fn scatter(&self, image: &[u8], out: &mut [u8]) {
        let start = position(&self.parts[0]).1;
        for part @ (_, piece) in self.parts {
            let bytes = &image[position(part).1 - start..][..piece.len];
            out[piece.at..][..piece.len].copy_from_slice(bytes);
        }
    }
}

/// If `out` is page-locked, `pinned` says which pieces may share a copy. It may be a ring buffer, and
/// waiting for a second one could deadlock.
fn read<'a>(
    parts: impl Iterator<Item = (&'a Buffer, Piece)>,
    out: &mut [u8],
    pinned: Option<Spacing>,
) -> Result<()> {
    let tuning = Tuning::current();
    let mut remote = Vec::new();
    for (buffer, piece) in parts {
        if let Place::Host(bytes) = buffer.place() {
            out[piece.at..][..piece.len].copy_from_slice(&bytes[piece.offset..][..piece.len]);
            continue;
        }
        remote.extend((0..piece.len).step_by(tuning.chunk_bytes).map(|done| {
            let len = tuning.chunk_bytes.min(piece.len - done);
            (buffer, Piece { offset: piece.offset + done, at: piece.at + done, len, ..piece })
        }));
    }
    remote.sort_by_key(|part| (part.0.memory(), position(part)));

    // A batch comes from one device and fits in one ring buffer.
    let mut rest = &remote[..];
    while let Some((first, _)) = rest.first() {
        let mut room = tuning.chunk_bytes;
        let fits = |(buffer, piece): &&(&Buffer, Piece)| {
            let left = room.checked_sub(piece.len.next_multiple_of(ALIGNMENT));
            // Only a piece that starts on a boundary is sure to need no more than that.
            room = left.filter(|_| piece.offset % ALIGNMENT == 0).unwrap_or(0);
            left.is_some() && buffer.memory() == first.memory()
        };
        let batch;
        (batch, rest) = rest.split_at(rest.iter().take_while(fits).count());
        let fetched = match (first.place(), pinned) {
            (Place::Cuda(span), Some(spacing)) => {
                let runs: Vec<_> = runs(batch, spacing).collect();
                download(span.block, runs.iter().map(|run| (run, run.at)), out)
            }
            (Place::Cuda(span), None) => download_through_ring(span.block, batch, out, tuning),
            _ => read_backend(batch, out),
        };
        fetched
            .map_err(|error| error.context(format_args!("cannot copy from {}", first.memory())))?;
    }
    Ok(())
}

fn download_through_ring(
    gpu: &DeviceBlock,
    parts: &[(&Buffer, Piece)],
    out: &mut [u8],
    tuning: Tuning,
) -> Result<()> {
    let mut end = 0;
    let mut place = |len| {
        end += len;
        end - len
    };
    let placed: Vec<_> = runs(parts, Spacing::Any).map(|run| (place(run.len), run)).collect();
    let mut staging = cuda::RingBuffer::take(tuning)?;
    download(gpu, placed.iter().map(|(at, run)| (run, *at)), staging.bytes_mut())?;
    for (at, run) in &placed {
        run.scatter(&staging.bytes_mut()[*at..], out);
    }
    Ok(())
}

/// Copies each run to its place in page-locked memory, and waits once.
fn download<'a: 'b, 'b>(
    gpu: &DeviceBlock,
    runs: impl Iterator<Item = (&'b Run<'a, 'b>, usize)>,
    out: &mut [u8],
) -> Result<()> {
    let mut runs: Vec<_> = runs.collect();
    runs.sort_by_key(|&(_, at)| at);
    gpu.downloads(|queue| {
        let (mut rest, mut passed) = (out, 0);
        for (run, at) in runs {
            let target;
            (target, rest) = rest[at - passed..].split_at_mut(run.len);
            passed = at + run.len;
            if let Place::Cuda(span) = run.first.place() {
                queue.download(span.skip(run.offset), target)?;
            }
        }
        Ok(())
    })
}

fn read_backend(parts: &[(&Buffer, Piece)], out: &mut [u8]) -> Result<()> {
    for run in runs(parts, Spacing::Any) {
        if let Place::Backend(memory, start) = run.first.place() {
            // Backends are promised aligned offsets and lengths.
            let lead = run.offset % ALIGNMENT;
            let mut image = zeroed_vec((lead + run.len).next_multiple_of(ALIGNMENT))?;
            memory.read(start + run.offset - lead, &mut image)?;
            run.scatter(&image[lead..], out);
            for (_, piece) in run.parts.iter().filter(|(buffer, _)| buffer.holds_bools()) {
                out[piece.at..][..piece.len].iter_mut().for_each(|byte| *byte = (*byte).min(1));
            }
        }
    }
    Ok(())
}
