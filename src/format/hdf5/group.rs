//! The links of a group, which the format stores in three ways.

use super::block::{Block, text};
use super::btree;
use super::file::File;
use super::header::{Header, Kind};
use super::heap::FractalHeap;
use crate::error::Result;

pub(super) struct Link {
    pub name: String,
    pub target: Target,
}

pub(super) enum Target {
    /// The address of an object's header.
    Object(u64),
    /// A path in this file.
    Soft(String),
    /// Something in another file.
    External,
}

pub(super) fn is_group(header: &Header) -> bool {
    header.has(Kind::SymbolTable) || header.has(Kind::LinkInfo)
}

/// In the order of their names, as h5py lists them.
pub(super) fn links(file: &File<'_>, header: &Header) -> Result<Vec<Link>> {
    let mut links = Vec::new();
    let mut add = |link: Link| {
        let path = if let Target::Soft(path) = &link.target { path.len() } else { 0 };
        file.budget.spend((size_of::<Link>() + link.name.len() + path) as u64)?;
        links.push(link);
        Ok(())
    };
    if let Some(table) = header.find(file, Kind::SymbolTable)? {
        visit_symbol_table(file, table, &mut add)?;
    }
    header.all(Kind::Link).try_for_each(|message| add(link(message)?))?;
    if let Some(info) = header.find(file, Kind::LinkInfo)? {
        visit_heap(file, info, &mut add)?;
    }
    links.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(links)
}

/// The oldest way: a B-tree of nodes, whose entries have their names in a heap.
fn visit_symbol_table(
    file: &File<'_>,
    mut table: Block,
    mut visit: impl FnMut(Link) -> Result<()>,
) -> Result<()> {
    const NAME: &str = "symbol table node";
    const SOFT_LINK: u64 = 2;

    let (address_bytes, length_bytes) = (file.encoding.address_bytes, file.encoding.length_bytes);
    let (tree, heap) = (table.address()?, table.address()?);
    let mut heap = file.read("local heap", heap, 8 + 2 * length_bytes + address_bytes)?;
    heap.expect_signature(b"HEAP")?;
    heap.skip(4)?;
    let (len, _first_free) = (heap.length()?, heap.length()?);
    let names = file.read("local heap", heap.address()?, len)?;

    btree::visit_v1(file, tree, length_bytes, |_, address| {
        let mut start = file.read(NAME, address, 8)?;
        start.expect_signature(b"SNOD")?;
        start.skip(2)?;
        let (count, entry_bytes) = (start.count(2)?, length_bytes + address_bytes + 24);
        let mut node = file.read(NAME, address + 8, count * entry_bytes)?;
        (0..count).try_for_each(|_| {
            let mut entry = node.part(NAME, entry_bytes)?;
            let name = names.name_at(entry.count(length_bytes)?)?;
            let (object, kind) = (entry.optional_address()?, entry.number(4)?);
            entry.skip(4)?;
            let target = match kind {
                SOFT_LINK => Target::Soft(names.name_at(entry.count(4)?)?),
                _ => Target::Object(object.ok_or_else(|| entry.damaged("lacks an address"))?),
            };
            visit(Link { name, target })
        })
    })
}

/// The way for more links than a header holds well: a heap of messages, indexed by a B-tree.
fn visit_heap(
    file: &File<'_>,
    mut info: Block,
    mut visit: impl FnMut(Link) -> Result<()>,
) -> Result<()> {
    info.expect_version(0)?;
    let has_creation_order = info.byte()? & 1 != 0;
    info.skip(if has_creation_order { 8 } else { 0 })?;
    let Some(heap) = info.optional_address()? else { return Ok(()) };
    let heap = FractalHeap::read(file, heap)?;
    btree::visit_v2(file, info.address()?, |mut record| {
        let _name_hash = record.number(4)?;
        let message = heap.get(file, "link", record.part("heap ID", record.left())?)?;
        visit(link(message.ok_or_else(|| record.damaged("has a link of several kilobytes"))?)?)
    })
}

fn link(mut message: Block) -> Result<Link> {
    const CREATION_ORDER: u8 = 1 << 2;
    const KIND: u8 = 1 << 3;
    const CHARACTER_SET: u8 = 1 << 4;

    message.expect_version(1)?;
    let flags = message.byte()?;
    let optional = |flag: u8, bytes: usize| if flags & flag == 0 { 0 } else { bytes };
    let kind = message.number(optional(KIND, 1))?;
    message.skip(optional(CREATION_ORDER, 8) + optional(CHARACTER_SET, 1))?;
    let len = message.count(1 << (flags & 3))?;
    let name = text(message.take(len)?);
    let target = match kind {
        0 => Target::Object(message.address()?),
        1 => Target::Soft(message.count(2).and_then(|len| message.take(len).map(text))?),
        _ => Target::External,
    };
    Ok(Link { name, target })
}
