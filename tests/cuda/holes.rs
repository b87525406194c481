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
fn a_list_of_samples_takes_one_copy_for_each_size() {
    Setup::new().strict().run(|gpu| {
        let mut samples = vec![(bytes(1, 12 * KIB), bytes(2, 8)); 64];
        for stop in ["cuda:0", "pinned", "cuda:0", "cpu"] {
            let (moved, counts) = gpu.counting(|| samples.to_device(stop).map(drop));
            moved?;
            assert_eq!(counts.copies(), 2, "to {stop}");
        }
        Ok(())
    });
}

#[test]
fn labels_that_come_from_pinned_memory_do_not_hold_their_inputs() {
    Setup::new().strict().alone().run(|_| {
        let samples = vec![(bytes(1, 12 * KIB), bytes(2, 8)); 64].copy_to("pinned")?;
        let batch = samples.copy_to("cuda:0")?;
        let labels: Vec<_> = batch.into_iter().map(|(_, label)| label).collect();
        assert_eq!(device("cuda:0").allocated_bytes(), labels.len() as u64 * 256);
        Ok(())
    });
}

#[test]
fn weights_and_biases_that_alternate_in_a_file_stay_batched() {
    Setup::new().gpus(2).strict().run(|gpu| {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("layers.safetensors");
        // The link is tested once, which is not a cost of each move.
        bytes(1, 1).to_device("cuda:0")?.to_device("cuda:1")?;
        for bias in [8, 256] {
            let layers: Vec<_> = (0..200).map(|n| (bytes(n, 12 * KIB), bytes(n, bias))).collect();
            layers.save(&path)?;
            let mut loaded = layers.copy_to("cuda:0")?;
            let (outcome, counts) = gpu.counting(|| loaded.load(&path).map(drop));
            outcome?;
            assert_eq!(counts.uploads, 1);
            let (outcome, counts) = gpu.counting(|| loaded.to_device("cuda:1").map(drop));
            outcome?;
            assert!(counts.copies() <= 2, "{counts:?}");
            assert!(Bits::of(&loaded)? == Bits::of(&layers)?);
        }
        Ok(())
    });
}

#[test]
fn a_hole_is_filled_only_once_the_work_on_the_tensors_that_left_it_is_done() {
    for setup in [Setup::new(), Setup::new().no_pools()] {
        setup.strict().run(|gpu| {
            let ([stream], next) = (streams()?, slab(3)[..500].to_vec());
            let _kept = leave_holes(|tensor| fill(&stream, &mut tensor.cuda_mut(&stream)?, 2))?;
            let queued = gpu.counter("pending_ops");
            let (early, counts) = gpu.counting(|| next.copy_to("cuda:0"));
            assert_eq!(counts.allocs, 1);
            assert!(queued > 0 && gpu.counter("pending_ops") == queued, "the upload waited");

            stream.synchronize()?;
            let (late, counts) = gpu.counting(|| next.copy_to("cuda:0"));
            assert_eq!(counts.allocs, 0);
            assert!(
                Bits::of(&early?)? == Bits::of(&next)? && Bits::of(&late?)? == Bits::of(&next)?
            );
            Ok(())
        });
    }
}

#[test]
fn at_a_memory_limit_a_move_waits_for_holes() {
    Setup::new().strict().alone().run(|_| {
        let ([stream], next) = (streams()?, slab(3));
        let _kept = leave_holes(|tensor| fill(&stream, &mut tensor.cuda_mut(&stream)?, 2))?;
        device("cuda:0").set_memory_limit(Some(device("cuda:0").allocated_bytes()));
        let moved = next.copy_to("cuda:0")?;
        stream.synchronize()?;
        assert!(Bits::of(&moved)? == Bits::of(&next)?);
        Ok(())
    });
}

/// An event on a stream that is being captured would become part of the graph.
#[test]
fn no_event_is_recorded_later_on_the_stream_of_dropped_tensors() {
    Setup::new().own_stand_in().run(|gpu| {
        let [stream] = streams()?;
        let mut others = vec![slab(1); 6].copy_to("cuda:0")?;
        let mut used = slab(1).copy_to("cuda:0")?;
        used.iter().try_for_each(|tensor| tensor.cuda(&stream).map(drop))?;
        used.truncate(1);

        let before = gpu.counter("event_records");
        others.iter_mut().for_each(|slab| slab.truncate(1));
        Tensor::<u8, Ix1>::zeros(0)?.to_device("cuda:0")?;
        assert_eq!(gpu.counter("event_records"), before);
        Ok(())
    });
}

#[test]
fn the_room_of_a_viewed_pinned_tensor_is_not_filled_under_an_upload() {
    Setup::new().strict().run(|_| {
        let [stream] = streams()?;
        let mut target = stream.alloc_zeros::<u8>(4 * KIB)?;
        let mut slabs = vec![slab(1); 5].copy_to("pinned")?;
        stream.memcpy_htod(slabs[0][5].view()?.as_slice().unwrap(), &mut target)?;
        slabs.iter_mut().for_each(|slab| slab.truncate(1));

        device("pinned").set_memory_limit(Some(device("pinned").allocated_bytes()));
        let fill_a_hole = || bytes(9, 4 * KIB).copy_to("pinned").ok();
        let next: Vec<_> = std::iter::from_fn(fill_a_hole).collect();
        device("pinned").set_memory_limit(None);
        let uploaded = stream.clone_dtoh(&target)?;
        stream.synchronize()?;
        assert!(uploaded == [1; 4 * KIB]);
        assert_eq!(next.len(), 5 * 1023 - 1);
        Ok(())
    });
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
