//! The memory that a device holds follows the tensors that are kept. These cases are part of the suite.

use paramtree::init::{self, Init};
use paramtree::ndarray::{Array1, Ix1};
use paramtree::{Device, DeviceResident, ErrorKind, Placement, Prefetch, Tensor};

use crate::gpu::Outcome;
use crate::machine::with_room;

pub type Bytes = Tensor<u8, Ix1>;

const MIB: u64 = 1 << 20;

pub fn filled(len: usize, value: usize) -> Bytes {
    Array1::from(vec![value as u8; len]).into()
}

/// One slab's worth of 4 KiB tensors. Each is filled with its index.
pub fn slab() -> Vec<Bytes> {
    (0..1024).map(|n| filled(4096, n)).collect()
}

pub fn keeping_one_tensor_of_each_batch_holds_little(device: Device) -> Outcome {
    let folder = tempfile::tempdir()?;
    let (path, source) = (folder.path().join("slab.safetensors"), slab().copy_to("native:3")?);
    source.save(&path)?;
    let (before, mut kept) = (device.allocated_bytes(), Vec::new());
    for round in 0..200 {
        let index = round * 389 % 1024;
        let mut batch = vec![Bytes::lazy(4096); 1024].copy_to(device)?;
        match round % 20 {
            0 => init::fill(&mut batch, |_, _| Some(Init::constant((index % 256) as f64)))?,
            1..10 => batch = source.copy_to(device)?,
            _ => drop(batch.load(&path)?),
        }
        kept.push((index, batch.swap_remove(index)));
        let held = device.allocated_bytes() - before;
        assert!(held < 40 * MIB, "{held} bytes in round {round}");
    }
    for (index, tensor) in kept {
        assert!(tensor.to_bytes()? == [index as u8; 4096], "tensor {index} changed");
    }
    Ok(())
}

pub fn keeping_the_labels_of_prefetched_batches_holds_little(device: Device) -> Outcome {
    // Inputs that are far larger than the labels, a little larger, and larger with each batch.
    for (first, growth) in [(800_000, 0), (64_000, 0), (70_000, 1000)] {
        let batches = (0..500).map(|n| (filled(first + n * growth, 0), filled(2048, n)));
        let (before, mut labels) = (device.allocated_bytes(), Vec::new());
        for batch in Prefetch::new(device)?.values(batches)? {
            labels.push(batch?.1);
        }
        let held = device.allocated_bytes() - before;
        assert!(held < 16 * MIB, "{held} bytes, with inputs of {first}");
        for (n, labels) in labels.iter().enumerate() {
            assert!(labels.to_bytes()? == [n as u8; 2048], "the labels of batch {n} changed");
        }
    }
    Ok(())
}

/// A list of inputs of `len` bytes, each with a label that holds its index.
fn samples(count: usize, len: usize) -> Vec<(Bytes, Bytes)> {
    (0..count).map(|n| (filled(len, 255), filled(8, n))).collect()
}

pub fn keeping_the_labels_of_lists_of_samples_holds_little(device: Device) -> Outcome {
    for (count, len) in [(64, 12 << 10), (200, 4000)] {
        let batches = std::iter::repeat_n(samples(count, len), 100);
        let (before, mut labels) = (device.allocated_bytes(), Vec::new());
        for batch in Prefetch::new(device)?.values(batches)? {
            labels.extend(batch?.into_iter().map(|(_, label)| label));
        }
        assert_eq!(device.allocated_bytes() - before, labels.len() as u64 * 256);
        for (n, label) in labels.iter().enumerate().step_by(37) {
            assert_eq!(label.to_bytes()?, [(n % count) as u8; 8]);
        }
    }
    Ok(())
}

pub fn keeping_the_labels_of_loaded_samples_holds_little(device: Device) -> Outcome {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("samples.safetensors");
    samples(64, 12 << 10).save(&path)?;
    let (before, mut labels) = (device.allocated_bytes(), Vec::new());
    for _ in 0..60 {
        let mut batch = vec![(Bytes::lazy(12 << 10), Bytes::lazy(8)); 64].copy_to(device)?;
        batch.load(&path)?;
        labels.extend(batch.into_iter().map(|(_, label)| label));
    }
    let held = device.allocated_bytes() - before;
    assert!(held < 12 * MIB, "{held} bytes");
    for (n, label) in labels.iter().enumerate().step_by(7) {
        assert_eq!(label.to_bytes()?, [(n % 64) as u8; 8]);
    }
    Ok(())
}

