//! Every move has three steps: plan, transfer and commit. Only the last changes the tree, and it
//! only swaps.

use std::fmt;

use crate::device::Device;
use crate::engine::{self, Observer, SlabCensus};
use crate::error::{ErrorKind, Result};
use crate::memory::{self, Buffer};
use crate::path::KeyPath;
use crate::tree::{self, ByLeaf, DeviceResident, Leaf, LeafId, LeafMut, VisitorMut};

/// The most that an incremental move copies before it lets go of the originals.
const INCREMENT: u64 = 32 << 20;

/// Where a leaf is to go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Destination {
    Stay,
    /// A leaf that a load has left on `disk` stays there: a move would lose the way to its data.
    Device(Device),
    /// Takes such a leaf too, which is then lazy.
    OffDisk(Device),
    /// A lazy leaf is left in the checkpoint. A filled one stays.
    Disk,
}

impl Destination {
    /// `device`, unless the leaf is `keep_on_host`. Such a leaf follows a move to the CPU, and
    /// otherwise stays in the host memory that it has, such as `pinned`.
    #[inline]
    pub fn of(leaf: &Leaf<'_>, device: Device) -> Self {
        match leaf.is_kept_on_host() && !device.shares_memory_with(Device::CPU) {
            true => Self::host(leaf),
            false => Self::Device(device),
        }
    }

    /// For a `keep_on_host` leaf, which may have been made while a GPU was ambient.
    pub fn host(leaf: &Leaf<'_>) -> Self {
        if leaf.device().is_host() { Self::Stay } else { Self::Device(Device::CPU) }
    }

    #[inline]
    fn device(self) -> Option<Device> {
        match self {
            Self::Device(device) | Self::OffDisk(device) => Some(device),
            Self::Stay | Self::Disk => None,
        }
    }

    #[inline]
    fn changes(self, leaf: &Leaf<'_>) -> bool {
        match self {
            Self::Stay => false,
            Self::Device(_) if leaf.place_on_disk().is_some() => false,
            Self::Device(to) | Self::OffDisk(to) => {
                leaf.device() != to
                    || leaf.is_offloaded()
                    || leaf.grad().is_some_and(|grad| grad.device() != to)
            }
            Self::Disk => leaf.is_lazy() && !leaf.is_offloaded(),
        }
    }
}

/// Moves each leaf to where `route` says, all or nothing. `route` may be asked twice about a leaf.
pub(crate) fn relocate(
    tree: &mut (impl DeviceResident + ?Sized),
    mut route: impl FnMut(&KeyPath, &Leaf<'_>) -> Result<Destination>,
) -> Result<()> {
    let mut planned = Move::plan(tree, &mut route, Observer::default())?;
    // Training loops move trees to where they are already, so that costs one walk and no more.
    if planned.steps.items.is_empty() {
        return Ok(());
    }
    // Only a tree with ties can be reached by another thread, which may have changed it just now.
    let _hold = planned.has_ties.then(|| tree::hold(tree)).transpose()?;
    if planned.has_ties {
        planned = Move::plan(tree, route, Observer::default())?;
    }
    planned.transfer(u64::MAX)?;
    tree::commit(tree, &mut planned)
}

/// Whether a move fails if a device has no room for the copies that repack it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Repacking {
    Required,
    IfThereIsRoom,
}

/// [`relocate`] for a held tree. The same move copies the tensors that stay out of slabs that their
/// neighbours leave or have left, so that the tree ends up holding no more than their sizes.
pub(super) fn relocate_and_repack(
    tree: &mut (impl DeviceResident + ?Sized),
    route: impl Fn(&Leaf<'_>) -> Destination,
    repacking: Repacking,
) -> Result<()> {
    let mut census = SlabCensus::default();
    tree::plan(tree, |_, leaf| {
        let to = route(&leaf).device().unwrap_or(leaf.device());
        for tensor in [Some(&*leaf), leaf.grad()].into_iter().flatten() {
            if let Ok(buffer) = tensor.buffer() {
                census.count(buffer, tensor.to_copy(to).is_none());
            }
        }
        Ok(())
    })?;
    let mut planned = Move::default();
    tree::plan(tree, |_, leaf| {
        let destination = route(&leaf);
        let to = destination.device().unwrap_or(leaf.device());
        let buffers = [Some(&*leaf), leaf.grad()].map(|tensor| {
            if let Some(leaving) = tensor?.to_copy(to) {
                return Some(leaving.clone());
            }
            let staying = tensor?.buffer().ok().filter(|buffer| census.is_sparse(buffer))?;
            planned.repacks = true;
            Some(staying.clone())
        });
        if destination.changes(&leaf) {
            planned.add(leaf.id(), Step { to: destination.device(), buffers })
        } else if buffers.iter().any(Option::is_some) {
            planned.add(leaf.id(), Step { to: Some(to), buffers })
        } else {
            Ok(())
        }
    })?;
    let can_do_without = planned.repacks && repacking == Repacking::IfThereIsRoom;
    match planned.transfer(u64::MAX) {
        Ok(()) => tree::commit(tree, &mut planned),
        Err(error) if can_do_without && error.kind() == ErrorKind::OutOfMemory => {
            drop(planned);
            relocate(tree, |_, leaf| Ok(route(leaf)))
        }
        Err(error) => Err(error),
    }
}

/// One move of a held tree. As a visitor, it is the commit.
#[derive(Debug, Default)]
pub(super) struct Move {
    steps: ByLeaf<Step>,
    /// How many of the steps have their copies.
    transferred: usize,
    has_ties: bool,
    /// Some tensors are copied within their memory, to leave a slab.
    repacks: bool,
    observer: Observer,
    done: u64,
    total: u64,
    /// The memories that tensors leave.
    sources: Vec<Device>,
}

/// A leaf's change. It is kept small: on a tree of small tensors, the page faults for the plan
/// cost as much as copying the data.
struct Step {
    /// `None` is the disk.
    to: Option<Device>,
    /// The value's and the gradient's bytes that change memory: the originals, and then the copies.
    buffers: [Option<Buffer>; 2],
}

impl Step {
    fn copies(&self) -> impl Iterator<Item = (&Buffer, Device)> {
        self.buffers.iter().flatten().filter_map(|buffer| Some((buffer, self.to?)))
    }

    fn bytes(&self) -> u64 {
        self.buffers.iter().flatten().map(|buffer| buffer.len() as u64).sum()
    }
}

impl fmt::Debug for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes to {:?}", self.bytes(), self.to)
    }
}

