//! `cuda(&stream)` and `cuda_mut(&stream)` order the user's work with the library's, and with itself.

use std::sync::Arc;
use std::{mem, thread};

use cudarc::driver::{CudaContext, CudaStream, DevicePtr, DeviceSlice};
use paramtree::ndarray::{Ix1, Ix2};
use paramtree::{AnyTensor, DType, DeviceResident, ErrorKind, Tensor};

use crate::gpu::{self, Outcome, Setup};
use crate::model::{bytes, device, noise};
use crate::work::{LEN, address, fill, on_gpu, separate_context, streams};

/// Runs `check` on each pair of a created, a default and a per-thread stream. Each comes from a
/// context object of its own, so cudarc orders nothing.
fn for_each_pair(check: impl Fn(&Arc<CudaStream>, &Arc<CudaStream>) -> Outcome) {
    let of_each_kind = || -> Outcome<_> {
        let context = || CudaContext::new(0);
        Ok([context()?.new_stream()?, context()?.default_stream(), context()?.per_thread_stream()])
    };
    for setup in [Setup::new(), Setup::new().no_pools()] {
        setup.run(|_| {
            let (firsts, seconds) = (of_each_kind()?, of_each_kind()?);
            firsts
                .iter()
                .try_for_each(|first| seconds.iter().try_for_each(|second| check(first, second)))
        });
    }
}

#[test]
fn a_read_waits_for_a_write_on_another_stream() {
    for_each_pair(|writer, reader| {
        let mut tensor = on_gpu(1)?;
        fill(writer, &mut tensor.cuda_mut(writer)?, 2)?;
        assert_eq!(reader.clone_dtoh(&tensor.cuda(reader)?)?, [2; LEN]);
        Ok(())
    });
}

#[test]
fn a_write_waits_for_every_reader() {
    for_each_pair(|reader, writer| {
        let ([other], mut tensor) = (streams()?, on_gpu(1)?);
        let first = reader.clone_dtod(&tensor.cuda(reader)?)?;
        let second = other.clone_dtod(&tensor.cuda(&other)?)?;
        fill(writer, &mut tensor.cuda_mut(writer)?, 2)?;
        assert_eq!(tensor.to_bytes()?, [2; LEN]);
        assert_eq!([reader.clone_dtoh(&first)?, other.clone_dtoh(&second)?], [[1; LEN]; 2]);
        Ok(())
    });
}

#[test]
fn a_move_waits_for_writes_in_their_order() {
    for_each_pair(|first, second| {
        let mut tensor = on_gpu(1)?;
        fill(first, &mut tensor.cuda_mut(first)?, 2)?;
        fill(second, &mut tensor.cuda_mut(second)?, 3)?;
        assert_eq!(tensor.to_cpu()?.to_bytes()?, [3; LEN]);
        Ok(())
    });
}

#[test]
fn a_free_waits_for_every_reader() {
    for_each_pair(|first, second| {
        let tensor = on_gpu(1)?;
        let copies =
            [first.clone_dtod(&tensor.cuda(first)?)?, second.clone_dtod(&tensor.cuda(second)?)?];
        drop(tensor);
        // This may get the same memory.
        let _next = on_gpu(9)?;
        assert_eq!([first.clone_dtoh(&copies[0])?, second.clone_dtoh(&copies[1])?], [[1; LEN]; 2]);
        Ok(())
    });
}

#[test]
fn a_forgotten_guard_still_counts() {
    for_each_pair(|writer, reader| {
        let mut tensor = on_gpu(1)?;
        let mut writing = tensor.cuda_mut(writer)?;
        fill(writer, &mut writing, 2)?;
        mem::forget(writing);
        let reading = tensor.cuda(reader)?;
        let copy = reader.clone_dtod(&reading)?;
        mem::forget(reading);
        drop(tensor);
        assert_eq!(reader.clone_dtoh(&copy)?, [2; LEN]);
        Ok(())
    });
}

#[test]
fn using_a_guard_on_another_stream_synchronises() {
    for_each_pair(|named, used| {
        let ([earlier], mut tensor) = (streams()?, on_gpu(1)?);
        fill(&earlier, &mut tensor.cuda_mut(&earlier)?, 2)?;
        assert_eq!(used.clone_dtoh(&tensor.cuda(named)?)?, [2; LEN]);

        let mut guard = tensor.cuda_mut(named)?;
        fill(named, &mut guard, 3)?;
        fill(used, &mut guard, 4)?;
        drop(guard);
        assert_eq!(tensor.to_bytes()?, [4; LEN]);
        Ok(())
    });
}

