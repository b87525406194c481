//! Giving each tensor and value in a pickle the dotted key of its place.

use std::collections::HashMap;
use std::mem;

use super::Storages;
use super::hidden::{Hidden, Place};
use super::key::spell;
use super::module::{self, Module};
use super::tensor::{self, Storage, Tensor};
use crate::catalog::read::Recipe;
use crate::catalog::{Catalog, Entry, Skipped, View};
use crate::error::{Result, bail};
use crate::format::pickle::{Pickle, Value};
use crate::format::{numpy, records};
use crate::limits;
use crate::value::Plain;

pub(super) fn catalog(pickle: &Pickle<'_>, storages: Storages<'_>) -> Result<Catalog> {
    let mut walk = Walk {
        pickle,
        storages: &storages,
        hidden: Hidden::new(pickle, &storages),
        catalog: Catalog::default(),
        key: String::new(),
        key_parts: 0,
        open: Vec::new(),
        holders: HashMap::new(),
        plain_only: false,
    };
    if let Some(value) = walk.visit(pickle.root)? {
        walk.list_value(value)?;
    }
    let Walk { hidden, mut catalog, .. } = walk;
    hidden.report(&mut catalog.skipped)?;
    pickle.check_charges()?;
    Ok(Catalog { blobs: storages.blobs, ..catalog })
}

