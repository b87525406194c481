//! The [`Save`] builder, and the calls that take one.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{BufWriter, Write};
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::{Arc, Mutex};

use super::background::{Background, watching};
use super::dtypes::Dtypes;
use super::snapshot::Snapshot;
use super::target::{format_of, resolve};
use super::{Destination, Kept, Options, SaveHandle};
use crate::catalog::{Contents, Stored, TensorBytes};
use crate::dtype::DType;
use crate::engine::{Observer, Progress};
use crate::error::{Error, Quoted, Result, bail};
use crate::format::DeclaredTies;
use crate::memory::lock;
use crate::path::Pattern;
use crate::store::{Files, GivenPath};
use crate::tree::{DeviceResident, Lifetime};

/// Where and how to save. A path alone converts into one with the defaults.
///
/// The extension chooses the format: PyTorch's for `.pt`, `.pth`, `.bin`, `.ckpt` and `.tar`,
/// NumPy's for `.npz`, GGUF for `.gguf`, and otherwise safetensors. A folder means its `model.safetensors`. The
/// extension of another format, such as `.pkl` or `.onnx`, is an error. With the feature `remote`, the
/// path may be a URL in a bucket: `s3://`, `gs://` or `az://`.
///
/// A save that fails, is cancelled or is killed leaves one whole checkpoint. After an error that is
/// the earlier one, unless [`Error::checkpoint_left`] says otherwise. The new file keeps the
/// earlier one's mode. A symbolic link is replaced, and what it points to is left alone. A read-only
/// checkpoint is never replaced.
///
/// Within a process, saves to one checkpoint commit in the order in which they started.
///
/// ```
/// use paramtree::ndarray::Array1;
/// use paramtree::{DType, DeviceResident, Save, Tensor};
///
/// let layers = vec![Tensor::from(Array1::<f32>::ones(500)); 4];
/// let folder = tempfile::tempdir()?;
///
/// layers.save(folder.path().join("layers.pt"))?;
/// layers.save(Save::new(&folder).dtype(DType::BF16).max_shard_bytes(2000).metadata("run", "a"))?;
/// assert!(folder.path().join("model-00002-of-00002.safetensors").exists());
/// # Ok::<(), paramtree::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "nothing is written until this is passed to `save`"]
pub struct Save {
    pub(super) path: GivenPath,
    pub(super) options: Options,
    metadata: BTreeMap<String, String>,
    pub(crate) observer: Observer,
    on_kept: Option<KeptCallback>,
}

#[derive(Clone)]
struct KeptCallback(Arc<Mutex<KeptFn>>);

type KeptFn = dyn FnMut(&str, DType) + Send;

impl fmt::Debug for KeptCallback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

impl Save {
    /// Saves to a file, a shard index or a folder.
    ///
    /// A path that ends in a separator is a folder. Missing folders are created.
    pub fn new(path: impl AsRef<Path>) -> Self {
        Self {
            path: GivenPath::new(path.as_ref()),
            options: Options {
                sync: true,
                atomic: true,
                overwrite: true,
                max_shard_bytes: None,
                dtypes: Default::default(),
                slash_names: false,
                nested: Vec::new(),
                files_from: None,
            },
            metadata: BTreeMap::new(),
            observer: Observer::default(),
            on_kept: None,
        }
    }

    /// Whether to wait until the disk has the data. On by default.
    ///
    /// Without it a save still survives a kill, but a power cut soon after can lose both the new
    /// checkpoint and the earlier one.
    pub fn sync(mut self, sync: bool) -> Self {
        self.options.sync = sync;
        self
    }

    /// Whether to write beside the target and then rename. On by default.
    ///
    /// Turn it off for mounts that cannot rename, such as some object stores. The earlier
    /// checkpoint is then removed first, so a save that fails part way loses it.
    pub fn atomic(mut self, atomic: bool) -> Self {
        self.options.atomic = atomic;
        self
    }

    /// Whether to replace an earlier checkpoint, be it one file or shards. On by default.
    ///
    /// Without it, finding one is an error that wraps [`std::io::ErrorKind::AlreadyExists`]. Of
    /// several such saves that race, in threads or in processes, exactly one succeeds.
    pub fn overwrite(mut self, overwrite: bool) -> Self {
        self.options.overwrite = overwrite;
        self
    }

