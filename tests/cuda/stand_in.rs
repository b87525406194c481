//! The other tests prove something only if the driver catches mistakes. Here each one that cudarc's
//! safe API allows is made on purpose, next to its correct twin.

use std::panic::catch_unwind;
use std::sync::Arc;
use std::thread;

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, PinnedHostSlice, result};

use crate::gpu::{Fault, Gpu, Outcome, Setup};
use crate::work::{spin, streams};

const LEN: usize = 4096;

/// The driver must object to `program(false)`, and not to `program(true)`.
fn only_the_careless_run_is_reported(setup: Setup, program: impl Fn(bool) -> Outcome) {
    // Alone, so that the intended reports do not end up in the output.
    setup.strict().alone().run(|gpu| {
        assert!(!gpu.violates(|| program(true))?, "a correct program was reported");
        assert!(gpu.violates(|| program(false))?, "the mistake went unseen");
        Ok(())
    });
}

fn pinned(context: &Arc<CudaContext>, value: u8) -> Outcome<PinnedHostSlice<u8>> {
    // SAFETY: it is filled before it is read.
    let mut buffer = unsafe { context.alloc_pinned_with_flags(LEN, 0)? };
    buffer.as_mut_slice()?.fill(value);
    Ok(buffer)
}

fn uninit(stream: &Arc<CudaStream>, len: usize) -> Outcome<CudaSlice<u8>> {
    // SAFETY: any byte is a valid `u8`, and a stand-in's fresh memory holds bytes.
    Ok(unsafe { stream.alloc(len)? })
}

#[test]
fn streams_of_two_context_objects_race() {
    only_the_careless_run_is_reported(Setup::new(), |careful| {
        let (ours, theirs) = (CudaContext::new(0)?, CudaContext::new(0)?);
        let (writer, reader) = (ours.default_stream(), theirs.new_stream()?);
        let data = writer.clone_htod(&[1_u8; LEN])?;
        if careful {
            reader.join(&writer)?;
        }
        assert_eq!(reader.clone_dtoh(&data)? == [1; LEN], careful);
        Ok(())
    });
}

#[test]
fn refilling_a_pinned_source_in_flight_is_reported() {
    only_the_careless_run_is_reported(Setup::new(), |careful| {
        let stream = CudaContext::new(0)?.default_stream();
        let mut source = pinned(stream.context(), 1)?;
        let data = stream.clone_htod(&source)?;
        if careful {
            stream.synchronize()?;
        }
        source.as_mut_slice()?[LEN - 1] = 2;
        assert_eq!(stream.clone_dtoh(&data)? == [1; LEN], careful);
        Ok(())
    });
}

#[test]
fn dropping_a_pinned_source_in_flight_is_reported() {
    only_the_careless_run_is_reported(Setup::new(), |careful| {
        let stream = CudaContext::new(0)?.default_stream();
        let source = pinned(stream.context(), 1)?;
        let _data = stream.clone_htod(&source)?;
        if careful {
            stream.synchronize()?;
        }
        drop(source);
        Ok(())
    });
}

#[test]
fn a_pinned_destination_holds_garbage_until_the_wait() {
    Setup::new().strict().run(|_| {
        let stream = CudaContext::new(0)?.default_stream();
        let mut destination = pinned(stream.context(), 1)?;
        let data = stream.clone_htod(&[1_u8; LEN])?;
        stream.memcpy_dtoh(&data, &mut destination)?;
        assert!(!destination.as_slice()?.contains(&1));
        stream.synchronize()?;
        assert_eq!(destination.as_slice()?, [1; LEN]);
        Ok(())
    });
}

#[test]
fn a_slice_dropped_on_a_thread_with_no_context_leaks() {
    // Alone, so that the context really ends.
    Setup::new().strict().alone().run(|gpu| {
        let context = CudaContext::new(0)?;
        let data = context.default_stream().alloc_zeros::<u8>(LEN)?;
        assert!(gpu.violates(|| {
            thread::spawn(|| drop(data)).join().unwrap();
            Ok(())
        })?);
        assert_eq!(gpu.counter("live_device_bytes"), LEN as u64);
        assert!(gpu.violates(|| {
            drop(context);
            Ok(())
        })?);
        Ok(())
    });
}

