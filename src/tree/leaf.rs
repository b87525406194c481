//! Leaves as visitors see them.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use cudarc::driver::CudaStream;
use ndarray::ArrayViewMutD;

use super::walk::Scope;
use crate::error::{Result, bail};
use crate::memory::backend::{DeviceMemory, MemoryRef};
use crate::memory::cuda::CudaMut;
use crate::tensor::{AnyTensor, Element, Gradient, Role};

/// Tells one leaf from another between two walks of a tree that has not changed: its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct LeafId(usize);

/// A leaf being read. It derefs to its value.
#[derive(Clone, Copy, Debug)]
pub struct Leaf<'a> {
    pub(super) value: &'a AnyTensor,
    pub(super) grad: Option<&'a AnyTensor>,
    /// `None` for a buffer.
    pub(super) trainable: Option<bool>,
    pub(super) scope: Scope,
}

impl<'a> Leaf<'a> {
    /// A parameter's gradient, if one is set.
    pub fn grad(&self) -> Option<&'a AnyTensor> {
        self.grad
    }

    /// Whether it is a parameter or a buffer.
    pub fn role(&self) -> Role {
        if self.trainable.is_some() { Role::Parameter } else { Role::Buffer }
    }

    /// Whether it is a parameter that is not frozen.
    pub fn is_trainable(&self) -> bool {
        self.trainable == Some(true)
    }

    /// Whether this path is below a `transient` field.
    pub fn is_transient(&self) -> bool {
        self.scope.transient
    }

    /// Whether it is below a `keep_on_host` field.
    pub fn is_kept_on_host(&self) -> bool {
        self.scope.keep_on_host
    }

    pub(crate) fn id(&self) -> LeafId {
        LeafId(std::ptr::from_ref(self.value).addr())
    }
}

impl Deref for Leaf<'_> {
    type Target = AnyTensor;

    fn deref(&self) -> &AnyTensor {
        self.value
    }
}

/// A leaf being changed. It derefs to its value, and cannot change its dtype or rank.
pub struct LeafMut<'a> {
    pub(super) value: &'a mut AnyTensor,
    /// A parameter's gradient and `trainable` flag.
    pub(super) training: Option<(&'a mut dyn Gradient, &'a mut bool)>,
    pub(super) scope: Scope,
}

impl LeafMut<'_> {
    /// The leaf for reading, with its gradient and flags.
    pub fn as_leaf(&self) -> Leaf<'_> {
        let training = self.training.as_ref();
        Leaf {
            value: self.value,
            grad: training.and_then(|(grad, _)| grad.get()),
            trainable: training.map(|(_, trainable)| **trainable),
            scope: self.scope,
        }
    }

    /// Whether it is a parameter or a buffer.
    pub fn role(&self) -> Role {
        self.as_leaf().role()
    }

    /// Whether it is a parameter that is not frozen.
    pub fn is_trainable(&self) -> bool {
        self.as_leaf().is_trainable()
    }

    /// Freezes or thaws a parameter. A buffer stays as it is.
    pub fn set_trainable(&mut self, trainable: bool) {
        if let Some((_, flag)) = &mut self.training {
            **flag = trainable;
        }
    }

    /// The value and the gradient, both for writing.
    pub fn value_and_grad(&mut self) -> (TensorMut<'_>, Option<TensorMut<'_>>) {
        let grad = self.training.as_mut().and_then(|(grad, _)| grad.get_mut());
        (TensorMut(self.value), grad.map(TensorMut))
    }

    /// Sets a parameter's gradient, as [`Param::set_grad`](crate::Param::set_grad) does.
    pub fn set_grad(&mut self, grad: impl Into<AnyTensor>) -> Result<()> {
        match &mut self.training {
            Some((place, _)) => place.set(self.value, grad.into()),
            None => bail!(Mismatch, "a buffer has no gradient; make it a `Param`"),
        }
    }

    /// Replaces a parameter's gradient with one of its dtype and shape.
    pub(crate) fn put_grad(&mut self, grad: AnyTensor) {
        self.training.iter_mut().zip([grad]).for_each(|((place, _), grad)| place.put(grad));
    }

    /// Removes a parameter's gradient, as [`Param::take_grad`](crate::Param::take_grad) does.
    pub fn take_grad(&mut self) -> Option<AnyTensor> {
        self.training.as_mut()?.0.take()
    }

    /// [`AnyTensor::view_mut`] of the value.
    pub fn view_mut<T: Element>(&mut self) -> Result<ArrayViewMutD<'_, T>> {
        self.value.view_mut()
    }

    /// [`AnyTensor::cuda_mut`] of the value.
    pub fn cuda_mut<T: Element>(&mut self, stream: &Arc<CudaStream>) -> Result<CudaMut<'_, T>> {
        self.value.cuda_mut(stream)
    }

    /// [`AnyTensor::backend_memory_mut`] of the value.
    pub fn backend_memory_mut<M: DeviceMemory>(&mut self) -> Result<MemoryRef<'_, M>> {
        self.value.backend_memory_mut()
    }

    /// [`AnyTensor::assign`] to the value.
    pub fn assign(&mut self, values: impl Into<AnyTensor>) -> Result<()> {
        self.value.assign(values)
    }
}

impl Deref for LeafMut<'_> {
    type Target = AnyTensor;

    fn deref(&self) -> &AnyTensor {
        self.value
    }
}

impl fmt::Debug for LeafMut<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_leaf().fmt(f)
    }
}

/// A leaf's value or gradient, whose elements can be changed but not its dtype or shape.
#[derive(Debug)]
pub struct TensorMut<'a>(pub(crate) &'a mut AnyTensor);

impl TensorMut<'_> {
    /// See [`AnyTensor::view_mut`].
    pub fn view_mut<T: Element>(&mut self) -> Result<ArrayViewMutD<'_, T>> {
        self.0.view_mut()
    }

    /// See [`AnyTensor::cuda_mut`].
    pub fn cuda_mut<T: Element>(&mut self, stream: &Arc<CudaStream>) -> Result<CudaMut<'_, T>> {
        self.0.cuda_mut(stream)
    }

    /// See [`AnyTensor::backend_memory_mut`].
    pub fn backend_memory_mut<M: DeviceMemory>(&mut self) -> Result<MemoryRef<'_, M>> {
        self.0.backend_memory_mut()
    }

    /// See [`AnyTensor::assign`].
    pub fn assign(&mut self, values: impl Into<AnyTensor>) -> Result<()> {
        self.0.assign(values)
    }
}

impl Deref for TensorMut<'_> {
    type Target = AnyTensor;

    fn deref(&self) -> &AnyTensor {
        self.0
    }
}
