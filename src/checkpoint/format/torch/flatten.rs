//! Giving each tensor and value in a pickle the dotted key of its place.

use std::collections::{HashMap, HashSet};
use std::fmt::Write;
use std::mem;

use super::Storages;
use super::tensor::{self, Tensor};
use crate::checkpoint::catalog::{Catalog, Entry, Skipped, View};
use crate::checkpoint::format::pickle::{Pickle, Value};
use crate::checkpoint::format::{Format, numpy, records};
use crate::checkpoint::plain::Plain;
use crate::error::{Result, bail};
use crate::limits;

pub(super) fn catalog(
    format: Format,
    pickle: &Pickle<'_>,
    storages: Storages<'_>,
) -> Result<Catalog> {
    let mut walk = Walk {
        pickle,
        storages,
        catalog: Catalog::new(format),
        key: String::new(),
        open: Vec::new(),
        holders: HashMap::new(),
        plain_only: false,
    };
    if let Some(value) = walk.visit(pickle.root)? {
        walk.list_value(value)?;
    }
    pickle.check_charges()?;
    Ok(Catalog { blobs: walk.storages.blobs, ..walk.catalog })
}

struct Walk<'p, 'a> {
    pickle: &'p Pickle<'a>,
    storages: Storages<'p>,
    catalog: Catalog,
    key: String,
    /// The containers around the current place.
    open: Vec<Value<'a>>,
    /// The first entry with each view.
    holders: HashMap<View, usize>,
    /// Nothing is being listed: we only ask whether something is a plain value.
    plain_only: bool,
}

/// A container's item, with the key or the index that it has there.
type Child<'a> = (Plain, Value<'a>);

impl<'a> Walk<'_, 'a> {
    /// Returns `value` if it is plain throughout. Otherwise lists its parts in the catalog.
    fn visit(&mut self, value: Value<'a>) -> Result<Option<Plain>> {
        let pickle = self.pickle;
        self.charge(2 * size_of::<Plain>())?;
        if let Some(plain) = pickle.scalar(value).or_else(|| numpy::unpickle(pickle, value)) {
            return Ok(Some(plain));
        }
        match tensor::recognise(pickle, &self.storages, value).map_err(|e| e.at(&self.key))? {
            Some(Tensor::Dense(view)) => self.list_tensor(view)?,
            Some(Tensor::Unreadable(kind)) => self.list_skipped(kind, true)?,
            None if self.open.contains(&value) => {
                self.list_skipped("circular reference".into(), false)?
            }
            None if self.open.len() == limits::NESTING => {
                bail!(Limit, "the pickle is nested more than {} levels deep", limits::NESTING)
            }
            None => {
                self.open.push(value);
                let plain = self.visit_inside(value)?;
                self.open.pop();
                return Ok(plain);
            }
        }
        Ok(None)
    }

    fn visit_inside(&mut self, value: Value<'a>) -> Result<Option<Plain>> {
        let pickle = self.pickle;
        if let Some(items) = pickle.sequence(value) {
            let children = (0..).map(Plain::Int).zip(items.iter().copied());
            let items = self.visit_children(children, true)?;
            let mut items = items.map(|items| Vec::from_iter(items.into_iter().map(|(_, v)| v)));
            items.iter_mut().for_each(Vec::shrink_to_fit);
            return Ok(items.map(Plain::Seq));
        }
        if let Some(pairs) = pickle.pairs(value) {
            let children = self.with_keys(&pairs)?;
            // The outermost dict is always taken apart: its keys are the file's.
            let may_stay_whole = children.len() == pairs.len() && self.open.len() > 1;
            return Ok(self.visit_children(children, may_stay_whole)?.map(Plain::Map));
        }
        if !self.plain_only {
            let attributes = pickle.pairs(pickle.state(value)).unwrap_or_default();
            match module_items(pickle, &attributes) {
                Some(pairs) => {
                    let children = self.with_keys(&pairs)?;
                    self.visit_children(children, false)?;
                }
                None => self.pass_over(value, &attributes)?,
            }
        }
        Ok(None)
    }

    /// Returns the children if all are plain and `whole` allows it. Otherwise lists them.
    fn visit_children(
        &mut self,
        children: impl IntoIterator<Item = Child<'a>>,
        mut whole: bool,
    ) -> Result<Option<Vec<(Plain, Plain)>>> {
        let mut plain = Vec::new();
        for (name, child) in children {
            match self.under(&name, |walk| walk.visit(child))? {
                Some(value) => plain.push((name, value)),
                None => whole = false,
            }
        }
        if whole {
            plain.shrink_to_fit();
            return Ok(Some(plain));
        }
        for (name, value) in plain {
            self.under(&name, |walk| walk.list_value(value))?;
        }
        Ok(None)
    }

    /// The items of a dict whose keys can be spelled.
    fn with_keys(&mut self, pairs: &[[Value<'a>; 2]]) -> Result<Vec<Child<'a>>> {
        let mut children = Vec::with_capacity(pairs.len());
        for &[key, value] in pairs {
            match self.as_plain(key)? {
                Some(name) => children.push((name, value)),
                None => self.list_skipped("dict item with an object for its key".into(), false)?,
            }
        }
        Ok(children)
    }

    /// Reports an unknown object. Its plain attributes stay readable: they are often a run's settings.
    fn pass_over(&mut self, value: Value<'a>, attributes: &[[Value<'a>; 2]]) -> Result<()> {
        self.list_skipped(self.pickle.type_name(value), false)?;
        let mut plain = Vec::new();
        for &[name, attribute] in attributes {
            plain.extend(self.as_plain(name)?.zip(self.as_plain(attribute)?));
        }
        if plain.is_empty() { Ok(()) } else { self.list_value(Plain::Map(plain)) }
    }

    fn as_plain(&mut self, value: Value<'a>) -> Result<Option<Plain>> {
        let before = mem::replace(&mut self.plain_only, true);
        let plain = self.visit(value);
        self.plain_only = before;
        plain
    }

    /// Runs `step` with `name` added to the key.
    fn under<T>(&mut self, name: &Plain, step: impl FnOnce(&mut Self) -> T) -> T {
        let len = self.key.len();
        if self.open.len() > 1 {
            self.key.push('.');
        }
        spell(name, &mut self.key);
        let result = step(self);
        self.key.truncate(len);
        result
    }

    fn list_tensor(&mut self, view: View) -> Result<()> {
        if let Some(key) = self.key_to_list(size_of::<Entry>() + size_of::<View>())? {
            let here = self.catalog.entries.len();
            let holder = *self.holders.entry(view.clone()).or_insert(here);
            let alias_of = (holder != here).then_some(holder);
            self.catalog.entries.push(Entry { key, view: view.simplified(), alias_of });
        }
        Ok(())
    }

    fn list_value(&mut self, value: Plain) -> Result<()> {
        if let Some(key) = self.key_to_list(size_of::<(String, Plain)>())? {
            records::push_value(&mut self.catalog, key, value);
        }
        Ok(())
    }

    fn list_skipped(&mut self, kind: String, is_tensor: bool) -> Result<()> {
        if let Some(key) = self.key_to_list(size_of::<Skipped>() + kind.len())? {
            self.catalog.skipped.push(Skipped { key, kind, is_tensor });
        }
        Ok(())
    }

    /// The key for an item of `bytes` that is about to be listed, unless nothing is to be.
    fn key_to_list(&self, bytes: usize) -> Result<Option<String>> {
        self.charge(bytes + self.key.len())?;
        Ok((!self.plain_only).then(|| self.key.clone()))
    }

    fn charge(&self, bytes: usize) -> Result<()> {
        self.pickle.charge(bytes);
        self.pickle.check_charges()
    }
}

