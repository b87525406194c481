//! Element types as run-time values, shapes, and casts.

mod block;
mod cast;
mod shape;

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

pub(crate) use self::block::{Block, Width};
pub(crate) use self::cast::{bits_of, can_cast, cast, cast_bits};
pub(crate) use self::shape::{Shape, byte_len, closed};
use crate::error::{Error, Quoted, Result, err};

/// The type of a tensor's elements.
///
/// It prints as Rust spells it, and also parses the names of NumPy, PyTorch and safetensors.
///
/// ```
/// use paramtree::DType;
///
/// assert_eq!("torch.bfloat16".parse::<DType>()?.to_string(), "bf16");
/// # Ok::<(), paramtree::Error>(())
/// ```
// Tensors that serde has stored hold these discriminants, so they never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// [`f64`].
    F64 = 0,
    /// [`f32`].
    F32 = 1,
    /// [`half::f16`].
    F16 = 2,
    /// [`half::bf16`].
    BF16 = 3,
    /// [`float8::F8E4M3`], PyTorch's `float8_e4m3fn`. It has no infinity.
    F8E4M3 = 4,
    /// [`float8::F8E5M2`].
    F8E5M2 = 5,
    /// [`i64`].
    I64 = 6,
    /// [`i32`].
    I32 = 7,
    /// [`i16`].
    I16 = 8,
    /// [`i8`].
    I8 = 9,
    /// [`u64`].
    U64 = 10,
    /// [`u32`].
    U32 = 11,
    /// [`u16`].
    U16 = 12,
    /// [`u8`].
    U8 = 13,
    /// [`bool`], one byte each.
    Bool = 14,
}

impl DType {
    /// Every dtype. Later releases may add more.
    pub const ALL: &'static [Self] = {
        use DType::*;
        &[F64, F32, F16, BF16, F8E4M3, F8E5M2, I64, I32, I16, I8, U64, U32, U16, U8, Bool]
    };

    /// Bytes in one element.
    pub const fn size(self) -> usize {
        self.block().bytes
    }

    /// The unit in which elements are stored. All arithmetic on lengths goes through it.
    #[inline]
    pub(crate) const fn block(self) -> Block {
        self.row().1
    }

    /// Turns big-endian elements into little-endian ones.
    pub(crate) fn swap_bytes(self, elements: &mut [u8]) -> Result<()> {
        fn swap<const N: usize>(bytes: &mut [u8]) {
            bytes.as_chunks_mut::<N>().0.iter_mut().for_each(|number| number.reverse());
        }
        // This stops compiling when a class is added, since it is right only where an element is
        // one number. The two halves of a complex number would each need their own swap.
        let (Class::Float | Class::Integer | Class::Bool, block, _) = self.row();
        block.width().map(|width| match width {
            Width::One => {}
            Width::Two => swap::<2>(elements),
            Width::Four => swap::<4>(elements),
            Width::Eight => swap::<8>(elements),
        })
    }

    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self.row().0, Class::Float)
    }

    /// Whether this is an integer type. `bool` is not.
    pub const fn is_integer(self) -> bool {
        matches!(self.row().0, Class::Integer)
    }

    /// The attribute of the `torch` module that names this type.
    pub(crate) const fn torch_name(self) -> &'static str {
        self.names()[1]
    }

    /// How a safetensors header spells this type.
    pub(crate) const fn safetensors_name(self) -> &'static str {
        self.names()[2]
    }

    const fn names(self) -> &'static [&'static str] {
        self.row().2
    }

    /// Its class, its block, and its names: ours, PyTorch's, safetensors', and any others.
    const fn row(self) -> (Class, Block, &'static [&'static str]) {
        use Class::{Bool, Float, Integer};
        const fn each(bytes: usize) -> Block {
            Block { elements: 1, bytes }
        }
        match self {
            Self::F64 => (Float, each(8), &["f64", "float64", "F64", "double"]),
            Self::F32 => (Float, each(4), &["f32", "float32", "F32", "fp32"]),
            Self::F16 => (Float, each(2), &["f16", "float16", "F16", "fp16", "half"]),
            Self::BF16 => (Float, each(2), &["bf16", "bfloat16", "BF16"]),
            Self::F8E4M3 => (Float, each(1), &["f8_e4m3", "float8_e4m3fn", "F8_E4M3", "f8e4m3"]),
            Self::F8E5M2 => (Float, each(1), &["f8_e5m2", "float8_e5m2", "F8_E5M2", "f8e5m2"]),
            Self::I64 => (Integer, each(8), &["i64", "int64", "I64"]),
            Self::I32 => (Integer, each(4), &["i32", "int32", "I32"]),
            Self::I16 => (Integer, each(2), &["i16", "int16", "I16"]),
            Self::I8 => (Integer, each(1), &["i8", "int8", "I8"]),
            Self::U64 => (Integer, each(8), &["u64", "uint64", "U64"]),
            Self::U32 => (Integer, each(4), &["u32", "uint32", "U32"]),
            Self::U16 => (Integer, each(2), &["u16", "uint16", "U16"]),
            Self::U8 => (Integer, each(1), &["u8", "uint8", "U8"]),
            Self::Bool => (Bool, each(1), &["bool", "bool", "BOOL"]),
        }
    }
}

#[derive(Clone, Copy)]
enum Class {
    Float,
    Integer,
    Bool,
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.names()[0])
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.trim().to_ascii_lowercase();
        let name = match lower.as_str() {
            // Without `torch.`, these mean other widths to NumPy and to C.
            "torch.float" => "f32",
            "torch.long" => "i64",
            "torch.int" => "i32",
            "torch.short" => "i16",
            name => name.strip_prefix("torch.").unwrap_or(name),
        };
        Self::ALL.iter().copied().find(|dtype| dtype.names().contains(&name)).ok_or_else(|| {
            let valid: Vec<_> = Self::ALL.iter().map(|dtype| dtype.names()[0]).collect();
            err!(InvalidInput, "{} is not a dtype; use one of {}", Quoted(text), valid.join(", "))
        })
    }
}

impl Serialize for DType {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.names()[0])
    }
}

impl<'de> Deserialize<'de> for DType {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}

/// Whether every byte is a valid `bool`.
pub(crate) fn are_bools(bytes: &[u8]) -> bool {
    bytes.iter().copied().fold(0, u8::max) <= 1
}

/// Makes every byte a valid `bool`. A file, a kernel or a backend may have stored any other.
pub(crate) fn normalise_bools(bytes: &mut [u8]) {
    bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
}
