//! What a checkpoint holds and where, in terms that no longer depend on its format.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::{HashMap, HashSet, HashSetExt};

use super::Format;
use super::input::Input;
use super::plain::Plain;
use super::read::{Held, Verified};
use crate::error::{Bytes, Quoted, Result, bail};
use crate::limits;
use crate::tensor::{DType, Shape, byte_len};
use crate::tree;

/// The validated table of contents of a file or a set of shards.
///
/// Keys are unique across `entries`, every blob lies inside its input, and every view lies inside
/// its blob and has a shape that `byte_len` accepts. The reading path relies on all of that.
#[derive(Debug)]
pub(crate) struct Catalog {
    pub format: Format,
    pub inputs: Vec<Input>,
    pub blobs: Vec<Blob>,
    pub entries: Vec<Entry>,
    /// What is not a tensor, sorted by key. A container with no tensor in it is one value.
    pub values: Vec<(String, Plain)>,
    /// The plain settings of the tree that was saved, by path.
    pub settings: BTreeMap<String, tree::Setting>,
    /// The user's metadata, without aliases and our own records.
    pub metadata: BTreeMap<String, String>,
    pub skipped: Vec<Skipped>,
    /// What the user set in place of [`limits::EXPANSION`].
    pub limit: Option<u64>,
    /// What earlier reads leave for later ones.
    pub verified: Verified,
    pub held: Held,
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
    /// Its length once inflated.
    pub len: u64,
    /// Its length in the file, if it is a raw deflate stream.
    pub deflated: Option<u64>,
    /// The CRC-32 of all `len` bytes, if a read is to verify it.
    pub crc: Option<u32>,
}

/// One key's tensor.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub key: String,
    pub view: View,
    /// The entry that holds this tensor under its first key. That one is never an alias itself.
    pub alias_of: Option<usize>,
}

/// How a tensor's elements lie in a blob.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct View {
    pub blob: usize,
    /// Bytes from the start of the blob to the first element.
    pub offset: u64,
    pub dtype: DType,
    pub shape: Shape,
    /// Elements between neighbours along each axis, or `None` for dense C order. Boxed, because
    /// most have none, and the page faults for a large catalog cost more than parsing it.
    pub strides: Option<Box<Shape>>,
    pub big_endian: bool,
}

impl Catalog {
    pub fn new(format: Format) -> Self {
        Self {
            format,
            inputs: Vec::new(),
            blobs: Vec::new(),
            entries: Vec::new(),
            values: Vec::new(),
            settings: BTreeMap::new(),
            metadata: BTreeMap::new(),
            skipped: Vec::new(),
            limit: None,
            verified: Verified::default(),
            held: Held::default(),
        }
    }

    /// The metadata whose value is a key. It is not listed as a tie, but a model that has a leaf of
    /// its name settles that it is one. Each name comes with the entry that holds the tensor.
    pub fn possible_aliases(&self) -> Vec<(&String, usize)> {
        let mut entries = self.metadata.iter().filter(|(name, _)| *name != "format").peekable();
        if entries.peek().is_none() {
            return Vec::new();
        }
        let stored = self.entries.iter().enumerate();
        let stored: HashMap<_, _> =
            stored.map(|(n, it)| (&it.key, it.alias_of.unwrap_or(n))).collect();
        entries.filter_map(|(name, text)| Some((name, *stored.get(text)?))).collect()
    }

    /// The most bytes that one read may expand to.
    pub fn read_limit(&self) -> u64 {
        let stored = || self.inputs.iter().map(Input::len).fold(0, u64::saturating_add);
        self.limit.unwrap_or_else(|| limits::EXPANSION.at(stored()))
    }

    /// The value stored under `key`, or at that place inside a container, or else a map of the
    /// values whose keys continue `key`.
    pub fn value(&self, key: &str) -> Option<Plain> {
        self.value_among(key, &[])
    }

    /// [`value`](Self::value), with `more` in the map too, each under the rest of its key.
    pub fn value_among(&self, key: &str, more: &[(&str, Plain)]) -> Option<Plain> {
        let stored = |key: &str| {
            let found = self.values.binary_search_by(|(other, _)| other.as_str().cmp(key));
            found.ok().map(|index| &self.values[index].1)
        };
        let contained = || {
            let splits = key.rmatch_indices('.').map(|(dot, _)| (&key[..dot], &key[dot + 1..]));
            splits.chain([("", key)]).find_map(|(outer, rest)| inside(stored(outer)?, rest))
        };
        stored(key).or_else(contained).cloned().or_else(|| self.values_under(key, more))
    }

