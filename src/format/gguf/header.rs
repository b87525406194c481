//! The numbers, strings and values at the front of a GGUF file.

use std::io::{BufReader, Read};

use rawzip::RangeReader;

use super::types::Kind;
use crate::error::{Bytes, Error, Result, bail, err};
use crate::format::Budget;
use crate::limits;
use crate::memory::zeroed_vec;
use crate::store::Input;
use crate::value::Plain;

/// Reads the header from front to back. Nothing says how long it is.
pub(super) struct Header<'a> {
    input: &'a Input,
    bytes: BufReader<RangeReader<&'a Input>>,
    budget: &'a Budget,
    pub position: u64,
}

impl<'a> Header<'a> {
    pub fn new(input: &'a Input, budget: &'a Budget) -> Self {
        let bytes = BufReader::with_capacity(64 << 10, RangeReader::new(input, 0..input.len()));
        Self { input, bytes, budget, position: 0 }
    }

    /// Fails unless `len` more bytes may follow.
    fn expect(&self, len: u64) -> Result<()> {
        let (end, limit) =
            (self.position.saturating_add(len), self.budget.raised(limits::HEADER_BYTES));
        self.input.require(end)?;
        if end > limit {
            bail!(
                Limit,
                "the header is longer than the limit of {}; {}",
                Bytes(limit),
                limits::HOW_TO_RAISE
            );
        }
        Ok(())
    }

    fn fill(&mut self, out: &mut [u8]) -> Result<()> {
        self.expect(out.len() as u64)?;
        self.position += out.len() as u64;
        self.bytes.read_exact(out).map_err(|error| error.downcast().unwrap_or_else(Error::from))
    }

    pub fn u32(&mut self) -> Result<u32> {
        let mut bytes = [0; 4];
        self.fill(&mut bytes).map(|()| u32::from_le_bytes(bytes))
    }

    pub fn u64(&mut self) -> Result<u64> {
        let mut bytes = [0; 8];
        self.fill(&mut bytes).map(|()| u64::from_le_bytes(bytes))
    }

    /// A number of items, each of which takes at least `stored` bytes here and `held` in memory.
    pub fn count(&mut self, stored: usize, held: usize) -> Result<usize> {
        let count = self.u64()?;
        self.expect(count.saturating_mul(stored as u64))?;
        self.budget.spend(count.saturating_mul(held as u64))?;
        Ok(count as usize)
    }

    fn string(&mut self) -> Result<Vec<u8>> {
        let mut bytes = zeroed_vec(self.count(1, 1)?)?;
        self.fill(&mut bytes).map(|()| bytes)
    }

    pub fn key(&mut self) -> Result<String> {
        let at = self.position;
        String::from_utf8(self.string()?)
            .map_err(|_| err!(Format, "the key at byte {at} is not UTF-8"))
    }

    fn kind(&mut self) -> Result<Kind> {
        let number = self.u32()?;
        Kind::from_number(number).ok_or_else(|| err!(Format, "{number} is no GGUF type of value"))
    }

    /// A value, and its kind or that of its innermost items.
    pub fn value(&mut self) -> Result<(Plain, Kind)> {
        let kind = self.kind()?;
        self.item(kind, 0)
    }

    fn item(&mut self, kind: Kind, depth: usize) -> Result<(Plain, Kind)> {
        let value = match kind {
            Kind::Scalar(dtype) => {
                let bytes = &mut [0; 8][..dtype.size()];
                self.fill(bytes)?;
                Plain::from_element(dtype, bytes)?
            }
            // Some vocabularies have tokens that are part of a character.
            Kind::Text => String::from_utf8(self.string()?)
                .map_or_else(|error| Plain::Bytes(error.into_bytes()), Plain::Str),
            Kind::Array if depth == limits::NESTING => {
                bail!(Limit, "it is nested more than {depth} levels deep")
            }
            Kind::Array => {
                let (kind, count) = (self.kind()?, self.count(1, size_of::<Plain>())?);
                let (mut items, mut innermost) = (Vec::new(), kind);
                for _ in 0..count {
                    let item;
                    (item, innermost) = self.item(kind, depth + 1)?;
                    items.push(item);
                }
                return Ok((Plain::Seq(items), innermost));
            }
        };
        Ok((value, kind))
    }
}
