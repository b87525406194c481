//! One rank's file of a distributed checkpoint does not pass for a whole one.

use std::fs;

use paramtree::ErrorKind::Format;
use paramtree::{Checkpoint, StateDict};
use tempfile::tempdir;

use crate::build::{tensor, torch};
use crate::{assert_fails, data};

const CAUSE: &str = "distributed checkpoint";

#[test]
fn a_ranks_file_is_refused_by_path_in_memory_and_alone_in_a_folder() {
    let parts = fs::read_dir(data("distributed/safetensors")).unwrap().map(|it| it.unwrap().path());
    let others = ["distributed/__0_0.distcp", "reported/dcp-folder/__0_0.distcp"].map(data);
    for path in parts.chain(others) {
        assert_fails(Checkpoint::open(&path), Format, CAUSE);
        assert_fails(Checkpoint::from_bytes(fs::read(&path).unwrap()), Format, CAUSE);
        let folder = tempdir().unwrap();
        fs::copy(&path, folder.path().join(path.file_name().unwrap())).unwrap();
        assert_fails(Checkpoint::open(&folder), Format, CAUSE);
    }
    assert_fails(Checkpoint::open(data("reported/dcp-folder/.metadata")), Format, CAUSE);
}

#[test]
fn one_of_the_name_and_the_content_is_enough_to_tell() {
    let folder = tempdir().unwrap();
    let (one_tensor, renamed) =
        (folder.path().join("__1_0.distcp"), folder.path().join("model.bin"));
    fs::write(&one_tensor, torch(&tensor("0", 0, &[16], &[1]))).unwrap();
    assert_fails(Checkpoint::open(one_tensor), Format, CAUSE);

    let second = "distributed/safetensors/shard-00002-model-00001-of-00001.safetensors";
    fs::copy(data(second), &renamed).unwrap();
    assert_fails(Checkpoint::open(renamed), Format, CAUSE);
    // Without zip64's records.
    let archives = torch(&tensor("0", 0, &[16], &[1])).repeat(2);
    assert_fails(Checkpoint::from_bytes(archives), Format, "several zip archives");
}

#[test]
fn whole_tensors_from_the_same_writer_can_be_converted_and_read() {
    let folder = tempdir().unwrap();
    let copy = folder.path().join("copy.safetensors");
    paramtree::convert(data("unusual/dcp-whole"), &copy).unwrap();
    assert_eq!(StateDict::read(copy).unwrap()["weight"].shape(), [2, 2]);
}
