//! The moves that [`DeviceResident`] provides. Each is a rule for where a leaf goes.

use std::collections::BTreeSet;

use super::mover::{Destination, relocate};
use crate::device::{ArrayFamily, Device, DeviceSpec, DeviceType};
use crate::error::Result;
use crate::memory::get_device;
use crate::tree::{self, DeviceResident};

pub(crate) fn to_device(tree: &mut impl DeviceResident, spec: impl DeviceSpec) -> Result<()> {
    let device = get_device(spec)?;
    relocate(tree, |_, leaf| Ok(Destination::of(leaf, device)))
}

pub(crate) fn copy_to<T: DeviceResident + Clone>(tree: &T, spec: impl DeviceSpec) -> Result<T> {
    let mut copy = tree::clone_to_move(tree)?;
    to_device(&mut copy, spec)?;
    tree::detach_unmoved(&mut copy).map(|()| copy)
}

pub(crate) fn to_gpu(tree: &mut impl DeviceResident, index: Option<usize>) -> Result<()> {
    let gpu = index.map_or_else(|| get_device(ArrayFamily::CuPy.device()), get_device)?;
    let mut others = BTreeSet::new();
    relocate(tree, |_, leaf| {
        let here = leaf.device();
        if here.is_host() || here.shares_memory_with(gpu) || leaf.is_kept_on_host() {
            return Ok(Destination::of(leaf, gpu));
        }
        others.insert(here);
        Ok(Destination::Stay)
    })?;
    if !others.is_empty() {
        log::warn!("`to_gpu` left tensors on {others:?}; `to_device(\"{gpu}\")` would move them");
    }
    Ok(())
}

pub(crate) fn to_chx(tree: &mut impl DeviceResident) -> Result<()> {
    rename(tree, |device| match device.device_type() {
        DeviceType::Cpu => Some(Device::at(DeviceType::Native, 0)),
        DeviceType::CuPy => Some(device.memory()),
        _ => None,
    })
}

pub(crate) fn from_chx(tree: &mut impl DeviceResident) -> Result<()> {
    rename(tree, |device| device.fallback_device().ok())
}

fn rename(tree: &mut impl DeviceResident, to: impl Fn(Device) -> Option<Device>) -> Result<()> {
    relocate(tree, |_, leaf| {
        let device = to(leaf.device()).filter(|_| !leaf.is_offloaded());
        Ok(device.map_or(Destination::Stay, Destination::Device))
    })
}

pub(crate) fn devices(tree: &(impl DeviceResident + ?Sized)) -> Result<Vec<Device>> {
    let mut devices = Vec::new();
    (&tree).for_each_leaf(|_, leaf| {
        if !leaf.is_offloaded() && !devices.contains(&leaf.device()) {
            devices.push(leaf.device());
        }
        Ok(())
    })?;
    Ok(devices)
}
