//! A save in which each rank writes one file, and rank 0 then commits them all with the manifest.
//!
//! The files' names end in a token that no other save has, so the earlier ones stay whole until then.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use serde_json::json;

use super::Group;
use super::spread::{describe, place};
use crate::error::{CheckpointLeft, Error, ErrorKind, Quoted, Result, bail};
use crate::format::distributed::ranks::{DCP_VERSION, MANIFEST, Manifest, PLACES, RANK, rank_of};
use crate::format::weights;
use crate::load::Sharding;
use crate::save::Save;
use crate::save::share::Share;
use crate::save::snapshot::Snapshot;
use crate::store::{GivenPath, StorePath, Target, random};
use crate::tree::{DeviceResident, Lifetime};

pub(super) fn save(
    group: &Group,
    tree: &impl DeviceResident,
    to: &Save,
    sharding: &Sharding,
) -> Result<()> {
    let (snapshot, (folder, like)) = group
        .agree(Snapshot::take(tree, Lifetime::Borrow).and_then(|it| Ok((it, to.folder()?))))?;
    snapshot.write(|mut contents, source| {
        let described = describe(group, &contents, source, sharding);
        let spreads = group.agree_to("save", described).map_err(|error| match error.kind() {
            ErrorKind::Mismatch => error.advising("only what is split may differ between ranks"),
            _ => error,
        })?;
        let (shapes, places) = place(group, &contents.tensors, &spreads)?;

        let token = group.share(0, format!("{:08x}", random() as u32).into_bytes());
        let name = |number: usize| {
            format!("shard-{number:05}-model-00001-of-00001-{}.safetensors", token.escape_ascii())
        };
        let (mark, file) = (folder.join(name(0)), folder.join(name(group.rank() + 1)));
        let own =
            Target { may_replace: true, atomic: like.atomic, sync: like.sync, ..Target::default() };
        let is_first = group.rank() == 0;
        let prepare = || {
            check_free(&folder, &like)?;
            let companions = to.companions((&folder, &like), &contents.tensors)?;
            write_mark(&mark, &own).map(|()| companions).map_err(before_commit)
        };
        let companions = group.agree(is_first.then(prepare).transpose())?;

        let keys = contents.tensors.iter().map(|tensor| tensor.key.to_owned());
        let files = (1..=group.size()).map(name).collect();
        let manifest =
            Manifest { version: Manifest::VERSION, shapes: keys.zip(shapes).collect(), files };
        let by_key: BTreeMap<_, _> =
            places.iter().map(|(&n, place)| (contents.tensors[n].key, place)).collect();
        let by_key = serde_json::to_string(&by_key).unwrap_or_default();
        let metadata =
            &[(PLACES, by_key), (DCP_VERSION, "1.0".into()), (RANK, group.rank().to_string())];
        if !is_first {
            (contents.values, contents.settings) = Default::default();
        }
        let share =
            Share { tensors: places.into_keys().collect(), metadata, file: &file, like: &own };
        let written = to.write_share(contents, source, share).map_err(before_commit);
        if let Err(error) = group.agree(written) {
            let removed = group.agree(file.remove());
            let removed = removed.and_then(|()| if is_first { mark.remove() } else { Ok(()) });
            removed.unwrap_or_else(|error| log::warn!("{error}"));
            return Err(error);
        }
        // After a failure of the commit the files stay, since the manifest may name them after all.
        let stale = group.agree(is_first.then(|| commit(&folder, &like, &manifest)).transpose())?;
        remove_stale(group, &folder, stale.unwrap_or_default())
            .unwrap_or_else(|error| log::warn!("{error}"));
        group.agree(companions.map_or(Ok(()), |companions| companions.write(&like)))
    })
}

/// Whatever has become of a file that no manifest names, the earlier checkpoint stands.
fn before_commit(error: Error) -> Error {
    error.leaving(CheckpointLeft::Earlier)
}

