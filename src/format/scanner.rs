//! Reading a file whose headers lie between its tensors, and stepping over the tensors.

use std::ops::Range;

use super::Budget;
use crate::error::{Result, err};
use crate::store::Input;

/// Bytes fetched at a time: a page, which the system would read anyway.
const WINDOW: u64 = 4 << 10;

pub(super) struct Scanner<'a> {
    input: &'a Input,
    budget: &'a Budget,
    pub position: u64,
    window: Vec<u8>,
    window_start: u64,
}

impl<'a> Scanner<'a> {
    pub fn new(input: &'a Input, budget: &'a Budget) -> Self {
        Self { input, budget, position: 0, window: Vec::new(), window_start: 0 }
    }

    pub fn byte(&mut self) -> Result<u8> {
        Ok(self.take(1)?[0])
    }

    /// Steps over `len` bytes without reading them, and gives their place.
    pub fn skip(&mut self, len: u64) -> Result<Range<u64>> {
        let range = self.position..self.position.saturating_add(len);
        self.input.require(range.end)?;
        self.position = range.end;
        Ok(range)
    }

    /// The next `len` bytes. They count against the budget, so the caller may keep a copy.
    pub fn take(&mut self, len: u64) -> Result<&[u8]> {
        let Range { start, end } = self.skip(len)?;
        self.budget.spend(len)?;
        if start < self.window_start || end > self.window_start + self.window.len() as u64 {
            self.window = self.input.read_up_to(start, len.max(WINDOW))?;
            self.window_start = start;
        }
        Ok(&self.window[(start - self.window_start) as usize..][..len as usize])
    }

    pub fn text(&mut self, len: u64) -> Result<String> {
        let start = self.position;
        String::from_utf8(self.take(len)?.into())
            .map_err(|_| err!(Format, "the file is damaged: the text at byte {start} is not UTF-8"))
    }
}
