//! The derive's check that a type which holds a `Shared` is not copied by halves.
//!
//! A macro sees neither the type's other derives nor what an alias stands for, so it asks the
//! compiler. A method whose bounds fail is passed over, and the call goes on through `Deref`: so
//! `verdict` gives [`HalfCopy`] or `()`, and only `()` passes [`require`].

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::marker::PhantomData;
use std::ops::Deref;

use serde::Deserialize;

use super::Shared;

/// Gives the derive a place in which the type's parameters have more bounds than its own.
pub trait Check {
    /// It is never called; compiling it is the check.
    fn check();
}

/// A `Shared`, or a container of one. The derive takes apart what is spelt out, so this only has
/// to see through aliases.
pub trait HoldsShared {}

impl<T> HoldsShared for Shared<T> {}
impl<T: HoldsShared> HoldsShared for Option<T> {}
impl<T: HoldsShared + ?Sized> HoldsShared for Box<T> {}
impl<T: HoldsShared> HoldsShared for [T] {}
impl<T: HoldsShared, const N: usize> HoldsShared for [T; N] {}
impl<T: HoldsShared> HoldsShared for Vec<T> {}
impl<T: HoldsShared> HoldsShared for VecDeque<T> {}
impl<A: smallvec::Array<Item: HoldsShared>> HoldsShared for smallvec::SmallVec<A> {}
impl<T: HoldsShared, Other> HoldsShared for (T, Other) {}
impl<K, T: HoldsShared> HoldsShared for BTreeMap<K, T> {}
impl<K, T: HoldsShared, S> HoldsShared for HashMap<K, T, S> {}

/// Asks whether `Tree` is `Clone` and its `Part` is shared.
#[derive(Debug)]
pub struct IsClone<Tree: ?Sized, Part: ?Sized>(IsDeserialize<Tree, Part>);

/// Asks whether `Tree` is `Deserialize` and its `Part` is shared.
#[derive(Debug)]
pub struct IsDeserialize<Tree: ?Sized, Part: ?Sized>(PhantomData<(*const Tree, *const Part)>);

/// What is left if both answers are no.
#[derive(Debug)]
pub struct IsNeither;

/// The verdict that does not compile.
#[derive(Debug)]
pub struct HalfCopy;

/// The verdict that does.
#[diagnostic::on_unimplemented(
    message = "this field holds a `Shared`, and its type is `Clone` or `Deserialize`",
    label = "a clone would share this with the original, and serde would untie it",
    note = "to tie weights within one model, hold them once, without `Shared`, and name the other path on the type: `#[resident(tie(\"lm_head.weight\", \"embed\"))]`",
    note = "if the data is meant to have several owners, write `#[resident(shared)]` on the field, and copy the tree with `deep_clone`"
)]
pub trait Sound {}

#[diagnostic::do_not_recommend]
impl Sound for () {}

/// Does nothing; naming it is the check.
pub fn require(_verdict: impl Sound) {}

/// Starts the questions.
pub fn ask<Tree: ?Sized, Part: ?Sized>() -> IsClone<Tree, Part> {
    IsClone(IsDeserialize(PhantomData))
}

#[allow(missing_docs)]
impl<Tree: Clone, Part: HoldsShared + ?Sized> IsClone<Tree, Part> {
    pub fn verdict(&self) -> HalfCopy {
        HalfCopy
    }
}

#[allow(missing_docs)]
impl<'de, Tree: Deserialize<'de>, Part: HoldsShared + ?Sized> IsDeserialize<Tree, Part> {
    pub fn verdict(&self) -> HalfCopy {
        HalfCopy
    }
}

#[allow(missing_docs)]
impl IsNeither {
    pub fn verdict(&self) {}
}

impl<Tree: ?Sized, Part: ?Sized> Deref for IsClone<Tree, Part> {
    type Target = IsDeserialize<Tree, Part>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<Tree: ?Sized, Part: ?Sized> Deref for IsDeserialize<Tree, Part> {
    type Target = IsNeither;

    fn deref(&self) -> &IsNeither {
        &IsNeither
    }
}
