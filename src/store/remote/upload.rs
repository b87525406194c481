//! Saving to a bucket.
//!
//! An object appears whole or not at all, so a single file's commit is the end of its upload. Shards
//! get names that no other save has, and their commit is the upload of the index. Where a single
//! file was there before, it is the removal of that, as on a disk.
//!
//! A bucket has no lock. A save removes only what it saw before its own commit, on the condition that
//! this is unchanged. So of racing saves, the last to commit leaves a whole checkpoint.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind, Write};
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};
use std::{mem, thread};

use object_store::ObjectMeta;

use super::bucket::Bucket;
use super::writer::{ObjectWriter, is_refusal};
use crate::engine::heartbeat;
use crate::error::{CheckpointLeft, Error, Result};
use crate::store::local::random;
use crate::store::target::is_shard_of;
use crate::store::{Files, Index, Target};

/// A shard that no index lists is a killed save's once it is this old.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 60 * 60);

/// If a rival is slower than this, both saves give way. It needs a new client and several requests.
const RIVAL_GIVES_WAY_WITHIN: Duration = Duration::from_secs(20);

pub(super) struct Upload<'a> {
    bucket: &'a Bucket,
    folder: String,
    target: &'a Target,
}

impl<'a> Upload<'a> {
    pub fn new(bucket: &'a Bucket, folder: String, target: &'a Target) -> Self {
        Self { bucket, folder, target }
    }

    /// The key of the file in the target's folder that has the name of `path`.
    fn key(&self, path: impl AsRef<Path>) -> String {
        let name = path.as_ref().file_name().unwrap_or_default().display();
        format!("{}/{name}", self.folder).trim_start_matches('/').into()
    }

    fn file(&self) -> String {
        self.key(self.target.file())
    }

    /// The keys of each index that a reader looks for.
    fn indexes(&self) -> Vec<String> {
        let paths = [self.target.index()].into_iter().chain(self.target.other_index());
        paths.map(|path| self.key(path)).collect()
    }

    pub fn check_replaceable(&self) -> io::Result<()> {
        if self.target.may_replace {
            return Ok(());
        }
        self.check_absent(&[self.file()]).and_then(|()| self.check_absent(&self.indexes()))
    }

    fn check_absent(&self, keys: &[String]) -> io::Result<()> {
        keys.iter()
            .try_for_each(|key| self.bucket.head(key)?.map_or(Ok(()), |_| Err(self.exists(key))))
    }

    fn exists(&self, key: &str) -> io::Error {
        io::Error::new(ErrorKind::AlreadyExists, format!("{}/{key} exists", self.bucket.root))
    }

    pub fn run(&self, files: Files<'_>) -> Result<()> {
        let Files { least_lens, sharded, write, index, wait_for_turn } = files;
        let suffix = format!("-{:08x}", random() as u32);
        let names = self.target.shard_names(if sharded { least_lens.len() } else { 0 }, &suffix);
        let mut unlisted = Unlisted { bucket: self.bucket, keys: Vec::new() };
        for (n, name) in names.iter().enumerate() {
            let mut shard = ObjectWriter::new(self.bucket, &self.key(name), least_lens[n], true)?;
            write(n, &mut shard)?;
            unlisted.keys.push(self.key(name));
            shard.finish()?;
        }
        let (head, len) =
            if sharded { (self.key(self.target.index()), 0) } else { (self.file(), least_lens[0]) };
        let mut out = ObjectWriter::new(self.bucket, &head, len, self.target.may_replace)?;
        match sharded {
            true => {
                out = out.in_one_part();
                out.write_all(index(&names)?.as_bytes())?;
            }
            false => write(0, &mut out)?,
        }
        out.send_parts()?;
        wait_for_turn()?;
        let earlier = self.look()?;
        // A rival that is there already need not be waited for.
        if let Some(rival) = earlier.file.iter().chain(&earlier.indexes).next()
            && !self.target.may_replace
        {
            return Err(self.exists(rival.location.as_ref()).into());
        }
        heartbeat::beat()?;

        // From here on the index may need these.
        let shards = mem::take(&mut unlisted.keys);
        let either = |error: io::Error| Error::from(error).leaving(CheckpointLeft::Either);
        self.bucket.forget();
        let replaced = earlier.indexes.iter().find(|index| index.location.as_ref() == head);
        let committed =
            if sharded { out.finish_index(&self.bucket.root, replaced) } else { out.finish() };
        match committed {
            Err(error) if is_refusal(&error) => {
                unlisted.keys = shards;
                let is_taken = error.kind() == ErrorKind::AlreadyExists;
                return Err(if is_taken { self.exists(&head) } else { error }.into());
            }
            finished => finished.map_err(either)?,
        }
        if !self.target.may_replace {
            let Err(rival) = self.check_no_rival(sharded) else { return Ok(()) };
            let own = out.own_object().map_err(either)?;
            own.iter().try_for_each(|own| self.bucket.remove_unchanged(own)).map_err(either)?;
            unlisted.keys = shards;
            return Err(rival.into());
        }

        if sharded {
            // The single file hides the index. Once that is gone, the new checkpoint is in place.
            earlier
                .file
                .iter()
                .try_for_each(|it| self.bucket.remove_unchanged(it))
                .map_err(either)?;
        } else if earlier.may_be_switching() {
            return Ok(());
        }
        let mut stale = earlier.indexes.iter().filter(|index| index.location.as_ref() != head);
        let removed = stale.try_for_each(|index| self.bucket.remove_unchanged(index));
        removed.map_err(|error| Error::from(error).leaving(CheckpointLeft::New))?;
        unlisted.keys.extend(earlier.shards.iter().map(|name| self.key(name)));
        unlisted.keys.extend(self.abandoned_shards(&names).unwrap_or_default());
        Ok(())
    }

