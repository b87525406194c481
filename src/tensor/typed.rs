//! [`Tensor`]: the typed face of [`AnyTensor`].

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream};
use ndarray::{Array, ArrayView, ArrayViewMut, Dimension, IntoDimension, Ix1, IxDyn, s};

use super::any::read_vec;
use super::{AnyTensor, Element};
use crate::device::{Device, Spec, ToSpec};
use crate::dtype::byte_len;
use crate::error::{Error, Result, err};
use crate::memory::backend::{DeviceMemory, MemoryRef};
use crate::memory::cuda::{CudaMut, CudaRef};
use crate::memory::{Buffer, zeroed_vec};

/// A dense tensor of `T` with the rank `D`, on any device.
///
/// In a model it is a *buffer*: moved and saved, but not trained. [`Param`](crate::Param) adds a
/// gradient. It does no arithmetic: [`view`](Self::view) gives the data to ndarray, and
/// [`cuda`](Self::cuda) to cudarc.
///
/// `clone` is O(1), and the first write to either side copies that one tensor. The data's address
/// is stable until the tensor is cloned, moved, loaded or refilled. In a
/// [packed](crate::DeviceResident::pack) tree only a move changes it, and `clone` copies at once.
///
/// ```
/// use paramtree::Tensor;
/// use paramtree::ndarray::array;
///
/// let mut mean = Tensor::from(array![1.0_f32, 2.0]);
/// let before = mean.clone();
/// mean.view_mut()?.fill(0.0);
/// assert_eq!(before.view()?, array![1.0, 2.0]);
/// # Ok::<(), paramtree::Error>(())
/// ```
pub struct Tensor<T = f32, D = IxDyn> {
    /// Of dtype `T` and of `D`'s rank.
    any: AnyTensor,
    typed: PhantomData<fn() -> (T, D)>,
}

impl<T: Element, D: Dimension> Tensor<T, D> {
    /// A tensor with a shape but no memory yet, on the ambient device. A load or an initialiser
    /// fills it there.
    pub fn lazy(shape: impl IntoDimension<Dim = D>) -> Self {
        Self::wrap(AnyTensor::lazy(T::DTYPE, shape.into_dimension().slice()))
    }

    /// A tensor of zeros on the ambient device.
    pub fn zeros(shape: impl IntoDimension<Dim = D>) -> Result<Self> {
        AnyTensor::zeros(T::DTYPE, shape.into_dimension().slice()).map(Self::wrap)
    }

    /// Takes over a slice of GPU memory without a copy. The tensor is on that GPU's `cuda:N`.
    ///
    /// If the shape does not fit, [`Error::take_input`] gives the slice back.
    pub fn from_cuda(slice: CudaSlice<T>, shape: impl IntoDimension<Dim = D>) -> Result<Self> {
        let shape = shape.into_dimension();
        let shape = shape.slice();
        match byte_len(T::DTYPE, shape) {
            Ok(bytes) if bytes == slice.num_bytes() => {}
            Ok(_) => {
                let len = slice.len();
                let error =
                    err!(Mismatch, "a slice of {len} elements does not have shape {shape:?}");
                return Err(error.returning(slice));
            }
            Err(error) => return Err(error.returning(slice)),
        }
        let buffer = Buffer::from_cuda(slice)?;
        Ok(Self::wrap(AnyTensor::from_buffer(T::DTYPE, shape, buffer.memory(), buffer)))
    }

    /// Borrows host data. For data on a GPU it is an error, never a hidden transfer.
    pub fn view(&self) -> Result<ArrayView<'_, T, D>> {
        Ok(ArrayView::from_shape(self.dimension()?, self.any.elements()?)?)
    }

    /// Borrows host data for writing, after copying it if a clone shares it.
    pub fn view_mut(&mut self) -> Result<ArrayViewMut<'_, T, D>> {
        Ok(ArrayViewMut::from_shape(self.dimension()?, self.any.elements_mut()?)?)
    }

    /// Copies the data from any device.
    pub fn to_array(&self) -> Result<Array<T, D>> {
        Ok(self.any.to_array()?.into_dimensionality()?)
    }

    /// Turns host data into an array. The buffer of an adopted array is handed back, and other
    /// host memory is copied. For data on a GPU, use [`to_array`](Self::to_array).
    ///
    /// After an error, [`Error::take_input`] gives the tensor back as an [`AnyTensor`].
    pub fn into_array(self) -> Result<Array<T, D>> {
        let dimension = match self.any.host_bytes().and_then(|_| self.dimension()) {
            Ok(dimension) => dimension,
            Err(error) => return Err(error.returning(self.any)),
        };
        let device = self.device();
        let flat = match self.any.into_buffer()?.into_vec() {
            Ok((vec, in_use)) => Array::from_vec(vec).slice_move(s![in_use]),
            Err(buffer) => Array::from_vec(read_vec(&buffer).map_err(|error| {
                error.returning(AnyTensor::from_buffer(T::DTYPE, dimension.slice(), device, buffer))
            })?),
        };
        Ok(flat.into_shape_with_order(dimension)?)
    }

    /// Lends GPU data to any cudarc stream of its GPU, for cuBLAS, copies and kernel launches.
    ///
    /// The stream first waits for earlier writes. Later copies, frees and writes wait for the
    /// stream, even if the guard is forgotten.
    pub fn cuda(&self, stream: &Arc<CudaStream>) -> Result<CudaRef<'_, T>> {
        self.any.cuda(stream)
    }

    /// Like [`cuda`](Self::cuda), for writing. The stream first waits for every earlier use, and
    /// data that a clone shares is copied.
    pub fn cuda_mut(&mut self, stream: &Arc<CudaStream>) -> Result<CudaMut<'_, T>> {
        self.any.cuda_mut(stream)
    }

    /// See [`AnyTensor::backend_memory_mut`].
    pub fn backend_memory_mut<M: DeviceMemory>(&mut self) -> Result<MemoryRef<'_, M>> {
        self.any.backend_memory_mut()
    }

    /// Replaces the values with an array's or a tensor's of the same shape, and stays on its device.
    ///
    /// They are written in place, unless a clone shares the old ones. Pass a view or a `&Tensor` to
    /// keep the values after an error.
    pub fn assign(&mut self, values: impl TryInto<Self, Error: Into<Error>>) -> Result<()> {
        self.any.assign(values.try_into().map_err(Into::into)?)
    }

    /// The shape of a filled tensor.
    fn dimension(&self) -> Result<D> {
        self.any.buffer()?;
        let mut dimension = D::zeros(self.shape().len());
        dimension.slice_mut().copy_from_slice(self.shape());
        Ok(dimension)
    }
}

