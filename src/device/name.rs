//! [`Device`] and [`DeviceType`].

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::ToSpec;
use crate::error::{Error, Quoted, Result, bail};

/// The name of a place where tensors live.
///
/// Naming a device is free: it is looked up at first use, or by [`get_device`](crate::get_device).
/// Two names can mean one memory. `==` compares the names, and
/// [`shares_memory_with`](Self::shares_memory_with) the memory.
///
/// | Spec | Prints as | Memory |
/// |---|---|---|
/// | `cpu`, `cpu:0`, `@numpy`, a negative integer | `cpu` | host |
/// | `@cupy:N`, an integer N ≥ 0 | `@cupy:N` | GPU N |
/// | `cuda:N`, `gpu:N`; without `:N`, the ambient GPU, else 0 | `cuda:N` | GPU N |
/// | `native:N` | `native:N` | host; `native:0` is the CPU's, and the others are separate |
/// | `@intel64` | `@intel64` | host, 64-byte aligned |
/// | `pinned` | `pinned` | host, page-locked |
/// | `mps`, `wgpu:N` | `mps:0`, `wgpu:N` | a GPU through wgpu; `mps` is `wgpu:0` where that is Metal |
/// | `mlu:N`, `npu:N`, `musa:N` | the same | a registered backend's |
///
/// ```
/// use paramtree::Device;
///
/// let gpu: Device = "cuda:1".parse()?;
/// assert_eq!(gpu.fallback_device()?.to_string(), "@cupy:1");
/// assert!(gpu.shares_memory_with("@cupy:1".parse()?));
/// # Ok::<(), paramtree::Error>(())
/// ```
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Device {
    kind: DeviceType,
    index: u32,
}

/// The part of a [`Device`] before its index.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum DeviceType {
    /// `cpu`
    #[default]
    Cpu,
    /// `native:N`
    Native,
    /// `@intel64`
    Intel64,
    /// `pinned`
    Pinned,
    /// `cuda:N`
    Cuda,
    /// `@cupy:N`
    CuPy,
    /// `mps:0`
    Mps,
    /// `wgpu:N`
    Wgpu,
    /// `mlu:N`
    Mlu,
    /// `npu:N`
    Npu,
    /// `musa:N`
    Musa,
}

impl DeviceType {
    pub(super) const ALL: [Self; 11] = {
        use DeviceType::*;
        [Cpu, Native, Intel64, Pinned, Cuda, CuPy, Mps, Wgpu, Mlu, Npu, Musa]
    };

    pub(super) const fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Native => "native",
            Self::Intel64 => "@intel64",
            Self::Pinned => "pinned",
            Self::Cuda => "cuda",
            Self::CuPy => "@cupy",
            Self::Mps => "mps",
            Self::Wgpu => "wgpu",
            Self::Mlu => "mlu",
            Self::Npu => "npu",
            Self::Musa => "musa",
        }
    }

    const fn last_index(self) -> u32 {
        match self {
            Self::Cpu | Self::Intel64 | Self::Pinned | Self::Mps => 0,
            Self::Native => i32::MAX as u32,
            // PyTorch wraps past this one, so a larger index would name another card there.
            _ => i8::MAX as u32,
        }
    }
}

impl Device {
    /// The CPU, which is also the default.
    pub const CPU: Self = Self::at(DeviceType::Cpu, 0);

    /// Builds a device from its type, a [`DeviceType`] or its name, and an index.
    ///
    /// ```
    /// use paramtree::{Device, DeviceType};
    ///
    /// assert_eq!(Device::new(DeviceType::Cuda, 1)?, Device::new("cuda", 1)?);
    /// assert!(Device::new("cuda:1", 0).is_err());
    /// # Ok::<(), paramtree::Error>(())
    /// ```
    pub fn new(device_type: impl AsRef<str>, index: usize) -> Result<Self> {
        let name = device_type.as_ref();
        if name.contains(':') {
            bail!(InvalidDevice, "{} has an index already, so {index} is a second", Quoted(name));
        }
        Self::checked(name.parse()?, index as u128)
    }

