//! MessagePack files that Flax wrote, and damaged and hostile ones.

use std::fs;

use paramtree::Checkpoint;
use paramtree::ErrorKind::{Format, Limit};

use crate::capped::capped;
use crate::frameworks::{self, assert_refused, counting_reads};
use crate::{assert_fails, data, read};

/// A marker with a length of 32 bits, and what follows.
fn sized(marker: u8, len: usize, content: &[u8]) -> Vec<u8> {
    [&[marker][..], &(len as u32).to_be_bytes(), content].concat()
}

fn text(text: &str) -> Vec<u8> {
    rmp_serde::to_vec(text).unwrap()
}

fn map<K: AsRef<str>>(items: impl IntoIterator<Item = (K, Vec<u8>)>) -> Vec<u8> {
    let items: Vec<_> =
        items.into_iter().map(|(key, item)| [text(key.as_ref()), item].concat()).collect();
    sized(0xdf, items.len(), &items.concat())
}

fn extension(code: u8, content: &[u8]) -> Vec<u8> {
    sized(0xc9, content.len(), &[&[code], content].concat())
}

fn array(shape: &[i64], dtype: &str, bytes: &[u8]) -> Vec<u8> {
    let shape = rmp_serde::to_vec(shape).unwrap();
    extension(1, &[vec![0x93], shape, text(dtype), sized(0xc6, bytes.len(), bytes)].concat())
}

/// A file with a vector `w` of `len` elements in these chunks.
fn chunked<K: AsRef<str>>(len: u8, chunks: impl IntoIterator<Item = (K, Vec<u8>)>) -> Vec<u8> {
    let (mark, shape) = (("__msgpack_chunked_array__", vec![0xc3]), map([("0", vec![0xcc, len])]));
    map([("w", map([mark, ("shape", shape), ("chunks", map(chunks))]))])
}

#[test]
fn real_files_give_their_expected_result() {
    frameworks::check_cases("flax-msgpack", 4);
}

#[test]
fn every_cut_of_a_file_is_called_truncated() {
    let file = fs::read(data("frameworks/flax-chunked.msgpack")).unwrap();
    (1..file.len()).for_each(|len| assert_fails(read(file[..len].into()), Format, "truncated"));
}

#[test]
fn no_mutant_panics() {
    frameworks::check_mutants("flax-msgpack");
}

#[test]
fn opening_steps_over_the_data() {
    let large = || array(&[1 << 20], "uint8", &[7; 1 << 20]);
    let (checkpoint, reads) = counting_reads(map([("a", large()), ("b", large())]));
    assert!(reads.take().iter().sum::<usize>() < 16 << 10);
    assert_eq!(checkpoint.read("b").unwrap().to_bytes().unwrap(), [7; 1 << 20]);
}

#[test]
fn chunks_are_joined_by_their_numbers() {
    let byte = |n: u8| array(&[1], "uint8", &[n]);
    let file = chunked(3, [("2", byte(12)), ("0", byte(10)), ("1", byte(11))]);
    assert_eq!(read(file).unwrap()["w"].to_bytes().unwrap(), [10, 11, 12]);
}

#[test]
fn damage_is_named_with_its_key() {
    let (byte, in_w) = (|| array(&[1], "uint8", &[1]), |item| map([("w", item)]));
    let cases = [
        (in_w(array(&[2], "float32", &[0; 4])), "needs 8 bytes, and has 4"),
        (in_w(array(&[-1], "float32", &[])), "header is damaged"),
        (in_w(extension(2, &[0x92, 1, 2, 3])), "does not take the 4 bytes"),
        (in_w(vec![0xc1]), "starts no item"),
        (in_w(vec![0xa1, 0xff]), "not UTF-8"),
        (chunked(3, [("0", byte()), ("1", byte())]), "shape [3] and 2 elements"),
        (chunked(2, [("0", byte()), ("2", byte())]), "not numbered from 0"),
        (chunked(2, [("0", byte()), ("1", array(&[1], "int8", &[1]))]), "of one dtype"),
        (chunked::<&str>(0, []), "chunked array is damaged"),
    ];
    for (file, cause) in cases {
        assert_fails(read(file.clone()), Format, cause);
        assert_fails(read(file), Format, "`w`: ");
    }
}

#[test]
fn data_that_is_not_read_is_reported() {
    let file = map([("w", extension(9, b"data"))]);
    let checkpoint = Checkpoint::from_bytes(file.repeat(2)).unwrap();
    let second = ("<appended>", "second Flax checkpoint after the end of the first");
    let unreadable: Vec<_> = checkpoint.unreadable().collect();
    assert_eq!(unreadable, [("w", "MessagePack extension of type 9"), second]);
    assert_fails(read([file, b"junk".into()].concat()), Format, "ends at byte");
}

#[test]
fn hostile_lengths_allocate_nothing() {
    capped(|| {
        for marker in [0xc6, 0xc9, 0xdb, 0xdd, 0xdf] {
            let file = map([("w", sized(marker, u32::MAX as usize, &[1]))]);
            assert_refused(file, Format, "truncated", 1);
        }
        assert_refused(map([("w", array(&[1; 65], "uint8", &[1]))]), Limit, "65 axes", 1);
        assert_refused(map([("w", array(&[1 << 40; 2], "uint8", &[]))]), Limit, "too large", 1);
    });
}

#[test]
fn hostile_trees_cannot_nest_or_unfold_without_bound() {
    capped(|| {
        assert_refused(b"\x81\xa1a".repeat(500_000), Limit, "nested", 1);
        assert_refused(map([("w", vec![0x91; 1 << 20])]), Limit, "nested", 1);

        let empty = |n: usize| (n.to_string(), array(&[0], "uint8", &[]));
        let below_a_long_key = map([("x".repeat(500_000), map((0..10_000).map(empty)))]);
        assert_refused(map([("w", below_a_long_key)]), Limit, "unfolds", 1024);
        assert_refused(chunked(0, (0..5000).map(empty)), Limit, "4096 chunks", 16);
    });
}
