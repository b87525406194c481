//! Rules for the source and the manual that the compiler cannot keep.

mod docs;
mod layers;

use std::fs;
use std::path::Path;

/// Each file at or below `path` that ends in `suffix`: its path from the root, and its text.
fn files(path: &str, suffix: &str) -> Vec<(String, String)> {
    let full = Path::new(env!("CARGO_MANIFEST_DIR")).join(path);
    if full.is_dir() {
        let names = full.read_dir().unwrap().map(|entry| entry.unwrap().file_name());
        names.flat_map(|name| files(&format!("{path}/{}", name.display()), suffix)).collect()
    } else if path.ends_with(suffix) {
        vec![(path.into(), fs::read_to_string(full).unwrap())]
    } else {
        Vec::new()
    }
}

fn crate_root() -> String {
    files("src/lib.rs", "").remove(0).1
}
