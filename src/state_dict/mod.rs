//! Tensors by key, with no model.

mod table;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::{fmt, ops, vec};

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::table::StateDictIter;
use self::table::Table;
use crate::catalog::Catalog;
use crate::catalog::read::{map_or_read, read_all};
use crate::dtype::DType;
use crate::engine;
use crate::error::{Quoted, Result, bail};
use crate::load::{Listing, Load, Origin};
use crate::path::prefixes;
use crate::tensor::{AnyTensor, Role};
use crate::tree::{
    Declarations, DeviceResident, Inventory, Item, Lifetime, Offer, Site, Walker, WalkerMut,
};
use crate::value::{self, Container, Nesting, Plain};

/// Tensors by key, in the order in which they were stored or inserted.
///
/// It keeps ties, plain values, settings, metadata and a PyTorch file's nesting, so reading a checkpoint and saving it again
/// loses none. It is itself a tree: it can be moved, saved and loaded into. A clone copies no data.
///
/// ```
/// use paramtree::{DeviceResident, StateDict, Tensor};
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("model.safetensors");
/// let mut dict = StateDict::new();
/// dict.insert("embed.weight", Tensor::<f32>::zeros(vec![100, 8])?);
/// dict.tie("head.weight", "embed.weight")?;
/// dict.save(&path)?;
///
/// let dict = StateDict::read(&path)?;
/// assert_eq!(dict["head.weight"].shape(), [100, 8]);
/// assert_eq!(dict.ties().collect::<Vec<_>>(), [("head.weight", "embed.weight")]);
/// # Ok::<(), paramtree::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct StateDict {
    tensors: Table,
    values: BTreeMap<String, Plain>,
    settings: BTreeMap<String, Plain>,
    metadata: BTreeMap<String, String>,
    pub(crate) nesting: Nesting,
    /// The values came from a Python file, so a load need not use them.
    pub(crate) has_python_values: bool,
}

impl StateDict {
    /// An empty one.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads a checkpoint of any format to the CPU. A [`Load`] can rename and filter its keys.
    ///
    /// A tensor that cannot be read, such as a complex or a sparse one, is an error unless the
    /// `Load` leaves it out.
    pub fn read(from: impl Into<Load>) -> Result<Self> {
        let load = from.into();
        load.list(|listing| {
            listing.expect_readable()?;
            let (catalog, jobs, observer) =
                (listing.catalog, &listing.jobs, &listing.download(&load.observer)?);
            let keys = || Table::of_keys(jobs.len(), listing.keys());
            let (keys, tensors) = engine::join(jobs.len(), keys, || match load.mapped {
                Some(promise) => Ok(map_or_read(promise, catalog, jobs, observer)?.0),
                None => read_all(catalog, jobs, observer),
            });
            Ok(Self::listed(&listing, keys.filled(tensors?)))
        })
    }

    /// Reads only a checkpoint's keys, dtypes, shapes and values. The tensors are lazy.
    pub fn scan(from: impl Into<Load>) -> Result<Self> {
        from.into().list(|listing| {
            let lazy =
                listing.jobs.iter().map(|job| AnyTensor::lazy(job.dtype, job.recipe.shape()));
            Ok(Self::listed(&listing, Table::new(lazy.collect(), listing.keys())))
        })
    }

    fn listed(listing: &Listing<'_>, tensors: Table) -> Self {
        let owned = |(key, value): (&str, &Plain)| (key.to_owned(), value.clone());
        Self {
            tensors,
            values: listing.values.iter().copied().map(owned).collect(),
            settings: listing.settings().map(owned).collect(),
            metadata: listing.catalog.metadata.clone(),
            nesting: listing.nesting(),
            has_python_values: listing.catalog.has_python_values,
        }
    }

    /// What saving `tree` would store. The tensors share their data with its leaves.
    pub(crate) fn of(tree: &(impl DeviceResident + ?Sized)) -> Result<Self> {
        let inventory = Inventory::for_saving(tree, Lifetime::OwnedInPlace)?;
        let leaves = &inventory.leaves;
        let is_parameter = |item: &Item| item.as_leaf().role() == Role::Parameter;
        let has_parameters = leaves.iter().any(is_parameter);
        let is_state = |item: &Item| item.is_state() || (has_parameters && !is_parameter(item));
        let tensors = leaves.iter().map(|leaf| leaf.tensor.clone()).collect();
        let mut tensors = Table::new(tensors, inventory.tensor_keys());
        tensors.state = (0..leaves.len()).filter(|&slot| is_state(&leaves[slot])).collect();
        let values = inventory.value_keys().map(|(key, it)| (key.into(), it.clone())).collect();
        let Declarations { settings, metadata, nesting, .. } = inventory.declared;
        Ok(Self { tensors, values, settings, metadata, nesting, has_python_values: false })
    }