    fn values_under(&self, key: &str, more: &[(&str, Plain)]) -> Option<Plain> {
        let prefix = if key.is_empty() { String::new() } else { format!("{key}.") };
        let first = self.values.partition_point(|(other, _)| *other < prefix);
        let mut below: Vec<_> = (self.values[first..].iter())
            .map_while(|(key, value)| Some((key.strip_prefix(&prefix)?, value)))
            .chain(more.iter().map(|(key, value)| (*key, value)))
            .collect();
        below.sort_by_key(|&(key, _)| key);
        (!below.is_empty()).then(|| nest(&below, 1))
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
        for Entry { key, view, .. } in self.entries.iter().filter(|e| e.alias_of.is_none()) {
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
        Self { input: 0, start, len, deflated: None, crc: None }
    }

    /// Where it ends in its input.
    pub fn end(&self) -> u64 {
        self.start.saturating_add(self.deflated.unwrap_or(self.len))
    }
}

impl View {
    /// A view in C order and little endian.
    pub fn dense(blob: usize, offset: u64, dtype: DType, shape: Shape) -> Self {
        Self { blob, offset, dtype, shape, strides: None, big_endian: false }
    }

    /// Drops strides that only spell out C order, so that the tensor is read in one piece.
    pub fn simplified(mut self) -> Self {
        let Some(strides) = &self.strides else { return self };
        let mut axes = self.shape.iter().zip(&**strides).rev().filter(|&(&len, _)| len != 1);
        let dense = axes.try_fold(1_usize, |expected, (&len, &stride)| {
            (stride == expected).then(|| expected.saturating_mul(len))
        });
        if self.shape.contains(&0) {
            (self.offset, self.strides) = (0, None);
        } else if dense.is_some() {
            self.strides = None;
        }
        self
    }

    /// Bytes from its first element to the end of its last.
    pub fn span(&self) -> u64 {
        self.end(byte_len(self.dtype, &self.shape).unwrap_or(0)) - self.offset
    }

    /// Where in the blob its first element starts and its last ends.
    pub fn bytes(&self) -> std::ops::Range<u64> {
        self.offset..self.offset + self.span()
    }

    /// Whether some of those [`bytes`](Self::bytes) belong to none of its elements.
    pub fn has_gaps(&self) -> bool {
        let Some(strides) = &self.strides else { return false };
        let mut axes: Vec<_> =
            strides.iter().zip(&self.shape).filter(|&(_, &len)| len > 1).collect();
        axes.sort_unstable();
        let covered = axes.into_iter().try_fold(1_usize, |covered, (&stride, &len)| {
            (stride <= covered).then(|| covered.saturating_add(stride.saturating_mul(len - 1)))
        });
        covered.is_none()
    }

    /// The most bytes of the blob that it can cover, whether it skips elements or repeats them.
    pub fn stored_bytes(&self) -> u64 {
        self.span().min(byte_len(self.dtype, &self.shape).unwrap_or(0) as u64)
    }

    /// Where in the blob the last element ends, given the tensor's length in `bytes`.
    pub fn end(&self, bytes: usize) -> u64 {
        let span = match &self.strides {
            Some(strides) if bytes > 0 => (self.shape.iter().zip(&**strides))
                .map(|(&len, &stride)| (len as u64 - 1).saturating_mul(stride as u64))
                .fold(1, u64::saturating_add)
                .saturating_mul(self.dtype.size() as u64),
            _ => bytes as u64,
        };
        self.offset.saturating_add(span)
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

/// Follows a dotted path into a container. A map's own keys may hold dots.
fn inside<'a>(container: &'a Plain, path: &str) -> Option<&'a Plain> {
    let step = |name: &str, item: &'a Plain| match path.strip_prefix(name)? {
        "" => Some(item),
        rest => inside(item, rest.strip_prefix('.')?),
    };
    match container {
        Plain::Seq(items) => {
            let index = path.split('.').next()?;
            step(index, items.get(index.parse::<usize>().ok()?)?)
        }
        Plain::Map(pairs) => pairs.iter().find_map(|(name, item)| match name {
            Plain::Str(name) => step(name, item),
            Plain::Int(number) => step(&number.to_string(), item),
            _ => None,
        }),
        _ => None,
    }
}

