//! The types that are resident out of the box.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::convert::identity;
use std::fmt::Display;
use std::hash::{BuildHasher, Hash};
use std::marker::PhantomData;
use std::sync::Arc;

use indexmap::IndexMap;
use ndarray::Dimension;
use smallvec::SmallVec;

use super::walk::Walk;
use super::{DeviceResident, VisitorMut, Walker, WalkerMut, walk};
use crate::error::Result;
use crate::tensor::{AnyTensor, Element, Param, Tensor};

impl DeviceResident for AnyTensor {
    fn walk(&self, walker: &mut Walker<'_>) -> Result<()> {
        walker.scoped(|scope| scope.untyped = true, |walker| walker.leaf(self, None, None))
    }

    fn walk_mut(&mut self, walker: &mut WalkerMut<'_>) -> Result<()> {
        walker.scoped(|scope| scope.untyped = true, |walker| walker.leaf(self, None))
    }

    fn blank() -> Option<Self> {
        Some(Self::default())
    }
}

impl<T: Element, D: Dimension> DeviceResident for Tensor<T, D> {
    fn walk(&self, walker: &mut Walker<'_>) -> Result<()> {
        walker.leaf(self, None, None)
    }

    fn walk_mut(&mut self, walker: &mut WalkerMut<'_>) -> Result<()> {
        walker.leaf(self.any_mut(), None)
    }

    fn blank() -> Option<Self> {
        Some(Self::default())
    }
}

impl<T: Element, D: Dimension> DeviceResident for Param<T, D> {
    fn walk(&self, walker: &mut Walker<'_>) -> Result<()> {
        walker.leaf(self, self.grad().map(|grad| &**grad), Some(self.is_trainable()))
    }

    fn walk_mut(&mut self, walker: &mut WalkerMut<'_>) -> Result<()> {
        let (value, grad, trainable) = self.parts_mut();
        walker.leaf(value, Some((grad, trainable)))
    }

    fn blank() -> Option<Self> {
        Some(Self::default())
    }
}

impl<T: DeviceResident> DeviceResident for Option<T> {
    fn walk(&self, walker: &mut Walker<'_>) -> Result<()> {
        self.as_ref().map_or(Ok(()), |child| child.walk(walker))
    }

    fn walk_mut(&mut self, walker: &mut WalkerMut<'_>) -> Result<()> {
        if let Some(site) = walker.site::<Self>() {
            site.fit_option(self)?;
        }
        self.as_mut().map_or(Ok(()), |child| child.walk_mut(walker))
    }

    fn blank() -> Option<Self> {
        Some(None)
    }
}

impl<T: ?Sized> DeviceResident for PhantomData<T> {
    fn walk(&self, _: &mut Walker<'_>) -> Result<()> {
        Ok(())
    }

    fn walk_mut(&mut self, _: &mut WalkerMut<'_>) -> Result<()> {
        Ok(())
    }
}

macro_rules! pointers {
    ($($pointer:ty),*) => {$(
        impl<T: DeviceResident + ?Sized> DeviceResident for $pointer {
            fn walk(&self, walker: &mut Walker<'_>) -> Result<()> {
                T::walk(self, walker)
            }

            fn walk_mut(&mut self, walker: &mut WalkerMut<'_>) -> Result<()> {
                T::walk_mut(self, walker)
            }

            // The provided method shows the tree to `prepare` through a `&mut`. Were it used for
            // that `&mut` too, the compiler would instantiate it without end.
            fn accept_mut(&mut self, visitor: &mut dyn VisitorMut) -> Result<()> {
                T::accept_mut(self, visitor)
            }
        }
    )*};
}

pointers!(Box<T>, &mut T);

macro_rules! read_only_pointers {
    ($($pointer:ty),*) => {$(
        /// It can be read and saved. Moving, loading or deep-cloning through it is an error.
        impl<T: DeviceResident + ?Sized> DeviceResident for $pointer {
            fn walk(&self, walker: &mut Walker<'_>) -> Result<()> {
                walker.read_only(&**self)
            }

            fn walk_mut(&mut self, _: &mut WalkerMut<'_>) -> Result<()> {
                Err(walk::read_only())
            }
        }
    )*};
}

read_only_pointers!(&T, Arc<T>);

impl<T: DeviceResident> DeviceResident for [T] {
    fn walk(&self, walker: &mut Walker<'_>) -> Result<()> {
        self.iter().enumerate().try_for_each(|(n, child)| walker.index(n, child))
    }

