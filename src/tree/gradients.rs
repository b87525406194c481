//! Zeroing gradients where they lie.

use super::{DeviceResident, change_leaves, hold};
use crate::engine::{self, Observer, Request};
use crate::error::Result;
use crate::tensor::AnyTensor;

pub(super) fn zero(tree: &mut impl DeviceResident) -> Result<()> {
    let _hold = hold(tree)?;
    // Those on other devices are filled in one batch, and are out of the tree meanwhile.
    let (mut ids, mut buffers) = (Vec::new(), Vec::new());
    let walked = tree.for_each_leaf_mut(|_, mut leaf| {
        let id = leaf.as_leaf().id();
        let Some(grad) = leaf.value_and_grad().1.map(|grad| grad.0) else { return Ok(()) };
        match grad.take_exclusive() {
            Some(mut buffer) if buffer.memory().is_host() => {
                buffer.host_mut().into_iter().for_each(|bytes| bytes.fill(0));
                *grad = grad.with(grad.device(), buffer);
            }
            Some(buffer) => {
                ids.push(id);
                buffers.push(buffer);
            }
            // A clone keeps its values.
            None => *grad = AnyTensor::zeros_like(&[grad])?.remove(0),
        }
        Ok(())
    });
    if ids.is_empty() {
        return walked;
    }
    let requests =
        buffers.iter().map(|it| Request { device: it.memory(), len: it.len(), in_order: false });
    let requests: Vec<_> = requests.collect();
    let filled = engine::refill(&mut buffers, &requests, &Observer::default(), &engine::zeros);
    let mut buffers: Vec<_> = buffers.into_iter().map(Some).collect();
    let restored = change_leaves(tree, &ids, |n, mut leaf| {
        if let Some((grad, buffer)) = leaf.value_and_grad().1.zip(buffers[n].take()) {
            *grad.0 = grad.with(grad.device(), buffer);
        }
    });
    walked.and(filled).and(restored)
}
