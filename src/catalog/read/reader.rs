//! Any range of one tensor's bytes, in the dtype that is wanted.

use std::sync::Arc;

use super::blob::{self, BlobReader};
use super::checksum::Checksums;
use super::computed::ComputedReader;
use super::strided::{Direct, Strided};
use super::{BLOCK, Job, Recipe, check_filled, expansion};
use crate::catalog::{Catalog, View};
use crate::dtype::{DType, cast_part};
use crate::error::Result;
use crate::memory::grow_to;
use crate::store::Input;

/// What the readers of one load share: the catalog, and the checksums of what they have read.
#[derive(Clone)]
pub(crate) struct Session<'a> {
    pub catalog: &'a Catalog,
    checksums: Arc<Checksums>,
    /// Views are read in pieces and in any order, so a view's last piece says nothing of the rest.
    is_batched: bool,
}

impl<'a> Session<'a> {
    /// A session that reads each of `jobs` from front to back. Fails if they pass the limit.
    pub fn new(catalog: &'a Catalog, jobs: &[Job<'_>]) -> Result<Self> {
        check_filled(catalog, jobs)?;
        expansion::check(catalog, jobs)?;
        Ok(Self { catalog, checksums: Arc::default(), is_batched: false })
    }

    /// One that reads in any order, and ends with [`verify_partly_read`](Self::verify_partly_read).
    pub(super) fn batched(catalog: &'a Catalog, jobs: &[Job<'_>]) -> Result<Self> {
        Ok(Self { is_batched: true, ..Self::new(catalog, jobs)? })
    }

    /// Verifies the stored blobs of which `jobs` have read only a part.
    pub(super) fn verify_partly_read(&self, jobs: &[Job<'_>]) -> Result<()> {
        if self.checksums.is_empty() {
            return Ok(());
        }
        jobs.iter().try_for_each(|job| {
            let verify = |view: &View| self.checksums.verify_rest(self.catalog, view.blob);
            job.recipe.views().try_for_each(verify).map_err(|error| error.at(job.key))
        })
    }

    /// Takes note that the last bytes of a view of a stored blob have been read.
    pub(super) fn end_view(&self, blob: usize) -> Result<()> {
        if self.is_batched { Ok(()) } else { self.checksums.verify_rest(self.catalog, blob) }
    }

    /// Whether a reader of `recipe` builds up state, so that one reader should read all of it from
    /// front to back. Otherwise a new reader for each range costs nothing.
    pub fn needs_order(&self, recipe: &Recipe) -> bool {
        match recipe {
            Recipe::View(view) => {
                view.strides.is_some() || blob::needs_order(&self.catalog.blobs[view.blob])
            }
            Recipe::Join(join) => join.parts.iter().any(|part| self.needs_order(part)),
            Recipe::Computed(computed) => {
                computed.view.strides.is_some()
                    || computed.formula.holds_inputs()
                    || computed.inputs.iter().any(|(input, _)| self.needs_order(input))
            }
        }
    }

    /// Takes note of bytes that were read from a stored blob, for its checksum.
    pub(super) fn note(&self, blob: usize, offset: u64, bytes: &[u8]) -> Result<()> {
        self.checksums.note(self.catalog, blob, offset, bytes)
    }
}

/// Reads the tensor that a recipe describes, as dense little-endian bytes of a chosen dtype.
pub(crate) struct Reader<'a> {
    dtype: DType,
    node: Node<'a>,
}

