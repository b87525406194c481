//! A load that first gives the tree's containers the checkpoint's structure.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::panic::{self, AssertUnwindSafe};

use super::expansion::Expanded;
use super::mismatch::Mismatch;
use super::selection::Selection;
use super::{Load, LoadReport, Origin, Reader};
use crate::catalog::Catalog;
use crate::error::Result;
use crate::path::joined;
use crate::tree::{self, DeviceResident, Growth, Inventory, Item, Offer, saved_keys};
use crate::value::Plain;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Resize {
    Add,
    AddAndRemove,
}

pub(super) fn fill(
    load: &Load,
    resize: Resize,
    tree: &mut (impl DeviceResident + ?Sized),
    reader: Option<Reader<'_>>,
) -> Result<LoadReport> {
    let catalog = load.open()?;
    let _hold = tree::hold(tree)?;
    let mut growth = plan(load, resize, &catalog, tree)?;
    let load = Load { origin: Origin::Open(catalog), variant: None, ..load.clone() };
    let loaded = panic::catch_unwind(AssertUnwindSafe(|| {
        growth.walk(tree)?;
        let surplus = growth.surplus_keys();
        let mut load = load;
        surplus.iter().for_each(|&key| load.allow_missing.add_exact(key.into()));
        let mut report = load.fill_leaves(tree, reader)?;
        report.missing.retain(|key| !surplus.contains(&**key));
        Ok(report)
    }));
    let finished = growth.finish(tree, matches!(loaded, Ok(Ok(_))));
    loaded
        .unwrap_or_else(|payload| panic::resume_unwind(payload))
        .and_then(|it| finished.map(|()| it))
}

fn plan(
    load: &Load,
    resize: Resize,
    catalog: &Catalog,
    tree: &(impl DeviceResident + ?Sized),
) -> Result<Growth> {
    let Inventory { leaves, values, declared } = Inventory::take(tree, |_, _| Ok(()))?;
    let expanded = Expanded::for_leaves(load, catalog, &leaves);
    let selection = Selection::new(load, catalog, expanded, &mut Mismatch::default())?;
    let tensors = selection.unconsumed().map(|(key, tensor)| (key.into(), Offer::Tensor(tensor)));
    let mut offers: BTreeMap<String, _> = tensors.collect();
    for (key, value) in &selection.values {
        add_inner(key, value, &mut offers);
        offers.insert(key.to_string(), Offer::Value);
    }

    let mut keys_of = HashMap::<usize, usize>::new();
    selection.unconsumed().for_each(|(_, tensor)| *keys_of.entry(tensor).or_default() += 1);
    // A leaf whose key is another name for a tensor that the tree holds elsewhere gives way to the tie.
    let aliases: HashSet<_> = declared
        .yielding_aliases
        .iter()
        .filter(|key| matches!(offers.get(*key), Some(Offer::Tensor(it)) if keys_of[it] > 1))
        .collect();
    let mut growth = Growth::default();
    for names in leaves.iter().map(|leaf| &leaf.names).chain(values.iter().map(|(names, ())| names))
    {
        for (n, key) in saved_keys(names).enumerate() {
            let stays =
                resize == Resize::Add || load.allow_missing.matches(key) || load.ignores(key);
            growth.own.insert(
                key.into(),
                stays || (offers.contains_key(key) && !aliases.contains(&key.to_owned())),
            );
            // An alias whose key has a tensor of its own may get a leaf of its own.
            if n == 0 || !matches!(offers.get(key), Some(Offer::Tensor(it)) if keys_of[it] == 1) {
                offers.remove(key);
            }
        }
    }
    let mut devices =
        leaves.iter().filter(|leaf| !leaf.as_leaf().is_kept_on_host()).map(Item::device_to_fill);
    growth.device = devices.next().filter(|&first| devices.all(|device| device == first));
    growth.offers = offers;
    Ok(growth)
}

/// Python keeps a list of plain dicts as one value, and a list of structs may want each of them.
fn add_inner(key: &str, value: &Plain, offers: &mut BTreeMap<String, Offer>) {
    const LONGEST_KEY: usize = 256;
    let mut add = |name: &str, item: &Plain| {
        let key = joined(key, name);
        add_inner(&key, item, offers);
        offers.entry(key.into_owned()).or_insert(Offer::Inner);
    };
    match value {
        _ if key.len() > LONGEST_KEY => {}
        Plain::Seq(items) => {
            let dicts = items.iter().enumerate().filter(|(_, item)| matches!(item, Plain::Map(_)));
            dicts.for_each(|(n, item)| add(&n.to_string(), item));
        }
        Plain::Map(entries) => entries.iter().for_each(|(name, item)| {
            if let Plain::Str(name) = name {
                add(name, item);
            }
        }),
        _ => {}
    }
}
