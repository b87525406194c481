//! Containers that take their structure from a checkpoint.
//!
//! One walk adds what the checkpoint has, and notes what it lacks. After the load a second walk
//! removes the latter, or after a failure the former. So nothing is lost before all has been read.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::mem;
use std::ops::Bound;

use super::visitor::Each;
use super::{DeviceResident, Inventory, LeafMut, WalkerMut, saved_keys};
use crate::device::Device;
use crate::error::{Result, bail};
use crate::path::{KeyPath, below, index, joined, prefixes};

/// A list may have this many items for each that the checkpoint has: `Sequential` numbers its
/// activations too. So a short key cannot ask for much memory.
const ITEMS_FOR_EACH_STORED: usize = 16;

/// What a checkpoint has under a key that the tree lacks.
#[derive(Clone, Copy)]
pub(crate) enum Offer {
    /// Keys that have the same number are tied.
    Tensor(usize),
    Value,
    /// A place inside a value.
    Inner,
}

/// A child's path, and the type of its container, since an `Option` adds nothing to a path.
type Child = (String, &'static str);

#[derive(Default)]
pub(crate) struct Growth {
    pub offers: BTreeMap<String, Offer>,
    /// The tree's keys, and whether each has to stay.
    pub own: BTreeMap<String, bool>,
    /// Where new leaves go.
    pub device: Option<Device>,
    added: HashSet<Child>,
    surplus: HashSet<Child>,
    task: Task,
}

/// What a walk is for.
#[derive(Default)]
enum Task {
    #[default]
    Add,
    Remove(HashSet<Child>),
    /// Collects the paths of a blank's containers.
    List(BTreeSet<String>),
}

impl Growth {
    pub fn walk(&mut self, tree: &mut (impl DeviceResident + ?Sized)) -> Result<()> {
        let visitor = &mut Each(|_: &KeyPath, _: LeafMut<'_>| Ok(()));
        let mut walker = WalkerMut::new(visitor);
        walker.growth = Some(self);
        tree.walk_mut(&mut walker)
    }

    /// The keys of what the checkpoint lacks, which goes once the load is done.
    pub fn surplus_keys(&self) -> BTreeSet<&str> {
        self.surplus
            .iter()
            .flat_map(|(path, _)| at_or_below(&self.own, path).map(|(key, _)| key))
            .collect()
    }

    pub fn finish(
        &mut self,
        tree: &mut (impl DeviceResident + ?Sized),
        is_loaded: bool,
    ) -> Result<()> {
        self.task =
            Task::Remove(mem::take(if is_loaded { &mut self.surplus } else { &mut self.added }));
        self.walk(tree)
    }
}

fn at_or_below<'a, T>(
    map: &'a BTreeMap<String, T>,
    path: &str,
) -> impl Iterator<Item = (&'a str, &'a T)> + use<'a, T> {
    let prefix = if path.is_empty() { String::new() } else { format!("{path}.") };
    let after = map.range::<str, _>((Bound::Excluded(&*prefix), Bound::Unbounded));
    let inside = after.take_while(move |(key, _)| key.starts_with(&prefix));
    map.get_key_value(path).into_iter().chain(inside).map(|(key, it)| (&**key, it))
}

/// One container during such a walk.
pub(crate) struct Site<'a> {
    pub(super) growth: &'a mut Growth,
    pub(super) path: &'a str,
    pub(super) container: &'static str,
}

