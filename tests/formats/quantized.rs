//! Quantised checkpoints give the real values that their own libraries do.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use paramtree::float8::F8E4M3;
use paramtree::ndarray::{Array, Array2, Ix2, s};
use paramtree::{
    AnyTensor, Checkpoint, DType, DeviceResident, ErrorKind, Load, Result, Save, Source, StateDict,
    Tensor, convert,
};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::{TempDir, tempdir};

use crate::capped::capped;
use crate::{assert_fails, data};

const LAYER: &str = "model.layers.0.mlp.down_proj";
const WEIGHT: &str = "model.layers.0.mlp.down_proj.weight";

fn json_in(file: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&fs::read(file).unwrap()).unwrap()
}

/// Each checkpoint whose name starts with `prefix`, with its quantised weights' manifests.
fn cases(prefix: &str) -> Vec<(PathBuf, serde_json::Map<String, Value>)> {
    let names = fs::read_dir(data("formats"))
        .unwrap()
        .map(|it| it.unwrap().file_name().into_string().unwrap());
    let case = |name: String| {
        let path = data("formats")
            .join(name.strip_suffix(".expected.json").filter(|it| it.starts_with(prefix))?);
        Some((path, json_in(data("formats").join(name))["quantized"].as_object()?.clone()))
    };
    let cases: Vec<_> = names.filter_map(case).collect();
    assert!(cases.len() >= 3);
    cases
}

fn hash(tensor: &AnyTensor) -> String {
    format!("{:x}", Sha256::digest(tensor.to_bytes().unwrap()))
}

/// A copy of a case, with a changed `quantization_config` and changed tensors.
fn edited(name: &str, config: Value, edit: impl FnOnce(&mut StateDict)) -> TempDir {
    let (folder, original) = (tempdir().unwrap(), data("formats").join(name));
    let (mut dict, mut all) =
        (StateDict::read(&original).unwrap(), json_in(original.join("config.json")));
    edit(&mut dict);
    dict.save(&folder).unwrap();
    all["quantization_config"].as_object_mut().unwrap().extend(config.as_object().unwrap().clone());
    fs::write(folder.path().join("config.json"), all.to_string()).unwrap();
    folder
}

fn floats_for(keys: &[&str]) -> BTreeMap<String, Tensor> {
    keys.iter().map(|&key| (key.into(), Tensor::default())).collect()
}

#[test]
fn float_leaves_and_conversions_get_the_references_bits() -> Result<()> {
    for (path, weights) in [cases("hf-"), cases("gguf-")].concat() {
        let (listed, folder) = (StateDict::scan(Load::new(&path).expand())?, tempdir()?);
        let mut model = floats_for(&Vec::from_iter(listed.keys()));
        model.load(&path)?;
        convert(&path, Save::new(&folder).dtype(DType::F32))?;
        let (converted, file) = (StateDict::read(&folder)?, Checkpoint::open(&path)?);
        for (key, manifest) in &weights {
            let expected = &manifest["dequantized"];
            assert_eq!(json!(model[key].shape()), expected["shape"]);
            for tensor in [&*model[key], &converted[&**key], &file.read_as(key, DType::F32)?] {
                assert_eq!(hash(tensor), expected["sha256"], "{key} of {}", path.display());
            }
        }
    }
    Ok(())
}

#[test]
fn any_part_of_a_weight_is_that_part_of_the_whole() -> Result<()> {
    for (path, weights) in cases("hf-") {
        let (file, key) = (Checkpoint::open(&path)?, weights.keys().next().unwrap());
        let values = |source: Source| file.read_as(source, DType::F32)?.to_array::<f32>();
        let whole = values(key.into())?;
        let (last, source) = (whole.ndim() - 1, Source::key(key));
        for (axis, range) in [(0, 1..2), (last - 1, 17..60), (last, 5..50)] {
            let expected = whole.slice_axis(paramtree::ndarray::Axis(axis), range.clone().into());
            assert_eq!(values(source.clone().slice(axis, range))?, expected, "{}", path.display());
        }
        assert_eq!(values(source.permute((0..=last).rev()))?, whole.t());
        let chunks = file.chunks(key, DType::F32, 333)?.map(|chunk| chunk?.to_bytes());
        assert!(chunks.collect::<Result<Vec<_>>>()?.concat() == Tensor::from(whole).to_bytes()?);
    }
    Ok(())
}

