//! Each folder of `src` uses only those that `lib.rs` declares before it.

use crate::{crate_root, files};

/// The first name of each path from the root of the crate, in a file that is `depth` modules down.
fn roots(code: &str, depth: usize) -> Vec<&str> {
    let mut names = Vec::new();
    for start in ["crate::".into(), "super::".repeat(depth)] {
        // A macro's `$crate` paths may name what the root exports.
        for (at, _) in code.match_indices(&start).filter(|(at, _)| !code[..*at].ends_with('$')) {
            let rest = &code[at + start.len()..];
            let group = rest.strip_prefix('{').map_or(vec![rest], members);
            let ends = |c: char| !c.is_alphanumeric() && c != '_';
            names.extend(group.iter().filter_map(|path| path.trim_start().split(ends).next()));
        }
    }
    names.retain(|name| !name.is_empty());
    names
}

/// Where each member of a `use` group starts, given the text after its opening brace.
fn members(text: &str) -> Vec<&str> {
    let (mut members, mut open) = (vec![text], 1);
    for (at, c) in text.char_indices() {
        match c {
            '{' => open += 1,
            '}' if open == 1 => break,
            '}' => open -= 1,
            ',' if open == 1 => members.push(&text[at + 1..]),
            _ => {}
        }
    }
    members
}

/// A file without its comments, and without its unit tests, which may use anything.
fn code(text: &str) -> String {
    let lines = text.lines().take_while(|line| *line != "mod tests {");
    lines.map(|line| line.split("//").next().unwrap_or_default()).collect::<Vec<_>>().join("\n")
}

#[test]
fn each_folder_uses_only_those_above_it() {
    let root = crate_root();
    let declared = root.lines().map(|line| line.strip_prefix("pub ").unwrap_or(line));
    let layers: Vec<_> =
        declared.filter_map(|it| it.strip_prefix("mod ")?.strip_suffix(';')).collect();
    let mut faults = Vec::new();
    for (path, text) in files("src", ".rs") {
        let modules: Vec<_> =
            path[4..].trim_end_matches(".rs").trim_end_matches("/mod").split('/').collect();
        if matches!(modules[..], ["lib"] | ["bin", ..] | [.., "tests"]) {
            continue;
        }
        let own = layers.iter().position(|layer| *layer == modules[0]).expect(&path);
        // The provided methods of `DeviceResident` are the one exception.
        let excepted = if path == "src/tree/resident.rs" {
            &["load", "save", "state_dict", "transfer"][..]
        } else {
            &[]
        };
        let of_error = ["Error", "ErrorKind", "Result"];
        let code = code(&text);
        let upward = roots(&code, modules.len())
            .into_iter()
            .filter(|name| ![&layers[..=own], excepted, &of_error].concat().contains(name));
        faults.extend(upward.map(|name| format!("{path} uses crate::{name}")));
    }
    assert_eq!(faults, [""; 0]);
}

#[test]
fn only_memory_calls_the_driver() {
    for (path, text) in files("src", ".rs") {
        let code = code(&text);
        let calls = ["result::malloc", "driver::result", "sys::cu", "CudaContext"];
        let call = calls.iter().find(|call| code.contains(*call));
        assert!(path.starts_with("src/memory/") || call.is_none(), "{path} has {call:?}");
    }
}

#[test]
fn every_way_to_write_a_path_is_seen() {
    let code = "use crate::{a::{x, y},\n b,}; crate::c::f(); super::super::d; super::e; $crate::F";
    assert_eq!(roots(code, 2), ["a", "b", "c", "d"]);
}
