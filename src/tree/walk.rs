//! What reading walks and changing walks have in common: the path, the scope and the ties.

use std::collections::{HashMap, HashSet};
use std::num::NonZero;
use std::sync::Arc;

use super::Flow;
use super::gate::Gate;
use crate::error::{Error, Result, err};
use crate::path::{KeyPath, Segment};

/// What the fields and types above a node say of it.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Scope {
    pub transient: bool,
    pub keep_on_host: bool,
    /// The number, in this walk, of the outermost `unsplit` node above.
    pub unsplit: Option<NonZero<u32>>,
    /// It is inside a node that may have other paths.
    pub tied: bool,
    /// It is inside a `Shared` node.
    pub shared: bool,
    /// It is known to be no parameter, though its tree may have no `Param` to tell it from.
    pub state: bool,
    /// It is an `AnyTensor`, whose dtype may change.
    pub untyped: bool,
}

#[derive(Debug, Default)]
pub(super) struct Cursor {
    pub path: KeyPath,
    pub scope: Scope,
    unsplit_nodes: u32,
    pub met: HashMap<usize, Meeting>,
    /// Each [`Part`](super::Part) around this place: the length of its path, and the paths in it.
    parts: Vec<(usize, Arc<HashSet<String>>)>,
}

/// The first meeting with a node that may have other paths.
#[derive(Debug)]
pub(super) struct Meeting {
    pub path: KeyPath,
    pub keep_on_host: bool,
    /// Keeps the address that identifies the node from being used again.
    _gate: Option<Arc<Gate>>,
}

impl Cursor {
    /// Names the current path in an error, unless a deeper one is named already.
    #[inline]
    pub fn locate<T>(&self, result: Result<T>) -> Result<T> {
        result.map_err(|error| error.at(self.path.as_str()))
    }

    /// Whether a [`Part`](super::Part) leaves out the leaf or the value here.
    #[inline]
    pub fn is_left_out(&self) -> bool {
        self.parts.iter().any(|(root, chosen)| {
            let rest = &self.path.as_str()[*root..];
            !chosen.contains(if *root == 0 { rest } else { rest.strip_prefix('.').unwrap_or(rest) })
        })
    }

    pub fn is_in_part(&self) -> bool {
        !self.parts.is_empty()
    }

    pub fn meet(&mut self, id: usize, gate: Option<&Arc<Gate>>) {
        let (path, keep_on_host) = (self.path.clone(), self.scope.keep_on_host);
        self.met.insert(id, Meeting { path, keep_on_host, _gate: gate.cloned() });
    }
}

pub(super) fn read_only() -> Error {
    err!(
        InvalidTree,
        "this part is behind a `&` or an `Arc`, so it cannot be changed; own it, borrow it with \
         `&mut`, or use `Shared`"
    )
}

pub(super) trait Walk: Sized {
    fn cursor(&mut self) -> &mut Cursor;

    fn enter(&mut self) -> Result<Flow>;

    fn leave(&mut self) -> Result<()>;

    /// Runs `walk` one segment further down. This is the one place that adds paths to errors.
    #[inline(always)]
    fn node(
        &mut self,
        segment: impl Segment,
        walk: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let parent = self.cursor().path.push(segment);
        let result = self.enter().and_then(|flow| match flow {
            Flow::Enter => walk(self).and_then(|()| self.leave()),
            Flow::Skip => Ok(()),
        });
        let result = self.cursor().locate(result);
        self.cursor().path.truncate(parent);
        result
    }

    fn scoped(
        &mut self,
        change: impl FnOnce(&mut Scope),
        walk: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let outer = self.cursor().scope;
        change(&mut self.cursor().scope);
        let result = walk(self);
        self.cursor().scope = outer;
        result
    }

    /// Runs `walk` on the leaves and values at the `chosen` paths below this node.
    fn part(
        &mut self,
        chosen: &Arc<HashSet<String>>,
        walk: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let root = self.cursor().path.as_str().len();
        self.cursor().parts.push((root, chosen.clone()));
        let result = walk(self);
        self.cursor().parts.pop();
        result
    }

    fn unsplit_node(&mut self, walk: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let number = NonZero::<u32>::MIN.saturating_add(self.cursor().unsplit_nodes);
        self.cursor().unsplit_nodes = number.get();
        self.scoped(|scope| scope.unsplit = scope.unsplit.or(Some(number)), walk)
    }
}
