//! [`Param`]: a tensor that is trained.

use std::fmt;
use std::ops::{Deref, DerefMut};

use ndarray::{Array, Dimension, IntoDimension, IxDyn};

use super::{AnyTensor, Element, Tensor};
use crate::device::{Device, Spec, ToSpec};
use crate::error::{Error, Result, bail};

/// A [`Tensor`] with room for a gradient, which moves with it and is not saved.
///
/// ```
/// use paramtree::Param;
/// use paramtree::ndarray::array;
///
/// let mut weight = Param::from(array![1.0_f32, 2.0]);
/// weight.set_grad(array![0.5, 0.5])?;
/// let grad = weight.take_grad().expect("just set");
/// weight.view_mut()?.scaled_add(-1.0, &grad.view()?);
/// assert_eq!(weight.view()?, array![0.5, 1.5]);
/// # Ok::<(), paramtree::Error>(())
/// ```
pub struct Param<T = f32, D = IxDyn> {
    value: Tensor<T, D>,
    grad: Option<Tensor<T, D>>,
    trainable: bool,
}

impl<T: Element, D: Dimension> Param<T, D> {
    /// A parameter with a shape but no memory yet, on the ambient device. A load or an initialiser
    /// fills it there.
    pub fn lazy(shape: impl IntoDimension<Dim = D>) -> Self {
        Tensor::lazy(shape).into()
    }

    /// A parameter of zeros on the ambient device.
    pub fn zeros(shape: impl IntoDimension<Dim = D>) -> Result<Self> {
        Tensor::zeros(shape).map(Self::from)
    }

    /// Sets the gradient, which must have the value's shape, and brings it to the value's device.
    ///
    /// Pass a view or a `&Tensor` to keep it after an error.
    pub fn set_grad(&mut self, grad: impl TryInto<Tensor<T, D>, Error: Into<Error>>) -> Result<()> {
        Gradient::set(&mut self.grad, &self.value, grad.try_into().map_err(Into::into)?.into())
    }

    /// The gradient, to add to. If there is none, it starts as zeros on the value's device.
    ///
    /// With [`zero_grads`](crate::DeviceResident::zero_grads), only the first step allocates.
    pub fn grad_or_zeros(&mut self) -> Result<&mut Tensor<T, D>> {
        self.value.buffer()?;
        let grad = self.grad.take().filter(|grad| grad.is_like(&self.value));
        let zeros =
            || Ok::<_, Error>(Tensor::wrap(AnyTensor::zeros_like(&[&self.value])?.remove(0)));
        let grad = grad.map_or_else(zeros, Ok)?;
        Ok(self.grad.insert(grad))
    }

    /// [`Tensor::into_array`] of the value. The gradient is dropped.
    pub fn into_array(self) -> Result<Array<T, D>> {
        self.value.into_array()
    }
}

impl<T, D> Param<T, D> {
    /// Where the data is, or where a lazy parameter will be filled.
    pub fn device(&self) -> Device {
        self.value.device()
    }

    /// The gradient, if one is set.
    pub fn grad(&self) -> Option<&Tensor<T, D>> {
        self.grad.as_ref()
    }

    /// The gradient, for accumulating into.
    pub fn grad_mut(&mut self) -> Option<&mut Tensor<T, D>> {
        self.grad.as_mut()
    }

    /// Removes the gradient. A [packed](crate::DeviceResident::pack) one is copied, and zeros stay.
    pub fn take_grad(&mut self) -> Option<Tensor<T, D>> {
        Gradient::take(&mut self.grad).map(Tensor::wrap)
    }

    /// Whether optimizers should update it. A new parameter is trainable.
    pub fn is_trainable(&self) -> bool {
        self.trainable
    }

    /// Freezes or thaws it. Visitors see the flag, and serde keeps it. A checkpoint does not.
    pub fn set_trainable(&mut self, trainable: bool) {
        self.trainable = trainable;
    }

    /// The value, the gradient and the flag, with their types erased.
    pub(crate) fn parts_mut(&mut self) -> (&mut AnyTensor, &mut dyn Gradient, &mut bool) {
        (self.value.any_mut(), &mut self.grad, &mut self.trainable)
    }
}

/// The place for a gradient, of any type.
pub(crate) trait Gradient {
    fn get(&self) -> Option<&AnyTensor>;

