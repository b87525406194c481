//! Verifying the CRC of a stored blob whose parts are read by many threads, in any order.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Mutex;

use crc32fast::Hasher;

use super::BLOCK;
use crate::catalog::{Blob, Catalog};
use crate::error::{Result, bail};
use crate::memory::{grow_to, lock};
use crate::store::Input;

/// A blob is verified as soon as no more of it than this is unread, which leaves room for an
/// array's header.
const NEARLY_READ: u64 = 64 << 10;

/// Reading a shorter part again is faster than combining its checksum with the others.
const SHORTEST_PART: usize = 4 << 10;

/// Which blobs of an open checkpoint are known to be sound, so that none is read twice for that.
#[derive(Default)]
pub(crate) struct Verified(Mutex<HashSet<usize>>);

impl Verified {
    pub(super) fn contains(&self, blob: usize) -> bool {
        lock(&self.0).contains(&blob)
    }

    pub(super) fn insert(&self, blob: usize) {
        lock(&self.0).insert(blob);
    }
}

/// The checksums of what one session has read of the blobs that are not verified yet.
#[derive(Default)]
pub(super) struct Checksums(Mutex<HashMap<usize, Tally>>);

#[derive(Default)]
struct Tally {
    bytes: u64,
    parts: Vec<(Range<u64>, Hasher)>,
}

impl Checksums {
    /// Takes note of `bytes` from `offset` of a stored blob. The call that completes it verifies it.
    pub fn note(&self, catalog: &Catalog, index: usize, offset: u64, bytes: &[u8]) -> Result<()> {
        let (blob, len) = (&catalog.blobs[index], bytes.len() as u64);
        if blob.crc.is_none() {
            return Ok(());
        } else if len == blob.len {
            return compare(&catalog.inputs[blob.input], blob, crc32fast::hash(bytes));
        } else if catalog.verified.contains(index) {
            return Ok(());
        }
        let completes = len + NEARLY_READ >= blob.len;
        let part = (completes || bytes.len() >= SHORTEST_PART).then(|| {
            let mut hasher = Hasher::new();
            hasher.update(bytes);
            (offset..offset + len, hasher)
        });

        let mut tallies = lock(&self.0);
        let tally = tallies.entry(index).or_default();
        let unread = blob.len.saturating_sub(tally.bytes);
        // A call that is verifying the blob by now has left its count behind.
        if tally.bytes > 0 && unread <= NEARLY_READ {
            return Ok(());
        }
        tally.bytes += len;
        tally.parts.extend(part);
        if unread.saturating_sub(len) > NEARLY_READ {
            return Ok(());
        }
        let parts = std::mem::take(&mut tally.parts);
        drop(tallies);
        verify(catalog, index, parts)?;
        lock(&self.0).remove(&index);
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.0).is_empty()
    }

    /// Verifies a blob of which only a part was read, by reading the rest.
    pub fn verify_rest(&self, catalog: &Catalog, index: usize) -> Result<()> {
        let Some(tally) = lock(&self.0).remove(&index) else { return Ok(()) };
        if catalog.verified.contains(index) { Ok(()) } else { verify(catalog, index, tally.parts) }
    }
}

fn verify(catalog: &Catalog, index: usize, parts: Vec<(Range<u64>, Hasher)>) -> Result<()> {
    let blob = &catalog.blobs[index];
    let input = &catalog.inputs[blob.input];
    compare(input, blob, combine(input, blob, parts)?)?;
    catalog.verified.insert(index);
    Ok(())
}

/// The CRC of the whole blob, from those of `parts` and from reading what lies between them.
fn combine(input: &Input, blob: &Blob, mut parts: Vec<(Range<u64>, Hasher)>) -> Result<u32> {
    parts.sort_unstable_by_key(|(range, _)| range.start);
    parts.push((blob.len..blob.len, Hasher::new()));
    let (mut whole, mut done, mut buffer) = (Hasher::new(), 0, Vec::new());
    for (range, part) in parts {
        while done < range.start {
            let gap = grow_to(&mut buffer, (range.start - done).min(BLOCK as u64) as usize)?;
            input.read_at(blob.start + done, gap)?;
            whole.update(gap);
            done += gap.len() as u64;
        }
        // A part that overlaps the one before it is left out.
        if done == range.start {
            whole.combine(&part);
            done = range.end;
        }
    }
    Ok(whole.finalize())
}

pub(super) fn compare(input: &Input, blob: &Blob, found: u32) -> Result<()> {
    if let Some(recorded) = blob.crc.filter(|&recorded| recorded != found) {
        bail!(
            Format,
            "{input} is damaged: the data at byte {} has the checksum {found:08x}, \
             and the archive records the CRC {recorded:08x}",
            blob.start
        );
    }
    Ok(())
}
