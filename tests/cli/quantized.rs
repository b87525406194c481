//! The commands see the real values of quantised and complex tensors.

use paramtree::ndarray::array;
use paramtree::{AnyTensor, DType, StateDict, Tensor};

use crate::common::{Desk, data};

const CASES: [&str; 4] = ["gguf-llama-q4-k-m.gguf", "hf-fp8-block", "hf-gptq", "hf-bnb-nf4"];

#[test]
fn a_conversion_with_a_dtype_has_the_same_numbers_and_statistics() {
    for case in CASES {
        let (desk, file) = (Desk::new(), data(&format!("../formats/{case}")));
        desk.ok(&["convert", &file, "real.safetensors", "--dtype", "f32"]);
        let real = StateDict::scan(desk.path("real.safetensors")).unwrap();
        assert!(real.iter().all(|(key, it)| it.dtype() == DType::F32 && !key.contains("scale")));

        let options = ["--atol", "0", "--strip-prefix", "model."];
        let (status, found) =
            desk.json(&[&["diff", &file, "real.safetensors"][..], &options].concat());
        assert_eq!((status, found["compared"].as_u64()), (0, Some(real.len() as u64)), "{found}");

        let stats = |file: &str| {
            let (_, report) = desk.json(&["inspect", file, "--stats"]);
            let tensors = report["tensors"].as_array().unwrap().iter();
            let mut all: Vec<_> = tensors
                .map(|it| (it["key"].to_string(), it["stats"]["max"].as_f64().unwrap()))
                .collect();
            all.sort_by(|a, b| a.0.cmp(&b.0));
            all
        };
        assert_eq!(stats(&file), stats("real.safetensors"), "{case}");
    }
}

#[test]
fn inspect_shows_what_is_stored_and_derive_asks_for_floats() {
    let (desk, file) = (Desk::new(), |case| data(&format!("../formats/{case}")));
    assert!(desk.ok(&["inspect", &file(CASES[0])]).contains("q6_k"));
    assert!(desk.ok(&["inspect", &file("hf-gptq")]).contains("qweight"));
    for case in CASES {
        let code = desk.ok(&["derive", &file(case)]);
        assert!(code.contains("weight: Param<T, Ix2>") && !code.contains("qweight"), "{code}");
    }
}

#[test]
fn complex_numbers_differ_by_their_distance() {
    let desk = Desk::new();
    for (name, parts) in [
        ("a.safetensors", array![1.0_f32, 2.0, 0.0, 1.0]),
        ("b.safetensors", array![1.0, 2.0, 3.0, -3.0]),
    ] {
        let tensor =
            AnyTensor::from_bytes(DType::C64, &[2], &Tensor::from(parts).to_bytes().unwrap());
        desk.save(name, &StateDict::from_iter([("z", tensor.unwrap())]));
    }
    let (status, found) = desk.json(&["diff", "a.safetensors", "b.safetensors"]);
    let worst = &found["tensors"][0];
    assert_eq!(
        (status, worst["difference"].as_f64(), worst["b"].as_str()),
        (1, Some(5.0), Some("3.0-3.0i"))
    );
    assert!(desk.trouble(&["derive", "a.safetensors"]).contains("`z` is complex"));
}
