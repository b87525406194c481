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
