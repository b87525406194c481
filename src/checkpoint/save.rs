//! Saving a tree: the options, and saves in the background.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};

use super::snapshot::Snapshot;
use super::write::{self, Contents, Options, Source};
use crate::error::{Error, Result};
use crate::memory::{Observer, Progress};
use crate::tensor::DType;
use crate::tree::DeviceResident;

/// Where and how to save. A path alone converts into one with the defaults.
///
/// The extension chooses the format: PyTorch's for `.pt`, `.pth`, `.bin`, `.ckpt` and `.tar`,
/// NumPy's for `.npz`, and otherwise safetensors. A folder means its `model.safetensors`.
///
/// A save that fails, is cancelled or is killed leaves one whole checkpoint. After an error that is
/// the earlier one, unless the message says that the new one is in place. The new file keeps the
/// earlier one's mode. A symbolic link is replaced, and what it points to is left alone.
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
    path: PathBuf,
    options: Options,
    metadata: BTreeMap<String, String>,
    observer: Observer,
}

impl Save {
    /// Saves to a file, a shard index or a folder.
    ///
    /// A path that ends in a separator is a folder, and is created. A file's folder must exist.
    pub fn new(path: impl AsRef<Path>) -> Self {
        Self {
            path: path.as_ref().into(),
            options: Options::default(),
            metadata: BTreeMap::new(),
            observer: Observer::default(),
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
    /// Without it, finding one is an error that wraps [`std::io::ErrorKind::AlreadyExists`]. The
    /// save looks once, as it starts, so this is no lock against other processes.
    pub fn overwrite(mut self, overwrite: bool) -> Self {
        self.options.overwrite = overwrite;
        self
    }

    /// Splits the tensors into files of at most this many bytes of data, with an index.
    ///
    /// A larger tensor gets a shard of its own, and a model that fits in one is saved as a single
    /// file. A new path with no extension is taken as a folder. `.npz` cannot be sharded.
    pub fn max_shard_bytes(mut self, bytes: u64) -> Self {
        self.options.max_shard_bytes = Some(bytes);
        self
    }

    /// Casts float tensors to this float type as they are written, and leaves others as they are.
    ///
    /// A finite value that would overflow is an error.
    pub fn dtype(mut self, dtype: DType) -> Self {
        self.options.dtype = Some(dtype);
        self
    }

    /// Adds an entry to the checkpoint's metadata.
    pub fn metadata(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.metadata.insert(name.into(), value.into());
        self
    }

    /// Whether an `.npz` file's names have `/` for `.`, as Chainer expects. Off by default, and
    /// ignored by other formats.
    pub fn slash_names(mut self, slashes: bool) -> Self {
        self.options.slash_names = slashes;
        self
    }

    /// Calls `callback` as tensors are written. It cancels the save by returning `Break`, which it
    /// can do up to its last call.
    pub fn progress(
        mut self,
        callback: impl FnMut(Progress) -> ControlFlow<()> + Send + 'static,
    ) -> Self {
        self.observer = Observer::new(callback);
        self
    }

    /// Writes `contents`, with this save's metadata over its own.
    pub(crate) fn write(&self, contents: Contents<'_>, source: &mut dyn Source) -> Result<()> {
        // The new binding shortens the lifetime, so that it can borrow from `self`.
        let mut contents: Contents<'_> = contents;
        contents.metadata.extend(self.metadata.iter().map(|(name, text)| (&**name, &**text)));
        write::write(&self.path, self.options, contents, source, &self.observer)
            .map_err(|e| self.blame(e))
    }

    fn blame(&self, error: Error) -> Error {
        error.context(format_args!("cannot save {}", self.path.display()))
    }
}

impl<P: AsRef<Path>> From<P> for Save {
    fn from(path: P) -> Self {
        Self::new(path)
    }
}

/// A save that runs on a thread of its own, from [`DeviceResident::save_in_background`].
///
/// Dropping it waits too, but can only log a failure.
///
/// ```
/// use paramtree::ndarray::Array1;
/// use paramtree::{DeviceResident, Tensor};
///
/// let mut layers = vec![Tensor::from(Array1::<f32>::ones(500))];
/// let folder = tempfile::tempdir()?;
///
/// let saving = layers.save_in_background(&folder)?;
/// layers[0].view_mut()?.fill(2.0); // the file still gets ones
/// saving.wait()?;
/// # Ok::<(), paramtree::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "dropping it waits for the save, and hides its error"]
pub struct SaveHandle(Option<JoinHandle<Result<()>>>);

impl SaveHandle {
    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_finished(&self) -> bool {
        self.0.as_ref().is_none_or(JoinHandle::is_finished)
    }

    /// Waits for the save, and gives its result. A panic in its progress callback goes on here.
    pub fn wait(mut self) -> Result<()> {
        let Some(thread) = self.0.take() else { return Ok(()) };
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

impl Drop for SaveHandle {
    fn drop(&mut self) {
        if let Some(Ok(Err(error))) = self.0.take().map(JoinHandle::join) {
            log::error!("{error}");
        }
    }
}

pub(crate) fn save(tree: &(impl DeviceResident + ?Sized), save: Save) -> Result<()> {
    Snapshot::take(tree).map_err(|error| save.blame(error))?.write(&save)
}

pub(crate) fn save_in_background(
    tree: &(impl DeviceResident + ?Sized),
    mut save: Save,
) -> Result<SaveHandle> {
    let snapshot = Snapshot::take(tree).map_err(|error| save.blame(error))?;
    // The caller is free to change the working folder before the thread starts.
    save.path = std::path::absolute(&save.path).map_err(|error| save.blame(error.into()))?;
    let thread = thread::Builder::new().name("paramtree-save".into());
    Ok(SaveHandle(Some(thread.spawn(move || snapshot.write(&save))?)))
}
