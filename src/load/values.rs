//! Finding the plain values for `persistent` fields and for settings.

use std::cell::OnceCell;
use std::collections::HashMap;

use erased_serde::Deserializer;

use super::Load;
use super::mismatch::Mismatch;
use super::selection::{Selected, Selection};
use crate::catalog::Catalog;
use crate::catalog::read::read_scalars;
use crate::error::Result;
use crate::path::{KeyPath, below, index, joined};
use crate::tree::{DeviceResident, Leaf, Value, Visitor};
use crate::value::{Plain, find, find_among, flattened, with_lists};

pub(super) struct Values<'a> {
    load: &'a Load,
    catalog: &'a Catalog,
    selection: &'a Selection<'a>,
    /// The values under their new keys.
    renamed: OnceCell<Vec<(String, Plain)>>,
    /// The same with every dictionary taken apart first, for renames that reach inside one.
    flattened: OnceCell<Vec<(String, Plain)>>,
    /// The settings, for fields that have become `persistent` since the save.
    settings: OnceCell<Vec<(String, Plain)>>,
    /// The keys and the numbers of the tensors that are short NumPy arrays.
    short_arrays: OnceCell<Vec<(&'a str, usize)>>,
}

impl<'a> Values<'a> {
    pub fn new(load: &'a Load, catalog: &'a Catalog, selection: &'a Selection<'a>) -> Self {
        let (renamed, flattened, settings, short_arrays) = Default::default();
        Self { load, catalog, selection, renamed, flattened, settings, short_arrays }
    }

    /// The value at `key`: a plain one, a tensor that [is one too](Catalog::is_value), or a list
    /// of such. The tensors are marked in `used`, by their numbers.
    pub fn find(&self, key: &str, used: &mut [bool]) -> Result<Option<Plain>> {
        if let Some(scalar) = self.scalar(key) {
            return Ok(self.read(&[scalar], used)?.pop());
        }
        if let Some(list) = self.list(key, used)? {
            return Ok(Some(list));
        }
        if let Some(container) = self.around_short_arrays(key, used)? {
            return Ok(Some(container));
        }
        let settings = || self.selection.settings.clone().into_iter().collect();
        Ok(self.plain(key).or_else(|| find(self.settings.get_or_init(settings), key)))
    }

    /// The plain value at `key`, or at that place inside one.
    pub fn plain(&self, key: &str) -> Option<Plain> {
        if self.catalog.values.is_empty() || self.load.ignores(key) {
            return None;
        }
        let taken_apart = || {
            let items = self.catalog.values.iter().flat_map(|(k, v)| flattened(k, v));
            let items = items.filter_map(|(key, value)| {
                let key = self.load.key_for(&key)?;
                Some((key.into_owned(), value.clone()))
            });
            sorted(items.collect())
        };
        find(self.renamed(), key).or_else(|| find(self.flattened.get_or_init(taken_apart), key))
    }

    fn renamed(&self) -> &[(String, Plain)] {
        self.renamed.get_or_init(|| {
            let values = self.selection.values.iter();
            sorted(values.map(|(key, &value)| (key.to_string(), value.clone())).collect())
        })
    }

    /// A container that the reader took apart because it holds short arrays, put together again.
    fn around_short_arrays(&self, key: &str, used: &mut [bool]) -> Result<Option<Plain>> {
        let all = self.short_arrays.get_or_init(|| {
            let tensors = self.selection.tensors.iter().map(|(key, it)| (&**key, it.tensor));
            tensors
                .filter(|&(_, n)| self.catalog.is_short_array(self.selection.recipe(n)))
                .collect()
        });
        let (rests, arrays): (Vec<_>, Vec<_>) =
            all.iter().filter_map(|&array| Some((below(array.0, key)?, array))).unzip();
        // An item of another kind must not go missing from a list.
        let has_other_item = || {
            let skipped = self.load.skipped(self.catalog);
            let tensors = self.selection.tensors.iter();
            let others = tensors
                .filter(|(_, it)| !self.catalog.is_short_array(self.selection.recipe(it.tensor)));
            let others = others.map(|(key, _)| key).chain(skipped.iter().map(|(key, _)| key));
            others
                .filter_map(|other| below(other, key))
                .any(|rest| rest.split('.').any(|it| index(it).is_some()))
        };
        if arrays.is_empty() || has_other_item() {
            return Ok(None);
        }
        let lists: Vec<_> = rests.into_iter().zip(self.read(&arrays, used)?).collect();
        Ok(find_among(self.renamed(), key, &lists).map(with_lists))
    }

    fn scalar(&self, key: &str) -> Option<(&'a str, usize)> {
        let (key, &Selected { tensor, .. }) = self.selection.tensors.get_key_value(key)?;
        self.catalog.is_value(self.selection.recipe(tensor)).then_some((&**key, tensor))
    }

    /// A list that the reader took apart because it holds tensors, such as a history of losses.
    fn list(&self, key: &str, used: &mut [bool]) -> Result<Option<Plain>> {
        let (mut items, mut scalars) = (Vec::new(), Vec::new());
        let end = loop {
            let key = joined(key, &items.len().to_string()).into_owned();
            let (scalar, value) = (self.scalar(&key), self.selection.values.get(&*key).copied());
            if scalar.is_none() && value.is_none() {
                break key;
            }
            scalars.extend(scalar);
            items.push(value);
        };
        // An item of another kind must not cut the list short.
        let goes_on = || {
            let skipped = self.load.skipped(self.catalog);
            let others = self.selection.tensors.keys().chain(self.selection.values.keys());
            let mut others = others.chain(skipped.iter().map(|(key, _)| key));
            others.any(|key| below(key, &end).is_some())
        };
        if scalars.is_empty() || goes_on() {
            return Ok(None);
        }
        let mut read = self.read(&scalars, used)?.into_iter();
        let items = items.into_iter().filter_map(|value| value.cloned().or_else(|| read.next()));
        Ok(Some(Plain::Seq(items.collect())))
    }

    fn read(&self, scalars: &[(&'a str, usize)], used: &mut [bool]) -> Result<Vec<Plain>> {
        scalars.iter().for_each(|&(_, tensor)| used[tensor] = true);
        let tensors: Vec<_> =
            scalars.iter().map(|&(key, n)| (key, self.selection.recipe(n))).collect();
        read_scalars(self.catalog, &tensors)
    }
}

fn sorted(mut values: Vec<(String, Plain)>) -> Vec<(String, Plain)> {
    values.sort_by(|a, b| a.0.cmp(&b.0));
    values
}

/// Tries each value on the type of the field at its path, so that setting it cannot fail later.
pub(super) fn check_types(
    tree: &(impl DeviceResident + ?Sized),
    values: &HashMap<String, Plain>,
    mismatch: &mut Mismatch,
) -> Result<()> {
    struct Trial<'a>(&'a HashMap<String, Plain>, &'a mut Mismatch);

    impl Visitor for Trial<'_> {
        fn visit(&mut self, _: &KeyPath, _: Leaf<'_>) -> Result<()> {
            Ok(())
        }

        fn visit_value(&mut self, path: &KeyPath, field: Value<'_>) -> Result<()> {
            if let Some(value) = self.0.get(path.as_str())
                && let Err(error) = field.check(&mut <dyn Deserializer>::erase(value))
            {
                self.1.unfit(path.as_str(), error.to_string());
            }
            Ok(())
        }
    }

    tree.accept(&mut Trial(values, mismatch))
}
