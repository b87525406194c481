//! Looking up an attribute that holds a string.

use super::block::{Block, text};
use super::btree;
use super::datatype::Datatype;
use super::file::File;
use super::header::{Header, Kind};
use super::heap::{FractalHeap, GlobalHeap};
use crate::error::Result;

/// The first string of the object's attribute `name`, if it has such an attribute.
pub(super) fn string(
    file: &File<'_>,
    heap: &mut GlobalHeap,
    header: &Header,
    name: &str,
) -> Result<Option<String>> {
    let mut found = None;
    visit_all(file, header, |mut message| {
        let (version, flags) = (message.byte()?, message.byte()?);
        let lens = [message.count(2)?, message.count(2)?, message.count(2)?];
        let [name_bytes, datatype_bytes, dataspace_bytes] = match version {
            1 => lens.map(|len| len.next_multiple_of(8)),
            2 => lens,
            3 => message.skip(1).map(|()| lens)?,
            _ => return Err(message.unknown_version(version)),
        };
        // The flags say that its datatype or its dataspace lies elsewhere.
        if text(message.take(name_bytes)?) == name
            && flags == 0
            && let Datatype::Text(kind) =
                Datatype::parse(&mut message.part("datatype", datatype_bytes)?)?
        {
            message.skip(dataspace_bytes)?;
            found = Some(kind.decode(file, heap, &mut message)?);
        }
        Ok(())
    })?;
    Ok(found)
}

/// The attributes lie in the header, or in a heap if there are many.
fn visit_all(
    file: &File<'_>,
    header: &Header,
    mut visit: impl FnMut(Block) -> Result<()>,
) -> Result<()> {
    const HEAP_ID_BYTES: usize = 8;

    header.all(Kind::Attribute).try_for_each(&mut visit)?;
    let Some(mut info) = header.find(file, Kind::AttributeInfo)? else { return Ok(()) };
    info.expect_version(0)?;
    let has_creation_order = info.byte()? & 1 != 0;
    info.skip(if has_creation_order { 2 } else { 0 })?;
    let Some(heap) = info.optional_address()? else { return Ok(()) };
    let heap = FractalHeap::read(file, heap)?;
    btree::visit_v2(file, info.address()?, |mut record| {
        heap.get(file, "attribute", record.part("heap ID", HEAP_ID_BYTES)?)?
            .map_or(Ok(()), &mut visit)
    })
}
