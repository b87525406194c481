//! Few requests for many small reads.
//!
//! Parsers read headers a little at a time. A small read here fetches a window, and each window that
//! continues another is four times as long. Large reads go straight into their memory.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Mutex;

use crate::memory::lock;
use crate::store::ReadAt;

/// The length of a window that continues no other.
pub(super) const FIRST: usize = 32 << 10;
const LONGEST: usize = 4 << 20;
/// A read that starts this near after a window's end continues it.
const NEAR: u64 = 16 << 10;
/// Reads of this length need no window.
const DIRECT: usize = 1 << 20;
/// Bytes of all the windows of one file.
const HELD: usize = 32 << 20;

/// `R` makes one request for each read.
pub(super) struct ReadAhead<R> {
    pub remote: R,
    /// The oldest first.
    windows: Mutex<VecDeque<Window>>,
}

struct Window {
    start: u64,
    bytes: Vec<u8>,
}

impl Window {
    fn range(&self) -> Range<u64> {
        self.start..self.start + self.bytes.len() as u64
    }

    /// Fills as much of the front of `out` as it can, and says how much that is.
    fn copy(&self, offset: u64, out: &mut [u8]) -> usize {
        let rest = &self.bytes[(offset - self.start) as usize..];
        let len = rest.len().min(out.len());
        out[..len].copy_from_slice(&rest[..len]);
        len
    }
}

impl<R: ReadAt> ReadAhead<R> {
    /// `front` is the start of the file, if that has been fetched already.
    pub fn new(remote: R, front: Vec<u8>) -> Self {
        Self { remote, windows: Mutex::new([Window { start: 0, bytes: front }].into()) }
    }

    fn read_some(&self, offset: u64, out: &mut [u8]) -> io::Result<usize> {
        let mut windows = lock(&self.windows);
        if let Some(window) = windows.iter().rfind(|window| window.range().contains(&offset)) {
            return Ok(window.copy(offset, out));
        }
        let is_continued =
            |it: &Window| offset.checked_sub(it.range().end).is_some_and(|gap| gap <= NEAR);
        let continued = windows.iter().rposition(is_continued).and_then(|n| windows.remove(n));
        drop(windows);

        let ahead = continued.map_or(0, |window| 4 * window.bytes.len()).clamp(FIRST, LONGEST);
        let len = (ahead.max(out.len()) as u64).min(self.size()? - offset);
        let mut window = Window { start: offset, bytes: vec![0; len as usize] };
        self.remote.read_at(offset, &mut window.bytes)?;
        let copied = window.copy(offset, out);

        let mut windows = lock(&self.windows);
        windows.push_back(window);
        while windows.iter().map(|window| window.bytes.len()).sum::<usize>() > HELD {
            windows.pop_front();
        }
        Ok(copied)
    }
}

impl<R: ReadAt> ReadAt for ReadAhead<R> {
    fn size(&self) -> io::Result<u64> {
        self.remote.size()
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        if out.len() >= DIRECT {
            return self.remote.read_at(offset, out);
        }
        let mut done = 0;
        while done < out.len() {
            done += self.read_some(offset + done as u64, &mut out[done..])?;
        }
        Ok(())
    }

    fn request_bytes(&self) -> usize {
        16 << 20
    }

    fn gap_bytes(&self) -> u64 {
        64 << 10
    }

    fn requests_in_flight(&self) -> Option<usize> {
        Some(16)
    }
}
