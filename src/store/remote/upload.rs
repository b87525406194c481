//! Saving to a bucket.
//!
//! An object appears whole or not at all, so a single file's commit is the end of its upload. Shards
//! get names that no other save has, and their commit is the upload of the index. Where a single
//! file was there before, it is the removal of that, as on a disk.

use std::collections::{BTreeSet, VecDeque};
use std::io::{self, ErrorKind, Write};
use std::mem;
use std::path::Path;
use std::time::{Duration, SystemTime};

use object_store::{MultipartUpload, ObjectStoreExt, PutMode, PutPayload};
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

    /// The keys of the single file, and of each index that a reader looks for.
    fn heads(&self) -> Vec<String> {
        let paths = [self.target.file(), self.target.index()].into_iter();
        paths.chain(self.target.other_index()).map(|path| self.key(path)).collect()
    }

    pub fn check_replaceable(&self) -> io::Result<()> {
        if self.target.may_replace { Ok(()) } else { self.check_absent(&self.heads()) }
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
        let (mut others, suffix) = (self.heads(), format!("-{:08x}", random() as u32));
        let head = others.remove(usize::from(sharded));
        let names = self.target.shard_names(if sharded { least_lens.len() } else { 0 }, &suffix);

        let mut unlisted = Unlisted(self.bucket, Vec::new());
        for (n, name) in names.iter().enumerate() {
            let mut shard = ObjectWriter::new(self.bucket, self.key(name), least_lens[n], true)?;
            write(n, &mut shard)?;
            unlisted.1.push(self.key(name));
            shard.finish()?;
        }
        let len = if sharded { 0 } else { least_lens[0] };
        let mut out = ObjectWriter::new(self.bucket, head.clone(), len, self.target.may_replace)?;
        match sharded {
            true => out.write_all(index(&names)?.as_bytes())?,
            false => write(0, &mut out)?,
        }
        wait_for_turn()?;
        let earlier = self.earlier_shards()?;
        // From here on a failure may be of the answer alone, and the index may need these.
        let shards = mem::take(&mut unlisted.1);
        self.bucket.forget();
        match out.finish() {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                if !self.earlier_shards()?.iter().any(|name| names.contains(name)) {
                    unlisted.1 = shards;
                    return Err(self.exists(&head).into());
                }
            }
            finished => finished?,
        }
        if !self.target.may_replace {
            // A racing save of the other form has a condition on another key.
            let give_way = |_: &_| unlisted.1 = [vec![head], shards].concat();
            return Ok(self.check_absent(&others).inspect_err(give_way)?);
        }
        for (n, other) in others.iter().enumerate() {
            // The single file hides the index. Once that is gone, the new checkpoint is in place.
            let left =
                if sharded && n == 0 { CheckpointLeft::Earlier } else { CheckpointLeft::New };
            let removed = self.bucket.head(other).and_then(|found| match found {
                Some(_) => self.bucket.remove(other),
                None => Ok(()),
            });
            removed.map_err(|error| Error::from(error).leaving(left))?;
        }
        unlisted.1.extend(earlier.iter().map(|name| self.key(name)));
        unlisted.1.extend(self.abandoned_shards(&names).unwrap_or_default());
        Ok(())
    }

    /// The names of the checkpoint's own shards that its index lists now.
    fn earlier_shards(&self) -> Result<BTreeSet<String>> {
        let mut names = BTreeSet::new();
        for key in &self.heads()[1..] {
            let Some(meta) = self.bucket.head(key)? else { continue };
            match Index::read(&self.bucket.input(meta, key)?) {
                Ok(index) => names.extend(index.weight_map.into_values()),
                // Only space is lost.
                Err(error) => log::warn!("the earlier shards stay: {error}"),
            }
        }
        names.retain(|name| is_shard_of(name, &self.target.name));
        Ok(names)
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

/// Objects that no checkpoint needs. They are removed when this is dropped.
struct Unlisted<'a>(&'a Bucket, Vec<String>);

impl Drop for Unlisted<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.1.iter().try_for_each(|key| self.0.remove(key)) {
            log::warn!("cannot remove unused shards from {}: {error}", self.0.root);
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
