//! Small files that ask for unbounded memory, depth or time, or to have code run.

use std::fs;

use paramtree::ErrorKind::{self, Format, Limit};
use paramtree::{Checkpoint, Device, DeviceResident, Placement, StateDict};

use crate::build::*;
use crate::capped::capped;
use crate::heap::allocated;
use crate::{assert_fails, read};

/// Opening `file` fails, having allocated at most `mib` in all.
#[track_caller]
pub fn assert_refused(file: Vec<u8>, kind: ErrorKind, part: &str, mib: usize) {
    assert!(file.len() < 2 << 20, "the file itself is large");
    let (opened, bytes) = allocated(|| Checkpoint::from_bytes(file));
    assert_fails(opened, kind, part);
    assert!(bytes <= mib << 20, "allocated {bytes} bytes");
}

/// `file` opens, and reading it fails, having allocated at most `mib` in all.
#[track_caller]
fn assert_unread(file: Vec<u8>, mib: usize) {
    let (result, bytes) = allocated(|| StateDict::read(Checkpoint::from_bytes(file).unwrap()));
    assert_fails(result, Limit, "expand");
    assert!(bytes <= mib << 20, "allocated {bytes} bytes");
}

/// Doubles what is on the stack `times` over, at two bytes each.
pub fn doubled(opcodes: &[u8], times: usize) -> Vec<u8> {
    [opcodes, &b"2\x86".repeat(times)].concat()
}

#[test]
fn a_call_is_reported_and_the_tensor_beside_it_loads() {
    let folder = tempfile::tempdir().unwrap();
    let made = folder.path().join("made");
    let payload = call("os", "mkdir", [string(made.to_str().unwrap())]);
    let file = torch(&dict([(string("x"), payload), (string("w"), tensor("0", 3, &[], &[]))]));
    let checkpoint = Checkpoint::from_bytes(file).unwrap();
    assert_eq!(checkpoint.skipped().collect::<Vec<_>>(), [("x", "os.mkdir")]);
    assert_eq!(checkpoint.read("w").unwrap().to_bytes().unwrap(), [3]);
    assert!(!made.exists());
}

#[test]
fn shared_references_cannot_unfold_without_bound() {
    capped(|| {
        let long = "x".repeat(100_000);
        let seeds = [
            string(&long),
            tensor("0", 0, &[1], &[1]),
            call(&long, "Unknown", []),
            dict([(string(&long), tensor("0", 0, &[1], &[1]))]),
        ];
        for seed in seeds {
            assert_refused(torch(&doubled(&seed, 60)), Limit, "unfolds", 512);
        }
    });
}

#[test]
fn shared_tuples_cannot_unfold_without_bound() {
    capped(|| assert_refused(torch(&doubled(b"N", 60)), Limit, "unfolds", 512));
}

#[test]
fn searching_objects_for_data_cannot_take_time_without_bound() {
    capped(|| {
        let hidden = doubled(&tensor("0", 0, &[1], &[1]), 60);
        let checkpoint =
            Checkpoint::from_bytes(torch(&dict([(call("m", "Key", []), hidden.clone())]))).unwrap();
        let unreadable: Vec<_> = checkpoint.unreadable().collect();
        assert_eq!(unreadable, [("<m.Key>", "tensor under a dict key of type m.Key")]);
        assert_refused(torch(&call("m", "Box", [hidden])), Limit, "unfolds", 768);

        let long = [b"(", &tensor("0", 0, &[1], &[1])[..], &b"N".repeat(100_000), b"tq\0"].concat();
        let boxes = tuple(vec![call("m", "Box", [b"h\0".into()]); 50_000]);
        assert_fails(Checkpoint::from_bytes(torch(&[long, boxes].concat())), Limit, "unfolds");
    });
}

#[test]
fn deep_nesting_is_a_limit_and_not_a_stack_overflow() {
    capped(|| {
        let tuples = [&b"N"[..], &b"\x85".repeat(1_000_000)].concat();
        assert_refused(torch(&tuples), Limit, "nested", 64);
        let lists = [b"]".repeat(100_000), b"a".repeat(99_999)].concat();
        assert_refused(torch(&lists), Limit, "nested", 64);
        let keys = [b"}".repeat(100_000), b"Ns".repeat(99_999)].concat();
        assert_refused(torch(&keys), Limit, "nested", 64);
    });
}

