//! The messages that give a dataset's shape, the place of its data, its filters and its fill value.

use std::collections::HashSet;

use super::block::{Block, text};
use super::file::File;
use super::header::{Header, Kind};
use crate::catalog::Filter;
use crate::dtype::Shape;
use crate::error::{Quoted, Result};

pub(super) struct Dataspace {
    pub shape: Shape,
    /// How long each axis may grow, or `None` if it has no limit.
    pub limits: Vec<Option<u64>>,
}

pub(super) enum Layout {
    /// All elements in a row: in the header, or elsewhere in the file.
    Contiguous {
        start: u64,
        len: u64,
    },
    /// No room has been given to it yet.
    Unwritten,
    Chunked(ChunkLayout),
    /// What kind of dataset it is.
    Unreadable(&'static str),
}

pub(super) struct ChunkLayout {
    pub chunk_shape: Shape,
    pub index: ChunkIndex,
    /// Where the index is, or `None` if no chunk has been written.
    pub address: Option<u64>,
    /// The chunks that reach past the dataset's edge are stored without filters.
    pub has_plain_edges: bool,
}

#[derive(Clone, Copy)]
pub(super) enum ChunkIndex {
    BTreeV1,
    /// The address is that of the only chunk. If it has filters, this is its length and their mask.
    Single(Option<(u64, u32)>),
    /// All chunks lie in a row from the address on.
    Implicit,
    FixedArray,
    ExtensibleArray,
    BTreeV2,
}

impl Dataspace {
    /// `None` for a null dataspace, which has no shape at all.
    pub fn parse(file: &File<'_>, mut message: Block) -> Result<Option<Self>> {
        const NULL: u8 = 2;

        let (version, rank, has_limits) =
            (message.byte()?, message.byte()?, message.byte()? & 1 != 0);
        match version {
            1 => message.skip(5)?,
            2 if message.byte()? == NULL => return Ok(None),
            2 => {}
            _ => return Err(message.unknown_version(version)),
        }
        let bytes = file.encoding.length_bytes;
        let shape: Shape = (0..rank).map(|_| message.count(bytes)).collect::<Result<_>>()?;
        let limit = |&len: &usize| match if has_limits { message.length()? } else { len as u64 } {
            limit if limit == u64::MAX >> (64 - 8 * bytes) => Ok(None),
            limit if limit >= len as u64 => Ok(Some(limit)),
            _ => Err(message.damaged("has an axis that is longer than its limit")),
        };
        let limits = shape.iter().map(limit).collect::<Result<_>>()?;
        Ok(Some(Self { shape, limits }))
    }
}

impl Layout {
    pub fn parse(mut message: Block) -> Result<Self> {
        let version = match message.byte()? {
            1 | 2 => return Ok(Self::Unreadable("dataset in the layout of HDF5 before 1.6.3")),
            version @ 3..=5 => version,
            version => return Err(message.unknown_version(version)),
        };
        Ok(match message.byte()? {
            0 => {
                let (len, start) = (message.count(2)?, message.position());
                message.skip(len)?;
                Self::Contiguous { start, len: len as u64 }
            }
            1 => match message.optional_address()? {
                Some(start) => Self::Contiguous { start, len: message.length()? },
                None => Self::Unwritten,
            },
            2 if version == 3 => Self::Chunked(ChunkLayout::parse_old(&mut message)?),
            2 => Self::Chunked(ChunkLayout::parse_new(&mut message)?),
            3 => Self::Unreadable("virtual dataset"),
            _ => return Err(message.damaged("is of no known class")),
        })
    }
}

impl ChunkLayout {
    fn parse_old(message: &mut Block) -> Result<Self> {
        let (axes, address) = (message.byte()?, message.optional_address()?);
        let chunk_shape = chunk_shape(message, axes, 4)?;
        Ok(Self { chunk_shape, index: ChunkIndex::BTreeV1, address, has_plain_edges: false })
    }

