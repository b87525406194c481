//! A tensor in JSON, postcard or MessagePack, or the text of a `persistent` value. The first byte
//! says which: `j`, `p`, `m` or `v`.
#![no_main]

use std::collections::BTreeMap;

use paramtree::float8::F8E4M3;
use paramtree::half::{bf16, f16};
use paramtree::ndarray::{Ix0, Ix1, Ix2};
use paramtree::{AnyTensor, Checkpoint, Param, Tensor};
use paramtree_fuzz::{accepted, assert_same, safetensors};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&format, bytes)) = input.split_first() else { return };
    if format == b'v' {
        return str::from_utf8(bytes).into_iter().for_each(value);
    }
    let map = parse::<BTreeMap<String, AnyTensor>>(format, bytes).unwrap_or_default();
    map.values().chain(&parse(format, bytes)).for_each(round_trip);
    macro_rules! typed {
        ($($type:ty),+) => { $(parse::<$type>(format, bytes).inspect(|tensor| round_trip(tensor));)+ };
    }
    typed!(Param<f32, Ix2>, Tensor<f64>, Tensor<f16, Ix1>, Tensor<bf16>, Tensor<F8E4M3>);
    typed!(Tensor<i8>, Tensor<u64, Ix0>, Tensor<bool>);
});

fn parse<T: DeserializeOwned>(format: u8, bytes: &[u8]) -> Option<T> {
    match format {
        b'j' => serde_json::from_slice(bytes).ok(),
        b'p' => postcard::from_bytes(bytes).ok(),
        b'm' => rmp_serde::from_slice(bytes).ok(),
        _ => None,
    }
}

fn round_trip(tensor: &AnyTensor) {
    assert_same(tensor, &parse(b'j', &serde_json::to_vec(tensor).unwrap()).unwrap());
    assert_same(tensor, &parse(b'p', &postcard::to_stdvec(tensor).unwrap()).unwrap());
    assert_same(tensor, &parse(b'm', &rmp_serde::to_vec(tensor).unwrap()).unwrap());
}

/// Asks for every shape of serde's data model.
#[derive(Deserialize)]
#[expect(dead_code)]
enum Setting {
    Unit,
    Chain(Option<Box<Setting>>),
    Numbers(u8, i128, f32, bool, char),
    Fields { list: Vec<u8>, map: BTreeMap<i32, Option<Option<String>>>, tensor: Option<Tensor> },
}

fn value(text: &str) {
    let header = json!({ "__metadata__": { "paramtree.value.v": text } }).to_string();
    let opened = Checkpoint::from_bytes(safetensors(header.as_bytes(), &[]));
    let Some(checkpoint) = accepted(opened) else { return };
    assert_eq!(checkpoint.plain_values().len(), 1);
    _ = checkpoint.value::<Setting>("v");
    _ = checkpoint.value::<serde_json::Value>("v");
    _ = checkpoint.value::<f32>("v.0.a");
    checkpoint.plain_values().for_each(|(_, value)| drop(rmp_serde::to_vec(&value)));
}
