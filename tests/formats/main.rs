//! Reading every checkpoint format: real files, damaged ones and hostile ones.

mod archives;
mod build;
mod capped;
mod conformance;
mod damaged;
mod distributed;
mod expansion;
mod flax;
mod folders;
mod frameworks;
mod gguf;
mod hdf5;
mod heap;
mod hostile;
mod mutation;
mod onnx;
mod paths;
mod pickles;
mod quantized;
mod reported;
mod scale;
mod shards;
mod spellings;
mod unreadable;

use std::path::{Path, PathBuf};

use paramtree::{Checkpoint, ErrorKind, Result, StateDict};

fn data(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(path)
}

fn read(bytes: Vec<u8>) -> Result<StateDict> {
    StateDict::read(Checkpoint::from_bytes(bytes)?)
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, kind: ErrorKind, part: &str) {
    let Err(error) = result else { panic!("expected an error with {part:?}") };
    assert!(error.to_string().contains(part), "expected {part:?} in: {error}");
    assert_eq!(error.kind(), kind, "{error}");
}