#[test]
fn the_deepest_key_can_be_planned_and_a_deeper_one_is_a_limit() {
    capped(|| {
        let file = |key: String| torch(&dict([(string(&key), tensor("0", 0, &[], &[]))]));
        assert_refused(file(".".repeat(256)), Limit, "256 parts", 1);
        assert_refused(file("a.".repeat(500_000)), Limit, "256 parts", 16);

        let mut deepest = read(file(vec!["a".repeat(100); 256].join("."))).unwrap();
        let placement = Placement::fit(&deepest, &[(Device::CPU, 256)]).unwrap();
        assert_eq!(deepest.place(&placement).unwrap().len(), 1);
    });
}

#[test]
fn large_tensors_do_not_raise_the_limit_on_a_pickle() {
    capped(|| {
        let many = repeated("a/data.pkl", b"\x80\x02(", &b"]".repeat(1 << 20), 8, b"t.");
        let padded = zip(&[many, stored("a/data/0", &vec![0; 16 << 20])]);
        assert_fails(Checkpoint::from_bytes(padded), Limit, "the pickle unfolds");
    });
}

#[test]
fn a_list_that_holds_itself_is_passed_over() {
    capped(|| {
        let checkpoint = Checkpoint::from_bytes(torch(b"]2a")).unwrap();
        assert_eq!(checkpoint.skipped().collect::<Vec<_>>(), [("0", "circular reference")]);
    });
}

#[test]
fn lengths_are_not_believed() {
    capped(|| {
        assert_refused(torch(b"\x8e\xff\xff\xff\xff\xff\xff\xff\x7f"), Format, "truncated", 1);
        assert_refused(torch(b"Nr\xff\xff\xff\x7f"), Format, "memo", 1);
        assert_refused(legacy(b"X\xff\xff\xff\x7f", &[], &[]), Format, "truncated", 1);
        assert_refused(npy("<f4", "1000000000000,", &[]), Format, "truncated", 1);
        assert_refused(npy("<f4", "4294967296, 4294967296", &[]), Limit, "too large", 1);
        assert_refused(npy("<U1000000000000", "", &[]), Format, "truncated", 1);
        assert_refused(b"\x93NUMPY\x02\0\xff\xff\xff\xff".into(), Limit, "npy header", 1);
        assert_refused(torch(&tensor("0", 0, &[1; 65], &[1; 65])), Limit, "65 axes", 1);
    });
}

#[test]
fn strides_cannot_expand_a_file_without_bound() {
    capped(|| {
        assert_unread(torch(&tensor("0", 0, &[1 << 20, 1 << 20], &[0, 0])), 1);
        let many = (0..16).map(|offset| tensor("0", offset, &[300 << 20], &[0]));
        assert_unread(torch(&tuple(many)), 1);
        let uncountable = (0..16).map(|offset| tensor("0", offset, &[1 << 62], &[0]));
        assert_refused(torch(&tuple(uncountable)), Limit, "expand", 1);

        let mask = read(torch(&tensor("0", 5, &[1024, 1024], &[0, 0]))).unwrap();
        assert_eq!(mask[""].to_bytes().unwrap(), vec![5; 1 << 20]);
    });
}

#[test]
fn strided_views_cannot_reread_a_storage_without_bound() {
    capped(|| {
        let storage = stored("a/data/0", &vec![7; 1 << 20]);
        // Each has four elements, and its rows interleave over half of the storage.
        let file = |count| {
            let views = (0..count).map(|n| tensor("0", n, &[2, 2], &[1 << 18, 1 << 18]));
            zip(&[deflated("a/data.pkl", &pickle(&tuple(views))), storage.clone()])
        };
        let (views, bytes) = allocated(|| read(file(20_000)).unwrap());
        assert_eq!(views["19999"].to_bytes().unwrap(), [7; 4]);
        assert!(bytes < 256 << 20, "allocated {bytes} bytes");
    });
}

/// A file of about 250 KB whose pickle is `part` over and over, for 16 MiB.
fn inflating_pickle(part: &[u8]) -> Vec<u8> {
    let part = part.repeat((1 << 20) / part.len());
    let pickle = repeated("a/data.pkl", b"\x80\x02(N", &part, 16, b"t.");
    zip(&[pickle, stored("a/data/0", &[0; 230_000])])
}

