//! GGUF: what llama.cpp's tools wrote, our copies of it, and files that nobody should have written.

use std::fs;

use paramtree::half::bf16;
use paramtree::ndarray::{Array1, Axis, Ix2, concatenate, s};
use paramtree::{
    AnyTensor, Checkpoint, DType, DeviceResident, ErrorKind, Load, Plain, Result, Save, Source,
    StateDict, Tensor, convert,
};
use tempfile::tempdir;

use crate::capped::capped;
use crate::{assert_fails, data, read};

const ALL_TYPES: &str = "formats/gguf-block-types.gguf";
const LLAMA: &str = "formats/gguf-llama-q4-k-m.gguf";

fn contents(dict: &StateDict) -> Vec<(&str, DType, &[usize], Vec<u8>)> {
    dict.iter().map(|(key, it)| (key, it.dtype(), it.shape(), it.to_bytes().unwrap())).collect()
}

#[test]
fn a_copy_has_the_same_values_types_and_blocks() -> Result<()> {
    let copy = tempdir()?;
    let (copy, between) = (copy.path().join("copy.gguf"), copy.path().join("values.safetensors"));
    for name in [ALL_TYPES, LLAMA] {
        let (dict, original) = (StateDict::read(data(name))?, fs::read(data(name))?);
        dict.save(&copy)?;
        let back = StateDict::read(&copy)?;
        assert!(contents(&back) == contents(&dict) && back.plain_values().eq(dict.plain_values()));
        // Only the order of the values differs, so the types have the same widths.
        let sorted = |mut bytes: Vec<u8>| (bytes.sort_unstable(), bytes).1;
        assert!(sorted(fs::read(&copy)?) == sorted(original), "{name}");
    }
    convert(data(LLAMA), Save::new(&between).dtype(DType::F32))?;
    convert(&between, Save::new(&copy).dtype(DType::F16))?;
    let (copy, original) = (StateDict::scan(&copy)?, StateDict::scan(data(LLAMA))?);
    let changed = copy.plain_values().zip(original.plain_values()).filter(|(a, b)| a != b);
    assert!(changed.map(|(value, _)| value).eq([("general.file_type", &Plain::Int(1))]));
    // llama.cpp stops at a norm of any other type.
    let dtypes = ["output.weight", "output_norm.weight"].map(|key| copy[key].dtype());
    assert_eq!(dtypes, [DType::F16, DType::F32]);
    Ok(())
}

#[test]
fn a_split_set_opens_from_any_part_and_its_copy_is_one_file() -> Result<()> {
    let (folder, set) = (tempdir()?, data("formats/gguf-split"));
    let name = |part: usize| format!("sample-Q8_0-0000{part}-of-00003.gguf");
    let whole = StateDict::read(&set)?;
    assert!(contents(&StateDict::read(set.join(name(2)))?) == contents(&whole));
    convert(&set, folder.path().join("one.gguf"))?;
    assert!(contents(&StateDict::read(&folder)?) == contents(&whole));

    assert_fails(read(fs::read(set.join(name(1)))?), ErrorKind::Format, "part 1 of 3");
    let copy = |from, to| fs::copy(set.join(name(from)), folder.path().join(name(to)));
    copy(1, 1).and(copy(2, 2))?;
    assert_fails(Checkpoint::open(folder.path().join(name(1))), ErrorKind::Io, &name(3));
    copy(2, 3)?;
    assert_fails(Checkpoint::open(folder.path().join(name(1))), ErrorKind::Format, "not part 3");
    Ok(())
}

/// What `tests/data/fixtures/gguf/values.gguf` was saved from.
fn unusual() -> Result<StateDict> {
    let mut dict = StateDict::from_iter([("w", Tensor::from(Array1::from(vec![1.5_f32; 3])))]);
    dict.insert("empty", AnyTensor::zeros(DType::Q4_K, &[0, 256])?);
    dict.insert("scalar", AnyTensor::zeros(DType::I64, &[])?);
    dict.insert_value("general.alignment", 64)?;
    dict.insert_value("nested", vec![vec![-1_i64, 1 << 40], vec![]])?;
    dict.insert_value("mixed", (1, "two", None::<u8>))?;
    dict.insert_value("largest", u64::MAX)?;
    dict.insert_value("small", 7)?;
    dict.metadata_mut().insert("gguf.type.small".into(), "u16".into());
    dict.metadata_mut().insert("author".into(), "a test".into());
    Ok(dict)
}

