//! Spreading a tree over several devices.

mod device_map;
mod planner;
mod size;
mod units;

use std::collections::{HashMap, HashSet};
use std::fmt;

use indexmap::IndexMap;

use super::mover::{Destination, Repacking, relocate, relocate_and_repack};
use crate::device::{Device, DeviceSpec};
use crate::error::{Bytes, Quoted, Result, bail};
use crate::memory::get_device;
use crate::path::prefixes;
use crate::tree::{self, DeviceResident, Inventory, Item, Leaf};

pub use planner::Planner;
pub use size::ByteSize;

/// Where each part of a tree goes, by path prefix. The longest prefix of a path decides.
///
/// [`fit`](Self::fit), [`balance`](Self::balance) and [`Planner`] work one out, and
/// [`place`](DeviceResident::place) carries it out. It prints as a table, and through serde it is
/// Hugging Face's `device_map`.
///
/// ```
/// use paramtree::{Device, DeviceResident, Location, Param, Placement};
///
/// let (first, second): (Device, Device) = ("native:1".parse()?, "native:2".parse()?);
/// let mut layers = vec![Param::<f32, _>::lazy((64, 64)); 3];
/// let placement = Placement::fit(&layers, &[(first, 40_000), (second, 40_000)])?;
/// assert_eq!(placement.locate("2"), Some(Location::Device(second)));
/// assert_eq!(layers.place(&placement)?.devices()?, [first, second]);
/// # Ok::<(), paramtree::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Placement {
    /// By prefix. A rule that replaces another keeps its place in the order.
    rules: IndexMap<String, Rule>,
}

/// Where a [`Placement`] puts something.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Location {
    /// In a device's memory.
    Device(Device),
    /// In the checkpoint, until its layer is [streamed](crate::Prefetch::layers).
    Disk,
}

#[derive(Clone, Debug)]
struct Rule {
    location: Location,
    given_by: GivenBy,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum GivenBy {
    Hand,
    DeviceMap,
    /// An entry of a `device_map` that looks like a note, and yet names a device.
    Note,
    /// With the bytes that it covers.
    Planner(u64),
}

impl Placement {
    /// A placement that covers nothing, to be written by hand.
    pub fn new() -> Self {
        Self::default()
    }

    /// Fills each device's budget of bytes in turn, with the layers in order. See [`Planner::fit`].
    pub fn fit(tree: &(impl DeviceResident + ?Sized), budgets: &[(Device, u64)]) -> Result<Self> {
        Planner::new(budgets).fit(tree)
    }

    /// Evens the devices out, with the layers in order. See [`Planner::balance`].
    pub fn balance(
        tree: &(impl DeviceResident + ?Sized),
        budgets: &[(Device, u64)],
    ) -> Result<Self> {
        Planner::new(budgets).balance(tree)
    }

    /// Puts what is at or below `prefix` on a device. The empty prefix is the whole tree.
    pub fn assign(mut self, prefix: impl Into<String>, device: impl DeviceSpec) -> Result<Self> {
        self.add(prefix.into(), Location::Device(device.to_spec()?.named()?), GivenBy::Hand);
        Ok(self)
    }

    /// Leaves what is at or below `prefix` in the checkpoint.
    #[must_use]
    pub fn offload(mut self, prefix: impl Into<String>) -> Self {
        self.add(prefix.into(), Location::Disk, GivenBy::Hand);
        self
    }

    /// Where a path goes, if a prefix covers it.
    pub fn locate(&self, path: impl AsRef<str>) -> Option<Location> {
        prefixes(path.as_ref()).rev().find_map(|prefix| Some(self.rules.get(prefix)?.location))
    }

    /// Each prefix and its location, in the order in which they were given or planned.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, Location)> {
        self.rules.iter().map(|(prefix, rule)| (prefix.as_str(), rule.location))
    }

    fn add(&mut self, prefix: String, location: Location, given_by: GivenBy) {
        self.rules.insert(prefix, Rule { location, given_by });
    }

