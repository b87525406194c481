//! MessagePack, an item at a time. Its libraries would copy each array's data to get past it.

use crate::error::{Result, bail};
use crate::format::scanner::Scanner;
use crate::value::Plain;

/// A whole scalar, or the start of something whose content follows.
pub(super) enum Item {
    Scalar(Plain),
    /// So many bytes follow.
    Bytes(u64),
    /// So many items follow.
    List(u64),
    /// So many pairs of a key and a value follow.
    Map(u64),
    /// `len` bytes follow, in a form that the writer has given the number `code`.
    Extension {
        code: u8,
        len: u64,
    },
}

pub(super) fn next(scanner: &mut Scanner<'_>) -> Result<Item> {
    let marker = scanner.byte()?;
    // The markers of a family differ in the width of the number after them, which doubles each time.
    let mut number = |narrowest: u8, bytes: u64| -> Result<u64> {
        let digits = scanner.take(bytes << (marker - narrowest))?;
        Ok(digits.iter().fold(0, |number, &digit| number << 8 | u64::from(digit)))
    };
    let scalar = match marker {
        0x00..=0x7f | 0xe0..=0xff => Plain::Int(marker.cast_signed().into()),
        0x80..=0x8f => return Ok(Item::Map((marker - 0x80).into())),
        0x90..=0x9f => return Ok(Item::List((marker - 0x90).into())),
        0xa0..=0xbf => Plain::Str(scanner.text((marker - 0xa0).into())?),
        0xc0 => Plain::Null,
        0xc1 => bail!(Format, "the file is damaged: byte {} starts no item", scanner.position - 1),
        0xc2 | 0xc3 => Plain::Bool(marker == 0xc3),
        0xc4..=0xc6 => return number(0xc4, 1).map(Item::Bytes),
        0xc7..=0xc9 => return Ok(Item::Extension { len: number(0xc7, 1)?, code: scanner.byte()? }),
        0xca => Plain::F32(f32::from_bits(number(0xca, 4)? as u32)),
        0xcb => Plain::F64(f64::from_bits(number(0xcb, 8)?)),
        0xcc..=0xcf => Plain::Int(number(0xcc, 1)?.into()),
        0xd0..=0xd3 => {
            let unused_bits = 64 - (8 << (marker - 0xd0));
            Plain::Int(((number(0xd0, 1)? << unused_bits).cast_signed() >> unused_bits).into())
        }
        0xd4..=0xd8 => {
            return Ok(Item::Extension { len: 1 << (marker - 0xd4), code: scanner.byte()? });
        }
        0xd9..=0xdb => Plain::Str(number(0xd9, 1).and_then(|len| scanner.text(len))?),
        0xdc | 0xdd => return number(0xdc, 2).map(Item::List),
        0xde | 0xdf => return number(0xde, 2).map(Item::Map),
    };
    Ok(Item::Scalar(scalar))
}
