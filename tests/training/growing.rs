//! Containers that take their structure from a checkpoint.

use std::collections::{BTreeMap, HashMap};
use std::ops::ControlFlow;
use std::sync::OnceLock;

use paramtree::{AnyTensor, DType, DeviceResident, ErrorKind, Load, Param, StateDict};

use crate::{Linear, Net, Outcome, assert_fails, keys, net, vector};

fn growing(stored: &impl DeviceResident) -> Load {
    Load::new(stored.state_dict().unwrap()).grow()
}

#[test]
fn lists_and_options_grow_and_shrink_on_the_trees_device() -> Outcome {
    let mut model = Net::default();
    model.to_device("native:1")?;
    for layers in [3, 12, 2, 0] {
        assert!(model.load(growing(&net(layers)))?.missing().is_empty());
        assert_eq!((&model, model.devices()?.len()), (&net(layers), 1));
    }
    Ok(())
}

#[test]
fn a_head_grows_only_where_the_checkpoint_unties_it() -> Outcome {
    let (mut model, mut untied) = (Net::default(), net(1));
    untied.head = Some(Linear { weight: vector(5.0).into(), bias: None });
    for stored in [&untied, &net(1), &untied] {
        model.load(growing(stored))?;
        assert_eq!(&model, stored);
    }
    Ok(())
}

#[test]
fn a_failure_leaves_the_structure_as_it_was() -> Outcome {
    for layers in [1, 5] {
        let (mut model, mut stored) = (net(3), net(layers).state_dict()?);
        let cancelled = growing(&stored).progress(|_| ControlFlow::Break(()));
        assert_fails(model.load(cancelled), ErrorKind::Cancelled, "");
        stored.insert("stray", vector(0.0));
        assert_fails(model.load(growing(&stored)), ErrorKind::Mismatch, "stray");
        assert_eq!(model, net(3));
    }
    Ok(())
}

#[test]
fn what_a_filter_leaves_out_stays() -> Outcome {
    let mut model = net(4);
    model.load(growing(&net(2)).allow_missing("layers.*"))?;
    model.load(growing(&net(4)).only("embed").allow_missing("*"))?;
    assert_fails(
        model.load(growing(&net(4)).ignore("layers.3.*")),
        ErrorKind::Mismatch,
        "layers.3",
    );
    assert_eq!(model, net(4));
    Ok(())
}

#[test]
fn maps_split_dotted_keys_where_their_values_begin() -> Outcome {
    #[derive(DeviceResident, Default)]
    struct State {
        adapters: BTreeMap<String, Linear>,
        moments: HashMap<String, AnyTensor>,
        by_number: BTreeMap<usize, Vec<Param>>,
        first_use: OnceLock<Param>,
        rest: StateDict,
    }
    let names =
        ["adapters.h.0.q.weight", "adapters.h.0.q.bias", "by_number.7.0", "first_use", "rest.a.b"];
    let mut stored = StateDict::from_iter(names.map(|key| (key, vector(1.0))));
    stored.insert("moments.h.0.weight", AnyTensor::zeros(DType::BF16, &[2, 3])?);
    stored.tie("rest.c", "rest.a.b")?;
    stored.insert_value("rest.step", 3)?;

    let mut state = State::default();
    state.load(growing(&stored))?;
    assert!(state.adapters["h.0.q"].bias.is_some() && state.first_use.get().is_some());
    assert_eq!(state.moments["h.0.weight"], stored["moments.h.0.weight"]);
    assert_eq!(
        (state.by_number[&7].len(), state.rest.ties().count(), state.rest.value("step")?),
        (1, 1, Some(3))
    );

    state.load(growing(&StateDict::from_iter([("rest.z", vector(1.0))])))?;
    assert_eq!(
        (keys(&state), state.adapters.len(), state.rest.plain_values().len()),
        (vec!["rest.z".into()], 0, 0)
    );
    Ok(())
}

#[test]
fn arrays_are_added_whole() -> Outcome {
    let stored = vec![[1.0, 2.0].map(|value| Param::from(vector(value))); 2];
    let mut pairs = stored[..0].to_vec();
    pairs.load(growing(&stored))?;
    assert_eq!(pairs, stored);
    Ok(())
}

#[test]
fn what_cannot_grow_says_why() {
    #[derive(DeviceResident)]
    struct NoDefault(Param);
    let one = |key| growing(&StateDict::from_iter([(key, vector(1.0))]));
    assert_fails(
        Vec::<NoDefault>::new().load(one("0")),
        ErrorKind::Mismatch,
        "NoDefault` needs `Default`",
    );
    assert_fails(
        Vec::<Param>::new().load(one("99999999999")),
        ErrorKind::Limit,
        "item 99999999999",
    );
}
