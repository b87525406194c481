//! The safetensors crate: map the file, as its README shows, and copy each tensor into an ndarray.

use anyhow::{Context, Result};
use bytemuck::Pod;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use paramtree::ndarray::{ArrayD, IxDyn};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors, serialize_to_file};

use crate::fingerprint::{Fingerprint, floats, is_transposed};
use crate::job::{Job, Sample, Work};
use crate::os;

pub type Arrays<T> = Vec<(String, ArrayD<T>)>;

pub fn run(job: &Job) -> Result<Sample> {
    match job.work {
        Work::CastBf16 => {
            time(job, || load(job, |bytes| floats(bytes).map(bf16::from_f32).collect()))
        }
        Work::CastF16 => time(job, || load(job, to_f16)),
        Work::InPlace => {
            let mut arrays = load(job, |bytes| vec![1.0_f32; bytes.len() / 4])?;
            let ((), sample) = job.time(|| refill(&mut arrays, job))?;
            verify(job, &arrays).map(|()| sample)
        }
        Work::Move => {
            let arrays = load_f32(job)?;
            let (copies, sample) =
                job.time(|| Ok(arrays.iter().map(|(_, array)| array.clone()).collect::<Vec<_>>()))?;
            verify(job, &arrays.into_iter().map(|(key, _)| key).zip(copies).collect())?;
            Ok(sample)
        }
        Work::Save | Work::SaveSynced => {
            let arrays = load_f32(job)?;
            job.time_save(|| save(&arrays, job))
        }
        _ => time(job, || load_f32(job)),
    }
}

pub fn load_f32(job: &Job) -> Result<Arrays<f32>> {
    load(job, bytemuck::pod_collect_to_vec)
}

fn load<T: Clone>(job: &Job, convert: impl Fn(&[u8]) -> Vec<T>) -> Result<Arrays<T>> {
    let file = os::map(&job.source)?;
    let own = |(key, view): (&str, TensorView)| {
        let (mut shape, mut bytes) = (IxDyn(view.shape()), view.data());
        if job.work == Work::Sharded {
            bytes = &bytes[..bytes.len() / shape[0] * shape[0].div_ceil(2)];
            shape[0] = shape[0].div_ceil(2);
        }
        let mut array = ArrayD::from_shape_vec(shape, convert(bytes))?;
        if job.work == Work::Transposed && is_transposed(key, array.shape()) {
            array = array.t().as_standard_layout().into_owned();
        }
        Ok((key.to_owned(), array))
    };
    SafeTensors::deserialize(&file)?.iter().map(own).collect()
}

fn refill(arrays: &mut Arrays<f32>, job: &Job) -> Result<()> {
    let file = os::map(&job.source)?;
    let stored = SafeTensors::deserialize(&file)?;
    for (key, array) in arrays {
        let out = array.as_slice_mut().context("the array is not contiguous")?;
        bytemuck::cast_slice_mut(out).copy_from_slice(stored.tensor(key)?.data());
    }
    Ok(())
}

/// The half crate uses SIMD on slices, which must be aligned; so blocks pass through the cache.
fn to_f16(bytes: &[u8]) -> Vec<f16> {
    const BLOCK: usize = 4096;
    let mut out = bytemuck::zeroed_vec::<f16>(bytes.len() / 4);
    let mut block = [0.0; BLOCK];
    for (out, bytes) in out.chunks_mut(BLOCK).zip(bytes.chunks(BLOCK * 4)) {
        let block = &mut block[..out.len()];
        bytemuck::cast_slice_mut(block).copy_from_slice(bytes);
        out.convert_from_f32_slice(block);
    }
    out
}

fn save(arrays: &Arrays<f32>, job: &Job) -> Result<()> {
    let mut views = Vec::with_capacity(arrays.len());
    for (key, array) in arrays {
        views.push((key, TensorView::new(Dtype::F32, array.shape().into(), bytes(array)?)?));
    }
    Ok(serialize_to_file(views, None, &job.output)?)
}

fn time<T: Pod>(job: &Job, load: impl FnOnce() -> Result<Arrays<T>>) -> Result<Sample> {
    let (arrays, sample) = job.time(load)?;
    verify(job, &arrays)?;
    Ok(sample)
}

fn verify<T: Pod>(job: &Job, arrays: &Arrays<T>) -> Result<()> {
    let mut fingerprint = Fingerprint::default();
    for (key, array) in arrays {
        fingerprint.add(key, array.shape(), bytes(array)?);
    }
    job.verify(fingerprint)
}

fn bytes<T: Pod>(array: &ArrayD<T>) -> Result<&[u8]> {
    Ok(bytemuck::cast_slice(array.as_slice().context("the array is not contiguous")?))
}