pub fn the_room_of_dropped_tensors_counts_as_room_under_a_limit(device: Device) -> Outcome {
    with_room(device, 5 * MIB, || {
        let kept = slab().copy_to(device)?.swap_remove(500);
        let next = slab().copy_to(device)?;
        assert!(
            kept.to_bytes()? == [500_usize as u8; 4096] && next[1023].to_bytes()? == [255; 4096]
        );
        Ok(())
    })
}

pub fn a_placed_tree_holds_no_more_than_its_plan(device: Device) -> Outcome {
    let before = device.allocated_bytes();
    let mut tensors = [slab(), slab(), slab()].concat().copy_to(device)?;
    let mut placement = Placement::new().assign("", "native:3")?;
    for stays in (0..tensors.len()).step_by(3) {
        placement = placement.assign(stays.to_string(), device)?;
    }
    with_room(device, 4 * MIB, || tensors.place(&placement).map(drop))?;
    assert_eq!(device.allocated_bytes() - before, 4 * MIB);
    for (n, tensor) in tensors.iter().enumerate().step_by(97) {
        assert!(tensor.to_bytes()? == [n as u8; 4096], "tensor {n} changed");
    }
    Ok(())
}

pub fn placing_clones_keeps_them_shared(device: Device) -> Outcome {
    let before = device.allocated_bytes();
    let mut layers = vec![(filled(512 << 10, 1), filled(128 << 10, 2)).copy_to(device)?; 20];
    let mut placement = Placement::new().assign("", device)?;
    for n in 0..layers.len() {
        placement = placement.assign(format!("{n}.1"), "native:3")?;
    }
    layers.place(&placement)?;
    assert_eq!(device.allocated_bytes() - before, 512 << 10);
    assert!(layers[19].0.to_bytes()? == [1; 512 << 10]);
    Ok(())
}

pub fn with_no_room_to_repack_a_plan_moves_nothing(device: Device) -> Outcome {
    let (mut tensors, other) = (slab().copy_to(device)?, "native:3".parse()?);
    let held = device.allocated_bytes();
    let plan = Placement::fit(&tensors, &[(device, 2 * MIB), (other, 2 * MIB)])?;
    let error = with_room(device, MIB, || tensors.place(&plan).map(drop)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert_eq!((tensors.devices()?, device.allocated_bytes()), (vec![device], held));

    // One that is written by hand has no budget to keep.
    let by_hand = Placement::new().assign("", device)?.assign("7", other)?;
    with_room(device, 0, || tensors.place(&by_hand).map(drop))?;
    assert_eq!((tensors[7].device(), device.allocated_bytes()), (other, held));
    Ok(())
}

pub fn threads_that_drop_and_fill_at_once_keep_their_values(device: Device) -> Outcome {
    let work = |thread: usize| -> paramtree::Result<()> {
        let mut kept = Vec::new();
        for round in 0..40 {
            let marks = (0..300).map(|n| n * 7 + round * 3 + thread);
            let marks: Vec<_> = marks.map(|mark| (1 + mark * mark * 31 % 20_000, mark)).collect();
            let batch: Vec<_> = marks.iter().map(|&(len, mark)| filled(len, mark)).collect();
            let batch = marks.into_iter().zip(batch.copy_to(device)?);
            kept.extend(batch.skip(round).step_by(90));
            // Old tensors go too, so that holes grow together and slabs are freed.
            kept.retain(|((_, mark), _)| (mark + round) % 9 != 0);
            for ((len, mark), tensor) in &kept {
                assert!(tensor.to_bytes()? == vec![*mark as u8; *len], "a tensor changed");
            }
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let threads = [0, 1, 2].map(|thread| scope.spawn(move || work(thread)));
        Ok(threads.into_iter().try_for_each(|thread| thread.join().unwrap())?)
    })
}