#[test]
fn a_slice_dropped_with_another_gpu_current_is_reported() {
    only_the_careless_run_is_reported(Setup::new().gpus(2), |careful| {
        let (first, second) = (CudaContext::new(0)?, CudaContext::new(1)?);
        let data = first.default_stream().alloc_zeros::<u8>(LEN)?;
        first.synchronize()?;
        if !careful {
            second.bind_to_thread()?;
        }
        drop(data);
        Ok(())
    });
}

#[test]
fn freeing_what_two_streams_read_is_reported() {
    only_the_careless_run_is_reported(Setup::new(), |careful| {
        let context = CudaContext::new(0)?;
        let (owner, first, last) =
            (context.new_stream()?, context.new_stream()?, context.new_stream()?);
        let data = owner.alloc_zeros::<u8>(LEN)?;
        let _copies = (first.clone_dtod(&data)?, last.clone_dtod(&data)?);
        if careful {
            owner.join(&first)?;
        }
        drop(data);
        Ok(())
    });
}

#[test]
fn freeing_the_source_of_a_copy_between_gpus_is_reported() {
    only_the_careless_run_is_reported(Setup::new().gpus(2), |careful| {
        let (near, far) = (CudaContext::new(0)?.new_stream()?, CudaContext::new(1)?.new_stream()?);
        let source = near.alloc_zeros::<u8>(LEN)?;
        let mut destination = uninit(&far, LEN)?;
        far.memcpy_dtod(&source, &mut destination)?;
        if careful {
            far.synchronize()?;
        }
        drop(source);
        Ok(())
    });
}

#[test]
fn copying_into_a_longer_slice_is_reported() {
    only_the_careless_run_is_reported(Setup::new(), |careful| {
        let stream = CudaContext::new(0)?.default_stream();
        let data = stream.alloc_zeros::<u8>(LEN)?;
        let mut out = vec![0; if careful { LEN } else { LEN + 1 }];
        assert_eq!(stream.memcpy_dtoh(&data, &mut out).is_ok(), careful);
        Ok(())
    });
}

#[test]
fn use_after_free_is_reported() {
    only_the_careless_run_is_reported(Setup::new(), |careful| {
        let stream = CudaContext::new(0)?.default_stream();
        let data = uninit(&stream, LEN)?;
        let address = data.device_ptr(&stream).0;
        let _kept = careful.then_some(data);
        // SAFETY: a stand-in checks the address before it uses it.
        let filled = unsafe { result::memset_d8_async(address, 0, LEN, stream.cu_stream()) };
        assert_eq!(filled.is_ok(), careful);
        Ok(())
    });
}

#[test]
fn the_legacy_stream_is_ordered_with_per_thread_streams_only() {
    only_the_careless_run_is_reported(Setup::new(), |careful| {
        let (ours, theirs) = (CudaContext::new(0)?, CudaContext::new(0)?);
        let reader = if careful { theirs.per_thread_stream() } else { theirs.new_stream()? };
        let data = ours.default_stream().alloc_zeros::<u8>(LEN)?;
        reader.clone_dtoh(&data)?;
        Ok(())
    });
}

#[test]
fn fresh_memory_holds_garbage() {
    Setup::new().strict().run(|_| {
        let stream = CudaContext::new(0)?.default_stream();
        assert!(!stream.clone_dtoh(&uninit(&stream, LEN)?)?.contains(&0));
        Ok(())
    });
}

#[test]
fn a_pool_keeps_freed_memory_and_its_bytes_up_to_its_threshold() {
    Setup::new().own_stand_in().alone().run(|_| {
        let stream = CudaContext::new(0)?.default_stream();
        let (free, _) = stream.context().mem_get_info()?;
        for (mut threshold, kept) in [(0, 0), (u64::MAX, LEN)] {
            let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
            // SAFETY: the device and its pool exist, and the attribute is a `u64`.
            unsafe {
                let pool = result::device::get_mem_pool(stream.context().cu_device())?;
                result::mem_pool::set_attribute(pool, attribute, (&raw mut threshold).cast())?;
            }
            drop(stream.clone_htod(&[1_u8; LEN])?);
            stream.synchronize()?;
            assert_eq!(stream.context().mem_get_info()?.0, free - kept);
            assert_eq!(stream.clone_dtoh(&uninit(&stream, LEN)?)? == [1; LEN], kept > 0);
            stream.synchronize()?;
        }
        Ok(())
    });
}

