//! Allocating a batch of buffers and filling it, all or nothing.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use smallvec::{SmallVec, smallvec};

use super::buffer::{Block, Buffer, Place};
use super::cuda::{self, DeviceBlock, Span};
use super::foreign::ForeignBlock;
use super::host::{HostBlock, prefault, zeroed_vec};
use super::layout::{self, LARGE, Piece, Request, Slab};
use super::ledger::Charge;
use super::registry::{self, Location};
use super::{Observer, Tuning, holes, recycle, workers};
use crate::device::{Device, DeviceType};
use crate::error::{Bytes, Error, ErrorKind, Result};

/// Makes one buffer for each request, and has several threads call `fill` on chunks of them.
///
/// A chunk is the buffer's own memory on the host, and a ring buffer on its way to a GPU. Either may
/// hold old data, so `fill` writes every byte of its pieces. It must not start another transfer,
/// which could wait for the ring buffer that it was given.
pub(crate) fn produce(
    requests: &[Request],
    observer: &Observer,
    fill: &(impl Fn(&[Piece], &mut [u8]) -> Result<()> + Sync + ?Sized),
) -> Result<Vec<Buffer>> {
    struct Closure<F>(F);

    impl<F: Fn(&[Piece], &mut [u8]) -> Result<()> + Sync> Supply for Closure<F> {
        fn fill(&self, pieces: &[Piece], out: &mut [u8], _pinned: bool) -> Result<()> {
            self.0(pieces, out)
        }
    }

    produce_from(requests, observer, &Closure(fill))
}

/// Where a batch's bytes come from.
pub(super) trait Supply: Sync {
    /// Writes the pieces to `out`, which is page-locked if `pinned`.
    fn fill(&self, pieces: &[Piece], out: &mut [u8], pinned: bool) -> Result<()>;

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

pub(super) fn produce_from(
    requests: &[Request],
    observer: &Observer,
    supply: &dyn Supply,
) -> Result<Vec<Buffer>> {
    let tuning = Tuning::current();
    let slabs = layout::pack(requests, tuning.chunk_bytes, |item| supply.origin(item))?;
    let mut by_memory = BTreeMap::<Device, Vec<Slab>>::new();
    for slab in slabs {
        by_memory.entry(slab.device.memory()).or_default().push(slab);
    }
    let memories: Vec<Device> = by_memory.keys().copied().collect();

    let attempt = || {
        let (mut slabs, mut buffers) = (Vec::new(), Vec::new());
        // Declared after the buffers, so that the wait comes before their holes are given back.
        let mut unfinished = WaitOnDrop { memories: Vec::new() };
        for (memory, mut group) in by_memory {
            // A copy within one memory is made to get out of a slab.
            let may_move = |slab: &Slab| supply.origin(slab.pieces[0].item) != Some(memory);
            let reused = holes::reuse(&mut group, may_move);
            if !reused.is_empty() {
                unfinished.memories.push(memory);
            }
            let fresh = allocate(&group)?;
            for (mut slab, buffer) in group.into_iter().zip(fresh).chain(reused) {
                if supply.origin(slab.pieces[0].item).is_none() {
                    slab.group_by_size();
                }
                slabs.push(slab);
                buffers.push(buffer);
            }
        }
        let jobs = plan_jobs(&slabs, &mut buffers, requests, tuning);
        let total: u64 = requests.iter().map(|request| request.len as u64).sum();
        let done = AtomicU64::new(0);
        // Starting a thread costs about as much as copying a large part of a MiB.
        let threads = tuning.threads_for((total / LARGE as u64) as usize);
        workers::run(jobs, threads, |job, on_caller| {
            job.into_iter().try_for_each(|chunk| {
                let bytes = chunk.fill(supply, tuning)?;
                let done = done.fetch_add(bytes, Relaxed) + bytes;
                if on_caller && done < total { observer.report(done, total) } else { Ok(()) }
            })
        })?;
        memories.iter().try_for_each(|&memory| registry::synchronize(memory))?;
        unfinished.memories.clear();
        observer.report(total, total)?;
        Ok(layout::unpack(&slabs, buffers))
    };
    attempt().inspect_err(|_| memories.iter().copied().for_each(registry::release_unused))
}

/// Waits for the copies to some memories if a batch ends early, by an error or a panic. A late copy
/// into a hole would otherwise overwrite the next tensor that is put there.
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

/// Allocates a buffer for each slab. They are all in one memory.
fn allocate(slabs: &[Slab]) -> Result<Vec<Buffer>> {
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
    let mut block = |len| -> Result<Block> {
        Ok(match (&location, len) {
            (Location::Host | Location::Pinned, 0) => Block::Host(HostBlock::empty()),
            (Location::Host, _) => Block::Host(pageable.next().expect("one for each length")),
            (Location::Pinned, _) => Block::Host(cuda::pin(len)?),
            (&Location::Cuda(ordinal), _) => Block::Cuda(DeviceBlock::allocate(ordinal, len)?),
            (Location::Backend(_), 0) => Block::Nothing,
            (Location::Backend(card), _) => Block::Backend(card.allocate(len)?),
        })
    };
    let whole = |&Slab { len, ref pieces, .. }: &Slab| {
        Ok(Buffer::whole(block(len)?, charge.split_off(len), len, pieces.len()))
    };
    slabs.iter().map(whole).collect::<Result<_>>().map_err(explain)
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
            let bytes = buffer.host_mut().expect("a new buffer has no clone");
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
    Tuning { chunk_bytes, .. }: Tuning,
) -> Vec<Job<'a>> {
    let mut jobs: Vec<Job<'a>> = Vec::new();
    for (slab, buffer) in slabs.iter().zip(buffers) {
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
    fn fill(self, supply: &dyn Supply, tuning: Tuning) -> Result<u64> {
        let Self { device, pieces, sink } = self;
        let failed = |error: Error| error.context(format_args!("cannot copy to {device}"));
        match sink {
            Sink::Host(out) => {
                let pinned = device.device_type() == DeviceType::Pinned;
                if !pinned {
                    prefault(out);
                }
                supply.fill(&pieces, out, pinned)?;
            }
            Sink::Cuda { block, offset, len } => match supply.send(&pieces, block, offset) {
                Some(sent) => sent.map_err(failed)?,
                None => {
                    let mut staging = cuda::RingBuffer::take(tuning).map_err(failed)?;
                    supply.fill(&pieces, &mut staging.bytes_mut()[..len], true)?;
                    staging.upload(len, block, offset).map_err(failed)?;
                }
            },
            Sink::Backend { memory, offset, len } => {
                if !supply.hand_over(&pieces, memory, offset).map_err(failed)? {
                    let mut staging = zeroed_vec(len)?;
                    supply.fill(&pieces, &mut staging, false)?;
                    memory.write(offset, &staging).map_err(failed)?;
                }
            }
        }
        Ok(pieces.iter().map(|piece| piece.len as u64).sum())
    }
}
