//! One tensor's bytes.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use cudarc::driver::{CudaSlice, CudaStream};

use super::ALIGNMENT;
use super::backend::{DeviceMemory, MemoryRef};
use super::cuda::{CudaRef, DeviceBlock, Span, Users};
use super::foreign::ForeignBlock;
use super::holes::{self, Occupancy};
use super::host::{HostBlock, NoPadding};
use super::ledger::Charge;
use crate::device::{Device, DeviceType};
use crate::error::{Error, Result, bail, err};

/// Bytes on some device. A clone shares them until either side writes.
#[derive(Clone)]
pub(crate) struct Buffer(Arc<Region>);

/// A buffer's part of an allocation. The regions of one allocation never overlap, unless one
/// holds the others as its `parts`. So whoever holds
/// the only handle on a region may write to it while its neighbours are in use.
struct Region {
    allocation: Arc<Allocation>,
    range: Range<usize>,
    users: Users,
    /// The memory is another framework's.
    borrowed: bool,
    /// Such memory may be for reading only.
    writable: bool,
    /// The user has had the address of pinned or a backend's memory, and may have queued work on
    /// it that we cannot see. So no other tensor is put here after the drop.
    lent: AtomicBool,
    /// Safe code can put any byte in a backend's memory, so `bool`s are mended when they leave it.
    bools: AtomicBool,
    /// The buffers that this one was [joined](Buffer::join) from, which stay shared while it lives.
    parts: Box<[Buffer]>,
}

/// One large tensor's memory, or a slab of small ones.
pub(crate) struct Allocation {
    pub block: Block,
    pub charge: Charge,
    /// Only a slab has this.
    pub occupancy: Option<Mutex<Occupancy>>,
    /// Its tensors keep their addresses: a clone takes a copy at once, and no hole is filled.
    pub is_packed: bool,
}

impl Allocation {
    pub fn new(block: Block, charge: Charge) -> Self {
        Self { block, charge, occupancy: None, is_packed: false }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        holes::forget(self);
    }
}

pub(crate) enum Block {
    Host(HostBlock),
    Cuda(DeviceBlock),
    Backend(ForeignBlock),
    /// No bytes, on a backend's device.
    Nothing,
}

