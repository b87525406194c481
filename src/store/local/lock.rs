//! The lock that lets one save at a time rename and remove files in a folder.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

/// Held for moments, and never while tensors are written. Its file exists only meanwhile.
pub(super) struct FolderLock {
    path: PathBuf,
    file: Option<File>,
}

impl FolderLock {
    /// Waits for the lock. `None` if the folder or its file system offers none.
    pub fn acquire(folder: &Path) -> Option<Self> {
        let path = folder.join(".paramtree.lock");
        // Bounded, because on some mounts a file has no lasting identity.
        for _ in 0..10_000 {
            let file = match options().write(true).create(true).open(&path) {
                // Another user made it.
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                    options().open(&path).ok()?
                }
                opened => opened.ok()?,
            };
            match file.lock().and_then(|()| is_at(&file, &path)) {
                Ok(true) => return Some(Self { path, file: Some(file) }),
                // The last holder removed the file that we waited on.
                Ok(false) => {}
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => {
                    log::debug!("cannot lock {}: {error}", path.display());
                    let _ = fs::remove_file(&path);
                    break;
                }
            }
        }
        None
    }

    /// Whether a second taker is refused. Some mounts grant every lock.
    pub fn is_enforced(&self) -> bool {
        let second = options().open(&self.path).map(|file| file.try_lock_shared());
        matches!(second, Ok(Err(TryLockError::WouldBlock)))
    }

    /// A recent moment by the file system's clock, from which this host's may be far off.
    pub fn time(&self) -> Option<SystemTime> {
        self.file.as_ref()?.metadata().ok()?.modified().ok()
    }
}

impl Drop for FolderLock {
    fn drop(&mut self) {
        if cfg!(windows) {
            // There the removal fails while anyone has the file open, so the last one succeeds.
            self.file = None;
        }
        let _ = fs::remove_file(&self.path);
        // Closing is not enough: a process that another thread is spawning shares the descriptor.
        let _ = self.file.as_ref().map(File::unlock);
    }
}

fn options() -> OpenOptions {
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::custom_flags(&mut options, libc::O_NOFOLLOW);
    #[cfg(windows)]
    {
        const SHARE_READ_AND_WRITE: u32 = 0b11;
        std::os::windows::fs::OpenOptionsExt::share_mode(&mut options, SHARE_READ_AND_WRITE);
    }
    options.read(true);
    options
}

#[cfg(unix)]
fn is_at(file: &File, path: &Path) -> io::Result<bool> {
    use std::os::unix::fs::MetadataExt;
    match path.symlink_metadata() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        found => Ok(found?.ino() == file.metadata()?.ino()),
    }
}

#[cfg(not(unix))]
fn is_at(_: &File, _: &Path) -> io::Result<bool> {
    Ok(true)
}
