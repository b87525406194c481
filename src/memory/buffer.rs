//! One tensor's bytes.
#![allow(unsafe_code)]

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cudarc::driver::{CudaSlice, CudaStream};

use super::backend::{DeviceMemory, MemoryRef};
use super::cuda::{CudaMut, CudaRef, DeviceBlock, Span, Users};
use super::foreign::ForeignBlock;
use super::host::{HostBlock, NoPadding};
use super::ledger::Charge;
use super::{ALIGNMENT, Observer, copy};
use crate::device::{Device, DeviceType};
use crate::error::{Error, Result, bail, err};

/// Bytes on some device. A clone shares them until either side writes.
#[derive(Clone)]
pub(crate) struct Buffer(Arc<Region>);

/// A buffer's part of an allocation. The regions of one allocation never overlap, so whoever holds
/// the only handle on a region may write to it while its neighbours are in use.
struct Region {
    allocation: Arc<Allocation>,
    range: Range<usize>,
    users: Users,
    /// Another framework's memory may be for reading only.
    writable: bool,
    /// Safe code can put any byte in a backend's memory, so `bool`s are mended when they leave it.
    bools: AtomicBool,
}

/// One large tensor's memory, or a slab of small ones.
pub(super) struct Allocation {
    pub block: Block,
    pub charge: Charge,
}

pub(super) enum Block {
    Host(HostBlock),
    Cuda(DeviceBlock),
    Backend(ForeignBlock),
    /// No bytes, on a backend's device.
    Nothing,
}

