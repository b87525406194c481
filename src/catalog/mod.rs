//! What a checkpoint holds and where, in terms that no longer depend on its format.

mod chunks;
mod computed;
mod contents;
mod quantized;
pub(crate) mod read;
mod recipe;
mod view;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, OnceLock};

use foldhash::{HashMap, HashSet, HashSetExt};

pub(crate) use self::chunks::{Chunk, Chunked, Filter};
pub(crate) use self::computed::Formula;
pub(crate) use self::contents::{Contents, Original, Stored, TensorBytes};
pub(crate) use self::quantized::{Quantized, Weight, scales_activations};
use self::read::{Held, Recipe, Verified};
pub(crate) use self::view::View;
use crate::dtype::byte_len;
use crate::error::{Bytes, Quoted, Result, bail};
use crate::limits;
use crate::store::{Input, StorePath};
use crate::value::{Nesting, Plain};

/// The table of contents of a file, a set of shards or a state dict. It prints as its name.
///
/// Keys are unique across `entries`, every blob lies inside its input, and every view lies inside
/// its blob and has a shape that `byte_len` accepts. The reading path relies on all of that.
#[derive(Default)]
pub(crate) struct Catalog {
    pub name: String,
    /// The file or folder that the user named, if there is one.
    pub path: Option<StorePath>,
    /// It is a member of a tar or zip file, so the files beside `path` say nothing about it.
    pub is_in_archive: bool,
    pub inputs: Vec<Input>,
    pub blobs: Vec<Blob>,
    pub entries: Vec<Entry>,
    /// What is not a tensor, sorted by key. A container with no tensor in it is one value.
    pub values: Vec<(String, Plain)>,
    /// The values come from Python, whose checkpoints hold many that no model wants.
    pub has_python_values: bool,
    /// The plain settings of the tree that was saved, by path.
    pub settings: BTreeMap<String, Plain>,
    /// The user's metadata, without aliases and our own records.
    pub metadata: BTreeMap<String, String>,
    pub nesting: Nesting,
    pub skipped: Vec<Skipped>,
    pub quantized: Quantized,
    /// What the user set in place of [`limits::EXPANSION`].
    pub limit: Option<u64>,
    /// What earlier reads leave for later ones.
    pub verified: Verified,
    pub held: Held,
    /// The entries in the order of their keys, from the first look-up on.
    pub sorted: OnceLock<Vec<usize>>,
}

/// Something that was passed over, because it cannot be read.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Skipped {
    pub key: String,
    /// Its Python type, or what kind of tensor it is.
    pub kind: String,
    /// It is or holds tensor data, which would be lost without it.
    pub is_tensor: bool,
}

/// A run of bytes in an input: a data section, a storage or a zip member.
#[derive(Clone, Debug)]
pub(crate) struct Blob {
    pub input: usize,
    pub start: u64,
    /// Its length once decoded.
    pub len: u64,
    pub codec: Codec,
    /// The CRC-32 of all `len` bytes, if a read is to verify it.
    pub crc: Option<u32>,
    /// It is a pickled NumPy scalar or short vector, which is as often a setting as a weight.
    pub is_short_array: bool,
}

/// How a blob's bytes are stored. All but plain ones are fastest read from front to back.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Codec {
    Plain,
    /// A raw deflate stream of this length.
    Deflate(u64),
    /// Protocol Buffers' integers in `stored` bytes. The low `width` bytes of each are an element.
    Varints {
        stored: u64,
        width: usize,
    },
    /// Chunks that lie anywhere in the input. The blob starts with the first.
    Chunks(Arc<Chunked>),
}

/// One key's tensor.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub key: String,
    pub recipe: Recipe,
    /// The first entry of this tensor. Keys that have the same number here are tied.
    pub tensor: usize,
}

impl Catalog {
    /// Lists a tensor that has no other key so far.
    #[inline]
    pub fn push(&mut self, key: String, view: View) {
        let tensor = self.entries.len();
        self.entries.push(Entry { key, recipe: Recipe::View(view), tensor });
    }

    /// Lists `key` as another name for the tensor of entry `other`.
    pub fn push_alias(&mut self, key: String, other: usize) {
        self.entries.push(Entry { key, ..self.entries[other].clone() });
    }

    /// The views of each tensor, with its first key.
    pub fn views(&self) -> impl Iterator<Item = (&str, &View)> {
        let firsts = self.entries.iter().enumerate().filter(|(n, entry)| entry.tensor == *n);
        firsts.flat_map(|(_, entry)| entry.recipe.views().map(|view| (&*entry.key, view)))
    }

    pub fn input_of(&self, view: &View) -> &Input {
        &self.inputs[self.blobs[view.blob].input]
    }

    /// Whether a tensor is a [short array](Blob::is_short_array), which a model need not use.
    pub fn is_short_array(&self, recipe: &Recipe) -> bool {
        matches!(recipe, Recipe::View(view) if self.blobs[view.blob].is_short_array)
    }

    /// Whether a tensor can be read as a plain value too: a number, or a list of them.
    pub fn is_value(&self, recipe: &Recipe) -> bool {
        recipe.shape().is_empty() || self.is_short_array(recipe)
    }

