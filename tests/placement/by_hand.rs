use paramtree::ErrorKind::{Format, Mismatch};
use paramtree::{Device, DeviceResident, Location, Param, Placement, Result, Shared};

use crate::{device, layers, refused, rules};

#[test]
fn the_longest_whole_prefix_decides() -> Result<()> {
    let placement = Placement::new().assign("", "cpu")?.assign("1", "native:1")?.offload("1.bias");
    let located =
        ["1.weight", "10.weight", "1.bias"].map(|path| placement.locate(path).unwrap().to_string());
    assert_eq!(located, ["native:1", "cpu", "disk"]);
    assert_eq!(Placement::new().offload("h").locate("head"), None);

    let mut model = layers(11);
    model[1].bias = Param::lazy(10);
    model.place(&placement)?;
    assert_eq!([model[1].weight.device(), model[10].device()], [device("native:1"), Device::CPU]);
    assert!(model[1].bias.is_lazy());
    Ok(())
}

#[test]
fn a_placement_that_does_not_fit_the_tree_changes_nothing() -> Result<()> {
    let mut model = layers(2);
    let first = Placement::new().assign("0", "native:1")?;
    refused(model.place(&first), Mismatch, &["covers `1.weight`"]);
    refused(model.place(&first.assign("1", -1)?.offload("2")), Mismatch, &["`2` matches nothing"]);
    let slip = Placement::from_json(r#"{"": "native:1", "1.wieght": "cpu"}"#)?;
    refused(model.place(&slip), Mismatch, &["`1.wieght`"]);
    assert_eq!(model.devices()?, [Device::CPU]);

    let mut tied = vec![Shared::new(Param::<f32, _>::zeros(1)?); 2];
    let apart = Placement::new().assign("0", "cpu")?.assign("1", "native:1")?;
    refused(tied.place(&apart), Mismatch, &["`0` and `1` are tied"]);
    assert_eq!(
        tied.place(&Placement::new().assign("1", "native:1")?)?.device(),
        device("native:1")
    );
    Ok(())
}

#[test]
fn a_device_map_round_trips_in_order() -> Result<()> {
    let json = r#"{"wte":0,"h.9":1,"h.10":"cpu","h.11":"disk","ln_f":"mps:0"}"#;
    let placement: Placement = serde_json::from_str(json).unwrap();
    assert_eq!(rules(&placement), "wte=cuda:0 h.9=cuda:1 h.10=cpu h.11=disk ln_f=mps:0");
    assert_eq!(serde_json::to_string(&placement).unwrap(), json);
    assert_eq!(
        postcard::from_bytes::<Placement>(&postcard::to_stdvec(&placement).unwrap()).unwrap(),
        placement
    );
    assert_eq!(serde_json::to_string(&Location::Device(device("@cupy:2"))).unwrap(), "2");
    Ok(())
}

#[test]
fn an_edited_device_map_opens() -> Result<()> {
    let edited = "\u{feff}{\r\n\"_comment\": \"two cards\",\r\n\"notes\": [1], \"a\": \"1\", \"b\": \"Disk\"}\r\n";
    assert_eq!(rules(&Placement::from_json(edited)?), "a=cuda:1 b=disk");
    let config = r#"{"model": "gpt2", "hf_device_map": {"": "cuda:0"}}"#;
    assert_eq!(rules(&Placement::from_json(config)?), "=cuda:0");
    refused(Placement::from_json(r#"{"a": "cuda0"}"#), Format, &["`a`", "cuda:0"]);
    refused(Placement::from_json(r#""auto""#), Format, &["JSON object"]);
    refused(Placement::from_json(r#"{"": 0, "h.5": null}"#), Format, &["`h.5`"]);
    refused(Placement::from_json(r#"{"_orig_mod.h": "cuda0"}"#), Format, &["`_orig_mod.h`"]);

    refused(
        Placement::from_json(r#"{"a": 0, "a": "disk"}"#),
        Format,
        &["`a` on cuda:0 and on disk"],
    );
    refused(Placement::from_json(r#"{"a": "dsik"}"#), Format, &["`disk`", "dsik"]);

    let versioned = Placement::from_json(r#"{"_version": 1, "": "native:1"}"#)?;
    assert_eq!(layers(1).place(&versioned)?.devices()?, [device("native:1")]);
    Ok(())
}

#[test]
fn a_host_leaf_that_was_made_for_a_gpu_is_placed_on_the_host() -> Result<()> {
    #[derive(DeviceResident)]
    struct Table(#[resident(keep_on_host)] Param);

    let _ambient = device("cuda:0").make_ambient();
    for placement in [Placement::new(), Placement::new().offload("")] {
        assert_eq!(Table(Param::lazy(vec![1])).place(&placement)?.devices()?, [Device::CPU]);
    }
    Ok(())
}

#[test]
fn a_placement_that_holds_already_copies_nothing() -> Result<()> {
    let mut model = crate::layers(3);
    model.to_device("native:1")?;
    model.truncate(1);
    let address = model[0].weight.view()?.as_ptr();
    model.place(&Placement::new().assign("", "native:1")?)?;
    assert_eq!(model[0].weight.view()?.as_ptr(), address);
    Ok(())
}