#[test]
fn a_deflated_pickle_cannot_fill_the_stack() {
    capped(|| {
        for part in [&b"N"[..], b"\x94", b"("] {
            assert_refused(inflating_pickle(part), Limit, "unfolds", 512);
        }
    });
}

#[test]
fn a_deflated_pickle_cannot_make_objects_without_bound() {
    capped(|| {
        for part in [&b"]"[..], b"]Na", b"N\x85"] {
            assert_refused(inflating_pickle(part), Limit, "unfolds", 512);
        }
    });
}

#[test]
fn a_dict_that_is_its_own_key_is_not_copied_at_every_level() {
    capped(|| {
        let wrapped = b"ccollections\nOrderedDict\nh\0\x85RN".repeat(90);
        let file = torch(&[b"}q\0(", &wrapped[..], &b"N".repeat(1 << 20), b"u"].concat());
        assert_refused(file, Limit, "unfolds", 768);
    });
}

#[test]
fn a_long_key_is_not_copied_for_each_item_below_it() {
    capped(|| {
        let items = [b"(", &tensor("0", 0, &[], &[])[..], &b"2".repeat(500_000), b"t"].concat();
        assert_refused(
            torch(&dict([(string(&"k".repeat(500_000)), items)])),
            Limit,
            "unfolds",
            512,
        );
    });
}

