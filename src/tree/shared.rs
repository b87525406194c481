//! [`Shared`]: a node with several owners.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard, Weak};

use serde::{Deserialize, Deserializer, Serialize, Serializer, ser};

use super::gate::{Access, Gate, Pass};
use super::hold::hold_still;
use super::visitor::Each;
use super::{DeviceResident, LeafMut, Walker, WalkerMut};
use crate::error::Result;
use crate::memory::lock;
use crate::path::KeyPath;
use crate::tensor::AnyTensor;

/// A node with several owners, such as two models or two threads. Within one tree it is moved
/// once, saved once and loaded once. To tie the weights of one model,
/// [declare the tie](macro@crate::DeviceResident) instead: that needs no lock.
///
/// `clone` gives another handle on the same node, as with an `Arc`, so a tree's `clone` shares the
/// node with the original, and [`deep_clone`](DeviceResident::deep_clone) does not. Plain serde
/// writes the node at each path, and reads back separate ones. So in a type that is `Clone` or
/// `Deserialize`, the field has to say `#[resident(shared)]`.
///
/// ```
/// use paramtree::{Param, Shared};
///
/// let embed = Shared::new(Param::<f32, _>::zeros((4, 2))?);
/// let head = embed.clone();
/// embed.write().view_mut()?.fill(1.0);
/// assert_eq!(head.read().view()?.sum(), 8.0);
/// # Ok::<(), paramtree::Error>(())
/// ```
pub struct Shared<T>(Arc<Node<T>>);

struct Node<T> {
    gate: Arc<Gate>,
    /// Only ever locked behind the gate, so it never waits.
    value: RwLock<T>,
    /// The copy that each running deep clone has made of this node.
    copies: Mutex<Vec<(Weak<()>, Weak<Self>)>>,
}

/// Read access to a [`Shared`] node.
#[derive(Debug)]
#[must_use]
pub struct ReadGuard<'a, T> {
    value: RwLockReadGuard<'a, T>,
    _pass: Pass,
}

/// Write access to a [`Shared`] node.
#[derive(Debug)]
#[must_use]
pub struct WriteGuard<'a, T> {
    value: RwLockWriteGuard<'a, T>,
    _pass: Pass,
}

impl<T: Clone> Shared<T> {
    /// Makes a node with one handle.
    pub fn new(value: T) -> Self {
        Self(Arc::new(Node { gate: Arc::default(), value: value.into(), copies: Mutex::default() }))
    }

    /// This node's copy in the deep clone `clone`, made at the first meeting.
    fn copy_for(&self, clone: &Arc<()>) -> Result<Self> {
        let clone = Arc::downgrade(clone);
        let made = lock(&self.0.copies).iter().find(|(by, _)| by.ptr_eq(&clone)).cloned();
        if let Some(node) = made.and_then(|(_, copy)| copy.upgrade()) {
            return Ok(Self(node));
        }
        let copy = Self::new(self.try_read()?.clone());
        let mut copies = lock(&self.0.copies);
        copies.retain(|(by, _)| by.strong_count() > 0);
        copies.push((clone, Arc::downgrade(&copy.0)));
        Ok(copy)
    }
}

impl<T> Shared<T> {
    /// Locks the node for reading, after any other thread that writes or moves it.
    ///
    /// # Panics
    ///
    /// If this thread holds a write guard on it, as `RefCell` does.
    #[track_caller]
    pub fn read(&self) -> ReadGuard<'_, T> {
        self.try_read().expect("cannot read")
    }

    /// Locks the node for writing, after any other thread that uses it.
    ///
    /// # Panics
    ///
    /// If this thread holds a guard on it, as `RefCell` does.
    #[track_caller]
    pub fn write(&self) -> WriteGuard<'_, T> {
        self.try_write().expect("cannot write")
    }

    /// [`read`](Self::read), with an error in place of the panic. It still waits for other threads.
    pub fn try_read(&self) -> Result<ReadGuard<'_, T>> {
        let pass = self.0.gate.pass(Access::Read)?;
        Ok(ReadGuard { value: self.admitted(), _pass: pass })
    }

    /// [`write`](Self::write), with an error in place of the panic. It still waits for other threads.
    pub fn try_write(&self) -> Result<WriteGuard<'_, T>> {
        let pass = self.0.gate.pass(Access::Write)?;
        let value = self.0.value.write().unwrap_or_else(PoisonError::into_inner);
        Ok(WriteGuard { value, _pass: pass })
    }

    /// Whether both are handles on one node.
    pub fn ptr_eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Reads the node for a printer or a serializer, which a cycle would never let end.
    fn read_once(&self) -> Result<ReadGuard<'_, T>> {
        let pass = self.0.gate.pass(Access::ReadOnce)?;
        Ok(ReadGuard { value: self.admitted(), _pass: pass })
    }

    fn admitted(&self) -> RwLockReadGuard<'_, T> {
        self.0.value.read().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T: DeviceResident + Clone> DeviceResident for Shared<T> {
    fn walk(&self, walker: &mut Walker<'_>) -> Result<()> {
        walker.shared(&self.0.gate, |walker| T::walk(&self.admitted(), walker))
    }

    fn walk_mut(&mut self, walker: &mut WalkerMut<'_>) -> Result<()> {
        if let Some(clone) = &walker.cloning {
            *self = self.copy_for(clone)?;
        }
        let gate = &self.0.gate;
        walker.once(Arc::as_ptr(gate).addr(), Some(gate), |walker| {
            T::walk_mut(&mut *self.try_write()?, walker)
        })
    }

    fn blank() -> Option<Self> {
        T::blank().map(Self::new)
    }
}

pub(super) fn deep_clone<T: DeviceResident + Clone>(tree: &T) -> Result<T> {
    clone_with(tree, T::clone)
}

/// A [`deep_clone`] that is about to be moved, and so shares packed tensors too, outside of `Shared`
/// nodes. It must be [detached](super::detach_unmoved) while `tree` is still borrowed.
pub(crate) fn clone_to_move<T: DeviceResident + Clone>(tree: &T) -> Result<T> {
    clone_with(tree, AnyTensor::clone_sharing)
}

fn clone_with<T: DeviceResident + Clone>(tree: &T, clone: fn(&T) -> T) -> Result<T> {
    let _still = hold_still(tree)?;
    let mut copy = clone(tree);
    let mut check = Each(|_: &KeyPath, leaf: LeafMut<'_>| {
        leaf.check_cloned().and(leaf.as_leaf().grad().map_or(Ok(()), AnyTensor::check_cloned))
    });
    let mut walker = WalkerMut::new(&mut check);
    walker.cloning = Some(Arc::new(()));
    copy.walk_mut(&mut walker)?;
    Ok(copy)
}

impl<T> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Clone + Default> Default for Shared<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T: Clone> From<T> for Shared<T> {
    fn from(value: T) -> Self {
        Self::new(value)
    }
}

impl<T: fmt::Debug> fmt::Debug for Shared<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.read_once() {
            Ok(value) => f.debug_tuple("Shared").field(&*value).finish(),
            Err(_) => f.debug_tuple("Shared").finish_non_exhaustive(),
        }
    }
}

impl<T: Serialize> Serialize for Shared<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.read_once().map_err(ser::Error::custom)?.serialize(serializer)
    }
}

impl<'de, T: Deserialize<'de> + Clone> Deserialize<'de> for Shared<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::deserialize(deserializer).map(Self::new)
    }
}

impl<T> Deref for ReadGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> Deref for WriteGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for WriteGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}
