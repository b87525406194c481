//! System calls that the standard library lacks. Each has a portable fallback.

#![allow(unsafe_code)]

use std::path::Path;

pub(crate) use imp::{reserve, start_writeback};

/// How many files this process may have open.
pub(crate) fn open_file_limit() -> usize {
    #[cfg(unix)]
    if let Some(limit) = rustix::process::getrlimit(rustix::process::Resource::Nofile).current {
        return limit.try_into().unwrap_or(usize::MAX);
    }
    usize::MAX
}

/// The name of this machine, if it has one.
pub(crate) fn host_name() -> Option<Vec<u8>> {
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
pub(crate) fn denies_writing(path: &Path) -> bool {
    use rustix::fs::{Access, AtFlags, CWD, accessat};
    accessat(CWD, path, Access::WRITE_OK, AtFlags::EACCESS) == Err(rustix::io::Errno::ACCESS)
}

#[cfg(not(unix))]
pub(crate) fn denies_writing(_: &Path) -> bool {
    false
}

/// Has `hook` run when `main` returns or `exit` is called, while other threads still run.
#[cfg(unix)]
pub(crate) fn at_exit(hook: extern "C" fn()) {
    // SAFETY: `hook` is a safe function. A library that is unloaded runs its hooks first.
    unsafe { libc::atexit(hook) };
}

/// [`at_exit`], but with glibc only if the status is 0.
#[cfg(feature = "mpi")]
pub(crate) fn at_successful_exit(hook: extern "C" fn()) {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        type Hook = extern "C" fn();
        unsafe extern "C" {
            fn on_exit(call: extern "C" fn(libc::c_int, Hook), argument: Hook) -> libc::c_int;
        }
        extern "C" fn call(status: libc::c_int, hook: Hook) {
            if status == 0 {
                hook();
            }
        }
        // SAFETY: the argument is a pointer that is only handed back to `call`.
        unsafe { on_exit(call, hook) };
    }
    #[cfg(not(all(target_os = "linux", target_env = "gnu")))]
    at_exit(hook);
}

/// Windows may have stopped the other threads by the time that it runs such a hook.
#[cfg(not(unix))]
pub(crate) fn at_exit(_: extern "C" fn()) {}

#[cfg(target_os = "linux")]
mod imp {
    use std::fs::File;
    use std::io;
    use std::ops::Range;
    use std::os::fd::AsRawFd;

    use rustix::fs::FallocateFlags;
    use rustix::io::Errno;

    /// Grows an empty file to `len` bytes that the disk has set aside. Only a lack of room is an
    /// error: many file systems cannot do this.
    pub fn reserve(file: &File, len: u64) -> io::Result<()> {
        match rustix::fs::fallocate(file, FallocateFlags::empty(), 0, len) {
            Err(error @ (Errno::NOSPC | Errno::DQUOT | Errno::FBIG)) => Err(error.into()),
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
