//! HDF5 files that Keras, Chainer and h5py wrote, and damaged and hostile ones.

mod build;

use std::fs;

use paramtree::ErrorKind::{Format, Limit};
use paramtree::{Checkpoint, DType, Load, Source, StateDict};

use self::build::{Builder, NOWHERE, zlib};
use crate::capped::capped;
use crate::frameworks::{self, assert_refused, counting_reads};
use crate::heap::allocated;
use crate::{assert_fails, data, read};

#[test]
fn real_files_give_their_expected_result() {
    frameworks::check_cases("hdf5", 8);
}

#[test]
fn every_cut_of_a_file_is_called_truncated() {
    for name in ["formats/keras-bf16.weights.h5", "frameworks/h5-chunks-latest.h5"] {
        let file = fs::read(data(name)).unwrap();
        for len in (1..200).chain((200..file.len()).step_by(97)) {
            assert_fails(read(file[..len].into()), Format, "truncated");
        }
    }
}

#[test]
fn no_mutant_panics() {
    frameworks::check_mutants("hdf5");
}

#[test]
fn a_filter_that_is_not_known_fails_a_read_by_its_name() {
    let checkpoint = Checkpoint::open(data("frameworks/h5-objects-latest.h5")).unwrap();
    let unreadable: Vec<_> = checkpoint.unreadable().map(|(key, _)| key).collect();
    assert_eq!(
        unreadable,
        ["elsewhere", "lzf", "opaque", "raw_file", "records", "scaled", "virtual"]
    );
    let others = unreadable.into_iter().filter(|&key| key != "lzf");
    let error = StateDict::read(others.fold(Load::new(&checkpoint), Load::ignore)).unwrap_err();
    assert!(error.to_string().contains("the filter `lzf`"), "{error}");
}

#[test]
fn damage_to_a_header_or_a_chunk_is_found_by_its_checksum() {
    let file = fs::read(data("frameworks/h5-chunks-latest.h5")).unwrap();
    let with_flipped = |part: &[u8], after: usize| {
        let mut file = file.clone();
        let place = file.windows(part.len()).position(|window| window == part).unwrap();
        file[place + after] ^= 1;
        read(file)
    };
    for signature in [b"OHDR", b"FAHD", b"FADB", b"EAIB", b"EASB", b"BTLF", b"BTIN", b"FRHP"] {
        assert_fails(with_flipped(signature, 12), Format, "fails its checksum");
    }
    let bytes = read(file.clone()).unwrap()["odd_bytes"].to_bytes().unwrap();
    let error = with_flipped(&bytes[..3], 1).unwrap_err().to_string();
    assert!(error.starts_with("`odd_bytes`") && error.ends_with("fails its checksum"), "{error}");
}

/// A matrix of bytes in deflated chunks, each of which is filled with its own number.
fn numbered_chunks([rows, columns]: [u64; 2], chunk: [u32; 2]) -> Vec<u8> {
    let mut file = Builder::new();
    let streams: Vec<_> =
        (0..=255).map(|n| zlib(&vec![n; (chunk[0] * chunk[1]) as usize])).collect();
    let starts = |len, chunk_len: u32| (0..len).step_by(chunk_len as usize);
    let corners =
        starts(rows, chunk[0]).flat_map(|a| starts(columns, chunk[1]).map(move |b| [a, b]));
    let chunks: Vec<_> = (corners.zip(streams.iter().cycle()))
        .map(|(corner, stream)| (corner, file.add(stream), stream.len()))
        .collect();
    let leaves: Vec<_> = chunks.chunks(10_000).map(|chunks| file.chunk_leaf(chunks)).collect();
    let tree = file.chunk_node(1, &leaves);
    let dataset = file.dataset([rows, columns], chunk, tree);
    file.finish(dataset)
}

