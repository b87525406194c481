//! Copies from one GPU to another.

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{self, CUresult};
use paramtree::{DeviceResident, Tuning};

use crate::gpu::{Counts, Gpu, Outcome, Setup};
use crate::model::{Bits, MIB, Net, bytes, device};
use crate::moves::travel;
use crate::work::{LEN, fill, on_gpu, streams};

/// Counts a model's second trip from GPU 0 to GPU 1. The first one also tests the link.
fn second_crossing(gpu: &Gpu) -> Outcome<(Counts, u64)> {
    travel(&["cuda:0", "@cupy:1", "cuda:0", "cpu"])?;
    let mut net = Net::on("cuda:0", 1)?;
    let (moved, counts) = gpu.counting(|| net.to_device("cuda:1").map(drop));
    moved?;
    Ok((counts, Bits::of(&net)?.total()))
}

fn crosses_through_pinned_memory(gpu: &Gpu) -> Outcome {
    let (counts, bytes) = second_crossing(gpu)?;
    assert_eq!((counts.device_copies, counts.pageable_bytes), (0, 0));
    assert!(counts.downloaded_bytes >= bytes && counts.uploaded_bytes >= bytes, "{counts:?}");
    Ok(())
}

#[test]
fn a_model_crosses_between_gpus_unchanged() {
    for setup in [Setup::new(), Setup::new().no_pools()] {
        setup.gpus(2).run(|_| travel(&["cuda:1", "cuda:0", "@cupy:1", "pinned", "cuda:1", "cpu"]));
    }
}

#[test]
fn linked_gpus_copy_directly() {
    Setup::new().gpus(2).strict().run(|gpu| {
        let (counts, _) = second_crossing(gpu)?;
        assert_eq!((counts.uploads, counts.downloads), (0, 0));
        assert!((1..=8).contains(&counts.device_copies), "{counts:?}");
        Ok(())
    });
}

#[test]
fn unlinked_gpus_use_the_ring() {
    Setup::new().no_peer().run(crosses_through_pinned_memory);
}

#[test]
fn a_link_that_corrupts_data_is_not_used() {
    Setup::new().corrupt_peer().run(crosses_through_pinned_memory);
}

#[test]
fn a_dead_link_does_not_pass_on_the_pattern_that_the_opposite_test_left() {
    Setup::new().dead_peer().run(|gpu| {
        // They are small, so that their own memory does not take the pattern's place in a pool.
        for (seed, from, to) in [(1, "cuda:0", "cuda:1"), (2, "cuda:1", "cuda:0")] {
            let moved = bytes(seed, LEN).copy_to(from)?.copy_to(to)?;
            assert_eq!(Bits::of(&moved)?, Bits::of(&bytes(seed, LEN))?, "from {from}");
        }
        crosses_through_pinned_memory(gpu)
    });
}

#[test]
fn no_pool_is_opened_to_another_gpu() {
    Setup::new().gpus(2).own_stand_in().alone().run(|gpu| {
        second_crossing(gpu)?;
        assert_eq!(gpu.counter("pool_grants"), 0);
        Ok(())
    });
}

#[test]
fn a_link_that_corrupts_data_is_not_left_on_for_the_users_own_copies() {
    Setup::new().corrupt_peer().run(|_| {
        on_gpu(1)?.to_device("cuda:1")?;
        let (source, _current) = (CudaContext::new(0)?, CudaContext::new(1)?);
        // SAFETY: both contexts are alive.
        let enabled = unsafe { sys::cuCtxEnablePeerAccess(source.cu_ctx(), 0) };
        assert_eq!(enabled, CUresult::CUDA_SUCCESS, "it was on already");
        Ok(())
    });
}

#[test]
fn one_ring_buffer_is_enough_to_cross() {
    Setup::new().no_peer().run(|_| {
        Tuning::new().threads(4).chunk_bytes(MIB).ring_buffers(1).apply();
        travel(&["cuda:0", "cuda:1"])
    });
}

#[test]
fn a_crossing_waits_for_queued_work() {
    for setup in [Setup::new().gpus(2), Setup::new().no_peer()] {
        setup.run(|_| {
            let ([stream], mut tensor) = (streams()?, on_gpu(1)?);
            fill(&stream, &mut tensor.cuda_mut(&stream)?, 2)?;
            assert_eq!(tensor.to_device("cuda:1")?.to_bytes()?, [2; LEN]);
            Ok(())
        });
    }
}

#[test]
fn a_tree_on_many_devices_comes_together() {
    Setup::new().gpus(2).run(|_| {
        let homes = ["cuda:0", "cpu", "cuda:1", "pinned"].repeat(3);
        let original: Vec<_> = (0..homes.len()).map(|seed| bytes(seed, 700)).collect();
        for target in ["cuda:1", "cpu", "pinned"] {
            let scattered = original.iter().zip(&homes).map(|(tensor, &home)| tensor.copy_to(home));
            let gathered = scattered.collect::<Result<Vec<_>, _>>()?.copy_to(target)?;
            assert_eq!(gathered.devices()?, [device(target)]);
            assert_eq!(Bits::of(&gathered)?, Bits::of(&original)?);
        }
        Ok(())
    });
}

#[test]
fn a_full_gpu_can_give_its_tensors_away() {
    Setup::new().gpus(2).env("STRICT_CUDA_BYTES", (8 * MIB).to_string()).run(|_| {
        let mut tensor = bytes(1, 8 * MIB).copy_to("cuda:0")?;
        assert_eq!(Bits::of(tensor.to_device("cuda:1")?)?, Bits::of(&bytes(1, 8 * MIB))?);
        Ok(())
    });
}
