//! A file or a byte buffer that many threads read at once.

use std::fs::{File, Metadata};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;
use std::{fmt, io};

use crate::error::{Error, Result, bail, err};
use crate::memory::{self, Buffer, Piece};

/// The bytes of one checkpoint file. It is read and never mapped, because a file that changes
/// under a mapping is undefined behaviour. It prints as its name.
pub(crate) struct Input {
    name: String,
    len: u64,
    data: Data,
}

enum Data {
    /// It may be renamed or removed, but not written to.
    File(File, Stamp),
    /// A file that is opened for each read, and must then still be the same.
    Closed(PathBuf, Stamp),
    Memory(Arc<dyn AsRef<[u8]> + Send + Sync>),
    Buffer(Buffer),
}

/// Changes when a file is written to, or another takes its place.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Stamp {
    #[cfg(unix)]
    inode: u64,
    len: u64,
    modified: Option<SystemTime>,
}

impl From<Metadata> for Stamp {
    fn from(found: Metadata) -> Self {
        Self {
            #[cfg(unix)]
            inode: std::os::unix::fs::MetadataExt::ino(&found),
            len: found.len(),
            modified: found.modified().ok(),
        }
    }
}

impl Input {
    pub fn open(path: &Path) -> Result<Self> {
        let (file, stamp) = open(path)?;
        Ok(Self { name: path.display().to_string(), len: stamp.len, data: Data::File(file, stamp) })
    }

    /// Gives back the descriptor of the file at `path`. Reads then fail once it has been replaced.
    pub fn close(&mut self, path: &Path) -> Result<()> {
        if let Data::File(_, stamp) = self.data {
            self.data = Data::Closed(std::path::absolute(path)?, stamp);
        }
        Ok(())
    }

    /// Whether this is a [closed](Self::close) file in `folder`.
    pub fn is_closed_in(&self, folder: &Path) -> bool {
        let Data::Closed(path, _) = &self.data else { return false };
        path.parent().and_then(|own| own.canonicalize().ok()) == folder.canonicalize().ok()
    }

    /// A tensor's bytes. Reading those that are not on the host calls into [`memory`].
    pub fn from_buffer(buffer: Buffer) -> Self {
        Self { name: "the state dict".into(), len: buffer.len() as u64, data: Data::Buffer(buffer) }
    }

    pub fn from_bytes(bytes: Arc<dyn AsRef<[u8]> + Send + Sync>) -> Self {
        let len = (*bytes).as_ref().len() as u64;
        Self { name: "the checkpoint in memory".into(), len, data: Data::Memory(bytes) }
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    /// Checks that there are at least `end` bytes. The error leaves naming the file to the caller.
    pub fn require(&self, end: u64) -> Result<()> {
        if end > self.len {
            bail!(Format, "the file is truncated: it has {} bytes and needs {end}", self.len);
        }
        Ok(())
    }

    /// Reads `len` bytes from `offset` on, or as many as there are. The caller bounds `len`.
    pub fn read_up_to(&self, offset: u64, len: u64) -> Result<Vec<u8>> {
        let mut bytes = memory::zeroed_vec(len.min(self.len.saturating_sub(offset)) as usize)?;
        self.read_at(offset.min(self.len), &mut bytes)?;
        Ok(bytes)
    }

    /// Fills `out` with the bytes from `offset` on.
    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let end = offset.saturating_add(out.len() as u64);
        let truncated = || err!(Format, "{self} is truncated: it ends before byte {end}");
        let failed = |error: io::Error| match error.kind() {
            io::ErrorKind::UnexpectedEof => truncated(),
            _ => Error::from(error).context(format_args!("cannot read {self}")),
        };
        let expect = |now: Stamp, before: &Stamp| match now == *before {
            true => Ok(()),
            false => bail!(Io, "{self} has changed since the checkpoint was opened"),
        };
        // Most formats have no checksum that would show a mix of an old file and a new one.
        let read = |file: &File, before: &Stamp, out: &mut [u8]| {
            read_exact_at(file, offset, out).map_err(failed)?;
            let now = Stamp::from(file.metadata().map_err(failed)?);
            if now.len < before.len {
                let (had, has) = (before.len, now.len);
                bail!(Format, "{self} is truncated: it was opened with {had} bytes and has {has}");
            }
            expect(now, before)
        };
        match &self.data {
            _ if end > self.len => Err(truncated()),
            Data::Memory(bytes) => {
                let bytes = (**bytes).as_ref().get(offset as usize..end as usize);
                out.copy_from_slice(bytes.ok_or_else(truncated)?);
                Ok(())
            }
            Data::Buffer(buffer) => {
                let piece = Piece { item: 0, offset: offset as usize, at: 0, len: out.len() };
                memory::gather(&[(buffer, piece)], out)
            }
            Data::File(file, before) => read(file, before, out),
            Data::Closed(path, before) => {
                let (file, now) = open(path)?;
                expect(now, before).and_then(|()| read(&file, before, out))
            }
        }
    }
}

fn open(path: &Path) -> Result<(File, Stamp)> {
    let name = path.display();
    let failed = |error| Error::from(error).context(format_args!("cannot open {name}"));
    // Opening a pipe would block, and it could not be read by position.
    if !path.metadata().map_err(failed)?.is_file() {
        bail!(Io, "cannot open {name}: it is not a regular file");
    }
    let file = File::open(path).map_err(failed)?;
    let stamp = file.metadata().map_err(failed)?.into();
    Ok((file, stamp))
}

#[cfg(unix)]
fn read_exact_at(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, out, offset)
}

#[cfg(windows)]
fn read_exact_at(file: &File, mut offset: u64, mut out: &mut [u8]) -> io::Result<()> {
    while !out.is_empty() {
        match std::os::windows::fs::FileExt::seek_read(file, out, offset)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            read => (out, offset) = (&mut out[read..], offset + read as u64),
        }
    }
    Ok(())
}

impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl fmt::Debug for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} ({} bytes)", self.len)
    }
}
