//! Running one collective on many buffers, in a few large buckets.
//!
//! A large buffer on the host is its own bucket. Small ones, and those on other devices, are copied
//! to one and back. Buffers on GPUs go through NCCL instead, if every rank has them there.

use std::mem;
use std::ops::Range;

use mpi::traits::{Communicator, Root};

use super::Group;
use super::agree::hash_of;
use super::average::Averager;
use crate::dtype::DType;
use crate::engine::{self, Observer, Piece, Request};
use crate::error::Result;
#[cfg(feature = "nccl")]
use crate::memory::cuda::nccl::{self, Nccl};
use crate::memory::{Buffer, LARGE, grow_to};

/// The most bytes in one call of MPI.
pub(super) const BUCKET: usize = 16 << 20;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Operation {
    Broadcast(usize),
    Average(DType),
}

/// What a group keeps from one call to the next.
#[derive(Default)]
pub(super) struct Links {
    stage: Vec<u8>,
    averager: Averager,
    #[cfg(feature = "nccl")]
    nccl: Option<Nccl>,
}

/// Runs of the items with these lengths: one that is large, or small ones that fit a bucket.
pub(super) fn buckets(lens: impl IntoIterator<Item = usize>) -> Vec<Range<usize>> {
    let (mut runs, mut filled) = (Vec::<Range<usize>>::new(), usize::MAX);
    for (n, len) in lens.into_iter().enumerate() {
        match runs.last_mut().filter(|_| len < LARGE && filled <= BUCKET - len) {
            Some(run) => (run.end, filled) = (n + 1, filled + len),
            None => {
                runs.push(n..n + 1);
                filled = if len < LARGE { len } else { usize::MAX };
            }
        }
    }
    runs
}

impl Group {
    /// All ranks have buffers of the same lengths. No clone shares one that is to be written.
    pub(super) fn exchange(&self, buffers: &mut Vec<Buffer>, operation: Operation) -> Result<()> {
        if self.size() == 1 {
            return Ok(());
        }
        let by_nccl = self.choose_nccl(buffers)?;
        let (joined, order) = self.join_packed(mem::take(buffers), &by_nccl);
        let (mut direct, mut staged) = (Vec::new(), Vec::new());
        for (buffer, run) in joined.into_iter().zip(&order) {
            if by_nccl[run[0]] { &mut direct } else { &mut staged }.push(buffer);
        }
        let outcome = self
            .through_nccl(&direct, operation)
            .and_then(|()| self.through_host(&mut staged, operation));

        let (mut direct, mut staged, mut slots) =
            (direct.into_iter(), staged.into_iter(), vec![None; by_nccl.len()]);
        for run in order {
            let buffer = if by_nccl[run[0]] { direct.next() } else { staged.next() };
            let parts = if run.len() > 1 {
                buffer.map(Buffer::into_parts).unwrap_or_default()
            } else {
                Vec::from_iter(buffer)
            };
            run.into_iter().zip(parts).for_each(|(n, part)| slots[n] = Some(part));
        }
        buffers.extend(slots.into_iter().flatten());
        outcome
    }

    /// Makes one buffer of each run of packed neighbours, if all ranks have the same runs. It also
    /// gives the places in `buffers` of each one's parts.
    fn join_packed(
        &self,
        mut buffers: Vec<Buffer>,
        by_nccl: &[bool],
    ) -> (Vec<Buffer>, Vec<Vec<usize>>) {
        // A stage has to hold all of a buffer that is off the host.
        let may_join: Vec<_> = (buffers.iter_mut().zip(by_nccl))
            .map(|(it, &by_nccl)| {
                it.is_packed() && it.is_exclusive() && (by_nccl || it.memory().is_host())
            })
            .collect();
        let places: Vec<_> = (0..buffers.len()).collect();
        let joins = |&a: &usize, &b: &usize| {
            may_join[a]
                && may_join[b]
                && by_nccl[a] == by_nccl[b]
                && buffers[a].is_followed_by(&buffers[b])
        };
        let mut runs: Vec<_> = places.chunk_by(joins).map(<[_]>::to_vec).collect();
        let hashes = self.gather(&[hash_of(&runs)]);
        if hashes.iter().any(|&hash| hash != hashes[0]) {
            runs = places.into_iter().map(|n| vec![n]).collect();
        }
        let mut buffers = buffers.into_iter();
        let mut join = |run: &Vec<usize>| match buffers.by_ref().take(run.len()).collect::<Vec<_>>()
        {
            mut one if one.len() == 1 => one.remove(0),
            parts => Buffer::join(parts).ok().expect("they are neighbours with no clone"),
        };
        (runs.iter().map(&mut join).collect(), runs)
    }

