//! Casting floats on their way to the file.

use super::{Contents, Source, Span};
use crate::checkpoint::read::room;
use crate::error::{Result, bail};
use crate::tensor::{DType, byte_len, cast};

/// A source whose floats come out in another dtype.
pub(super) struct Cast<'a> {
    inner: &'a mut dyn Source,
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
        cast(from, before, to, after)?;
        if from == to || self.has_nonzero {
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
        inner: &'a mut dyn Source,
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

    /// The same elements, before their cast.
    fn uncast(&self, span: &Span) -> Span {
        let Change { from, to, .. } = self.changes[span.tensor];
        let scale = |bytes: usize| bytes / to.size() * from.size();
        Span { tensor: span.tensor, offset: scale(span.offset), len: scale(span.len) }
    }
}

impl Source for Cast<'_> {
    fn host(&self, tensor: usize) -> Option<&[u8]> {
        self.inner.host(tensor).filter(|_| self.keeps(tensor))
    }

    fn read(&mut self, spans: &[Span], mut out: &mut [u8]) -> Result<()> {
        if spans.iter().all(|span| self.keeps(span.tensor)) {
            return self.inner.read(spans, out);
        }
        // What is not on the host comes over in one batch.
        let absent = spans.iter().filter(|span| self.inner.host(span.tensor).is_none());
        let absent: Vec<_> = absent.map(|span| self.uncast(span)).collect();
        if !absent.is_empty() {
            let len = absent.iter().map(|span| span.len).sum();
            self.inner.read(&absent, room(&mut self.scratch, len)?)?;
        }

        let mut fetched = &self.scratch[..];
        for span in spans {
            let Span { tensor, offset, len } = self.uncast(span);
            let (before, after);
            match self.inner.host(tensor) {
                Some(bytes) => before = &bytes[offset..][..len],
                None => (before, fetched) = fetched.split_at(len),
            }
            (after, out) = out.split_at_mut(span.len);
            let change = &mut self.changes[tensor];
            change.apply(before, after, span.offset).map_err(|error| error.at(change.key))?;
        }
        Ok(())
    }
}
