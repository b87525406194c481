//! Zip archives, torch files and arrays with one fault each.

use std::fs;

use paramtree::ErrorKind::{Format, Io};
use paramtree::{Checkpoint, StateDict};

use crate::build::*;
use crate::conformance::cases;
use crate::{assert_fails, data, read};

#[test]
fn a_file_that_lacks_its_end_is_called_truncated() {
    let readable = |path: &_| Checkpoint::open(path).is_ok();
    for (path, _) in cases().into_iter().filter(|(path, _)| path.is_file() && readable(path)) {
        let mut bytes = fs::read(&path).unwrap();
        // GGUF ends with up to 31 bytes of padding.
        bytes.truncate(bytes.len() - if bytes.starts_with(b"GGUF") { 31 } else { 0 });
        for len in (1..bytes.len()).step_by(bytes.len() / 40 + 1).chain([bytes.len() - 1]) {
            println!("{} cut to {len}", path.display());
            assert_fails(read(bytes[..len].into()), Format, "truncated");
        }
    }
}

#[test]
fn each_damaged_zip_archive_names_its_fault() {
    let array = npy("|u1", "4,", &[1, 2, 3, 4]);
    let (a, b) = (|| stored("a.npy", &array), || deflated("b.npy", &array));
    let cases = [
        (vec![a(), a()], "duplicate of `a.npy`"),
        (vec![a(), Member { offset: Some(0), ..b() }], "overlaps"),
        (vec![Member { offset: Some(1), ..a() }], "damaged"),
        (vec![Member { offset: Some(1 << 30), ..a() }], "damaged"),
        (vec![Member { flags: 1, ..a() }], "`a.npy` is encrypted"),
        (vec![Member { method: 12, ..a() }], "zip it again"),
        (vec![Member { len: 1000, ..a() }], "claims to hold 1000 bytes"),
        (vec![Member { len: 1 << 30, ..b() }], "claims to hold"),
        (vec![Member { packed: vec![0xff; 64], ..b() }], "`b.npy`: its compressed data is damaged"),
        (vec![Member { crc: 1, ..a() }], "CRC"),
        (vec![Member { crc: 1, ..b() }], "CRC"),
        (vec![Member { crc: 1, ..stored("s.npy", &npy("<U1", "", b"a\0\0\0")) }], "CRC"),
        (vec![stored("a/b.npy", &array), stored("a.b.npy", &array)], "both named `a.b`"),
        (vec![stored("model.safetensors", b"")], "`model.safetensors`: the file is empty"),
    ];
    for (members, part) in cases {
        assert_fails(read(zip(&members)), Format, part);
    }
    assert_eq!(read(zip(&[a(), b()])).unwrap().keys().collect::<Vec<_>>(), ["a", "b"]);
    assert!(read(zip(&[])).unwrap().is_empty());
}

#[test]
fn a_directory_record_cannot_swallow_the_next() {
    let array = npy("|u1", "", &[1]);
    let mut file = zip(&[stored("a.npy", &array), stored("b.npy", &array)]);
    let first = file.windows(4).position(|bytes| bytes == b"PK\x01\x02").unwrap();
    // The length of its comment becomes that of a whole record.
    file[first + 32] = 46 + 5;
    assert_fails(read(file), Format, "lists 1 of its 2 files");
}

#[test]
fn each_damaged_array_names_its_fault() {
    let cases = [
        (npy("<f4", "2,", &[0; 7]), "truncated"),
        (npy("<U2", "", &[0; 7]), "truncated"),
        (npy("<f4", "-1,", &[]), "header is invalid"),
        (npy("<M8", "", &[0; 8]), "dtype `<M8`"),
        (npy("<U1", "1,", &[0; 4]), "array of strings"),
        (b"\x93NUMPY\x04\0\0\0\0\0".into(), "version 4.0"),
        (b"\x93NUMPY\x01\x01\0\0\0\0".into(), "version 1.1"),
        (zip(&[stored("a.npy", &[0; 64])]), "`a.npy`: it does not start like a NumPy array"),
    ];
    for (file, part) in cases {
        assert_fails(read(file), Format, part);
    }
}

