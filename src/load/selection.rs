//! A checkpoint as a [`Load`]'s options present it: renamed, filtered, sliced and transposed.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use foldhash::fast::RandomState;
use indexmap::IndexMap;
use indexmap::map::Entry;

use super::expansion::Expanded;
use super::mismatch::Mismatch;
use super::rename::Rename;
use super::sharding::Shard;
use super::{Load, Sharding, Source, filters};
use crate::catalog::Catalog;
use crate::catalog::read::Recipe;
use crate::error::{Quoted, Result, bail, err};
use crate::path::Pattern;
use crate::tree::{Item, saved_keys};
use crate::value::Plain;

/// What one key stands for.
#[derive(Clone, Copy)]
pub(super) struct Selected {
    /// As in the catalog, keys that have the same number are tied.
    pub tensor: usize,
    /// A [`Source`] reads it.
    pub consumed: bool,
}

pub(super) struct Selection<'a> {
    catalog: &'a Catalog,
    /// The tensors that the options make. They are numbered after the catalog's.
    made: Vec<Recipe>,
    /// The number from which on they are parts for one rank.
    first_part: usize,
    pub tensors: IndexMap<Cow<'a, str>, Selected, RandomState>,
    pub values: IndexMap<Cow<'a, str>, &'a Plain>,
    pub settings: BTreeMap<String, Plain>,
    /// Metadata entries that may be aliases. Each counts as one only if a leaf has its name.
    unlisted: IndexMap<Cow<'a, str>, Selected>,
    pub ignored: Vec<Cow<'a, str>>,
}

impl Selected {
    fn new(tensor: usize) -> Self {
        Self { tensor, consumed: false }
    }
}

impl<'a> Selection<'a> {
    /// Applies the options, and adds to `mismatch` where they do not fit the checkpoint.
    pub fn new(
        load: &Load,
        catalog: &'a Catalog,
        expanded: Expanded<'a>,
        mismatch: &mut Mismatch,
    ) -> Result<Self> {
        check_wildcards(load)?;
        filters::check(load, catalog)?;
        let mut selection = Self {
            tensors: IndexMap::with_capacity_and_hasher(catalog.entries.len(), Default::default()),
            values: IndexMap::new(),
            settings: BTreeMap::new(),
            unlisted: IndexMap::new(),
            ignored: Vec::new(),
            catalog,
            made: Vec::new(),
            first_part: usize::MAX,
        };
        let Expanded { weights, hidden } = expanded;
        let mut made_keys = Vec::new();
        for (n, entry) in catalog.entries.iter().enumerate() {
            if hidden.is_empty() || !hidden.contains(&n) {
                selection.add(load, (&entry.key, entry.tensor), &made_keys, mismatch);
            }
        }
        for (key, weight) in weights {
            made_keys.push(key);
            selection.add(load, (key, selection.tensor_count()), &made_keys, mismatch);
            selection.made.push(weight.recipe.clone());
        }
        for (stored, value) in &catalog.values {
            let Some(key) = selection.admit(load, stored) else { continue };
            if selection.tensors.contains_key(&key) || selection.values.contains_key(&key) {
                mismatch.unfit(&key, format!("{} and another key get this name", Quoted(stored)));
            } else {
                selection.values.insert(key, value);
            }
        }
        for (stored, setting) in &catalog.settings {
            let Some(key) = load.key_for(stored) else { continue };
            selection.settings.insert(key.into_owned(), setting.clone());
        }
        for (stored, tensor) in catalog.possible_aliases() {
            selection.unlisted.extend(load.key_for(stored).map(|key| (key, Selected::new(tensor))));
        }
        selection.add_sources(load, mismatch);
        selection.transpose(load, mismatch)?;
        Ok(selection)
    }

    /// Cuts each tensor down to the part that the load's rank holds. `leaves` may have further
    /// names for a key.
    pub fn shard(&mut self, load: &Load, leaves: &[Item]) -> Result<()> {
        let Some(&Shard { rank, ranks, ref sharding }) = load.shard.as_ref() else { return Ok(()) };
        if rank >= ranks {
            bail!(InvalidInput, "there is no rank {rank} among {ranks}");
        }
        let mut keys = IndexMap::<usize, Vec<&str>>::new();
        self.unconsumed().for_each(|(key, tensor)| keys.entry(tensor).or_default().push(key));
        for names in leaves.iter().map(|leaf| &leaf.names).filter(|names| names.len() > 1) {
            for (_, tensor) in saved_keys(names).filter_map(|key| self.tensor(key)) {
                keys.entry(tensor).or_default().extend(saved_keys(names));
            }
        }
        let (mut parts, mut numbers) = (Vec::new(), HashMap::new());
        for (tensor, keys) in keys {
            let mut recipe = self.recipe(tensor).clone();
            let Some(axis) = sharding.axis(keys.iter().copied(), recipe.shape())? else { continue };
            recipe
                .slice(axis, Sharding::chunk(recipe.shape()[axis], rank, ranks))
                .map_err(|it| it.at(keys[0]))?;
            numbers.insert(tensor, self.tensor_count() + parts.len());
            parts.push(recipe);
        }
        sharding.check_used(!parts.is_empty())?;
        self.first_part = self.tensor_count();
        self.made.extend(parts);
        for Selected { tensor, .. } in self.tensors.values_mut().chain(self.unlisted.values_mut()) {
            *tensor = numbers.get(tensor).copied().unwrap_or(*tensor);
        }
        Ok(())
    }

