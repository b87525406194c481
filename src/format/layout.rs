//! Every byte of a file but its tensors', and the records that all formats write.

use std::io::Write;

use super::feed::Feed;
use super::records::{self, METADATA_PREFIX, VALUE_PREFIX};
use super::zip::write::{self as zip, Member};
use crate::catalog::{Contents, Stored};
use crate::error::{Bytes, Quoted, Result, bail};
use crate::limits;
use crate::value::Plain;

/// One file, with its tensors given by their places in [`Contents::tensors`].
pub(crate) enum Layout {
    /// A header, then tensors, each padded to a multiple of `alignment` bytes.
    Flat {
        header: Vec<u8>,
        tensors: Vec<usize>,
        alignment: usize,
    },
    Zip {
        members: Vec<Member>,
        comment: String,
    },
}

impl Layout {
    /// The tensors in the order that [`write`](Self::write) takes them.
    pub fn tensors(&self) -> Vec<usize> {
        match self {
            Self::Flat { tensors, .. } => tensors.clone(),
            Self::Zip { members, .. } => {
                members.iter().filter_map(|member| member.tensor).collect()
            }
        }
    }

    /// A length that the file is sure to reach.
    pub fn least_len(&self, tensors: &[Stored<'_>]) -> u64 {
        let headers = match self {
            Self::Flat { header, .. } => header.len(),
            Self::Zip { members, .. } => members.iter().map(|member| member.head.len()).sum(),
        };
        let data = self.tensors().into_iter().map(|tensor| tensors[tensor].byte_len() as u64);
        headers as u64 + data.sum::<u64>()
    }

    pub fn write(&self, feed: &mut Feed<'_>, out: &mut impl Write) -> Result<()> {
        match self {
            Self::Flat { header, tensors, alignment: 1 } => {
                out.write_all(header)?;
                feed.copy(tensors.len(), out)
            }
            &Self::Flat { ref header, ref tensors, alignment } => {
                out.write_all(header)?;
                let padding = vec![0; alignment];
                tensors.iter().try_for_each(|_| {
                    let len = feed.next_len();
                    feed.copy(1, out)?;
                    Ok(out.write_all(&padding[..len.next_multiple_of(alignment) - len])?)
                })
            }
            Self::Zip { members, comment } => zip::write(members, comment, feed, out),
        }
    }
}

/// Tensor data starts at a multiple of this, so that other readers can map it.
pub(super) const ALIGNMENT: usize = 64;

/// A named string that says what the format cannot.
pub(super) type Record = (String, String);

pub(super) fn version_record() -> Record {
    (records::VERSION_NAME.into(), records::VERSION.to_string())
}

pub(super) fn value_record(key: &str, value: &Plain) -> Record {
    (format!("{VALUE_PREFIX}{key}"), value.to_text())
}

pub(super) fn metadata_record(name: &str, text: &str) -> Record {
    (format!("{METADATA_PREFIX}{name}"), text.into())
}

/// `None` if the tree has no settings.
pub(super) fn settings_record(contents: &Contents<'_>) -> Option<Record> {
    let entries = contents.settings.iter().map(|&(key, it)| (Plain::Str(key.into()), it.clone()));
    let text = || Plain::Map(entries.collect()).to_text();
    (!contents.settings.is_empty()).then(|| (records::SETTINGS_NAME.into(), text()))
}

/// Completes the records of a format that keeps them among its tensors.
///
/// A checkpoint that needs none gets none, so that Python finds nothing but its own keys.
pub(super) fn inline_records(
    contents: &Contents<'_>,
    mut found: Vec<Record>,
) -> Result<Vec<Record>> {
    let mut keys = contents.tensors.iter().flat_map(Stored::keys);
    if let Some(key) = keys.find(|key| records::is_record(key)) {
        bail!(InvalidInput, "the key {} is reserved for paramtree's records", Quoted(key));
    }
    // `format: pt` only says that a safetensors file is laid out as PyTorch's.
    let metadata = contents.metadata.iter().filter(|&entry| entry != (&"format", &"pt"));
    found.extend(metadata.map(|(name, text)| metadata_record(name, text)));
    if !found.is_empty() {
        found.push(version_record());
    }
    Ok(found)
}

/// Refuses a header that readers would refuse.
pub(super) fn check_header_len(len: usize) -> Result<()> {
    if len as u64 > limits::HEADER_BYTES {
        let (len, limit) = (Bytes(len as u64), Bytes(limits::HEADER_BYTES));
        bail!(
            Limit,
            "keys, persistent values and metadata take {len}, and the limit is {limit}; \
             keep bulk data in tensors"
        );
    }
    Ok(())
}
