//! Captured graphs keep working, and nothing of the library's spoils a capture.

use std::ops::ControlFlow;
use std::sync::{Arc, mpsc};
use std::thread;

use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
use cudarc::driver::{CudaGraph, CudaStream, sys};
use paramtree::{DeviceResident, ErrorKind, Load, Param, Prefetch, Save, StateDict};

use crate::checkpoints::saved;
use crate::gpu::{Outcome, Setup};
use crate::model::{MIB, bytes, noise};
use crate::work::{LEN, fill, on_gpu, spin, streams};

pub fn end_capture(stream: &Arc<CudaStream>) -> Outcome<CudaGraph> {
    let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    Ok(stream.end_capture(flags)?.ok_or("no graph")?)
}

/// Captures `work` in the mode that other threads can spoil, after a short kernel.
fn capture(stream: &Arc<CudaStream>, work: impl FnOnce() -> Outcome) -> Outcome<CudaGraph> {
    spin(stream, 0)?;
    stream.begin_capture(CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    let worked = spin(stream, 1).and_then(|()| work());
    let graph = end_capture(stream);
    worked.and(graph)
}

#[test]
fn a_graph_sees_the_weights_of_every_later_load() {
    Setup::new().kernels().run(|_| {
        let [stream] = streams()?;
        for packs in [true, false] {
            let (mut model, mut out) = (vec![Param::from(on_gpu(1)?)], on_gpu(0)?);
            if packs {
                model.pack()?;
            }
            let graph = capture(&stream, || {
                Ok(stream.memcpy_dtod(&model[0].cuda(&stream)?, &mut out.cuda_mut(&stream)?)?)
            })?;
            for seed in 2..5 {
                let load = saved(&vec![bytes(seed, LEN)])?;
                model.load(if packs { Load::new(&*load) } else { Load::new(&*load).in_place() })?;
                graph.launch()?;
                assert_eq!(out.to_bytes()?, noise(seed, LEN));
            }
        }
        Ok(())
    });
}

#[test]
fn prefetching_does_not_spoil_a_capture() {
    Setup::new().kernels().alone().run(|_| {
        let [stream] = streams()?;
        let fetch = |device| {
            let fetched = Prefetch::new(device)?.values(vec![bytes(1, 5 * MIB); 4])?;
            fetched.map(|value| value?.to_bytes()).collect::<Result<Vec<_>, _>>()
        };
        let graph = capture(&stream, || {
            for device in ["cuda:0", "pinned"] {
                let fetched = thread::scope(|scope| scope.spawn(|| fetch(device)).join().unwrap())?;
                assert!(fetched == vec![noise(1, 5 * MIB); 4]);
            }
            Ok(())
        })?;
        Ok(graph.launch()?)
    });
}

#[test]
fn a_background_save_does_not_spoil_a_capture_of_the_stream_that_wrote_its_tensors() {
    Setup::new().kernels().run(|_| {
        let ([stream], folder) = (streams()?, tempfile::tempdir()?);
        let mut model = vec![bytes(1, 9 * MIB).copy_to("cuda:0")?];
        fill(&stream, &mut model[0].cuda_mut(&stream)?, 2)?;
        let (go, wait) = mpsc::channel::<()>();
        let saving = model.save_in_background(Save::new(&folder).progress(move |_| {
            let _ = wait.recv();
            ControlFlow::Continue(())
        }))?;
        // The save has the last handle, and so frees the memory during the capture.
        drop(model);
        capture(&stream, || {
            drop(go);
            Ok(saving.wait()?)
        })?;
        assert!(StateDict::read(&folder)?["0"].to_bytes()? == vec![2; 9 * MIB]);
        Ok(())
    });
}

#[test]
fn reading_what_a_capture_writes_is_an_error_that_leaves_the_capture_whole() {
    Setup::new().kernels().run(|_| {
        let ([stream], mut tensor) = (streams()?, on_gpu(1)?);
        let graph = capture(&stream, || {
            fill(&stream, &mut tensor.cuda_mut(&stream)?, 2)?;
            let error = tensor.to_bytes().unwrap_err();
            assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains("graph"));
            Ok(())
        })?;
        graph.launch()?;
        assert_eq!(tensor.to_bytes()?, [2; LEN]);
        Ok(())
    });
}

#[test]
fn a_capture_may_use_what_another_stream_wrote_but_not_the_other_way_round() {
    Setup::new().kernels().run(|_| {
        let ([warm_up, stream], mut weight, mut out) = (streams()?, on_gpu(1)?, on_gpu(0)?);
        fill(&warm_up, &mut weight.cuda_mut(&warm_up)?, 2)?;
        let graph = capture(&stream, || {
            stream.memcpy_dtod(&weight.cuda(&stream)?, &mut out.cuda_mut(&stream)?)?;
            assert_eq!(out.cuda(&warm_up).unwrap_err().kind(), ErrorKind::InvalidInput);
            Ok(())
        })?;
        graph.launch()?;
        assert_eq!(out.to_bytes()?, [2; LEN]);
        Ok(())
    });
}

#[test]
fn a_load_that_a_capture_stops_changes_no_leaf() {
    Setup::new().kernels().run(|_| {
        let ([stream], file) = (streams()?, saved(&vec![bytes(2, LEN); 2])?);
        for packs in [true, false] {
            let mut model = vec![Param::from(on_gpu(1)?), Param::from(on_gpu(1)?)];
            if packs {
                model.pack()?;
            }
            capture(&stream, || {
                drop(model[1].cuda(&stream)?);
                let load = if packs { Load::new(&*file) } else { Load::new(&*file).in_place() };
                assert_eq!(model.load(load).unwrap_err().kind(), ErrorKind::InvalidInput);
                Ok(())
            })?;
            assert_eq!([model[0].to_bytes()?, model[1].to_bytes()?], [[1; LEN]; 2]);
        }
        Ok(())
    });
}