    /// Splits the tensors into files of at most this many bytes of data, with an index.
    ///
    /// A larger tensor gets a shard of its own, and a model that fits in one is saved as a single
    /// file. A new path with no extension is taken as a folder. `.npz` and `.gguf` cannot be
    /// sharded.
    pub fn max_shard_bytes(mut self, bytes: u64) -> Self {
        self.options.max_shard_bytes = Some(bytes);
        self
    }

    /// Casts the parameters to this float type as they are written.
    ///
    /// Other floats are cast only to a wider type, since a step, a rotary frequency or a
    /// quantisation scale does not bear rounding. Nor is optimizer state narrowed, as far as its
    /// keys reveal it. In a file, or a tree with no [`Param`](crate::Param), the parameters are
    /// those that [`Role::guess`](crate::Role::guess) takes for such.
    ///
    /// A finite value that would overflow is an error, and so is a tensor that would become all
    /// zeros.
    ///
    /// ```
    /// use paramtree::{DType, DeviceResident, Save, StateDict, Tensor};
    ///
    /// let vector = Tensor::<f32>::zeros(vec![8])?;
    /// let keys = ["fc.weight", "norm.weight", "rope.inv_freq"];
    /// let model = StateDict::from_iter(keys.map(|key| (key, vector.clone())));
    /// let folder = tempfile::tempdir()?;
    ///
    /// let save = Save::new(&folder).dtype(DType::BF16).dtype_for("norm.*", DType::F32);
    /// model.save(save.on_kept(|key, dtype| println!("{key} stays {dtype}")))?;
    /// let saved = StateDict::scan(&folder)?;
    /// assert_eq!(keys.map(|key| saved[key].dtype()), [DType::BF16, DType::F32, DType::F32]);
    /// # Ok::<(), paramtree::Error>(())
    /// ```
    pub fn dtype(mut self, dtype: DType) -> Self {
        self.options.dtypes.general = Some(dtype);
        self
    }

    /// Casts the floats whose keys match to this type, whether they are parameters or not.
    ///
    /// It overrides [`dtype`](Self::dtype) and earlier patterns. Patterns are those of a
    /// [`Load`](crate::Load), and one that matches no float tensor is an error.
    pub fn dtype_for(mut self, pattern: impl Into<String>, dtype: DType) -> Self {
        self.options.dtypes.by_pattern.push((Pattern::new(pattern), dtype));
        self
    }

    /// After the save, calls `callback` with the key and the stored dtype of each float tensor
    /// that [`dtype`](Self::dtype) did not narrow. Without one, a warning in the log sums them up.
    pub fn on_kept(mut self, callback: impl FnMut(&str, DType) + Send + 'static) -> Self {
        self.on_kept = Some(KeptCallback(Arc::new(Mutex::new(callback))));
        self
    }

    /// Adds an entry to the checkpoint's metadata.
    pub fn metadata(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.metadata.insert(name.into(), value.into());
        self
    }

    /// In a `.pt` file, puts the keys below `path` into a dict of their own. After `nest("model")`,
    /// Python's `model.load_state_dict(checkpoint["model"])` works.
    pub fn nest(mut self, path: impl Into<String>) -> Self {
        self.options.nested.push(path.into());
        self
    }

    /// Copies the config, the tokenizer and the code of the model in `folder`, which may be a URL, to
    /// lie beside the weights. `config.json` then gives the dtype that was saved.
    ///
    /// They are written after the weights. [`convert`](crate::convert) from a folder to a folder
    /// does this unasked.
    pub fn files_from(mut self, folder: impl AsRef<Path>) -> Self {
        self.options.files_from = Some(GivenPath::new(folder.as_ref()));
        self
    }

    /// Whether an `.npz` file's names have `/` for `.`, as Chainer expects. Off by default, and
    /// ignored by other formats.
    pub fn slash_names(mut self, slashes: bool) -> Self {
        self.options.slash_names = slashes;
        self
    }

    /// Calls `callback` as tensors are written. It cancels the save by returning `Break`, which it
    /// can do up to its last call, or for a bucket until the commit is sent.
    pub fn progress(
        mut self,
        mut callback: impl FnMut(Progress) -> ControlFlow<()> + Send + 'static,
    ) -> Self {
        self.observer = Observer::new(move |progress| watching(|| callback(progress)));
        self
    }

    /// Starts the save and writes `contents`.
    pub(crate) fn write(&self, contents: Contents<'_>, source: &mut dyn TensorBytes) -> Result<()> {
        self.observer.watch(|| self.clone().start().write(contents, source))
    }

