//! Work that is done once for each key takes no pass over all keys.
//!
//! At these sizes, a pass for each key would be 10^10 steps and more.

use paramtree::{AnyTensor, DType, Load, Result, StateDict};

const KEYS: usize = 150_000;

fn many() -> StateDict {
    (0..KEYS).map(|n| (format!("k{n}"), AnyTensor::lazy(DType::F32, &[2, 3]))).collect()
}

#[test]
fn keys_are_removed_one_by_one() {
    let mut dict = many();
    for n in 0..KEYS - 1 {
        assert_eq!(dict.keys().next(), Some(&*format!("k{n}")));
        assert!(dict.remove(&format!("k{n}")).is_some());
    }
    assert_eq!(dict.len(), 1);
}

#[test]
fn keys_are_renamed_and_filtered_one_by_one() -> Result<()> {
    let renamed =
        (0..KEYS).fold(Load::new(many()), |load, n| load.rename(format!("k{n}"), format!("r{n}")));
    let load = (0..KEYS).fold(renamed, |load, n| match n % 2 {
        0 => load.only(format!("r{n}")).transpose(format!("r{n}")),
        _ => load.only(format!("r{n}")).ignore(format!("r{n}")),
    });
    let dict = StateDict::scan(load)?;
    assert_eq!((dict.len(), dict["r2"].shape()), (KEYS / 2, &[3, 2][..]));
    Ok(())
}

#[test]
fn exact_renames_still_apply_in_the_order_of_their_calls() -> Result<()> {
    let dict =
        StateDict::from_iter(["a", "b", "c"].map(|key| (key, AnyTensor::lazy(DType::U8, &[]))));
    let load = Load::new(dict).rename("a", "t").rename("b", "a").rename("t", "b");
    let load = load.rename("d", "e").rename("c", "d");
    assert_eq!(Vec::from_iter(StateDict::scan(load)?.keys()), ["b", "a", "d"]);
    Ok(())
}
