//! A local file. It is mapped only on request, because a file that changes under a mapping is
//! undefined behaviour.

use std::fs::{File, Metadata, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use crate::error::{Error, Result, bail, err};

/// It may be renamed or removed while it is open, but not written to.
pub(crate) struct LocalFile {
    /// Without it, the file is opened for each read, and must then still be the same.
    handle: Option<File>,
    path: PathBuf,
    stamp: Stamp,
}

/// A whole file in memory, for reading only.
pub(crate) type Mapping = memmap2::Mmap;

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
        Ok(Self { handle: Some(file), path: path.into(), stamp })
    }

    pub fn len(&self) -> u64 {
        self.stamp.len
    }

    pub fn close(&mut self) -> Result<()> {
        (self.path, self.handle) = (std::path::absolute(&self.path)?, None);
        Ok(())
    }

    pub fn is_closed_in(&self, folder: &Path) -> bool {
        let own = || self.path.parent().and_then(|own| own.canonicalize().ok());
        self.handle.is_none() && own() == folder.canonicalize().ok()
    }

    fn expect_unchanged(&self, name: &str, now: Stamp) -> Result<()> {
        if now != self.stamp {
            bail!(Io, "{name} has changed since the checkpoint was opened");
        }
        Ok(())
    }

    fn reopen(&self, name: &str) -> Result<File> {
        let (file, now) = open(&self.path)?;
        self.expect_unchanged(name, now).map(|()| file)
    }

    /// `None` if the file system cannot map files.
    ///
    /// # Safety
    ///
    /// Nothing writes to the file or shortens it while the mapping lives.
    #[allow(unsafe_code)]
    pub unsafe fn map(&self, name: &str) -> Result<Option<Arc<Mapping>>> {
        let file = match &self.handle {
            Some(file) => file,
            None => &self.reopen(name)?,
        };
        self.expect_unchanged(name, file.metadata()?.into())?;
        // For `is_mapped`. The mapping keeps the open file alive, and the lock with it.
        let _ = file.try_lock_shared();
        // SAFETY: the caller's promise.
        let mapping = unsafe { Mapping::map(file) };
        Ok(mapping
            .inspect_err(|error| log::debug!("cannot map {name}: {error}"))
            .ok()
            .map(Arc::new))
    }

    #[cfg(target_os = "linux")]
    pub fn waits_for_disk(&self, offset: u64) -> bool {
        use rustix::io::{Errno, ReadWriteFlags, preadv2};
        let read = |file| {
            preadv2(file, &mut [io::IoSliceMut::new(&mut [0])], offset, ReadWriteFlags::NOWAIT)
        };
        self.handle.as_ref().is_some_and(|file| read(file) == Err(Errno::AGAIN))
    }

    #[cfg(not(target_os = "linux"))]
    pub fn waits_for_disk(&self, _: u64) -> bool {
        false
    }

    /// `name` is what errors call the file.
    pub fn read_at(&self, name: &str, offset: u64, out: &mut [u8]) -> Result<()> {
        let file = match &self.handle {
            Some(file) => file,
            None => &self.reopen(name)?,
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
        self.expect_unchanged(name, now)
    }
}

/// Whether a process has [mapped](LocalFile::map) the file.
pub(super) fn is_mapped(path: &Path) -> bool {
    matches!(File::open(path).map(|file| file.try_lock()), Ok(Err(TryLockError::WouldBlock)))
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
