//! Copies of packed tensors, for whoever keeps them while their tree may be written.
//!
//! Any other tensor moves away from its sharers at the next write. A packed one has to stay.

use std::iter;

use super::visitor::Each;
use super::{DeviceResident, Item, LeafMut, commit};
use crate::device::Device;
use crate::engine::Observer;
use crate::error::{ErrorKind, Result};
use crate::path::KeyPath;
use crate::tensor::AnyTensor;

/// How long a list of leaves is kept.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Lifetime {
    /// While the tree is borrowed, so that only its `Shared` nodes can be written.
    Borrow,
    /// Longer, and each tensor has to be on its leaf's device.
    OwnedInPlace,
    /// Longer, and the CPU will do if a device has no room.
    OwnedAnywhere,
}

/// Copies the packed tensors that could be written during that `lifetime`, in one batch.
pub(super) fn detach(leaves: &mut [Item], lifetime: Lifetime) -> Result<()> {
    let at_risk = leaves.iter_mut().filter(|leaf| lifetime != Lifetime::Borrow || leaf.is_shared());
    let tensors = at_risk.flat_map(|it| iter::once(&mut it.tensor).chain(it.grad.as_deref_mut()));
    let packed: Vec<_> = tensors.filter(|tensor| tensor.is_packed()).collect();
    if packed.is_empty() {
        return Ok(());
    }
    let copy = |to: fn(&AnyTensor) -> Device| {
        let moves: Vec<_> = packed.iter().map(|tensor| (&**tensor, to(tensor))).collect();
        AnyTensor::relocate(&moves, &Observer::default())
    };
    let copies = match copy(AnyTensor::device) {
        Err(error)
            if lifetime == Lifetime::OwnedAnywhere && error.kind() == ErrorKind::OutOfMemory =>
        {
            copy(|_| Device::CPU)
        }
        copies => copies,
    }?;
    packed.into_iter().zip(copies).for_each(|(tensor, copy)| *tensor = copy);
    Ok(())
}

/// Copies what a [`clone_to_move`](super::clone_to_move) still shares with a packed tree.
pub(crate) fn detach_unmoved(copy: &mut impl DeviceResident) -> Result<()> {
    let visit = |_: &KeyPath, mut leaf: LeafMut<'_>| {
        let (value, grad) = leaf.value_and_grad();
        iter::once(value).chain(grad).filter(|tensor| tensor.is_packed()).try_for_each(|tensor| {
            *tensor.0 = tensor.0.clone();
            tensor.check_cloned()
        })
    };
    commit(copy, &mut Each(visit))
}
