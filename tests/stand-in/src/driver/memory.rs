//! Allocations, and each GPU's pool.

use std::ops::Range;

use super::stream::Lane;
use super::work::Work;
use super::{Driver, Gpu, Handle};
use crate::ledger::Fault;
use crate::schedule::{Access, Span};
use crate::status::{Outcome, Status};
use crate::storage::{Fenced, Sparse};

/// No process can map these, so the host faults if it follows a device pointer.
pub const DEVICE_ADDRESSES: Range<u64> = (0xA << 52) + 256..0xB << 52;

pub struct Block {
    context: Handle,
    len: usize,
    /// It may no longer be named, though the free has yet to run.
    freed: bool,
    pub memory: Memory,
}

pub enum Memory {
    Device { gpu: Gpu, pooled: bool, bytes: Sparse },
    Pinned(Fenced),
}

/// Bytes of one GPU.
#[derive(Clone, Default)]
pub struct Usage {
    outside_pool: u64,
    /// Taken by the pool. It covers the next two, and whatever is idle.
    pool: u64,
    lent: u64,
    returning: u64,
}

impl Driver {
    pub fn free_bytes(&self, gpu: Gpu) -> u64 {
        self.config.capacity - self.usage[gpu].outside_pool - self.usage[gpu].pool
    }

    pub fn trim(&mut self, gpu: Gpu, keep: u64) {
        let usage = &mut self.usage[gpu];
        usage.pool = usage.pool.min(keep.max(usage.lent + usage.returning));
    }

    /// Allocates from the pool in a stream's order, or with no stream, outside the pool at once.
    pub fn allocate(&mut self, len: usize, lane: Option<Lane>) -> Outcome<u64> {
        let context = lane.map_or_else(|| self.current(), |lane| Ok(lane.context))?;
        let (gpu, pooled, size) = (self.gpu_of(context)?, lane.is_some(), len as u64);
        if self.ledger.fires(Fault::Alloc) {
            return Err(Status::OutOfMemory);
        }
        self.charge(gpu, size, pooled)?;

        // Addresses are aligned to 256 and no better, lie apart, and are never used again.
        let address = self.next_address;
        self.next_address += size.next_multiple_of(512) + 1024;
        let leftover = pooled.then(|| self.leftovers.remove(&(gpu, len))).flatten();
        let bytes = leftover.unwrap_or_else(|| Sparse::new(len));
        let memory = Memory::Device { gpu, pooled, bytes };
        self.blocks.insert(address, Block { context, len, freed: false, memory });
        if let Some(lane) = lane {
            self.submit(lane, Work::Allocate(Span { block: address, offset: 0, len }));
        }
        let count = &mut self.ledger.count;
        count.allocs += 1;
        count.live_allocations += 1;
        count.live_device_bytes += size;
        count.peak_device_bytes = count.peak_device_bytes.max(count.live_device_bytes);
        Ok(address)
    }

    fn charge(&mut self, gpu: Gpu, size: u64, pooled: bool) -> Outcome {
        if !pooled && size > self.free_bytes(gpu) {
            self.trim(gpu, 0);
        }
        let free = self.free_bytes(gpu);
        let usage = &mut self.usage[gpu];
        if pooled && size <= free + usage.pool - usage.lent {
            usage.lent += size;
            usage.pool = usage.pool.max(usage.lent);
        } else if !pooled && size <= free {
            usage.outside_pool += size;
        } else {
            return Err(Status::OutOfMemory);
        }
        Ok(())
    }

    pub fn allocate_pinned(&mut self, len: usize) -> Outcome<u64> {
        let context = self.current()?;
        if self.ledger.fires(Fault::HostAlloc) {
            return Err(Status::OutOfMemory);
        }
        let memory = Fenced::new(len).ok_or(Status::OutOfMemory)?;
        let address = memory.address();
        self.blocks
            .insert(address, Block { context, len, freed: false, memory: Memory::Pinned(memory) });
        let count = &mut self.ledger.count;
        count.host_allocs += 1;
        count.live_pinned_bytes += len as u64;
        count.pinned_bytes_peak = count.pinned_bytes_peak.max(count.live_pinned_bytes);
        Ok(address)
    }

