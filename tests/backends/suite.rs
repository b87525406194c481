//! What every device must do. No case asks which one it has.

use std::fs;
use std::ops::ControlFlow;

use paramtree::init::{self, Init};
use paramtree::ndarray::{Array, Ix2, array};
use paramtree::{DType, Device, DeviceResident, ErrorKind, Param, Placement, ToDeviceVisitor};

use crate::gpu::Outcome;
pub use crate::holding::*;
use crate::machine::{all_devices, with_room};
use crate::model::{Net, assert_intact, contents, noise};

pub fn every_dtype_and_length_keeps_its_bits(device: Device) -> Outcome {
    let mut tensors = Vec::new();
    for &dtype in DType::ALL {
        for len in [0, 1, 3, 255, 256, 257, 4099] {
            tensors.push(noise(dtype, len)?);
        }
    }
    let before = contents(&tensors)?;
    assert!(contents(tensors.to_device(device)?)? == before);
    assert_eq!(tensors.devices()?, [device]);
    assert!(contents(tensors.to_cpu()?)? == before);
    Ok(())
}

pub fn a_tensor_of_many_chunks_keeps_its_bits(device: Device) -> Outcome {
    let mut tensor = noise(DType::U8, (9 << 20) + 1)?;
    let before = tensor.to_bytes()?;
    assert!(tensor.to_device(device)?.to_bytes()? == before);
    assert!(tensor.to_cpu()?.to_bytes()? == before);
    Ok(())
}

pub fn moves_reach_every_other_device_and_come_back(device: Device) -> Outcome {
    let mut net = Net::on(device)?;
    for other in all_devices() {
        assert_intact(net.to_device(other)?, other);
        assert_intact(net.to_device(device)?, device);
    }
    Ok(())
}

pub fn a_tie_moves_once_and_stays_a_tie(device: Device) -> Outcome {
    let (mut net, before) = (Net::new(), device.allocated_bytes());
    net.to_device(device)?;
    let padded = [50 * 7 * 4, 600 * 501 * 4, 12, 3].map(|len: u64| len.next_multiple_of(256));
    assert_eq!(device.allocated_bytes() - before, padded.iter().sum::<u64>());
    assert!(net.is_tied()?);
    Ok(())
}

pub fn gradients_move_with_their_parameters(device: Device) -> Outcome {
    let mut net = Net::new();
    net.bias.set_grad(array![0.5, 0.25, 0.125])?;
    for stop in [device, Device::CPU] {
        let grad = net.to_device(stop)?.bias.grad().unwrap();
        assert_eq!((grad.device(), grad.to_array()?), (stop, array![0.5, 0.25, 0.125]));
    }
    Ok(())
}

pub fn a_copy_is_independent_and_tied_within_itself(device: Device) -> Outcome {
    let net = Net::on(device)?;
    let mut copy = net.deep_clone()?;
    copy.bias.assign(array![0.0, 0.0, 9.0])?;
    assert!(copy.is_tied()?);
    assert_eq!((copy.bias.device(), copy.bias.to_array()?), (device, array![0.0, 0.0, 9.0]));
    assert_intact(&net, device);
    Ok(())
}

pub fn a_move_past_the_memory_limit_changes_nothing(device: Device) -> Outcome {
    let mut net = Net::new();
    let error = with_room(device, 1 << 20, || net.to_device(device).err()).unwrap();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert!(error.to_string().contains(&device.to_string()), "{error}");
    assert_intact(&net, Device::CPU);
    with_room(device, 2 << 20, || net.to_device(device).map(drop))?;
    Ok(())
}

pub fn a_failure_on_another_device_undoes_this_ones_part(device: Device) -> Outcome {
    let (mut net, before, full) = (Net::new(), device.allocated_bytes(), "npu:1".parse()?);
    let placement = Placement::new().assign("", device)?.assign("bias", full)?;
    let error = with_room(full, 0, || net.place(&placement).err()).unwrap();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert_eq!(device.allocated_bytes(), before);
    assert_intact(&net, Device::CPU);
    Ok(())
}

pub fn a_cancelled_move_changes_nothing(device: Device) -> Outcome {
    for (from, to) in [(Device::CPU, device), (device, Device::CPU)] {
        let (mut net, before) = (Net::on(from)?, to.allocated_bytes());
        let mut mover = ToDeviceVisitor::new(to)?.progress(|_| ControlFlow::Break(()));
        assert_eq!(net.accept_mut(&mut mover).unwrap_err().kind(), ErrorKind::Cancelled);
        assert_eq!(to.allocated_bytes(), before);
        assert_intact(&net, from);
    }
    Ok(())
}

