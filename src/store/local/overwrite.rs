//! Replacing a checkpoint without a rename, and so without a guarantee.

use std::collections::BTreeSet;
use std::fs::{File, Metadata, OpenOptions};
use std::io;
use std::path::PathBuf;

use super::earlier::{check_replaceable, exists, give_way_to_rival};
use super::lock::FolderLock;
use super::replace::{
    create, discard, earlier_access, failed, free_shard_names, listed_shards, put, remove,
    sync_folder, unfinished,
};
use crate::error::{CheckpointLeft, Error, Result};
use crate::store::IndexText;
use crate::store::target::{Target, is_shard_of};

/// Files that are written under their final names. Dropping it unfinished removes them.
pub struct Overwrite<'a> {
    target: &'a Target,
    shards: Vec<String>,
    access: Option<Metadata>,
    created: BTreeSet<PathBuf>,
}

impl<'a> Overwrite<'a> {
    /// Makes way for `shards` shards, or for one file if 0.
    pub fn begin(target: &'a Target, shards: usize) -> Result<Self> {
        let (access, mut created) = (earlier_access(target), BTreeSet::new());
        if shards > 0 {
            check_name_lengths(target, shards)?;
        }
        if target.may_replace {
            remove_earlier(target, shards > 0)?;
        } else {
            created.insert(claim(target, shards > 0)?);
        }
        let shards = free_shard_names(target, shards, &BTreeSet::new());
        Ok(Self { target, shards, access, created })
    }

    /// Has `fill` write the single file or each shard, given its number, and adds the index.
    pub fn write(
        mut self,
        mut fill: impl FnMut(usize, &File) -> Result<()>,
        index: IndexText<'_>,
    ) -> Result<()> {
        let lost = |error: Error| error.leaving(CheckpointLeft::Neither);
        self.write_files(&mut fill, index).map_err(lost)?;
        self.created.clear();
        if self.target.sync { sync_folder(&self.target.folder).map_err(unfinished) } else { Ok(()) }
    }

    fn write_files(
        &mut self,
        fill: &mut impl FnMut(usize, &File) -> Result<()>,
        index: IndexText<'_>,
    ) -> Result<()> {
        if self.shards.is_empty() {
            return fill(0, &self.create(self.target.file())?);
        }
        for n in 0..self.shards.len() {
            fill(n, &self.create(self.target.folder.join(&self.shards[n]))?)?;
        }
        let text = index(&self.shards)?;
        Ok(put(&self.create(self.target.index())?, text, self.target.sync)?)
    }

    fn create(&mut self, path: PathBuf) -> io::Result<File> {
        let like = self.access.as_ref();
        let file = create(&path, OpenOptions::new().create(true).truncate(true), like)?;
        self.created.insert(path);
        Ok(file)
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
    if sharded || earlier.is_some() {
        remove(&target.index())?;
    }
    for name in earlier.iter().flatten().filter(|name| is_shard_of(name, &target.name)) {
        discard(&target.folder.join(name));
    }
    Ok(())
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

impl Drop for Overwrite<'_> {
    fn drop(&mut self) {
        self.created.iter().for_each(|path| discard(path));
    }
}
