//! The files that are loaded. Each is made when it is first needed, without paramtree, and kept.

mod archives;
mod gguf;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors, serialize_to_file};
use serde::{Deserialize, Serialize};

use crate::job::Work;
use crate::os;

/// 4 KiB of `f32`.
pub const SMALL_SHAPE: [usize; 2] = [32, 32];

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Input {
    Gpt2,
    /// Ten copies of GPT-2 in one file.
    Gpt2Tenfold,
    /// Its tensors are aligned, as a mapping needs and GPT-2's are not.
    SmolLm2,
    /// That many tensors of [`SMALL_SHAPE`], named `layers.N.weight`.
    Small(usize),
}

/// The keys and shapes of a safetensors file, in its order.
pub fn shapes(path: &Path) -> Result<Vec<(String, Vec<usize>)>> {
    let (_, header) = safetensors::SafeTensors::read_metadata(&crate::os::map(path)?)?;
    let shape = |key: String| Some((header.info(&key)?.shape.clone(), key));
    Ok(header
        .offset_keys()
        .into_iter()
        .filter_map(shape)
        .map(|(shape, key)| (key, shape))
        .collect())
}

impl Input {
    fn stem(self) -> String {
        match self {
            Self::Gpt2 => "gpt2".into(),
            Self::Gpt2Tenfold => "gpt2-tenfold".into(),
            Self::SmolLm2 => "smollm2".into(),
            Self::Small(count) => format!("small-{count}"),
        }
    }
}

pub struct Inputs {
    dir: PathBuf,
}

impl Inputs {
    pub fn new(dir: &Path) -> Self {
        Self { dir: dir.into() }
    }

    /// `input` in the format that `work` starts from.
    pub fn source(&self, input: Input, work: Work) -> Result<PathBuf> {
        let plain = self.safetensors(input)?;
        let convert = |extension, write: fn(&SafeTensors, &Path) -> Result<()>| {
            self.keep(input, extension, |to| {
                write(&SafeTensors::deserialize(&os::map(&plain)?)?, to)
            })
        };
        match work {
            Work::LoadTorch => convert("pt", archives::write_torch),
            Work::LoadNumpy => convert("npz", archives::write_numpy),
            Work::LoadGguf => convert("gguf", gguf::write),
            _ => Ok(plain),
        }
    }

    pub fn safetensors(&self, input: Input) -> Result<PathBuf> {
        self.keep(input, "safetensors", |to| match input {
            Input::Gpt2 => download("openai-community/gpt2", to),
            Input::SmolLm2 => download("HuggingFaceTB/SmolLM2-135M-Instruct", to),
            Input::Gpt2Tenfold => write_tenfold(&self.safetensors(Input::Gpt2)?, to),
            Input::Small(count) => write_small(count, to),
        })
    }

    fn keep(
        &self,
        input: Input,
        extension: &str,
        make: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let path = self.dir.join(input.stem()).with_extension(extension);
        if !path.exists() {
            let partial = path.with_extension("partial");
            make(&partial).with_context(|| format!("making {}", path.display()))?;
            fs::rename(partial, &path)?;
        }
        Ok(path)
    }
}

fn download(model: &str, to: &Path) -> Result<()> {
    let url = format!("https://huggingface.co/{model}/resolve/main/model.safetensors");
    let status = Command::new("curl").args(["-fL#", &url, "-o"]).arg(to).status();
    ensure!(
        status.is_ok_and(|it| it.success()),
        "curl could not download {url}: put it there yourself"
    );
    Ok(())
}

fn write_tenfold(from: &Path, to: &Path) -> Result<()> {
    let file = os::map(from)?;
    let tensors = SafeTensors::deserialize(&file)?;
    let copy = |index| tensors.iter().map(move |(key, view)| (format!("{index}.{key}"), view));
    Ok(serialize_to_file((0..10).flat_map(copy), None, to)?)
}

fn write_small(count: usize, to: &Path) -> Result<()> {
    let len = SMALL_SHAPE.iter().product();
    let mut random = fastrand::Rng::with_seed(0);
    let values: Vec<f32> = (0..count * len).map(|_| random.f32() - 0.5).collect();
    let mut tensors = Vec::new();
    for (index, values) in values.chunks(len).enumerate() {
        let view = TensorView::new(Dtype::F32, SMALL_SHAPE.into(), bytemuck::cast_slice(values))?;
        tensors.push((format!("layers.{index}.weight"), view));
    }
    Ok(serialize_to_file(tensors, None, to)?)
}