    /// Frees device memory in a stream's order.
    pub fn free_on(&mut self, address: u64, lane: Lane) -> Outcome {
        let span = self.retire(address, true)?;
        if self.gpu_holding(span) != Some(lane.gpu) {
            self.ledger.violation("wrong context: the memory is freed on a stream of another GPU");
        }
        self.submit(lane, Work::Free(span));
        Ok(())
    }

    /// Frees at once. A real driver may wait for the memory's users here, but does not promise to.
    pub fn free_now(&mut self, address: u64, on_device: bool) -> Outcome {
        let span = self.retire(address, on_device)?;
        let users = self.schedule.rivals(span, Access::Write);
        let user = self.schedule.jobs_at(&users).find(|job| !matches!(job.work, Work::Allocate(_)));
        if let Some(user) = user {
            self.ledger.violation(format_args!("the memory is freed before {} is done", user.call));
        }
        self.run_until(&users);
        self.discard(address);
        Ok(())
    }

    /// The first half of a free: the program gives the address up.
    fn retire(&mut self, address: u64, on_device: bool) -> Outcome<Span> {
        let right_kind = DEVICE_ADDRESSES.contains(&address) == on_device;
        let Some(block) = self.blocks.get_mut(&address).filter(|block| right_kind && !block.freed)
        else {
            let what = format_args!("{address:#x} was freed already, or is no such allocation");
            return Err(self.ledger.refuse(Status::InvalidValue, what));
        };
        block.freed = true;
        let (count, size) = (&mut self.ledger.count, block.len as u64);
        match block.memory {
            Memory::Pinned(_) => count.live_pinned_bytes -= size,
            Memory::Device { gpu, pooled, .. } => {
                count.live_allocations -= 1;
                count.live_device_bytes -= size;
                let usage = &mut self.usage[gpu];
                if pooled {
                    usage.lent -= size;
                    usage.returning += size;
                } else {
                    usage.outside_pool -= size;
                }
            }
        }
        Ok(Span { block: address, offset: 0, len: block.len })
    }

    /// The second half: the bytes go.
    pub(super) fn discard(&mut self, address: u64) {
        if let Some(block) = self.blocks.remove(&address)
            && let Memory::Device { gpu, pooled: true, bytes } = block.memory
        {
            self.usage[gpu].returning -= block.len as u64;
            if self.config.stale {
                self.leftovers.insert((gpu, block.len), bytes);
            }
        }
    }

    /// Reports and frees what a context still holds when it ends.
    pub(super) fn reclaim(&mut self, context: Handle) {
        let leaks =
            self.blocks.iter().filter(|(_, block)| block.context == context && !block.freed);
        for (address, len) in leaks.map(|(&at, block)| (at, block.len)).collect::<Vec<_>>() {
            self.ledger.violation(format_args!("leak: {len} bytes outlive their context"));
            let _ = self.free_now(address, DEVICE_ADDRESSES.contains(&address));
        }
    }

    /// The allocation that holds these bytes, or `None` for ordinary host memory.
    pub(super) fn locate(&mut self, address: u64, len: usize) -> Outcome<Option<Span>> {
        let holder = self.blocks.range(..=address).next_back();
        let holder =
            holder.filter(|&(&start, block)| address - start < block.len as u64 && !block.freed);
        let what = match holder {
            Some((&start, block)) => {
                let offset = (address - start) as usize;
                if len <= block.len - offset {
                    return Ok(Some(Span { block: start, offset, len }));
                }
                format!("out of bounds: {len} bytes at {offset} in an allocation of {}", block.len)
            }
            None if address != 0 && !DEVICE_ADDRESSES.contains(&address) => return Ok(None),
            None => format!("use after free: {address:#x} is in no allocation"),
        };
        Err(self.ledger.refuse(Status::InvalidValue, what))
    }

    pub(super) fn gpu_holding(&self, span: Span) -> Option<Gpu> {
        match self.blocks.get(&span.block)?.memory {
            Memory::Device { gpu, .. } => Some(gpu),
            Memory::Pinned(_) => None,
        }
    }
}
