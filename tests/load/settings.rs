//! Plain settings, which a save keeps and a load checks.

use std::path::Path;

use paramtree::ndarray::Ix1;
use paramtree::{DeviceResident, ErrorKind, Load, Result, Save, StateDict, Tensor};

use crate::common::*;

#[derive(DeviceResident, Default, Clone)]
struct Adam {
    mean: Tensor<f32, Ix1>,
    t: u64,
    lr: f32,
    amsgrad: bool,
    clip: Option<f64>,
    name: String,
}

fn trained() -> Result<Adam> {
    let (mean, name) = (Tensor::zeros(2)?, "first".into());
    Ok(Adam { mean, t: 1000, lr: 0.001, amsgrad: true, clip: Some(f64::INFINITY), name })
}

#[track_caller]
fn assert_holds_the_settings(load: Load) {
    let mut fresh = Adam::default();
    let expected = [
        "`t`: saved as 1000, and the model has 0",
        "`lr`: saved as 0.001, and the model has 0.0",
        "`amsgrad`: saved as true, and the model has false",
        "`clip`: saved as inf, and the model has None",
        "#[resident(persistent)]",
        "#[resident(skip)]",
        ".ignore(",
    ];
    assert_says(&failure(ErrorKind::Mismatch, fresh.load(&load)), &expected);
    assert!(fresh.mean.is_lazy());
    let mut renamed = Adam { name: "second".into(), ..trained().unwrap() };
    renamed.load(&load).unwrap();
    assert_eq!(renamed.name, "second");
}

#[test]
fn another_value_is_a_mismatch_in_every_format_and_after_any_copy() -> Result<()> {
    assert_holds_the_settings(trained()?.state_dict()?.into());
    for format in FORMATS {
        let (file, converted) = (File::of(&trained()?, format), File::new("pt"));
        assert_holds_the_settings(Load::new(&file));

        let read = StateDict::read(&file)?;
        assert_eq!((read.len(), read.plain_values().len()), (1, 0));
        let resaved = File::of(&read, "safetensors");
        assert_holds_the_settings(Load::new(&resaved));

        paramtree::convert(Load::new(&file).add_prefix("adam."), &converted)?;
        assert_holds_the_settings(Load::new(&converted).select("adam"));
    }
    Ok(())
}

#[test]
fn the_stored_form_opens() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/fixtures/settings");
    for format in FORMATS {
        assert_holds_the_settings(Load::new(folder.join("adam").with_extension(format)));
    }
}

#[test]
fn each_of_the_three_cures_works_on_the_file_that_failed() -> Result<()> {
    #[derive(DeviceResident, Default)]
    struct Cured {
        mean: Tensor<f32, Ix1>,
        #[resident(persistent)]
        t: u64,
        #[resident(skip)]
        amsgrad: bool,
        lr: f32,
    }

    let (mut cured, file) = (Cured::default(), File::of(&trained()?, "pt"));
    cured.load(Load::new(&file).ignore("lr"))?;
    assert_eq!((cured.t, cured.amsgrad, cured.lr), (1000, false, 0.0));
    Ok(())
}

#[test]
fn a_wrong_count_of_heads_is_caught_in_shards_and_in_a_long_npz() -> Result<()> {
    #[derive(DeviceResident, Clone)]
    struct Attention {
        weight: Tensor<f32, Ix1>,
        heads: usize,
    }

    // More settings than the comment of a zip archive holds.
    let layers = |heads| {
        Ok::<_, paramtree::Error>(vec![Attention { weight: Tensor::zeros(1)?, heads }; 5000])
    };
    let (shards, npz) = (File::new("safetensors"), File::of(&layers(12)?, "npz"));
    layers(12)?.save(Save::new(&shards).max_shard_bytes(12_000).sync(false))?;
    for file in [shards, npz] {
        layers(12)?.load(&file)?;
        let message = failure(ErrorKind::Mismatch, layers(8)?.load(&file));
        assert_says(&message, &["`{0..4999}.heads`: saved as 12, and the model has 8"]);
    }
    Ok(())
}

#[test]
fn a_python_files_value_is_checked_against_the_setting_at_its_key() -> Result<()> {
    #[derive(DeviceResident)]
    struct Run {
        epoch: u32,
    }

    #[derive(DeviceResident)]
    struct Group {
        lr: f32,
    }

    let load = Load::new(published("pt-training.pt"));
    let result = Run { epoch: 0 }.load(load.clone().only("epoch"));
    assert_says(&failure(ErrorKind::Mismatch, result), &["`epoch`: saved as 3"]);
    Run { epoch: 3 }.load(load.clone().only("epoch"))?;

    // Python's rate is an f64, and inside a list.
    let load = load.select("optimizer").ignore("state.*").rename("param_groups", "");
    failure(ErrorKind::Mismatch, [Group { lr: 0.5 }].load(&load));
    [Group { lr: 0.01 }].load(&load)?;
    Ok(())
}

#[test]
fn metadata_with_the_name_of_the_record_stays_metadata() -> Result<()> {
    for format in FORMATS {
        let file = File::new(format);
        trained()?.save(Save::new(&file).metadata("paramtree.settings", r#"{"t":1}"#))?;
        assert_holds_the_settings(Load::new(&file));
        assert_eq!(StateDict::read(&file)?.metadata()["paramtree.settings"], r#"{"t":1}"#);
    }
    Ok(())
}

#[test]
fn a_state_dict_takes_new_settings_from_a_load_or_an_edit() -> Result<()> {
    let mut dict = Adam { t: 1, ..trained()? }.state_dict()?;
    dict.load(trained()?.state_dict()?)?;
    assert_holds_the_settings(Load::new(&dict));

    dict.insert_value("t", 5)?;
    Adam { t: 5, ..trained()? }.load(&dict)?;
    dict.insert("t", paramtree::ndarray::arr0(7_i64));
    assert_says(&failure(ErrorKind::Mismatch, trained()?.load(&dict)), &["`t`: saved as 7"]);
    assert!(dict.remove_value("lr") && dict.settings().map(|(key, _)| key).eq(["amsgrad", "clip"]));
    Ok(())
}

#[test]
fn flattened_settings_of_one_name_are_each_checked() -> Result<()> {
    #[derive(DeviceResident)]
    struct Clock {
        t: u64,
    }

    #[derive(DeviceResident)]
    struct Both(#[resident(flatten)] Clock, #[resident(flatten)] Clock);

    let both = |t| Both(Clock { t: 0 }, Clock { t });
    both(1000).load(both(1000).state_dict()?)?;
    let message = failure(ErrorKind::Mismatch, both(0).load(both(1000).state_dict()?));
    assert_says(&message, &["`t#2`: saved as 1000"]);
    Ok(())
}