    /// Fixes what the path means, and the order among saves to it.
    fn start(self) -> Started {
        Started { destination: resolve(&self.path, &self.options), save: self }
    }

    /// Saves `tree` on another thread, which goes on with `then` if that succeeds.
    pub(super) fn in_background(
        self,
        tree: &(impl DeviceResident + ?Sized),
        then: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<SaveHandle> {
        let snapshot =
            Snapshot::take(tree, Lifetime::OwnedAnywhere).map_err(|error| self.blame(error))?;
        let (path, observer, started) =
            (self.path.to_string(), self.observer.clone(), self.start());
        let save = move || {
            observer
                .watch(|| snapshot.write(|contents, source| started.write(contents, source)))?;
            drop(snapshot);
            then()
        };
        Background::spawn(&path, save).map(SaveHandle::new)
    }

    pub(super) fn annotated<'a>(&'a self, mut contents: Contents<'a>) -> Contents<'a> {
        contents.metadata.extend(self.metadata.iter().map(|(name, text)| (&**name, &**text)));
        contents
    }

    pub(super) fn tell_of(&self, kept: &Kept<'_>) {
        if let Some(KeptCallback(callback)) = &self.on_kept {
            kept.iter().for_each(|&(key, dtype)| lock(callback)(key, dtype));
        } else if let Some((key, dtype)) = kept.first() {
            log::warn!(
                "{}: only parameters are narrowed, so {} of the tensors kept their precision, \
                 such as {} in {dtype}; `Save::dtype_for` chooses otherwise",
                self.path,
                kept.len(),
                Quoted(key),
            );
        }
    }

    pub(crate) fn blame(&self, error: Error) -> Error {
        error.context(format_args!("cannot save {}", self.path))
    }
}

/// A save that later ones to its path wait for.
struct Started {
    save: Save,
    destination: Result<Destination>,
}

impl Started {
    /// Writes `contents`, with the save's metadata over its own.
    pub fn write(self, contents: Contents<'_>, source: &mut dyn TensorBytes) -> Result<()> {
        let Self { save, destination } = self;
        let contents = save.annotated(contents);
        let kept = destination
            .and_then(|to| super::write(to, &save.options, contents, source, &save.observer))
            .map_err(|error| save.blame(error))?;
        watching(|| save.tell_of(&kept));
        Ok(())
    }
}

impl Save {
    /// The patterns of the keys that it may cast.
    pub(super) fn cast_keys(&self) -> impl Iterator<Item = &str> {
        let Dtypes { general, by_pattern } = &self.options.dtypes;
        general.map(|_| "*").into_iter().chain(by_pattern.iter().map(|(it, _)| it.as_str()))
    }
}

impl<P: AsRef<Path>> From<P> for Save {
    fn from(path: P) -> Self {
        Self::new(path)
    }
}

pub(crate) fn save(tree: &(impl DeviceResident + ?Sized), save: Save) -> Result<()> {
    // The snapshot comes first: it may wait for a thread that is itself about to save here.
    let snapshot = Snapshot::take(tree, Lifetime::Borrow).map_err(|error| save.blame(error))?;
    snapshot.write(|contents, source| save.write(contents, source))
}

pub(crate) fn save_to(
    tree: &(impl DeviceResident + ?Sized),
    mut out: impl Write,
    save: Save,
) -> Result<()> {
    let Save { path, options, observer, .. } = &save;
    if options.max_shard_bytes.is_some() || options.files_from.is_some() {
        bail!(
            InvalidInput,
            "a writer takes one file, so it can have no shards and no files beside it"
        );
    }
    let form = (format_of(path.to_string().as_ref())?, DeclaredTies::All);
    Snapshot::take(tree, Lifetime::Borrow)?.write(|contents, source| {
        let put = |_: &[Stored<'_>], files: Files<'_>| {
            let mut out = BufWriter::new(&mut out);
            (files.write)(0, &mut out)?;
            Ok(out.flush()?)
        };
        super::encode(form, options, save.annotated(contents), source, observer, put)
            .map(|kept| save.tell_of(&kept))
    })
}

pub(crate) fn save_in_background(
    tree: &(impl DeviceResident + ?Sized),
    save: Save,
) -> Result<SaveHandle> {
    save.in_background(tree, || Ok(()))
}