/// Where a buffer's bytes are, for copying them.
pub(super) enum Place<'a> {
    Host(&'a [u8]),
    Cuda(Span<'a>),
    Backend(&'a ForeignBlock, usize),
}

impl Buffer {
    /// # Safety
    ///
    /// `range` is inside the allocation and overlaps no other buffer made from it.
    pub(super) unsafe fn new(allocation: Arc<Allocation>, range: Range<usize>) -> Self {
        Self::of(allocation, range, Users::default(), true)
    }

    fn sole(allocation: Allocation, range: Range<usize>, users: Users) -> Self {
        Self::of(Arc::new(allocation), range, users, true)
    }

    /// All `len` bytes of memory that is borrowed from another framework.
    #[cfg(feature = "dlpack")]
    pub(super) fn whole(allocation: Allocation, len: usize, users: Users, writable: bool) -> Self {
        Self::of(Arc::new(allocation), 0..len, users, writable)
    }

    fn of(allocation: Arc<Allocation>, range: Range<usize>, users: Users, writable: bool) -> Self {
        Self(Arc::new(Region { allocation, range, users, writable, bools: AtomicBool::new(false) }))
    }

    /// Says that the bytes are `bool`s. It is called before another thread can have the buffer.
    pub fn mark_as_bools(&self) {
        self.0.bools.store(true, Relaxed);
    }

    pub(super) fn holds_bools(&self) -> bool {
        self.0.bools.load(Relaxed)
    }

    /// The region, if it may be written in place.
    fn exclusive(&mut self) -> Option<&mut Region> {
        Arc::get_mut(&mut self.0).filter(|region| region.writable)
    }

    /// Adopts `elements` of a vector, on the CPU.
    pub fn from_vec<T: NoPadding>(vec: Vec<T>, elements: Range<usize>) -> Self {
        let block = HostBlock::from_vec(vec);
        let charge = Charge::adopted(Device::CPU, block.len());
        let range = elements.start * size_of::<T>()..elements.end * size_of::<T>();
        Self::sole(Allocation { block: Block::Host(block), charge }, range, Users::default())
    }

    /// Adopts a slice on its GPU.
    pub fn from_cuda<T>(slice: CudaSlice<T>) -> Result<Self> {
        let len = slice.num_bytes();
        let device = Device::checked(DeviceType::Cuda, slice.ordinal() as u128)?;
        let (block, users) = DeviceBlock::adopt(slice)?;
        let charge = Charge::adopted(device, len);
        Ok(Self::sole(Allocation { block: Block::Cuda(block), charge }, 0..len, users))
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
    pub(super) fn position(&self) -> (usize, usize) {
        (Arc::as_ptr(&self.0.allocation).addr(), self.0.range.start)
    }

    /// The slabs that hold some of these buffers, nothing else, and room that others have left.
    pub fn sparse_slabs<'a>(buffers: impl Iterator<Item = &'a Self>) -> HashSet<usize> {
        let distinct: HashMap<_, _> =
            buffers.map(|buffer| (buffer.position(), &*buffer.0)).collect();
        let mut slabs = HashMap::new();
        for ((slab, _), Region { allocation, range, .. }) in distinct {
            let (_, regions, bytes) = slabs.entry(slab).or_insert((allocation, 0, 0));
            *regions += 1;
            *bytes += range.len().next_multiple_of(ALIGNMENT) as u64;
        }
        slabs.retain(|_, (slab, regions, bytes)| {
            *regions == Arc::strong_count(slab) && *bytes < slab.charge.bytes()
        });
        slabs.into_keys().collect()
    }

    /// Identifies the allocation, as [`sparse_slabs`](Self::sparse_slabs) does.
    pub fn slab(&self) -> usize {
        self.position().0
    }

    pub(super) fn place(&self) -> Place<'_> {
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

    /// Gives this buffer bytes of its own, if a clone shares them.
    pub fn unshare(&mut self) -> Result<()> {
        if self.exclusive().is_none() {
            self.copy_out()?;
        }
        Ok(())
    }

    /// Takes the bytes of a buffer of the same length and memory. On CUDA, where user code may hold
    /// the address, they are copied in place unless a clone shares it.
    pub fn replace(&mut self, new: Self) -> Result<()> {
        let in_place = self.exclusive().is_some() && self.len() > 0;
        if in_place && let (Place::Cuda(from), Place::Cuda(to)) = (new.place(), self.place()) {
            return to.block.queue(|queue| {
                queue.follow([from, to].into_iter())?;
                queue.copy(from, new.len(), to.block, to.offset)
            });
        }
        *self = new;
        Ok(())
    }

    /// Moves the bytes to a new allocation in the same memory.
    fn copy_out(&mut self) -> Result<()> {
        let new = copy(&[(self, self.memory())], &Observer::default())?.remove(0);
        new.0.bools.store(self.holds_bools(), Relaxed);
        *self = new;
        Ok(())
    }

    /// The backend's allocation that the bytes are in, if it is an `M`.
    pub fn backend<M: DeviceMemory>(&self) -> Result<MemoryRef<'_, M>> {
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

    /// Like [`backend`](Self::backend), once a write there can disturb no other tensor.
    pub fn backend_mut<M: DeviceMemory>(&mut self) -> Result<MemoryRef<'_, M>> {
        self.backend::<M>()?;
        if let Place::Backend(block, _) = self.place()
            && block.is_written_whole()?
            && Arc::strong_count(&self.0.allocation) > 1
        {
            self.copy_out()?;
        }
        self.unshare()?;
        self.backend()
    }

    /// Lends the bytes to work on `stream`.
    pub fn cuda<T>(&self, stream: &Arc<CudaStream>) -> Result<CudaRef<'_, T>> {
        CudaRef::new(self.span_for(stream)?, self.len(), stream)
    }

    /// Lends the bytes to work on `stream` that may write to them.
    pub fn cuda_mut<T>(&mut self, stream: &Arc<CudaStream>) -> Result<CudaMut<'_, T>> {
        self.span_for(stream)?;
        self.unshare()?;
        CudaMut::new(self.span_for(stream)?, self.len(), stream)
    }

    fn span_for(&self, stream: &CudaStream) -> Result<Span<'_>> {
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

impl Drop for Region {
    fn drop(&mut self) {
        if let Block::Cuda(block) = &self.allocation.block {
            block.outlast(std::mem::take(&mut self.users));
        }
    }
}
