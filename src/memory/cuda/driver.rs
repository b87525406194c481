//! Finding the driver and opening GPUs.

use std::collections::BTreeMap;
use std::sync::{Mutex, OnceLock};

use cudarc::driver::{DriverError, result, sys};

use super::context::{Context, Stream};
use super::pool::Pool;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::memory::{DeviceInfo, lock};

pub(crate) const VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";

/// Why a card refuses a context when another program has filled it (`OUT_OF_MEMORY`) or holds it
/// exclusively (`DEVICE_UNAVAILABLE`, which cudarc names only for later CUDA versions).
const TAKEN: [u32; 2] = [2, 46];

/// The variable as the driver read it.
static VISIBLE_AT_START: OnceLock<Option<String>> = OnceLock::new();
static COUNT: OnceLock<Result<usize, String>> = OnceLock::new();
static OPEN: Mutex<BTreeMap<usize, &Gpu>> = Mutex::new(BTreeMap::new());

/// An opened GPU. Its primary context and its streams stay for the rest of the process.
pub(super) struct Gpu {
    pub ordinal: usize,
    pub device: sys::CUdevice,
    /// For allocations, and copies to this GPU.
    pub stream: Stream,
    pub downloads: Stream,
    /// For frees that wait for the user's work. No other stream of ours ever does.
    pub frees: Stream,
    /// Some devices have no pools.
    pub pool: Option<Pool>,
}

/// How many GPUs there are, at least one, or why there is none. The first call loads the driver.
pub(crate) fn device_count() -> Result<usize, String> {
    COUNT.get_or_init(start).clone()
}

/// Looks for the driver without starting it.
pub(crate) fn find_driver() -> Result<(), String> {
    let missing = "no CUDA driver is installed (libcuda was not found)";
    if driver_is_present() { Ok(()) } else { Err(missing.into()) }
}

/// Whether anything in this process has started the driver.
///
/// The driver has no call for that. It does promise `NOT_INITIALIZED` from any call before
/// `cuInit`, which is the only way to learn of another library's start.
pub(crate) fn has_started() -> bool {
    let asleep = Err(DriverError(sys::CUresult::CUDA_ERROR_NOT_INITIALIZED));
    VISIBLE_AT_START.get().is_some()
        || (driver_is_present() && result::device::get_count() != asleep)
}

/// The value of `CUDA_VISIBLE_DEVICES` that decides the GPUs' indices, or will.
pub(crate) fn visible_devices() -> Option<String> {
    let now = || Some(std::env::var_os(VISIBLE_DEVICES)?.to_string_lossy().into_owned());
    VISIBLE_AT_START.get().cloned().unwrap_or_else(now)
}

fn start() -> Result<usize, String> {
    find_driver()?;
    let _ = VISIBLE_AT_START.set(visible_devices());
    match result::init().and_then(|()| result::device::get_count()) {
        Ok(count @ 1..) => Ok(count as usize),
        Ok(_) | Err(DriverError(sys::CUresult::CUDA_ERROR_NO_DEVICE)) => {
            let hidden =
                visible_devices().map(|value| format!(" ({VISIBLE_DEVICES} is {value:?})"));
            Err(format!("the CUDA driver finds no card{}", hidden.unwrap_or_default()))
        }
        Err(error) => Err(format!("the CUDA driver does not start ({:?})", error.0)),
    }
}

/// cudarc panics at the first call if it cannot load the driver, so this is asked first.
fn driver_is_present() -> bool {
    // cudarc has its check only when it loads the driver at run time, and the final program makes
    // that choice, so no `cfg` here can tell. The glob below brings cudarc's in if it exists. A
    // program that links the driver gets this one.
    #[allow(dead_code)]
    unsafe fn is_culib_present() -> bool {
        true
    }
    {
        #[allow(unused_imports)]
        use sys::*;
        // SAFETY: it opens the system's driver library, as any CUDA program does.
        unsafe { is_culib_present() }
    }
}

impl Gpu {
    /// `ordinal` is below [`device_count`].
    pub fn open(ordinal: usize) -> Result<&'static Self> {
        let mut open = lock(&OPEN);
        if let Some(&gpu) = open.get(&ordinal) {
            return Ok(gpu);
        }
        let primary = Primary::retain(card(ordinal)?)?;
        let Primary { device, context } = primary;
        let _current = context.enter()?;
        let pools = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED;
        // SAFETY: the device came from the driver.
        let has_pools = unsafe { result::device::get_attribute(device, pools) }? > 0;
        let create = || {
            result::stream::create(result::stream::StreamKind::NonBlocking)
                .map(|raw| Stream { context, raw })
        };
        let pool = has_pools.then(|| Pool::create(device)).transpose()?;
        let (stream, downloads, frees) = (create()?, create()?, create()?);
        let gpu = Box::leak(Box::new(Self { ordinal, device, stream, downloads, frees, pool }));
        std::mem::forget(primary);
        Ok(*open.entry(ordinal).or_insert(gpu))
    }

    /// Any GPU, without making a context on one that the program does not use.
    pub fn any() -> Result<&'static Self> {
        let open = lock(&OPEN).values().next().copied();
        let ambient = crate::device::ambient_gpu() as usize;
        let usable = if ambient < device_count().unwrap_or(0) { ambient } else { 0 };
        open.map_or_else(|| Self::open(usable), Ok)
    }

    pub fn if_open(device: Device) -> Option<&'static Self> {
        lock(&OPEN).get(&(device.cuda_index()? as usize)).copied()
    }
}

fn card(ordinal: usize) -> Result<sys::CUdevice> {
    Ok(result::device::get(i32::try_from(ordinal).map_err(Error::other)?)?)
}

/// One reference on a GPU's primary context.
struct Primary {
    device: sys::CUdevice,
    context: Context,
}

impl Primary {
    fn retain(device: sys::CUdevice) -> Result<Self, DriverError> {
        // SAFETY: the device came from the driver.
        Ok(Self { device, context: Context(unsafe { result::primary_ctx::retain(device) }?) })
    }
}

impl Drop for Primary {
    fn drop(&mut self) {
        // SAFETY: this gives back the reference that `retain` took.
        let _ = unsafe { result::primary_ctx::release(self.device) };
    }
}

pub(crate) fn synchronize(ordinal: usize) -> Result<()> {
    Ok(Gpu::open(ordinal)?.stream.synchronize()?)
}

/// Whether that many bytes are free on a GPU, not counting what our pool holds idle.
pub(crate) fn has_room(ordinal: usize, bytes: u64) -> Result<bool> {
    let _current = Gpu::open(ordinal)?.stream.context.enter()?;
    Ok(result::mem_get_info()?.0 as u64 >= bytes)
}

pub(crate) fn info(ordinal: usize) -> Result<DeviceInfo> {
    let device = card(ordinal)?;
    // Not `Gpu::open`: a look at every card must not leave a context on each.
    let (free, total) = match Primary::retain(device) {
        Ok(primary) => {
            let _current = primary.context.enter()?;
            result::mem_get_info()?
        }
        Err(error) if TAKEN.contains(&(error.0 as u32)) => {
            // SAFETY: the device came from the driver.
            (0, unsafe { result::device::total_mem(device) }?)
        }
        Err(error) => return Err(error.into()),
    };
    let name = result::device::get_name(device)?;
    Ok(DeviceInfo::new(name).with_memory(total as u64, free as u64))
}
