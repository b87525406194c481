//! The fractal heap, which holds a large group's links, and the global heap, which holds strings.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::block::{Block, text};
use super::file::{File, SIGNATURE_BYTES};
use crate::error::{Result, bail, err};

/// One range of offsets, laid over a table of blocks. The blocks of the first two rows have
/// `first_block_bytes`, and those of each further row twice as many as the last. A block that is
/// larger than `largest_block_bytes` is such a table again.
pub(super) struct FractalHeap {
    header: Block,
    columns: u64,
    first_block_bytes: u64,
    largest_block_bytes: u64,
    offset_bytes: usize,
    root: Option<u64>,
    root_is_table: bool,
}

impl FractalHeap {
    pub fn read(file: &File<'_>, address: u64) -> Result<Self> {
        let (addresses, lengths) = (file.encoding.address_bytes, file.encoding.length_bytes);
        // Only free space and counts lie between the sizes at its start and the table's.
        let before_table = 9 + 10 * lengths + 2 * addresses;
        let len = before_table + 8 + 2 * lengths + addresses;
        let mut start = file.read("fractal heap", address, SIGNATURE_BYTES + 4)?;
        start.skip(SIGNATURE_BYTES + 2)?;
        if start.number(2)? != 0 {
            bail!(Format, "its links are compressed, and cannot be read");
        }
        let mut header = file.read_signed("fractal heap", b"FRHP", address, len)?;
        header.skip(before_table)?;
        let (columns, first_block_bytes) = (header.number(2)?, header.length()?);
        let (largest_block_bytes, offset_bits) = (header.length()?, header.count(2)?);
        header.skip(2)?;
        let (root, root_is_table) = (header.optional_address()?, header.number(2)? > 0);
        if columns.checked_mul(first_block_bytes).is_none_or(|row| !row.is_power_of_two())
            || largest_block_bytes < first_block_bytes
        {
            return Err(header.damaged("has blocks of odd sizes"));
        }
        let offset_bytes = offset_bits.div_ceil(8);
        Ok(Self {
            header,
            columns,
            first_block_bytes,
            largest_block_bytes,
            offset_bytes,
            root,
            root_is_table,
        })
    }

    /// The object that `id` names, or `None` if it lies outside the blocks. Only an object of
    /// several kilobytes does, or one too short to be a message.
    pub fn get(&self, file: &File<'_>, name: &'static str, mut id: Block) -> Result<Option<Block>> {
        if id.byte()? != 0 {
            return Ok(None);
        }
        let (mut offset, len) = (id.number(self.offset_bytes)?, id.number(id.left())?);
        let mut block = self.root.ok_or_else(|| self.header.damaged("lacks an object"))?;
        let mut is_table = self.root_is_table;
        while is_table {
            let (place, block_bytes, within) = self.locate(offset);
            let address_bytes = file.encoding.address_bytes;
            let before = SIGNATURE_BYTES + address_bytes + self.offset_bytes;
            let entry = block.saturating_add(before as u64 + place * address_bytes as u64);
            block = file.read("fractal heap", entry, address_bytes)?.address()?;
            // Past the first row the offset shrinks, so this ends.
            (offset, is_table) = (within, block_bytes > self.largest_block_bytes);
        }
        file.read(name, block.saturating_add(offset), len).map(Some)
    }

    /// The place in a table of the block that holds `offset`, its size, and the offset within it.
    fn locate(&self, offset: u64) -> (u64, u64, u64) {
        let first_row_bytes = self.columns * self.first_block_bytes;
        let (row, row_start, block_bytes) = match (offset / first_row_bytes).checked_ilog2() {
            None => (0, 0, self.first_block_bytes),
            Some(log) => (log + 1, first_row_bytes << log, self.first_block_bytes << log),
        };
        let column = (offset - row_start) / block_bytes;
        (u64::from(row) * self.columns + column, block_bytes, offset % block_bytes)
    }
}

/// The collections of the global heap that have been read, each with its objects by number.
#[derive(Default)]
pub(super) struct GlobalHeap(HashMap<u64, HashMap<u64, Block>>);

impl GlobalHeap {
    /// The string that an element of varying length points at.
    pub fn string(&mut self, file: &File<'_>, element: &mut Block) -> Result<String> {
        let len = element.count(4)?;
        if len == 0 {
            return Ok(String::new());
        }
        let (address, number) = (element.address()?, element.number(4)?);
        let objects = match self.0.entry(address) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(collection(file, address)?),
        };
        let missing =
            || err!(Format, "the file is damaged: the heap at byte {address} lacks a string");
        let object = objects.get(&number).ok_or_else(missing)?;
        file.budget.spend(object.left() as u64)?;
        object.clone().take(len).map(text)
    }
}

fn collection(file: &File<'_>, address: u64) -> Result<HashMap<u64, Block>> {
    const NAME: &str = "global heap";
    /// The collection and each object start with 8 bytes and a length, padded to this.
    const PREFIX_BYTES: usize = 16;

    let mut start = file.read(NAME, address, PREFIX_BYTES)?;
    start.expect_signature(b"GCOL")?;
    start.skip(4)?;
    let mut block = file.read(NAME, address, start.length()?)?;
    block.skip(PREFIX_BYTES)?;
    let mut objects = HashMap::new();
    while block.left() >= PREFIX_BYTES {
        let mut prefix = block.part(NAME, PREFIX_BYTES)?;
        // Number 0 is the free space at the end.
        let number @ 1.. = prefix.number(2)? else { break };
        prefix.skip(6)?;
        let len = prefix.count(file.encoding.length_bytes)?;
        file.budget.spend(size_of::<(u64, Block)>() as u64)?;
        objects.insert(number, block.part(NAME, len)?);
        block.skip(len.next_multiple_of(8) - len)?;
    }
    Ok(objects)
}
