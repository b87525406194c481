use paramtree::{DeviceResident, Param};

#[derive(DeviceResident)]
struct Contradictions {
    #[resident(skip, persistent)] //~ `persistent` contradicts `skip`
    skipped_and_saved: u64,
    #[resident(skip, rename = "other")] //~ `rename` contradicts `skip`
    skipped_and_renamed: Param,
    #[resident(persistent, transient)] //~ `transient` contradicts `persistent`
    saved_and_not: u64,
    #[resident(persistent, flatten)] //~ `flatten` contradicts `persistent`
    flattened_value: u64,
    #[resident(flatten, rename = "inner")] //~ remove `rename` or `flatten`
    flattened_and_renamed: Vec<Param>,
}

#[derive(DeviceResident)]
struct Settings {
    #[resident(transient)] //~ does nothing on a plain setting
    rate: f32,
    #[resident(keep_on_host)] //~ does nothing on a plain setting
    name: Option<String>,
    #[resident(rename = "n_head")] //~ remove it, or add `persistent`
    heads: usize,
}

#[derive(DeviceResident)]
struct Names {
    #[resident(rename = "")] //~ write `flatten`
    empty: Param,
    #[resident(rename = "h.")] //~ remove the spare dot
    dotted: Param,
    weight: Param,
    #[resident(rename = "weight")] //~ two fields have the path `weight`
    kernel: Param,
    #[resident(rename = "type")]
    kind: Param,
    #[resident(persistent)]
    r#type: u8, //~ two fields have the path `type`
}

#[derive(DeviceResident)]
struct Positions(#[resident(rename = "1")] Param, Param); //~ give one of them another

#[derive(DeviceResident)]
#[resident(tie("embed", "head.weight"))] //~ write the alias first
#[resident(tie("embed", "embed"))] //~ tied to itself
#[resident(tie("out", "embed"))]
#[resident(tie("out", "norm"))] //~ `out` is tied twice
struct Ties {
    embed: Param,
    norm: Param,
}

fn main() {}