#[test]
fn what_gguf_has_no_type_for_comes_back_too() -> Result<()> {
    let (dict, folder) = (unusual()?, tempdir()?);
    dict.save(folder.path().join("values.gguf"))?;
    for file in [folder.path().join("values.gguf"), data("fixtures/gguf/values.gguf")] {
        let back = StateDict::read(file)?;
        assert!(contents(&back) == contents(&dict) && back.plain_values().eq(dict.plain_values()));
        assert_eq!(back.metadata(), dict.metadata());
    }
    Ok(())
}

#[test]
fn a_save_refuses_what_its_format_cannot_hold() -> Result<()> {
    let folder = tempdir()?;
    for (file, key, dtype, shape, cause) in [
        ("a.gguf", "w", DType::Bool, &[2][..], "GGUF has no bool"),
        ("a.gguf", "w", DType::F32, &[1; 5], "5 axes"),
        ("a.gguf", &"w".repeat(64), DType::F32, &[1], "63 bytes"),
        ("a.gguf", "w", DType::Q4_0, &[2, 16], "cuts a q4_0 block"),
        ("a.safetensors", "w", DType::Q4_0, &[32], "save to .gguf, or expand it"),
        ("a.pt", "w", DType::F6E2M3, &[4], "save to .safetensors"),
    ] {
        let dict = StateDict::from_iter([(key, AnyTensor::zeros(dtype, shape)?)]);
        let error = dict.save(folder.path().join(file)).unwrap_err().to_string();
        assert!(error.contains(cause) && error.contains('w'), "{error}");
    }
    assert_eq!(fs::read_dir(&folder)?.count(), 0);
    Ok(())
}

#[test]
fn slices_joins_and_transposes_agree_with_those_of_the_values() -> Result<()> {
    let file = Checkpoint::open(data(ALL_TYPES))?;
    let values = |source: Source| {
        Tensor::<f32, Ix2>::try_from(file.read_as(source, DType::F32)?)?.into_array()
    };
    let other = "sample.q8_0.weight";
    for (key, stored) in &StateDict::scan(&file)? {
        let (whole, source) = (values(key.into())?, Source::key(key));
        let part = source.clone().slice(0, 3..9).slice(1, 256..);
        assert_eq!(values(part.clone())?, whole.slice(s![3..9, 256..]), "{key}");
        assert_eq!(
            values(source.clone().transpose().slice(0, 5..7))?,
            whole.t().slice(s![5..7, ..])
        );
        let joined = concatenate![Axis(1), whole, values(other.into())?];
        assert_eq!(values(Source::join(1, [key, other]))?, joined, "{key}");

        let (blocks, packed) = (file.read(key)?.blocks::<u8>()?, file.read(part)?);
        let rows = blocks.view()?.into_shape_with_order((16, 2, stored.byte_len() / 32))?;
        assert!(rows.slice(s![3..9, 1, ..]).iter().eq(&packed.to_bytes()?), "{key}");
        assert_fails(file.read(source.slice(1, 8..)), ErrorKind::Mismatch, "cuts a");

        let chunks = file.chunks(key, DType::F32, 1000)?.map(|chunk| chunk?.to_bytes());
        let chunks = chunks.collect::<Result<Vec<_>>>()?.concat();
        assert!(chunks == Tensor::from(whole).to_bytes()?, "{key}");
    }
    Ok(())
}

#[test]
fn a_large_tensor_is_the_same_through_a_load_a_state_dict_and_a_cast_on_saving() -> Result<()> {
    let (folder, sample) = (tempdir()?, Checkpoint::open(data(ALL_TYPES))?);
    let (file, cast) = (folder.path().join("a.gguf"), folder.path().join("a.safetensors"));
    let blocks = sample.read("sample.q6_k.weight")?.to_bytes()?.repeat(300);
    // The odd one shifts where the chunks of a save are cut.
    let dict = StateDict::from_iter([
        ("0", AnyTensor::zeros(DType::F32, &[1, 3])?),
        ("1", AnyTensor::from_bytes(DType::Q6_K, &[4800, 512], &blocks)?),
    ]);
    dict.save(&file)?;
    dict.save(Save::new(&cast).dtype(DType::BF16))?;
    let expected = sample.read_as("sample.q6_k.weight", DType::F32)?.to_array::<f32>()?;
    let expected = Tensor::from(expected.mapv(bf16::from_f32)).to_bytes()?.repeat(300);
    for load in [Load::new(&file), Load::new(&dict), Load::new(&cast)] {
        let mut model = vec![Tensor::<bf16, Ix2>::default(); 2];
        model.load(load)?;
        assert!(model[1].to_bytes()? == expected);
    }
    assert!(contents(&StateDict::read(&file)?) == contents(&dict));
    let mut model = vec![Tensor::<f32, Ix2>::default(); 2];
    assert_fails(model.load(Load::new(&file).exact()), ErrorKind::Mismatch, "stored as q6_k");
    Ok(())
}

