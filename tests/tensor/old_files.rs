//! What was written before: by ndarray, and by the first release.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use paramtree::float8::{F8E4M3, F8E5M2};
use paramtree::half::{bf16, f16};
use paramtree::ndarray::{Array, Array2, Dimension, Ix1, Ix2, arr0, array};
use paramtree::{AnyTensor, DType, Device, Element, Location, Param, Placement, Shared, Tensor};
use serde::{Deserialize, Serialize};

use crate::samples::{Format, Outcome, assert_same, sample};

fn opens<T: Element + Serialize, D: Dimension + Serialize>(array: Array<T, D>) -> Outcome {
    for format in Format::ALL {
        let param: Param<T, D> = format.trip(&array)?;
        assert_same(&param, &Tensor::from(array.clone()));
    }
    Ok(())
}

#[test]
fn ndarrays_own_form_opens_at_any_rank() -> Outcome {
    let matrix = array![[1.5_f32, -0.0, 7.038531e-26], [f32::MAX, 1e-45, 6.0]];
    opens(arr0(2.5_f64))?;
    opens(matrix.clone())?;
    opens(matrix.clone().reversed_axes())?;
    opens(matrix.into_dyn())?;
    opens(Array::<u8, _>::zeros((2, 0, 1, 1, 1, 3)))
}

#[test]
fn ndarrays_own_form_opens_for_every_primitive() -> Outcome {
    macro_rules! ends {
        ($($type:ty),+) => { $(opens(array![<$type>::MIN, 1 as $type, <$type>::MAX])?;)+ };
    }
    ends!(f64, f32, i64, i32, i16, i8, u64, u32, u16, u8);
    opens(array![true, false])
}

#[test]
fn ndarrays_own_form_opens_for_narrow_floats_as_their_crates_write_them() -> Outcome {
    fn check<T: Element, B: Serialize + Copy>(bits: [B; 2], bytes: &[u8]) -> Outcome {
        #[derive(Serialize)]
        struct Newtype<B>(B);

        for format in Format::ALL {
            let tensor: Tensor<T, Ix1> = format.trip(&Array::from_iter(bits.map(Newtype)))?;
            assert_eq!(tensor.to_bytes()?, bytes, "{format:?}");
        }
        Ok(())
    }
    check::<f16, u16>([0x3c00, 0xfc01], &[0x00, 0x3c, 0x01, 0xfc])?;
    check::<bf16, u16>([0x3f80, 0xff81], &[0x80, 0x3f, 0x81, 0xff])?;
    check::<F8E4M3, u8>([0x38, 0xff], &[0x38, 0xff])?;
    check::<F8E5M2, u8>([0x3c, 0xfd], &[0x3c, 0xfd])
}

#[test]
fn ndarrays_binary_form_keeps_nan_payloads() -> Outcome {
    let array = array![f32::from_bits(0xff80_0001), f32::INFINITY];
    for format in [Format::Postcard, Format::MessagePack] {
        let tensor: Tensor<f32, Ix1> = format.trip(&array)?;
        assert_same(&tensor, &Tensor::from(array.clone()));
    }
    Ok(())
}

