//! Lending tensors to the user's own wgpu code.

use std::num::NonZero;
use std::sync::Arc;

use crate::device::{Device, DeviceSpec, DeviceType};
use crate::error::{Bytes, Result, bail};
use crate::memory::backend::MemoryRef;
use crate::memory::get_device;
use crate::memory::wgpu::{self as backend, Gpu, WgpuMemory};
use crate::tensor::{AnyTensor, Element, Tensor};
use crate::tree::{LeafMut, TensorMut};

/// The wgpu device and queue behind `wgpu:N` or `mps`.
///
/// All of the library's copies go through this queue, so they are in order with whatever you have
/// submitted to it.
///
/// ```no_run
/// use paramtree::{DeviceResident, Tensor, WgpuContext, ndarray::array};
///
/// let gpu = WgpuContext::of("wgpu:0")?;
/// let mut bias = Tensor::from(array![1.0_f32, 2.0]);
/// bias.to_device(gpu.name())?;
///
/// let slice = bias.wgpu_mut()?;
/// gpu.queue().write_buffer(slice.buffer(), slice.offset(), &7.0_f32.to_le_bytes());
/// assert_eq!(bias.to_array()?, array![7.0, 2.0]);
/// # Ok::<(), paramtree::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct WgpuContext(Arc<Gpu>);

impl WgpuContext {
    /// The context of a device or of a tensor's device. The library opens each adapter once, with
    /// its best limits and with whichever 16- and 64-bit shader types it has.
    pub fn of(spec: impl DeviceSpec) -> Result<Self> {
        let device = get_device(spec)?;
        expect_wgpu(device)?;
        backend::open(device.index()).map(Self)
    }

    /// Lets tensors live on a device that you opened, for the rest of the process.
    ///
    /// Its [`name`](Self::name) is the next free `wgpu:N` after the machine's adapters, and the
    /// same one each time.
    pub fn adopt(device: &wgpu::Device, queue: &wgpu::Queue) -> Result<Self> {
        backend::adopt(device, queue).map(Self)
    }

    /// Its `wgpu:N`, for moves and placement.
    pub fn name(&self) -> Device {
        self.0.name
    }

    /// For making pipelines, bind groups and buffers.
    pub fn device(&self) -> &wgpu::Device {
        &self.0.device
    }

    /// For submitting work.
    pub fn queue(&self) -> &wgpu::Queue {
        &self.0.queue
    }
}

/// A tensor's part of a wgpu buffer. [`AnyTensor::wgpu`] and [`Tensor::wgpu_mut`] make one.
///
/// Small tensors share a buffer, so stay within the offset and the size. Write only through a
/// slice from `wgpu_mut`, and submit that work before the tensor is next cloned, read or moved.
#[derive(Clone, Copy, Debug)]
pub struct WgpuSlice<'a>(MemoryRef<'a, WgpuMemory>);

impl<'a> WgpuSlice<'a> {
    /// The buffer, which has the usages `STORAGE`, `COPY_SRC` and `COPY_DST`.
    pub fn buffer(&self) -> &'a wgpu::Buffer {
        &self.0.memory().buffer
    }

    /// Where the tensor starts in the buffer: a multiple of 256.
    pub fn offset(&self) -> u64 {
        self.0.offset() as u64
    }

    /// The tensor's bytes. The padding up to the next multiple of 256 is the tensor's too.
    pub fn size(&self) -> u64 {
        self.0.byte_len() as u64
    }

    /// The whole tensor as a storage binding, its size rounded up to 4 bytes as WGSL asks.
    ///
    /// A device may hold larger tensors than it can bind. That is a
    /// [`Limit`](crate::ErrorKind::Limit) error; bind such a tensor in parts.
    pub fn binding(&self) -> Result<wgpu::BindingResource<'a>> {
        let gpu = &self.0.memory().gpu;
        let size = self.size().next_multiple_of(wgpu::COPY_BUFFER_ALIGNMENT);
        let limit = gpu.limits.max_storage_buffer_binding_size;
        if size > limit {
            bail!(
                Limit,
                "the tensor takes {}, and {} binds at most {} at once; bind it in parts, with \
                 `buffer()` and `offset()`",
                Bytes(size),
                gpu.name,
                Bytes(limit)
            );
        }
        let (buffer, offset, size) = (self.buffer(), self.offset(), NonZero::new(size));
        Ok(wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer, offset, size }))
    }
}

impl AnyTensor {
    /// Lends data on a wgpu device for reading. An empty tensor has no buffer, and is an error.
    pub fn wgpu(&self) -> Result<WgpuSlice<'_>> {
        expect_wgpu(self.device())?;
        self.backend_memory().map(WgpuSlice)
    }

    /// Lends data on a wgpu device for writing. See [`Tensor::wgpu_mut`].
    pub fn wgpu_mut(&mut self) -> Result<WgpuSlice<'_>> {
        expect_wgpu(self.device())?;
        self.backend_memory_mut().map(WgpuSlice)
    }
}

impl<T: Element, D> Tensor<T, D> {
    /// Like [`wgpu`](AnyTensor::wgpu), for writing.
    ///
    /// If a clone or another tensor shares its buffer, it is first copied on the GPU to one of its
    /// own: wgpu does not let a dispatch read one part of a buffer and write another.
    pub fn wgpu_mut(&mut self) -> Result<WgpuSlice<'_>> {
        self.any_mut().wgpu_mut()
    }
}

impl LeafMut<'_> {
    /// [`AnyTensor::wgpu_mut`] of the value.
    pub fn wgpu_mut(&mut self) -> Result<WgpuSlice<'_>> {
        expect_wgpu(self.device())?;
        self.backend_memory_mut().map(WgpuSlice)
    }
}

impl TensorMut<'_> {
    /// See [`AnyTensor::wgpu_mut`].
    pub fn wgpu_mut(&mut self) -> Result<WgpuSlice<'_>> {
        expect_wgpu(self.device())?;
        self.backend_memory_mut().map(WgpuSlice)
    }
}

fn expect_wgpu(device: Device) -> Result<()> {
    if !matches!(device.device_type(), DeviceType::Wgpu | DeviceType::Mps) {
        bail!(WrongDevice, "{device} is not a wgpu device; call `to_device(\"wgpu:0\")` first");
    }
    Ok(())
}
