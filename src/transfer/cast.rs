//! Giving the leaves of a live tree another float type.

use crate::catalog::Catalog;
use crate::catalog::read::{Job, read_all};
use crate::dtype::DType;
use crate::engine::Observer;
use crate::error::{Quoted, Result, bail};
use crate::tensor::AnyTensor;
use crate::tree::{self, DeviceResident, Inventory, Item, Patch, change_leaves};

/// Bytes of the tensors that are cast together, unless one is larger.
const BATCH: usize = 64 << 20;

pub(crate) fn cast(tree: &mut impl DeviceResident, dtype: DType) -> Result<()> {
    if !dtype.is_float() {
        bail!(InvalidInput, "only floats are cast, and {dtype} is not a float type");
    }
    let _hold = tree::hold(tree)?;
    let mut leaves = Inventory::of_leaves(tree)?;
    leaves.retain(|Item { tensor, .. }| {
        tensor.takes_any_dtype() || (tensor.dtype().is_float() && tensor.dtype() != dtype)
    });
    if let Some(typed) = leaves.iter().find(|leaf| !leaf.is_untyped()) {
        let (path, own) = (Quoted(typed.path()), typed.tensor.dtype());
        bail!(
            Mismatch,
            "{path} is {own} by its Rust type; make it an `AnyTensor`, or cast a `part`"
        );
    }

    let (lazy, filled): (Vec<_>, Vec<_>) =
        leaves.into_iter().partition(|leaf| leaf.tensor.is_lazy());
    let (mut batches, mut bytes) = (Vec::<Vec<Item>>::new(), 0);
    for leaf in filled {
        bytes += leaf.tensor.byte_len();
        match batches.last_mut().filter(|_| bytes <= BATCH) {
            Some(batch) => batch.push(leaf),
            None => {
                bytes = leaf.tensor.byte_len();
                batches.push(vec![leaf]);
            }
        }
    }
    // An overflow has to show before any weight has lost its precision. The first batch is its own trial.
    let may_overflow =
        |batch: &&Vec<Item>| batch.iter().any(|it| it.tensor.dtype().size() >= dtype.size());
    batches
        .iter()
        .skip(1)
        .filter(may_overflow)
        .try_for_each(|batch| cast_all(batch, dtype).map(drop))?;
    for batch in batches {
        Patch::new(batch.iter().map(|leaf| leaf.id).collect(), cast_all(&batch, dtype)?)
            .apply(tree)?;
    }
    let ids: Vec<_> = lazy.iter().map(|leaf| leaf.id).collect();
    change_leaves(tree, &ids, |_, mut leaf| leaf.value_and_grad().0.0.set_lazy_dtype(dtype))
}

fn cast_all(leaves: &[Item], dtype: DType) -> Result<Vec<AnyTensor>> {
    let mut catalog = Catalog::default();
    leaves.iter().for_each(|leaf| catalog.push_tensor(leaf.path().into(), &leaf.tensor));
    let jobs = catalog.entries.iter().zip(leaves).map(|(entry, leaf)| Job {
        key: &entry.key,
        recipe: &entry.recipe,
        dtype,
        device: leaf.tensor.device(),
    });
    read_all(&catalog, &jobs.collect::<Vec<_>>(), &Observer::default())
}