pub fn a_load_fills_a_lazy_tree_where_it_is(device: Device) -> Outcome {
    let folder = tempfile::tempdir()?;
    for name in ["net.safetensors", "net.pt", "net.npz"] {
        let (path, mut net) = (folder.path().join(name), Net::lazy());
        Net::new().save(&path)?;
        net.to_device(device)?.load(&path)?;
        assert_intact(&net, device);
        assert!(net.is_tied()?);
    }
    Ok(())
}

pub fn a_failed_load_changes_nothing(device: Device) -> Outcome {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("wide.safetensors");
    // Only the very last value does not fit in an f32.
    let mut wide = Array::from_elem((600, 501), 1.0_f64);
    wide[(599, 500)] = f64::MAX;
    vec![Param::from(wide)].save(&path)?;

    let mut tree: Vec<Param<f32, Ix2>> = vec![Net::on(device)?.weight];
    let before = (contents(&tree)?, device.allocated_bytes());
    assert_eq!(tree.load(&path).unwrap_err().kind(), ErrorKind::Mismatch);
    assert!((contents(&tree)?, device.allocated_bytes()) == before);
    Ok(())
}

pub fn a_save_is_the_same_file_as_from_the_cpu(device: Device) -> Outcome {
    let folder = tempfile::tempdir()?;
    let [here, cpu] = ["here.safetensors", "cpu.safetensors"].map(|name| folder.path().join(name));
    Net::on(device)?.save(&here)?;
    Net::new().save(&cpu)?;
    assert!(fs::read(here)? == fs::read(cpu)?);
    Ok(())
}

pub fn initialisers_give_the_values_of_the_cpu(device: Device) -> Outcome {
    let fill_on = |device| -> Outcome<_> {
        let mut layers: Vec<Param<f32, Ix2>> = vec![Param::lazy((3, 5)), Param::lazy((600, 501))];
        paramtree::manual_seed_all(7);
        init::fill(layers.to_device(device)?, |_, _| Some(Init::uniform(1.0, 2.0)))?;
        assert_eq!(layers.devices()?, [device]);
        assert!(layers[1].to_array()?.iter().all(|value| (1.0..=2.0).contains(value)));
        Ok(contents(&layers)?)
    };
    assert!(fill_on(device)? == fill_on(Device::CPU)?);
    Ok(())
}

pub fn placement_fills_this_device_first(device: Device) -> Outcome {
    let mut layers = vec![noise(DType::F32, 1024)?; 5];
    let (before, spill) = (contents(&layers)?, "native:2".parse()?);
    let placement = Placement::fit(&layers, &[(device, 3 * 4096), (spill, 1 << 20)])?;
    with_room(device, 3 * 4096, || layers.place(&placement).map(drop))?;
    let devices: Vec<_> = layers.iter().map(|layer| layer.device()).collect();
    assert_eq!(devices, [device, device, device, spill, spill]);
    assert!(contents(&layers)? == before);
    Ok(())
}

pub fn views_never_transfer(device: Device) -> Outcome {
    let net = Net::on(device)?;
    let refusal = (!device.is_host()).then_some(ErrorKind::WrongDevice);
    assert_eq!(net.bias.view().err().map(|error| error.kind()), refusal);
    assert_eq!(net.nothing.view().err().map(|error| error.kind()), refusal);
    Ok(())
}

pub fn assign_spares_neighbours_and_clones(device: Device) -> Outcome {
    for len in [300, 5 << 20] {
        let values = noise(DType::U8, len)?;
        let zeros = paramtree::AnyTensor::zeros(DType::U8, &[len])?;
        let [mut first, mut second, third] =
            [zeros.clone(), zeros.clone(), values.clone()].copy_to(device)?;
        second.assign(&third)?;
        let clone = first.clone();
        first.assign(&values)?;
        assert!(contents(&[first, second, third])? == vec![values.to_bytes()?; 3]);
        assert!(clone.to_bytes()? == zeros.to_bytes()?);
    }
    Ok(())
}

pub fn packed_trees_and_loads_in_place_take_no_more_memory(device: Device) -> Outcome {
    let folder = tempfile::tempdir()?;
    Net::new().save(&folder)?;
    for packs in [false, true] {
        let mut net = Net::on(device)?;
        if packs {
            assert_intact(net.pack()?, device);
        }
        init::refill(&mut net, |_, leaf| leaf.dtype().is_float().then(|| Init::constant(7.0)))?;
        with_room(device, 0, || net.load(paramtree::Load::new(&folder).in_place()))?;
        assert_intact(&net, device);
        assert_eq!(net.bias.is_packed(), packs);
    }
    Ok(())
}
