//! What a tensor holds, and how the rest of the library takes it from one state to the next.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;

use super::AnyTensor;
use crate::device::Device;
use crate::dtype::{DType, Shape, are_bools, byte_len, normalise_bools};
use crate::engine::{self, Observer, Request};
use crate::error::{Error, Result, bail, err};
use crate::memory::Buffer;
use crate::tensor::OnDisk;

#[derive(Clone)]
pub(super) enum Data {
    /// As long as the shape says, in the device's memory. On the host, `bool`s are 0 or 1.
    Filled(Buffer),
    Lazy,
    /// A clone of a packed tensor that could not be made, and why.
    Failed(Arc<Error>),
    /// Lazy, and placed on `disk`. A load says where the data is.
    Offloaded(Option<Arc<OnDisk>>),
    /// Lazy, and takes any shape of this rank.
    Shapeless {
        rank: Option<u32>,
        offloaded: bool,
        /// It takes any dtype too.
        takes_dtype: bool,
    },
}

thread_local! {
    static CLONES_SHARE: Cell<bool> = const { Cell::new(false) };
}

impl Data {
    fn filled(dtype: DType, mut buffer: Buffer) -> Self {
        if dtype == DType::Bool {
            buffer.mark_as_bools();
            if buffer.host().is_some_and(|bytes| !are_bools(bytes)) {
                // Going on with such bytes would make `view` unsound.
                normalise_bools(buffer.host_mut().expect("a fresh buffer is not shared"));
            }
        }
        Self::Filled(buffer)
    }

    fn unfilled(&self) -> Error {
        match self {
            Self::Failed(cause) => {
                Error::new(cause.kind(), format!("a packed tensor could not be copied: {cause}"))
            }
            Self::Offloaded(Some(_)) => {
                err!(
                    Unfilled,
                    "the tensor is placed on `disk`; get it through `Prefetch::layers`, or `place` it on a device and load it"
                )
            }
            Self::Offloaded(None) => err!(
                Unfilled,
                "the tensor is placed on `disk`, and no load has told it where its data is"
            ),
            _ => {
                err!(Unfilled, "the tensor is lazy; load a checkpoint or run an initialiser first")
            }
        }
    }
}

impl AnyTensor {
    pub(in crate::tensor) fn shapeless(dtype: DType, rank: Option<usize>) -> Self {
        let rank = rank.map(|rank| rank as u32);
        Self {
            data: Data::Shapeless { rank, offloaded: false, takes_dtype: false },
            ..Self::lazy(dtype, &[])
        }
    }

    /// `buffer` is fresh, or comes from a tensor of this dtype.
    pub(crate) fn from_buffer(
        dtype: DType,
        shape: &[usize],
        device: Device,
        buffer: Buffer,
    ) -> Self {
        debug_assert_eq!(dtype.block().bytes_of(shape.iter().product()), buffer.len());
        debug_assert_eq!(device.memory(), buffer.memory());
        Self { dtype, shape: Shape::from_slice(shape), device, data: Data::filled(dtype, buffer) }
    }

    /// Zeros with the dtype, shape and device of each tensor, made in one batch.
    pub(crate) fn zeros_like(models: &[&Self]) -> Result<Vec<Self>> {
        let request = |model: &&Self| {
            let len = byte_len(model.dtype, &model.shape)?;
            Ok(Request { device: model.device, len, in_order: false })
        };
        let requests = models.iter().map(request).collect::<Result<Vec<_>>>()?;
        let buffers = engine::produce(&requests, &Observer::default(), &engine::zeros)?;
        Ok(models
            .iter()
            .zip(buffers)
            .map(|(model, zeros)| model.with(model.device, zeros))
            .collect())
    }

