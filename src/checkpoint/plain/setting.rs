//! Settings as plain values.

use super::Plain;
use crate::tree::Setting;

impl Plain {
    /// `None` unless it is a number, a flag or null.
    pub fn as_setting(&self) -> Option<Setting> {
        Some(match *self {
            Self::Null => Setting::None,
            Self::Bool(flag) => Setting::Bool(flag),
            Self::Int(number) => Setting::Int(number),
            Self::Huge(number) => Setting::Huge(number),
            Self::F32(number) => Setting::F32(number),
            Self::F64(number) => Setting::F64(number),
            _ => return None,
        })
    }
}

impl From<Setting> for Plain {
    fn from(setting: Setting) -> Self {
        match setting {
            Setting::None => Self::Null,
            Setting::Bool(flag) => Self::Bool(flag),
            Setting::Int(number) => Self::Int(number),
            Setting::Huge(number) => Self::Huge(number),
            Setting::F32(number) => Self::F32(number),
            Setting::F64(number) => Self::F64(number),
        }
    }
}
