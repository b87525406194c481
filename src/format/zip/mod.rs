//! Zip archives, as far as finding where each member's bytes lie.

pub(super) mod write;

use std::collections::HashSet;
use std::io::{self, BufReader, Read};

use flate2::bufread::DeflateDecoder;
use rawzip::{CompressionMethod, RangeReader, ReaderAt, ZipArchive, ZipLocator};

use super::Budget;
use super::folder::{is_checkpoint_name, is_export_name};
use crate::catalog::{Blob, Codec, Skipped};
use crate::dtype::bits_of;
use crate::error::{Error, Quoted, Result, bail, err};
use crate::limits::{self, DEFLATE_RATIO};
use crate::memory::grow_to;
use crate::store::Input;

/// Room for the longest record that a directory can hold: three fields of up to 64 KiB.
const RECORD_BYTES: usize = 4 << 16;

/// Bytes of the end record that follow its signature, without the comment.
const END_FIELDS: u64 = 18;

/// One file in an archive.
pub(super) struct Member {
    pub name: String,
    pub blob: Blob,
}

impl Member {
    /// macOS adds such a member to an archive for each file, under a like name.
    pub fn is_macos_metadata(&self) -> bool {
        self.name.starts_with("__MACOSX/")
    }

    /// Its name without the folders.
    pub fn file_name(&self) -> &str {
        self.name.rsplit('/').next().unwrap_or_default()
    }

    /// Whether its name is that of a file that holds tensors.
    pub fn may_be_checkpoint(&self) -> bool {
        let name = self.file_name();
        // In a tar archive, macOS's metadata is known only by this start of its name.
        (is_checkpoint_name(name) || is_export_name(name) || name.ends_with(".pkl"))
            && !name.starts_with("._")
            && !self.is_macos_metadata()
    }

    /// The record of a file that is no part of its archive's format, if it may hold tensors.
    pub fn as_nested_checkpoint(&self) -> Option<Skipped> {
        self.may_be_checkpoint().then(|| Skipped {
            key: self.name.clone(),
            kind: "checkpoint file inside the archive".into(),
            is_tensor: true,
        })
    }
}

fn locate<'a>(input: &'a Input, buffer: &mut [u8]) -> Result<ZipArchive<&'a Input>> {
    // The end record's own fields may spell its signature, so the search starts before them.
    let end = input.len().saturating_sub(END_FIELDS);
    ZipLocator::new().locate_in_reader(input, buffer, end).map_err(|(_, error)| damaged(error))
}

/// The text at the end of an archive.
pub(super) fn comment(input: &Input) -> Result<String> {
    let mut comment = Vec::new();
    locate(input, &mut vec![0; RECORD_BYTES])?.comment().read_to_end(&mut comment)?;
    Ok(String::from_utf8_lossy(&comment).into_owned())
}

/// Lists the files of an archive in its own order. They lie inside it and do not overlap.
pub(super) fn members(input: &Input) -> Result<Vec<Member>> {
    members_within(input, RECORD_BYTES)
}

/// The same for an archive whose records have at most `record_bytes`, which is what each read takes.
pub(super) fn members_within(input: &Input, record_bytes: usize) -> Result<Vec<Member>> {
    if is_concatenated(input)? {
        bail!(
            Format,
            "this is several zip archives in a row, as one rank's part of a distributed checkpoint \
             (DCP) is; open the whole folder of that, or save each archive to a file of its own"
        );
    }
    let mut buffer = vec![0; record_bytes];
    let archive = locate(input, &mut buffer)?;

    let (mut members, mut listed) = (Vec::new(), 0_u64);
    let mut records = archive.entries(&mut buffer);
    while let Some(record) = records.next_entry().map_err(damaged)? {
        listed += 1;
        if record.is_dir() {
            continue;
        }
        if members.len() == limits::TENSORS {
            bail!(Limit, "the zip archive has more than the limit of {} files", limits::TENSORS);
        }
        let name = decode_name(record.file_path().as_ref());
        let entry = archive.get_entry(record.wayfinder()).map_err(damaged)?;
        let (start, end) = entry.compressed_data_range();
        input.require(end)?;

        let (len, packed) = (record.uncompressed_size_hint(), end - start);
        let codec = match record.compression_method() {
            _ if record.flags().is_encrypted() => bail!(Format, "{} is encrypted", Quoted(&name)),
            CompressionMethod::STORE if len == packed => Codec::Plain,
            CompressionMethod::DEFLATE if len / DEFLATE_RATIO <= packed => Codec::Deflate(packed),
            CompressionMethod::STORE | CompressionMethod::DEFLATE => {
                bail!(Format, "{} claims to hold {len} bytes in {packed}", Quoted(&name))
            }
            method => bail!(
                Format,
                "{} is compressed with method {method}; zip it again with deflate or none",
                Quoted(&name)
            ),
        };
        let blob = Blob { codec, crc: Some(record.crc32()), ..Blob::stored(start, len) };
        members.push(Member { name, blob });
    }
    // A damaged length in one record can swallow the next. Without zip64 the count has 16 bits,
    // and writers let it wrap or stop at its highest value.
    let counted = archive.entries_hint();
    if listed as u16 != counted as u16 && listed.min(u16::MAX.into()) != counted {
        bail!(Format, "the zip archive is damaged: it lists {listed} of its {counted} files");
    }
    check_distinct(&members)?;
    Ok(members)
}

