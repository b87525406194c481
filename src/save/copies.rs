//! Storing a tie as one copy for each of its keys.
//!
//! transformers ignores the aliases in a safetensors file, and restores only the ties that its
//! `config.json` asks for. Where that says `"tie_word_embeddings": false`, it would leave an alias
//! at random values.

use crate::catalog::{Contents, Stored, TensorBytes};
use crate::engine::Piece;
use crate::error::Result;

/// A source that gives each key a tensor of its own.
pub(super) struct Copies<'a> {
    inner: &'a mut dyn TensorBytes,
    /// The tensor of `inner` for each of ours.
    originals: Vec<usize>,
}

impl<'a> Copies<'a> {
    /// Turns each alias in `contents` into a tensor.
    pub fn new(contents: &mut Contents<'_>, inner: &'a mut dyn TensorBytes) -> Self {
        let keys = contents.tensors.iter().enumerate().flat_map(|(n, tensor)| {
            tensor.keys().map(move |key| (n, Stored { key, aliases: Vec::new(), ..*tensor }))
        });
        let originals;
        (originals, contents.tensors) = keys.unzip();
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
