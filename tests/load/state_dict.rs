//! `StateDict` as a map, as a tree and as something to load from.

use paramtree::{Device, DeviceResident, ErrorKind, Result, StateDict, Tensor};

use crate::common::*;

fn ties(dict: &StateDict) -> Vec<(&str, &str)> {
    dict.ties().collect()
}

fn lens(dict: &StateDict) -> Vec<(&str, usize)> {
    dict.iter().map(|(key, tensor)| (key, tensor.len())).collect()
}

fn of_len(len: usize) -> Tensor {
    counting(0, &[len]).into()
}

#[test]
fn edits_keep_the_order_and_the_other_ties() -> Result<()> {
    let mut dict = dict([("z", &[1][..]), ("y", &[2]), ("x", &[3])]);
    dict.tie("w", "x")?;
    dict.tie("v", "x")?;
    assert_eq!(dict.remove("z").map(|tensor| tensor.len()), Some(1));
    assert_eq!(dict.insert("y", of_len(4)).map(|tensor| tensor.len()), Some(2));
    assert_eq!(lens(&dict), [("y", 4), ("x", 3), ("w", 3), ("v", 3)]);

    *dict.get_mut("w").unwrap() = of_len(5).into();
    dict.insert("x", of_len(6));
    dict.tie("v", "v")?;
    assert_eq!(lens(&dict), [("y", 4), ("x", 6), ("w", 5), ("v", 5)]);
    assert_eq!(ties(&dict), [("v", "w")]);

    dict.tie("y", "x")?;
    assert_eq!(dict.remove("w").map(|tensor| tensor.len()), Some(5));
    assert_eq!(lens(&dict), [("y", 6), ("x", 6), ("v", 5)]);
    assert!(dict.remove("w").is_none());
    failure(ErrorKind::Mismatch, dict.tie("u", "w"));
    Ok(())
}

#[test]
fn a_key_names_a_tensor_or_a_value_and_never_both() -> Result<()> {
    let mut dict = dict([("a", &[1][..])]);
    dict.insert_value("a", [1, 2])?;
    assert_eq!((dict.len(), dict.value("a")?), (0, Some((1, 2))));
    dict.insert("a", of_len(1));
    assert_eq!((dict.len(), dict.remove_value("a")), (1, false));
    Ok(())
}

#[test]
fn a_tie_is_moved_once_and_saved_as_a_tie() -> Result<()> {
    let mut dict = dict([("a", &[1024][..])]);
    dict.tie("b.c", "a")?;
    let device: Device = "native:31".parse()?;
    dict.to_device(device)?;
    assert_eq!((dict["b.c"].device(), device.allocated_bytes()), (device, 4096));
    for format in ["safetensors", "pt"] {
        assert_eq!(ties(&StateDict::read(File::of(&dict, format).as_ref())?), [("b.c", "a")]);
    }
    assert_eq!(ties(&dict.deep_clone()?), [("b.c", "a")]);
    Ok(())
}

#[test]
fn reading_and_saving_a_python_file_loses_nothing() -> Result<()> {
    let values =
        |dict: &StateDict| serde_json::to_string(&Vec::from_iter(dict.plain_values())).unwrap();
    for name in ["pt-training.pt", "pt-views.pt", "pt-bare-tensor.pt", "chainer-uninitialised.npz"]
    {
        let read = StateDict::read(published(name))?;
        let again = StateDict::read(File::of(&read, "safetensors").as_ref())?;
        assert_eq!((contents(&again), values(&again)), (contents(&read), values(&read)), "{name}");
    }
    Ok(())
}

#[test]
fn a_load_shares_memory_until_either_side_writes() -> Result<()> {
    let mut source = vec![of_len(100)];
    let mut model = vec![Tensor::<f32>::default()];
    model.to_device("native:0")?.load(source.state_dict()?)?;
    assert_eq!(model[0].view()?.as_ptr(), source[0].view()?.as_ptr());
    assert_eq!(model.device().to_string(), "native:0");

    source[0].view_mut()?.fill(-1.0);
    assert_eq!(model[0].view()?, counting(0, &[100]));
    Ok(())
}

#[test]
fn any_run_of_edits_keeps_the_order_of_a_list() {
    let (mut dict, mut list) = (StateDict::new(), Vec::<(String, usize)>::new());
    let mut random = 1_u32;
    for len in 0..5000 {
        random = random.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        let key = format!("k{}", (random >> 16) % 5);
        let place = list.iter().position(|(other, _)| *other == key);
        if random >> 31 == 0 {
            assert_eq!(dict.remove(&key).map(|it| it.len()), place.map(|n| list.remove(n).1));
        } else {
            dict.insert(&key, Tensor::<u8, _>::lazy(len));
            match place {
                Some(n) => list[n].1 = len,
                None => list.push((key, len)),
            }
        }
        assert_eq!(lens(&dict), Vec::from_iter(list.iter().map(|(key, len)| (&**key, *len))));
    }
}
