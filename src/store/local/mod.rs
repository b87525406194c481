//! Files on this machine. [`replace`] tells how a save commits.

mod draft;
mod earlier;
mod file;
mod journal;
mod leftovers;
mod lock;
mod output;
mod overwrite;
mod replace;
#[cfg(test)]
mod tests;

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use self::draft::Draft;
pub(super) use self::file::{LocalFile, Mapping, Stamp};
use self::output::Output;
use self::overwrite::overwrite;
#[cfg(any(feature = "mpi", feature = "remote"))]
pub(crate) use self::replace::random;
use self::replace::{failed, remove, sync_folder};
use super::{Files, Input, Kind, Store, Target};
use crate::error::Result;

pub(super) struct Local;

impl Store for Local {
    fn kind(&self, path: &Path) -> io::Result<Kind> {
        Ok(match path.metadata()? {
            found if found.is_file() => Kind::File,
            found if found.is_dir() => Kind::Folder,
            _ => Kind::Other,
        })
    }

    fn is_link(&self, path: &Path) -> bool {
        path.is_symlink()
    }

    fn stamp(&self, path: &Path) -> Option<Stamp> {
        path.metadata().ok().map(Stamp::from)
    }

    #[cfg(unix)]
    fn identity(&self, path: &Path) -> Option<String> {
        use std::os::unix::fs::MetadataExt;
        // Some mounts do not number their files.
        let found = path.metadata().ok().filter(|found| found.ino() != 0)?;
        Some(format!("{:?}", (found.dev(), found.ino(), found.len(), found.modified())))
    }

    #[cfg(not(unix))]
    fn identity(&self, path: &Path) -> Option<String> {
        Some(format!("{:?}", path.canonicalize().ok()?))
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<PathBuf>> {
        folder.read_dir()?.map(|entry| Ok(entry?.path())).collect()
    }

    fn open(&self, path: &Path) -> Result<Input> {
        Ok(Input::from_file(path.display(), LocalFile::open(path)?))
    }

    fn check_replaceable(&self, target: &Target) -> Result<()> {
        Ok(earlier::check_replaceable(target)?)
    }

    fn write(&self, target: &Target, files: Files<'_>) -> Result<()> {
        let Files { least_lens, sharded, write, index, wait_for_turn } = files;
        let mut fill = |n: usize, file: &File| -> Result<()> {
            // Reserving space sets a file's length. With no rename to follow, a file whose save
            // was killed would then look whole.
            let reserve = if target.atomic { least_lens[n] } else { 0 };
            let mut output = Output::new(file, reserve, target.sync)?;
            write(n, &mut output)?;
            Ok(output.finish()?)
        };
        create_folder(target)?;
        let shards = if sharded { least_lens.len() } else { 0 };
        if !target.atomic {
            wait_for_turn()?;
            return overwrite(target, shards, fill, index);
        }
        let mut draft = Draft::begin(target)?;
        match shards {
            0 => fill(0, draft.head())?,
            _ => (0..shards).try_for_each(|n| fill(n, &draft.add_shard()?))?,
        }
        wait_for_turn()?;
        draft.commit(index)
    }

    fn remove(&self, path: &Path) -> Result<()> {
        let is_folder = path.symlink_metadata().is_ok_and(|found| found.is_dir());
        let removed = if is_folder { fs::remove_dir(path) } else { remove(path) };
        removed.map_err(|error| failed("remove", path, error))
    }
}

/// Makes the target's folder and its missing parents.
fn create_folder(Target { folder, sync, .. }: &Target) -> Result<()> {
    let missing = folder.ancestors().take_while(|folder| !folder.is_dir());
    let changed: Vec<_> = missing.filter_map(Path::parent).collect();
    if !changed.is_empty() {
        // To a caller, `AlreadyExists` means that a checkpoint is there.
        fs::create_dir_all(folder).map_err(|error| match error.kind() {
            io::ErrorKind::AlreadyExists => {
                failed("create", folder, io::ErrorKind::NotADirectory.into())
            }
            _ => failed("create", folder, error),
        })?;
    }
    changed.into_iter().filter(|_| *sync).try_for_each(sync_folder)
}
