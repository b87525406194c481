//! What a tensor holds, and how the rest of the library takes it from one state to the next.

use std::sync::Arc;

use super::AnyTensor;
use crate::device::Device;
use crate::dtype::{DType, Shape, are_bools, byte_len, normalise_bools};
use crate::engine::{self, Observer, Piece, Request};
use crate::error::{Error, Result, bail, err};
use crate::memory::Buffer;
use crate::tensor::OnDisk;

#[derive(Clone)]
pub(super) enum Data {
    /// As long as the shape says, in the device's memory. On the host, `bool`s are 0 or 1.
    Filled(Buffer),
    Lazy,
    /// Lazy, and placed on `disk`. A load says where the data is.
    Offloaded(Option<Arc<OnDisk>>),
    /// Lazy, and takes any shape of this rank.
    Shapeless {
        rank: Option<u32>,
        offloaded: bool,
    },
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
            Self::Offloaded(Some(_)) => {
                err!(Unfilled, "the tensor is placed on `disk`; get it through `Prefetch::layers`")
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
        Self { data: Data::Shapeless { rank, offloaded: false }, ..Self::lazy(dtype, &[]) }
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
        let buffers =
            engine::produce(&requests, &Observer::default(), &|_: &[Piece], out: &mut [u8]| {
                out.fill(0);
                Ok(())
            })?;
        Ok(models
            .iter()
            .zip(buffers)
            .map(|(model, zeros)| model.with(model.device, zeros))
            .collect())
    }

    /// Each tensor on its new device, in one batch. Only what changes memory is copied.
    pub(crate) fn relocate(moves: &[(&Self, Device)], observer: &Observer) -> Result<Vec<Self>> {
        let copies: Vec<_> =
            moves.iter().filter_map(|&(tensor, to)| Some((tensor.to_copy(to)?, to))).collect();
        let mut copies = engine::copy(&copies, observer)?.into_iter();
        let arrive = |&(tensor, device): &(&Self, Device)| {
            let mut moved = tensor.clone();
            moved.arrive(device, tensor.to_copy(device).and_then(|_| copies.next()));
            moved
        };
        Ok(moves.iter().map(arrive).collect())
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
        values.expect_dtype(self.dtype)?;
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

    fn with(&self, device: Device, buffer: Buffer) -> Self {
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
            Data::Filled(_) | Data::Offloaded(_) => {}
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
