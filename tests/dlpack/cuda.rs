//! GPU tensors. The stand-in runs work only when it is waited for, so a missing wait shows.

use std::ptr;
use std::sync::Arc;

use paramtree::cudarc::driver::{CudaContext, CudaStream, DevicePtr, DevicePtrMut, result};
use paramtree::dlpack::{DlPack, Stream, device_code};
use paramtree::ndarray::{Array, Ix1};
use paramtree::{AnyTensor, Device, DeviceResident, ErrorKind, Tensor};

use crate::gpu::{self, Outcome, Setup};
use crate::peer::{READ_ONLY, Taken, offer};

const LEN: usize = 64;

/// Queues a write of `byte` to each byte of `LEN` elements.
fn fill(stream: &CudaStream, address: u64, byte: u8) -> Outcome {
    crate::spin::spin(stream, 20)?;
    stream.context().bind_to_thread()?;
    // SAFETY: the callers' tensors are that long.
    Ok(unsafe { result::memset_d8_async(address, byte, 2 * LEN, stream.cu_stream()) }?)
}

fn read(stream: &CudaStream, address: u64) -> Outcome<[u16; LEN]> {
    let mut out = [0; LEN];
    stream.context().bind_to_thread()?;
    // SAFETY: as in `fill`, and the copy is waited for.
    unsafe { result::memcpy_dtoh_async(&mut out, address, stream.cu_stream()) }?;
    stream.synchronize()?;
    Ok(out)
}

/// Each way to name the consumer's stream, and that stream.
fn consumers(context: &Arc<CudaContext>) -> Outcome<[(Stream, Arc<CudaStream>); 3]> {
    let (first, second) = (context.new_stream()?, context.new_stream()?);
    // SAFETY: the stream is returned with its handle.
    let by_handle = unsafe { Stream::from_code(Stream::from(&second).code()) }?;
    Ok([(Stream::DEFAULT, context.default_stream()), ((&first).into(), first), (by_handle, second)])
}

/// A tensor with a write of ones still queued, and its address.
fn being_written(context: &Arc<CudaContext>) -> Outcome<(Tensor<u16, Ix1>, u64)> {
    let (mut tensor, ours) = (Tensor::from(Array::zeros(LEN)), context.new_stream()?);
    let address = tensor.to_device("cuda:0")?.cuda_mut(&ours)?.device_ptr_mut(&ours).0;
    fill(&ours, address, 1)?;
    Ok((tensor, address))
}

/// Imports a producer's memory with a write of twos still queued on `stream`.
fn import(
    stream: &Arc<CudaStream>,
    named: Stream,
    stride: i64,
    flags: u64,
) -> Outcome<(AnyTensor, u64)> {
    /// Frees on another stream, without a thought for who else used the memory.
    struct Owner(Arc<CudaStream>, u64);

    impl Drop for Owner {
        fn drop(&mut self) {
            self.0.context().bind_to_thread().unwrap();
            // SAFETY: this is the one free.
            unsafe { result::free_async(self.1, self.0.cu_stream()) }.unwrap();
            self.0.synchronize().unwrap();
        }
    }

    let theirs = stream.context().new_stream()?;
    let address = theirs.alloc_zeros::<u16>(LEN)?.leak();
    theirs.synchronize()?;
    if stride == 1 {
        fill(stream, address, 2)?;
    }
    let data = ptr::without_provenance(address as usize);
    let tensor =
        offer(Owner(theirs, address), data, [&[LEN as i64], &[stride]], named, |managed| {
            (managed.device, managed.flags) = ([2, 0], flags);
        })?;
    Ok((tensor, address))
}

#[test]
fn an_export_puts_the_consumers_stream_behind_our_writes() {
    gpu::test(|_| {
        let context = CudaContext::new(0)?;
        for (named, stream) in consumers(&context)? {
            let (tensor, address) = being_written(&context)?;
            let taken = Taken::new(DlPack::read_only(&tensor, named)?);
            assert_eq!(
                (taken.header().data.addr() as u64, taken.header().device),
                (address, [2, 0])
            );
            assert_eq!(read(&stream, address)?, [0x101; LEN]);
        }
        assert_eq!(device_code("@cupy:0".parse()?)?, (2, 0));
        Ok(())
    });
}

