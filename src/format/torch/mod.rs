//! `torch.save` files: a pickle that describes the tensors, and the storages that they view.

mod flatten;
mod hidden;
mod key;
mod module;
mod tensor;
pub(super) mod write;

use std::collections::{BTreeMap, HashMap};

use self::tensor::Storage;
use super::pickle::{Pickle, Value};
use super::zip::{Member, Prefix};
use super::{Budget, sniff};
use crate::catalog::{Blob, Catalog, Skipped};
use crate::error::{Quoted, Result, bail, err};
use crate::limits;
use crate::store::Input;

/// The member of our own files that holds records as a JSON object. PyTorch passes over it.
pub(super) const RECORDS_MEMBER: &str = "paramtree.json";

/// Where a file's storages lie.
#[derive(Default)]
struct Storages<'a> {
    blobs: Vec<Blob>,
    by_key: HashMap<&'a str, usize>,
    big_endian: bool,
}

impl<'a> Storages<'a> {
    fn insert(&mut self, key: &'a str, blob: Blob) {
        self.by_key.insert(key, self.blobs.len());
        self.blobs.push(blob);
    }
}

/// The folder that holds the pickle, if this archive is PyTorch's.
pub(super) fn root(members: &[Member]) -> Result<Option<&str>> {
    if members.iter().any(|member| member.name.ends_with("/.data/extern_modules")) {
        bail!(
            Format,
            "this is a `torch.package` archive, which holds a program; load it in Python with \
             `torch.package.PackageImporter`, and save the model's `state_dict()`"
        );
    }
    let roots = members.iter().filter_map(|member| member.name.strip_suffix("data.pkl"));
    let mut roots = roots.filter(|root| root.is_empty() || root.ends_with('/'));
    match (roots.next(), roots.next()) {
        (Some(first), Some(second)) => bail!(
            Format,
            "this zip archive holds several PyTorch checkpoints, such as {} and {}; zip each \
             folder on its own",
            Quoted(first),
            Quoted(second)
        ),
        (only, _) => Ok(only),
    }
}

/// Reads the zip format, whose storages are the files in `data/` under `root`.
pub(super) fn read_zip(
    input: &Input,
    members: &[Member],
    root: &str,
    budget: &Budget,
) -> Result<Catalog> {
    let mut storages = Storages::default();
    let (mut program, mut stored_len) = (Vec::new(), 0);
    let (mut records, mut nested) = (BTreeMap::new(), Vec::new());
    for member @ Member { name, blob } in members {
        // PyTorch can be told to compute no checksums, and then writes 0 for each.
        let blob = Blob { crc: blob.crc.filter(|&crc| crc != 0), ..blob.clone() };
        let content =
            || Prefix::new(input, &blob, budget).into_all().map_err(|error| error.at(name));
        match name.strip_prefix(root) {
            Some("data.pkl") => (program, stored_len) = (content()?, blob.end() - blob.start),
            Some("byteorder") => storages.big_endian = is_big_endian(&content()?)?,
            Some(RECORDS_MEMBER) => {
                let damaged = |error| err!(Format, "{} is damaged: {error}", Quoted(name));
                // As a map of strings, the shortest entries take about this many times their text.
                budget.spend(blob.len.saturating_mul(16))?;
                records = serde_json::from_slice(&content()?).map_err(damaged)?;
            }
            Some("constants.pkl") => bail!(
                Format,
                "this is a TorchScript archive, which holds a program; convert it in Python with \
                 `torch.save(torch.jit.load(path).state_dict(), new_path)`"
            ),
            name => match name.and_then(|name| name.strip_prefix("data/")) {
                // Some zip tools add hidden files, such as `.DS_Store`, to each folder.
                Some(key) if !key.starts_with('.') => storages.insert(key, blob),
                _ => nested.extend(member.as_nested_checkpoint()),
            },
        }
    }
    let pickle = Pickle::parse_inflated(&program, stored_len, budget)?
        .ok_or_else(|| err!(Format, "the pickle is truncated"))?;
    let mut catalog = flatten::catalog(&pickle, storages)?;
    catalog.metadata.append(&mut records);
    catalog.skipped.append(&mut nested);
    Ok(catalog)
}

fn is_big_endian(record: &[u8]) -> Result<bool> {
    match record {
        b"little" | b"big" => Ok(record == b"big"),
        _ => bail!(Format, "{} is not a byte order", Quoted(&String::from_utf8_lossy(record))),
    }
}

/// Reads the format from before PyTorch 1.6: five pickles, and then the storages.
pub(super) fn read_legacy(input: &Input, budget: &Budget) -> Result<Catalog> {
    // Only parsing tells where a pickle ends, so try ever longer fronts of the file.
    let (mut len, limit) = (256 << 10, budget.raised(limits::PICKLE_BYTES));
    loop {
        if let Some(catalog) = read_legacy_front(input, &input.read_up_to(0, len)?, budget)? {
            return Ok(catalog);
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

fn read_legacy_front(input: &Input, front: &[u8], budget: &Budget) -> Result<Option<Catalog>> {
    let (mut pickles, mut start) = (Vec::<Pickle<'_>>::new(), 0);
    let [_magic, version, _system, content, keys] = loop {
        let next = match &pickles[..] {
            [a, b, c, d, e] => break [a, b, c, d, e],
            [.., previous] => previous.parse_next(&front[start..])?,
            [] => Pickle::parse(front, budget)?,
        };
        let Some(pickle) = next else { return Ok(None) };
        start += pickle.len;
        pickles.push(pickle);
    };
    if version.root != Value::Int(1001) {
        bail!(Format, "this version of PyTorch's legacy format is unknown");
    }
    let storages = legacy_storages(input, start as u64, content, keys)?;
    let end = storages.blobs.last().map_or(start as u64, Blob::end);
    let mut catalog = flatten::catalog(content, storages)?;
    if sniff::is_torch_legacy(&input.read_up_to(end, 32)?) {
        catalog.skipped.push(Skipped::appended("PyTorch checkpoint"));
    }
    Ok(Some(catalog))
}

/// Each storage is a count of elements and then the elements, little endian on every machine.
fn legacy_storages<'a>(
    input: &Input,
    mut start: u64,
    content: &Pickle<'a>,
    keys: &Pickle<'a>,
) -> Result<Storages<'a>> {
    let mut described = HashMap::new();
    for storage in content.objects().filter_map(|object| Storage::parse(content, object)) {
        content.check_charges()?;
        described.entry(storage.key).or_insert(storage);
    }

    let mut storages = Storages::default();
    let damaged = || err!(Format, "the list of storages is damaged");
    for &key in keys.sequence(keys.root).ok_or_else(damaged)? {
        let Value::Str(key) = key else { return Err(damaged()) };
        let storage = described.remove(key).ok_or_else(damaged)?;
        let len = storage.byte_len()?;
        input.require(len.saturating_add(start + 8))?;

        let mut count = [0; 8];
        input.read_at(start, &mut count)?;
        let (count, expected) = (u64::from_le_bytes(count), storage.count);
        if count != expected {
            bail!(Format, "storage {} has {count} elements, not {expected}", Quoted(key));
        }
        storages.insert(key, Blob::stored(start + 8, len));
        start += 8 + len;
    }
    Ok(storages)
}
