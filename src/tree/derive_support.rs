//! What the derive's output calls. It is no part of the API, and changes with the derive.

use std::marker::PhantomData;
use std::ops::Deref;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{DeviceResident, Walker, WalkerMut};
use crate::Result;
use crate::value::Plain;

pub use std::path::PathBuf;
pub use std::string::String;
pub use std::vec::Vec;

pub use serde::de::DeserializeOwned as Deserialize;

pub use super::copy_check::{Check, ask, require};

/// What a field adds to the path.
#[derive(Clone, Copy, Debug)]
pub enum Segment {
    /// Its name.
    Name(&'static str),
    /// Its position in a tuple struct.
    Index(usize),
    /// It is flattened, or the only field of a tuple struct.
    Nothing,
}

/// A resident field. Both walks reach it through this trait, so that the compiler finds the very
/// same fault in each, and it is shown once.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not resident, so this field would be left behind",
    label = "does not implement `DeviceResident`",
    note = "for a raw `Array`, `CudaSlice` or `Vec` of numbers: wrap it in `Tensor`, or in `Param` to train it",
    note = "for a type of your own: add `#[derive(DeviceResident)]`, and `Clone` too if a `Shared` holds it",
    note = "for weights behind an `Rc`: hold them in `Shared` instead",
    note = "for anything else: write `#[resident(persistent)]` to save it with serde, or `#[resident(skip)]`"
)]
pub trait Field {
    /// Hands the field to `walker`.
    fn lend(&self, segment: Segment, walker: &mut Walker<'_>) -> Result<()>;

    /// Hands the field to `walker`.
    fn lend_mut(&mut self, segment: Segment, walker: &mut WalkerMut<'_>) -> Result<()>;
}

#[diagnostic::do_not_recommend]
impl<T: DeviceResident + ?Sized> Field for T {
    #[inline(always)]
    fn lend(&self, segment: Segment, walker: &mut Walker<'_>) -> Result<()> {
        match segment {
            Segment::Name(name) => walker.field(name, self),
            Segment::Index(index) => walker.index(index, self),
            Segment::Nothing => self.walk(walker),
        }
    }

    #[inline(always)]
    fn lend_mut(&mut self, segment: Segment, walker: &mut WalkerMut<'_>) -> Result<()> {
        match segment {
            Segment::Name(name) => walker.field(name, self),
            Segment::Index(index) => walker.index(index, self),
            Segment::Nothing => self.walk_mut(walker),
        }
    }
}

/// A field that may say `persistent`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be `persistent`",
    label = "must implement `Serialize` and `DeserializeOwned`",
    note = "add `#[derive(serde::Serialize, serde::Deserialize)]` to the type, and borrow nothing in it",
    note = "or write `#[resident(skip)]`, to leave the field out of checkpoints"
)]
pub trait Persistent {
    /// Hands the field to `walker`. Without a name, it takes its parent's path.
    fn lend(&self, name: Option<&str>, walker: &mut Walker<'_>) -> Result<()>;

    /// Hands the field to `walker`. Without a name, it takes its parent's path.
    fn lend_mut(&mut self, name: Option<&str>, walker: &mut WalkerMut<'_>) -> Result<()>;
}

#[diagnostic::do_not_recommend]
impl<T: Serialize + DeserializeOwned> Persistent for T {
    fn lend(&self, name: Option<&str>, walker: &mut Walker<'_>) -> Result<()> {
        match name {
            Some(name) => walker.persistent(name, self),
            None => walker.value(self),
        }
    }

    fn lend_mut(&mut self, name: Option<&str>, walker: &mut WalkerMut<'_>) -> Result<()> {
        match name {
            Some(name) => walker.persistent(name, self),
            None => walker.value(self),
        }
    }
}

/// Hands a setting to `walker`. Without a name, it takes its parent's path.
#[inline]
pub fn setting(name: &str, value: &impl Stored, walker: &mut Walker<'_>) -> Result<()> {
    walker.setting(name, || value.to_plain());
    Ok(())
}

/// A setting that a checkpoint keeps: numbers and flags, alone or together.
pub trait Stored {
    /// What is kept.
    fn to_plain(&self) -> Plain;
}

macro_rules! stored {
    ($([$($generics:tt)*] $ty:ty => |$it:ident| $plain:expr;)*) => {$(
        impl<$($generics)*> Stored for $ty {
            fn to_plain(&self) -> Plain {
                let $it = self;
                $plain
            }
        }
    )*};
    ($($number:ty),*) => { stored!($([] $number => |it| (*it).into();)*); };
}

stored!(bool, f32, f64, i8, i16, i32, i64, i128, isize, u8, u16, u32, u64, u128, usize);
stored! {
    [T: Stored] Option<T> => |it| it.as_ref().map_or(Plain::Null, T::to_plain);
    [T: Stored] Vec<T> => |it| Plain::Seq(it.iter().map(T::to_plain).collect());
    [T: Stored, const N: usize] [T; N] => |it| Plain::Seq(it.iter().map(T::to_plain).collect());
    [A: Stored, B: Stored] (A, B) => |it| Plain::Seq(vec![it.0.to_plain(), it.1.to_plain()]);
    [A: Stored, B: Stored, C: Stored] (A, B, C) => |it| {
        Plain::Seq(vec![it.0.to_plain(), it.1.to_plain(), it.2.to_plain()])
    };
    [A: Stored, B: Stored, C: Stored, D: Stored] (A, B, C, D) => |it| {
        Plain::Seq(vec![it.0.to_plain(), it.1.to_plain(), it.2.to_plain(), it.3.to_plain()])
    };
}

/// Gives a `T` if that has a default. A method whose bounds fail is passed over, and the call goes
/// on through `Deref`.
#[derive(Debug)]
pub struct Blank<T>(pub NoDefault<T>);

/// Where that call ends otherwise.
#[derive(Debug)]
pub struct NoDefault<T>(pub PhantomData<T>);

impl<T: Default> Blank<T> {
    /// The default.
    pub fn make(&self) -> Option<T> {
        Some(T::default())
    }
}

impl<T> Deref for Blank<T> {
    type Target = NoDefault<T>;

    fn deref(&self) -> &NoDefault<T> {
        &self.0
    }
}

impl<T> NoDefault<T> {
    /// Nothing.
    pub fn make(&self) -> Option<T> {
        None
    }
}

/// Holds when a field that is written like the plain setting `Claimed` is of that type.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is written like the plain setting `{Claimed}`, but is another type",
    label = "this field would be left behind",
    note = "if it holds tensors, write its type under another name, such as an alias, and it will be walked",
    note = "if not, write `#[resident(skip)]`, or `#[resident(persistent)]` to save it"
)]
pub trait Setting<Claimed> {
    /// The field as the type that it is written as.
    fn confirm(self) -> Claimed;
}

#[diagnostic::do_not_recommend]
impl<T> Setting<T> for T {
    fn confirm(self) -> T {
        self
    }
}