    fn parse_new(message: &mut Block) -> Result<Self> {
        const PLAIN_EDGES: u8 = 1;
        const FILTERED_SINGLE_CHUNK: u8 = 1 << 1;

        let (flags, axes, len_bytes) = (message.byte()?, message.byte()?, message.count(1)?);
        let chunk_shape = chunk_shape(message, axes, len_bytes)?;
        // An index's own header repeats the parameters that follow here.
        let (index, parameter_bytes) = match message.byte()? {
            1 if flags & FILTERED_SINGLE_CHUNK == 0 => (ChunkIndex::Single(None), 0),
            1 => (ChunkIndex::Single(Some((message.length()?, message.number(4)? as u32))), 0),
            2 => (ChunkIndex::Implicit, 0),
            3 => (ChunkIndex::FixedArray, 1),
            4 => (ChunkIndex::ExtensibleArray, 5),
            5 => (ChunkIndex::BTreeV2, 6),
            _ => return Err(message.damaged("has no known kind of chunk index")),
        };
        message.skip(parameter_bytes)?;
        let address = message.optional_address()?;
        Ok(Self { chunk_shape, index, address, has_plain_edges: flags & PLAIN_EDGES != 0 })
    }
}

/// The format counts the bytes of an element as one more axis.
fn chunk_shape(message: &mut Block, axes: u8, len_bytes: usize) -> Result<Shape> {
    let mut shape: Shape = (0..axes).map(|_| message.count(len_bytes)).collect::<Result<_>>()?;
    shape.pop();
    if shape.is_empty() || shape.contains(&0) {
        return Err(message.damaged("has empty chunks"));
    }
    Ok(shape)
}

/// The filters in the order of writing, or the name of the first that cannot be undone.
pub(super) fn filters(mut message: Block) -> Result<Result<Vec<Filter>, String>> {
    /// The format's own filters have lower numbers, and need no name.
    const FIRST_NAMED: u64 = 256;

    let (version, count) = (message.byte()?, message.byte()?);
    match version {
        1 => message.skip(6)?,
        2 => {}
        _ => return Err(message.unknown_version(version)),
    }
    let (mut filters, mut ids) = (Vec::new(), HashSet::new());
    for _ in 0..count {
        let id = message.number(2)?;
        let name_bytes = if version == 1 || id >= FIRST_NAMED { message.count(2)? } else { 0 };
        let (_flags, values) = (message.number(2)?, message.count(2)?);
        let name = text(message.take(name_bytes)?);
        let padded = if version == 1 { values.next_multiple_of(2) } else { values };
        let mut values = message.part("filter", 4 * padded)?;
        filters.push(match id {
            // Each further round would multiply the time and the memory that a byte can ask for.
            _ if !ids.insert(id) => return Ok(Err("one filter twice over".into())),
            1 => Filter::Deflate,
            2 => Filter::Shuffle(values.count(4)?.max(1)),
            3 => Filter::Fletcher32,
            4 => return Ok(Err("the filter `szip`".into())),
            5 => return Ok(Err("the filter `nbit`".into())),
            6 => return Ok(Err("the filter `scaleoffset`".into())),
            _ if name.is_empty() => return Ok(Err(format!("the filter number {id}"))),
            _ => return Ok(Err(format!("the filter {}", Quoted(&name)))),
        });
    }
    Ok(Ok(filters))
}

/// The element, of `size` bytes, that stands wherever none was written.
pub(super) fn fill_value(file: &File<'_>, header: &Header, size: usize) -> Result<Vec<u8>> {
    const DEFINED: u8 = 1 << 5;

    let value = match header.find(file, Kind::FillValue)? {
        Some(mut message) => {
            let is_defined = match message.byte()? {
                1 | 2 => message.take(3)?[2] != 0,
                3 => message.byte()? & DEFINED != 0,
                version => return Err(message.unknown_version(version)),
            };
            is_defined.then_some(message)
        }
        None => header.find(file, Kind::OldFillValue)?,
    };
    let Some(mut value) = value else { return Ok(vec![0; size]) };
    match value.count(4)? {
        0 => Ok(vec![0; size]),
        len if len == size => Ok(value.take(len)?.into()),
        _ => Err(value.damaged("is not as long as an element")),
    }
}