fn assert_numbered(bytes: &[u8], columns: usize, [chunk_rows, chunk_columns]: [usize; 2]) {
    for (row, bytes) in bytes.chunks(columns).enumerate() {
        let first = row / chunk_rows * columns.div_ceil(chunk_columns);
        for (n, part) in bytes.chunks(chunk_columns).enumerate() {
            assert_eq!(part, vec![(first + n) as u8; part.len()], "row {row}, chunk {n}");
        }
    }
}

#[test]
fn very_many_chunks_are_each_fetched_once() {
    capped(|| {
        for chunk in [[1, 1], [2, 1], [200, 1]] {
            let (checkpoint, reads) = counting_reads(numbered_chunks([200, 250], chunk));
            reads.take();
            let bytes = checkpoint.read("w").unwrap().to_bytes().unwrap();
            assert_eq!(reads.take().len(), 50_000 / chunk[0] as usize);
            assert_numbered(&bytes, 250, chunk.map(|len| len as usize));
        }
    });
}

#[test]
fn threads_share_a_chunked_dataset_and_decode_few_chunks_twice() {
    let (checkpoint, reads) = counting_reads(numbered_chunks([9001, 1000], [70, 300]));
    reads.take();
    assert_numbered(&checkpoint.read("w").unwrap().to_bytes().unwrap(), 1000, [70, 300]);
    // There are 129 bands of four chunks, and two places where the parts of 4 MiB meet.
    assert_eq!(reads.take().len(), 4 * (129 + 2));
}

#[test]
fn a_chunked_dataset_streams_in_little_memory() {
    let checkpoint = Checkpoint::from_bytes(numbered_chunks([8000, 1000], [100, 300])).unwrap();
    let mut parts = checkpoint.chunks("w", DType::U8, 100_000).unwrap();
    for _ in 0..3 {
        let (part, bytes) = allocated(|| parts.next().unwrap().unwrap());
        assert_eq!(part.shape(), [100_000]);
        assert!(bytes < 1 << 20, "allocated {bytes} bytes");
    }
}

#[test]
fn a_slice_fetches_only_the_chunks_of_its_rows() {
    let (checkpoint, reads) = counting_reads(numbered_chunks([100, 10], [10, 5]));
    reads.take();
    let rows = checkpoint.read(Source::key("w").slice(0, 39..41)).unwrap();
    assert_eq!(rows.to_bytes().unwrap(), [[6; 5], [7; 5], [8; 5], [9; 5]].concat());
    assert_eq!(reads.take().len(), 4);
}

/// A dataset `w` whose index lists one stored `stream` at each of `corners`.
fn one_stream(shape: [u64; 2], chunk: [u32; 2], stream: &[u8], corners: &[[u64; 2]]) -> Vec<u8> {
    let mut file = Builder::new();
    let start = file.add(stream);
    let chunks: Vec<_> = corners.iter().map(|&corner| (corner, start, stream.len())).collect();
    let tree = file.chunk_leaf(&chunks);
    let dataset = file.dataset(shape, chunk, tree);
    file.finish(dataset)
}

#[test]
fn a_chunk_that_is_not_what_its_index_says_is_damage() {
    let cases: [(_, &[_], _); 5] = [
        (zlib(&[1; 5]), &[[0, 0]], "holds 5 bytes and should hold 4"),
        (zlib(&[1; 1 << 20]), &[[0, 0]], "does not inflate"),
        (zlib(&[1; 4])[..8].into(), &[[0, 0]], "does not inflate"),
        (zlib(&[1; 4]), &[[1, 0]], "off the grid"),
        (zlib(&[1; 4]), &[[2, 0], [2, 0]], "chunk 2 is listed twice"),
    ];
    for (stream, corners, cause) in cases {
        assert_fails(read(one_stream([4, 4], [2, 2], &stream, corners)), Format, cause);
    }
}

