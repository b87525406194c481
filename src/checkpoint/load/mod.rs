//! Fitting a checkpoint to a tree.
//!
//! A load opens its `origin`, applies the options to get the `offers`, and matches those with the
//! tree in a `plan`. Only then does it read, and only when all is read does it change the tree.

mod deferred;
mod filters;
mod listing;
mod mismatch;
mod offers;
mod options;
mod origin;
mod patterns;
mod plan;
mod rename;
mod report;
mod source;
mod twins;
mod values;

pub(crate) use deferred::read_deferred;
pub(super) use listing::Listing;
pub use options::Load;
pub(super) use origin::Opened;
pub use report::LoadReport;
pub use source::Source;

use mismatch::Mismatch;
use offers::Offers;
use plan::Plan;

use crate::error::Result;
use crate::memory;
use crate::tree::{self, DeviceResident, Inventory, Patch};

/// From this many leaves on, it pays for a thread to read the header while the tree is listed.
const MANY: usize = 2048;

impl Load {
    pub(crate) fn fill(&self, tree: &mut (impl DeviceResident + ?Sized)) -> Result<LoadReport> {
        let hold = tree::hold(tree)?;
        let list = || Inventory::take(tree, |_, _| Ok(()));
        let (opened, inventory) = memory::both(hold.leaves >= MANY, || self.origin.open(), list);
        let opened = opened?;
        let mut mismatch = Mismatch::default();
        let offers = Offers::new(self, &opened, &mut mismatch)?;

        let Plan { jobs, slots, twins, emptied, deferred, values, report } =
            Plan::new(self, &opened, &offers, mismatch, tree, inventory?)?;
        opened.check_filled(&jobs)?;
        twins::compare(&opened, &twins)?;

        if self.in_place {
            emptied.apply(tree)?;
        }
        let mut patch = Patch::new(slots, opened.read(&jobs, &self.observer)?);
        deferred.into_iter().for_each(|(slot, tensor)| patch.set(slot, tensor));
        patch.apply_loaded(tree, &offers.settings, |path, mut field| {
            values.get(path.as_str()).map_or(Ok(()), |value| field.set(value))
        })?;
        Ok(report)
    }
}
