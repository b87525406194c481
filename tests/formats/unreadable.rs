//! All tensor data in a file has a key, or is named as unreadable.

use paramtree::Checkpoint;

use crate::build::*;
use crate::data;

fn unreadable(file: Vec<u8>) -> Vec<String> {
    let checkpoint = Checkpoint::from_bytes(file).unwrap();
    let mut keys: Vec<_> = checkpoint.unreadable().map(|(key, _)| key.to_owned()).collect();
    keys.sort();
    keys
}

#[test]
fn data_without_a_key_is_named_and_a_reference_to_keyed_data_is_not() {
    let expected = "net.back net.mean stages.<__main__.Stage> storage";
    for name in ["unusual/pt-hidden.pt", "unusual/pt-hidden-legacy.pt"] {
        assert_eq!(unreadable(std::fs::read(data(name)).unwrap()).join(" "), expected);
    }
}

#[test]
fn a_storage_that_nothing_leads_to_is_named() {
    let program = stored("a/data.pkl", &pickle(&tensor("0", 0, &[16], &[1])));
    let storages =
        [("a/data/0", 16), ("a/data/1", 16), ("a/data/empty", 0), ("a/data/.DS_Store", 9)];
    let members = storages.map(|(name, len)| stored(name, &vec![0; len]));
    assert_eq!(unreadable(zip(&[&[program], &members[..]].concat())), ["data/1"]);

    let popped = [tensor("0", 0, &[16], &[1]), b"0N".into()].concat();
    let storage = [&16_u64.to_le_bytes()[..], &[7; 16]].concat();
    assert_eq!(unreadable(legacy(&popped, &["0"], &storage)), ["data/0"]);
}

#[test]
fn a_checkpoint_inside_an_archive_is_named() {
    let others = [stored("a/ema.safetensors", b"?"), stored("a/notes.txt", b"?")];
    for own in [stored("a/data.pkl", &pickle(b"}")), stored("w.npy", &npy("|u1", "", &[1]))] {
        assert_eq!(unreadable(zip(&[&[own], &others[..]].concat())), ["a/ema.safetensors"]);
    }
}

#[test]
fn a_second_save_to_one_open_file_is_named() {
    for file in [npy("|u1", "2,", &[1, 2]), legacy(b"}", &[], &[])] {
        assert_eq!(unreadable(file.repeat(2)), ["<appended>"]);
    }
}

#[test]
fn an_object_array_without_arrays_holds_no_tensor_data() {
    let file = std::fs::read(data("unusual/np-zip64.npz")).unwrap();
    assert_eq!(unreadable(file), ["records"]);
}

#[test]
fn a_place_without_a_key_hides_data_only_if_no_key_covers_its_own_bytes() {
    let view = |offset, shape: &[i64], strides: &[i64]| tensor("0", offset, shape, strides);
    let beside = |keyed: Vec<Vec<u8>>, held| {
        let keyed = keyed.into_iter().zip(0..).map(|(view, n)| (string(&format!("w{n}")), view));
        let content = dict(keyed.chain([(call("m", "Key", []), held)]));
        unreadable(zip(&[stored("a/data.pkl", &pickle(&content)), stored("a/data/0", &[0; 16])]))
    };
    let (front, transposed) = (view(0, &[2, 4], &[4, 1]), view(0, &[4, 2], &[1, 4]));
    assert_eq!(beside(vec![front.clone(), transposed], view(8, &[8], &[1])), ["<m.Key>"]);
    assert!(beside(vec![front.clone()], front).is_empty());

    let (even, odd) = (view(0, &[8], &[2]), view(1, &[7], &[2]));
    assert!(beside(vec![even.clone()], even.clone()).is_empty());
    assert_eq!(beside(vec![even], odd), ["<m.Key>"]);
}
