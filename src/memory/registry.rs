//! Which devices exist, and who serves each.

use std::sync::{Arc, Mutex};

use super::backend::Backend;
use super::foreign::{ForeignDevice, contain};
use super::{cuda, lock};
use crate::device::{Device, DeviceSpec, DeviceType, OptionalDeviceSpec, Spec, Vendor};
use crate::error::{Result, bail, err};

/// In the order of registration. It only grows, so an index never changes.
static BACKENDS: Mutex<Vec<Registered>> = Mutex::new(Vec::new());

#[derive(Clone)]
struct Registered {
    backend: Arc<dyn Backend>,
    vendor: Vendor,
    count: usize,
}

/// Who serves a device.
pub(crate) enum Location {
    Host,
    Pinned,
    Cuda(usize),
    Backend(ForeignDevice),
}

impl Location {
    pub fn is_software(&self) -> bool {
        matches!(self, Self::Backend(card) if card.is_software())
    }
}

/// Adds a vendor's devices for the rest of the process.
///
/// They take the next indices of their [`DeviceType`]. For `cuda`, NVIDIA's cards always come first.
/// [`Vendor::device`] and [`Device::vendor`] map between the two numberings. Each vendor can have
/// one backend, and NVIDIA's and wgpu's are built in.
pub fn register(backend: impl Backend) -> Result<()> {
    let (vendor, count) = contain(|| Ok((backend.vendor(), backend.device_count()?)))?;
    if Device::checked(vendor.device_type(), count.saturating_sub(1) as u128).is_err() {
        bail!(Limit, "the {vendor} backend has {count} devices, more than can be named");
    }
    let mut backends = lock(&BACKENDS);
    let built_in = matches!(vendor, Vendor::Nvidia | Vendor::Wgpu);
    if built_in || backends.iter().any(|known| known.vendor == vendor) {
        bail!(InvalidInput, "{vendor} has a backend already");
    }
    backends.push(Registered { backend: Arc::new(backend), vendor, count });
    Ok(())
}

/// Parses a spec and checks that the device exists.
///
/// `"auto"` is the first GPU that is not emulated in software, else the CPU. The error for a missing
/// GPU says whether the driver, the card or the index is what is missing.
///
/// ```
/// assert_eq!(paramtree::get_device(-1)?, paramtree::Device::CPU);
/// # Ok::<(), paramtree::Error>(())
/// ```
pub fn get_device(spec: impl DeviceSpec) -> Result<Device> {
    resolve(spec.to_spec()?)
}

/// [`get_device`] where there may be no device. A converter of your own can start with this, and so
/// takes the same arguments as [`concat_examples`](crate::concat_examples).
pub fn get_optional_device(spec: impl OptionalDeviceSpec) -> Result<Option<Device>> {
    spec.to_optional_spec()?.map(resolve).transpose()
}

fn resolve(spec: Spec) -> Result<Device> {
    match spec {
        Spec::Auto => {
            let is_real = |&device: &Device| locate(device).is_ok_and(|found| !found.is_software());
            Ok(accelerators().find(is_real).unwrap_or_default())
        }
        spec => spec.named().and_then(|device| locate(device).map(|_| device)),
    }
}

/// One card, in its vendor's numbering.
struct Card {
    vendor: Vendor,
    index: usize,
    backend: Option<Arc<dyn Backend>>,
}

/// The cards of one type, in the order of their indices.
fn cards(kind: DeviceType) -> Vec<Card> {
    let nvidia = if kind == DeviceType::Cuda { cuda::device_count().unwrap_or(0) } else { 0 };
    let mut cards: Vec<Card> =
        (0..nvidia).map(|index| Card { vendor: Vendor::Nvidia, index, backend: None }).collect();
    for Registered { backend, vendor, count } in backends(kind) {
        let backend = Some(backend);
        cards.extend((0..count).map(|index| Card { vendor, index, backend: backend.clone() }));
    }
    cards
}

