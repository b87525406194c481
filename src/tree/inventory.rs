//! A tree as a flat list, for work that goes by path.

use std::collections::{BTreeMap, HashMap};
use std::mem;
use std::num::NonZero;

use foldhash::{HashSet, HashSetExt};
use smallvec::{SmallVec, smallvec};

use super::detach::{Lifetime, detach};
use super::hold::{Hold, hold_still};
use super::tie::Ties;
use super::walk::Scope;
use super::walker::Purpose;
use super::{DeviceResident, Leaf, LeafId, Value, Visitor, Walker};
use crate::device::Device;
use crate::error::{Quoted, Result, bail};
use crate::path::KeyPath;
use crate::tensor::AnyTensor;
use crate::value::{Nesting, Plain};

/// A tree at one moment. Each distinct leaf and `persistent` value is listed once, in walk order,
/// with all of its paths. No path is taken twice.
///
/// It shares packed tensors too, which cannot be written until it is dropped or [`detach`]ed.
#[derive(Debug)]
pub(crate) struct Inventory<V> {
    pub leaves: Vec<Item>,
    pub values: Vec<(Names, V)>,
    pub declared: Declarations,
}

/// What a tree tells its walker, and no visitor sees.
#[derive(Debug, Default)]
pub(crate) struct Declarations {
    pub(super) ties: Ties,
    /// Those of its own fields.
    pub settings: BTreeMap<String, Plain>,
    /// Those that the state dicts in it have recorded of other trees.
    pub recorded: BTreeMap<String, Plain>,
    pub metadata: BTreeMap<String, String>,
    /// The aliases at which the tree has a leaf of its own.
    pub yielding_aliases: Vec<String>,
    pub nesting: Nesting,
    /// The tree is or holds a [`Part`](super::Part).
    pub is_part: bool,
}

#[derive(Debug)]
pub(crate) struct Item {
    pub id: LeafId,
    pub names: Names,
    pub tensor: AnyTensor,
    /// Boxed, because the page faults for a long list cost more than the walk.
    pub grad: Option<Box<AnyTensor>>,
    trainable: Option<bool>,
    scope: Scope,
}

/// Never empty. The first is where a plain walk meets the node.
pub(crate) type Names = SmallVec<[Name; 1]>;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Name {
    pub path: String,
    pub transient: bool,
    /// Leaves with the same number are below one `unsplit` node.
    pub unsplit: Option<NonZero<u32>>,
}

/// The paths under which a leaf or a value is saved and loaded.
pub(crate) fn saved_keys(names: &Names) -> impl Iterator<Item = &str> {
    names.iter().filter(|name| !name.transient).map(|name| name.path.as_str())
}

impl Item {
    pub fn path(&self) -> &str {
        &self.names[0].path
    }

    pub fn is_shared(&self) -> bool {
        self.scope.shared
    }

    /// Whether it is known to be no parameter, even if its tree has no `Param`.
    pub fn is_state(&self) -> bool {
        self.scope.state
    }

    pub fn is_untyped(&self) -> bool {
        self.scope.untyped
    }

    /// Where a load or an initialiser puts its data. A `keep_on_host` leaf cannot know of that when
    /// it is made, so it may have been given an ambient GPU.
    pub fn device_to_fill(&self) -> Device {
        let device = self.tensor.device();
        if self.scope.keep_on_host && !device.is_host() { Device::CPU } else { device }
    }

    /// The snapshot as a visitor would see it, for its role and flags.
    pub fn as_leaf(&self) -> Leaf<'_> {
        let Self { trainable, scope, .. } = *self;
        Leaf { value: &self.tensor, grad: self.grad.as_deref(), trainable, scope }
    }
}

impl Inventory<()> {
    pub fn of_leaves(tree: &(impl DeviceResident + ?Sized)) -> Result<Vec<Item>> {
        Ok(Self::take(tree, |_, _| Ok(()))?.leaves)
    }

    /// The leaves of a tree that the caller does not hold. Writers wait until the hold is dropped.
    pub fn of_still_leaves(tree: &(impl DeviceResident + ?Sized)) -> Result<(Hold, Vec<Item>)> {
        Self::take_still(tree, |_, _| Ok(())).map(|(still, all)| (still, all.leaves))
    }

    /// All that a load's plan rests on. It shares no tensor's data.
    pub fn outline(&self) -> impl PartialEq + use<> {
        let leaves = self.leaves.iter().map(|item @ Item { id, names, tensor, .. }| {
            let form = (tensor.dtype(), tensor.rank(), tensor.has_shape(), tensor.shape().to_vec());
            let place = (item.device_to_fill(), tensor.is_offloaded(), tensor.is_packed());
            (*id, names.clone(), form, place)
        });
        // As text, so that a NaN equals itself.
        let settings = self.declared.settings.iter().map(|(key, it)| (key.clone(), it.to_text()));
        (leaves.collect::<Vec<_>>(), self.values.clone(), settings.collect::<Vec<_>>())
    }
}

