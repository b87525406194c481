//! Filling one file quickly.

use std::fs::File;
use std::io::{self, BufWriter, IoSlice, Write};

use crate::sys;

/// Writes below this size are gathered, and others go straight to the file.
const BUFFER: usize = 256 << 10;

/// Bytes between two requests that the disk start on what was written.
const WRITEBACK: u64 = 8 << 20;

pub(super) struct Output<'a> {
    file: BufWriter<&'a File>,
    sync: bool,
    written: u64,
    /// The disk has been asked to write all before this.
    started: u64,
}

impl<'a> Output<'a> {
    /// Reserves room for `least_len` bytes, so that a full disk shows at once.
    pub fn new(file: &'a File, least_len: u64, sync: bool) -> io::Result<Self> {
        sys::reserve(file, least_len)?;
        Ok(Self { file: BufWriter::with_capacity(BUFFER, file), sync, written: 0, started: 0 })
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.file.flush()?;
        if self.sync { self.file.get_ref().sync_all() } else { Ok(()) }
    }

    /// Keeps the disk busy while we write, so that the last sync finds little left to do.
    fn wrote(&mut self, bytes: usize) -> usize {
        self.written += bytes as u64;
        // Whole blocks only: writing into a page that is on its way to the disk can stall.
        let end = (self.written - self.file.buffer().len() as u64) / WRITEBACK * WRITEBACK;
        if self.sync && end > self.started {
            sys::start_writeback(self.file.get_ref(), self.started..end);
            self.started = end;
        }
        bytes
    }
}

impl Write for Output<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes).map(|written| self.wrote(written))
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.file.write_vectored(slices).map(|written| self.wrote(written))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