impl<T, D> Tensor<T, D> {
    /// Where the data is, or where a lazy tensor will be filled.
    pub fn device(&self) -> Device {
        self.any.device()
    }

    /// The caller has checked the dtype and the rank.
    pub(super) fn wrap(any: AnyTensor) -> Self {
        Self { any, typed: PhantomData }
    }

    /// The caller keeps the dtype and the rank.
    pub(crate) fn any_mut(&mut self) -> &mut AnyTensor {
        &mut self.any
    }
}

impl<T, D> Deref for Tensor<T, D> {
    type Target = AnyTensor;

    fn deref(&self) -> &AnyTensor {
        &self.any
    }
}

impl<T, D> Clone for Tensor<T, D> {
    fn clone(&self) -> Self {
        Self::wrap(self.any.clone())
    }
}

/// A lazy tensor that takes its shape from the checkpoint.
impl<T: Element, D: Dimension> Default for Tensor<T, D> {
    fn default() -> Self {
        Self::wrap(AnyTensor::shapeless(T::DTYPE, D::NDIM))
    }
}

/// See [`AnyTensor`]'s.
impl<T, D> PartialEq for Tensor<T, D> {
    fn eq(&self, other: &Self) -> bool {
        self.any == other.any
    }
}

impl<T, D> fmt::Debug for Tensor<T, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({:?})", self.any)
    }
}

impl<T, D> ToSpec for Tensor<T, D> {
    fn to_spec(&self) -> Result<Spec> {
        self.any.to_spec()
    }
}

/// Adopts the buffer of an array in standard layout, and copies any other. It is on the CPU.
///
/// That copy aborts if memory runs out, as the array's own `clone` would. To get an error, convert
/// `array.view()` with `try_from`.
impl<T: Element, D: Dimension> From<Array<T, D>> for Tensor<T, D> {
    fn from(array: Array<T, D>) -> Self {
        if !array.is_standard_layout() {
            return array.as_standard_layout().into_owned().into();
        }
        let (dimension, len) = (array.raw_dim(), array.len());
        let (vec, first) = array.into_raw_vec_and_offset();
        let first = first.unwrap_or(0);
        let buffer = Buffer::from_vec(vec, first..first + len);
        Self::wrap(AnyTensor::from_buffer(T::DTYPE, dimension.slice(), Device::CPU, buffer))
    }
}

/// Copies the view to the CPU.
impl<T: Element, D: Dimension> TryFrom<ArrayView<'_, T, D>> for Tensor<T, D> {
    type Error = Error;

    fn try_from(view: ArrayView<'_, T, D>) -> Result<Self> {
        let elements = zeroed_vec(byte_len(T::DTYPE, view.shape())? / size_of::<T>())?;
        let mut copy = Array::from_shape_vec(view.raw_dim(), elements)?;
        copy.assign(&view);
        Ok(copy.into())
    }
}

impl<T, D> From<&Tensor<T, D>> for Tensor<T, D> {
    fn from(tensor: &Self) -> Self {
        tensor.clone()
    }
}

/// [`Tensor::from_cuda`] with one axis.
impl<T: Element> TryFrom<CudaSlice<T>> for Tensor<T, Ix1> {
    type Error = Error;

    fn try_from(slice: CudaSlice<T>) -> Result<Self> {
        let len = slice.len();
        Self::from_cuda(slice, len)
    }
}

/// Checks the dtype and the rank. After an error, [`Error::take_input`] gives the tensor back.
impl<T: Element, D: Dimension> TryFrom<AnyTensor> for Tensor<T, D> {
    type Error = Error;

    fn try_from(mut any: AnyTensor) -> Result<Self> {
        if any.takes_any_dtype() {
            any = Self::default().any;
        }
        let error = match (any.expect_dtype(T::DTYPE), D::NDIM) {
            (Err(error), _) => error,
            (Ok(()), Some(rank)) if any.rank() != Some(rank) => {
                let shape = any.shape();
                err!(Mismatch, "the tensor has shape {shape:?}, where {rank} axes are needed")
            }
            (Ok(()), _) => return Ok(Self::wrap(any)),
        };
        Err(error.returning(any))
    }
}

impl<T, D> From<Tensor<T, D>> for AnyTensor {
    fn from(tensor: Tensor<T, D>) -> Self {
        tensor.any
    }
}

impl<T: Element, D: Dimension> From<Array<T, D>> for AnyTensor {
    fn from(array: Array<T, D>) -> Self {
        Tensor::from(array).any
    }
}