impl Inventory<Plain> {
    /// Only what a save stores. The recorded settings are among the others.
    pub fn for_saving(tree: &(impl DeviceResident + ?Sized), lifetime: Lifetime) -> Result<Self> {
        let (_still, mut all) = Self::take_still(tree, |_, value| Plain::from_serialize(&value))?;
        all.leaves.retain(|leaf| saved_keys(&leaf.names).next().is_some());
        // Holding a gradient would make the next backward pass copy it.
        all.leaves.iter_mut().for_each(|leaf| leaf.grad = None);
        detach(&mut all.leaves, lifetime)?;
        let Declarations { settings, recorded, .. } = &mut all.declared;
        *settings = mem::take(recorded).into_iter().chain(mem::take(settings)).collect();
        Ok(all)
    }

    /// Each key with the number of its leaf.
    pub fn tensor_keys(&self) -> impl Iterator<Item = (&str, usize)> {
        let leaves = self.leaves.iter().zip(0..);
        leaves.flat_map(|(leaf, n)| saved_keys(&leaf.names).map(move |key| (key, n)))
    }

    pub fn value_keys(&self) -> impl Iterator<Item = (&str, &Plain)> {
        self.values.iter().flat_map(|(names, it)| saved_keys(names).map(move |key| (key, it)))
    }
}

impl<V> Inventory<V> {
    /// `keep` is called at each path of each value. Of a tied one, the first answer is listed.
    pub fn take(
        tree: &(impl DeviceResident + ?Sized),
        keep: impl FnMut(&KeyPath, Value<'_>) -> Result<V>,
    ) -> Result<Self> {
        Self::take_still(tree, keep).map(|(_, inventory)| inventory)
    }

    pub(super) fn take_still(
        tree: &(impl DeviceResident + ?Sized),
        keep: impl FnMut(&KeyPath, Value<'_>) -> Result<V>,
    ) -> Result<(Hold, Self)> {
        let still = hold_still(tree)?;
        let mut collector = Collector {
            leaves: Vec::with_capacity(still.leaves),
            values: Vec::new(),
            keep,
            tied_leaves: HashMap::new(),
            tied_values: HashMap::new(),
        };
        let mut declared = Declarations::default();
        Walker::run(tree, &mut collector, Purpose::EveryPath(&mut declared))?;

        let (Collector { leaves, values, .. }, ties) = (collector, mem::take(&mut declared.ties));
        let mut inventory = Self { leaves, values, declared };
        inventory.check_paths()?;
        ties.add_aliases(&mut inventory, tree)?;
        Ok((still, inventory))
    }

    fn check_paths(&self) -> Result<()> {
        let leaves = self.leaves.iter().map(|item| &item.names);
        let mut taken = HashSet::with_capacity(self.leaves.len());
        for name in leaves.chain(self.values.iter().map(|(names, _)| names)).flatten() {
            if !taken.insert(name.path.as_str()) {
                bail!(InvalidTree, "two leaves have the path {}; rename one", Quoted(&name.path));
            }
        }
        Ok(())
    }
}

struct Collector<V, F> {
    leaves: Vec<Item>,
    values: Vec<(Names, V)>,
    keep: F,
    tied_leaves: HashMap<LeafId, usize>,
    /// By address and size.
    tied_values: HashMap<(usize, usize), usize>,
}

impl Name {
    fn new(path: &KeyPath, scope: Scope) -> Self {
        Self { path: path.as_str().to_owned(), transient: scope.transient, unsplit: scope.unsplit }
    }
}

impl<V, F: FnMut(&KeyPath, Value<'_>) -> Result<V>> Visitor for Collector<V, F> {
    fn visit(&mut self, path: &KeyPath, leaf: Leaf<'_>) -> Result<()> {
        let (leaves, name) = (&mut self.leaves, Name::new(path, leaf.scope));
        let new = leaves.len();
        let index =
            if leaf.scope.tied { *self.tied_leaves.entry(leaf.id()).or_insert(new) } else { new };
        match leaves.get_mut(index) {
            Some(item) => item.names.push(name),
            None => leaves.push(Item {
                id: leaf.id(),
                names: smallvec![name],
                tensor: leaf.value.share(),
                grad: leaf.grad.map(AnyTensor::share).map(Box::new),
                trainable: leaf.trainable,
                scope: leaf.scope,
            }),
        }
        Ok(())
    }

    fn visit_value(&mut self, path: &KeyPath, value: Value<'_>) -> Result<()> {
        let (values, name) = (&mut self.values, Name::new(path, value.scope));
        let place = (std::ptr::from_ref(value.field).addr(), size_of_val(value.field));
        let new = values.len();
        // Values of no size may share an address without being one.
        let tied = value.scope.tied && place.1 > 0;
        let index = if tied { *self.tied_values.entry(place).or_insert(new) } else { new };
        let kept = (self.keep)(path, value)?;
        match values.get_mut(index) {
            Some((names, _)) => names.push(name),
            None => values.push((smallvec![name], kept)),
        }
        Ok(())
    }
}
