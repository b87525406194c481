//! Shard indexes, and which file a folder stands for.

use std::fs;
use std::path::Path;

use paramtree::ErrorKind::{Format, Io};
use paramtree::{Checkpoint, StateDict};
use serde_json::{Value, json};
use tempfile::tempdir;

use crate::assert_fails;
use crate::build::{dict, int, string, tensor, torch};

const INDEX: &str = "model.safetensors.index.json";

/// Writes a safetensors file in which each key holds the one byte `byte`.
pub fn shard(path: impl AsRef<Path>, keys: &[&str], byte: u8, metadata: Value) {
    let mut header = json!({ "__metadata__": metadata });
    for (n, key) in keys.iter().enumerate() {
        header[key] = json!({ "dtype": "U8", "shape": [], "data_offsets": [n, n + 1] });
    }
    let header = header.to_string();
    let len = (header.len() as u64).to_le_bytes();
    fs::write(path, [&len, header.as_bytes(), &vec![byte; keys.len()]].concat()).unwrap();
}

pub fn index(path: impl AsRef<Path>, weight_map: Value) {
    fs::write(path, json!({ "weight_map": weight_map }).to_string()).unwrap();
}

/// Each key and its byte, as `a=1 b=2`.
pub fn content(path: impl AsRef<Path>) -> String {
    let state = StateDict::read(path).unwrap();
    let mut items: Vec<_> = state
        .iter()
        .map(|(key, value)| format!("{key}={}", value.to_bytes().unwrap()[0]))
        .collect();
    items.sort();
    items.join(" ")
}

fn two_shards(folder: &Path) {
    shard(folder.join("one"), &["a"], 1, json!({}));
    shard(folder.join("two"), &["b"], 2, json!({}));
    index(folder.join(INDEX), json!({ "a": "one", "b": "two" }));
}

#[test]
fn a_set_opens_by_folder_by_index_and_by_the_path_it_was_saved_to() {
    let folder = tempdir().unwrap();
    two_shards(folder.path());
    for name in ["", INDEX, "model.safetensors"] {
        assert_eq!(content(folder.path().join(name)), "a=1 b=2");
    }
}

#[test]
fn a_folder_prefers_what_transformers_does() {
    let folder = tempdir().unwrap();
    let names = [
        "unet.bin.index.json",
        "diffusion_pytorch_model.safetensors",
        "pytorch_model.bin.index.json",
        "pytorch_model.bin",
        INDEX,
        "model.safetensors",
    ];
    for (rank, name) in names.into_iter().enumerate() {
        let path = folder.path().join(name);
        if name.ends_with(".json") {
            shard(folder.path().join(rank.to_string()), &["a"], rank as u8, json!({}));
            index(path, json!({ "a": rank.to_string() }));
        } else {
            shard(path, &["a"], rank as u8, json!({}));
        }
        assert_eq!(content(&folder), format!("a={rank}"), "{name}");
    }
}

#[test]
fn a_folder_without_one_clear_choice_says_so() {
    let folder = tempdir().unwrap();
    let add = |name| shard(folder.path().join(name), &["a"], 0, json!({}));
    add(".draft.safetensors");
    assert_fails(StateDict::scan(&folder), Format, "no checkpoint");
    add("model-00001-of-00002.safetensors");
    assert_fails(StateDict::scan(&folder), Format, "no index");
    add("other.pt");
    assert_fails(StateDict::scan(&folder), Format, "several checkpoints");
}

#[test]
fn a_folder_with_an_export_gives_it_only_if_there_is_nothing_else() {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join("model-q8.gguf"), b"GGUF\x03\0\0\0").unwrap();
    assert_fails(StateDict::scan(&folder), Format, "model-q8.gguf: the file is truncated");
    shard(folder.path().join("weights.pt"), &["a"], 1, json!({}));
    assert_eq!(content(&folder), "a=1");
}

#[test]
fn an_edited_index_opens() {
    let folder = tempdir().unwrap();
    two_shards(folder.path());
    let text = "\u{feff}\r\n{\"note\": [1], \"metadata\": {\"total_size\": 2},\r\n\
                \"weight_map\": {\"a\": \"./one\",\r\n\"b\": \"two\"}}\r\n";
    fs::write(folder.path().join(INDEX), text).unwrap();
    assert_eq!(content(&folder), "a=1 b=2");
}