#[test]
fn each_damaged_tensor_is_named() {
    let cases = [
        (tensor("0", 13, &[4], &[1]), "`w` is truncated: it needs 17 bytes of a storage of 16"),
        (tensor("0", 0, &[2, 2], &[15, 1]), "`w` is truncated"),
        (tensor("0", i64::MAX, &[3], &[i64::MAX]), "`w` is truncated"),
        (tensor("0", -1, &[1], &[1]), "`w`: the tensor's offset"),
        (tensor("0", 0, &[-1], &[1]), "`w`: the tensor's shape"),
        (tensor("0", 8, &[2], &[-1]), "`w`: the tensor's list of strides"),
        (tensor("0", 0, &[2, 2], &[1]), "`w`: the tensor's list of strides"),
        (tensor("../0", 0, &[1], &[1]), "`w`: the file lacks the tensor's storage `../0`"),
        (call("torch._utils", "_rebuild_tensor_v2", []), "`w`: the tensor's description"),
    ];
    for (tensor, part) in cases {
        assert_fails(read(torch(&dict([(string("w"), tensor)]))), Format, part);
    }
    let last = read(torch(&tensor("0", 1, &[2, 2], &[13, 1]))).unwrap();
    assert_eq!(last[""].to_bytes().unwrap(), [1, 2, 14, 15]);
}

#[test]
fn a_storage_is_verified_whatever_views_it() {
    let data = vec![7; 5 << 18];
    let views = [
        vec![tensor("0", 5, &[], &[])],
        vec![tensor("0", 0, &[4, 4], &[1, 1 << 18])],
        vec![tensor("0", 0, &[1000], &[0])],
        // Parts of a flat buffer with wide gaps, and so many columns that the storage is held.
        (0..4).map(|n| tensor("0", n << 18, &[1 << 16], &[1])).collect(),
        (0..256).map(|n| tensor("0", n, &[1 << 12], &[256])).collect(),
    ];
    for views in views {
        for storage in [stored("a/data/0", &data), deflated("a/data/0", &data)] {
            let program = stored("a/data.pkl", &pickle(&tuple(views.clone())));
            let file = |crc| zip(&[program.clone(), Member { crc, ..storage.clone() }]);
            assert_fails(read(file(storage.crc ^ 1)), Format, "CRC");
            assert_eq!(read(file(storage.crc)).unwrap().len(), views.len());
        }
    }
}

#[test]
fn keys_that_flatten_alike_are_an_error() {
    let w = || tensor("0", 0, &[1], &[1]);
    let nested = [(string("a.b"), w()), (string("a"), dict([(string("b"), w())]))];
    assert_fails(read(torch(&dict(nested))), Format, "both named `a.b`");
    assert_fails(read(torch(&dict([(int(1), w()), (string("1"), int(0))]))), Format, "named `1`");
}

#[test]
fn an_unknown_byte_order_is_not_guessed() {
    let file = zip(&[stored("a/data.pkl", &pickle(b"}")), stored("a/byteorder", b"middle")]);
    assert_fails(read(file), Format, "`middle` is not a byte order");
}

#[test]
fn a_legacy_file_must_hold_the_storages_that_it_describes() {
    let w = tensor("0", 0, &[2], &[1]);
    let storage = |count: u64| [&count.to_le_bytes()[..], &[7; 16]].concat();
    assert_eq!(read(legacy(&w, &["0"], &storage(16))).unwrap()[""].to_bytes().unwrap(), [7, 7]);
    assert_fails(read(legacy(&w, &["0"], &storage(15))), Format, "15 elements, not 16");
    assert_fails(read(legacy(&w, &["1"], &storage(16))), Format, "list of storages");
    assert_fails(read(legacy(&w, &["0", "0"], &storage(16).repeat(2))), Format, "list of storages");
    assert_fails(read(legacy(&w, &[], &[])), Format, "lacks the tensor's storage");
}

#[test]
fn what_is_not_a_checkpoint_is_named_with_its_path() {
    assert_fails(StateDict::scan(data("nowhere.pt")), Io, "nowhere.pt");
    let config = data("checkpoints/hf-bert-single/config.json");
    assert_fails(StateDict::scan(config), Format, "config.json: this JSON is not a shard index");
    assert_fails(read(br#"{"weight_map": {}}"#.into()), Format, "opened by its own path");
}
