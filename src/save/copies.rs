//! Storing a tie as one copy for each of its keys.
//!
//! transformers ignores the aliases in a safetensors file, and restores only the ties that its
//! `config.json` declares. It would leave any other alias at random values.

use crate::catalog::{Contents, Stored, TensorBytes};
use crate::engine::Piece;
use crate::error::Result;
use crate::format::DeclaredTies;

/// A source that gives each key a tensor of its own.
pub(super) struct Copies<'a> {
    inner: &'a mut dyn TensorBytes,
    /// The tensor of `inner` for each of ours.
    originals: Vec<usize>,
}

impl<'a> Copies<'a> {
    /// Turns each alias in `contents` into a tensor, unless its tie is `declared`.
    pub fn new(
        contents: &mut Contents<'_>,
        declared: DeclaredTies,
        inner: &'a mut dyn TensorBytes,
    ) -> Self {
        let keys = contents.tensors.iter().enumerate().flat_map(|(n, tensor)| {
            let copies = tensor.keys().map(|key| Stored { key, aliases: Vec::new(), ..*tensor });
            let stored =
                if declared.include(tensor) { vec![tensor.clone()] } else { copies.collect() };
            stored.into_iter().map(move |stored| (n, stored))
        });
        let originals;
        (originals, contents.tensors) = keys.unzip();
        Self { inner, originals }
    }

    /// Keeps only the tensors of `contents` that have these numbers.
    #[cfg(feature = "mpi")]
    pub fn of_some(
        contents: &mut Contents<'_>,
        originals: Vec<usize>,
        inner: &'a mut dyn TensorBytes,
    ) -> Self {
        contents.tensors = originals.iter().map(|&n| contents.tensors[n].clone()).collect();
        Self { inner, originals }
    }

    fn of_originals(&self, pieces: &[Piece]) -> Vec<Piece> {
        pieces.iter().map(|&it| Piece { item: self.originals[it.item], ..it }).collect()
    }
}

impl TensorBytes for Copies<'_> {
    fn host(&self, tensor: usize) -> Option<&[u8]> {
        self.inner.host(self.originals[tensor])
    }

    fn announce(&mut self, pieces: &[Piece]) {
        self.inner.announce(&self.of_originals(pieces));
    }

    fn read(&mut self, pieces: &[Piece], out: &mut Vec<u8>) -> Result<()> {
        self.inner.read(&self.of_originals(pieces), out)
    }
}
