//! `AnyTensor` and `Tensor`.

use paramtree::cudarc::driver::CudaContext;
use paramtree::half::{bf16, f16};
use paramtree::ndarray::{Array, Array1, Array2, ArrayD, Ix0, Ix1, Ix2, arr0, array, s};
use paramtree::{AnyTensor, DType, Device, DeviceResident, Element, ErrorKind, Param, Tensor};

use crate::gpu;
use crate::samples::{Outcome, assert_same, for_each_element, sample};

#[track_caller]
fn kind<T: std::fmt::Debug>(result: paramtree::Result<T>) -> ErrorKind {
    result.unwrap_err().kind()
}

#[test]
fn dtypes_print_and_parse() -> Outcome {
    let names: Vec<String> = DType::ALL.iter().map(DType::to_string).collect();
    assert_eq!(
        names.join(" "),
        "f64 f32 f16 bf16 f8_e4m3 f8_e5m2 i64 i32 i16 i8 u64 u32 u16 u8 bool c64 c128 f4 f6_e2m3 f6_e3m2 \
         f8_e8m0 f8_e4m3fnuz f8_e5m2fnuz q4_0 q4_1 q5_0 q5_1 q8_0 q2_k q3_k q4_k q5_k q6_k iq2_xxs \
         iq2_xs iq3_xxs iq1_s iq4_nl iq3_s iq2_s iq4_xs iq1_m tq1_0 tq2_0 mxfp4 nvfp4"
    );
    for (name, &dtype) in names.iter().zip(DType::ALL) {
        assert_eq!(name.parse::<DType>()?, dtype);
        assert_eq!(name.to_uppercase().parse::<DType>()?, dtype);
    }
    assert_eq!("bfloat16".parse::<DType>()?, DType::BF16);
    assert_eq!("torch.float32".parse::<DType>()?, DType::F32);
    assert_eq!("torch.float8_e4m3fn".parse::<DType>()?, DType::F8E4M3);
    // The first means another width to NumPy, and the second is another format.
    assert!("float".parse::<DType>().is_err() && "float8_e4m3b11fnuz".parse::<DType>().is_err());
    Ok(())
}

#[test]
fn every_dtype_keeps_its_bits_through_arrays_views_and_host_devices() -> Outcome {
    fn check<T: Element>() -> Outcome {
        assert_eq!(T::DTYPE.size(), size_of::<T>());
        let any = sample(T::DTYPE);
        assert_eq!((any.len(), any.byte_len()), (8, 8 * size_of::<T>()));
        for spec in ["cpu", "native:1", "@intel64"] {
            let mut tensor = Tensor::<T, Ix2>::try_from(any.clone())?;
            tensor.to_device(spec)?;
            assert_same(&Tensor::try_from(tensor.view()?)?.into(), &any);
            assert_same(&Tensor::from(tensor.view_mut()?.to_owned()), &any);
            assert_same(&Tensor::from(tensor.to_array()?), &any);
            assert_same(&tensor.into_array()?.into(), &any);
        }
        assert_eq!(Tensor::<T, _>::zeros(3)?.to_bytes()?, vec![0; 3 * size_of::<T>()]);
        Ok(())
    }
    for_each_element!(check);
    Ok(())
}

#[test]
fn typed_views_check_the_dtype_and_the_rank() {
    let mut any = sample(DType::F16);
    assert!(any.view::<f16>().is_ok());
    assert_eq!(kind(any.view::<bf16>()), ErrorKind::Mismatch);
    assert_eq!(kind(any.view_mut::<u16>()), ErrorKind::Mismatch);
    assert_eq!(kind(any.to_array::<f32>()), ErrorKind::Mismatch);
    assert_eq!(kind(Tensor::<bf16>::try_from(any.clone())), ErrorKind::Mismatch);
    assert_eq!(kind(Tensor::<f16, Ix1>::try_from(any)), ErrorKind::Mismatch);
}

#[test]
fn bytes_are_little_endian_in_c_order_whatever_the_arrays_layout() -> Outcome {
    let matrix = array![[1_u16, 2], [3, 0x0504]];
    let bytes = |array: Array2<u16>| Tensor::from(array).to_bytes();
    assert_eq!(bytes(matrix.clone())?, [1, 0, 2, 0, 3, 0, 4, 5]);
    assert_eq!(bytes(matrix.clone().reversed_axes())?, [1, 0, 3, 0, 2, 0, 4, 5]);
    assert_eq!(bytes(matrix.clone().slice_move(s![..;-1, ..]))?, [3, 0, 4, 5, 1, 0, 2, 0]);
    assert_eq!(bytes(matrix.clone().slice_move(s![.., 1..]))?, [2, 0, 4, 5]);
    assert_eq!(bytes(matrix.slice_move(s![1.., ..]))?, [3, 0, 4, 5]);
    Ok(())
}

