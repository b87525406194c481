//! Working out a placement from budgets.

use std::collections::{BTreeSet, HashMap};

use super::units::{self, Unit, footprint, has_data, is_transient};
use super::{GivenBy, Location, Placement};
use crate::device::{Device, DeviceSpec, DeviceType};
use crate::error::{Bytes, Error, Quoted, Result, bail, err};
use crate::memory::get_device;
use crate::path::prefixes;
use crate::tree::{DeviceResident, Inventory, Item};

/// Plans a [`Placement`], with the options that [`Placement::fit`] leaves at their defaults.
///
/// It needs only shapes, so a lazy tree will do. Parameters, buffers and gradients count, each
/// rounded up to 256 bytes, and nothing else does. Ties and `unsplit` nodes stay on one device.
/// A `keep_on_host` leaf stays where it is, and counts against that device's budget if it has one.
///
/// ```
/// use paramtree::{Device, Location, Param, Planner};
///
/// let layers = vec![Param::<u8, _>::lazy(1024); 8];
/// let planner = Planner::new(&[(Device::CPU, 4096)]).allow_disk().keep_room_for(2);
/// let placement = planner.fit(&layers)?;
/// assert_eq!(placement.locate("1"), Some(Location::Device(Device::CPU)));
/// assert_eq!(placement.locate("2"), Some(Location::Disk));
/// # Ok::<(), paramtree::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Planner {
    budgets: Vec<(Device, u64)>,
    unsplit: Vec<String>,
    disk: bool,
    streamed_layers: u64,
}

/// The budget that each unit goes to, or `None` where it found no room.
type Assignment = Vec<Option<usize>>;

/// Shares the units out, given their sizes, the budgets, and what is taken of each budget.
type Assign = fn(sizes: &[u64], budgets: &[u64], taken: &[u64]) -> Assignment;

/// How many sizes below the largest are tried as that of a streamed layer.
const SMALLER_SIZES: usize = 4;

/// The most pieces that may stay on the first device because they are larger than a streamed layer.
const STAYING: usize = 8;

impl Planner {
    /// Plans for these devices, in this order, with these many bytes on each.
    pub fn new(budgets: &[(Device, u64)]) -> Self {
        Self { budgets: budgets.to_vec(), unsplit: Vec::new(), disk: false, streamed_layers: 0 }
    }

    /// Takes each budget from the device's free memory now, less `headroom` bytes for activations.
    pub fn from_free_memory(
        devices: impl IntoIterator<Item: DeviceSpec>,
        headroom: u64,
    ) -> Result<Self> {
        let budget = |spec| {
            let device = get_device(spec)?;
            match device.info()?.free_bytes() {
                Some(free) => Ok((device, free.saturating_sub(headroom))),
                None => bail!(
                    DeviceUnavailable,
                    "{device} does not tell its free memory; give a budget"
                ),
            }
        };
        Ok(Self::new(&devices.into_iter().map(budget).collect::<Result<Vec<_>>>()?))
    }

    /// Keeps each node that matches on one device, as `#[resident(unsplit)]` does. With `h.*`, the
    /// nodes are `h.0`, `h.1` and so on: the shortest prefix of each path that matches.
    pub fn unsplit(mut self, pattern: impl Into<String>) -> Self {
        self.unsplit.push(pattern.into());
        self
    }

    /// Sends what does not fit to [`Location::Disk`], in place of an error. Only lazy leaves can be
    /// placed there, so place the model first and then load it.
    pub fn allow_disk(self) -> Self {
        Self { disk: true, ..self }
    }

    /// Keeps room on the first device for this many [streamed](crate::Prefetch::layers) layers.
    ///
    /// A layer is taken to be as large as the largest piece that ends up on `disk`, or on a later
    /// `cpu` or `pinned` budget, so layers should be `unsplit`. If there is none, no room is kept.
    /// A few larger pieces, such as embeddings, stay on the first device if less is then streamed.
    pub fn keep_room_for(self, layers: usize) -> Self {
        Self { streamed_layers: layers as u64, ..self }
    }

    /// Fills each budget in turn. A piece that does not fit starts the next device that has room.
    ///
    /// What fits nowhere is an [`OutOfMemory`](crate::ErrorKind::OutOfMemory) error that gives the
    /// shortfall and the largest piece.
    pub fn fit(&self, tree: &(impl DeviceResident + ?Sized)) -> Result<Placement> {
        self.plan(tree, |sizes, budgets, taken| fill(sizes, &remaining(budgets, taken)))
    }

    /// Makes the fullest device, as a share of its budget, as empty as it can be with the layers in
    /// order. If the tree does not fit, this is [`fit`](Self::fit).
    pub fn balance(&self, tree: &(impl DeviceResident + ?Sized)) -> Result<Placement> {
        self.plan(tree, |sizes, budgets, taken| {
            // Filling in turn is optimal for given caps, so search for the least share that works.
            let at_share = |share: u128| {
                let caps: Vec<u64> =
                    budgets.iter().map(|&b| ((u128::from(b) * share) >> 64) as u64).collect();
                fill(sizes, &remaining(&caps, taken))
            };
            let (mut too_low, mut enough) = (0, 1 << 64);
            while too_low + 1 < enough {
                let share = u128::midpoint(too_low, enough);
                *(if at_share(share).contains(&None) { &mut too_low } else { &mut enough }) = share;
            }
            at_share(enough)
        })
    }

