//! Ceilings on what a transfer asks of the driver. They guard its speed where no GPU can time it.

use paramtree::ndarray::Ix1;
use paramtree::{DeviceResident, Tensor};

use crate::gpu::{Counts, Gpu, Outcome, Setup};
use crate::model::{Bits, KIB, MIB, Net, bytes, device, noise};
use crate::work::{fill, streams};

pub fn ten_thousand_small() -> Vec<Tensor<u8, Ix1>> {
    let all = noise(1, 14 * KIB);
    let tensor = |n: usize| {
        let mut bytes = all[n..n + 4 * KIB].to_vec();
        bytes[..8].copy_from_slice(&(n as u64).to_le_bytes());
        paramtree::ndarray::Array1::from(bytes).into()
    };
    (0..10_000).map(tensor).collect()
}

/// Those 39 MiB are ten slabs, and a new slab takes its tensors from at most two old ones.
pub fn assert_batched(counts: Counts) {
    assert!(counts.allocs <= 10 && (1..=20).contains(&counts.copies()), "{counts:?}");
    assert!(counts.waits <= 24 && counts.calls <= 1200, "{counts:?}");
    assert_eq!(counts.pageable_bytes, 0);
}

fn moving(gpu: &Gpu, tree: &mut impl DeviceResident, to: &str) -> Outcome<Counts> {
    let (moved, counts) = gpu.counting(|| tree.to_device(to).map(drop));
    Ok(moved.map(|()| counts)?)
}

#[test]
fn ten_thousand_small_tensors_travel_in_ten_copies() {
    Setup::new().gpus(2).strict().alone().run(|gpu| {
        // The other ceilings are met with this machine's threads, and these with the most.
        paramtree::Tuning::new().threads(64).apply();
        // The link is tested once, which is not a cost of each move.
        bytes(1, 1).to_device("cuda:0")?.to_device("cuda:1")?;
        let mut tensors = ten_thousand_small();
        let original = Bits::of(&tensors)?;
        for stop in ["cuda:0", "cpu", "cuda:0", "cuda:1", "pinned", "cuda:0", "cpu"] {
            let counts = moving(gpu, &mut tensors, stop)?;
            assert_batched(counts);
            assert_eq!(counts.copies(), 10, "to {stop}");
        }
        assert!(Bits::of(&tensors)? == original);
        Ok(())
    });
}

#[test]
fn the_order_of_a_tree_does_not_break_its_slabs_up() {
    Setup::new().strict().run(|gpu| {
        for (from, to) in [("pinned", "cuda:0"), ("cuda:0", "pinned"), ("cuda:0", "cpu")] {
            let mut tensors = ten_thousand_small().copy_to(from)?;
            tensors.reverse();
            assert_batched(moving(gpu, &mut tensors, to)?);
        }
        Ok(())
    });
}

#[test]
fn tensors_that_a_stream_has_used_come_back_as_cheaply() {
    Setup::new().strict().run(|gpu| {
        let ([stream], mut tensors) = (streams()?, ten_thousand_small().copy_to("cuda:0")?);
        tensors.iter_mut().try_for_each(|tensor| tensor.cuda_mut(&stream).map(drop))?;
        fill(&stream, &mut tensors[9999].cuda_mut(&stream)?, 2)?;
        assert_batched(moving(gpu, &mut tensors, "cpu")?);
        assert_eq!(tensors[9999].to_bytes()?, [2; 4 * KIB]);
        Ok(())
    });
}

#[test]
fn a_tie_is_sent_once() {
    Setup::new().strict().run(|gpu| {
        let mut net = Net::new(1)?;
        let counts = moving(gpu, &mut net, "cuda:0")?;
        let once = (10 * MIB) as u64;
        assert!((once..once + 16 * KIB as u64).contains(&counts.uploaded_bytes), "{counts:?}");
        Ok(())
    });
}

#[test]
fn another_name_for_the_same_gpu_costs_nothing() {
    Setup::new().strict().run(|gpu| {
        let mut net = Net::on("cuda:0", 1)?;
        for name in ["cuda:0", "@cupy:0", "gpu:0"] {
            assert_eq!(moving(gpu, &mut net, name)?, Counts::default(), "{name}");
            assert_eq!(net.devices()?, [name.parse()?]);
        }
        Ok(())
    });
}

#[test]
fn moving_a_lazy_tree_costs_nothing() {
    Setup::new().strict().run(|gpu| {
        let mut lazy = Net::lazy_on("cuda:0")?.copy_to("cpu")?;
        assert_eq!(moving(gpu, &mut lazy, "cuda:0")?, Counts::default());
        Ok(())
    });
}

#[test]
fn pinned_tensors_skip_the_ring() {
    Setup::new().strict().alone().run(|gpu| {
        let mut net = Net::on("pinned", 1)?;
        let own = gpu.counter("live_pinned_bytes");
        assert_eq!(moving(gpu, &mut net, "cuda:0")?.pageable_bytes, 0);
        device("pinned").release_memory()?;
        assert_eq!(gpu.counter("live_pinned_bytes"), 0);
        assert_eq!(moving(gpu, &mut net, "pinned")?.pageable_bytes, 0);
        assert_eq!(gpu.counter("pinned_bytes_peak"), own);
        Ok(())
    });
}

#[test]
fn the_first_write_to_a_clone_copies_one_tensor_and_not_its_slab() {
    Setup::new().strict().run(|gpu| {
        let [stream] = streams()?;
        let slab = vec![bytes(1, KIB); 100].copy_to("cuda:0")?;
        let (mut clones, cloning) = gpu.counting(|| slab.clone());
        assert_eq!(cloning, Counts::default());

        let before = gpu.counter("live_device_bytes");
        let (guard, counts) = gpu.counting(|| clones[50].cuda_mut(&stream).map(drop));
        assert_eq!((counts.allocs, counts.copies(), counts.device_copies), (1, 1, 1));
        assert_eq!(gpu.counter("live_device_bytes") - before, KIB as u64);
        Ok(guard?)
    });
}