    /// Each tensor on its new device, in one batch. Only what changes memory or is packed is copied.
    pub(crate) fn relocate(moves: &[(&Self, Device)], observer: &Observer) -> Result<Vec<Self>> {
        let copies: Vec<_> =
            moves.iter().filter_map(|&(tensor, to)| Some((tensor.to_take(to)?, to))).collect();
        let mut copies = engine::copy(&copies, observer)?.into_iter();
        let arrive = |&(tensor, device): &(&Self, Device)| {
            let mut moved = tensor.share();
            moved.arrive(device, tensor.to_take(device).and_then(|_| copies.next()));
            moved
        };
        Ok(moves.iter().map(arrive).collect())
    }

    fn to_take(&self, device: Device) -> Option<&Buffer> {
        self.to_copy(device).or_else(|| self.packed())
    }

    #[inline]
    fn packed(&self) -> Option<&Buffer> {
        match &self.data {
            Data::Filled(buffer) if buffer.is_packed() => Some(buffer),
            _ => None,
        }
    }

    /// Whether it lies in a [packed](crate::DeviceResident::pack) buffer, and so keeps its address.
    #[inline]
    pub fn is_packed(&self) -> bool {
        self.packed().is_some()
    }

    /// Whether both have one shape, and lie in one memory.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        self.shape == other.shape && self.device.shares_memory_with(other.device)
    }

    /// A clone that copies nothing. That of a packed tensor must be gone before the next write.
    #[inline]
    pub(crate) fn share(&self) -> Self {
        // A `SmallVec` clones itself an element at a time.
        Self { shape: Shape::from_slice(&self.shape), data: self.data.clone(), ..*self }
    }

    /// Clones `value`, in which the clone of each tensor is a [`share`](Self::share).
    pub(crate) fn clone_sharing<T: Clone>(value: &T) -> T {
        let before = CLONES_SHARE.replace(true);
        let clone = panic::catch_unwind(AssertUnwindSafe(|| value.clone()));
        CLONES_SHARE.set(before);
        clone.unwrap_or_else(|payload| panic::resume_unwind(payload))
    }

    /// The clone of a packed tensor. If it cannot be made, each use of it gives the error.
    #[cold]
    pub(super) fn copied(&self) -> Self {
        if CLONES_SHARE.get() {
            return self.share();
        }
        match Self::relocate(&[(self, self.device)], &Observer::default()) {
            Ok(mut copies) => copies.remove(0),
            Err(error) => self.failed(error),
        }
    }

    pub(in crate::tensor) fn failed(&self, error: Error) -> Self {
        Self { data: Data::Failed(error.into()), ..self.share() }
    }

    /// Fails if it is the clone of a packed tensor, and could not be made.
    pub(crate) fn check_cloned(&self) -> Result<()> {
        if let Data::Failed(_) = self.data { Err(self.data.unfilled()) } else { Ok(()) }
    }

    /// Takes the bytes out, if they can be written in place, and leaves the tensor lazy.
    pub(crate) fn take_exclusive(&mut self) -> Option<Buffer> {
        self.buffer_mut().is_ok_and(Buffer::is_exclusive).then_some(())?;
        std::mem::replace(self, self.emptied()).into_buffer().ok()
    }

    /// Ends a move to `device`. `copy` is a fresh one of [`to_copy`](Self::to_copy), if that is any.
    pub(crate) fn arrive(&mut self, device: Device, copy: Option<Buffer>) {
        self.device = device;
        match (copy, &mut self.data) {
            (Some(copy), data) => *data = Data::filled(self.dtype, copy),
            (None, data @ Data::Offloaded(_)) => *data = Data::Lazy,
            (None, Data::Shapeless { offloaded, .. }) => *offloaded = false,
            (None, _) => {}
        }
    }

    /// The bytes that a move to `device` has to copy, if any.
    #[inline]
    pub(crate) fn to_copy(&self, device: Device) -> Option<&Buffer> {
        match &self.data {
            Data::Filled(buffer) if !self.device.shares_memory_with(device) => Some(buffer),
            _ => None,
        }
    }

    /// `values` on this tensor's device, if they could take its place.
    pub(in crate::tensor) fn conform(&self, values: Self) -> Result<Self> {
        self.check_fit(&values)?;
        Ok(Self::relocate(&[(&values, self.device)], &Observer::default())?.remove(0))
    }

    pub(super) fn check_fit(&self, values: &Self) -> Result<()> {
        values.buffer()?;
        if !self.takes_any_dtype() {
            values.expect_dtype(self.dtype)?;
        }
        if !self.accepts(&values.shape) {
            bail!(
                Mismatch,
                "the values have shape {:?}, and the tensor {:?}",
                values.shape(),
                self.shape()
            );
        }
        Ok(())
    }

    pub(crate) fn with(&self, device: Device, buffer: Buffer) -> Self {
        Self::from_buffer(self.dtype, &self.shape, device, buffer)
    }

    /// The same dtype, shape and device, with no memory.
    pub(crate) fn emptied(&self) -> Self {
        let data = if self.has_shape() { Data::Lazy } else { self.data.clone() };
        Self { shape: self.shape.clone(), data, ..*self }
    }

    /// Marks a lazy tensor as left in the checkpoint, until a move gives it a device again.
    pub(crate) fn offload(&mut self) {
        match &mut self.data {
            data @ Data::Lazy => *data = Data::Offloaded(None),
            Data::Shapeless { offloaded, .. } => *offloaded = true,
            Data::Filled(_) | Data::Failed(_) | Data::Offloaded(_) => {}
        }
    }

    pub(crate) fn on_disk(dtype: DType, shape: &[usize], device: Device, place: OnDisk) -> Self {
        Self { dtype, shape: shape.into(), device, data: Data::Offloaded(Some(place.into())) }
    }

    pub(crate) fn place_on_disk(&self) -> Option<&OnDisk> {
        match &self.data {
            Data::Offloaded(place) => place.as_deref(),
            _ => None,
        }
    }

    #[inline]
    pub(crate) fn is_offloaded(&self) -> bool {
        matches!(self.data, Data::Offloaded(_) | Data::Shapeless { offloaded: true, .. })
    }

    #[inline]
    pub(crate) fn has_shape(&self) -> bool {
        !matches!(self.data, Data::Shapeless { .. })
    }

    #[inline]
    pub(crate) fn takes_any_dtype(&self) -> bool {
        matches!(self.data, Data::Shapeless { takes_dtype: true, .. })
    }

    /// Settles the dtype in which a lazy tensor will be filled.
    pub(crate) fn set_lazy_dtype(&mut self, dtype: DType) {
        match &mut self.data {
            Data::Filled(_) => return,
            Data::Shapeless { takes_dtype, .. } => *takes_dtype = false,
            _ => {}
        }
        self.dtype = dtype;
    }

    /// Whether values of this shape can fill the tensor.
    pub(crate) fn accepts(&self, shape: &[usize]) -> bool {
        match self.data {
            Data::Shapeless { .. } => self.rank().is_none_or(|rank| rank == shape.len()),
            _ => *self.shape == *shape,
        }
    }

    /// The number of axes, unless any will do.
    pub(crate) fn rank(&self) -> Option<usize> {
        match self.data {
            Data::Shapeless { rank, .. } => rank.map(|rank| rank as usize),
            _ => Some(self.shape.len()),
        }
    }

    pub(crate) fn buffer(&self) -> Result<&Buffer> {
        match &self.data {
            Data::Filled(buffer) => Ok(buffer),
            data => Err(data.unfilled()),
        }
    }

    pub(super) fn buffer_mut(&mut self) -> Result<&mut Buffer> {
        match &mut self.data {
            Data::Filled(buffer) => Ok(buffer),
            data => Err(data.unfilled()),
        }
    }

    pub(crate) fn into_buffer(self) -> Result<Buffer> {
        match self.data {
            Data::Filled(buffer) => Ok(buffer),
            data => Err(data.unfilled()),
        }
    }
}