/// PyTorch reads every safetensors file of a folder, and would mix two saves. This one, which is
/// there for as long as they may be, makes it fail with a `KeyError` that says why.
fn write_mark(path: &StorePath, like: &Target) -> Result<()> {
    let key = format!("a save to this folder has not finished; {MANIFEST} lists the valid files");
    let empty = json!({"dtype": "U8", "shape": [0], "data_offsets": [0, 0]});
    let header = json!({"__metadata__": {PLACES: "{}"}, key: empty}).to_string();
    let bytes = [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
    path.write(like, bytes.len() as u64, &mut |out| Ok(out.write_all(&bytes)?))
}

pub(super) fn is_saved(group: &Group, folder: &Path) -> Result<bool> {
    let look = || {
        let folder = GivenPath::new(folder).connect()?;
        let is_saved = match folder.join(MANIFEST).kind() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            found => found.map(|_| true).map_err(|error| Error::from(error).context(&folder)),
        };
        folder.confirm(is_saved)
    };
    let found = (group.rank() == 0).then(look).transpose();
    let is_saved =
        group.agree_to("is_saved", found.map(|found| (found == Some(true), Vec::new())))?;
    Ok(group.any([is_saved].into_iter())[0])
}

fn is_a_groups(name: &str) -> bool {
    let token = name
        .strip_suffix(".safetensors")
        .and_then(|stem| stem.split_once("-model-00001-of-00001-"));
    rank_of(name).is_some()
        && token.is_some_and(|(_, it)| it.len() == 8 && u32::from_str_radix(it, 16).is_ok())
}

/// Fails if the folder has weights that may not be replaced, or that a reader would mix with ours.
fn check_free(folder: &StorePath, like: &Target) -> Result<()> {
    let manifest = folder.join(MANIFEST);
    if !like.may_replace && manifest.is_present() {
        return Err(
            io::Error::new(io::ErrorKind::AlreadyExists, format!("{manifest} exists")).into()
        );
    }
    let files = if folder.is_folder() { folder.list()? } else { Vec::new() };
    let mut names = files.iter().map(StorePath::name);
    let other = names.find(|name| name.ends_with(".safetensors") && !is_a_groups(name));
    match other.or(weights(folder)?.map(|it| it.name()).filter(|name| name != MANIFEST)) {
        Some(other) => bail!(
            InvalidInput,
            "the folder holds other weights, {}; choose another",
            Quoted(&other)
        ),
        None => folder.confirm(Ok(())),
    }
}

/// Gives the names of the files of the earlier checkpoint, and of saves that were killed.
fn commit(folder: &StorePath, like: &Target, manifest: &Manifest) -> Result<Vec<String>> {
    let present: Vec<_> = folder.list()?.iter().map(StorePath::name).collect();
    if let Some(rank) = manifest
        .files
        .iter()
        .position(|name| present.binary_search(name).is_err() && !folder.join(name).is_file())
    {
        bail!(Io, "the file of rank {rank} is not here; all ranks must save to one shared folder");
    }
    let text = serde_json::to_vec(manifest).map_err(Error::other)?;
    folder.join(MANIFEST).write(like, text.len() as u64, &mut |out| Ok(out.write_all(&text)?))?;
    Ok(present.into_iter().filter(|it| is_a_groups(it) && !manifest.files.contains(it)).collect())
}

/// Removes the files that rank 0 has found. Each rank takes some, since a large one takes long.
fn remove_stale(group: &Group, folder: &StorePath, stale: Vec<String>) -> Result<()> {
    let stale = group.share(0, stale.join("/").into_bytes());
    let stale = String::from_utf8_lossy(&stale);
    let (marks, parts): (Vec<_>, Vec<_>) =
        stale.split_terminator('/').partition(|name| rank_of(name) == Some(0));
    // One that cannot be removed does not keep the others.
    let remove_own = |names: Vec<&str>| {
        let own = names.into_iter().skip(group.rank()).step_by(group.size());
        group.agree(own.map(|name| folder.join(name).remove()).fold(Ok(()), Result::and))
    };
    remove_own(parts).and_then(|()| remove_own(marks))
}
