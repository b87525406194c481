//! Values that are not tensors: `persistent` fields, and the numbers and strings in a pickle.

mod capture;
mod de;
mod lookup;
mod nesting;
mod scalar;
mod ser;
mod setting;
#[cfg(test)]
mod tests;
mod text;

use std::fmt;

pub(crate) use self::lookup::{find, find_among, flattened, with_lists};
pub(crate) use self::nesting::{Container, Nesting};
pub(crate) use self::scalar::read;
use crate::error::{Error, Result, err};
use crate::{limits, memory};

/// Any serde value, held exactly: a `persistent` field, a setting, or a number or a string in a
/// Python file. It prints on one line.
///
/// Enums take serde's usual self-describing form: a unit variant is its name, and any other is a
/// map from its name to its content.
///
/// ```
/// use paramtree::{Plain, StateDict};
///
/// let mut dict = StateDict::new();
/// dict.insert_value("betas", (0.9, f64::NAN))?;
/// let (_, betas) = dict.plain_values().next().unwrap();
/// assert!(matches!(betas, Plain::Seq(items) if items[0] == Plain::F64(0.9)));
/// assert_eq!(betas.to_string(), "[0.9, NaN]");
/// # Ok::<(), paramtree::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub enum Plain {
    /// `None`, `()` and unit structs.
    Null,
    /// A flag.
    Bool(bool),
    /// An integer.
    Int(i128),
    /// A `u128` above `i128::MAX`.
    Huge(u128),
    /// A float of single precision.
    F32(f32),
    /// A float of double precision.
    F64(f64),
    /// Text.
    Str(String),
    /// Bytes that need not be text.
    Bytes(Vec<u8>),
    /// `Some(x)`, only where `x` alone would read as `None`.
    Some(Box<Plain>),
    /// A list or a tuple.
    Seq(Vec<Plain>),
    /// A map or a struct, in its stored order.
    Map(Vec<(Plain, Plain)>),
}

impl Plain {
    /// What `Some(inner)` is held as: `inner` alone, unless that would read as `None`.
    fn some(inner: Self) -> Self {
        if matches!(inner, Self::Null | Self::Some(_)) { Self::Some(inner.into()) } else { inner }
    }

    /// Copies `bytes`. They may be a whole tensor's, so running out of memory is an error.
    fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let mut copy = memory::zeroed_vec(bytes.len())?;
        copy.copy_from_slice(bytes);
        Ok(Self::Bytes(copy))
    }

    /// Levels of containers inside one another.
    fn depth(&self) -> usize {
        let deepest = match self {
            Self::Some(inner) => Some(inner.depth()),
            Self::Seq(items) => items.iter().map(Self::depth).max(),
            Self::Map(entries) => entries.iter().map(|(k, v)| k.depth().max(v.depth())).max(),
            _ => return 0,
        };
        1 + deepest.unwrap_or(0)
    }
}

impl fmt::Display for Plain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => f.write_str("null"),
            Self::Bool(flag) => write!(f, "{flag}"),
            Self::Int(number) => write!(f, "{number}"),
            Self::Huge(number) => write!(f, "{number}"),
            Self::F32(number) => write!(f, "{number:?}"),
            Self::F64(number) => write!(f, "{number:?}"),
            Self::Str(text) => write!(f, "{text:?}"),
            Self::Bytes(bytes) => write!(f, "b\"{}\"", bytes.escape_ascii()),
            Self::Some(inner) => write!(f, "[{inner}]"),
            Self::Seq(items) => {
                write!(f, "[{}]", items.iter().map(Self::to_string).collect::<Vec<_>>().join(", "))
            }
            Self::Map(entries) => {
                let entries = entries.iter().map(|(key, value)| format!("{key}: {value}"));
                write!(f, "{{{}}}", entries.collect::<Vec<_>>().join(", "))
            }
        }
    }
}

impl From<u128> for Plain {
    fn from(number: u128) -> Self {
        i128::try_from(number).map_or(Self::Huge(number), Self::Int)
    }
}

/// How deep serde may recurse. Options and newtypes take a call each but add no level.
const CALLS: usize = 4 * limits::NESTING;

fn too_deep() -> Error {
    err!(Limit, "a value is nested more than {} levels deep", limits::NESTING)
}

/// [`Error`] with serde's traits, which the public type is not to promise.
#[derive(Debug)]
pub struct SerdeError(Error);

impl From<SerdeError> for Error {
    fn from(error: SerdeError) -> Self {
        error.0
    }
}

impl fmt::Display for SerdeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for SerdeError {}

impl serde::ser::Error for SerdeError {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self(err!(Other, "{message}"))
    }
}

impl serde::de::Error for SerdeError {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self(err!(Mismatch, "{message}"))
    }
}
