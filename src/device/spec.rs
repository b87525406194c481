//! Everything that can stand for a device in a call.

use super::{Device, DeviceType, ambient_gpu, parse};
use crate::error::{Result, bail};

/// A string, an integer, a [`Device`] or a reference to a tensor, standing for a device.
///
/// [`Device`] lists the forms. `"auto"` is the first GPU, else the CPU. This trait is sealed.
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not name a device",
    note = "pass a string such as \"cuda:0\", an integer or a `Device`"
)]
pub trait DeviceSpec: ToSpec {}

impl<S: ToSpec + ?Sized> DeviceSpec for S {}

/// The sealed half of [`DeviceSpec`].
pub trait ToSpec {
    #[doc(hidden)]
    fn to_spec(&self) -> Result<Spec>;
}

/// A parsed spec.
#[derive(Clone, Copy, Debug)]
pub enum Spec {
    Named(Device),
    /// `cuda` with no index.
    AmbientGpu,
    Auto,
}

impl Spec {
    /// The device, where it can be told without a driver.
    pub(crate) fn named(self) -> Result<Device> {
        match self {
            Self::Named(device) => Ok(device),
            Self::AmbientGpu => Ok(Device::at(DeviceType::Cuda, ambient_gpu())),
            Self::Auto => {
                bail!(InvalidDevice, "`auto` depends on the machine; pass it to `get_device`")
            }
        }
    }
}

impl ToSpec for Device {
    fn to_spec(&self) -> Result<Spec> {
        Ok(Spec::Named(*self))
    }
}

impl ToSpec for str {
    fn to_spec(&self) -> Result<Spec> {
        parse::spec(self)
    }
}

impl ToSpec for String {
    fn to_spec(&self) -> Result<Spec> {
        parse::spec(self)
    }
}

impl<S: ToSpec + ?Sized> ToSpec for &S {
    fn to_spec(&self) -> Result<Spec> {
        (**self).to_spec()
    }
}

macro_rules! integer_specs {
    ($($integer:ty)*) => {$(
        impl ToSpec for $integer {
            fn to_spec(&self) -> Result<Spec> {
                parse::numbered(*self as i128).map(Spec::Named)
            }
        }
    )*};
}

integer_specs!(i8 i16 i32 i64 isize u8 u16 u32 u64 usize);

/// A [`DeviceSpec`], or an `Option<Device>` so that a plain `None` can stand for no device.
///
/// This trait is sealed.
pub trait OptionalDeviceSpec: ToOptionalSpec {}

impl<S: ToOptionalSpec> OptionalDeviceSpec for S {}

/// The sealed half of [`OptionalDeviceSpec`].
pub trait ToOptionalSpec {
    #[doc(hidden)]
    fn to_optional_spec(&self) -> Result<Option<Spec>>;
}

impl<S: ToSpec> ToOptionalSpec for S {
    fn to_optional_spec(&self) -> Result<Option<Spec>> {
        self.to_spec().map(Some)
    }
}

impl ToOptionalSpec for Option<Device> {
    fn to_optional_spec(&self) -> Result<Option<Spec>> {
        Ok(self.map(Spec::Named))
    }
}

/// Rules for reading a CUDA GPU's index out of a spec, a tensor or nothing.
///
/// ```
/// use paramtree::GpuIndex;
///
/// assert_eq!(GpuIndex::new().of("cuda:2")?, Some(2));
/// assert!(GpuIndex::new().of("cuda").is_err());
/// assert_eq!(GpuIndex::new().allow_ambient().of(None)?, Some(0));
/// assert_eq!(GpuIndex::new().allow_cpu().of("cpu")?, None);
/// # Ok::<(), paramtree::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct GpuIndex {
    ambient: bool,
    cpu: bool,
}

impl GpuIndex {
    /// The strict rules: the spec must name one GPU.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets `None`, and `cuda` with no index, mean the ambient GPU.
    pub fn allow_ambient(self) -> Self {
        Self { ambient: true, ..self }
    }

    /// Lets a host device through, as `None`.
    pub fn allow_cpu(self) -> Self {
        Self { cpu: true, ..self }
    }

    /// The index. It is `None` only for a host device, after [`allow_cpu`](Self::allow_cpu).
    pub fn of(self, spec: impl OptionalDeviceSpec) -> Result<Option<usize>> {
        let spec = spec.to_optional_spec()?.unwrap_or(Spec::AmbientGpu);
        if matches!(spec, Spec::AmbientGpu) && !self.ambient {
            bail!(InvalidDevice, "a GPU with an index is needed here, such as `cuda:0`");
        }
        match spec.named()? {
            device if device.cuda_index().is_some() => Ok(Some(device.index())),
            device if device.is_host() && self.cpu => Ok(None),
            device => bail!(InvalidDevice, "{device} is not a CUDA GPU"),
        }
    }
}
