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

/// How NumPy spells `dtype` after the byte order, if it has that type.
pub(in crate::format) const fn type_code(dtype: DType) -> Option<&'static str> {
    Some(match dtype {
        DType::F64 => "f8",
        DType::F32 => "f4",
        DType::F16 => "f2",
        DType::I64 => "i8",
        DType::I32 => "i4",
        DType::I16 => "i2",
        DType::I8 => "i1",
        DType::U64 => "u8",
        DType::U32 => "u4",
        DType::U16 => "u2",
        DType::U8 => "u1",
        DType::Bool => "b1",
        DType::BF16 | DType::F8E4M3 | DType::F8E5M2 => return None,
    })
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
            Self::Number { dtype, big_endian: false } => Plain::from_element(dtype, bytes).ok(),
            Self::Number { dtype, .. } => {
                Plain::from_element(dtype, &Vec::from_iter(bytes.iter().rev().copied())).ok()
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
/// C's `long` is left out: its size is that of the machine that wrote it.
fn number_type(code: &str) -> Option<DType> {
    const LETTERS: [(&str, &str); 12] = [
        ("d", "f8"),
        ("f", "f4"),
        ("e", "f2"),
        ("q", "i8"),
        ("i", "i4"),
        ("h", "i2"),
        ("b", "i1"),
        ("Q", "u8"),
        ("I", "u4"),
        ("H", "u2"),
        ("B", "u1"),
        ("?", "b1"),
    ];
    let code = LETTERS.iter().find(|&&(letter, _)| letter == code).map_or(code, |&(_, code)| code);
    let is_named = |&dtype: &DType| {
        type_code(dtype).is_some_and(|usual| code == usual || code == dtype.torch_name())
    };
    DType::ALL.iter().copied().find(is_named)
}
