//! Who is timed. Each module has a `run` that sets up, times one job and verifies the result.

mod burn;
pub mod candle;
mod limit;
mod paramtree;
pub mod python;
mod safetensors;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use crate::inputs::Input;
use crate::job::{Job, Sample, Work};
use crate::rows::Row;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum)]
pub enum Contender {
    Paramtree,
    Safetensors,
    Candle,
    Burn,
    Pytorch,
    Runai,
    Fastsafetensors,
    Ztensor,
    Limit,
}

impl Contender {
    pub fn label(self) -> &'static str {
        match self {
            Self::Paramtree => "paramtree",
            Self::Safetensors => "safetensors + ndarray",
            Self::Candle => "candle",
            Self::Burn => "Burn",
            Self::Pytorch => "PyTorch",
            Self::Runai => "Run:ai",
            Self::Fastsafetensors => "fastsafetensors",
            Self::Ztensor => "ztensor",
            Self::Limit => "bare limit",
        }
    }

    pub fn is_peer(self) -> bool {
        !matches!(self, Self::Paramtree | Self::Limit)
    }

    pub fn is_python(self) -> bool {
        matches!(self, Self::Pytorch | Self::Runai | Self::Fastsafetensors | Self::Ztensor)
    }

    pub fn does(self, row: &Row) -> bool {
        use Work::*;
        let (work, loads) = (row.work, row.work == Load && row.input != Input::Gpt2Tenfold);
        match self {
            Self::Paramtree => true,
            Self::Safetensors => {
                !matches!(work, LoadTorch | LoadNumpy | LoadGguf | LoadS3 | Map | Walk | Stay)
            }
            Self::Candle => !matches!(work, LoadS3 | Map | InPlace | Sharded | Walk | Stay),
            // Burn's CPU backend has one device, and its saves always sync.
            Self::Burn => matches!(
                work,
                Load | LoadTorch | Fill | CastBf16 | CastF16 | SaveSynced | Walk | Stay
            ),
            Self::Pytorch => !matches!(work, LoadGguf | LoadS3),
            Self::Runai => loads || work == LoadS3,
            Self::Fastsafetensors => loads,
            Self::Ztensor => loads || work == Map,
            Self::Limit => !matches!(work, LoadGguf | Map | Walk | Stay),
        }
    }
}

/// Takes one sample in this process.
pub fn run(job: &Job) -> Result<Sample> {
    match job.contender {
        Contender::Paramtree => paramtree::run(job),
        Contender::Safetensors => safetensors::run(job),
        Contender::Candle => candle::run(job),
        Contender::Burn => burn::run(job),
        Contender::Limit => limit::run(job),
        other => bail!("{}'s jobs are run by peers.py", other.label()),
    }
}

/// The versions of the Rust peers that were built in.
pub fn crate_versions() -> Vec<String> {
    let lock = include_str!("../../Cargo.lock");
    // The lock file also lists older versions that are not built; the newest comes last.
    let version = |name| {
        let (_, rest) = lock.rsplit_once(&format!("name = \"{name}\"\nversion = \""))?;
        Some(format!("{name} {}", rest.split_once('"')?.0))
    };
    ["safetensors", "ndarray", "candle-core", "burn-store"]
        .into_iter()
        .filter_map(version)
        .collect()
}
