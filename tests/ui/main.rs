//! Misuses of the derive do not compile, and each message says what to write.
//!
//! In `misuse/`, a line that ends in `//~ words` must get one error that has those words, and no
//! other line may get any. Only the library's words are compared, so any version of Rust will do.

use std::collections::HashSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// Checks `source` as a user's program, and returns the line and the text of each error.
fn errors(name: &str, source: &str) -> Vec<(usize, String)> {
    let package = Path::new(env!("CARGO_TARGET_TMPDIR")).join("misuse");
    let manifest = format!(
        "package = {{ name = 'misuse', edition = '2024' }}
        dependencies.paramtree.path = {}
        dependencies.serde = {{ version = '1', features = ['derive'] }}
        [workspace]",
        json!(ROOT)
    );
    fs::create_dir_all(package.join("src/bin")).unwrap();
    fs::write(package.join("Cargo.toml"), manifest).unwrap();
    fs::write(package.join(format!("src/bin/{name}.rs")), source).unwrap();
    fs::copy(Path::new(ROOT).join("Cargo.lock"), package.join("Cargo.lock")).unwrap();

    let output = Command::new(env!("CARGO"))
        .args(["check", "--offline", "--message-format=json", "--target-dir=target", "--bin", name])
        .current_dir(&package)
        .output()
        .unwrap();
    let records = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    let diagnostics = records.map(|record| record.unwrap()["message"].take());
    // Cargo shows a user those that read the same only once.
    let mut shown = HashSet::new();
    let distinct = diagnostics.filter(|it| shown.insert(it["rendered"].to_string()));
    let mut errors: Vec<_> = distinct.filter_map(|it| error(&it)).collect();
    assert!(!errors.is_empty(), "{name} got no error: {}", String::from_utf8_lossy(&output.stderr));
    errors.sort();
    errors
}

/// The text leaves out the quoted source, where the expected words would always be found.
fn error(diagnostic: &Value) -> Option<(usize, String)> {
    let span = diagnostic["spans"].as_array()?.iter().find(|span| span["is_primary"] == true)?;
    let parts = [diagnostic].into_iter().chain(diagnostic["children"].as_array()?);
    let text: Vec<_> = parts.filter_map(|part| part["message"].as_str()).collect();
    let line = span["line_start"].as_u64()? as usize;
    (diagnostic["level"] == "error").then(|| (line, text.join("\n")))
}

#[test]
fn each_misuse_is_reported_once_at_its_line_with_a_cure() {
    for (name, source) in [
        ("left_behind", include_str!("misuse/left_behind.rs")),
        ("false_settings", include_str!("misuse/false_settings.rs")),
        ("half_copies", include_str!("misuse/half_copies.rs")),
        ("malformed_options", include_str!("misuse/malformed_options.rs")),
        ("senseless_options", include_str!("misuse/senseless_options.rs")),
    ] {
        let marks =
            (1..).zip(source.lines()).filter_map(|(n, line)| Some((n, line.split_once("//~ ")?.1)));
        let (lines, words): (Vec<usize>, Vec<&str>) = marks.unzip();
        let (reported, texts): (Vec<_>, Vec<_>) = errors(name, source).into_iter().unzip();
        assert_eq!(reported, lines, "{name}: {texts:#?}");
        for (text, words) in texts.iter().zip(words) {
            assert!(text.contains(words), "{name}: no {words:?} in:\n{text}");
        }
    }
}
