//! Paths and URLs, as the user gives them and once their store is known.

use std::fmt;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::local::{Local, Stamp};
use super::{Doubt, Files, Input, Kind, Store, Target};
use crate::error::{Quoted, Result, bail, err};
use crate::limits;

const SCHEMES: [&str; 6] = ["hf", "s3", "gs", "az", "http", "https"];

/// A path or a URL. It prints without a URL's password and query, which are often secrets.
#[derive(Clone)]
pub(crate) struct GivenPath(PathBuf);

impl GivenPath {
    pub fn new(path: &Path) -> Self {
        Self(path.into())
    }

    /// Its scheme and what follows the `://`, if it is a URL.
    fn as_url(&self) -> Option<(&str, &str)> {
        self.0.to_str()?.split_once("://").filter(|(scheme, _)| is_scheme(scheme))
    }

    /// Finds its store. For the Hub, this settles the commit.
    pub fn connect(&self) -> Result<StorePath> {
        let Some((scheme, rest)) = self.as_url() else { return Ok(StorePath::local(&self.0)) };
        let scheme = scheme.to_ascii_lowercase();
        if !SCHEMES.contains(&&*scheme) {
            let known = SCHEMES.map(|known| format!("{known}://")).join(", ");
            bail!(InvalidInput, "{} is no known kind of URL; those are {known}", Quoted(&scheme));
        }
        connect(&scheme, rest)
    }
}

#[cfg(feature = "remote")]
fn connect(scheme: &str, rest: &str) -> Result<StorePath> {
    let (store, path) = super::remote::connect(scheme, rest)?;
    Ok(StorePath { store: Some(Arc::new(store)), path })
}

#[cfg(not(feature = "remote"))]
fn connect(_: &str, _: &str) -> Result<StorePath> {
    bail!(InvalidInput, "this is a URL, which needs paramtree's feature `remote`")
}

/// One letter is a drive on Windows.
pub(crate) fn is_scheme(text: &str) -> bool {
    text.len() > 1
        && text.starts_with(|c: char| c.is_ascii_alphabetic())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "+-._".contains(c))
}

impl fmt::Display for GivenPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A slash may have been lost.
        let mistyped =
            || self.0.to_str()?.split_once(":/").filter(|(scheme, _)| SCHEMES.contains(scheme));
        let Some((scheme, rest)) = self.as_url().or_else(mistyped) else {
            return self.0.display().fmt(f);
        };
        let slashes = if self.as_url().is_some() { "//" } else { "/" };
        // A password may hold a slash or a `?`. In a name on the Hub, `@` comes before the revision.
        let host = rest.split(['/', '?']).next().unwrap_or_default();
        let has_port = host.rsplit(':').next().is_some_and(|port| port.parse::<u16>().is_ok());
        let has_login = (host.contains('@') && scheme != "hf") || (host.contains(':') && !has_port);
        let before_query = rest.split('?').next().unwrap_or_default();
        let login = before_query.rfind('@').or_else(|| rest.find('@')).filter(|_| has_login);
        let shown = rest[login.map_or(0, |at| at + 1)..].split('?').next().unwrap_or_default();
        write!(f, "{scheme}:{slashes}{shown}")
    }
}

impl fmt::Debug for GivenPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.to_string(), f)
    }
}

/// A file or a folder in a store. All that are made from one see the same commit of a model on the Hub.
#[derive(Clone)]
pub(crate) struct StorePath {
    /// `None` for this machine's files.
    store: Option<Arc<dyn Store>>,
    path: PathBuf,
}

impl StorePath {
    pub fn local(path: impl Into<PathBuf>) -> Self {
        Self { store: None, path: path.into() }
    }

    pub fn store(&self) -> &dyn Store {
        self.store.as_deref().unwrap_or(&Local)
    }

    pub fn is_local(&self) -> bool {
        self.store.is_none()
    }

    pub fn as_path(&self) -> &Path {
        &self.path
    }

    /// Another path in the same store.
    pub fn with(&self, path: impl Into<PathBuf>) -> Self {
        Self { store: self.store.clone(), path: path.into() }
    }

    pub fn join(&self, name: impl AsRef<Path>) -> Self {
        self.with(self.path.join(name))
    }

