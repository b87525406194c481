//! Where checkpoints are kept. A [`Store`] lists, opens, writes and commits; an [`Input`] is the
//! bytes of one file, of a tensor, or of a user's [`ReadAt`].

pub(crate) mod index;
mod input;
mod local;
mod read_at;
mod target;

use std::io::{self, Write};
use std::path::{Path, PathBuf};

pub(crate) use self::index::Index;
pub(crate) use self::input::Input;
use self::local::Stamp;
pub use self::read_at::ReadAt;
pub(crate) use self::target::Target;
use crate::error::Result;

/// Bytes handled at a time: few enough to stay in the L2 cache between a read and its cast or
/// checksum, and enough to hide the cost of the system call.
pub(crate) const BLOCK: usize = 256 << 10;

const GAP: u64 = 512;

/// All that formats and saves ask of the place where files are.
pub(crate) trait Store {
    /// What `path` is, once links are followed.
    fn kind(&self, path: &Path) -> io::Result<Kind>;

    fn is_link(&self, path: &Path) -> bool;

    fn stamp(&self, path: &Path) -> Option<Stamp>;

    /// Text that all the names of one file have in common, if there is any.
    fn identity(&self, path: &Path) -> Option<String>;

    fn list(&self, folder: &Path) -> io::Result<Vec<PathBuf>>;

    fn open(&self, path: &Path) -> Result<Input>;

    /// Fails if a checkpoint is at `target` that may not be replaced. A commit looks again.
    fn check_replaceable(&self, target: &Target) -> Result<()>;

    /// Writes the files, and puts them in the place of the earlier checkpoint.
    fn write(&self, target: &Target, files: Files<'_>) -> Result<()>;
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

/// The store that `path` is in.
pub(crate) fn of(_path: &Path) -> &'static dyn Store {
    &local::Local
}

pub(crate) fn kind(path: &Path) -> Option<Kind> {
    of(path).kind(path).ok()
}

/// A dangling link counts, so that it is reported and no other weights are taken for it.
pub(crate) fn is_present(path: &Path) -> bool {
    kind(path).is_some() || of(path).is_link(path)
}

pub(crate) fn is_folder(path: &Path) -> bool {
    kind(path) == Some(Kind::Folder)
}
