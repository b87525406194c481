//! [`AnyTensor`]: a tensor whose dtype is known at run time.

mod compare;
mod state;

use std::sync::Arc;

use cudarc::driver::CudaStream;
use ndarray::{ArrayD, ArrayViewD, ArrayViewMutD, Ix2};

use self::state::Data;
use super::element::write_bytes;
use super::{Element, Tensor};
use crate::device::{Device, Spec, ToSpec, Vendor};
use crate::dtype::{DType, Shape, byte_len, normalise_bools};
use crate::engine::{self, Observer, Piece, Request};
use crate::error::{Error, Result, bail, err};
use crate::memory::backend::{DeviceMemory, MemoryRef};
use crate::memory::cuda::{CudaMut, CudaRef};
use crate::memory::{self, Buffer};

/// A dense tensor in C order on some device, with its dtype as a run-time value.
///
/// [`Tensor`](crate::Tensor) is its typed face. `clone` is O(1), and the first write to either side
/// copies that one tensor. A [packed](crate::DeviceResident::pack) tensor is copied at once.
///
/// ```
/// use paramtree::{AnyTensor, DType};
///
/// let any = AnyTensor::from_bytes(DType::I16, &[2], &[1, 0, 0, 1])?;
/// assert_eq!(any.view::<i16>()?.sum(), 257);
/// assert!(any.view::<f32>().is_err());
/// # Ok::<(), paramtree::Error>(())
/// ```
pub struct AnyTensor {
    dtype: DType,
    shape: Shape,
    device: Device,
    data: Data,
}

impl AnyTensor {
    /// A tensor with a shape but no memory yet, on the ambient device.
    pub fn lazy(dtype: DType, shape: &[usize]) -> Self {
        Self { dtype, shape: shape.into(), device: Device::ambient(), data: Data::Lazy }
    }

    /// A tensor of zeros on the ambient device.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self> {
        Ok(Self::zeros_like(&[&Self::lazy(dtype, shape)])?.remove(0))
    }

    /// Copies little-endian elements in C order to a tensor on the CPU. A `bool` byte above 1 is
    /// stored as `true`.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Self> {
        let len = byte_len(dtype, shape)?;
        if bytes.len() != len {
            bail!(Mismatch, "{dtype} {shape:?} takes {len} bytes, not {}", bytes.len());
        }
        let request = Request { device: Device::CPU, len, in_order: false };
        let mut buffers = engine::produce(
            &[request],
            &Observer::default(),
            &|pieces: &[Piece], out: &mut [u8]| {
                for piece in pieces {
                    out[piece.at..][..piece.len]
                        .copy_from_slice(&bytes[piece.offset..][..piece.len]);
                }
                Ok(())
            },
        )?;
        Ok(Self::from_buffer(dtype, shape, Device::CPU, buffers.remove(0)))
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each axis. It is empty for a scalar, and for a tensor made by `default()`.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Where the data is, or where a lazy tensor will be filled.
    #[inline]
    pub fn device(&self) -> Device {
        self.device
    }

    /// The number of elements, which is 0 while there is no shape.
    #[inline]
    pub fn len(&self) -> usize {
        self.shape.iter().fold(usize::from(self.has_shape()), |len, &axis| len.saturating_mul(axis))
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bytes that the elements take, or will once they are filled.
    pub fn byte_len(&self) -> usize {
        self.dtype.block().bytes_of(self.len())
    }

    /// Whether it still waits for a load or an initialiser.
    pub fn is_lazy(&self) -> bool {
        !matches!(self.data, Data::Filled(_))
    }

    /// Borrows host data, if its dtype is `T`.
    pub fn view<T: Element>(&self) -> Result<ArrayViewD<'_, T>> {
        Ok(ArrayViewD::from_shape(self.shape(), self.elements()?)?)
    }

    /// Borrows host data for writing, if its dtype is `T`.
    pub fn view_mut<T: Element>(&mut self) -> Result<ArrayViewMutD<'_, T>> {
        let shape = ndarray::IxDyn(self.shape());
        Ok(ArrayViewMutD::from_shape(shape, self.elements_mut()?)?)
    }

    /// Copies the data from any device, if its dtype is `T`.
    pub fn to_array<T: Element>(&self) -> Result<ArrayD<T>> {
        self.expect_dtype(T::DTYPE)?;
        Ok(ArrayD::from_shape_vec(self.shape(), self.to_vec()?)?)
    }

    /// Copies the data from any device, as little-endian bytes in C order.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = self.to_vec()?;
        if self.dtype == DType::Bool {
            normalise_bools(&mut bytes);
        }
        Ok(bytes)
    }

    /// The data of a quantised or complex tensor, as a matrix with a row for each block or number.
    /// It is on the same device, and shares the data as a clone does.
    ///
    /// `blocks::<u8>()` gives a kernel raw blocks, and `blocks::<f32>()` the two halves of a `c64`.
    pub fn blocks<T: Element>(&self) -> Result<Tensor<T, Ix2>> {
        let (dtype, part) = (self.dtype, T::DTYPE);
        if dtype.has_rust_type() || part == DType::Bool || !dtype.size().is_multiple_of(part.size())
        {
            bail!(Mismatch, "a {dtype} tensor has no blocks of {part}");
        }
        let shape = [self.len() / dtype.block_len(), dtype.size() / part.size()];
        Self::from_buffer(part, &shape, self.device, self.clone().into_buffer()?).try_into()
    }

    /// Lends GPU data to `stream`, if its dtype is `T`. See [`Tensor::cuda`](crate::Tensor::cuda).
    pub fn cuda<T: Element>(&self, stream: &Arc<CudaStream>) -> Result<CudaRef<'_, T>> {
        self.expect_dtype(T::DTYPE)?;
        self.buffer()?.cuda(stream)
    }

    /// Lends GPU data to `stream` for writing, if its dtype is `T`.
    pub fn cuda_mut<T: Element>(&mut self, stream: &Arc<CudaStream>) -> Result<CudaMut<'_, T>> {
        self.expect_dtype(T::DTYPE)?;
        self.buffer_mut()?.cuda_mut(stream)
    }

    /// Lends data on a [backend](crate::backend)'s device for reading, if its allocation is an `M`.
    /// An empty tensor has no allocation, and is an error.
    pub fn backend_memory<M: DeviceMemory>(&self) -> Result<MemoryRef<'_, M>> {
        self.buffer()?.backend()
    }

    /// Like [`backend_memory`](Self::backend_memory), for writing. Data that a clone shares is
    /// copied first.
    pub fn backend_memory_mut<M: DeviceMemory>(&mut self) -> Result<MemoryRef<'_, M>> {
        self.buffer_mut()?.backend_mut()
    }

    /// Replaces the values with those of the same dtype and shape, and stays on its device.
    ///
    /// They are written in place, unless a clone shares the old ones.
    pub fn assign(&mut self, values: impl Into<AnyTensor>) -> Result<()> {
        let values = values.into();
        self.check_fit(&values)?;
        if let (Data::Filled(buffer), Some(bytes)) = (&mut self.data, values.buffer()?.host())
            && let Some(out) = buffer.host_mut()
        {
            out.copy_from_slice(bytes);
            return Ok(());
        }
        // They come to this device first, so that a failed transfer changes nothing.
        let values = self.conform(values)?;
        match &mut self.data {
            Data::Filled(buffer) => buffer.overwrite(values.into_buffer()?)?,
            _ => {
                let data = Data::Filled(values.buffer()?.clone().into_owned()?);
                *self = Self { data, ..values };
            }
        }
        Ok(())
    }
}

