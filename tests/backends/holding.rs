//! The memory that a device holds follows the tensors that are kept. These cases are part of the suite.

use paramtree::init::{self, Init};
use paramtree::ndarray::{Array1, Ix1};
use paramtree::{Device, DeviceResident, Placement, Prefetch, Tensor};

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
    with_room(device, 0, || tensors.place(&placement).map(drop))?;
    assert_eq!(device.allocated_bytes() - before, 4 * MIB);
    for (n, tensor) in tensors.iter().enumerate().step_by(97) {
        assert!(tensor.to_bytes()? == [n as u8; 4096], "tensor {n} changed");
    }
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
