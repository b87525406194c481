//! Casting floats on their way to the file.

use super::{Contents, Source, Span};
use crate::checkpoint::read::room;
use crate::error::{Result, bail};
use crate::tensor::{DType, cast};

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
}

impl<'a> Cast<'a> {
    /// Gives the floats in `contents` their new dtype.
    pub fn new<'keys: 'a>(
        contents: &mut Contents<'keys>,
        dtype: Option<DType>,
        inner: &'a mut dyn Source,
    ) -> Result<Self> {
        let mut changes = Vec::new();
        if let Some(dtype) = dtype {
            if !dtype.is_float() {
                bail!(InvalidInput, "only floats are cast, and {dtype} is not a float type");
            }
            for tensor in &mut contents.tensors {
                let from = tensor.dtype;
                tensor.dtype = if from.is_float() { dtype } else { from };
                changes.push(Change { key: tensor.key, from, to: tensor.dtype });
            }
        }
        Ok(Self { inner, changes, scratch: Vec::new() })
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
            let Change { key, from, to } = self.changes[tensor];
            cast(from, before, to, after).map_err(|error| error.at(key))?;
        }
        Ok(())
    }
}