/// Whether the archive at the end of the file starts after its beginning. Zip readers list either
/// that one or, by its offsets, the first, and say nothing of the others.
fn is_concatenated(input: &Input) -> Result<bool> {
    // The zip64 end record, its locator and the end record, as writers put them: with no comment.
    const TAIL: usize = 56 + 20 + 22;
    let Some(tail_start) = input.len().checked_sub(TAIL as u64) else { return Ok(false) };
    let tail = input.read_up_to(tail_start, TAIL as u64)?;
    let number = |at: usize, len: usize| bits_of(&tail[at..at + len]);
    // Where the directory ends in the file, and where its own archive says that it does.
    let (found, stated) = match (&tail[..4], &tail[76..80]) {
        (b"PK\x06\x06", b"PK\x05\x06") => (tail_start, number(64, 8)),
        (_, b"PK\x05\x06") => (tail_start + 76, number(88, 4) + number(92, 4)),
        _ => return Ok(false),
    };
    Ok(found > stated && input.read_up_to(found - stated, 4)? == b"PK\x03\x04")
}

/// A name is in code page 437 unless a flag says UTF-8, but many writers of UTF-8 omit the flag.
fn decode_name(name: &[u8]) -> String {
    const UPPER_HALF: &str = "ÇüéâäàåçêëèïîìÄÅÉæÆôöòûùÿÖÜ¢£¥₧ƒáíóúñÑªº¿⌐¬½¼¡«»░▒▓│┤╡╢╖╕╣║╗╝╜╛┐\
                              └┴┬├─┼╞╟╚╔╩╦╠═╬╧╨╤╥╙╘╒╓╫╪┘┌█▄▌▐▀αßΓπΣσµτΦΘΩδ∞φε∩≡±≥≤⌠⌡÷≈°∙·√ⁿ²■\u{a0}";
    let decode = |&byte: &u8| match byte.checked_sub(0x80) {
        Some(upper) => UPPER_HALF.chars().nth(upper.into()),
        None => Some(byte.into()),
    };
    str::from_utf8(name).map_or_else(|_| name.iter().filter_map(decode).collect(), String::from)
}

/// Members that share bytes would let a small file inflate without bound.
fn check_distinct(members: &[Member]) -> Result<()> {
    let mut sorted: Vec<_> = members.iter().collect();
    sorted.sort_unstable_by_key(|member| member.blob.start);
    if let Some([a, b]) = sorted.array_windows().find(|[a, b]| a.blob.end() > b.blob.start) {
        bail!(Format, "{} overlaps {} in the zip archive", Quoted(&b.name), Quoted(&a.name));
    }
    let mut names = HashSet::with_capacity(members.len());
    if let Some(member) = members.iter().find(|member| !names.insert(&member.name)) {
        bail!(Format, "the zip archive has a duplicate of {}", Quoted(&member.name));
    }
    Ok(())
}

fn damaged(error: rawzip::Error) -> Error {
    match error.into_kind() {
        rawzip::ErrorKind::MissingEndOfCentralDirectory => {
            err!(Format, "the zip archive is truncated: the directory at its end is missing")
        }
        rawzip::ErrorKind::IO(error) if error.kind() != io::ErrorKind::UnexpectedEof => {
            error.into()
        }
        other => err!(Format, "the zip archive is truncated or damaged: {other}"),
    }
}

/// Reads the front of a blob into memory, in steps, for the headers that formats keep there.
pub(super) struct Prefix<'a> {
    source: Box<dyn Read + 'a>,
    blob: &'a Blob,
    budget: &'a Budget,
    bytes: Vec<u8>,
}

impl<'a> Prefix<'a> {
    pub fn new(input: &'a Input, blob: &'a Blob, budget: &'a Budget) -> Self {
        let raw = BufReader::with_capacity(1024, RangeReader::new(input, blob.start..blob.end()));
        let source: Box<dyn Read> = match blob.codec {
            Codec::Deflate(_) => Box::new(DeflateDecoder::new(raw)),
            _ => Box::new(raw),
        };
        Self { source, blob, budget, bytes: Vec::new() }
    }

    /// The most bytes that may be read.
    pub fn limit(&self) -> u64 {
        let is_stored = self.blob.is_plain();
        self.budget.raised(if is_stored { limits::PICKLE_BYTES } else { limits::HEADER_BYTES })
    }

    /// The first `len` bytes.
    pub fn first(&mut self, len: u64) -> Result<&[u8]> {
        let limit = self.limit();
        if len > self.blob.len {
            bail!(Format, "it is truncated: it has {} bytes and needs {len}", self.blob.len);
        } else if len > limit {
            bail!(
                Limit,
                "it has {len} bytes that are not tensor data, and the limit is {limit}; {}",
                limits::HOW_TO_RAISE
            );
        }
        let have = self.bytes.len();
        self.budget.spend(len.saturating_sub(have as u64))?;
        grow_to(&mut self.bytes, len as usize)?;
        self.source.read_exact(&mut self.bytes[have..]).map_err(|error| {
            let ours = error.downcast::<Error>();
            ours.unwrap_or_else(|error| err!(Format, "its compressed data is damaged: {error}"))
        })?;
        Ok(&self.bytes[..len as usize])
    }

    /// All the bytes, checked against the blob's checksum if it has one.
    pub fn into_all(mut self) -> Result<Vec<u8>> {
        let Blob { len, crc, .. } = *self.blob;
        let bytes = self.first(len)?;
        if crc.is_some_and(|crc| crc != crc32fast::hash(bytes)) {
            bail!(Format, "it is damaged: its CRC-32 checksum does not match");
        }
        Ok(self.bytes)
    }
}

impl ReaderAt for Input {
    fn read_at(&self, out: &mut [u8], offset: u64) -> io::Result<usize> {
        let len = self.len().saturating_sub(offset).min(out.len() as u64) as usize;
        Input::read_at(self, offset.min(self.len()), &mut out[..len]).map_err(io::Error::other)?;
        Ok(len)
    }
}
