//! Trees go to a GPU and come back unchanged.

use std::ops::ControlFlow;
use std::thread;

use paramtree::ndarray::{Array1, Ix1};
use paramtree::{AnyTensor, DType, Device, DeviceResident, ErrorKind, Tensor};
use paramtree::{ToCpuVisitor, ToDeviceVisitor, Tuning, Vendor, get_device, list_devices};

use crate::gpu::{self, Gpu, Outcome, Setup};
use crate::model::{Bits, KIB, MIB, Net, bytes, device, noise};

/// Moves a model along a route, and checks it at each stop.
pub fn travel(route: &[&str]) -> Outcome {
    let mut net = Net::new(1)?;
    let original = Bits::of(&net)?;
    for stop in route {
        net.to_device(*stop)?;
        assert_eq!(net.devices()?, [device(stop)]);
        assert_eq!(net.layers[3].grad().unwrap().device(), device(stop));
        assert!(net.embed.ptr_eq(&net.head), "the tie broke on {stop}");
        assert_eq!(Bits::of(&net)?, original, "on {stop}");
    }
    Ok(())
}

fn every_kind_of_host_memory(_: &Gpu) -> Outcome {
    travel(&["cuda:0", "cpu", "pinned", "@cupy:0", "pinned", "native:1", "cuda:0", "@intel64"])
}

#[test]
fn a_model_keeps_its_bits_ties_and_gradients() {
    gpu::test(every_kind_of_host_memory);
}

#[test]
fn a_gpu_without_pools_works_the_same() {
    Setup::new().no_pools().run(every_kind_of_host_memory);
}

#[test]
fn every_dtype_comes_back_bit_for_bit() {
    gpu::test(|_| {
        let every_16_bits: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
        let tensor = |&dtype: &DType| {
            let blocks = every_16_bits.len() / 2 / dtype.size();
            let bytes = &every_16_bits[..2 * blocks * dtype.size()];
            AnyTensor::from_bytes(dtype, &[2, blocks * dtype.block_len()], bytes)
        };
        let mut tensors = DType::ALL.iter().map(tensor).collect::<Result<Vec<_>, _>>()?;
        tensors.to_device("@cupy:0")?.to_cpu()?;
        assert_eq!(tensors.len(), DType::ALL.len());
        for (tensor, &dtype) in tensors.iter().zip(DType::ALL) {
            let expected = |&byte: &u8| if dtype == DType::Bool { byte.min(1) } else { byte };
            assert_eq!(tensor.dtype(), dtype);
            assert!(
                tensor
                    .to_bytes()?
                    .into_iter()
                    .eq(every_16_bits[..tensor.byte_len()].iter().map(expected)),
                "{dtype}"
            );
        }
        Ok(())
    });
}

#[test]
fn sizes_around_every_boundary_survive_any_tuning() {
    Setup::new().alone().run(|_| {
        let edges = [0, 256, MIB, 2 * MIB, 4 * MIB].into_iter();
        let lens = edges.flat_map(|edge| [edge.max(1) - 1, edge, edge + 1]);
        let original: Vec<_> = lens.enumerate().map(|(seed, len)| bytes(seed, len)).collect();
        for (threads, chunk, ring) in [(1, 1, 1), (8, 1, 1), (3, 2, 7), (2, 16, 2), (4, 1, 3)] {
            Tuning::new().threads(threads).chunk_bytes(chunk * MIB).ring_buffers(ring).apply();
            for host in ["cpu", "pinned"] {
                let mut tensors = original.copy_to(host)?;
                tensors.to_device("cuda:0")?.to_device(host)?;
                assert_eq!(
                    Bits::of(&tensors)?,
                    Bits::of(&original)?,
                    "{threads} {chunk} {ring} {host}"
                );
            }
        }
        Ok(())
    });
}

#[test]
fn part_of_a_slab_can_leave_in_another_order() {
    gpu::test(|_| {
        let original: Vec<_> = (0..40).map(|seed| bytes(seed, 100 * seed)).collect();
        let pick = |all: &[Tensor<u8, Ix1>]| [30, 4, 5, 5, 6, 39, 0, 17].map(|n| all[n].clone());
        for (from, to) in [("cuda:0", "cpu"), ("cuda:0", "pinned"), ("pinned", "cuda:0")] {
            let moved = pick(&original.copy_to(from)?).copy_to(to)?;
            assert_eq!(Bits::of(&moved)?, Bits::of(&pick(&original))?, "{from} to {to}");
        }
        Ok(())
    });
}

