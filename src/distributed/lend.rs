//! Taking the bytes of leaves out of their tree for a while, so that they can be written in place.

use crate::error::Result;
use crate::memory::Buffer;
use crate::tensor::AnyTensor;
use crate::tree::{DeviceResident, LeafId, LeafMut, change_leaves};

#[derive(Clone, Copy)]
pub(super) enum Which {
    Values,
    Gradients,
}

impl Which {
    fn of<'a>(self, leaf: &'a mut LeafMut<'_>) -> Option<&'a mut AnyTensor> {
        let (value, grad) = leaf.value_and_grad();
        match self {
            Self::Values => Some(value.0),
            Self::Gradients => grad.map(|grad| grad.0),
        }
    }
}

/// Lends `work` a buffer for each of `ids`, whose tensors are filled. It has to leave them in their order.
/// `work` runs whatever happens, since other ranks wait for it.
pub(super) fn lend(
    tree: &mut impl DeviceResident,
    ids: &[LeafId],
    which: Which,
    work: impl FnOnce(Result<&mut Vec<Buffer>>) -> Result<()>,
) -> Result<()> {
    let mut slots = vec![None; ids.len()];
    let taken = change_leaves(tree, ids, |n, mut leaf| {
        slots[n] = which
            .of(&mut leaf)
            .and_then(|it| std::mem::replace(it, it.emptied()).into_buffer().ok());
    });
    let outcome = match taken {
        Ok(()) if slots.iter().all(Option::is_some) => {
            let mut buffers = slots.drain(..).flatten().collect();
            let outcome = work(Ok(&mut buffers));
            slots.extend(buffers.into_iter().map(Some));
            outcome
        }
        taken => work(taken.and(Err(crate::tree::replaced_meanwhile()))),
    };
    let restored = change_leaves(tree, ids, |n, mut leaf| {
        if let Some((tensor, buffer)) = which.of(&mut leaf).zip(slots[n].take()) {
            *tensor = tensor.with(tensor.device(), buffer);
        }
    });
    outcome.and(restored)
}