    /// Whether the tensor at `key` is this rank's part, and differs on other ranks.
    pub fn is_part(&self, key: &str) -> bool {
        self.tensor(key).is_some_and(|(_, tensor)| tensor >= self.first_part)
    }

    /// One more than the highest number of a tensor.
    pub fn tensor_count(&self) -> usize {
        self.catalog.entries.len() + self.made.len()
    }

    pub fn recipe(&self, tensor: usize) -> &Recipe {
        let stored = &self.catalog.entries;
        stored.get(tensor).map_or_else(|| &self.made[tensor - stored.len()], |it| &it.recipe)
    }

    /// The tensor for a leaf that asks for `key`.
    pub fn tensor(&self, key: &str) -> Option<(&str, usize)> {
        let found = self.tensors.get_key_value(key).or_else(|| self.unlisted.get_key_value(key));
        found.map(|(key, selected)| (&**key, selected.tensor))
    }

    /// The keys that no [`Source`] reads, each with its tensor.
    pub fn unconsumed(&self) -> impl Iterator<Item = (&str, usize)> {
        self.tensors.iter().filter(|(_, it)| !it.consumed).map(|(key, it)| (&**key, it.tensor))
    }

    /// Offers a tensor under the new name of its key. `made` has the keys of those made so far.
    #[inline]
    fn add(
        &mut self,
        load: &Load,
        (stored, tensor): (&'a str, usize),
        made: &[&str],
        mismatch: &mut Mismatch,
    ) {
        let Some(key) = self.admit(load, stored) else { return };
        match self.tensors.entry(key) {
            Entry::Vacant(vacant) => _ = vacant.insert(Selected::new(tensor)),
            Entry::Occupied(taken) if taken.get().tensor == tensor => {}
            Entry::Occupied(taken) => {
                let (entries, other) = (&self.catalog.entries, taken.get().tensor);
                let first =
                    entries.get(other).map_or_else(|| made[other - entries.len()], |it| &it.key);
                let (first, second) = (Quoted(first), Quoted(stored));
                mismatch.unfit(taken.key(), format!("both {first} and {second} get this name"));
            }
        }
    }

    /// The new name of a stored key, unless the options drop it. An ignored one is noted.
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
            self.tensors.insert(path.into(), Selected::new(self.tensor_count()));
            self.made.push(recipe);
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

    fn consume(&mut self, key: &str) -> Result<Recipe> {
        let absent = || err!(Mismatch, "its source {} is not in the checkpoint", Quoted(key));
        let selected = self.tensors.get_mut(key).ok_or_else(absent)?;
        selected.consumed = true;
        let tensor = selected.tensor;
        Ok(self.recipe(tensor).clone())
    }

    fn transpose(&mut self, load: &Load, mismatch: &mut Mismatch) -> Result<()> {
        if load.transpose.is_empty() {
            return Ok(());
        }
        let keys = self.tensors.keys().chain(self.unlisted.keys());
        for pattern in load.transpose.unmatched(keys.map(|key| &**key)) {
            mismatch.unfit(pattern, "no key to transpose matches it".into());
        }
        // Each tensor is transposed once, so tied keys that all match stay tied.
        let mut transposed = HashMap::new();
        let matching = self.tensors.iter().chain(&self.unlisted).filter(|(key, it)| {
            self.recipe(it.tensor).shape().len() > 1 && load.transpose.matches(key)
        });
        for tensor in matching.map(|(_, it)| it.tensor).collect::<BTreeSet<_>>() {
            let mut recipe = self.recipe(tensor).clone();
            recipe.transpose()?;
            transposed.insert(tensor, self.tensor_count());
            self.made.push(recipe);
        }
        for (key, Selected { tensor, .. }) in self.tensors.iter_mut().chain(&mut self.unlisted) {
            if let Some(&new) = transposed.get(tensor).filter(|_| load.transpose.matches(key)) {
                *tensor = new;
            }
        }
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
