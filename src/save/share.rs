//! What one rank does of a group's save.

use super::{Cast, Copies, Options, Save};
use crate::catalog::{Contents, Stored, TensorBytes};
use crate::error::{Result, bail};
use crate::format::{Companions, Feed, Format};
use crate::store::{StorePath, Target};

/// One rank's file.
pub(crate) struct Share<'a> {
    /// The numbers of its tensors.
    pub tensors: Vec<usize>,
    /// What it has besides the user's.
    pub metadata: &'a [(&'a str, String)],
    pub file: &'a StorePath,
    pub like: &'a Target,
}

impl Save {
    /// The folder that it names, and the options for each file there.
    pub(crate) fn folder(&self) -> Result<(StorePath, Target)> {
        let Options { sync, atomic, overwrite, max_shard_bytes, ref nested, .. } = self.options;
        let folder = self.path.connect()?;
        let name = folder.name().to_ascii_lowercase();
        let names_file = [".safetensors", ".pt", ".pth", ".bin", ".npz", ".gguf", ".json"]
            .iter()
            .any(|it| name.ends_with(it));
        if names_file || folder.is_file() || max_shard_bytes.is_some() || !nested.is_empty() {
            bail!(
                InvalidInput,
                "a group saves to a folder, with one safetensors file for each rank"
            );
        }
        super::target::check_spelling(&folder)?;
        Ok((folder, Target { may_replace: overwrite, atomic, sync, ..Target::default() }))
    }

    /// The config and the tokenizer that are to go to `folder`.
    pub(crate) fn companions(
        &self,
        to: (&StorePath, &Target),
        tensors: &[Stored<'_>],
    ) -> Result<Companions> {
        let gather = |from: &crate::store::GivenPath| {
            Companions::gather(&from.connect()?, to, tensors, false)
        };
        Ok(self.options.files_from.as_ref().map(gather).transpose()?.unwrap_or_default())
    }

    pub(crate) fn write_share<'a>(
        &'a self,
        mut contents: Contents<'a>,
        source: &mut dyn TensorBytes,
        Share { tensors, metadata, file, like }: Share<'a>,
    ) -> Result<()> {
        // With all tensors in sight, so that every rank chooses alike.
        let (dtypes, kept) = self.options.dtypes.choose(&contents.tensors, Format::Safetensors)?;
        let mut cast = Cast::new(&mut contents, dtypes, source);
        let mut source = Copies::of_some(&mut contents, tensors, &mut cast);
        let mut contents = self.annotated(contents);
        contents.metadata.extend(metadata.iter().map(|(name, text)| (*name, &**text)));
        contents.check()?;

        let all = 0..contents.tensors.len();
        let layout = Format::Safetensors.lay_out(&contents, &[all], false)?.remove(0);
        let report = |done, total| self.observer.report(done, total);
        let mut feed = Feed::new(&contents.tensors, layout.tensors(), &mut source, &report)?;
        file.write(like, layout.least_len(&contents.tensors), &mut |mut out| {
            layout.write(&mut feed, &mut out)
        })?;
        self.tell_of(&kept);
        Ok(())
    }
}
