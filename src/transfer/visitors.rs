//! Moves as visitors.

use std::ops::ControlFlow;

use super::mover::{Destination, Move};
use crate::device::{Device, DeviceSpec};
use crate::engine::{Observer, Progress};
use crate::error::{Result, bail};
use crate::memory::get_device;
use crate::path::KeyPath;
use crate::tree::{DeviceResident, LeafMut, VisitorMut};

/// Moves a tree to one device. It is what [`to_device`](DeviceResident::to_device) does, with options.
///
/// It plans and copies the whole tree in [`prepare`](VisitorMut::prepare), and its visits only swap.
/// So a failed move changes nothing, and for a moment the tree is on both devices.
///
/// ```
/// use std::ops::ControlFlow;
///
/// use paramtree::{DeviceResident, Tensor, ToDeviceVisitor};
///
/// let mut model = vec![Tensor::<f32, _>::zeros(1000)?];
/// model.accept_mut(&mut ToDeviceVisitor::new("native:1")?.progress(|progress| {
///     println!("{} of {} bytes", progress.done(), progress.total());
///     ControlFlow::Continue(())
/// }))?;
/// # Ok::<(), paramtree::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "pass it to `accept_mut`"]
pub struct ToDeviceVisitor {
    device: Device,
    incremental: bool,
    observer: Observer,
    current: Option<Move>,
}

impl ToDeviceVisitor {
    /// A visitor for the device that `spec` names, which must exist.
    pub fn new(spec: impl DeviceSpec) -> Result<Self> {
        get_device(spec).map(Self::to)
    }

    fn to(device: Device) -> Self {
        Self { device, incremental: false, observer: Observer::default(), current: None }
    }

    /// Lets go of the originals every 32 MiB, or after each larger tensor, for a lower peak.
    ///
    /// This gives up all or nothing: after an error each leaf is whole, but only some have moved.
    pub fn incremental(self) -> Self {
        Self { incremental: true, ..self }
    }

    /// Reports progress to `callback`, which can cancel the move.
    pub fn progress(
        self,
        callback: impl FnMut(Progress) -> ControlFlow<()> + Send + 'static,
    ) -> Self {
        self.observed(&Observer::new(callback))
    }

    pub(crate) fn observed(self, observer: &Observer) -> Self {
        Self { observer: observer.clone(), ..self }
    }
}

impl VisitorMut for ToDeviceVisitor {
    fn prepare(&mut self, tree: &dyn DeviceResident) -> Result<()> {
        let observer = self.observer.clone();
        let mut planned =
            Move::plan(tree, |_, leaf| Ok(Destination::of(leaf, self.device)), observer)?;
        if !self.incremental {
            planned.transfer(u64::MAX)?;
        }
        self.current = Some(planned);
        Ok(())
    }

    fn visit(&mut self, path: &KeyPath, leaf: LeafMut<'_>) -> Result<()> {
        let Some(current) = &mut self.current else {
            bail!(InvalidInput, "the move has no plan; call `prepare` first, as `accept_mut` does");
        };
        // After a failure, the rest of the plan would keep the tree's old tensors alive.
        current.visit(path, leaf).inspect_err(|_| self.current = None)
    }

    fn finish(&mut self) -> Result<()> {
        self.current.take().map_or(Ok(()), |mut current| current.finish())
    }
}

/// Moves a tree to the CPU: a [`ToDeviceVisitor`] that cannot fail to find its device.
#[derive(Debug)]
#[must_use = "pass it to `accept_mut`"]
pub struct ToCpuVisitor(ToDeviceVisitor);

impl ToCpuVisitor {
    /// A visitor for the CPU.
    pub fn new() -> Self {
        Self(ToDeviceVisitor::to(Device::CPU))
    }
}

impl Default for ToCpuVisitor {
    fn default() -> Self {
        Self::new()
    }
}

impl VisitorMut for ToCpuVisitor {
    fn prepare(&mut self, tree: &dyn DeviceResident) -> Result<()> {
        self.0.prepare(tree)
    }

    fn visit(&mut self, path: &KeyPath, leaf: LeafMut<'_>) -> Result<()> {
        self.0.visit(path, leaf)
    }

    fn finish(&mut self) -> Result<()> {
        self.0.finish()
    }
}
