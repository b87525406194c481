//! What a backend tells the library about its cards, and how its kernels reach tensors.

use paramtree::ndarray::{Ix1, array};
use paramtree::{AnyTensor, DType, Device, DeviceResident, ErrorKind, Tensor, get_device};

use crate::card::{self, Block};
use crate::gpu::Setup;
use crate::holding::{filled, slab};
use crate::machine::{on, with_room};
use crate::model::{Net, assert_intact, contents, noise};

#[test]
fn slabs_stay_within_the_largest_allocation() {
    on("npu:2", |device| {
        let (mut tensors, blocks) = (vec![noise(DType::U8, 1000)?; 10], card::live_blocks());
        tensors.push(noise(DType::U8, 4096)?);
        let before = contents(&tensors)?;
        assert!(contents(tensors.to_device(device)?)? == before);
        assert_eq!(card::live_blocks() - blocks, 4);

        // With its padding, this one would be past the limit.
        let error = noise(DType::U8, card::SMALL)?.to_device(device).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Limit);
        Ok(())
    });
}

#[test]
fn a_tensor_past_the_largest_allocation_is_named_with_both_sizes() {
    on("npu:2", |device| {
        let folder = tempfile::tempdir()?;
        let (path, mut net) = (folder.path().join("net.safetensors"), Net::new());
        net.save(&path)?;
        let moving = net.to_device(device).err();
        let loading = Net::lazy().to_device(device)?.load(&path).err();
        for error in [moving.unwrap(), loading.unwrap()] {
            assert_eq!(error.kind(), ErrorKind::Limit);
            for part in ["`weight`", "1202400 bytes", "4096 bytes", "npu:2"] {
                assert!(error.to_string().contains(part), "{error}");
            }
        }
        assert_intact(&net, Device::CPU);
        Ok(())
    });
}

#[test]
fn auto_passes_over_a_software_card() {
    Setup::new().no_devices().run(|_| {
        card::reset();
        assert!(get_device("npu:0")?.info()?.is_software());
        assert_eq!(get_device("auto")?.to_string(), "npu:1");
        Ok(())
    });
}

#[test]
fn a_kernel_writes_in_place_unless_a_clone_shares_the_bytes() {
    fn increment(tensor: &mut Tensor<u8, Ix1>) -> paramtree::Result<(*const Block, usize)> {
        let place = tensor.backend_memory_mut::<Block>()?;
        let mut bytes = place.memory().0.lock().unwrap();
        bytes[place.offset()..][..place.byte_len()].iter_mut().for_each(|byte| *byte += 1);
        Ok((place.memory(), place.offset()))
    }

    on("npu:0", |device| {
        let mut pair = [Tensor::from(array![1_u8, 2]), Tensor::from(array![10_u8, 20])];
        let slab: *const Block = pair.to_device(device)?[0].backend_memory()?.memory();
        assert_eq!(increment(&mut pair[1])?, (slab, 256));
        let earlier = pair[1].clone();
        assert_ne!(increment(&mut pair[1])?.0, slab);
        assert_eq!(contents(&pair)?, [[1, 2], [12, 22]]);
        assert_eq!(earlier.to_bytes()?, [11, 21]);
        Ok(())
    });
}

#[test]
fn only_a_backends_own_filled_tensors_lend_their_memory() {
    on("npu:0", |device| {
        let refusal = |tensor: &AnyTensor| tensor.backend_memory::<Block>().unwrap_err().kind();
        assert_eq!(refusal(&Net::new().bias), ErrorKind::WrongDevice);
        assert_eq!(refusal(&Net::lazy().to_device(device)?.bias), ErrorKind::Unfilled);
        assert_eq!(refusal(&Net::on(device)?.nothing), ErrorKind::InvalidInput);
        Ok(())
    });
}

#[test]
fn assign_writes_where_kernels_have_seen_the_tensor() {
    on("npu:0", |device| {
        let [_, mut tensor] = [filled(2, 1), filled(2, 2)].copy_to(device)?;
        let slab: *const Block = tensor.backend_memory()?.memory();
        for values in [filled(2, 3), filled(2, 4).copy_to(device)?] {
            tensor.assign(&values)?;
            let place = tensor.backend_memory::<Block>()?;
            assert_eq!((place.memory() as *const _, place.offset()), (slab, 256));
            assert_eq!(tensor.to_bytes()?, values.to_bytes()?);
        }
        Ok(())
    });
}

#[test]
fn no_tensor_is_put_where_a_kernel_may_still_be_at_work() {
    on("npu:0", |device| {
        let mut tensors = slab().copy_to(device)?;
        tensors[7].backend_memory::<Block>()?;
        tensors.truncate(1);
        let mut next = slab().split_off(2);
        with_room(device, 0, || next.to_device(device).map(drop))?;
        let bytes = tensors[0].backend_memory::<Block>()?.memory().0.lock().unwrap();
        assert!(bytes[7 * 4096..8 * 4096] == [7; 4096]);
        Ok(())
    });
}
