//! ONNX models that the `onnx` package wrote, and damaged and hostile ones.

use std::fs;
use std::path::Path;

use paramtree::ErrorKind::{Format, Io, Limit};
use paramtree::{Checkpoint, DType, Result, StateDict};

use crate::capped::capped;
use crate::frameworks::{self, assert_refused, counting_reads};
use crate::{assert_fails, data, read};

const F32: u64 = 1;
const U8: u64 = 2;
const I16: u64 = 5;
const F4: u64 = 23;

const FLOAT_DATA: u64 = 4;
const INT32_DATA: u64 = 5;
const RAW_DATA: u64 = 9;

fn varint(number: u64) -> Vec<u8> {
    match number {
        ..0x80 => vec![number as u8],
        _ => [vec![number as u8 | 0x80], varint(number >> 7)].concat(),
    }
}

fn integer(field: u64, number: u64) -> Vec<u8> {
    [varint(field << 3), varint(number)].concat()
}

fn delimited(field: u64, bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let bytes = bytes.as_ref();
    [&varint(field << 3 | 2), &varint(bytes.len() as u64), bytes].concat()
}

/// A graph's field for one initialiser, with `data` as its last fields.
fn tensor(name: &str, data_type: u64, shape: &[u64], data: &[u8]) -> Vec<u8> {
    let shape = shape.iter().flat_map(|&len| integer(1, len)).collect();
    delimited(5, [shape, integer(2, data_type), delimited(8, name), data.into()].concat())
}

/// An initialiser of two bytes in another file.
fn external(name: &str, location: &str, offset: &str) -> Vec<u8> {
    let pair = |name, text| delimited(13, [delimited(1, name), delimited(2, text)].concat());
    tensor(
        name,
        U8,
        &[2],
        &[pair("location", location), pair("offset", offset), integer(14, 1)].concat(),
    )
}

/// A graph's field for a node that holds `graph`.
fn subgraph(output: &str, graph: &[u8]) -> Vec<u8> {
    delimited(1, [delimited(2, output), delimited(5, delimited(6, graph))].concat())
}

fn model(graph: &[u8]) -> Vec<u8> {
    [integer(1, 10), delimited(7, graph)].concat()
}

fn read_in(folder: &Path, graph: &[u8]) -> Result<StateDict> {
    fs::write(folder.join("model.onnx"), model(graph))?;
    StateDict::read(folder.join("model.onnx"))
}

#[test]
fn real_files_give_their_expected_result() {
    frameworks::check_cases("onnx", 3);
}

#[test]
fn every_cut_before_the_end_of_the_graph_is_called_truncated() {
    let file = fs::read(data("formats/onnx-typed.onnx")).unwrap();
    // Only the version of the operators comes after the graph.
    for len in 1..file.len() - 6 {
        assert_fails(read(file[..len].into()), Format, "truncated");
    }
}

#[test]
fn no_mutant_panics() {
    frameworks::check_mutants("onnx");
}

#[test]
fn opening_steps_over_raw_and_typed_data() {
    const LEN: usize = 300_000;
    let numbers = || (0..LEN).map(|n| (n as i16).wrapping_mul(-7));
    let varints: Vec<_> = numbers().flat_map(|n| varint(i64::from(n).cast_unsigned())).collect();
    let graph = [
        tensor("raw", U8, &[LEN as u64], &delimited(RAW_DATA, [1; LEN])),
        tensor("floats", F32, &[LEN as u64], &delimited(FLOAT_DATA, vec![0; 4 * LEN])),
        tensor("integers", I16, &[LEN as u64], &delimited(INT32_DATA, varints)),
    ];
    let (checkpoint, reads) = counting_reads(model(&graph.concat()));
    assert!(reads.take().iter().sum::<usize>() < 32 << 10);
    let expected: Vec<_> = numbers().flat_map(i16::to_le_bytes).collect();
    assert_eq!(checkpoint.read("integers").unwrap().to_bytes().unwrap(), expected);
}

#[test]
fn numbers_need_not_be_packed_into_one_run() {
    let single_float = [&[(FLOAT_DATA << 3 | 5) as u8][..], &[5, 6, 7, 8]].concat();
    let graph = [
        tensor("floats", F32, &[2], &[delimited(FLOAT_DATA, [1, 2, 3, 4]), single_float].concat()),
        tensor(
            "integers",
            I16,
            &[3],
            &[integer(INT32_DATA, 300), delimited(INT32_DATA, [1, 2])].concat(),
        ),
    ];
    let state = read(model(&graph.concat())).unwrap();
    assert_eq!(state["floats"].to_bytes().unwrap(), [1, 2, 3, 4, 5, 6, 7, 8]);
    assert_eq!(state["integers"].to_bytes().unwrap(), [44, 1, 1, 0, 2, 0]);
}

#[test]
fn floats_of_four_bits_stay_packed() {
    let file = model(&tensor("w", F4, &[4], &delimited(INT32_DATA, [0x21, 0x43])));
    let tensor = Checkpoint::from_bytes(file).unwrap().read("w").unwrap();
    assert_eq!((tensor.dtype(), tensor.to_bytes().unwrap()), (DType::F4, vec![0x21, 0x43]));
}

