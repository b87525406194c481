//! The fields of one of the file's structures, read from front to back.

use super::checksum::lookup3;
use crate::error::{Error, Result, err};

/// How the file writes addresses and lengths, as its superblock says.
#[derive(Clone, Copy)]
pub(super) struct Encoding {
    pub address_bytes: usize,
    pub length_bytes: usize,
    /// Where in the file address 0 is.
    pub base: u64,
}

#[derive(Clone)]
pub(super) struct Block {
    /// What errors call it.
    name: &'static str,
    /// Where in the file it starts.
    start: u64,
    bytes: Vec<u8>,
    next: usize,
    encoding: Encoding,
}

impl Block {
    pub fn new(name: &'static str, start: u64, bytes: Vec<u8>, encoding: Encoding) -> Self {
        Self { name, start, bytes, next: 0, encoding }
    }

    /// Where in the file the next field is.
    pub fn position(&self) -> u64 {
        self.start + self.next as u64
    }

    pub fn left(&self) -> usize {
        self.bytes.len() - self.next
    }

    pub fn damaged(&self, fault: &str) -> Error {
        err!(Format, "the file is damaged: the {} at byte {} {fault}", self.name, self.start)
    }

    pub fn unknown_version(&self, version: u8) -> Error {
        let Self { name, start, .. } = self;
        err!(Format, "the {name} at byte {start} has version {version}, which cannot be read")
    }

    pub fn take(&mut self, len: usize) -> Result<&[u8]> {
        if len > self.left() {
            return Err(self.damaged("is too short"));
        }
        self.next += len;
        Ok(&self.bytes[self.next - len..self.next])
    }

    pub fn skip(&mut self, len: usize) -> Result<()> {
        self.take(len).map(drop)
    }

    /// The next `len` bytes, as a structure of their own.
    pub fn part(&mut self, name: &'static str, len: usize) -> Result<Self> {
        let (start, encoding) = (self.position(), self.encoding);
        Ok(Self::new(name, start, self.take(len)?.into(), encoding))
    }

    /// A little-endian number of `len` bytes.
    pub fn number(&mut self, len: usize) -> Result<u64> {
        if len > size_of::<u64>() {
            return Err(self.damaged("has a number of more than 64 bits"));
        }
        Ok(self.take(len)?.iter().rfold(0, |number, &digit| number << 8 | u64::from(digit)))
    }

    /// A [`number`](Self::number) that counts something in memory. One that is too large for that
    /// becomes `usize::MAX`, which fails whatever it is used for.
    pub fn count(&mut self, len: usize) -> Result<usize> {
        Ok(self.number(len)?.try_into().unwrap_or(usize::MAX))
    }

    pub fn byte(&mut self) -> Result<u8> {
        Ok(self.take(1)?[0])
    }

    pub fn length(&mut self) -> Result<u64> {
        self.number(self.encoding.length_bytes)
    }

    /// A place in the file, or `None` for the address of all ones, which means nowhere.
    pub fn optional_address(&mut self) -> Result<Option<u64>> {
        let Encoding { address_bytes, base, .. } = self.encoding;
        let (address, nowhere) =
            (self.number(address_bytes)?, u64::MAX >> (64 - 8 * address_bytes));
        Ok((address != nowhere).then(|| address.saturating_add(base)))
    }

    pub fn address(&mut self) -> Result<u64> {
        self.optional_address()?.ok_or_else(|| self.damaged("lacks an address"))
    }

    /// Text that ends in a NUL, and is padded to a multiple of `alignment` bytes.
    pub fn name(&mut self, alignment: usize) -> Result<String> {
        let name = self.name_at(self.next)?;
        let len = self.bytes[self.next..].iter().take_while(|&&byte| byte != 0).count();
        self.skip((len + 1).next_multiple_of(alignment)).map(|()| name)
    }

    /// The text from `offset` of the block up to a NUL.
    pub fn name_at(&self, offset: usize) -> Result<String> {
        self.bytes.get(offset..).map(text).ok_or_else(|| self.damaged("is too short"))
    }

    pub fn expect_signature(&mut self, signature: &[u8; 4]) -> Result<()> {
        if self.take(4)? == signature { Ok(()) } else { Err(self.damaged("lacks its signature")) }
    }

    pub fn expect_version(&mut self, expected: u8) -> Result<()> {
        let version = self.byte()?;
        if version == expected { Ok(()) } else { Err(self.unknown_version(version)) }
    }

    /// Verifies the checksum that ends the block, and drops it.
    pub fn verified(mut self) -> Result<Self> {
        let parts = self.bytes.split_last_chunk().filter(|(data, _)| data.len() >= self.next);
        let Some((data, &recorded)) = parts else { return Err(self.damaged("is too short")) };
        // A fuzzer cannot make checksums, and would never reach what they guard.
        if lookup3(data) != u32::from_le_bytes(recorded) && !cfg!(fuzzing) {
            return Err(self.damaged("fails its checksum"));
        }
        self.bytes.truncate(data.len());
        Ok(self)
    }
}

/// The text before the first NUL, if there is one.
pub(super) fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into()
}

/// The fewest bytes that hold `number`, which is how the format sizes many of its fields.
pub(super) fn bytes_for(number: u64) -> usize {
    number.max(1).ilog2() as usize / 8 + 1
}
