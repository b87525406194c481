//! Element types as run-time values, shapes, and casts.

mod block;
mod cast;
mod expand;
mod shape;
pub(crate) mod transpose;
mod vectors;

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

pub(crate) use self::block::Block;
pub(crate) use self::cast::{bits_of, can_cast, cast, cast_bits, cast_part};
pub(crate) use self::shape::{Shape, byte_len, closed, stored_len};
pub(crate) use self::vectors::vectorised;
use crate::error::{Error, Quoted, Result, bail, err};

/// The type of a tensor's elements.
///
/// It prints as Rust or its own format spells it, in lower case, and also parses the names of NumPy,
/// PyTorch and safetensors.
///
/// ```
/// use paramtree::DType;
///
/// assert_eq!("torch.bfloat16".parse::<DType>()?.to_string(), "bf16");
/// # Ok::<(), paramtree::Error>(())
/// ```
// Tensors that serde has stored hold these discriminants, so they never change, and stay under 50.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[expect(non_camel_case_types, reason = "the block types keep GGUF's names")]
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
    /// A complex number of two `f32`s, PyTorch's `complex64`.
    C64 = 15,
    /// A complex number of two `f64`s.
    C128 = 16,
    /// Four bits, with two of exponent. The first of a byte's two elements is in its low bits.
    F4 = 17,
    /// Six bits, with two of exponent. Four elements take three bytes, from the low bits up.
    F6E2M3 = 18,
    /// Six bits, with three of exponent.
    F6E3M2 = 19,
    /// A power of two, as microscaling formats use for their scales.
    F8E8M0 = 20,
    /// PyTorch's `float8_e4m3fnuz`. It has no infinity and no negative zero.
    F8E4M3Fnuz = 21,
    /// PyTorch's `float8_e5m2fnuz`.
    F8E5M2Fnuz = 22,
    /// GGUF's blocks of 32 elements in 18 bytes.
    Q4_0 = 23,
    /// GGUF's blocks of 32 elements in 20 bytes.
    Q4_1 = 24,
    /// GGUF's blocks of 32 elements in 22 bytes.
    Q5_0 = 25,
    /// GGUF's blocks of 32 elements in 24 bytes.
    Q5_1 = 26,
    /// GGUF's blocks of 32 elements in 34 bytes.
    Q8_0 = 27,
    /// GGUF's blocks of 256 elements in 84 bytes.
    Q2_K = 28,
    /// GGUF's blocks of 256 elements in 110 bytes.
    Q3_K = 29,
    /// GGUF's blocks of 256 elements in 144 bytes.
    Q4_K = 30,
    /// GGUF's blocks of 256 elements in 176 bytes.
    Q5_K = 31,
    /// GGUF's blocks of 256 elements in 210 bytes.
    Q6_K = 32,
    /// GGUF's blocks of 256 elements in 66 bytes.
    IQ2_XXS = 33,
    /// GGUF's blocks of 256 elements in 74 bytes.
    IQ2_XS = 34,
    /// GGUF's blocks of 256 elements in 98 bytes.
    IQ3_XXS = 35,
    /// GGUF's blocks of 256 elements in 50 bytes.
    IQ1_S = 36,
    /// GGUF's blocks of 32 elements in 18 bytes.
    IQ4_NL = 37,
    /// GGUF's blocks of 256 elements in 110 bytes.
    IQ3_S = 38,
    /// GGUF's blocks of 256 elements in 82 bytes.
    IQ2_S = 39,
    /// GGUF's blocks of 256 elements in 136 bytes.
    IQ4_XS = 40,
    /// GGUF's blocks of 256 elements in 56 bytes.
    IQ1_M = 41,
    /// GGUF's blocks of 256 elements in 54 bytes.
    TQ1_0 = 42,
    /// GGUF's blocks of 256 elements in 66 bytes.
    TQ2_0 = 43,
    /// GGUF's blocks of 32 elements in 17 bytes.
    MXFP4 = 44,
    /// GGUF's blocks of 64 elements in 36 bytes.
    NVFP4 = 45,
}

