//! Parameters side by side in buffers whose addresses never change.

use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};

use indexmap::IndexMap;

use crate::device::Device;
use crate::dtype::DType;
use crate::engine;
use crate::error::{Quoted, Result, bail, err};
use crate::memory::Buffer;
use crate::tensor::{AnyTensor, Role};
use crate::tree::{self, DeviceResident, Inventory, Item, LeafId, TensorMut, change_leaves};

/// The trainable parameters of one device and dtype in a [packed](DeviceResident::pack) tree, and their
/// gradients: two tensors of one axis.
///
/// Each parameter starts at a multiple of 256 bytes. The elements in between start as zeros, and
/// belong to no parameter.
#[derive(Debug)]
pub struct Flat<'a> {
    tensors: &'a mut [AnyTensor; 2],
    offsets: &'a [(String, Range<usize>)],
}

impl<'a> Flat<'a> {
    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.tensors[0].dtype()
    }

    /// Where it is.
    pub fn device(&self) -> Device {
        self.tensors[0].device()
    }

    /// The path of each parameter, and its elements in both tensors. A tie is listed once.
    pub fn offsets(&self) -> impl ExactSizeIterator<Item = (&'a str, Range<usize>)> + use<'a> {
        self.offsets.iter().map(|(path, range)| (&**path, range.clone()))
    }

    /// The values and the gradients, both for writing.
    pub fn values_and_grads(&mut self) -> (TensorMut<'_>, TensorMut<'_>) {
        let [values, grads] = self.tensors;
        (TensorMut(values), TensorMut(grads))
    }
}

/// The parameters of each memory and dtype, in the order in which they lie if they are packed.
fn groups(tree: &impl DeviceResident) -> Result<Vec<Vec<Item>>> {
    let mut groups = IndexMap::<_, Vec<_>>::new();
    for leaf in Inventory::of_leaves(tree)? {
        if leaf.as_leaf().role() == Role::Parameter {
            leaf.tensor.buffer().map_err(|error| error.at(leaf.path()))?;
            groups
                .entry((leaf.tensor.device().memory(), leaf.tensor.dtype()))
                .or_default()
                .push(leaf);
        }
    }
    let place = |leaf: &Item| leaf.tensor.buffer().ok().map(|it| (it.position(), it.len()));
    for group in groups.values_mut().filter(|group| group.iter().all(|it| it.tensor.is_packed())) {
        group.sort_by_key(place);
    }
    Ok(groups.into_values().collect())
}

/// Whether the values lie side by side in one packed buffer, and the gradients in another.
fn is_packed(group: &[Item]) -> bool {
    let are_neighbours = |tensor: fn(&Item) -> Option<&AnyTensor>| {
        let buffers: Option<Vec<_>> =
            group.iter().map(|leaf| tensor(leaf)?.buffer().ok()).collect();
        buffers.is_some_and(|all| {
            all[0].is_packed() && all.array_windows().all(|[a, b]| a.is_followed_by(b))
        })
    };
    are_neighbours(|leaf| Some(&leaf.tensor)) && are_neighbours(gradient)
}

/// Replacing a parameter's value leaves its gradient, which may then fit nothing.
fn gradient(leaf: &Item) -> Option<&AnyTensor> {
    leaf.grad.as_deref().filter(|grad| grad.is_like(&leaf.tensor))
}

pub(crate) fn pack(tree: &mut impl DeviceResident) -> Result<()> {
    let _hold = tree::hold(tree)?;
    let (mut ids, mut packed) = (Vec::new(), Vec::new());
    for mut group in groups(tree)?.into_iter().filter(|group| !is_packed(group)) {
        group.sort_by_key(|leaf| !leaf.as_leaf().is_trainable());
        let pack = |tensor: fn(&Item) -> Option<&AnyTensor>| {
            let item = |leaf| {
                let source = tensor(leaf).map(AnyTensor::buffer).transpose();
                Ok((Item::as_leaf(leaf).byte_len(), source.map_err(|it| it.at(leaf.path()))?))
            };
            let items = group.iter().map(item).collect::<Result<Vec<_>>>()?;
            engine::pack(group[0].tensor.device(), &items).map_err(|it| it.context("cannot pack"))
        };
        let (values, grads) = (pack(|leaf| Some(&leaf.tensor))?, pack(gradient)?);
        ids.extend(group.iter().map(|leaf| leaf.id));
        packed.extend(values.into_iter().zip(grads).map(|(value, grad)| Some([value, grad])));
    }
    put_in(tree, &ids, packed)
}

