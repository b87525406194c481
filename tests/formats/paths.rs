//! Paths with spaces, and with bytes that are not UTF-8.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use paramtree::ndarray::array;
use paramtree::{DeviceResident, Result, Save, StateDict, Tensor};
use tempfile::tempdir;

fn model(value: u8) -> StateDict {
    StateDict::from_iter(["a", "b"].map(|key| (key, Tensor::from(array![value]))))
}

fn assert_holds(path: &Path, value: u8) -> Result<()> {
    let found = StateDict::read(path)?;
    assert_eq!([found["a"].to_bytes()?, found["b"].to_bytes()?], [[value]; 2], "{path:?}");
    Ok(())
}

/// Saves twice to a file in a folder of its own, opens both, and counts what the folder holds.
fn round_trip(folder: &Path, name: &Path, shard_bytes: Option<u64>) -> Result<usize> {
    let outer = tempdir()?;
    let folder = outer.path().join(folder);
    let path = folder.join(name);
    fs::create_dir(&folder)?;
    for value in [1, 2] {
        model(value).save(shard_bytes.into_iter().fold(Save::new(&path), Save::max_shard_bytes))?;
        assert_holds(&path, value)?;
        assert_holds(&folder, value)?;
    }
    Ok(folder.read_dir()?.count())
}

fn every_format(stem: &OsStr) -> Result<()> {
    for extension in ["safetensors", "pt", "npz"] {
        let name = PathBuf::from(stem).with_added_extension(extension);
        assert_eq!(round_trip(stem.as_ref(), &name, None)?, 1);
        if extension != "npz" {
            assert_eq!(round_trip(stem.as_ref(), &name, Some(1))?, 3);
        }
    }
    Ok(())
}

#[test]
fn names_may_have_spaces() -> Result<()> {
    every_format(" my modèle (v2) ".as_ref())
}

#[test]
#[cfg(target_os = "linux")]
fn names_need_not_be_utf8() -> Result<()> {
    every_format(std::os::unix::ffi::OsStrExt::from_bytes(b"my mod\xe8le \xff"))
}