    fn through_host(&self, buffers: &mut Vec<Buffer>, operation: Operation) -> Result<()> {
        let Links { stage, averager, .. } = &mut *self.links.borrow_mut();
        let buckets = buckets(buffers.iter().map(Buffer::len));
        let mut staged_len = |bucket: &Range<usize>| match &mut buffers[bucket.clone()] {
            [only] => {
                if only.host_mut().is_some() {
                    0
                } else {
                    only.len()
                }
            }
            several => several.iter().map(Buffer::len).sum(),
        };
        self.agree(grow_to(stage, buckets.iter().map(&mut staged_len).max().unwrap_or(0)))?;

        let mut call = |bytes: &mut [u8]| {
            bytes.chunks_mut(BUCKET).for_each(|part| match operation {
                Operation::Broadcast(root) => {
                    self.comm.process_at_rank(root as i32).broadcast_into(part)
                }
                Operation::Average(dtype) => averager.average(self, dtype, part),
            });
        };
        let is_source = operation == Operation::Broadcast(self.rank());
        let is_read = is_source || matches!(operation, Operation::Average(_));
        // After a failure this rank still takes part, so that the others get to the vote.
        let (mut outcome, mut rest) = (Ok(()), mem::take(buffers).into_iter());
        for bucket in buckets {
            let mut own: Vec<_> = rest.by_ref().take(bucket.len()).collect();
            if let [only] = &mut own[..]
                && let Some(bytes) = only.host_mut()
            {
                call(bytes);
            } else {
                let whole =
                    |(item, it): (usize, &Buffer)| Piece { item, offset: 0, at: 0, len: it.len() };
                let pieces = Piece::back_to_back(own.iter().enumerate().map(whole));
                let bytes = &mut stage[..Piece::end_of(&pieces)];
                if is_read {
                    let parts: Vec<_> = own.iter().zip(pieces.iter().copied()).collect();
                    outcome = outcome.and_then(|()| engine::gather(&parts, bytes));
                }
                call(bytes);
                if !is_source {
                    outcome = outcome.and_then(|()| scatter(bytes, &pieces, &mut own));
                }
            }
            buffers.append(&mut own);
        }
        if stage.len() > BUCKET {
            *stage = Vec::new();
        }
        self.agree(outcome)
    }
}

fn scatter(bytes: &[u8], places: &[Piece], buffers: &mut Vec<Buffer>) -> Result<()> {
    let requests: Vec<_> = buffers
        .iter()
        .map(|it| Request { device: it.memory(), len: it.len(), in_order: false })
        .collect();
    engine::refill(buffers, &requests, &Observer::default(), &|pieces: &[Piece], out: &mut [u8]| {
        for &Piece { item, offset, at, len } in pieces {
            out[at..][..len].copy_from_slice(&bytes[places[item].at + offset..][..len]);
        }
        Ok(())
    })
}

#[cfg(not(feature = "nccl"))]
impl Group {
    fn choose_nccl(&self, buffers: &[Buffer]) -> Result<Vec<bool>> {
        Ok(vec![false; buffers.len()])
    }

    fn through_nccl(&self, _: &[Buffer], _: Operation) -> Result<()> {
        Ok(())
    }
}

#[cfg(feature = "nccl")]
impl Group {
    /// Which buffers every rank has on its own GPU, which is the first that it brought to the group.
    /// NCCL starts here, once there are any.
    fn choose_nccl(&self, buffers: &[Buffer]) -> Result<Vec<bool>> {
        let link = &mut self.links.borrow_mut().nccl;
        let gpu = link.as_ref().map(Nccl::gpu).or_else(|| buffers.iter().find_map(nccl::gpu_of));
        let elsewhere =
            self.any(buffers.iter().map(|buffer| gpu.is_none() || nccl::gpu_of(buffer) != gpu));
        if let Some(gpu) = gpu.filter(|_| link.is_none() && elsewhere.contains(&false)) {
            let id = self.share(0, self.agree(nccl::new_id(self.rank() == 0))?);
            *link = Some(self.agree(Nccl::join(gpu, &id, self.rank(), self.size()))?);
        }
        Ok(elsewhere.into_iter().map(|is_elsewhere| !is_elsewhere).collect())
    }

    fn through_nccl(&self, buffers: &[Buffer], operation: Operation) -> Result<()> {
        let Some(link) = &mut self.links.borrow_mut().nccl else { return Ok(()) };
        if buffers.is_empty() {
            return Ok(());
        }
        let dtype = if let Operation::Average(dtype) = operation { Some(dtype) } else { None };
        self.agree(engine::wait_for_users(buffers).and_then(|()| link.prepare(dtype)))?;
        self.agree(match operation {
            Operation::Broadcast(root) => link.broadcast(buffers, root),
            Operation::Average(dtype) => link.average(buffers, dtype),
        })
    }
}
