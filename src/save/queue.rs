//! Keeping this process's saves to one checkpoint in the order in which they started.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use std::process;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Condvar, Mutex, PoisonError};
use std::thread::{self, ThreadId};

use crate::error::{Result, bail};
use crate::memory::lock;

/// The saves that have not ended, each with the thread that writes it once one does.
static QUEUE: Mutex<BTreeMap<Place, Option<ThreadId>>> = Mutex::new(BTreeMap::new());
static ENDED: Condvar = Condvar::new();

/// Sorts the saves of one checkpoint together, the earliest first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    /// A forked child inherits the queue, but not the threads that would empty it.
    process: u32,
    file: PathBuf,
    number: u64,
}

impl Place {
    /// The place before all saves to `file`.
    fn front(file: &Path) -> Self {
        Self { process: process::id(), file: one_spelling(file), number: 0 }
    }

    fn with_number(&self, number: u64) -> Self {
        Self { number, ..self.clone() }
    }
}

/// A save's place in the queue. Dropping it lets the next one commit.
#[derive(Debug)]
pub(super) struct Ticket(Place);

impl Ticket {
    /// Queues a save of the checkpoint whose single file would be `file`, an absolute path.
    pub fn take(file: &Path) -> Result<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let front = Place::front(file);
        let mut queue = lock(&QUEUE);
        let place = front.with_number(NEXT.fetch_add(1, Ordering::Relaxed));
        if queue.range(&front..&place).any(|(_, &writer)| writer == Some(thread::current().id())) {
            bail!(
                InvalidInput,
                "this is the progress callback of an earlier save to that path, so each would \
                 wait for the other"
            );
        }
        queue.insert(place.clone(), None);
        Ok(Self(place))
    }

    /// Notes that this thread writes the save, and so runs its callback.
    pub fn begin_writing(&self) {
        lock(&QUEUE).insert(self.0.clone(), Some(thread::current().id()));
    }

    /// Whether a save to `file` started before this one, and has not ended.
    pub fn is_behind(&self, file: &Path) -> bool {
        let front = Place::front(file);
        lock(&QUEUE).range(&front..&front.with_number(self.0.number)).next().is_some()
    }

    /// Waits until each earlier save of this checkpoint has committed or failed.
    pub fn wait_for_earlier(&self) {
        let front = self.0.with_number(0);
        let queue =
            ENDED.wait_while(lock(&QUEUE), |queue| queue.range(&front..&self.0).next().is_some());
        drop(queue.unwrap_or_else(PoisonError::into_inner));
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        lock(&QUEUE).remove(&self.0);
        ENDED.notify_all();
    }
}

/// What a queued save makes of a path that may not exist yet.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Planned {
    File,
    Folder,
}

/// What the absolute `path` will be once the queued saves have ended, if one writes at or below it.
pub(super) fn planned(path: &Path) -> Option<Planned> {
    if lock(&QUEUE).is_empty() {
        return None;
    }
    let front = Place::front(path);
    let queue = lock(&QUEUE);
    let (next, _) = queue.range(&front..).next().filter(|(it, _)| it.process == front.process)?;
    let below = next.file.strip_prefix(&front.file).ok()?;
    Some(if below.as_os_str().is_empty() { Planned::File } else { Planned::Folder })
}

/// The same for each path to one file. The last part is not followed, since a save replaces a link.
fn one_spelling(file: &Path) -> PathBuf {
    let folder = file.parent().unwrap_or(file);
    let mut path = folder.canonicalize().unwrap_or_else(|_| once_created(folder));
    path.extend(file.file_name());
    if cfg!(any(windows, target_os = "macos")) {
        // Their usual file systems ignore case.
        path = path.to_string_lossy().to_lowercase().into();
    }
    path
}

/// The canonical path that `folder` will have once its missing parts are made.
fn once_created(folder: &Path) -> PathBuf {
    let mut path = PathBuf::new();
    for part in folder.components() {
        if part == Component::ParentDir {
            path.pop();
        } else {
            path.push(part);
        }
        if let Component::Normal(_) = part {
            path = path.canonicalize().unwrap_or(path);
        }
    }
    path
}
