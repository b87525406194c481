//! Files go straight to a GPU, and are written straight from one.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};

use paramtree::half::bf16;
use paramtree::ndarray::{Array1, Ix1};
use paramtree::{Checkpoint, DeviceResident, Load, Save, StateDict, Tensor, Tuning};
use serde_json::json;

use crate::counts::{assert_batched, ten_thousand_small};
use crate::faults::fail_each;
use crate::gpu::{self, Fault, Outcome, Setup};
use crate::model::{Bits, MIB, Net, device};
use crate::work::{LEN, fill, on_gpu, streams};

pub fn saved(tree: &impl DeviceResident) -> Outcome<tempfile::TempPath> {
    let path = tempfile::Builder::new().suffix(".safetensors").tempfile()?.into_temp_path();
    tree.save(Save::new(&path).sync(false))?;
    Ok(path)
}

#[test]
fn a_lazy_tree_is_filled_where_it_is() {
    gpu::test(|_| {
        let original = Net::new(3)?;
        let file = saved(&original)?;
        for home in ["@cupy:0", "pinned"] {
            let mut net = Net::lazy_on(home)?;
            net.load(Load::new(&*file))?;
            assert_eq!((net.devices()?, net.step), (vec![device(home)], 3));
            assert!(net.embed.ptr_eq(&net.head));
            assert_eq!(Bits::of(&net)?, Bits::of(&original)?.without_gradients());
        }
        Ok(())
    });
}

#[test]
fn one_load_fills_a_tree_that_spans_devices() {
    Setup::new().gpus(2).run(|_| {
        let (original, mut net) = (Net::new(3)?, Net::lazy_on("cuda:0")?);
        net.layers.to_device("cuda:1")?;
        net.mask.to_cpu()?;
        net.load(Load::new(&*saved(&original)?))?;
        assert_eq!(net.devices()?, ["cuda:0", "cuda:1", "cpu"].map(device));
        assert_eq!(Bits::of(&net)?, Bits::of(&original)?.without_gradients());
        Ok(())
    });
}

#[test]
fn a_load_casts_on_its_way_to_the_gpu() {
    gpu::test(|_| {
        let values = Array1::from_shape_fn(3 * MIB + 1, |n| (n % 251) as f32 + 0.3);
        let file = saved(&vec![Tensor::from(values.clone())])?;
        let mut halves = vec![Tensor::<bf16, Ix1>::default()].copy_to("cuda:0")?;
        halves.load(Load::new(&*file))?;
        assert!(halves[0].to_array()? == values.mapv(bf16::from_f32));
        Ok(())
    });
}

#[test]
fn a_gpu_tree_saves_the_same_file_as_a_cpu_tree() {
    gpu::test(|_| {
        let [from_gpu, from_cpu] = [saved(&Net::on("cuda:0", 1)?)?, saved(&Net::new(1)?)?];
        assert!(fs::read(from_gpu)? == fs::read(from_cpu)?);
        Ok(())
    });
}

#[test]
fn saves_and_loads_wait_for_queued_work() {
    gpu::test(|_| {
        let ([stream], mut tensors) = (streams()?, vec![on_gpu(1)?]);
        fill(&stream, &mut tensors[0].cuda_mut(&stream)?, 2)?;
        let file = saved(&tensors)?;
        for load in [Load::new(&*file), Load::new(&*file).in_place()] {
            fill(&stream, &mut tensors[0].cuda_mut(&stream)?, 3)?;
            tensors.load(load)?;
            assert_eq!(stream.clone_dtoh(&tensors[0].cuda(&stream)?)?, [2; LEN]);
        }
        Ok(())
    });
}

#[test]
fn ten_thousand_small_tensors_are_saved_and_loaded_in_few_copies() {
    Setup::new().strict().run(|gpu| {
        let original = ten_thousand_small();
        let on_gpu = original.copy_to("cuda:0")?;
        let (file, saving) = gpu.counting(|| saved(&on_gpu));
        assert!(saving.copies() <= 64 && saving.pageable_bytes == 0, "{saving:?}");

        let mut loaded = vec![Tensor::<u8, Ix1>::default(); original.len()].copy_to("cuda:0")?;
        let file = file?;
        let (report, loading) = gpu.counting(|| loaded.load(Load::new(&*file)));
        report?;
        assert_batched(loading);
        let (back, returning) = gpu.counting(|| loaded.to_cpu().map(drop));
        back?;
        assert_batched(returning);
        assert!(Bits::of(&loaded)? == Bits::of(&original)?);
        Ok(())
    });
}

