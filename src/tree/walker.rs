//! Walks that read.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::gate::{Access, Gate};
use super::hold::Hold;
use super::inventory::Declarations;
use super::value::Persistent;
use super::visitor::Each;
use super::walk::{self, Cursor, Walk};
use super::{DeviceResident, Flow, Leaf, Value, Visitor};
use crate::error::{Quoted, Result, bail};
use crate::path::{KeyPath, joined};
use crate::tensor::AnyTensor;
use crate::value::{Nesting, Plain};

/// Takes a node's children in [`DeviceResident::walk`].
///
/// To flatten a child into its parent, call the child's `walk` with the same walker.
pub struct Walker<'a> {
    cursor: Cursor,
    visitor: &'a mut dyn Visitor,
    purpose: Purpose<'a>,
}

pub(super) enum Purpose<'a> {
    Visit,
    /// Like all that follow, it calls neither `enter` nor `leave`, which are half of a walk's time.
    Leaves,
    /// Passes over a node that this thread has locked, for callers that cannot fail.
    SkipLocked,
    /// Fails on all that would stop a change half way.
    Plan,
    /// Walks a tied node under each of its paths, except from inside itself.
    EveryPath(&'a mut Declarations),
    /// Takes hold of each `Shared` node. With `strict`, it also fails on what is read-only.
    Hold {
        hold: &'a mut Hold,
        strict: bool,
    },
}

impl<'a> Walker<'a> {
    /// Walks a field, and adds its name to the path.
    #[inline(always)]
    pub fn field(&mut self, name: &str, child: &(impl DeviceResident + ?Sized)) -> Result<()> {
        self.node(name, |walker| child.walk(walker))
    }

    /// Walks an element, and adds its index to the path.
    #[inline]
    pub fn index(&mut self, index: usize, child: &(impl DeviceResident + ?Sized)) -> Result<()> {
        self.node(index, |walker| child.walk(walker))
    }

    /// Walks a map's entry, and adds its key to the path.
    pub fn key(
        &mut self,
        key: impl fmt::Display,
        child: &(impl DeviceResident + ?Sized),
    ) -> Result<()> {
        self.node(&key as &dyn fmt::Display, |walker| child.walk(walker))
    }

    /// Offers a field that is no tensor, to be saved and loaded with them.
    pub fn persistent(
        &mut self,
        name: &str,
        value: &(impl Serialize + DeserializeOwned),
    ) -> Result<()> {
        self.node(name, |walker| walker.value(value))
    }

    /// What `walk` hands over is moved, but not saved or loaded.
    pub fn transient(&mut self, walk: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.scoped(|scope| scope.transient = true, walk)
    }

    /// What `walk` hands over stays on the host when the tree moves.
    pub fn keep_on_host(&mut self, walk: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.scoped(|scope| scope.keep_on_host = true, walk)
    }

    /// What `walk` hands over is placed on one device.
    pub fn unsplit(&mut self, walk: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.unsplit_node(|walker| {
            let Cursor { path, scope, .. } = &walker.cursor;
            if let Purpose::EveryPath(declarations) = &mut walker.purpose {
                declarations.ties.unsplit.extend(scope.unsplit.map(|n| (path.to_string(), n)));
            }
            walk(walker)
        })
    }

    /// Makes `alias` another name for the leaf or the subtree at `path`, as
    /// [`#[resident(tie(..))]`](macro@crate::DeviceResident) does. Both start at this node.
    ///
    /// Call it after handing over the children. [`WalkerMut`](crate::WalkerMut) needs no such call.
    #[inline]
    pub fn tie(&mut self, alias: &str, path: &str) {
        if let Purpose::EveryPath(declarations) = &mut self.purpose {
            let whole = |rest| joined(self.cursor.path.as_str(), rest).into_owned();
            declarations.ties.declared.push((whole(alias), whole(path)));
        }
    }

    /// Offers a setting, to be saved and then checked by loads.
    #[inline]
    pub(crate) fn setting(&mut self, name: &str, value: impl FnOnce() -> Plain) {
        if let Purpose::EveryPath(declarations) = &mut self.purpose
            && !(self.cursor.scope.transient || self.cursor.is_in_part())
        {
            // Flattened fields may have settings of one name. The second is stored as `name#2`.
            let path = joined(self.cursor.path.as_str(), name);
            let numbered = (2..).map(|n| format!("{path}#{n}"));
            let mut paths = std::iter::once(path.to_string()).chain(numbered);
            let free = paths.find(|path| !declarations.settings.contains_key(path));
            declarations.settings.extend(free.map(|path| (path, value())));
        }
    }

    /// Offers another tree's settings, to be saved with it. A load replaces them and checks none.
    pub(crate) fn recorded_settings(&mut self, settings: &BTreeMap<String, Plain>) {
        if let Purpose::EveryPath(declarations) = &mut self.purpose
            && !(self.cursor.scope.transient || self.cursor.is_in_part())
        {
            let whole = |key| joined(self.cursor.path.as_str(), key).into_owned();
            declarations.recorded.extend(settings.iter().map(|(key, it)| (whole(key), it.clone())));
        }
    }

    /// If `is_state`, what `walk` hands over is known to be no parameter.
    pub(crate) fn state(
        &mut self,
        is_state: bool,
        walk: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.scoped(|scope| scope.state = is_state, walk)
    }

    /// Offers metadata for a save. That of a subtree says nothing about the whole, and is left out.
    pub(crate) fn metadata(&mut self, metadata: &BTreeMap<String, String>) {
        if let Purpose::EveryPath(declarations) = &mut self.purpose
            && self.cursor.path.as_str().is_empty()
        {
            declarations.metadata.extend(metadata.clone());
        }
    }

