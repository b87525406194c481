//! Files that Python wrote give what Python reads from them. `tests/data/README.md` has the fields.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;

use paramtree::{AnyTensor, Checkpoint, DType, Format, Load, Result, StateDict};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::data;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Expected {
    pub format: String,
    pub tensors: BTreeMap<String, Tensor>,
    values: BTreeMap<String, Value>,
    pub objects: BTreeMap<String, String>,
    metadata: Option<BTreeMap<String, String>>,
    ties: Vec<[String; 2]>,
    quantized: BTreeMap<String, Quantized>,
    error: Option<String>,
    open: Option<String>,
}

#[derive(Deserialize)]
struct Quantized {
    /// A GGUF block type. The names of other schemes are no dtypes.
    #[serde(rename = "type", deserialize_with = "known_dtype")]
    dtype: Option<DType>,
    shape: Vec<usize>,
    sha256: Option<String>,
    /// The keys that it is expanded from, if it has no stored form of its own.
    stored: Option<Vec<String>>,
    dequantized: Tensor,
}

impl Quantized {
    /// What a state dict has under its key.
    fn listed(&self) -> Option<Tensor> {
        match (&self.stored, self.dtype) {
            (Some(_), _) => None,
            (None, None) => Some(self.dequantized.clone()),
            (None, dtype) => {
                Some(Tensor { dtype, shape: self.shape.clone(), sha256: self.sha256.clone()? })
            }
        }
    }
}

#[derive(Clone, Debug, Deserialize, PartialEq)]
pub struct Tensor {
    #[serde(deserialize_with = "known_dtype")]
    dtype: Option<DType>,
    shape: Vec<usize>,
    sha256: String,
}

fn known_dtype<'de, D: Deserializer<'de>>(name: D) -> Result<Option<DType>, D::Error> {
    Ok(String::deserialize(name)?.parse().ok())
}

impl Tensor {
    pub fn of(tensor: &AnyTensor) -> Self {
        let sha256 = format!("{:x}", Sha256::digest(tensor.to_bytes().unwrap()));
        Self { dtype: Some(tensor.dtype()), shape: tensor.shape().into(), sha256 }
    }
}

/// Every file and folder that has an expectation.
pub fn cases() -> Vec<(PathBuf, Expected)> {
    let cases: Vec<_> = ["checkpoints", "unusual"].into_iter().flat_map(cases_in).collect();
    assert!(cases.len() > 60, "the test data is incomplete");
    cases
}

/// A case's path is the one to open: a file in its folder, if the expectation names one.
pub fn cases_in(folder: &str) -> Vec<(PathBuf, Expected)> {
    let mut cases: Vec<_> = (fs::read_dir(data(folder)).unwrap())
        .filter_map(|entry| {
            let path = entry.unwrap().path();
            let name = path.file_name()?.to_str()?.strip_suffix(".expected.json")?;
            let expected: Expected = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
            let mut path = path.with_file_name(name);
            path.extend(&expected.open);
            Some((path, expected))
        })
        .collect();
    cases.sort_by(|a, b| a.0.cmp(&b.0));
    cases
}

#[test]
fn every_case_gives_its_expected_result_by_path() {
    for (path, expected) in cases() {
        println!("{}", path.display());
        check(Checkpoint::open(&path), &expected, &path.display().to_string());
    }
}

#[test]
fn every_file_gives_its_expected_result_from_bytes() {
    for (path, expected) in cases().into_iter().filter(|(path, _)| path.is_file()) {
        println!("{}", path.display());
        let opened = Checkpoint::from_bytes(fs::read(&path).unwrap());
        check(opened, &expected, "the checkpoint in memory");
    }
}

#[test]
fn every_other_frameworks_file_gives_its_expected_result() {
    for (path, expected) in cases_in("formats") {
        println!("{}", path.display());
        check(Checkpoint::open(&path), &expected, &path.display().to_string());
    }
}

