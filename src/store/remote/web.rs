//! Files on a web server.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::sync::Mutex;

use percent_encoding::percent_decode_str;
use reqwest::{Response, StatusCode, Url};

use super::http::{Client, Failure, read_body, retried, text_of};
use super::read_ahead::{FIRST, ReadAhead};
use super::runtime::{TIMEOUT, patience};
use super::{Listing, Remote, Service, changed};
use crate::engine::{Slots, heartbeat};
use crate::error::{Result, err};
use crate::memory::lock;
use crate::store::{Input, ReadAt};

pub(super) struct Web {
    client: Client,
    /// What the user gave, and its key. The files beside it get its login and its query too.
    url: Url,
    key: String,
    /// Asking whether a file is there opens it.
    opened: Mutex<HashMap<String, ReadAhead<WebFile>>>,
}

impl Web {
    pub fn connect(text: &str) -> Result<(Remote, String)> {
        let url =
            Url::parse(text).map_err(|error| err!(InvalidInput, "this is no URL: {error}"))?;
        let key =
            percent_decode_str(url.path()).decode_utf8_lossy().trim_start_matches('/').to_owned();
        let (root, client) =
            (url.origin().ascii_serialization(), Client::new(patience(TIMEOUT), None)?);
        let own = key.split('/').filter(|part| !part.is_empty()).collect::<Vec<_>>().join("/");
        Ok((Remote::new(root, Self { client, url, key: own, opened: Mutex::default() }), key))
    }

    fn open_file(&self, key: &str) -> io::Result<ReadAhead<WebFile>> {
        let mut url = self.url.clone();
        // A signature covers the user's own spelling.
        if key != self.key {
            url.set_path("");
            url = below(&url, key.split('/'));
        }
        WebFile::open(self.client.clone(), url)
    }
}

/// `url` with more parts to its path, each of which stays text whatever it holds.
pub(super) fn below<'a>(url: &Url, parts: impl IntoIterator<Item = &'a str>) -> Url {
    let mut url = url.clone();
    if let Ok(mut path) = url.path_segments_mut() {
        path.pop_if_empty().extend(parts);
    }
    url
}

impl Service for Web {
    fn is_file(&self, key: &str) -> io::Result<bool> {
        match self.open_file(key) {
            Ok(file) => lock(&self.opened).insert(key.into(), file),
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
            Err(error) => return Err(error),
        };
        Ok(true)
    }

    fn list(&self, _: &str) -> io::Result<Listing> {
        let message = "no weights have a usual name there, and HTTP lists no folder; name the file";
        Err(io::Error::new(ErrorKind::Unsupported, message))
    }

    fn open(&self, key: &str, name: &str) -> Result<Input> {
        let opened = lock(&self.opened).remove(key);
        Input::from_reader(name, opened.map_or_else(|| self.open_file(key), Ok)?)
    }
}

/// One request for each read.
pub(super) struct WebFile {
    client: Client,
    url: Url,
    /// Where the last redirect led. That saves a request each time, until it expires.
    redirected: Mutex<Option<Url>>,
    len: u64,
    /// The `ETag` or the date that every response must have. A file of a commit needs none.
    version: Option<String>,
    /// All of it, in a file without a name, if the server gives no ranges.
    whole: Mutex<Option<File>>,
    /// Lets one thread fetch that.
    fetcher: Slots,
}

impl WebFile {
    /// A file that never changes.
    pub fn fixed(client: Client, url: Url, len: u64) -> Self {
        Self {
            client,
            url,
            redirected: Mutex::default(),
            len,
            version: None,
            whole: Mutex::default(),
            fetcher: Slots::new(1),
        }
    }

