//! Elements that are stored as Protocol Buffers' integers of varying length, as ONNX has them.

use std::io::{self, BufRead};

use crate::error::{Error, Result, err};

/// Gives the low `width` bytes of each of `count` integers, from front to back.
pub(super) struct Varints<R> {
    stream: R,
    width: usize,
    count: u64,
    /// How many integers have been read, and the last of them.
    read: u64,
    last: u64,
}

impl<R: BufRead> Varints<R> {
    pub fn new(stream: R, width: usize, count: u64) -> Self {
        Self { stream, width, count, read: 0, last: 0 }
    }

    /// Whether the byte at `offset` can no longer be read.
    pub fn is_past(&self, offset: u64) -> bool {
        offset / self.width as u64 + 1 < self.read
    }

    pub fn read_at(&mut self, mut offset: u64, mut out: &mut [u8]) -> Result<()> {
        while !out.is_empty() {
            let (index, byte) = (offset / self.width as u64, (offset % self.width as u64) as usize);
            while self.read <= index {
                self.advance()?;
            }
            let part;
            (part, out) = out.split_at_mut(out.len().min(self.width - byte));
            part.copy_from_slice(&self.last.to_le_bytes()[byte..][..part.len()]);
            offset += part.len() as u64;
        }
        Ok(())
    }

    fn advance(&mut self) -> Result<()> {
        let (stream, count) = (&mut self.stream, self.count);
        let wrong =
            |how| err!(Format, "the tensor has {how} numbers than the {count} of its shape");
        self.last = varint(|| {
            let mut byte = [0];
            stream.read_exact(&mut byte).map(|()| byte[0]).map_err(|error| match error.kind() {
                io::ErrorKind::UnexpectedEof => wrong("fewer"),
                _ => Error::from(error),
            })
        })?;
        self.read += 1;
        if self.read == count && !stream.fill_buf()?.is_empty() {
            return Err(wrong("more"));
        }
        Ok(())
    }
}

/// Decodes one integer: seven bits in a byte from the low end up, and the eighth set if more follow.
pub(crate) fn varint(mut next_byte: impl FnMut() -> Result<u8>) -> Result<u64> {
    let mut number = 0;
    for shift in (0..u64::BITS).step_by(7) {
        let byte = next_byte()?;
        number |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok(number);
        }
    }
    Err(err!(Format, "the file is damaged: a number is longer than ten bytes"))
}
