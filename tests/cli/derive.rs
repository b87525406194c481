//! What `derive` prints is kept in `generated/`, where the compiler, clippy and rustfmt see it.
//! To renew those files, run these tests with `PARAMTREE_BLESS=1`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::{env, fs};

use paramtree::half::bf16;
use paramtree::ndarray::Array2;
use paramtree::{AnyTensor, DType, DeviceResident, Load, StateDict, Tensor};

use crate::common::{Desk, data, vector, zeros};
use crate::generated;

/// Checks that the command still prints the module, and that its model takes all of the file.
fn check(module: &str, file: &Path, mut model: impl DeviceResident) {
    let printed = Desk::new().ok(&["derive", file.to_str().unwrap()]);
    let kept = format!("{}/tests/cli/generated/{module}.rs", env!("CARGO_MANIFEST_DIR"));
    if env::var_os("PARAMTREE_BLESS").is_some() {
        return fs::write(kept, printed).unwrap();
    }
    assert_eq!(printed, fs::read_to_string(kept).unwrap().replace("\r\n", "\n"));

    let report = model.load(file).unwrap();
    assert!(report.unused().is_empty(), "{report}");
    let mut stored = StateDict::read(file).unwrap();
    for (key, from, to) in report.casts() {
        assert!(from.size() < 4 && to == DType::F32, "`{key}` went from {from} to {to}");
        let mut widened = AnyTensor::lazy(to, stored[key].shape());
        widened.load(Load::new(file).select(key)).unwrap();
        *stored.get_mut(key).unwrap() = widened;
    }
    let implied: &[_] = match module {
        "gpt2" => &[("lm_head.weight", "transformer.wte.weight")],
        "bert" => &[
            ("cls.predictions.decoder.weight", "bert.embeddings.word_embeddings.weight"),
            ("cls.predictions.decoder.bias", "cls.predictions.bias"),
        ],
        _ => &[],
    };
    implied.iter().for_each(|&(alias, key)| stored.tie(alias, key).unwrap());
    assert_eq!(contents(&model.state_dict().unwrap()), contents(&stored));
}

/// Each key's bytes, and the keys that it is tied to.
fn contents(dict: &StateDict) -> BTreeMap<&str, (Vec<u8>, BTreeSet<&str>)> {
    let tied = |tensor| dict.keys().filter(move |key| std::ptr::eq(&dict[key], tensor)).collect();
    dict.iter().map(|(key, tensor)| (key, (tensor.to_bytes().unwrap(), tied(tensor)))).collect()
}

#[test]
fn conformance_files_load_into_their_structs() {
    check("gpt2", data("hf-gpt2-sharded").as_ref(), generated::gpt2::Model::lazy());
    check("bert", data("hf-bert-single").as_ref(), generated::bert::Model::lazy());
    check("convnet", data("st-convnet.safetensors").as_ref(), generated::convnet::Model::lazy());
    check("dtypes", data("st-all-dtypes.safetensors").as_ref(), generated::dtypes::Model::lazy());
    check("training", data("pt-training.pt").as_ref(), generated::training::Model::lazy());
    check("tied", data("pt-tied.pt").as_ref(), generated::tied::Model::lazy());
    check("array", data("np-plain.npy").as_ref(), generated::array::Model::lazy());
    check("empty", data("st-no-tensors.safetensors").as_ref(), generated::empty::Model::lazy());
    check("chainer", data("chainer-stored.npz").as_ref(), generated::chainer::Model::lazy());
}

/// Keys that are no identifiers, that clash, or that try to leave their string.
pub fn hostile() -> StateDict {
    let keys = [
        "",
        "a..b",
        ".lead",
        "trail.",
        "type",
        "self",
        "Self.x",
        "crate",
        "_",
        "fooBar",
        "foo_bar",
        "FooBar",
        "foo-bar",
        "vec.a",
        "option.b",
        "param.c",
        "model.d",
        "device.e",
        "both",
        "both.inner",
        "7up",
        "007",
        "重み",
        "\")] struct Escaped; /*",
        "line\r\nbreak\\",
        "\u{1b}[2J\u{7}\u{9b}\u{202e}.weight",
    ];
    let mut dict: StateDict =
        keys.into_iter().zip(0..).map(|(key, n)| (key, vector(&[n as f32]))).collect();
    dict.tie("tied..too", "type").unwrap();
    dict.tie("both.mask", "crate").unwrap();
    dict.insert_value("fn", 3).unwrap();
    dict.insert_value("odd..value", "\u{1b}[2J").unwrap();
    dict.insert_value("vec", true).unwrap();
    dict
}

