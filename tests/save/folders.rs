//! A save into a model's folder gives weights that the folder's own tool loads.

use std::fs;
use std::path::{Path, PathBuf};

use paramtree::{Checkpoint, DeviceResident, ErrorKind, Format, Load, Save, StateDict};
use tempfile::tempdir;

use crate::common::*;

#[test]
fn a_save_that_other_weights_would_hide_is_an_error() -> Outcome {
    let folder = tempdir()?;
    Model::at(1).save(&folder)?;
    let hidden = folder.path().join("pytorch_model.bin");
    for save in [Save::new(&hidden), in_files(&hidden, 2), Save::new(&hidden).atomic(false)] {
        assert_fails(Model::at(2).save(save), ErrorKind::InvalidInput, "`model.safetensors`");
    }
    assert_eq!(listing(&folder), ["model.safetensors"]);

    Model::at(3).save(folder.path().join("optimizer.pt"))?;
    fs::remove_file(folder.path().join("model.safetensors"))?;
    Model::at(4).save(&hidden)?;
    assert_eq!(step_at(&folder), 4);
    Ok(())
}

fn tied_by_hand() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/reported/hf-tied-by-hand")
}

/// Whether a reader that knows nothing of aliases finds the head.
fn stores_the_head(file: &Path) -> bool {
    let bytes = fs::read(file).unwrap();
    let stored = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    let embedding = stored.tensor("model.embed_tokens.weight").unwrap();
    stored.tensor("lm_head.weight").is_ok_and(|head| head.data() == embedding.data())
}

#[test]
fn a_tie_that_the_configuration_denies_is_stored_under_each_key() -> Outcome {
    let (folder, dict) = (tempdir()?, StateDict::read(tied_by_hand())?);
    let file = folder.path().join("model.safetensors");
    dict.save(&file)?;
    assert!(!stores_the_head(&file));

    for from in [tied_by_hand(), tied_by_hand().join("pytorch_model.bin")] {
        paramtree::convert(Load::new(from), Save::new(&file).dtype(paramtree::DType::BF16))?;
        assert!(stores_the_head(&file));
    }
    // The copies must stay equal, or the tied model could not load them.
    let split = Save::new(&file)
        .dtype(paramtree::DType::BF16)
        .dtype_for("lm_head.*", paramtree::DType::F32);
    paramtree::convert(tied_by_hand(), split)?;
    assert!(stores_the_head(&file));

    fs::remove_file(&file)?;
    fs::write(folder.path().join("config.json"), fs::read(tied_by_hand().join("config.json"))?)?;
    dict.save(&file)?;
    assert!(stores_the_head(&file));
    Ok(())
}

#[test]
fn an_earlier_save_that_is_still_running_would_hide_it_too() -> Outcome {
    let (folder, (release, wait)) = (tempdir()?, std::sync::mpsc::channel::<()>());
    let held =
        Save::new(&folder).progress(move |_| std::ops::ControlFlow::Continue(_ = wait.recv()));
    let earlier = Model::at(1).save_in_background(held)?;
    let later = Model::at(2).save(folder.path().join("pytorch_model.bin"));
    drop(release);
    assert_fails(later, ErrorKind::InvalidInput, "`model.safetensors`");
    Ok(earlier.wait()?)
}

#[test]
fn a_suffix_keeps_the_format_and_a_tilde_makes_no_folder() -> Outcome {
    let folder = tempdir()?;
    for (name, format) in
        [("a.pt.tmp", Format::Torch), ("b.npz.1", Format::Npz), ("c.v1.2", Format::Safetensors)]
    {
        Model::at(1).save(folder.path().join(name))?;
        assert_eq!(Checkpoint::open(folder.path().join(name))?.format(), format);
    }
    assert_fails(Model::at(1).save("~/model.pt"), ErrorKind::InvalidInput, "`~`");
    Ok(())
}

#[test]
fn a_folder_does_not_hide_weights_that_have_no_extension_or_a_subfolder() -> Outcome {
    for (older, newer) in
        [("step-100.pt", "step-200"), ("step-100/", "step-200"), ("step-100.pt", "step-200/")]
    {
        let folder = tempdir()?;
        fs::write(folder.path().join("LICENSE"), "Not a checkpoint, though it has no extension.")?;
        Model::at(1).save(folder.path().join(older))?;
        Model::at(2).save(folder.path().join(newer))?;
        let message = StateDict::scan(&folder).unwrap_err().to_string();
        assert!(message.contains("`step-100") && message.contains("`step-200`"), "{message}");
        assert!(!message.contains("LICENSE"), "{message}");
    }
    Ok(())
}

