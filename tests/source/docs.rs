//! All Rust code in the docs is compiled.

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

#[test]
fn each_link_to_a_file_leads_somewhere() {
    for (path, text) in pages() {
        let page = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join(&path);
        let targets = text.split("](").skip(1).filter_map(|rest| rest.split(['#', ')']).next());
        for target in targets.filter(|target| !target.is_empty() && !target.contains("://")) {
            assert!(page.with_file_name(target).exists(), "{path} links to {target}");
        }
    }
}
