//! Options for opening a checkpoint.

use std::path::Path;

use super::Checkpoint;
use crate::error::Result;
use crate::format::{self, Choices};
use crate::store::{GivenPath, Input, ReadAt};

/// Options for opening a [`Checkpoint`]. [`Checkpoint::options`] starts them.
///
/// ```no_run
/// let checkpoint = paramtree::Checkpoint::options().variant("fp16").limit(20 << 30).open("model/")?;
/// # Ok::<(), paramtree::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct OpenOptions(Choices);

impl OpenOptions {
    /// Takes a [variant](crate::Load::variant) of a folder's weights, such as `"fp16"`.
    pub fn variant(mut self, variant: impl Into<String>) -> Self {
        self.0.variant = Some(variant.into());
        self
    }

    /// Trusts the files to expand to as many as `bytes`.
    ///
    /// That becomes the [`limit`](Checkpoint::limit) of each read. It also raises the limits on the
    /// memory that opening takes, where they are lower.
    pub fn limit(mut self, bytes: u64) -> Self {
        self.0.limit = Some(bytes);
        self
    }

    /// Says how many ranks wrote a folder of PyTorch's safetensors parts, which does not record that.
    /// Other checkpoints have no use for it.
    pub fn ranks(mut self, count: usize) -> Self {
        self.0.ranks = Some(count);
        self
    }

    /// As [`Checkpoint::open`].
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Checkpoint> {
        format::open(&GivenPath::new(path.as_ref()), &self.0).map(Checkpoint::new)
    }

    /// As [`Checkpoint::from_bytes`].
    pub fn open_bytes(
        &self,
        bytes: impl AsRef<[u8]> + Send + Sync + 'static,
    ) -> Result<Checkpoint> {
        format::open_input(Input::from_bytes(bytes), &self.0).map(Checkpoint::new)
    }

    /// As [`Checkpoint::from_reader`].
    pub fn open_reader(&self, name: &str, reader: impl ReadAt + 'static) -> Result<Checkpoint> {
        format::open_input(Input::from_reader(name, reader)?, &self.0).map(Checkpoint::new)
    }
}
