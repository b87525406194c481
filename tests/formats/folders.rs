//! A folder gives what its own tool would load, or its only checkpoint, or an error.

use std::fs;

use paramtree::ErrorKind::{Format, Io};
use paramtree::StateDict;
use serde_json::json;
use tempfile::{TempDir, tempdir};

use crate::assert_fails;
use crate::shards::{content, index, shard};

/// A folder in which the checkpoint at each place in `names` holds that number.
fn folder_of(names: &[&str], config: &str) -> TempDir {
    let folder = tempdir().unwrap();
    for (n, name) in names.iter().enumerate() {
        let mut file = name.to_string();
        if name.ends_with(".json") {
            file = format!("part{n}-00001-of-00001.safetensors");
            index(folder.path().join(name), json!({ "a": file }));
        }
        shard(folder.path().join(file), &["a"], n as u8, json!({}));
    }
    if !config.is_empty() {
        fs::write(folder.path().join("config.json"), config).unwrap();
    }
    folder
}

#[track_caller]
fn assert_takes_the_last(names: &[&str], config: &str) {
    assert_eq!(content(folder_of(names, config).path()), format!("a={}", names.len() - 1));
}

#[test]
fn shards_do_not_hide_a_single_file_of_another_name() {
    let folder = folder_of(&["step-100.safetensors.index.json", "step-200.safetensors"], "");
    let both = "name one: `step-100.safetensors.index.json`, `step-200.safetensors`";
    assert_fails(StateDict::scan(&folder), Format, both);
}

#[test]
fn an_index_owns_the_shards_that_it_lists_whatever_their_names() {
    let folder = folder_of(&["first.bin"], "");
    index(folder.path().join("net.bin.index.json"), json!({ "a": "first.bin" }));
    assert_eq!(content(&folder), "a=0");
}

#[test]
fn the_configuration_may_name_the_weights() {
    let config =
        |name: &str| format!(r#"{{"limit": [NaN, -Infinity], "transformers_weights": "{name}"}}"#);
    for name in ["tuned.safetensors", "tuned.safetensors.index.json"] {
        assert_takes_the_last(&["model.safetensors", name], &config(name));
    }
    let open = |config: &str| StateDict::scan(folder_of(&["model.safetensors"], config).path());
    assert_fails(open(&config("gone.safetensors")), Io, "gone.safetensors");
    assert_fails(open(&config("../model.safetensors")), Format, "outside the folder");
    assert_fails(open(r#"{"transformers_weights": "a"#), Format, "`transformers_weights`");
    for other in [r#"{"transformers_weights": null}"#, "[1]", "not JSON"] {
        assert_takes_the_last(&["model.safetensors"], other);
    }
}

#[test]
fn diffusers_prefers_its_shards_and_its_own_names() {
    let single = "diffusion_pytorch_model.safetensors";
    assert_takes_the_last(&[single, &format!("{single}.index.json")], "");
    assert_takes_the_last(&["model.safetensors", single], r#"{"_diffusers_version": "0.43.0"}"#);
}

#[test]
fn one_variant_in_two_forms_is_one_checkpoint_and_two_variants_are_not() {
    assert_takes_the_last(&["pytorch_model.fp16.bin", "model.safetensors.index.fp16.json"], "");
    let folder = folder_of(&["model.fp16.safetensors", "model.ema.safetensors"], "");
    assert_fails(StateDict::scan(&folder), Format, "several checkpoints");
}

#[test]
fn training_state_is_never_taken_for_weights() {
    for name in ["scheduler.bin", "optimizer.pt", "rng_state_3.pth", "training_args.bin"] {
        let folder = folder_of(&[name], "");
        assert_fails(StateDict::scan(&folder), Format, &format!("only training state: `{name}`"));
        assert_eq!(content(folder.path().join(name)), "a=0");
        assert_takes_the_last(&[name, "net.pt"], "");
    }
}
