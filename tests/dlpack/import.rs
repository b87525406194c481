//! Host tensors coming in.

use std::ptr;

use paramtree::ErrorKind::{InvalidInput, Limit, Mismatch, WrongDevice};
use paramtree::dlpack::{DlPack, Stream};
use paramtree::ndarray::array;
use paramtree::{AnyTensor, DType, DeviceResident, Tensor};

use crate::gpu::{self, Outcome};
use crate::peer::{Managed, Numbers, READ_ONLY};

#[test]
fn dense_data_is_shared_until_the_last_clone_goes() -> Outcome {
    let numbers = Numbers::new();
    // The stride of an axis of length 1 means nothing.
    let tensor = numbers.offer([&[2, 1, 3], &[3, i64::MIN, 1]], |theirs| theirs.byte_offset = 4)?;
    assert_eq!(tensor.view::<u16>()?, array![[[2, 3, 4]], [[5, 6, 7]]].into_dyn());
    assert_eq!(tensor.view::<u16>()?.as_ptr(), numbers.start.wrapping_add(2));
    let clone = tensor.clone();
    drop(tensor);
    assert!(numbers.is_lent());
    drop(clone);
    assert!(!numbers.is_lent());

    let tensor = numbers.offer([&[3, 4], &[]], |theirs| theirs.strides = ptr::null())?;
    assert_eq!(tensor.view::<u16>()?.as_ptr(), numbers.start);
    Ok(())
}

#[test]
fn a_write_reaches_the_producer_only_if_it_allows_that() -> Outcome {
    for (flags, seen) in [(0, 9), (READ_ONLY, 0)] {
        let numbers = Numbers::new();
        let offer = || numbers.offer([&[1], &[1]], |theirs| theirs.flags = flags);
        offer()?.view_mut::<u16>()?.fill(9);
        assert_eq!(numbers.first(), seen);
        offer()?.assign(array![18_u16])?;
        assert_eq!(numbers.first(), 2 * seen);

        let address = DlPack::writable(offer()?, Stream::DEFAULT)?.into_tensor()?;
        assert_eq!(address.view::<u16>()?.as_ptr() == numbers.start, flags == 0);
    }
    Ok(())
}

#[test]
fn strided_and_misaligned_data_is_copied_in_c_order() -> Outcome {
    type Case = ([&'static [i64]; 2], u64, &'static [u16]);
    let cases: [Case; 6] = [
        ([&[3, 2], &[1, 3]], 0, &[0, 3, 1, 4, 2, 5]),
        ([&[2, 2], &[6, 2]], 2, &[1, 3, 7, 9]),
        ([&[2, 3], &[-4, 1]], 16, &[8, 9, 10, 4, 5, 6]),
        ([&[2, 2], &[-1, -3]], 22, &[11, 8, 10, 7]),
        ([&[2, 3], &[0, 1]], 0, &[0, 1, 2, 0, 1, 2]),
        ([&[2], &[1]], 1, &[0x100, 0x200]),
    ];
    for (layout, offset, expected) in cases {
        let numbers = Numbers::new();
        let tensor = numbers.offer(layout, |theirs| theirs.byte_offset = offset)?;
        assert_eq!(tensor.view::<u16>()?.as_slice(), Some(expected));
        assert!(!numbers.is_lent());
    }
    Ok(())
}

#[test]
fn a_bool_byte_above_one_is_mended_in_a_copy() -> Outcome {
    let numbers = Numbers::new();
    let bools = |len, stride| numbers.offer([&[len], &[stride]], |theirs| theirs.dtype = [6, 8]);
    assert_eq!(bools(4, 1)?.view::<bool>()?.as_ptr().cast(), numbers.start);
    assert_eq!(bools(5, 1)?.view::<bool>()?.mapv(u8::from), array![0, 0, 1, 0, 1].into_dyn());
    assert_eq!(bools(4, 2)?.view::<bool>()?.mapv(u8::from), array![0, 1, 1, 1].into_dyn());
    assert_eq!(numbers.offer([&[3], &[1]], |_| ())?.view::<u16>()?[2], 2);
    Ok(())
}

#[test]
fn what_cannot_be_read_is_refused_and_deleted() {
    let numbers = Numbers::new();
    let refused = |layout: [&[i64]; 2], adjust: fn(&mut Managed)| {
        let kind = numbers.offer(layout, adjust).unwrap_err().kind();
        assert!(!numbers.is_lent());
        kind
    };
    let plain: [&[i64]; 2] = [&[3], &[1]];
    assert_eq!(refused(plain, |theirs| theirs.version = [2, 0]), InvalidInput);
    assert_eq!(refused(plain, |theirs| theirs.rank = -1), InvalidInput);
    assert_eq!(refused(plain, |theirs| theirs.data = ptr::null_mut()), InvalidInput);
    assert_eq!(refused(plain, |theirs| theirs.byte_offset = u64::MAX), InvalidInput);
    assert_eq!(refused(plain, |theirs| theirs.lanes = 2), Mismatch);
    assert_eq!(refused(plain, |theirs| theirs.dtype = [5, 32]), Mismatch);
    assert_eq!(refused(plain, |theirs| theirs.device = [10, 0]), WrongDevice);
    assert_eq!(refused(plain, |theirs| theirs.device = [2, -1]), WrongDevice);
    assert_eq!(refused([&[-3], &[1]], |_| ()), InvalidInput);
    assert_eq!(refused([&[3], &[i64::MAX]], |_| ()), InvalidInput);
    assert_eq!(refused([&[1; 65], &[1; 65]], |_| ()), Limit);
    // SAFETY: a null pointer is allowed.
    assert!(unsafe { DlPack::from_raw(ptr::null_mut(), Stream::DEFAULT) }.is_err());
}

#[test]
fn values_from_any_device_are_assigned_to_the_producers_memory() {
    gpu::test(|_| {
        let numbers = Numbers::new();
        let mut import = numbers.offer([&[1], &[1]], |_| ())?;
        for (value, from) in (1_u16..).zip(["cuda:0", "pinned", "native:1", "cpu"]) {
            import.assign(Tensor::from(array![value]).copy_to(from)?)?;
            assert_eq!(numbers.first(), value, "from {from}");
        }
        import.assign(import.clone())?;
        assert_eq!(import.view::<u16>()?.as_ptr(), numbers.start);

        let clone = import.clone();
        import.assign(array![9_u16])?;
        assert_eq!([clone.to_bytes()?, import.to_bytes()?], [[4, 0], [9, 0]]);
        Ok(())
    });
}

#[test]
fn assigning_an_import_to_another_tensor_does_not_detach_it() -> Outcome {
    let shared = AnyTensor::from(array![7_u16]);
    for mut other in [AnyTensor::lazy(DType::U16, &[1]), shared.clone()] {
        let numbers = Numbers::new();
        let mut import = numbers.offer([&[1], &[1]], |_| ())?;
        other.assign(&import)?;
        import.assign(array![9_u16])?;
        assert_eq!((numbers.first(), other.view::<u16>()?[0]), (9, 0));
    }
    Ok(())
}