impl Site<'_> {
    fn child(&self, name: &str) -> Child {
        (joined(self.path, name).into_owned(), self.container)
    }

    /// The checkpoint's keys from here on that the tree lacks.
    pub fn offers(&mut self) -> Vec<(String, Offer)> {
        match &mut self.growth.task {
            Task::Add => {}
            Task::Remove(_) => return Vec::new(),
            Task::List(containers) => _ = containers.insert(self.path.into()),
        }
        let offers = at_or_below(&self.growth.offers, self.path);
        offers.filter_map(|(key, &offer)| Some((below(key, self.path)?.into(), offer))).collect()
    }

    pub fn device(&self) -> Option<Device> {
        self.growth.device
    }

    pub fn note_added(&mut self, name: &str) {
        self.growth.added.insert(self.child(name));
    }

    /// Whether the child called `name` stays for now.
    pub fn keeps(&mut self, name: &str) -> bool {
        let child = self.child(name);
        if let Task::Remove(to_remove) = &self.growth.task {
            return !to_remove.contains(&child);
        }
        if self.is_surplus(&child.0) {
            self.growth.surplus.insert(child);
        }
        true
    }

    fn is_surplus(&self, path: &str) -> bool {
        let mut own = at_or_below(&self.growth.own, path).peekable();
        own.peek().is_some()
            && own.all(|(_, &stays)| !stays)
            && at_or_below(&self.growth.offers, path).next().is_none()
    }

    /// How many of a list's `len` items stay for now. Only the last ones can go.
    pub fn kept_len(&mut self, len: usize) -> usize {
        if matches!(self.growth.task, Task::Remove(_)) {
            return (0..len).find(|n| !self.keeps(&n.to_string())).unwrap_or(len);
        }
        let is_stored = |n: &usize| self.offers_any_from(*n);
        let lacking = (0..len).rev().take_while(|n| self.is_surplus(&self.child(&n.to_string()).0));
        let lacking: Vec<_> = lacking.collect();
        if lacking.last().is_some_and(|first| !is_stored(first)) {
            lacking.into_iter().for_each(|n| _ = self.keeps(&n.to_string()));
        }
        len
    }

    fn offers_any_from(&self, first: usize) -> bool {
        let mut rests = at_or_below(&self.growth.offers, self.path)
            .filter_map(|(key, _)| below(key, self.path));
        rests.any(|rest| first_index(rest).is_some_and(|n| n >= first))
    }

    pub fn new_items<T: DeviceResident>(&mut self, len: usize) -> Result<Vec<T>> {
        let stored: BTreeSet<_> =
            self.offers().iter().filter_map(|(rest, _)| first_index(rest)).collect();
        let Some(&last) = stored.last().filter(|&&last| last >= len) else { return Ok(Vec::new()) };
        if last - len >= ITEMS_FOR_EACH_STORED * stored.len() {
            bail!(
                Limit,
                "the checkpoint has item {last} of this list, and only {} in all",
                stored.len()
            );
        }
        (len..=last).map(|n| self.make(&n.to_string())).collect()
    }

    pub fn fit_option<T: DeviceResident>(mut self, option: &mut Option<T>) -> Result<()> {
        option.take_if(|_| !self.keeps(""));
        let offers = self.offers();
        if option.is_none() && !offers.is_empty() {
            // Other fields may share this path, if the option is flattened.
            let shape = Shape::of::<T>()?;
            if offers.iter().any(|(rest, _)| shape.as_ref().is_none_or(|shape| shape.takes(rest))) {
                *option = Some(self.make("")?);
            }
        }
        Ok(())
    }

    /// A map's key may hold dots. It ends at the first one after which a `T` has a use for the rest.
    pub fn new_entries<K, T: DeviceResident>(
        &mut self,
        mut names: HashSet<String>,
    ) -> Result<Vec<(K, T)>> {
        let offers = self.offers();
        let shape = if offers.is_empty() { None } else { Shape::of::<T>()? };
        let mut entries = Vec::new();
        for (rest, _) in offers.iter().filter(|(_, offer)| !matches!(offer, Offer::Inner)) {
            let takes = |name: &&str| {
                shape
                    .as_ref()
                    .is_none_or(|shape| below(rest, name).is_some_and(|inner| shape.takes(inner)))
            };
            if let Some(name) = prefixes(rest).skip(1).find(takes)
                && let Some(key) = parse_key(name)
                && names.insert(name.into())
            {
                entries.push((key, self.make(name)?));
            }
        }
        Ok(entries)
    }

    fn make<T: DeviceResident>(&mut self, name: &str) -> Result<T> {
        let Some(mut blank) = T::blank() else {
            let name = std::any::type_name::<T>();
            bail!(
                Mismatch,
                "the checkpoint has more here, and to grow, `{name}` needs `Default` and the derive; put a `Box` into a struct that has both"
            );
        };
        self.device().map_or(Ok(()), |device| blank.to_device(device).map(drop))?;
        self.note_added(name);
        Ok(blank)
    }
}

fn first_index(path: &str) -> Option<usize> {
    index(path.split('.').next()?)?.try_into().ok()
}

/// A key of one of the types that a path can spell. A map with other keys does not grow.
fn parse_key<K>(name: &str) -> Option<K> {
    /// `07` and `+7` parse too, but are not the path of the key 7.
    fn is_spelt(key: impl ToString, name: &str) -> bool {
        key.to_string() == name
    }
    let mut key = None::<K>;
    macro_rules! parse_as {
        ($($ty:ty),*) => {$(
            if let Ok(place) = castaway::cast!(&mut key, &mut Option<$ty>) {
                *place = name.parse().ok().filter(|parsed: &$ty| is_spelt(parsed, name));
            }
        )*};
    }
    parse_as!(String, usize, u64, u32, u16, u8, isize, i64, i32, i16, i8);
    key
}

/// The paths that a blank has a use for.
struct Shape {
    leaves: HashSet<String>,
    /// Those of containers and of values, below which more may lie.
    open: BTreeSet<String>,
}

impl Shape {
    fn of<T: DeviceResident>() -> Result<Option<Self>> {
        let Some(mut blank) = T::blank() else { return Ok(None) };
        let mut asking = Growth { task: Task::List(BTreeSet::new()), ..Growth::default() };
        asking.walk(&mut blank)?;
        let Inventory { leaves, values, .. } = Inventory::take(&blank, |_, _| Ok(()))?;
        let Task::List(mut open) = asking.task else { return Ok(None) };
        open.extend(values.iter().flat_map(|(names, ())| saved_keys(names)).map(String::from));
        let leaves = leaves.iter().flat_map(|leaf| saved_keys(&leaf.names)).map(String::from);
        Ok(Some(Self { leaves: leaves.collect(), open }))
    }

    fn takes(&self, path: &str) -> bool {
        self.leaves.contains(path) || prefixes(path).any(|outer| self.open.contains(outer))
    }
}