/// Where a buffer's bytes are, for copying them.
pub(crate) enum Place<'a> {
    Host(&'a [u8]),
    Cuda(Span<'a>),
    Backend(&'a ForeignBlock, usize),
}

impl Buffer {
    /// # Safety
    ///
    /// `range` is inside the allocation and overlaps no other buffer made from it.
    pub(crate) unsafe fn new(allocation: Arc<Allocation>, range: Range<usize>) -> Self {
        Self(Arc::new(Region::new(allocation, range, Users::default())))
    }

    fn sole(allocation: Allocation, range: Range<usize>, users: Users) -> Self {
        Self(Arc::new(Region::new(Arc::new(allocation), range, users)))
    }

    /// All `len` bytes of a new allocation, which is to be filled and cut into parts.
    pub(crate) fn whole(allocation: Allocation, len: usize) -> Self {
        Self::sole(allocation, 0..len, Users::default())
    }

    /// Whether `next` starts where this ends, but for padding.
    pub(crate) fn is_followed_by(&self, next: &Self) -> bool {
        let (allocation, start) = self.position();
        next.position() == (allocation, (start + self.len()).next_multiple_of(ALIGNMENT))
    }

    /// One buffer over neighbours that no clone shares, with the padding between them. Other
    /// buffers are given back.
    pub(crate) fn join(mut parts: Vec<Self>) -> Result<Self, Vec<Self>> {
        let can_join = parts.iter_mut().all(Self::is_exclusive)
            && parts.array_windows().all(|[a, b]| a.is_followed_by(b));
        let ends = parts.first().zip(parts.last()).filter(|_| can_join);
        let Some((Self(first), Self(last))) = ends else { return Err(parts) };
        let users = Users::joined(parts.iter().map(|part| &part.0.users));
        let mut whole =
            Region::new(first.allocation.clone(), first.range.start..last.range.end, users);
        whole.lent = parts.iter().any(Self::was_lent).into();
        (whole.bools, whole.parts) = (first.bools.load(Relaxed).into(), parts.into());
        Ok(Self(Arc::new(whole)))
    }

    /// The buffers that it was [joined](Self::join) from.
    pub(crate) fn into_parts(self) -> Vec<Self> {
        for part in &self.0.parts {
            part.0.users.inherit(&self.0.users);
            part.0.lent.fetch_or(self.was_lent(), Relaxed);
        }
        self.0.parts.to_vec()
    }

    #[inline]
    pub(crate) fn is_packed(&self) -> bool {
        self.0.allocation.is_packed
    }

    pub(crate) fn users(&self) -> &Users {
        &self.0.users
    }

    /// All `len` bytes of memory that is borrowed from another framework.
    #[cfg(feature = "dlpack")]
    pub(crate) fn borrowed(
        allocation: Allocation,
        len: usize,
        users: Users,
        writable: bool,
    ) -> Self {
        let mut region = Region::new(Arc::new(allocation), 0..len, users);
        (region.borrowed, region.writable) = (true, writable);
        Self(Arc::new(region))
    }

    /// Part of a mapped file, on the CPU. The first write copies it. Its pages are the system's to
    /// drop, so they count against no limit.
    pub(crate) fn mapped(file: Arc<memmap2::Mmap>, range: Range<usize>) -> Self {
        let (start, len) = (std::ptr::NonNull::from(&file[range.clone()]).cast(), range.len());
        // SAFETY: the mapping keeps these bytes alive and unchanged. Other blocks may have them
        // too, but none is ever written, since their regions are not `writable`.
        let block = Block::Host(unsafe { HostBlock::from_owner(start, len, file) });
        let allocation = Allocation::new(block, Charge::unlimited(Device::CPU, 0));
        let mut region = Region::new(Arc::new(allocation), 0..len, Users::default());
        region.writable = false;
        Self(Arc::new(region))
    }

    /// Gives the allocation and the offset of a buffer that has no clone, so that the caller can
    /// split its range into smaller buffers. The range stays in use, and does not become a hole.
    pub(crate) fn into_allocation(mut self) -> (Arc<Allocation>, usize) {
        let region = self.exclusive().expect("a new buffer has no clone");
        (region.allocation.clone(), std::mem::take(&mut region.range).start)
    }

    /// Says that user code gets the address of the bytes. If they are pinned, it can start a GPU
    /// copy that is still running when the tensor is dropped.
    #[inline]
    pub fn mark_as_viewed(&self) {
        if self.memory().device_type() == DeviceType::Pinned {
            self.0.lent.store(true, Relaxed);
        }
    }

    /// Says that the bytes are `bool`s. It is called before another thread can have the buffer.
    pub fn mark_as_bools(&self) {
        self.0.bools.store(true, Relaxed);
    }

    pub(crate) fn is_borrowed(&self) -> bool {
        self.0.borrowed
    }

    #[cfg(feature = "mpi")]
    pub(crate) fn is_writable(&self) -> bool {
        self.0.writable
    }

    pub(crate) fn was_lent(&self) -> bool {
        self.0.lent.load(Relaxed)
    }

    pub(crate) fn holds_bools(&self) -> bool {
        self.0.bools.load(Relaxed)
    }

    /// Whether the bytes may be written in place.
    pub(crate) fn is_exclusive(&mut self) -> bool {
        self.exclusive().is_some()
    }

    fn exclusive(&mut self) -> Option<&mut Region> {
        Arc::get_mut(&mut self.0).filter(|region| region.writable)
    }

    /// Adopts `elements` of a vector, on the CPU.
    pub fn from_vec<T: NoPadding>(vec: Vec<T>, elements: Range<usize>) -> Self {
        let block = HostBlock::from_vec(vec);
        let charge = Charge::unlimited(Device::CPU, block.len() as u64);
        let range = elements.start * size_of::<T>()..elements.end * size_of::<T>();
        Self::sole(Allocation::new(Block::Host(block), charge), range, Users::default())
    }

    /// Adopts a slice on its GPU.
    pub fn from_cuda<T>(slice: CudaSlice<T>) -> Result<Self> {
        let len = slice.num_bytes();
        let device = Device::checked(DeviceType::Cuda, slice.ordinal() as u128)?;
        let (block, users) = DeviceBlock::adopt(slice)?;
        let charge = Charge::unlimited(device, len as u64);
        Ok(Self::sole(Allocation::new(Block::Cuda(block), charge), 0..len, users))
    }

    /// The adopted vector and the elements of it in use, if nothing shares it.
    pub fn into_vec<T: NoPadding>(mut self) -> Result<(Vec<T>, Range<usize>), Self> {
        let taken = self.exclusive().and_then(|region| {
            let Block::Host(block) = &mut Arc::get_mut(&mut region.allocation)?.block else {
                return None;
            };
            let Range { start, end } = region.range;
            Some((block.take_vec()?, start / size_of::<T>()..end / size_of::<T>()))
        });
        taken.ok_or(self)
    }

    pub fn len(&self) -> usize {
        self.0.range.len()
    }

    /// The memory that the bytes are in, under its one name.
    pub fn memory(&self) -> Device {
        self.0.allocation.charge.memory()
    }

    /// Sorts the buffers of one allocation together, in the order in which they lie.
    pub(crate) fn position(&self) -> (usize, usize) {
        (Arc::as_ptr(&self.0.allocation).addr(), self.0.range.start)
    }

    pub(crate) fn allocation(&self) -> &Arc<Allocation> {
        &self.0.allocation
    }

    /// How many buffers share these bytes, this one included.
    pub(crate) fn handles(&self) -> usize {
        Arc::strong_count(&self.0)
    }

    pub(crate) fn place(&self) -> Place<'_> {
        let Region { allocation, range, users, .. } = &*self.0;
        match &allocation.block {
            // SAFETY: only `host_mut` writes here, and `&self` rules that out.
            Block::Host(block) => Place::Host(unsafe { block.range(range.clone()).as_ref() }),
            Block::Cuda(block) => Place::Cuda(Span { block, offset: range.start, users }),
            Block::Backend(memory) => Place::Backend(memory, range.start),
            Block::Nothing => Place::Host(&[]),
        }
    }

    /// The bytes, if the CPU can address them.
    pub fn host(&self) -> Option<&[u8]> {
        match self.place() {
            Place::Host(bytes) if self.memory().is_host() => Some(bytes),
            _ => None,
        }
    }

    /// The bytes, if the CPU can address them and no clone shares them.
    pub fn host_mut(&mut self) -> Option<&mut [u8]> {
        let region = self.exclusive()?;
        let Block::Host(block) = &region.allocation.block else { return None };
        // SAFETY: this is the only handle on the region, and no other region overlaps it.
        Some(unsafe { block.range(region.range.clone()).as_mut() })
    }

    /// The backend's allocation that the bytes are in, if it is an `M`.
    pub fn backend<M: DeviceMemory>(&self) -> Result<MemoryRef<'_, M>> {
        self.downcast().inspect(|_| self.0.lent.store(true, Relaxed))
    }

    pub(crate) fn downcast<M: DeviceMemory>(&self) -> Result<MemoryRef<'_, M>> {
        let Region { allocation, range, .. } = &*self.0;
        let memory = match &allocation.block {
            Block::Backend(block) => block.downcast(),
            Block::Nothing => {
                bail!(InvalidInput, "the tensor is empty, so it has no memory on {}", self.memory())
            }
            _ => None,
        };
        let memory = memory.ok_or_else(|| {
            let (device, wanted) = (self.memory(), std::any::type_name::<M>());
            err!(WrongDevice, "the tensor is on {device}, whose memory is not a `{wanted}`")
        })?;
        Ok(MemoryRef { memory, offset: range.start, byte_len: range.len() })
    }

    /// Lends the bytes to work on `stream`.
    pub fn cuda<T>(&self, stream: &Arc<CudaStream>) -> Result<CudaRef<'_, T>> {
        CudaRef::new(self.span_for(stream)?, self.len(), stream)
    }

    pub(crate) fn span_for(&self, stream: &CudaStream) -> Result<Span<'_>> {
        let gpu = stream.context().ordinal();
        match self.place() {
            Place::Cuda(span) if self.memory().index() == gpu => Ok(span),
            _ => Err(self.not_on(gpu)),
        }
    }

    fn not_on(&self, gpu: usize) -> Error {
        err!(
            WrongDevice,
            "the tensor is on {}, and the stream on cuda:{gpu}; call `to_device(\"cuda:{gpu}\")` first",
            self.memory()
        )
    }
}

impl Region {
    fn new(allocation: Arc<Allocation>, range: Range<usize>, users: Users) -> Self {
        let (lent, bools, parts) = Default::default();
        Self { allocation, range, users, borrowed: false, writable: true, lent, bools, parts }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if let Block::Cuda(block) = &self.allocation.block {
            block.outlast(std::mem::take(&mut self.users));
        }
        let Range { start, end } = self.range;
        if start < end && !*self.lent.get_mut() && self.parts.is_empty() {
            holes::vacate(&self.allocation, start..end.next_multiple_of(ALIGNMENT));
        }
    }
}
