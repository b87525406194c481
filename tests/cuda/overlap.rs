//! The library waits for no kernel that it need not, and leaves the GPU's memory fit for others.

use std::ops::ControlFlow;
use std::sync::mpsc;

use cudarc::driver::{CudaContext, result, sys};
use paramtree::{AnyTensor, DType, DeviceResident, ErrorKind, Prefetch, Save, StateDict};

use crate::gpu::{self, Outcome, Setup};
use crate::model::{MIB, bytes, device, noise};
use crate::work::{LEN, fill, keep_busy, on_gpu, spin, streams};

#[test]
fn a_background_save_waits_only_for_what_was_queued_before_it() {
    Setup::new().kernels().run(|_| {
        let ([stream], folder) = (streams()?, tempfile::tempdir()?);
        let mut model = vec![bytes(1, 40 * MIB).copy_to("cuda:0")?];
        fill(&stream, &mut model[0].cuda_mut(&stream)?, 2)?;
        let (go, wait) = mpsc::channel::<()>();
        let save = Save::new(&folder).sync(false).progress(move |_| {
            let _ = wait.recv();
            ControlFlow::Continue(())
        });
        let saving = model.save_in_background(save)?;
        let next_step = keep_busy(&stream)?;
        drop(go);
        saving.wait()?;
        assert!(!next_step.is_complete());
        assert!(StateDict::read(&folder)?["0"].to_bytes()? == vec![2; 40 * MIB]);
        Ok(stream.synchronize()?)
    });
}

#[test]
fn a_save_has_several_downloads_under_way_before_it_writes_the_first() {
    Setup::new().strict().alone().run(|gpu| {
        paramtree::Tuning::new().threads(4).apply();
        let (model, folder) = (vec![bytes(1, 40 * MIB).copy_to("cuda:0")?], tempfile::tempdir()?);
        let stop = |at: paramtree::Progress| match at.done() {
            0 => ControlFlow::Continue(()),
            _ => ControlFlow::Break(()),
        };
        let (saved, counts) = gpu.counting(|| model.save(Save::new(&folder).progress(stop)));
        assert_eq!((saved.unwrap_err().kind(), counts.downloads), (ErrorKind::Cancelled, 4));
        Ok(())
    });
}

#[test]
fn a_move_waits_neither_for_readers_nor_for_the_frees_of_other_tensors() {
    Setup::new().kernels().run(|_| {
        let ([stream], mut moved, dropped) = (streams()?, on_gpu(1)?, on_gpu(2)?);
        // The ring is pinned by now.
        moved.to_bytes()?;
        drop((moved.cuda(&stream)?, dropped.cuda(&stream)?));
        let unrelated = keep_busy(&stream)?;
        drop(dropped);
        assert_eq!(moved.to_cpu()?.to_bytes()?, [1; LEN]);
        assert_eq!(on_gpu(3)?.to_bytes()?, [3; LEN]);
        assert!(!unrelated.is_complete());
        Ok(stream.synchronize()?)
    });
}

#[test]
fn dropping_a_pinned_or_a_packed_tensor_does_not_wait() {
    Setup::new().kernels().run(|gpu| {
        let ([stream], pinned) = (streams()?, bytes(1, LEN).copy_to("pinned")?);
        let mut packed = paramtree::Param::from(on_gpu(1)?);
        packed.pack()?;
        let clock = || gpu.is_strict().then(|| gpu.counter("clock_ms"));
        let (unrelated, before) = (keep_busy(&stream)?, clock());
        drop((pinned, packed));
        assert!(!unrelated.is_complete() && clock() == before);
        Ok(stream.synchronize()?)
    });
}

#[test]
fn a_move_leaves_the_pool_of_cudarc_alone() {
    Setup::new().alone().run(|_| {
        let stream = CudaContext::new(0)?.default_stream();
        let (attribute, mut all) =
            (sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX);
        // SAFETY: the device and its pool exist, and the attribute is a `u64`.
        unsafe {
            let pool = result::device::get_mem_pool(stream.context().cu_device())?;
            result::mem_pool::set_attribute(pool, attribute, (&raw mut all).cast())?;
        }
        on_gpu(1)?.to_cpu()?;
        let free = || Outcome::Ok(stream.context().mem_get_info()?.0);
        let before = free()?;
        // SAFETY: it is never read.
        drop(unsafe { stream.alloc::<u8>(512 * MIB) }?);
        stream.synchronize()?;
        on_gpu(1)?.to_cpu()?;
        assert!(free()? + 500 * MIB <= before);
        Ok(())
    });
}

