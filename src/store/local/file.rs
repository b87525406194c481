//! A local file. It is read and never mapped, because a file that changes under a mapping is
//! undefined behaviour.

use std::fs::{File, Metadata};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::error::{Error, Result, bail, err};

/// It may be renamed or removed while it is open, but not written to.
pub(crate) struct LocalFile {
    handle: Handle,
    stamp: Stamp,
}

enum Handle {
    Open(File),
    /// It is opened for each read, and must then still be the same file.
    Closed(PathBuf),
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

impl LocalFile {
    pub fn open(path: &Path) -> Result<Self> {
        let (file, stamp) = open(path)?;
        Ok(Self { handle: Handle::Open(file), stamp })
    }

    pub fn len(&self) -> u64 {
        self.stamp.len
    }

    pub fn close(&mut self, path: &Path) -> Result<()> {
        self.handle = Handle::Closed(std::path::absolute(path)?);
        Ok(())
    }

    pub fn is_closed_in(&self, folder: &Path) -> bool {
        let Handle::Closed(path) = &self.handle else { return false };
        path.parent().and_then(|own| own.canonicalize().ok()) == folder.canonicalize().ok()
    }

    /// `name` is what errors call the file.
    pub fn read_at(&self, name: &str, offset: u64, out: &mut [u8]) -> Result<()> {
        let expect_unchanged = |now: Stamp| match now == self.stamp {
            true => Ok(()),
            false => bail!(Io, "{name} has changed since the checkpoint was opened"),
        };
        let file = match &self.handle {
            Handle::Open(file) => file,
            Handle::Closed(path) => {
                &open(path).and_then(|(file, now)| expect_unchanged(now).map(|()| file))?
            }
        };
        let end = offset + out.len() as u64;
        let failed = |error: io::Error| match error.kind() {
            io::ErrorKind::UnexpectedEof => {
                err!(Format, "{name} is truncated: it ends before byte {end}")
            }
            _ => Error::from(error).context(format_args!("cannot read {name}")),
        };
        read_exact_at(file, offset, out).map_err(failed)?;
        // Most formats have no checksum that would show a mix of an old file and a new one.
        let now = Stamp::from(file.metadata().map_err(failed)?);
        let (had, has) = (self.stamp.len, now.len);
        if has < had {
            bail!(Format, "{name} is truncated: it was opened with {had} bytes and has {has}");
        }
        expect_unchanged(now)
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
