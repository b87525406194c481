//! Giving each tensor and value in a pickle the dotted key of its place.

use std::collections::{HashMap, HashSet};
use std::mem;

use super::hidden::{Hidden, Place};
use super::key::spell;
use super::module::{self, Module};
use super::storage::{Storage, Storages};
use super::tensor::{self, Tensor};
use super::{Origin, embedded, holders, object};
use crate::catalog::read::Recipe;
use crate::catalog::{Catalog, Entry, Skipped, View};
use crate::error::{Result, bail};
use crate::format::pickle::{Pickle, Value};
use crate::format::{numpy, records};
use crate::limits;
use crate::store::Input;
use crate::value::{Container, Plain};

/// How many keys one object is taken apart under. Objects that all refer to each other, as a trainer
/// and its callbacks do, have more paths between them than could be listed.
const OBJECT_KEYS: u8 = 16;

/// Nearer to the root than this, an object also gets each key that is shorter than those it has.
const SHORT_KEY_DEPTH: usize = 5;

/// Objects that lie deeper are passed over, which leaves levels for the containers in the last.
const OBJECT_DEPTH: usize = limits::NESTING / 2;

/// Lists a pickle of the file `input`. Its keys start with `root`, if there is one.
pub(super) fn catalog<'a>(
    input: &Input,
    pickle: &Pickle<'a>,
    origin: Origin<'a>,
    mut storages: Storages<'_>,
    root: Option<&str>,
) -> Result<Catalog> {
    let decoded = embedded::find(pickle, origin, &mut storages)?;
    let mut walk = Walk {
        pickle,
        storages: &storages,
        hidden: Hidden::new(pickle, &storages),
        catalog: Catalog::default(),
        key: root.unwrap_or_default().into(),
        key_parts: root.iter().count(),
        open: Vec::new(),
        first_of_view: HashMap::new(),
        first_of_computed: HashMap::new(),
        holders: None,
        entered: HashMap::new(),
        plain_only: false,
    };
    walk.list(pickle.root)?;
    let Walk { hidden, mut catalog, .. } = walk;
    hidden.report(&root.unwrap_or("data").to_lowercase(), &mut catalog.skipped)?;
    pickle.check_charges()?;
    if storages.blobs.iter().any(|blob| blob.input == 1) {
        catalog.inputs.push(Input::decoded(input.to_string(), decoded, 0));
    }
    Ok(Catalog { blobs: storages.blobs, ..catalog })
}

pub(super) struct Walk<'p, 'a> {
    pub pickle: &'p Pickle<'a>,
    storages: &'p Storages<'p>,
    hidden: Hidden<'p, 'a>,
    pub catalog: Catalog,
    pub key: String,
    key_parts: usize,
    /// The containers around the current place.
    open: Vec<Value<'a>>,
    /// The first entry with each view, and with each node that is a computed tensor.
    first_of_view: HashMap<View, usize>,
    first_of_computed: HashMap<Option<usize>, usize>,
    /// See [`holders::find`]. A plain state dict never needs it.
    holders: Option<Vec<bool>>,
    /// How often the node of each object has been taken apart, and the least depth at which.
    entered: HashMap<Option<usize>, (u8, usize)>,
    /// Nothing is being listed: we only ask whether something is a plain value.
    plain_only: bool,
}

/// A container's item, with the key or the index that it has there.
type Child<'a> = (Plain, Value<'a>);

