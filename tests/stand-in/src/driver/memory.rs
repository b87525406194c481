//! Allocations, and each GPU's pool.

use std::collections::HashMap;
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
    Device { gpu: Gpu, pool: Option<usize>, bytes: Sparse },
    Pinned(Fenced),
}

pub struct Pool {
    pub gpu: Gpu,
    /// Each wait gives back the idle memory beyond this many bytes in all.
    pub threshold: u64,
    /// The bytes that it has mapped. That covers the next two, and whatever is idle.
    mapped: u64,
    lent: u64,
    returning: u64,
    /// What the last freed allocation of each size held. The next one starts with that.
    leftovers: HashMap<usize, Sparse>,
}

impl Pool {
    pub fn new(gpu: Gpu) -> Self {
        Self { gpu, threshold: 0, mapped: 0, lent: 0, returning: 0, leftovers: HashMap::new() }
    }

    pub fn trim(&mut self, keep: u64) {
        let mapped = self.mapped.min(keep.max(self.lent + self.returning));
        if std::mem::replace(&mut self.mapped, mapped) > mapped {
            self.leftovers.clear();
        }
    }
}

impl Driver {
    pub fn free_bytes(&self, gpu: Gpu) -> u64 {
        let pools = self.pools.iter().filter(|pool| pool.gpu == gpu);
        self.config.capacity - self.unpooled[gpu] - pools.map(|pool| pool.mapped).sum::<u64>()
    }

    pub fn trim(&mut self, gpu: Gpu) {
        self.pools.iter_mut().filter(|pool| pool.gpu == gpu).for_each(|pool| pool.trim(0));
    }

    /// Allocates from a pool in a stream's order, or else outside the pools at once.
    pub fn allocate(&mut self, len: usize, pooled: Option<(usize, Lane)>) -> Outcome<u64> {
        let context = pooled.map_or_else(|| self.current(), |(_, lane)| Ok(lane.context))?;
        let (gpu, pool, size) = (self.gpu_of(context)?, pooled.map(|(pool, _)| pool), len as u64);
        if self.ledger.fires(Fault::Alloc) {
            return Err(Status::OutOfMemory);
        }
        self.charge(gpu, size, pool)?;

        // Addresses are aligned to 256 and no better, lie apart, and are never used again.
        let address = self.next_address;
        self.next_address += size.next_multiple_of(512) + 1024;
        let leftover = pool.and_then(|pool| self.pools[pool].leftovers.remove(&len));
        let bytes = leftover.unwrap_or_else(|| Sparse::new(len));
        let memory = Memory::Device { gpu, pool, bytes };
        self.blocks.insert(address, Block { context, len, freed: false, memory });
        if let Some((_, lane)) = pooled {
            self.submit(lane, Work::Allocate(Span { block: address, offset: 0, len }));
        }
        let count = &mut self.ledger.count;
        count.allocs += 1;
        count.live_allocations += 1;
        count.live_device_bytes += size;
        count.peak_device_bytes = count.peak_device_bytes.max(count.live_device_bytes);
        Ok(address)
    }

    fn charge(&mut self, gpu: Gpu, size: u64, pool: Option<usize>) -> Outcome {
        let growth = |driver: &Self| match pool.map(|pool| &driver.pools[pool]) {
            Some(pool) => (pool.lent + pool.returning + size).saturating_sub(pool.mapped),
            None => size,
        };
        if growth(self) > self.free_bytes(gpu) {
            self.trim(gpu);
        }
        let growth = Some(growth(self)).filter(|&growth| growth <= self.free_bytes(gpu));
        let growth = growth.ok_or(Status::OutOfMemory)?;
        match pool.map(|pool| &mut self.pools[pool]) {
            Some(pool) => {
                (pool.lent, pool.mapped) = (pool.lent + size, pool.mapped + growth);
                self.ledger.count.pool_growths += u64::from(growth > 0);
            }
            None => self.unpooled[gpu] += size,
        }
        Ok(())
    }

    /// Whether the allocation that starts at `address` is one that IPC can share.
    pub fn is_unpooled(&self, address: u64) -> bool {
        let memory = self.blocks.get(&address).map(|block| &block.memory);
        matches!(memory, Some(Memory::Device { pool: None, .. }))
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

    /// Frees at once. A real driver may wait for the whole GPU here, but does not promise to. So the
    /// thread's time passes, and no work runs.
    pub fn free_now(&mut self, address: u64, on_device: bool) -> Outcome {
        let span = self.retire(address, on_device)?;
        *self.clock() = self.end_of_all().max(*self.clock());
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
            Memory::Device { gpu, pool, .. } => {
                count.live_allocations -= 1;
                count.live_device_bytes -= size;
                match pool.map(|pool| &mut self.pools[pool]) {
                    Some(pool) => {
                        (pool.lent, pool.returning) = (pool.lent - size, pool.returning + size)
                    }
                    None => self.unpooled[gpu] -= size,
                }
            }
        }
        Ok(Span { block: address, offset: 0, len: block.len })
    }

    /// The second half: the bytes go.
    pub(super) fn discard(&mut self, address: u64) {
        if let Some(block) = self.blocks.remove(&address)
            && let Memory::Device { pool: Some(pool), bytes, .. } = block.memory
        {
            self.pools[pool].returning -= block.len as u64;
            self.pools[pool].leftovers.insert(block.len, bytes);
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

    pub(super) fn is_live(&self, span: Span) -> bool {
        self.blocks.get(&span.block).is_some_and(|block| !block.freed)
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
