//! The bytes of one file or tensor, which many threads read at once.

use std::borrow::Cow;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::{fmt, io};

use super::local::{LocalFile, Mapping};
use super::{BLOCK, GAP, ReadAt};
use crate::engine::{self, Piece};
use crate::error::{Error, Result, bail};
use crate::memory;
use crate::tensor::AnyTensor;

/// It prints as its name.
pub(crate) struct Input {
    name: Cow<'static, str>,
    /// The part of `data` that it is.
    start: u64,
    len: u64,
    /// The bytes that it takes in its file, which are fewer if it was decoded.
    stored_len: u64,
    data: Data,
}

enum Data {
    File(LocalFile),
    Reader(Box<dyn ReadAt>),
    /// It is read in ranges, until it has been downloaded.
    #[cfg_attr(not(feature = "remote"), allow(dead_code))]
    Cacheable(Box<dyn Download>, OnceLock<LocalFile>),
    Part(Arc<Input>),
    Tensor(AnyTensor),
}

/// A remote file that has a place in a cache on this machine.
pub(super) trait Download: Send + Sync {
    fn ranges(&self) -> &dyn ReadAt;

    /// Brings it there, and tells `report` how many of its bytes have come. `None` if it has to stay remote.
    fn download(&self, report: &dyn Fn(u64) -> Result<()>) -> Result<Option<LocalFile>>;
}

struct InMemory<B>(B);

impl<B: AsRef<[u8]> + Send + Sync> ReadAt for InMemory<B> {
    fn size(&self) -> io::Result<u64> {
        Ok(self.0.as_ref().len() as u64)
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        io::Read::read_exact(&mut self.0.as_ref().get(offset as usize..).unwrap_or_default(), out)
    }
}

impl Input {
    fn new(name: impl Into<Cow<'static, str>>, len: u64, data: Data) -> Self {
        Self { name: name.into(), start: 0, len, stored_len: len, data }
    }

    pub(super) fn from_file(name: impl fmt::Display, file: LocalFile) -> Self {
        Self::new(name.to_string(), file.len(), Data::File(file))
    }

    #[cfg(feature = "remote")]
    pub(super) fn cacheable(name: &str, len: u64, remote: impl Download + 'static) -> Self {
        Self::new(name.to_owned(), len, Data::Cacheable(Box::new(remote), OnceLock::new()))
    }

