//! All Rust code in the docs is compiled.

use std::fs;
use std::path::Path;

use crate::{crate_root, files};

fn pages() -> Vec<(String, String)> {
    ["README.md", "CONTRIBUTING.md", "docs"].iter().flat_map(|path| files(path, ".md")).collect()
}

#[test]
fn each_page_is_a_doctest_and_the_readme_links_to_it() {
    let (root, readme) = (crate_root(), files("README.md", "").remove(0).1);
    for (path, _) in pages() {
        assert!(root.contains(&format!("\"../{path}\"")), "src/lib.rs does not include {path}");
        assert!(path == "README.md" || readme.contains(&format!("({path})")), "no link to {path}");
    }
}

#[test]
fn each_link_leads_to_a_file_and_a_heading() {
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-");
        words.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
    };
    for (path, text) in [pages(), files("CHANGELOG.md", "")].concat() {
        let page = Path::new(env!("CARGO_MANIFEST_DIR")).join(&path);
        let links = text.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
        for link in links.filter(|link| !link.contains("://")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_heading = |text: String| {
                text.lines().any(|line| line.starts_with('#') && anchor(line) == heading)
            };
            let is_there = heading.is_empty() || fs::read_to_string(&target).is_ok_and(has_heading);
            assert!(target.exists() && is_there, "{path} links to {link}");
        }
    }
}

#[test]
fn no_code_block_is_hidden_from_the_compiler() {
    const COMPILED: [&str; 6] =
        ["", "rust", "no_run", "compile_fail", "should_panic", "edition2024"];
    const NOT_RUST: [&str; 5] = ["sh", "text", "json", "toml", "python"];
    let mut blocks = 0;
    for (path, text) in [pages(), files("src", ".rs"), files("derive/src", ".rs")].concat() {
        let mut lines = text.lines().map(|line| line.trim_start_matches([' ', '/', '!']));
        while let Some(tags) = lines.find_map(|line| line.strip_prefix("```")) {
            let body: Vec<_> = lines.by_ref().take_while(|line| !line.starts_with("```")).collect();
            let is_compiled = tags.split(',').all(|tag| COMPILED.contains(&tag));
            let looks_like_rust =
                body.iter().any(|line| line.ends_with("?;") || line.starts_with("let "));
            assert!(
                is_compiled || (NOT_RUST.contains(&tags) && !looks_like_rust),
                "{path}: ```{tags}"
            );
            blocks += 1;
        }
    }
    assert!(blocks > 50, "only {blocks} blocks were found");
}
