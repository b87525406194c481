//! Where checkpoints are kept. A [`Store`] lists, opens, writes and commits, and a [`StorePath`] is a
//! place in one. An [`Input`] is the bytes of one file, of a tensor, or of a user's [`ReadAt`].

pub(crate) mod index;
mod input;
mod local;
mod path;
mod read_at;
#[cfg(feature = "remote")]
mod remote;
mod target;

use std::io::{self, Write};
use std::path::{Path, PathBuf};

pub(crate) use self::index::Index;
pub(crate) use self::input::Input;
use self::local::Stamp;
#[cfg(feature = "mpi")]
pub(crate) use self::local::random;
pub(crate) use self::path::{GivenPath, StorePath, is_scheme};
pub use self::read_at::ReadAt;
pub(crate) use self::target::Target;
use crate::error::Result;

/// Bytes handled at a time: few enough to stay in the L2 cache between a read and its cast or
/// checksum, and enough to hide the cost of the system call.
pub(crate) const BLOCK: usize = 256 << 10;

const GAP: u64 = 512;

/// All that formats and saves ask of the place where files are.
pub(crate) trait Store: Send + Sync {
    /// What `path` is, once links are followed.
    fn kind(&self, path: &Path) -> io::Result<Kind>;

    fn is_link(&self, _path: &Path) -> bool {
        false
    }

    fn stamp(&self, _path: &Path) -> Option<Stamp> {
        None
    }

    /// Text that all the names of one file have in common, if there is any.
    fn identity(&self, _path: &Path) -> Option<String> {
        None
    }

    /// Why something that [`kind`](Self::kind) did not find may be there after all.
    fn doubt(&self) -> Option<Doubt> {
        None
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<PathBuf>>;

    fn open(&self, path: &Path) -> Result<Input>;

    /// Fails if a checkpoint is at `target` that may not be replaced. A commit looks again.
    fn check_replaceable(&self, target: &Target) -> Result<()>;

    /// Writes the files, and puts them in the place of the earlier checkpoint.
    fn write(&self, target: &Target, files: Files<'_>) -> Result<()>;

    /// Removes a file or an empty folder, if it is there.
    fn remove(&self, path: &Path) -> Result<()>;
}

#[derive(Clone)]
#[cfg_attr(not(feature = "remote"), allow(dead_code))]
pub(crate) enum Doubt {
    /// A request failed, so a choice among files may have been the wrong one.
    Failed(io::ErrorKind, String),
    /// Some files are hidden from this user. That only matters if those in sight are not enough.
    Hidden(String),
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    File,
    Folder,
    /// Such as a pipe or a device.
    Other,
}

/// The files of one checkpoint: a single one, or shards and then their index.
pub(crate) struct Files<'a> {
    /// For each file but the index, a length that it is sure to reach.
    pub least_lens: Vec<u64>,
    pub sharded: bool,
    /// Writes the file of that number. They are asked for in order.
    pub write: &'a mut dyn FnMut(usize, &mut dyn Write) -> Result<()>,
    pub index: IndexText<'a>,
    /// Is called before anything that a reader could see is changed.
    pub wait_for_turn: &'a dyn Fn() -> Result<()>,
}

/// Gives the text of the index, once the shards have their names.
type IndexText<'a> = &'a dyn Fn(&[String]) -> Result<String>;
