//! Reading a bucket of S3, Google Cloud Storage or Azure.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::sync::Mutex;

use futures_util::TryStreamExt;
use object_store::path::Path;
use object_store::{GetOptions, ListResult, ObjectMeta, ObjectStoreExt};

use super::client::{self, Client, Purpose, run, run_until_answered};
use super::read_ahead::ReadAhead;
use super::{Listing, Remote, Service, absent, changed, conditions};
use crate::error::{Result, bail, escaped};
use crate::memory::lock;
use crate::store::{Input, Kind, ReadAt};

pub(super) struct Bucket {
    pub root: String,
    pub client: Client,
    /// What look-ups have found out about objects that are yet to be opened.
    found: Mutex<HashMap<String, ObjectMeta>>,
}

impl Bucket {
    pub fn connect(scheme: &str, text: &str) -> Result<(Remote, String)> {
        let (name, key) = text.split_once('/').unwrap_or((text, ""));
        let is_name = name.bytes().all(|c| c.is_ascii_alphanumeric() || b".-_$".contains(&c));
        if name.is_empty() || !is_name || key.contains('?') {
            bail!(
                InvalidInput,
                "write it as {scheme}://bucket/key, and give credentials in the store's usual variables"
            );
        }
        object_path(key)?;
        let root = format!("{scheme}://{name}");
        let client = client::connect(&root, Purpose::Read)?;
        Ok((Remote::new(root.clone(), Self { root, client, found: Mutex::default() }), key.into()))
    }

    pub fn head(&self, key: &str) -> io::Result<Option<ObjectMeta>> {
        match run(self.client.head(&object_path(key)?)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            found => found.map(Some),
        }
    }

    pub fn children(&self, key: &str) -> io::Result<ListResult> {
        run(self.client.list_with_delimiter(Some(&object_path(key)?)))
    }

    /// The object as it is now.
    pub fn input(&self, meta: ObjectMeta, name: &str) -> Result<Input> {
        Input::from_reader(
            name,
            ReadAhead::new(Object { client: self.client.clone(), meta }, Vec::new()),
        )
    }

    pub fn remove(&self, key: &str) -> io::Result<()> {
        lock(&self.found).remove(key);
        let path = object_path(key)?;
        match run_until_answered(|| self.client.delete(&path)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }

    /// Removes the object that was `seen`, and spares one that has taken its place.
    pub fn remove_unchanged(&self, seen: &ObjectMeta) -> io::Result<()> {
        // Some stores that speak S3 ignore the condition.
        if self.head(seen.location.as_ref())?.as_ref() != Some(seen) {
            return Ok(());
        }
        let client = client::for_removal(&self.root, seen)?;
        match run_until_answered(|| conditions::remove(&self.root, &client, &seen.location)) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::AlreadyExists) =>
            {
                Ok(())
            }
            removed => removed,
        }
    }

    pub fn forget(&self) {
        lock(&self.found).clear();
    }
}

pub(super) fn object_path(key: &str) -> io::Result<Path> {
    Path::parse(key)
        .map_err(|error| io::Error::new(ErrorKind::InvalidInput, escaped(&error.to_string())))
}

impl Service for Bucket {
    fn is_file(&self, key: &str) -> io::Result<bool> {
        // Some stores answer for a folder as for an empty object.
        let Some(meta) = self.head(key)? else { return Ok(false) };
        let is_file = meta.size > 0 || self.list(key)?.is_empty();
        lock(&self.found).insert(key.into(), meta);
        Ok(is_file)
    }

    fn list(&self, key: &str) -> io::Result<Listing> {
        let ListResult { common_prefixes, mut objects, .. } = self.children(key)?;
        // Consoles mark a folder with an object of its own name.
        objects.retain(|meta| meta.location.as_ref() != key);
        let folders = common_prefixes.iter().map(|path| (path, Kind::Folder));
        let all = folders.chain(objects.iter().map(|meta| (&meta.location, Kind::File)));
        let listing =
            all.filter_map(|(path, kind)| Some((path.filename()?.into(), kind))).collect();
        lock(&self.found).extend(objects.into_iter().map(|meta| (meta.location.to_string(), meta)));
        Ok(listing)
    }

    fn open(&self, key: &str, name: &str) -> Result<Input> {
        let found = lock(&self.found).remove(key);
        let meta = found.map_or_else(|| self.head(key)?.ok_or_else(absent), Ok)?;
        self.input(meta, name)
    }

    fn as_bucket(&self) -> Option<&Bucket> {
        Some(self)
    }
}

/// One version of an object. Each read is one request.
struct Object {
    client: Client,
    meta: ObjectMeta,
}

impl ReadAt for Object {
    fn size(&self) -> io::Result<u64> {
        Ok(self.meta.size)
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        // A listing and a header quote a tag differently.
        let version =
            |meta: &ObjectMeta| (meta.size, meta.e_tag.as_ref().map(|it| it.replace('"', "")));
        let range = Some((offset..offset + out.len() as u64).into());
        let if_match = version(&self.meta).1.map(|tag| format!("\"{tag}\""));
        let options = GetOptions { range, if_match, ..GetOptions::default() };
        let is_whole = run(async {
            let response = self.client.get_opts(&self.meta.location, options).await?;
            if version(&response.meta) != version(&self.meta) {
                return Ok(false);
            }
            let (mut body, mut rest) = (response.into_stream(), out);
            while let Some(part) = body.try_next().await? {
                let Some(front) = rest.split_off_mut(..part.len()) else { return Ok(false) };
                front.copy_from_slice(&part);
            }
            Ok(rest.is_empty())
        });
        match is_whole {
            Ok(true) => Ok(()),
            Err(error)
                if !matches!(error.kind(), ErrorKind::AlreadyExists | ErrorKind::NotFound) =>
            {
                Err(error)
            }
            _ => Err(changed()),
        }
    }
}