#[test]
fn from_bytes_checks_the_length_and_mends_bools() -> Outcome {
    assert_eq!(kind(AnyTensor::from_bytes(DType::F32, &[2], &[0; 7])), ErrorKind::Mismatch);
    let flags = AnyTensor::from_bytes(DType::Bool, &[3], &[0, 2, 255])?;
    assert_eq!(flags.view::<bool>()?.map(|&flag| u8::from(flag)), array![0, 1, 1].into_dyn());
    Ok(())
}

#[test]
fn scalars_empty_tensors_and_many_axes_work() -> Outcome {
    let scalar: Tensor<f64, Ix0> = arr0(2.5).into();
    assert_eq!((scalar.shape(), scalar.len()), (&[][..], 1));
    assert_eq!(scalar.into_array()?, arr0(2.5));

    for mut empty in [Tensor::<f64, _>::zeros((0, 3))?, Array2::zeros((0, 3)).into()] {
        assert!(empty.is_empty() && !empty.is_lazy());
        assert_eq!(empty.view_mut()?.dim(), (0, 3));
        assert_eq!(empty.into_array()?.dim(), (0, 3));
    }

    assert_eq!(Tensor::from(ArrayD::<u8>::ones(vec![1; 70])).to_bytes()?, [1]);
    Ok(())
}

#[test]
fn a_size_that_cannot_exist_is_an_error() {
    assert_eq!(kind(Tensor::<f32, _>::zeros((usize::MAX, 2))), ErrorKind::Limit);
    assert_eq!(kind(Tensor::<f32, _>::zeros((usize::MAX, 0))), ErrorKind::Limit);
    assert_eq!(kind(Tensor::<u8, _>::zeros(1 << 62)), ErrorKind::OutOfMemory);
}

#[test]
fn an_adopted_buffer_is_used_and_handed_back() -> Outcome {
    let whole = Array::from_shape_fn((4, 3), |(row, column)| (3 * row + column) as f32);
    for array in [whole.clone(), whole.slice_move(s![1..3, ..])] {
        let (address, values) = (array.as_ptr(), array.clone());
        let mut tensor = Tensor::from(array);
        assert_eq!(tensor.view_mut()?.as_ptr(), address);
        let back = tensor.into_array()?;
        assert_eq!((back.as_ptr(), back), (address, values));
    }
    Ok(())
}

#[test]
fn into_array_copies_a_buffer_that_a_clone_shares() -> Outcome {
    let tensor = Tensor::from(array![1, 2]);
    tensor.clone().into_array()?.fill(0);
    assert_eq!(tensor.view()?, array![1, 2]);
    Ok(())
}

#[test]
fn a_clone_shares_memory_until_the_first_write() -> Outcome {
    let original = Tensor::from(array![1, 2]);
    let mut clone = original.clone();
    assert_eq!(clone.view()?.as_ptr(), original.view()?.as_ptr());
    clone.view_mut()?[0] = 9;
    let own = clone.view()?.as_ptr();
    clone.view_mut()?[1] = 8;
    assert_eq!(clone.view()?.as_ptr(), own);
    assert_eq!((original.view()?, clone.view()?), (array![1, 2].view(), array![9, 8].view()));
    Ok(())
}

#[test]
fn a_write_copies_one_tensor_at_most_and_never_its_slab() -> Outcome {
    let device: Device = "native:11".parse()?;
    let mut layers = vec![Tensor::from(Array1::<f32>::ones(1024)); 100];
    layers.to_device(device)?;
    let slab = device.allocated_bytes();
    layers[3].view_mut()?.fill(3.0);
    assert_eq!(device.allocated_bytes(), slab);

    let snapshot = layers.clone();
    layers[4].view_mut()?.fill(4.0);
    assert_eq!((device.allocated_bytes() - slab, layers[4].device()), (4096, device));
    let sums = |layers: &[Tensor<f32, Ix1>]| [3, 4, 5].map(|n| layers[n].view().unwrap().sum());
    assert_eq!(sums(&layers), [3072.0, 4096.0, 1024.0]);
    assert_eq!(sums(&snapshot), [3072.0, 1024.0, 1024.0]);
    Ok(())
}