    fn open(client: Client, url: Url) -> io::Result<ReadAhead<Self>> {
        retried(|| {
            let mut file = Self::fixed(client.clone(), url.clone(), 0);
            let (mut response, mut front) = (client.get(&url, Some(0..FIRST as u64))?, Vec::new());
            file.version = version_of(&response);
            match (response.status(), range_of(&response)) {
                (StatusCode::RANGE_NOT_SATISFIABLE, _) => {}
                (StatusCode::PARTIAL_CONTENT, Some((0, len))) if file.version.is_some() => {
                    file.len = len;
                    read_body(response, |part| match front.len() + part.len() {
                        ..=FIRST => front.write_all(part),
                        _ => Err(wrong_range()),
                    })?;
                }
                // Without a version, only a single response is sure to be of one file.
                (status, _) => {
                    if status == StatusCode::PARTIAL_CONTENT {
                        response = client.get(&url, None)?;
                    }
                    let whole = spool(response)?;
                    (file.len, file.whole) = (whole.metadata()?.len(), Some(whole).into());
                }
            }
            Ok(ReadAhead::new(file, front))
        })
    }

    /// Fills `out` from `done` on, and counts there what has come.
    fn attempt(&self, offset: u64, out: &mut [u8], done: &mut usize) -> Result<(), Failure> {
        if let Some(whole) = &mut *lock(&self.whole) {
            whole.seek(SeekFrom::Start(offset))?;
            whole.read_exact(out)?;
            *done = out.len();
            return Ok(());
        }
        let range = offset + *done as u64..offset + out.len() as u64;
        let redirected = lock(&self.redirected).clone();
        let response = match redirected.map(|url| self.client.get(&url, Some(range.clone()))) {
            None | Some(Err(Failure::Lasting(_))) => {
                self.client.get(&self.url, Some(range.clone()))
            }
            Some(response) => response,
        }?;
        let is_moved = response.url().origin() != self.url.origin();
        *lock(&self.redirected) = is_moved.then(|| response.url().clone());
        if self.version.is_some() && version_of(&response) != self.version {
            return Err(changed().into());
        }
        match (response.status(), range_of(&response)) {
            (StatusCode::PARTIAL_CONTENT, Some(found)) if found == (range.start, self.len) => {}
            (StatusCode::PARTIAL_CONTENT, Some((_, len))) if len == self.len => {
                return Err(wrong_range().into());
            }
            (StatusCode::OK, _) => return self.fetcher.with_one(|| self.keep_whole(response)),
            _ => return Err(changed().into()),
        }
        let before = *done;
        let read = read_body(response, |part| {
            out[*done..].get_mut(..part.len()).ok_or_else(wrong_range)?.copy_from_slice(part);
            *done += part.len();
            Ok(())
        });
        // A connection that broke after it brought something is no failed attempt.
        match read {
            Err(Failure::Passing(..)) if *done > before => Ok(()),
            Ok(()) if *done == before => Err(wrong_range().into()),
            read => read,
        }
    }

    fn keep_whole(&self, response: Response) -> Result<(), Failure> {
        if lock(&self.whole).is_none() {
            let file = spool(response)?;
            if file.metadata()?.len() != self.len {
                return Err(changed().into());
            }
            *lock(&self.whole) = Some(file);
        }
        Ok(())
    }
}

impl ReadAt for WebFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.len)
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        let mut done = 0;
        while done < out.len() {
            retried(|| self.attempt(offset, out, &mut done))?;
        }
        Ok(())
    }
}

fn spool(response: Response) -> Result<File, Failure> {
    let (mut file, mut done, len) = (tempfile::tempfile()?, 0, response.content_length());
    read_body(response, |part| {
        done += part.len() as u64;
        // It is not the end of the call, and must not look like it.
        heartbeat::note_progress(done, len.unwrap_or(0).max(done + 1));
        file.write_all(part)
    })?;
    Ok(file)
}

fn version_of(response: &Response) -> Option<String> {
    text_of(response, "etag").or_else(|| text_of(response, "last-modified")).map(String::from)
}

/// Where a partial response starts, and the length of the whole file.
fn range_of(response: &Response) -> Option<(u64, u64)> {
    let (range, len) =
        text_of(response, "content-range")?.strip_prefix("bytes ")?.split_once('/')?;
    Some((range.split_once('-')?.0.parse().ok()?, len.parse().ok()?))
}

fn wrong_range() -> io::Error {
    io::Error::other("the server sent other bytes than were asked for")
}
