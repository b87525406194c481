//! What one sample's process is asked to do, and the clock that it does it against.

use std::fs::File;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::contenders::Contender;
use crate::fingerprint::Fingerprint;
use crate::inputs::Input;
use crate::os;

/// What happens while the clock runs.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Work {
    /// Read a safetensors file into a map of owned tensors.
    Load,
    LoadTorch,
    LoadNumpy,
    /// Read a GGUF file, and expand it to `f32`.
    LoadGguf,
    LoadS3,
    /// Open a file as tensors that point into it, and read none of them.
    Map,
    /// Load with the matrices of GPT-2's layers transposed.
    Transposed,
    /// Load into tensors that have their memory already.
    InPlace,
    /// Load the first half of each tensor's first axis.
    Sharded,
    /// Load into a model, whose keys and shapes must match. Peers are let off with a `Load`.
    Fill,
    CastBf16,
    CastF16,
    /// Copy every tensor to new memory. The source outlives the clock, so none of it is reused.
    Move,
    Save,
    SaveSynced,
    Walk,
    /// Move a model to the device that it is on.
    Stay,
}

impl Work {
    pub fn saves(self) -> bool {
        matches!(self, Self::Save | Self::SaveSynced)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub contender: Contender,
    pub work: Work,
    pub input: Input,
    pub source: PathBuf,
    /// Where a bucket has `source`, for [`Work::LoadS3`].
    pub url: String,
    pub output: PathBuf,
    /// None of `source` is in the page cache.
    pub cold: bool,
    /// Bytes to touch and free before the clock starts.
    pub reclaim: usize,
    pub expected: Fingerprint,
    /// In all of the input's tensors.
    pub elements: usize,
    pub timeout: u32,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Sample {
    pub seconds: f64,
    /// The most that resident memory rose above its level when the clock started, in bytes.
    pub peak: u64,
}

impl Job {
    /// Times `work`. If it takes longer than the timeout, `SIGALRM` ends the process.
    pub fn time<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(T, Sample)> {
        os::reclaim_from_host(self.reclaim)?;
        let before = os::reset_peak_memory()?;
        os::alarm(self.timeout);
        let start = Instant::now();
        let made = work()?;
        let seconds = start.elapsed().as_secs_f64();
        os::alarm(0);
        Ok((made, Sample { seconds, peak: os::peak_memory()?.saturating_sub(before) }))
    }

    /// Times a save that does not sync by itself, and the sync if this job asks for one.
    pub fn time_save(&self, save: impl FnOnce() -> Result<()>) -> Result<Sample> {
        let ((), sample) = self.time(|| {
            save()?;
            if self.work == Work::SaveSynced {
                // The file, and then its name in the folder.
                for path in self.output.ancestors().take(2) {
                    File::open(path)?.sync_all()?;
                }
            }
            Ok(())
        })?;
        Ok(sample)
    }

    /// Times a walk that counts elements, and checks the count.
    pub fn time_walk(&self, count: impl FnOnce() -> Result<usize>) -> Result<Sample> {
        let (counted, sample) = self.time(count)?;
        ensure!(counted == self.elements, "the walk met {counted} of {} elements", self.elements);
        Ok(sample)
    }

    /// Checks that the tensors, which are still alive, are right and do not borrow from the file.
    pub fn verify(&self, found: Fingerprint) -> Result<()> {
        ensure!(found == self.expected, "the tensors differ from the file's");
        ensure!(
            self.work == Work::Map || !os::is_mapped(&self.source)?,
            "the file is still mapped"
        );
        Ok(())
    }
}