impl DType {
    /// Every dtype. Later releases may add more.
    pub const ALL: &'static [Self] = {
        use DType::*;
        &[
            F64, F32, F16, BF16, F8E4M3, F8E5M2, I64, I32, I16, I8, U64, U32, U16, U8, Bool, C64,
            C128, F4, F6E2M3, F6E3M2, F8E8M0, F8E4M3Fnuz, F8E5M2Fnuz, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0,
            Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ2_XXS, IQ2_XS, IQ3_XXS, IQ1_S, IQ4_NL, IQ3_S, IQ2_S,
            IQ4_XS, IQ1_M, TQ1_0, TQ2_0, MXFP4, NVFP4,
        ]
    };

    /// Bytes in one element, or in one block if [`block_len`](Self::block_len) is more than 1.
    pub const fn size(self) -> usize {
        self.block().bytes
    }

    /// How many elements are packed together, and cannot be cut apart: 1 for most types.
    pub const fn block_len(self) -> usize {
        self.block().elements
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
        match (self.row().0, self.size()) {
            (_, 1) => {}
            (Class::Quantized, _) => bail!(Format, "big-endian {self} blocks cannot be read"),
            // The two halves of a complex number keep their places.
            (Class::Complex, 8) | (_, 4) => swap::<4>(elements),
            (_, 2) => swap::<2>(elements),
            _ => swap::<8>(elements),
        }
        Ok(())
    }

    /// Whether this is a floating-point type that a [`Tensor`](crate::Tensor) can hold.
    pub const fn is_float(self) -> bool {
        matches!(self.row().0, Class::Float)
    }

    /// Whether this is a narrow float or a block type that Rust has no type for. It casts to any
    /// [float](Self::is_float), and nothing casts to it.
    pub const fn is_quantized(self) -> bool {
        matches!(self.row().0, Class::Quantized)
    }

    /// Whether it is a float of at most eight bits, as the codes of a scaled weight are.
    pub(crate) const fn is_narrow(self) -> bool {
        self.is_real() && self.size() <= self.block_len()
    }

    /// Whether some [`Element`](crate::Element) has it.
    pub(crate) const fn has_rust_type(self) -> bool {
        !matches!(self.row().0, Class::Complex | Class::Quantized)
    }

    /// Whether it stands for real numbers, and so casts to floats.
    pub(crate) const fn is_real(self) -> bool {
        self.is_float() || self.is_quantized()
    }

    /// Whether this is an integer type. `bool` is not.
    pub const fn is_integer(self) -> bool {
        matches!(self.row().0, Class::Integer)
    }

    /// The attribute of the `torch` module that names this type, if its elements are the same there.
    pub(crate) fn torch_name(self) -> Option<&'static str> {
        self.names().get(1).copied().filter(|name| !name.is_empty())
    }

    /// The type that NumPy or `ml_dtypes` calls `name`. PyTorch has taken its names from them.
    pub(crate) fn from_numpy_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|dtype| dtype.torch_name() == Some(name))
    }

    /// How a safetensors header spells this type, if it has it.
    pub(crate) fn safetensors_name(self) -> Option<&'static str> {
        self.names().get(2).copied()
    }

    const fn names(self) -> &'static [&'static str] {
        self.row().2
    }

    /// Its class, its block, and its names: ours, PyTorch's, safetensors', and any others.
    const fn row(self) -> (Class, Block, &'static [&'static str]) {
        use Class::{Bool, Complex, Float, Integer, Quantized};
        const fn packed(elements: usize, bytes: usize) -> Block {
            Block { elements, bytes }
        }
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
            Self::C64 => (Complex, each(8), &["c64", "complex64", "C64"]),
            Self::C128 => (Complex, each(16), &["c128", "complex128"]),
            Self::F4 => (Quantized, packed(2, 1), &["f4", "", "F4"]),
            Self::F6E2M3 => (Quantized, packed(4, 3), &["f6_e2m3", "", "F6_E2M3"]),
            Self::F6E3M2 => (Quantized, packed(4, 3), &["f6_e3m2", "", "F6_E3M2"]),
            Self::F8E8M0 => (Quantized, each(1), &["f8_e8m0", "float8_e8m0fnu", "F8_E8M0"]),
            Self::F8E4M3Fnuz => {
                (Quantized, each(1), &["f8_e4m3fnuz", "float8_e4m3fnuz", "F8_E4M3FNUZ"])
            }
            Self::F8E5M2Fnuz => {
                (Quantized, each(1), &["f8_e5m2fnuz", "float8_e5m2fnuz", "F8_E5M2FNUZ"])
            }
            Self::Q4_0 => (Quantized, packed(32, 18), &["q4_0"]),
            Self::Q4_1 => (Quantized, packed(32, 20), &["q4_1"]),
            Self::Q5_0 => (Quantized, packed(32, 22), &["q5_0"]),
            Self::Q5_1 => (Quantized, packed(32, 24), &["q5_1"]),
            Self::Q8_0 => (Quantized, packed(32, 34), &["q8_0"]),
            Self::Q2_K => (Quantized, packed(256, 84), &["q2_k"]),
            Self::Q3_K => (Quantized, packed(256, 110), &["q3_k"]),
            Self::Q4_K => (Quantized, packed(256, 144), &["q4_k"]),
            Self::Q5_K => (Quantized, packed(256, 176), &["q5_k"]),
            Self::Q6_K => (Quantized, packed(256, 210), &["q6_k"]),
            Self::IQ2_XXS => (Quantized, packed(256, 66), &["iq2_xxs"]),
            Self::IQ2_XS => (Quantized, packed(256, 74), &["iq2_xs"]),
            Self::IQ3_XXS => (Quantized, packed(256, 98), &["iq3_xxs"]),
            Self::IQ1_S => (Quantized, packed(256, 50), &["iq1_s"]),
            Self::IQ4_NL => (Quantized, packed(32, 18), &["iq4_nl"]),
            Self::IQ3_S => (Quantized, packed(256, 110), &["iq3_s"]),
            Self::IQ2_S => (Quantized, packed(256, 82), &["iq2_s"]),
            Self::IQ4_XS => (Quantized, packed(256, 136), &["iq4_xs"]),
            Self::IQ1_M => (Quantized, packed(256, 56), &["iq1_m"]),
            Self::TQ1_0 => (Quantized, packed(256, 54), &["tq1_0"]),
            Self::TQ2_0 => (Quantized, packed(256, 66), &["tq2_0"]),
            Self::MXFP4 => (Quantized, packed(32, 17), &["mxfp4"]),
            Self::NVFP4 => (Quantized, packed(64, 36), &["nvfp4"]),
        }
    }
}

#[derive(Clone, Copy)]
enum Class {
    Float,
    Integer,
    Bool,
    Complex,
    Quantized,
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
        let is_named = |dtype: &Self| !name.is_empty() && dtype.names().contains(&name);
        Self::ALL.iter().copied().find(is_named).ok_or_else(|| {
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
