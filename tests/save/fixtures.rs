//! One sample in every format that we write.
//!
//! Those in `tests/data/fixtures/v1` were written by the first release, and every later one must
//! open them. `.ci/steps/50-python` has Python read both them and today's.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs};

use paramtree::{AnyTensor, Checkpoint, DType, DeviceResident, Save, Shared, StateDict};
use serde::{Deserialize, Serialize};
use tempfile::tempdir;

use crate::common::*;

const SAMPLES: [&str; 6] = [
    "sample.safetensors",
    "sample.pt",
    "sample.npz",
    "slashes.npz",
    "sharded/model.safetensors",
    "sharded/pytorch_model.bin",
];

/// A NaN with a payload.
const BEST: u32 = 0x7fc0_1234;

#[derive(DeviceResident)]
struct Sample {
    dtypes: BTreeMap<String, AnyTensor>,
    embed: Shared<AnyTensor>,
    scalar: AnyTensor,
    empty: AnyTensor,
    head: Shared<AnyTensor>,
    #[resident(persistent)]
    step: u64,
    #[resident(persistent)]
    best: f32,
    #[resident(persistent)]
    schedule: Option<Schedule>,
    #[resident(persistent)]
    exotic: Option<Exotic>,
}

#[derive(Serialize, Deserialize, PartialEq, Debug)]
enum Schedule {
    Cosine { rate: f64, restarts: Vec<i64>, warm: bool, name: String },
}

/// Has every tag that [`BEST`] does not need.
#[derive(Serialize, Deserialize, PartialEq, Debug)]
struct Exotic(u128, std::ffi::CString, BTreeMap<(u8, u8), Option<Option<f64>>>);

impl Sample {
    fn new(name: &str, tensor: fn(DType, &[usize]) -> AnyTensor) -> Self {
        let embed = Shared::new(tensor(DType::F32, &[4, 2, 3]));
        Self {
            dtypes: dtypes_for(name).map(|t| (t.to_string(), tensor(t, &[2, 5]))).collect(),
            head: embed.clone(),
            embed,
            scalar: tensor(DType::F64, &[]),
            empty: tensor(DType::F32, &[0, 3]),
            step: 0,
            best: 0.0,
            schedule: None,
            exotic: None,
        }
    }

    fn filled(name: &str) -> Self {
        let restarts = vec![-1, 1 << 40];
        let options = BTreeMap::from([((0, 1), Some(None)), ((2, 3), Some(Some(f64::INFINITY)))]);
        Self {
            step: 1200,
            best: f32::from_bits(BEST),
            schedule: Some(Schedule::Cosine { rate: 0.1, restarts, warm: true, name: "é".into() }),
            exotic: Some(Exotic(u128::MAX, c"\xff".into(), options)),
            ..Self::new(name, patterned)
        }
    }
}

fn check_samples(folder: &Path) -> Outcome {
    for name in SAMPLES {
        let (path, expected) = (folder.join(name), Sample::filled(name));
        assert_holds(&path, &expected);
        assert_eq!(Checkpoint::open(&path)?.metadata()["run"], "first");
        let mut found = Sample::new(name, AnyTensor::lazy);
        found.load(&path)?;
        assert_eq!((found.step, found.best.to_bits()), (expected.step, BEST), "{name}");
        assert_eq!((found.schedule, found.exotic), (expected.schedule, expected.exotic), "{name}");
    }
    Ok(())
}

/// Files with no persistent value, whose metadata would read as an alias and as a record.
const ANNOTATED: [&str; 4] =
    ["annotated.safetensors", "annotated.pt", "annotated.npz", "resaved/model.safetensors"];
const ANNOTATIONS: [(&str, &str); 2] = [("best", "a"), ("paramtree.version", "mine")];

fn bare() -> StateDict {
    StateDict::from_iter(["a", "b"].map(|key| (key, patterned(DType::I16, &[3]))))
}