#[test]
fn a_model_with_leaves_for_the_scales_gets_what_is_stored() -> Result<()> {
    for (path, _) in cases("hf-") {
        let (stored, mut model) = (StateDict::read(&path)?, StateDict::scan(&path)?);
        model.load(&path)?;
        assert!(stored.iter().all(|(key, tensor)| hash(tensor) == hash(&model[key])));
    }
    let path = data("formats/hf-fp8-block");
    let mut widened = floats_for(&Vec::from_iter(StateDict::scan(&path)?.keys()));
    widened.load(&path)?;
    let codes = Checkpoint::open(&path)?.read(WEIGHT)?.to_array::<F8E4M3>()?;
    assert_eq!(widened[WEIGHT].view()?, codes.mapv(|code| code.to_f32()));
    Ok(())
}

#[test]
fn no_option_gives_a_float_leaf_codes_without_their_scales() -> Result<()> {
    let path = data("formats/hf-fp8-block");
    let expected = hash(&Checkpoint::open(&path)?.read_as(WEIGHT, DType::F32)?);
    let load = Load::new(&path).ignore("*.bias");
    for load in
        [load.clone().ignore("*_scale_inv"), load.clone().allow_unused("*"), load.only(WEIGHT)]
    {
        let mut model = floats_for(&[WEIGHT]);
        model.load(load)?;
        assert_eq!(hash(&model[WEIGHT]), expected);
    }
    let tied =
        edited("hf-fp8-block", json!({}), |dict| dict.tie("lm_head.weight", WEIGHT).unwrap());
    let mut model = floats_for(&[WEIGHT, "lm_head.weight"]);
    model.load(Load::new(&tied).ignore("*.bias"))?;
    assert!(model.values().all(|weight| hash(weight) == expected));
    Ok(())
}

#[test]
fn a_weight_of_many_chunks_and_a_stack_of_experts_get_the_right_scales() -> Result<()> {
    let codes = Array::from_shape_fn((3, 700, 900), |(a, b, c)| ((a + b * 3 + c) % 100) as u8);
    let scales = Array::from_shape_fn((3, 6, 8), |(a, b, c)| (1 + 100 * a + 10 * b + c) as f32);
    let codes = AnyTensor::from_bytes(DType::F8E4M3, codes.shape(), codes.as_slice().unwrap())?;
    let mut widened = floats_for(&["w"]);
    widened.load(StateDict::from_iter([("w", codes.clone())]))?;
    let folder = edited("hf-fp8-block", json!({}), |dict| {
        dict.insert("experts", codes);
        dict.insert("experts_scale_inv", Tensor::from(scales.clone()));
    });
    let found = Checkpoint::open(&folder)?.read_as("experts", DType::F32)?;
    let (found, widened) = (found.view::<f32>()?, widened["w"].view()?);
    for (at, &value) in found.indexed_iter() {
        assert_eq!(value, widened[&at] * scales[[at[0], at[1] / 128, at[2] / 128]]);
    }
    Ok(())
}

#[test]
fn gptq_has_other_widths_and_a_format_whose_zeros_are_not_lowered() -> Result<()> {
    let (inputs, outputs) = (48, 48);
    for bits in [2, 4, 8] {
        let code = |a: usize, b: usize| ((7 * a + 3 * b + a * b) % (1 << bits)) as u32;
        let per_word = 32 / bits;
        let word = |at: &dyn Fn(usize) -> u32| {
            (0..per_word).map(|n| at(n) << (n * bits)).sum::<u32>() as i32
        };
        let words = Array2::from_shape_fn((inputs / per_word, outputs), |(a, b)| {
            word(&|n| code(a * per_word + n, b))
        });
        let zeros = Array2::from_shape_fn((3, outputs / per_word), |(a, b)| {
            word(&|n| code(b * per_word + n, a))
        });
        let config = json!({"bits": bits, "group_size": 16, "checkpoint_format": "gptq_v2"});
        let folder = edited("hf-gptq", config, |dict| {
            *dict = StateDict::new();
            dict.insert("l.qweight", Tensor::from(words));
            dict.insert("l.qzeros", Tensor::from(zeros));
            dict.insert("l.scales", Tensor::from(Array2::from_elem((3, outputs), 0.5_f32)));
        });
        let expected = Array2::from_shape_fn((outputs, inputs), |(b, a)| {
            0.5 * (code(a, b) as f32 - code(b, a / 16) as f32)
        });
        let found = Tensor::<f32, Ix2>::try_from(Checkpoint::open(&folder)?.read("l.weight")?)?;
        assert_eq!(found.view()?, expected, "{bits} bits");
    }
    Ok(())
}