fn backends(kind: DeviceType) -> Vec<Registered> {
    #[cfg(feature = "wgpu")]
    if kind == DeviceType::Wgpu {
        let backend = Arc::new(super::wgpu::Wgpu);
        let (vendor, count) = (backend.vendor(), backend.device_count().unwrap_or(0));
        return vec![Registered { backend, vendor, count }];
    }
    lock(&BACKENDS).iter().filter(|known| known.vendor.device_type() == kind).cloned().collect()
}

/// Every device that is not the host, best first. wgpu starts only if the caller reads that far.
pub(crate) fn accelerators() -> impl Iterator<Item = Device> {
    let of_type = |kind| (0..cards(kind).len()).flat_map(move |n| Device::checked(kind, n as u128));
    [DeviceType::Cuda, DeviceType::Mlu, DeviceType::Npu, DeviceType::Musa, DeviceType::Wgpu]
        .into_iter()
        .flat_map(of_type)
}

fn card(device: Device) -> Result<Card> {
    #[cfg(feature = "wgpu")]
    if device.device_type() == DeviceType::Mps
        && !(cfg!(target_vendor = "apple") && super::wgpu::first_is_metal())
    {
        bail!(
            DeviceUnavailable,
            "{device} is not available: it is Apple's Metal adapter, and this machine has none; \
             other GPUs are `wgpu:N`"
        );
    }
    let kind = device.memory().device_type();
    let mut cards = cards(kind);
    let reason = match (cards.len(), kind) {
        (count, _) if device.index() < count => return Ok(cards.swap_remove(device.index())),
        (0, DeviceType::Cuda) => cuda::device_count().err().unwrap_or_default(),
        (0, DeviceType::Wgpu) if cfg!(feature = "wgpu") => {
            "wgpu finds no Vulkan, Metal or DirectX 12 adapter".into()
        }
        (0, DeviceType::Mps | DeviceType::Wgpu) => "it needs paramtree's `wgpu` feature".into(),
        (0, _) => format!("no backend with `{kind}` devices is registered"),
        (1, _) => format!("the index is too high: the only card is {kind}:0"),
        (count, _) => format!("the index is too high: the cards are {kind}:0 to {}", count - 1),
    };
    bail!(DeviceUnavailable, "{device} is not available: {reason}")
}

pub(crate) fn locate(device: Device) -> Result<Location> {
    match device.device_type() {
        DeviceType::Pinned => cuda::device_count().map(|_| Location::Pinned).map_err(|reason| {
            err!(DeviceUnavailable, "pinned memory comes from CUDA, and {reason}")
        }),
        _ if device.is_host() => Ok(Location::Host),
        _ => card(device).map(|card| match card.backend {
            Some(backend) => Location::Backend(ForeignDevice { backend, index: card.index }),
            None => Location::Cuda(card.index),
        }),
    }
}

/// Waits for the library's copies to a device.
pub(crate) fn synchronize(device: Device) -> Result<()> {
    let landed = match locate(device)? {
        Location::Host | Location::Pinned => Ok(()),
        Location::Cuda(ordinal) => cuda::synchronize(ordinal),
        Location::Backend(card) => card.synchronize(),
    };
    landed.map_err(|error| error.context(format_args!("cannot copy to {device}")))
}

/// Makes the idle memory of a device available to other programs. It waits for no kernel.
pub(crate) fn release_idle(device: Device) {
    if let Err(error) = cuda::release_surplus(device) {
        log::warn!("cannot release freed memory on {device}: {error}");
    }
}

impl Device {
    /// Who makes this accelerator, and its index among that vendor's cards.
    pub fn vendor(self) -> Result<(Vendor, usize)> {
        if self.is_host() {
            bail!(InvalidDevice, "{self} is host memory, and has no vendor");
        }
        card(self).map(|card| (card.vendor, card.index))
    }
}

impl Vendor {
    /// The device that is this vendor's card number `index`.
    pub fn device(self, index: usize) -> Result<Device> {
        let kind = self.device_type();
        match cards(kind).iter().position(|card| (card.vendor, card.index) == (self, index)) {
            Some(position) => Device::checked(kind, position as u128),
            None => bail!(DeviceUnavailable, "there is no {self} card with index {index}"),
        }
    }
}
