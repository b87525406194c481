//! Writing one object of a bucket.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Write};
use std::mem;

use object_store::path::Path;
use object_store::{
    Attribute, Attributes, GetOptions, MultipartUpload, ObjectMeta, ObjectStoreExt, PutMode,
    PutOptions, PutPayload, UpdateVersion,
};
use tokio::task::JoinHandle;

use super::bucket::{Bucket, object_path};
use super::client::{self, Client, Purpose, run, run_until_answered};
use super::runtime::runtime;
use crate::store::local::random;

/// Parts grow past this size only where a file would otherwise have more than a store allows.
const PART: u64 = 8 << 20;
const PARTS: u64 = 8000;
const PARTS_IN_FLIGHT: usize = 6;

/// The metadata that holds an upload's token. Azure takes no `-` in a name, and some proxies no `_`.
const TOKEN: &str = "paramtree";

/// Streams one object in parts. Nothing appears before [`finish`](Self::finish).
pub(super) struct ObjectWriter {
    client: Client,
    path: Path,
    /// Tells this upload's object from any other, after an answer was lost.
    token: Attributes,
    may_replace: bool,
    /// Where the parts go, if the store can only put a condition on a copy.
    staging: Option<Path>,
    part: Vec<u8>,
    part_len: usize,
    upload: Option<Box<dyn MultipartUpload>>,
    in_flight: VecDeque<JoinHandle<object_store::Result<()>>>,
}

impl ObjectWriter {
    pub fn new(bucket: &Bucket, key: &str, least_len: u64, may_replace: bool) -> io::Result<Self> {
        let (is_s3, token) = (bucket.root.starts_with("s3:"), format!("{:016x}", random()));
        let purpose = if is_s3 && !may_replace { Purpose::UploadNew } else { Purpose::Upload };
        let staging = (!is_s3 && !may_replace).then(|| object_path(&format!("{key}.{token}.tmp")));
        Ok(Self {
            client: client::connect(&bucket.root, purpose)?,
            path: object_path(key)?,
            token: Attributes::from_iter([(Attribute::Metadata(TOKEN.into()), token)]),
            may_replace,
            staging: staging.transpose()?,
            part: Vec::new(),
            part_len: PART.max(least_len / PARTS) as usize,
            upload: None,
            in_flight: VecDeque::new(),
        })
    }

    /// One that sends all in one request, as [`finish_index`](Self::finish_index) needs.
    pub fn in_one_part(mut self) -> Self {
        self.part_len = usize::MAX;
        self
    }

    fn send_part(&mut self) -> io::Result<()> {
        self.wait_until(PARTS_IN_FLIGHT - 1)?;
        let upload = match &mut self.upload {
            Some(upload) => upload,
            none => {
                let path = self.staging.as_ref().unwrap_or(&self.path);
                none.insert(run(self.client.put_multipart_opts(path, self.token.clone().into()))?)
            }
        };
        self.in_flight
            .push_back(runtime()?.spawn(upload.put_part(mem::take(&mut self.part).into())));
        Ok(())
    }

    fn wait_until(&mut self, in_flight: usize) -> io::Result<()> {
        while self.in_flight.len() > in_flight
            && let Some(part) = self.in_flight.pop_front()
        {
            run(async { part.await? })?;
        }
        Ok(())
    }

    /// Sends all that can be sent without the object appearing.
    pub fn send_parts(&mut self) -> io::Result<()> {
        if self.upload.is_some() && !self.part.is_empty() {
            self.send_part()?;
        }
        self.wait_until(0)
    }

    /// Makes the object appear. After an error that is no [refusal](is_refusal), it may yet do so.
    pub fn finish(&mut self) -> io::Result<()> {
        self.send_parts()?;
        let mode = if self.may_replace { PutMode::Overwrite } else { PutMode::Create };
        let bytes = self.take_part();
        let sent = if self.upload.is_some() { self.complete() } else { self.put(bytes, mode) };
        sent.or_else(|error| self.reconsider(error))?;
        self.upload = None;
        Ok(())
    }

