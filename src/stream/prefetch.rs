//! The [`Prefetch`] builder.

use super::Prefetched;
use crate::device::{Device, DeviceSpec};
use crate::engine::Observer;
use crate::error::Result;
use crate::load::read_deferred;
use crate::memory::get_device;
use crate::transfer::ToDeviceVisitor;
use crate::tree::{self, DeviceResident};

/// Brings values to a device one at a time, each while the one before it is in use.
///
/// ```
/// use paramtree::{DeviceResident, Param, Prefetch};
///
/// let layers = vec![Param::<f32, _>::zeros((8, 8))?; 4];
/// let prefetch = Prefetch::new("native:1")?;
/// for layer in prefetch.layers(&layers)? {
///     assert_eq!(layer?.device().to_string(), "native:1");
/// }
/// assert_eq!(layers.device().to_string(), "cpu");
/// # Ok::<(), paramtree::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Prefetch {
    device: Device,
    window: usize,
}

impl Prefetch {
    /// Fetches to the device that `spec` names, which must exist.
    pub fn new(spec: impl DeviceSpec) -> Result<Self> {
        Ok(Self { device: get_device(spec)?, window: 2 })
    }

    /// The most values on the device at once, the one in use included. The default is 2, and 1
    /// fetches nothing ahead.
    ///
    /// That holds if each value is dropped before the next is asked for, as in a `for` loop.
    pub fn window(self, values: usize) -> Self {
        Self { window: values.max(1), ..self }
    }

    /// A copy of each layer on the device. The layers themselves stay as they are.
    ///
    /// What is on the device already is not copied, unless it is packed. What is placed on `disk` is read straight to the
    /// device, from the checkpoint that the model was loaded from. Any parts of a model will do, in
    /// any order: `&model.h[4..]`, `model.h.iter().rev()` or `[&model.embed]`.
    pub fn layers<'a, T>(
        &self,
        layers: impl IntoIterator<Item = &'a T, IntoIter: 'a>,
    ) -> Result<Prefetched<'a, T>>
    where
        T: DeviceResident + Clone + Send + 'static,
    {
        let device = self.device;
        let copies = layers.into_iter().map(tree::clone_to_move);
        Prefetched::new(copies, device, self.window, move |layer, index, observer| {
            (read_deferred(layer, device, observer))
                .and_then(|()| expect_filled(layer))
                .and_then(|()| send(layer, device, observer))
                .and_then(|()| tree::detach_unmoved(layer))
                .map_err(|error| {
                    error.context(format_args!("cannot fetch layer {index} of the stream"))
                })
        })
    }

    /// Moves each value, such as a training batch, to the device.
    ///
    /// The iterator itself runs on the calling thread, so it may borrow. As with any move, it is an
    /// error if that thread has a [`Shared`](crate::Shared) node of the value locked.
    pub fn values<'a, T>(
        &self,
        values: impl IntoIterator<Item = T, IntoIter: 'a>,
    ) -> Result<Prefetched<'a, T>>
    where
        T: DeviceResident + Send + 'static,
    {
        self.try_values(values.into_iter().map(Ok))
    }

    /// [`values`](Self::values) for an iterator that can fail.
    pub fn try_values<'a, T>(
        &self,
        values: impl IntoIterator<Item = Result<T>, IntoIter: 'a>,
    ) -> Result<Prefetched<'a, T>>
    where
        T: DeviceResident + Send + 'static,
    {
        let device = self.device;
        Prefetched::new(values.into_iter(), device, self.window, move |value, index, observer| {
            send(value, device, observer)
                .map_err(|error| error.context(format_args!("cannot fetch value {index}")))
        })
    }
}

fn send(value: &mut impl DeviceResident, device: Device, observer: &Observer) -> Result<()> {
    value.accept_mut(&mut ToDeviceVisitor::new(device)?.observed(observer))
}

fn expect_filled(layer: &impl DeviceResident) -> Result<()> {
    layer
        .for_each_leaf(|_, leaf| if leaf.is_transient() { Ok(()) } else { leaf.buffer().map(drop) })
}
