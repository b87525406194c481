//! paramtree, through its public API and with its default settings.

use std::hint::black_box;

use anyhow::{Result, ensure};
use paramtree::ndarray::Ix2;
use paramtree::{AnyTensor, DType, Device, DeviceResident, Load, Param, Save, Sharding, StateDict};

use crate::fingerprint::Fingerprint;
use crate::inputs::{self, Input, SMALL_SHAPE};
use crate::job::{Job, Sample, Work};

#[derive(DeviceResident)]
struct Layers {
    layers: Vec<Layer>,
}

#[derive(DeviceResident)]
struct Layer {
    weight: Param<f32, Ix2>,
}

pub fn run(job: &Job) -> Result<Sample> {
    let from = || Load::new(&job.source);
    match (job.work, job.input) {
        (Work::Load | Work::LoadTorch | Work::LoadNumpy, _) => read(job, from),
        (Work::LoadGguf, _) => read(job, || from().expand()),
        (Work::LoadS3, _) => read(job, || Load::new(job.url.as_str())),
        // SAFETY: nothing writes to a finished input.
        (Work::Map, _) => read(job, || unsafe { from().mapped() }),
        (Work::Transposed, _) => read(job, || from().transpose("h.*.c_*.weight")),
        (Work::Sharded, _) => read(job, || from().shard(0, 2, &Sharding::new().split("*", 0))),
        (Work::InPlace, _) => {
            let mut model = lazy_map(job, DType::F32)?;
            paramtree::init::fill(&mut model, |_, _| Some(paramtree::init::Init::constant(1.0)))?;
            let (_report, sample) = job.time(|| Ok(model.load(from().in_place())?))?;
            job.verify(fingerprint(&model)?).map(|()| sample)
        }
        (Work::CastBf16, _) => run_on(lazy_map(job, DType::BF16)?, job),
        (Work::CastF16, _) => run_on(lazy_map(job, DType::F16)?, job),
        (_, Input::Small(count)) => {
            let layers = (0..count).map(|_| Layer { weight: Param::lazy(SMALL_SHAPE) }).collect();
            run_on(Layers { layers }, job)
        }
        _ => run_on(lazy_map(job, DType::F32)?, job),
    }
}

fn read(job: &Job, from: impl FnOnce() -> Load) -> Result<Sample> {
    let (tensors, sample) = job.time(|| Ok(StateDict::read(from())?))?;
    job.verify(fingerprint(&tensors)?).map(|()| sample)
}

/// A model with the file's keys and shapes, and no memory yet. Another parser finds them, so that
/// ours starts as cold as the peers' do.
fn lazy_map(job: &Job, dtype: DType) -> Result<StateDict> {
    let shapes = inputs::shapes(&job.source)?;
    Ok(shapes.into_iter().map(|(key, shape)| (key, AnyTensor::lazy(dtype, &shape))).collect())
}

fn run_on(mut model: impl DeviceResident, job: &Job) -> Result<Sample> {
    let (_report, load) = job.time(|| Ok(model.load(job.source.as_path())?))?;
    let sample = match job.work {
        Work::Move => {
            let _source = model.state_dict()?; // Shares the tensors' memory, and so keeps it alive.
            let sample = time_move(&mut model, "native:1", job)?;
            let moved = "native:1".parse::<Device>()?.allocated_bytes();
            ensure!(moved >= 4 * job.elements as u64, "only {moved} bytes were moved");
            sample
        }
        Work::Stay => time_move(&mut model, "cpu", job)?,
        Work::Walk => job.time_walk(|| count_elements(&model))?,
        Work::Save | Work::SaveSynced => {
            let sync = job.work == Work::SaveSynced;
            job.time(|| Ok(model.save(Save::new(&job.output).sync(sync))?))?.1
        }
        _ => load,
    };
    job.verify(fingerprint(&model.state_dict()?)?)?;
    Ok(sample)
}

fn time_move(model: &mut impl DeviceResident, device: &str, job: &Job) -> Result<Sample> {
    Ok(job.time(|| Ok(model.to_device(device).map(drop)?))?.1)
}

fn count_elements(model: &impl DeviceResident) -> Result<usize> {
    let mut count = 0;
    model.for_each_leaf(|path, leaf| {
        black_box(path);
        count += leaf.len();
        Ok(())
    })?;
    Ok(count)
}

fn fingerprint(tensors: &StateDict) -> Result<Fingerprint> {
    let mut fingerprint = Fingerprint::default();
    for (key, tensor) in tensors.iter() {
        fingerprint.add(key, tensor.shape(), &tensor.to_bytes()?);
    }
    Ok(fingerprint)
}