fn config_in(folder: &Path) -> serde_json::Value {
    serde_json::from_slice(&fs::read(folder.join("config.json")).unwrap()).unwrap()
}

#[test]
fn a_folders_copy_has_its_config_and_tokenizer_and_the_true_dtype() -> Outcome {
    let (from, to, again) = (tempdir()?, tempdir()?, tempdir()?);
    Model::at(1).save(in_files(from.path().join("pytorch_model.bin"), 2))?;
    let config = r#"{"torch_dtype": "float32", "text_config": {"dtype": "float32"}, "cap": Infinity, "label": "NaN"}"#;
    for (name, text) in [
        ("config.json", config),
        ("merges.txt", "a b"),
        ("service-account.json", "{}"),
        ("train.py", ""),
    ] {
        fs::write(from.path().join(name), text)?;
    }
    let halved = Save::new(&to).dtype_for("*", paramtree::DType::BF16);
    paramtree::convert(&from, halved)?;
    assert_eq!(listing(&to), ["config.json", "merges.txt", "model.safetensors"]);
    let text = fs::read_to_string(to.path().join("config.json"))?;
    assert!(
        text.matches("\"bfloat16\"").count() == 2
            && text.contains(": Infinity")
            && text.contains("\"NaN\""),
        "{text}"
    );

    Model::at(2).save(Save::new(&again).files_from(&from))?;
    assert_eq!(fs::read_to_string(again.path().join("config.json"))?, config);
    fs::remove_file(again.path().join("model.safetensors"))?;
    let spared = paramtree::convert(&to, Save::new(&again).overwrite(false));
    assert_fails(spared, ErrorKind::Io, "config.json exists");
    Ok(())
}

#[test]
fn the_config_of_expanded_weights_names_no_quantisation() -> Outcome {
    let from = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/formats/hf-fp8-block");
    for expands in [false, true] {
        let to = tempdir()?;
        paramtree::convert(
            if expands { Load::new(&from).expand() } else { Load::new(&from) },
            &to,
        )?;
        assert_eq!(config_in(to.path())["quantization_config"].is_null(), expands);
    }
    Ok(())
}

#[test]
fn only_the_tie_of_the_head_is_left_to_a_config_that_declares_it() -> Outcome {
    let (folder, mut dict) = (tempdir()?, StateDict::read(tied_by_hand())?);
    dict.insert("h.0.weight", patterned(paramtree::DType::F32, &[2]));
    dict.tie("h.1.weight", "h.0.weight")?;
    fs::write(folder.path().join("config.json"), r#"{"tie_word_embeddings": true}"#)?;
    dict.save(&folder)?;
    assert!(!stores_the_head(&folder.path().join("model.safetensors")));
    assert_eq!(StateDict::scan(&folder)?.ties().count(), 1);
    Ok(())
}

#[test]
fn a_variant_has_transformers_names_and_can_be_chosen() -> Outcome {
    let folder = tempdir()?;
    let variant = folder.path().join("model.fp16.safetensors");
    Model::at(1).save(&folder)?;
    // The name that the first release gave this index.
    Model::at(2).save(in_files(folder.path().join("model.fp16.safetensors.index.json"), 3))?;
    assert_eq!(step_at(&variant), 2);
    Model::at(3).save(in_files(&variant, 2))?;
    let shards = ["model.fp16-00001-of-00002.safetensors", "model.fp16-00002-of-00002.safetensors"];
    assert_eq!(
        listing(&folder),
        [shards, ["model.safetensors", "model.safetensors.index.fp16.json"]].concat()
    );

    let mut model = Model::at(0);
    model.load(Load::new(&folder).variant("fp16"))?;
    assert_eq!((model.step, step_at(&folder)), (3, 1));
    assert_fails(
        model.load(Load::new(&folder).variant("bf16")).map(drop),
        ErrorKind::Format,
        "index.fp16.json",
    );
    Ok(())
}

#[test]
fn shards_that_replace_shards_end_with_the_usual_names() -> Outcome {
    let folder = tempdir()?;
    Model::at(1).save(in_files(&folder, 2))?;
    let usual = listing(&folder);
    Model::at(2).save(in_files(&folder, 2))?;
    assert_eq!((listing(&folder), step_at(&folder)), (usual, 2));
    Ok(())
}