impl AnyTensor {
    pub(super) fn host_bytes(&self) -> Result<&[u8]> {
        let buffer = self.buffer()?;
        buffer.mark_as_viewed();
        buffer.host().ok_or_else(|| not_on_host(self.device))
    }

    pub(super) fn host_bytes_mut(&mut self) -> Result<&mut [u8]> {
        self.host_bytes()?;
        let device = self.device;
        let buffer = self.buffer_mut()?;
        buffer.unshare()?;
        buffer.mark_as_viewed();
        buffer.host_mut().ok_or_else(|| not_on_host(device))
    }

    pub(super) fn expect_dtype(&self, dtype: DType) -> Result<()> {
        if self.dtype != dtype {
            bail!(Mismatch, "the data is {}, where {dtype} is needed", self.dtype);
        }
        Ok(())
    }

    fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        read_vec(self.buffer()?)
    }
}

/// A copy of a buffer from any device.
pub(super) fn read_vec<T: Element>(buffer: &Buffer) -> Result<Vec<T>> {
    let mut elements = memory::zeroed_vec(buffer.len() / size_of::<T>())?;
    let whole = Piece { item: 0, offset: 0, at: 0, len: buffer.len() };
    write_bytes(&mut elements, |bytes| engine::gather(&[(buffer, whole)], bytes))?;
    Ok(elements)
}

fn not_on_host(device: Device) -> Error {
    // Other vendors' cards are named `cuda` too, but cudarc cannot reach them.
    let in_place = match device.vendor() {
        Ok((Vendor::Nvidia, _)) => "use `cuda(&stream)` there, ",
        Ok((Vendor::Wgpu, _)) => "use `wgpu()` there, ",
        Ok(_) => "use `backend_memory()` there, ",
        Err(_) => "",
    };
    err!(
        WrongDevice,
        "the tensor is on {device}, out of the CPU's reach: {in_place}copy it with `to_array()`, \
         or move it with `to_cpu()`"
    )
}

impl Clone for AnyTensor {
    #[inline]
    fn clone(&self) -> Self {
        if self.is_packed() { self.copied() } else { self.share() }
    }
}

impl From<&AnyTensor> for AnyTensor {
    fn from(tensor: &AnyTensor) -> Self {
        tensor.clone()
    }
}

impl ToSpec for AnyTensor {
    fn to_spec(&self) -> Result<Spec> {
        self.device.to_spec()
    }
}

/// A lazy tensor that takes its shape and its dtype from the checkpoint.
impl Default for AnyTensor {
    fn default() -> Self {
        let data = Data::Shapeless { rank: None, offloaded: false, takes_dtype: true };
        Self { data, ..Self::lazy(DType::F32, &[]) }
    }
}
