//! An opened checkpoint.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use serde::de::DeserializeOwned;

use super::expansion::wants_values;
use super::{OpenOptions, Source};
use crate::catalog::read::{self, Job, Reader, Recipe, Session};
use crate::catalog::{Catalog, Entry, Weight};
use crate::device::Device;
use crate::dtype::{DType, byte_len, can_cast};
use crate::engine::Observer;
use crate::error::{Error, Quoted, Result, bail, err};
use crate::format::{self, Format};
use crate::memory::grow_to;
use crate::path;
use crate::store::ReadAt;
use crate::store::index::check_relative;
use crate::tensor::AnyTensor;
use crate::value::{self, Plain, find_among, with_lists};

/// An opened checkpoint of any format: a file, a set of shards, bytes in memory or a reader.
///
/// Opening reads only the headers. Clones share the open files, and any number of threads may read
/// at once. Pass it to [`load`](crate::DeviceResident::load) to fill a model, or many parts of one.
///
/// ```
/// use paramtree::{Checkpoint, DType, DeviceResident, Source, StateDict, Tensor};
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("model.safetensors");
/// # StateDict::from_iter([("embed", Tensor::<f32>::zeros(vec![100, 8])?)]).save(&path)?;
/// let checkpoint = Checkpoint::open(&path)?;
/// for (key, tensor) in &StateDict::scan(&checkpoint)? {
///     println!("{key} {} {:?}", tensor.dtype(), tensor.shape());
/// }
/// let rows = checkpoint.read_as(Source::key("embed").slice(0, 10..12), DType::F64)?;
/// assert_eq!(rows.shape(), [2, 8]);
/// # Ok::<(), paramtree::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Checkpoint {
    format: Format,
    pub(super) catalog: Arc<Catalog>,
}

/// Prints the path, or the URL without its password and query.
impl fmt::Display for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.catalog.fmt(f)
    }
}

