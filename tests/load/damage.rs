//! Files whose data is damaged, or changes under the load.

use paramtree::{
    Checkpoint, DType, DeviceResident, ErrorKind, Load, Result, Source, StateDict, Tensor, convert,
};

use crate::common::*;

#[test]
fn a_file_that_is_shortened_while_it_loads_is_an_error() -> Result<()> {
    for format in FORMATS {
        let file = File::of(&vec![Tensor::from(counting(0, &[300_000])); 3], format);
        let mut model = vec![Tensor::from(counting(1, &[300_000])); 3];
        let before = contents(&model);
        // Keys are renamed after the header is read, and before the data is.
        let load = Load::new(&file).rename_with(move |key| {
            file.set_len(2_000_000);
            key.into()
        });
        assert_says(&failure(ErrorKind::Format, model.load(load)), &[format, "truncated"]);
        assert!(contents(&model) == before);
    }
    Ok(())
}

/// Every way to read the tensor `w`, or a large part of it, must notice.
#[track_caller]
fn assert_damaged(bytes: Vec<u8>, symptom: &str) {
    let checkpoint = Checkpoint::from_bytes(bytes).unwrap();
    let (load, target) = (Load::new(&checkpoint), File::new("safetensors"));
    let halves = [Source::key("w").slice(0, 1..), Source::key("w").slice(0, ..1)];
    let results = [
        StateDict::read(&load).map(drop),
        StateDict::read(load.clone().transpose("w")).map(drop),
        checkpoint.read_as("w", DType::F64).map(drop),
        checkpoint.read(Source::join(0, halves)).map(drop),
        checkpoint.read(Source::key("w").slice(0, ..1)).map(drop),
        checkpoint.read(Source::key("w").slice(1, 3..)).map(drop),
        (checkpoint.chunks(Source::key("w").slice(0, 1..), DType::F32, 9999).unwrap())
            .try_for_each(|chunk| chunk.map(drop)),
        checkpoint.chunks("w", DType::F32, 9999).unwrap().try_for_each(|chunk| chunk.map(drop)),
        convert(load, &target),
    ];
    for result in results {
        assert_says(&failure(ErrorKind::Format, result), &["`w`", "damaged", symptom]);
    }
    assert!(!target.as_ref().exists());
}

#[test]
fn one_flipped_bit_in_a_stored_member_is_found() -> Result<()> {
    for (format, columns) in [("npz", 16), ("npz", 600_000), ("pt", 16), ("pt", 600_000)] {
        let mut stored = StateDict::from_iter([("w", Tensor::from(counting(5, &[2, columns])))]);
        stored.extend(dict([("x", &[3][..])]));
        let bytes = std::fs::read(File::of(&stored, format))?;
        let first = [5_f32.to_le_bytes(), 6_f32.to_le_bytes()].concat();
        let start = bytes.windows(8).position(|window| window == first).unwrap();
        for offset in [0, 4 * columns, 8 * columns - 4] {
            let mut bytes = bytes.clone();
            bytes[start + offset] ^= 1;
            assert_damaged(bytes, "checksum");
        }
    }
    Ok(())
}

#[test]
fn a_thin_slice_is_verified() -> Result<()> {
    let stored = StateDict::from_iter([("w", Tensor::from(counting(5, &[16, 100_000])))]);
    for format in ["pt", "npz"] {
        let mut bytes = std::fs::read(File::of(&stored, format))?;
        let middle = bytes.len() / 2;
        bytes[middle] ^= 1;
        for n in 0..16 {
            let row = Checkpoint::from_bytes(bytes.clone())?.read(Source::key("w").slice(0, n..=n));
            assert_says(&failure(ErrorKind::Format, row), &["`w`", "checksum"]);
        }
    }
    Ok(())
}

#[test]
fn one_flipped_bit_in_a_pickle_is_found() -> Result<()> {
    let mut bytes = std::fs::read(File::of(&dict([("weight", &[3][..])]), "pt"))?;
    let key = bytes.windows(6).position(|window| window == b"weight").unwrap();
    bytes[key] ^= 1;
    assert_says(&failure(ErrorKind::Format, Checkpoint::from_bytes(bytes)), &["data.pkl", "CRC"]);
    Ok(())
}

#[test]
fn a_deflated_member_is_verified_even_for_a_slice() -> Result<()> {
    let data = Tensor::from(counting(0, &[2, 50_000])).to_bytes()?;
    let bytes = deflated_npz(&npy("<f4", false, &[2, 50_000], &data), 1);
    let slice = Checkpoint::from_bytes(bytes.clone())?.read(Source::key("w").slice(0, ..1));
    assert_says(&failure(ErrorKind::Format, slice), &["checksum"]);
    assert_damaged(bytes, "checksum");
    Ok(())
}

#[test]
fn a_broken_deflate_stream_is_an_error() -> Result<()> {
    let data = Tensor::from(counting(0, &[2, 50_000])).to_bytes()?;
    let mut bytes = deflated_npz(&npy("<f4", false, &[2, 50_000], &data), 0);
    let middle = bytes.len() / 2;
    bytes[middle..][..1000].fill(0xff);
    assert_damaged(bytes, "the data at byte");
    Ok(())
}