#[test]
fn per_thread_streams_of_different_threads_are_ordered() {
    gpu::test(|_| {
        let (stream, mut tensor) = (CudaContext::new(0)?.per_thread_stream(), on_gpu(1)?);
        for value in [2, 3] {
            let write = || fill(&stream, &mut tensor.cuda_mut(&stream).unwrap(), value).unwrap();
            thread::scope(|scope| drop(scope.spawn(write)));
        }
        assert_eq!(stream.clone_dtoh(&tensor.cuda(&stream)?)?, [3; LEN]);
        Ok(())
    });
}

#[test]
fn a_stream_may_be_dropped_while_its_work_is_queued() {
    gpu::test(|_| {
        let mut tensor = on_gpu(1)?;
        {
            let [stream] = streams()?;
            fill(&stream, &mut tensor.cuda_mut(&stream)?, 2)?;
        }
        assert_eq!(tensor.to_bytes()?, [2; LEN]);
        Ok(())
    });
}

#[test]
fn a_stream_of_a_context_of_its_own_works() {
    gpu::test(|_| {
        let (stream, mut tensor) = (separate_context()?.new_stream()?, on_gpu(1)?);
        fill(&stream, &mut tensor.cuda_mut(&stream)?, 2)?;
        drop(stream);
        assert_eq!(tensor.to_bytes()?, [2; LEN]);
        Ok(())
    });
}

#[test]
fn a_tensor_does_not_hoard_short_lived_streams() {
    Setup::new().strict().run(|gpu| {
        let ([writer], mut tensor) = (streams()?, on_gpu(1)?);
        fill(&writer, &mut tensor.cuda_mut(&writer)?, 2)?;
        let (mut copies, before) =
            (writer.alloc_zeros::<u8>(100 * LEN)?, gpu.counter("live_streams"));
        for n in 0..100 {
            let reader = writer.context().new_stream()?;
            reader.memcpy_dtod(
                &tensor.cuda(&reader)?,
                &mut copies.slice_mut(n * LEN..(n + 1) * LEN),
            )?;
        }
        assert!(gpu.counter("live_streams") - before <= 16);
        drop(tensor);
        assert!(writer.clone_dtoh(&copies)? == [2; 100 * LEN]);
        Ok(())
    });
}

#[test]
fn guards_on_one_stream_never_call_the_driver() {
    Setup::new().strict().run(|gpu| {
        let ([stream], mut tensor) = (streams()?, on_gpu(1)?);
        let (taken, counts) = gpu.counting(|| {
            (0..100).try_for_each(|_| {
                tensor.cuda_mut(&stream).map(drop).and(tensor.cuda(&stream).map(drop))
            })
        });
        assert_eq!(counts.calls, 0);
        Ok(taken?)
    });
}

#[test]
fn neighbours_in_a_slab_are_used_and_dropped_apart() {
    gpu::test(|_| {
        let [one, two] = streams()?;
        let [mut a, mut b, c] = [bytes(1, LEN), bytes(2, LEN), bytes(3, LEN)].copy_to("cuda:0")?;
        assert_eq!(address::<u8>(&b, &one)? - address::<u8>(&a, &one)?, 1024);
        assert_eq!(address::<u8>(&a, &one)? % 256, 0);
        fill(&one, &mut a.cuda_mut(&one)?, 7)?;
        fill(&two, &mut b.cuda_mut(&two)?, 8)?;
        drop(a);
        assert_eq!([b.to_bytes()?, c.to_bytes()?], [vec![8; LEN], noise(3, LEN)]);
        Ok(())
    });
}

#[test]
fn slices_of_guards_count_in_elements() {
    gpu::test(|_| {
        let [stream] = streams()?;
        let mut tensor = Tensor::<i32, Ix2>::zeros((2, 4))?.copy_to("cuda:0")?;
        let mut whole = tensor.cuda_mut(&stream)?;
        stream.memcpy_htod(&[1, 2, 3], &mut whole.slice_mut(2..)?.slice_mut(1..=3)?)?;
        assert_eq!(stream.clone_dtoh(&whole.slice(..5)?)?, [0, 0, 0, 1, 2]);
        drop(whole);

        let whole = tensor.cuda(&stream)?;
        assert_eq!(stream.clone_dtoh(&whole.slice(4..)?.slice(..2)?)?, [2, 3]);
        assert_eq!((whole.len(), whole.slice(8..)?.len()), (8, 0));
        for outside in [whole.slice(..9), whole.slice(9..), whole.slice(..=usize::MAX)] {
            assert_eq!(outside.unwrap_err().kind(), ErrorKind::InvalidInput);
        }
        assert_eq!(tensor.to_array()?, paramtree::ndarray::array![[0, 0, 0, 1], [2, 3, 0, 0]]);
        Ok(())
    });
}

