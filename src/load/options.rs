//! The [`Load`] builder.

use std::borrow::Cow;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;

use super::patterns::Patterns;
use super::rename::{ExactRenames, Rename};
use super::sharding::Shard;
use super::{Checkpoint, Resize, Sharding, Source};
use crate::catalog::read::MayMap;
use crate::catalog::{Catalog, Skipped};
use crate::engine::{Observer, Progress};
use crate::error::{Result, bail};
use crate::format::{self, Choices};
use crate::path::Pattern;
use crate::store::GivenPath;

/// What to load, and how to fit it to a model.
///
/// A load is strict unless told otherwise: every leaf needs a key, and every key a leaf. Paths, a
/// [`Checkpoint`] and a [`StateDict`](crate::StateDict) all convert to a `Load`.
///
/// Keys are first changed by [`strip_prefix`](Self::strip_prefix), [`select`](Self::select),
/// [`add_prefix`](Self::add_prefix) and the two renames, in the order of the calls. Every other
/// option sees the changed keys, wherever it is written. A pattern covers a whole key, and its `*`
/// stands for any text, dots included. A segment may be a set of indices, as in `h.{6..11}.*`, which
/// includes both ends.
///
/// ```
/// use paramtree::ndarray::Ix2;
/// use paramtree::{DeviceResident, Load, Param, StateDict, Tensor};
///
/// #[derive(DeviceResident, Default)]
/// struct Linear {
///     weight: Param<f32, Ix2>,
/// }
///
/// let mut stored = StateDict::new();
/// stored.insert("module.kernel", Tensor::<f32, Ix2>::zeros((3, 2))?);
/// stored.insert("module.attn.mask", Tensor::<bool, Ix2>::zeros((8, 8))?);
///
/// let load = Load::new(stored).strip_prefix("module.").rename("kernel", "weight");
/// let mut linear = Linear::default();
/// linear.load(load.transpose("weight").ignore("*.mask"))?;
/// assert_eq!(linear.weight.shape(), [2, 3]);
/// # Ok::<(), paramtree::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "a `Load` does nothing until it is passed to `load`"]
pub struct Load {
    pub(super) origin: Origin,
    pub(super) renames: Vec<Rename>,
    pub(super) only: Patterns,
    pub(super) ignore: Patterns,
    pub(super) sources: Vec<(Pattern, Source)>,
    pub(super) transpose: Patterns,
    pub(super) allow_missing: Patterns,
    pub(super) allow_unused: Patterns,
    pub(super) exact: bool,
    /// The keys that a listing gives real values for.
    pub(super) expand: Patterns,
    pub(crate) in_place: bool,
    pub(crate) mapped: Option<MayMap>,
    pub(super) shard: Option<Shard>,
    pub(super) variant: Option<String>,
    pub(crate) resize: Option<Resize>,
    pub(crate) observer: Observer,
}

#[derive(Clone, Debug)]
pub(crate) enum Origin {
    Path(GivenPath),
    Open(Arc<Catalog>),
}

impl Load {
    /// Starts a load from a path or a URL (a file, a shard index or a model's folder), a [`Checkpoint`] or
    /// a [`StateDict`](crate::StateDict).
    pub fn new(from: impl Into<Self>) -> Self {
        from.into()
    }

    pub(crate) fn with_origin(origin: Origin) -> Self {
        Self {
            origin,
            renames: Vec::new(),
            only: Patterns::default(),
            ignore: Patterns::default(),
            sources: Vec::new(),
            transpose: Patterns::default(),
            allow_missing: Patterns::default(),
            allow_unused: Patterns::default(),
            exact: false,
            expand: Patterns::default(),
            in_place: false,
            mapped: None,
            shard: None,
            variant: None,
            resize: None,
            observer: Observer::default(),
        }
    }

    /// Takes `prefix`, such as `"module."`, off the keys that have it. After a letter or a digit,
    /// the dot may be left out.
    pub fn strip_prefix(self, prefix: impl Into<String>) -> Self {
        self.then(Rename::StripPrefix(prefix.into()))
    }

    /// Puts `prefix`, such as `"backbone."`, before every key.
    pub fn add_prefix(self, prefix: impl Into<String>) -> Self {
        self.then(Rename::AddPrefix(prefix.into()))
    }

    /// Loads only the subtree at `path`, such as `"model"` or `"h.3"`, as if it were the whole
    /// checkpoint. Other keys are passed over. A path with nothing at it is an error.
    pub fn select(self, path: impl AsRef<str>) -> Self {
        let path = path.as_ref();
        self.then(Rename::Select(path.strip_suffix('.').unwrap_or(path).into()))
    }