#[test]
fn a_scheme_that_is_not_known_is_named_and_its_tensors_can_still_be_read() -> Result<()> {
    for (case, config, name) in [
        ("hf-fp8-block", json!({"quant_method": "modelopt"}), "`modelopt`"),
        ("hf-fp8-channel", json!({"format": "pack-quantized"}), "pack-quantized"),
        ("hf-gptq", json!({"bits": 3}), "3 bits"),
        ("hf-gptq", json!({"checkpoint_format": "marlin"}), "marlin"),
        ("hf-awq", json!({"version": "gemv"}), "gemv"),
        ("hf-bnb-nf4", json!({"load_in_8bit": true}), "8 bits"),
    ] {
        let (folder, out) = (edited(case, config, |_| {}), tempdir()?);
        let lenient = Load::new(&folder).allow_unused("*");
        assert_fails(floats_for(&[WEIGHT]).load(lenient), ErrorKind::Format, name);
        assert_fails(
            Checkpoint::open(&folder)?.read_as(WEIGHT, DType::F32),
            ErrorKind::Format,
            name,
        );
        assert_fails(convert(&folder, Save::new(&out).dtype(DType::BF16)), ErrorKind::Format, name);
        StateDict::scan(&folder)?.load(&folder)?;
    }
    Ok(())
}

