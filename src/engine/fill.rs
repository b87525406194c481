//! Filling memory that exists, a chunk at a time and on several threads.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use smallvec::{SmallVec, smallvec};

use super::layout::{Piece, Request, Slab};
use super::{Observer, workers};
use crate::device::{Device, DeviceType};
use crate::error::{Error, Result};
use crate::memory::buffer::{Buffer, Place};
use crate::memory::cuda::{self, DeviceBlock, Span};
use crate::memory::foreign::ForeignBlock;
use crate::memory::host::{prefault, zeroed_vec};
use crate::memory::{ALIGNMENT, LARGE, Tuning, registry};

/// Where a batch's bytes come from.
pub(crate) trait Filler: Sync {
    /// Writes the pieces to `out`, which is page-locked if `pinned`.
    fn fill(&self, pieces: &[Piece], out: &mut [u8], pinned: bool) -> Result<()>;

    /// The least that is worth filling at once of a large item, where its memory is the host's.
    fn least_piece(&self, _item: usize) -> usize {
        0
    }

    /// How many threads to run, if that is not a matter of cores.
    fn threads(&self) -> Option<usize> {
        None
    }

    /// The memory that an item is in now, if any.
    fn origin(&self, _item: usize) -> Option<Device> {
        None
    }

    /// Copies the pieces to a GPU without the ring, if there is a way to.
    fn send(&self, _pieces: &[Piece], _to: &DeviceBlock, _offset: usize) -> Option<Result<()>> {
        None
    }

    /// Copies the pieces to a backend without the host, and says whether it could.
    fn hand_over(&self, _pieces: &[Piece], _to: &ForeignBlock, _offset: usize) -> Result<bool> {
        Ok(false)
    }
}

impl<F: Fn(&[Piece], &mut [u8]) -> Result<()> + Sync> Filler for F {
    fn fill(&self, pieces: &[Piece], out: &mut [u8], _pinned: bool) -> Result<()> {
        self(pieces, out)
    }
}

/// The filler that writes zeros.
pub(crate) fn zeros(_: &[Piece], out: &mut [u8]) -> Result<()> {
    out.fill(0);
    Ok(())
}

/// Writes each slab's pieces to its buffer, which has no clone, and waits until they are there.
pub(super) fn fill(
    slabs: &[Slab],
    buffers: &mut [Buffer],
    requests: &[Request],
    filler: &dyn Filler,
    observer: &Observer,
    tuning: Tuning,
) -> Result<()> {
    let jobs = plan_jobs(slabs, buffers, requests, filler, tuning);
    let total: u64 = requests.iter().map(|request| request.len as u64).sum();
    let done = AtomicU64::new(0);
    // Starting a thread costs about as much as copying a large part of a MiB.
    let threads = filler.threads().unwrap_or(tuning.threads_for((total / LARGE as u64) as usize));
    workers::run(jobs, threads, |job, on_caller| {
        job.into_iter().try_for_each(|chunk| {
            let bytes = chunk.fill(filler, tuning)?;
            let done = done.fetch_add(bytes, Relaxed) + bytes;
            if on_caller && done < total { observer.report(done, total) } else { Ok(()) }
        })
    })?;
    let memories: BTreeSet<_> = slabs.iter().map(|slab| slab.device.memory()).collect();
    memories.into_iter().try_for_each(registry::synchronize)?;
    observer.report(total, total)
}

/// Part of an allocation, small enough for one ring buffer.
struct Chunk<'a> {
    device: Device,
    pieces: Cow<'a, [Piece]>,
    sink: Sink<'a>,
}

