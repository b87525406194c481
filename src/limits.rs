//! Every limit on what a file may ask for. Each lies well above what real checkpoints need, and
//! passing one is a quick [`Limit`](crate::ErrorKind::Limit) error. `docs/limits.md` lists them.

/// Axes of one tensor. NumPy and PyTorch stop here too.
pub(crate) const RANK: usize = 64;

/// Bytes of a safetensors header, a shard index or a pickle. The first is the format's own limit.
pub(crate) const HEADER_BYTES: u64 = 100_000_000;

/// Bytes of an `.npy` header. NumPy stops at 10,000 unless it is told otherwise.
pub(crate) const NPY_HEADER_BYTES: u64 = 1 << 20;

/// Tensors in one checkpoint.
pub(crate) const TENSORS: usize = 2_000_000;

/// Parts between the dots of one key. A placement looks up each of a key's prefixes, so its work
/// is this many times the keys' length at most.
pub(crate) const KEY_PARTS: usize = 256;

/// Levels of containers inside one another, in a pickle or a persistent value.
pub(crate) const NESTING: usize = 100;

/// Opcodes in the pickles of one file. A tensor takes about 30.
pub(crate) const PICKLE_STEPS: usize = 1 << 24;

/// Lists, dicts and other objects in the pickles of one file. A tensor takes 3.
pub(crate) const PICKLE_OBJECTS: usize = 1 << 21;

/// Bytes that a pickle may unfold to, when each reference to a shared object is written out.
pub(crate) const PICKLE_UNFOLDED: u64 = 512 << 20;

/// Bytes that opening a checkpoint may build: inflated headers, a pickle's objects, keys and plain
/// values. Each file counts up to [`HEADER_BYTES`].
pub(crate) const OPENING: Scaled = Scaled { base: 128 << 20, per_byte: 128 };

/// Bytes of all tensors, which compression and views that repeat elements make larger than the
/// files. A tensor that is not in C order counts twice, because it is held twice while it is read.
pub(crate) const EXPANSION: Scaled = Scaled { base: 1 << 30, per_byte: 64 };

/// Bytes inflated to read every tensor. Each view of a storage inflates it from its start.
pub(crate) const INFLATING: Scaled = Scaled { base: 1 << 30, per_byte: 256 };

/// Bytes from the first to the last element of every tensor that is not in C order.
pub(crate) const GATHERING: Scaled = Scaled { base: 4 << 30, per_byte: 4096 };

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