    /// The metadata whose value is a key. It is not listed as a tie, but a model that has a leaf of
    /// its name settles that it is one. Each name comes with the entry that holds the tensor.
    pub fn possible_aliases(&self) -> Vec<(&String, usize)> {
        let mut entries = self.metadata.iter().filter(|(name, _)| *name != "format").peekable();
        if entries.peek().is_none() {
            return Vec::new();
        }
        let stored: HashMap<_, _> = self.entries.iter().map(|it| (&it.key, it.tensor)).collect();
        entries.filter_map(|(name, text)| Some((name, *stored.get(text)?))).collect()
    }

    /// The folder that the user named, or that of the file.
    pub fn folder(&self) -> Option<StorePath> {
        self.path.as_ref().map(|path| if path.is_folder() { path.clone() } else { path.parent() })
    }

    /// The most bytes that one read may expand to.
    pub fn read_limit(&self) -> u64 {
        let stored = || self.inputs.iter().map(Input::stored_len).fold(0, u64::saturating_add);
        self.limit.unwrap_or_else(|| limits::EXPANSION.at(stored()))
    }

    /// Establishes what the type promises. Every format's result passes through here.
    pub fn validate(&mut self) -> Result<()> {
        self.values.sort_by(|a, b| a.0.cmp(&b.0));
        // `{"a": {"b": 1}, "a.b": 1}` says one thing twice. As text, so that a NaN equals itself.
        self.values.dedup_by(|a, b| a.0 == b.0 && a.1.to_text() == b.1.to_text());
        self.check_keys()?;
        self.check_blobs()?;
        self.check_views()
    }

    fn check_keys(&self) -> Result<()> {
        let tensors = self.entries.iter().map(|entry| &*entry.key);
        let keys = tensors.chain(self.values.iter().map(|(key, _)| &**key));
        match repeated_key(keys, self.entries.len() + self.values.len())? {
            Some(key) => bail!(Format, "duplicate key: two items are both named {}", Quoted(key)),
            None => Ok(()),
        }
    }

    fn check_blobs(&self) -> Result<()> {
        for blob in &self.blobs {
            self.inputs[blob.input].require(blob.end())?;
        }
        Ok(())
    }

    fn check_views(&self) -> Result<()> {
        let mut total = 0_u64;
        for (key, view) in self.views() {
            let bytes = byte_len(view.dtype, &view.shape).map_err(|error| error.at(key))?;
            let (end, len) = (view.end(bytes), self.blobs[view.blob].len);
            if end > len {
                let key = Quoted(key);
                bail!(Format, "{key} is truncated: it needs {end} bytes of a storage of {len}");
            }
            total = total.saturating_add(bytes as u64);
        }
        if total > limits::DESCRIBED_BYTES {
            bail!(Limit, "its tensors expand to more than {}", Bytes(limits::DESCRIBED_BYTES));
        }
        Ok(())
    }
}

impl fmt::Display for Catalog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl fmt::Debug for Catalog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} ({} keys)", self.entries.len())
    }
}

impl Skipped {
    /// The record of a second save, of `what`, to a file that was still open from the first.
    pub fn appended(what: &str) -> Self {
        let kind = format!("second {what} after the end of the first");
        Self { key: "<appended>".into(), kind, is_tensor: true }
    }
}

impl Blob {
    /// Bytes that lie as they are in a catalog's first input.
    pub fn stored(start: u64, len: u64) -> Self {
        Self { input: 0, start, len, codec: Codec::Plain, crc: None, is_short_array: false }
    }

    /// Where it ends in its input.
    pub fn end(&self) -> u64 {
        match &self.codec {
            Codec::Plain => self.start.saturating_add(self.len),
            Codec::Deflate(stored) | Codec::Varints { stored, .. } => {
                self.start.saturating_add(*stored)
            }
            Codec::Chunks(array) => (array.chunks.iter())
                .map(|chunk| chunk.start.saturating_add(chunk.len))
                .fold(self.start, u64::max),
        }
    }

    /// The bytes that are decoded to read all of it. Chunks may reach far past their array's edge.
    pub fn decoded_len(&self) -> u64 {
        let Codec::Chunks(array) = &self.codec else { return self.len };
        self.len.max((array.chunk_bytes() as u64).saturating_mul(array.chunks.len() as u64))
    }

    pub fn is_plain(&self) -> bool {
        matches!(self.codec, Codec::Plain)
    }
}

/// The first of `count` keys that comes twice. One with too many parts is an error.
pub(super) fn repeated_key<'a>(
    keys: impl Iterator<Item = &'a str>,
    count: usize,
) -> Result<Option<&'a str>> {
    const LIMIT: usize = limits::KEY_PARTS;
    let mut seen = HashSet::with_capacity(count);
    for key in keys {
        if key.len() >= LIMIT && key.split('.').nth(LIMIT).is_some() {
            bail!(Limit, "the key {} has more than the limit of {LIMIT} parts", Quoted(key));
        }
        if !seen.insert(key) {
            return Ok(Some(key));
        }
    }
    Ok(None)
}
