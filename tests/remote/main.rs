//! The Hub, web servers and buckets, all on loopback. `.ci/steps/45-remote` starts the buckets.

mod buckets;
mod hub;
mod server;
mod web;

use std::process::Command;
use std::sync::Once;
use std::{env, fs};

use paramtree::ndarray::Array2;
use paramtree::{DeviceResident, ErrorKind, Result, StateDict, Tensor};

type Outcome = Result<()>;

const TOKEN: &str = "hf_secret_token";

/// Points every client at this process's servers. Each test calls it first.
#[allow(unsafe_code)]
fn prepare() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let home = format!("{}/hub-home", env!("CARGO_TARGET_TMPDIR"));
        let _ = fs::remove_dir_all(&home);
        let (hub, s3) = (hub::start(), buckets::start_proxy());
        let variables = [
            ("HF_ENDPOINT", &*hub),
            ("HF_HOME", &home),
            ("HF_HUB_CACHE", ""),
            ("HF_HUB_OFFLINE", ""),
            ("HF_TOKEN", TOKEN),
            ("AWS_ENDPOINT", &s3),
            ("NO_PROXY", "127.0.0.1"),
            ("PARAMTREE_READ_TIMEOUT", "4"),
        ];
        // SAFETY: the other tests wait for this, and the servers' threads read no variable.
        variables.iter().for_each(|(name, value)| unsafe { env::set_var(name, value) });
    });
}

fn command(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_paramtree"));
    command.args(arguments);
    command
}

/// `count` matrices with 256 columns, so of `rows` KiB each. No two seeds give one value.
fn model(seed: u8, count: usize, rows: usize) -> StateDict {
    let value =
        |n, (row, column)| ((n * 31 + row * 7 + column) % 1000) as f32 + 1000.0 * f32::from(seed);
    let matrix = |n| Tensor::from(Array2::from_shape_fn((rows, 256), |at| value(n, at)));
    (0..count).map(|n| (format!("layers.{n}.weight"), matrix(n))).collect()
}

fn bytes_of(dict: &StateDict, name: &str) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    dict.save(folder.path().join(name)).unwrap();
    fs::read(folder.path().join(name)).unwrap()
}

fn are_equal(a: &StateDict, b: &StateDict) -> bool {
    let is_in_b = |(key, tensor): (&str, &paramtree::AnyTensor)| {
        b.get(key).is_some_and(|other| other.to_bytes().unwrap() == tensor.to_bytes().unwrap())
    };
    a.len() == b.len() && a.iter().all(is_in_b)
}

#[track_caller]
fn assert_holds(url: &str, expected: &StateDict) {
    assert!(are_equal(&StateDict::read(url).unwrap(), expected), "{url} holds other values");
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(outcome: Result<T>, kind: ErrorKind, part: &str) {
    let error = outcome.unwrap_err();
    assert!(error.to_string().contains(part) && !error.to_string().contains("secret"), "{error}");
    assert_eq!(error.kind(), kind, "{error}");
}