#[test]
fn hostile_chunks_cannot_inflate_without_bound() {
    capped(|| {
        let (stream, huge) = (zlib(&[0; 1 << 20]), u32::MAX);
        let file = one_stream([1, 1], [huge, 1 << 20], &stream, &[[0, 0]]);
        assert_refused(file, Format, "cannot hold", 1);
        assert_refused(one_stream([1, 1], [huge, huge], &stream, &[]), Limit, "too large", 1);
        let corners: Vec<_> = (0..10_000).map(|row| [row, 0]).collect();
        let file = one_stream([10_000, 1], [1, 1 << 20], &stream, &corners);
        assert_refused(file, Format, "its chunks overlap", 4);
    });
}

#[test]
fn a_filter_is_undone_only_once() {
    let mut file = Builder::new();
    let dataset = file.dataset_deflated(2, [1, 1], [1, 1], NOWHERE);
    let checkpoint = Checkpoint::from_bytes(file.finish(dataset)).unwrap();
    let cause = "dataset that is encoded with one filter twice over";
    assert_eq!(checkpoint.unreadable().collect::<Vec<_>>(), [("w", cause)]);
}

#[test]
fn what_chunks_hold_past_the_edge_counts_towards_the_limit_on_reading() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("wide.h5");
    fs::write(&path, numbered_chunks([4, 1], [1, 1000])).unwrap();
    let read_within = |limit| StateDict::read(Checkpoint::options().limit(limit).open(&path)?);
    assert_fails(read_within(3999), Limit, "expand");
    assert_eq!(read_within(4000).unwrap()["w"].to_bytes().unwrap(), [0, 1, 2, 3]);
}

#[test]
fn hostile_fill_values_cannot_take_memory_or_time_without_bound() {
    let one_chunk = |len| one_stream([len, len], [1, 1], &zlib(&[7]), &[[len - 1, len - 2]]);
    capped(|| {
        let checkpoint = Checkpoint::from_bytes(one_chunk(1 << 20)).unwrap();
        assert_fails(StateDict::read(checkpoint), Limit, "expand");
        // A step for each of these chunks would pass the cap on time.
        let bytes = read(one_chunk(1 << 14)).unwrap()["w"].to_bytes().unwrap();
        assert_eq!(bytes[(1 << 28) - 3..], [0, 7, 0]);
    });
}

#[test]
fn hostile_groups_cannot_nest_or_unfold_without_bound() {
    let nested = |names: &[&str], depth: usize| {
        let mut file = Builder::new();
        let mut inner = file.dataset([1, 1], [1, 1], NOWHERE);
        for _ in 0..depth {
            inner = file.group(&names.iter().map(|&name| (name, inner)).collect::<Vec<_>>());
        }
        file.finish(inner)
    };
    capped(|| {
        assert_eq!(read(nested(&["a", "b"], 3)).unwrap().ties().count(), 7);
        assert_refused(nested(&["a"], 10_000), Limit, "nested", 1);
        assert_refused(nested(&["a", "b"], 60), Limit, "unfolds", 512);
    });
}

#[test]
fn hostile_indexes_and_headers_cannot_loop_or_unfold_without_bound() {
    let with_tree = |tree: &dyn Fn(&mut Builder) -> u64| {
        let mut file = Builder::new();
        let tree = tree(&mut file);
        let dataset = file.dataset([1, 1], [1, 1], tree);
        file.finish(dataset)
    };
    let shared = |levels: u8| {
        with_tree(&|file| {
            let leaf = file.chunk_leaf(&[]);
            (1..=levels).fold(leaf, |below, level| file.chunk_node(level, &[below, below]))
        })
    };
    capped(|| {
        let circle = with_tree(&|file| file.chunk_node(1, &[file.next_address()]));
        assert_refused(circle, Format, "not one level below", 1);
        assert_refused(shared(60), Limit, "unfolds", 512);
        assert_refused(shared(200), Limit, "levels", 1);

        let mut file = Builder::new();
        let header = file.header_that_continues_in_itself();
        assert_refused(file.finish(header), Format, "circle", 1);
    });
}
