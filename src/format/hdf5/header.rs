//! Object headers: the lists of messages that describe a group, a dataset or a named datatype.

use std::collections::{HashSet, VecDeque};

use super::block::Block;
use super::file::File;
use crate::error::{Result, bail};

/// The kinds of message that matter here.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Dataspace,
    LinkInfo,
    Datatype,
    OldFillValue,
    FillValue,
    Link,
    ExternalFiles,
    Layout,
    Filters,
    Attribute,
    Continuation,
    SymbolTable,
    AttributeInfo,
}

impl Kind {
    /// The kind of that number, and what errors call it.
    fn of(number: u64) -> Option<(Self, &'static str)> {
        Some(match number {
            0x01 => (Self::Dataspace, "dataspace"),
            0x02 => (Self::LinkInfo, "index of links"),
            0x03 => (Self::Datatype, "datatype"),
            0x04 => (Self::OldFillValue, "fill value"),
            0x05 => (Self::FillValue, "fill value"),
            0x06 => (Self::Link, "link"),
            0x07 => (Self::ExternalFiles, "list of external files"),
            0x08 => (Self::Layout, "layout"),
            0x0b => (Self::Filters, "list of filters"),
            0x0c => (Self::Attribute, "attribute"),
            0x10 => (Self::Continuation, "continuation"),
            0x11 => (Self::SymbolTable, "symbol table"),
            0x15 => (Self::AttributeInfo, "index of attributes"),
            _ => return None,
        })
    }
}

struct Message {
    kind: Kind,
    /// The body only says where the message is.
    is_shared: bool,
    body: Block,
}

pub(super) struct Header(Vec<Message>);

/// The two forms that a header can have.
#[derive(Clone, Copy)]
enum Version {
    One,
    Two { has_creation_order: bool },
}

const NAME: &str = "object header";

impl Header {
    pub fn read(file: &File<'_>, address: u64) -> Result<Self> {
        let (version, first) = first_block(file, address)?;
        let (mut blocks, mut seen) = (VecDeque::from([first]), HashSet::new());
        let mut messages = Vec::new();
        while let Some(mut block) = blocks.pop_front() {
            // Too few bytes for another message may be left over.
            while block.left() >= version.message_prefix_bytes() {
                let Some(mut message) = next_message(&mut block, version)? else { continue };
                file.budget.spend(size_of::<Message>() as u64)?;
                if message.kind != Kind::Continuation {
                    messages.push(message);
                    continue;
                }
                let (start, len) = (message.body.address()?, message.body.length()?);
                if !seen.insert(start) {
                    return Err(message.body.damaged("leads in a circle"));
                }
                blocks.push_back(further_block(file, version, start, len)?);
            }
        }
        Ok(Self(messages))
    }

    pub fn has(&self, kind: Kind) -> bool {
        self.0.iter().any(|message| message.kind == kind)
    }

    /// The messages of a kind that lie in the header itself.
    pub fn all(&self, kind: Kind) -> impl Iterator<Item = Block> {
        let own = self.0.iter().filter(move |message| message.kind == kind && !message.is_shared);
        own.map(|message| message.body.clone())
    }

    /// The first message of a kind, from another object's header if it is shared with that.
    pub fn find(&self, file: &File<'_>, kind: Kind) -> Result<Option<Block>> {
        let Some(message) = self.0.iter().find(|it| it.kind == kind) else { return Ok(None) };
        let mut body = message.body.clone();
        if !message.is_shared {
            return Ok(Some(body));
        }
        match [body.byte()?, body.byte()?] {
            [1, _] => body.skip(6 + file.encoding.length_bytes)?,
            [2, _] | [3, 2] => {}
            [3, _] => bail!(
                Format,
                "it is described in the file's table of shared messages, which cannot be read; \
                 copy the file's datasets to a new one with h5py"
            ),
            [version, _] => return Err(body.unknown_version(version)),
        }
        let shared = Self::read(file, body.address()?)?.all(kind).next();
        shared.map(Some).ok_or_else(|| body.damaged("is shared with an object that lacks it"))
    }
}

impl Version {
    fn message_prefix_bytes(self) -> usize {
        match self {
            Self::One => 8,
            Self::Two { has_creation_order } => 4 + 2 * usize::from(has_creation_order),
        }
    }
}

/// The header's version, and its first block at the first message.
fn first_block(file: &File<'_>, address: u64) -> Result<(Version, Block)> {
    const CREATION_ORDER: u8 = 1 << 2;
    const ATTRIBUTE_LIMITS: u8 = 1 << 4;
    const TIMES: u8 = 1 << 5;

    let mut prefix = file.read(NAME, address, 16)?;
    if prefix.clone().byte()? == 1 {
        prefix.skip(8)?;
        return Ok((Version::One, file.read(NAME, address + 16, prefix.number(4)?)?));
    }
    prefix.expect_signature(b"OHDR")?;
    prefix.expect_version(2)?;
    let flags = prefix.byte()?;
    let optional = |flag: u8, bytes: usize| if flags & flag == 0 { 0 } else { bytes };
    let before_len = 6 + optional(TIMES, 16) + optional(ATTRIBUTE_LIMITS, 4);
    let len_bytes = 1 << (flags & 3);
    let len = file.read(NAME, address + before_len as u64, len_bytes)?.count(len_bytes)?;

    let mut block =
        file.read_verified(NAME, address, len.saturating_add(before_len + len_bytes))?;
    block.skip(before_len + len_bytes)?;
    Ok((Version::Two { has_creation_order: flags & CREATION_ORDER != 0 }, block))
}

fn further_block(file: &File<'_>, version: Version, start: u64, len: u64) -> Result<Block> {
    let mut block = file.read(NAME, start, len)?;
    if let Version::One = version {
        return Ok(block);
    }
    block.expect_signature(b"OCHK")?;
    block.verified()
}

/// `None` for a message of a kind that does not matter.
fn next_message(block: &mut Block, version: Version) -> Result<Option<Message>> {
    const SHARED: u8 = 1 << 1;

    let kind_bytes = if let Version::One = version { 2 } else { 1 };
    let (number, len, flags) = (block.number(kind_bytes)?, block.count(2)?, block.byte()?);
    block.skip(version.message_prefix_bytes() - kind_bytes - 3)?;
    let Some((kind, name)) = Kind::of(number) else { return block.skip(len).map(|()| None) };
    Ok(Some(Message { kind, is_shared: flags & SHARED != 0, body: block.part(name, len)? }))
}
