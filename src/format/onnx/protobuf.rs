//! Protocol Buffers, a field at a time. Its libraries would copy each tensor's data to get past it.

use std::ops::Range;

use crate::catalog::read::varint;
use crate::error::{Result, bail};
use crate::format::scanner::Scanner;

/// The fields of a message that are still to be read.
pub(super) struct Message(pub Range<u64>);

pub(super) struct Field {
    pub number: u64,
    wire_type: WireType,
    /// Where its value lies.
    bytes: Range<u64>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum WireType {
    Varint,
    Fixed32,
    Fixed64,
    /// Text, bytes, a message, or a packed run of numbers.
    Delimited,
}

impl Message {
    pub fn next(&mut self, scanner: &mut Scanner<'_>) -> Result<Option<Field>> {
        let Range { start, end } = self.0;
        if start == end {
            return Ok(None);
        }
        scanner.position = start;
        let tag = varint(|| scanner.byte())?;
        let (number, value_start) = (tag >> 3, scanner.position);
        let (wire_type, bytes) = match (number, tag & 7) {
            (1.., 0) => {
                varint(|| scanner.byte())?;
                (WireType::Varint, value_start..scanner.position)
            }
            (1.., 1) => (WireType::Fixed64, scanner.skip(8)?),
            (1.., 2) => {
                let len = varint(|| scanner.byte())?;
                (WireType::Delimited, scanner.skip(len)?)
            }
            (1.., 5) => (WireType::Fixed32, scanner.skip(4)?),
            _ => bail!(Format, "the file is damaged: byte {start} starts no field"),
        };
        if bytes.end > end {
            bail!(Format, "the file is damaged: the field at byte {start} runs past its message");
        }
        self.0.start = bytes.end;
        Ok(Some(Field { number, wire_type, bytes }))
    }
}

impl Field {
    pub fn integer(&self, scanner: &mut Scanner<'_>) -> Result<u64> {
        scanner.position = self.of_type(WireType::Varint)?.start;
        varint(|| scanner.byte())
    }

    pub fn message(&self) -> Result<Message> {
        self.of_type(WireType::Delimited).map(Message)
    }

    pub fn text(&self, scanner: &mut Scanner<'_>) -> Result<String> {
        scanner.position = self.of_type(WireType::Delimited)?.start;
        scanner.text(self.bytes.end - self.bytes.start)
    }

    /// A name and its text, as the entries of a map have them.
    pub fn text_pair(&self, scanner: &mut Scanner<'_>) -> Result<(String, String)> {
        let (mut entry, mut name, mut text) = (self.message()?, String::new(), String::new());
        while let Some(field) = entry.next(scanner)? {
            match field.number {
                1 => name = field.text(scanner)?,
                2 => text = field.text(scanner)?,
                _ => {}
            }
        }
        Ok((name, text))
    }

    /// Where the numbers of a repeated field lie: a packed run, or just one of the type `single`.
    pub fn numbers(&self, single: WireType) -> Result<Range<u64>> {
        self.of_type(if self.wire_type == single { single } else { WireType::Delimited })
    }

    /// Where its value lies, which must be of the type `expected`.
    pub fn of_type(&self, expected: WireType) -> Result<Range<u64>> {
        if self.wire_type != expected {
            let (number, start) = (self.number, self.bytes.start);
            bail!(Format, "the file is damaged: field {number}, at byte {start}, has a wrong type");
        }
        Ok(self.bytes.clone())
    }
}
