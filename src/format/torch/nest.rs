//! Putting keys back into the dicts and lists that they came from.

use std::collections::{HashMap, HashSet};

use super::pickler::Pickler;
use crate::catalog::Stored;
use crate::format::pickle::op;
use crate::limits;
use crate::path::index;
use crate::value::{Container, Nesting, Plain};

pub(super) enum Item<'a> {
    /// With the number of its storage.
    Tensor(&'a Stored<'a>, usize),
    /// A value, pickled already.
    Pickled(Vec<u8>),
    Container(&'a str),
}

/// Writes the object that holds `items`. `records` stay in the outermost dict.
pub(super) fn write<'a>(
    pickler: &mut Pickler,
    items: Vec<(&'a str, Item<'a>)>,
    records: Vec<(Plain, Item<'a>)>,
    nesting: &'a Nesting,
) {
    let is_flat = nesting.containers.keys().all(String::is_empty);
    let keys: HashSet<_> = items.iter().map(|&(key, _)| key).take_while(|_| !is_flat).collect();
    let is_container = |path: &str| {
        nesting.containers.contains_key(path)
            && !keys.contains(path)
            && path.split('.').nth(limits::NESTING / 4).is_none()
    };
    let mut children = HashMap::from([("", records)]);
    for (mut key, mut item) in items {
        // A container comes to be with its first item.
        loop {
            let (parent, name) = nesting.place_of(key, is_container);
            let is_known = children.contains_key(parent);
            children.entry(parent).or_default().push((name, item));
            if is_known {
                break;
            }
            (key, item) = (parent, Item::Container(parent));
        }
    }
    Writer { pickler, children, nesting, written: HashSet::new() }.item(Item::Container(""));
}

struct Writer<'a, 'p> {
    pickler: &'p mut Pickler,
    children: HashMap<&'a str, Vec<(Plain, Item<'a>)>>,
    nesting: &'a Nesting,
    /// The storages of the ties that are in the pickle's memo.
    written: HashSet<usize>,
}

impl<'a> Writer<'a, '_> {
    fn item(&mut self, item: Item<'a>) {
        match item {
            Item::Pickled(bytes) => _ = self.pickler.raw(&bytes),
            Item::Tensor(tensor, storage) if tensor.aliases.is_empty() => {
                self.pickler.tensor(tensor, storage)
            }
            // Every key of a tie gets the very same object.
            Item::Tensor(tensor, storage) => {
                let is_new = self.written.insert(storage);
                if is_new {
                    self.pickler.tensor(tensor, storage);
                }
                let memo = if is_new { op::LONG_BINPUT } else { op::LONG_BINGET };
                self.pickler.op(memo).raw(&(storage as u32).to_le_bytes());
            }
            Item::Container(path) => {
                let children = self.children.remove(path).unwrap_or_default();
                match (self.nesting.containers.get(path), places(&children)) {
                    (Some(Container::List), Some(places)) => {
                        self.pickler.op(op::EMPTY_LIST);
                        self.sequence(places, children).op(op::APPENDS);
                    }
                    (Some(Container::Tuple), Some(places)) => {
                        _ = self.sequence(places, children).op(op::TUPLE)
                    }
                    (container, _) => self.dict(container, children),
                }
            }
        }
    }

    /// An item that was left out becomes `None`, so that the others keep their places.
    fn sequence(&mut self, places: Vec<usize>, children: Vec<(Plain, Item<'a>)>) -> &mut Pickler {
        let mut items: Vec<_> = places.into_iter().zip(children).collect();
        items.sort_by_key(|&(place, _)| place);
        self.pickler.op(op::MARK);
        let mut next = 0;
        for (place, (_, item)) in items {
            self.pickler.raw(&vec![op::NONE; place - next]);
            self.item(item);
            next = place + 1;
        }
        self.pickler
    }

    fn dict(&mut self, container: Option<&Container>, children: Vec<(Plain, Item<'a>)>) {
        match container {
            Some(Container::OrderedDict(_)) => {
                self.pickler.global("collections", "OrderedDict").op(op::EMPTY_TUPLE).op(op::REDUCE)
            }
            _ => self.pickler.op(op::EMPTY_DICT),
        };
        self.pickler.op(op::MARK);
        for (name, item) in children {
            self.pickler.name(&name);
            self.item(item);
        }
        self.pickler.op(op::SETITEMS);
        if let Some(Container::OrderedDict(Some(metadata))) = container
            && let Some(bytes) = Pickler::of_value("", metadata, &Nesting::default())
        {
            self.pickler
                .op(op::EMPTY_DICT)
                .string("_metadata")
                .raw(&bytes)
                .op(op::SETITEM)
                .op(op::BUILD);
        }
    }
}

/// The place of each child in a list, if their names still say so after any renames.
fn places(children: &[(Plain, Item<'_>)]) -> Option<Vec<usize>> {
    let place = |(name, _): &(Plain, _)| match name {
        Plain::Str(name) => usize::try_from(index(name)?).ok().filter(|&n| n < limits::TENSORS),
        _ => None,
    };
    children.iter().map(place).collect()
}
