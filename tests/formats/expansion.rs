//! Valid files that are far larger in memory than on disk open and read.

use paramtree::ErrorKind::Limit;
use paramtree::{Checkpoint, DType, Source, StateDict};

use crate::assert_fails;
use crate::build::*;
use crate::heap::allocated;

#[test]
fn a_compressed_mask_of_more_than_a_gibibyte_is_read() {
    let header = npy("|u1", &format!("{},", 1229 << 20), &[]);
    let file = zip(&[repeated("mask.npy", &header, &[1; 1 << 20], 1229, b"")]);
    let checkpoint = Checkpoint::from_bytes(file).unwrap();
    // The limit is checked for all of it before the first chunk. Unoptimised, the rest takes minutes.
    let first = checkpoint.chunks("mask", DType::U8, 4).unwrap().next().unwrap();
    assert_eq!(first.unwrap().to_bytes().unwrap(), [1; 4]);
}

#[test]
fn a_view_that_expands_to_two_gibibytes_is_read_without_a_copy_of_it() {
    let storage = stored("a/data/0", &vec![5; 1 << 16]);
    let view = tensor("0", 0, &[1 << 15, 1 << 16], &[0, 1]);
    let file = zip(&[stored("a/data.pkl", &pickle(&view)), storage]);
    let checkpoint = Checkpoint::from_bytes(file).unwrap();
    let (_, bytes) = allocated(|| checkpoint.chunks("", DType::U8, 1024).unwrap().next());
    assert!(bytes < 1 << 20, "allocated {bytes} bytes");

    let mut chunks = checkpoint.chunks("", DType::U8, 16 << 20).unwrap();
    assert_eq!(chunks.nth(127).unwrap().unwrap().to_bytes().unwrap(), vec![5; 16 << 20]);
    assert!(chunks.next().is_none());
}

#[test]
fn any_part_of_a_view_that_repeats_elements_is_exact() {
    let checkpoint =
        Checkpoint::from_bytes(torch(&tensor("0", 1, &[3, 4, 2], &[1, 0, 5]))).unwrap();
    let expected: Vec<u8> = (0..24).map(|n| 1 + n / 8 + n % 2 * 5).collect();
    for len in 1..=24 {
        let chunks = checkpoint.chunks("", DType::U8, len).unwrap();
        assert_eq!(Vec::from_iter(chunks.flat_map(|it| it.unwrap().to_bytes().unwrap())), expected);
    }
}

#[test]
fn thousands_of_columns_take_one_pass_over_their_matrix() {
    const COLUMNS: i64 = 8000;
    let matrix: Vec<u8> = (0..200 * COLUMNS).map(|n| (n % 251) as u8).collect();
    let views = tuple((0..COLUMNS).map(|n| tensor("0", n, &[200], &[COLUMNS])));
    let file = zip(&[stored("a/data.pkl", &pickle(&views)), stored("a/data/0", &matrix)]);
    let checkpoint = Checkpoint::from_bytes(file).unwrap();

    let all = StateDict::read(&checkpoint).unwrap();
    for n in [0, 1, 4321, 7999] {
        let column: Vec<u8> = matrix[n..].iter().step_by(COLUMNS as usize).copied().collect();
        let key = n.to_string();
        assert_eq!(all[&*key].to_bytes().unwrap(), column);
        let (alone, bytes) = allocated(|| checkpoint.read(&*key).unwrap());
        assert_eq!(alone.to_bytes().unwrap(), column);
        assert!(bytes < matrix.len() / 10, "allocated {bytes} bytes");
    }
}

#[test]
fn a_log_of_millions_of_entries_opens() {
    const ENTRIES: u32 = 2_200_000;
    // `{"step": n}` as Python pickles it, with each dict in the memo.
    let mut log = [&string("step")[..], b"q\x000]("].concat();
    for n in 0..ENTRIES {
        log.extend([&b"}r"[..], &(n + 1).to_le_bytes(), b"h\0J", &n.to_le_bytes(), b"s"].concat());
    }
    log.push(b'e');
    let checkpoint = Checkpoint::from_bytes(torch(&dict([(string("log"), log)]))).unwrap();
    assert_eq!(checkpoint.value("log.2199999.step").unwrap(), Some(ENTRIES - 1));
}

#[test]
fn looking_needs_no_limit_and_a_read_counts_only_what_it_takes() {
    let file = torch(&tensor("0", 5, &[1 << 20, 1 << 20], &[0, 0]));
    let checkpoint = Checkpoint::from_bytes(file.clone()).unwrap();
    assert_eq!(StateDict::scan(&checkpoint).unwrap()[""].shape(), [1 << 20; 2]);
    assert_eq!(checkpoint.read(Source::key("").slice(0, ..1)).unwrap().len(), 1 << 20);

    let folder = tempfile::tempdir().unwrap();
    assert_fails(checkpoint.read(""), Limit, "options().limit");
    assert_fails(checkpoint.chunks("", DType::U8, 1), Limit, "1.0 TiB");
    assert_fails(paramtree::convert(&checkpoint, &folder), Limit, "expand");

    let trusted = Checkpoint::options().limit(1 << 40).open_bytes(file).unwrap();
    let first = trusted.chunks("", DType::U8, 2).unwrap().next().unwrap();
    assert_eq!(first.unwrap().to_bytes().unwrap(), [5, 5]);
}

#[test]
fn the_limit_on_opening_can_be_raised() {
    let unfolding = [&string(&"x".repeat(3000))[..], &b"2\x86".repeat(16)].concat();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, torch(&unfolding)).unwrap();
    assert_fails(Checkpoint::open(&file), Limit, "options().limit");
    assert_eq!(Checkpoint::options().limit(1 << 30).open(&file).unwrap().plain_values().len(), 1);
}