#[test]
fn a_guard_is_refused_where_it_would_be_wrong() {
    gpu::test(|_| {
        let [stream] = streams()?;
        let on_host = bytes(1, LEN).cuda(&stream).unwrap_err();
        assert!(
            on_host.kind() == ErrorKind::WrongDevice && on_host.to_string().contains("to_device")
        );
        let lazy = AnyTensor::lazy(DType::U8, &[LEN]).copy_to("cuda:0")?;
        assert_eq!(lazy.cuda::<u8>(&stream).unwrap_err().kind(), ErrorKind::Unfilled);
        let untyped = AnyTensor::from(on_gpu(1)?);
        assert_eq!(untyped.cuda::<f32>(&stream).unwrap_err().kind(), ErrorKind::Mismatch);
        assert!(bytes(1, 0).copy_to("cuda:0")?.cuda(&stream)?.is_empty());
        Ok(())
    });
}

#[test]
fn a_stream_of_another_gpu_is_refused() {
    Setup::new().gpus(2).run(|_| {
        let error = on_gpu(1)?.cuda_mut(&CudaContext::new(1)?.default_stream()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::WrongDevice);
        assert!(error.to_string().contains("cuda:0") && error.to_string().contains("cuda:1"));
        Ok(())
    });
}

#[test]
fn a_write_to_a_clone_copies_first_and_keeps_queued_work() {
    gpu::test(|_| {
        let ([one, two], mut original) = (streams()?, on_gpu(1)?);
        let home = address::<u8>(&original, &one)?;
        fill(&one, &mut original.cuda_mut(&one)?, 2)?;
        let mut clone = original.clone();
        assert_eq!(address::<u8>(&clone, &two)?, home);

        fill(&two, &mut clone.cuda_mut(&two)?.slice_mut(1..)?, 3)?;
        assert_eq!(clone.to_bytes()?[..2], [2, 3]);
        assert_eq!(original.to_bytes()?, [2; LEN]);
        original.cuda_mut(&one)?;
        assert_eq!(address::<u8>(&original, &one)?, home);
        Ok(())
    });
}

#[test]
fn a_bool_that_a_kernel_wrote_is_still_a_bool() {
    gpu::test(|_| {
        let ([stream], mut flags) = (streams()?, Tensor::<bool, Ix1>::zeros(3)?.copy_to("cuda:0")?);
        let guard = flags.cuda_mut(&stream)?;
        let address = guard.device_ptr(&stream).0;
        // SAFETY: the three bytes are lent for writing on this stream, whose context is current.
        unsafe { cudarc::driver::result::memset_d8_async(address, 7, 3, stream.cu_stream()) }?;
        drop(guard);
        assert_eq!(flags.to_array()?.mapv(u8::from).to_vec(), [1; 3]);
        assert_eq!(flags.to_cpu()?.view()?.mapv(u8::from).to_vec(), [1; 3]);
        Ok(())
    });
}

#[test]
fn a_slice_becomes_a_tensor_in_place_with_its_work_queued() {
    for_each_pair(|owner, reader| {
        let before = device("cuda:0").allocated_bytes();
        let mut slice = owner.alloc_zeros::<u8>(LEN)?;
        fill(owner, &mut slice, 2)?;
        let home = slice.device_ptr(owner).0;
        let tensor = Tensor::try_from(slice)?;
        assert_eq!((tensor.device(), address::<u8>(&tensor, reader)?), (device("cuda:0"), home));
        assert_eq!(device("cuda:0").allocated_bytes() - before, LEN as u64);
        assert_eq!(reader.clone_dtoh(&tensor.cuda(reader)?)?, [2; LEN]);
        Ok(())
    });
}

#[test]
fn an_adopted_slice_keeps_the_order_that_cudarc_tracked() {
    gpu::test(|_| {
        let [owner, writer] = streams()?;
        let mut slice = owner.alloc_zeros::<u8>(LEN)?;
        fill(&writer, &mut slice, 2)?;
        assert_eq!(Tensor::<u8, Ix2>::from_cuda(slice, (10, LEN / 10))?.to_bytes()?, [2; LEN]);

        let wrong = Tensor::<u8, Ix2>::from_cuda(owner.alloc_zeros(LEN)?, (3, 3));
        assert_eq!(wrong.unwrap_err().kind(), ErrorKind::Mismatch);
        Ok(())
    });
}
