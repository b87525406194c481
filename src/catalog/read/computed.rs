//! Any range of a formula's result.

use std::ops::Range;

use smallvec::SmallVec;

use super::{BLOCK, Reader, Session};
use crate::catalog::computed::Computed;
use crate::dtype::DType;
use crate::error::Result;
use crate::memory::grow_to;

pub(super) struct ComputedReader<'a> {
    computed: Computed,
    inputs: Vec<Operand<'a>>,
    /// The unit that a read last ended in: where it starts, and its bytes.
    unit: Option<(usize, Vec<u8>)>,
    scratch: Vec<u8>,
}

/// An input, with the part of it that was needed last.
struct Operand<'a> {
    reader: Reader<'a>,
    dtype: DType,
    len: usize,
    held: Range<usize>,
    bytes: Vec<u8>,
}

impl<'a> ComputedReader<'a> {
    pub fn new(session: &Session<'a>, computed: &Computed) -> Self {
        let inputs = computed.inputs.iter().map(|&(ref recipe, dtype)| Operand {
            reader: Reader::new(session, recipe, dtype),
            dtype,
            len: recipe.shape().iter().product(),
            held: 0..0,
            bytes: Vec::new(),
        });
        Self {
            inputs: inputs.collect(),
            computed: computed.clone(),
            unit: None,
            scratch: Vec::new(),
        }
    }

    pub fn read_at(&mut self, mut offset: usize, mut out: &mut [u8]) -> Result<()> {
        let size = self.computed.view.dtype.size();
        let total = self.computed.len * size;
        let unit = self.computed.formula.unit().clamp(1, self.computed.len.max(1)) * size;
        while !out.is_empty() {
            let (start, part) = (offset / unit * unit, std::mem::take(&mut out));
            let whole =
                if offset + part.len() == total { part.len() } else { part.len() / unit * unit };
            let is_held = self.unit.as_ref().is_some_and(|&(held, _)| held == start);
            let done;
            if start == offset && whole > 0 && !is_held {
                (done, out) = part.split_at_mut(whole.min(BLOCK.next_multiple_of(unit)));
                self.make(offset, done)?;
            } else {
                let mut bytes = self.unit.take().unwrap_or_default().1;
                if !is_held {
                    self.make(start, grow_to(&mut bytes, unit.min(total - start))?)?;
                }
                (done, out) = part.split_at_mut(part.len().min(start + unit - offset));
                done.copy_from_slice(&bytes[offset - start..][..done.len()]);
                self.unit = Some((start, bytes));
            }
            offset += done.len();
        }
        Ok(())
    }

    fn make(&mut self, offset: usize, out: &mut [u8]) -> Result<()> {
        let Computed { view, formula, .. } = &self.computed;
        let made = offset / view.dtype.size()..(offset + out.len()) / view.dtype.size();
        let mut inputs = SmallVec::<[&[u8]; 6]>::new();
        for (n, input) in self.inputs.iter_mut().enumerate() {
            inputs.push(input.read(formula.needs(n, made.clone()), &mut self.scratch)?);
        }
        formula.make(made, &inputs, out)
    }

    /// Frees what is held. A later read starts afresh.
    pub fn finish(&mut self) {
        self.unit = None;
        self.inputs.iter_mut().for_each(|input| (input.held, input.bytes) = (0..0, Vec::new()));
    }
}

impl Operand<'_> {
    fn read(&mut self, wanted: Range<usize>, scratch: &mut Vec<u8>) -> Result<&[u8]> {
        let (block, wanted) = (self.dtype.block(), wanted.start..wanted.end.min(self.len));
        let wanted = block.covering(wanted).0;
        if wanted != self.held {
            self.held = 0..0;
            self.reader.read(wanted.start, grow_to(&mut self.bytes, wanted.len())?, scratch)?;
            self.held = wanted;
        }
        Ok(&self.bytes[..self.held.len()])
    }
}
