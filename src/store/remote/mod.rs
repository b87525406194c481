//! Files on the Hub, in object stores and on web servers.
//!
//! Each is a [`Service`] that knows keys. [`Remote`] gives them the look of folders, and remembers
//! their answers for one load or save, since a folder is probed for a dozen names.

mod bucket;
mod cache;
mod client;
mod conditions;
mod http;
mod hub;
mod read_ahead;
mod runtime;
mod upload;
mod web;
mod writer;

use std::collections::{BTreeMap, HashMap};
use std::io::{self, ErrorKind};
use std::path::{self, Path, PathBuf};
use std::sync::Mutex;

use self::bucket::Bucket;
use self::hub::Hub;
use self::web::Web;
use super::{Doubt, Files, Input, Kind, Store, Target};
use crate::error::{Error, Result, err};
use crate::memory::lock;

/// What lies directly in a folder, by name.
type Listing = BTreeMap<String, Kind>;

/// A key is a path from the root, with `/` between its parts and at neither end.
trait Service: Send + Sync {
    fn is_file(&self, key: &str) -> io::Result<bool>;

    /// Empty if there is no such folder. It fails with `Unsupported` if folders cannot be listed.
    fn list(&self, key: &str) -> io::Result<Listing>;

    /// `name` is what errors call the file.
    fn open(&self, key: &str, name: &str) -> Result<Input>;

    /// Only buckets can be written.
    fn as_bucket(&self) -> Option<&Bucket> {
        None
    }
}

pub(super) struct Remote {
    /// The URL before the keys. It holds no secret.
    root: String,
    service: Box<dyn Service>,
    /// The key that the user wrote with a slash at its end.
    named_folder: Option<String>,
    files: Mutex<HashMap<String, bool>>,
    folders: Mutex<HashMap<String, Listing>>,
    doubt: Mutex<Option<Doubt>>,
}

/// The store of the URL `scheme://rest`, and the path that the URL has in it.
pub(super) fn connect(scheme: &str, rest: &str) -> Result<(Remote, PathBuf)> {
    let rest = rest.replace(path::MAIN_SEPARATOR, "/");
    let (mut remote, key) = match scheme {
        "hf" => Hub::connect(&rest)?,
        "http" | "https" => Web::connect(&format!("{scheme}://{rest}"))?,
        _ => Bucket::connect(scheme, &rest)?,
    };
    remote.named_folder = key.strip_suffix('/').map(String::from);
    let path = if key.is_empty() { remote.root.clone() } else { format!("{}/{key}", remote.root) };
    Ok((remote, path.into()))
}

impl Remote {
    fn new(root: String, service: impl Service + 'static) -> Self {
        let (files, folders, doubt) = Default::default();
        Self { root, service: Box::new(service), named_folder: None, files, folders, doubt }
    }

    fn key(&self, path: &Path) -> io::Result<String> {
        let rest = path.strip_prefix(&self.root).map_err(|_| absent())?;
        Ok(rest.iter().map(|part| part.to_string_lossy()).collect::<Vec<_>>().join("/"))
    }

    /// Asks the service, and keeps a failure as the reason to doubt what was found.
    fn ask<T>(&self, path: &Path, request: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        // Each further request would be tried just as long.
        if let Some(Doubt::Failed(kind, cause)) = self.doubt() {
            return Err(io::Error::new(kind, cause));
        }
        request().inspect_err(|error| match error.kind() {
            ErrorKind::Unsupported => {}
            ErrorKind::PermissionDenied => {
                lock(&self.doubt).get_or_insert(Doubt::Hidden(error.to_string()));
            }
            kind => {
                let cause = format!("cannot look for {}: {error}", path.display());
                *lock(&self.doubt) = Some(Doubt::Failed(kind, cause));
            }
        })
    }

    fn listing(&self, path: &Path, key: &str) -> io::Result<Listing> {
        if let Some(known) = lock(&self.folders).get(key) {
            return Ok(known.clone());
        }
        let listing = self.ask(path, || self.service.list(key))?;
        lock(&self.folders).insert(key.into(), listing.clone());
        Ok(listing)
    }

    fn is_file(&self, path: &Path, key: &str) -> io::Result<bool> {
        if let Some(&known) = lock(&self.files).get(key) {
            return Ok(known);
        }
        let is_file = self.ask(path, || self.service.is_file(key))?;
        lock(&self.files).insert(key.into(), is_file);
        Ok(is_file)
    }

    /// The bucket, and the key of `path` in it. What was found so far may be about to change.
    fn writable(&self, path: &Path) -> Result<(&Bucket, String)> {
        lock(&self.files).clear();
        lock(&self.folders).clear();
        Ok((self.service.as_bucket().ok_or_else(read_only)?, self.key(path)?))
    }
}

impl Store for Remote {
    fn kind(&self, path: &Path) -> io::Result<Kind> {
        let key = self.key(path)?;
        if key.is_empty() || self.named_folder.as_ref() == Some(&key) {
            return Ok(Kind::Folder);
        }
        let (parent, name) = key.rsplit_once('/').unwrap_or(("", &key));
        if let Some(listing) = lock(&self.folders).get(parent) {
            return listing.get(name).copied().ok_or_else(absent);
        }
        if self.is_file(path, &key)? {
            return Ok(Kind::File);
        }
        match self.listing(path, &key) {
            Ok(listing) if !listing.is_empty() => Ok(Kind::Folder),
            Err(error) if error.kind() != ErrorKind::Unsupported => Err(error),
            _ => Err(absent()),
        }
    }

    fn doubt(&self) -> Option<Doubt> {
        lock(&self.doubt).clone()
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<PathBuf>> {
        let names = self.listing(folder, &self.key(folder)?)?.into_keys();
        Ok(names.map(|name| folder.join(name)).collect())
    }

    fn open(&self, path: &Path) -> Result<Input> {
        let name = path.display().to_string();
        let key = self.ask(path, || Ok(())).and_then(|()| self.key(path));
        let opened = key.map_err(Error::from).and_then(|key| self.service.open(&key, &name));
        opened.map_err(|error| error.context(format_args!("cannot open {name}")))
    }

    fn check_replaceable(&self, target: &Target) -> Result<()> {
        let bucket = self.service.as_bucket().ok_or_else(read_only)?;
        Ok(upload::Upload::new(bucket, self.key(&target.folder)?, target).check_replaceable()?)
    }

    fn write(&self, target: &Target, files: Files<'_>) -> Result<()> {
        let written = self.writable(&target.folder);
        let written = written.and_then(|(to, key)| upload::Upload::new(to, key, target).run(files));
        self.writable(&target.folder).and(written)
    }

    fn remove(&self, path: &Path) -> Result<()> {
        let (bucket, key) = self.writable(path)?;
        let failed =
            |error| Error::from(error).context(format_args!("cannot remove {}", path.display()));
        bucket.remove(&key).map_err(failed)
    }
}

fn absent() -> io::Error {
    io::Error::new(ErrorKind::NotFound, "there is no such file")
}

fn changed() -> io::Error {
    io::Error::other("it has changed since the checkpoint was opened")
}

fn read_only() -> Error {
    err!(InvalidInput, "this URL can only be read; save to a path, or to s3://, gs:// or az://")
}
