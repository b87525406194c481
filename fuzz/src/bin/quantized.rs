//! A `config.json`, and the header and the data of the safetensors file beside it, between NULs.
#![no_main]

use std::fs;

use paramtree::{Checkpoint, Load, StateDict};
use paramtree_fuzz::{accepted, safetensors};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut parts = input.splitn(3, |&byte| byte == 0);
    let (Some(config), Some(header), Some(data)) = (parts.next(), parts.next(), parts.next())
    else {
        return;
    };
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), config).unwrap();
    fs::write(folder.path().join("model.safetensors"), safetensors(header, data)).unwrap();
    if let Ok(checkpoint) = Checkpoint::open(&folder) {
        accepted(StateDict::read(Load::new(checkpoint).expand()));
    }
});