struct Walk<'p, 'a> {
    pickle: &'p Pickle<'a>,
    storages: &'p Storages<'p>,
    hidden: Hidden<'p, 'a>,
    catalog: Catalog,
    key: String,
    key_parts: usize,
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
        pickle.spend(2 * size_of::<Plain>())?;
        if !self.plain_only {
            self.hidden.walked(value);
        }
        if let Some(plain) = pickle.scalar(value).or_else(|| numpy::unpickle(pickle, value)) {
            return Ok(Some(plain));
        }
        match tensor::recognise(pickle, self.storages, value).map_err(|e| e.at(&self.key))? {
            Some(Tensor::Dense(view, storage)) => self.list_tensor(value, view, storage)?,
            Some(Tensor::Unreadable(kind)) => self.list_data(value, kind, true)?,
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
            self.pass_extras(value);
            let children = (0..).map(Plain::Int).zip(items.iter().copied());
            let Some(items) = self.visit_children(children, true)? else { return Ok(None) };
            // Boxed, so that no spare capacity stays.
            let items: Box<[_]> = items.into_iter().map(|(_, item)| item).collect();
            return Ok(Some(Plain::Seq(items.into())));
        }
        if let Some(pairs) = pickle.pairs(value) {
            self.pass_extras(value);
            let children = self.with_keys(&pairs)?;
            // The outermost dict is always taken apart: its keys are the file's.
            let may_stay_whole = children.len() == pairs.len() && self.open.len() > 1;
            return Ok(self.visit_children(children, may_stay_whole)?.map(Plain::Map));
        }
        if self.plain_only {
            return Ok(None);
        }
        if numpy::is_array(pickle, value) || Storage::parse(pickle, value).is_some() {
            return self.list_data(value, pickle.type_name(value), true).map(|()| None);
        }
        self.pass(Place::Inside(value), pickle.makers(value));
        let attributes = pickle.pairs(pickle.state(value)).unwrap_or_else(|| {
            self.pass(Place::Inside(value), [pickle.state(value)]);
            Default::default()
        });
        match Module::recognise(pickle, value, &attributes) {
            Some(module) => self.visit_module(value, &module, &attributes)?,
            None => self.pass_over(value, &attributes)?,
        }
        Ok(None)
    }

    /// Lists a whole `nn.Module` as its `state_dict()` would.
    fn visit_module(
        &mut self,
        value: Value<'a>,
        module: &Module<'a>,
        attributes: &[[Value<'a>; 2]],
    ) -> Result<()> {
        let mut children = self.with_keys(&module.saved)?;
        let is_unnamed =
            |(name, _): &Child<'_>| matches!(name, Plain::Str(it) if it == module::UNNAMED);
        if let Some((_, wrapped)) = children.iter().position(is_unnamed).map(|n| children.remove(n))
            && let Some(plain) = self.visit(wrapped)?
        {
            self.list_value(plain)?;
        }
        self.visit_children(children, false)?;
        for (name, buffer) in self.with_keys(&module.unsaved)? {
            // The module itself says that this is no part of its state, so nothing is lost.
            self.under(&name, |walk| {
                walk.list_data(buffer, "non-persistent buffer".into(), false)
            })?;
        }
        for &[name, attribute] in attributes {
            self.pass_attribute(Place::BesideStateOf(value), name, attribute);
        }
        Ok(())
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
                None => {
                    let name = Plain::Str(format!("<{}>", self.pickle.type_name(key)));
                    self.under(&name, |walk| {
                        walk.pass(Place::UnderKey(key), [key, value]);
                        walk.list_skipped("dict item with an object for its key".into(), false)
                    })?;
                }
            }
        }
        Ok(children)
    }

    /// Reports an unknown object. Its plain attributes stay readable: they are often a run's settings.
    fn pass_over(&mut self, value: Value<'a>, attributes: &[[Value<'a>; 2]]) -> Result<()> {
        self.list_skipped(self.pickle.type_name(value), false)?;
        let mut plain = Vec::new();
        for &[name, attribute] in attributes {
            match self.as_plain(name)?.zip(self.as_plain(attribute)?) {
                Some(pair) => plain.push(pair),
                None => self.pass_attribute(Place::Inside(value), name, attribute),
            }
        }
        if plain.is_empty() { Ok(()) } else { self.list_value(Plain::Map(plain)) }
    }

    /// Notes `values` that the walk does not enter, to be searched for tensor data that has no key.
    fn pass(&mut self, place: Place<'a>, values: impl IntoIterator<Item = Value<'a>>) {
        if !self.plain_only {
            values.into_iter().for_each(|value| self.hidden.passed(&self.key, place, value));
        }
    }

    fn pass_attribute(&mut self, place: Place<'a>, name: Value<'a>, attribute: Value<'a>) {
        match self.pickle.check_charges().ok().and_then(|()| self.pickle.scalar(name)) {
            Some(name) => self.under(&name, |walk| walk.pass(place, [attribute])),
            None => self.pass(place, [name, attribute]),
        }
    }

    /// A subclass of a container or of a tensor can have arguments and attributes too.
    fn pass_extras(&mut self, value: Value<'a>) {
        let [callable, arguments] = self.pickle.makers(value);
        let parts = [callable, arguments, self.pickle.state(value)];
        if parts != [Value::None; 3] {
            // Under a key of their own, so that the user can leave them out and keep the rest.
            self.under(&Plain::Str("__dict__".into()), |walk| {
                walk.pass(Place::Inside(value), parts)
            });
        }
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
        if self.key_parts > 0 {
            self.key.push('.');
        }
        spell(name, &mut self.key);
        self.key_parts += 1;
        let result = step(self);
        self.key_parts -= 1;
        self.key.truncate(len);
        result
    }

    fn list_tensor(&mut self, value: Value<'a>, view: View, storage: Value<'a>) -> Result<()> {
        if let Some(key) = self.key_to_list(size_of::<Entry>() + size_of::<View>())? {
            let here = self.catalog.entries.len();
            let first = *self.holders.entry(view.clone()).or_insert(here);
            self.hidden.walked(storage);
            if first == here {
                self.hidden.keyed(&view);
            }
            if tensor::is_wrapped(self.pickle, value) {
                self.pass_extras(value);
            }
            let recipe = Recipe::View(view.simplified());
            self.catalog.entries.push(Entry { key, recipe, tensor: first });
        }
        Ok(())
    }

    fn list_value(&mut self, value: Plain) -> Result<()> {
        if let Some(key) = self.key_to_list(size_of::<(String, Plain)>())? {
            records::push_value(&mut self.catalog, key, value);
        }
        Ok(())
    }

    /// Lists `value` as skipped, which accounts for all the data in it.
    fn list_data(&mut self, value: Value<'a>, kind: String, is_tensor: bool) -> Result<()> {
        if !self.plain_only {
            self.hidden.listed(value);
        }
        self.list_skipped(kind, is_tensor)
    }

    fn list_skipped(&mut self, kind: String, is_tensor: bool) -> Result<()> {
        if let Some(key) = self.key_to_list(size_of::<Skipped>() + kind.len())? {
            self.catalog.skipped.push(Skipped { key, kind, is_tensor });
        }
        Ok(())
    }

    /// The key for an item of `bytes` that is about to be listed, unless nothing is to be.
    fn key_to_list(&self, bytes: usize) -> Result<Option<String>> {
        self.pickle.spend(bytes + self.key.len())?;
        Ok((!self.plain_only).then(|| self.key.clone()))
    }
}
