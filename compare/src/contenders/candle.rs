//! candle, with the mapped reader that is behind its `VarBuilder`.

use std::collections::HashMap;
use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use anyhow::Result;
use candle_core::quantized::gguf_file;
use candle_core::safetensors::{Load, MmapedSafetensors, save};
use candle_core::{DType, Device, Tensor, pickle};
use safetensors::View;

use crate::fingerprint::{Fingerprint, is_transposed};
use crate::job::{Job, Sample, Work};

type Tensors = Vec<(String, Tensor)>;

pub fn run(job: &Job) -> Result<Sample> {
    let (tensors, sample) = match job.work {
        Work::LoadTorch => job.time(|| Ok(pickle::read_all(&job.source)?))?,
        Work::LoadNumpy => job.time(|| Ok(Tensor::read_npz(&job.source)?))?,
        Work::LoadGguf => job.time(|| load_gguf(&job.source))?,
        Work::CastBf16 => job.time(|| load(job, DType::BF16))?,
        Work::CastF16 => job.time(|| load(job, DType::F16))?,
        Work::Move => {
            let (keys, tensors): (Vec<_>, Vec<_>) = load(job, DType::F32)?.into_iter().unzip();
            let (copies, sample) = job
                .time(|| Ok(tensors.iter().map(Tensor::copy).collect::<Result<Vec<_>, _>>()?))?;
            (keys.into_iter().zip(copies).collect(), sample)
        }
        Work::Save | Work::SaveSynced => {
            let tensors: HashMap<_, _> = load(job, DType::F32)?.into_iter().collect();
            return job.time_save(|| Ok(save(&tensors, &job.output)?));
        }
        _ => job.time(|| load(job, DType::F32))?,
    };

    job.verify(fingerprint(&tensors)).map(|()| sample)
}

pub fn fingerprint(tensors: &Tensors) -> Fingerprint {
    let mut fingerprint = Fingerprint::default();
    for (key, tensor) in tensors {
        fingerprint.add(key, tensor.dims(), &View::data(tensor));
    }
    fingerprint
}

fn load(job: &Job, dtype: DType) -> Result<Tensors> {
    // SAFETY: nothing writes to a finished input.
    let file = unsafe { MmapedSafetensors::new(&job.source) }?;
    let own = |(key, view): (String, safetensors::tensor::TensorView)| {
        let mut tensor = view.load(&Device::Cpu)?.to_dtype(dtype)?;
        if job.work == Work::Transposed && is_transposed(&key, tensor.dims()) {
            tensor = tensor.t()?.contiguous()?;
        }
        Ok((key, tensor))
    };
    file.tensors().into_iter().map(own).collect()
}

pub fn load_gguf(path: &Path) -> Result<Tensors> {
    let mut file = BufReader::new(File::open(path)?);
    let content = gguf_file::Content::read(&mut file)?;
    let expand = |key: &String| {
        let stored = content.tensor(&mut file, key, &Device::Cpu)?;
        Ok((key.clone(), stored.dequantize(&Device::Cpu)?))
    };
    content.tensor_infos.keys().map(expand).collect()
}