#[test]
fn a_768_mib_load_pins_at_most_256_mib_on_any_machine() {
    const EACH: usize = 384 * MIB;
    Setup::new().strict().alone().run(|gpu| {
        // Sparse: zeros, but for the last byte of each tensor.
        let entry = |n| json!({ "dtype": "U8", "shape": [EACH], "data_offsets": [n * EACH, (n + 1) * EACH] });
        let header = json!({ "0": entry(0), "1": entry(1) }).to_string();
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("large.safetensors");
        let mut file = File::create(&path)?;
        file.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat())?;
        for last in [1, 2] {
            file.seek(SeekFrom::Current(EACH as i64 - 1))?;
            file.write_all(&[last])?;
        }

        Tuning::new().threads(64).apply();
        let mut tensors = vec![Tensor::<u8, Ix1>::default(); 2].copy_to("cuda:0")?;
        let (report, counts) = gpu.counting(|| tensors.load(Load::new(&path)));
        report?;
        assert_eq!((counts.uploaded_bytes, counts.pageable_bytes), (2 * EACH as u64, 0));
        assert!(gpu.counter("pinned_bytes_peak") <= 256 * MIB as u64);

        let [stream] = streams()?;
        for (tensor, last) in tensors.iter().zip([1, 2]) {
            assert_eq!(stream.clone_dtoh(&tensor.cuda(&stream)?.slice(EACH - 2..)?)?, [0, last]);
        }
        Ok(())
    });
}

#[test]
fn a_failed_load_changes_nothing() {
    Setup::new().strict().alone().run(|gpu| {
        let stored = Net::new(2)?;
        let file = saved(&stored)?;
        for (fault, at_least) in Fault::ALL.into_iter().zip([3, 1, 5]) {
            for mut net in [Net::lazy_on("cuda:0")?, Net::on("cuda:0", 1)?] {
                let errors =
                    fail_each(gpu, fault, &mut net, |net| net.load(Load::new(&*file)).map(drop))?;
                assert!(errors >= at_least, "only {errors} of {fault:?}");
                assert_eq!(
                    Bits::of(&net)?.without_gradients(),
                    Bits::of(&stored)?.without_gradients()
                );
            }
        }
        Ok(())
    });
}

#[test]
fn a_save_whose_copy_fails_leaves_the_earlier_file() {
    Setup::new().strict().run(|gpu| {
        let (file, net) = (saved(&Net::new(1)?)?, Net::on("cuda:0", 2)?);
        let earlier = fs::read(&file)?;
        for nth in 1.. {
            let (result, fired) =
                gpu.failing(Fault::Copy, nth, || net.save(Save::new(&file).sync(false)));
            assert_eq!((result.is_err(), fs::read(&file)? == earlier), (fired, fired));
            if !fired {
                assert!(nth > 3);
                break;
            }
        }
        Ok(())
    });
}

#[test]
fn quantised_weights_reach_a_gpu_expanded_or_as_blocks() {
    gpu::test(|_| {
        let [stream] = streams()?;
        // In the binary, since the bundle carries no files.
        let file = Load::new(Checkpoint::from_bytes(include_bytes!(
            "../data/formats/gguf-block-types.gguf"
        ))?);
        let stored = StateDict::read(&file)?;
        let mut real = StateDict::scan(file.clone().expand())?;
        real.to_device("cuda:0")?.load(&file)?;
        assert!(Bits::of(&real)? == Bits::of(&StateDict::read(file.expand())?)?);

        for (key, tensor) in stored.copy_to("cuda:0")?.iter() {
            let seen = stream.clone_dtoh(&tensor.blocks::<u8>()?.cuda(&stream)?)?;
            assert!(seen == stored[key].to_bytes()?, "{key}");
        }
        Ok(())
    });
}
