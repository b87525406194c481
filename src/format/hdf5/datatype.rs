//! What a dataset's elements are.

use super::block::{Block, bytes_for, text};
use super::file::File;
use super::heap::GlobalHeap;
use crate::dtype::DType;
use crate::error::Result;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Number {
    pub dtype: DType,
    pub big_endian: bool,
}

pub(super) enum Datatype {
    Number(Number),
    /// So many bytes, of a type that HDF5 does not know.
    Opaque(usize),
    Text(Text),
    /// What its elements are called.
    Unreadable(&'static str),
}

#[derive(Clone, Copy)]
pub(super) enum Text {
    /// Each string has so many bytes.
    Fixed(usize),
    /// Each string lies in the global heap.
    Varying,
}

/// What every datatype starts with.
struct Prefix {
    class: u8,
    version: u8,
    /// Their meaning depends on the class.
    flags: u64,
    size: usize,
}

const INTEGER: u8 = 0;
const FLOAT: u8 = 1;
const STRING: u8 = 3;
const BIT_FIELD: u8 = 4;
const OPAQUE: u8 = 5;
const COMPOUND: u8 = 6;
const REFERENCE: u8 = 7;
const ENUM: u8 = 8;
const VARYING: u8 = 9;
const ARRAY: u8 = 10;
const COMPLEX: u8 = 11;

impl Datatype {
    pub fn parse(message: &mut Block) -> Result<Self> {
        let prefix = Prefix::parse(message)?;
        let number_or = |number: Option<Number>, elements| match number {
            Some(number) if number.dtype.size() == prefix.size => Self::Number(number),
            _ => Self::Unreadable(elements),
        };
        Ok(match prefix.class {
            INTEGER | BIT_FIELD => number_or(prefix.real(message)?, "integers of an unusual width"),
            FLOAT => number_or(prefix.real(message)?, "floats of an unusual layout"),
            ENUM => number_or(prefix.enumeration(message)?, "an unusual enumeration"),
            COMPOUND => number_or(prefix.complex_pair(message)?, "records"),
            COMPLEX => number_or(real(message)?.and_then(complex), "unusual complex numbers"),
            OPAQUE => Self::Opaque(prefix.size),
            STRING => Self::Text(Text::Fixed(prefix.size)),
            VARYING if prefix.flags & 0xf == 1 => Self::Text(Text::Varying),
            VARYING => Self::Unreadable("sequences of varying length"),
            REFERENCE => Self::Unreadable("references"),
            ARRAY => Self::Unreadable("arrays"),
            _ => Self::Unreadable("an unknown class of type"),
        })
    }
}

impl Text {
    /// The string that `element` starts with.
    pub fn decode(
        self,
        file: &File<'_>,
        heap: &mut GlobalHeap,
        element: &mut Block,
    ) -> Result<String> {
        match self {
            Self::Fixed(len) => element.take(len).map(text),
            Self::Varying => heap.string(file, element),
        }
    }
}

impl Prefix {
    fn parse(message: &mut Block) -> Result<Self> {
        let (first, flags, size) = (message.byte()?, message.number(3)?, message.count(4)?);
        Ok(Self { class: first & 0xf, version: first >> 4, flags, size })
    }

    /// An integer or a float that uses all of its bits in the usual way.
    fn real(&self, message: &mut Block) -> Result<Option<Number>> {
        const BIG_ENDIAN: u64 = 1;
        const SIGNED: u64 = 1 << 3;
        const VAX_ORDER: u64 = 1 << 6;

        if ![INTEGER, BIT_FIELD, FLOAT].contains(&self.class) {
            return Ok(None);
        }
        let (first_bit, bits) = (message.count(2)?, message.count(2)?);
        let dtype = if self.class == FLOAT {
            // The exponent's first bit and width, the mantissa's, and the exponent's bias.
            let layout = [message.byte()?, message.byte()?, message.byte()?, message.byte()?];
            match (bits, layout, message.number(4)?) {
                _ if self.flags & VAX_ORDER != 0 => return Ok(None),
                (16, [10, 5, 0, 10], 15) => DType::F16,
                (16, [7, 8, 0, 7], 127) => DType::BF16,
                (32, [23, 8, 0, 23], 127) => DType::F32,
                (64, [52, 11, 0, 52], 1023) => DType::F64,
                _ => return Ok(None),
            }
        } else {
            let (unsigned, signed) = match bits {
                8 => (DType::U8, DType::I8),
                16 => (DType::U16, DType::I16),
                32 => (DType::U32, DType::I32),
                64 => (DType::U64, DType::I64),
                _ => return Ok(None),
            };
            if self.flags & SIGNED == 0 { unsigned } else { signed }
        };
        let number = Number { dtype, big_endian: self.flags & BIG_ENDIAN != 0 };
        Ok((first_bit == 0 && dtype.size() == self.size).then_some(number))
    }

    /// h5py stores bools as an enumeration. Any other reads as its integers.
    fn enumeration(&self, message: &mut Block) -> Result<Option<Number>> {
        let base = real(message)?;
        let is_bool = base.is_some_and(|base| base.dtype.size() == 1)
            && self.members() == 2
            && [self.member_name(message)?, self.member_name(message)?] == ["FALSE", "TRUE"]
            && message.take(2)? == [0, 1];
        Ok(if is_bool { Some(Number { dtype: DType::Bool, big_endian: false }) } else { base })
    }

    /// h5py stores a complex number as a record of `r` and `i`.
    fn complex_pair(&self, message: &mut Block) -> Result<Option<Number>> {
        let mut member = |name: &str, offset: usize| {
            let is_named = self.member_name(message)? == name;
            let offset_bytes = if self.version < 3 { 4 } else { bytes_for(self.size as u64) };
            let is_placed = message.count(offset_bytes)? == offset;
            // The first version lets a member have axes.
            message.skip(if self.version == 1 { 28 } else { 0 })?;
            if is_named && is_placed { real(message) } else { Ok(None) }
        };
        if self.members() != 2 {
            return Ok(None);
        }
        let Some(part) = member("r", 0)? else { return Ok(None) };
        Ok(member("i", part.dtype.size())?.filter(|other| *other == part).and_then(complex))
    }

    fn members(&self) -> u64 {
        self.flags & 0xffff
    }

    fn member_name(&self, message: &mut Block) -> Result<String> {
        message.name(if self.version < 3 { 8 } else { 1 })
    }
}

/// A datatype inside another. Only a real number is taken, so nothing here recurses.
fn real(message: &mut Block) -> Result<Option<Number>> {
    Prefix::parse(message)?.real(message)
}

fn complex(part: Number) -> Option<Number> {
    match part.dtype {
        DType::F32 => Some(Number { dtype: DType::C64, ..part }),
        DType::F64 => Some(Number { dtype: DType::C128, ..part }),
        _ => None,
    }
}
