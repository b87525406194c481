use std::collections::BTreeMap;

use paramtree::{DeviceResident, Element, Param, Shared};

#[derive(DeviceResident, Clone)]
struct Cloned {
    embed: Shared<Param>, //~ #[resident(tie("lm_head.weight", "embed"))]
    layers: Vec<Option<Shared<Param>>>, //~ write `#[resident(shared)]`
    #[resident(shared)]
    meant: Shared<Param>,
    #[resident(skip)]
    outside: Shared<Param>,
}

type Tied = Shared<Param>;

#[derive(DeviceResident, serde::Deserialize)]
struct Deserialized {
    aliased: BTreeMap<String, Tied>, //~ is `Clone` or `Deserialize`
}

#[derive(DeviceResident, Clone)]
struct Pair<L>(L, L);

#[derive(DeviceResident, Clone)]
struct Generic<L, T: Element> {
    layer: Shared<L>, //~ is `Clone` or `Deserialize`
    pair: Pair<Shared<Param<T>>>, //~ is `Clone` or `Deserialize`
}

#[derive(DeviceResident)]
struct ByHand(Tied); //~ is `Clone` or `Deserialize`

impl Clone for ByHand {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

#[derive(DeviceResident, serde::Serialize)]
struct Neither(Shared<Param>);

mod namesake {
    #[derive(paramtree::DeviceResident, Clone)]
    struct Shared(paramtree::Param);

    #[derive(paramtree::DeviceResident, Clone)]
    struct T5 {
        shared: Shared,
    }
}

fn main() {}
