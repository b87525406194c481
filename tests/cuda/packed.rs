//! Addresses that hold: packed trees and loads in place, on the host and on a GPU.

use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};

use cudarc::driver::{DevicePtr, sys};
use paramtree::ndarray::{Array1, Ix1};
use paramtree::{
    AnyTensor, DeviceResident, ErrorKind, Load, Param, Prefetch, Shared, StateDict, Tensor, init,
};

use crate::checkpoints::saved;
use crate::counts::ten_thousand_small;
use crate::gpu::{self, Fault, Outcome, Setup};
use crate::model::{Bits, Net, bytes, device};
use crate::work::{LEN, address, fill, on_gpu, streams};

const HOMES: [&str; 3] = ["cpu", "pinned", "cuda:0"];

/// Those of the `f32` values, and of their gradients.
fn addresses(tree: &impl DeviceResident) -> Outcome<Vec<u64>> {
    let ([stream], mut all) = (streams()?, Vec::new());
    let of = |tensor: &AnyTensor| match tensor.view::<f32>() {
        Ok(view) => Some(view.as_ptr().addr() as u64),
        Err(_) => address::<f32>(tensor, &stream).ok(),
    };
    tree.for_each_leaf(|_, leaf| {
        all.extend([Some(&*leaf), leaf.grad()].into_iter().flatten().filter_map(of));
        Ok(())
    })?;
    Ok(all)
}

fn values(tree: &impl DeviceResident) -> Outcome<Bits> {
    Ok(Bits::of(tree)?.without_gradients())
}

#[test]
fn a_load_in_place_keeps_every_address_and_a_clone_its_values() {
    gpu::test(|_| {
        let (new, old) = (Net::new(2)?, Net::new(1)?);
        let (file, on_gpu) = (saved(&new)?, new.copy_to("cuda:0")?.state_dict()?);
        for home in HOMES {
            for load in [Load::new(&*file), Load::new(new.state_dict()?), Load::new(&on_gpu)] {
                let mut net = Net::on(home, 1)?;
                let (before, clone) = (addresses(&net)?, net.mask.clone());
                net.load(load.in_place())?;
                assert_eq!((addresses(&net)?, values(&net)?), (before, values(&new)?), "{home}");
                assert_eq!(clone.to_bytes()?, old.mask.to_bytes()?);
            }
        }
        Ok(())
    });
}

#[test]
fn ten_thousand_small_tensors_load_in_place_in_few_copies_and_no_allocation() {
    Setup::new().strict().run(|gpu| {
        let (stored, mut model) =
            (ten_thousand_small(), vec![bytes(1, 4096); 10_000].copy_to("cuda:0")?);
        let file = saved(&stored)?;
        let (loaded, counts) = gpu.counting(|| model.load(Load::new(&*file).in_place()));
        assert_eq!((loaded?.bytes(), counts.allocs, counts.copies()), (40_960_000, 0, 10));
        assert!(Bits::of(&model)? == Bits::of(&stored)?);
        Ok(())
    });
}

#[test]
fn nothing_but_a_move_changes_a_packed_address() {
    gpu::test(|_| {
        let (file, folder) = (saved(&Net::new(2)?)?, tempfile::tempdir()?);
        for home in HOMES {
            let mut net = Net::on(home, 1)?;
            let grad = net.layers[3].grad().unwrap().to_bytes()?;
            let before = addresses(net.pack()?)?;
            assert_eq!((before.len(), values(&net)?), (14, values(&Net::new(1)?)?));
            assert_eq!(net.layers[3].grad().unwrap().to_bytes()?, grad);
            assert_eq!(net.layers[1].grad().unwrap().to_bytes()?, [0; 256]);

            let (clone, dict) = (net.deep_clone()?, net.state_dict()?);
            let saving = net.save_in_background(&folder)?;
            net.load(&*file)?;
            assert_eq!(values(&net)?, values(&Net::new(2)?)?);
            net.load(Load::new(&dict).in_place())?;
            net.layers[1].assign(Array1::ones(64))?;
            net.layers[1].set_grad(Array1::ones(64))?;
            assert_eq!(net.layers[1].take_grad().unwrap().to_array()?, Array1::<f32>::ones(64));
            assert_eq!(net.layers[1].grad().unwrap().to_bytes()?, [0; 256]);
            init::refill(&mut net.layers, |_, _| Some(init::Init::constant(0.0)))?;
            saving.wait()?;
            assert_eq!(addresses(net.to_device(home)?.pack()?)?, before, "{home}");

            let mut restored = Net::new(3)?;
            restored.load(&folder)?;
            let first = values(&Net::new(1)?)?;
            assert!(values(&clone)? == first && values(&restored)? == first, "{home}");
            assert!(net.layers[1].is_packed() && !clone.layers[1].is_packed());
            assert!(!net.to_device("native:1")?.layers[1].is_packed());
        }
        Ok(())
    });
}

