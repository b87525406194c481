//! What a load puts in a leaf.

use paramtree::half::{bf16, f16};
use paramtree::ndarray::{Array1, Ix1, Ix2, arr1};
use paramtree::{
    AnyTensor, Checkpoint, DType, DeviceResident, ErrorKind, Load, Param, Result, StateDict, Tensor,
};

use crate::common::*;

#[test]
fn every_usual_way_to_name_a_checkpoint_loads() -> Result<()> {
    let stored = linears([""]);
    let file = File::of(&stored, "safetensors");
    let (path, checkpoint) = (file.as_ref(), Checkpoint::open(&file)?);
    let text = path.to_str().unwrap();
    let loads: [Load; 11] = [
        text.into(),
        text.to_owned().into(),
        (&text.to_owned()).into(),
        path.into(),
        path.to_owned().into(),
        path.parent().unwrap().into(),
        (&checkpoint).into(),
        checkpoint.into(),
        Checkpoint::from_bytes(std::fs::read(path)?)?.into(),
        (&stored).into(),
        stored.clone().into(),
    ];
    for load in loads {
        let mut linear = Linear::default();
        std::thread::scope(|scope| scope.spawn(|| linear.load(load)).join().unwrap())?;
        assert_eq!(contents(&linear), contents(&stored));
    }
    Ok(())
}

#[test]
fn every_dtype_and_size_keeps_its_bits() -> Result<()> {
    let mut stored = StateDict::new();
    for &dtype in &DType::ALL[..=DType::Bool as usize] {
        for len in [0, 1, 63, 256, 70_001] {
            let mask = if dtype == DType::Bool { 1 } else { 255 };
            let bytes: Vec<_> =
                (0..len * dtype.size()).map(|n| (n * 7 + n / 251) as u8 & mask).collect();
            stored.insert(format!("{dtype}.{len}"), AnyTensor::from_bytes(dtype, &[len], &bytes)?);
        }
    }
    for format in ["safetensors", "pt"] {
        let file = File::of(&stored, format);
        let mut model = StateDict::scan(&file)?;
        model.load(Load::new(&file).exact())?;
        assert!(contents(&model) == contents(&stored), "{format}");
    }
    Ok(())
}

#[test]
fn leaves_are_filled_on_their_own_devices() -> Result<()> {
    let stored = linears(["0.", "1."]);
    let mut model = [Linear::lazy(2, 3), Linear::default()];
    model[1].to_device("native:11")?;
    model.load(File::of(&stored, "safetensors").as_ref())?;
    assert_eq!(model.each_ref().map(|l| l.bias.device().to_string()), ["cpu", "native:11"]);
    assert_eq!(contents(&model), contents(&stored));
    Ok(())
}

#[test]
fn a_default_leaf_takes_any_shape_of_its_rank() -> Result<()> {
    let mut any_rank = vec![Tensor::<f32>::default()];
    any_rank.load(dict([("0", &[2, 3, 4][..])]))?;
    assert_eq!(any_rank[0].shape(), [2, 3, 4]);

    let result = vec![Tensor::<f32, Ix2>::default()].load(dict([("0", &[2, 3, 4][..])]));
    assert_says(&failure(ErrorKind::Mismatch, result), &["[2, 3, 4]", "has rank 2"]);
    Ok(())
}

#[test]
fn floats_are_cast_and_reported() -> Result<()> {
    let values = counting(0, &[200_000]).mapv(|n| n / 7.0);
    let stored = vec![Tensor::from(values.clone()); 3];
    for from in
        [Load::new(Checkpoint::open(File::of(&stored, "npz"))?), stored.state_dict()?.into()]
    {
        let mut model = <(Tensor<bf16>, Tensor<f32>, Tensor<f64>)>::default();
        let report = model.load(from)?;
        assert_eq!(model.0.view()?, values.mapv(bf16::from_f32));
        assert_eq!(model.2.view()?, values.mapv(f64::from));
        let casts = [("0", DType::F32, DType::BF16), ("2", DType::F32, DType::F64)];
        assert_eq!(report.casts().collect::<Vec<_>>(), casts);
        assert_eq!(report.bytes(), 200_000 * (2 + 4 + 8));
    }
    Ok(())
}