    /// [`finish`](Self::finish) for an index that takes the place of `earlier`.
    ///
    /// After an attempt that got no answer, a rival may replace this index and remove its shards. So
    /// each further attempt has the condition that `earlier` is still there.
    pub fn finish_index(&mut self, root: &str, earlier: Option<&ObjectMeta>) -> io::Result<()> {
        if !self.may_replace {
            return self.finish();
        }
        let (once, bytes) = (client::connect(root, Purpose::UploadOnce)?, self.take_part());
        match run(once.put_opts(&self.path, bytes.clone(), self.options(PutMode::Overwrite))) {
            Err(error) if !is_refusal(&error) => {}
            answer => return answer.map(drop),
        }
        let mode =
            earlier.cloned().map_or(PutMode::Create, |ObjectMeta { e_tag, version, .. }| {
                PutMode::Update(UpdateVersion { e_tag, version })
            });
        // The first attempt may still arrive, so no failure of these is a refusal.
        self.put(bytes, mode).or_else(|error| self.reconsider(io::Error::other(error)))
    }

    /// An attempt whose answer was lost may have succeeded. The next then finds its key taken, or its
    /// parts gone.
    fn reconsider(&self, error: io::Error) -> io::Result<()> {
        if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::PermissionDenied) {
            return Err(error);
        }
        match self.own_object() {
            Ok(found) => found.map(drop).ok_or(error),
            Err(_) => Err(io::Error::other(error)),
        }
    }

    /// The object at the key, if it is this upload's.
    pub fn own_object(&self) -> io::Result<Option<ObjectMeta>> {
        let options = GetOptions { head: true, ..GetOptions::default() };
        let found = match run(self.client.get_opts(&self.path, options)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            found => found?,
        };
        let is_there = |(name, token)| found.attributes.get(name) == Some(token);
        Ok(self.token.iter().all(is_there).then_some(found.meta))
    }

    fn take_part(&mut self) -> PutPayload {
        mem::take(&mut self.part).into()
    }

    fn options(&self, mode: PutMode) -> PutOptions {
        PutOptions { mode, attributes: self.token.clone(), ..PutOptions::default() }
    }

    fn put(&self, bytes: PutPayload, mode: PutMode) -> io::Result<()> {
        let put = || self.client.put_opts(&self.path, bytes.clone(), self.options(mode.clone()));
        if mode == PutMode::Overwrite { run(put()) } else { run_until_answered(put) }.map(drop)
    }

    fn complete(&mut self) -> io::Result<()> {
        self.upload.iter_mut().try_for_each(|upload| run(upload.complete()).map(drop))?;
        let Some(staged) = &self.staging else { return Ok(()) };
        self.upload = None;
        let copied = run_until_answered(|| self.client.copy_if_not_exists(staged, &self.path));
        run_until_answered(|| self.client.delete(staged))
            .unwrap_or_else(|error| log::warn!("cannot remove {staged}: {error}"));
        copied
    }
}

/// Whether the store has answered that it did not act on a request.
pub(super) fn is_refusal(error: &io::Error) -> bool {
    use ErrorKind::{AlreadyExists, InvalidInput, NotFound, PermissionDenied};
    matches!(error.kind(), AlreadyExists | InvalidInput | NotFound | PermissionDenied)
}

impl Write for ObjectWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.part.len() == self.part_len && !bytes.is_empty() {
            self.send_part()?;
            self.part.reserve_exact(self.part_len);
        }
        let len = bytes.len().min(self.part_len - self.part.len());
        self.part.extend_from_slice(&bytes[..len]);
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for ObjectWriter {
    fn drop(&mut self) {
        self.in_flight.iter().for_each(JoinHandle::abort);
        if let Some(Err(error)) = self.upload.as_mut().map(|upload| run(upload.abort())) {
            log::warn!("cannot discard the parts of {}: {error}", self.path);
        }
    }
}