    /// A racing save of the other form has its condition on another key. If each finds the other, the
    /// single file gives way at once and the index waits for that, as on a disk.
    fn check_no_rival(&self, sharded: bool) -> io::Result<()> {
        if !sharded {
            return self.check_absent(&self.indexes());
        }
        let deadline = Instant::now() + RIVAL_GIVES_WAY_WITHIN;
        // One look that finds no file settles it: a file that comes later will find this index.
        while self.bucket.head(&self.file())?.is_some() {
            if Instant::now() >= deadline {
                return Err(self.exists(&self.file()));
            }
            thread::sleep(Duration::from_millis(50));
        }
        Ok(())
    }

    fn look(&self) -> Result<Earlier> {
        let (mut indexes, mut shards) = (Vec::new(), BTreeSet::new());
        for key in self.indexes() {
            let Some(meta) = self.bucket.head(&key)? else { continue };
            match Index::read(&self.bucket.input(meta.clone(), &key)?) {
                Ok(index) => shards.extend(index.weight_map.into_values()),
                // Only space is lost.
                Err(error) => log::warn!("the earlier shards stay: {error}"),
            }
            indexes.push(meta);
        }
        shards.retain(|name| is_shard_of(name, &self.target.name));
        Ok(Earlier { indexes, shards, file: self.bucket.head(&self.file())? })
    }

    /// Old shards with a suffix such as a save gives them. Only a sharded save looks for them.
    fn abandoned_shards(&self, ours: &[String]) -> Option<Vec<String>> {
        let objects = self.bucket.children(ours.first().map(|_| &self.folder)?).ok()?.objects;
        let own = objects.iter().find(|it| it.location.filename() == Some(&ours[0]))?;
        let is_abandoned = |name: &str, written: SystemTime| {
            let age = SystemTime::from(own.last_modified).duration_since(written);
            is_shard_of(name, &self.target.name)
                && name.len() == ours[0].len()
                && !ours.iter().any(|it| it == name)
                && age.is_ok_and(|age| age > ABANDONED_AFTER)
        };
        let abandoned = objects.iter().filter(|it| {
            it.location.filename().is_some_and(|name| is_abandoned(name, it.last_modified.into()))
        });
        Some(abandoned.map(|it| it.location.to_string()).collect())
    }
}

/// What is at the target just before a commit.
struct Earlier {
    file: Option<ObjectMeta>,
    indexes: Vec<ObjectMeta>,
    /// The names of the checkpoint's own shards that those list.
    shards: BTreeSet<String>,
}

impl Earlier {
    /// Whether a sharded save may have put its index there, and be about to remove the single file.
    /// On S3 its condition would hold for a new file with the same bytes, so the index has to stay.
    fn may_be_switching(&self) -> bool {
        let age = |index: &ObjectMeta| {
            SystemTime::from(index.last_modified).elapsed().unwrap_or_default()
        };
        self.file.is_some() && self.indexes.iter().any(|index| age(index) < ABANDONED_AFTER)
    }
}

/// Objects that no checkpoint needs. They are removed when this is dropped.
struct Unlisted<'a> {
    bucket: &'a Bucket,
    keys: Vec<String>,
}

impl Drop for Unlisted<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.keys.iter().try_for_each(|key| self.bucket.remove(key)) {
            log::warn!("cannot remove unused shards from {}: {error}", self.bucket.root);
        }
    }
}
