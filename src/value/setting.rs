//! The numbers and flags among a tree's plain settings, which a load checks but does not change.

use super::Plain;

impl Plain {
    /// Whether it is a number, a flag, null, or a list of those.
    pub(crate) fn is_setting(&self) -> bool {
        match self {
            Self::Null | Self::Bool(_) | Self::Huge(_) => true,
            Self::Seq(items) => items.iter().all(Self::is_setting),
            _ => self.as_float().is_some(),
        }
    }

    /// Whether this is what the field would hold had it been given `stored`. So an `f32` of 0.1
    /// agrees with Python's 0.1, which is an `f64`.
    pub(crate) fn agrees_with(&self, stored: &Self) -> bool {
        match (self, stored, self.as_float().zip(stored.as_float())) {
            (Self::Seq(own), Self::Seq(stored), _) => {
                own.len() == stored.len()
                    && own.iter().zip(stored).all(|(own, it)| own.agrees_with(it))
            }
            (Self::Int(_), Self::Int(_), _) | (.., None) => self == stored,
            (.., Some((own, stored))) => {
                let is_narrow = matches!(self, Self::F32(_));
                let stored = if is_narrow { f64::from(stored as f32) } else { stored };
                own == stored || (own.is_nan() && stored.is_nan())
            }
        }
    }

    /// As text, with as many digits as the type of `field` has, so that a difference shows.
    pub(crate) fn in_digits_of(&self, field: &Self) -> String {
        match (self.as_float(), field) {
            (Some(number), Self::F64(_)) => format!("{number:?}"),
            // Files widen an `f32`, and its own digits are the ones that its user wrote.
            (Some(wide), _) if *self == Self::F64(f64::from(wide as f32)) => {
                format!("{:?}", wide as f32)
            }
            _ if *self == Self::Null => "None".into(),
            _ => self.to_string(),
        }
    }

    fn as_float(&self) -> Option<f64> {
        match *self {
            Self::Int(number) => Some(number as f64),
            Self::F32(number) => Some(number.into()),
            Self::F64(number) => Some(number),
            _ => None,
        }
    }
}

macro_rules! settings {
    ($($variant:ident($wide:ty): $($narrow:ty),*;)*) => {$($(
        impl From<$narrow> for Plain {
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
