//! GGUF's numbers for the types of tensors and of values.

use std::fmt;

use crate::dtype::DType;
use crate::value::Plain;

#[rustfmt::skip]
const TENSOR_TYPES: [(u32, DType); 31] = {
    use DType::*;
    [
        (0, F32), (1, F16), (2, Q4_0), (3, Q4_1), (6, Q5_0), (7, Q5_1), (8, Q8_0), (10, Q2_K),
        (11, Q3_K), (12, Q4_K), (13, Q5_K), (14, Q6_K), (16, IQ2_XXS), (17, IQ2_XS), (18, IQ3_XXS),
        (19, IQ1_S), (20, IQ4_NL), (21, IQ3_S), (22, IQ2_S), (23, IQ4_XS), (24, I8), (25, I16),
        (26, I32), (27, I64), (28, F64), (29, IQ1_M), (30, BF16), (34, TQ1_0), (35, TQ2_0),
        (39, MXFP4), (40, NVFP4),
    ]
};

/// The dtype that has this number, or else what to call it.
pub(super) fn dtype_of(number: u32) -> Result<DType, String> {
    let known = TENSOR_TYPES.iter().find_map(|&(own, dtype)| (own == number).then_some(dtype));
    known.ok_or_else(|| match number {
        9 => "q8_1".into(),
        15 => "q8_k".into(),
        41 => "q1_0".into(),
        _ => format!("number {number}"),
    })
}

pub(super) fn number_of(dtype: DType) -> Option<u32> {
    TENSOR_TYPES.iter().find_map(|&(number, own)| (own == dtype).then_some(number))
}

/// The type of a value, or of an array's items.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Scalar(DType),
    Text,
    Array,
}

impl Kind {
    /// In the order of their numbers.
    const ALL: [Self; 13] = {
        use DType::*;
        use Kind::{Array, Scalar, Text};
        [
            Scalar(U8),
            Scalar(I8),
            Scalar(U16),
            Scalar(I16),
            Scalar(U32),
            Scalar(I32),
            Scalar(F32),
            Scalar(Bool),
            Text,
            Array,
            Scalar(U64),
            Scalar(I64),
            Scalar(F64),
        ]
    };

    pub fn from_number(number: u32) -> Option<Self> {
        Self::ALL.get(number as usize).copied()
    }

    pub fn number(self) -> u32 {
        Self::ALL.iter().take_while(|&&kind| kind != self).count() as u32
    }

    /// The kind that prints as `name`.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.to_string() == name)
    }

    /// What llama.cpp usually has for such a value or for an array's items. It refuses a file that
    /// has an array of arrays.
    pub fn usual(value: &Plain) -> Option<Self> {
        use DType::*;
        let integer = match value {
            Plain::Seq(items) if matches!(items[..], [Plain::Seq(_), ..]) => return None,
            Plain::Seq(_) => I32,
            _ => U32,
        };
        let scalars = [integer, I32, I64, U64, F32, F64, Bool].map(Self::Scalar);
        scalars.into_iter().chain([Self::Text]).find(|kind| kind.holds(value))
    }

    /// Whether `value`, or each of its innermost items, is of this kind.
    pub fn holds(self, value: &Plain) -> bool {
        match (self, value) {
            (_, Plain::Seq(items)) => {
                let arrays = items.iter().filter(|item| matches!(item, Plain::Seq(_))).count();
                (arrays == 0 || arrays == items.len()) && items.iter().all(|item| self.holds(item))
            }
            (Self::Scalar(dtype), &Plain::Int(number)) if dtype.is_integer() => {
                let is_signed = matches!(dtype, DType::I8 | DType::I16 | DType::I32 | DType::I64);
                let count = 1_i128 << (8 * dtype.size());
                let least = if is_signed { -count / 2 } else { 0 };
                (least..least + count).contains(&number)
            }
            // Our other formats widen an `f32`.
            (Self::Scalar(DType::F32), &Plain::F64(wide)) => f64::from(wide as f32) == wide,
            (Self::Scalar(DType::F32), Plain::F32(_))
            | (Self::Scalar(DType::F64), Plain::F64(_))
            | (Self::Scalar(DType::Bool), Plain::Bool(_))
            | (Self::Text, Plain::Str(_)) => true,
            // Other bytes would be read back as text.
            (Self::Text, Plain::Bytes(bytes)) => str::from_utf8(bytes).is_err(),
            _ => false,
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Scalar(dtype) => dtype.fmt(f),
            Self::Text => f.write_str("string"),
            Self::Array => f.write_str("array"),
        }
    }
}
