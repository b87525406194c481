//! Replacing a checkpoint without a rename, and so without a guarantee.

use std::collections::BTreeSet;
use std::fs::{File, OpenOptions};
use std::io;
use std::path::PathBuf;

use super::earlier::{check_replaceable, exists, give_way_to_rival, remove_other_index};
use super::file::is_mapped;
use super::lock::FolderLock;
use super::replace::{
    create, discard, earlier_access, failed, free_shard_names, listed_shards, put, remove,
    sync_folder, unfinished,
};
use crate::error::{CheckpointLeft, Result, bail};
use crate::store::IndexText;
use crate::store::target::{Target, is_shard_of};

/// Writes `shards` shards and their index, or one file if that is 0, under their final names.
/// `fill` writes the file of a given number. After a failure or a panic, none of them is left.
pub(super) fn overwrite(
    target: &Target,
    shards: usize,
    mut fill: impl FnMut(usize, &File) -> Result<()>,
    index: IndexText<'_>,
) -> Result<()> {
    let (access, mut created) = (earlier_access(target), Unfinished(BTreeSet::new()));
    if shards > 0 {
        check_name_lengths(target, shards)?;
    }
    if target.may_replace {
        remove_earlier(target, shards > 0)?;
    } else {
        created.0.insert(claim(target, shards > 0)?);
    }
    let mut create = |path: PathBuf| {
        create(&path, OpenOptions::new().create(true).truncate(true), access.as_ref())
            .inspect(|_| _ = created.0.insert(path))
    };
    let mut write_files = || {
        if shards == 0 {
            return fill(0, &create(target.file())?);
        }
        let names = free_shard_names(target, shards, &BTreeSet::new());
        for (n, name) in names.iter().enumerate() {
            fill(n, &create(target.folder.join(name))?)?;
        }
        let text = index(&names)?;
        Ok(put(&create(target.index())?, text, target.sync)?)
    };
    write_files().map_err(|error| error.leaving(CheckpointLeft::Neither))?;
    created.0.clear();
    if target.sync { sync_folder(&target.folder).map_err(unfinished) } else { Ok(()) }
}

/// Files that are removed when this is dropped.
struct Unfinished(BTreeSet<PathBuf>);

impl Drop for Unfinished {
    fn drop(&mut self) {
        self.0.iter().for_each(|path| discard(path));
    }
}

/// A name may be valid and those of its shards too long, which must show before anything is removed.
fn check_name_lengths(target: &Target, shards: usize) -> Result<()> {
    let shard = target.folder.join(&target.shard_names(shards, "")[0]);
    match shard.symlink_metadata() {
        Err(error) if error.kind() == io::ErrorKind::InvalidFilename => {
            Err(failed("create", &shard, error))
        }
        _ => Ok(()),
    }
}

fn remove_earlier(target: &Target, sharded: bool) -> Result<()> {
    check_replaceable(target)?;
    let earlier = listed_shards(&target.index())?;
    // Removing, unlike truncating, spares a link's target and a reader that has the file open.
    // A file that is a mount of its own can only be truncated.
    if let Err(error) = remove(&target.file())
        && (sharded || target.file().is_symlink())
    {
        return Err(error.into());
    }
    if is_mapped(&target.file()) {
        bail!(Io, "the file cannot be removed, and a load has mapped it");
    }
    if sharded || earlier.is_some() {
        remove(&target.index())?;
    }
    for name in earlier.iter().flatten().filter(|name| is_shard_of(name, &target.name)) {
        discard(&target.folder.join(name));
    }
    remove_other_index(target)
}

/// Makes the index or the single file, empty, so that any racing save finds the place taken.
fn claim(target: &Target, sharded: bool) -> io::Result<PathBuf> {
    let _lock = FolderLock::acquire(&target.folder);
    check_replaceable(target)?;
    let path = if sharded { target.index() } else { target.file() };
    match File::create_new(&path) {
        Ok(_) => give_way_to_rival(target, sharded).map(|()| path),
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Err(exists(&path)),
        Err(error) => Err(error),
    }
}
