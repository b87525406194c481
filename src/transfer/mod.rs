//! Moving trees between devices.

mod batch;
mod cast;
mod manager;
mod mover;
mod moves;
mod pack;
mod placement;
mod scope;
mod visitors;

pub use batch::{Example, concat_examples, concat_padded};
pub(crate) use cast::cast;
pub use manager::{DeviceManager, DeviceSelection};
pub(crate) use moves::{copy_to, devices, from_chx, to_chx, to_device, to_gpu};
pub use pack::Flat;
pub(crate) use pack::{for_each_flat, pack};
pub use placement::{ByteSize, Location, Placement, Planner};
pub(crate) use scope::on_device;
pub use visitors::{ToCpuVisitor, ToDeviceVisitor};