fn string(text: &[u8]) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text].concat()
}

fn file(tensors: u64, values: u64, body: &[&[u8]]) -> Vec<u8> {
    [
        &b"GGUF\x03\0\0\0"[..],
        &tensors.to_le_bytes(),
        &values.to_le_bytes(),
        &body.concat(),
        &[0; 96],
    ]
    .concat()
}

fn tensor(axes: &[u64], dtype: u32, offset: u64) -> Vec<u8> {
    let rank = (axes.len() as u32).to_le_bytes();
    let axes: Vec<_> = axes.iter().flat_map(|axis| axis.to_le_bytes()).collect();
    file(1, 0, &[&string(b"w"), &rank, &axes, &dtype.to_le_bytes(), &offset.to_le_bytes()])
}

#[test]
fn hostile_headers_are_refused_quickly() {
    use ErrorKind::{Format, Limit};
    capped(|| {
        let (key, array, huge) = (string(b"k"), 9_u32.to_le_bytes(), (1_u64 << 60).to_le_bytes());
        let nested = [&array[..], &1_u64.to_le_bytes()].concat().repeat(100_000);
        let alignment = string(b"general.alignment");
        for (bytes, kind, cause) in [
            (file(1 << 60, 0, &[]), Format, "truncated"),
            (file(0, u64::MAX, &[]), Format, "truncated"),
            (file(0, 1, &[&huge]), Format, "truncated"),
            (file(0, 1, &[&key, &array, &[0; 4], &huge]), Format, "truncated"),
            (file(0, 1, &[&key, &array, &nested]), Limit, "nested"),
            (file(0, 1, &[&key, &[13, 0, 0, 0]]), Format, "13 is no GGUF type"),
            (file(0, 1, &[&string(b"\xff")]), Format, "not UTF-8"),
            (file(0, 2, &[&key, &[0; 5], &key, &[0, 0, 0, 0, 1]]), Format, "duplicate"),
            (file(0, 1, &[&alignment, &[4, 0, 0, 0], &[0; 4]]), Format, "power of two"),
            (tensor(&[1; 65], 0, 0), Limit, "65 axes"),
            (tensor(&[1 << 40; 2], 0, 0), Limit, "too large"),
            (tensor(&[u64::MAX], 2, 0), Limit, "too large"),
            (tensor(&[16, 2], 2, 0), Format, "cuts a q4_0 block"),
            (tensor(&[1], 0, u64::MAX), Format, "truncated"),
            (tensor(&[256], 15, 0), Format, "q8_k"),
            ([&b"GGUF\0\0\0\x03"[..], &[0; 16]].concat(), Format, "big-endian"),
            ([&b"GGUF\x04\0\0\0"[..], &[0; 16]].concat(), Format, "version 4"),
        ] {
            assert_fails(read(bytes), kind, cause);
        }
        let whole = fs::read(data(LLAMA)).unwrap();
        for len in (0..3000).step_by(7).chain([whole.len() - 40]) {
            assert_eq!(read(whole[..len].into()).unwrap_err().kind(), Format, "{len}");
        }
    });
}

#[test]
fn a_token_that_is_part_of_a_character_keeps_its_bytes() -> Result<()> {
    let tokens =
        [&string(b"tokens")[..], &[9, 0, 0, 0, 8, 0, 0, 0], &1_u64.to_le_bytes(), &string(b"\xe6")];
    let folder = tempdir()?;
    read(file(0, 1, &tokens))?.save(folder.path().join("a.gguf"))?;
    let expected = Plain::Seq(vec![Plain::Bytes(vec![0xe6])]);
    assert!(Checkpoint::open(&folder)?.plain_values().eq([("tokens", &expected)]));
    Ok(())
}
