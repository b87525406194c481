//! Every limit on what a file may ask for. Each lies well above what real checkpoints need, and
//! passing one is a quick [`Limit`](crate::ErrorKind::Limit) error. `docs/reference/limits.md` lists them.

/// Axes of one tensor. NumPy and PyTorch stop here too.
pub(crate) const RANK: usize = 64;

/// Bytes of a safetensors header, a shard index or a deflated pickle. The first is the format's own
/// limit.
pub(crate) const HEADER_BYTES: u64 = 100_000_000;

/// Bytes of an `.npy` header. NumPy stops at 10,000 unless it is told otherwise.
pub(crate) const NPY_HEADER_BYTES: u64 = 1 << 20;

/// Tensors in one checkpoint.
pub(crate) const TENSORS: usize = 2_000_000;

/// Parts between the dots of one key. A placement looks up each of a key's prefixes, so its work
/// is this many times the keys' length at most.
pub(crate) const KEY_PARTS: usize = 256;

/// Levels of containers inside one another, in a pickle, a Flax file or a persistent value. Also of
/// HDF5's groups and ONNX's subgraphs.
pub(crate) const NESTING: usize = 100;

/// Levels of a B-tree in an HDF5 file. With two children to a node, this many would fill any disk.
pub(crate) const BTREE_LEVELS: usize = 64;

/// Chunks of one Flax array. Flax cuts at 1 GiB, and each part of a read looks at every chunk.
pub(crate) const FLAX_CHUNKS: usize = 4096;

/// The best that deflate can do. A zip member or an HDF5 chunk that claims more is damaged.
pub(crate) const DEFLATE_RATIO: u64 = 1032;

/// Bytes of a pickle that is not compressed.
pub(crate) const PICKLE_BYTES: u64 = 1 << 30;

/// Bytes that a file's pickles may unfold to, when each reference to a shared object is written
/// out. It grows with their stored length, and not with that of the tensors beside them.
pub(crate) const UNFOLDING: Scaled = Scaled { base: 512 << 20, per_byte: 128 };

/// Bytes that opening a checkpoint may build: inflated headers, a pickle's objects, keys and plain
/// values. Each file counts up to [`HEADER_BYTES`].
pub(crate) const OPENING: Scaled = Scaled { base: 128 << 20, per_byte: 128 };

/// Bytes of the tensors of one read, which compression and views that repeat elements make larger
/// than the files.
pub(crate) const EXPANSION: Scaled = Scaled { base: 4 << 30, per_byte: 64 };

/// Bytes of all the tensors that a checkpoint describes, so that no sum of their sizes overflows.
pub(crate) const DESCRIBED_BYTES: u64 = 1 << 60;

/// The end of the message for each limit that the user can raise.
pub(crate) const HOW_TO_RAISE: &str = "if you trust the file, raise the limit with \
    `Checkpoint::options().limit(..)`, or the command's `--limit`";

/// A limit that grows with the length of a checkpoint's files. Shards share one `base`.
#[derive(Clone, Copy)]
pub(crate) struct Scaled {
    base: u64,
    per_byte: u64,
}

impl Scaled {
    /// The limit for files of `len` bytes in all.
    pub fn at(self, len: u64) -> u64 {
        len.saturating_mul(self.per_byte).saturating_add(self.base)
    }
}
