//! A model on the Hugging Face Hub, at one commit.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Write};
use std::{env, fs};

use percent_encoding::percent_decode_str;
use reqwest::Url;
use reqwest::header::HeaderValue;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::cache::{self, Cache, Entry, is_hash};
use super::http::{Client, Gated, read_body, retried, text_of};
use super::read_ahead::ReadAhead;
use super::runtime::patience;
use super::web::{WebFile, below};
use super::{Listing, Remote, Service, absent};
use crate::error::{Quoted, Result, bail, err};
use crate::limits;
use crate::store::index::check_plain;
use crate::store::input::Download;
use crate::store::local::LocalFile;
use crate::store::{Doubt, Input, Kind, ReadAt};

/// Pages of a listing, of 1,000 files each.
const PAGES: usize = 1000;

pub(super) struct Hub {
    cache: Cache,
    commit: String,
    /// Offline, they are those in the cache, and have no content to fetch.
    files: BTreeMap<String, Option<Content>>,
    api: Api,
}

#[derive(Clone, Deserialize)]
struct Content {
    /// Git's hash, or the SHA-256 of a large file.
    oid: String,
    size: u64,
}

struct Api {
    client: Client,
    endpoint: Url,
    model: String,
}

/// The parts of `org/name@revision/key`.
fn parse(text: &str) -> Result<(&str, &str, &str)> {
    let after_part =
        |text: &str, n| text.match_indices('/').nth(n).map_or(text.len(), |(at, _)| at);
    let (model, rest) =
        text.split_at(after_part(text, 1).min(text.find('@').unwrap_or(text.len())));
    let model = model.trim_end_matches('/');
    let is_name = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
            && !part.contains("--")
    };
    if !model.split('/').all(is_name) {
        bail!(InvalidInput, "a model on the Hub is written hf://org/name[@revision][/path]");
    }
    let (revision, key) = match rest.strip_prefix('@') {
        Some(rest) => {
            rest.split_at(after_part(rest, if rest.starts_with("refs/") { 2 } else { 0 }))
        }
        None => ("main", rest),
    };
    Ok((model, revision, key.strip_prefix('/').unwrap_or(key)))
}

impl Hub {
    pub fn connect(text: &str) -> Result<(Remote, String)> {
        let (model, revision, key) = parse(text)?;
        let root = format!("hf://{}", text[..text.len() - key.len()].trim_end_matches('/'));
        let revision = percent_decode_str(revision).decode_utf8_lossy();
        check_plain(&revision)
            .map_err(|_| err!(InvalidInput, "{} is no revision", Quoted(&revision)))?;
        let (api, cache) = (Api::new(model)?, Cache::new(model, &revision)?);

        let is_on =
            |text: String| ["1", "ON", "YES", "TRUE"].contains(&&*text.to_ascii_uppercase());
        let offline = match env::var("HF_HUB_OFFLINE").is_ok_and(is_on) {
            true => "HF_HUB_OFFLINE is set".to_owned(),
            false => match api.snapshot(&revision) {
                Ok((commit, files)) => {
                    return Ok((Remote::new(root, Self { cache, commit, files, api }), key.into()));
                }
                Err(error) if is_outage(&error) => format!("the Hub is out of reach: {error}"),
                Err(error) => return Err(error.into()),
            },
        };
        let Some((commit, keys)) = cache.snapshot() else {
            let message = format!("it is not in the cache, and {offline}");
            return Err(io::Error::new(ErrorKind::NotFound, message).into());
        };
        log::info!("{root} comes from the cache, since {offline}");
        let files = keys.into_iter().map(|key| (key, None)).collect();
        let mut remote = Remote::new(root, Self { cache, commit, files, api });
        remote.doubt =
            Some(Doubt::Hidden(format!("only cached files are seen, since {offline}"))).into();
        Ok((remote, key.into()))
    }
}

fn is_outage(error: &io::Error) -> bool {
    use ErrorKind::{ConnectionAborted, NotConnected, ResourceBusy, TimedOut};
    matches!(error.kind(), NotConnected | ConnectionAborted | TimedOut | ResourceBusy)
}

impl Api {
    fn new(model: &str) -> Result<Self> {
        let endpoint = cache::variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let endpoint = Url::parse(&endpoint.to_string_lossy())
            .map_err(|error| err!(InvalidInput, "HF_ENDPOINT is no URL: {error}"))?;
        let login = token()?.map(|token| (token, endpoint.clone()));
        let client = Client::new(patience("HF_HUB_DOWNLOAD_TIMEOUT"), login)?;
        Ok(Self { client, endpoint, model: model.into() })
    }