    /// Offers the way in which Python nests the keys below this node.
    pub(crate) fn nesting(&mut self, nesting: &Nesting) {
        if let Purpose::EveryPath(declarations) = &mut self.purpose {
            declarations.nesting.graft(self.cursor.path.as_str(), nesting);
        }
    }

    /// Says that some of the tree's leaves are left out on purpose.
    pub(super) fn declare_part(&mut self) {
        if let Purpose::EveryPath(declarations) = &mut self.purpose {
            declarations.is_part = true;
        }
    }

    pub(super) fn run(
        tree: &(impl DeviceResident + ?Sized),
        visitor: &'a mut dyn Visitor,
        purpose: Purpose<'a>,
    ) -> Result<()> {
        tree.walk(&mut Self { cursor: Cursor::default(), visitor, purpose })
    }

    #[inline]
    pub(super) fn leaf(
        &mut self,
        value: &AnyTensor,
        grad: Option<&AnyTensor>,
        trainable: Option<bool>,
    ) -> Result<()> {
        if self.cursor.is_left_out() {
            return Ok(());
        }
        let Cursor { path, scope, .. } = &self.cursor;
        self.visitor.visit(path, Leaf { value, grad, trainable, scope: *scope })
    }

    pub(crate) fn value(&mut self, field: &dyn Persistent) -> Result<()> {
        if self.cursor.is_left_out() {
            return Ok(());
        }
        let Cursor { path, scope, .. } = &self.cursor;
        self.visitor.visit_value(path, Value { field, scope: *scope })
    }

    pub(super) fn read_only(&mut self, child: &(impl DeviceResident + ?Sized)) -> Result<()> {
        match self.purpose {
            Purpose::Plan | Purpose::Hold { strict: true, .. } => Err(walk::read_only()),
            _ => child.walk(self),
        }
    }

    /// Walks a tensor that is handed over under several names.
    pub(crate) fn tied_field(&mut self, name: &str, tensor: &AnyTensor) -> Result<()> {
        let id = std::ptr::from_ref(tensor).addr();
        self.node(name, |walker| walker.once(id, None, |walker| tensor.walk(walker)))
    }

    /// Runs `walk` with a `Shared` node's gate open for reading.
    pub(super) fn shared(
        &mut self,
        gate: &Arc<Gate>,
        walk: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.once(Arc::as_ptr(gate).addr(), Some(gate), |walker| {
            if let Purpose::Hold { hold, .. } = &mut walker.purpose {
                hold.add(gate)?;
            }
            match gate.pass(Access::Read) {
                Ok(_pass) => walker.scoped(|scope| scope.shared = true, walk),
                Err(_) if matches!(walker.purpose, Purpose::SkipLocked) => Ok(()),
                Err(error) => Err(error),
            }
        })
    }

    /// Walks a node that is one with every other of the same `id`, an address.
    fn once(
        &mut self,
        id: usize,
        gate: Option<&Arc<Gate>>,
        walk: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        if let Some(first) = self.cursor.met.get(&id) {
            if matches!(self.purpose, Purpose::Plan)
                && first.keep_on_host != self.cursor.scope.keep_on_host
            {
                let first = Quoted(first.path.as_str());
                bail!(InvalidTree, "it is tied to {first}, but only one of them is `keep_on_host`");
            }
            return self.visitor.visit_tie(&self.cursor.path, &first.path);
        }
        self.cursor.meet(id, gate);
        let result = self.scoped(|scope| scope.tied = true, walk);
        if matches!(self.purpose, Purpose::EveryPath(_)) {
            self.cursor.met.remove(&id);
        }
        result
    }
}

impl Walk for Walker<'_> {
    #[inline]
    fn cursor(&mut self) -> &mut Cursor {
        &mut self.cursor
    }

    #[inline]
    fn enter(&mut self) -> Result<Flow> {
        match self.purpose {
            Purpose::Visit => self.visitor.enter(&self.cursor.path),
            _ => Ok(Flow::Enter),
        }
    }

    #[inline]
    fn leave(&mut self) -> Result<()> {
        match self.purpose {
            Purpose::Visit => self.visitor.leave(&self.cursor.path),
            _ => Ok(()),
        }
    }
}

impl fmt::Debug for Walker<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Walker").field("path", &self.cursor.path).finish_non_exhaustive()
    }
}

/// Reads each leaf of a tree that is about to change, and fails if it could not be changed whole.
/// Says whether it met a node that may have other paths.
pub(crate) fn plan(
    tree: &(impl DeviceResident + ?Sized),
    each: impl FnMut(&KeyPath, Leaf<'_>) -> Result<()>,
) -> Result<bool> {
    let visitor = &mut Each(each);
    let mut walker = Walker { cursor: Cursor::default(), visitor, purpose: Purpose::Plan };
    tree.walk(&mut walker).map(|()| !walker.cursor.met.is_empty())
}

/// The first answer that `pick` gives. Nodes that this thread has locked are passed over.
pub(crate) fn find_leaf<T>(
    tree: &(impl DeviceResident + ?Sized),
    pick: impl Fn(Leaf<'_>) -> Option<T>,
) -> Option<T> {
    let mut found = None;
    let mut stop_at_first = Each(|_: &KeyPath, leaf: Leaf<'_>| {
        found = found.take().or_else(|| pick(leaf));
        found.as_ref().map_or(Ok(()), |_| bail!(Cancelled, ""))
    });
    let _ = Walker::run(tree, &mut stop_at_first, Purpose::SkipLocked);
    found
}
