use paramtree::{DeviceResident, Param};

#[derive(DeviceResident)]
struct Fields {
    #[resident(skipp)] //~ unknown option `skipp`: write one of `skip`
    unknown: Param,
    #[resident] //~ write `#[resident(..)]` with a list of `skip`
    no_list: Param,
    #[resident(rename)] //~ write `rename = "name"`
    no_value: Param,
    #[resident(rename = h)] //~ `rename` needs a string
    no_string: Param,
    #[resident(transient = true)] //~ write `transient` alone
    spare_value: Param,
    #[resident(transient)]
    #[resident(transient)] //~ is given twice: remove one
    repeated: Param,
    #[resident(unsplit)] //~ move it above the `struct` or `enum`
    of_a_type: Param,
}

#[derive(DeviceResident)]
#[resident(transient)] //~ move it to the fields
#[resident(rename_all = "camelCase")] //~ write one of `unsplit`
#[resident(crate = "not a path")] //~ write it like `crate = "path::to::paramtree"`
#[resident(bound = "3")] //~ write it like `bound = "T: DeviceResident"`
#[resident(tie("head"))] //~ `tie` needs two strings
struct Type(Param);

#[derive(DeviceResident)]
enum Variant {
    #[resident(skip)] //~ put them on its fields
    Cached(Param),
}

#[derive(DeviceResident)]
union Bits { //~ write an `enum`
    float: f32,
    integer: u32,
}

fn main() {}