#[test]
fn a_value_stored_as_text_counts_at_its_parsed_size() {
    capped(|| {
        let text = format!("[{}0]", "[[[[0]]]],".repeat(10_000));
        let values = (0..1000).map(|n| (string(&format!("paramtree.value.{n}")), b"h\0".into()));
        let file = torch(&[&string(&text), &b"q\0"[..], &dict(values)].concat());
        assert_refused(file, Limit, "unfolds", 512);

        let (head, part) = (br#"{"paramtree.value.a": "["#, b"0,".repeat(1 << 19));
        let records = repeated("a/paramtree.json", head, &part, 90, br#"0]"}"#);
        assert_refused(zip(&[stored("a/data.pkl", &pickle(b"}")), records]), Limit, "unfolds", 1);
    });
}

#[test]
fn bytes_count_as_the_list_that_they_may_be_read_as() {
    capped(|| {
        let bytes = repeated("a/data.pkl", b"\x80\x03B\0\0\0\x01", &[0; 1 << 20], 16, b".");
        assert_refused(zip(&[bytes]), Limit, "unfolds", 64);
    });
}

#[test]
fn the_texts_of_an_archive_share_one_limit() {
    capped(|| {
        // What follows the one character is inflated too, for the checksum.
        let text = repeated("", &npy("<U1", "", &[]), &[0; 1 << 20], 64, b"");
        let texts = (0..8).map(|n| Member { name: format!("{n}.npy"), ..text.clone() });
        assert_refused(zip(&Vec::from_iter(texts)), Limit, "unfolds", 256);
    });
}

#[test]
fn compression_cannot_expand_tensors_without_bound() {
    capped(|| {
        let header = npy("|u1", &format!("{},", 1_u64 << 30), &[]);
        let zeros = repeated("", &header, &[0; 1 << 20], 1 << 10, b"");
        let members = (0..5).map(|n| Member { name: format!("{n}.npy"), ..zeros.clone() });
        assert_unread(zip(&Vec::from_iter(members)), 1);

        // The views are small, and what must be inflated for them is not.
        let storages = (0..5).map(|n| Member { name: format!("a/data/{n}"), ..zeros.clone() });
        let views = pickle(&tuple((0..5).map(|n| tensor(&n.to_string(), 0, &[], &[]))));
        assert_unread(zip(&Vec::from_iter(storages.chain([stored("a/data.pkl", &views)]))), 1);
    });
}

#[test]
fn views_cannot_inflate_one_storage_without_bound() {
    capped(|| {
        let file = |offset: i64, storage| {
            let views = (0..1000).map(|n| tensor("0", offset + n, &[], &[]));
            zip(&[deflated("a/data.pkl", &pickle(&tuple(views))), storage])
        };
        let zeros = repeated("a/data/0", b"", &[0; 1 << 20], 8, b"");
        assert_eq!(read(file(7 << 20, zeros)).unwrap().len(), 1000);

        let mut padded = deflated("a/data/0", &[0; 1000]);
        let empty_block = b"\0\0\0\xff\xff";
        padded.packed.splice(..0, empty_block.repeat(200_000));
        assert_eq!(read(file(0, padded)).unwrap().len(), 1000);
    });
}

#[test]
fn a_scalar_that_is_listed_many_times_is_inflated_once() {
    #[derive(DeviceResident)]
    struct Run {
        #[resident(persistent)]
        k: Vec<u8>,
    }

    capped(|| {
        let last = tensor("0", (8 << 20) - 1, &[], &[]);
        let list = [b"(", &last[..], &b"2".repeat(19_999), b"t"].concat();
        let storage = repeated("a/data/0", b"", &[7; 1 << 20], 8, b"");
        let file = zip(&[stored("a/data.pkl", &pickle(&dict([(string("k"), list)]))), storage]);
        let (checkpoint, mut run) = (Checkpoint::from_bytes(file).unwrap(), Run { k: Vec::new() });
        assert_eq!(checkpoint.value("k").unwrap(), Some(vec![7_u8; 20_000]));
        run.load(checkpoint).unwrap();
        assert_eq!(run.k, [7; 20_000]);
    });
}

#[test]
fn members_cannot_share_their_compressed_bytes() {
    capped(|| {
        let first = repeated("0.npy", &npy("|u1", "16777216,", &[]), &[0; 1 << 20], 16, b"");
        let others =
            (1..100).map(|n| Member { name: format!("{n}.npy"), offset: Some(0), ..first.clone() });
        let members: Vec<_> = [first.clone()].into_iter().chain(others).collect();
        assert_refused(zip(&members), Format, "overlaps", 1);
    });
}

#[test]
fn shards_share_one_limit() {
    capped(|| {
        let folder = tempfile::tempdir().unwrap();
        let mut weight_map = serde_json::Map::new();
        for name in (0..200).map(|n| n.to_string()) {
            // 2 KB that unfold to 64 MB.
            let value = doubled(&string(&"x".repeat(2000)), 15);
            fs::write(folder.path().join(&name), torch(&dict([(string(&name), value)]))).unwrap();
            weight_map.insert(name.clone(), name.into());
        }
        let index = folder.path().join("pytorch_model.bin.index.json");
        fs::write(index, serde_json::json!({ "weight_map": weight_map }).to_string()).unwrap();
        Checkpoint::open(folder.path().join("0")).unwrap();
        assert_fails(StateDict::scan(&folder), Limit, "unfolds");
    });
}

#[test]
#[cfg(unix)]
fn an_index_cannot_name_one_file_many_times() {
    capped(|| {
        let folder = tempfile::tempdir().unwrap();
        let pairs = ["a", "b"].map(|key| (string(key), tensor("0", 0, &[], &[])));
        fs::write(folder.path().join("one"), torch(&dict(pairs))).unwrap();
        fs::hard_link(folder.path().join("one"), folder.path().join("two")).unwrap();
        let index = folder.path().join("pytorch_model.bin.index.json");
        fs::write(index, r#"{"weight_map": {"a": "one", "b": "two"}}"#).unwrap();
        assert_fails(StateDict::scan(&folder), Format, "`one` and `two` are one file");
    });
}

#[test]
fn nesting_in_an_index_or_a_device_map_is_no_stack_overflow() {
    capped(|| {
        let deep = "[".repeat(500_000) + &"]".repeat(500_000);
        let folder = tempfile::tempdir().unwrap();
        let index = format!(r#"{{"a": {deep}, "metadata": {{"b": {deep}}}, "weight_map": {{}}}}"#);
        fs::write(folder.path().join("model.safetensors.index.json"), index).unwrap();
        assert!(StateDict::scan(&folder).unwrap().is_empty());
        let placement = paramtree::Placement::from_json(&format!(r#"{{"a": {deep}, "": "cpu"}}"#));
        assert_eq!(placement.unwrap().iter().len(), 1);
    });
}

#[test]
fn the_most_that_a_small_pickle_may_unfold_to_can_be_read() {
    capped(|| {
        let file = |times| torch(&doubled(&string(&"x".repeat(3000)), times));
        assert_refused(file(16), Limit, "unfolds", 256);
        assert_eq!(read(file(15)).unwrap().plain_values().len(), 1);
    });
}