#[test]
fn a_first_write_with_no_room_is_an_error_that_loses_nothing() -> Outcome {
    let device: Device = "native:12".parse()?;
    let mut tensor = Tensor::from(array![1, 2]).copy_to(device)?;
    let clone = tensor.clone();
    device.set_memory_limit(Some(device.allocated_bytes()));
    assert_eq!(kind(tensor.view_mut()), ErrorKind::OutOfMemory);
    drop(clone);
    assert_eq!(tensor.view_mut()?, array![1, 2]);
    Ok(())
}

#[test]
fn assign_keeps_the_device_and_the_address_and_spares_clones() -> Outcome {
    for spec in ["cpu", "native:0", "native:1"] {
        let mut tensor = Tensor::from(array![1, 2]).copy_to(spec)?;
        let address = tensor.view()?.as_ptr();
        tensor.assign(array![3, 4])?;
        assert_eq!((tensor.device(), tensor.view()?.as_ptr()), (spec.parse()?, address));

        let clone = tensor.clone();
        tensor.assign(array![6, 5].slice(s![..;-1]))?;
        assert_eq!((clone.view()?, tensor.view()?), (array![3, 4].view(), array![5, 6].view()));
    }
    Ok(())
}

#[test]
fn assign_keeps_a_gpu_tensors_address() {
    use paramtree::cudarc::driver::{CudaContext, DevicePtr};

    gpu::test(|_| {
        let stream = CudaContext::new(0)?.new_stream()?;
        let mut tensor = Tensor::from(array![1, 2]).copy_to("cuda:0")?;
        let address = tensor.cuda(&stream)?.device_ptr(&stream).0;
        // Still queued when `assign` is called, so it must not land afterwards.
        stream.memset_zeros(&mut tensor.cuda_mut(&stream)?)?;
        tensor.assign(array![3, 4])?;
        assert_eq!(tensor.cuda(&stream)?.device_ptr(&stream).0, address);
        assert_eq!(tensor.to_array()?, array![3, 4]);
        Ok(())
    });
}

#[test]
fn assign_refuses_what_does_not_fit_and_changes_nothing() -> Outcome {
    let mut any = AnyTensor::from(array![1, 2]);
    assert_eq!(kind(any.assign(array![1, 2, 3])), ErrorKind::Mismatch);
    assert_eq!(kind(any.assign(array![[1, 2]])), ErrorKind::Mismatch);
    assert_eq!(kind(any.assign(array![1.0_f32, 2.0])), ErrorKind::Mismatch);
    assert_eq!(kind(any.assign(AnyTensor::lazy(DType::I32, &[2]))), ErrorKind::Unfilled);
    assert_same(&any, &array![1, 2].into());
    Ok(())
}

#[test]
fn a_lazy_tensor_moves_for_free_and_cannot_be_read() -> Outcome {
    let device: Device = "native:13".parse()?;
    for (mut tensor, shape) in
        [(Tensor::<f32, Ix2>::lazy((1 << 30, 8)), &[1 << 30, 8][..]), (Tensor::default(), &[])]
    {
        tensor.to_device(device)?;
        assert_eq!((tensor.shape(), tensor.device(), device.allocated_bytes()), (shape, device, 0));
        assert!(tensor.is_lazy());
        assert_eq!(kind(tensor.view()), ErrorKind::Unfilled);
        assert_eq!(kind(tensor.view_mut()), ErrorKind::Unfilled);
        assert_eq!(kind(tensor.to_array()), ErrorKind::Unfilled);
        assert_eq!(kind(tensor.to_bytes()), ErrorKind::Unfilled);
        assert_eq!(kind(tensor.into_array()), ErrorKind::Unfilled);
    }
    Ok(())
}

#[test]
fn assign_fills_a_lazy_tensor_where_it_is_and_shapes_a_default_one() -> Outcome {
    let device: Device = "native:1".parse()?;
    let _ambient = device.make_ambient();
    for mut tensor in [Tensor::<i32, Ix1>::lazy(2), Tensor::default()] {
        tensor.assign(array![1, 2])?;
        assert_eq!((tensor.device(), tensor.view()?), (device, array![1, 2].view()));
    }
    let mut matrix = AnyTensor::from(Tensor::<i32, Ix2>::default());
    assert_eq!(kind(matrix.assign(array![1, 2])), ErrorKind::Mismatch);
    Ok(())
}

