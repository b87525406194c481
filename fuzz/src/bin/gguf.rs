//! A GGUF file, whose tensors must expand, and whose copy must read the same.
#![no_main]

use paramtree::{Checkpoint, DeviceResident, Load, Save, StateDict};
use paramtree_fuzz::{accepted, assert_same, read_file};

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    let Some(dict) = read_file([b"GGUF", body].concat()) else { return };
    accepted(StateDict::read(Load::new(&dict).expand()));

    let folder = tempfile::tempdir().unwrap();
    // ggml has limits on names and axes that the reader does not.
    if dict.save(Save::new(folder.path().join("copy.gguf")).sync(false)).is_ok() {
        let copy = StateDict::read(Checkpoint::open(&folder).unwrap()).unwrap();
        dict.iter().for_each(|(key, tensor)| assert_same(tensor, &copy[key]));
    }
});