    /// The commit that `revision` stands for now, and its files.
    fn snapshot(&self, revision: &str) -> io::Result<(String, BTreeMap<String, Option<Content>>)> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }
        #[derive(Deserialize)]
        struct Item {
            r#type: String,
            path: String,
            #[serde(flatten)]
            content: Content,
            lfs: Option<Content>,
        }

        let api = below(&self.endpoint, ["api", "models"].into_iter().chain(self.model.split('/')));
        let commit = || {
            let (Revision { sha }, _) =
                self.json(&below(&api, ["revision", revision])).map_err(explain)?;
            Ok::<_, io::Error>(sha)
        };
        let list = |name: &str| {
            let mut first = below(&api, ["tree", name]);
            first.set_query(Some("recursive=true&expand=false"));
            let (mut files, mut next) = (BTreeMap::new(), Some(first));
            for _ in 0..PAGES {
                let Some(url) = next else { break };
                let items: Vec<Item>;
                (items, next) = self.json(&url)?;
                let items = items.into_iter().filter(|item| item.r#type == "file");
                files.extend(items.map(|item| (item.path, item.lfs.or(Some(item.content)))));
            }
            Ok::<_, io::Error>(files)
        };
        let sha = commit()?;
        let mut files = match list(&sha) {
            // Some mirrors list only branches. That will do if this one has not moved meanwhile.
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let files = list(revision)?;
                if commit()? == sha { files } else { return Err(super::changed()) }
            }
            listed => listed?,
        };
        // All of these become names in the cache.
        files.retain(|key: &String, _| check_plain(key).is_ok());
        if !is_hash(&sha) || !files.values().flatten().all(|content| is_hash(&content.oid)) {
            return Err(io::Error::other("the Hub's answer has a hash that is none"));
        }
        Ok((sha, files))
    }

    /// The answer, and the URL of its next page.
    fn json<T: DeserializeOwned>(&self, url: &Url) -> io::Result<(T, Option<Url>)> {
        retried(|| {
            let (response, mut text) = (self.client.get(url, None)?, Vec::new());
            let mut links = text_of(&response, "link").unwrap_or_default().split(',');
            let next = links.find(|link| link.contains("rel=\"next\""));
            let next = next.and_then(|link| url.join(link.split(['<', '>']).nth(1)?).ok());
            read_body(response, |part| match text.len() as u64 > limits::HEADER_BYTES {
                true => Err(io::Error::other("the Hub's answer has no end")),
                false => text.write_all(part),
            })?;
            let unknown = |error| io::Error::other(format!("the answer is not the Hub's: {error}"));
            Ok((serde_json::from_slice(&text).map_err(unknown)?, next))
        })
    }
}

/// The Hub does not tell a private model from one that does not exist.
fn explain(error: io::Error) -> io::Error {
    let is_refused = matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied);
    if !is_refused || error.get_ref().is_some_and(|cause| cause.is::<Gated>()) {
        return error;
    }
    let message = "the Hub has no such model, or it is private and needs a valid HF_TOKEN";
    io::Error::new(ErrorKind::NotFound, message)
}

fn token() -> Result<Option<HeaderValue>> {
    let stored = || {
        let path = cache::variable("HF_TOKEN_PATH").map(Into::into);
        fs::read_to_string(path.or_else(|| Some(cache::home()?.join("token")))?).ok()
    };
    let token = cache::variable("HF_TOKEN").and_then(|it| it.into_string().ok()).or_else(stored);
    let token = token.as_deref().map(|it| it.trim_start_matches('\u{feff}').trim());
    let Some(token) = token.filter(|token| !token.is_empty()) else { return Ok(None) };
    let mut header = HeaderValue::try_from(format!("Bearer {token}"))
        .map_err(|_| err!(InvalidInput, "the Hub's token has characters that no token has"))?;
    header.set_sensitive(true);
    Ok(Some(header))
}

impl Service for Hub {
    fn is_file(&self, key: &str) -> io::Result<bool> {
        Ok(self.files.contains_key(key))
    }

    fn list(&self, key: &str) -> io::Result<Listing> {
        let prefix = if key.is_empty() { String::new() } else { format!("{key}/") };
        let inside =
            self.files.range(prefix.clone()..).map_while(|(it, _)| it.strip_prefix(&prefix));
        let entry = |rest: &str| match rest.split_once('/') {
            Some((folder, _)) => (folder.into(), Kind::Folder),
            None => (rest.into(), Kind::File),
        };
        Ok(inside.map(entry).collect())
    }

    fn open(&self, key: &str, name: &str) -> Result<Input> {
        let Some(Content { oid, size }) = self.files.get(key).ok_or_else(absent)?.clone() else {
            return Ok(Input::from_file(
                name,
                LocalFile::open(&self.cache.path(&self.commit, key))?,
            ));
        };
        let entry = Entry {
            cache: self.cache.clone(),
            commit: self.commit.clone(),
            key: key.into(),
            hash: oid,
            len: size,
        };
        if let Some(file) = entry.find() {
            return Ok(Input::from_file(name, file));
        }
        let Api { client, endpoint, model } = &self.api;
        let url = below(
            endpoint,
            model.split('/').chain(["resolve", &self.commit]).chain(key.split('/')),
        );
        let ranges = ReadAhead::new(WebFile::fixed(client.clone(), url, size), Vec::new());
        let input = Input::cacheable(name, size, HubFile { ranges, entry });
        // An index is read whole, and a load without the network needs it.
        if key.ends_with(".json") && size <= limits::HEADER_BYTES {
            input.download(&|_| Ok(())).unwrap_or_else(|error| log::debug!("{error}"));
        }
        Ok(input)
    }
}

struct HubFile {
    ranges: ReadAhead<WebFile>,
    entry: Entry,
}

impl Download for HubFile {
    fn ranges(&self) -> &dyn ReadAt {
        &self.ranges
    }

    fn download(&self, report: &dyn Fn(u64) -> Result<()>) -> Result<Option<LocalFile>> {
        self.entry.fill(&self.ranges.remote, report)
    }
}

#[test]
fn a_name_has_a_model_a_revision_and_a_key() {
    for (text, parts) in [
        ("gpt2", ("gpt2", "main", "")),
        ("gpt2@v1/a.pt", ("gpt2", "v1", "a.pt")),
        ("org/name/", ("org/name", "main", "")),
        ("org/name/unet/a@b.pt", ("org/name", "main", "unet/a@b.pt")),
        ("org/name@refs/pr/3/unet/", ("org/name", "refs/pr/3", "unet/")),
    ] {
        assert_eq!(parse(text).unwrap(), parts);
    }
    assert!(["", "../x", "org/a b", "org/a?b", "a--b"].iter().all(|text| parse(text).is_err()));
}
