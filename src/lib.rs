#![doc = include_str!("../README.md")]

#[cfg(target_endian = "big")]
compile_error!("paramtree keeps tensors in little-endian byte order and needs such a target");

// Each layer uses only those above it, apart from the provided methods of `DeviceResident`.
mod error;
mod limits;
mod sys;

mod device;

mod dtype;

mod memory;

mod engine;

mod path;

mod value;

mod tensor;

mod store;

mod catalog;

mod format;

mod tree;

mod load;

mod save;

mod state_dict;

mod transfer;

pub mod init;

mod stream;

#[cfg(feature = "mpi")]
pub mod distributed;

mod interop;

#[cfg(feature = "mpi")]
pub use mpi;
#[cfg(feature = "wgpu")]
pub use wgpu;
pub use {cudarc, float8, half, ndarray};

pub use error::{CheckpointLeft, Error, ErrorKind, Result};

pub use device::{
    AmbientGuard, ArrayFamily, Device, DeviceSpec, DeviceType, GpuIndex, OptionalDeviceSpec, Vendor,
};

pub use engine::Progress;
pub use memory::cuda::{CudaMut, CudaRef};
pub use memory::{DeviceInfo, Tuning, backend, get_device, get_optional_device, list_devices};

pub use dtype::DType;
pub use path::KeyPath;
// For the command.
#[doc(hidden)]
pub use path::layers;
pub use tensor::{AnyTensor, Element, Param, Role, Tensor};
pub use value::Plain;

/// A field that holds tensors is walked, a plain setting needs no word, and any other field must
/// say `skip` or `persistent`. So no data can be left behind by a move or a save.
///
/// ```
/// use paramtree::{DeviceResident, Param, Tensor};
///
/// #[derive(DeviceResident)]
/// #[resident(unsplit)]
/// struct Attention {
///     #[resident(rename = "c_attn.weight")]
///     qkv: Param,
///     #[resident(transient)]
///     mask: Tensor<bool>,
///     heads: usize,
///     #[resident(persistent)]
///     calls: u64,
///     #[resident(skip)]
///     timings: Vec<std::time::Duration>,
/// }
///
/// let (qkv, mask) = (Param::zeros(vec![4, 12])?, Tensor::zeros(vec![8, 8])?);
/// let mut layer = Attention { qkv, mask, heads: 2, calls: 0, timings: Vec::new() };
/// layer.to_device("native:1")?;
/// assert_eq!(layer.mask.device(), layer.qkv.device());
///
/// let saved = layer.state_dict()?;
/// assert!(saved.get("c_attn.weight").is_some() && saved.get("mask").is_none());
/// # Ok::<(), paramtree::Error>(())
/// ```
///
/// A plain setting is written as a primitive, `&str`, `String`, `PathBuf`, [`Device`] or [`DType`],
/// as a tuple of up to four numbers, as a `Vec` or an array of integers that are not bytes, or as an
/// `Option` of one. A load never changes it. Numbers and flags are saved, and a load that finds other
/// values fails.
///
/// | On a field | Effect |
/// |---|---|
/// | `skip` | It is never walked, and may have any type. |
/// | `rename = "name"` | Its name in paths. Dots are allowed. |
/// | `flatten` | Its name is left out of paths. |
/// | `persistent` | Any owned serde value, saved and loaded with the tensors. |
/// | `transient` | It is moved, but not saved or loaded: a cache, a mask. |
/// | `keep_on_host` | It stays on the host when the tree moves. |
/// | `shared` | It holds a [`Shared`] on purpose, though the type is `Clone` or `Deserialize`. |
///
/// | On the type | Effect |
/// |---|---|
/// | `tie("alias", "path")` | The leaf or subtree at `path` is saved and loaded as `alias` too, unless the tree has a leaf of its own there. |
/// | `unsplit` | A [`Placement`] keeps it on one device. |
/// | `crate = "path"` | Where this crate is, if not at `::paramtree`. |
/// | `bound = "T: Trait"` | Replaces the inferred bounds. Generic types that hold each other need it. |
pub use paramtree_derive::DeviceResident;
pub use tree::{
    DeviceResident, Filter, Flow, Leaf, LeafMut, Part, ReadGuard, Shared, Summary, TensorMut,
    Value, ValueMut, Visitor, VisitorMut, Walker, WalkerMut, WriteGuard,
};

#[doc(hidden)]
pub use tree::derive_support as __private;

pub use transfer::{
    ByteSize, DeviceManager, DeviceSelection, Example, Flat, Location, Placement, Planner,
    ToCpuVisitor, ToDeviceVisitor, concat_examples, concat_padded,
};

pub use format::Format;
pub use load::{Checkpoint, Load, LoadReport, OpenOptions, Sharding, Source};
pub use save::{Better, CheckpointManager, Save, SaveHandle, convert};
pub use state_dict::{StateDict, StateDictIter};
pub use store::ReadAt;

pub use init::seed::{manual_seed, manual_seed_all};

pub use stream::{Prefetch, Prefetched};

#[cfg(feature = "dlpack")]
pub use interop::dlpack;
pub use interop::torch::ParamGroups;
#[cfg(feature = "wgpu")]
pub use interop::wgpu::{WgpuContext, WgpuSlice};

/// Makes the code of each page a doctest.
macro_rules! pages {
    ($($(#[$condition:meta])? $name:ident $path:literal)*) => {$(
        #[cfg(doctest)]
        $(#[$condition])?
        #[doc = include_str!($path)]
        struct $name;
    )*};
}

pages! {
    ContributingPage "../CONTRIBUTING.md"
    ArchitecturePage "../docs/architecture.md"
    PerformancePage "../docs/performance.md"
    AdoptPage "../docs/guides/adopt.md"
    PortPage "../docs/guides/port.md"
    ServePage "../docs/guides/serve.md"
    TrainPage "../docs/guides/train.md"
    ManyDevicesPage "../docs/guides/devices.md"
    #[cfg(feature = "mpi")]
    MachinesPage "../docs/guides/machines.md"
    #[cfg(feature = "wgpu")]
    BackendsPage "../docs/reference/backends.md"
    CliPage "../docs/reference/cli.md"
    CudaPage "../docs/reference/cuda.md"
    DevicesPage "../docs/reference/devices.md"
    FormatsPage "../docs/reference/formats.md"
    GroupsPage "../docs/reference/groups.md"
    GuaranteesPage "../docs/reference/guarantees.md"
    #[cfg(feature = "dlpack")]
    InteropPage "../docs/reference/interop.md"
    LimitsPage "../docs/reference/limits.md"
    LoadingPage "../docs/reference/loading.md"
    PlacementPage "../docs/reference/placement.md"
    QuantizedPage "../docs/reference/quantized.md"
    RemotePage "../docs/reference/remote.md"
    SavingPage "../docs/reference/saving.md"
    TensorsPage "../docs/reference/tensors.md"
    TreePage "../docs/reference/tree.md"
}
