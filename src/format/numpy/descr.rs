//! NumPy's names for element types, such as `<f4`.

use crate::dtype::DType;
use crate::value::Plain;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Descr {
    Number {
        dtype: DType,
        big_endian: bool,
    },
    /// UTF-32, padded with zeros to `size` bytes.
    Text {
        size: usize,
        big_endian: bool,
    },
    /// Padded with zeros to `size`.
    Bytes {
        size: usize,
    },
    Object,
}

/// Each number type that NumPy has, with its usual code after the byte order, and its one letter.
/// C's `long` is left out: its size is that of the machine that wrote it.
const NUMBERS: [(DType, &str, &str); 14] = [
    (DType::F64, "f8", "d"),
    (DType::F32, "f4", "f"),
    (DType::F16, "f2", "e"),
    (DType::I64, "i8", "q"),
    (DType::I32, "i4", "i"),
    (DType::I16, "i2", "h"),
    (DType::I8, "i1", "b"),
    (DType::U64, "u8", "Q"),
    (DType::U32, "u4", "I"),
    (DType::U16, "u2", "H"),
    (DType::U8, "u1", "B"),
    (DType::Bool, "b1", "?"),
    (DType::C64, "c8", "F"),
    (DType::C128, "c16", "D"),
];

/// How NumPy spells `dtype` after the byte order, if it has that type.
pub(super) fn type_code(dtype: DType) -> Option<&'static str> {
    NUMBERS.iter().find_map(|&(own, code, _)| (own == dtype).then_some(code))
}

impl Descr {
    pub fn parse(name: &str) -> Option<Self> {
        let big_endian = name.starts_with('>');
        let code = name.strip_prefix(['<', '>', '|', '=']).unwrap_or(name);
        Some(match code.split_at_checked(1)? {
            ("U", len) => {
                Self::Text { size: len.parse::<usize>().ok()?.checked_mul(4)?, big_endian }
            }
            ("S", len) => Self::Bytes { size: len.parse().ok()? },
            ("O", _) => Self::Object,
            _ => Self::Number { dtype: number_type(code)?, big_endian },
        })
    }

    /// Bytes in one element.
    pub fn size(self) -> usize {
        match self {
            Self::Number { dtype, .. } => dtype.size(),
            Self::Text { size, .. } | Self::Bytes { size } => size,
            Self::Object => 0,
        }
    }

    /// The value of one element.
    pub fn decode(self, bytes: &[u8]) -> Option<Plain> {
        match self {
            _ if bytes.len() != self.size() => None,
            Self::Number { dtype, big_endian } => {
                let mut element = bytes.to_vec();
                if big_endian {
                    dtype.swap_bytes(&mut element).ok()?;
                }
                Plain::from_element(dtype, &element).ok()
            }
            Self::Text { big_endian, .. } => {
                let unit = if big_endian { u32::from_be_bytes } else { u32::from_le_bytes };
                let units = bytes.as_chunks().0.iter().map(|&bytes| unit(bytes));
                // Python allows lone surrogates, as in a file name that was not UTF-8.
                let chars = units.map(|unit| char::from_u32(unit).unwrap_or('\u{fffd}'));
                Some(Plain::Str(String::from_iter(chars).trim_end_matches('\0').into()))
            }
            Self::Bytes { .. } => {
                let len = bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
                Some(Plain::Bytes(bytes[..len].into()))
            }
            Self::Object => None,
        }
    }
}

/// NumPy writes `f4`, but the format allows whatever `numpy.dtype` takes, such as `f` and `float32`.
fn number_type(name: &str) -> Option<DType> {
    NUMBERS.iter().find_map(|&(dtype, code, letter)| {
        ([code, letter].contains(&name) || dtype.torch_name() == Some(name)).then_some(dtype)
    })
}
