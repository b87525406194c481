//! An array, which must read the same alone and in an archive, stored or deflated.
#![no_main]

use paramtree_fuzz::{assert_same, read_file, zip};

libfuzzer_sys::fuzz_target!(|array: &[u8]| {
    // Without the magic, it could be a file of another format.
    if !array.starts_with(b"\x93NUMPY") {
        return;
    }
    let Some(alone) = read_file(array.into()) else { return };
    let member = read_file(zip(&[("a.npy", array)], array.len() % 2 == 1)).expect("it opens alone");
    assert_eq!(
        (alone.len(), alone.plain_values().len()),
        (member.len(), member.plain_values().len())
    );
    if let Some(tensor) = alone.get("") {
        assert_same(tensor, &member["a"]);
    }
});
