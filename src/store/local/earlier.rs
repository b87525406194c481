//! Which checkpoints a save may not replace, and how it avoids one that appears as it commits.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use super::replace::{discard, failed, listed_shards, remove, sync_folder};
use crate::error::Result;
use crate::store::target::{Target, is_shard_of};
use crate::sys;

const RIVAL_GIVES_WAY_WITHIN: Duration = Duration::from_secs(1);

/// Fails if a checkpoint is at `target` that is read-only, or that the options say to spare.
pub fn check_replaceable(target: &Target) -> io::Result<()> {
    let heads = [target.file(), target.index()];
    if !target.may_replace {
        let taken = heads.into_iter().chain(target.other_index()).find(|path| is_taken(path));
        return taken.map_or(Ok(()), |path| Err(exists(&path)));
    }
    // Another save may be replacing the index. One that cannot be read fails the commit.
    let listed = listed_shards(&heads[1]).ok().flatten().unwrap_or_default();
    let shards = listed.iter().filter(|name| is_shard_of(name, &target.name));
    let mut files = heads
        .into_iter()
        .chain(target.other_index())
        .chain(shards.map(|name| target.folder.join(name)));
    files.find(|path| is_read_only(path)).map_or(Ok(()), |path| {
        let message = format!("{} is read-only", path.display());
        Err(io::Error::new(io::ErrorKind::PermissionDenied, message))
    })
}

/// Removes the index that a variant has under its other name, and those of its shards that only it lists.
pub(super) fn remove_other_index(target: &Target) -> Result<()> {
    let Some(other) = target.other_index().filter(|_| target.may_replace) else { return Ok(()) };
    let Some(shards) = listed_shards(&other)? else { return Ok(()) };
    let in_use = listed_shards(&target.index())?.unwrap_or_default();
    remove(&other).map_err(|error| failed("remove", &other, error))?;
    if target.sync {
        sync_folder(&target.folder)?;
    }
    let unused = shards.difference(&in_use).filter(|name| is_shard_of(name, &target.name));
    unused.for_each(|name| discard(&target.folder.join(name)));
    Ok(())
}

/// A rename would replace a read-only file without complaint, so the file itself is checked.
fn is_read_only(path: &Path) -> bool {
    // Replacing a link leaves what it points to as it is.
    path.symlink_metadata().is_ok_and(|found| {
        found.is_file() && (found.permissions().readonly() || sys::denies_writing(path))
    })
}

pub(super) fn is_taken(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

pub(super) fn exists(path: &Path) -> io::Error {
    io::Error::new(io::ErrorKind::AlreadyExists, format!("{} exists", path.display()))
}

/// Renames a file, unless its new name is taken.
///
/// Making a link fails on a taken name even between hosts that do not see each other's locks. Where
/// a file system has no links, the folder's lock is the only guard.
pub(super) fn rename_to_free_name(from: &Path, to: &Path) -> io::Result<()> {
    match fs::hard_link(from, to) {
        Ok(()) => {
            discard(from);
            Ok(())
        }
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists || is_taken(to) => {
            Err(exists(to))
        }
        Err(_) => fs::rename(from, to),
    }
}

/// For a save that may replace nothing, and has just made the single file or the index. Takes that
/// away again if a save on another host has made the other one.
///
/// If each finds the other, the single file gives way at once and the index waits for that. Readers
/// prefer the single file, so an index that loses is never seen.
pub(super) fn give_way_to_rival(target: &Target, sharded: bool) -> io::Result<()> {
    let (ours, theirs) =
        if sharded { (target.index(), target.file()) } else { (target.file(), target.index()) };
    let deadline = Instant::now() + if sharded { RIVAL_GIVES_WAY_WITHIN } else { Duration::ZERO };
    while is_taken(&theirs) {
        if Instant::now() >= deadline {
            discard(&ours);
            return Err(exists(&theirs));
        }
        thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}
