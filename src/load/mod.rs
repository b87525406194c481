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
mod options;
mod patterns;
mod plan;
mod rename;
mod report;
mod selection;
mod source;
mod ties;
mod values;

pub use checkpoint::Checkpoint;
pub(crate) use deferred::read_deferred;
pub(crate) use grow::Resize;
pub(crate) use listing::Listing;
use mismatch::Mismatch;
pub use options::Load;
pub(crate) use options::Origin;
use plan::Plan;
pub use report::LoadReport;
use selection::Selection;
pub use source::Source;

use crate::catalog::read::{download, map_or_read, read_all};
use crate::engine;
use crate::error::Result;
use crate::tree::{self, DeviceResident, Inventory, Patch};

/// From this many leaves on, it pays for a thread to read the header while the tree is listed.
const MANY: usize = 2048;

impl Load {
    /// Other threads may use the tree's `Shared` nodes until the commit. If one of them changes
    /// what the plan rests on, the load starts again, and this time keeps them out.
    pub(crate) fn fill(&self, tree: &mut (impl DeviceResident + ?Sized)) -> Result<LoadReport> {
        if let Some(resize) = self.resize {
            return grow::fill(self, resize, tree);
        }
        let first = tree::hold(tree)?;
        let is_large = first.leaves >= MANY;
        // In place, they would find the leaves empty. And packed leaves are written in place.
        let has_packed = || tree::find_leaf(tree, |leaf| leaf.is_packed().then_some(())).is_some();
        let mut hold = (self.in_place || !first.has_nodes() || has_packed()).then_some(first);
        let list = || Inventory::take(tree, |_, _| Ok(()));
        let (catalog, inventory) = engine::join(is_large, || self.open(), list);
        let (catalog, mut inventory) = (catalog?, inventory?);
        loop {
            let outline = hold.is_none().then(|| inventory.outline());
            let writes_packed = inventory.leaves.iter().any(|leaf| leaf.tensor.is_packed());
            let mut mismatch = Mismatch::default();
            let expanded = expansion::Expanded::for_leaves(self, &catalog, &inventory.leaves);
            let selection = Selection::new(self, &catalog, expanded, &mut mismatch)?;
            let Plan { jobs, ids, must_agree, deferred, values, mut report } =
                Plan::new(self, &catalog, &selection, mismatch, tree, inventory)?;
            let all = jobs.iter().chain(deferred.iter().map(|(_, job)| job));
            let all = all.chain(must_agree.iter().map(|[_, second]| second));
            let observer = &download(&catalog, all, (&self.observer, report.bytes))?;
            ties::compare(&catalog, &must_agree)?;
            let mut patch = match self.mapped.filter(|_| !self.in_place && !writes_packed) {
                Some(promise) => {
                    let (tensors, unmapped) = map_or_read(promise, &catalog, &jobs, observer)?;
                    report.unmapped = unmapped;
                    Patch::new(ids, tensors)
                }
                None => {
                    report.unmapped.extend((0..jobs.len()).take_while(|_| self.mapped.is_some()));
                    match self.in_place {
                        true => in_place::read(tree, &catalog, (&jobs, &ids), observer)?,
                        false => Patch::new(ids, read_all(&catalog, &jobs, observer)?),
                    }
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