#[test]
fn threads_can_share_a_ring_of_one_buffer() {
    Setup::new().alone().run(|_| {
        Tuning::new().threads(3).chunk_bytes(MIB).ring_buffers(1).apply();
        thread::scope(|scope| {
            for seed in 0..4 {
                scope.spawn(move || {
                    let back = Net::on("cuda:0", seed).unwrap().copy_to("cpu").unwrap();
                    assert_eq!(
                        Bits::of(&back).unwrap(),
                        Bits::of(&Net::new(seed).unwrap()).unwrap()
                    );
                });
            }
        });
        Ok(())
    });
}

#[test]
fn the_visitors_do_what_the_methods_do() {
    gpu::test(|_| {
        let mut net = Net::new(1)?;
        net.accept_mut(&mut ToDeviceVisitor::new("cuda:0")?.incremental())?;
        assert_eq!(net.device().fallback_device()?, device("@cupy:0"));
        net.accept_mut(&mut ToCpuVisitor::new())?;
        assert_eq!((net.device(), Bits::of(&net)?), (Device::CPU, Bits::of(&Net::new(1)?)?));
        Ok(())
    });
}

#[test]
fn a_cancelled_move_changes_nothing() {
    gpu::test(|_| {
        let mut net = Net::new(1)?;
        let mut visitor = ToDeviceVisitor::new("cuda:0")?.progress(|_| ControlFlow::Break(()));
        assert_eq!(net.accept_mut(&mut visitor).unwrap_err().kind(), ErrorKind::Cancelled);
        assert_eq!(
            (net.devices()?, Bits::of(&net)?),
            (vec![Device::CPU], Bits::of(&Net::new(1)?)?)
        );
        Ok(())
    });
}

#[test]
fn a_view_of_gpu_data_is_an_error_that_says_how_to_get_it() {
    gpu::test(|_| {
        let mut tensor = bytes(1, KIB).copy_to("@cupy:0")?;
        for error in [tensor.view().unwrap_err(), tensor.view_mut().unwrap_err()] {
            assert_eq!(error.kind(), ErrorKind::WrongDevice);
            let message = error.to_string();
            assert!(
                ["@cupy:0", "to_array", "to_cpu", "cuda("]
                    .iter()
                    .all(|word| message.contains(word))
            );
        }
        assert_eq!(tensor.to_array()?, Array1::from(noise(1, KIB)));
        Ok(())
    });
}

#[test]
fn pinned_memory_can_be_viewed_and_written() {
    gpu::test(|_| {
        let mut tensor = bytes(1, KIB).copy_to("pinned")?;
        tensor.view_mut()?.fill(9);
        assert_eq!(tensor.to_device("cuda:0")?.to_bytes()?, [9; KIB]);
        Ok(())
    });
}

#[test]
fn zeros_assignment_and_serde_work_on_a_gpu() {
    gpu::test(|_| {
        let mut tensor = {
            let _ambient = device("cuda:0").make_ambient();
            Tensor::<u8, Ix1>::zeros(KIB)?
        };
        assert_eq!((tensor.device(), tensor.to_bytes()?), (device("cuda:0"), vec![0; KIB]));
        tensor.assign(bytes(2, KIB))?;
        assert_eq!(tensor.device(), device("cuda:0"));
        let read: Tensor<u8, Ix1> = serde_json::from_str(&serde_json::to_string(&tensor)?)?;
        assert_eq!((read.device(), read.to_bytes()?), (Device::CPU, noise(2, KIB)));
        Ok(())
    });
}

#[test]
fn a_scope_on_a_gpu_puts_each_leaf_back() {
    gpu::test(|_| {
        let mut net = Net::new(1)?;
        net.mask.to_device("pinned")?;
        assert_eq!(net.on_device("cuda:0", |net| net.devices())??, [device("cuda:0")]);
        assert_eq!(net.devices()?, [Device::CPU, device("pinned")]);
        assert_eq!(Bits::of(&net)?, Bits::of(&Net::new(1)?)?);
        Ok(())
    });
}

#[test]
fn gpus_are_listed_and_auto_is_the_first() {
    gpu::test(|gpu| {
        assert_eq!(get_device("auto")?, device("cuda:0"));
        let listed = list_devices()?;
        assert_eq!(
            listed.iter().filter(|info| info.vendor() == Some(Vendor::Nvidia)).count(),
            gpu.count()
        );
        let context = cudarc::driver::CudaContext::new(0)?;
        assert_eq!(listed[1].name(), context.name()?);
        assert_eq!(listed[1].total_bytes(), Some(context.mem_get_info()?.1 as u64));
        Ok(())
    });
}
