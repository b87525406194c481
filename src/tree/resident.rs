//! The trait at the centre of the library.

use std::io::Write;

use super::visitor::Each;
use super::walker::Purpose;
use super::zip::{Partners, zip_many};
use super::{
    Filter, Leaf, LeafMut, Part, Summary, TensorMut, Visitor, VisitorMut, Walker, WalkerMut,
    find_leaf, gradients, hold, shared,
};
use crate::device::{ArrayFamily, Device, DeviceSpec, DeviceType};
use crate::dtype::DType;
use crate::error::Result;
use crate::load::{Load, LoadReport};
use crate::path::KeyPath;
use crate::save::{self, Save, SaveHandle};
use crate::state_dict::StateDict;
use crate::transfer::{self, Flat, Placement};

/// A tree of tensors that can be walked, moved between devices, saved and loaded.
///
/// [Derive](macro@crate::DeviceResident) it, or write the two required methods by hand. They hand
/// the same children to a walker:
///
/// ```
/// use paramtree::{DeviceResident, Param, Result, Walker, WalkerMut};
///
/// struct Scale(Param);
///
/// impl DeviceResident for Scale {
///     fn walk(&self, walker: &mut Walker<'_>) -> Result<()> {
///         walker.field("gain", &self.0)
///     }
///     fn walk_mut(&mut self, walker: &mut WalkerMut<'_>) -> Result<()> {
///         walker.field("gain", &mut self.0)
///     }
/// }
///
/// let mut scale = Scale(Param::zeros(vec![3])?);
/// assert_eq!(scale.to_device("native:1")?.device().to_string(), "native:1");
/// # Ok::<(), paramtree::Error>(())
/// ```
///
/// Every move is planned for the whole tree and is all or nothing: after an error the tree is as it
/// was, and the memory that the move took is given back. When a call returns, its copies are done.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not resident, so it could be left behind by a move or a save",
    label = "not resident",
    note = "for an `Array`, a `CudaSlice` or a `Vec` of numbers: wrap it in `Tensor` or `Param`",
    note = "for a type of your own: add `#[derive(DeviceResident)]` to it",
    note = "for anything else: mark the field `#[resident(persistent)]` to save it, or `#[resident(skip)]`"
)]
pub trait DeviceResident {
    /// Hands each child to `walker`, for reading.
    fn walk(&self, walker: &mut Walker<'_>) -> Result<()>;

    /// Hands the same children to `walker`, for changing.
    fn walk_mut(&mut self, walker: &mut WalkerMut<'_>) -> Result<()>;

    /// What a [growing](Load::grow) load adds to a container of this type. The derive gives the
    /// type's `Default`, if it has one.
    fn blank() -> Option<Self>
    where
        Self: Sized,
    {
        None
    }

    /// Runs a visitor over the tree.
    fn accept(&self, visitor: &mut dyn Visitor) -> Result<()> {
        Walker::run(self, visitor, Purpose::Visit)
    }

    /// Runs a visitor that changes the tree.
    fn accept_mut(&mut self, visitor: &mut dyn VisitorMut) -> Result<()> {
        hold::accept_mut(self, visitor)
    }

    /// Calls a closure on each leaf.
    fn for_each_leaf(&self, each: impl FnMut(&KeyPath, Leaf<'_>) -> Result<()>) -> Result<()>
    where
        Self: Sized,
    {
        Walker::run(self, &mut Each(each), Purpose::Leaves)
    }

    /// Calls a closure that changes each leaf.
    fn for_each_leaf_mut(
        &mut self,
        each: impl FnMut(&KeyPath, LeafMut<'_>) -> Result<()>,
    ) -> Result<()>
    where
        Self: Sized,
    {
        self.accept_mut(&mut Each(each))
    }

    /// Calls a closure on each leaf and the leaf at the same path in `other`.
    ///
    /// If the trees differ in a path or a shape, or have a [`Shared`](crate::Shared) node in common,
    /// that is an error before the first call. Leaves are passed over only if one side is a
    /// [`part`](Self::part), or is an optimizer's state, which has none for frozen parameters and buffers.
    fn zip_leaves(
        &self,
        other: &(impl DeviceResident + ?Sized),
        mut each: impl FnMut(&KeyPath, Leaf<'_>, Leaf<'_>) -> Result<()>,
    ) -> Result<()>
    where
        Self: Sized,
    {
        let partners = Partners::new(self, other)?;
        self.for_each_leaf(|path, leaf| partners.of(path).map_or(Ok(()), |it| each(path, leaf, it)))
    }

    /// Like [`zip_leaves`](Self::zip_leaves), and changes this tree, as for a moving average.
    fn zip_leaves_mut(
        &mut self,
        other: &(impl DeviceResident + ?Sized),
        mut each: impl FnMut(&KeyPath, LeafMut<'_>, Leaf<'_>) -> Result<()>,
    ) -> Result<()>
    where
        Self: Sized,
    {
        let partners = Partners::new(self, other)?;
        self.for_each_leaf_mut(|path, leaf| {
            partners.of(path).map_or(Ok(()), |it| each(path, leaf, it))
        })
    }

    /// Like [`zip_leaves_mut`](Self::zip_leaves_mut) with any number of trees, all of which it may change.
    ///
    /// ```
    /// use paramtree::{DeviceResident, Param, ndarray::array};
    ///
    /// let mut model = vec![Param::from(array![1.0_f32, 2.0])];
    /// let (mut sum, mut count) = (model.zeros_like_parameters()?, model.zeros_like_parameters()?);
    /// model.zip_many_mut([&mut sum, &mut count], |_, param, [mut sum, mut count]| {
    ///     sum.view_mut::<f32>()?.scaled_add(1.0, &param.view()?);
    ///     Ok(count.view_mut::<f32>()?.fill(1.0))
    /// })?;
    /// assert_eq!(sum["0"], **model[0]);
    /// # Ok::<(), paramtree::Error>(())
    /// ```
    fn zip_many_mut<const N: usize>(
        &mut self,
        others: [&mut dyn DeviceResident; N],
        each: impl FnMut(&KeyPath, LeafMut<'_>, [TensorMut<'_>; N]) -> Result<()>,
    ) -> Result<()>
    where
        Self: Sized,
    {
        zip_many(self, others, each)
    }

    /// The leaves that a pattern or a [`Filter`] chooses, as a tree to read or save. A pattern that
    /// matches nothing is an error.
    fn part(&self, filter: impl Into<Filter>) -> Result<Part<&Self>>
    where
        Self: Sized,
    {
        Part::new(self, &filter.into())
    }

    /// A [`part`](Self::part) to change, move or load.
    fn part_mut(&mut self, filter: impl Into<Filter>) -> Result<Part<&mut Self>>
    where
        Self: Sized,
    {
        Part::new(self, &filter.into())
    }

    /// Sets each gradient to zero, in the memory that it has.
    fn zero_grads(&mut self) -> Result<()>
    where
        Self: Sized,
    {
        gradients::zero(self)
    }

    /// Casts each float leaf to `dtype`, buffers too. It needs room for only a few tensors more.
    ///
    /// The leaves must be [`AnyTensor`](crate::AnyTensor)s, unless they have that dtype already. An
    /// overflow is an error that changes nothing. If memory runs out, some leaves have been cast.
    fn cast(&mut self, dtype: DType) -> Result<&mut Self>
    where
        Self: Sized,
    {
        transfer::cast(self, dtype).map(|()| self)
    }

    /// Zeros with the path, dtype, shape and device of each trainable parameter: optimizer state.
    ///
    /// A tie is listed once, under the path at which visitors meet it.
    fn zeros_like_parameters(&self) -> Result<StateDict> {
        StateDict::zeros_like_parameters(self, None)
    }

    /// The same in another dtype, such as `f32` moments beside `bf16` weights.
    fn zeros_like_parameters_as(&self, dtype: DType) -> Result<StateDict> {
        StateDict::zeros_like_parameters(self, Some(dtype))
    }

    /// Counts the parameters and lists the leaves.
    fn summary(&self) -> Result<Summary> {
        Summary::new(self)
    }

    /// The device of the first leaf that is not `keep_on_host`, else the CPU.
    ///
    /// It passes over a [`Shared`](crate::Shared) node that this thread has locked for writing.
    fn device(&self) -> Device {
        find_leaf(self, |leaf| (!leaf.is_kept_on_host()).then(|| leaf.device())).unwrap_or_default()
    }

    /// Every device in use, in the order in which they are met.
    fn devices(&self) -> Result<Vec<Device>> {
        transfer::devices(self)
    }

    /// The array family of [`device`](Self::device).
    fn xp(&self) -> ArrayFamily {
        self.device().xp()
    }

    /// Moves every leaf, with its gradient, to a device: `"@cupy:1"`, `"cuda"`, `"auto"`, `0`.
    ///
    /// A lazy leaf only changes its device, a `keep_on_host` leaf stays on the host, and one that a
    /// load has left on `disk` stays there.
    /// [`ToDeviceVisitor`](crate::ToDeviceVisitor) is the same move with options.
    fn to_device(&mut self, spec: impl DeviceSpec) -> Result<&mut Self>
    where
        Self: Sized,
    {
        transfer::to_device(self, spec).map(|()| self)
    }

    /// Moves every leaf to the CPU.
    fn to_cpu(&mut self) -> Result<&mut Self>
    where
        Self: Sized,
    {
        self.to_device(Device::CPU)
    }

    /// Moves to `@cupy:index`, or with `None` to the ambient GPU.
    ///
    /// As in Chainer, what is on another GPU already stays there, with one warning.
    fn to_gpu(&mut self, index: Option<usize>) -> Result<&mut Self>
    where
        Self: Sized,
    {
        transfer::to_gpu(self, index).map(|()| self)
    }

    /// Moves to `@intel64`: host memory in which each tensor is 64-byte aligned.
    fn to_intel64(&mut self) -> Result<&mut Self>
    where
        Self: Sized,
    {
        self.to_device(Device::at(DeviceType::Intel64, 0))
    }

    /// Renames `cpu` to `native:0` and `@cupy:N` to `cuda:N`. Nothing is copied.
    fn to_chx(&mut self) -> Result<&mut Self>
    where
        Self: Sized,
    {
        transfer::to_chx(self).map(|()| self)
    }

    /// Moves each leaf on `native:N` or `cuda:N` to its [`fallback_device`](Device::fallback_device).
    #[allow(clippy::wrong_self_convention, reason = "Chainer's name")]
    fn from_chx(&mut self) -> Result<&mut Self>
    where
        Self: Sized,
    {
        transfer::from_chx(self).map(|()| self)
    }

    /// Moves each leaf to where a [`Placement`] says, in one move for all devices.
    ///
    /// A lazy leaf on `disk` stays lazy, and a load only notes where its data is, for
    /// [`Prefetch::layers`](crate::Prefetch::layers). A filled one is an error, unless it is
    /// `transient`.
    fn place(&mut self, placement: &Placement) -> Result<&mut Self>
    where
        Self: Sized,
    {
        placement.apply(self).map(|()| self)
    }

    /// Moves the tree, runs `work` with that device ambient, and puts each leaf back where it was,
    /// with its changes. It does so after a panic too.
    ///
    /// Leaves are known by their paths. One at a new path goes to where the tree was, or to the CPU if that was several
    /// devices. If the way back fails, the whole tree stays where `work` left it.
    ///
    /// ```
    /// use paramtree::{Device, DeviceResident, Tensor};
    ///
    /// let (mut model, mut data) = (Tensor::<f32, _>::zeros(2)?, Tensor::<u8, _>::zeros(9)?);
    /// let seen = (&mut model, &mut data).on_device("native:1", |(model, _)| model.device())?;
    /// assert_eq!((seen.to_string(), model.device()), ("native:1".into(), Device::CPU));
    /// # Ok::<(), paramtree::Error>(())
    /// ```
    fn on_device<R>(
        &mut self,
        spec: impl DeviceSpec,
        work: impl FnOnce(&mut Self) -> R,
    ) -> Result<R>
    where
        Self: Sized,
    {
        transfer::on_device(self, spec, work)
    }

    /// Puts the parameters into one buffer for each device and dtype, and their gradients into
    /// another with the same layout. It is all or nothing, and needs room for the new buffers.
    ///
    /// From then on only a move changes their addresses, as CUDA graphs, IPC and NCCL need. A load,
    /// `assign` and `set_grad` write into them, and a clone or a background save takes a copy at
    /// once. Each parameter has a gradient, which starts as zeros. A buffer that is packed already
    /// stays, unless parameters have come or gone.
    fn pack(&mut self) -> Result<&mut Self>
    where
        Self: Sized,
    {
        transfer::pack(self).map(|()| self)
    }

    /// Calls a closure on each buffer of a [packed](Self::pack) tree, as one tensor.
    ///
    /// Frozen parameters are left out. One that was frozen since packing splits its buffer in two.
    ///
    /// ```
    /// use paramtree::{DeviceResident, Param, ndarray::array};
    ///
    /// let mut model = vec![Param::from(array![1.0_f32, 2.0]), Param::from(array![3.0])];
    /// model.pack()?[1].set_grad(array![10.0])?;
    /// model.for_each_flat(|mut flat| {
    ///     let (mut values, grads) = flat.values_and_grads();
    ///     values.view_mut::<f32>()?.scaled_add(-0.1, &grads.view()?);
    ///     Ok(())
    /// })?;
    /// assert_eq!(model[1].view()?, array![2.0]);
    /// # Ok::<(), paramtree::Error>(())
    /// ```
    fn for_each_flat(&mut self, each: impl FnMut(Flat<'_>) -> Result<()>) -> Result<()>
    where
        Self: Sized,
    {
        transfer::for_each_flat(self, each)
    }

    /// An independent copy, tied within itself as this tree is. Data is copied at its first write,
    /// or now if it is [packed](Self::pack).
    ///
    /// With `model: &mut Model`, write `(*model).deep_clone()`: the reference is a tree too, and is
    /// not `Clone`. The same goes for [`copy_to`](Self::copy_to).
    fn deep_clone(&self) -> Result<Self>
    where
        Self: Sized + Clone,
    {
        shared::deep_clone(self)
    }

    /// A [`deep_clone`](Self::deep_clone) on another device.
    fn copy_to(&self, spec: impl DeviceSpec) -> Result<Self>
    where
        Self: Sized + Clone,
    {
        transfer::copy_to(self, spec)
    }

    /// Writes a checkpoint to a path, or as a [`Save`] says, from whichever devices the tree is on.
    ///
    /// A save that fails or is killed leaves a whole checkpoint, never a mix. See [`Save`].
    fn save(&self, to: impl Into<Save>) -> Result<()>
    where
        Self: Sized,
    {
        save::save(self, to.into())
    }

    /// Writes one file's bytes to `out`, such as a `&mut Vec<u8>`. The path of `like` only chooses the
    /// format, as `"model.pt"` does.
    fn save_to(&self, out: impl Write, like: impl Into<Save>) -> Result<()>
    where
        Self: Sized,
    {
        save::save_to(self, out, like.into())
    }

    /// Starts saving the tree as it is now, and returns without copying a tensor.
    ///
    /// Until the save ends, the first write to each tensor copies it. [Packed](Self::pack) tensors
    /// are the exception: they are copied now. Saves to one path commit in
    /// the order in which they started.
    fn save_in_background(&self, to: impl Into<Save>) -> Result<SaveHandle>
    where
        Self: Sized,
    {
        save::save_in_background(self, to.into())
    }

    /// What [`save`](Self::save) would store, by key. Its tensors share their data with the leaves
    /// that are not [packed](Self::pack).
    fn state_dict(&self) -> Result<StateDict> {
        StateDict::of(self)
    }

    /// Fills each leaf, on the device where it is, and each `persistent` field.
    ///
    /// It takes a path (a file, a shard index or a model's folder), a [`Load`] with options, a
    /// [`Checkpoint`](crate::Checkpoint) or a [`StateDict`]. Every key, shape and dtype is checked
    /// first, and one error lists all that is wrong. After any error the tree is as it was, unless the
    /// load was [`in_place`](Load::in_place).
    fn load(&mut self, from: impl Into<Load>) -> Result<LoadReport>
    where
        Self: Sized,
    {
        from.into().fill(self)
    }
}