#[test]
fn a_flat_tensor_holds_each_parameter_at_its_offset_and_zeros_between() {
    gpu::test(|_| {
        for home in HOMES {
            let mut net = Net::on(home, 1)?;
            net.pack()?.load(Load::new(&*saved(&Net::new(2)?)?).in_place())?;
            let (dict, mut flats) = (net.state_dict()?, 0);
            net.for_each_flat(|mut flat| {
                let offsets: Vec<_> = flat.offsets().collect();
                let (mut values, grads) = flat.values_and_grads();
                let mut all = values.to_bytes()?;
                for (path, range) in &offsets {
                    let own = &mut all[4 * range.start..4 * range.end];
                    assert!(*own == dict[*path].to_bytes()? && range.start % 64 == 0, "{path}");
                    own.fill(0);
                }
                assert!(all.iter().all(|&byte| byte == 0) && offsets.len() == 7);
                flats += 1;
                values.assign(Array1::<f32>::ones(grads.len()))
            })?;
            assert_eq!((flats, net.layers[5].to_array()?), (1, Array1::ones(77)));
        }
        Ok(())
    });
}

#[test]
fn work_on_a_flat_tensor_is_ordered_with_work_on_its_parameters() {
    gpu::test(|_| {
        let [one, two, three] = streams()?;
        let mut model = vec![Param::from(on_gpu(1)?), Param::from(on_gpu(1)?)];
        fill(&one, &mut model.pack()?[0].cuda_mut(&one)?, 2)?;
        fill(&two, &mut model[1].cuda_mut(&two)?, 3)?;
        model.for_each_flat(|mut flat| {
            let (mut values, _) = flat.values_and_grads();
            let seen = one.clone_dtoh(&values.cuda::<u8>(&one)?)?;
            assert_eq!([seen[0], seen[seen.len() - 1]], [2, 3]);
            fill(&three, &mut values.cuda_mut(&three)?, 4).unwrap();
            Ok(())
        })?;
        assert_eq!([model[0].to_bytes()?, model[1].to_bytes()?], [[4; LEN]; 2]);
        Ok(())
    });
}

#[test]
fn packed_memory_is_fit_for_ipc() {
    Setup::new().kernels().run(|_| {
        let ([stream], mut model) = (streams()?, Param::from(on_gpu(1)?));
        let can_be_shared = |tensor: &Tensor<u8, Ix1>| -> Outcome<bool> {
            let (start, mut handle) = (tensor.cuda(&stream)?.device_ptr(&stream).0, [0_u64; 8]);
            // SAFETY: a handle takes 64 bytes.
            Ok(unsafe { sys::cuIpcGetMemHandle(handle.as_mut_ptr().cast(), start) }
                .result()
                .is_ok())
        };
        assert!(!can_be_shared(&model)?);
        assert!(can_be_shared(model.pack()?)? && can_be_shared(model.grad().unwrap())?);
        Ok(())
    });
}