enum Node<'a> {
    View(ViewReader<'a>),
    Join(JoinReader<'a>),
}

impl<'a> Reader<'a> {
    pub fn new(session: &Session<'a>, recipe: &Recipe, dtype: DType) -> Self {
        let node = match recipe {
            Recipe::View(view) => Node::View(ViewReader {
                view: View::clone(view),
                bytes: Bytes::Stored(BlobReader::new(session.clone(), view.blob)),
                input: session.catalog.input_of(view),
                strided: None,
            }),
            Recipe::Computed(computed) => Node::View(ViewReader {
                view: computed.view.clone(),
                bytes: Bytes::Computed(Box::new(ComputedReader::new(session, computed))),
                input: session.catalog.input_of(recipe.first_view()),
                strided: None,
            }),
            Recipe::Join(join) => {
                let part = |part: &Recipe| {
                    let run = dtype.block().bytes_of(part.shape()[join.axis..].iter().product());
                    (Self::new(session, part, dtype), run)
                };
                let parts = join.parts.iter().map(part).collect();
                let at_once =
                    session.catalog.input_of(recipe.first_view()).request_bytes() / BLOCK * BLOCK;
                Node::Join(JoinReader { parts, at_once, runs: Vec::new() })
            }
        };
        Self { dtype, node }
    }

    /// Fills `out` with the tensor's bytes from `offset` on. Both ends fall between elements, unless
    /// those are packed.
    ///
    /// The read that reaches the end of the tensor frees the reader's state.
    pub fn read(&mut self, offset: usize, out: &mut [u8], scratch: &mut Vec<u8>) -> Result<()> {
        match &mut self.node {
            _ if out.is_empty() => Ok(()),
            Node::View(view) => view.read(offset, self.dtype, out, scratch),
            Node::Join(join) => {
                (out.chunks_mut(join.at_once).zip((offset..).step_by(join.at_once)))
                    .try_for_each(|(block, offset)| join.read(offset, block, scratch))
            }
        }
    }
}

impl View {
    /// Whether the stored bytes are those of a `dtype` tensor as they are. A `bool` never is: a
    /// byte above 1 would be undefined behaviour.
    pub(super) fn is_verbatim(&self, dtype: DType) -> bool {
        self.dtype == dtype && dtype != DType::Bool && !self.big_endian
    }

    /// Turns elements as `input` stores them into elements of `dtype`, less the first `skipped`.
    pub(super) fn decode(
        &self,
        input: &Input,
        (stored, skipped): (&mut [u8], usize),
        dtype: DType,
        out: &mut [u8],
    ) -> Result<()> {
        if self.big_endian {
            self.dtype.swap_bytes(stored)?;
        }
        cast_part(self.dtype, stored, skipped, dtype, out).map_err(|error| error.context(input))
    }
}

impl Recipe {
    /// Whether one read of the whole tensor takes less time and memory than several of its parts.
    pub(super) fn is_best_read_whole(&self, dtype: DType) -> bool {
        match self {
            Self::View(view) => Direct::of(view, dtype).is_some(),
            Self::Computed(computed) => Direct::of(&computed.view, dtype).is_some(),
            Self::Join(_) => false,
        }
    }
}

/// What a view picks its elements from.
pub(super) enum Bytes<'a> {
    Stored(BlobReader<'a>),
    Computed(Box<ComputedReader<'a>>),
}

impl Bytes<'_> {
    pub fn read_at(&mut self, offset: u64, out: &mut [u8]) -> Result<()> {
        match self {
            Self::Stored(blob) => blob.read_at(offset, out),
            Self::Computed(computed) => computed.read_at(offset as usize, out),
        }
    }

    /// All of it, if it is in memory anyway.
    pub fn held(&mut self) -> Result<Option<Arc<Vec<u8>>>> {
        if let Self::Stored(blob) = self { blob.held() } else { Ok(None) }
    }

    fn finish(&mut self) -> Result<()> {
        match self {
            Self::Stored(blob) => return blob.finish(),
            Self::Computed(computed) => computed.finish(),
        }
        Ok(())
    }
}

struct ViewReader<'a> {
    view: View,
    bytes: Bytes<'a>,
    input: &'a Input,
    /// The elements of a strided view, from its first read to its last.
    strided: Option<Box<Strided>>,
}