#[test]
fn streamed_layers_get_the_memory_of_earlier_ones() {
    Setup::new().strict().alone().run(|gpu| {
        let [stream] = streams()?;
        for layer in Prefetch::new("cuda:0")?.window(2).values(vec![bytes(1, 2 * MIB); 20])? {
            fill(&stream, &mut layer?.cuda_mut(&stream)?, 2)?;
            stream.synchronize()?;
            on_gpu(1)?.to_cpu()?;
        }
        assert!(gpu.counter("pool_growths") <= 4, "{}", gpu.counter("pool_growths"));
        Ok(())
    });
}

#[test]
fn prefetched_values_arrive_whole_while_the_last_is_computed_on() {
    gpu::test(|_| {
        let ([stream], mut copies) = (streams()?, Vec::new());
        for layer in Prefetch::new("cuda:0")?.values((0..6).map(|seed| bytes(seed, 5 * MIB)))? {
            spin(&stream, 20)?;
            copies.push(stream.clone_dtod(&layer?.cuda(&stream)?)?);
        }
        for (seed, copy) in copies.iter().enumerate() {
            assert!(stream.clone_dtoh(copy)? == noise(seed, 5 * MIB), "layer {seed}");
        }
        Ok(())
    });
}

#[test]
fn a_dropped_model_goes_back_but_for_a_little() {
    Setup::new().alone().run(|_| {
        let context = CudaContext::new(0)?;
        let _ambient = device("cuda:0").make_ambient();
        on_gpu(1)?;
        let before = context.mem_get_info()?.0;
        drop(AnyTensor::zeros(DType::U8, &[400 * MIB])?);
        context.synchronize()?;
        assert!(context.mem_get_info()?.0 + 300 * MIB >= before);
        device("cuda:0").release_memory()?;
        assert!(context.mem_get_info()?.0 >= before);
        Ok(())
    });
}

#[test]
fn a_tensor_larger_than_the_gpu_is_refused_and_the_gpu_still_works() {
    gpu::test(|_| {
        let total = device("cuda:0").info()?.total_bytes().ok_or("no size")? as usize;
        let _ambient = device("cuda:0").make_ambient();
        let error = AnyTensor::zeros(DType::U8, &[total + MIB]).unwrap_err();
        assert!(error.kind() == ErrorKind::OutOfMemory && error.to_string().contains("cuda:0"));
        assert_eq!(device("cuda:0").allocated_bytes(), 0);
        assert_eq!(on_gpu(1)?.to_bytes()?, [1; LEN]);
        Ok(())
    });
}

#[test]
fn a_full_gpu_waits_for_the_room_of_a_dropped_tensor() {
    Setup::new().env("STRICT_CUDA_BYTES", (3 * MIB).to_string()).run(|_| {
        let ([stream], mut first) = (streams()?, bytes(1, 2 * MIB).copy_to("cuda:0")?);
        fill(&stream, &mut first.cuda_mut(&stream)?, 2)?;
        drop(first);
        assert!(bytes(3, 2 * MIB).copy_to("cuda:0")?.to_bytes()? == noise(3, 2 * MIB));
        Ok(())
    });
}

#[test]
fn copies_begin_before_a_large_batch_is_all_allocated_and_are_still_undone() {
    Setup::new().strict().alone().run(|gpu| {
        paramtree::Tuning::new().threads(1).apply();
        let mut model = vec![bytes(1, 4 * MIB); 8];
        let attempt = || gpu.counting(|| model.to_device("cuda:0").map(drop));
        let ((moved, counts), _) = gpu.failing(gpu::Fault::Alloc, 8, attempt);
        assert_eq!((moved.unwrap_err().kind(), counts.uploads), (ErrorKind::OutOfMemory, 7));
        assert_eq!((model.devices()?, gpu.counter("live_device_bytes")), (vec![device("cpu")], 0));
        Ok(())
    });
}
