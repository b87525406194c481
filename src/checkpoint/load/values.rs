//! Finding the plain values for `persistent` fields and for settings.

use std::cell::OnceCell;

use super::Load;
use super::offers::{Offer, Offers};
use super::origin::Opened;
use crate::checkpoint::catalog::Catalog;
use crate::checkpoint::plain::Plain;
use crate::error::Result;
use crate::tree::{below, joined};

/// Containers under longer keys stay whole: each item inside would take a copy of the key.
const LONGEST_KEY: usize = 256;

pub(super) struct Values<'a> {
    load: &'a Load,
    opened: &'a Opened,
    offers: &'a Offers<'a>,
    /// The values under their new keys.
    renamed: OnceCell<Catalog>,
    /// The same with every dictionary taken apart first, for renames that reach inside one.
    flattened: OnceCell<Catalog>,
    /// The settings, for fields that have become `persistent` since the save.
    settings: OnceCell<Catalog>,
}

impl<'a> Values<'a> {
    pub fn new(load: &'a Load, opened: &'a Opened, offers: &'a Offers<'a>) -> Self {
        let (renamed, flattened, settings) = Default::default();
        Self { load, opened, offers, renamed, flattened, settings }
    }

    /// The value at `key`: a plain one, the one element of a tensor with no axes, or a list of
    /// such. The tensors are marked in `used`, by their ids.
    pub fn find(&self, key: &str, used: &mut [bool]) -> Result<Option<Plain>> {
        if let Some(scalar) = self.scalar(key) {
            return Ok(self.read(&[scalar], used)?.pop());
        }
        if let Some(list) = self.list(key, used)? {
            return Ok(Some(list));
        }
        let settings = || {
            let settings = self.offers.settings.iter();
            self.searchable(settings.map(|(key, &it)| (key.to_string(), it.into())).collect())
        };
        Ok(self.plain(key).or_else(|| self.settings.get_or_init(settings).value(key)))
    }

    /// The plain value at `key`, or at that place inside one.
    pub fn plain(&self, key: &str) -> Option<Plain> {
        if self.opened.catalog.values.is_empty() || self.load.ignores(key) {
            return None;
        }
        let renamed = self.renamed.get_or_init(|| {
            let values = self.offers.values.iter();
            self.searchable(values.map(|(key, &value)| (key.to_string(), value.clone())).collect())
        });
        let taken_apart = || {
            let items = self.opened.catalog.values.iter().flat_map(|(k, v)| flattened(k, v));
            let items = items.filter_map(|(key, value)| {
                let key = self.load.chosen(&key)?;
                Some((key.into_owned(), value.clone()))
            });
            self.searchable(items.collect())
        };
        renamed.value(key).or_else(|| self.flattened.get_or_init(taken_apart).value(key))
    }

    fn scalar(&self, key: &str) -> Option<(&'a str, &'a Offer<'a>)> {
        let (key, offer) = self.offers.tensors.get_key_value(key)?;
        offer.recipe.shape().is_empty().then_some((&**key, offer))
    }

    /// A list that the reader took apart because it holds tensors, such as a history of losses.
    fn list(&self, key: &str, used: &mut [bool]) -> Result<Option<Plain>> {
        let (mut items, mut scalars) = (Vec::new(), Vec::new());
        let end = loop {
            let key = joined(key, &items.len().to_string()).into_owned();
            let (scalar, value) = (self.scalar(&key), self.offers.values.get(&*key).copied());
            if scalar.is_none() && value.is_none() {
                break key;
            }
            scalars.extend(scalar);
            items.push(value);
        };
        // An item of another kind must not cut the list short.
        let goes_on = || {
            let skipped = self.load.skipped(&self.opened.catalog);
            let others = self.offers.tensors.keys().chain(self.offers.values.keys());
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

    fn read(&self, scalars: &[(&'a str, &'a Offer<'a>)], used: &mut [bool]) -> Result<Vec<Plain>> {
        scalars.iter().for_each(|(_, offer)| used[offer.id] = true);
        let tensors: Vec<_> = scalars.iter().map(|&(key, offer)| (key, &offer.recipe)).collect();
        self.opened.read_scalars(&tensors)
    }

    fn searchable(&self, mut values: Vec<(String, Plain)>) -> Catalog {
        values.sort_by(|a, b| a.0.cmp(&b.0));
        Catalog { values, ..Catalog::new(self.opened.catalog.format) }
    }
}

/// What is left of the value at `key` once every dictionary in it is taken apart.
pub(super) fn flattened<'v>(key: &str, value: &'v Plain) -> Vec<(String, &'v Plain)> {
    fn named((name, value): &(Plain, Plain)) -> Option<(&str, &Plain)> {
        if let Plain::Str(name) = name { Some((name, value)) } else { None }
    }
    match value {
        Plain::Map(entries)
            if !entries.is_empty()
                && key.len() <= LONGEST_KEY
                && entries.iter().all(|entry| named(entry).is_some()) =>
        {
            let entries = entries.iter().filter_map(named);
            entries.flat_map(|(name, value)| flattened(&joined(key, name), value)).collect()
        }
        _ => vec![(key.into(), value)],
    }
}
