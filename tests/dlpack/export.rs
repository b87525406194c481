//! Host tensors going out.

use paramtree::dlpack::{DlPack, Stream, device_code};
use paramtree::ndarray::{Array, Ix1, array};
use paramtree::{AnyTensor, DType, Device, DeviceResident, ErrorKind, Tensor};

use crate::gpu::Outcome;
use crate::peer::{READ_ONLY, Taken};

#[test]
fn an_export_describes_the_tensors_own_memory() -> Outcome {
    let tensor = Tensor::from(Array::<f32, _>::zeros((2, 3, 4)));
    let taken = Taken::new(DlPack::read_only(&tensor, Stream::DEFAULT)?);
    let header = taken.header();
    assert_eq!(header.data.addr() + header.byte_offset as usize, tensor.view()?.as_ptr().addr());
    assert_eq!((header.version[0], header.flags, header.device), (1, READ_ONLY, [1, 0]));
    assert_eq!((header.dtype, header.lanes), ([2, 32], 1));
    assert_eq!(taken.shape_and_strides(), [[2, 3, 4], [12, 4, 1]]);
    Ok(())
}

#[test]
fn the_memory_lives_until_both_sides_let_go() -> Outcome {
    let device: Device = "native:7".parse()?;
    let tensor = Tensor::from(array![7_u8]).copy_to(device)?;
    let taken = Taken::new(DlPack::read_only(&tensor, Stream::DEFAULT)?);
    drop(tensor);
    assert_eq!(device.allocated_bytes(), 256);
    drop(taken);
    assert_eq!(device.allocated_bytes(), 0);
    Ok(())
}

#[test]
fn our_write_does_not_reach_a_read_only_export() -> Outcome {
    let mut tensor = Tensor::from(array![7_u8]);
    let taken = Taken::new(DlPack::read_only(&tensor, Stream::DEFAULT)?);
    tensor.view_mut()?.fill(1);
    // SAFETY: the export is alive.
    assert_eq!(unsafe { *taken.header().data }, 7);
    Ok(())
}

#[test]
fn a_writable_export_is_copied_only_if_a_clone_would_see_the_writes() -> Outcome {
    let tensor = Tensor::from(array![7_u8]);
    let taken = Taken::new(DlPack::writable(tensor.clone(), Stream::DEFAULT)?);
    assert_eq!(taken.header().flags, 0);
    // SAFETY: the export is alive and writable.
    assert_eq!(unsafe { taken.header().data.replace(1) }, 7);
    assert_eq!(tensor.view()?, array![7]);

    let address = tensor.view()?.as_ptr();
    let taken = Taken::new(DlPack::writable(tensor, Stream::DEFAULT)?);
    assert_eq!(taken.header().data.cast_const(), address);
    Ok(())
}

#[test]
fn every_dtype_and_rank_comes_back() -> Outcome {
    for &dtype in &DType::ALL[..=DType::C128 as usize] {
        for shape in [&[][..], &[0], &[3, 0, 2], &[1, 5], &[2, 1, 2, 1, 2]] {
            let len = shape.iter().product::<usize>() * dtype.size();
            let bytes: Vec<u8> = (0..len).map(|n| u8::from(n % 3 == 0)).collect();
            let tensor = AnyTensor::from_bytes(dtype, shape, &bytes)?;
            let back = DlPack::writable(tensor, Stream::DEFAULT)?.into_tensor()?;
            assert_eq!((back.dtype(), back.shape(), back.to_bytes()?), (dtype, shape, bytes));
        }
    }
    Ok(())
}

#[test]
fn what_cannot_be_exported_is_an_error() -> Outcome {
    let lazy = DlPack::read_only(&Tensor::<f32, Ix1>::lazy(3), Stream::DEFAULT);
    assert_eq!(lazy.unwrap_err().kind(), ErrorKind::Unfilled);
    assert_eq!(device_code("wgpu:0".parse()?).unwrap_err().kind(), ErrorKind::WrongDevice);
    for code in [0, -2] {
        // SAFETY: neither is a handle.
        assert_eq!(unsafe { Stream::from_code(code) }.unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    Ok(())
}
