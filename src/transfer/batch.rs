//! Stacking examples into a batch.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::hash::BuildHasher;

use ndarray::{Array, ArrayView, Axis, Dimension, Ix1, Ix2, Slice};

use super::mover::{Destination, relocate};
use crate::device::{Device, OptionalDeviceSpec};
use crate::dtype::byte_len;
use crate::engine::Observer;
use crate::error::{Quoted, Result, bail};
use crate::memory::{get_optional_device, zeroed_vec};
use crate::path::KeyPath;
use crate::tensor::{AnyTensor, Element, Tensor};
use crate::tree::DeviceResident;

/// Stacks examples along a new first axis, and sends the batch to a device in one move.
///
/// With `None`, each part stays where its examples are. A negative integer is the CPU, and any
/// other is that GPU. The stacking itself is done on the host.
///
/// ```
/// use paramtree::concat_examples;
/// use paramtree::ndarray::array;
///
/// let examples = [(array![0.1_f32, 0.2], 7_i64), (array![0.3, 0.4], 9)];
/// let (inputs, labels) = concat_examples(&examples, "native:1")?;
/// assert_eq!(inputs.shape(), [2, 2]);
/// assert_eq!(labels.view()?, array![7, 9]);
/// # Ok::<(), paramtree::Error>(())
/// ```
pub fn concat_examples<'a, E: Example + 'a>(
    batch: impl IntoIterator<Item = &'a E>,
    device: impl OptionalDeviceSpec,
) -> Result<E::Batch> {
    concat(&Vec::from_iter(batch), get_optional_device(device)?, None)
}

/// [`concat_examples`] for ragged examples: each axis grows to its longest, filled with `padding`.
///
/// ```
/// use paramtree::concat_padded;
/// use paramtree::ndarray::array;
///
/// let tokens = concat_padded(&[array![5, 6], array![7]], None, -1)?;
/// assert_eq!(tokens.view()?, array![[5, 6], [7, -1]]);
/// # Ok::<(), paramtree::Error>(())
/// ```
pub fn concat_padded<'a, E: Example + 'a>(
    batch: impl IntoIterator<Item = &'a E>,
    device: impl OptionalDeviceSpec,
    padding: E::Padding,
) -> Result<E::Batch> {
    concat(&Vec::from_iter(batch), get_optional_device(device)?, Some(&padding))
}

/// What can be stacked: a number, a `Vec`, an array, a view, a [`Tensor`], or a tuple or map of examples.
///
/// This trait is sealed.
pub trait Example {
    /// The same structure, with a [`Tensor`] of one more axis in place of each array.
    type Batch: DeviceResident;

    /// An element for an array, a tuple of paddings for a tuple, and one for all entries of a map.
    type Padding;

    #[doc(hidden)]
    fn stack(
        all: &[&Self],
        padding: Option<&Self::Padding>,
        at: &mut Stacking,
    ) -> Result<Self::Batch>;
}

/// The state of one stacking. No other crate can name it, which seals [`Example`].
#[derive(Debug)]
pub struct Stacking {
    device: Option<Device>,
    path: KeyPath,
    /// For each part whose examples are tensors, the device that they are on.
    homes: HashMap<KeyPath, Device>,
}

fn concat<E: Example>(
    all: &[&E],
    device: Option<Device>,
    padding: Option<&E::Padding>,
) -> Result<E::Batch> {
    if all.is_empty() {
        bail!(InvalidInput, "a batch needs at least one example");
    }
    let mut stacking = Stacking { device, path: KeyPath::default(), homes: HashMap::new() };
    let mut batch = E::stack(all, padding, &mut stacking)?;
    relocate(&mut batch, |path, _| {
        let home = stacking.homes.get(path).copied();
        Ok(device.or(home).map_or(Destination::Stay, Destination::Device))
    })?;
    Ok(batch)
}

impl Stacking {
    fn part<E: Example>(
        &mut self,
        name: impl Display,
        all: &[&E],
        padding: Option<&E::Padding>,
    ) -> Result<E::Batch> {
        let parent = self.path.push(&name as &dyn Display);
        let batch = E::stack(all, padding, self).map_err(|error| error.at(self.path.as_str()));
        self.path.truncate(parent);
        batch
    }
}

fn stack_views<T: Element, D: Dimension>(
    views: Vec<ArrayView<'_, T, D>>,
    padding: Option<&T>,
) -> Result<Tensor<T, D::Larger>> {
    let first = views[0].shape();
    let mut shape = views[0].raw_dim().insert_axis(Axis(0));
    shape[0] = views.len();
    for (n, own) in views.iter().map(|view| view.shape()).enumerate() {
        if own.len() != first.len() || (own != first && padding.is_none()) {
            let advice = if own.len() == first.len() { "; `concat_padded` pads them" } else { "" };
            bail!(Mismatch, "example {n} has shape {own:?}, and example 0 has {first:?}{advice}");
        }
        shape.slice_mut()[1..].iter_mut().zip(own).for_each(|(most, &len)| *most = len.max(*most));
    }
    let mut elements = zeroed_vec(byte_len(T::DTYPE, shape.slice())? / size_of::<T>())?;
    padding.inspect(|&&padding| elements.fill(padding));
    let mut batch = Array::from_shape_vec(shape, elements)?;
    for (mut row, view) in batch.view_mut().into_dyn().outer_iter_mut().zip(&views) {
        row.slice_each_axis_mut(|axis| Slice::from(..view.len_of(axis.axis))).assign(view);
    }
    Ok(batch.into())
}