#[test]
fn failures_leave_a_packed_tree_at_its_addresses() {
    gpu::test(|_| {
        let (mut net, file) = (Net::on("cuda:0", 1)?, saved(&Net::new(2)?)?);
        assert_eq!(net.for_each_flat(|_| Ok(())).unwrap_err().kind(), ErrorKind::InvalidTree);
        let before = addresses(net.pack()?)?;
        let cancelled = Load::new(&*file).progress(|at| match at.done() {
            0 => ControlFlow::Continue(()),
            _ => ControlFlow::Break(()),
        });
        assert!(net.load(&cancelled).is_err());
        assert!(catch_unwind(AssertUnwindSafe(|| net.for_each_flat(|_| panic!()))).is_err());
        assert_eq!(values(&net)?, values(&Net::new(1)?)?);
        assert!(net.load(cancelled.in_place()).is_err() && net.mask.is_lazy());
        let panics = Load::new(&*file).in_place().progress(|at| {
            assert_eq!(at.done(), 0);
            ControlFlow::Continue(())
        });
        net.mask = Net::on("cuda:0", 1)?.mask;
        assert!(catch_unwind(AssertUnwindSafe(|| net.load(panics))).is_err());
        assert_eq!(addresses(&net)?, before);
        let mut lazy = vec![Param::<f32, Ix1>::lazy(3)];
        assert_eq!(lazy.pack().unwrap_err().kind(), ErrorKind::Unfilled);
        Ok(())
    });
}

#[test]
fn without_room_a_clone_says_so_and_a_background_save_goes_by_the_host() {
    Setup::new().alone().run(|_| {
        let (mut model, folder) = (vec![Param::from(on_gpu(1)?)], tempfile::tempdir()?);
        model.pack()?[0].set_grad(on_gpu(2)?)?;
        device("cuda:0").set_memory_limit(Some(device("cuda:0").allocated_bytes()));
        let errors = [
            model.deep_clone().unwrap_err(),
            model.clone()[0].to_bytes().unwrap_err(),
            model[0].take_grad().unwrap().to_bytes().unwrap_err(),
        ];
        assert_eq!(errors.map(|error| error.kind()), [ErrorKind::OutOfMemory; 3]);
        assert_eq!(model[0].grad().unwrap().to_bytes()?, [2; LEN]);
        model.save_in_background(&folder)?.wait()?;
        assert_eq!(StateDict::read(&folder)?["0"].to_bytes()?, [1; LEN]);
        Ok(())
    });
}

#[test]
fn a_failed_pack_changes_nothing() {
    Setup::new().strict().alone().run(|gpu| {
        for fault in [Fault::Alloc, Fault::Copy] {
            let mut net = Net::on("cuda:0", 1)?;
            let before = (addresses(&net)?, Bits::of(&net)?);
            let fails = |&nth: &u32| {
                let (packed, fired) = gpu.failing(fault, nth, || net.pack().map(drop));
                device("cuda:0").release_memory().unwrap();
                let is_as_it_was = (addresses(&net).unwrap(), Bits::of(&net).unwrap()) == before;
                assert_eq!(packed.is_err(), is_as_it_was);
                fired && is_as_it_was
            };
            assert!((1..).take_while(fails).count() >= 2, "{fault:?}");
        }
        Ok(())
    });
}

#[test]
fn a_load_in_place_between_gpus_needs_one_ring_buffer() {
    Setup::new().strict().alone().env("STRICT_CUDA_DEAD_PEER", "1").run(|_| {
        paramtree::Tuning::new().ring_buffers(1).apply();
        let (mut net, far) = (Net::on("cuda:0", 1)?, Net::on("cuda:1", 2)?);
        net.layers.load(Load::new(far.layers.state_dict()?).in_place())?;
        assert_eq!(values(&net.layers)?, values(&far.layers)?);
        Ok(())
    });
}

