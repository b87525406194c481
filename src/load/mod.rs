//! Fitting a checkpoint to a tree.
//!
//! A load opens a catalog, applies the options to get the [`Selection`], and matches those with the
//! tree in a [`Plan`]. Only then does it read, and only when all is read does it change the tree.

mod checkpoint;
mod compute;
mod deferred;
mod expansion;
mod filters;
mod grow;
mod in_place;
mod listing;
mod mismatch;
mod open;
mod options;
mod patterns;
mod plan;
mod rename;
mod report;
mod selection;
mod sharding;
mod source;
mod ties;
mod values;

pub use checkpoint::Checkpoint;
pub(crate) use deferred::read_deferred;
pub(crate) use grow::Resize;
pub(crate) use listing::Listing;
use mismatch::Mismatch;
pub use open::OpenOptions;
pub use options::Load;
pub(crate) use options::Origin;
use plan::Plan;
pub use report::LoadReport;
use selection::Selection;
pub use sharding::Sharding;
pub use source::Source;

use crate::catalog::Catalog;
use crate::catalog::read::{Job, download, map_or_read, read_all};
use crate::engine;
use crate::error::Result;
use crate::tensor::AnyTensor;
use crate::tree::{self, DeviceResident, Inventory, Patch};

/// Reads a load's jobs in its place, once. It is told which keys are one rank's own parts.
pub(crate) type Reader<'a> =
    &'a mut dyn FnMut(&Catalog, &[Job<'_>], &dyn Fn(&str) -> bool) -> Result<Vec<AnyTensor>>;

impl Load {
    pub(crate) fn fill(&self, tree: &mut (impl DeviceResident + ?Sized)) -> Result<LoadReport> {
        self.fill_with(tree, None)
    }

    pub(crate) fn fill_with(
        &self,
        tree: &mut (impl DeviceResident + ?Sized),
        reader: Option<Reader<'_>>,
    ) -> Result<LoadReport> {
        self.observer.watch(|| match self.resize {
            Some(resize) => grow::fill(self, resize, tree, reader),
            None => self.fill_leaves(tree, reader),
        })
    }

    /// Other threads may use the tree's `Shared` nodes until the commit. If one of them changes
    /// what the plan rests on, the load starts again, and this time keeps them out.
    fn fill_leaves(
        &self,
        tree: &mut (impl DeviceResident + ?Sized),
        mut reader: Option<Reader<'_>>,
    ) -> Result<LoadReport> {
        let first = tree::hold(tree)?;
        let leaves = first.leaves;
        // In place, they would find the leaves empty. And packed leaves are written in place.
        let has_packed = || tree::find_leaf(tree, |leaf| leaf.is_packed().then_some(())).is_some();
        let mut hold = (self.in_place || reader.is_some() || !first.has_nodes() || has_packed())
            .then_some(first);
        let list = || Inventory::take(tree, |_, _| Ok(()));
        let (catalog, inventory) = engine::join(leaves, || self.open(), list);
        let (catalog, mut inventory) = (catalog?, inventory?);
        loop {
            let outline = hold.is_none().then(|| inventory.outline());
            let writes_packed = inventory.leaves.iter().any(|leaf| leaf.tensor.is_packed());
            let mut mismatch = Mismatch::default();
            let expanded = expansion::Expanded::for_leaves(self, &catalog, &inventory.leaves);
            let mut selection = Selection::new(self, &catalog, expanded, &mut mismatch)?;
            selection.shard(self, &inventory.leaves)?;
            let Plan { jobs, ids, must_agree, deferred, values, mut report } =
                Plan::new(self, &catalog, &selection, mismatch, tree, inventory)?;
            let mut patch = if let Some(read) = &mut reader {
                ties::compare(&catalog, &must_agree)?;
                Patch::new(ids, read(&catalog, &jobs, &|key| selection.is_part(key))?)
            } else {
                let others =
                    deferred.iter().map(|(_, job)| job).chain(must_agree.iter().map(|[_, it]| it));
                let observer =
                    &download(&catalog, jobs.iter().chain(others), (&self.observer, report.bytes))?;
                ties::compare(&catalog, &must_agree)?;
                if self.mapped.is_some() {
                    report.unmapped = (0..jobs.len()).collect();
                }
                match self.mapped.filter(|_| !writes_packed) {
                    _ if self.in_place => in_place::read(tree, &catalog, (&jobs, &ids), observer)?,
                    Some(promise) => {
                        let tensors;
                        (tensors, report.unmapped) =
                            map_or_read(promise, &catalog, &jobs, observer)?;
                        Patch::new(ids, tensors)
                    }
                    None => Patch::new(ids, read_all(&catalog, &jobs, observer)?),
                }
            };
            deferred::defer(&catalog, &deferred, &mut patch);

            if let Some(outline) = outline {
                hold = Some(tree::hold(tree)?);
                inventory = Inventory::take(tree, |_, _| Ok(()))?;
                let mut unfit = Mismatch::default();
                values::check_types(tree, &values, &mut unfit)?;
                if inventory.outline() != outline || !unfit.is_empty() {
                    continue;
                }
            }
            if writes_packed {
                patch.write_packed(tree)?;
            }
            patch.apply_loaded(tree, &selection.settings, |path, mut field| {
                values.get(path.as_str()).map_or(Ok(()), |value| field.set(value))
            })?;
            // Before `inventory` frees the old weights.
            drop(hold);
            return Ok(report);
        }
    }
}
