//! Streaming tensors from a [`TensorBytes`] into files.

use std::collections::VecDeque;
use std::io::{self, IoSlice, Write};
use std::ops::Range;

use crate::catalog::{Stored, TensorBytes};
use crate::engine::Piece;
use crate::error::Result;

/// Bytes in one write, and in one read of tensors that are not on the host.
const CHUNK: usize = 4 << 20;

/// How many such reads are announced before they are needed.
const AHEAD: usize = 3;

/// Hands out the tensors of a whole save, in the order that its files want them.
///
/// Host tensors are written from where they lie. Others are fetched a chunk ahead, so that many
/// small ones cost one read.
pub(crate) struct Feed<'a> {
    tensors: &'a [Stored<'a>],
    source: &'a mut dyn TensorBytes,
    order: Vec<usize>,
    /// The place in `order` of the first tensor that is not wholly written.
    next: usize,
    /// The reads that were announced, and the place in `order` and the offset at which they end.
    announced: VecDeque<Vec<Piece>>,
    announced_end: (usize, usize),
    stage: Vec<u8>,
    /// What `stage` holds that is still to be written.
    ready: Range<usize>,
    meter: Meter<'a>,
}

impl<'a> Feed<'a> {
    pub fn new(
        tensors: &'a [Stored<'a>],
        order: Vec<usize>,
        source: &'a mut dyn TensorBytes,
        report: &'a dyn Fn(u64, u64) -> Result<()>,
    ) -> Result<Self> {
        let total = order.iter().map(|&tensor| tensors[tensor].byte_len() as u64).sum();
        report(0, total)?;
        let meter = Meter { report, done: 0, reported: 0, total };
        let (announced, announced_end, stage, ready) = Default::default();
        Ok(Self { tensors, source, order, next: 0, announced, announced_end, stage, ready, meter })
    }

    /// The bytes of the next tensor.
    pub fn next_len(&self) -> usize {
        self.tensors[self.order[self.next]].byte_len()
    }

    /// Writes the next `count` tensors back to back.
    pub fn copy(&mut self, count: usize, out: &mut impl Write) -> Result<()> {
        let end = self.next + count;
        while self.next < end {
            match self.source.host(self.order[self.next]) {
                Some(_) => self.copy_host_run(end, out)?,
                None => self.copy_staged(out)?,
            }
        }
        Ok(())
    }

    /// Writes tensors up to `end`, or to the first that is not on the host, with few system calls.
    fn copy_host_run(&mut self, end: usize, out: &mut impl Write) -> Result<()> {
        let (mut batch, mut len) = (Vec::new(), 0);
        while self.next < end
            && let Some(bytes) = self.source.host(self.order[self.next])
        {
            for chunk in bytes.chunks(CHUNK) {
                batch.push(IoSlice::new(chunk));
                len += chunk.len();
                if len >= CHUNK {
                    write_all_vectored(out, &mut batch)?;
                    batch.clear();
                    self.meter.advance(std::mem::take(&mut len))?;
                }
            }
            self.next += 1;
        }
        write_all_vectored(out, &mut batch)?;
        self.meter.advance(len)
    }

    fn copy_staged(&mut self, out: &mut impl Write) -> Result<()> {
        let len = self.next_len();
        let mut offset = 0;
        while offset < len {
            if self.ready.is_empty() {
                self.fetch()?;
            }
            let step = self.ready.len().min(len - offset);
            out.write_all(&self.stage[self.ready.start..][..step])?;
            self.ready.start += step;
            offset += step;
            self.meter.advance(step)?;
        }
        self.next += 1;
        Ok(())
    }

    /// Fills the stage with the next chunk.
    fn fetch(&mut self) -> Result<()> {
        while self.announced.len() <= AHEAD
            && let Some(pieces) = self.next_chunk()
        {
            self.source.announce(&pieces);
            self.announced.push_back(pieces);
        }
        let pieces = self.announced.pop_front().expect("the current tensor is not on the host");
        self.ready = 0..Piece::end_of(&pieces);
        self.source.read(&pieces, &mut self.stage)
    }

    fn next_chunk(&mut self) -> Option<Vec<Piece>> {
        let (mut pieces, (place, offset)) = (Vec::new(), &mut self.announced_end);
        while let Some(&item) = self.order.get(*place) {
            if self.source.host(item).is_none() {
                let (stored, at) = (&self.tensors[item], Piece::end_of(&pieces));
                let (left, free) = (stored.byte_len() - *offset, CHUNK - at);
                let len = left.min(free - free % stored.dtype.block().bytes);
                pieces.extend((len > 0).then_some(Piece { item, offset: *offset, at, len }));
                if len < left {
                    *offset += len;
                    break;
                }
            }
            (*place, *offset) = (*place + 1, 0);
        }
        (!pieces.is_empty()).then_some(pieces)
    }
}

fn write_all_vectored(out: &mut impl Write, mut slices: &mut [IoSlice<'_>]) -> io::Result<()> {
    while !slices.is_empty() {
        match out.write_vectored(slices) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(written) => IoSlice::advance_slices(&mut slices, written),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

struct Meter<'a> {
    /// Is told the bytes that are done, and those in all.
    report: &'a dyn Fn(u64, u64) -> Result<()>,
    done: u64,
    reported: u64,
    total: u64,
}

impl Meter<'_> {
    fn advance(&mut self, bytes: usize) -> Result<()> {
        const STEP: u64 = 1 << 20;
        self.done += bytes as u64;
        if bytes == 0 || self.done < self.total.min(self.reported + STEP) {
            return Ok(());
        }
        self.reported = self.done;
        (self.report)(self.done, self.total)
    }
}