#[test]
fn whole_numbers_read_as_floats() -> Outcome {
    let tensor: Tensor<f32, Ix1> = serde_json::from_str(r#"{"v":1,"dim":[2],"data":[3,-4]}"#)?;
    assert_eq!(tensor.view()?, array![3.0, -4.0]);
    Ok(())
}

#[test]
fn ndarray_refuses_our_form_and_does_not_misread_it() -> Outcome {
    let tensor = Tensor::<f32, Ix2>::zeros((2, 2))?;
    for format in Format::ALL {
        assert!(format.read::<Array2<f32>>(&format.write(&tensor)?).is_err(), "{format:?}");
    }
    Ok(())
}

/// These files are never written again: every later version has to open them as they are.
#[test]
fn the_first_releases_files_open() -> Outcome {
    for (format, stored) in [
        (Format::Json, &include_bytes!("../data/fixtures/serde-0.1.json")[..]),
        (Format::Postcard, include_bytes!("../data/fixtures/serde-0.1.postcard")),
        (Format::MessagePack, include_bytes!("../data/fixtures/serde-0.1.msgpack")),
    ] {
        let tensors: BTreeMap<String, AnyTensor> = format.read(stored)?;
        assert_eq!(tensors.len(), 15);
        for (dtype, tensor) in &tensors {
            assert_same(tensor, &sample(dtype.parse::<DType>()?));
        }
    }
    Ok(())
}

#[test]
fn a_frozen_params_stored_form_opens_and_is_what_is_written() -> Outcome {
    for (format, stored) in [
        (Format::Json, &include_bytes!("../data/fixtures/frozen.json")[..]),
        (Format::Postcard, include_bytes!("../data/fixtures/frozen.postcard")),
        (Format::MessagePack, include_bytes!("../data/fixtures/frozen.msgpack")),
    ] {
        let pair: [Param<f32, Ix1>; 2] = format.read(stored)?;
        assert_eq!(pair.each_ref().map(Param::is_trainable), [false, true]);
        assert_eq!(
            (pair[0].view()?, pair[1].view()?),
            (array![0.5, -2.0].view(), array![1.0].view())
        );
        assert_eq!(format.write(&pair)?, stored);
    }
    Ok(())
}

/// Every other type that has a serde form.
#[derive(Serialize, Deserialize)]
struct Forms {
    devices: Vec<Device>,
    dtypes: Vec<DType>,
    placement: Placement,
    location: Location,
    shared: Shared<Param<f32, Ix2>>,
}

const DEVICES: &str = "cpu cuda:1 @cupy:2 native:3 @intel64 pinned mps:0 wgpu:1 mlu:1 npu:2 musa:3";
const DTYPES: &str = "f64 f32 f16 bf16 f8_e4m3 f8_e5m2 i64 i32 i16 i8 u64 u32 u16 u8 bool";

fn placement() -> paramtree::Result<Placement> {
    let gpus = Placement::new().assign("", "cuda:0")?.assign("h.9", "cuda:1")?;
    gpus.assign("h.10", "cpu")?.offload("h.11").assign("ln_f", "native:1")
}

fn spaced(items: &[impl ToString]) -> String {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join(" ")
}

#[test]
fn the_first_releases_devices_dtypes_and_placements_open() -> Outcome {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/fixtures");
    for (format, extension) in [
        (Format::Json, "json"),
        (Format::Postcard, "postcard"),
        (Format::MessagePack, "msgpack"),
        (Format::NamedMessagePack, "named.msgpack"),
    ] {
        let forms: Forms =
            format.read(&fs::read(folder.join(format!("forms-0.1.{extension}")))?)?;
        assert_eq!([spaced(&forms.devices), spaced(&forms.dtypes)], [DEVICES, DTYPES]);
        assert_eq!((forms.placement, forms.location), (placement()?, Location::Disk));
        assert_same(&forms.shared.read(), &sample(DType::F32));
        assert!(forms.shared.read().is_trainable());
    }
    let device_map =
        Placement::from_json(&fs::read_to_string(folder.join("device_map-0.1.json"))?)?;
    assert!(device_map.iter().eq(placement()?.iter()));
    Ok(())
}

#[test]
fn dtypes_with_no_rust_type_keep_their_bytes() -> Outcome {
    let tensor = |&dtype: &DType| {
        let bytes: Vec<u8> = (0..dtype.size()).map(|n| (n * 37 + 1) as u8).collect();
        AnyTensor::from_bytes(dtype, &[1, dtype.block_len()], &bytes)
    };
    let dtypes = DType::ALL[DType::C64 as usize..=DType::NVFP4 as usize].iter();
    let tensors = dtypes.map(tensor).collect::<Result<Vec<_>, _>>()?;
    let mut copies: Vec<Vec<AnyTensor>> = vec![
        serde_json::from_str(include_str!("../data/fixtures/blocks.json"))?,
        postcard::from_bytes(include_bytes!("../data/fixtures/blocks.postcard"))?,
    ];
    for format in Format::ALL {
        copies.push(format.read(&format.write(&tensors)?)?);
    }
    for copy in copies {
        assert_eq!(copy.len(), tensors.len());
        copy.iter().zip(&tensors).for_each(|(back, tensor)| assert_same(back, tensor));
    }
    Ok(())
}
