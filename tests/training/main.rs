//! What a training run needs beside its arithmetic.

#[path = "../support/gpu.rs"]
mod gpu;

mod growing;
mod manager;
mod parts;
mod pytorch;
mod values;

use paramtree::ndarray::{Array1, Ix1};
use paramtree::{DeviceResident, ErrorKind, Param, Result, Tensor};

use crate::gpu::Outcome;

#[derive(DeviceResident, Clone, Debug, Default, PartialEq)]
struct Linear {
    weight: Param<f32, Ix1>,
    bias: Option<Param<f32, Ix1>>,
}

#[derive(DeviceResident, Clone, Debug, Default, PartialEq)]
#[resident(tie("head.weight", "embed"))]
struct Net {
    embed: Param<f32, Ix1>,
    layers: Vec<Linear>,
    head: Option<Linear>,
    mean: Tensor<f32, Ix1>,
    #[resident(persistent)]
    step: u64,
}

fn vector(value: f32) -> Array1<f32> {
    Array1::from_elem(2, value)
}

fn net(layers: usize) -> Net {
    let linear = |n: usize| Linear {
        weight: vector(n as f32).into(),
        bias: (n != 1).then(|| vector(0.5).into()),
    };
    let layers = (0..layers).map(linear).collect();
    Net { embed: vector(9.0).into(), layers, head: None, mean: vector(3.0).into(), step: 4 }
}

fn keys(tree: &impl DeviceResident) -> Vec<String> {
    tree.state_dict().unwrap().keys().map(String::from).collect()
}

#[track_caller]
fn assert_fails<T>(outcome: Result<T>, kind: ErrorKind, part: &str) {
    let error = outcome.map(drop).unwrap_err();
    assert!(
        error.kind() == kind && error.to_string().contains(part),
        "{:?}: {error}",
        error.kind()
    );
}
