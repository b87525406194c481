//! Copies and fills: what is checked when they are queued, and what happens when they run.

use super::memory::Memory;
use super::stream::Lane;
use super::{Driver, Gpu};
use crate::ledger::Fault;
use crate::schedule::{Access, Job, Moment, Span};
use crate::status::{Outcome, Status};
use crate::storage::GARBAGE;

#[derive(Clone)]
pub enum Work {
    /// A kernel that takes so many milliseconds, and touches nothing.
    Spin(u64),
    Allocate(Span),
    Free(Span),
    Fill(Span, u8),
    /// From pageable memory, which the driver reads before the call returns.
    Staged {
        to: Span,
        bytes: Vec<u8>,
    },
    /// `checksum` is that of a pinned source at the time of the call.
    Copy {
        to: Span,
        from: Span,
        checksum: Option<u32>,
    },
    /// To pageable memory, which the call itself waits for and writes.
    Fetch(Span),
}

/// Device memory that a call names, and the GPU that it is on.
#[derive(Clone, Copy)]
pub struct Endpoint {
    span: Span,
    pub gpu: Gpu,
}

impl Driver {
    pub fn endpoint(&mut self, address: u64, len: usize) -> Outcome<Endpoint> {
        let span = self.locate(address, len)?;
        let endpoint = span.and_then(|span| Some(Endpoint { span, gpu: self.gpu_holding(span)? }));
        endpoint.ok_or_else(|| self.ledger.refuse(Status::InvalidValue, "not a device pointer"))
    }

    /// The pinned allocation that holds this host memory, if there is one.
    pub fn pinned(&mut self, address: u64, len: usize) -> Outcome<Option<Span>> {
        match self.locate(address, len)? {
            Some(span) if self.gpu_holding(span).is_some() => {
                Err(self.ledger.refuse(Status::InvalidValue, "not a host pointer"))
            }
            span => Ok(span),
        }
    }

    pub fn fill(&mut self, to: Endpoint, value: u8, lane: Lane) -> Outcome {
        if to.gpu != lane.gpu {
            let what = "wrong context: the memory is not on the stream's GPU";
            return Err(self.ledger.refuse(Status::InvalidValue, what));
        }
        self.submit(lane, Work::Fill(to.span, value));
        Ok(())
    }

    pub fn upload_pinned(&mut self, to: Endpoint, from: Span, lane: Lane) -> Outcome {
        self.admit_upload(to, lane)?;
        // A source that a queued copy has yet to fill is allowed to change.
        let settled = self.schedule.has_passed(&self.schedule.rivals(from, Access::Read));
        let checksum =
            self.pinned_bytes(from).filter(|_| settled).map(|bytes| crc32fast::hash(bytes));
        self.submit(lane, Work::Copy { to: to.span, from, checksum });
        Ok(())
    }

    pub fn upload_pageable(&mut self, to: Endpoint, from: &[u8], lane: Lane) -> Outcome {
        self.admit_upload(to, lane)?;
        self.ledger.count.pageable_bytes += from.len() as u64;
        self.submit(lane, Work::Staged { to: to.span, bytes: from.to_vec() });
        Ok(())
    }

    pub fn download_pinned(&mut self, to: Span, from: Endpoint, lane: Lane) -> Outcome {
        self.admit_download(from, lane)?;
        // Whoever reads too early must not find what an earlier copy left.
        if self.schedule.has_passed(&self.schedule.rivals(to, Access::Write))
            && let Some(stale) = self.pinned_bytes(to)
        {
            stale.fill(GARBAGE);
        }
        self.submit(lane, Work::Copy { to, from: from.span, checksum: None });
        Ok(())
    }

    pub fn download_pageable(&mut self, to: &mut [u8], from: Endpoint, lane: Lane) -> Outcome {
        self.admit_download(from, lane)?;
        self.ledger.count.pageable_bytes += to.len() as u64;
        self.submit(lane, Work::Fetch(from.span));
        self.finish_stream(lane);
        self.read(from.span, to);
        Ok(())
    }

    pub fn copy_on_devices(&mut self, to: Endpoint, from: Endpoint, lane: Lane) -> Outcome {
        if to.span.overlaps(from.span) {
            return Err(self.ledger.refuse(Status::InvalidValue, "the two ranges overlap"));
        }
        self.admit_copy(&[to.gpu, from.gpu], lane)?;
        self.ledger.count.d2d_copies += 1;
        self.ledger.count.peer_copies += u64::from(to.gpu != from.gpu);
        self.submit(lane, Work::Copy { to: to.span, from: from.span, checksum: None });
        Ok(())
    }

    fn admit_upload(&mut self, to: Endpoint, lane: Lane) -> Outcome {
        self.admit_copy(&[to.gpu], lane)?;
        self.ledger.count.h2d_copies += 1;
        self.ledger.count.h2d_bytes += to.span.len as u64;
        Ok(())
    }