/// Turns sorted dotted keys into maps inside maps.
fn nest(values: &[(&str, &Plain)], depth: usize) -> Plain {
    let split = |key| str::split_once(key, '.').filter(|_| depth < limits::NESTING);
    let head = |key| split(key).map(|(head, _)| head);
    let groups = values.chunk_by(|a, b| head(a.0).is_some() && head(a.0) == head(b.0));
    let pairs = groups.map(|group| {
        let (key, value) = group[0];
        let Some(head) = head(key) else { return (Plain::Str(key.into()), value.clone()) };
        let below: Vec<_> = group.iter().map(|&(key, v)| (&key[head.len() + 1..], v)).collect();
        (Plain::Str(head.into()), nest(&below, depth + 1))
    });
    Plain::Map(pairs.collect())
}

/// Turns each map whose keys are `"0"`, `"1"` and so on, in any order, into a list.
pub(super) fn with_lists(value: Plain) -> Plain {
    let Plain::Map(pairs) = value else { return value };
    let mut pairs: Vec<_> = pairs.into_iter().map(|(key, item)| (key, with_lists(item))).collect();
    let index = |key: &Plain| if let Plain::Str(key) = key { tree::index(key) } else { None };
    let indices: BTreeSet<_> = pairs.iter().map(|(key, _)| index(key)).collect();
    if pairs.is_empty() || !indices.into_iter().eq((0..pairs.len() as u64).map(Some)) {
        return Plain::Map(pairs);
    }
    pairs.sort_by_key(|(key, _)| index(key));
    Plain::Seq(pairs.into_iter().map(|(_, item)| item).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn map<const N: usize>(pairs: [(&str, Plain); N]) -> Plain {
        Plain::Map(pairs.map(|(key, value)| (Plain::Str(key.into()), value)).into())
    }

    fn catalog() -> Catalog {
        let group = map([("lr", Plain::F64(0.5)), ("a.b", Plain::Null)]);
        let mut catalog = Catalog::new(Format::Torch);
        catalog.values = vec![
            ("run.step".into(), Plain::Int(7)),
            ("run.best.loss".into(), Plain::F64(0.25)),
            ("run-2".into(), Plain::Int(1)),
            ("run.best.epoch".into(), Plain::Int(3)),
            ("groups".into(), Plain::Seq(vec![group])),
        ];
        catalog.validate().unwrap();
        catalog
    }

    #[test]
    fn a_value_is_found_by_key_or_inside_a_container() {
        let catalog = catalog();
        assert_eq!(catalog.value("run.step"), Some(Plain::Int(7)));
        assert_eq!(catalog.value("groups.0.lr"), Some(Plain::F64(0.5)));
        assert_eq!(catalog.value("groups.0.a.b"), Some(Plain::Null));
        for absent in ["ru", "run.step.0", "groups.1", "groups.0.l", "groups.0.a"] {
            assert_eq!(catalog.value(absent), None, "{absent}");
        }
    }

    #[test]
    fn a_prefix_gathers_its_values_into_maps() {
        let best = map([("epoch", Plain::Int(3)), ("loss", Plain::F64(0.25))]);
        assert_eq!(catalog().value("run"), Some(map([("best", best), ("step", Plain::Int(7))])));
    }

    #[test]
    fn only_strides_that_spell_c_order_are_dropped() {
        let keeps = |shape: &[usize], strides: &[usize]| {
            let dense = View::dense(0, 0, DType::F32, shape.into());
            View { strides: Some(Box::new(strides.into())), ..dense }.simplified().strides.is_some()
        };
        assert!(!keeps(&[2, 3], &[3, 1]) && !keeps(&[2, 1, 3], &[3, 99, 1]) && !keeps(&[0], &[5]));
        assert!(keeps(&[2, 3], &[1, 2]) && keeps(&[2, 3], &[4, 1]) && keeps(&[2], &[0]));
    }
}