    fn plan(&self, tree: &(impl DeviceResident + ?Sized), assign: Assign) -> Result<Placement> {
        let (_still, leaves) = Inventory::of_still_leaves(tree)?;
        let leaves = in_layer_order(leaves);
        let units = units::units(&leaves, &self.unsplit)?;
        let attempt = |largest| self.assign_keeping_room(&leaves, &units, assign, largest);

        // An embedding can take less room by staying than the layers of its size would.
        let sizes: BTreeSet<u64> = units.iter().map(|unit| unit.bytes).collect();
        let tries = if self.streamed_layers > 0 { SMALLER_SIZES } else { 0 };
        let attempts = [u64::MAX].into_iter().chain(sizes.into_iter().rev().skip(1).take(tries));
        let streamed_bytes = |assignment: &Assignment| {
            self.streamed(assignment).map(|n| u128::from(units[n].bytes)).sum::<u128>()
        };
        let best =
            attempts.map(attempt).min_by_key(|it| it.as_ref().map_or(u128::MAX, streamed_bytes));
        let assignment = best.expect("there is a first attempt")?;

        let mut locations: Vec<Location> =
            leaves.iter().map(|item| Location::Device(item.device_to_fill())).collect();
        for (unit, at) in units.iter().zip(assignment) {
            let location = at.map_or(Location::Disk, |at| Location::Device(self.budgets[at].0));
            unit.leaves.iter().for_each(|&index| locations[index] = location);
        }
        Ok(shortest_prefixes(&leaves, &locations))
    }

    /// A unit above `largest` that would be streamed stays on the first device, where it would run.
    fn assign_keeping_room(
        &self,
        leaves: &[Item],
        units: &[Unit],
        assign: Assign,
        largest: u64,
    ) -> Result<Assignment> {
        let budgets: Vec<u64> = self.budgets.iter().map(|&(_, bytes)| bytes).collect();
        let mut taken = self.taken_by_host_leaves(leaves)?;
        let mut sizes: Vec<u64> = units.iter().map(|unit| unit.bytes).collect();
        let (mut kept, mut staying) = (0, Vec::new());
        let mut for_transients = vec![0; budgets.len()];
        // Taking room pushes more out, which may call for more room. It only grows, so this ends.
        loop {
            let mut assignment = assign(&sizes, &budgets, &taken);
            staying.iter().for_each(|&n: &usize| assignment[n] = Some(0));
            if !self.disk && assignment.contains(&None) {
                return Err(self.shortfall(leaves, units, remaining(&budgets, &taken)));
            }
            let on_disk = units.iter().zip(&assignment).filter(|(_, at)| at.is_none());
            let on_disk = on_disk.flat_map(|(unit, _)| &unit.leaves).map(|&index| &leaves[index]);
            if self.take_room_for_transients(on_disk, &mut for_transients, &mut taken)? {
                continue;
            }
            let Some(n) = self.streamed(&assignment).max_by_key(|&n| sizes[n]) else {
                return Ok(assignment);
            };
            let needed = sizes[n].saturating_mul(self.streamed_layers);
            let more = if sizes[n] > largest {
                staying.push(n);
                std::mem::take(&mut sizes[n])
            } else if needed > kept {
                needed - std::mem::replace(&mut kept, needed)
            } else {
                return Ok(assignment);
            };
            taken[0] = taken[0].saturating_add(more);
            if taken[0] > budgets[0] {
                bail!(
                    OutOfMemory,
                    "the budget of {} is {} short of room for {} streamed layers as large as {} ({})",
                    self.budgets[0].0,
                    Bytes(taken[0] - budgets[0]),
                    self.streamed_layers,
                    Quoted(units[n].name(leaves)),
                    Bytes(units[n].bytes)
                );
            }
            if staying.len() > STAYING {
                bail!(OutOfMemory, "too many pieces are larger than a layer");
            }
        }
    }

