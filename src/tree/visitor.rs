//! What runs on each node of a walk.

use super::{DeviceResident, Leaf, LeafMut, Value, ValueMut};
use crate::error::Result;
use crate::path::KeyPath;

/// Whether a walk goes into a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Flow {
    /// Walk the node, and then call `leave`.
    Enter,
    /// Pass over it. `leave` is not called.
    Skip,
}

/// Reads each leaf of a tree, through [`DeviceResident::accept`].
///
/// An error ends the walk, and comes back with the path added to its message.
///
/// ```
/// use paramtree::{DeviceResident, KeyPath, Leaf, Param, Result, Visitor};
///
/// struct Count(usize);
///
/// impl Visitor for Count {
///     fn visit(&mut self, _: &KeyPath, leaf: Leaf<'_>) -> Result<()> {
///         self.0 += leaf.len();
///         Ok(())
///     }
/// }
///
/// let mut count = Count(0);
/// vec![Param::<f32, _>::lazy((2, 3)); 2].accept(&mut count)?;
/// assert_eq!(count.0, 12);
/// # Ok::<(), paramtree::Error>(())
/// ```
#[allow(unused_variables)]
pub trait Visitor {
    /// Called once for each leaf. A tied one is met at its first path.
    fn visit(&mut self, path: &KeyPath, leaf: Leaf<'_>) -> Result<()>;

    /// Called before each field, element and map entry, be it a leaf or a subtree.
    fn enter(&mut self, path: &KeyPath) -> Result<Flow> {
        Ok(Flow::Enter)
    }

    /// Called after a node that was entered.
    fn leave(&mut self, path: &KeyPath) -> Result<()> {
        Ok(())
    }

    /// Called in place of walking a [`Shared`](crate::Shared) node that was met before, at `first`.
    fn visit_tie(&mut self, path: &KeyPath, first: &KeyPath) -> Result<()> {
        Ok(())
    }

    /// Called for each `persistent` field.
    fn visit_value(&mut self, path: &KeyPath, value: Value<'_>) -> Result<()> {
        Ok(())
    }
}

/// Changes each leaf of a tree, through [`DeviceResident::accept_mut`].
///
/// From [`prepare`](Self::prepare) to [`finish`](Self::finish), other threads wait to use the
/// tree's [`Shared`](crate::Shared) nodes.
///
/// ```
/// use paramtree::{KeyPath, LeafMut, Result, VisitorMut};
///
/// struct Sgd(f32);
///
/// impl VisitorMut for Sgd {
///     fn visit(&mut self, _: &KeyPath, mut leaf: LeafMut<'_>) -> Result<()> {
///         if let (true, (mut value, Some(grad))) = (leaf.is_trainable(), leaf.value_and_grad()) {
///             value.view_mut::<f32>()?.scaled_add(-self.0, &grad.view()?);
///         }
///         Ok(())
///     }
/// }
/// ```
#[allow(unused_variables)]
pub trait VisitorMut {
    /// Called once for each leaf. A tied one is met at its first path.
    fn visit(&mut self, path: &KeyPath, leaf: LeafMut<'_>) -> Result<()>;

    /// Called first, with the whole tree. A visitor that does all that can fail here, and only
    /// swaps in `visit`, is all or nothing.
    fn prepare(&mut self, tree: &dyn DeviceResident) -> Result<()> {
        Ok(())
    }

    /// Called last, unless there was an error.
    fn finish(&mut self) -> Result<()> {
        Ok(())
    }

    /// Called before each field, element and map entry, be it a leaf or a subtree.
    fn enter(&mut self, path: &KeyPath) -> Result<Flow> {
        Ok(Flow::Enter)
    }

    /// Called after a node that was entered.
    fn leave(&mut self, path: &KeyPath) -> Result<()> {
        Ok(())
    }

    /// Called in place of walking a [`Shared`](crate::Shared) node that was met before, at `first`.
    fn visit_tie(&mut self, path: &KeyPath, first: &KeyPath) -> Result<()> {
        Ok(())
    }

    /// Called for each `persistent` field.
    fn visit_value(&mut self, path: &KeyPath, value: ValueMut<'_>) -> Result<()> {
        Ok(())
    }
}

/// A closure as a visitor.
pub(super) struct Each<F>(pub F);

impl<F: FnMut(&KeyPath, Leaf<'_>) -> Result<()>> Visitor for Each<F> {
    fn visit(&mut self, path: &KeyPath, leaf: Leaf<'_>) -> Result<()> {
        self.0(path, leaf)
    }
}

impl<F: FnMut(&KeyPath, LeafMut<'_>) -> Result<()>> VisitorMut for Each<F> {
    fn visit(&mut self, path: &KeyPath, leaf: LeafMut<'_>) -> Result<()> {
        self.0(path, leaf)
    }
}
