//! The uncompressed zip archive that holds a `.pt` or `.npz` file.

use std::io::{self, Write};

use rawzip::extra_fields::ExtraFieldId;
use rawzip::path::{EntryPath, ZipFilePath};
use rawzip::time::UtcDateTime;
use rawzip::{DataDescriptorOutput, Header, ZipArchiveWriter};

use crate::error::{Error, Quoted, Result, bail, err};
use crate::format::feed::Feed;
use crate::format::layout::ALIGNMENT;

/// A file in the archive: some bytes, and then perhaps a tensor.
pub struct Member {
    name: String,
    pub head: Vec<u8>,
    pub tensor: Option<usize>,
}

impl Member {
    pub fn new(name: String, head: Vec<u8>, tensor: Option<usize>) -> Result<Self> {
        let is_rooted = name.starts_with('/');
        let is_exact = name.is_ascii() || ZipFilePath::from_str(&name).as_str() == name;
        if name.len() > u16::MAX.into() || name.contains(['\0', '\\']) || is_rooted || !is_exact {
            bail!(InvalidInput, "{} cannot be a name in a zip archive", Quoted(&name));
        }
        Ok(Self { name, head, tensor })
    }

    /// rawzip would tidy names such as `kernel:0`, but marks only the names it tidies as UTF-8.
    fn path(&self) -> EntryPath<'_> {
        match self.name.is_ascii() {
            true => EntryPath::verbatim(self.name.as_bytes()),
            false => EntryPath::conformant(&self.name),
        }
    }
}

pub fn write(
    members: &[Member],
    comment: &str,
    feed: &mut Feed<'_>,
    out: &mut impl Write,
) -> Result<()> {
    /// The extra field that PyTorch pads with.
    const PADDING: ExtraFieldId = ExtraFieldId::new(u16::from_le_bytes(*b"FB"));
    /// The fixed parts of a local header, and of each extra field.
    const HEADER: usize = 30;
    const FIELD: usize = 4;
    /// Two sizes, which are still unknown. The field says that they take 8 bytes after the data.
    const ZIP64: [u8; 16] = [0; 16];
    /// The first date that zip can hold, in 1980. A fixed one makes saves repeat bit for bit.
    const EPOCH: i64 = 315_532_800;

    let mut archive = ZipArchiveWriter::builder().with_capacity(members.len()).build(out);
    for member in members {
        let len = member.head.len() + member.tensor.map_or(0, |_| feed.next_len());
        let is_large = len >= u32::MAX as usize;
        let header =
            HEADER + member.name.len() + FIELD + usize::from(is_large) * (FIELD + ZIP64.len());
        let start = archive.stream_offset() + header as u64;
        let padding = (start.next_multiple_of(ALIGNMENT as u64) - start) as usize;
        let mut file = archive.new_file(member.path()).last_modified(UtcDateTime::from_unix(EPOCH));
        if is_large {
            file = file.extra_field(ExtraFieldId::ZIP64, &ZIP64, Header::LOCAL).map_err(failed)?;
        }
        let (entry, _) = file
            .extra_field(PADDING, &[0; ALIGNMENT][..padding], Header::LOCAL)
            .and_then(|file| file.start())
            .map_err(failed)?;

        // rawzip's own checksumming writer flushes after each member.
        let mut data = Checksummed { inner: entry, crc: crc32fast::Hasher::new() };
        data.write_all(&member.head)?;
        feed.copy(member.tensor.iter().len(), &mut data)?;
        let summary = DataDescriptorOutput::new(data.crc.finalize(), data.inner.compressed_bytes());
        data.inner.finish(summary).map_err(failed)?;
    }
    archive.set_comment(comment);
    archive.finish().map(drop).map_err(failed)
}

fn failed(error: rawzip::Error) -> Error {
    match error.into_kind() {
        rawzip::ErrorKind::IO(error) => error.into(),
        other => err!(Format, "the zip archive cannot be written: {other}"),
    }
}

struct Checksummed<W> {
    inner: W,
    crc: crc32fast::Hasher,
}

impl<W: Write> Write for Checksummed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.inner.write(bytes)?;
        self.crc.update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