enum Sink<'a> {
    Host(&'a mut [u8]),
    Cuda { block: &'a DeviceBlock, offset: usize, len: usize },
    Backend { memory: &'a ForeignBlock, offset: usize, len: usize },
}

impl<'a> Sink<'a> {
    /// Cuts a buffer that has no clone into chunks.
    fn all(buffer: &'a mut Buffer, chunk_bytes: usize) -> Vec<Self> {
        let len = buffer.len();
        if buffer.memory().is_host() {
            let bytes = buffer.host_mut().expect("it has no clone");
            return bytes.chunks_mut(chunk_bytes).map(Sink::Host).collect();
        }
        let spans = (0..len).step_by(chunk_bytes).map(|at| (at, chunk_bytes.min(len - at)));
        match buffer.place() {
            Place::Cuda(Span { block, offset, .. }) => {
                spans.map(|(at, len)| Sink::Cuda { block, offset: offset + at, len }).collect()
            }
            Place::Backend(memory, offset) => {
                spans.map(|(at, len)| Sink::Backend { memory, offset: offset + at, len }).collect()
            }
            // An empty buffer on a backend's device.
            Place::Host(_) => Vec::new(),
        }
    }
}

/// Chunks that one thread fills, in order.
type Job<'a> = SmallVec<[Chunk<'a>; 1]>;

fn plan_jobs<'a>(
    slabs: &'a [Slab],
    buffers: &'a mut [Buffer],
    requests: &[Request],
    filler: &dyn Filler,
    tuning: Tuning,
) -> Vec<Job<'a>> {
    let mut jobs: Vec<Job<'a>> = Vec::new();
    for (slab, buffer) in slabs.iter().zip(buffers) {
        let chunk_bytes = match slab.len > tuning.chunk_bytes && buffer.memory().is_host() {
            true => filler.least_piece(slab.pieces[0].item).clamp(tuning.chunk_bytes, slab.len),
            false => tuning.chunk_bytes,
        };
        let sinks = Sink::all(buffer, chunk_bytes);
        let chunks = sinks.into_iter().enumerate().map(|(n, sink)| {
            // Only a slab of one item is ever longer than a chunk.
            let pieces = match slab.pieces[..] {
                [whole] => {
                    let offset = n * chunk_bytes;
                    vec![Piece { offset, len: chunk_bytes.min(whole.len - offset), ..whole }].into()
                }
                _ => Cow::from(&slab.pieces),
            };
            Chunk { device: slab.device, pieces, sink }
        });
        if slab.len > chunk_bytes && requests[slab.pieces[0].item].in_order {
            jobs.push(chunks.collect());
        } else {
            jobs.extend(chunks.map(|chunk| smallvec![chunk]));
        }
    }
    take_turns(jobs)
}

/// Deals the jobs out one device at a time, so that copies to several GPUs are in flight together.
fn take_turns(jobs: Vec<Job<'_>>) -> Vec<Job<'_>> {
    let mut dealt = BTreeMap::<Option<Device>, usize>::new();
    let mut turns: Vec<_> = (jobs.into_iter())
        .map(|job| {
            let gpu = Some(job[0].device.memory()).filter(|memory| !memory.is_host());
            (*dealt.entry(gpu).and_modify(|turn| *turn += 1).or_default(), job)
        })
        .collect();
    turns.sort_by_key(|&(turn, _)| turn);
    turns.into_iter().map(|(_, job)| job).collect()
}

impl Chunk<'_> {
    /// Returns how many of the items' bytes that was.
    fn fill(self, filler: &dyn Filler, tuning: Tuning) -> Result<u64> {
        let Self { device, pieces, sink } = self;
        let failed = |error: Error| error.context(format_args!("cannot copy to {device}"));
        match sink {
            Sink::Host(out) => {
                let pinned = device.device_type() == DeviceType::Pinned;
                if !pinned {
                    prefault(out);
                }
                filler.fill(&pieces, out, pinned)?;
            }
            Sink::Cuda { block, offset, len } => {
                block.allocate().map_err(failed)?;
                match filler.send(&pieces, block, offset) {
                    Some(sent) => sent.map_err(failed)?,
                    None => {
                        let mut staging = cuda::RingBuffer::take(tuning).map_err(failed)?;
                        let out = &mut staging.bytes_mut()[..len];
                        filler.fill(&pieces, out, true)?;
                        // A kernel on a packed tree reads the padding too.
                        for end in pieces.iter().map(|piece| piece.at + piece.len) {
                            out[end..end.next_multiple_of(ALIGNMENT).min(len)].fill(0);
                        }
                        staging.upload(len, block, offset).map_err(failed)?;
                    }
                }
            }
            Sink::Backend { memory, offset, len } => {
                if !filler.hand_over(&pieces, memory, offset).map_err(failed)? {
                    let mut staging = zeroed_vec(len.next_multiple_of(ALIGNMENT))?;
                    filler.fill(&pieces, &mut staging, false)?;
                    memory.write(offset, &staging).map_err(failed)?;
                }
            }
        }
        Ok(pieces.iter().map(|piece| piece.len as u64).sum())
    }
}
