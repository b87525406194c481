//! Nested `.pt` files and numbered optimizer states. `tests/python/round_trip.py` has PyTorch read them.

use paramtree::{
    Checkpoint, DeviceResident, ErrorKind, Load, ParamGroups, Result, Save, StateDict,
};
use serde_json::json;

use crate::{Outcome, assert_fails, keys, net, vector};

fn data(name: &str) -> String {
    format!("{}/tests/data/{name}", env!("CARGO_MANIFEST_DIR"))
}

fn through_pt(tree: &impl DeviceResident, save: Save) -> Result<StateDict> {
    let mut bytes = Vec::new();
    tree.save_to(&mut bytes, save)?;
    StateDict::read(Checkpoint::from_bytes(bytes)?)
}

#[test]
fn a_copy_keeps_the_nesting_of_what_is_chosen() -> Outcome {
    let path = data("checkpoints/pt-training.pt");
    let original = StateDict::read(&path)?;
    let copy = through_pt(&original, Save::new("a.pt"))?;
    assert!(original.containers().any(|it| it == ("optimizer.state.0", "dict")));
    assert!(
        copy.containers().eq(original.containers())
            && copy.plain_values().eq(original.plain_values())
    );

    let chosen =
        through_pt(&StateDict::read(Load::new(&path).select("optimizer"))?, Save::new("a.pt"))?;
    assert!(chosen.containers().any(|it| it == ("state.0", "dict")));
    let renamed = StateDict::read(Load::new(&path).rename("optimizer.*", "adam.*"))?;
    assert!(through_pt(&renamed, Save::new("a.pt"))?.containers().any(|it| it == ("adam", "dict")));

    let consolidated =
        through_pt(&StateDict::read(data("formats/dcp-sharded"))?, Save::new("a.pt"))?;
    assert!(consolidated.containers().any(|it| it == ("model", "dict")));
    Ok(())
}

#[test]
fn a_tree_is_nested_where_it_is_asked_to_be() -> Outcome {
    let tree = ((net(1), net(2)),);
    let saved = through_pt(&tree, Save::new("a.pt").nest("0.1"))?;
    assert_eq!(Vec::from_iter(saved.containers()), [("0", "dict"), ("0.1", "dict")]);
    assert_eq!((keys(&saved), saved.ties().count()), (keys(&tree), 2));
    assert_fails(
        through_pt(&tree, Save::new("a.pt").nest("modle")),
        ErrorKind::Mismatch,
        "`modle`",
    );
    assert_fails(through_pt(&tree, Save::new("a.npz").nest("0")), ErrorKind::InvalidInput, ".pt");

    let fixture = data("fixtures/nested.pt");
    if std::env::var_os("PARAMTREE_BLESS").is_some() && !std::fs::exists(&fixture)? {
        saved.save(&fixture)?;
    }
    let mut stored = <((crate::Net, crate::Net),)>::default();
    stored.load(Load::new(fixture).grow())?;
    assert_eq!(stored, tree);
    Ok(())
}

fn optimizer() -> Result<StateDict> {
    let mut ours =
        StateDict::from_iter([("exp_avg.a.weight", vector(1.0)), ("exp_avg.b", vector(2.0))]);
    ours.insert_value("step", 5)?;
    ours.insert_value("param_groups", json!([{"lr": 0.1}, {"lr": 0.2}]))?;
    Ok(ours)
}

#[test]
fn numbered_states_map_to_paths_and_back() -> Outcome {
    let groups = ParamGroups::new().group(["b", "frozen"]).group(["a.weight"]);
    let theirs = through_pt(&groups.to_torch(&optimizer()?)?, Save::new("a.pt"))?;
    assert_eq!(
        keys(&theirs),
        ["state.0.step", "state.0.exp_avg", "state.2.step", "state.2.exp_avg"]
    );
    for groups in [groups, ParamGroups::new()] {
        let ours = groups.from_torch(&theirs)?;
        assert_eq!(ours["exp_avg.b"], optimizer()?["exp_avg.b"]);
        let settings: serde_json::Value = ours.value("param_groups")?.unwrap_or_default();
        assert_eq!((ours.value("step")?, &settings[1]["lr"]), (Some(5), &json!(0.2)));
        assert!(groups.to_torch(&ours)?.plain_values().eq(theirs.plain_values()));
    }
    Ok(())
}

#[test]
fn no_pairing_is_guessed() -> Outcome {
    let unnamed = Load::new(data("checkpoints/pt-training.pt")).select("optimizer");
    assert_fails(ParamGroups::new().from_torch(&unnamed), ErrorKind::InvalidInput, "no names");
    assert_fails(
        ParamGroups::new().group(["a"]).from_torch(&unnamed),
        ErrorKind::Mismatch,
        "1 are given",
    );

    let groups = |first, second| ParamGroups::new().group([first]).group([second]);
    let named = groups("b", "a.weight").to_torch(&optimizer()?)?;
    assert_fails(
        groups("a.weight", "b").from_torch(named),
        ErrorKind::Mismatch,
        "has `b` where `a.weight`",
    );
    assert_fails(
        groups("b", "c").to_torch(&optimizer()?),
        ErrorKind::Mismatch,
        "`exp_avg.a.weight`",
    );
    assert_fails(groups("b", "b").to_torch(&optimizer()?), ErrorKind::InvalidInput, "twice");
    Ok(())
}
