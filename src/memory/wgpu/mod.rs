//! GPUs through wgpu. It is an ordinary [`Backend`], except that it is built in, starts when one
//! of its devices is first asked for, and can gain devices later.

mod adapters;
mod buffer;
mod gpu;

use std::sync::{Arc, LazyLock, Mutex};

pub(crate) use buffer::WgpuMemory;
pub(crate) use gpu::Gpu;

use super::backend::{Backend, DeviceMemory};
use super::foreign::contain;
use super::{DeviceInfo, lock};
use crate::device::{Device, DeviceType, Vendor};
use crate::error::{Result, bail, err};

/// The machine's adapters, and then the devices that the user handed over. It only grows.
static STATES: LazyLock<Mutex<Vec<State>>> =
    LazyLock::new(|| Mutex::new(adapters::find().into_iter().map(State::Closed).collect()));

enum State {
    Closed(wgpu::Adapter),
    /// With its adapter, unless it is the user's.
    Open(Arc<Gpu>, Option<wgpu::Adapter>),
}

pub(super) struct Wgpu;

impl Backend for Wgpu {
    fn vendor(&self) -> Vendor {
        Vendor::Wgpu
    }

    fn device_count(&self) -> Result<usize> {
        Ok(lock(&STATES).len())
    }

    fn info(&self, index: usize) -> Result<DeviceInfo> {
        let info = adapter_info(index)?;
        Ok(DeviceInfo::new(format!("{} ({:?})", info.name, info.backend)))
    }

    fn is_software(&self, index: usize) -> bool {
        adapter_info(index).is_ok_and(|info| info.device_type == wgpu::DeviceType::Cpu)
    }

    fn largest_allocation(&self, index: usize) -> Result<usize> {
        Ok(usize::try_from(open(index)?.limits.max_buffer_size).unwrap_or(usize::MAX))
    }

    fn allocate(&self, index: usize, len: usize) -> Result<Box<dyn DeviceMemory>> {
        Ok(Box::new(WgpuMemory::new(open(index)?, len)?))
    }

    fn synchronize(&self, index: usize) -> Result<()> {
        last_opened(index)?.map_or(Ok(()), |gpu| gpu.finish())
    }
}

/// Whether `wgpu:0` is what `mps` names.
pub(super) fn first_is_metal() -> bool {
    adapter_info(0).is_ok_and(|info| info.backend == wgpu::Backend::Metal)
}

/// Looking at an adapter opens no device on it.
fn adapter_info(index: usize) -> Result<wgpu::AdapterInfo> {
    with_state(index, |state| match state {
        State::Closed(adapter) => Ok(adapter.get_info()),
        State::Open(gpu, _) => Ok(gpu.device.adapter_info()),
    })
}

/// The device `wgpu:{index}`, which stays open until it is lost, and is then opened again.
pub(crate) fn open(index: usize) -> Result<Arc<Gpu>> {
    with_state(index, |state| {
        let adapter = match state {
            State::Closed(adapter) => adapter.clone(),
            State::Open(gpu, Some(adapter)) if gpu.is_lost() => adapter.clone(),
            State::Open(gpu, _) => return Ok(gpu.clone()),
        };
        let (device, queue) = contain(|| adapters::open(&adapter))?;
        let gpu = Gpu::new(name(index)?, device, queue)?;
        *state = State::Open(gpu.clone(), Some(adapter));
        Ok(gpu)
    })
}

/// The device that the last allocation was made on, be it lost or not.
fn last_opened(index: usize) -> Result<Option<Arc<Gpu>>> {
    with_state(index, |state| {
        Ok(if let State::Open(gpu, _) = state { Some(gpu.clone()) } else { None })
    })
}

/// Gives the user's device the next index, unless it has one.
pub(crate) fn adopt(device: &wgpu::Device, queue: &wgpu::Queue) -> Result<Arc<Gpu>> {
    if !contain(|| Ok(device.queue() == *queue)).unwrap_or(false) {
        bail!(InvalidInput, "the wgpu queue belongs to another device");
    }
    let mut states = lock(&STATES);
    let known = states.iter().find_map(|state| match state {
        State::Open(gpu, _) if gpu.device == *device => Some(gpu.clone()),
        _ => None,
    });
    if let Some(gpu) = known {
        return Ok(gpu);
    }
    let gpu = Gpu::new(name(states.len())?, device.clone(), queue.clone())?;
    states.push(State::Open(gpu.clone(), None));
    Ok(gpu)
}

fn name(index: usize) -> Result<Device> {
    Device::checked(DeviceType::Wgpu, index as u128)
}

fn with_state<T>(index: usize, use_it: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
    let mut states = lock(&STATES);
    use_it(
        states.get_mut(index).ok_or_else(|| err!(DeviceUnavailable, "there is no wgpu:{index}"))?,
    )
}