    pub fn sibling(&self, name: &str) -> Self {
        self.with(self.path.with_file_name(name))
    }

    pub fn parent(&self) -> Self {
        self.with(self.path.parent().unwrap_or(Path::new("")))
    }

    pub fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub fn kind(&self) -> io::Result<Kind> {
        self.store().kind(&self.path)
    }

    /// A dangling link counts, so that it is reported and no other weights are taken for it.
    pub fn is_present(&self) -> bool {
        self.kind().is_ok() || self.is_link()
    }

    pub fn is_file(&self) -> bool {
        self.kind().is_ok_and(|kind| kind == Kind::File)
    }

    pub fn is_folder(&self) -> bool {
        self.kind().is_ok_and(|kind| kind == Kind::Folder)
    }

    pub fn is_link(&self) -> bool {
        self.store().is_link(&self.path)
    }

    pub fn stamp(&self) -> Option<Stamp> {
        self.store().stamp(&self.path)
    }

    pub fn identity(&self) -> Option<String> {
        self.store().identity(&self.path)
    }

    /// A folder's entries, in order.
    pub fn list(&self) -> Result<Vec<Self>> {
        let mut paths = self.store().list(&self.path)?;
        paths.sort();
        Ok(paths.into_iter().map(|path| self.with(path)).collect())
    }

    pub fn open(&self) -> Result<Input> {
        self.store().open(&self.path)
    }

    /// All of a file that holds no tensors.
    pub fn read(&self) -> Result<Vec<u8>> {
        let input = self.open()?;
        if input.len() > limits::HEADER_BYTES {
            bail!(Limit, "{self} may have at most {} bytes", limits::HEADER_BYTES);
        }
        input.download(&|_| Ok(()))?;
        input.read_up_to(0, input.len())
    }

    /// Writes one file whole or not at all, with the options of `like`.
    pub fn write(
        &self,
        like: &Target,
        least_len: u64,
        write: &mut dyn FnMut(&mut dyn Write) -> Result<()>,
    ) -> Result<()> {
        let files = Files {
            least_lens: vec![least_len],
            sharded: false,
            write: &mut |_, out| write(out),
            index: &|_| Ok(String::new()),
            wait_for_turn: &|| Ok(()),
        };
        let whole =
            if self.is_local() { &self.with(std::path::absolute(&self.path)?) } else { self };
        let (folder, name) = (whole.parent().path, self.name().into());
        self.store().write(&Target { folder, name, index_name: None, ..*like }, files)
    }

    pub fn remove(&self) -> Result<()> {
        self.store().remove(&self.path)
    }

    /// The `outcome` of looking around this store, unless a failed request may have misled it.
    pub fn confirm<T>(&self, outcome: Result<T>) -> Result<T> {
        match (self.store().doubt(), outcome) {
            (Some(Doubt::Failed(kind, cause)), _) => Err(io::Error::new(kind, cause).into()),
            (Some(Doubt::Hidden(cause)), Err(error)) if !error.to_string().contains(&cause) => {
                Err(err!(Io, "{error}; {cause}"))
            }
            (_, outcome) => outcome,
        }
    }
}

impl PartialEq for StorePath {
    fn eq(&self, other: &Self) -> bool {
        self.path == other.path
    }
}

impl fmt::Display for StorePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.display().fmt(f)
    }
}

impl fmt::Debug for StorePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.fmt(f)
    }
}

#[test]
fn a_url_prints_without_its_secrets() {
    for (given, shown) in [
        ("https://me:secret@host/a.pt?sig=secret", "https://host/a.pt"),
        ("s3://key:sec/ret@bucket/a", "s3://bucket/a"),
        ("http://host:80/a@b", "http://host:80/a@b"),
        ("hf://gpt2@main/a", "hf://gpt2@main/a"),
        ("runs/what?/a", "runs/what?/a"),
        ("https://me:SECRET@host/a.pt?sig=SECRET@SECRET", "https://host/a.pt"),
        ("https://me:SE?CRET@host/a.pt", "https://host/a.pt"),
        ("http:/me:SECRET@host/a.pt?sig=SECRET", "http:/host/a.pt"),
        ("hf://me:SECRET@org/name", "hf://org/name"),
    ] {
        assert_eq!(GivenPath::new(given.as_ref()).to_string(), shown);
    }
}
