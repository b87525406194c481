//! The Hub's cache, laid out and locked as Python's `huggingface_hub` does it.
//!
//! `refs/REVISION` holds a commit, `snapshots/COMMIT/KEY` is a link, and `blobs/HASH` has the bytes.

use std::ffi::OsString;
use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, thread};

use aws_lc_rs::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use crate::engine::heartbeat;
use crate::error::{Error, Result, bail, err};
use crate::store::ReadAt;
use crate::store::local::LocalFile;

/// A download has this many requests under way, each for this many bytes.
const REQUESTS: usize = 8;
const PIECE: usize = 8 << 20;

pub(super) fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

/// A variable's path. Python expands `~` in these, and settings files rely on that.
fn folder_in(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(variable(name)?);
    Some(
        path.strip_prefix("~")
            .ok()
            .and_then(|rest| Some(env::home_dir()?.join(rest)))
            .unwrap_or(path),
    )
}

pub(super) fn home() -> Option<PathBuf> {
    let caches = || folder_in("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    folder_in("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

pub(super) fn is_hash(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|c| c.is_ascii_hexdigit())
}

/// One model's part of the cache, and the revision that was asked for.
#[derive(Clone)]
pub(super) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
    revision: String,
}

impl Cache {
    pub fn new(model: &str, revision: &str) -> Result<Self> {
        let root = folder_in("HF_HUB_CACHE").or_else(|| Some(home()?.join("hub")));
        let root =
            root.ok_or_else(|| err!(Io, "there is no home folder for the cache; set HF_HOME"))?;
        let name = format!("models--{}", model.replace('/', "--"));
        Ok(Self {
            folder: root.join(&name),
            locks: root.join(".locks").join(name),
            revision: revision.into(),
        })
    }

    pub fn path(&self, commit: &str, key: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(key)
    }

    fn reference(&self) -> PathBuf {
        self.folder.join("refs").join(&self.revision)
    }

    /// The commit that the revision last stood for, and the keys of its files that are here.
    pub fn snapshot(&self) -> Option<(String, Vec<String>)> {
        let noted = fs::read_to_string(self.reference());
        let commit = noted.as_deref().map_or(&*self.revision, str::trim).to_owned();
        let (mut keys, mut folders) = (Vec::new(), vec![String::new()]);
        while let Some(folder) = folders.pop().filter(|_| is_hash(&commit)) {
            for entry in self.path(&commit, &folder).read_dir().ok()?.flatten() {
                let key = format!("{folder}{}", entry.file_name().display());
                match entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    true => folders.push(key + "/"),
                    false => keys.push(key),
                }
            }
        }
        (!keys.is_empty()).then_some((commit, keys))
    }
}

/// The place of one file of one commit.
pub(super) struct Entry {
    pub cache: Cache,
    pub commit: String,
    pub key: String,
    pub hash: String,
    pub len: u64,
}

impl Entry {
    fn blob(&self) -> PathBuf {
        self.cache.folder.join("blobs").join(&self.hash)
    }

    /// The file, if it is in the cache. Where there are no links, Python keeps it in the snapshot.
    pub fn find(&self) -> Option<LocalFile> {
        let paths = [self.cache.path(&self.commit, &self.key), self.blob()];
        let file =
            paths.iter().flat_map(|path| LocalFile::open(path)).find(|it| it.len() == self.len)?;
        // A cache that cannot be written still serves.
        self.publish(false).unwrap_or_else(|error| log::debug!("cannot update the cache: {error}"));
        Some(file)
    }

    /// Links the blob into its snapshot. A revision that the cache knows moves there only `with_revision`.
    fn publish(&self, with_revision: bool) -> io::Result<()> {
        let (link, reference) = (self.cache.path(&self.commit, &self.key), self.cache.reference());
        if link.symlink_metadata().is_err() {
            create_parent(&link)?;
            #[cfg(unix)]
            let linked = {
                let up = "../".repeat(1 + self.key.split('/').count());
                std::os::unix::fs::symlink(format!("{up}blobs/{}", self.hash), &link)
            };
            #[cfg(not(unix))]
            let linked = fs::hard_link(self.blob(), &link);
            linked.or_else(|error| if link.exists() { Ok(()) } else { Err(error) })?;
        }
        let stays = |noted: String| noted == self.commit || !with_revision;
        if self.cache.revision != self.commit && !fs::read_to_string(&reference).is_ok_and(stays) {
            let draft =
                reference.with_added_extension(format!("{}.tmp", crate::store::local::random()));
            create_parent(&reference)?;
            fs::write(&draft, &self.commit)?;
            fs::rename(draft, reference)?;
        }
        Ok(())
    }