    pub(crate) fn zeros_like_parameters(
        tree: &(impl DeviceResident + ?Sized),
        dtype: Option<DType>,
    ) -> Result<Self> {
        let (_still, mut parameters) = Inventory::of_still_leaves(tree)?;
        parameters.retain(|item| item.as_leaf().is_trainable());
        if let Some(item) = parameters.iter().find(|item| !item.tensor.has_shape()) {
            bail!(Unfilled, "{} has no shape yet; load the model first", Quoted(item.path()));
        }
        let mut models: Vec<_> = parameters.iter().map(|item| item.tensor.emptied()).collect();
        dtype
            .into_iter()
            .for_each(|dtype| models.iter_mut().for_each(|model| model.set_lazy_dtype(dtype)));
        let paths = parameters.iter().map(|item| item.path()).zip(0..);
        let mut tensors = Table::new(AnyTensor::zeros_like(&Vec::from_iter(&models))?, paths);
        tensors.state = (0..models.len()).collect();
        Ok(Self { tensors, ..Self::default() })
    }

    /// The number of keys that name a tensor. Each key of a tie counts.
    pub fn len(&self) -> usize {
        self.iter().len()
    }

    /// Whether it has no tensors.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether `key` names a tensor.
    pub fn contains_key(&self, key: &str) -> bool {
        self.get(key).is_some()
    }

    /// The tensor under `key`.
    pub fn get(&self, key: &str) -> Option<&AnyTensor> {
        self.tensors.get(key)
    }

    /// The tensor under `key`. A change shows under every key that is tied to it.
    pub fn get_mut(&mut self, key: &str) -> Option<&mut AnyTensor> {
        self.tensors.get_mut(key)
    }

    /// Puts `tensor` under `key`, and returns the one that was there. The key keeps its place in
    /// the order, and leaves any tie that it was in.
    pub fn insert(
        &mut self,
        key: impl Into<String>,
        tensor: impl Into<AnyTensor>,
    ) -> Option<AnyTensor> {
        let key = key.into();
        self.remove_value(&key);
        self.tensors.insert(key, tensor.into())
    }

    /// Makes `alias` another key of the tensor under `key`, in place of what it named before.
    pub fn tie(&mut self, alias: impl Into<String>, key: &str) -> Result<()> {
        let alias = alias.into();
        if !self.tensors.tie(&alias, key) {
            bail!(Mismatch, "the state dict has no tensor {} to tie to", Quoted(key));
        }
        self.remove_value(&alias);
        Ok(())
    }

    /// Takes `key` out, and keeps the order of the others. Keys tied to it keep the tensor.
    pub fn remove(&mut self, key: &str) -> Option<AnyTensor> {
        self.tensors.remove(key)
    }

    /// Every key with its tensor, in order. Each key of a tie is listed.
    pub fn iter(&self) -> StateDictIter<'_> {
        self.tensors.iter()
    }

    /// Every key that names a tensor, in order.
    pub fn keys(&self) -> impl ExactSizeIterator<Item = &str> {
        self.iter().map(|(key, _)| key)
    }

    /// Each key that is tied to an earlier one, with the first key of that tensor.
    pub fn ties(&self) -> impl Iterator<Item = (&str, &str)> {
        let keys: Vec<_> = self.keys().collect();
        self.tensors.entries().filter_map(move |(key, _, first)| Some((key, keys[first?])))
    }

    /// The metadata of the checkpoint that it was read from. Saving it writes them again.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }

    /// The metadata, to change or clear before a save.
    pub fn metadata_mut(&mut self) -> &mut BTreeMap<String, String> {
        &mut self.metadata
    }

    /// What is not a tensor, sorted by key: `persistent` fields, and a Python file's plain values.
    pub fn plain_values(&self) -> impl ExactSizeIterator<Item = (&str, &Plain)> {
        self.values.iter().map(|(key, value)| (&**key, value))
    }

    /// The settings of the tree that it came from, sorted by key.
    pub fn settings(&self) -> impl ExactSizeIterator<Item = (&str, &Plain)> {
        self.settings.iter().map(|(key, setting)| (&**key, setting))
    }

    /// The paths at which a PyTorch file has a dict or a list of its own, each with which of the two.
    /// A save to `.pt` nests them again.
    #[doc(hidden)]
    pub fn containers(&self) -> impl Iterator<Item = (&str, &'static str)> {
        let keys = self.keys().flat_map(prefixes).filter(|path| !path.is_empty());
        let holders: BTreeSet<_> = keys.filter(|path| !self.contains_key(path)).collect();
        holders.into_iter().filter_map(|path| match self.nesting.containers.get(path)? {
            Container::Dict | Container::OrderedDict(_) => Some((path, "dict")),
            Container::List | Container::Tuple => Some((path, "list")),
        })
    }

    /// The plain value under `key`, as a `T`.
    pub fn value<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.values.get(key).map(|value| value::read(value).map_err(|e| e.at(key))).transpose()
    }

    /// Puts a plain value under `key`, in place of any value, setting or tensor that was there.
    pub fn insert_value(&mut self, key: impl Into<String>, value: impl Serialize) -> Result<()> {
        let key = key.into();
        let value = Plain::from_serialize(&value).map_err(|error| error.at(&key))?;
        self.remove(&key);
        self.settings.remove(&key);
        self.values.insert(key, value);
        Ok(())
    }

    /// Takes out the plain value or the setting under `key`, and tells whether there was one.
    pub fn remove_value(&mut self, key: &str) -> bool {
        self.values.remove(key).is_some() | self.settings.remove(key).is_some()
    }
}

