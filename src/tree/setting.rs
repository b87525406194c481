//! The numbers and flags among a tree's plain settings, which a load checks but does not change.

use std::fmt;

/// The value of a numeric or `bool` field, or of an `Option` of one.
#[derive(Clone, Copy, Debug)]
pub enum Setting {
    /// An `Option` that is `None`.
    None,
    /// A flag.
    Bool(bool),
    /// An integer.
    Int(i128),
    /// An integer above `i128::MAX`.
    Huge(u128),
    /// A float of single precision.
    F32(f32),
    /// A float of double precision.
    F64(f64),
}

impl Setting {
    /// Whether this is what the field would hold had it been given `stored`. So an `f32` of 0.1
    /// agrees with Python's 0.1, which is an `f64`.
    pub(crate) fn agrees_with(self, stored: Self) -> bool {
        match (self, stored) {
            (Self::None, Self::None) => true,
            (Self::Bool(own), Self::Bool(stored)) => own == stored,
            (Self::Int(own), Self::Int(stored)) => own == stored,
            (Self::Huge(own), Self::Huge(stored)) => own == stored,
            _ => self.as_float().zip(stored.as_float()).is_some_and(|(own, stored)| {
                let is_narrow = matches!(self, Self::F32(_));
                let stored = if is_narrow { f64::from(stored as f32) } else { stored };
                own == stored || (own.is_nan() && stored.is_nan())
            }),
        }
    }

    /// As text, with as many digits as the type of `field` has, so that a difference shows.
    pub(crate) fn in_digits_of(self, field: Self) -> String {
        match (self.as_float(), field) {
            (Some(number), Self::F64(_)) => format!("{number:?}"),
            _ => self.to_string(),
        }
    }

    fn as_float(self) -> Option<f64> {
        match self {
            Self::Int(number) => Some(number as f64),
            Self::F32(number) => Some(number.into()),
            Self::F64(number) => Some(number),
            Self::None | Self::Bool(_) | Self::Huge(_) => None,
        }
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::None => f.write_str("None"),
            Self::Bool(flag) => write!(f, "{flag}"),
            Self::Int(number) => write!(f, "{number}"),
            Self::Huge(number) => write!(f, "{number}"),
            Self::F32(number) => write!(f, "{number:?}"),
            // Files widen an `f32`, and its own digits are the ones that its user wrote.
            Self::F64(wide) if f64::from(wide as f32) == wide => write!(f, "{:?}", wide as f32),
            Self::F64(number) => write!(f, "{number:?}"),
        }
    }
}

macro_rules! settings {
    ($($variant:ident($wide:ty): $($narrow:ty),*;)*) => {$($(
        impl From<$narrow> for Setting {
            fn from(value: $narrow) -> Self {
                Self::$variant(value as $wide)
            }
        }
    )*)*};
}

settings! {
    Bool(bool): bool;
    Int(i128): i8, i16, i32, i64, i128, isize, u8, u16, u32, u64, usize;
    F32(f32): f32;
    F64(f64): f64;
}

impl From<u128> for Setting {
    fn from(number: u128) -> Self {
        i128::try_from(number).map_or(Self::Huge(number), Self::Int)
    }
}

impl<T: Into<Self>> From<Option<T>> for Setting {
    fn from(option: Option<T>) -> Self {
        option.map_or(Self::None, Into::into)
    }
}
