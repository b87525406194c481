//! Accounting for the tensor data that the walk of a pickle gave no key.
//!
//! The walk notes each place that it does not enter, such as a module's plain attribute. This
//! searches those places, and then names each storage that is still not accounted for.

use std::collections::HashSet;
use std::ops::Range;

use super::storage::{Storage, Storages};
use super::tensor::{self, Tensor};
use crate::catalog::{Skipped, View};
use crate::error::Result;
use crate::format::numpy;
use crate::format::pickle::{Pickle, Value};

/// How a place that was not entered belongs to the object around it.
#[derive(Clone, Copy)]
pub(super) enum Place<'a> {
    Inside(Value<'a>),
    /// An attribute of a module that is no parameter, buffer or submodule.
    BesideStateOf(Value<'a>),
    /// The value of a dict's item, whose key is this object.
    UnderKey(Value<'a>),
}

pub(super) struct Hidden<'p, 'a> {
    pickle: &'p Pickle<'a>,
    storages: &'p Storages<'p>,
    /// For each [`Pickle::node`], whether it has a key, or was searched and holds no data.
    accounted: Vec<bool>,
    /// The views that have keys, and skip some bytes between their first and their last.
    keyed_sparse: HashSet<View>,
    /// The blob and the byte range of each other view with a key. Merged before the search.
    keyed_ranges: Vec<(usize, Range<u64>)>,
    /// For each blob, whether something that has a key, or is listed as unreadable, refers to it.
    is_named: Vec<bool>,
    /// What the catalog lists as skipped already, with all that is in it.
    listed: Vec<Value<'a>>,
    places: Vec<(String, Place<'a>, Value<'a>)>,
}

impl<'p, 'a> Hidden<'p, 'a> {
    pub fn new(pickle: &'p Pickle<'a>, storages: &'p Storages<'p>) -> Self {
        Self {
            pickle,
            storages,
            accounted: vec![false; pickle.nodes()],
            keyed_sparse: HashSet::new(),
            keyed_ranges: Vec::new(),
            is_named: vec![false; storages.blobs.len()],
            listed: Vec::new(),
            places: Vec::new(),
        }
    }

    /// Notes that the walk has come to `value`. The walk lists its parts, so no search enters it.
    pub fn walked(&mut self, value: Value<'a>) {
        if let Some(node) = self.pickle.node(value) {
            self.accounted[node] = true;
        }
    }

    /// Notes a view that has a key.
    pub fn keyed(&mut self, view: &View) {
        if view.has_gaps() {
            self.keyed_sparse.insert(view.clone().simplified());
        } else {
            self.keyed_ranges.push((view.blob, view.bytes()));
        }
        self.is_named[view.blob] = true;
    }

    /// Notes that the catalog lists `value` as skipped, so that its data needs no other name.
    pub fn listed(&mut self, value: Value<'a>) {
        self.listed.push(value);
    }

    /// Notes that the walk passes by `value` at `key`.
    pub fn passed(&mut self, key: &str, place: Place<'a>, value: Value<'a>) {
        if self.pickle.node(value).is_some() && self.pickle.global(value).is_none() {
            self.pickle.charge(key.len() + size_of::<(String, Place<'_>, Value<'_>)>());
            self.places.push((key.into(), place, value));
        }
    }

    /// Adds all that holds data and has no key to `skipped`. A storage is named as a file in `folder`.
    pub fn report(mut self, folder: &str, skipped: &mut Vec<Skipped>) -> Result<()> {
        let pickle = self.pickle;
        self.keyed_ranges.sort_unstable_by_key(|(blob, range)| (*blob, range.start));
        self.keyed_ranges.dedup_by(|(blob, next), (own, range)| {
            let touches = blob == own && next.start <= range.end;
            range.end = if touches { range.end.max(next.end) } else { range.end };
            touches
        });
        for value in std::mem::take(&mut self.listed) {
            if let Some(node) = pickle.node(value) {
                self.accounted[node] = false;
            }
            self.search(value)?;
        }
        let (mut found, mut keys) = (Vec::new(), HashSet::new());
        for (key, place, value) in std::mem::take(&mut self.places) {
            let (Some(what), searched) = self.search(value)? else { continue };
            // Another place may hold the same data, and the user may leave only one of them out.
            searched.into_iter().for_each(|node| self.accounted[node] = false);
            let (how, holder) = match place {
                Place::Inside(holder) => ("inside", holder),
                Place::BesideStateOf(module) => ("outside the state dict of", module),
                Place::UnderKey(object) => ("under a dict key of type", object),
            };
            let kind = format!("{what} {how} {}", pickle.type_name(holder));
            pickle.charge(kind.len());
            if keys.insert(key.clone()) {
                found.push(Skipped { key, kind, is_tensor: true });
            }
        }
        // An object that holds data is listed once, for that.
        skipped.retain(|other| other.is_tensor || !keys.contains(&other.key));
        skipped.append(&mut found);

        let is_lost = |blob: usize| !self.is_named[blob] && self.storages.blobs[blob].len > 0;
        let mut lost: Vec<_> = self.storages.by_key.iter().filter(|(_, n)| is_lost(**n)).collect();
        lost.sort_unstable_by_key(|&(_, blob)| blob);
        skipped.extend(lost.into_iter().map(|(key, _)| Skipped {
            key: format!("{folder}/{key}"),
            kind: "storage that no key leads to".into(),
            is_tensor: true,
        }));
        Ok(())
    }

    /// What kind of data `start` holds that has no key, and the nodes that were searched for it.
    fn search(&mut self, start: Value<'a>) -> Result<(Option<String>, Vec<usize>)> {
        let pickle = self.pickle;
        let (mut has_tensor, mut rarer, mut searched) = (false, None, Vec::new());
        // Each value goes with the unreadable tensor around it, whose kind is the better cause, and
        // with whether the nearest tensor around it only refers to data that has a key.
        let mut pending = vec![(start, None, false)];
        while let Some((value, mut around, mut is_keyed)) = pending.pop() {
            pickle.spend(size_of::<(Value<'_>, Option<Value<'_>>)>())?;
            let Some(node) = pickle.node(value).filter(|&node| !self.accounted[node]) else {
                continue;
            };
            let storage = Storage::parse(pickle, value);
            let is_embedded = self.storages.embedded.contains_key(&node);
            // Another tensor may view other bytes of the same storage.
            self.accounted[node] = storage.is_none() && !is_embedded;
            searched.push(node);
            if storage.is_some() || is_embedded {
                if storage.is_none_or(|storage| self.name_storage(&storage)) && !is_keyed {
                    has_tensor = true;
                    rarer = rarer.or_else(|| self.unreadable_kind(around?));
                }
            } else if numpy::is_array(pickle, value) {
                rarer = rarer.or_else(|| Some(pickle.type_name(value)));
            } else {
                around = around.or_else(|| self.unreadable_kind(value).map(|_| value));
                match tensor::recognise(pickle, self.storages, value) {
                    Ok(Some(Tensor::Dense(view, _))) => is_keyed = self.is_keyed(&view),
                    Ok(Some(Tensor::Computed(recipe))) => {
                        is_keyed = recipe.views().all(|view| self.is_keyed(view))
                    }
                    _ => {}
                }
                pending.extend(pickle.parts(value).map(|part| (part, around, is_keyed)));
            }
        }
        Ok((rarer.or_else(|| has_tensor.then(|| "tensor".into())), searched))
    }

    /// Tells whether `storage` has data that no key covers.
    fn name_storage(&mut self, storage: &Storage<'_>) -> bool {
        let Some(&blob) = self.storages.by_key.get(storage.key) else { return true };
        self.is_named[blob] = true;
        !self.covers(blob, 0..self.storages.blobs[blob].len)
    }

    fn is_keyed(&self, view: &View) -> bool {
        self.covers(view.blob, view.bytes())
            || self.keyed_sparse.contains(&view.clone().simplified())
    }

    /// Whether keys lead to all of these bytes.
    fn covers(&self, blob: usize, bytes: Range<u64>) -> bool {
        let after =
            self.keyed_ranges.partition_point(|(own, it)| (*own, it.start) <= (blob, bytes.start));
        let before = self.keyed_ranges[..after].last();
        bytes.is_empty()
            || before.is_some_and(|(own, range)| *own == blob && range.end >= bytes.end)
    }

    fn unreadable_kind(&self, value: Value<'a>) -> Option<String> {
        match tensor::recognise(self.pickle, self.storages, value) {
            Ok(Some(Tensor::Unreadable(kind))) => {
                self.pickle.charge(kind.len());
                Some(kind)
            }
            _ => None,
        }
    }
}