impl DeviceResident for StateDict {
    fn walk(&self, walker: &mut Walker<'_>) -> Result<()> {
        self.tensors.walk(walker)?;
        walker.recorded_settings(&self.settings);
        walker.metadata(&self.metadata);
        walker.nesting(&self.nesting);
        self.values.iter().try_for_each(|(key, value)| walker.persistent(key, value))
    }

    fn walk_mut(&mut self, walker: &mut WalkerMut<'_>) -> Result<()> {
        if let Some(site) = walker.site::<Self>() {
            self.fit(site)?;
        }
        self.tensors.walk_mut(walker)?;
        walker.recorded_settings(&mut self.settings);
        self.values.iter_mut().try_for_each(|(key, value)| walker.persistent(key, value))
    }

    fn blank() -> Option<Self> {
        Some(Self::new())
    }
}

impl StateDict {
    /// Takes the keys that a growing load has for it.
    fn fit(&mut self, mut site: Site<'_>) -> Result<()> {
        let gone: Vec<_> = self.keys().filter(|key| !site.keeps(key)).map(String::from).collect();
        gone.iter().for_each(|key| drop(self.remove(key)));
        self.values.retain(|key, _| site.keeps(key));

        let (mut blank, mut firsts) = (AnyTensor::default(), HashMap::new());
        site.device().into_iter().for_each(|device| blank.arrive(device, None));
        for (key, offer) in site.offers() {
            match offer {
                _ if self.contains_key(&key) || self.values.contains_key(&key) => continue,
                Offer::Inner => continue,
                Offer::Value => _ = self.values.insert(key.clone(), Plain::Null),
                Offer::Tensor(number) => {
                    match firsts.entry(number).or_insert_with(|| key.clone()) {
                        first if *first == key => _ = self.insert(&key, blank.clone()),
                        first => self.tie(&key, first)?,
                    }
                }
            }
            site.note_added(&key);
        }
        Ok(())
    }
}

impl From<&StateDict> for Load {
    fn from(dict: &StateDict) -> Self {
        let mut catalog = Catalog {
            name: "the state dict".into(),
            values: dict.values.clone().into_iter().collect(),
            has_python_values: dict.has_python_values,
            settings: dict.settings.clone(),
            metadata: dict.metadata.clone(),
            nesting: dict.nesting.clone(),
            ..Catalog::default()
        };
        for (key, tensor, first) in dict.tensors.entries() {
            match first {
                Some(first) => catalog.push_alias(key.into(), first),
                None => catalog.push_tensor(key.into(), tensor),
            }
        }
        Self::with_origin(Origin::Open(catalog.into()))
    }
}

impl From<StateDict> for Load {
    fn from(dict: StateDict) -> Self {
        Self::from(&dict)
    }
}

impl ops::Index<&str> for StateDict {
    type Output = AnyTensor;

    /// # Panics
    ///
    /// If there is no such key. [`get`](Self::get) returns `None` instead.
    fn index(&self, key: &str) -> &AnyTensor {
        self.get(key).unwrap_or_else(|| panic!("the state dict has no tensor {}", Quoted(key)))
    }
}

impl fmt::Debug for StateDict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self).entries(&self.values).finish()
    }
}

impl<K: Into<String>, T: Into<AnyTensor>> Extend<(K, T)> for StateDict {
    fn extend<I: IntoIterator<Item = (K, T)>>(&mut self, items: I) {
        items.into_iter().for_each(|(key, tensor)| drop(self.insert(key, tensor)));
    }
}

impl<K: Into<String>, T: Into<AnyTensor>> FromIterator<(K, T)> for StateDict {
    fn from_iter<I: IntoIterator<Item = (K, T)>>(items: I) -> Self {
        let mut dict = Self::new();
        dict.extend(items);
        dict
    }
}

/// Gives the tensors alone: the keys of a tie get clones, and plain values are dropped.
impl IntoIterator for StateDict {
    type Item = (String, AnyTensor);
    type IntoIter = vec::IntoIter<Self::Item>;

    fn into_iter(self) -> Self::IntoIter {
        let items = self.iter().map(|(key, tensor)| (key.into(), tensor.clone()));
        items.collect::<Vec<_>>().into_iter()
    }
}

impl<'a> IntoIterator for &'a StateDict {
    type Item = (&'a str, &'a AnyTensor);
    type IntoIter = StateDictIter<'a>;

    fn into_iter(self) -> StateDictIter<'a> {
        self.iter()
    }
}
