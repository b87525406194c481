//! Putting new files in the place of an earlier checkpoint.
//!
//! A reader of the path `X` takes the file `X` if there is one, and else the index `X.index.json`.
//! New shards never take the names of old ones, so one step always changes what it sees:
//!
//! | Earlier | New | The step |
//! |---|---|---|
//! | anything | one file | renaming the file to `X` |
//! | shards | shards | renaming the index |
//! | one file | shards | removing `X`, once the index is in place |
//!
//! Until then the new files have hidden names: see [`Draft`](super::Draft). Shards that are not
//! yet, or no longer, in the index are noted in a [`Journal`](super::journal::Journal). Once the old
//! shards are gone, the new ones take over the usual names, which other tools know how to clear away.

use std::collections::BTreeSet;
use std::fs::{self, File, Metadata, OpenOptions};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::path::Path;
use std::time::SystemTime;

use super::earlier::is_taken;
use crate::error::{CheckpointLeft, Error, ErrorKind, Result};
use crate::store::{Index, StorePath, Target};

/// The files that the index at `path` lists, or `None` if what is there is no index.
pub(super) fn listed_shards(path: &Path) -> Result<Option<BTreeSet<String>>> {
    match path.metadata() {
        Ok(found) if found.is_file() => {}
        Err(error) if !is_absent(&error) => return Err(error.into()),
        _ => return Ok(None),
    }
    match Index::read(&StorePath::local(path).open()?) {
        Ok(index) => Ok(Some(index.weight_map.into_values().collect())),
        Err(error) if error.kind() == ErrorKind::Io => Err(error),
        Err(_) => Ok(None),
    }
}

/// Names for `count` shards that neither a file nor the `earlier` index uses.
pub(super) fn free_shard_names(
    target: &Target,
    count: usize,
    earlier: &BTreeSet<String>,
) -> Vec<String> {
    let taken = |name: &String| earlier.contains(name) || is_taken(&target.folder.join(name));
    let mut names = target.shard_names(count, "");
    while names.iter().any(taken) {
        names = target.shard_names(count, &format!("-{:08x}", random() as u32));
    }
    names
}

pub(crate) fn random() -> u64 {
    // A forked process inherits the hasher's keys.
    RandomState::new().hash_one((std::process::id(), SystemTime::now()))
}

/// The owner and mode of the earlier checkpoint, if there is one.
pub(super) fn earlier_access(target: &Target) -> Option<Metadata> {
    target.file().metadata().or_else(|_| target.index().metadata()).ok().filter(Metadata::is_file)
}

/// Opens a file to write, with the owner and mode of `like`, or else as the umask has it.
#[cfg_attr(not(unix), allow(unused_variables))]
pub(super) fn create(
    path: &Path,
    options: &mut OpenOptions,
    like: Option<&Metadata>,
) -> io::Result<File> {
    #[cfg(unix)]
    if let Some(like) = like {
        use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};

        // Behind a link there may be a read-only file, whose mode would stop the next save.
        let mode = (like.mode() & 0o777) | 0o200;
        // Private from the start, in case the earlier file was.
        let file = options.write(true).mode(mode & 0o700).open(path)?;
        // Only root may give a file away, and some mounts have no owners or modes at all.
        let _ = fchown(&file, Some(like.uid()), Some(like.gid()))
            .or_else(|_| fchown(&file, None, Some(like.gid())));
        let _ = file.set_permissions(fs::Permissions::from_mode(mode));
        return Ok(file);
    }
    options.write(true).open(path)
}

/// Fills a small file.
pub(super) fn put(mut file: &File, bytes: impl AsRef<[u8]>, sync: bool) -> io::Result<()> {
    file.write_all(bytes.as_ref())?;
    if sync { file.sync_all() } else { Ok(()) }
}

fn is_absent(error: &io::Error) -> bool {
    // A file's name can be valid while that of its index is too long.
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::InvalidFilename)
}

pub(super) fn remove(path: &Path) -> io::Result<()> {
    fs::remove_file(path).or_else(|error| if is_absent(&error) { Ok(()) } else { Err(error) })
}

/// Removes a file that no checkpoint needs. If that fails, only disk space is lost.
pub(super) fn discard(path: &Path) {
    if let Err(error) = remove(path) {
        log::warn!("cannot remove {}: {error}", path.display());
    }
}

/// Makes renames and removals last. Windows and some mounts cannot open or sync a folder.
pub(super) fn sync_folder(folder: &Path) -> Result<()> {
    use io::ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
    match File::open(folder).and_then(|folder| folder.sync_all()) {
        Err(error) if matches!(error.kind(), InvalidInput | PermissionDenied | Unsupported) => {
            Ok(())
        }
        outcome => outcome.map_err(|error| failed("sync", folder, error)),
    }
}

pub(super) fn failed(action: &str, path: &Path, error: io::Error) -> Error {
    Error::from(error).context(format_args!("cannot {action} {}", path.display()))
}

/// For a failure that comes too late to leave the earlier checkpoint.
pub(super) fn unfinished(error: Error) -> Error {
    error.leaving(CheckpointLeft::New)
}
