//! Keeping other threads out of a tree while it changes.

use std::sync::Arc;

use super::gate::{Access, Gate, Pass};
use super::visitor::Each;
use super::walker::Purpose;
use super::{DeviceResident, KeyPath, Leaf, VisitorMut, Walker, commit};
use crate::error::{Result, bail};

/// A reservation of every `Shared` node of a tree.
///
/// A move reads a tensor, copies it and swaps the copy in. Without this, another thread's write
/// between the first step and the last would be lost.
#[derive(Debug, Default)]
pub(crate) struct Hold {
    passes: Vec<Pass>,
    /// The node at which the last attempt met another thread.
    contended: Option<Arc<Gate>>,
    pub leaves: usize,
}

/// Reserves a tree, all of which must be changeable.
pub(crate) fn hold(tree: &(impl DeviceResident + ?Sized)) -> Result<Hold> {
    Hold::take(tree, true)
}

pub(super) fn accept_mut(
    tree: &mut (impl DeviceResident + ?Sized),
    visitor: &mut dyn VisitorMut,
) -> Result<()> {
    // Not strict, because the visitor may skip what is read-only.
    let _hold = Hold::take(tree, false)?;
    visitor.prepare(&tree)?;
    commit(tree, visitor)
}

impl Hold {
    /// It waits only while it holds nothing, so trees that share nodes in any order cannot deadlock.
    fn take(tree: &(impl DeviceResident + ?Sized), strict: bool) -> Result<Self> {
        let mut hold = Self::default();
        loop {
            let mut leaves = 0;
            let count = &mut Each(|_: &KeyPath, _: Leaf<'_>| {
                leaves += 1;
                Ok(())
            });
            let walked = Walker::run(tree, count, Purpose::Reserve { hold: &mut hold, strict });
            let Some(gate) = hold.contended.take() else {
                return walked.map(|()| Self { leaves, ..hold });
            };
            hold.passes.clear();
            hold.passes.push(gate.pass(Access::Reserve)?);
        }
    }

    pub(super) fn reserve(&mut self, gate: &Arc<Gate>) -> Result<()> {
        let Some(pass) = gate.try_pass(Access::Reserve)? else {
            self.contended = Some(gate.clone());
            bail!(InvalidTree, "another thread is using this node");
        };
        self.passes.push(pass);
        Ok(())
    }
}
