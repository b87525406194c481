//! The files of a save that is not yet committed.

use std::fs::{self, File, Metadata, OpenOptions};
use std::io;
use std::path::{Path, PathBuf};

use super::journal::Journal;
use super::lock::FolderLock;
use super::{
    IndexText, create, discard, earlier_access, failed, free_shard_names, listed_shards, put,
    random, remove, sync_folder, unfinished,
};
use crate::checkpoint::write::target::Target;
use crate::error::Result;

const HEAD: &str = "head";
const JOURNAL: &str = "journal";

/// Hidden files beside the target, called `.paramtree-ID-PART.tmp`. Dropping it removes them.
///
/// The head becomes the single file or the index. It is locked for as long as the save lives, which
/// is how others tell its files from those of a process that died.
pub struct Draft<'a> {
    target: &'a Target,
    id: u64,
    head: File,
    shards: usize,
    access: Option<Metadata>,
    sync: bool,
}

/// One change to the folder. A kill can come between any two.
pub(super) enum Step {
    Rename(PathBuf, PathBuf),
    Remove(PathBuf),
    Sync,
}

/// The steps of a commit.
pub(super) struct Plan {
    /// The last of these changes what readers see.
    pub switch: Vec<Step>,
    pub rest: Vec<Step>,
}

impl<'a> Draft<'a> {
    pub fn begin(target: &'a Target, sync: bool) -> Result<Self> {
        // Under the lock, no sweep can meet a head that is made but not yet locked.
        let lock = FolderLock::acquire(&target.folder);
        if lock.is_some() {
            sweep(&target.folder);
        }
        let (id, access) = (random(), earlier_access(target));
        let head = create_new(&part_path(&target.folder, id, HEAD), access.as_ref())?;
        // Where files cannot be locked, nobody sweeps.
        let _ = head.try_lock();
        Ok(Self { target, id, head, shards: 0, access, sync })
    }

    /// The file to fill if there are no shards.
    pub fn head(&self) -> &File {
        &self.head
    }

    pub fn add_shard(&mut self) -> io::Result<File> {
        self.shards += 1;
        create_new(&self.path(self.shards), self.access.as_ref())
    }

    pub fn commit(self, index: IndexText<'_>) -> Result<()> {
        let _lock = FolderLock::acquire(&self.target.folder);
        let settle = || Journal::settle(&self.path(JOURNAL));
        let switched = self.plan(index).and_then(|plan| self.run(&plan.switch).map(|()| plan.rest));
        let rest = switched.inspect_err(|_| settle())?;
        // A power cut could still bring the earlier index back, so after a failure its shards stay.
        self.run(&rest).map_err(unfinished)?;
        settle();
        Ok(())
    }

    /// Writes the index and the journal, and lists the steps that remain.
    pub(super) fn plan(&self, index: IndexText<'_>) -> Result<Plan> {
        let Self { target, shards, .. } = *self;
        let replace_file = Step::Rename(self.path(HEAD), target.file());
        let mut rest = vec![Step::Sync];
        let earlier = match listed_shards(&target.index())? {
            None if shards == 0 => return Ok(Plan { switch: vec![replace_file], rest }),
            earlier => earlier.unwrap_or_default(),
        };

        let mut journal = Journal::new(target.name.clone());
        for name in &earlier {
            journal.note(name, &target.folder.join(name));
        }
        let mut switch = vec![Step::Sync];
        if shards == 0 {
            switch.push(replace_file);
            rest.extend([Step::Remove(target.index()), Step::Sync]);
        } else {
            let names = free_shard_names(target, shards, &earlier);
            put(&self.head, index(&names), self.sync)?;
            for (n, name) in (1..).zip(&names) {
                journal.note(name, &self.path(n));
                switch.push(Step::Rename(self.path(n), target.folder.join(name)));
            }
            switch.extend([Step::Sync, Step::Rename(self.path(HEAD), target.index())]);
            let hides_index = target.file().exists() && !target.named_by_index;
            if hides_index {
                switch.extend([Step::Sync, Step::Remove(target.file())]);
            } else {
                rest.extend([Step::Remove(target.file()), Step::Sync]);
            }
        }
        journal.write(&self.path(JOURNAL), self.sync)?;
        Ok(Plan { switch, rest })
    }

    pub(super) fn run(&self, steps: &[Step]) -> Result<()> {
        steps.iter().try_for_each(|step| match step {
            Step::Rename(from, to) => fs::rename(from, to).map_err(|error| {
                failed("rename (`Save::atomic(false)` does without) a file to", to, error)
            }),
            Step::Remove(path) => remove(path).map_err(|error| failed("remove", path, error)),
            Step::Sync if self.sync => sync_folder(&self.target.folder),
            Step::Sync => Ok(()),
        })
    }

    fn path(&self, part: impl std::fmt::Display) -> PathBuf {
        part_path(&self.target.folder, self.id, part)
    }

    /// Leaves everything as the death of the process would.
    #[cfg(test)]
    pub(super) fn abandon(self) {
        self.head.unlock().unwrap();
        std::mem::forget(self);
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        (1..=self.shards).for_each(|n| discard(&self.path(n)));
        discard(&self.path(HEAD));
    }
}

fn create_new(path: &Path, like: Option<&Metadata>) -> io::Result<File> {
    create(path, OpenOptions::new().create_new(true), like)
}

fn part_path(folder: &Path, id: u64, part: impl std::fmt::Display) -> PathBuf {
    folder.join(format!(".paramtree-{id:016x}-{part}.tmp"))
}

/// The id and the part in a name that [`part_path`] made.
fn parse_part(name: &str) -> Option<(u64, &str)> {
    let (id, part) = name.strip_prefix(".paramtree-")?.strip_suffix(".tmp")?.split_once('-')?;
    let ours = id.len() == 16 && ([HEAD, JOURNAL].contains(&part) || part.parse::<usize>().is_ok());
    u64::from_str_radix(id, 16).ok().filter(|_| ours).map(|id| (id, part))
}

/// Removes what dead saves left in the folder, whatever their targets were.
fn sweep(folder: &Path) {
    let is_dead = |id| match File::open(part_path(folder, id, HEAD)) {
        Ok(head) => head.try_lock_shared().is_ok(),
        Err(error) => error.kind() == io::ErrorKind::NotFound,
    };
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        if let Some((id, part)) = entry.file_name().to_str().and_then(parse_part)
            && entry.file_type().is_ok_and(|kind| kind.is_file())
            && is_dead(id)
        {
            match part {
                JOURNAL => Journal::settle(&entry.path()),
                _ => discard(&entry.path()),
            }
        }
    }
}
