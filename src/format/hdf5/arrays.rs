//! The two kinds of array that index a dataset's chunks: one of fixed length, and one that grows.

use super::block::Block;
use super::checksum::CHECKSUM_BYTES;
use super::file::File;
use crate::error::Result;

const NAME: &str = "chunk index";

/// What the blocks of one array have in common, and the visitor of its elements.
struct Array<'a, F> {
    file: &'a File<'a>,
    element_bytes: usize,
    /// A block of more elements is cut into pages of this many, which need not all be written.
    page_len: usize,
    /// Takes each element's index and bytes.
    visit: F,
}

/// Calls `visit` with each element that was written to a fixed array, and its index.
pub(super) fn visit_fixed(
    file: &File<'_>,
    address: u64,
    visit: impl FnMut(u64, Block) -> Result<()>,
) -> Result<()> {
    let (address_bytes, length_bytes) = (file.encoding.address_bytes, file.encoding.length_bytes);
    let mut header = file.read_signed(NAME, b"FAHD", address, 3 + length_bytes + address_bytes)?;
    header.skip(1)?;
    let (element_bytes, page_bits) = (header.count(1)?, header.byte()?);
    let len = header.count(length_bytes)?;
    let Some(start) = header.optional_address()? else { return Ok(()) };
    let mut array = Array::new(file, &header, element_bytes, page_bits, visit)?;

    if len <= array.page_len {
        let mut block = array.block(b"FADB", start, len.saturating_mul(element_bytes))?;
        return array.visit_elements(&mut block, 0, len);
    }
    let bitmap_bytes = len.div_ceil(array.page_len).div_ceil(8);
    let mut block = array.block(b"FADB", start, bitmap_bytes)?;
    let bitmap = block.take(bitmap_bytes)?.to_vec();
    array.visit_pages(&block, 0, len, |page| is_set(&bitmap, page))
}

/// The same for an extensible array.
///
/// Its first elements lie in the index block, and the rest in data blocks, which come in groups. From
/// one group to the next, the length of the blocks and their number take turns to double. The index
/// block points at the blocks of the first groups, and at a secondary block for each later group.
pub(super) fn visit_extensible(
    file: &File<'_>,
    address: u64,
    visit: impl FnMut(u64, Block) -> Result<()>,
) -> Result<()> {
    let (address_bytes, length_bytes) = (file.encoding.address_bytes, file.encoding.length_bytes);
    let mut header =
        file.read_signed(NAME, b"EAHD", address, 7 + 6 * length_bytes + address_bytes)?;
    header.skip(1)?;
    let (element_bytes, index_bits, own_len) = (header.count(1)?, header.byte()?, header.count(1)?);
    let (least_len, least_blocks, page_bits) = (header.count(1)?, header.count(1)?, header.byte()?);
    header.skip(6 * length_bytes)?;
    let Some(start) = header.optional_address()? else { return Ok(()) };
    let mut array = Array::new(file, &header, element_bytes, page_bits, visit)?;

    // HDF5 always writes 32 bits. With no more than that, no count below can overflow.
    let (1..=32, true, true) =
        (index_bits, least_len.is_power_of_two(), least_blocks.is_power_of_two())
    else {
        return Err(header.damaged("has blocks of odd sizes"));
    };
    let groups = (u32::from(index_bits) + 1).saturating_sub(least_len.ilog2());
    let direct_groups = 2 * least_blocks.ilog2();
    let addresses = 2 * (least_blocks - 1) + groups.saturating_sub(direct_groups) as usize;
    let offset_bytes = usize::from(index_bits.div_ceil(8));

    let mut index =
        array.block(b"EAIB", start, own_len * element_bytes + addresses * address_bytes)?;
    array.visit_elements(&mut index, 0, own_len)?;
    let mut first = own_len as u64;
    for number in 0..groups {
        let (blocks, block_len) = (1 << (number / 2), least_len << number.div_ceil(2));
        let group = Group { first, blocks, block_len, offset_bytes };
        if number < direct_groups {
            array.visit_group(&group, &mut index, &[])?;
        } else if let Some(start) = index.optional_address()? {
            array.visit_secondary_block(&group, start)?;
        }
        first += blocks as u64 * block_len as u64;
    }
    Ok(())
}