    fn walk_mut(&mut self, walker: &mut WalkerMut<'_>) -> Result<()> {
        self.iter_mut().enumerate().try_for_each(|(n, child)| walker.index(n, child))
    }
}

impl<T: DeviceResident, const N: usize> DeviceResident for [T; N] {
    fn walk(&self, walker: &mut Walker<'_>) -> Result<()> {
        self[..].walk(walker)
    }

    fn walk_mut(&mut self, walker: &mut WalkerMut<'_>) -> Result<()> {
        self[..].walk_mut(walker)
    }

    fn blank() -> Option<Self> {
        (0..N).map(|_| T::blank()).collect::<Option<Vec<_>>>()?.try_into().ok()
    }
}

macro_rules! lists {
    ($([$($generics:tt)*] $list:ty;)*) => {$(
        impl<T: DeviceResident, $($generics)*> DeviceResident for $list {
            fn walk(&self, walker: &mut Walker<'_>) -> Result<()> {
                self.iter().enumerate().try_for_each(|(n, child)| walker.index(n, child))
            }

            fn walk_mut(&mut self, walker: &mut WalkerMut<'_>) -> Result<()> {
                if let Some(mut site) = walker.site::<Self>() {
                    self.truncate(site.kept_len(self.len()));
                    self.extend(site.new_items::<T>(self.len())?);
                }
                self.iter_mut().enumerate().try_for_each(|(n, child)| walker.index(n, child))
            }

            fn blank() -> Option<Self> {
                Some(Self::new())
            }
        }
    )*};
}

lists! {
    [] Vec<T>;
    [] VecDeque<T>;
    [A: smallvec::Array<Item = T>] SmallVec<A>;
}

macro_rules! maps {
    ($($(#[$doc:meta])* [$($generics:tt)*] $map:ty, $order:ident;)*) => {$(
        $(#[$doc])*
        impl<T: DeviceResident, $($generics)*> DeviceResident for $map {
            fn walk(&self, walker: &mut Walker<'_>) -> Result<()> {
                $order(self.iter()).try_for_each(|(key, child)| walker.key(key, child))
            }

            fn walk_mut(&mut self, walker: &mut WalkerMut<'_>) -> Result<()> {
                if let Some(mut site) = walker.site::<Self>() {
                    self.retain(|key, _| site.keeps(&key.to_string()));
                    self.extend(site.new_entries::<K, T>(self.keys().map(K::to_string).collect())?);
                }
                $order(self.iter_mut()).try_for_each(|(key, child)| walker.key(key, child))
            }

            fn blank() -> Option<Self> {
                Some(Self::default())
            }
        }
    )*};
}

maps! {
    [K: Display + Ord] BTreeMap<K, T>, identity;
    [K: Display + Hash + Eq, S: BuildHasher + Default] IndexMap<K, T, S>, identity;
    /// It is walked in the order of its keys, so that saves and placements repeat.
    [K: Display + Ord + Hash, S: BuildHasher + Default] HashMap<K, T, S>, sorted;
}

fn sorted<K: Ord, T>(entries: impl Iterator<Item = (K, T)>) -> impl Iterator<Item = (K, T)> {
    let mut entries: SmallVec<[_; 8]> = entries.collect();
    entries.sort_unstable_by(|(a, _), (b, _)| a.cmp(b));
    entries.into_iter()
}

/// Implements the trait for the tuple so far, and then for each longer one.
macro_rules! tuples {
    ([$($name:ident $index:tt)*] $($next:ident $next_index:tt $($rest:tt)*)?) => {
        #[allow(unused_variables)]
        impl<$($name: DeviceResident),*> DeviceResident for ($($name,)*) {
            fn walk(&self, walker: &mut Walker<'_>) -> Result<()> {
                $(walker.index($index, &self.$index)?;)*
                Ok(())
            }

            fn walk_mut(&mut self, walker: &mut WalkerMut<'_>) -> Result<()> {
                $(walker.index($index, &mut self.$index)?;)*
                Ok(())
            }

            fn blank() -> Option<Self> {
                Some(($($name::blank()?,)*))
            }
        }

        tuples!(@next [$($name $index)*] $($next $next_index $($rest)*)?);
    };
    (@next [$($done:tt)*]) => {};
    (@next [$($done:tt)*] $next:ident $index:tt $($rest:tt)*) => {
        tuples!([$($done)* $next $index] $($rest)*);
    };
}

tuples!([] A 0 B 1 C 2 D 3 E 4 F 5 G 6 H 7 I 8 J 9 K 10 L 11);