    pub(crate) fn apply(&self, tree: &mut impl DeviceResident) -> Result<()> {
        let _hold = tree::hold(tree)?;
        let leaves = Inventory::of_leaves(tree)?;
        self.check_prefixes(&leaves)?;
        let mut routes = HashMap::with_capacity(leaves.len());
        let mut checked = HashSet::new();
        let mut copies = false;
        for item in leaves {
            let destination = self.destination(&item)?;
            if let Destination::Device(device) | Destination::OffDisk(device) = destination {
                if checked.insert(device) {
                    get_device(device)?;
                }
                copies |= units::tensors(&item).any(|tensor| tensor.to_copy(device).is_some());
            }
            routes.insert(item.id, destination);
        }
        let route = |leaf: &Leaf<'_>| routes.get(&leaf.id()).copied().unwrap_or(Destination::Stay);
        if self.rules.values().any(|rule| matches!(rule.given_by, GivenBy::Planner(_))) {
            // A plan has budgets to keep, even if it finds each tensor in its place.
            relocate_and_repack(tree, route, Repacking::Required)
        } else if copies {
            // With no budgets at stake, a full device must not stop tensors from leaving it.
            relocate_and_repack(tree, route, Repacking::IfThereIsRoom)
        } else {
            relocate(tree, |_, leaf| Ok(route(leaf)))
        }
    }

    fn check_prefixes(&self, leaves: &[Item]) -> Result<()> {
        let paths = leaves.iter().flat_map(|item| &item.names);
        let present: HashSet<&str> =
            paths.flat_map(|name| prefixes(&name.path)).chain([""]).collect();
        for (prefix, Rule { given_by, .. }) in &self.rules {
            if *given_by == GivenBy::Note || present.contains(&**prefix) {
                continue;
            }
            // accelerate lists modules without weights too. Those do no harm, and a slip still
            // shows as a leaf that nothing covers, unless the entry was to override another.
            let overrides = prefixes(prefix).rev().skip(1).any(|p| self.rules.contains_key(p));
            if *given_by == GivenBy::Hand || overrides {
                let hint = if prefix.contains('*') { "; a prefix is not a pattern" } else { "" };
                let prefix = Quoted(prefix);
                bail!(
                    Mismatch,
                    "the placement's prefix {prefix} matches nothing in the tree{hint}"
                );
            }
            log::warn!("the placement's prefix {} matches no tensor", Quoted(prefix));
        }
        Ok(())
    }

    fn destination(&self, item: &Item) -> Result<Destination> {
        let leaf = item.as_leaf();
        let paths = item.names.iter().map(|name| &name.path);
        let mut covered = paths.filter_map(|path| Some((Quoted(path), self.locate(path)?)));
        let Some((path, location)) = covered.next() else {
            if leaf.is_kept_on_host() {
                return Ok(Destination::host(&leaf));
            }
            bail!(Mismatch, "no prefix of the placement covers {}", Quoted(item.path()));
        };
        if let Some((tie, other)) = covered.find(|(_, other)| other.memory() != location.memory()) {
            bail!(Mismatch, "{path} and {tie} are tied, but placed on {location} and {other}");
        }
        Ok(match location {
            Location::Device(device) => match Destination::of(&leaf, device) {
                Destination::Device(device) => Destination::OffDisk(device),
                kept_on_host => kept_on_host,
            },
            Location::Disk if leaf.is_kept_on_host() => Destination::host(&leaf),
            Location::Disk if units::has_data(item) && !units::is_transient(item) => bail!(
                InvalidInput,
                "{path} is placed on `disk`, but has data on {}, which would stay there. Place the \
                 model while it is lazy and then load it, or give this part a device",
                leaf.device()
            ),
            Location::Disk => Destination::Disk,
        })
    }
}

impl Location {
    fn memory(self) -> Option<Device> {
        match self {
            Self::Device(device) => Some(device.memory()),
            Self::Disk => None,
        }
    }
}

/// Two placements are equal if they have the same prefixes, with the same locations.
impl PartialEq for Placement {
    fn eq(&self, other: &Self) -> bool {
        self.iter().collect::<HashMap<_, _>>() == other.iter().collect()
    }
}

impl Eq for Placement {}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Device(device) => device.fmt(f),
            Self::Disk => f.pad("disk"),
        }
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rows = vec![["prefix".to_owned(), "location".into(), String::new()]];
        let mut totals = IndexMap::<Location, u64>::new();
        for (prefix, Rule { location, given_by }) in &self.rules {
            let mut size = String::new();
            if let GivenBy::Planner(bytes) = *given_by {
                (rows[0][2], size) = ("size".into(), Bytes(bytes).to_string());
                let total = totals.entry(*location).or_default();
                *total = total.saturating_add(bytes);
            }
            let prefix =
                if prefix.is_empty() { "(all)".into() } else { prefix.escape_debug().to_string() };
            rows.push([prefix, location.to_string(), size]);
        }
        for (location, bytes) in totals {
            rows.push(["(total)".into(), location.to_string(), Bytes(bytes).to_string()]);
        }
        tree::write_table(f, &rows, 2)
    }
}
