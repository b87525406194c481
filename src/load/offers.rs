//! A checkpoint as a [`Load`]'s options present it: renamed, filtered, sliced and transposed.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use indexmap::map::Entry;

use super::filters;
use super::mismatch::Mismatch;
use super::rename::Rename;
use super::{Load, Source};
use crate::catalog::Catalog;
use crate::catalog::read::Recipe;
use crate::error::{Quoted, Result, bail, err};
use crate::path::Pattern;
use crate::value::Plain;

/// What one key stands for.
pub(super) struct Offer<'a> {
    pub recipe: Recipe<'a>,
    /// The number of its tensor, below [`Offers::ids`]. Keys that have the same one are tied.
    pub id: usize,
    /// A [`Source`] reads it.
    pub consumed: bool,
}

pub(super) struct Offers<'a> {
    pub tensors: IndexMap<Cow<'a, str>, Offer<'a>, RandomState>,
    pub values: IndexMap<Cow<'a, str>, &'a Plain>,
    pub settings: BTreeMap<String, Plain>,
    /// Aliases that count only for a leaf that asks for one.
    unlisted: IndexMap<Cow<'a, str>, Offer<'a>>,
    pub ignored: Vec<Cow<'a, str>>,
    pub ids: usize,
}

impl<'a> Offers<'a> {
    /// Applies the options, and adds to `mismatch` where they do not fit the checkpoint.
    pub fn new(load: &Load, catalog: &'a Catalog, mismatch: &mut Mismatch) -> Result<Self> {
        check_wildcards(load)?;
        filters::check(load, catalog)?;
        let mut offers = Self {
            tensors: IndexMap::with_capacity_and_hasher(catalog.entries.len(), Default::default()),
            values: IndexMap::new(),
            settings: BTreeMap::new(),
            unlisted: IndexMap::new(),
            ignored: Vec::new(),
            ids: catalog.entries.len(),
        };
        for entry in &catalog.entries {
            let Some(key) = offers.admit(load, &entry.key) else { continue };
            let id = entry.tensor;
            match offers.tensors.entry(key) {
                Entry::Vacant(vacant) => {
                    let recipe = Recipe::from(&entry.view);
                    vacant.insert(Offer { recipe, id, consumed: false });
                }
                Entry::Occupied(taken) if taken.get().id == id => {}
                Entry::Occupied(taken) => {
                    let (first, second) = (&catalog.entries[taken.get().id].key, &entry.key);
                    let (first, second) = (Quoted(first), Quoted(second));
                    mismatch.unfit(taken.key(), format!("both {first} and {second} get this name"));
                }
            }
        }
        for (stored, value) in &catalog.values {
            let Some(key) = offers.admit(load, stored) else { continue };
            if offers.tensors.contains_key(&key) || offers.values.contains_key(&key) {
                mismatch.unfit(&key, format!("{} and another key get this name", Quoted(stored)));
            } else {
                offers.values.insert(key, value);
            }
        }
        for (stored, setting) in &catalog.settings {
            offers
                .settings
                .extend(load.chosen(stored).map(|key| (key.into_owned(), setting.clone())));
        }
        for (stored, id) in catalog.possible_aliases() {
            let recipe = Recipe::from(&catalog.entries[id].view);
            let offer = Offer { recipe, id, consumed: false };
            offers.unlisted.extend(load.chosen(stored).map(|key| (key, offer)));
        }
        offers.add_sources(load, mismatch);
        offers.transpose(load, mismatch)?;
        Ok(offers)
    }

    /// The tensor for a leaf that asks for `key`.
    pub fn tensor(&self, key: &str) -> Option<(&str, &Offer<'a>)> {
        let found = self.tensors.get_key_value(key).or_else(|| self.unlisted.get_key_value(key));
        found.map(|(key, offer)| (&**key, offer))
    }

    /// The tensors that no [`Source`] reads.
    pub fn unconsumed(&self) -> impl Iterator<Item = (&str, &Offer<'a>)> {
        self.tensors.iter().filter(|(_, offer)| !offer.consumed).map(|(key, offer)| (&**key, offer))
    }

