//! Python's checkpoints: a pickle that describes the tensors, and the storages that they view.
//!
//! This file reads the zip archives of `torch.save` and TorchScript, `legacy` the earlier format,
//! and `plain` a pickle by itself. Each finds the storages, and `flatten` does the rest.

mod containers;
mod embedded;
mod flatten;
mod formulas;
mod hidden;
mod holders;
mod key;
mod legacy;
mod module;
mod nest;
mod object;
mod pickler;
mod plain;
mod storage;
mod tensor;
pub(super) mod write;

use std::collections::BTreeMap;

pub(super) use self::embedded::Origin;
pub(super) use self::legacy::read_legacy;
pub(super) use self::plain::{add_pickle, read_pickle};
use self::storage::Storages;
use super::Budget;
use super::pickle::Pickle;
use super::zip::{Member, Prefix};
use crate::catalog::{Blob, Catalog};
use crate::error::{Quoted, Result, bail, err};
use crate::store::Input;

/// The member of our own files that holds records as a JSON object. PyTorch passes over it.
pub(super) const RECORDS_MEMBER: &str = "paramtree.json";

/// What TorchScript's code calls the tensors that are no module's, such as a frozen model's weights.
const CONSTANTS: &str = "CONSTANTS";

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

/// Reads the zip format. Under `root`, the storages of `NAME.pkl` are the files in `NAME/`.
pub(super) fn read_zip(
    input: &Input,
    members: &[Member],
    root: &str,
    budget: &Budget,
) -> Result<Catalog> {
    let content = |member: &Member| {
        Prefix::new(input, &checked(member), budget).into_all().map_err(|it| it.at(&member.name))
    };
    // Each pickle's member, and its storages.
    let [mut data, mut constants] = [(); 2].map(|()| (None, Storages::default()));
    let (mut records, mut nested, mut big_endian) = (BTreeMap::new(), Vec::new(), false);
    for member in members {
        let name = member.name.strip_prefix(root);
        match (name, name.and_then(|name| name.split_once('/'))) {
            (Some("data.pkl"), _) => data.0 = Some(member),
            (Some("constants.pkl"), _) => constants.0 = Some(member),
            (Some("byteorder"), _) => big_endian = is_big_endian(&content(member)?)?,
            (Some(RECORDS_MEMBER), _) => {
                let damaged = |error| err!(Format, "{} is damaged: {error}", Quoted(&member.name));
                // As a map of strings, the shortest entries take about this many times their text.
                budget.spend(member.blob.len.saturating_mul(16))?;
                records = serde_json::from_slice(&content(member)?).map_err(damaged)?;
            }
            // TorchScript's example inputs and its code for phones are no part of a model's state.
            (Some("traced_inputs.pkl" | "bytecode.pkl"), _) => {}
            // Some zip tools add hidden files, such as `.DS_Store`, to each folder.
            (_, Some(("data", key))) if !key.starts_with('.') => {
                data.1.insert(key, checked(member))
            }
            (_, Some(("constants", key))) if !key.starts_with('.') => {
                constants.1.insert(key, checked(member))
            }
            _ => nested.extend(member.as_nested_checkpoint()),
        }
    }
    let list = |(member, storages): (Option<&Member>, Storages<'_>), key| {
        let member = member
            .ok_or_else(|| err!(Format, "the archive has storages and lacks their pickle"))?;
        let (bytes, blob) = (content(member)?, &member.blob);
        let pickle = Pickle::parse_inflated(&bytes, blob.end() - blob.start, budget)?
            .ok_or_else(|| err!(Format, "the pickle is truncated"))?;
        let storages = Storages { big_endian, ..storages };
        flatten::catalog(input, &pickle, Origin::of(blob, &bytes), storages, key)
    };
    let mut catalog = list(data, None)?;
    if !constants.1.blobs.is_empty() {
        append(&mut catalog, list(constants, Some(CONSTANTS))?);
    }
    catalog.metadata.append(&mut records);
    catalog.skipped.append(&mut nested);
    Ok(catalog)
}

/// PyTorch can be told to compute no checksums, and then writes 0 for each.
fn checked(Member { blob, .. }: &Member) -> Blob {
    Blob { crc: blob.crc.filter(|&crc| crc != 0), ..blob.clone() }
}

/// Adds the catalog of another pickle of the same file.
fn append(whole: &mut Catalog, mut part: Catalog) {
    let (inputs, blobs, entries) = (whole.inputs.len(), whole.blobs.len(), whole.entries.len());
    // Input 0 is the file in both.
    part.blobs.iter_mut().filter(|blob| blob.input > 0).for_each(|blob| blob.input += inputs);
    for entry in &mut part.entries {
        entry.tensor += entries;
        entry.recipe.renumber_blobs(blobs);
    }
    whole.inputs.append(&mut part.inputs);
    whole.blobs.append(&mut part.blobs);
    whole.entries.append(&mut part.entries);
    whole.values.append(&mut part.values);
    whole.skipped.append(&mut part.skipped);
    whole.metadata.extend(part.metadata);
}

fn is_big_endian(record: &[u8]) -> Result<bool> {
    match record {
        b"little" | b"big" => Ok(record == b"big"),
        _ => bail!(Format, "{} is not a byte order", Quoted(&String::from_utf8_lossy(record))),
    }
}
