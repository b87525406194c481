//! System calls that the standard library lacks. Each has a portable fallback.

#![allow(unsafe_code)]

use std::path::Path;

pub(super) use imp::{reserve, start_writeback};

/// How many files this process may have open.
pub(super) fn open_file_limit() -> usize {
    #[cfg(unix)]
    {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the call writes one `rlimit`, and is given one.
        if unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) } == 0 {
            return limit.rlim_cur.try_into().unwrap_or(usize::MAX);
        }
    }
    usize::MAX
}

/// The name of this machine, if it has one.
pub(super) fn host_name() -> Option<Vec<u8>> {
    #[cfg(unix)]
    {
        let mut name = [0_u8; 256];
        // SAFETY: the call writes no more bytes than it is told that the array has.
        let status = unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len()) };
        (status == 0).then(|| name.into_iter().take_while(|&byte| byte != 0).collect())
    }
    #[cfg(not(unix))]
    std::env::var_os("COMPUTERNAME").map(std::ffi::OsString::into_encoded_bytes)
}

/// Whether the file's permissions forbid this process to write to it.
#[cfg(unix)]
pub(super) fn denies_writing(path: &Path) -> bool {
    std::ffi::CString::new(path.as_os_str().as_encoded_bytes()).is_ok_and(|path| {
        // SAFETY: the call only reads the string, which ends in a NUL and outlives it.
        let status =
            unsafe { libc::faccessat(libc::AT_FDCWD, path.as_ptr(), libc::W_OK, libc::AT_EACCESS) };
        status != 0 && std::io::Error::last_os_error().raw_os_error() == Some(libc::EACCES)
    })
}

#[cfg(not(unix))]
pub(super) fn denies_writing(_: &Path) -> bool {
    false
}

/// Has `hook` run when `main` returns or `exit` is called, while other threads still run.
#[cfg(unix)]
pub(super) fn at_exit(hook: extern "C" fn()) {
    // SAFETY: `hook` is a safe function. A library that is unloaded runs its hooks first.
    unsafe { libc::atexit(hook) };
}

/// Windows may have stopped the other threads by the time that it runs such a hook.
#[cfg(not(unix))]
pub(super) fn at_exit(_: extern "C" fn()) {}

#[cfg(target_os = "linux")]
mod imp {
    use std::fs::File;
    use std::io::{self, ErrorKind};
    use std::ops::Range;
    use std::os::fd::AsRawFd;

    /// Grows an empty file to `len` bytes that the disk has set aside. Only a lack of room is an
    /// error: many file systems cannot do this.
    pub fn reserve(file: &File, len: u64) -> io::Result<()> {
        let Ok(len @ 1..) = libc::off_t::try_from(len) else { return Ok(()) };
        // SAFETY: the descriptor is open while `file` is borrowed, and no memory is passed.
        if unsafe { libc::fallocate(file.as_raw_fd(), 0, 0, len) } == 0 {
            return Ok(());
        }
        let error = io::Error::last_os_error();
        match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
                Err(error)
            }
            _ => Ok(()),
        }
    }

    /// Has the disk start on a range without waiting for it. The later sync reports any failure.
    pub fn start_writeback(file: &File, range: Range<u64>) {
        let (start, len) = (range.start as _, (range.end - range.start) as _);
        // SAFETY: the descriptor is open while `file` is borrowed, and no memory is passed.
        unsafe { libc::sync_file_range(file.as_raw_fd(), start, len, libc::SYNC_FILE_RANGE_WRITE) };
    }
}

#[cfg(not(target_os = "linux"))]
mod imp {
    use std::fs::File;

    pub fn reserve(_: &File, _: u64) -> std::io::Result<()> {
        Ok(())
    }

    pub fn start_writeback(_: &File, _: std::ops::Range<u64>) {}
}
