//! Casts, comparisons, settings and further containers.

use std::cell::RefCell;
use std::path::PathBuf;
use std::sync::{Mutex, RwLock};

use indexmap::IndexMap;
use paramtree::ndarray::{Array1, arr1};
use paramtree::{AnyTensor, DType, Device, DeviceResident, ErrorKind, Param, StateDict, Tensor};

use crate::{Outcome, assert_fails, keys, net, vector};

#[test]
fn a_cast_needs_room_for_only_a_few_tensors() -> Outcome {
    let mut dict: StateDict =
        (0..5).map(|n| (n.to_string(), Array1::from_elem(10 << 20, 1.5_f32))).collect();
    dict.insert("ids", arr1(&[3_i64]));
    dict.tie("head", "0")?;
    let device: Device = dict.to_device("native:7")?.device();
    device.set_memory_limit(Some(device.allocated_bytes() + (33 << 20)));
    dict.cast(DType::BF16)?;
    assert_eq!(
        (dict["head"].dtype(), dict["ids"].dtype(), dict["4"].device()),
        (DType::BF16, DType::I64, device)
    );
    assert_eq!(dict["4"].view::<paramtree::half::bf16>()?[7].to_f32(), 1.5);
    Ok(())
}

#[test]
fn a_cast_that_cannot_be_done_changes_nothing() -> Outcome {
    let mut tree = vec![AnyTensor::from(Array1::from_elem(17 << 20, 1.0_f32)), vector(1e9).into()];
    assert_fails(tree.cast(DType::F16), ErrorKind::Mismatch, "`1`");
    assert_eq!(tree[0].dtype(), DType::F32);
    assert_fails(net(1).cast(DType::F16), ErrorKind::Mismatch, "`embed` is f32 by its Rust type");
    Ok(())
}

#[test]
fn an_untyped_leaf_takes_its_shape_and_unless_it_was_cast_its_dtype() -> Outcome {
    let stored = (AnyTensor::zeros(DType::I16, &[3])?, AnyTensor::zeros(DType::F16, &[2, 1])?);
    let mut tree = <(AnyTensor, AnyTensor)>::default();
    tree.1.cast(DType::F64)?;
    tree.load(stored.state_dict()?)?;
    assert_eq!(tree, (stored.0, AnyTensor::zeros(DType::F64, &[2, 1])?));
    Ok(())
}

#[test]
fn tensors_compare_by_value_and_show_a_few() -> Outcome {
    let of = |values: &[f32]| Tensor::from(arr1(values));
    assert_eq!(of(&[0.0, 1.0]), of(&[-0.0, 1.0]).copy_to("native:1")?);
    for other in [of(&[0.0]), of(&[0.0, 2.0]), Tensor::lazy(2)] {
        assert_ne!(of(&[0.0, 1.0]), other);
    }
    assert_ne!(of(&[f32::NAN]), of(&[f32::NAN]));
    let long = AnyTensor::from(Array1::from_iter(0..9_u8));
    assert_eq!(format!("{long:?}"), "u8[9] on cpu: [0, 1, 2, 3, 4, 5, …]");
    Ok(())
}

#[test]
fn lists_of_integers_and_tuples_are_settings_that_a_load_checks() -> Outcome {
    #[derive(DeviceResident, Default)]
    struct Conv {
        widths: Vec<usize>,
        stride: [usize; 2],
        betas: Option<(f32, f32)>,
        source: PathBuf,
    }
    let conv =
        |widths| Conv { widths, stride: [1, 2], betas: Some((0.9, 0.99)), source: "a".into() };
    let mut bytes = Vec::new();
    conv(vec![3, 4]).save_to(&mut bytes, "a.safetensors")?;
    let stored = paramtree::Checkpoint::from_bytes(bytes)?;
    conv(vec![3, 4]).load(&stored)?;
    assert_fails(
        conv(vec![3]).load(&stored),
        ErrorKind::Mismatch,
        "saved as [3, 4], and the model has [3]",
    );
    assert_eq!(conv(vec![]).source, PathBuf::from("a"));
    Ok(())
}

#[test]
fn locks_cells_and_ordered_maps_are_walked() -> Outcome {
    let param = || Param::from(vector(1.0));
    let map = IndexMap::from([("z", param()), ("a", param())]);
    let mut tree = (Mutex::new(param()), RwLock::new(param()), RefCell::new(param()), map);
    assert_eq!(keys(tree.to_device("native:1")?), ["0", "1", "2", "3.z", "3.a"]);
    assert_eq!(tree.devices()?, ["native:1".parse()?]);
    let _borrowed = tree.2.borrow_mut();
    assert_fails(tree.state_dict(), ErrorKind::InvalidTree, "`2`: it is borrowed");
    Ok(())
}