impl Checkpoint {
    /// Opens a file, a shard index or a model's folder. Its content decides the format.
    ///
    /// With the feature `remote`, the path may be a URL: `hf://org/name[@revision][/path]`, `s3://`,
    /// `gs://`, `az://`, `http://` or `https://`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::options().open(path)
    }

    /// Opens the bytes of one file: a `Vec<u8>`, say, or those of `include_bytes!`.
    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Self> {
        Self::options().open_bytes(bytes)
    }

    /// Opens one file through a reader of your own.
    ///
    /// Errors call it `name`. End that with the file's own name, which is what tells one rank's part
    /// of a distributed checkpoint from a whole one.
    pub fn from_reader(name: &str, reader: impl ReadAt + 'static) -> Result<Self> {
        Self::options().open_reader(name, reader)
    }

    /// For opening a variant, a trusted file that passes a limit, or the parts of some number of ranks.
    pub fn options() -> OpenOptions {
        OpenOptions::default()
    }

    pub(super) fn new((format, catalog): (Format, Catalog)) -> Self {
        Self { format, catalog: catalog.into() }
    }

    /// The format of the file, or of the shards.
    pub fn format(&self) -> Format {
        self.format
    }

    /// All of a file in the checkpoint's folder, such as `config.json`, of up to 100 MB. On the Hub, it
    /// comes from the commit of the weights.
    pub fn read_file(&self, name: &str) -> Result<Vec<u8>> {
        let no_folder = || err!(InvalidInput, "{self} has no folder to find {} in", Quoted(name));
        let folder = self.catalog.folder().ok_or_else(no_folder)?;
        check_relative(&folder.join("config.json"), name)?;
        folder.join(name).read()
    }

    /// The keys that transformers leaves out of its files and ties by itself, such as `lm_head.weight`,
    /// each with the key of its tensor. They follow from the `config.json` in the checkpoint's folder.
    pub fn implied_ties(&self) -> Result<Vec<(String, String)>> {
        let Some(folder) = self.catalog.folder() else { return Ok(Vec::new()) };
        let keys: Vec<_> = self.catalog.entries.iter().map(|entry| &*entry.key).collect();
        format::implied_ties(&folder, &keys)
    }

    /// The most bytes of tensors that one read, load or conversion may make. Compression and views
    /// that repeat elements let a small file describe any amount.
    ///
    /// Unless it was [set](OpenOptions::limit), it is 4 GiB plus 64 times the files' length.
    pub fn limit(&self) -> u64 {
        self.catalog.read_limit()
    }

    /// Reads one tensor to the CPU: a key's, or a slice or join of some.
    pub fn read(&self, source: impl Into<Source>) -> Result<AnyTensor> {
        self.read_one(source.into(), None)
    }

    /// Like [`read`](Self::read), cast to `dtype`. Floats cast to floats, and integers to integers.
    /// Asking for a float gives a quantised weight's real values.
    pub fn read_as(&self, source: impl Into<Source>, dtype: DType) -> Result<AnyTensor> {
        self.read_one(source.into(), Some(dtype))
    }

    /// Reads one tensor a part at a time, as vectors of at most `len` elements in C order, cast to
    /// `dtype`.
    ///
    /// It passes once over the data, compressed data too, and verifies checksums. Memory holds one
    /// part, unless the tensor is not stored in C order. An error ends the iteration.
    pub fn chunks(
        &self,
        source: impl Into<Source>,
        dtype: DType,
        len: usize,
    ) -> Result<impl Iterator<Item = Result<AnyTensor>> + Send> {
        let len = len - len % dtype.block_len();
        if len == 0 {
            bail!(InvalidInput, "a chunk must hold at least one element, or one block of them");
        }
        let (key, recipe) = self.locate(source.into(), Some(dtype))?;
        let total = byte_len(dtype, recipe.shape()).map_err(|error| error.at(&key))?;
        let job = Job { key: &key, recipe: &recipe, dtype, device: Device::CPU };
        let mut reader = Reader::new(&Session::new(&self.catalog, &[job])?, &recipe, dtype);
        let (mut offset, mut buffer, mut scratch) = (0, Vec::new(), Vec::new());
        Ok(std::iter::from_fn(move || {
            let count =
                Some(len.min(dtype.block().elements_in(total - offset))).filter(|&n| n > 0)?;
            let step = dtype.block().bytes_of(count);
            let chunk = grow_to(&mut buffer, step).and_then(|bytes| {
                reader.read(offset, bytes, &mut scratch)?;
                AnyTensor::from_bytes(dtype, &[count], bytes)
            });
            offset = if chunk.is_ok() { offset + step } else { total };
            Some(chunk.map_err(|error| error.at(&key)))
        }))
    }

    /// A safetensors, GGUF or ONNX file's metadata, without our records of ties and values.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.catalog.metadata
    }

    /// What is not a tensor, sorted by key: `persistent` fields, and a Python file's plain values.
    /// A container with no tensor in it is one value.
    pub fn plain_values(&self) -> impl ExactSizeIterator<Item = (&str, &Plain)> {
        self.catalog.values.iter().map(|(key, value)| (&**key, value))
    }

    /// The plain value at `key`, as a `T`. The key may lead into a container
    /// (`"param_groups.0.lr"`), or name a tensor that has no axes or is a pickled NumPy vector of up
    /// to 4,096 elements. A key that others continue gathers their values and such tensors into a
    /// map, or into a list if they are numbered from 0.
    pub fn value<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = match self.entry(key).filter(|entry| self.catalog.is_value(&entry.recipe)) {
            Some(entry) => self.read_scalars(&[entry])?.pop(),
            None => match find_among(&self.catalog.values, key, &self.scalars_below(key)?) {
                None => self.element_of_short_array(key)?,
                found => found,
            },
        };
        // The keys do not tell a list from a map that is numbered, so `T` decides.
        let read = |value: Plain| {
            value::read(&value).or_else(|error| match self.unread_item_below(key) {
                Some(item) => bail!(Mismatch, "{error}; {} is not a plain value", Quoted(item)),
                None => value::read(&with_lists(value)).map_err(|_| error),
            })
        };
        value.map(read).transpose().map_err(|error| error.at(key).context(&self.catalog))
    }

    /// Each tensor below `key` that is a value too, under the rest of its key.
    fn scalars_below(&self, key: &str) -> Result<Vec<(&str, Plain)>> {
        let scalars: Vec<_> =
            self.entries_below(key).filter(|e| self.catalog.is_value(&e.recipe)).collect();
        let rests = scalars.iter().filter_map(|entry| path::below(&entry.key, key));
        Ok(rests.zip(self.read_scalars(&scalars)?).collect())
    }

    /// For a key such as `class_weights.1`.
    fn element_of_short_array(&self, key: &str) -> Result<Option<Plain>> {
        let (array, index) = path::parent_and_name(key);
        let entry = self.entry(array).filter(|entry| self.catalog.is_short_array(&entry.recipe));
        Ok(match (self.read_scalars(entry.as_slice())?.pop(), index.parse()) {
            (Some(Plain::Seq(items)), Ok(index)) => items.into_iter().nth(index),
            _ => None,
        })
    }

    fn read_scalars(&self, entries: &[&Entry]) -> Result<Vec<Plain>> {
        let tensors: Vec<_> = entries.iter().map(|entry| (&*entry.key, &entry.recipe)).collect();
        read::read_scalars(&self.catalog, &tensors)
    }

    /// A numbered key below `key` that is not gathered, so that a list might come out short.
    fn unread_item_below(&self, key: &str) -> Option<&str> {
        let tensors = self.entries_below(key).filter(|entry| !self.catalog.is_value(&entry.recipe));
        let mut unread = tensors.map(|entry| &*entry.key).chain(self.skipped().map(|(key, _)| key));
        let is_numbered = |rest: &str| rest.split('.').any(|name| name.parse::<usize>().is_ok());
        unread.find(|unread| path::below(unread, key).is_some_and(is_numbered))
    }

    /// The key and the type of all that was passed over: Python objects, which it would take code
    /// to read, and tensors of other kinds, such as sparse ones.
    pub fn skipped(&self) -> impl ExactSizeIterator<Item = (&str, &str)> {
        self.catalog.skipped.iter().map(|skipped| (&*skipped.key, &*skipped.kind))
    }

    /// Those of [`skipped`](Self::skipped) that are or hold tensor data, each with its type. All
    /// other tensor data in the files has a key.
    pub fn unreadable(&self) -> impl Iterator<Item = (&str, &str)> {
        let tensors = self.catalog.skipped.iter().filter(|skipped| skipped.is_tensor);
        tensors.map(|skipped| (&*skipped.key, &*skipped.kind))
    }

    /// Says why there is no tensor at `key`.
    fn absent(&self, key: &str) -> Error {
        match self.unreadable().find(|(holder, _)| path::below(key, holder).is_some()) {
            Some((holder, kind)) => {
                err!(Format, "{} cannot be read, being a {}", Quoted(holder), Quoted(kind))
            }
            None => match self.catalog.quantized.refusal() {
                Some(refusal) => {
                    refusal.context(format_args!("there is no tensor {}", Quoted(key)))
                }
                None => err!(Mismatch, "there is no tensor {}", Quoted(key)),
            },
        }
    }

    fn entry(&self, key: &str) -> Option<&Entry> {
        self.entries_from(key).next().filter(|entry| entry.key == key)
    }

    fn entries_below<'a>(&'a self, key: &str) -> impl Iterator<Item = &'a Entry> + use<'a> {
        let prefix = if key.is_empty() { String::new() } else { format!("{key}.") };
        self.entries_from(&prefix).take_while(move |entry| entry.key.starts_with(&prefix))
    }

    /// The entries in the order of their keys, from `first` on.
    fn entries_from<'a>(&'a self, first: &str) -> impl Iterator<Item = &'a Entry> + use<'a> {
        let entries = &self.catalog.entries;
        let sorted = self.catalog.sorted.get_or_init(|| {
            let mut sorted: Vec<_> = (0..entries.len()).collect();
            sorted.sort_unstable_by_key(|&n| &entries[n].key);
            sorted
        });
        let start = sorted.partition_point(|&n| *entries[n].key < *first);
        sorted[start..].iter().map(|&n| &entries[n])
    }

    /// The tensor at a `key` of `source`, for someone who asks for `dtype`.
    fn recipe(&self, key: &str, source: &Source, dtype: Option<DType>) -> Result<&Recipe> {
        let stored = self.entry(key).map(|entry| &entry.recipe);
        let is_wanted = |weight: &&Weight| {
            let parts = weight.stored.iter().map(|&entry| &*self.catalog.entries[entry].key);
            let names_a_scale =
                parts.filter(|&part| part != key).any(|it| source.keys().contains(&it));
            let wants_values = |codes: &Recipe| {
                dtype.is_some_and(|to| wants_values(codes.dtype(), to))
                    || source.computed_keys().contains(&key)
            };
            stored.is_none_or(|codes| wants_values(codes) && !names_a_scale)
        };
        let weight = self.catalog.quantized.weights.get(key).filter(is_wanted);
        weight.map(|it| &it.recipe).or(stored).ok_or_else(|| self.absent(key))
    }

    /// The first key that `source` names, for errors, and where its elements lie.
    fn locate(&self, source: Source, dtype: Option<DType>) -> Result<(String, Recipe)> {
        let key = source.keys().first().copied().unwrap_or_default().to_owned();
        let recipe = source.recipe(&mut |key| self.recipe(key, &source, dtype).cloned());
        let recipe = recipe.map_err(|error| error.context(&self.catalog))?;
        if let Some(to) = dtype.filter(|&to| !can_cast(recipe.dtype(), to)) {
            let (catalog, key, from) = (&self.catalog, Quoted(&key), recipe.dtype());
            let uncast = || err!(Mismatch, "{key} is {from}, which cannot be cast to {to}");
            return Err(catalog.quantized.refusal().unwrap_or_else(uncast).context(catalog));
        }
        let dtype = dtype.unwrap_or(recipe.dtype());
        self.catalog.check_scaled(
            [Job { key: &key, recipe: &recipe, dtype, device: Device::CPU }].iter(),
        )?;
        Ok((key, recipe))
    }

    fn read_one(&self, source: Source, dtype: Option<DType>) -> Result<AnyTensor> {
        let (key, recipe) = &self.locate(source, dtype)?;
        let job = Job { key, recipe, dtype: dtype.unwrap_or(recipe.dtype()), device: Device::CPU };
        Ok(read::read_all(&self.catalog, &[job], &Observer::default())?.remove(0))
    }
}