#[test]
fn data_that_does_not_fit_its_shape_is_named_with_its_key() {
    let cases = [
        (F32, 2, delimited(RAW_DATA, [0; 4]), "needs 8 bytes, and has 4"),
        (F32, 2, Vec::new(), "needs 8 bytes, and has 0"),
        (I16, 3, delimited(INT32_DATA, [1, 2]), "cannot be its 3 numbers"),
        (I16, 2, delimited(INT32_DATA, [0x81, 1]), "fewer numbers than the 2"),
        (I16, 2, delimited(INT32_DATA, [1, 2, 3]), "more numbers than the 2"),
        (I16, 2, delimited(INT32_DATA, [0xff; 12]), "longer than ten bytes"),
        (F32, 1, integer(RAW_DATA, 0), "wrong type"),
    ];
    for (data_type, len, data, cause) in cases {
        let file = model(&tensor("w", data_type, &[len], &data));
        assert_fails(read(file.clone()), Format, cause);
        assert_fails(read(file), Format, "`w`: ");
    }
}

#[test]
fn constants_count_as_lost_weights_only_if_there_is_no_initialiser() {
    let node = [delimited(2, "c"), delimited(4, "Constant"), delimited(5, delimited(5, []))];
    let constant = delimited(1, node.concat());
    let counts = |graph: &[u8]| {
        let checkpoint = Checkpoint::from_bytes(model(graph)).unwrap();
        (checkpoint.skipped().count(), checkpoint.unreadable().count())
    };
    assert_eq!(counts(&constant), (1, 1));
    assert_eq!(counts(&[constant, tensor("w", U8, &[0], &[])].concat()), (1, 0));
}

#[test]
fn external_data_needs_the_models_path() {
    let checkpoint = Checkpoint::from_bytes(model(&external("w", "w.data", "0"))).unwrap();
    let cause = "tensor in the file `w.data`, which needs the model's path";
    assert_eq!(checkpoint.unreadable().collect::<Vec<_>>(), [("w", cause)]);
}

#[test]
fn external_data_is_read_from_the_models_folder_alone() {
    let outside = tempfile::tempdir().unwrap();
    let (folder, secret) = (outside.path().join("model"), outside.path().join("secret"));
    fs::create_dir_all(folder.join("sub")).unwrap();
    fs::write(folder.join("sub/data"), [1, 2, 3]).unwrap();
    fs::write(&secret, [9, 9]).unwrap();

    let graph = [external("a", "sub/data", "0"), external("b", "./sub/data", "1")].concat();
    let state = read_in(&folder, &graph).unwrap();
    assert_eq!([&state["a"], &state["b"]].map(|it| it.to_bytes().unwrap()), [[1, 2], [2, 3]]);

    let read = |location, offset| read_in(&folder, &external("w", location, offset));
    for location in ["../secret", "sub/../../secret", "..\\secret", secret.to_str().unwrap(), ""] {
        assert_fails(read(location, "0"), Format, "not a plain relative path");
    }
    assert_fails(read("absent", "0"), Io, "absent");
    assert_fails(read("sub/data", "2"), Format, "data: the file is truncated");
    assert_fails(read("sub/data", "18446744073709551615"), Format, "truncated");
    assert_fails(read("sub/data", "-1"), Format, "no number");
}

#[cfg(unix)]
#[test]
fn a_link_leads_out_of_the_folder_only_to_where_the_model_itself_lies() {
    use std::os::unix::fs::symlink;

    let cache = tempfile::tempdir().unwrap();
    let (folder, blobs) = (cache.path().join("snapshot"), cache.path().join("blobs"));
    [&folder, &blobs].into_iter().for_each(|folder| fs::create_dir(folder).unwrap());
    fs::write(blobs.join("1"), [1, 2]).unwrap();
    symlink("../blobs/1", folder.join("data")).unwrap();
    symlink("../blobs", folder.join("sub")).unwrap();
    assert_fails(read_in(&folder, &external("w", "sub/1", "0")), Format, "passes through a link");
    assert_fails(read_in(&folder, &external("w", "data", "0")), Format, "is a link to no file in");

    fs::rename(folder.join("model.onnx"), blobs.join("2")).unwrap();
    symlink("../blobs/2", folder.join("model.onnx")).unwrap();
    assert_eq!(
        StateDict::read(folder.join("model.onnx")).unwrap()["w"].to_bytes().unwrap(),
        [1, 2]
    );
}

#[test]
fn hostile_lengths_allocate_nothing() {
    capped(|| {
        let endless = [varint(RAW_DATA << 3 | 2), varint(u64::MAX)].concat();
        assert_refused(model(&tensor("w", U8, &[1], &endless)), Format, "truncated", 1);
        assert_refused(model(&tensor("w", I16, &[1 << 40], &[])), Format, "cannot be its", 1);
        assert_refused(model(&tensor("w", U8, &[u64::MAX], &[])), Format, "an axis of -1", 1);
        assert_refused(model(&tensor("w", U8, &[1 << 40; 2], &[])), Limit, "too large", 1);
        assert_refused(model(&tensor("w", U8, &[1; 100_000], &[])), Limit, "64 axes", 1);
    });
}

#[test]
fn hostile_graphs_cannot_nest_or_unfold_without_bound() {
    capped(|| {
        let deep = (0..2000).fold(Vec::new(), |graph, _| subgraph("y", &graph));
        assert_refused(model(&deep), Limit, "nested", 1);

        let long = "y".repeat(500_000);
        let repeated = tensor("w", U8, &[0], &[]).repeat(10_000);
        assert_refused(model(&subgraph(&long, &repeated)), Limit, "unfolds", 1024);
        let branches = subgraph("y", &[]).repeat(10_000);
        assert_refused(model(&subgraph(&long, &branches)), Limit, "unfolds", 1024);
    });
}
