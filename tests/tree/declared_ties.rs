//! `#[resident(tie(..))]`.

use std::collections::BTreeMap;

use paramtree::{DeviceResident, ErrorKind, Planner, Result, Shared, StateDict, Walker, WalkerMut};
use serde::{Deserialize, Serialize};

use crate::common::*;

#[derive(DeviceResident, Clone, Default, Serialize, Deserialize)]
#[resident(tie("head.weight", "embed"))]
struct Lm {
    embed: Weight,
    #[resident(rename = "head.weight")]
    head: Option<Weight>,
}

fn lm() -> Lm {
    Lm { embed: weight(1.0), head: None }
}

fn ties(tree: &impl DeviceResident) -> Vec<String> {
    tree.state_dict().unwrap().ties().map(|(alias, key)| format!("{alias} = {key}")).collect()
}

#[test]
fn a_clone_and_a_serde_copy_are_independent_and_tied() -> Result<()> {
    let mut live = lm();
    let mut best = live.clone();
    let thawed: Lm = serde_json::from_str(&serde_json::to_string(&live).unwrap()).unwrap();
    live.embed.view_mut()?.fill(2.0);
    assert_eq!((first(&best.embed), first(&thawed.embed)), (1.0, 1.0));

    best.load(StateDict::from_iter([("head.weight", weight(3.0))]))?;
    assert_eq!((first(&best.embed), first(&live.embed)), (3.0, 2.0));
    for copy in [best, thawed] {
        assert_eq!(ties(&copy), ["head.weight = embed"]);
    }
    Ok(())
}

#[test]
fn it_is_visited_moved_and_counted_once() -> Result<()> {
    let (mut model, device) = (Lm { embed: weight_of_bytes(1024), head: None }, own_device());
    assert_eq!(paths(&mut model), ["embed"]);
    model.to_device(device)?;
    assert_eq!((device.allocated_bytes(), model.summary()?.parameters()), (1024, 256));
    assert!(model.summary()?.to_string().contains("also head.weight"));
    assert_eq!(model.zeros_like_parameters()?.len(), 1);
    Ok(())
}

#[test]
fn a_leaf_of_its_own_at_the_alias_wins() -> Result<()> {
    let untied = StateDict::from_iter([("embed", weight(1.0)), ("head.weight", weight(2.0))]);
    assert_fails(lm().load(&untied), ErrorKind::Mismatch, &["`head.weight` a leaf of its own"]);

    let mut model = Lm { head: Some(Weight::default()), ..Lm::default() };
    model.load(&untied)?;
    assert_eq!((first(&model.embed), model.head.as_ref().map(first)), (1.0, Some(2.0)));
    assert!(ties(&model).is_empty());
    Ok(())
}

#[test]
fn ties_name_subtrees_and_aliases_and_start_at_their_type() -> Result<()> {
    #[derive(DeviceResident)]
    struct Encoder {
        lm: Lm,
        #[resident(transient)]
        cache: Weight,
        #[resident(persistent)]
        calls: u32,
    }

    #[derive(DeviceResident)]
    #[resident(tie("decoder", "encoder"), tie("out", "decoder.lm.head.weight"))]
    struct Pair {
        encoder: Encoder,
    }

    let pair = Pair { encoder: Encoder { lm: lm(), cache: weight(0.0), calls: 7 } };
    let tree = BTreeMap::from([("m", pair)]);
    let aliases = ["encoder.lm.head.weight", "decoder.lm.embed", "decoder.lm.head.weight", "out"];
    assert_eq!(ties(&tree), aliases.map(|alias| format!("m.{alias} = m.encoder.lm.embed")));
    assert_eq!(tree.state_dict()?.value("m.decoder.calls")?, Some(7));
    Ok(())
}

#[test]
fn an_absent_part_may_be_named_and_a_misspelt_one_may_not() {
    #[derive(DeviceResident, Default)]
    #[resident(tie("head", "layers.0.wieght"))]
    struct Stage {
        layers: Vec<Linear>,
    }

    #[derive(DeviceResident)]
    #[resident(tie("head", "embed"))]
    enum Part {
        First { embed: Weight },
        Middle { weight: Weight },
    }

    assert!(saved_keys(&Stage::default()).is_empty());
    let misspelt = Stage { layers: vec![linear(1.0)] }.state_dict();
    assert_fails(misspelt, ErrorKind::InvalidTree, &["`head`", "`layers.0.wieght`", "no such"]);

    let parts = [Part::First { embed: weight(1.0) }, Part::Middle { weight: weight(2.0) }];
    assert_eq!(saved_keys(&parts), ["0.embed", "0.head", "1.weight"]);
}

#[test]
fn a_hand_written_walk_can_declare_one() {
    struct Lm(Weight);

    impl DeviceResident for Lm {
        fn walk(&self, walker: &mut Walker<'_>) -> Result<()> {
            walker.field("embed", &self.0)?;
            walker.tie("head", "embed");
            Ok(())
        }

        fn walk_mut(&mut self, walker: &mut WalkerMut<'_>) -> Result<()> {
            walker.field("embed", &mut self.0)
        }
    }

    let node = Shared::new(lm());
    assert_eq!(ties(&Lm(weight(1.0))), ["head = embed"]);
    assert_eq!(saved_keys(&[node.clone(), node]).len(), 4);
}

#[test]
fn a_plan_keeps_a_leaf_with_the_unsplit_node_that_has_its_alias() -> Result<()> {
    #[derive(DeviceResident)]
    #[resident(unsplit)]
    struct Head {
        bias: Weight,
    }

    #[derive(DeviceResident)]
    #[resident(tie("head.weight", "embed"))]
    struct Net {
        embed: Weight,
        body: Weight,
        head: Head,
    }

    let part = || weight_of_bytes(1024);
    let net = Net { embed: part(), body: part(), head: Head { bias: part() } };
    let plan = Planner::new(&[(own_device(), 2048), (own_device(), 2048)]).fit(&net)?;
    assert_eq!(plan.locate("head.bias"), plan.locate("embed"));
    assert_ne!(plan.locate("body"), plan.locate("embed"));
    Ok(())
}