    fn admit(&mut self, load: &Load, stored: &'a str) -> Option<Cow<'a, str>> {
        let key = load.renamed(stored)?;
        if load.ignores(&key) {
            self.ignored.push(key);
            return None;
        }
        Some(key)
    }

    /// Every source sees the stored tensors, so one may take the name of a key that another reads.
    fn add_sources(&mut self, load: &Load, mismatch: &mut Mismatch) {
        let mut made = Vec::new();
        for (path, source) in &load.sources {
            for captures in self.instances(source) {
                let captures: Vec<_> = captures.iter().map(String::as_str).collect();
                let path = path.fill(&captures);
                match source.recipe(&mut |key| self.consume(&Pattern::new(key).fill(&captures))) {
                    Ok(recipe) => made.push((path, recipe)),
                    Err(error) => mismatch.unfit(&path, error.to_string()),
                }
            }
        }
        let mut paths = HashSet::new();
        for (path, recipe) in made {
            if !paths.insert(path.clone()) {
                mismatch.unfit(&path, "two sources make it".into());
            }
            self.tensors.insert(path.into(), Offer { recipe, id: self.ids, consumed: false });
            self.ids += 1;
        }
    }

    /// What the wildcards stand for in each tensor that `source` makes. If no key matches they
    /// stand for themselves, so that the error shows the pattern.
    fn instances(&self, source: &Source) -> Vec<Vec<String>> {
        let first = Pattern::new(source.keys().first().copied().unwrap_or_default());
        let keys = self.tensors.keys().take(if first.wildcards() == 0 { 0 } else { usize::MAX });
        let captures = keys.filter_map(|key| first.captures(key));
        let found: Vec<_> = captures.map(|c| c.into_iter().map(Into::into).collect()).collect();
        if found.is_empty() { vec![vec!["*".into(); first.wildcards()]] } else { found }
    }

    fn consume(&mut self, key: &str) -> Result<Recipe<'a>> {
        let absent = || err!(Mismatch, "its source {} is not in the checkpoint", Quoted(key));
        let offer = self.tensors.get_mut(key).ok_or_else(absent)?;
        offer.consumed = true;
        Ok(offer.recipe.clone())
    }

    fn transpose(&mut self, load: &Load, mismatch: &mut Mismatch) -> Result<()> {
        if load.transpose.is_empty() {
            return Ok(());
        }
        let keys = self.tensors.keys().chain(self.unlisted.keys());
        for pattern in load.transpose.unmatched(keys.map(|key| &**key)) {
            mismatch.unfit(pattern, "no key to transpose matches it".into());
        }
        for (key, offer) in self.tensors.iter_mut().chain(&mut self.unlisted) {
            if offer.recipe.shape().len() > 1 && load.transpose.matches(key) {
                offer.recipe.transpose()?;
                // It stays tied to those of its keys that are transposed too.
                offer.id += self.ids;
            }
        }
        self.ids *= 2;
        Ok(())
    }
}

/// Refuses a pattern with a `*` or a set of indices that nothing would fill.
fn check_wildcards(load: &Load) -> Result<()> {
    let check = |from: &Pattern, to: &Pattern| {
        if to.wildcards() > from.wildcards() {
            let (from, to) = (Quoted(from.as_str()), Quoted(to.as_str()));
            bail!(InvalidInput, "{to} has more `*` than {from}, from which they are filled");
        }
        if to.has_indices() {
            let to = Quoted(to.as_str());
            bail!(InvalidInput, "{to} has to name one key, so it cannot hold `{{..}}`; use `*`");
        }
        Ok(())
    };
    for rename in &load.renames {
        if let Rename::Pattern(from, to) = rename {
            check(from, to)?;
        }
    }
    for (path, source) in &load.sources {
        let keys: Vec<_> = source.keys().into_iter().map(Pattern::new).collect();
        if let Some(first) = keys.first() {
            keys.iter().chain([path]).try_for_each(|pattern| check(first, pattern))?;
        }
    }
    Ok(())
}
