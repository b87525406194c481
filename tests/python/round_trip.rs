//! Takes five steps of `examples/train.rs` from a checkpoint of PyTorch's, and writes one for it.

#[path = "../../examples/train.rs"]
#[expect(dead_code)]
mod train;

use paramtree::{DeviceResident, Load, ParamGroups, Result, Save, StateDict};

#[derive(DeviceResident)]
struct ForTorch {
    model: train::Lm,
    optimizer: StateDict,
}

fn main() -> Result<()> {
    let paths: Vec<_> = std::env::args().skip(1).collect();
    let mut model = train::Lm::new()?;
    let mut optimizer = train::AdamW::new(&model)?;
    let [decayed, biases] = train::groups();
    let groups =
        ParamGroups::new().group_of(&model.part(decayed)?)?.group_of(&model.part(biases)?)?;

    model.load(Load::new(&paths[0]).select("model"))?;
    optimizer.load(groups.from_torch(Load::new(&paths[0]).select("optimizer"))?)?;
    for _ in 0..5 {
        train::step(&mut model, &mut optimizer)?;
    }
    ForTorch { model, optimizer: groups.to_torch(&optimizer)? }
        .save(Save::new(&paths[1]).nest("model"))?;
    paramtree::convert(&paths[0], &paths[2])
}