impl Move {
    pub fn plan(
        tree: &(impl DeviceResident + ?Sized),
        mut route: impl FnMut(&KeyPath, &Leaf<'_>) -> Result<Destination>,
        observer: Observer,
    ) -> Result<Self> {
        let mut planned = Self::default();
        planned.observer = observer;
        planned.has_ties = tree::plan(tree, |path, leaf| {
            let to = match route(path, &leaf)? {
                destination if !destination.changes(&leaf) => return Ok(()),
                destination => destination.device(),
            };
            let buffers = [Some(&*leaf), leaf.grad()].map(|tensor| tensor?.to_copy(to?).cloned());
            planned.add(leaf.id(), Step { to, buffers })
        })?;
        Ok(planned)
    }

    fn add(&mut self, id: LeafId, step: Step) -> Result<()> {
        for (buffer, to) in step.copies() {
            engine::check_size(to, buffer.len())?;
            self.total += buffer.len() as u64;
            if !self.sources.contains(&buffer.memory()) {
                self.sources.push(buffer.memory());
            }
        }
        self.steps.push(id, step);
        Ok(())
    }

    /// Copies the next leaves in one batch: as many as fit in `budget` bytes, and at least one.
    pub fn transfer(&mut self, budget: u64) -> Result<()> {
        let waiting = &mut self.steps.items[self.transferred..];
        let mut bytes = 0;
        let fits = |step: &&Step| {
            let fits = bytes == 0 || bytes + step.bytes() <= budget;
            bytes += if fits { step.bytes() } else { 0 };
            fits
        };
        let count = waiting.iter().flatten().take_while(fits).count();
        let batch = &mut waiting[..count];
        let mut originals = Vec::with_capacity(count);
        originals.extend(batch.iter().flatten().flat_map(Step::copies));
        let copy = if self.repacks { engine::repack } else { engine::copy };
        let copies = copy(&originals, &self.observer.part(self.done, self.total))?;
        let places = batch.iter_mut().flatten().flat_map(|step| step.buffers.iter_mut().flatten());
        places.zip(copies).for_each(|(place, copy)| *place = copy);
        self.transferred += count;
        self.done += bytes;
        Ok(())
    }
}

impl VisitorMut for Move {
    /// Swaps a leaf's copies in. Unless `transfer` made them all, it makes the next few first.
    fn visit(&mut self, _: &KeyPath, mut leaf: LeafMut<'_>) -> Result<()> {
        let Some(index) = self.steps.find(leaf.as_leaf().id()) else { return Ok(()) };
        while index >= self.transferred {
            self.transfer(INCREMENT)?;
        }
        let Some(Step { to, buffers }) = self.steps.items[index].take() else { return Ok(()) };
        let (value, grad) = leaf.value_and_grad();
        let Some(to) = to else {
            value.0.offload();
            return Ok(());
        };
        for (tensor, copy) in [value].into_iter().chain(grad).zip(buffers) {
            let fits = |copy: &Buffer| tensor.buffer().is_ok_and(|old| old.len() == copy.len());
            if !copy.as_ref().map_or(tensor.to_copy(to).is_none(), fits) {
                return Err(tree::replaced_meanwhile());
            }
            tensor.0.arrive(to, copy);
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        self.steps.expect_all_taken()
    }
}

impl Drop for Move {
    fn drop(&mut self) {
        // The old tensors are gone by now, so their GPUs can give the memory back.
        self.sources.iter().copied().for_each(memory::registry::release_idle);
    }
}
