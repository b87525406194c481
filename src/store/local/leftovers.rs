//! The names of a draft's files, and the removal of those whose save has died.
//!
//! A live save holds a lock on its head. Some shared file systems show a lock only to the host that
//! took it, so a draft's name says which host that was. To any other host, only age shows that the
//! save is dead.

use std::collections::BTreeMap;
use std::fs::{self, DirEntry, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, SystemTime};

use super::journal::Journal;
use super::lock::FolderLock;
use super::replace::{discard, random};
use crate::memory::lock;
use crate::sys;

pub(super) const HEAD: &str = "head";
pub(super) const JOURNAL: &str = "journal";

/// Another host's draft is dead once none of its files has changed for this long.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 60 * 60);

/// The entries of a folder that a process lists for each save, on average.
const ENTRIES_PER_SAVE: usize = 100;

/// A folder of this many entries takes about as long to list as a process takes to start.
const LARGE_FOLDER: usize = 8192;

/// Roughly what an entry adds to the size of its folder.
const ENTRY_BYTES: u64 = 32;

/// The file for one part of the draft `id`: its head, its journal or a numbered shard.
pub(super) fn part_path(folder: &Path, id: &str, part: impl std::fmt::Display) -> PathBuf {
    folder.join(format!(".paramtree-{id}-{part}.tmp"))
}

/// The id and the part in a name that [`part_path`] made.
fn parse_part(name: &str) -> Option<(&str, &str)> {
    let (id, part) = name.strip_prefix(".paramtree-")?.strip_suffix(".tmp")?.split_once('-')?;
    let is_id = id.len() >= 16 && id.bytes().all(|c| c.is_ascii_hexdigit());
    let is_part = [HEAD, JOURNAL].contains(&part) || part.parse::<usize>().is_ok();
    (is_id && is_part).then_some((id, part))
}

/// An id for a new draft. It starts with `host`, or with zeros that no host takes for its own.
pub(super) fn new_id(host: Option<&str>) -> String {
    format!("{:0>16}{:016x}", host.unwrap_or_default(), random())
}

/// Sixteen digits that processes have in common only if they see each other's locks in `folder`.
pub(super) fn host_id(folder: &Path, lock: &FolderLock) -> Option<String> {
    // Machines that were cloned from one image may have one name.
    static BOOT: LazyLock<Option<Vec<u8>>> =
        LazyLock::new(|| fs::read("/proc/sys/kernel/random/boot_id").ok());
    if !lock.is_enforced() {
        return None;
    }
    let mut hasher = DefaultHasher::new();
    (sys::host_name()?, &*BOOT).hash(&mut hasher);
    // Two mounts of one share may each keep their own locks.
    #[cfg(unix)]
    std::os::unix::fs::MetadataExt::dev(&folder.metadata().ok()?).hash(&mut hasher);
    #[cfg(not(unix))]
    let _ = folder;
    Some(format!("{:016x}", hasher.finish()))
}

/// Removes what dead saves left in the folder, whatever their targets were.
///
/// Listing the folder at each save would take time quadratic in the files that are saved there. So
/// the more entries a sweep finds, the more of this process's saves pass before the next.
pub(super) fn sweep_if_due(folder: &Path, host: Option<&str>, held: &FolderLock) {
    static SAVES_TO_SKIP: Mutex<BTreeMap<PathBuf, usize>> = Mutex::new(BTreeMap::new());
    if let Some(saves @ 1..) = lock(&SAVES_TO_SKIP).get_mut(folder) {
        *saves -= 1;
        return;
    }
    // A process that saves only once has no count to go by, so chance spreads the work: the larger
    // a folder, the more rarely it is listed to its end.
    let entries = folder.metadata().map_or(0, |found| found.len() / ENTRY_BYTES);
    let to_the_end = random() % entries.max(1) < LARGE_FOLDER as u64;
    let limit = if to_the_end { usize::MAX } else { LARGE_FOLDER };
    match sweep(folder, limit, host, held) / ENTRIES_PER_SAVE {
        0 => lock(&SAVES_TO_SKIP).remove(folder),
        saves => lock(&SAVES_TO_SKIP).insert(folder.into(), saves),
    };
}

/// Returns the number of entries that it read. On reaching `limit`, it gives up.
fn sweep(folder: &Path, limit: usize, host: Option<&str>, held: &FolderLock) -> usize {
    let (mut entries, mut drafts) = (0, BTreeMap::<String, Vec<DirEntry>>::new());
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        entries += 1;
        if entries == limit {
            return entries;
        }
        if let Some((id, _)) = entry.file_name().to_str().and_then(parse_part)
            && entry.file_type().is_ok_and(|kind| kind.is_file())
        {
            drafts.entry(id.into()).or_default().push(entry);
        }
    }
    for (id, parts) in drafts {
        let is_abandoned =
            || held.time().is_some_and(|now| parts.iter().all(|part| is_old(part, now)));
        if (host.is_some_and(|host| id.starts_with(host)) || is_abandoned())
            && is_unlocked(&part_path(folder, &id, HEAD))
        {
            let journal = part_path(folder, &id, JOURNAL);
            for path in parts.iter().map(DirEntry::path) {
                if path == journal { Journal::settle(&path) } else { discard(&path) }
            }
        }
    }
    entries
}

fn is_old(part: &DirEntry, now: SystemTime) -> bool {
    let changed = part.metadata().and_then(|found| found.modified());
    changed.is_ok_and(|changed| now.duration_since(changed).is_ok_and(|age| age > ABANDONED_AFTER))
}

fn is_unlocked(head: &Path) -> bool {
    match File::open(head) {
        Ok(head) => head.try_lock_shared().is_ok(),
        Err(error) => error.kind() == io::ErrorKind::NotFound,
    }
}
