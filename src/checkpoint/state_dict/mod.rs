//! Tensors by key, with no model.

use std::collections::BTreeMap;
use std::{fmt, ops, vec};

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Load;
use super::load::Listing;
use super::plain::{self, Plain};
use crate::error::{Quoted, Result, bail};
use crate::tensor::AnyTensor;
use crate::tree::{DeviceResident, Inventory, Walker, WalkerMut};

/// Tensors by key, in the order in which they were stored or inserted.
///
/// It keeps ties and `persistent` values, so reading a checkpoint and saving it again loses
/// neither. It is itself a tree: it can be moved, saved and loaded into. A clone copies no data.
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
    /// Each key's slot: its place in `tensors`.
    keys: IndexMap<String, usize, RandomState>,
    tensors: Vec<AnyTensor>,
    /// How many keys name each tensor.
    counts: Vec<usize>,
    pub(super) values: BTreeMap<String, Plain>,
    /// The values came from a Python file, so a load need not use them.
    pub(super) foreign_values: bool,
}

impl StateDict {
    /// An empty one.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads a checkpoint of any format to the CPU. A [`Load`] can rename and filter its keys.
    pub fn read(from: impl Into<Load>) -> Result<Self> {
        let load = from.into();
        load.list(|listing| {
            listing.opened.check_filled(&listing.jobs)?;
            listing.warn_of_skipped();
            Ok(Self::listed(&listing, listing.opened.read(&listing.jobs, &load.observer)?))
        })
    }

    /// Reads only a checkpoint's keys, dtypes, shapes and values. The tensors are lazy.
    pub fn scan(from: impl Into<Load>) -> Result<Self> {
        from.into().list(|listing| {
            let lazy =
                listing.jobs.iter().map(|job| AnyTensor::lazy(job.dtype, job.recipe.shape()));
            Ok(Self::listed(&listing, lazy.collect()))
        })
    }

    fn listed(listing: &Listing<'_>, tensors: Vec<AnyTensor>) -> Self {
        let mut counts = vec![0; tensors.len()];
        let mut keys = IndexMap::with_capacity_and_hasher(tensors.len(), RandomState::default());
        for (key, slot) in listing.keys() {
            counts[slot] += 1;
            keys.insert(key.into(), slot);
        }
        Self {
            keys,
            tensors,
            counts,
            values: listing.values.iter().map(|&(k, value)| (k.into(), value.clone())).collect(),
            foreign_values: listing.opened.foreign_values,
        }
    }

    /// What saving `tree` would store. The tensors share their data with its leaves.
    pub(crate) fn of(tree: &(impl DeviceResident + ?Sized)) -> Result<Self> {
        let inventory = Inventory::take(tree, |_, value| Plain::from_serialize(&value))?;
        let mut dict = Self::new();
        for item in inventory.leaves {
            let before = dict.keys.len();
            let saved = item.names.into_iter().filter(|name| !name.transient);
            dict.keys.extend(saved.map(|name| (name.path, dict.tensors.len())));
            if let keys @ 1.. = dict.keys.len() - before {
                dict.tensors.push(item.tensor);
                dict.counts.push(keys);
            }
        }
        for (names, value) in inventory.values {
            let saved = names.into_iter().filter(|name| !name.transient);
            dict.values.extend(saved.map(|name| (name.path, value.clone())));
        }
        Ok(dict)
    }

    pub(crate) fn zeros_like_parameters(tree: &(impl DeviceResident + ?Sized)) -> Result<Self> {
        let mut parameters = Inventory::of_leaves(tree)?;
        parameters.retain(|item| item.as_leaf().is_trainable());
        if let Some(item) = parameters.iter().find(|item| !item.tensor.has_shape()) {
            bail!(Unfilled, "{} has no shape yet; load the model first", Quoted(item.path()));
        }
        let models: Vec<_> = parameters.iter().map(|item| &item.tensor).collect();
        Ok(parameters.iter().map(|item| item.path()).zip(AnyTensor::zeros_like(&models)?).collect())
    }

    /// The number of keys that name a tensor. Each key of a tie counts.
    pub fn len(&self) -> usize {
        self.keys.len()
    }

    /// Whether it has no tensors.
    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    /// Whether `key` names a tensor.
    pub fn contains_key(&self, key: &str) -> bool {
        self.keys.contains_key(key)
    }

    /// The tensor under `key`.
    pub fn get(&self, key: &str) -> Option<&AnyTensor> {
        Some(&self.tensors[*self.keys.get(key)?])
    }

    /// The tensor under `key`. A change shows under every key that is tied to it.
    pub fn get_mut(&mut self, key: &str) -> Option<&mut AnyTensor> {
        Some(&mut self.tensors[*self.keys.get(key)?])
    }

    /// Puts `tensor` under `key`, and returns the one that was there. The key keeps its place in
    /// the order, and leaves any tie that it was in.
    pub fn insert(
        &mut self,
        key: impl Into<String>,
        tensor: impl Into<AnyTensor>,
    ) -> Option<AnyTensor> {
        let (key, tensor) = (key.into(), tensor.into());
        // Freeing the slot instead would take a pass over all keys.
        if let Some(&slot) = self.keys.get(&key).filter(|&&slot| self.counts[slot] == 1) {
            return Some(std::mem::replace(&mut self.tensors[slot], tensor));
        }
        self.tensors.push(tensor);
        self.counts.push(0);
        self.name(key, self.tensors.len() - 1)
    }