    pub(crate) const fn at(kind: DeviceType, index: u32) -> Self {
        Self { kind, index }
    }

    pub(crate) fn checked(kind: DeviceType, index: u128) -> Result<Self> {
        let last = kind.last_index();
        match u32::try_from(index) {
            Ok(index) if index <= last => Ok(Self { kind, index }),
            _ if kind == DeviceType::Cpu => bail!(
                InvalidDevice,
                "`cpu:{index}` is not a device; for another host device, use `native:{index}`"
            ),
            _ => bail!(InvalidDevice, "`{kind}:{index}` is out of range: the last index is {last}"),
        }
    }

    /// The part before the index.
    pub const fn device_type(self) -> DeviceType {
        self.kind
    }

    /// The index, which is 0 for a device that prints without one.
    pub const fn index(self) -> usize {
        self.index as usize
    }

    /// Whether the CPU can address this device's memory, so that `view()` works.
    pub const fn is_host(self) -> bool {
        use DeviceType::*;
        matches!(self.kind, Cpu | Native | Intel64 | Pinned)
    }

    /// Whether both names mean one memory, so that a move between them copies nothing.
    pub fn shares_memory_with(self, other: Self) -> bool {
        self.memory() == other.memory()
    }

    /// The NumPy- or CuPy-style device that stands in for this one, as in Chainer: `@cupy:N` for
    /// `cuda:N`, and `cpu` for `native:N`. Those two are their own. Other devices have none.
    pub fn fallback_device(self) -> Result<Self> {
        match self.kind {
            DeviceType::Cpu | DeviceType::Native => Ok(Self::CPU),
            DeviceType::Cuda | DeviceType::CuPy => Ok(Self::at(DeviceType::CuPy, self.index)),
            _ => bail!(InvalidDevice, "{self} has no fallback device"),
        }
    }

    /// The one name that stands for this device's memory.
    pub(crate) const fn memory(self) -> Self {
        match (self.kind, self.index) {
            (DeviceType::Native, 0) => Self::CPU,
            (DeviceType::CuPy, index) => Self::at(DeviceType::Cuda, index),
            // Where there is Metal, its adapter comes first.
            (DeviceType::Mps, _) if cfg!(target_vendor = "apple") => Self::at(DeviceType::Wgpu, 0),
            _ => self,
        }
    }

    /// The N of `cuda:N` or `@cupy:N`.
    pub(crate) fn cuda_index(self) -> Option<u32> {
        (self.memory().kind == DeviceType::Cuda).then_some(self.index)
    }
}

impl AsRef<str> for DeviceType {
    fn as_ref(&self) -> &str {
        self.name()
    }
}

impl fmt::Display for DeviceType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            DeviceType::Cpu | DeviceType::Intel64 | DeviceType::Pinned => self.kind.fmt(f),
            kind => f.pad(&format!("{kind}:{}", self.index)),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.to_spec()?.named()
    }
}

impl Serialize for Device {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Reads a string, and in text formats an integer too, as configuration files have both.
impl<'de> Deserialize<'de> for Device {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct AnySpec;

        impl de::Visitor<'_> for AnySpec {
            type Value = Device;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a device such as \"cpu\" or \"cuda:0\"")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Device, E> {
                text.parse().map_err(E::custom)
            }

            fn visit_i64<E: de::Error>(self, number: i64) -> Result<Device, E> {
                self.visit_str(&number.to_string())
            }

            fn visit_u64<E: de::Error>(self, number: u64) -> Result<Device, E> {
                self.visit_str(&number.to_string())
            }
        }

        if deserializer.is_human_readable() {
            deserializer.deserialize_any(AnySpec)
        } else {
            deserializer.deserialize_str(AnySpec)
        }
    }
}