impl ViewReader<'_> {
    fn read(
        &mut self,
        mut offset: usize,
        dtype: DType,
        out: &mut [u8],
        scratch: &mut Vec<u8>,
    ) -> Result<()> {
        let (from, to) = (self.view.dtype.block(), dtype.block());
        let len = to.bytes_of(self.view.shape.iter().product());
        if out.len() == len
            && let Some(direct) = Direct::of(&self.view, dtype)
            && self.bytes.held()?.is_none()
        {
            return self.read_whole(direct, dtype, out, scratch);
        }
        if let Some(strides) = self.view.strides.as_ref().filter(|_| self.strided.is_none()) {
            self.strided =
                Some(Box::new(Strided::read((&mut self.bytes, self.input), &self.view, strides)?));
            self.bytes.finish()?;
        }
        let request = self.input.request_bytes();
        let at_once = to.bytes_of(from.elements_in(request).min(to.elements_in(request)));
        for part in out.chunks_mut(at_once) {
            let end = offset + part.len();
            if self.view.is_verbatim(dtype) {
                self.read_stored(offset, part)?;
            } else {
                let (range, skipped) = from.covering(to.elements_in(offset)..to.elements_in(end));
                let stored = grow_to(scratch, range.len())?;
                self.read_stored(range.start, stored)?;
                self.view.decode(self.input, (stored, skipped), dtype, part)?;
            }
            offset = end;
        }
        if offset == len {
            self.strided = None;
            self.bytes.finish()?;
        }
        Ok(())
    }

    fn read_whole(
        &mut self,
        direct: Direct,
        dtype: DType,
        out: &mut [u8],
        scratch: &mut Vec<u8>,
    ) -> Result<()> {
        let Self { view, bytes, input, .. } = self;
        let read = |first: usize, window: &mut [u8]| {
            let offset = view.offset + (first * view.dtype.size()) as u64;
            if view.is_verbatim(dtype) {
                return bytes.read_at(offset, window);
            }
            let stored = grow_to(scratch, window.len() / dtype.size() * view.dtype.size())?;
            bytes.read_at(offset, stored)?;
            view.decode(input, (stored, 0), dtype, window)
        };
        direct.gather(input, read, out)?;
        self.bytes.finish()
    }

    fn read_stored(&mut self, offset: usize, out: &mut [u8]) -> Result<()> {
        let Some(strided) = &self.strided else {
            return self.bytes.read_at(self.view.offset + offset as u64, out);
        };
        strided.copy(offset, out);
        Ok(())
    }
}

/// A join's bytes are rows, each made of one run from every part. Along axis 0 there is one row.
struct JoinReader<'a> {
    /// Each part, and the bytes in one of its runs.
    parts: Vec<(Reader<'a>, usize)>,
    at_once: usize,
    runs: Vec<u8>,
}

impl JoinReader<'_> {
    fn read(&mut self, offset: usize, out: &mut [u8], scratch: &mut Vec<u8>) -> Result<()> {
        let row: usize = self.parts.iter().map(|(_, run)| run).sum();
        let mut column = 0;
        for &mut (ref mut part, run) in &mut self.parts {
            // How many of this part's bytes come before a place in the join, and the reverse.
            let before = |at: usize| at / row * run + (at % row).saturating_sub(column).min(run);
            let place = |byte: usize| byte / run * row + column + byte % run - offset;
            let (start, end) = (before(offset), before(offset + out.len()));
            if start < end && start / run == (end - 1) / run {
                part.read(start, &mut out[place(start)..][..end - start], scratch)?;
            } else {
                // One read for all its runs, which may be short.
                let runs = grow_to(&mut self.runs, end - start)?;
                part.read(start, runs, scratch)?;
                let mut byte = start;
                while byte < end {
                    let len = (run - byte % run).min(end - byte);
                    out[place(byte)..][..len].copy_from_slice(&runs[byte - start..][..len]);
                    byte += len;
                }
            }
            column += run;
        }
        Ok(())
    }
}
