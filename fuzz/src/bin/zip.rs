//! Whole files: zip archives of arrays or storages, and telling formats apart.
#![no_main]

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    paramtree_fuzz::read_file(file.into());
});
