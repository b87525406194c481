//! The machine's limit: the bytes alone, with no header parsed, no tensor built and nothing checked.

mod narrow;

use std::fs::File;
use std::hint::black_box;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::Mutex;
use std::thread;

use anyhow::{Result, ensure};
use memmap2::{Advice, MmapMut};
use safetensors::SafeTensors;

use crate::bucket::Object;
use crate::fingerprint::expected_bytes;
use crate::job::{Job, Sample, Work};
use crate::os;

const PAGE: usize = 4 << 10;
const HUGE_PAGE: usize = 2 << 20;
/// What is read at a time. It stays in the L2 cache for a cast or a checksum.
const BLOCK: usize = 256 << 10;
/// Reads in flight when the file is not cached.
const QUEUE_DEPTH: usize = 16;
/// The size of a ranged request.
const REQUEST: usize = 16 << 20;
const WRITE_CHUNK: usize = 8 << 20;

pub fn run(job: &Job) -> Result<Sample> {
    let len = usize::try_from(job.source.metadata()?.len())?;
    let cores = os::cores();
    let start = match job.work {
        Work::CastBf16 | Work::CastF16 | Work::Move => {
            size_of::<u64>() + SafeTensors::read_metadata(&os::map(&job.source)?)?.0
        }
        _ => 0,
    };

    let (region, sample) = match job.work {
        Work::CastBf16 => job.time(|| read_narrowed(job, start, len, cores, narrow::to_bf16))?,
        Work::CastF16 => job.time(|| read_narrowed(job, start, len, cores, narrow::to_f16))?,
        Work::Move => {
            let file = read(job, len, cores)?;
            let source = &file.bytes()[start..];
            job.time(|| {
                Region::new(source.len())?.fill(HUGE_PAGE, cores, |offset, out, _| {
                    out.copy_from_slice(&source[offset..][..out.len()]);
                    Ok(())
                })
            })?
        }
        Work::Save | Work::SaveSynced => {
            let file = read(job, len, cores)?;
            return job.time_save(|| Ok(write(job, file.bytes())?));
        }
        Work::InPlace => {
            let mut region = Region::new(len)?;
            region.bytes_mut().fill(1);
            job.time(|| read_into(region, job, cores))?
        }
        Work::Sharded => job.time(|| read(job, len / 2, cores))?,
        Work::LoadS3 => job.time(|| {
            let object = Object::new(&job.url)?;
            Region::new(len)?.fill(REQUEST, 8, |offset, out, _| {
                object.read_at(offset, out).map_err(io::Error::other)
            })
        })?,
        _ if job.cold => job.time(|| read_direct(job, len))?,
        _ => job.time(|| read(job, len, cores))?,
    };

    let file = os::map(&job.source)?;
    let end = if job.work == Work::Sharded { len / 2 } else { len };
    ensure!(region.bytes() == &*expected_bytes(&file[start..end], job.work), "the bytes are wrong");
    Ok(sample)
}

fn read(job: &Job, len: usize, threads: usize) -> Result<Region> {
    read_into(Region::new(len)?, job, threads)
}

fn read_into(region: Region, job: &Job, threads: usize) -> Result<Region> {
    let file = File::open(&job.source)?;
    region.fill(HUGE_PAGE, threads, |offset, out, _| {
        for (index, block) in out.chunks_mut(BLOCK).enumerate() {
            file.read_exact_at(block, (offset + index * BLOCK) as u64)?;
            if matches!(job.work, Work::LoadTorch | Work::LoadNumpy) {
                black_box(crc32fast::hash(block));
            }
        }
        Ok(())
    })
}

/// Keeps the disk's queue full, and skips the copy through the page cache.
fn read_direct(job: &Job, len: usize) -> Result<Region> {
    let file = File::options().read(true).custom_flags(libc::O_DIRECT).open(&job.source)?;
    // Direct reads are of whole pages, and so the last one comes back short.
    let region = Region::new(len.next_multiple_of(PAGE))?.fill(
        HUGE_PAGE,
        QUEUE_DEPTH,
        |offset, out, _| file.read_at(out, offset as u64).map(drop),
    )?;
    Ok(Region { len, ..region })
}

/// Reads the `f32`s from `start` to `end` as 16-bit floats.
fn read_narrowed(
    job: &Job,
    start: usize,
    end: usize,
    threads: usize,
    narrow: fn(&[u32], &mut [u16]),
) -> Result<Region> {
    let file = File::open(&job.source)?;
    Region::new((end - start) / 2)?.fill(HUGE_PAGE, threads, |offset, out, scratch| {
        for (index, out) in out.chunks_mut(BLOCK / 2).enumerate() {
            scratch.resize(out.len() / 2, 0);
            let from = start + 2 * offset + index * BLOCK;
            file.read_exact_at(bytemuck::cast_slice_mut(scratch), from as u64)?;
            narrow(scratch, bytemuck::cast_slice_mut(out));
        }
        Ok(())
    })
}

/// One writer, because a file system lets one thread write to a file at a time.
fn write(job: &Job, bytes: &[u8]) -> io::Result<()> {
    let mut file = File::create_new(&job.output)?;
    if bytes.len() > WRITE_CHUNK {
        os::reserve(&file, bytes.len())?;
    }
    for (index, chunk) in bytes.chunks(WRITE_CHUNK).enumerate() {
        file.write_all(chunk)?;
        if job.work == Work::SaveSynced {
            os::start_writeback(&file, index * WRITE_CHUNK, chunk.len())?;
        }
    }
    Ok(())
}

/// Fresh memory, in huge pages if it fills one.
struct Region {
    map: MmapMut,
    start: usize,
    len: usize,
}

impl Region {
    fn new(len: usize) -> Result<Self> {
        if len < HUGE_PAGE {
            return Ok(Self { map: MmapMut::map_anon(len)?, start: 0, len });
        }
        let map = MmapMut::map_anon(len + 2 * HUGE_PAGE)?;
        map.advise(Advice::HugePage)?;
        Ok(Self { start: map.as_ptr().align_offset(HUGE_PAGE), map, len })
    }

    /// Has threads call `fill(offset, out, scratch)` on `step` bytes each. That is whole huge pages,
    /// so that none waits for another's fault.
    fn fill(
        mut self,
        step: usize,
        threads: usize,
        fill: impl Fn(usize, &mut [u8], &mut Vec<u32>) -> io::Result<()> + Sync,
    ) -> Result<Self> {
        let threads = threads.min(self.len.div_ceil(step));
        let pages = Mutex::new(self.bytes_mut().chunks_mut(step).enumerate());
        let next = || pages.lock().ok()?.next();
        // As in paramtree, so that no thread is left queued behind this one.
        let all_run = std::sync::Barrier::new(threads);
        let work = || {
            all_run.wait();
            let mut scratch = Vec::new();
            std::iter::from_fn(next).try_for_each(|(index, out)| {
                os::populate(out);
                fill(index * step, out, &mut scratch)
            })
        };
        thread::scope(|scope| {
            let others: Vec<_> = (1..threads).map(|_| scope.spawn(work)).collect();
            work()?;
            others.into_iter().try_for_each(|other| other.join().expect("a thread panicked"))
        })?;
        Ok(self)
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.map[self.start..][..self.len]
    }

    fn bytes(&self) -> &[u8] {
        &self.map[self.start..][..self.len]
    }
}
