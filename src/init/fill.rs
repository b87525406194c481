//! Running initialisers over a tree, as one batch.

use ndarray::{Dimension, IntoDimension};

use super::Init;
use super::random::Stream;
use super::sampler::Sampler;
use super::seed::Draw;
use crate::device::Device;
use crate::dtype::byte_len;
use crate::engine::{self, Observer, Piece, Request};
use crate::error::{Result, bail};
use crate::path::KeyPath;
use crate::tensor::{AnyTensor, Element, Tensor};
use crate::tree::{DeviceResident, Inventory, Item, Leaf, Patch, hold};

/// Fills each lazy leaf for which `choose` gives an [`Init`], on the device where it is.
///
/// Each call draws afresh. It is all or nothing, and values bound for a GPU pass through the host a
/// chunk at a time.
///
/// - `choose` is not asked about a leaf that has values, so this can finish a partial load. Nor is
///   it asked about one that is placed on `disk`, whose values are in its checkpoint.
/// - With `None`, the leaf stays lazy.
/// - A tie is filled once, by the first of its paths for which there is an answer.
/// - A leaf made by `default()` has no shape to fill, so an answer for one is an error.
pub fn fill(
    tree: &mut (impl DeviceResident + ?Sized),
    mut choose: impl FnMut(&KeyPath, Leaf<'_>) -> Option<Init>,
) -> Result<()> {
    refill(tree, |path, leaf| if leaf.is_lazy() { choose(path, leaf) } else { None })
}

/// Like [`fill`], but also asks about leaves that have values, and replaces them.
///
/// Gradients stay. Until all is done, the old values and the new both take memory.
pub fn refill(
    tree: &mut (impl DeviceResident + ?Sized),
    mut choose: impl FnMut(&KeyPath, Leaf<'_>) -> Option<Init>,
) -> Result<()> {
    let _hold = hold(tree)?;
    let leaves = Inventory::of_leaves(tree)?;
    let (mut ids, mut orders) = (Vec::new(), Vec::new());
    for leaf in leaves.iter().filter(|leaf| !leaf.tensor.is_offloaded()) {
        leaf.tensor.check_cloned().map_err(|error| error.at(leaf.path()))?;
        if let Some((path, init)) = first_answer(leaf, &mut choose) {
            orders.push(Order { init, path, like: &leaf.tensor, device: leaf.device_to_fill() });
            ids.push(leaf.id);
        }
    }
    let mut patch = Patch::new(ids, make(&orders)?);
    let has_packed = leaves.iter().any(|leaf| leaf.tensor.is_packed());
    drop(leaves);
    if has_packed {
        patch.write_packed(tree)?;
    }
    patch.apply(tree)
}

fn first_answer(
    leaf: &Item,
    mut choose: impl FnMut(&KeyPath, Leaf<'_>) -> Option<Init>,
) -> Option<(&str, Init)> {
    let mut paths = leaf.names.iter().map(|name| name.path.as_str());
    paths.find_map(|path| Some((path, choose(&KeyPath::new(path), leaf.as_leaf())?)))
}

impl Init {
    /// Makes one tensor on the ambient device, with the values that [`fill`] would now give a leaf
    /// at `path`. Like it, each call draws afresh.
    pub fn tensor<T: Element, D: Dimension>(
        self,
        path: &str,
        shape: impl IntoDimension<Dim = D>,
    ) -> Result<Tensor<T, D>> {
        let like = &Tensor::<T, D>::lazy(shape);
        make(&[Order { init: self, path, like, device: like.device() }])?.remove(0).try_into()
    }
}

/// One tensor to make.
struct Order<'a> {
    init: Init,
    path: &'a str,
    like: &'a AnyTensor,
    device: Device,
}

impl Order<'_> {
    /// Checks all that can be checked before any memory is taken.
    fn prepare(&self, draw: &Draw) -> Result<(Request, Sampler)> {
        let Self { init, path, like, device } = *self;
        if !like.has_shape() {
            bail!(Mismatch, "a tensor made by `default()` has no shape to fill; use `lazy(shape)`");
        }
        let (dtype, shape) = (like.dtype(), like.shape());
        let request = Request { device, len: byte_len(dtype, shape)?, in_order: false };
        engine::check_size(device, request.len)?;
        let stream = Stream::new(draw.key(device), path);
        Ok((request, Sampler::new(init.distribution(shape)?, dtype, stream)?))
    }
}

fn make(orders: &[Order<'_>]) -> Result<Vec<AnyTensor>> {
    let random = orders.iter().filter(|order| order.init.is_random());
    let draw = Draw::take(random.map(|order| order.device));
    sample(orders, &draw).inspect_err(|_| draw.undo())
}

fn sample(orders: &[Order<'_>], draw: &Draw) -> Result<Vec<AnyTensor>> {
    let prepare = |order: &Order<'_>| order.prepare(draw).map_err(|error| error.at(order.path));
    let (requests, samplers): (Vec<_>, Vec<_>) =
        orders.iter().map(prepare).collect::<Result<_>>()?;
    let buffers =
        engine::produce(&requests, &Observer::default(), &|pieces: &[Piece], out: &mut [u8]| {
            pieces.iter().try_for_each(|&Piece { item, offset, at, len }| {
                let written = samplers[item].write(offset, &mut out[at..][..len]);
                written.map_err(|error| error.at(orders[item].path))
            })
        })?;
    let tensors = orders.iter().zip(buffers).map(|(Order { like, device, .. }, buffer)| {
        AnyTensor::from_buffer(like.dtype(), like.shape(), *device, buffer)
    });
    Ok(tensors.collect())
}