#[test]
fn a_value_that_does_not_fit_names_its_key_and_file() -> Result<()> {
    let file = File::of(&(Tensor::from(arr1(&[1_i64, 300])), Tensor::from(arr1(&[1e6_f32]))), "pt");
    let mut wide = <(Tensor<i16>, Tensor<bf16>)>::default();
    wide.load(&file)?;
    assert_eq!(wide.0.view()?, arr1(&[1, 300]).into_dyn());

    let result = <(Tensor<u8>, Tensor<f32>)>::default().load(&file);
    assert_says(&failure(ErrorKind::Mismatch, result), &["`0`", "model.pt", "300"]);
    let result = <(Tensor<i64>, Tensor<f16>)>::default().load(&file);
    assert_says(&failure(ErrorKind::Mismatch, result), &["`1`", "model.pt", "f16"]);
    Ok(())
}

#[test]
fn exact_forbids_casts_and_nothing_turns_floats_into_integers() {
    let stored = dict([("0", &[2][..])]);
    let result = vec![Tensor::<f64>::default()].load(Load::new(&stored).exact());
    assert_says(&failure(ErrorKind::Mismatch, result), &["f32", "f64", "without .exact()"]);
    let result = vec![Tensor::<i32>::default()].load(&stored);
    assert_says(&failure(ErrorKind::Mismatch, result), &["f32, which cannot be cast", "i32"]);
}

#[test]
fn a_stored_bool_above_one_becomes_true() -> Result<()> {
    let alone = Checkpoint::from_bytes(npy("|b1", false, &[4], &[0, 1, 2, 255]))?;
    assert_eq!(alone.read("")?.to_bytes()?, [0, 1, 1, 1]);

    // Neighbours that fill their slots would otherwise share one read, straight into memory.
    let masks = vec![Tensor::from(Array1::from_elem(256, false)); 2];
    let mut bytes = std::fs::read(File::of(&masks, "safetensors"))?;
    bytes.iter_mut().rev().take(512).for_each(|byte| *byte = 7);
    let masks = StateDict::read(Checkpoint::from_bytes(bytes)?)?;
    assert_eq!([masks["0"].to_bytes()?, masks["1"].to_bytes()?], [[1; 256]; 2]);
    Ok(())
}

#[test]
fn transient_leaves_and_gradients_are_left_alone() -> Result<()> {
    #[derive(DeviceResident)]
    struct Attention {
        weight: Param<f32, Ix1>,
        #[resident(transient)]
        cache: Tensor<f32, Ix1>,
    }
    let mut model = Attention { weight: arr1(&[5.0, 5.0]).into(), cache: arr1(&[9.0]).into() };
    model.weight.set_grad(Tensor::from(arr1(&[3.0, 4.0])))?;

    model.load(dict([("weight", &[2][..])]))?;
    assert_eq!(model.weight.view()?, arr1(&[0.0, 1.0]));
    assert_eq!(model.weight.grad().unwrap().view()?, arr1(&[3.0, 4.0]));
    assert_eq!(model.cache.view()?, arr1(&[9.0]));

    let result = model.load(dict([("weight", &[2][..]), ("cache", &[1])]));
    assert_says(&failure(ErrorKind::Mismatch, result), &[r#".ignore("cache")"#]);
    Ok(())
}

#[test]
fn a_lazy_tensor_cannot_be_loaded_from() -> Result<()> {
    let lazy = Linear::lazy(2, 3).state_dict()?;
    assert_says(&failure(ErrorKind::Unfilled, Linear::default().load(lazy)), &["`weight`"]);
    Ok(())
}
