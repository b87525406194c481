//! Flax's MessagePack: a whole file, and the same bytes as the one item of a file.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    paramtree_fuzz::read_file(bytes.into());
    paramtree_fuzz::read_file([b"\x81\xa1w", bytes].concat());
});
