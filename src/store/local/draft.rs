//! The files of a save that is not yet committed.

use std::cell::OnceCell;
use std::fs::{self, File, Metadata, OpenOptions};
use std::io;
use std::path::{Path, PathBuf};

use super::earlier::{
    check_replaceable, give_way_to_rival, is_taken, remove_other_index, rename_to_free_name,
};
use super::journal::Journal;
use super::leftovers::{HEAD, JOURNAL, host_id, new_id, part_path, sweep_if_due};
use super::lock::FolderLock;
use super::replace::{
    create, discard, earlier_access, failed, free_shard_names, listed_shards, put, remove,
    sync_folder, unfinished,
};
use crate::error::Result;
use crate::store::IndexText;
use crate::store::target::Target;

/// Hidden files beside the target, called `.paramtree-ID-PART.tmp`. Dropping it removes them.
///
/// The head becomes the single file or the index. It is locked for as long as the save lives, which
/// is how others on this host tell its files from those of a process that died.
pub struct Draft<'a> {
    target: &'a Target,
    id: String,
    head: File,
    shards: usize,
    /// The names that the commit has given the shards.
    names: OnceCell<Vec<String>>,
    access: Option<Metadata>,
}

/// One change to the folder. A kill can come between any two.
pub(super) enum Step {
    Rename(PathBuf, PathBuf),
    /// A rename that fails if its new name is taken.
    Add(PathBuf, PathBuf),
    Link(PathBuf, PathBuf),
    GiveWayToRival,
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
    pub fn begin(target: &'a Target) -> Result<Self> {
        // Under the lock, no sweep can meet a head that is made but not yet locked.
        let lock = FolderLock::acquire(&target.folder);
        let host = lock.as_ref().and_then(|lock| host_id(&target.folder, lock));
        if let Some(lock) = &lock {
            sweep_if_due(&target.folder, host.as_deref(), lock);
        }
        let (id, access) = (new_id(host.as_deref()), earlier_access(target));
        let head = create_new(&part_path(&target.folder, &id, HEAD), access.as_ref())?;
        // Where files cannot be locked, the id names no host.
        let _ = head.try_lock();
        Ok(Self { target, id, head, shards: 0, names: OnceCell::new(), access })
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
        check_replaceable(self.target)?;
        let plan = self.plan(index).inspect_err(|_| discard(&self.path(JOURNAL)))?;
        self.finish(&plan.switch, &plan.rest)?;
        remove_other_index(self.target).map_err(unfinished)?;
        // The checkpoint is whole under either set of names, so a failure here loses nothing.
        let renamed = self.plan_usual_names(index).and_then(|steps| match steps.split_last() {
            Some((sync, switch)) => self.finish(switch, std::slice::from_ref(sync)),
            None => Ok(()),
        });
        renamed.unwrap_or_else(|error| log::debug!("the shards may keep their suffixes: {error}"));
        Ok(())
    }

    /// After a commit: the steps that give its shards the usual names, if they lack them and those
    /// are free by now. Each gets its second name as a link, and then the index changes over.
    pub(super) fn plan_usual_names(&self, index: IndexText<'_>) -> Result<Vec<Step>> {
        let (target, usual) = (self.target, self.target.shard_names(self.shards, ""));
        if usual.is_empty() || usual.iter().any(|name| is_taken(&target.folder.join(name))) {
            return Ok(Vec::new());
        }
        let (mut journal, mut steps) = (Journal::new(target.name.clone()), Vec::new());
        let listed = listed_shards(&target.index())?.unwrap_or_default();
        // Without a lock, another host may have replaced the index by now.
        if !listed.iter().eq(self.names.get().into_iter().flatten()) {
            return Ok(Vec::new());
        }
        for (own, usual) in listed.iter().zip(&usual) {
            let path = target.folder.join(own);
            journal.note_new(own, &path);
            journal.note_new(usual, &path);
            steps.push(Step::Link(path, target.folder.join(usual)));
        }
        put(&create_new(&self.path(HEAD), self.access.as_ref())?, index(&usual)?, target.sync)?;
        journal.write(&self.path(JOURNAL), target.sync)?;
        steps.extend([Step::Sync, Step::Rename(self.path(HEAD), target.index()), Step::Sync]);
        Ok(steps)
    }

    /// Runs the steps, and removes the shards that the index then does not list.
    pub(super) fn finish(&self, switch: &[Step], rest: &[Step]) -> Result<()> {
        let settle = || Journal::settle(&self.path(JOURNAL));
        self.run(switch).inspect_err(|_| settle())?;
        // A power cut could still bring the earlier index back, so after a failure its shards stay.
        self.run(rest).map_err(unfinished)?;
        settle();
        Ok(())
    }

    /// Writes the index and the journal, and lists the steps that remain.
    pub(super) fn plan(&self, index: IndexText<'_>) -> Result<Plan> {
        let Self { target, shards, .. } = *self;
        let put_head = |path| match target.may_replace {
            true => vec![Step::Rename(self.path(HEAD), path)],
            false => vec![Step::Add(self.path(HEAD), path), Step::GiveWayToRival],
        };
        let mut rest = vec![Step::Sync];
        let earlier = if target.may_replace { listed_shards(&target.index())? } else { None };
        let earlier = match earlier {
            None if shards == 0 => return Ok(Plan { switch: put_head(target.file()), rest }),
            earlier => earlier.unwrap_or_default(),
        };

        let mut journal = Journal::new(target.name.clone());
        for name in &earlier {
            journal.note_earlier(name, &target.folder.join(name));
        }
        let mut switch = vec![Step::Sync];
        if shards == 0 {
            switch.extend(put_head(target.file()));
            rest.extend([Step::Remove(target.index()), Step::Sync]);
        } else {
            let names = self.names.get_or_init(|| free_shard_names(target, shards, &earlier));
            put(&self.head, index(names)?, self.target.sync)?;
            for (n, name) in (1..).zip(names) {
                journal.note_new(name, &self.path(n));
                switch.push(Step::Add(self.path(n), target.folder.join(name)));
            }
            switch.push(Step::Sync);
            switch.extend(put_head(target.index()));
            if target.may_replace {
                let hides_index = target.file().exists() && target.index_name.is_none();
                if hides_index {
                    switch.extend([Step::Sync, Step::Remove(target.file())]);
                } else {
                    rest.extend([Step::Remove(target.file()), Step::Sync]);
                }
            }
        }
        journal.write(&self.path(JOURNAL), self.target.sync)?;
        Ok(Plan { switch, rest })
    }

    pub(super) fn run(&self, steps: &[Step]) -> Result<()> {
        let not_renamed = |to, error: io::Error| match error.kind() {
            io::ErrorKind::AlreadyExists => error.into(),
            _ => failed("rename (`Save::atomic(false)` does without) a file to", to, error),
        };
        steps.iter().try_for_each(|step| match step {
            Step::Rename(from, to) => fs::rename(from, to).map_err(|e| not_renamed(to, e)),
            Step::Add(from, to) => rename_to_free_name(from, to).map_err(|e| not_renamed(to, e)),
            Step::Link(from, to) => Ok(fs::hard_link(from, to)?),
            Step::GiveWayToRival => Ok(give_way_to_rival(self.target, self.shards > 0)?),
            Step::Remove(path) => remove(path).map_err(|error| failed("remove", path, error)),
            Step::Sync if self.target.sync => sync_folder(&self.target.folder),
            Step::Sync => Ok(()),
        })
    }

    fn path(&self, part: impl std::fmt::Display) -> PathBuf {
        part_path(&self.target.folder, &self.id, part)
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
