//! Replacing a checkpoint without a rename, and so without a guarantee.

use std::collections::BTreeSet;
use std::fs::{File, Metadata, OpenOptions};
use std::io;
use std::path::PathBuf;

use super::{
    IndexText, create, discard, earlier_access, free_shard_names, listed_shards, put, remove,
    sync_folder, unfinished,
};
use crate::checkpoint::write::target::{Target, is_shard_of};
use crate::error::{Error, Result};

/// Files that are written under their final names. Dropping it unfinished removes them.
pub struct Overwrite<'a> {
    target: &'a Target,
    shards: Vec<String>,
    access: Option<Metadata>,
    created: Vec<PathBuf>,
}

impl<'a> Overwrite<'a> {
    /// Removes the earlier checkpoint, to make way for `shards` shards, or for one file if 0.
    pub fn begin(target: &'a Target, shards: usize) -> Result<Self> {
        let access = earlier_access(target);
        let earlier = listed_shards(&target.index())?;
        // Removing, unlike truncating, spares a link's target and a reader that has the file open.
        // A file that is a mount of its own can only be truncated.
        if let Err(error) = remove(&target.file())
            && (shards > 0 || target.file().is_symlink())
        {
            return Err(error.into());
        }
        if shards > 0 || earlier.is_some() {
            remove(&target.index())?;
        }
        for name in earlier.iter().flatten().filter(|name| is_shard_of(name, &target.name)) {
            discard(&target.folder.join(name));
        }
        let shards = free_shard_names(target, shards, &BTreeSet::new());
        Ok(Self { target, shards, access, created: Vec::new() })
    }

    /// Has `fill` write the single file or each shard, given its number, and adds the index.
    pub fn write(
        mut self,
        mut fill: impl FnMut(usize, &File) -> Result<()>,
        index: IndexText<'_>,
        sync: bool,
    ) -> Result<()> {
        let lost = |error: Error| error.context("with `atomic(false)`, no checkpoint is left");
        (0..self.shards.len().max(1))
            .try_for_each(|n| fill(n, &self.next_file()?))
            .map_err(lost)?;
        if !self.shards.is_empty() {
            let text = index(&self.shards);
            self.next_file().and_then(|file| put(&file, text, sync)).map_err(|e| lost(e.into()))?;
        }
        self.created.clear();
        if sync { sync_folder(&self.target.folder).map_err(unfinished) } else { Ok(()) }
    }

    /// Creates the single file, or else each shard in turn and then the index.
    fn next_file(&mut self) -> io::Result<File> {
        let path = match self.shards.get(self.created.len()) {
            Some(name) => self.target.folder.join(name),
            None if self.shards.is_empty() => self.target.file(),
            None => self.target.index(),
        };
        let like = self.access.as_ref();
        let file = create(&path, OpenOptions::new().create(true).truncate(true), like)?;
        self.created.push(path);
        Ok(file)
    }
}

impl Drop for Overwrite<'_> {
    fn drop(&mut self) {
        self.created.iter().for_each(|path| discard(path));
    }
}