/// Gives each leaf the bytes of its value and of its gradient.
fn put_in(
    tree: &mut impl DeviceResident,
    ids: &[LeafId],
    mut buffers: Vec<Option<[Buffer; 2]>>,
) -> Result<()> {
    change_leaves(tree, ids, |n, mut leaf| {
        let fits = |[value, _]: &mut [Buffer; 2]| {
            let form = (leaf.byte_len(), leaf.device().memory());
            leaf.has_shape() && form == (value.len(), value.memory())
        };
        if let Some(both) = buffers[n].take_if(fits) {
            let [value, grad] = both.map(|buffer| leaf.with(leaf.device(), buffer));
            *leaf.value_and_grad().0.0 = value;
            leaf.put_grad(grad);
        }
    })?;
    buffers.iter().all(Option::is_none).then_some(()).ok_or_else(tree::replaced_meanwhile)
}

pub(crate) fn for_each_flat(
    tree: &mut impl DeviceResident,
    mut each: impl FnMut(Flat<'_>) -> Result<()>,
) -> Result<()> {
    let _hold = tree::hold(tree)?;
    let groups = groups(tree)?;
    if let Some(group) = groups.iter().find(|group| !is_packed(group)) {
        let (path, dtype) = (Quoted(group[0].path()), group[0].tensor.dtype());
        bail!(
            InvalidTree,
            "{path} and the {dtype} parameters beside it are not packed; call `pack`"
        );
    }
    let mut runs = Vec::new();
    for group in groups {
        runs.push(Vec::new());
        for leaf in group {
            match runs.last_mut() {
                Some(run) if leaf.as_leaf().is_trainable() => run.push(leaf),
                _ => runs.push(Vec::new()),
            }
        }
    }
    runs.into_iter().filter(|run| !run.is_empty()).try_for_each(|run| lend(tree, run, &mut each))
}

/// Calls `each` with a group's two buffers. The leaves give up their bytes meanwhile, since
/// a `Shared` node could still reach them.
fn lend(
    tree: &mut impl DeviceResident,
    group: Vec<Item>,
    each: impl FnOnce(Flat<'_>) -> Result<()>,
) -> Result<()> {
    let (dtype, device) = (group[0].tensor.dtype(), group[0].tensor.device());
    let (mut ids, mut offsets, mut parts) = (Vec::new(), Vec::new(), [Vec::new(), Vec::new()]);
    let first = group[0].tensor.buffer()?.position().1;
    for leaf in group {
        let start = dtype.block().elements_in(leaf.tensor.buffer()?.position().1 - first);
        offsets.push((leaf.path().to_owned(), start..start + leaf.tensor.len()));
        ids.push(leaf.id);
        for (tensor, parts) in
            [leaf.tensor].into_iter().chain(leaf.grad.map(|it| *it)).zip(&mut parts)
        {
            parts.push(tensor.into_buffer()?);
        }
    }
    let emptied = change_leaves(tree, &ids, |_, mut leaf| {
        let (value, grad) = leaf.value_and_grad();
        [value].into_iter().chain(grad).for_each(|tensor| *tensor.0 = tensor.emptied());
    });

    let joined = parts.map(Buffer::join);
    let mut outcome = Ok(emptied);
    let [values, grads] = match joined {
        [Ok(values), Ok(grads)] => {
            let shape = [dtype.block().elements_in(values.len())];
            let mut tensors =
                [values, grads].map(|it| AnyTensor::from_buffer(dtype, &shape, device, it));
            if let Ok(Ok(())) = outcome {
                let flat = Flat { tensors: &mut tensors, offsets: &offsets };
                outcome = panic::catch_unwind(AssertUnwindSafe(|| each(flat)));
            }
            tensors.map(|tensor| tensor.into_buffer().map_or(Vec::new(), Buffer::into_parts))
        }
        unjoined => {
            outcome = Ok(Err(err!(InvalidTree, "a move of these parameters is under way")));
            unjoined.map(|joined| joined.map_or_else(|parts| parts, Buffer::into_parts))
        }
    };
    let restored =
        put_in(tree, &ids, values.into_iter().zip(grads).map(|it| Some(it.into())).collect());
    outcome.unwrap_or_else(|payload| panic::resume_unwind(payload)).and(restored)
}