    /// Downloads the file, unless another process does or has. It goes on where a killed one stopped.
    /// `None` if the cache cannot be written.
    pub fn fill(
        &self,
        remote: &dyn ReadAt,
        report: &dyn Fn(u64) -> Result<()>,
    ) -> Result<Option<LocalFile>> {
        let unwritable = |error| {
            Error::from(error)
                .context(format_args!("cannot write to {}", self.cache.folder.display()))
        };
        let open = |path: &Path| {
            open_to_write(path).map_err(|error| log::warn!("{}", unwritable(error))).ok()
        };
        let Some(lock) = open(&self.cache.locks.join(format!("{}.lock", self.hash))) else {
            return Ok(None);
        };
        while let Err(TryLockError::WouldBlock) = lock.try_lock() {
            report(0)?;
            thread::sleep(Duration::from_millis(50));
        }
        if let Some(file) = self.find() {
            return report(self.len).map(|()| Some(file));
        }
        let path = self.blob().with_extension("incomplete");
        let Some(mut draft) = open(&path) else { return Ok(None) };
        // What an earlier download left may be damaged, so it gets a second chance from the start.
        let was_begun = draft.metadata()?.len() > 0;
        for _ in 0..=usize::from(was_begun) {
            let hash = self.complete(&mut draft, remote, report)?;
            if hash.eq_ignore_ascii_case(&self.hash) {
                draft.sync_all()?;
                // Where locks do not work, another process may have got there first.
                let moved = fs::rename(path, self.blob())
                    .or_else(|error| self.find().map(drop).ok_or(error));
                // A look at a new commit's config must not hide the weights of the last one.
                let is_weights = ![".json", ".txt", ".model", ".jinja", ".py"]
                    .iter()
                    .any(|it| self.key.ends_with(it));
                moved.and_then(|()| self.publish(is_weights)).map_err(unwritable)?;
                return LocalFile::open(&self.blob()).map(Some);
            }
            fs::remove_file(&path)?;
            draft = open_to_write(&path)?;
        }
        fs::remove_file(&path)?;
        bail!(Format, "the bytes that came do not have the hash {}, which the Hub lists", self.hash)
    }

    /// Appends what `draft` lacks, and gives the hash of all of it.
    fn complete(
        &self,
        draft: &mut File,
        remote: &dyn ReadAt,
        report: &dyn Fn(u64) -> Result<()>,
    ) -> Result<String> {
        let is_git = self.hash.len() == 40;
        let mut hash = Context::new(if is_git { &SHA1_FOR_LEGACY_USE_ONLY } else { &SHA256 });
        if is_git {
            hash.update(format!("blob {}\0", self.len).as_bytes());
        }
        let (mut done, mut earlier) = (0, vec![0; 1 << 20]);
        while let read @ 1.. = draft.read(&mut earlier)? {
            hash.update(&earlier[..read]);
            done += read as u64;
        }
        let starts = (done..self.len).step_by(PIECE);
        thread::scope(|scope| {
            // Each thread fetches every eighth piece, and waits until it is that piece's turn.
            let fetchers = (0..starts.clone().take(REQUESTS).count()).map(|first| {
                let ((sender, pieces), starts) = (mpsc::sync_channel(0), starts.clone());
                let fetch = move |start: u64| {
                    let mut piece = vec![0; (self.len - start).min(PIECE as u64) as usize];
                    sender.send(remote.read_at(start, &mut piece).map(|()| piece)).ok()
                };
                let fetch_all = move || starts.skip(first).step_by(REQUESTS).try_for_each(fetch);
                heartbeat::spawn(scope, fetch_all).map(|_| pieces)
            });
            let fetchers = fetchers.collect::<io::Result<Vec<_>>>()?;
            for piece in fetchers.iter().cycle().map_while(heartbeat::receive) {
                let piece = piece?;
                hash.update(&piece);
                draft.write_all(&piece)?;
                done += piece.len() as u64;
                report(done)?;
            }
            Ok(hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
        })
    }
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

/// Not to append: two processes that no lock parts then write the same bytes to the same places.
fn open_to_write(path: &Path) -> io::Result<File> {
    create_parent(path)?;
    OpenOptions::new().read(true).write(true).create(true).truncate(false).open(path)
}