    fn admit_download(&mut self, from: Endpoint, lane: Lane) -> Outcome {
        self.admit_copy(&[from.gpu], lane)?;
        self.ledger.count.d2h_copies += 1;
        self.ledger.count.d2h_bytes += from.span.len as u64;
        Ok(())
    }

    fn admit_copy(&mut self, gpus: &[Gpu], lane: Lane) -> Outcome {
        if !gpus.contains(&lane.gpu) {
            self.ledger.violation("wrong context: the memory is not on the stream's GPU");
        }
        if self.ledger.fires(Fault::Copy) { Err(Status::Unknown) } else { Ok(()) }
    }

    pub fn submit(&mut self, lane: Lane, work: Work) {
        let touches = match work {
            Work::Allocate(to) | Work::Free(to) | Work::Fill(to, _) | Work::Staged { to, .. } => {
                vec![(to, Access::Write)]
            }
            Work::Copy { to, from, .. } => vec![(to, Access::Write), (from, Access::Read)],
            Work::Fetch(from) => vec![(from, Access::Read)],
            Work::Spin(_) => Vec::new(),
        };
        if let Some(graph) = self.captures.graph_of(lane.handle) {
            return graph.push(work);
        }
        if !matches!(work, Work::Free(_)) && !touches.iter().all(|&(span, _)| self.is_live(span)) {
            return self
                .ledger
                .violation("use after free: a graph holds the address of freed memory");
        }
        self.enqueue(lane, Job { call: self.ledger.call, touches, work });
    }

    pub(super) fn run_until(&mut self, moment: &Moment) {
        for job in self.schedule.take_until(moment) {
            match job.work {
                Work::Allocate(_) | Work::Fetch(_) | Work::Spin(_) => {}
                Work::Free(span) => self.discard(span.block),
                Work::Fill(to, value) => self.write(to, |_, part| part.fill(value)),
                Work::Staged { to, bytes } => self.store(to, &bytes),
                Work::Copy { to, from, checksum } => self.run_copy(to, from, checksum, job.call),
            }
        }
        self.ledger.count.pending_ops = self.schedule.len() as u64;
        *self.clock() = moment.1.max(*self.clock());
        self.pools.iter_mut().for_each(|pool| pool.trim(pool.threshold));
    }

    fn run_copy(&mut self, to: Span, from: Span, checksum: Option<u32>, call: &str) {
        const STEP: usize = 256 << 10;
        let gpus = self.gpu_holding(to).zip(self.gpu_holding(from));
        let crosses = gpus.is_some_and(|(to, from)| to != from);
        if crosses && self.config.dead_peer {
            return;
        }
        let garbled = crosses && self.config.corrupt_peer;
        let mut seen = crc32fast::Hasher::new();
        let mut buffer = vec![0; STEP.min(to.len)];
        for done in (0..to.len).step_by(STEP) {
            let bytes = &mut buffer[..STEP.min(to.len - done)];
            let (len, middle) = (bytes.len(), bytes.len() / 2);
            let step = |whole: Span| Span { offset: whole.offset + done, len, ..whole };
            self.read(step(from), bytes);
            seen.update(bytes);
            bytes[middle] ^= u8::from(garbled);
            self.store(step(to), bytes);
        }
        if checksum.is_some_and(|then| then != seen.finalize()) {
            self.ledger
                .violation(format_args!("the pinned source of {call} changed before it ran"));
        }
    }

    fn pinned_bytes(&mut self, span: Span) -> Option<&mut [u8]> {
        match &mut self.blocks.get_mut(&span.block)?.memory {
            Memory::Pinned(memory) => Some(memory.part(span.offset, span.len)),
            Memory::Device { .. } => None,
        }
    }

    // In these two, a block that is gone was freed under the job. That is already reported.

    fn read(&mut self, from: Span, out: &mut [u8]) {
        match self.blocks.get_mut(&from.block).map(|block| &mut block.memory) {
            Some(Memory::Device { bytes, .. }) => bytes.read(from.offset, out),
            Some(Memory::Pinned(memory)) => out.copy_from_slice(memory.part(from.offset, from.len)),
            None => out.fill(GARBAGE),
        }
    }

    fn write(&mut self, to: Span, mut write: impl FnMut(usize, &mut [u8])) {
        match self.blocks.get_mut(&to.block).map(|block| &mut block.memory) {
            Some(Memory::Device { bytes, .. }) => bytes.write(to.offset, to.len, write),
            Some(Memory::Pinned(memory)) => write(0, memory.part(to.offset, to.len)),
            None => {}
        }
    }

    fn store(&mut self, to: Span, bytes: &[u8]) {
        self.write(to, |done, part| part.copy_from_slice(&bytes[done..done + part.len()]));
    }
}