    pub fn from_reader(name: &str, reader: impl ReadAt + 'static) -> Result<Self> {
        let failed = |error| Error::from(error).context(format_args!("cannot open {name}"));
        let len = reader.size().map_err(failed)?;
        Ok(Self::new(name.to_owned(), len, Data::Reader(Box::new(reader))))
    }

    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        let len = bytes.as_ref().len() as u64;
        Self::new("the checkpoint in memory", len, Data::Reader(Box::new(InMemory(bytes))))
    }

    /// Bytes that were decoded from `stored_len` bytes of a file that no other input counts.
    pub fn decoded(name: String, bytes: Vec<u8>, stored_len: u64) -> Self {
        Self { name: name.into(), stored_len, ..Self::from_bytes(bytes) }
    }

    /// Only the `len` bytes from `start` on, which the caller has checked to be there.
    pub fn into_part(self, name: String, start: u64, len: u64) -> Self {
        Self { name: name.into(), start: self.start + start, len, ..self }
    }

    /// The same for a part of an input that has other users. It cannot be mapped.
    pub fn view_of(whole: &Arc<Self>, name: String, start: u64, len: u64) -> Result<Self> {
        whole.require(start.saturating_add(len)).map_err(|error| error.context(whole))?;
        Ok(Self { start, ..Self::new(name, len, Data::Part(whole.clone())) })
    }

    /// Reading a tensor that is not on the host calls into [`engine`].
    pub fn from_tensor(tensor: AnyTensor) -> Self {
        let len = tensor.buffer().map_or(0, |buffer| buffer.len() as u64);
        Self::new("the state dict", len, Data::Tensor(tensor))
    }

    pub fn tensor(&self) -> Option<&AnyTensor> {
        if let Data::Tensor(tensor) = &self.data { Some(tensor) } else { None }
    }

    fn file(&self) -> Option<&LocalFile> {
        match &self.data {
            Data::File(file) => Some(file),
            Data::Cacheable(_, cached) => cached.get(),
            _ => None,
        }
    }

    fn reader(&self) -> Option<&dyn ReadAt> {
        match &self.data {
            Data::Reader(reader) => Some(&**reader),
            Data::Cacheable(remote, cached) if cached.get().is_none() => Some(remote.ranges()),
            _ => None,
        }
    }

    /// The bytes that [`download`](Self::download) would bring, if it has anything to do.
    pub fn download_len(&self) -> Option<u64> {
        let Data::Cacheable(remote, cached) = &self.data else { return None };
        remote.ranges().size().ok().filter(|_| cached.get().is_none())
    }

    /// Brings a file of the Hub into its cache, from where it is then read.
    pub fn download(&self, report: &dyn Fn(u64) -> Result<()>) -> Result<()> {
        if let Data::Cacheable(remote, cached) = &self.data
            && cached.get().is_none()
        {
            let failed = |error: Error| error.context(format_args!("cannot download {self}"));
            if let Some(file) = remote.download(report).map_err(failed)? {
                cached.get_or_init(|| file);
            }
        }
        Ok(())
    }

    /// The mapping of its file and its own place in that, if it is in a local file.
    ///
    /// # Safety
    ///
    /// As for [`LocalFile::map`].
    #[allow(unsafe_code)]
    pub unsafe fn map(&self) -> Result<Option<(Arc<Mapping>, u64)>> {
        // SAFETY: the caller's promise.
        let mapping = self.file().map(|file| unsafe { file.map(&self.name) }).transpose()?;
        Ok(mapping.flatten().map(|mapping| (mapping, self.start)))
    }

    /// Gives back the descriptor of its file. Reads then fail once that has been replaced.
    pub fn close(&mut self) -> Result<()> {
        if let Data::File(file) = &mut self.data { file.close() } else { Ok(()) }
    }

    /// Whether this is a [closed](Self::close) file in `folder`.
    pub fn is_closed_in(&self, folder: &Path) -> bool {
        matches!(&self.data, Data::File(file) if file.is_closed_in(folder))
    }

    /// See [`ReadAt::request_bytes`].
    pub fn request_bytes(&self) -> usize {
        self.reader().map_or(BLOCK, |reader| reader.request_bytes().clamp(BLOCK, 64 << 20))
    }

    /// See [`ReadAt::gap_bytes`].
    pub fn gap_bytes(&self) -> u64 {
        self.reader().map_or(GAP, ReadAt::gap_bytes)
    }

    /// See [`ReadAt::requests_in_flight`].
    pub fn requests_in_flight(&self) -> Option<usize> {
        Some(self.reader()?.requests_in_flight()?.clamp(1, 256))
    }

    /// Whether it is a local file whose byte at `offset` is known not to be in the page cache.
    pub fn waits_for_disk(&self, offset: u64) -> bool {
        self.file().is_some_and(|file| file.waits_for_disk(self.start.saturating_add(offset)))
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    /// The length that limits grow with, so that compression cannot raise them.
    pub fn stored_len(&self) -> u64 {
        self.stored_len
    }

    /// Checks that there are at least `end` bytes. The error leaves naming the file to the caller.
    pub fn require(&self, end: u64) -> Result<()> {
        if end > self.len {
            bail!(Format, "the file is truncated: it has {} bytes and needs {end}", self.len);
        }
        Ok(())
    }

    /// Reads `len` bytes from `offset` on, or as many as there are. The caller bounds `len`.
    pub fn read_up_to(&self, offset: u64, len: u64) -> Result<Vec<u8>> {
        let mut bytes = memory::zeroed_vec(len.min(self.len.saturating_sub(offset)) as usize)?;
        self.read_at(offset.min(self.len), &mut bytes)?;
        Ok(bytes)
    }

    /// Fills `out` with the bytes from `offset` on.
    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let end = offset.saturating_add(out.len() as u64);
        if end > self.len {
            bail!(Format, "{self} is truncated: it ends before byte {end}");
        }
        let offset = self.start + offset;
        let ask = |reader: &dyn ReadAt, out: &mut [u8]| {
            let read = if out.is_empty() { Ok(()) } else { reader.read_at(offset, out) };
            read.map_err(|error| Error::from(error).context(format_args!("cannot read {self}")))
        };
        match &self.data {
            Data::File(file) => file.read_at(&self.name, offset, out),
            Data::Reader(reader) => ask(&**reader, out),
            Data::Cacheable(remote, cached) => match cached.get() {
                Some(file) => file.read_at(&self.name, offset, out),
                None => ask(remote.ranges(), out),
            },
            Data::Part(whole) => whole.read_at(offset, out),
            Data::Tensor(tensor) => {
                let piece = Piece { item: 0, offset: offset as usize, at: 0, len: out.len() };
                engine::gather(&[(tensor.buffer()?, piece)], out)
            }
        }
    }
}

impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}
