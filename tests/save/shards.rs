//! Sharded sets, and how they replace and are replaced.

use std::collections::BTreeMap;
use std::fs;

use paramtree::{DType, DeviceResident, ErrorKind, Save, Shared};
use serde_json::{Value, json};
use tempfile::tempdir;

use crate::common::*;

const INDEX: &str = "model.safetensors.index.json";

#[test]
fn a_set_has_hugging_faces_layout() -> Outcome {
    let leaf = |len| Shared::new(patterned(DType::U8, &[len]));
    let first = leaf(60);
    let tree = BTreeMap::from([
        ("a", first.clone()),
        ("b", leaf(40)),
        ("c", leaf(500)),
        ("d", leaf(1)),
        ("e", first),
    ]);
    let folder = tempdir()?;
    tree.save(Save::new(&folder).max_shard_bytes(100).metadata("run", "seven"))?;

    let [one, two, three] = [1, 2, 3].map(|n| format!("model-0000{n}-of-00003.safetensors"));
    assert_eq!(listing(&folder), [&one, &two, &three, INDEX]);
    let index: Value = serde_json::from_slice(&fs::read(folder.path().join(INDEX))?)?;
    let weight_map = json!({ "a": one, "b": one, "c": two, "d": three });
    assert_eq!(index, json!({ "metadata": { "total_size": 601 }, "weight_map": weight_map }));
    assert_eq!(header_metadata(&folder.path().join(one))["e"], "a");
    let last = header_metadata(&folder.path().join(three));
    assert_eq!((&*last["format"], &*last["run"]), ("pt", "seven"));
    assert_holds(folder.path(), &tree);
    Ok(())
}

#[test]
fn each_layout_replaces_each_other_and_leaves_nothing() -> Outcome {
    for name in ["model.safetensors", "pytorch_model.bin"] {
        for atomic in [true, false] {
            let folder = tempdir()?;
            let path = folder.path().join(name);
            for (step, files) in (1..).zip([1, 1, 2, 2, 2, 3, 2, 1, 6, 1]) {
                Model::at(step).save(in_files(&path, files).atomic(atomic))?;
                assert_eq!((step_at(&path), step_at(&folder)), (step, step));
                assert_eq!(listing(&folder).len(), files + usize::from(files > 1));
            }
        }
    }
    Ok(())
}

#[test]
fn saving_to_an_index_leaves_an_index() -> Outcome {
    let folder = tempdir()?;
    Model::at(1).save(in_files(&folder, 3))?;
    Model::at(2).save(folder.path().join(INDEX))?;
    assert_eq!(step_at(folder.path().join(INDEX)), 2);
    assert_eq!(listing(&folder), ["model-00001-of-00001.safetensors", INDEX]);
    Ok(())
}

#[test]
fn no_other_json_file_is_overwritten_with_tensors() -> Outcome {
    let folder = tempdir()?;
    for name in ["a.b.index.c.json", "config.json"] {
        let saved = Model::at(1).save(folder.path().join(name));
        assert_fails(saved, ErrorKind::InvalidInput, "FILE.index.json");
    }
    assert!(listing(&folder).is_empty());
    Ok(())
}

#[test]
fn files_that_are_not_ours_are_never_touched() -> Outcome {
    let foreign = [
        "config.json",
        "model-00001-of-00002.safetensors",
        "model-00007-of-00009.safetensors",
        "model-ema-00001-of-00002.safetensors",
        "model.safetensors.tmp",
        ".paramtree-notes.tmp",
        "base.safetensors",
    ];
    for atomic in [true, false] {
        let folder = tempdir()?;
        for name in foreign {
            fs::write(folder.path().join(name), name)?;
        }
        let borrowing =
            json!({ "weight_map": { "a": "base.safetensors", "b": "model.safetensors" } });
        for (step, files) in (1..).zip([1, 2, 2, 3, 1]) {
            if step <= 2 {
                fs::write(folder.path().join(INDEX), borrowing.to_string())?;
            }
            Model::at(step).save(in_files(&folder, files).atomic(atomic))?;
            assert_eq!(step_at(&folder), step);
        }
        assert_eq!(listing(&folder).len(), foreign.len() + 1);
        for name in foreign {
            assert_eq!(fs::read_to_string(folder.path().join(name))?, name);
        }
    }
    Ok(())
}

#[test]
fn two_sets_share_a_folder() -> Outcome {
    let folder = tempdir()?;
    let [model, ema] =
        ["model.safetensors", "model-ema.safetensors"].map(|n| folder.path().join(n));
    Model::at(1).save(in_files(&ema, 2))?;
    Model::at(2).save(in_files(&model, 2))?;
    Model::at(3).save(&model)?;
    assert_eq!((step_at(&ema), step_at(&model)), (1, 3));
    Ok(())
}

#[test]
fn a_set_that_transformers_wrote_is_replaced_but_not_its_configuration() -> Outcome {
    let theirs = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/checkpoints/hf-gpt2-sharded");
    let folder = tempdir()?;
    for name in listing(theirs) {
        fs::copy(format!("{theirs}/{name}"), folder.path().join(name))?;
    }
    Model::at(1).save(&folder)?;
    assert_eq!(listing(&folder), ["config.json", "generation_config.json", "model.safetensors"]);
    Ok(())
}
