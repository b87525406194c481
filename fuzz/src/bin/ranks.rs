//! The index of a distributed checkpoint, in a temporary folder with one rank's file.
#![no_main]

use std::fs;
use std::path::PathBuf;
use std::sync::LazyLock;

use paramtree::{Checkpoint, ErrorKind};

static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = tempfile::Builder::new().prefix("paramtree-fuzz-").tempdir().unwrap().keep();
    let parts = include_bytes!("../../../tests/data/reported/dcp-folder/__0_0.distcp");
    fs::write(folder.join("__0_0.distcp"), parts).unwrap();
    folder
});

libfuzzer_sys::fuzz_target!(|index: &[u8]| {
    let path = FOLDER.join(".metadata");
    _ = fs::remove_file(&path);
    fs::write(&path, index).unwrap();
    let checkpoint = match Checkpoint::open(&*FOLDER) {
        // A rank's file is missing.
        Err(error) if error.kind() == ErrorKind::Io => return,
        opened => paramtree_fuzz::accepted(opened),
    };
    checkpoint.as_ref().and_then(paramtree_fuzz::read);
});
