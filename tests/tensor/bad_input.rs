//! What serde refuses.

use paramtree::half::{bf16, f16};
use paramtree::ndarray::{Ix1, Ix2};
use paramtree::{AnyTensor, DType, Element, Param, Tensor};

use crate::samples::{Format, Outcome, for_each_element, sample};

#[test]
fn no_dtype_is_read_as_another() -> Outcome {
    fn check<T: Element>() -> Outcome {
        for &stored in &DType::ALL[..=DType::Bool as usize] {
            for format in Format::ALL {
                let read = format.read::<Tensor<T>>(&format.write(&sample(stored))?);
                assert_eq!(read.is_ok(), stored == T::DTYPE, "{stored} as {}", T::DTYPE);
            }
        }
        Ok(())
    }
    for_each_element!(check);
    let error = Format::MessagePack.trip::<Tensor<bf16>>(&sample(DType::F16)).unwrap_err();
    assert_eq!(error.to_string(), "the stored tensor is f16, not bf16");
    Ok(())
}

#[test]
fn another_rank_is_an_error() -> Outcome {
    for format in Format::ALL {
        assert!(format.read::<Param<f32, Ix1>>(&format.write(&sample(DType::F32))?).is_err());
    }
    let ndarrays = r#"{"v":1,"dim":[2],"data":[1.0,2.0]}"#;
    let error = serde_json::from_str::<Tensor<f32, Ix2>>(ndarrays).unwrap_err();
    assert!(error.to_string().contains("[2]"), "{error}");
    Ok(())
}

#[test]
fn each_fault_in_json_is_named() {
    let many_axes = format!(r#"{{"v":101,"dim":{:?},"data":[1]}}"#, [1; 65]);
    for (json, cause) in [
        (r#"{"v":101,"dim":[3],"data":[1,2]}"#, "needs 3 elements, but `data` has 2"),
        (r#"{"v":101,"dim":[1],"data":[1,2]}"#, "needs 1 elements, but `data` has 2"),
        (r#"{"v":201,"dim":[1],"data":[1,2,3]}"#, "needs 4 bytes, but `data` has 3"),
        (r#"{"v":101,"dim":[1000000,1000000000],"data":[]}"#, "but `data` has 0"),
        (r#"{"v":101,"dim":[4294967296,4294967296],"data":[]}"#, "too large"),
        (r#"{"v":101,"dim":[-1],"data":[]}"#, "-1"),
        (&many_axes, "at most 64 axes"),
        (r#"{"v":2,"dim":[],"data":[1]}"#, "`v` is 2"),
        (r#"{"v":1,"dim":[],"data":[1]}"#, "does not name its dtype"),
        (r#"{"dim":[],"data":[1]}"#, "missing field `v`"),
        (r#"{"v":101,"data":[1]}"#, "missing field `dim`"),
        (r#"{"v":101,"dim":[]}"#, "missing field `data`"),
        (r#"{"v":101,"dim":[],"data":[1],"v":107}"#, "duplicate field `v`"),
        (r#"{"v":101,"dim":[],"data":[1],"order":"F"}"#, "unknown field `order`"),
        (r#"{"v":101,"dim":[],"data":[null]}"#, "null"),
        (r#"{"v":101,"dim":[],"data":[[1]]}"#, "sequence"),
        (r#"{"v":101,"dim":[],"data":[{"x":1}]}"#, "map"),
        (r#"{"v":101,"dim":[],"data":["one"]}"#, "one"),
        (r#"{"v":101,"dim":[],"data":[true]}"#, "true is not of type f32"),
        (r#"{"v":101,"dim":[],"data":["NaN:0x1"]}"#, "NaN:0x1 is not of type f32"),
        (r#"{"v":102,"dim":[],"data":["NaN:0x17e00"]}"#, "is not of type f16"),
        (r#"{"v":101,"dim":[],"data":[1e39]}"#, "1e39 does not fit in f32"),
        (r#"{"v":104,"dim":[],"data":["inf"]}"#, "inf does not fit in f8_e4m3"),
        (r#"{"data":[256],"v":113,"dim":[]}"#, "256 does not fit in u8"),
        (r#"{"v":107,"dim":[],"data":[1.5]}"#, "1.5 is not of type i32"),
        (r#"{"v":114,"dim":[],"data":[2]}"#, "2 is not of type bool"),
    ] {
        let error = serde_json::from_str::<AnyTensor>(json).unwrap_err().to_string();
        assert!(error.contains(cause), "{json}: {error}");
    }
}

#[test]
fn an_f32_array_is_not_read_as_the_bits_of_halves() {
    let json = r#"{"v":1,"dim":[1],"data":[1.0]}"#;
    assert!(serde_json::from_str::<Tensor<f16>>(json).is_err());
}

#[test]
fn a_cut_off_input_is_an_error() -> Outcome {
    for format in Format::ALL {
        let stored = format.write(&sample(DType::F16))?;
        for len in 0..stored.len() {
            assert!(format.read::<AnyTensor>(&stored[..len]).is_err(), "{format:?}, {len} bytes");
        }
    }
    Ok(())
}

#[test]
fn a_claimed_length_allocates_nothing() -> Outcome {
    // In postcard a length is a plain number, so these claim an exabyte and then end.
    let huge = 1_usize << 60;
    assert!(Format::Postcard.trip::<Tensor<u8, Ix1>>(&(1_u8, huge, huge)).is_err());
    assert!(Format::Postcard.trip::<Tensor<u8>>(&(1_u8, huge)).is_err());
    assert!(Format::Postcard.trip::<Tensor<u8>>(&(213_u8, vec![huge], huge)).is_err());
    Ok(())
}

#[test]
fn a_bool_byte_above_1_reads_as_true() -> Outcome {
    let tensor: Tensor<bool> =
        Format::Postcard.trip(&(214_u8, vec![3_usize], vec![0_u8, 2, 255]))?;
    assert_eq!(tensor.to_bytes()?, [0, 1, 1]);
    Ok(())
}

#[test]
fn a_lazy_tensor_cannot_be_written() {
    for tensor in [Tensor::<f32, Ix1>::lazy(3), Tensor::default()] {
        let error = serde_json::to_string(&tensor).unwrap_err();
        assert_eq!(error.to_string(), tensor.to_bytes().unwrap_err().to_string());
    }
}
