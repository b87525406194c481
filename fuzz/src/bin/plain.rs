//! A pickle that is a file by itself, with its arrays and storages inside it.
#![no_main]

use paramtree::{Checkpoint, Format};
use paramtree_fuzz::{accepted, assert_same, read, read_file, zip};

libfuzzer_sys::fuzz_target!(|pickle: &[u8]| {
    let Some(checkpoint) = accepted(Checkpoint::from_bytes(pickle.to_vec())) else { return };
    let Some(in_place) = read(&checkpoint).filter(|_| checkpoint.format() == Format::Pickle) else {
        return;
    };
    // From a compressed pickle the same data is copied, rather than read where it lies.
    let Some(copied) = read_file(zip(&[("a/data.pkl", pickle)], true)) else { return };
    assert_eq!(in_place.len(), copied.len());
    in_place.iter().for_each(|(key, tensor)| assert_same(tensor, &copied[key]));
});
