//! Renaming, selecting and ignoring keys.

use std::collections::BTreeMap;

use paramtree::{Checkpoint, DeviceResident, ErrorKind, Load, Result, StateDict, Tensor};

use crate::common::*;

fn keys_after(keys: &[&str], options: impl FnOnce(Load) -> Load) -> Result<Vec<String>> {
    let stored = dict(keys.iter().map(|key| (key, &[1][..])));
    Ok(StateDict::scan(options(stored.into()))?.keys().map(String::from).collect())
}

#[test]
fn renames_apply_in_order() -> Result<()> {
    let renamed = keys_after(&["module.layer.0.gamma", "Head"], |load| {
        let load = load.strip_prefix("module.").rename("layer.*.*", "h.*.norm.*");
        load.rename("*.gamma", "*.weight").rename_with(str::to_lowercase).add_prefix("net.")
    })?;
    assert_eq!(renamed, ["net.h.0.norm.weight", "net.head"]);
    Ok(())
}

#[test]
fn ignore_matches_whole_keys_after_the_prefix_is_stripped() -> Result<()> {
    let keys = ["t.h.0.attn.bias", "t.h.0.attn.c_attn.bias", "t.h.10.attn.mask"];
    let options = |load: Load| load.ignore("h.*.attn.bias").strip_prefix("t.").ignore("*.mask");
    assert_eq!(keys_after(&keys, options)?, ["h.0.attn.c_attn.bias"]);
    Ok(())
}

#[test]
fn only_keeps_what_any_of_its_patterns_matches() -> Result<()> {
    let kept = keys_after(&["a.x", "a.y", "b", "c"], |l| l.only("a.*").only("c").ignore("*.y"))?;
    assert_eq!(kept, ["a.x", "c"]);
    Ok(())
}

#[test]
fn one_open_file_fills_one_layer_after_another() -> Result<()> {
    let stored = linears((0..12).map(|n| format!("h.{n}.")));
    let checkpoint = Checkpoint::open(File::of(&stored, "safetensors"))?;
    for n in [1, 10] {
        let mut layer = Linear::default();
        let report = layer.load(Load::new(&checkpoint).select(format!("h.{n}")))?;
        assert_eq!(layer.weight.to_bytes()?, stored[&format!("h.{n}.weight")].to_bytes()?);
        assert!(report.unused().is_empty());
    }
    let mut leaf = Tensor::<f32>::default();
    leaf.load(Load::new(&checkpoint).select("h.3.bias"))?;
    assert_eq!(leaf.to_bytes()?, stored["h.3.bias"].to_bytes()?);
    Ok(())
}

#[test]
fn what_is_allowed_is_reported_and_the_rest_is_still_an_error() -> Result<()> {
    let load = Load::new(linears(["body.", "pooler.", "junk."])).ignore("junk.*");
    let mut model = BTreeMap::from(["body", "head"].map(|key| (key, Linear::lazy(2, 3))));

    let message = failure(ErrorKind::Mismatch, model.load(load.clone().allow_missing("head.*")));
    assert!(message.contains("pooler.bias") && !message.contains("head.bias"), "{message}");

    let report = model.load(load.allow_missing("head.*").allow_unused("*"))?;
    assert_eq!(report.loaded(), ["body.weight", "body.bias"]);
    assert_eq!(report.missing(), ["head.weight", "head.bias"]);
    assert_eq!(report.unused(), ["pooler.weight", "pooler.bias"]);
    assert_eq!(report.ignored(), ["junk.weight", "junk.bias"]);
    assert_eq!(report.to_string(), "loaded 2 keys (32 B), 2 missing, 2 unused, 2 ignored");
    assert!(model["head"].weight.is_lazy());
    Ok(())
}

#[test]
fn two_tensors_cannot_get_one_name() {
    let result = keys_after(&["module.w", "w"], |load| load.strip_prefix("module."));
    assert_says(&failure(ErrorKind::Mismatch, result), &["both `module.w` and `w`"]);
}

#[test]
fn a_wildcard_that_nothing_fills_is_refused() {
    let result = keys_after(&["a"], |load| load.rename("a", "*.b"));
    assert_says(&failure(ErrorKind::InvalidInput, result), &["`*.b`"]);
    let result = keys_after(&["a"], |load| load.source("*.b", "a"));
    assert_says(&failure(ErrorKind::InvalidInput, result), &["`*.b`"]);
}

#[test]
fn a_set_of_indices_is_refused_where_one_key_must_be_named() {
    let result = keys_after(&["h.1.w"], |load| load.rename("h.{1..2}.*", "h.{0..1}.*"));
    assert_says(&failure(ErrorKind::InvalidInput, result), &["`h.{0..1}.*`"]);
    let result = keys_after(&["h.1.w"], |load| load.source("*", "h.{1..2}.*"));
    assert_says(&failure(ErrorKind::InvalidInput, result), &["`h.{1..2}.*`"]);
}

#[test]
fn a_filter_that_matches_nothing_names_what_is_there() {
    let load = || Load::new(linears(["optimizer.", "model.net."]));
    for (load, parts) in [
        (load().select("modle"), ["no `modle` to select", "it has `model`, `optimizer`"]),
        (load().select("model.nett"), ["`model.nett`", "it has `model.net`"]),
        (load().strip_prefix("model.").select("model"), ["no `model`", "`net`"]),
        (load().only("optimizer.*").only("model"), ["`model` of `only`", "`model.net`"]),
    ] {
        assert_says(&failure(ErrorKind::Mismatch, StateDict::scan(&load)), &parts);
        let lenient = load.allow_missing("*").allow_unused("*");
        assert_says(&failure(ErrorKind::Mismatch, Linear::default().load(lenient)), &parts);
    }
}

#[test]
fn a_prefix_takes_its_dot_with_it() -> Result<()> {
    let keys = ["module.emb", "module_list.0", "head"];
    for prefix in ["module.", "module"] {
        assert_eq!(
            keys_after(&keys, |l| l.strip_prefix(prefix))?,
            ["emb", "module_list.0", "head"]
        );
    }
    assert_eq!(keys_after(&keys, |l| l.strip_prefix("module_"))?, ["module.emb", "list.0", "head"]);
    Ok(())
}

#[test]
fn a_tree_of_thousands_of_keys_is_filled_by_name_in_any_stored_order() -> Result<()> {
    let leaf = |n: usize| Tensor::from(counting(n, &[2]));
    let stored: BTreeMap<_, _> = (0..3000).map(|n| (n.to_string(), leaf(n))).collect();
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("many.safetensors");
    let mut model = vec![Tensor::<f32>::default(); 3000];
    assert_says(&failure(ErrorKind::Io, model.load(&path)), &["many.safetensors"]);

    stored.save(&path)?;
    model.load(&path)?;
    assert!(contents(&model) == contents(&Vec::from_iter((0..3000).map(leaf))));
    Ok(())
}