    /// Makes `alias` another key of the tensor under `key`, in place of what it named before.
    pub fn tie(&mut self, alias: impl Into<String>, key: &str) -> Result<()> {
        let Some(&slot) = self.keys.get(key) else {
            bail!(Mismatch, "the state dict has no tensor {} to tie to", Quoted(key));
        };
        self.name(alias.into(), slot);
        Ok(())
    }

    /// Takes `key` out, and keeps the order of the others. Keys tied to it keep the tensor.
    pub fn remove(&mut self, key: &str) -> Option<AnyTensor> {
        self.keys.shift_remove(key).map(|slot| self.release(slot))
    }

    fn name(&mut self, key: String, slot: usize) -> Option<AnyTensor> {
        self.values.remove(&key);
        self.counts[slot] += 1;
        self.keys.insert(key, slot).map(|former| self.release(former))
    }

    /// Takes note that one key fewer names `slot`.
    fn release(&mut self, slot: usize) -> AnyTensor {
        self.counts[slot] -= 1;
        if self.counts[slot] > 0 {
            return self.tensors[slot].clone();
        }
        let last = self.tensors.len() - 1;
        let moved = self.keys.values_mut().filter(|place| **place == last);
        moved.take(self.counts[last]).for_each(|place| *place = slot);
        self.counts.swap_remove(slot);
        self.tensors.swap_remove(slot)
    }

    /// Every key with its tensor, in order. Each key of a tie is listed.
    pub fn iter(&self) -> StateDictIter<'_> {
        StateDictIter { keys: self.keys.iter(), tensors: &self.tensors }
    }

    /// Every key that names a tensor, in order.
    pub fn keys(&self) -> impl ExactSizeIterator<Item = &str> {
        self.keys.keys().map(String::as_str)
    }

    /// Each key that is tied to an earlier one, with the first key of that tensor.
    pub fn ties(&self) -> impl Iterator<Item = (&str, &str)> {
        self.entries().filter_map(|(key, _, first)| Some((key, &**self.keys.get_index(first?)?.0)))
    }

    /// Each key, the index of its tensor in [`distinct`](Self::distinct), and the position of that
    /// tensor's first key if this is not it.
    pub(super) fn entries(&self) -> impl Iterator<Item = (&str, usize, Option<usize>)> {
        let mut firsts = vec![None; self.tensors.len()];
        self.keys.iter().enumerate().map(move |(n, (key, &slot))| {
            let first = *firsts[slot].get_or_insert(n);
            (&**key, slot, (first != n).then_some(first))
        })
    }

    pub(super) fn distinct(&self) -> impl Iterator<Item = &AnyTensor> {
        self.tensors.iter()
    }

    /// What is not a tensor, sorted by key: `persistent` fields, and a Python file's plain values.
    pub fn plain_values(&self) -> impl ExactSizeIterator<Item = (&str, impl Serialize)> {
        self.values.iter().map(|(key, value)| (&**key, value))
    }

    /// The plain value under `key`, as a `T`.
    pub fn value<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.values.get(key).map(|value| plain::read(value).map_err(|e| e.at(key))).transpose()
    }

    /// Puts a plain value under `key`, in place of any value or tensor that was there.
    pub fn insert_value(&mut self, key: impl Into<String>, value: impl Serialize) -> Result<()> {
        let key = key.into();
        let value = Plain::from_serialize(&value).map_err(|error| error.at(&key))?;
        self.remove(&key);
        self.values.insert(key, value);
        Ok(())
    }

    /// Takes out the plain value under `key`, and tells whether there was one.
    pub fn remove_value(&mut self, key: &str) -> bool {
        self.values.remove(key).is_some()
    }
}

impl DeviceResident for StateDict {
    fn walk(&self, walker: &mut Walker<'_>) -> Result<()> {
        for (key, &slot) in &self.keys {
            let tensor = &self.tensors[slot];
            match self.counts[slot] {
                1 => walker.field(key, tensor)?,
                _ => walker.tied_field(key, tensor)?,
            }
        }
        self.values.iter().try_for_each(|(key, value)| walker.persistent(key, value))
    }

    fn walk_mut(&mut self, walker: &mut WalkerMut<'_>) -> Result<()> {
        for (key, &slot) in &self.keys {
            let tensor = &mut self.tensors[slot];
            match self.counts[slot] {
                1 => walker.field(key, tensor)?,
                _ => walker.tied_field(key, tensor)?,
            }
        }
        self.values.iter_mut().try_for_each(|(key, value)| walker.persistent(key, value))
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
        let items = self.keys.into_iter().map(|(key, slot)| (key, self.tensors[slot].clone()));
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

/// The iterator of [`StateDict::iter`].
#[derive(Clone)]
pub struct StateDictIter<'a> {
    keys: indexmap::map::Iter<'a, String, usize>,
    tensors: &'a [AnyTensor],
}

impl<'a> Iterator for StateDictIter<'a> {
    type Item = (&'a str, &'a AnyTensor);

    fn next(&mut self) -> Option<Self::Item> {
        self.keys.next().map(|(key, &slot)| (&**key, &self.tensors[slot]))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.keys.size_hint()
    }
}

impl ExactSizeIterator for StateDictIter<'_> {}

impl fmt::Debug for StateDictIter<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.clone()).finish()
    }
}
