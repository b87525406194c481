//! A shard index, in a temporary folder with shards of each format. One more shard lies outside the
//! folder, and must never be read.
#![no_main]

use std::fs;
use std::path::PathBuf;
use std::sync::LazyLock;

use paramtree::{Checkpoint, DeviceResident, ErrorKind, Result, StateDict, Tensor};

static INDEX: LazyLock<PathBuf> = LazyLock::new(|| set_up().unwrap());

fn set_up() -> Result<PathBuf> {
    let folder = tempfile::Builder::new().prefix("paramtree-fuzz-").tempdir()?.keep().join("model");
    fs::create_dir_all(folder.join("sub"))?;
    #[cfg(unix)]
    std::os::unix::fs::symlink("..", folder.join("link"))?;
    let shards = [
        ("one", ["a", "both"], 1),
        ("two.pt", ["b", "both"], 1),
        ("three.npz", ["c", "d"], 2),
        ("sub/four", ["e", "f"], 1),
        ("../out", ["a", "outside"], 1),
    ];
    for (name, keys, step) in shards {
        let zeros = Tensor::<f32>::zeros(vec![2])?;
        let mut shard = StateDict::from_iter(keys.map(|key| (key, zeros.clone())));
        shard.tie(format!("{}.tied", keys[0]), keys[0])?;
        shard.insert_value("step", step)?;
        shard.save(folder.join(name))?;
    }
    Ok(folder.join("model.safetensors.index.json"))
}

libfuzzer_sys::fuzz_target!(|index: &[u8]| {
    // A new file each time: some file systems write a truncated one to the disk when it is closed.
    _ = fs::remove_file(&*INDEX);
    fs::write(&*INDEX, index).unwrap();
    let checkpoint = match Checkpoint::open(&*INDEX) {
        // A shard is missing.
        Err(error) if error.kind() == ErrorKind::Io => return,
        opened => paramtree_fuzz::accepted(opened),
    };
    if let Some(state) = checkpoint.as_ref().and_then(paramtree_fuzz::read) {
        let is_alias = state.ties().any(|(alias, _)| alias == "outside");
        assert!(is_alias || !state.contains_key("outside"));
    }
});