    /// The caller keeps the dtype and the rank.
    fn get_mut(&mut self) -> Option<&mut AnyTensor>;

    fn set(&mut self, value: &AnyTensor, grad: AnyTensor) -> Result<()>;

    /// The caller keeps the dtype and the rank.
    fn put(&mut self, grad: AnyTensor);

    fn take(&mut self) -> Option<AnyTensor>;
}

impl<T, D> Gradient for Option<Tensor<T, D>> {
    fn get(&self) -> Option<&AnyTensor> {
        self.as_deref()
    }

    fn get_mut(&mut self) -> Option<&mut AnyTensor> {
        self.as_mut().map(Tensor::any_mut)
    }

    fn set(&mut self, value: &AnyTensor, grad: AnyTensor) -> Result<()> {
        if !value.has_shape() {
            bail!(
                Unfilled,
                "cannot set the gradient: the parameter has no shape until it is loaded"
            );
        }
        let set = match self.get_mut().filter(|old| old.is_packed() && old.is_like(value)) {
            Some(old) => old.assign(grad),
            None => value.conform(grad).map(|grad| self.put(grad)),
        };
        set.map_err(|error| error.context("cannot set the gradient"))
    }

    fn put(&mut self, grad: AnyTensor) {
        *self = Some(Tensor::wrap(grad));
    }

    fn take(&mut self) -> Option<AnyTensor> {
        let Some(grad) = self.get_mut().filter(|grad| grad.is_packed()) else {
            return Option::take(self).map(AnyTensor::from);
        };
        let copy = grad.clone();
        let zeros = copy.check_cloned().and_then(|()| AnyTensor::zeros_like(&[grad]));
        match zeros.and_then(|mut zeros| grad.assign(zeros.remove(0))) {
            Ok(()) => Some(copy),
            // The gradient stays, and the caller learns why at the first use of this.
            Err(error) => Some(copy.failed(error)),
        }
    }
}

impl<T, D> Deref for Param<T, D> {
    type Target = Tensor<T, D>;

    fn deref(&self) -> &Tensor<T, D> {
        &self.value
    }
}

impl<T, D> DerefMut for Param<T, D> {
    fn deref_mut(&mut self) -> &mut Tensor<T, D> {
        &mut self.value
    }
}

impl<T, D> Clone for Param<T, D> {
    fn clone(&self) -> Self {
        Self { value: self.value.clone(), grad: self.grad.clone(), trainable: self.trainable }
    }
}

/// A lazy parameter that takes its shape from the checkpoint.
impl<T: Element, D: Dimension> Default for Param<T, D> {
    fn default() -> Self {
        Tensor::default().into()
    }
}

/// Compares the values, and not the gradients.
impl<T, D> PartialEq for Param<T, D> {
    fn eq(&self, other: &Self) -> bool {
        self.value == other.value
    }
}

impl<T, D> fmt::Debug for Param<T, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let frozen = if self.trainable { "" } else { ", frozen" };
        let grad = if self.grad.is_some() { ", with a gradient" } else { "" };
        write!(f, "Param({:?}{frozen}{grad})", *self.value)
    }
}

impl<T, D> ToSpec for Param<T, D> {
    fn to_spec(&self) -> Result<Spec> {
        self.value.to_spec()
    }
}

impl<T, D> From<Tensor<T, D>> for Param<T, D> {
    fn from(value: Tensor<T, D>) -> Self {
        Self { value, grad: None, trainable: true }
    }
}

/// Adopts the buffer of an array in standard layout, and copies any other. It is on the CPU.
impl<T: Element, D: Dimension> From<Array<T, D>> for Param<T, D> {
    fn from(array: Array<T, D>) -> Self {
        Tensor::from(array).into()
    }
}

/// The value, without the gradient.
impl<T, D> From<Param<T, D>> for Tensor<T, D> {
    fn from(param: Param<T, D>) -> Self {
        param.value
    }
}

/// A clone of the value, without the gradient.
impl<T, D> From<&Param<T, D>> for Tensor<T, D> {
    fn from(param: &Param<T, D>) -> Self {
        param.value.clone()
    }
}

/// The value, without the gradient.
impl<T, D> From<Param<T, D>> for AnyTensor {
    fn from(param: Param<T, D>) -> Self {
        param.value.into()
    }
}