#[test]
fn an_edited_device_map_keeps_its_order_inside_a_configuration() {
    let text = "\u{feff}{\r\n\"n\": 1e999,\r\n\"device_map\":\r\n {\"z\": 0, \"_why\": \"-\", \"a\": 1}}\r\n";
    let placement = paramtree::Placement::from_json(text).unwrap();
    assert_eq!(placement.iter().map(|(prefix, _)| prefix).collect::<Vec<_>>(), ["z", "a"]);
}

#[test]
fn every_missing_shard_is_named_before_any_is_opened() {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join("damaged"), "").unwrap();
    index(folder.path().join(INDEX), json!({ "a": "damaged", "b": "gone", "c": "lost" }));
    assert_fails(StateDict::scan(&folder), Io, "the shards `gone`, `lost` are missing");
}

#[test]
fn an_index_cannot_name_a_file_outside_its_folder() {
    let outer = tempdir().unwrap();
    let (folder, outside) = (outer.path().join("model"), outer.path().join("outside"));
    fs::create_dir(&folder).unwrap();
    shard(&outside, &["a"], 0, json!({}));
    let absolute = outside.to_str().unwrap();
    for name in ["../outside", "./../outside", "..\\outside", absolute, "a/../../outside", "..", ""]
    {
        index(folder.join(INDEX), json!({ "a": name }));
        assert_fails(StateDict::scan(&folder), Format, "outside the folder");
    }
}

#[test]
fn a_shard_may_lie_in_a_subfolder_that_is_no_link() {
    let (folder, outside) = (tempdir().unwrap(), tempdir().unwrap());
    fs::create_dir_all(folder.path().join("parts/more")).unwrap();
    shard(folder.path().join("parts/more/one"), &["a"], 1, json!({}));
    index(folder.path().join(INDEX), json!({ "a": "parts/more/one" }));
    assert_eq!(content(&folder), "a=1");

    shard(outside.path().join("one"), &["a"], 2, json!({}));
    #[cfg(unix)]
    for link in ["link", "parts/link"] {
        std::os::unix::fs::symlink(&outside, folder.path().join(link)).unwrap();
        index(folder.path().join(INDEX), json!({ "a": format!("{link}/one") }));
        assert_fails(StateDict::scan(&folder), Format, "outside the folder");
    }
}

#[test]
fn an_adapter_is_found_beside_its_training_arguments() {
    let folder = tempdir().unwrap();
    shard(folder.path().join("adapter_model.bin"), &["a"], 1, json!({}));
    shard(folder.path().join("training_args.bin"), &["a"], 2, json!({}));
    assert_eq!(content(&folder), "a=1");
}

