//! Safetensors, as Hugging Face's libraries write it.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::io::{self, Write};
use std::ops::Range;

use serde::ser::{Serialize, Serializer};

use super::header::METADATA;
use crate::catalog::{Contents, Stored};
use crate::error::{Quoted, Result, bail};
use crate::format::layout::{
    ALIGNMENT, Layout, Record, check_header_len, metadata_record, settings_record, value_record,
    version_record,
};
use crate::format::records;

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
    if tensor.key == METADATA {
        bail!(InvalidInput, "safetensors reserves the key `{METADATA}`; rename that tensor");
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
        let is_taken = keys.contains(name) || records::is_record(name);
        let looks_like_alias = keys.contains(text);
        if name == "format" && (text == format || !is_taken && !looks_like_alias) {
            format = text;
        } else if name == "format" || is_taken {
            entries.push(metadata_record(name, text));
        } else {
            // Python finds it under its own name, and the record says that it is no alias.
            entries.push((name.into(), text.into()));
            entries.extend(looks_like_alias.then(|| metadata_record(name, text)));
        }
    }
    [("format".into(), format.into()), version_record()].into_iter().chain(entries).collect()
}

fn file(all: &[Stored<'_>], part: Range<usize>, records: &[Record]) -> Result<Layout> {
    // With the widest elements first, every tensor is aligned though the format allows no gaps.
    let mut order: Vec<_> = part.clone().collect();
    order.sort_by_key(|&tensor| Reverse(all[tensor].dtype.size().trailing_zeros()));
    let (mut starts, mut end) = (vec![0; part.len()], 0);
    for &tensor in &order {
        starts[tensor - part.start] = end;
        end += all[tensor].byte_len() as u64;
    }

    let tensors = &all[part];
    let mut header = Vec::with_capacity(128 * (tensors.len() + 1));
    header.extend([0; 8]);
    write_json(&mut header, tensors, &starts, records)?;
    header.resize(header.len().next_multiple_of(ALIGNMENT), b' ');
    let len = header.len() - 8;
    check_header_len(len)?;
    header[..8].copy_from_slice(&(len as u64).to_le_bytes());
    Ok(Layout::Flat { header, tensors: order, alignment: 1 })
}

fn write_json(
    out: &mut Vec<u8>,
    tensors: &[Stored<'_>],
    starts: &[u64],
    records: &[Record],
) -> io::Result<()> {
    write!(out, "{{\"{METADATA}\":")?;
    serde_json::to_writer(&mut *out, &Metadata { tensors, records })?;
    // The fixed text is written as it is, since escaping it would take half of the time.
    for (tensor, &start) in tensors.iter().zip(starts) {
        out.push(b',');
        serde_json::to_writer(&mut *out, tensor.key)?;
        out.extend(br#":{"dtype":""#);
        out.extend(tensor.dtype.safetensors_name().unwrap_or_default().as_bytes());
        out.extend(br#"","shape":"#);
        serde_json::to_writer(&mut *out, tensor.shape)?;
        out.extend(br#","data_offsets":"#);
        serde_json::to_writer(&mut *out, &[start, start + tensor.byte_len() as u64])?;
        out.push(b'}');
    }
    out.write_all(b"}")
}

/// The records, and then each alias of the tensors with the key that it stands for.
struct Metadata<'a> {
    tensors: &'a [Stored<'a>],
    records: &'a [Record],
}

impl Serialize for Metadata<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let records = self.records.iter().map(|(name, text)| (name.as_str(), text.as_str()));
        let aliases = (self.tensors.iter())
            .flat_map(|tensor| tensor.aliases.iter().map(|&alias| (alias, tensor.key)));
        serializer.collect_map(records.chain(aliases))
    }
}
