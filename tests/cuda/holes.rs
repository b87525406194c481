//! Later batches fill the room that dropped tensors leave in a slab.

use paramtree::ndarray::{Array1, Ix1};
use paramtree::{DeviceResident, Prefetch, Tensor};

use crate::counts::ten_thousand_small;
use crate::gpu::{Fault, Outcome, Setup};
use crate::model::{Bits, KIB, MIB, bytes, device};
use crate::work::{fill, streams};

/// One slab's worth of tensors, on the CPU.
fn slab(value: u8) -> Vec<Tensor<u8, Ix1>> {
    vec![Array1::from(vec![value; 4 * KIB]).into(); 1024]
}

/// Keeps one tensor of each of several slabs on GPU 0, which leaves holes that are worth filling.
fn leave_holes(
    mut before_drop: impl FnMut(&mut Tensor<u8, Ix1>) -> Outcome,
) -> Outcome<Vec<Tensor<u8, Ix1>>> {
    let mut slabs = vec![slab(1); 5].copy_to("cuda:0")?;
    let kept = slabs.iter_mut().map(|slab| slab.swap_remove(300)).collect();
    slabs.iter_mut().flatten().step_by(100).try_for_each(&mut before_drop)?;
    Ok(kept)
}

#[test]
fn the_labels_of_five_hundred_batches_hold_little_of_a_gpu() {
    Setup::new().strict().alone().run(|gpu| {
        let ([stream], mut labels) = (streams()?, Vec::new());
        let batches = vec![(bytes(1, 800_000), bytes(2, 2 * KIB)); 500];
        for batch in Prefetch::new("cuda:0")?.values(batches)? {
            let (inputs, its_labels) = batch?;
            drop((inputs.cuda(&stream)?, its_labels.cuda(&stream)?));
            labels.push(its_labels);
        }
        assert!(gpu.counter("peak_device_bytes") < 4 * MIB as u64);
        assert_eq!(gpu.counter("h2d_copies"), 2 * 500);
        Ok(())
    });
}

#[test]
fn a_move_into_holes_stays_batched() {
    Setup::new().strict().run(|gpu| {
        let (kept, mut tensors) = (leave_holes(|_| Ok(()))?, ten_thousand_small());
        let original = Bits::of(&tensors)?;
        for stop in ["cuda:0", "cpu"] {
            let (moved, counts) = gpu.counting(|| tensors.to_device(stop).map(drop));
            moved?;
            assert!(counts.allocs <= 10 && counts.copies() <= 30, "{counts:?}");
            assert!(device("cuda:0").allocated_bytes() < 44 * MIB as u64);
        }
        assert!(
            Bits::of(&tensors)? == original
                && Bits::of(&kept)? == Bits::of(&slab(1)[..5].to_vec())?
        );
        Ok(())
    });
}

#[test]
fn a_hole_is_filled_after_the_work_on_the_tensors_that_left_it() {
    for setup in [Setup::new(), Setup::new().no_pools()] {
        setup.strict().run(|gpu| {
            let [stream] = streams()?;
            let _kept = leave_holes(|tensor| fill(&stream, &mut tensor.cuda_mut(&stream)?, 2))?;
            let (next, counts) = gpu.counting(|| slab(3)[..1000].to_vec().copy_to("cuda:0"));
            stream.synchronize()?;
            assert_eq!(counts.allocs, 0);
            assert!(Bits::of(&next?)? == Bits::of(&slab(3)[..1000].to_vec())?);
            Ok(())
        });
    }
}

#[test]
fn a_slab_with_holes_is_freed_after_the_work_on_the_tensors_that_left_them() {
    // The harness fails the test if a free races with those writes.
    Setup::new().strict().run(|_| {
        let [stream] = streams()?;
        drop(leave_holes(|tensor| fill(&stream, &mut tensor.cuda_mut(&stream)?, 2))?);
        Ok(())
    });
}

#[test]
fn a_failed_move_gives_its_holes_back() {
    Setup::new().strict().run(|gpu| {
        let _kept = leave_holes(|_| Ok(()))?;
        let (held, mut next) = (device("cuda:0").allocated_bytes(), slab(3)[..1000].to_vec());
        for _ in 0..20 {
            let (failed, _) = gpu.failing(Fault::Copy, 2, || next.to_device("cuda:0").is_err());
            assert!(failed);
        }
        assert!(Bits::of(next.to_device("cuda:0")?)? == Bits::of(&slab(3)[..1000].to_vec())?);
        assert_eq!(device("cuda:0").allocated_bytes(), held);
        Ok(())
    });
}