fn check_annotated(folder: &Path) -> Outcome {
    for name in ANNOTATED {
        assert_holds(&folder.join(name), &bare());
        let checkpoint = Checkpoint::open(folder.join(name))?;
        assert_eq!(checkpoint.plain_values().len(), 0, "{name}");
        for (entry, text) in ANNOTATIONS {
            assert_eq!(checkpoint.metadata()[entry], text, "{name}");
        }
    }
    Ok(())
}

fn data(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(name)
}

#[test]
fn the_first_releases_files_open() -> Outcome {
    check_samples(&data("fixtures/v1"))?;
    check_annotated(&data("fixtures/v1"))
}

#[test]
fn todays_annotated_files_open() -> Outcome {
    let folder = tempdir()?;
    fs::create_dir(folder.path().join("resaved"))?;
    // Twice, so that the shards take a suffix.
    for name in ANNOTATED.repeat(2) {
        let save = Save::new(folder.path().join(name));
        let save = ANNOTATIONS.iter().fold(save, |save, &(entry, text)| save.metadata(entry, text));
        bare().save(if name.starts_with("resaved") { save.max_shard_bytes(6) } else { save })?;
    }
    check_annotated(folder.path())
}

/// They are kept if `PARAMTREE_TEST_OUTPUT` names a folder for them.
#[test]
fn todays_files_open() -> Outcome {
    let scratch = tempdir()?;
    let output = env::var_os("PARAMTREE_TEST_OUTPUT").map_or(scratch.path().into(), PathBuf::from);
    fs::create_dir_all(output.join("samples/sharded"))?;
    // The other way round, the safetensors shards would hide PyTorch's.
    for name in SAMPLES.into_iter().rev() {
        let save = Save::new(output.join("samples").join(name)).metadata("run", "first");
        Sample::filled(name).save(match name.starts_with("sharded") {
            true => save.max_shard_bytes(400),
            false => save.slash_names(name.starts_with("slashes")),
        })?;
    }
    check_samples(&output.join("samples"))?;

    // For transformers. The second save's shards need a suffix.
    let original = data("checkpoints/hf-gpt2-sharded");
    let gpt2 = StateDict::read(&original)?;
    let body: BTreeMap<String, _> =
        gpt2.iter().map(|(k, t)| (k.into(), Shared::new(t.clone()))).collect();
    let tied = Gpt2 { head: Shared::clone(&body["transformer.wte.weight"]), body };
    let sets = [("once", NAMES[0], 1), ("twice", NAMES[0], 2), ("torch", "pytorch_model.bin", 1)];
    for (folder, name, saves) in sets {
        let folder = output.join("gpt2").join(folder);
        fs::create_dir_all(&folder)?;
        fs::write(folder.join("config.json"), fs::read(original.join("config.json"))?)?;
        for _ in 0..saves {
            tied.save(Save::new(folder.join(name)).max_shard_bytes(12_000))?;
        }
        assert_holds(&folder, &tied);
    }
    Ok(())
}

#[derive(DeviceResident)]
struct Gpt2 {
    #[resident(flatten)]
    body: BTreeMap<String, Shared<AnyTensor>>,
    #[resident(rename = "lm_head.weight")]
    head: Shared<AnyTensor>,
}

/// For Python, which must find the one key `weight` in each.
#[test]
fn todays_files_open_with_settings() -> Outcome {
    #[derive(DeviceResident)]
    struct Attention {
        weight: AnyTensor,
        heads: usize,
    }

    let scratch = tempdir()?;
    let output = env::var_os("PARAMTREE_TEST_OUTPUT").map_or(scratch.path().into(), PathBuf::from);
    let model = Attention { weight: patterned(DType::F32, &[2]), heads: 12 };
    for extension in ["safetensors", "pt", "npz"] {
        let path = output.join("settings").with_extension(extension);
        model.save(&path)?;
        assert_holds(&path, &model);
    }
    Ok(())
}
