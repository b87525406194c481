//! Memory goes back when it should, and the thread's context is left alone.

use std::thread;

use cudarc::driver::{CudaContext, result};
use paramtree::{DeviceResident, ErrorKind, Prefetch, Tensor, list_devices};

use crate::gpu::{self, Outcome, Setup};
use crate::model::{MIB, Net, bytes, device};
use crate::work::{LEN, fill, on_gpu, streams};

#[test]
fn tensors_can_be_dropped_on_a_thread_with_no_context() {
    for setup in [Setup::new(), Setup::new().no_pools()] {
        setup.run(|_| {
            let stream = CudaContext::new(0)?.default_stream();
            let (mut ours, pinned) = (on_gpu(1)?, bytes(1, LEN).copy_to("pinned")?);
            fill(&stream, &mut ours.cuda_mut(&stream)?, 2)?;
            let adopted = Tensor::try_from(stream.alloc_zeros::<u8>(LEN)?)?;
            drop(stream);
            let dropper = thread::spawn(|| {
                drop((ours, pinned, adopted));
                result::ctx::get_current().unwrap().is_none()
            });
            assert!(dropper.join().unwrap(), "the thread was left with a context");
            assert_eq!(device("cuda:0").allocated_bytes() + device("pinned").allocated_bytes(), 0);
            Ok(())
        });
    }
}

/// Does a bit of everything on GPU 0, and checks the thread's context after each step.
fn the_context_stays(prepare: impl FnOnce() -> Outcome) -> Outcome {
    let [one, two] = streams()?;
    let slice = one.alloc_zeros::<u8>(LEN)?;
    prepare()?;
    let found = result::ctx::get_current()?;
    let check = |step: &str| assert_eq!(result::ctx::get_current().unwrap(), found, "after {step}");

    let mut net = Net::on("cuda:0", 1)?;
    check("an upload");
    net.mask = Tensor::try_from(slice)?;
    check("an adoption");
    net.mask.cuda_mut(&two)?;
    net.mask.clone().cuda_mut(&one)?;
    check("guards");
    drop((one, two));
    net.to_device("pinned")?;
    check("a download that let go of the last handles on two streams");
    drop(net);
    list_devices()?;
    check("a drop and a listing");
    Ok(())
}

#[test]
fn no_current_context_stays_none() {
    // SAFETY: a null context unbinds the thread.
    let unbind = || Ok(unsafe { result::ctx::set_current(std::ptr::null_mut()) }?);
    gpu::test(|_| the_context_stays(unbind));
}

#[test]
fn another_gpus_context_stays_current() {
    Setup::new().gpus(2).run(|_| {
        let other = CudaContext::new(1)?;
        the_context_stays(|| Ok(other.bind_to_thread()?))
    });
}

#[test]
fn a_context_that_the_user_has_dropped_is_not_touched() {
    // cudarc leaves it current. Alone, so that nothing else keeps it alive.
    Setup::new().gpus(2).alone().run(|_| the_context_stays(|| Ok(CudaContext::new(1).map(drop)?)));
}

#[test]
fn memory_is_free_for_others_once_a_tree_has_left() {
    Setup::new().gpus(2).strict().alone().run(|_| {
        let contexts = [CudaContext::new(0)?, CudaContext::new(1)?];
        let taken = || {
            contexts.each_ref().map(|gpu| gpu.mem_get_info().map(|(free, all)| all - free).unwrap())
        };
        // More than a pool keeps.
        const LEN: usize = 257 * MIB;
        let mut tensor = paramtree::Tensor::<u8, _>::zeros(LEN)?.copy_to("cuda:0")?;
        assert_eq!(taken(), [LEN, 0]);
        tensor.to_device("cuda:1")?;
        assert!(taken()[0] <= 256 * MIB && taken()[1] >= LEN);
        tensor.to_cpu()?;
        assert!(taken()[1] <= 256 * MIB);
        ["cuda:0", "cuda:1"].iter().try_for_each(|gpu| device(gpu).release_memory())?;
        assert_eq!(taken(), [0, 0]);

        drop(Net::on("cuda:0", 1)?);
        let info = device("cuda:0").info()?;
        assert_eq!(info.free_bytes(), info.total_bytes());
        Ok(())
    });
}

#[test]
fn a_model_that_does_not_fit_stays_and_takes_nothing() {
    let small = Setup::new().env("STRICT_CUDA_BYTES", (10 * MIB).to_string());
    for setup in [small.clone(), small.no_pools()] {
        setup.run(|_| {
            let mut net = Net::new(1)?;
            let error = net.to_device("@cupy:0").map(drop).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::OutOfMemory);
            assert!(error.to_string().contains("@cupy:0 has no room for 10.0 MiB"), "{error}");
            assert_eq!(net.devices()?, [device("cpu")]);
            assert_eq!(CudaContext::new(0)?.mem_get_info()?.0, 10 * MIB);
            Ok(())
        });
    }
}

#[test]
fn a_large_tensor_is_freed_alone_and_a_slab_with_its_last_tensor() {
    Setup::new().strict().run(|gpu| {
        let before = gpu.counter("live_device_bytes");
        let live = || (gpu.counter("live_device_bytes") - before) as usize;
        let [a, large, b] = [bytes(1, 256), bytes(2, 2 * MIB), bytes(3, 256)].copy_to("cuda:0")?;
        assert_eq!(live(), 2 * MIB + 512);
        drop((large, a));
        assert_eq!((live(), device("@cupy:0").allocated_bytes()), (512, 512));
        drop(b);
        assert_eq!(live(), 0);
        Ok(())
    });
}

#[test]
fn repeated_moves_pile_up_no_events_streams_or_pinned_memory() {
    Setup::new().strict().alone().run(|gpu| {
        paramtree::Tuning::new().ring_buffers(1).apply();
        let ([stream], mut tensor) = (streams()?, bytes(1, LEN));
        let mut round = || -> Outcome<_> {
            fill(&stream, &mut tensor.to_device("cuda:0")?.cuda_mut(&stream)?, 2)?;
            tensor.to_device("pinned")?.to_device("cuda:0")?.to_cpu()?;
            device("cuda:0").release_memory()?;
            Ok(["live_events", "live_streams", "live_pinned_bytes", "pending_ops"]
                .map(|name| gpu.counter(name)))
        };
        let first = round()?;
        (0..20).try_for_each(|_| round().map(|later| assert_eq!(later, first)))
    });
}

#[test]
fn an_upload_does_not_wait_for_work_on_a_dropped_tensor() {
    Setup::new().strict().run(|_| {
        let ([stream], mut layer) = (streams()?, on_gpu(1)?);
        fill(&stream, &mut layer.cuda_mut(&stream)?, 2)?;
        let computed = stream.record_event(None)?;
        drop(layer);
        let _next = on_gpu(3)?;
        assert!(!computed.is_complete());
        Ok(())
    });
}

#[test]
fn a_dropped_value_keeps_its_place_in_the_window_until_its_work_is_done() {
    Setup::new().strict().run(|_| {
        let [stream] = streams()?;
        let mut fetched = Prefetch::new("cuda:0")?.window(1).values(vec![bytes(1, LEN); 2])?;
        fill(&stream, &mut fetched.next().unwrap()?.cuda_mut(&stream)?, 2)?;
        let computed = stream.record_event(None)?;
        let _next = fetched.next().unwrap()?;
        assert!(computed.is_complete());
        Ok(())
    });
}
