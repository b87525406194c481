//! DCP's own format. `.metadata` is a pickle that says where each part lies, and each part is a
//! `torch.save` archive somewhere in a `.distcp` file.

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;

use indexmap::IndexMap;

use super::boxes::{self, Tile};
use crate::catalog::{Catalog, Entry, Skipped};
use crate::dtype::Shape;
use crate::error::{Quoted, Result, bail, err};
use crate::format::pickle::{Pickle, Value};
use crate::format::{Budget, shards, torch, zip};
use crate::path::joined;
use crate::store::{Input, StorePath};
use crate::value::{Container, Nesting};

/// The longest record in the directory of a part's archive.
const RECORD_BYTES: usize = 1 << 10;

/// One archive: a part of the tensor at `key`, or else all of the object there.
struct Stored<'a> {
    key: &'a str,
    start: Option<Shape>,
    file: &'a str,
    offset: u64,
    len: u64,
}

/// The shape of each tensor, `None` for each other object, and where all of them lie.
type Listed<'a> = (IndexMap<&'a str, Option<Shape>>, Vec<Stored<'a>>);

fn field<'a>(pickle: &Pickle<'a>, object: Value<'a>, name: &'a str) -> Option<Value<'a>> {
    let fields = pickle.pairs(pickle.state(object))?;
    fields.iter().find(|[key, _]| *key == Value::Str(name)).map(|&[_, value]| value)
}

/// The dicts and lists that the planner flattened. It lists the steps that led to each key.
fn nesting(pickle: &Pickle<'_>, budget: &Budget) -> Result<Nesting> {
    let mut nesting = Nesting::default();
    let keys = field(pickle, pickle.root, "planner_data").and_then(|keys| pickle.pairs(keys));
    for &[_, steps] in keys.iter().flat_map(|keys| keys.iter()) {
        let mut path = String::new();
        for step in pickle.sequence(steps).unwrap_or_default() {
            let (container, name) = match (step, step.unsigned()) {
                (Value::Str(name), _) => (Container::Dict, name.to_string()),
                (_, Some(index)) => (Container::List, index.to_string()),
                _ => return Ok(Nesting::default()),
            };
            let inner = joined(&path, &name).into_owned();
            budget.spend((size_of::<String>() + inner.len()) as u64)?;
            nesting.containers.insert(mem::replace(&mut path, inner), container);
        }
    }
    Ok(nesting)
}

fn list<'a>(pickle: &Pickle<'a>) -> Option<Listed<'a>> {
    let field = |object, name| field(pickle, object, name);
    let text = |value| if let Value::Str(text) = value { Some(text) } else { None };
    let shape = |&[key, about]: &[Value<'a>; 2]| match field(about, "size") {
        Some(size) => Some((text(key)?, Some(pickle.axes(size)?))),
        None => Some((text(key)?, None)),
    };
    let stored = |&[index, place]: &[Value<'a>; 2]| {
        // These name a compression.
        let transforms = field(place, "transform_descriptors").and_then(|it| pickle.sequence(it));
        transforms.is_none_or(<[_]>::is_empty).then_some(Stored {
            key: text(field(index, "fqn")?)?,
            start: field(index, "offset").and_then(|offset| pickle.axes(offset)),
            file: text(field(place, "relative_path")?)?,
            offset: field(place, "offset")?.unsigned()?,
            len: field(place, "length")?.unsigned()?,
        })
    };
    let shapes = pickle.pairs(field(pickle.root, "state_dict_metadata")?)?;
    let places = pickle.pairs(field(pickle.root, "storage_data")?)?;
    Some((
        shapes.iter().map(shape).collect::<Option<_>>()?,
        places.iter().map(stored).collect::<Option<_>>()?,
    ))
}