    /// Renames the keys that match `from`. Each `*` in `to` is replaced by what the same `*` of
    /// `from` matched: `rename("*.gamma", "*.weight")`.
    pub fn rename(mut self, from: impl Into<String>, to: impl Into<String>) -> Self {
        let (from, to) = (Pattern::new(from), Pattern::new(to));
        if !(from.is_exact() && to.is_exact()) {
            return self.then(Rename::Pattern(from, to));
        }
        let earlier = self.renames.pop_if(|last| matches!(last, Rename::Exact(_)));
        let mut exact = match earlier {
            Some(Rename::Exact(exact)) => exact,
            _ => ExactRenames::default(),
        };
        exact.push(from.as_str(), to.as_str());
        self.then(Rename::Exact(exact))
    }

    /// Renames every key with a function.
    pub fn rename_with(self, rename: impl Fn(&str) -> String + Send + Sync + 'static) -> Self {
        self.then(Rename::With(Arc::new(rename)))
    }

    fn then(mut self, rename: Rename) -> Self {
        self.renames.push(rename);
        self
    }

    /// Passes over the keys that match, as if the checkpoint lacked them. A leaf that needs one is
    /// then missing, and a setting that matches is not checked.
    pub fn ignore(mut self, pattern: impl Into<String>) -> Self {
        self.ignore.add(pattern.into());
        self
    }

    /// Ignores every key that matches neither this pattern nor that of another call to `only`.
    /// A pattern that matches nothing is an error.
    pub fn only(mut self, pattern: impl Into<String>) -> Self {
        self.only.add(pattern.into());
        self
    }

    /// Leaves matching leaves and `persistent` fields as they are if the checkpoint lacks them.
    /// `"*"` allows all.
    pub fn allow_missing(mut self, pattern: impl Into<String>) -> Self {
        self.allow_missing.add(pattern.into());
        self
    }

    /// Accepts matching keys that the model has no use for. `"*"` allows all.
    pub fn allow_unused(mut self, pattern: impl Into<String>) -> Self {
        self.allow_unused.add(pattern.into());
        self
    }

    /// Makes the tensor at `path` from other keys, which then count as used.
    ///
    /// With `*` in the source's first key, it makes one tensor for each key that matches, and the
    /// `*` in `path` and in the source's other keys are filled in as by [`rename`](Self::rename).
    pub fn source(mut self, path: impl Into<String>, source: impl Into<Source>) -> Self {
        self.sources.push((Pattern::new(path), source.into()));
        self
    }

    /// Swaps the last two axes of the tensors that match, those made by [`source`](Self::source)
    /// too. Vectors and scalars stay as they are.
    ///
    /// A pattern that matches nothing is an error, because a square matrix would not reveal it.
    pub fn transpose(mut self, pattern: impl Into<String>) -> Self {
        self.transpose.add(pattern.into());
        self
    }

    /// Gives `rank`, of `ranks`, its [part](Sharding::chunk) of each tensor that `sharding` splits,
    /// however the checkpoint was cut. The axes are those after [`transpose`](Self::transpose).
    pub fn shard(mut self, rank: usize, ranks: usize, sharding: &Sharding) -> Self {
        self.shard = Some(Shard { rank, ranks, sharding: sharding.clone() });
        self
    }

    /// Forbids casts: every tensor must be stored in its leaf's dtype.
    pub fn exact(mut self) -> Self {
        self.exact = true;
        self
    }

    /// Gives quantised weights their real values, as `f32`, where there is no leaf to ask for them:
    /// in [`StateDict::read`](crate::StateDict::read), `scan` and [`convert`](crate::convert). Their
    /// scales are then not listed.
    pub fn expand(self) -> Self {
        self.expand_matching("*")
    }

    pub(crate) fn expand_matching(mut self, pattern: &str) -> Self {
        self.expand.add(pattern.into());
        self
    }

    /// Writes into the memory that the leaves have, so that their addresses stay and nothing is
    /// allocated. A leaf that is lazy, or that a clone shares, gets new memory.
    ///
    /// This gives up "all or nothing". A mismatch of keys, shapes or dtypes still changes nothing,
    /// but a later failure or cancellation leaves the leaves that were to be loaded lazy. Packed
    /// ones keep their memory, with a mix of old and new values.
    pub fn in_place(mut self) -> Self {
        self.in_place = true;
        self
    }

