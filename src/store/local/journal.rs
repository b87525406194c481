//! A note of the shards that a commit puts in place or retires.
//!
//! A shard that no index lists looks like anybody's file. The journal is what lets the next save
//! remove those that a kill left, and no others.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::path::Path;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::replace::{discard, listed_shards, put};
use crate::error::{Error, Result};
use crate::store::Index;
use crate::store::target::is_shard_of;

#[derive(Serialize, Deserialize)]
pub(super) struct Journal {
    /// The checkpoint's name, which its index and shards extend.
    name: OsString,
    shards: Vec<(String, Stamp)>,
}

/// Tells a file from another that later takes its name. It survives a rename.
#[derive(Serialize, Deserialize)]
struct Stamp {
    len: u64,
    modified: Option<SystemTime>,
    /// Only for a new shard: another host may write one of its name and length in the same tick.
    inode: Option<u64>,
}

impl Stamp {
    fn of(path: &Path) -> Option<Self> {
        let found = path.symlink_metadata().ok()?;
        let modified = found.modified().ok().filter(|&time| time >= SystemTime::UNIX_EPOCH);
        #[cfg(unix)]
        let inode = Some(std::os::unix::fs::MetadataExt::ino(&found));
        #[cfg(not(unix))]
        let inode = None;
        Some(Self { len: found.len(), modified, inode })
    }

    fn fits(&self, path: &Path) -> bool {
        Self::of(path).is_some_and(|found| {
            (found.len, found.modified) == (self.len, self.modified)
                && (self.inode.is_none() || found.inode == self.inode)
        })
    }
}

impl Journal {
    pub fn new(name: OsString) -> Self {
        Self { name, shards: Vec::new() }
    }

    /// Notes the file at `path`, which will be called `shard`.
    pub fn note_new(&mut self, shard: &str, path: &Path) {
        self.shards.extend(Stamp::of(path).map(|stamp| (shard.into(), stamp)));
    }

    /// Notes a shard of the earlier checkpoint. Some mounts renumber a file that is not in use.
    pub fn note_earlier(&mut self, shard: &str, path: &Path) {
        let stamp = Stamp::of(path).map(|stamp| Stamp { inode: None, ..stamp });
        self.shards.extend(stamp.map(|stamp| (shard.into(), stamp)));
    }

    pub fn write(&self, path: &Path, sync: bool) -> Result<()> {
        let text = serde_json::to_vec(self).map_err(Error::other)?;
        Ok(put(&File::create_new(path)?, text, sync)?)
    }

    /// Removes the noted shards that the index does not list, and then the journal at `path`.
    ///
    /// That finishes a commit that had switched to the new checkpoint, and undoes one that had not.
    pub fn settle(path: &Path) {
        let Ok(text) = fs::read(path) else { return };
        // A journal that is cut off was not acted on.
        if let Ok(Self { name, shards }) = serde_json::from_slice(&text) {
            let indexes = Index::names_for(&path.with_file_name(&name));
            let Ok(listed) = indexes.iter().map(|it| listed_shards(it)).collect::<Result<Vec<_>>>()
            else {
                return;
            };
            let listed: BTreeSet<_> = listed.into_iter().flatten().flatten().collect();
            for (shard, stamp) in shards {
                let file = path.with_file_name(&shard);
                if is_shard_of(&shard, &name) && !listed.contains(&shard) && stamp.fits(&file) {
                    discard(&file);
                }
            }
        }
        discard(path);
    }
}
