//! Casting floats on their way to the file.

use crate::catalog::{Contents, TensorBytes};
use crate::dtype::{DType, byte_len, cast_part};
use crate::engine::Piece;
use crate::error::{Result, bail};
use crate::memory::grow_to;

/// A source whose floats come out in another dtype.
pub(super) struct Cast<'a> {
    inner: &'a mut dyn TensorBytes,
    /// By tensor. It is empty if no cast was asked for.
    changes: Vec<Change<'a>>,
    scratch: Vec<u8>,
}

#[derive(Clone, Copy)]
struct Change<'a> {
    key: &'a str,
    from: DType,
    to: DType,
    /// The tensor's bytes in the file.
    len: usize,
    /// Whether a value so far was other than zero: before the cast, and after it.
    had_nonzero: bool,
    has_nonzero: bool,
}

impl Change<'_> {
    /// Casts the part of the tensor that starts at `offset` in the file.
    fn apply(&mut self, before: &[u8], after: &mut [u8], offset: usize) -> Result<()> {
        let Self { from, to, .. } = *self;
        let skipped = if from == to { 0 } else { offset / to.size() % from.block_len() };
        cast_part(from, before, skipped, to, after)?;
        if from == to || from.is_quantized() || self.has_nonzero {
            return Ok(());
        }
        self.has_nonzero = any_nonzero(to, after);
        self.had_nonzero = self.had_nonzero || any_nonzero(from, before);
        if offset + after.len() == self.len && self.had_nonzero && !self.has_nonzero {
            bail!(Mismatch, "all of its {from} values are so small that they are zero in {to}");
        }
        Ok(())
    }
}

/// Whether any of these floats has a bit set other than its sign.
fn any_nonzero(dtype: DType, bytes: &[u8]) -> bool {
    let is_last_byte = |n: usize| (n + 1).is_multiple_of(dtype.size());
    let signs = u64::from_le_bytes(std::array::from_fn(|n| u8::from(is_last_byte(n)) << 7));
    // Blocks without a branch inside, so that a tensor of zeros is passed at the speed of memory.
    bytes.chunks(512).any(|block| {
        let (words, rest) = block.as_chunks::<8>();
        let mut last = [0; 8];
        last[..rest.len()].copy_from_slice(rest);
        let bits = words.iter().fold(0, |bits, word| bits | u64::from_le_bytes(*word));
        (bits | u64::from_le_bytes(last)) & !signs != 0
    })
}

impl<'a> Cast<'a> {
    /// Gives each tensor in `contents` its entry of `dtypes`, which may be empty.
    pub fn new<'keys: 'a>(
        contents: &mut Contents<'keys>,
        dtypes: Vec<DType>,
        inner: &'a mut dyn TensorBytes,
    ) -> Self {
        let changes = contents.tensors.iter_mut().zip(dtypes).map(|(tensor, to)| {
            let from = std::mem::replace(&mut tensor.dtype, to);
            // A size that overflows is refused by `Contents::check`.
            let len = byte_len(to, tensor.shape).unwrap_or(0);
            Change { key: tensor.key, from, to, len, had_nonzero: false, has_nonzero: false }
        });
        Self { inner, changes: changes.collect(), scratch: Vec::new() }
    }

    fn keeps(&self, tensor: usize) -> bool {
        self.changes.get(tensor).is_none_or(|change| change.from == change.to)
    }

    /// What `pieces` need that is not on the host, and comes over in one batch.
    fn absent(&self, pieces: &[Piece]) -> Vec<Piece> {
        let mut absent = Vec::new();
        for piece in pieces.iter().filter(|piece| self.inner.host(piece.item).is_none()) {
            absent.push(self.uncast(piece, Piece::end_of(&absent)));
        }
        absent
    }

    /// The blocks of the same elements before their cast, to go at `at`.
    fn uncast(&self, piece: &Piece, at: usize) -> Piece {
        let Change { from, to, .. } = self.changes[piece.item];
        let elements = |bytes| to.block().elements_in(bytes);
        let (bytes, _) =
            from.block().covering(elements(piece.offset)..elements(piece.offset + piece.len));
        Piece { item: piece.item, offset: bytes.start, at, len: bytes.len() }
    }
}

impl TensorBytes for Cast<'_> {
    fn host(&self, tensor: usize) -> Option<&[u8]> {
        self.inner.host(tensor).filter(|_| self.keeps(tensor))
    }

    fn announce(&mut self, pieces: &[Piece]) {
        if pieces.iter().all(|piece| self.keeps(piece.item)) {
            self.inner.announce(pieces);
        } else if let absent @ [_, ..] = &self.absent(pieces)[..] {
            self.inner.announce(absent);
        }
    }

    fn read(&mut self, pieces: &[Piece], out: &mut Vec<u8>) -> Result<()> {
        if pieces.iter().all(|piece| self.keeps(piece.item)) {
            return self.inner.read(pieces, out);
        }
        let absent = self.absent(pieces);
        if !absent.is_empty() {
            self.inner.read(&absent, &mut self.scratch)?;
        }

        let out = grow_to(out, Piece::end_of(pieces))?;
        let mut fetched = &self.scratch[..];
        for piece in pieces {
            let Piece { item, offset, len, .. } = self.uncast(piece, 0);
            let before;
            match self.inner.host(item) {
                Some(bytes) => before = &bytes[offset..][..len],
                None => (before, fetched) = fetched.split_at(len),
            }
            let (change, after) = (&mut self.changes[item], &mut out[piece.at..][..piece.len]);
            change.apply(before, after, piece.offset).map_err(|error| error.at(change.key))?;
        }
        Ok(())
    }
}
