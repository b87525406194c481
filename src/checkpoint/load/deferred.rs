//! Reads that a load left for later, because their leaves are placed on `disk`.
//!
//! Each such leaf carries its own note of where its data is. So any part of a model can be streamed,
//! in any order, and always gets its own weights.

use std::sync::Arc;

use super::origin::Opened;
use crate::checkpoint::read::{Job, Recipe};
use crate::device::Device;
use crate::error::Result;
use crate::memory::Observer;
use crate::tensor::AnyTensor;
use crate::tree::{self, DeviceResident, Inventory, Patch};

struct Deferred {
    opened: Opened,
    key: String,
    recipe: Recipe<'static>,
}

/// The leaf that stands for `job` until it is read.
pub(super) fn defer(opened: &Opened, job: &Job<'_>) -> AnyTensor {
    let note =
        Deferred { opened: opened.clone(), key: job.key.into(), recipe: job.recipe.detached() };
    AnyTensor::deferred(job.dtype, job.recipe.shape(), job.device, Box::new(note))
}

/// Fills each leaf that is on `disk`, straight to `device`. It is all or nothing.
pub(crate) fn read_deferred(
    tree: &mut impl DeviceResident,
    device: Device,
    observer: &Observer,
) -> Result<()> {
    let _hold = tree::hold(tree)?;
    let leaves = Inventory::of_leaves(tree)?;
    let mut notes: Vec<_> = (leaves.iter())
        .filter_map(|item| Some((item, item.tensor.deferred_read()?.downcast_ref::<Deferred>()?)))
        .collect();
    let mut patch = Patch::default();
    // Several loads may have had a part in the tree. Each one's reads are a batch.
    while let Some(&(_, Deferred { opened, .. })) = notes.first() {
        let batch;
        (batch, notes) = notes
            .into_iter()
            .partition::<Vec<_>, _>(|(_, note)| Arc::ptr_eq(&note.opened.catalog, &opened.catalog));
        let jobs: Vec<_> = (batch.iter())
            .map(|(item, Deferred { key, recipe, .. })| Job {
                key,
                recipe,
                dtype: item.tensor.dtype(),
                device,
            })
            .collect();
        opened.check_filled(&jobs)?;
        for ((item, _), tensor) in batch.iter().zip(opened.read(&jobs, observer)?) {
            patch.set(item.slot, tensor);
        }
    }
    patch.apply(tree)
}