#[test]
fn gpu_data_is_copied_only_when_asked() {
    gpu::test(|_| {
        let mut tensor = Tensor::from(array![true, false]).copy_to("cuda:0")?;
        let error = tensor.view().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::WrongDevice);
        assert!(
            ["cuda:0", "to_array", "to_cpu"].iter().all(|cure| error.to_string().contains(cure))
        );
        assert_eq!(kind(tensor.view_mut()), ErrorKind::WrongDevice);
        assert_eq!(kind(tensor.clone().into_array()), ErrorKind::WrongDevice);
        assert_eq!((tensor.to_array()?, tensor.to_bytes()?), (array![true, false], vec![1, 0]));
        Ok(())
    });
}

#[test]
fn neighbours_in_a_slab_are_written_from_several_threads() -> Outcome {
    let mut params = vec![Param::from(Array1::<u8>::zeros(100)); 4].copy_to("native:1")?;
    std::thread::scope(|scope| {
        for (n, param) in (0..).zip(&mut params) {
            scope.spawn(move || param.view_mut().unwrap().fill(n));
        }
    });
    for (n, param) in (0..).zip(&params) {
        assert_eq!(param.to_bytes()?, [n; 100]);
    }
    Ok(())
}

#[test]
fn a_refused_conversion_gives_its_data_back() {
    gpu::test(|_| {
        let on_gpu = Param::from(array![1_u8, 2]).copy_to("cuda:0")?;
        let mut error = on_gpu.into_array().unwrap_err();
        assert!(error.take_input::<String>().is_none());
        let any: AnyTensor = error.take_input().unwrap();
        assert!(error.take_input::<AnyTensor>().is_none());

        let any: AnyTensor = Tensor::<i8>::try_from(any).unwrap_err().take_input().unwrap();
        let any: AnyTensor = Tensor::<u8, Ix2>::try_from(any).unwrap_err().take_input().unwrap();
        assert_eq!((any.device(), any.to_bytes()?), ("cuda:0".parse()?, vec![1, 2]));

        let stream = CudaContext::new(0)?.default_stream();
        let mut slice = stream.clone_htod(&[3_u8, 4])?;
        for shape in [(3, 3), (usize::MAX, 2)] {
            slice = Tensor::from_cuda(slice, shape).unwrap_err().take_input().unwrap();
        }
        assert_eq!(Tensor::from_cuda(slice, (1, 2))?.to_array()?, array![[3, 4]]);
        Ok(())
    });
}

#[test]
fn a_view_is_copied_or_refused_but_never_aborts() -> Outcome {
    let matrix = array![[1_u8, 2], [3, 4]];
    let mut param = Param::from(Tensor::try_from(matrix.t())?);
    assert_eq!(param.to_bytes()?, [1, 3, 2, 4]);

    let vast = matrix.row(0).slice_move(s![..1]);
    let vast = vast.broadcast((1 << 31, 1 << 31)).unwrap();
    assert_eq!(kind(param.assign(vast)), ErrorKind::OutOfMemory);
    assert_eq!(kind(param.set_grad(vast)), ErrorKind::OutOfMemory);
    Ok(())
}

#[test]
#[cfg(target_os = "linux")]
fn the_pages_between_kept_tensors_are_released_and_their_own_are_not() -> Outcome {
    let device: Device = "native:19".parse()?;
    // A slab on the heap, and one in pages of its own. No tensor ends where a page does.
    for count in [300, 800] {
        let tensor = |n: usize| Tensor::from(Array1::from(vec![n as u8; 5000]));
        let all = (0..count).map(tensor).collect::<Vec<_>>().copy_to(device)?;
        let mut kept: Vec<_> = all.into_iter().enumerate().collect();
        for step in [5, 25, 150] {
            kept.retain(|(n, _)| n % step == 1);
            let held = device.allocated_bytes();
            assert!(step < 150 || held < count as u64 * 5000 / 4, "{held} bytes");
            for (n, tensor) in &kept {
                assert!(tensor.to_bytes()? == [*n as u8; 5000], "tensor {n} changed");
            }
        }
    }
    assert_eq!(device.allocated_bytes(), 0);
    Ok(())
}