#[test]
fn a_gradient_that_no_longer_fits_is_not_kept() {
    gpu::test(|_| {
        for home in HOMES {
            let packed = |len| -> Outcome<_> {
                Ok(Param::from(Array1::<f32>::ones(len)).copy_to(home)?).and_then(|mut param| {
                    param.pack()?;
                    Ok(param)
                })
            };
            let (mut small, mut large) = (packed(2)?, packed(900)?);
            std::mem::swap(&mut *small, &mut *large);
            assert_eq!(small.for_each_flat(|_| Ok(())).unwrap_err().kind(), ErrorKind::InvalidTree);
            assert_eq!(small.pack()?.grad().unwrap().to_bytes()?, [0; 3600]);
            assert!(large.set_grad(Array1::ones(900)).is_err());
            large.set_grad(Array1::ones(2))?;
        }
        Ok(())
    });
}

#[test]
fn a_parameter_that_is_replaced_while_it_is_lent_keeps_its_new_value() {
    let mut shared = Shared::new(Param::from(Array1::<f32>::ones(2)));
    let handle = shared.clone();
    let replaced = shared.pack().unwrap().for_each_flat(|_| {
        *handle.write() = Param::from(Array1::ones(900));
        Ok(())
    });
    assert_eq!(replaced.unwrap_err().kind(), ErrorKind::InvalidTree);
    assert_eq!(handle.read().to_array().unwrap(), Array1::<f32>::ones(900));
}

#[test]
fn a_reader_of_one_parameter_waits_for_the_writer_of_another_when_it_reads_both() {
    gpu::test(|_| {
        let [writer, reader] = streams()?;
        let mut model = vec![Param::from(on_gpu(1)?), Param::from(on_gpu(1)?)];
        fill(&writer, &mut model.pack()?[0].cuda_mut(&writer)?, 2)?;
        drop(model[1].cuda(&reader)?);
        Ok(model.for_each_flat(|mut flat| {
            assert_eq!(reader.clone_dtoh(&flat.values_and_grads().0.cuda::<u8>(&reader)?)?[0], 2);
            Ok(())
        })?)
    });
}

#[test]
fn a_full_gpu_still_lets_a_packed_tree_be_listed_and_copied_elsewhere() {
    Setup::new().alone().run(|_| {
        let mut model = vec![Param::from(on_gpu(1)?)];
        let (mut shared, folder) = (Shared::new(model.clone()), tempfile::tempdir()?);
        model.pack()?;
        shared.pack()?;
        assert!(!model.copy_to("cuda:0")?[0].is_packed());
        device("cuda:0").set_memory_limit(Some(device("cuda:0").allocated_bytes()));

        let fetched = Prefetch::new("cpu")?.layers(&model)?.next().unwrap()?;
        assert_eq!([model.copy_to("cpu")?[0].to_bytes()?, fetched.to_bytes()?], [[1; LEN]; 2]);
        assert_eq!(shared.summary()?.to_string(), model.summary()?.to_string());
        assert_eq!(shared.state_dict().unwrap_err().kind(), ErrorKind::OutOfMemory);
        shared.save_in_background(&folder)?.wait()?;
        assert_eq!(StateDict::read(&folder)?["0"].to_bytes()?, [1; LEN]);
        Ok(())
    });
}

#[test]
fn a_flat_update_leaves_frozen_parameters_alone() -> Outcome {
    let mut model = vec![Param::from(Array1::<f32>::ones(3)); 5];
    let paths = |model: &mut Vec<Param<f32, Ix1>>| -> Outcome<Vec<String>> {
        let mut flats = Vec::new();
        model.for_each_flat(|mut flat| {
            flats.push(flat.offsets().map(|(path, _)| path).collect());
            flat.values_and_grads().0.view_mut::<f32>().map(|mut all| all *= 2.0)
        })?;
        Ok(flats)
    };
    model[1].set_trainable(false);
    let before = model.pack()?[3].view()?.as_ptr();
    assert_eq!(paths(&mut model)?, ["0234"]);
    model[3].set_trainable(false);
    assert_eq!(paths(model.pack()?)?, ["02", "4"]);
    let firsts: Vec<_> = model.iter().map(|param| param.view().unwrap()[0]).collect();
    assert_eq!((firsts, model[3].view()?.as_ptr()), (vec![4.0, 1.0, 4.0, 2.0, 4.0], before));
    Ok(())
}
