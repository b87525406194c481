//! Prints each released item on a line of its own, from rustdoc's JSON and the built command.

use std::collections::BTreeSet;
use std::error::Error;
use std::process::Command;
use std::{env, fs};

use serde_json::Value;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The crates whose types or traits users meet. Another major version of one breaks their code.
const PUBLIC_DEPENDENCIES: [&str; 7] =
    ["cudarc", "float8", "half", "ndarray", "serde", "smallvec", "wgpu"];

/// Traits that rustdoc lists but stable Rust cannot name.
const UNSTABLE_TRAITS: [&str; 3] =
    ["::Freeze for ", "::UnsafeUnpin for ", "::StructuralPartialEq for "];

fn main() -> Result<()> {
    let [_, rustdoc_json, command] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: released RUSTDOC_JSON COMMAND".into());
    };
    let parts = [manifest()?, attributes()?, flags(command)?, library(rustdoc_json)?];
    if parts.iter().any(Vec::is_empty) {
        return Err("a part of the list is empty, so its source has changed form".into());
    }
    println!("{}", parts.concat().join("\n"));
    Ok(())
}

fn output(program: &str, arguments: &[&str]) -> Result<String> {
    let output = Command::new(program).args(arguments).env("NO_COLOR", "1").output()?;
    if !output.status.success() {
        return Err(format!("{program}: {}", String::from_utf8_lossy(&output.stderr)).into());
    }
    Ok(String::from_utf8(output.stdout)?)
}

/// The features, and the versions of the public dependencies.
fn manifest() -> Result<Vec<String>> {
    let metadata = output("cargo", &["metadata", "--no-deps", "--format-version=1"])?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let packages = list(&metadata["packages"]);
    let package = packages.iter().find(|it| it["name"] == "paramtree").ok_or("no paramtree")?;

    let features = package["features"].as_object().into_iter().flatten();
    let mut lines: Vec<_> = features.map(|(name, _)| format!("feature {name}")).collect();
    lines.extend(list(&package["features"]["default"]).iter().map(|it| format!("default {it}")));
    let dependencies = list(&package["dependencies"]);
    for name in PUBLIC_DEPENDENCIES {
        let found = dependencies.iter().find(|it| it["name"] == name && it["kind"].is_null());
        let version = found.and_then(|it| it["req"].as_str()).ok_or(name)?.trim_start_matches('^');
        let parts = if version.starts_with("0.") { 2 } else { 1 };
        let major: Vec<_> = version.split('.').take(parts).collect();
        lines.push(format!("dependency {name} {}", major.join(".")));
    }
    Ok(lines)
}

/// The derive's options, from the tables that its parser uses.
fn attributes() -> Result<Vec<String>> {
    let source = fs::read_to_string("derive/src/attr.rs")?;
    let mut lines = Vec::new();
    for (site, table) in [("field", "const FIELD_OPTIONS"), ("type", "const TYPE_OPTIONS")] {
        let rows = source.split_once(table).and_then(|(_, rest)| rest.split_once("];"));
        let names =
            rows.ok_or(table)?.0.split("(\"").skip(1).filter_map(|row| row.split('"').next());
        lines.extend(names.map(|name| format!("{site} #[resident({name})]")));
    }
    Ok(lines)
}

/// Each subcommand's usage and options, with their defaults and choices but not their prose.
fn flags(command: &str) -> Result<Vec<String>> {
    let help = output(command, &["-h"])?;
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names = listed.map_while(|line| line.split_whitespace().next()).filter(|it| *it != "help");
    let mut lines = BTreeSet::new();
    for name in [None].into_iter().chain(names.map(Some)) {
        let help = output(command, &Vec::from_iter(name.into_iter().chain(["-h"])))?;
        let usages = help.lines().filter_map(|line| line.strip_prefix("Usage: "));
        lines.extend(usages.map(|usage| format!("command {usage}")));

        let options =
            help.lines().filter(|line| line.starts_with("  -") || line.starts_with("      --"));
        let options = options.filter_map(|line| line.trim().split("  ").next());
        let prose = help.split_whitespace().collect::<Vec<_>>().join(" ");
        let notes = prose.split('[').filter_map(|rest| Some(rest.split_once(']')?.0));
        let notes =
            notes.filter(|it| it.starts_with("default: ") || it.starts_with("possible values: "));
        let prefix = name.map(|name| format!("{name} ")).unwrap_or_default();
        lines.extend(options.chain(notes).map(|it| format!("command paramtree {prefix}{it}")));
    }
    Ok(lines.into_iter().collect())
}

fn library(rustdoc_json: &str) -> Result<Vec<String>> {
    let builder = public_api::Builder::from_rustdoc_json(rustdoc_json);
    let api = builder.omit_blanket_impls(true).include_function_parameter_names(false).build()?;
    let mut items: Vec<_> = api.items().map(ToString::to_string).collect();
    items.retain(|item| !UNSTABLE_TRAITS.iter().any(|name| item.contains(name)));

    // The trait lists its methods. Again under each of its impls, they would be half of the list.
    let methods = items.iter().filter_map(|it| it.strip_prefix("pub fn paramtree::DeviceResident"));
    let methods: Vec<_> =
        methods.filter_map(|it| it.split(['(', '<']).next()).map(String::from).collect();
    let mut is_resident = false;
    items.retain(|item| {
        if !item.starts_with("pub fn ") {
            is_resident =
                item.starts_with("impl") && item.contains(" paramtree::DeviceResident for ");
            return true;
        }
        let is_named = |name| ["(", "<"].iter().any(|next| item.contains(&format!("{name}{next}")));
        !(is_resident && methods.iter().any(is_named))
    });
    Ok(items)
}
