//! An ONNX model in a temporary folder, with one file of external data. Another such file lies
//! outside the folder, and must never be read.
#![no_main]

use std::path::PathBuf;
use std::sync::LazyLock;
use std::{fs, io};

use paramtree::{Checkpoint, ErrorKind};

const OUTSIDE: &[u8; 8] = b"\x9dout\xe1\x07\xb2\x5c";

static MODEL: LazyLock<PathBuf> = LazyLock::new(|| set_up().unwrap());

fn set_up() -> io::Result<PathBuf> {
    let folder = tempfile::Builder::new().prefix("paramtree-fuzz-").tempdir()?.keep().join("model");
    fs::create_dir(&folder)?;
    fs::write(folder.join("stem.data"), [1; 4096])?;
    fs::write(folder.join("../out"), OUTSIDE.repeat(512))?;
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink("..", folder.join("link"))?;
        std::os::unix::fs::symlink("../out", folder.join("out"))?;
    }
    Ok(folder.join("model.onnx"))
}

fn has_outside_bytes(bytes: &[u8]) -> bool {
    bytes.windows(OUTSIDE.len()).any(|window| window == OUTSIDE)
}

libfuzzer_sys::fuzz_target!(|model: &[u8]| {
    // A new file each time: some file systems write a truncated one to the disk when it is closed.
    _ = fs::remove_file(&*MODEL);
    fs::write(&*MODEL, model).unwrap();
    let checkpoint = match Checkpoint::open(&*MODEL) {
        // A file of external data is missing.
        Err(error) if error.kind() == ErrorKind::Io => return,
        opened => paramtree_fuzz::accepted(opened),
    };
    if let Some(state) = checkpoint.as_ref().and_then(paramtree_fuzz::read) {
        let has_leaked = state.iter().any(|(_, it)| has_outside_bytes(&it.to_bytes().unwrap()));
        // The fuzzer learns the bytes that a program compares, and may put them in the model itself.
        assert!(!has_leaked || has_outside_bytes(model));
    }
});