#[test]
fn an_export_does_not_block() {
    Setup::new().strict().run(|gpu| {
        let context = CudaContext::new(0)?;
        for (named, _stream) in consumers(&context)? {
            let (tensor, _) = being_written(&context)?;
            let (pack, counts) = gpu.counting(|| DlPack::writable(tensor, named));
            assert_eq!((pack.is_ok(), counts.waits, counts.copies()), (true, 0, 0));
        }
        Ok(())
    });
}

#[test]
fn our_free_waits_for_work_that_the_consumer_left_queued() {
    Setup::new().strict().run(|_| {
        let context = CudaContext::new(0)?;
        for (named, stream) in consumers(&context)? {
            let (tensor, address) = being_written(&context)?;
            let taken = Taken::new(DlPack::writable(tensor, named)?);
            fill(&stream, address, 3)?;
            // The harness fails the test if this free races with that write.
            drop(taken);
            stream.synchronize()?;
        }
        Ok(())
    });
}

#[test]
fn an_import_is_ordered_after_its_stream_and_its_release_after_ours() {
    gpu::test(|_| {
        let context = CudaContext::new(0)?;
        for (named, stream) in consumers(&context)? {
            let ((mut tensor, address), ours) =
                (import(&stream, named, 1, 0)?, context.new_stream()?);
            assert_eq!(tensor.device().to_string(), "cuda:0");
            assert_eq!(read(&ours, tensor.cuda::<u16>(&ours)?.device_ptr(&ours).0)?, [0x202; LEN]);
            assert_eq!(tensor.to_bytes()?, [2; 2 * LEN]);
            assert_eq!(tensor.cuda_mut::<u16>(&ours)?.device_ptr_mut(&ours).0, address);
            fill(&ours, address, 3)?;
        }
        Ok(())
    });
}

#[test]
fn a_write_to_a_read_only_import_copies_it_first() {
    gpu::test(|_| {
        let stream = CudaContext::new(0)?.new_stream()?;
        let (mut tensor, address) = import(&stream, (&stream).into(), 1, READ_ONLY)?;
        assert_ne!(tensor.cuda_mut::<u16>(&stream)?.device_ptr_mut(&stream).0, address);
        assert_eq!(tensor.to_bytes()?, [2; 2 * LEN]);
        Ok(())
    });
}

#[test]
fn strided_data_and_another_gpus_stream_are_refused() {
    Setup::new().gpus(2).run(|_| {
        let context = CudaContext::new(0)?;
        let error = import(&context.new_stream()?, Stream::DEFAULT, 0, 0).unwrap_err();
        assert!(error.to_string().contains("contiguous"), "{error}");

        let elsewhere = Stream::from(&CudaContext::new(1)?.new_stream()?);
        let error = DlPack::read_only(&being_written(&context)?.0, elsewhere).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::WrongDevice);
        Ok(())
    });
}

#[test]
fn the_room_of_an_exported_pinned_tensor_is_not_used_again() {
    Setup::new().alone().run(|_| {
        let (pinned, tensor) = ("pinned".parse::<Device>()?, Tensor::<u8, Ix1>::zeros(256)?);
        let mut slab = vec![tensor.clone(); 8].copy_to(pinned)?;
        // The consumer may have an upload from it queued when it lets go.
        drop(DlPack::read_only(&slab[1], Stream::DEFAULT)?);
        slab.truncate(1);
        pinned.set_memory_limit(Some(pinned.allocated_bytes()));
        let next: Vec<_> = std::iter::from_fn(|| tensor.copy_to(pinned).ok()).collect();
        assert_eq!(next.len(), 6);
        Ok(())
    });
}
