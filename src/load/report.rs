//! What a load did.

use std::fmt;

use crate::catalog::Skipped;
use crate::dtype::DType;
use crate::error::Bytes;

/// What a load did. It prints as one line.
///
/// ```
/// use paramtree::half::bf16;
/// use paramtree::{DType, DeviceResident, Tensor};
///
/// let stored = vec![Tensor::<f32>::zeros(vec![4])?].state_dict()?;
/// let mut model = vec![Tensor::<bf16>::default()];
/// let report = model.load(stored)?;
/// assert_eq!(report.casts().next(), Some(("0", DType::F32, DType::BF16)));
/// assert_eq!(report.to_string(), "loaded 1 key (8 B), 1 cast");
/// # Ok::<(), paramtree::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct LoadReport {
    pub(super) loaded: Vec<String>,
    pub(super) casts: Vec<(usize, DType, DType)>,
    /// Places in `loaded`.
    pub(super) unmapped: Vec<usize>,
    pub(super) missing: Vec<String>,
    pub(super) unused: Vec<String>,
    pub(super) ignored: Vec<String>,
    pub(super) offloaded: Vec<String>,
    pub(super) skipped: Vec<Skipped>,
    pub(super) bytes: u64,
}

impl LoadReport {
    /// The paths of the leaves and `persistent` fields that were filled. A tie is listed once.
    pub fn loaded(&self) -> &[String] {
        &self.loaded
    }

    /// Each leaf that was cast: its path, the stored dtype and its own.
    pub fn casts(&self) -> impl ExactSizeIterator<Item = (&str, DType, DType)> {
        self.casts.iter().map(|&(n, from, to)| (&*self.loaded[n], from, to))
    }

    /// The paths of the leaves that a [mapped](crate::Load::mapped) load had to read.
    pub fn unmapped(&self) -> impl ExactSizeIterator<Item = &str> {
        self.unmapped.iter().map(|&n| &*self.loaded[n])
    }

    /// The paths that the checkpoint lacked, where that was allowed. They are unchanged.
    pub fn missing(&self) -> &[String] {
        &self.missing
    }

    /// The keys that the model had no use for: where that was allowed, and the plain values of a
    /// PyTorch or NumPy file.
    pub fn unused(&self) -> &[String] {
        &self.unused
    }

    /// The keys that were ignored.
    pub fn ignored(&self) -> &[String] {
        &self.ignored
    }

    /// The paths of leaves placed on `disk`. They were checked against the checkpoint and stay lazy.
    pub fn offloaded(&self) -> &[String] {
        &self.offloaded
    }

    /// The stored key and the Python type of each object that the checkpoint's reader passed over.
    pub fn skipped(&self) -> impl ExactSizeIterator<Item = (&str, &str)> {
        self.skipped.iter().map(|skipped| (&*skipped.key, &*skipped.kind))
    }

    /// The size of the loaded tensors, in the leaves' dtypes.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }
}

impl fmt::Display for LoadReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plural = if self.loaded.len() == 1 { "" } else { "s" };
        write!(f, "loaded {} key{plural} ({})", self.loaded.len(), Bytes(self.bytes))?;
        let counts = [
            (self.casts.len(), "cast"),
            (self.unmapped.len(), "not mapped"),
            (self.missing.len(), "missing"),
            (self.unused.len(), "unused"),
            (self.ignored.len(), "ignored"),
            (self.offloaded.len(), "left on disk"),
            (self.skipped.len(), "passed over"),
        ];
        counts.iter().filter(|(count, _)| *count > 0).try_for_each(|(n, w)| write!(f, ", {n} {w}"))
    }
}
