//! What serde writes, and that it comes back.

use std::collections::BTreeMap;

use paramtree::half::{bf16, f16};
use paramtree::ndarray::{Array1, Ix1, Ix2, array};
use paramtree::{AnyTensor, DType, Device, DeviceResident, Element, Param, Tensor};
use serde::{Deserialize, Serialize};

use crate::gpu;
use crate::samples::{Format, Outcome, assert_same, for_each_element, from_bits, sample};

#[test]
fn every_dtype_keeps_its_bits_in_every_format_and_as_every_leaf() -> Outcome {
    fn check<T: Element>() -> Outcome {
        let tensor = sample(T::DTYPE);
        for format in Format::ALL {
            let typed: Tensor<T, Ix2> = format.trip(&tensor)?;
            let param: Param<T> = format.trip(&typed)?;
            assert_same(&format.trip(&param)?, &tensor);
        }
        Ok(())
    }
    for_each_element!(check);
    Ok(())
}

#[test]
fn scalars_and_empty_tensors_keep_their_shapes() -> Outcome {
    for shape in [&[][..], &[0], &[3, 0, 2], &[1; 64]] {
        let tensor = from_bits(DType::I16, shape, vec![7; shape.iter().product()]);
        for format in Format::ALL {
            assert_same(&format.trip(&tensor)?, &tensor);
        }
    }
    Ok(())
}

#[test]
fn json_keeps_every_8_and_16_bit_float() -> Outcome {
    for dtype in [DType::F16, DType::BF16, DType::F8E4M3, DType::F8E5M2] {
        let count = 1 << (8 * dtype.size());
        let tensor = from_bits(dtype, &[count], 0..count as u64);
        assert_same(&Format::Json.trip(&tensor)?, &tensor);
    }
    Ok(())
}

#[test]
fn json_keeps_f32_and_f64_bit_for_bit() -> Outcome {
    // Read as the nearest `f64` and then narrowed, the shortest decimal of this one is off by one.
    let awkward = [7.038531e-26, -7.038531e-26, f32::MAX].map(|x: f32| x.to_bits().into());
    let scattered = (0..20_000).map(|n: u64| n.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    for dtype in [DType::F32, DType::F64] {
        let tensor = from_bits(dtype, &[20_003], scattered.clone().chain(awkward));
        for format in [Format::Json, Format::JsonValue] {
            assert_same(&format.trip(&tensor)?, &tensor);
        }
    }
    Ok(())
}

#[test]
fn json_is_numbers_with_words_for_the_rest() -> Outcome {
    let [nan, signalling] = [0x7fc0_0000, 0xff80_0001].map(f32::from_bits);
    let tensor =
        Tensor::from(array![[0.1, -0.0, f32::INFINITY], [f32::NEG_INFINITY, nan, signalling]]);
    assert_eq!(
        serde_json::to_string(&tensor)?,
        r#"{"v":101,"dim":[2,3],"data":[0.1,-0.0,"inf","-inf","NaN","NaN:0xff800001"]}"#
    );
    Ok(())
}

#[test]
fn binary_formats_hold_the_raw_bytes() -> Outcome {
    let tensor = Tensor::from(Array1::from_iter(u32::MAX - 1000..u32::MAX));
    for format in [Format::Postcard, Format::MessagePack, Format::NamedMessagePack] {
        let stored = format.write(&tensor)?;
        assert!(stored.ends_with(&tensor.to_bytes()?) && stored.len() < 4000 + 32, "{format:?}");
    }
    Ok(())
}

#[test]
fn named_fields_come_in_any_order() -> Outcome {
    let tensor = sample(DType::BF16);
    let json = serde_json::to_value(&tensor)?;
    let packed = Format::MessagePack.write(&tensor)?;
    // After the array's own byte come two for `v`, three for `dim`, and then `data`.
    let fields = [("v", &packed[1..3]), ("dim", &packed[3..6]), ("data", &packed[6..])];
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        let fields = order.map(|n| fields[n]);
        let text = fields.map(|(name, _)| format!(r#""{name}":{}"#, json[name])).join(",");
        assert_same(&serde_json::from_str(&format!("{{{text}}}"))?, &tensor);

        let mut map = vec![0x83];
        for (name, value) in fields {
            map.extend([&rmp_serde::to_vec(name)?, value].concat());
        }
        assert_same(&rmp_serde::from_slice(&map)?, &tensor);
    }
    Ok(())
}

#[test]
fn tensors_come_back_from_behind_flatten_and_untagged() -> Outcome {
    #[derive(Serialize, Deserialize)]
    #[serde(untagged)]
    enum Weight {
        Brain(Tensor<bf16>),
        Half(Tensor<f16>),
    }

    #[derive(Serialize, Deserialize)]
    struct Layer {
        #[serde(flatten)]
        weights: BTreeMap<String, Weight>,
    }

    let weight = Weight::Half(sample(DType::F16).try_into()?);
    let layer = Layer { weights: [("weight".to_owned(), weight)].into() };
    for format in [Format::Json, Format::NamedMessagePack] {
        let Weight::Half(back) = &format.trip::<Layer>(&layer)?.weights["weight"] else {
            panic!("{format:?} read f16 as bf16");
        };
        assert_same(back, &sample(DType::F16));
    }
    Ok(())
}

#[test]
fn raw_bytes_that_were_transcoded_to_json_still_open() -> Outcome {
    let tensor: Tensor<u16, Ix1> = serde_json::from_str(r#"{"v":212,"dim":[2],"data":[1,0,0,1]}"#)?;
    assert_eq!(tensor.view()?, array![1, 256]);
    Ok(())
}

#[test]
fn a_param_is_stored_without_its_gradient() -> Outcome {
    let mut param = Param::from(array![1.0_f32, 2.0]);
    param.set_grad(Tensor::from(array![3.0, 4.0]))?;
    let back: Param<f32, Ix1> = Format::Json.trip(&param)?;
    assert_same(&back, &param);
    assert!(back.grad().is_none());
    Ok(())
}

#[test]
fn any_device_writes_the_same_and_reading_gives_the_cpu() {
    gpu::test(|_| {
        for spec in ["native:1", "@intel64", "pinned", "cuda:0"] {
            let _ambient = spec.parse::<Device>()?.make_ambient();
            let mut tensor = sample(DType::F32);
            tensor.to_device(spec)?;
            for format in Format::ALL {
                assert_eq!(format.write(&tensor)?, format.write(&sample(DType::F32))?);
                assert_eq!(format.trip::<AnyTensor>(&tensor)?.device(), Device::CPU);
            }
        }
        Ok(())
    });
}

#[test]
fn tensors_inside_a_persistent_value_come_back_from_a_checkpoint() -> Outcome {
    #[derive(DeviceResident, Default)]
    struct Run {
        #[resident(persistent)]
        history: Vec<AnyTensor>,
    }

    let folder = tempfile::tempdir()?;
    let path = folder.path().join("run.safetensors");
    Run { history: DType::ALL[..=DType::Bool as usize].iter().copied().map(sample).collect() }
        .save(&path)?;
    let mut back = Run::default();
    back.load(&path)?;
    for (n, &dtype) in DType::ALL[..=DType::Bool as usize].iter().enumerate() {
        assert_same(&back.history[n], &sample(dtype));
    }
    Ok(())
}