#[test]
fn each_stream_has_a_clock_and_a_thread_takes_the_time_of_what_it_waits_for() {
    Setup::new().own_stand_in().alone().run(|gpu| {
        let [short, long] = streams()?;
        [(&short, 30), (&long, 100), (&long, 100)].iter().try_for_each(|&(on, ms)| spin(on, ms))?;
        short.synchronize()?;
        assert_eq!(gpu.counter("clock_ms"), 30);
        drop(pinned(long.context(), 1)?);
        assert_eq!(gpu.counter("clock_ms"), 200, "freeing pinned memory waits for the GPU");
        Ok(())
    });
}

#[test]
fn a_query_on_another_thread_spoils_a_global_capture_only() {
    use sys::CUstreamCaptureMode::*;
    only_the_careless_run_is_reported(Setup::new().own_stand_in(), |careful| {
        let [stream] = streams()?;
        let event = stream.record_event(None)?;
        let mode = if careful {
            CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        } else {
            CU_STREAM_CAPTURE_MODE_GLOBAL
        };
        stream.begin_capture(mode)?;
        thread::scope(|scope| drop(scope.spawn(|| event.is_complete())));
        assert_eq!(crate::graphs::end_capture(&stream).is_ok(), careful);
        Ok(())
    });
}

#[test]
fn only_the_chosen_call_fails() {
    Setup::new().strict().run(|gpu| {
        let stream = CudaContext::new(0)?.default_stream();
        for fault in Fault::ALL {
            let attempt = || {
                let source = pinned(stream.context(), 1)?;
                let _data = stream.clone_htod(&source)?;
                Outcome::Ok(stream.synchronize()?)
            };
            let (passed, fired) = gpu.failing(fault, 2, || [(); 3].map(|()| attempt().is_ok()));
            assert_eq!((passed, fired), ([true, false, true], true), "{fault:?}");
        }
        Ok(())
    });
}

#[test]
fn a_bad_board_corrupts_copies_between_gpus_silently() {
    for (setup, intact) in [(Setup::new().gpus(2), true), (Setup::new().corrupt_peer(), false)] {
        setup.strict().run(|_| {
            let (near, far) =
                (CudaContext::new(0)?.new_stream()?, CudaContext::new(1)?.new_stream()?);
            let source = near.clone_htod(&[1_u8; LEN])?;
            assert_eq!(far.clone_dtoh(&far.clone_dtod(&source)?)? == [1; LEN], intact);
            Ok(())
        });
    }
}

#[test]
fn visible_devices_are_picked_by_index_or_uuid() {
    for (list, cards) in [("2,0", "20"), ("GPU-0120,2", "12"), ("1,7,0", "1"), ("2,GPU-0", "2")] {
        let setup = Setup::new().own_stand_in().env("STRICT_CUDA_DEVICES", "3");
        setup.env("CUDA_VISIBLE_DEVICES", list).run(|gpu| {
            let names = (0..gpu.count()).map(|ordinal| CudaContext::new(ordinal)?.name());
            assert_eq!(names.collect::<Result<String, _>>()?.replace("Stand-in GPU ", ""), cards);
            Ok(())
        });
    }
    Setup::new().no_devices().run(|_| {
        assert_eq!(result::init().unwrap_err().0, CUresult::CUDA_ERROR_NO_DEVICE);
        Ok(())
    });
}

fn the_harness_fails(body: fn() -> Outcome, because: &str) {
    let skipped = !cfg!(target_os = "linux") || !Gpu::open().is_strict();
    let result = catch_unwind(|| Setup::new().strict().alone().run(|_| body()));
    if !skipped {
        let message = result.unwrap_err().downcast::<String>().unwrap();
        assert!(message.contains(because), "{message}");
    }
}

#[test]
fn a_leak_fails_a_test() {
    let leak = || uninit(&CudaContext::new(0)?.default_stream(), LEN).map(std::mem::forget);
    the_harness_fails(leak, "device memory leaked");
}

#[test]
fn a_violation_fails_a_test() {
    let overrun = || {
        let stream = CudaContext::new(0)?.default_stream();
        stream.memcpy_dtoh(&uninit(&stream, 1)?, &mut [0; 2]).unwrap_err();
        Ok(())
    };
    the_harness_fails(overrun, "reported violations");
}
