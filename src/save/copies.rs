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
}

impl TensorBytes for Copies<'_> {
    fn host(&self, tensor: usize) -> Option<&[u8]> {
        self.inner.host(self.originals[tensor])
    }

    fn read(&mut self, pieces: &[Piece], out: &mut [u8]) -> Result<()> {
        let pieces = pieces.iter().map(|&it| Piece { item: self.originals[it.item], ..it });
        self.inner.read(&pieces.collect::<Vec<_>>(), out)
    }
}
