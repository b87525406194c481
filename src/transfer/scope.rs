//! Visiting a device and coming back.

use std::collections::HashMap;
use std::panic::{self, AssertUnwindSafe};

use super::devices;
use super::mover::{Destination, relocate};
use crate::device::{Device, DeviceSpec};
use crate::error::Result;
use crate::memory::get_device;
use crate::tree::{DeviceResident, Inventory};

pub(crate) fn on_device<T: DeviceResident, R>(
    tree: &mut T,
    spec: impl DeviceSpec,
    work: impl FnOnce(&mut T) -> R,
) -> Result<R> {
    let device = get_device(spec)?;
    let homes = Homes::of(tree)?;
    // What is on `disk` stays there, and can be streamed.
    relocate(tree, |_, leaf| {
        Ok(if leaf.is_offloaded() { Destination::Stay } else { Destination::of(leaf, device) })
    })?;
    // The panic goes on below, so nobody sees the tree who would not have without this.
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
        let _ambient = device.make_ambient();
        work(tree)
    }));
    match (outcome, homes.restore(tree)) {
        (Ok(value), restored) => restored.map(|()| value),
        (Err(payload), restored) => {
            restored.unwrap_or_else(|error| log::error!("{error}"));
            panic::resume_unwind(payload)
        }
    }
}

/// Where each leaf was.
struct Homes {
    by_path: HashMap<String, Destination>,
    for_new_leaves: Device,
}

impl Homes {
    fn of(tree: &impl DeviceResident) -> Result<Self> {
        let (mut by_path, mut in_use) = (HashMap::new(), Vec::new());
        let (_still, leaves) = Inventory::of_still_leaves(tree)?;
        for item in leaves {
            let leaf = item.as_leaf();
            let home = if leaf.is_offloaded() {
                Destination::Disk
            } else {
                Destination::Device(leaf.device())
            };
            if !leaf.is_kept_on_host() && !leaf.is_offloaded() {
                in_use.push(leaf.device());
            }
            by_path.extend(item.names.into_iter().map(|name| (name.path, home)));
        }
        in_use.dedup_by_key(|device| device.memory());
        let for_new_leaves = if let [only] = in_use[..] { only } else { Device::CPU };
        Ok(Self { by_path, for_new_leaves })
    }

    fn restore(&self, tree: &mut impl DeviceResident) -> Result<()> {
        let moved = relocate(tree, |path, leaf| {
            Ok(match self.by_path.get(path.as_str()) {
                // One that was filled meanwhile cannot go back to the disk.
                Some(Destination::Disk) if !leaf.is_lazy() => Destination::Device(Device::CPU),
                Some(&home) => home,
                None => Destination::of(leaf, self.for_new_leaves),
            })
        });
        moved.map_err(|error| match devices(tree) {
            Ok(now) => {
                error.context(format_args!("cannot move back, so the data stays on {now:?}"))
            }
            Err(_) => {
                error.context("cannot move back, so the data stays where the closure left it")
            }
        })
    }
}
