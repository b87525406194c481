//! Containers whose content can change behind a `&`.
//!
//! A walk locks one at a time, so a save sees several at different moments. [`Shared`](super::Shared)
//! nodes are all taken at once.

use std::cell::RefCell;
use std::sync::{Mutex, OnceLock, PoisonError, RwLock};

use super::walk::Walk;
use super::{DeviceResident, Walker, WalkerMut};
use crate::error::{Result, err};
use crate::memory::lock;

macro_rules! cells {
    ($($(#[$doc:meta])* $cell:ident: |$it:ident| $read:expr, $write:expr;)*) => {$(
        $(#[$doc])*
        impl<T: DeviceResident> DeviceResident for $cell<T> {
            fn walk(&self, walker: &mut Walker<'_>) -> Result<()> {
                let $it = self;
                walker.scoped(|scope| scope.shared = true, |walker| T::walk(&*$read, walker))
            }

            fn walk_mut(&mut self, walker: &mut WalkerMut<'_>) -> Result<()> {
                let $it = self;
                T::walk_mut($write, walker)
            }

            fn blank() -> Option<Self> {
                T::blank().map(Self::new)
            }
        }
    )*};
}

cells! {
    /// A walk waits for the lock, so it must not start on a thread that holds it.
    Mutex: |it| lock(it), it.get_mut().unwrap_or_else(PoisonError::into_inner);
    /// A walk waits for a read lock, so it must not start on a thread that holds a guard.
    RwLock: |it| it.read().unwrap_or_else(PoisonError::into_inner),
        it.get_mut().unwrap_or_else(PoisonError::into_inner);
    RefCell: |it| it.try_borrow().map_err(|_| err!(InvalidTree, "it is borrowed for writing"))?,
        it.get_mut();
}

/// It is like an `Option`.
impl<T: DeviceResident> DeviceResident for OnceLock<T> {
    fn walk(&self, walker: &mut Walker<'_>) -> Result<()> {
        self.get().map_or(Ok(()), |child| child.walk(walker))
    }

    fn walk_mut(&mut self, walker: &mut WalkerMut<'_>) -> Result<()> {
        if let Some(site) = walker.site::<Self>() {
            let mut content = self.take();
            let fitted = site.fit_option(&mut content);
            *self = content.map_or_else(Self::new, Self::from);
            fitted?;
        }
        self.get_mut().map_or(Ok(()), |child| child.walk_mut(walker))
    }

    fn blank() -> Option<Self> {
        Some(Self::new())
    }
}
