//! Reads that a load leaves for later, because their leaves are placed on `disk`.

use std::sync::Arc;

use crate::catalog::Catalog;
use crate::catalog::read::{Job, Recipe, read_all};
use crate::device::Device;
use crate::dtype::DType;
use crate::engine::Observer;
use crate::error::Result;
use crate::tensor::{AnyTensor, DiskSource, OnDisk};
use crate::tree::{self, DeviceResident, Inventory, LeafId, Patch};

struct Deferred {
    catalog: Arc<Catalog>,
    reads: Vec<(String, Recipe)>,
}

impl DiskSource for Deferred {
    fn read(
        &self,
        items: &[(usize, DType)],
        device: Device,
        observer: &Observer,
    ) -> Result<Vec<AnyTensor>> {
        let job = |&(item, dtype): &(usize, DType)| {
            let (key, recipe) = &self.reads[item];
            Job { key, recipe, dtype, device }
        };
        read_all(&self.catalog, &items.iter().map(job).collect::<Vec<_>>(), observer)
    }
}

/// Adds to `patch` the leaf that stands for each job until it is read.
pub(super) fn defer(catalog: &Arc<Catalog>, jobs: &[(LeafId, Job<'_>)], patch: &mut Patch) {
    let reads = jobs.iter().map(|(_, job)| (job.key.into(), job.recipe.clone())).collect();
    let source = Arc::new(Deferred { catalog: catalog.clone(), reads });
    for (item, (id, job)) in jobs.iter().enumerate() {
        let place = OnDisk { source: source.clone(), item };
        patch.set(*id, AnyTensor::on_disk(job.dtype, job.recipe.shape(), job.device, place));
    }
}

/// Fills each leaf that is on `disk`, straight to `device`. It is all or nothing.
pub(crate) fn read_deferred(
    tree: &mut impl DeviceResident,
    device: Device,
    observer: &Observer,
) -> Result<()> {
    let _hold = tree::hold(tree)?;
    let leaves = Inventory::of_leaves(tree)?;
    let mut unread: Vec<_> =
        leaves.iter().filter_map(|leaf| Some((leaf, leaf.tensor.place_on_disk()?))).collect();
    let mut patch = Patch::default();
    // Several loads may have had a part in the tree. Each one's reads are a batch.
    while let Some(&(_, OnDisk { source, .. })) = unread.first() {
        let batch: Vec<_>;
        (batch, unread) = unread.iter().partition(|(_, it)| Arc::ptr_eq(&it.source, source));
        let items: Vec<_> = batch.iter().map(|(leaf, it)| (it.item, leaf.tensor.dtype())).collect();
        for ((leaf, _), tensor) in batch.iter().zip(source.read(&items, device, observer)?) {
            patch.set(leaf.id, tensor);
        }
    }
    patch.apply(tree)
}
