//! Saving straight from a GPU.

use std::fs;
use std::ops::ControlFlow::Continue;

use paramtree::ndarray::Array1;
use paramtree::{AnyTensor, DType, DeviceResident, Save, Shared, Tensor};
use tempfile::tempdir;

use crate::common::*;
use crate::gpu::{self, Fault, Gpu, Setup};

#[test]
fn a_tree_across_devices_gives_the_file_that_the_cpu_gives() {
    gpu::test(|_| {
        let floats = |len| Tensor::from(Array1::from_iter((0..len).map(|n| (n % 999) as f32)));
        let tie = Shared::new(floats(1_100_001));
        let part = || (patterned(DType::U8, &[3]), floats(70), patterned(DType::I64, &[0, 2]));
        let on_cpu = (part(), tie.clone(), part(), part(), tie);
        let mut spread = on_cpu.copy_to("cuda:0")?;
        spread.2.to_device("pinned")?;

        let (folder, cast) = (tempdir()?, |save: Save| save.dtype(DType::F16));
        for (name, options) in NAMES.into_iter().flat_map(|n| [(n, cast as fn(_) -> _), (n, |s| s)])
        {
            let path = folder.path().join(name);
            on_cpu.save(options(Save::new(&path).sync(false)))?;
            let expected = fs::read(&path)?;
            spread.save(options(Save::new(&path).sync(false)))?;
            assert!(fs::read(&path)? == expected, "{name}");
        }
        Ok(())
    });
}

#[test]
fn many_small_tensors_come_down_in_few_copies() {
    Setup::new().strict().run(|gpu| {
        let mut tree: Vec<AnyTensor> = vec![patterned(DType::F32, &[1024]); 2000];
        tree.to_device("cuda:0")?;
        let folder = tempdir()?;
        for name in NAMES {
            let path = folder.path().join(name);
            let (outcome, counts) = gpu.counting(|| tree.save(Save::new(&path).sync(false)));
            outcome?;
            assert!(counts.downloads <= 16 && counts.pageable_bytes == 0, "{counts:?}");
        }
        assert_holds(&folder.path().join(NAMES[0]), &tree);
        Ok(())
    });
}

#[test]
fn a_gpu_model_is_never_whole_on_the_host() {
    Setup::new().strict().run(|gpu| {
        let mut model = Model::with_width(1, 8 << 20);
        model.to_device("cuda:0")?;
        let folder = tempdir()?;
        let before = gpu.counter("d2h_bytes");
        model.save(Save::new(&folder).sync(false).progress(move |progress| {
            let ahead = Gpu::open().counter("d2h_bytes") - before - progress.done();
            // One chunk is being written, and three are on their way.
            assert!(ahead <= 16 << 20, "{ahead} bytes wait on the host");
            Continue(())
        }))?;
        assert_eq!(step_at(&folder), 1);
        Ok(())
    });
}

#[test]
fn failing_each_copy_in_turn_keeps_the_earlier_checkpoint() {
    Setup::new().strict().run(|gpu| {
        let mut model = Model::with_width(2, 1 << 19);
        model.to_device("cuda:0")?;
        let folder = tempdir()?;
        Model::at(1).save(&folder)?;
        for nth in 1.. {
            let (outcome, fired) = gpu.failing(Fault::Copy, nth, || model.save(&folder));
            assert_eq!(outcome.is_err(), fired);
            assert_eq!((step_at(&folder), listing(&folder).len()), (if fired { 1 } else { 2 }, 1));
            if !fired {
                assert!(nth > 2);
                break;
            }
        }
        Ok(())
    });
}

#[test]
fn a_background_save_outlives_its_gpu_model() {
    gpu::test(|_| {
        let (folder, mut model) = (tempdir()?, Model::at(1));
        let (save, hold) = crate::background::held(folder.path());
        let saving = model.to_device("cuda:0")?.save_in_background(save)?;
        drop((model, hold));
        saving.wait()?;
        assert_eq!(step_at(&folder), 1);
        Ok(())
    });
}
