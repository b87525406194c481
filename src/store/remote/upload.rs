//! Saving to a bucket.
//!
//! An object appears whole or not at all, so a single file's commit is the end of its upload. Shards
//! get names that no other save has, and their commit is the upload of the index. Where a single
//! file was there before, it is the removal of that, as on a disk.

use std::collections::{BTreeSet, VecDeque};
use std::io::{self, ErrorKind, Write};
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};
use std::{mem, thread};

use object_store::{MultipartUpload, ObjectMeta, ObjectStoreExt, PutMode, PutPayload};
use tokio::task::JoinHandle;

use super::bucket::{Bucket, object_path};
use super::client::{self, Client, Purpose, run};
use super::http::{Failure, retried};
use super::runtime::runtime;
use crate::error::{CheckpointLeft, Error, Result};
use crate::store::local::random;
use crate::store::target::is_shard_of;
use crate::store::{Files, Index, Target};

/// Parts grow past this size only where a file would otherwise have more than a store allows.
const PART: u64 = 8 << 20;
const PARTS: u64 = 8000;
const PARTS_IN_FLIGHT: usize = 6;

/// A shard that no index lists is a killed save's once it is this old.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 60 * 60);

const RIVAL_GIVES_WAY_WITHIN: Duration = Duration::from_secs(3);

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
            let mut shard = ObjectWriter::new(self.bucket, self.key(name), least_lens[n], true)?;
            write(n, &mut shard)?;
            unlisted.keys.push(self.key(name));
            shard.finish()?;
        }
        let head = if sharded { self.key(self.target.index()) } else { self.file() };
        let mut start_head = || {
            let len = if sharded { 0 } else { least_lens[0] };
            let mut out =
                ObjectWriter::new(self.bucket, head.clone(), len, self.target.may_replace)?;
            match sharded {
                true => out.write_all(index(&names)?.as_bytes())?,
                false => write(0, &mut out)?,
            }
            Ok::<_, Error>(out)
        };
        let out = start_head()?;
        wait_for_turn()?;
        let earlier = self.look()?;

        // From here on a failure may be of the answer alone, and the index may need these.
        let shards = mem::take(&mut unlisted.keys);
        self.bucket.forget();
        match out.finish() {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                if !self.look()?.shards.iter().any(|name| names.contains(name)) {
                    unlisted.keys = shards;
                    return Err(self.exists(&head).into());
                }
            }
            finished => finished?,
        }
        if !self.target.may_replace {
            let give_way = |_: &_| unlisted.keys = [vec![head.clone()], shards].concat();
            return Ok(self.check_no_rival(sharded).inspect_err(give_way)?);
        }

        if sharded {
            // The single file hides the index. Once that is gone, the new checkpoint is in place.
            earlier.file.iter().try_for_each(|file| self.remove_unchanged(file))?;
            // A racing save of one file may have taken this index for the one before it.
            if earlier.file.is_some() && self.bucket.head(&head)?.is_none() {
                start_head()?.finish()?;
            }
        } else if earlier.may_be_switching() {
            return Ok(());
        }
        let mut stale = earlier.indexes.iter().filter(|index| index.location.as_ref() != head);
        let removed = stale.try_for_each(|index| self.remove_unchanged(index));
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
        while self.bucket.head(&self.file())?.is_some() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(50));
        }
        self.check_absent(&[self.file()])
    }

    /// Spares what a racing save has put in the object's place.
    fn remove_unchanged(&self, seen: &ObjectMeta) -> io::Result<()> {
        let key = seen.location.as_ref();
        if self.bucket.head(key)?.as_ref() == Some(seen) { self.bucket.remove(key) } else { Ok(()) }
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

/// Streams one object in parts. Nothing appears before [`finish`](Self::finish).
struct ObjectWriter {
    client: Client,
    key: String,
    may_replace: bool,
    /// Where the parts go, if the store can only put a condition on a copy.
    staging_key: Option<String>,
    part: Vec<u8>,
    part_len: usize,
    upload: Option<Box<dyn MultipartUpload>>,
    in_flight: VecDeque<JoinHandle<object_store::Result<()>>>,
}

impl ObjectWriter {
    fn new(bucket: &Bucket, key: String, least_len: u64, may_replace: bool) -> io::Result<Self> {
        let is_s3 = bucket.root.starts_with("s3:");
        let purpose = if is_s3 && !may_replace { Purpose::UploadNew } else { Purpose::Upload };
        Ok(Self {
            client: client::connect(&bucket.root, purpose)?,
            staging_key: (!is_s3 && !may_replace)
                .then(|| format!("{key}.{:08x}.tmp", random() as u32)),
            key,
            may_replace,
            part: Vec::new(),
            part_len: PART.max(least_len / PARTS) as usize,
            upload: None,
            in_flight: VecDeque::new(),
        })
    }

    fn send_part(&mut self) -> io::Result<()> {
        self.wait_until(PARTS_IN_FLIGHT - 1)?;
        let upload = match &mut self.upload {
            Some(upload) => upload,
            none => {
                let path = object_path(self.staging_key.as_ref().unwrap_or(&self.key))?;
                none.insert(run(self.client.put_multipart(&path))?)
            }
        };
        self.in_flight
            .push_back(runtime()?.spawn(upload.put_part(mem::take(&mut self.part).into())));
        Ok(())
    }

    fn wait_until(&mut self, in_flight: usize) -> io::Result<()> {
        while self.in_flight.len() > in_flight
            && let Some(part) = self.in_flight.pop_front()
        {
            run(async { part.await? })?;
        }
        Ok(())
    }

    /// object_store does not repeat a conditional request, since the first may have had its effect.
    /// Here the bytes tell.
    fn put_whole(&mut self, path: &object_store::path::Path) -> io::Result<()> {
        let bytes = PutPayload::from(mem::take(&mut self.part));
        if self.may_replace {
            return run(self.client.put(path, bytes)).map(drop);
        }
        let mut is_repeated = false;
        let is_ours = || {
            let found = run(async { self.client.get(path).await?.bytes().await });
            found.is_ok_and(|found| bytes.iter().eq([&found]))
        };
        retried(|| match run(self.client.put_opts(path, bytes.clone(), PutMode::Create.into())) {
            Err(error) if error.kind() == ErrorKind::Other => {
                is_repeated = true;
                Err(Failure::Passing(error, None))
            }
            Err(error) if !(is_repeated && is_ours()) => Err(error.into()),
            _ => Ok(()),
        })
    }

    fn finish(mut self) -> io::Result<()> {
        let path = object_path(&self.key)?;
        if self.upload.is_none() {
            return self.put_whole(&path);
        }
        self.send_part()?;
        self.wait_until(0)?;
        self.upload.iter_mut().try_for_each(|upload| run(upload.complete()).map(drop))?;
        self.upload = None;
        let Some(staged) = self.staging_key.as_deref().map(object_path).transpose()? else {
            return Ok(());
        };
        let copied = run(self.client.copy_if_not_exists(&staged, &path));
        run(self.client.delete(&staged))
            .unwrap_or_else(|error| log::warn!("cannot remove {staged}: {error}"));
        copied
    }
}

impl Write for ObjectWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.part.len() == self.part_len && !bytes.is_empty() {
            self.send_part()?;
            self.part.reserve_exact(self.part_len);
        }
        let len = bytes.len().min(self.part_len - self.part.len());
        self.part.extend_from_slice(&bytes[..len]);
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for ObjectWriter {
    fn drop(&mut self) {
        self.in_flight.iter().for_each(JoinHandle::abort);
        if let Some(Err(error)) = self.upload.as_mut().map(|upload| run(upload.abort())) {
            log::warn!("cannot discard the parts of {}: {error}", self.key);
        }
    }
}