impl<'a> Walk<'_, 'a> {
    /// Lists `value` under the current key, whatever it is.
    fn list(&mut self, value: Value<'a>) -> Result<()> {
        self.visit(value)?.map_or(Ok(()), |plain| self.list_value(plain))
    }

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
            Some(Tensor::Dense(..) | Tensor::Computed(_)) if self.plain_only => {}
            Some(Tensor::Dense(view, storage)) => {
                let here = self.catalog.entries.len();
                let first = *self.first_of_view.entry(view.clone()).or_insert(here);
                self.hidden.walked(storage);
                self.list_tensor(value, Recipe::View(view.simplified()), first)?
            }
            Some(Tensor::Computed(recipe)) => {
                let here = self.catalog.entries.len();
                let first = *self.first_of_computed.entry(pickle.node(value)).or_insert(here);
                self.list_tensor(value, recipe, first)?
            }
            Some(Tensor::Unreadable(kind)) => self.list_data(value, kind, true)?,
            None if self.open.contains(&value) => {
                self.list_skipped("circular reference".into(), false)?
            }
            None if self.open.len() >= limits::NESTING => {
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
            self.visit_extras(value, items)?;
            let children = (0..).map(Plain::Int).zip(items.iter().copied());
            let items = self.visit_children(children, true)?;
            match pickle.tuple(value) {
                Some(_) => self.note_container(Container::Tuple)?,
                None if items.is_none() => self.note_container(Container::List)?,
                None => {}
            }
            let Some(items) = items else { return Ok(None) };
            // Boxed, so that no spare capacity stays.
            let items: Box<[_]> = items.into_iter().map(|(_, item)| item).collect();
            return Ok(Some(Plain::Seq(items.into())));
        }
        if let Some(pairs) = pickle.pairs(value) {
            self.visit_extras(value, pairs.as_flattened())?;
            let children = self.with_keys(&pairs)?;
            // The outermost dict is always taken apart: its keys are the file's.
            let may_stay_whole = children.len() == pairs.len() && self.open.len() > 1;
            let unusual = children.iter().filter(|(name, _)| !matches!(name, Plain::Str(_)));
            let unusual: Vec<_> = unusual.map(|(name, _)| name.clone()).collect();
            let containers = self.catalog.nesting.containers.len();
            let whole = self.visit_children(children, may_stay_whole)?;
            if whole.is_none() {
                let has_inner = self.catalog.nesting.containers.len() > containers;
                self.note_dict(value, unusual, if has_inner { &pairs } else { &[] })?;
            }
            return Ok(whole.map(Plain::Map));
        }
        if self.plain_only {
            return Ok(None);
        }
        if numpy::is_array(pickle, value) || Storage::parse(pickle, value).is_some() {
            return self.list_data(value, pickle.type_name(value), true).map(|()| None);
        }
        // An object in a dict becomes a dict of its keys. Objects inside that are not nested again.
        if matches!(self.open[..], [.., outer, _] if pickle.pairs(outer).is_some())
            && self.holds_data(value)?
        {
            self.note_container(Container::Dict)?;
        }
        self.pass(Place::Inside(value), pickle.makers(value));
        let attributes = object::attributes(pickle, value);
        if attributes.is_none() {
            self.pass(Place::Inside(value), [pickle.state(value)]);
        }
        let named = attributes.as_deref();
        match Module::recognise(pickle, value, named.unwrap_or_default()) {
            Some(module) => self.visit_module(value, &module, named.unwrap_or_default())?,
            None => match named.filter(|_| module::is_scripted(pickle, value)) {
                Some(attributes) => self.visit_scripted(attributes)?,
                None if self.may_enter(value)? => self.visit_object(value, named)?,
                None => self.pass_over(value, named.unwrap_or_default())?,
            },
        }
        Ok(None)
    }

    fn holds_data(&mut self, value: Value<'a>) -> Result<bool> {
        let Some(node) = self.pickle.node(value) else { return Ok(false) };
        let holders = match &mut self.holders {
            Some(holders) => holders,
            none => none.insert(holders::find(self.pickle)?),
        };
        Ok(holders[node])
    }

    /// Whether to take an object apart under the current key. Each yes is counted.
    fn may_enter(&mut self, value: Value<'a>) -> Result<bool> {
        if self.open.len() > OBJECT_DEPTH
            || object::is_quantized_layer(self.pickle, value)
            || !self.holds_data(value)?
        {
            return Ok(false);
        }
        let (node, depth) = (self.pickle.node(value), self.open.len());
        let (times, least) = self.entered.entry(node).or_insert((0, depth));
        // The shortest key is the one that a user knows, and the longer ones may be left out.
        let is_shortest = depth < (*least).min(SHORT_KEY_DEPTH);
        (*times, *least) = (times.saturating_add(1), depth.min(*least));
        Ok(*times <= OBJECT_KEYS || is_shortest)
    }

    /// Lists an object that holds tensor data: its attributes by name, and other parts by number.
    fn visit_object(
        &mut self,
        value: Value<'a>,
        attributes: Option<&[[Value<'a>; 2]]>,
    ) -> Result<()> {
        let pickle = self.pickle;
        if let Some(inner) = object::wrapped(pickle, value) {
            self.list(inner)?;
            let items: Vec<_> = pickle.parts(inner).chain([inner]).collect();
            pickle.spend(size_of_val(&*items))?;
            return self.visit_extras(value, &items);
        }
        let [_, arguments] = pickle.makers(value);
        if attributes.is_none() && self.holds_data(pickle.state(value))? {
            return self.list(pickle.state(value));
        }
        if self.holds_data(arguments)? {
            self.list(arguments)?;
        }
        let children = self.with_keys(attributes.unwrap_or_default())?;
        self.visit_children(children, false).map(drop)
    }

    /// Lists the tensors of a TorchScript module, and those of its submodules.
    fn visit_scripted(&mut self, attributes: &[[Value<'a>; 2]]) -> Result<()> {
        for (mut name, attribute) in self.with_keys(attributes)? {
            // tch writes `|` for the dots that TorchScript does not allow in a name.
            if let Plain::Str(text) = &mut name {
                *text = text.replace('|', ".");
            }
            // Unlike other tensors, a meta tensor holds no data.
            if tensor::is_tensor(self.pickle, attribute) || self.holds_data(attribute)? {
                self.under(&name, |walk| walk.list(attribute))?;
            }
        }
        Ok(())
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
        {
            self.list(wrapped)?;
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
        for (index, &[key, value]) in pairs.iter().enumerate() {
            match self.as_plain(key)? {
                Some(name) => children.push((name, value)),
                // An optimizer keeps its state under each parameter, which has no name there.
                None if tensor::is_tensor(self.pickle, key) && !self.plain_only => {
                    let name = Plain::Str(format!("<{index}>"));
                    self.under(&name, |walk| walk.pass(Place::UnderKey(key), [key]));
                    children.push((name, value));
                }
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

    /// Reports an object that is not taken apart. Its plain attributes stay readable: they are often a run's settings.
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

    /// A subclass of a container or of a tensor can have arguments and attributes, beside `items`.
    fn visit_extras(&mut self, value: Value<'a>, items: &[Value<'a>]) -> Result<()> {
        let pickle = self.pickle;
        let [callable, arguments] = pickle.makers(value);
        let parts = [callable, arguments, pickle.state(value)];
        if self.plain_only || parts == [Value::None; 3] {
            return Ok(());
        }
        // Under a key of their own, so that the user can leave them out and keep the rest.
        self.under(&Plain::Str("__dict__".into()), |walk| {
            walk.pass(Place::Inside(value), parts);
            let mut holders = Vec::new();
            for &[name, attribute] in object::attributes(pickle, value).iter().flat_map(|it| &**it)
            {
                // Every state dict has `_metadata`, which is not worth a search of the whole pickle.
                if name != Value::Str("_metadata") && walk.holds_data(attribute)? {
                    holders.push([name, attribute]);
                }
            }
            // Many subclasses of dict repeat their items as attributes.
            if !holders.is_empty() {
                let items: HashSet<_> = items.iter().map(|&item| pickle.node(item)).collect();
                holders.retain(|&[_, attribute]| !items.contains(&pickle.node(attribute)));
            }
            if !holders.is_empty() && walk.may_enter(value)? {
                let children = walk.with_keys(&holders)?;
                walk.visit_children(children, false)?;
            }
            Ok(())
        })
    }

    pub fn as_plain(&mut self, value: Value<'a>) -> Result<Option<Plain>> {
        let before = mem::replace(&mut self.plain_only, true);
        let plain = self.visit(value);
        self.plain_only = before;
        plain
    }

    /// Runs `step` with `name` added to the key.
    pub fn under<T>(&mut self, name: &Plain, step: impl FnOnce(&mut Self) -> T) -> T {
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

    /// `first` is the entry that this tensor has already, or else the one that it gets now.
    fn list_tensor(&mut self, value: Value<'a>, recipe: Recipe, first: usize) -> Result<()> {
        // A short array may be read as a list of plain values, under each of its keys.
        let is_short_array = self.storages.blobs[recipe.first_view().blob].is_short_array;
        let list = if is_short_array { recipe.shape().iter().product() } else { 0 };
        let views = recipe.views().count() + usize::from(matches!(recipe, Recipe::Computed(_)));
        let bytes = size_of::<Entry>() + views * size_of::<View>() + list * size_of::<Plain>();
        if let Some(key) = self.key_to_list(bytes)? {
            if first == self.catalog.entries.len() {
                recipe.views().for_each(|view| self.hidden.keyed(view));
            }
            self.catalog.entries.push(Entry { key, recipe, tensor: first });
        }
        if tensor::is_wrapped(self.pickle, value) && !self.open.contains(&value) {
            self.open.push(value);
            self.visit_extras(value, &[])?;
            self.open.pop();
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
    pub fn key_to_list(&self, bytes: usize) -> Result<Option<String>> {
        self.pickle.spend(bytes + self.key.len())?;
        Ok((!self.plain_only).then(|| self.key.clone()))
    }
}
