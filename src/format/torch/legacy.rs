//! The format from before PyTorch 1.6: five pickles, and then the storages.

use std::collections::HashMap;
use std::ops::Range;

use super::storage::{Element, Storage, Storages};
use super::{Origin, flatten};
use crate::catalog::{Blob, Catalog, Skipped};
use crate::error::{Quoted, Result, bail, err};
use crate::format::pickle::{Pickle, Value};
use crate::format::{Budget, sniff};
use crate::limits;
use crate::store::Input;

/// Each storage is a count of elements and then the elements, little endian on every machine.
const COUNT_BYTES: u64 = 8;

pub(in crate::format) fn read_legacy(input: &Input, budget: &Budget) -> Result<Catalog> {
    // Only parsing tells where a pickle ends, so try ever longer fronts of the file.
    let (mut len, limit) = (256 << 10, budget.raised(limits::PICKLE_BYTES));
    loop {
        let bytes = input.read_up_to(0, len)?;
        if let Some(front) = Front::parse(&bytes, budget)? {
            return front.catalog(input, Origin { bytes: &bytes, start: Some(0) });
        } else if len >= input.len() {
            bail!(Format, "the file is truncated: it ends inside its pickle");
        } else if len == limit {
            bail!(
                Limit,
                "the pickle is longer than the limit of {len} bytes; {}",
                limits::HOW_TO_RAISE
            );
        }
        len = len.saturating_mul(8).min(limit);
    }
}

/// Where the elements lie in a file of one storage, which is the form in which a storage is pickled.
pub(super) fn only_storage(file: &[u8], budget: &Budget) -> Result<(Range<usize>, Element)> {
    let damaged = || err!(Format, "it is truncated or damaged");
    let Front { content, len, .. } = Front::parse(file, budget)?.ok_or_else(damaged)?;
    let storage = Storage::parse(&content, content.root).ok_or_else(damaged)?;
    let start = len + COUNT_BYTES;
    match storage.element() {
        Some(element) if storage.byte_len()?.saturating_add(start) == file.len() as u64 => {
            Ok((start as usize..file.len(), element))
        }
        _ => Err(damaged()),
    }
}

/// The pickles at the front of a file.
struct Front<'a> {
    content: Pickle<'a>,
    /// The keys of the storages, in the order in which those follow.
    keys: Pickle<'a>,
    len: u64,
}

impl<'a> Front<'a> {
    /// Gives `None` if `bytes` end before the last pickle does.
    fn parse(bytes: &'a [u8], budget: &'a Budget) -> Result<Option<Self>> {
        let (mut pickles, mut start) = (Vec::<Pickle<'_>>::new(), 0);
        let [_magic, version, _system, content, keys] = loop {
            let next = match pickles.last() {
                Some(previous) => previous.parse_next(&bytes[start..])?,
                None => Pickle::parse(bytes, budget)?,
            };
            let Some(pickle) = next else { return Ok(None) };
            start += pickle.len;
            pickles.push(pickle);
            match <[_; 5]>::try_from(pickles) {
                Ok(all) => break all,
                Err(too_few) => pickles = too_few,
            }
        };
        if version.root != Value::Int(1001) {
            bail!(Format, "this version of PyTorch's legacy format is unknown");
        }
        Ok(Some(Self { content, keys, len: start as u64 }))
    }

    fn catalog(&self, input: &Input, origin: Origin<'a>) -> Result<Catalog> {
        let storages = self.storages(input)?;
        let end = storages.blobs.last().map_or(self.len, Blob::end);
        let mut catalog = flatten::catalog(input, &self.content, origin, storages, None)?;
        if sniff::is_torch_legacy(&input.read_up_to(end, 32)?) {
            catalog.skipped.push(Skipped::appended("PyTorch checkpoint"));
        }
        Ok(catalog)
    }

    fn storages(&self, input: &Input) -> Result<Storages<'a>> {
        let Self { content, keys, .. } = self;
        let mut described = HashMap::new();
        for storage in content.objects().filter_map(|object| Storage::parse(content, object)) {
            content.check_charges()?;
            described.entry(storage.key).or_insert(storage);
        }

        let (mut storages, mut start) = (Storages::default(), self.len);
        let damaged = || err!(Format, "the list of storages is damaged");
        for &key in keys.sequence(keys.root).ok_or_else(damaged)? {
            let Value::Str(key) = key else { return Err(damaged()) };
            let storage = described.remove(key).ok_or_else(damaged)?;
            let len = storage.byte_len()?;
            input.require(len.saturating_add(start + COUNT_BYTES))?;

            let mut count = [0; COUNT_BYTES as usize];
            input.read_at(start, &mut count)?;
            let (count, expected) = (u64::from_le_bytes(count), storage.count);
            if count != expected {
                bail!(Format, "storage {} has {count} elements, not {expected}", Quoted(key));
            }
            storages.insert(key, Blob::stored(start + COUNT_BYTES, len));
            start += COUNT_BYTES + len;
        }
        Ok(storages)
    }
}
