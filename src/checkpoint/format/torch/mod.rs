//! `torch.save` files: a pickle that describes the tensors, and the storages that they view.

mod flatten;
mod tensor;

use std::collections::{BTreeMap, HashMap};

use self::tensor::Storage;
pub(crate) use self::tensor::storage_class;
use super::pickle::{Pickle, Value};
use super::zip::{Front, Member};
use super::{Budget, Format};
use crate::checkpoint::catalog::{Blob, Catalog};
use crate::checkpoint::input::Input;
use crate::error::{Quoted, Result, bail, err};
use crate::limits;

/// The member of our own files that holds records as a JSON object. PyTorch passes over it.
pub(crate) const RECORDS_MEMBER: &str = "paramtree.json";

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
pub(super) fn root(members: &[Member]) -> Option<&str> {
    let roots = members.iter().filter_map(|member| member.name.strip_suffix("data.pkl"));
    roots.filter(|root| root.is_empty() || root.ends_with('/')).min_by_key(|root| root.len())
}

/// Reads the zip format, whose storages are the files in `data/` under `root`.
pub(super) fn read_zip(
    input: &Input,
    members: &[Member],
    root: &str,
    budget: &Budget,
) -> Result<Catalog> {
    let mut storages = Storages::default();
    let (mut program, mut records) = (Vec::new(), BTreeMap::new());
    for Member { name, blob } in members {
        // PyTorch can be told to write no checksums, and does not verify them itself.
        let blob = Blob { crc: None, ..*blob };
        let content =
            || Front::new(input, &blob, budget).into_all().map_err(|error| error.at(name));
        match name.strip_prefix(root) {
            Some("data.pkl") => program = content()?,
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
            name => {
                if let Some(key) = name.and_then(|name| name.strip_prefix("data/")) {
                    storages.insert(key, blob);
                }
            }
        }
    }
    let mut catalog = flatten::catalog(Format::Torch, &parse_whole(&program, budget)?, storages)?;
    catalog.metadata.append(&mut records);
    Ok(catalog)
}

/// Fails if a file with this pickle would pass one of the reader's limits.
pub(crate) fn check_limits(program: &[u8]) -> Result<()> {
    let budget = Budget::default();
    budget.add_file(program.len() as u64);
    budget.spend(program.len() as u64)?;
    let (pickle, mut storages) = (parse_whole(program, &budget)?, Storages::default());
    for storage in pickle.objects().filter_map(|object| Storage::parse(&pickle, object)) {
        storages.insert(storage.key, Blob::stored(0, 0));
    }
    flatten::catalog(Format::Torch, &pickle, storages).map(drop)
}

fn parse_whole<'a>(program: &'a [u8], budget: &'a Budget) -> Result<Pickle<'a>> {
    Pickle::parse(program, budget)?.ok_or_else(|| err!(Format, "the pickle is truncated"))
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
    let mut len = 256 << 10;
    loop {
        if let Some(catalog) = read_legacy_front(input, &input.read_up_to(0, len)?, budget)? {
            return Ok(catalog);
        } else if len >= input.len() {
            bail!(Format, "the file is truncated: it ends inside its pickle");
        } else if len == limits::HEADER_BYTES {
            bail!(Limit, "the pickle is longer than the limit of {len} bytes");
        }
        len = (len * 8).min(limits::HEADER_BYTES);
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
    flatten::catalog(Format::TorchLegacy, content, storages).map(Some)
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