#[test]
fn tensors_that_do_not_fit_their_scheme_are_an_error_that_names_the_weight() {
    capped(|| {
        let state =
            |text: &str| AnyTensor::from(Tensor::from(Array::from(text.as_bytes().to_vec())));
        let zeros = |dtype, shape: &[usize]| AnyTensor::zeros(dtype, shape).unwrap();
        let nf4 = ".weight.quant_state.bitsandbytes__nf4";
        for (case, ending, tensor) in [
            ("hf-fp8-block", ".weight_scale_inv", zeros(DType::F32, &[3, 2])),
            ("hf-fp8-block", ".weight_scale_inv", zeros(DType::F32, &[0])),
            ("hf-fp8-channel", ".weight_scale", zeros(DType::F32, &[1, 96])),
            ("hf-gptq", ".g_idx", Tensor::from(Array::from(vec![-1; 256])).into()),
            ("hf-gptq", ".g_idx", zeros(DType::I32, &[255])),
            ("hf-gptq", ".qzeros", zeros(DType::I32, &[])),
            ("hf-awq", ".scales", zeros(DType::I8, &[2, 96])),
            ("hf-awq", ".qweight", zeros(DType::I32, &[0, 1 << 60])),
            ("hf-bnb-nf4", ".weight.quant_map", zeros(DType::F32, &[15])),
            ("hf-bnb-nf4", nf4, state("{")),
            ("hf-bnb-nf4", nf4, state(r#"{"shape": [96, 256], "blocksize": 0}"#)),
            ("hf-bnb-nf4", nf4, state(r#"{"shape": [99999999, 99999], "blocksize": 64}"#)),
        ] {
            let folder = edited(case, json!({}), |dict| {
                drop(dict.insert(format!("{LAYER}{ending}"), tensor))
            });
            assert_fails(StateDict::read(Load::new(&folder).expand()), ErrorKind::Format, LAYER);
        }
    });
}

#[test]
fn each_code_of_each_narrow_float_has_its_value() -> Result<()> {
    let references = StateDict::read(data("narrow-floats.npz"))?;
    assert_eq!(references.len(), 6);
    for (name, expected) in &references {
        let (dtype, count) = (name.parse::<DType>()?, expected.len());
        let width = count.ilog2() as usize;
        let bit = |n: usize| (((n / width) >> (n % width)) & 1) as u8;
        let bytes: Vec<u8> =
            (0..count * width / 8).map(|at| (0..8).map(|n| bit(8 * at + n) << n).sum()).collect();
        let folder = tempdir()?;
        StateDict::from_iter([("w", AnyTensor::from_bytes(dtype, &[count], &bytes)?)])
            .save(&folder)?;
        let found = Checkpoint::open(&folder)?.read_as("w", DType::F32)?;
        for (&found, &expected) in found.view::<f32>()?.iter().zip(&expected.view::<f32>()?) {
            assert!(
                found.to_bits() == expected.to_bits() || (found.is_nan() && expected.is_nan()),
                "{name}"
            );
        }
    }
    Ok(())
}

#[test]
fn complex_numbers_are_reordered_whole() -> Result<()> {
    let parts = Array::from_iter((0..12).map(f64::from)).into_shape_with_order((2, 3, 2))?;
    let tensor =
        AnyTensor::from_bytes(DType::C128, &[2, 3], &Tensor::from(parts.clone()).to_bytes()?)?;
    let turned = StateDict::read(Load::new(StateDict::from_iter([("z", tensor)])).transpose("z"))?;
    let found = turned["z"].blocks::<f64>()?;
    assert!(found.view()?.iter().eq(parts.view().permuted_axes([1, 0, 2])));
    assert_eq!(found.view()?.slice(s![1, ..]).to_vec(), [6.0, 7.0]);
    assert_fails(found.blocks::<u8>(), ErrorKind::Mismatch, "no blocks");
    Ok(())
}

#[test]
fn a_closure_gets_real_values_unless_it_reads_the_scales_too() -> Result<()> {
    let (path, out) = (data("formats/hf-fp8-channel"), tempdir()?);
    let (file, scale) = (Checkpoint::open(&path)?, format!("{WEIGHT}_scale"));
    let expected = hash(&file.read_as(WEIGHT, DType::F32)?);
    for source in [
        Source::compute::<f32>([WEIGHT], |mut parts| Ok(parts.remove(0))),
        Source::compute::<f32>([WEIGHT, &scale], |parts| Ok(&parts[0] * &parts[1])),
    ] {
        let (load, mut model) =
            (Load::new(&path).ignore("*.bias").source("w", source.clone()), floats_for(&["w"]));
        model.load(&load)?;
        let (dict, alone) = (
            StateDict::read(load)?,
            [file.read(source.clone())?, file.read_as(source, DType::F32)?],
        );
        assert_eq!(dict.len(), 1);
        assert!(
            [&*model["w"], &dict["w"], &alone[0], &alone[1]].iter().all(|it| hash(it) == expected)
        );
    }
    convert(&path, Save::new(&out).dtype_for("*.weight", DType::F32))?;
    assert_eq!(hash(&StateDict::read(&out)?[WEIGHT]), expected);
    Ok(())
}

#[test]
fn codes_are_never_widened_while_their_scale_stays_behind() -> Result<()> {
    let alone =
        edited("hf-fp8-block", json!({}), |dict| drop(dict.remove(&format!("{WEIGHT}_scale_inv"))));
    let unknown = edited("hf-fp8-block", json!({"quant_method": "other"}), |_| {});
    let beside = edited("hf-fp8-block", json!({}), |_| {});
    fs::rename(beside.path().join("config.json"), beside.path().join("hf_quant_config.json"))?;
    let copy = Source::compute::<f32>([WEIGHT], |mut parts| Ok(parts.remove(0)));
    for (folder, cause) in [(&alone, "has no scale"), (&unknown, "`other`"), (&beside, "modelopt")]
    {
        let load = Load::new(folder).allow_unused("*");
        let mut on_disk = floats_for(&[WEIGHT]);
        on_disk.place(&serde_json::from_str(r#"{"": "disk"}"#).unwrap())?;
        assert_fails(on_disk.load(&load), ErrorKind::Format, cause);
        assert_fails(
            floats_for(&["w"]).load(load.source("w", copy.clone())),
            ErrorKind::Format,
            cause,
        );
        assert_fails(
            Checkpoint::open(folder)?.read_as(WEIGHT, DType::F32),
            ErrorKind::Format,
            cause,
        );
    }
    let renamed = Load::new(data("formats/hf-fp8-block"))
        .allow_unused("*")
        .source("q.*", format!("{LAYER}.*"));
    assert_fails(floats_for(&["q.weight"]).load(renamed), ErrorKind::Mismatch, "without its scale");
    Ok(())
}

#[test]
fn the_scales_of_activations_go_to_a_leaf_or_nowhere() -> Result<()> {
    let (input, key) = (format!("{LAYER}.input_scale"), "model.layers.0.self_attn.k_scale");
    let folder = edited("hf-fp8-block", json!({}), |dict| {
        for key in [&input, key] {
            dict.insert(key, AnyTensor::zeros(DType::F32, &[]).unwrap());
        }
    });
    let mut model = floats_for(&[WEIGHT, &input]);
    model.load(Load::new(&folder).ignore("*.bias"))?;
    assert_eq!(
        hash(&model[WEIGHT]),
        hash(&Checkpoint::open(&folder)?.read_as(WEIGHT, DType::F32)?)
    );
    Ok(())
}

#[test]
fn gptqmodel_lowers_a_whole_word_of_zeros() -> Result<()> {
    let folder = edited("hf-gptq", json!({"meta": {"quantizer": ["gptqmodel:4.0.0"]}}), |dict| {
        *dict = StateDict::new();
        dict.insert("l.qweight", Tensor::from(Array2::<i32>::zeros((1, 8))));
        dict.insert("l.qzeros", Tensor::from(Array2::from_elem((1, 1), 0x7654_3050 - 0x1111_1111)));
        dict.insert("l.scales", Tensor::from(Array2::from_elem((1, 8), -1.0_f32)));
    });
    let weight = Checkpoint::open(&folder)?.read("l.weight")?;
    assert_eq!(weight.view::<f32>()?.slice(s![.., 0]).to_vec(), [0., 5., 0., 3., 4., 5., 6., 7.]);
    Ok(())
}

#[test]
fn a_copy_never_has_codes_that_have_lost_their_scale() -> Result<()> {
    for case in ["hf-fp8-block", "hf-gptq", "hf-bnb-nf4"] {
        let path = data("formats").join(case);
        let expected = hash(&Checkpoint::open(&path)?.read_as(WEIGHT, DType::F32)?);
        assert_eq!(hash(&StateDict::read(Load::new(&path).only("*.weight"))?[WEIGHT]), expected);
    }
    let path = data("formats/hf-fp8-block");
    assert_eq!(
        StateDict::scan(Load::new(&path).ignore("*_scale_inv"))?[WEIGHT].dtype(),
        DType::F32
    );

    let (dict, file) = (
        StateDict::read(&path)?,
        Checkpoint::from_bytes(fs::read(path.join("model.safetensors"))?)?,
    );
    assert_fails(file.read_as(WEIGHT, DType::F32), ErrorKind::Mismatch, "config.json");
    assert_fails(
        floats_for(&[WEIGHT]).load(Load::new(dict).allow_unused("*")),
        ErrorKind::Mismatch,
        "weight_scale_inv",
    );
    Ok(())
}

#[test]
fn the_config_beside_an_archive_is_not_that_of_its_member() -> Result<()> {
    let folder = edited("hf-gptq", json!({}), |_| {});
    let (member, archive) =
        (fs::read(folder.path().join("model.safetensors"))?, folder.path().join("other.tar"));
    fs::write(&archive, crate::build::tar(&[("model.safetensors", &member)]))?;
    assert_fails(Checkpoint::open(archive)?.read(WEIGHT), ErrorKind::Mismatch, "no tensor");
    Ok(())
}