pub(super) fn read(path: &StorePath, budget: &Budget) -> Result<Catalog> {
    let bytes = path.read()?;
    budget.add_file(bytes.len() as u64);
    let pickle =
        Pickle::parse(&bytes, budget)?.ok_or_else(|| err!(Format, "`.metadata` is truncated"))?;
    let listed = list(&pickle);
    pickle.check_charges()?;
    let (shapes, stored) = listed.ok_or_else(|| {
        err!(
            Format,
            "`.metadata` is not that of a distributed checkpoint, or its parts are compressed"
        )
    })?;
    let files = shards::open_all(path, stored.iter().map(|it| it.file).collect(), budget)?;
    let (names, files): (HashMap<_, _>, Vec<_>) = files
        .into_iter()
        .enumerate()
        .map(|(n, (name, input))| ((name, n), Arc::new(input)))
        .unzip();

    let (mut whole, mut tiles, mut decoded) =
        (Catalog::default(), HashMap::<_, Vec<_>>::new(), Vec::new());
    for Stored { key, start, file, offset, len } in stored {
        let (file, first_blob) = (names[file], whole.blobs.len());
        let mut part =
            read_archive(&files[file], offset, len, budget).map_err(|error| error.at(key))?;
        for mut blob in mem::take(&mut part.blobs) {
            (blob.input, blob.start) = match blob.input {
                0 => (file, blob.start + offset),
                own => (files.len() + decoded.len() + own - 1, blob.start),
            };
            whole.blobs.push(blob);
        }
        decoded.extend(part.inputs.drain(1..));
        part.entries.iter_mut().for_each(|entry| entry.recipe.renumber_blobs(first_blob));
        match (shapes.get(key), start, &part.entries[..]) {
            (Some(Some(_)), Some(start), [only]) => {
                tiles.entry(key).or_default().push(Tile { start, recipe: only.recipe.clone() });
            }
            (Some(None), ..) => add_object(&mut whole, key, part, budget)?,
            _ => bail!(Format, "a part of {} is no tensor that `.metadata` describes", Quoted(key)),
        }
    }
    whole.nesting = nesting(&pickle, budget)?;
    whole.inputs = files.into_iter().filter_map(Arc::into_inner).chain(decoded).collect();
    for (key, shape) in shapes.into_iter().filter(|(_, shape)| shape.is_some()) {
        let tiles = tiles
            .remove(key)
            .ok_or_else(|| err!(Format, "all parts of {} are missing", Quoted(key)))?;
        boxes::add(&mut whole, key.into(), shape, tiles, budget)?;
    }
    Ok(whole)
}

fn read_archive(file: &Arc<Input>, offset: u64, len: u64, budget: &Budget) -> Result<Catalog> {
    let input = Input::view_of(file, format!("{file} at byte {offset}"), offset, len)?;
    let list = || {
        let members = zip::members_within(&input, RECORD_BYTES)?;
        budget.spend((members.len() * RECORD_BYTES) as u64)?;
        let root = torch::root(&members)?
            .ok_or_else(|| err!(Format, "`torch.save` did not write this"))?;
        torch::read_zip(&input, &members, root, budget)
    };
    let mut catalog = list().map_err(|error| error.context(&input))?;
    catalog.inputs.insert(0, input);
    catalog.validate().map(|()| catalog)
}

fn add_object(whole: &mut Catalog, key: &str, part: Catalog, budget: &Budget) -> Result<()> {
    budget.spend(
        (key.len() * (part.entries.len() + part.values.len() + part.skipped.len())) as u64,
    )?;
    let (first, below) = (whole.entries.len(), |rest: &str| joined(key, rest).into_owned());
    let entries = part.entries.into_iter();
    whole.entries.extend(entries.map(|it| Entry {
        key: below(&it.key),
        tensor: first + it.tensor,
        ..it
    }));
    whole.values.extend(part.values.into_iter().map(|(rest, value)| (below(&rest), value)));
    whole.skipped.extend(part.skipped.into_iter().map(|it| Skipped { key: below(&it.key), ..it }));
    Ok(())
}