pub fn check(opened: Result<Checkpoint>, expected: &Expected, name: &str) {
    if let Some(part) = &expected.error {
        let message = opened.unwrap_err().to_string();
        // The file's name must not be what supplies the expected word.
        let cause = message.strip_prefix(name).expect(&message).to_lowercase();
        return assert!(cause.contains(&part.to_lowercase()), "{message}");
    }
    let checkpoint = opened.unwrap();
    let format = match &*expected.format {
        "safetensors" | "dcp-safetensors" => Format::Safetensors,
        "dcp" => Format::Distributed,
        // The cases that are named for their wrapping all hold what `torch.save` wrote.
        "torch-zip" | "torchscript" | "tar" | "zip" | "gzip" => Format::Torch,
        "pickle" => Format::Pickle,
        "torch-legacy" => Format::TorchLegacy,
        "npy" => Format::Npy,
        "npz" => Format::Npz,
        "gguf" => Format::Gguf,
        "hdf5" | "keras" => Format::Hdf5,
        "flax-msgpack" => Format::Flax,
        "onnx" => Format::Onnx,
        other => panic!("unknown format {other}"),
    };
    assert_eq!(checkpoint.format(), format);
    let readable =
        checkpoint.unreadable().map(|(key, _)| key).fold(Load::new(&checkpoint), Load::ignore);
    check_tensors(&StateDict::read(readable).unwrap(), expected);
    for (key, Quantized { dequantized, .. }) in &expected.quantized {
        assert_eq!(
            &Tensor::of(&checkpoint.read_as(&**key, DType::F32).unwrap()),
            dequantized,
            "{key}"
        );
    }
    check_the_rest(&checkpoint, expected);
}

fn check_tensors(state: &StateDict, expected: &Expected) {
    let mut tensors = expected.tensors.clone();
    for [alias, kept] in &expected.ties {
        tensors.entry(alias.clone()).or_insert_with(|| expected.tensors[kept].clone());
    }
    let quantized = expected.quantized.iter();
    tensors.extend(quantized.filter_map(|(key, it)| Some((key.clone(), it.listed()?))));
    // Some expectations give a short NumPy vector only as a value, which it is as well.
    let is_vector = |key: &str| {
        expected.values.contains_key(key)
            && expected.objects.get(key).is_some_and(|kind| kind == "numpy.ndarray")
    };
    let found = state
        .iter()
        .filter(|(key, _)| !is_vector(key))
        .map(|(key, tensor)| (key.to_owned(), Tensor::of(tensor)));
    assert_eq!(found.collect::<BTreeMap<_, _>>(), tensors);

    let ties: BTreeSet<_> = state.ties().map(|(a, b)| BTreeSet::from([a, b])).collect();
    assert_eq!(ties, expected.ties.iter().map(|[a, b]| BTreeSet::from([&**a, &**b])).collect());
}

fn check_the_rest(checkpoint: &Checkpoint, expected: &Expected) {
    for (key, value) in &expected.values {
        // Only serializing turns bytes into JSON, and only `value` looks inside a container.
        let whole = checkpoint.plain_values().find(|(name, _)| name == key);
        let whole = whole.map(|(_, whole)| serde_json::to_value(whole).unwrap());
        assert_eq!(whole.or_else(|| checkpoint.value(key).unwrap()).as_ref(), Some(value), "{key}");
    }

    // NumPy's scalars and short vectors are read as values, so they are not passed over.
    let mut objects: BTreeMap<_, _> = expected.objects.iter().map(|(k, v)| (&**k, &**v)).collect();
    objects.retain(|key, _| !expected.values.contains_key(*key));
    assert_eq!(checkpoint.skipped().collect::<BTreeMap<_, _>>(), objects);

    if let Some(mut metadata) = expected.metadata.clone() {
        metadata.retain(|name, _| expected.ties.iter().all(|[alias, _]| alias != name));
        assert_eq!(checkpoint.metadata(), &metadata);
    }
}
