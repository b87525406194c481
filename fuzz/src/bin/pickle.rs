//! A pickle, as the `data.pkl` of an archive that has storages for it, or a whole legacy file.
#![no_main]

use std::sync::LazyLock;

use paramtree_fuzz::{read_file, zip};

const LEGACY_MAGIC: &[u8] = b"\x80\x02\x8a\x0a\x6c\xfc";

static NAMES: LazyLock<Vec<String>> =
    LazyLock::new(|| (0..16).map(|n| format!("a/data/{n}")).collect());
static STORAGE: LazyLock<Vec<u8>> = LazyLock::new(|| (0..=250).cycle().take(1024).collect());

libfuzzer_sys::fuzz_target!(|pickle: &[u8]| {
    if pickle.starts_with(LEGACY_MAGIC) {
        read_file(pickle.into());
    } else {
        let mut members = vec![("a/data.pkl", pickle)];
        members.extend(NAMES.iter().map(|name| (&name[..], &STORAGE[..])));
        read_file(zip(&members, false));
    }
});
