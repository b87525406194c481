//! What the specifications allow, and today's NumPy and PyTorch do not write.

use paramtree::{Checkpoint, DType};

use crate::build::*;
use crate::read;

#[test]
fn a_dtype_may_be_a_letter_or_a_name() {
    for (descr, dtype) in [
        ("<d", DType::F64),
        ("e", DType::F16),
        ("b", DType::I8),
        ("?", DType::Bool),
        ("=Q", DType::U64),
        ("float32", DType::F32),
        ("uint16", DType::U16),
    ] {
        assert_eq!(read(npy(descr, "1,", &[0; 8])).unwrap()[""].dtype(), dtype, "{descr}");
    }
    assert_eq!(read(npy(">h", "", &[1, 2])).unwrap()[""].to_bytes().unwrap(), [2, 1]);
    for unknown in ["l", "bfloat16"] {
        assert!(read(npy(unknown, "", &[0; 8])).is_err(), "{unknown}");
    }
}

#[test]
fn a_name_that_is_not_utf8_is_in_code_page_437() {
    let array = npy("|u1", "", &[1]);
    let mut file = zip(&[stored("###.npy", &array), stored("é.npy", &array)]);
    while let Some(name) = file.windows(3).position(|bytes| bytes == b"###") {
        file[name..][..3].copy_from_slice(b"\x80\xe1\xff");
    }
    assert_eq!(read(file).unwrap().keys().collect::<Vec<_>>(), ["Çß\u{a0}", "é"]);
}

#[test]
fn the_count_of_members_may_wrap_without_zip64() {
    let mut members: Vec<_> = (0..1 << 16).map(|n| stored(&format!("{n}/"), b"")).collect();
    members.push(stored("a.npy", &npy("|u1", "", &[1])));
    assert_eq!(read(zip(&members)).unwrap().len(), 1);
}

#[test]
fn a_numpy_scalar_from_python_2_is_read_whatever_its_bytes() {
    // The bytes of the first happen to be valid UTF-8.
    for number in [2.0_f64, 0.1] {
        let dtype =
            [call("numpy", "dtype", [string("f8")]), tuple([int(3), string("<")]), b"b".into()];
        let data = [&b"U\x08"[..], &number.to_le_bytes()].concat();
        let scalar = call("numpy.core.multiarray", "scalar", [dtype.concat(), data]);
        let checkpoint = Checkpoint::from_bytes(torch(&dict([(string("best"), scalar)]))).unwrap();
        assert_eq!(checkpoint.value("best").unwrap(), Some(number));
    }
}

#[test]
fn a_tensor_that_numpy_holds_is_reported_as_a_tensor() {
    let tensor = call("torch._utils", "_rebuild_device_tensor_from_numpy", []);
    let checkpoint = Checkpoint::from_bytes(torch(&dict([(string("w"), tensor)]))).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let error = paramtree::convert(checkpoint, &folder).unwrap_err();
    assert!(error.to_string().contains("`w` cannot be read"), "{error}");
}

#[test]
fn an_array_in_an_archive_needs_no_extension() {
    let array = npy("|u1", "2,", &[3, 4]);
    let file = zip(&[stored("a", &array), deflated("b", &array), stored("notes", b"hi")]);
    let dict = read(file).unwrap();
    assert_eq!(dict.keys().collect::<Vec<_>>(), ["a", "b"]);
    assert_eq!(dict["b"].to_bytes().unwrap(), [3, 4]);
}

#[test]
fn a_directory_may_start_at_the_offset_that_spells_the_end_signature() {
    let array = stored("a.npy", &npy("|u1", "1,", &[9]));
    let taken = 30 + array.name.len() + array.packed.len() + 30 + "pad".len();
    let padding = vec![0; u32::from_le_bytes(*b"PK\x05\x06") as usize - taken];
    let file = zip(&[array, stored("pad", &padding)]);
    assert!(file.ends_with(b"PK\x05\x06\0\0"));
    assert_eq!(read(file).unwrap()["a"].to_bytes().unwrap(), [9]);
}
