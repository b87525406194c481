//! What is to be written, in terms that fit both a tree and another checkpoint.

use std::collections::BTreeMap;
use std::path::Path;

use super::repeated_key;
use crate::dtype::{DType, byte_len};
use crate::engine::Piece;
use crate::error::{Quoted, Result, bail, err};
use crate::limits;
use crate::path::{below, prefixes};
use crate::store::StorePath;
use crate::tensor::Role;
use crate::value::{Container, Nesting, Plain};

/// Everything in a checkpoint but its tensors' bytes, which a [`TensorBytes`] supplies.
#[derive(Debug, Default)]
pub(crate) struct Contents<'a> {
    pub tensors: Vec<Stored<'a>>,
    pub values: Vec<(&'a str, &'a Plain)>,
    pub settings: Vec<(&'a str, &'a Plain)>,
    /// The user's metadata.
    pub metadata: BTreeMap<&'a str, &'a str>,
    pub nesting: Nesting,
    pub original: Option<Original>,
}

/// The checkpoint that is being copied.
#[derive(Debug)]
pub(crate) struct Original {
    pub folder: StorePath,
    /// The user named the folder, and not a file in it.
    pub is_named: bool,
    /// Its quantised weights are replaced by their real values.
    pub is_expanded: bool,
}

/// One distinct tensor.
#[derive(Clone, Debug)]
pub(crate) struct Stored<'a> {
    pub key: &'a str,
    /// The other keys of a tie.
    pub aliases: Vec<&'a str>,
    pub dtype: DType,
    pub shape: &'a [usize],
    /// `None` for a tensor of a file, and for a bare `Tensor`: some programs keep weights in those.
    pub role: Option<Role>,
}

/// Where the tensors' bytes come from.
pub(crate) trait TensorBytes {
    /// All of a tensor's bytes, if they lie in host memory and can be written without a copy.
    fn host(&self, _tensor: usize) -> Option<&[u8]> {
        None
    }

    /// Whether reads would fail once files were removed from `folder`.
    fn needs_files_in(&self, _folder: &Path) -> bool {
        false
    }

    /// Says what a later [`read`](Self::read) will ask for. Each is announced, in their order.
    fn announce(&mut self, _pieces: &[Piece]) {}

    /// Fills the start of `out`, some MiB at most, with `pieces` back to back. Each is of the tensor at that
    /// place in [`Contents::tensors`], in C order, and holds at least one element and no part of one.
    ///
    /// Tensors come in any order, but each front to back and to its end before the next begins.
    /// A format that has no ties asks for a tensor once for each of its keys.
    fn read(&mut self, pieces: &[Piece], out: &mut Vec<u8>) -> Result<()>;
}

impl Contents<'_> {
    /// Puts the keys below `path` into a dict of their own.
    pub(crate) fn nest(&mut self, path: &str) -> Result<()> {
        let mut keys =
            self.tensors.iter().flat_map(Stored::keys).chain(self.values.iter().map(|it| it.0));
        if !keys.any(|key| below(key, path).is_some_and(|rest| !rest.is_empty())) {
            bail!(Mismatch, "no key lies below {}, which is to be nested", Quoted(path));
        }
        for outer in prefixes(path) {
            self.nesting.containers.entry(outer.into()).or_insert(Container::Dict);
        }
        Ok(())
    }

    /// Refuses what could be written but not read back.
    pub(crate) fn check(&self) -> Result<()> {
        let keys: usize = self.tensors.iter().map(|tensor| 1 + tensor.aliases.len()).sum();
        if keys > limits::TENSORS {
            bail!(Limit, "there are {keys} tensors, and the limit is {}", limits::TENSORS);
        }
        let mut total = 0_u64;
        for tensor in &self.tensors {
            let len = byte_len(tensor.dtype, tensor.shape).map_err(|e| e.at(tensor.key))?;
            total = (len as u64)
                .checked_mul(1 + tensor.aliases.len() as u64)
                .and_then(|copies| total.checked_add(copies))
                .filter(|&total| i64::try_from(total).is_ok())
                .ok_or_else(|| err!(Limit, "the tensors are too large for any file"))?;
        }
        let values = self.values.iter().map(|&(key, _)| key);
        let all = self.tensors.iter().flat_map(Stored::keys).chain(values);
        match repeated_key(all, keys + self.values.len())? {
            Some(key) => bail!(InvalidInput, "the key {} is used twice", Quoted(key)),
            None => Ok(()),
        }
    }
}

impl<'a> Stored<'a> {
    /// Groups keys by their `count` tensors, which are numbered in the order of their first keys.
    pub(crate) fn list(
        count: usize,
        keys: impl Iterator<Item = (&'a str, usize)>,
        describe: impl Fn(usize) -> (DType, &'a [usize], Option<Role>),
    ) -> Vec<Self> {
        let mut tensors = Vec::<Self>::with_capacity(count);
        for (key, tensor) in keys {
            let (dtype, shape, role) = describe(tensor);
            match tensors.get_mut(tensor) {
                Some(known) => known.aliases.push(key),
                None => tensors.push(Self { key, aliases: Vec::new(), dtype, shape, role }),
            }
        }
        tensors
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &'a str> {
        std::iter::once(self.key).chain(self.aliases.iter().copied())
    }

    /// [`Contents::check`] has ruled out overflow.
    pub(crate) fn byte_len(&self) -> usize {
        self.dtype.block().bytes_of(self.shape.iter().product())
    }
}