impl<T: Element> Example for T {
    type Batch = Tensor<T, Ix1>;
    type Padding = T;

    fn stack(all: &[&T], _: Option<&T>, _: &mut Stacking) -> Result<Self::Batch> {
        Ok(Array::from_iter(all.iter().copied().copied()).into())
    }
}

macro_rules! arrays {
    ($($array:ty),*) => {$(
        impl<T: Element, D: Dimension> Example for $array {
            type Batch = Tensor<T, D::Larger>;
            type Padding = T;

            fn stack(all: &[&Self], padding: Option<&T>, _: &mut Stacking) -> Result<Self::Batch> {
                stack_views(all.iter().map(|array| array.view()).collect(), padding)
            }
        }
    )*};
}

arrays!(Array<T, D>, ArrayView<'_, T, D>);

impl<T: Element> Example for Vec<T> {
    type Batch = Tensor<T, Ix2>;
    type Padding = T;

    fn stack(all: &[&Self], padding: Option<&T>, _: &mut Stacking) -> Result<Self::Batch> {
        stack_views(all.iter().map(|&vec| ArrayView::from(vec)).collect(), padding)
    }
}

impl<T: Element, D: Dimension> Example for Tensor<T, D> {
    type Batch = Tensor<T, D::Larger>;
    type Padding = T;

    fn stack(all: &[&Self], padding: Option<&T>, at: &mut Stacking) -> Result<Self::Batch> {
        let home = all[0].device();
        let mut moves = Vec::new();
        for (n, &tensor) in all.iter().enumerate() {
            let device = tensor.device();
            tensor.buffer().map_err(|error| error.context(format_args!("example {n}")))?;
            if at.device.is_none() && !device.shares_memory_with(home) {
                bail!(
                    WrongDevice,
                    "example {n} is on {device}, and example 0 on {home}; name a device"
                );
            }
            moves.push((&**tensor, if device.is_host() { device } else { Device::CPU }));
        }
        at.homes.insert(at.path.clone(), home);
        let on_host = AnyTensor::relocate(&moves, &Observer::default())?;
        let views = on_host.iter().map(|tensor| Ok(tensor.view()?.into_dimensionality::<D>()?));
        stack_views(views.collect::<Result<_>>()?, padding)
    }
}

macro_rules! tuples {
    ($(($($part:ident $index:tt)+))*) => {$(
        impl<$($part: Example),+> Example for ($($part,)+) {
            type Batch = ($($part::Batch,)+);
            type Padding = ($($part::Padding,)+);

            fn stack(all: &[&Self], padding: Option<&Self::Padding>, at: &mut Stacking) -> Result<Self::Batch> {
                Ok(($({
                    let parts: Vec<_> = all.iter().map(|example| &example.$index).collect();
                    at.part($index, &parts, padding.map(|padding| &padding.$index))?
                },)+))
            }
        }
    )*};
}

tuples!((A 0) (A 0 B 1) (A 0 B 1 C 2) (A 0 B 1 C 2 D 3) (A 0 B 1 C 2 D 3 E 4) (A 0 B 1 C 2 D 3 E 4 F 5));

fn stack_maps<'a, K: Display + Ord + Clone + 'a, E: Example + 'a, M>(
    all: &[&'a M],
    padding: Option<&E::Padding>,
    at: &mut Stacking,
) -> Result<Vec<(K, E::Batch)>>
where
    &'a M: IntoIterator<Item = (&'a K, &'a E)>,
{
    let mut columns = BTreeMap::<&K, Vec<&E>>::new();
    for (n, &example) in all.iter().enumerate() {
        example.into_iter().for_each(|(key, part)| columns.entry(key).or_default().push(part));
        if let Some((key, column)) = columns.iter().find(|(_, column)| column.len() <= n) {
            let is_new = example.into_iter().any(|(own, _)| own == *key) && column.len() == 1;
            let (n, key) = (if is_new { 0 } else { n }, key.to_string());
            bail!(Mismatch, "example {n} lacks the key {}, which another has", Quoted(&key));
        }
    }
    columns
        .into_iter()
        .map(|(key, parts)| Ok((key.clone(), at.part(key, &parts, padding)?)))
        .collect()
}

macro_rules! maps {
    ($([$($generics:tt)*] $map:ty => $batch:ty;)*) => {$(
        impl<E: Example, $($generics)*> Example for $map {
            type Batch = $batch;
            type Padding = E::Padding;

            fn stack(all: &[&Self], padding: Option<&E::Padding>, at: &mut Stacking) -> Result<$batch> {
                stack_maps::<K, E, Self>(all, padding, at).map(<$batch>::from_iter)
            }
        }
    )*};
}

maps! {
    [K: Display + Ord + Clone] BTreeMap<K, E> => BTreeMap<K, E::Batch>;
    [K: Display + Ord + Clone + std::hash::Hash, S: BuildHasher] HashMap<K, E, S> => HashMap<K, E::Batch>;
}
