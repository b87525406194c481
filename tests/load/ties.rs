//! Ties in the model, in the file, or in both.

use paramtree::ndarray::Ix2;
use paramtree::{
    DeviceResident, ErrorKind, Load, Param, Placement, Result, Shared, StateDict, Tensor,
};

use crate::common::*;

#[derive(DeviceResident)]
struct Tied {
    embed: Shared<Param<f32, Ix2>>,
    head: Shared<Param<f32, Ix2>>,
}

fn tied() -> Tied {
    let embed = Shared::new(Param::default());
    Tied { head: embed.clone(), embed }
}

#[test]
fn either_key_of_a_tie_is_enough() -> Result<()> {
    for key in ["embed", "head"] {
        let (mut model, stored) = (tied(), dict([(key, &[3, 2][..])]));
        assert_eq!(model.load(File::of(&stored, "safetensors").as_ref())?.loaded(), [key]);
        let state = model.state_dict()?;
        assert_eq!(state["head"].to_bytes()?, stored[key].to_bytes()?);
        assert_eq!(state.ties().collect::<Vec<_>>(), [("head", "embed")]);
    }
    Ok(())
}

#[test]
fn two_stored_copies_must_agree_to_the_last_bit() -> Result<()> {
    let mut array = counting(0, &[300, 300]);
    array[[0, 0]] = f32::NAN;
    let mut stored =
        StateDict::from_iter(["embed", "head"].map(|k| (k, Tensor::from(array.clone()))));
    tied().load(&stored)?;
    tied().load(File::of(&stored, "npz").as_ref())?;

    array[[299, 299]] = 0.0;
    stored.insert("head", Tensor::from(array));
    let file = File::of(&stored, "safetensors");
    for load in [Load::new(&stored), Load::new(&file)] {
        let mut model = tied();
        let message = failure(ErrorKind::Mismatch, model.load(&load));
        assert_says(&message, &["`head`: differs from `embed`", "`head` a leaf of its own"]);
        assert!(!message.contains(".ignore"), "{message}");
        assert!(model.state_dict()?["embed"].is_lazy());
        model.load(load.ignore("head"))?;
    }
    Ok(())
}

#[test]
fn two_stored_copies_must_agree_in_shape() {
    let result = tied().load(dict([("embed", &[3, 2][..]), ("head", &[1, 6])]));
    assert_says(&failure(ErrorKind::Mismatch, result), &["`head`", "[1, 6]", "[3, 2]"]);
}

#[test]
fn a_stored_tie_fills_leaves_that_stay_apart() -> Result<()> {
    for name in ["st-tied.safetensors", "pt-tied.pt"] {
        let mut model = [Tensor::<f32>::default(), Tensor::default()];
        let load = Load::new(published(name)).rename("embed.weight", "0").ignore("mix.*");
        model.load(load.rename("lm_head.weight", "1"))?;
        assert_eq!(model[0].view()?, model[1].view()?);
        model[0].view_mut()?.fill(7.0);
        assert_ne!(model[0].view()?, model[1].view()?);
    }
    Ok(())
}

#[test]
fn the_other_key_of_a_stored_tie_is_not_unused() -> Result<()> {
    for key in ["embed.weight", "lm_head.weight"] {
        let mut model = dict([(key, &[11, 4][..])]);
        let report = model.load(Load::new(published("st-tied.safetensors")).ignore("mix.*"))?;
        assert!(report.unused().is_empty());
    }
    Ok(())
}

#[test]
fn transposing_one_key_unties_it() -> Result<()> {
    let load = Load::new(published("pt-tied.pt")).transpose("lm_head.weight");
    let read = StateDict::read(&load)?;
    assert_eq!((read["embed.weight"].shape(), read.ties().count()), (&[11, 4][..], 0));
    assert_eq!(StateDict::read(load.transpose("embed.weight"))?.ties().count(), 1);
    Ok(())
}

#[test]
fn two_stored_copies_must_agree_on_disk_too() -> Result<()> {
    let mut stored = dict([("embed", &[3, 2][..]), ("head", &[3, 2])]);
    let (mut model, on_disk) = (tied(), Placement::new().offload(""));
    let result = model.place(&on_disk)?.load(File::of(&stored, "safetensors").as_ref());
    assert_says(&failure(ErrorKind::Mismatch, result), &["`head`: differs from `embed`"]);

    stored.insert("head", stored["embed"].clone());
    assert_eq!(model.load(File::of(&stored, "safetensors").as_ref())?.offloaded(), ["embed"]);
    Ok(())
}

#[test]
fn another_tools_metadata_is_listed_only_if_it_looks_like_a_key() -> Result<()> {
    let header = r#"{"__metadata__":{"type":"embedding","spec.base":"embedding","head":"embedding",
                                     "lm.weight":"fc.weight"},
                     "embedding":{"dtype":"U8","shape":[],"data_offsets":[0,1]},
                     "fc.weight":{"dtype":"U8","shape":[],"data_offsets":[1,2]}}"#;
    let (file, len) = (File::new("safetensors"), (header.len() as u64).to_le_bytes());
    std::fs::write(&file, [&len, header.as_bytes(), &[7, 8]].concat())?;

    let read = StateDict::read(&file)?;
    assert_eq!(Vec::from_iter(read.keys()), ["embedding", "fc.weight", "lm.weight"]);
    assert_eq!(Vec::from_iter(read.metadata().keys()), ["head", "spec.base", "type"]);
    let saved = File::of(&read, "safetensors");
    let (_, header) = safetensors::SafeTensors::read_metadata(&std::fs::read(&saved)?).unwrap();
    assert_eq!(header.metadata().as_ref().unwrap()["type"], "embedding");
    let again = StateDict::read(&saved)?;
    assert_eq!((again.len(), &*again.metadata()["type"]), (3, "embedding"));

    // A model that has such a leaf settles what the entry means.
    let leaves = ["embedding", "head", "fc.weight"].map(|key| (key, Tensor::<u8>::default()));
    let model = std::collections::BTreeMap::from(leaves);
    for load in
        [Load::new(&file), Load::new(&saved), Load::new(&file).only("head").allow_missing("*")]
    {
        let mut model = model.clone();
        model.load(load)?;
        assert_eq!(model["head"].to_bytes()?, [7]);
    }
    Ok(())
}
