//! Small models, and ways to look at what was saved.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use paramtree::ndarray::{Array1, Ix1};
use paramtree::{AnyTensor, DType, DeviceResident, ErrorKind, Result, Save, StateDict, Tensor};

pub use crate::gpu::Outcome;

/// A file name for each format.
pub const NAMES: [&str; 3] = ["model.safetensors", "model.pt", "model.npz"];

/// A model whose every number is its step, so that a mix of two saves shows.
#[derive(DeviceResident, Clone)]
pub struct Model {
    pub layers: Vec<Tensor<f32, Ix1>>,
    #[resident(persistent)]
    pub step: u32,
}

impl Model {
    pub const LAYERS: usize = 6;
    const WIDTH: usize = 256;

    pub fn at(step: u32) -> Self {
        Self::with_width(step, Self::WIDTH)
    }

    pub fn with_width(step: u32, width: usize) -> Self {
        let layer = |_| Tensor::from(Array1::from_elem(width, step as f32));
        Self { layers: (0..Self::LAYERS).map(layer).collect(), step }
    }
}

/// Splits [`Model::at`] into 1, 2, 3 or 6 files.
pub fn in_files(path: impl AsRef<Path>, files: usize) -> Save {
    Save::new(path).max_shard_bytes((Model::LAYERS / files * Model::WIDTH * 4) as u64)
}

/// The step of the [`Model`] at `path`, which must be whole.
#[track_caller]
pub fn step_at(path: impl AsRef<Path>) -> u32 {
    let mut model = Model { layers: vec![Tensor::default(); Model::LAYERS], step: 0 };
    model.load(path.as_ref()).unwrap();
    for layer in &model.layers {
        let numbers = layer.view().unwrap();
        assert!(numbers.iter().all(|&x| x == model.step as f32), "two saves are mixed");
    }
    model.step
}

/// A tensor of varied bytes. `tests/python/read_back.py` knows the formula.
pub fn patterned(dtype: DType, shape: &[usize]) -> AnyTensor {
    let len = shape.iter().product::<usize>() * dtype.size();
    let modulus = if dtype == DType::Bool { 2 } else { 251 };
    let bytes: Vec<_> = (0..len).map(|n| ((n * 37 + len) % modulus) as u8).collect();
    AnyTensor::from_bytes(dtype, shape, &bytes).unwrap()
}

pub fn keyed(keys: &[&str]) -> BTreeMap<String, AnyTensor> {
    keys.iter().zip(1..).map(|(&key, len)| (key.into(), patterned(DType::F32, &[len]))).collect()
}

/// The dtypes that a file of this name can hold.
pub fn dtypes_for(name: &str) -> impl Iterator<Item = DType> {
    let lacking = [DType::BF16, DType::F8E4M3, DType::F8E5M2];
    DType::ALL[..=DType::Bool as usize]
        .iter()
        .copied()
        .filter(move |t| !(name.ends_with("npz") && lacking.contains(t)))
}

pub type Tensors = BTreeMap<String, (DType, Vec<usize>, Vec<u8>)>;

pub fn tensors_of(dict: &StateDict) -> Tensors {
    let contents = |t: &AnyTensor| (t.dtype(), t.shape().to_vec(), t.to_bytes().unwrap());
    dict.iter().map(|(key, tensor)| (key.into(), contents(tensor))).collect()
}

/// Checks that the checkpoint at `path` has the tree's tensors and no others, bit for bit.
#[track_caller]
pub fn assert_holds(path: &Path, tree: &impl DeviceResident) {
    let saved = tensors_of(&StateDict::read(path).unwrap());
    assert!(saved == tensors_of(&tree.state_dict().unwrap()), "{} differs", path.display());
}

#[track_caller]
pub fn assert_fails(outcome: Result<()>, kind: ErrorKind, mentions: &str) {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert!(error.to_string().contains(mentions), "{error}");
}

pub fn listing(folder: impl AsRef<Path>) -> Vec<String> {
    let name =
        |entry: std::io::Result<fs::DirEntry>| entry.unwrap().file_name().display().to_string();
    let mut names: Vec<_> = fs::read_dir(folder).unwrap().map(name).collect();
    names.sort();
    names
}

/// The metadata of a safetensors file, as the format's own crate reads it.
pub fn header_metadata(path: &Path) -> BTreeMap<String, String> {
    let (_, header) = safetensors::SafeTensors::read_metadata(&fs::read(path).unwrap()).unwrap();
    header.metadata().clone().unwrap().into_iter().collect()
}
