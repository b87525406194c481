//! What Linux tells of this process.

use std::fs;

/// A size in `/proc/self/status`, such as `VmRSS`, in bytes.
pub fn size(name: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap();
    line.trim().strip_suffix(" kB").unwrap().parse::<usize>().unwrap() * crate::KIB
}

pub fn open_files() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}
