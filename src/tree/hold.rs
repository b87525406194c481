//! Keeping other threads out of a tree while it is changed or copied.

use std::sync::Arc;
use std::time::Duration;

use super::gate::{Access, Gate, Pass};
use super::visitor::Each;
use super::walker::Purpose;
use super::{DeviceResident, Leaf, VisitorMut, Walker, commit};
use crate::error::{Result, bail};
use crate::path::KeyPath;

/// Access to every `Shared` node of a tree at once.
///
/// A move reads a tensor, copies it and swaps the copy in. Without this, another thread's write
/// between the first step and the last would be lost. And a save would take some nodes from before
/// another thread's update and some from after it.
#[derive(Debug)]
pub(crate) struct Hold {
    access: Access,
    passes: Vec<Pass>,
    /// The node at which the last attempt met another thread.
    contended: Option<Arc<Gate>>,
    pub leaves: usize,
}

/// Reserves a tree, all of which must be changeable.
pub(crate) fn hold(tree: &(impl DeviceResident + ?Sized)) -> Result<Hold> {
    Hold::new(Access::Reserve).take(tree, true)
}

/// [`hold`], with `None` in place of waiting for another thread.
pub(crate) fn try_hold(tree: &(impl DeviceResident + ?Sized)) -> Result<Option<Hold>> {
    let mut hold = Hold::new(Access::Reserve);
    Ok(hold.attempt(tree, true)?.is_none().then_some(hold))
}

/// Keeps writers out of a tree. Other readers may go on.
pub(super) fn hold_still(tree: &(impl DeviceResident + ?Sized)) -> Result<Hold> {
    Hold::new(Access::Read).take(tree, false)
}

pub(super) fn accept_mut(
    tree: &mut (impl DeviceResident + ?Sized),
    visitor: &mut dyn VisitorMut,
) -> Result<()> {
    // Not strict, because the visitor may skip what is read-only.
    let _hold = Hold::new(Access::Reserve).take(tree, false)?;
    visitor.prepare(&tree)?;
    commit(tree, visitor)
}

impl Hold {
    fn new(access: Access) -> Self {
        Self { access, passes: Vec::new(), contended: None, leaves: 0 }
    }

    /// Whether the tree has a `Shared` node.
    pub fn has_nodes(&self) -> bool {
        !self.passes.is_empty()
    }

    /// It keeps the nodes that it has while it waits for a busy one, or several busy writers would
    /// never all be idle at once. That wait has a limit, which grows, and it then lets go of all. So
    /// trees that share nodes in any order cannot deadlock.
    fn take(mut self, tree: &(impl DeviceResident + ?Sized), strict: bool) -> Result<Self> {
        let mut patience = Duration::from_millis(1);
        while let Some(gate) = self.attempt(tree, strict)? {
            let pass = match gate.pass_within(self.access, patience)? {
                Some(pass) => pass,
                None => {
                    self.passes.clear();
                    patience = patience.saturating_mul(2);
                    gate.pass(self.access)?
                }
            };
            self.passes.push(pass);
        }
        Ok(self)
    }

    /// Takes every node, or stops at the first that another thread is using and returns its gate.
    fn attempt(
        &mut self,
        tree: &(impl DeviceResident + ?Sized),
        strict: bool,
    ) -> Result<Option<Arc<Gate>>> {
        let mut leaves = 0;
        let count = &mut Each(|_: &KeyPath, _: Leaf<'_>| {
            leaves += 1;
            Ok(())
        });
        let walked = Walker::run(tree, count, Purpose::Hold { hold: self, strict });
        self.leaves = leaves;
        self.contended.take().map_or(walked.map(|()| None), |gate| Ok(Some(gate)))
    }

    pub(super) fn add(&mut self, gate: &Arc<Gate>) -> Result<()> {
        let Some(pass) = gate.pass_within(self.access, Duration::ZERO)? else {
            self.contended = Some(gate.clone());
            bail!(InvalidTree, "another thread is using this node");
        };
        self.passes.push(pass);
        Ok(())
    }
}
