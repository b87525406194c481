//! The superblock, and the one way in which the file's other structures are read.

use std::cell::Cell;

use super::block::{Block, Encoding};
use super::checksum::CHECKSUM_BYTES;
use crate::error::{Result, bail};
use crate::format::Budget;
use crate::store::Input;

pub(super) const MAGIC: &[u8] = b"\x89HDF\r\n\x1a\n";

/// What a read counts for beside its length, so that the budget bounds the number of reads too.
const READ_COST: u64 = 256;

/// Structures point at one another, in a hostile file in circles or many at one. Every read counts
/// against the budget, which so ends any walk.
pub(super) struct File<'a> {
    pub input: &'a Input,
    pub budget: &'a Budget,
    pub encoding: Encoding,
    /// The object header of the root group.
    pub root: u64,
    /// The stored bytes of the chunks that have been listed.
    chunk_bytes: Cell<u64>,
}

/// Where the superblock is: at the start, or after a user's block of 512, 1,024, 2,048, ... bytes.
pub(super) fn find_superblock(input: &Input) -> Result<Option<u64>> {
    let places = std::iter::successors(Some(0_u64), |place| place.max(&256).checked_mul(2));
    for place in places.take_while(|&place| place < input.len()) {
        if input.read_up_to(place, MAGIC.len() as u64)? == MAGIC {
            return Ok(Some(place));
        }
    }
    Ok(None)
}

impl<'a> File<'a> {
    pub fn open(input: &'a Input, budget: &'a Budget) -> Result<Self> {
        let Some(base) = find_superblock(input)? else {
            bail!(Format, "the file is truncated or damaged: it has no HDF5 superblock");
        };
        let encoding = Encoding { address_bytes: 8, length_bytes: 8, base };
        let mut file = Self { input, budget, encoding, root: 0, chunk_bytes: Cell::new(0) };

        let mut start = file.read("superblock", base, 16)?;
        start.skip(MAGIC.len())?;
        let version = start.byte()?;
        // Before the two sizes come some versions, and after them flags and the B-trees' widths.
        let (before, fixed) = match version {
            0 => (4, 24),
            1 => (4, 28),
            2 | 3 => (0, 12),
            _ => return Err(start.unknown_version(version)),
        };
        start.skip(before)?;
        let (address_bytes, length_bytes) = (start.count(1)?, start.count(1)?);
        if ![address_bytes, length_bytes].iter().all(|bytes| [2, 4, 8].contains(bytes)) {
            return Err(start.damaged("gives addresses or lengths an odd size"));
        }
        file.encoding = Encoding { address_bytes, length_bytes, base };

        // The old kind has the root in an entry of a symbol table, after one more address.
        let (mut block, before_root) = match version {
            0 | 1 => {
                let len = fixed + 5 * address_bytes + length_bytes;
                (file.read("superblock", base, len)?, address_bytes + length_bytes)
            }
            _ => (file.read_verified("superblock", base, fixed + 4 * address_bytes)?, 0),
        };
        block.skip(fixed)?;
        let written_base = block.number(address_bytes)?;
        block.skip(address_bytes)?;
        // A user's block may have been put in front since.
        let len = block.number(address_bytes)?.saturating_sub(written_base);
        input.require(len.saturating_add(base))?;
        block.skip(before_root)?;
        file.root = block.address()?;
        Ok(file)
    }

    /// The structure of `len` bytes at `start`, which errors call `name`.
    pub fn read(&self, name: &'static str, start: u64, len: impl TryInto<u64>) -> Result<Block> {
        let len = len.try_into().unwrap_or(u64::MAX);
        self.input.require(start.saturating_add(len))?;
        self.budget.spend(len.saturating_add(READ_COST))?;
        Ok(Block::new(name, start, self.input.read_up_to(start, len)?, self.encoding))
    }

    /// The same for one that has a checksum after its `len` bytes.
    pub fn read_verified(&self, name: &'static str, start: u64, len: usize) -> Result<Block> {
        self.read(name, start, len.saturating_add(CHECKSUM_BYTES))?.verified()
    }

    /// The same for one that starts with `signature` and a version of 0, which `len` leaves out.
    pub fn read_signed(
        &self,
        name: &'static str,
        signature: &[u8; 4],
        start: u64,
        len: usize,
    ) -> Result<Block> {
        let mut block = self.read_verified(name, start, len.saturating_add(SIGNATURE_BYTES))?;
        block.expect_signature(signature)?;
        block.expect_version(0).map(|()| block)
    }

    /// Takes note of a chunk. If chunks could share bytes, a small file would decode to any size.
    pub fn claim_chunk(&self, start: u64, len: u64) -> Result<()> {
        self.input.require(start.saturating_add(len))?;
        self.chunk_bytes.update(|bytes| bytes.saturating_add(len.max(1)));
        if self.chunk_bytes.get() > self.input.len() {
            bail!(Format, "the file is damaged: its chunks overlap");
        }
        Ok(())
    }
}

/// The bytes of a signature and a version.
pub(super) const SIGNATURE_BYTES: usize = 5;
