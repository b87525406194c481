//! Tar archives, as far as finding where each file's bytes lie.

use std::io::{self, Read, Seek, SeekFrom};

use rawzip::ReaderAt;
use tar::{Archive, EntryType};

use crate::catalog::Blob;
use crate::error::{Error, Quoted, Result, bail, err};
use crate::format::Budget;
use crate::format::zip::Member;
use crate::limits;
use crate::store::Input;

/// Lists the regular files of an archive. They lie inside it. Links are not followed.
pub(in crate::format) fn members(input: &Input, budget: &Budget) -> Result<Vec<Member>> {
    let mut archive = Archive::new(Headers { input, budget, position: 0 });
    let mut members = Vec::new();
    for entry in archive.entries_with_seek().map_err(damaged)? {
        let entry = entry.map_err(damaged)?;
        let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
        if entry.header().entry_type() == EntryType::GNUSparse {
            bail!(Format, "{} is stored as a sparse file; unpack the archive", Quoted(&name));
        }
        let blob = Blob::stored(entry.raw_file_position(), entry.size());
        input.require(blob.end())?;
        if members.len() == limits::TENSORS {
            bail!(Limit, "the tar archive has more than the limit of {} files", limits::TENSORS);
        }
        if matches!(entry.header().entry_type(), EntryType::Regular | EntryType::Continuous) {
            members.push(Member { name, blob });
        }
    }
    Ok(members)
}

fn damaged(error: io::Error) -> Error {
    error.downcast().unwrap_or_else(|error| {
        // The message may quote a header.
        err!(Format, "the tar archive is truncated or damaged: {}", Quoted(&error.to_string()))
    })
}

/// The archive as a stream. Files are passed over by seeking, so all that is read is headers, which
/// count towards the budget: a long name may have any length.
struct Headers<'a> {
    input: &'a Input,
    budget: &'a Budget,
    position: u64,
}

impl Read for Headers<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let len = ReaderAt::read_at(self.input, out, self.position)?;
        self.budget.spend(len as u64).map_err(io::Error::other)?;
        self.position += len as u64;
        Ok(len)
    }
}

impl Seek for Headers<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(step) => self.position.checked_add_signed(step),
            SeekFrom::End(step) => self.input.len().checked_add_signed(step),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidData)?;
        Ok(self.position)
    }
}
