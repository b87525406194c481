//! Walks that change.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::gate::Gate;
use super::growth::{Growth, Site};
use super::value::Persistent;
use super::walk::{Cursor, Walk};
use super::{DeviceResident, Flow, LeafMut, ValueMut, VisitorMut};
use crate::error::Result;
use crate::path::joined;
use crate::tensor::{AnyTensor, Gradient};
use crate::value::Plain;

/// Takes a node's children in [`DeviceResident::walk_mut`]. It mirrors [`Walker`](crate::Walker).
pub struct WalkerMut<'a> {
    cursor: Cursor,
    visitor: &'a mut dyn VisitorMut,
    /// Set while a deep clone replaces each `Shared` node with a copy. It identifies that clone.
    pub(super) cloning: Option<Arc<()>>,
    /// Set while a load commits, to the settings of its checkpoint.
    pub(super) loaded_settings: Option<&'a BTreeMap<String, Plain>>,
    /// Set while containers take their structure from a checkpoint.
    pub(super) growth: Option<&'a mut Growth>,
}

impl<'a> WalkerMut<'a> {
    /// Walks a field, and adds its name to the path.
    #[inline(always)]
    pub fn field(&mut self, name: &str, child: &mut (impl DeviceResident + ?Sized)) -> Result<()> {
        self.node(name, |walker| child.walk_mut(walker))
    }

    /// Walks an element, and adds its index to the path.
    #[inline]
    pub fn index(
        &mut self,
        index: usize,
        child: &mut (impl DeviceResident + ?Sized),
    ) -> Result<()> {
        self.node(index, |walker| child.walk_mut(walker))
    }

    /// Walks a map's entry, and adds its key to the path.
    pub fn key(
        &mut self,
        key: impl fmt::Display,
        child: &mut (impl DeviceResident + ?Sized),
    ) -> Result<()> {
        self.node(&key as &dyn fmt::Display, |walker| child.walk_mut(walker))
    }

    /// Offers a field that is no tensor, to be saved and loaded with them.
    pub fn persistent(
        &mut self,
        name: &str,
        value: &mut (impl Serialize + DeserializeOwned),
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
        self.unsplit_node(walk)
    }

    pub(super) fn new(visitor: &'a mut dyn VisitorMut) -> Self {
        Self {
            cursor: Cursor::default(),
            visitor,
            cloning: None,
            loaded_settings: None,
            growth: None,
        }
    }

    /// What a container of type `C` at this place has to add or remove, if that is this walk's job.
    #[inline]
    pub(crate) fn site<C: ?Sized>(&mut self) -> Option<Site<'_>> {
        let growth = self.growth.as_deref_mut()?;
        let Cursor { path, scope, .. } = &self.cursor;
        let is_loaded = !(scope.transient || self.cursor.is_in_part());
        is_loaded.then(|| Site {
            growth,
            path: path.as_str(),
            container: std::any::type_name::<C>(),
        })
    }

    #[inline]
    pub(super) fn leaf<'b>(
        &mut self,
        value: &'b mut AnyTensor,
        training: Option<(&'b mut dyn Gradient, &'b mut bool)>,
    ) -> Result<()> {
        if self.cursor.is_left_out() {
            return Ok(());
        }
        let Cursor { path, scope, .. } = &self.cursor;
        self.visitor.visit(path, LeafMut { value, training, scope: *scope })
    }

    pub(crate) fn value(&mut self, field: &mut dyn Persistent) -> Result<()> {
        if self.cursor.is_left_out() {
            return Ok(());
        }
        self.visitor.visit_value(&self.cursor.path, ValueMut(field))
    }

    /// Lets a load bring the settings that a state dict has recorded up to date.
    pub(crate) fn recorded_settings(&self, settings: &mut BTreeMap<String, Plain>) {
        let Some(loaded) = self.loaded_settings else { return };
        for (key, setting) in settings {
            if let Some(new) = loaded.get(&*joined(self.cursor.path.as_str(), key)) {
                setting.clone_from(new);
            }
        }
    }

    /// Walks a tensor that is handed over under several names.
    pub(crate) fn tied_field(&mut self, name: &str, tensor: &mut AnyTensor) -> Result<()> {
        let id = std::ptr::from_ref(tensor).addr();
        self.node(name, |walker| walker.once(id, None, |walker| tensor.walk_mut(walker)))
    }

    /// Walks a node that is one with every other of the same `id`, an address.
    pub(super) fn once(
        &mut self,
        id: usize,
        gate: Option<&Arc<Gate>>,
        walk: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        if let Some(first) = self.cursor.met.get(&id) {
            return self.visitor.visit_tie(&self.cursor.path, &first.path);
        }
        self.cursor.meet(id, gate);
        self.scoped(|scope| scope.tied = true, walk)
    }
}

impl Walk for WalkerMut<'_> {
    #[inline]
    fn cursor(&mut self) -> &mut Cursor {
        &mut self.cursor
    }

    #[inline]
    fn enter(&mut self) -> Result<Flow> {
        self.visitor.enter(&self.cursor.path)
    }

    #[inline]
    fn leave(&mut self) -> Result<()> {
        self.visitor.leave(&self.cursor.path)
    }
}

impl fmt::Debug for WalkerMut<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WalkerMut").field("path", &self.cursor.path).finish_non_exhaustive()
    }
}