#[test]
fn an_index_must_agree_with_its_shards() {
    let folder = tempdir().unwrap();
    let path = folder.path().join(INDEX);
    two_shards(folder.path());
    index(&path, json!({ "a": "one", "c": "two" }));
    assert_fails(StateDict::scan(&path), Format, "puts `c` in `two`, which lacks it");
    index(&path, json!({ "a": INDEX }));
    assert_fails(StateDict::scan(&path), Format, "holds no tensors");
    fs::write(&path, r#"{"weight_map": {"a": "one""#).unwrap();
    assert_fails(StateDict::scan(&path), Format, "truncated");
}

#[test]
fn the_index_decides_between_shards_that_hold_one_key() {
    let folder = tempdir().unwrap();
    shard(folder.path().join("one"), &["a", "both", "unlisted"], 1, json!({}));
    shard(folder.path().join("two"), &["b", "both"], 2, json!({}));
    index(folder.path().join(INDEX), json!({ "a": "one", "b": "two", "both": "two" }));
    assert_eq!(content(&folder), "a=1 b=2 both=2 unlisted=1");
    index(folder.path().join(INDEX), json!({ "a": "one", "b": "two" }));
    assert_fails(StateDict::scan(&folder), Format, "both named `both`");
}

#[test]
fn a_tie_outlives_a_key_that_another_shard_supplies() {
    let folder = tempdir().unwrap();
    let tied = ["a", "b", "c"].map(|key| (string(key), tensor("0", 9, &[], &[])));
    fs::write(folder.path().join("one"), torch(&dict(tied))).unwrap();
    shard(folder.path().join("two"), &["a"], 2, json!({}));
    index(folder.path().join(INDEX), json!({ "a": "two", "b": "one", "c": "one" }));
    assert_eq!(content(&folder), "a=2 b=9 c=9");
    assert_eq!(StateDict::scan(&folder).unwrap().ties().collect::<Vec<_>>(), [("c", "b")]);
}

#[test]
fn aliases_and_records_span_shards() {
    let folder = tempdir().unwrap();
    let records = json!({ "head": "b", "paramtree.version": "1", "paramtree.value.step": "7" });
    shard(folder.path().join("one"), &["a"], 1, records);
    shard(folder.path().join("two"), &["b"], 2, json!({ "paramtree.version": "1", "by": "us" }));
    let index = json!({ "metadata": { "twin": "a" }, "weight_map": { "a": "one", "b": "two" } });
    fs::write(folder.path().join(INDEX), index.to_string()).unwrap();

    assert_eq!(content(&folder), "a=1 b=2 head=2 twin=1");
    let checkpoint = Checkpoint::open(&folder).unwrap();
    let state = StateDict::scan(&checkpoint).unwrap();
    assert_eq!(state.ties().collect::<Vec<_>>(), [("head", "b"), ("twin", "a")]);
    assert_eq!(checkpoint.value("step").unwrap(), Some(7));
    assert_eq!(checkpoint.metadata().keys().collect::<Vec<_>>(), ["by"]);
}

#[test]
fn shards_must_agree_on_a_value_unless_the_index_picks_one() {
    let folder = tempdir().unwrap();
    let write = |name: &str, step| {
        let nan = [&b"G"[..], &f64::NAN.to_be_bytes()].concat();
        let items = [(name, tensor("0", 0, &[], &[])), ("step", int(step)), ("loss", nan)];
        let items = items.map(|(key, value)| (string(key), value));
        fs::write(folder.path().join(name), torch(&dict(items))).unwrap();
    };
    let step = || Checkpoint::open(&folder)?.value::<u8>("step");
    index(folder.path().join(INDEX), json!({ "a": "a", "b": "b" }));
    write("a", 1);
    write("b", 1);
    assert_eq!(step().unwrap(), Some(1));
    write("b", 2);
    assert_fails(step(), Format, "`a` and `b` disagree on `step`");
    index(folder.path().join(INDEX), json!({ "a": "a", "b": "b", "step": "b" }));
    assert_eq!(step().unwrap(), Some(2));
}

#[test]
fn shards_must_agree_on_records_and_aliases_but_not_on_other_metadata() {
    let folder = tempdir().unwrap();
    two_shards(folder.path());
    let open = |name: &str, first: &str, second: &str| {
        shard(folder.path().join("one"), &["a"], 1, json!({ name: first }));
        shard(folder.path().join("two"), &["b"], 2, json!({ name: second }));
        Checkpoint::open(&folder)
    };
    assert_fails(open("paramtree.value.step", "1", "2"), Format, "`two` disagree on `step`");
    assert_fails(open("paramtree.version", "1", "2"), Format, "disagree on `paramtree.version`");
    assert_fails(open("head", "a", "b"), Format, "disagree on `head`");
    assert_fails(open("head", "note", "b"), Format, "disagree on `head`");
    assert_eq!(open("written", "09:00", "09:01").unwrap().metadata()["written"], "09:00");
}

#[test]
#[cfg(unix)]
fn the_links_of_the_hub_cache_are_followed() {
    let cache = tempdir().unwrap();
    let (blobs, snapshot) = (cache.path().join("blobs"), cache.path().join("snapshots/main"));
    fs::create_dir(&blobs).unwrap();
    fs::create_dir_all(&snapshot).unwrap();
    two_shards(&blobs);
    for (hash, name) in [("1f", "one"), ("2e", "two"), ("3d", INDEX)] {
        fs::rename(blobs.join(name), blobs.join(hash)).unwrap();
        std::os::unix::fs::symlink(format!("../../blobs/{hash}"), snapshot.join(name)).unwrap();
    }
    assert_eq!(content(&snapshot), "a=1 b=2");
    fs::remove_file(blobs.join("2e")).unwrap();
    assert_fails(StateDict::scan(&snapshot), Io, "the shard `two` is missing");
}

#[test]
#[cfg(target_os = "linux")]
fn paths_need_not_be_utf8() {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;

    let outer = tempdir().unwrap();
    let folder = outer.path().join(OsStr::from_bytes(b"my mod\xe8le"));
    fs::create_dir(&folder).unwrap();
    two_shards(&folder);
    fs::rename(folder.join(INDEX), folder.join(OsStr::from_bytes(b"\xff.pt.index.json"))).unwrap();
    assert_eq!(content(&folder), "a=1 b=2");
    assert_eq!(content(folder.join(OsStr::from_bytes(b"\xff.pt"))), "a=1 b=2");
}
