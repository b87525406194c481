//! Safetensors, as Hugging Face's libraries write it.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::ops::Range;

use serde::ser::{Serialize, SerializeMap, Serializer};

use super::dtype_name;
use crate::catalog::{Contents, Stored};
use crate::error::{Error, Quoted, Result, bail};
use crate::format::layout::{
    ALIGNMENT, Layout, Record, check_header_len, metadata_record, settings_record, value_record,
    version_record,
};
use crate::format::records;

const METADATA_KEY: &str = "__metadata__";

/// One file for each part. All carry the metadata, and the first the values and settings.
pub fn lay_out(contents: &Contents<'_>, parts: &[Range<usize>]) -> Result<Vec<Layout>> {
    contents.tensors.iter().try_for_each(check_keys)?;
    let common = metadata(contents);
    let values = contents.values.iter().map(|&(key, value)| value_record(key, value));
    let mut once = values.chain(settings_record(contents));
    let file = |part: &Range<usize>| {
        let records: Vec<_> = common.iter().cloned().chain(&mut once).collect();
        file(&contents.tensors, part.clone(), &records)
    };
    parts.iter().map(file).collect()
}

fn check_keys(tensor: &Stored<'_>) -> Result<()> {
    if tensor.key == METADATA_KEY {
        bail!(InvalidInput, "safetensors reserves the key `{METADATA_KEY}`; rename that tensor");
    }
    match tensor.aliases.iter().find(|&&alias| alias == "format" || records::is_record(alias)) {
        Some(alias) => bail!(
            InvalidInput,
            "{} is tied to {}, but safetensors metadata reserves that name; rename it",
            Quoted(alias),
            Quoted(tensor.key)
        ),
        None => Ok(()),
    }
}

/// The user's entries and ours. One that would be misread, or displace an alias, becomes a record.
fn metadata(contents: &Contents<'_>) -> Vec<Record> {
    let tensors = if contents.metadata.is_empty() { &[] } else { &contents.tensors[..] };
    let keys: HashSet<_> = tensors.iter().flat_map(Stored::keys).collect();
    let mut entries = Vec::new();
    let mut format = "pt";
    for (&name, &text) in &contents.metadata {
        let misread = keys.contains(name) || keys.contains(text) || records::is_record(name);
        match name {
            "format" if !misread || text == format => format = text,
            // Python finds it under its own name, and the record says that it is no alias.
            _ if misread
                && name != "format"
                && !keys.contains(name)
                && !records::is_record(name) =>
            {
                entries.extend([(name.into(), text.into()), metadata_record(name, text)]);
            }
            _ if misread => entries.push(metadata_record(name, text)),
            _ => entries.push((name.into(), text.into())),
        }
    }
    [("format".into(), format.into()), version_record()].into_iter().chain(entries).collect()
}

fn file(all: &[Stored<'_>], part: Range<usize>, records: &[Record]) -> Result<Layout> {
    // With the widest elements first, every tensor is aligned though the format allows no gaps.
    let mut order: Vec<_> = part.clone().collect();
    order.sort_by_key(|&tensor| Reverse(all[tensor].dtype.size()));
    let (mut starts, mut end) = (vec![0; part.len()], 0);
    for &tensor in &order {
        starts[tensor - part.start] = end;
        end += all[tensor].byte_len() as u64;
    }

    let tensors = &all[part];
    let mut header = Vec::with_capacity(128 * (tensors.len() + 1));
    header.extend([0; 8]);
    serde_json::to_writer(&mut header, &Header { tensors, starts: &starts, records })
        .map_err(Error::other)?;
    header.resize(header.len().next_multiple_of(ALIGNMENT), b' ');
    let len = header.len() - 8;
    check_header_len(len)?;
    header[..8].copy_from_slice(&(len as u64).to_le_bytes());
    Ok(Layout::Flat { header, tensors: order })
}

struct Header<'a> {
    tensors: &'a [Stored<'a>],
    starts: &'a [u64],
    records: &'a [Record],
}

struct Metadata<'a>(&'a Header<'a>);

#[derive(serde::Serialize)]
struct Info<'a> {
    dtype: &'static str,
    shape: &'a [usize],
    data_offsets: [u64; 2],
}

impl Serialize for Header<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry(METADATA_KEY, &Metadata(self))?;
        for (tensor, &start) in self.tensors.iter().zip(self.starts) {
            let data_offsets = [start, start + tensor.byte_len() as u64];
            let info = Info { dtype: dtype_name(tensor.dtype), shape: tensor.shape, data_offsets };
            map.serialize_entry(tensor.key, &info)?;
        }
        map.end()
    }
}

impl Serialize for Metadata<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let records = self.0.records.iter().map(|(name, text)| (name.as_str(), text.as_str()));
        let aliases = (self.0.tensors.iter())
            .flat_map(|tensor| tensor.aliases.iter().map(|&alias| (alias, tensor.key)));
        serializer.collect_map(records.chain(aliases))
    }
}