#[test]
fn hostile_keys_stay_text_and_load() {
    let desk = Desk::new();
    desk.save("m", &hostile());
    check("hostile", &desk.path("m"), generated::hostile::Model::lazy());
}

#[test]
fn uneven_layers_become_vecs_options_and_maps() {
    let mut dict = StateDict::new();
    let mut linear = |path: String| drop(dict.insert(path + ".weight", zeros(&[2, 3])));
    for layer in 0..3 {
        linear(format!("layers.{layer}.proj"));
        linear(format!("sequence.{}", 2 * layer));
        (0..2 * layer).for_each(|expert| linear(format!("layers.{layer}.experts.{expert}")));
    }
    (4..8).for_each(|layer| linear(format!("stage.{layer}")));
    (0..4).for_each(|layer| drop(dict.insert(format!("tail.{layer}.weight"), zeros(&[2, 3]))));
    (1..4).for_each(|layer| drop(dict.insert(format!("tail.{layer}.bias"), zeros(&[2]))));
    dict.insert("stage.5.bias", zeros(&[2]));
    dict.insert("layers.1.proj.bias", zeros(&[2]));
    dict.tie("layers.2.proj.weight", "layers.1.proj.weight").unwrap();
    dict.insert("deep", AnyTensor::zeros(DType::F16, &[1; 7]).unwrap());
    dict.insert_value("betas", [0.9, f64::INFINITY]).unwrap();
    dict.insert_value("config", (1, "two")).unwrap();

    let desk = Desk::new();
    desk.save("m", &dict);
    check("uneven", &desk.path("m"), generated::uneven::Model::lazy());
}

#[test]
fn only_parts_that_are_no_known_layer_give_up_their_rank() {
    let (desk, mut dict) = (Desk::new(), StateDict::new());
    for (n, shape) in [&[2, 3][..], &[2, 3, 1, 1]].into_iter().enumerate() {
        dict.insert(format!("moments.{n}.mean"), zeros(shape));
        dict.insert(format!("steps.{n}.weight"), zeros(shape));
    }
    desk.save("m", &dict);
    let code = desk.ok(&["derive", "m"]);
    for line in ["moments: Vec<Moment>", "mean: Tensor<f32, IxDyn>", "conv2d_1: Conv2d"] {
        assert!(code.contains(line), "{code}");
    }
}

#[test]
fn options_name_the_model_and_show_in_its_load_call() {
    let (desk, file) = (Desk::new(), data("pt-data-parallel.pth"));
    let code = desk.ok(&["derive", &file, "--name", "Net", "--strip-prefix", "module."]);
    assert!(code.contains("impl Net {") && !code.contains("pub module"));
    assert!(code.contains(r#"load(Load::new(path).strip_prefix("module."))"#));
    assert!(desk.trouble(&["derive", &file, "--name", "Vec"]).contains("another type"));
}

#[test]
fn an_integer_of_128_bits_is_not_taken_for_text() {
    let (desk, mut dict) = (Desk::new(), StateDict::new());
    dict.insert_value("state", u128::MAX).unwrap();
    desk.save("m", &dict);
    assert!(desk.ok(&["derive", "m"]).contains("pub state: u128,"));
}

#[test]
fn a_bf16_file_gives_a_model_that_computes_in_f32() -> paramtree::Result<()> {
    let (desk, ones) = (Desk::new(), Array2::from_elem((2, 1000), bf16::ONE));
    let mut dict = StateDict::from_iter([("embed.weight", Tensor::from(ones))]);
    dict.insert("mix.weight", AnyTensor::zeros(DType::BF16, &[4, 4])?);
    dict.insert("mix.bias", AnyTensor::zeros(DType::BF16, &[4])?);
    dict.tie("lm_head.weight", "embed.weight")?;
    desk.save("m", &dict);
    let code = desk.ok(&["derive", "m"]);
    assert!(code.contains("Model<T: Element = f32>") && !code.contains("<bf16"), "{code}");

    // In bf16 this sum would stop at 256.
    let mut model = generated::tied::Model::lazy();
    model.load(desk.path("m"))?;
    let weight = model.embed.weight.view()?;
    assert_eq!(weight.row(0).dot(&weight.row(1)), 1000.0);

    let mut narrow = generated::tied::Model::lazy_as::<bf16>();
    assert_eq!(narrow.load(desk.path("m"))?.casts().len(), 0);
    Ok(())
}