/// The data blocks of one length in an extensible array.
struct Group {
    /// The index of its first element.
    first: u64,
    blocks: usize,
    block_len: usize,
    /// The size of the field in which each block repeats the index of its first element.
    offset_bytes: usize,
}

impl<'a, F: FnMut(u64, Block) -> Result<()>> Array<'a, F> {
    fn new(
        file: &'a File<'a>,
        header: &Block,
        element_bytes: usize,
        page_bits: u8,
        visit: F,
    ) -> Result<Self> {
        match 1_usize.checked_shl(page_bits.into()) {
            Some(page_len) if element_bytes > 0 => {
                Ok(Self { file, element_bytes, page_len, visit })
            }
            _ => Err(header.damaged("has blocks of odd sizes")),
        }
    }

    /// A block with `len` bytes after the array's class and the address of its header.
    fn block(&self, signature: &[u8; 4], start: u64, len: usize) -> Result<Block> {
        let prefix_bytes = 1 + self.file.encoding.address_bytes;
        let mut block =
            self.file.read_signed(NAME, signature, start, len.saturating_add(prefix_bytes))?;
        block.skip(prefix_bytes).map(|()| block)
    }

    fn visit_elements(&mut self, block: &mut Block, first: u64, len: usize) -> Result<()> {
        (first..).take(len).try_for_each(|n| (self.visit)(n, block.part(NAME, self.element_bytes)?))
    }

    /// The pages of `len` elements that follow `block`, which has been read to its end.
    fn visit_pages(
        &mut self,
        block: &Block,
        first: u64,
        len: usize,
        is_written: impl Fn(usize) -> bool,
    ) -> Result<()> {
        // A page that was not written takes no read, but it takes time.
        self.file.budget.spend((len / self.page_len) as u64)?;
        let mut start = block.position();
        for (page, before) in (0..len).step_by(self.page_len).enumerate() {
            let page_len = self.page_len.min(len - before);
            let bytes = page_len.saturating_mul(self.element_bytes);
            start = start.saturating_add(CHECKSUM_BYTES as u64);
            if is_written(page) {
                let mut page = self.file.read_verified(NAME, start, bytes)?;
                self.visit_elements(&mut page, first + before as u64, page_len)?;
            }
            start = start.saturating_add(bytes as u64);
        }
        Ok(())
    }

    fn visit_secondary_block(&mut self, group: &Group, start: u64) -> Result<()> {
        let bitmap_bytes = group.blocks * self.pages_in(group).div_ceil(8);
        let len =
            group.offset_bytes + bitmap_bytes + group.blocks * self.file.encoding.address_bytes;
        let mut block = self.block(b"EASB", start, len)?;
        block.skip(group.offset_bytes)?;
        let bitmap = block.take(bitmap_bytes)?.to_vec();
        self.visit_group(group, &mut block, &bitmap)
    }

    /// The data blocks whose addresses come next in `parent`. `bitmap` marks their written pages.
    fn visit_group(&mut self, group: &Group, parent: &mut Block, bitmap: &[u8]) -> Result<()> {
        let &Group { block_len, offset_bytes, .. } = group;
        let pages = self.pages_in(group);
        for n in 0..group.blocks {
            let Some(start) = parent.optional_address()? else { continue };
            let first = group.first + n as u64 * block_len as u64;
            let own_len = if pages == 0 { block_len } else { 0 };
            let mut block =
                self.block(b"EADB", start, offset_bytes + own_len * self.element_bytes)?;
            block.skip(offset_bytes)?;
            self.visit_elements(&mut block, first, own_len)?;
            let is_written = |page| is_set(bitmap, n * pages + page);
            self.visit_pages(&block, first, block_len - own_len, is_written)?;
        }
        Ok(())
    }

    /// The pages in each of the group's blocks, or 0 if they are not cut into any.
    fn pages_in(&self, group: &Group) -> usize {
        if group.block_len > self.page_len { group.block_len / self.page_len } else { 0 }
    }
}

fn is_set(bitmap: &[u8], bit: usize) -> bool {
    bitmap.get(bit / 8).is_some_and(|byte| byte << (bit % 8) & 0x80 != 0)
}