/// If these are the attributes of a whole `nn.Module`, what its `state_dict()` would walk.
fn module_items<'a>(
    pickle: &Pickle<'a>,
    attributes: &[[Value<'a>; 2]],
) -> Option<Vec<[Value<'a>; 2]>> {
    let attribute =
        |name| attributes.iter().find(|[key, _]| *key == Value::Str(name)).map(|&[_, value]| value);
    // Past the limit no more names are hashed, and the walk goes on to fail.
    let text = |value| {
        let Value::Str(text) = value else { return None };
        pickle.charge(text.len());
        pickle.check_charges().is_ok().then_some(text)
    };
    let mut items = Vec::new();
    for group in ["_parameters", "_buffers", "_modules"] {
        items.extend_from_slice(&pickle.pairs(attribute(group)?)?);
    }
    let unsaved = attribute("_non_persistent_buffers_set").and_then(|set| pickle.sequence(set));
    let unsaved = unsaved.unwrap_or_default();
    pickle.charge(size_of_val(unsaved));
    let unsaved: HashSet<_> = unsaved.iter().filter_map(|&name| text(name)).collect();
    items.retain(|&[name, item]| {
        item != Value::None && text(name).is_none_or(|name| !unsaved.contains(name))
    });
    Some(items)
}

/// Writes a dict's key much as Python's `str` would.
fn spell(name: &Plain, key: &mut String) {
    // Writing to a string cannot fail.
    _ = match name {
        Plain::Str(text) => key.write_str(text),
        Plain::Bytes(bytes) => key.write_str(&String::from_utf8_lossy(bytes)),
        Plain::Int(number) => write!(key, "{number}"),
        Plain::Bool(flag) => key.write_str(if *flag { "True" } else { "False" }),
        Plain::Null => key.write_str("None"),
        Plain::Seq(items) => {
            key.push('(');
            for (index, item) in items.iter().enumerate() {
                key.push_str(if index == 0 { "" } else { ", " });
                spell(item, key);
            }
            key.write_str(")")
        }
        other => key.write_str(&other.to_text()),
    };
}