    /// A `transient` leaf with data stays in memory while its layer is on `disk`. This raises what
    /// is `reserved` for such leaves on each budget, and says whether it had to.
    fn take_room_for_transients<'a>(
        &self,
        on_disk: impl Iterator<Item = &'a Item>,
        reserved: &mut [u64],
        taken: &mut [u64],
    ) -> Result<bool> {
        let staying: Vec<_> = on_disk.filter(|item| is_transient(item) && has_data(item)).collect();
        let mut raised = false;
        for (at, &(device, budget)) in self.budgets.iter().enumerate() {
            let here =
                staying.iter().filter(|item| item.tensor.device().shares_memory_with(device));
            let more = here.map(|item| footprint(item)).sum::<u64>().saturating_sub(reserved[at]);
            reserved[at] += more;
            taken[at] = taken[at].saturating_add(more);
            raised |= more > 0;
            if taken[at] > budget {
                bail!(
                    OutOfMemory,
                    "the budget of {device} is {} short of room for the `transient` leaves of the \
                     layers on `disk`, which stay in memory",
                    Bytes(taken[at] - budget)
                );
            }
        }
        Ok(raised)
    }

    fn taken_by_host_leaves(&self, leaves: &[Item]) -> Result<Vec<u64>> {
        if self.budgets.is_empty() {
            bail!(InvalidInput, "a placement needs at least one device with a budget");
        }
        let taken = |(index, &(device, budget)): (usize, &(Device, u64))| {
            if let Some((other, _)) =
                self.budgets[..index].iter().find(|(d, _)| d.shares_memory_with(device))
            {
                bail!(InvalidInput, "{other} and {device} are one memory, and take one budget");
            }
            let stays = |item: &&Item| {
                item.as_leaf().is_kept_on_host() && item.device_to_fill().shares_memory_with(device)
            };
            match leaves.iter().filter(stays).map(footprint).fold(0, u64::saturating_add) {
                bytes if bytes <= budget => Ok(bytes),
                bytes => bail!(
                    OutOfMemory,
                    "the budget of {device} is {} short of the `keep_on_host` leaves alone",
                    Bytes(bytes - budget)
                ),
            }
        };
        self.budgets.iter().enumerate().map(taken).collect()
    }

    /// The units that are on `disk`, or on a later budget in host memory.
    fn streamed(&self, assignment: &Assignment) -> impl Iterator<Item = usize> {
        let kind = |at: usize| self.budgets[at].0.memory().device_type();
        let is_host = move |at| at > 0 && matches!(kind(at), DeviceType::Cpu | DeviceType::Pinned);
        (0..assignment.len()).filter(move |&n| assignment[n].is_none_or(is_host))
    }

    fn shortfall(&self, leaves: &[Item], units: &[Unit], mut room: Vec<u64>) -> Error {
        let last = room.len() - 1;
        let had = std::mem::replace(&mut room[last], u64::MAX);
        let sizes: Vec<u64> = units.iter().map(|unit| unit.bytes).collect();
        let on_last =
            units.iter().zip(fill(&sizes, &room)).filter(|(_, at)| at.is_none_or(|at| at == last));
        let short =
            on_last.map(|(unit, _)| unit.bytes).fold(0, u64::saturating_add).saturating_sub(had);
        let largest = units.iter().rev().max_by_key(|unit| unit.bytes);
        let (name, bytes) = largest.map_or(("", 0), |unit| (unit.name(leaves), unit.bytes));
        err!(
            OutOfMemory,
            "the tree does not fit: the last budget, of {}, is {} ({short} bytes) short. The largest \
             piece that cannot be split is {}, of {}. Raise a budget, or allow `disk`",
            self.budgets[last].0,
            Bytes(short),
            Quoted(name),
            Bytes(bytes)
        )
    }
}

/// The bytes of each budget that are not yet taken.
fn remaining(budgets: &[u64], taken: &[u64]) -> Vec<u64> {
    budgets.iter().zip(taken).map(|(budget, &taken)| budget.saturating_sub(taken)).collect()
}

/// Fills the devices in turn. It never goes back to one, so activations cross each link once.
fn fill(sizes: &[u64], room: &[u64]) -> Assignment {
    let (mut room, mut current) = (room.to_vec(), 0);
    let place = |&bytes: &u64| {
        current = (current..room.len()).find(|&at| bytes <= room[at])?;
        room[current] -= bytes;
        Some(current)
    };
    sizes.iter().map(place).collect()
}

/// The placement that gives each leaf its location with the fewest prefixes that do not overlap.
fn shortest_prefixes(leaves: &[Item], locations: &[Location]) -> Placement {
    let paths = || {
        (leaves.iter().zip(locations)).flat_map(|(item, &location)| {
            // A tie's bytes count at its first path.
            let bytes = [footprint(item)].into_iter().chain(std::iter::repeat(0));
            item.names.iter().zip(bytes).map(move |(name, bytes)| (&*name.path, location, bytes))
        })
    };
    let mut uniform = HashMap::new();
    for (path, location, _) in paths() {
        for prefix in prefixes(path) {
            let all_below = uniform.entry(prefix).or_insert(Some(location));
            *all_below = all_below.filter(|&known| known == location);
        }
    }
    let mut placement = Placement::new();
    let mut totals = HashMap::<&str, u64>::new();
    for (path, location, bytes) in paths() {
        let prefix = prefixes(path).find(|prefix| uniform[prefix].is_some()).unwrap_or(path);
        let total = totals.entry(prefix).or_default();
        *total = total.saturating_add(bytes);
        placement.add(prefix.to_owned(), location, GivenBy::Planner(*total));
    }
    placement
}

fn in_layer_order(leaves: Vec<Item>) -> Vec<Item> {
    let order = crate::path::layers::order(leaves.iter().map(Item::path));
    let mut leaves: Vec<_> = leaves.into_iter().map(Some).collect();
    order.into_iter().filter_map(|n| leaves[n].take()).collect()
}