    /// Lets each `Vec`, `Option`, map and [`StateDict`](crate::StateDict) take its structure from the
    /// checkpoint. It is still all or nothing.
    ///
    /// What the checkpoint has is added as its type's `Default`, on the tree's device. What it lacks is
    /// removed, unless [`allow_missing`](Self::allow_missing) or a filter covers it. A map's keys must
    /// be `String`s or integers.
    ///
    /// ```
    /// use paramtree::{DeviceResident, Load, Param, ndarray::array};
    ///
    /// let stored = vec![Param::from(array![1.0_f32]); 12].state_dict()?;
    /// let mut layers = Vec::<Param>::new();
    /// layers.load(Load::new(stored).grow())?;
    /// assert_eq!(layers.len(), 12);
    /// # Ok::<(), paramtree::Error>(())
    /// ```
    pub fn grow(mut self) -> Self {
        self.resize = Some(Resize::AddAndRemove);
        self
    }

    /// Makes CPU leaves point into the file, with no copy. Processes that map one file share its
    /// pages, and the first write to a tensor copies that tensor.
    ///
    /// What is unaligned, compressed, cast, rearranged or meant for another device is read as usual,
    /// and listed by [`LoadReport::unmapped`](crate::LoadReport::unmapped).
    ///
    /// # Safety
    ///
    /// While a mapped tensor or a clone of it lives, no program may write to the files or shorten
    /// them, as `cp` and `torch.save` would. Removing or replacing them is safe, and so is any save
    /// of this library.
    #[allow(unsafe_code)]
    pub unsafe fn mapped(mut self) -> Self {
        // SAFETY: the caller's promise.
        self.mapped = Some(unsafe { MayMap::new() });
        self
    }

    /// Takes a variant of a folder's weights, as transformers names them: `"fp16"` gives
    /// `model.fp16.safetensors`, or the shards in its place.
    pub fn variant(mut self, variant: impl Into<String>) -> Self {
        self.variant = Some(variant.into());
        self
    }

    /// Calls `callback` as the data is read. If it returns `Break`, the load stops with a
    /// [`Cancelled`](crate::ErrorKind::Cancelled) error. That changes nothing, unless it is
    /// [`in_place`](Self::in_place).
    ///
    /// The count starts again if another thread moves or reshapes a [`Shared`](crate::Shared) node.
    pub fn progress(
        mut self,
        callback: impl FnMut(Progress) -> ControlFlow<()> + Send + 'static,
    ) -> Self {
        self.observer = Observer::new(callback);
        self
    }

    pub(super) fn open(&self) -> Result<Arc<Catalog>> {
        match (&self.origin, self.variant.as_deref()) {
            (Origin::Path(path), variant) => {
                let choices = Choices { variant: variant.map(Into::into), ..Choices::default() };
                Ok(format::open(path, &choices)?.1.into())
            }
            (Origin::Open(catalog), None) => Ok(catalog.clone()),
            (Origin::Open(catalog), Some(_)) => {
                bail!(InvalidInput, "{catalog} is open already; choose with `Checkpoint::options`")
            }
        }
    }

    /// A stored key as the model knows it, or `None` outside what was selected.
    pub(super) fn renamed<'a>(&self, key: &'a str) -> Option<Cow<'a, str>> {
        self.renames.iter().try_fold(Cow::Borrowed(key), |key, rename| rename.apply(key))
    }

    /// What a stored key is called after the renames, or `None` if the options leave it out.
    pub fn key_for<'a>(&self, key: &'a str) -> Option<Cow<'a, str>> {
        self.renamed(key).filter(|key| !self.ignores(key))
    }

    /// What the reader passed over and the options do not, each under its new key.
    pub(super) fn skipped<'a>(&self, catalog: &'a Catalog) -> Vec<(Cow<'a, str>, &'a Skipped)> {
        catalog.skipped.iter().filter_map(|item| Some((self.key_for(&item.key)?, item))).collect()
    }

    pub(super) fn ignores(&self, key: &str) -> bool {
        self.ignore.matches(key) || !(self.only.is_empty() || self.only.matches(key))
    }
}

impl<P: AsRef<Path>> From<P> for Load {
    fn from(path: P) -> Self {
        Self::with_origin(Origin::Path(GivenPath::new(path.as_ref())))
    }
}

impl From<&Load> for Load {
    fn from(load: &Load) -> Self {
        load.clone()
    }
}

impl From<&Checkpoint> for Load {
    fn from(checkpoint: &Checkpoint) -> Self {
        Self::with_origin(Origin::Open(checkpoint.catalog.clone()))
    }
}

impl From<Checkpoint> for Load {
    fn from(checkpoint: Checkpoint) -> Self {
        Self::from(&checkpoint)
    }
}
