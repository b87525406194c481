//! Checkpoints that ranks wrote. One rank's file does not pass for a whole one.

use std::fs;

use paramtree::ErrorKind::Format;
use paramtree::ndarray::{Array2, s};
use paramtree::{AnyTensor, Checkpoint, DeviceResident, Result, Save, StateDict};
use serde_json::json;
use tempfile::tempdir;

use crate::build::{tensor, torch};
use crate::{assert_fails, data};

const CAUSE: &str = "distributed checkpoint";

#[test]
fn a_ranks_file_is_refused_by_path_and_in_memory() {
    let parts = fs::read_dir(data("formats/dcp-safetensors")).unwrap().map(|it| it.unwrap().path());
    let others = ["formats/dcp-sharded/__0_0.distcp", "reported/dcp-folder/__0_0.distcp"].map(data);
    for path in parts.chain(others) {
        assert_fails(Checkpoint::open(&path), Format, CAUSE);
        assert_fails(Checkpoint::from_bytes(fs::read(&path).unwrap()), Format, CAUSE);
    }
}

#[test]
fn one_of_the_name_and_the_content_is_enough_to_tell() {
    let folder = tempdir().unwrap();
    let (one_tensor, renamed) =
        (folder.path().join("__1_0.distcp"), folder.path().join("model.bin"));
    fs::write(&one_tensor, torch(&tensor("0", 0, &[16], &[1]))).unwrap();
    assert_fails(Checkpoint::open(one_tensor), Format, CAUSE);

    let second = "formats/dcp-safetensors/shard-00002-model-00001-of-00001.safetensors";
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

/// A folder with one rank's file for each box of a 4 × 6 matrix. The last box is off by `error`.
fn boxes(corners: &[[usize; 4]], error: f32) -> Result<(Array2<f32>, tempfile::TempDir)> {
    let (whole, folder) =
        (Array2::from_shape_fn((4, 6), |(row, column)| (row * 6 + column) as f32), tempdir()?);
    for (rank, &[top, bottom, left, right]) in (1..).zip(corners) {
        let part = &whole.slice(s![top..bottom, left..right])
            + if rank == corners.len() { error } else { 0.0 };
        let (path, mut bytes) = (
            folder.path().join(format!("shard-{rank:05}-model-00001-of-00001.safetensors")),
            Vec::new(),
        );
        let places = format!(r#"{{"w": {{"saved_offsets": [{top}, {left}]}}}}"#);
        StateDict::from_iter([("w", part)])
            .save_to(&mut bytes, Save::new(&path).metadata("DCP_SHARDING_INFO", places))?;
        // As PyTorch would write it.
        let at = bytes.windows(9).position(|it| it == b"paramtree").unwrap();
        bytes[at] = b'_';
        fs::write(path, bytes)?;
    }
    Ok((whole, folder))
}

fn open(folder: impl AsRef<std::path::Path>, ranks: usize) -> Result<Checkpoint> {
    Checkpoint::options().ranks(ranks).open(folder)
}

#[test]
fn a_set_that_may_have_lost_its_last_files_opens_only_with_its_number_of_ranks() -> Result<()> {
    let (whole, folder) = boxes(&[[0, 4, 0, 2], [0, 4, 2, 4], [0, 4, 4, 6]], 0.0)?;
    assert_fails(Checkpoint::open(&folder), Format, "`--ranks N`");
    assert_fails(open(&folder, 2), Format, "3 ranks wrote it");
    assert_eq!(open(&folder, 3)?.read("w")?, AnyTensor::from(whole));
    for lost in [3, 2] {
        fs::remove_file(
            folder.path().join(format!("shard-{lost:05}-model-00001-of-00001.safetensors")),
        )?;
        assert_fails(Checkpoint::open(&folder), Format, "may be missing");
        assert_fails(open(&folder, 3), Format, &format!("`shard-{lost:05}-*`"));
    }

    let (whole, folder) = boxes(&[[0, 3, 0, 6], [3, 4, 0, 6]], 0.0)?;
    assert_eq!(Checkpoint::open(&folder)?.read("w")?, AnyTensor::from(whole));
    Ok(())
}

#[test]
fn no_file_of_a_rank_that_has_several_may_be_lost() -> Result<()> {
    let folder = tempdir()?;
    let path = |rank: usize, number: usize| {
        folder.path().join(format!("shard-{rank:05}-model-{number:05}-of-00003.safetensors"))
    };
    // The first two files of each rank have one byte of a tensor. One rank has a third, of a whole one.
    let files = [(1, 1), (1, 2), (2, 1), (2, 2), (3, 1), (3, 2), (2, 3)];
    for (rank, number) in files {
        let offset = if number == 3 { 0 } else { rank - 1 };
        let places = json!({number.to_string(): {"saved_offsets": [offset]}}).to_string();
        let tensor = json!({"dtype": "U8", "shape": [1], "data_offsets": [0, 1]});
        let header =
            json!({"__metadata__": {"DCP_SHARDING_INFO": places}, number.to_string(): tensor});
        let header = header.to_string().into_bytes();
        fs::write(
            path(rank, number),
            [&(header.len() as u64).to_le_bytes(), &*header, &[7]].concat(),
        )?;
    }
    let whole = StateDict::read(open(&folder, 3)?)?;
    assert_eq!(["1", "2", "3"].map(|key| whole[key].len()), [3, 3, 1]);
    for lost in files.map(|(rank, number)| path(rank, number)) {
        let bytes = fs::read(&lost)?;
        fs::remove_file(&lost)?;
        assert_fails(open(&folder, 3), Format, "is missing");
        fs::write(lost, bytes)?;
    }
    // What the first rank has left does not pass for whole tensors.
    fs::remove_file(path(2, 2)).and(fs::remove_file(path(3, 2)))?;
    assert_fails(open(&folder, 3), Format, "is missing");
    Ok(())
}

#[test]
fn boxes_of_any_layout_are_joined_and_gaps_and_disagreements_are_errors() -> Result<()> {
    let pinwheel = [[0, 1, 0, 4], [0, 3, 4, 6], [3, 4, 2, 6], [1, 4, 0, 2], [1, 3, 2, 4]];
    let overlapping = [[0, 3, 0, 6], [2, 4, 0, 6], [0, 4, 1, 2]];
    for corners in [&pinwheel[..], &overlapping] {
        let (whole, folder) = boxes(corners, 0.0)?;
        assert_eq!(StateDict::read(open(&folder, corners.len())?)?["w"], AnyTensor::from(whole));
    }
    assert_fails(open(&boxes(&pinwheel[..4], 0.0)?.1, 4), Format, "`w`: a rank's part is missing");
    assert_fails(open(&boxes(&overlapping, 1.0)?.1, 3), Format, "overlap, and disagree");
    Ok(())
}

#[test]
fn a_groups_files_open_and_none_may_be_lost() -> Result<()> {
    let fixture = data("fixtures/ranks");
    let dict = StateDict::read(&fixture)?;
    assert_eq!((dict["momentum.hidden"].shape(), dict.value("step")?), (&[10, 6][..], Some(20)));
    let files: Vec<_> = fs::read_dir(&fixture)?.map(|it| it.unwrap().file_name()).collect();
    for lost in &files {
        let folder = tempdir()?;
        for name in files.iter().filter(|name| *name != lost) {
            fs::copy(fixture.join(name), folder.path().join(name))?;
        }
        assert!(Checkpoint::open(&folder).unwrap_err().to_string().contains("missing"));
        if lost != "paramtree.ranks.json" {
            assert_fails(Checkpoint::open(fixture.join(lost)), Format, CAUSE);
        }
    }
    Ok(())
}

#[test]
fn no_damage_to_the_index_is_a_panic() -> Result<()> {
    let (from, folder) = (data("reported/dcp-folder"), tempdir()?);
    fs::copy(from.join("__0_0.distcp"), folder.path().join("__0_0.distcp"))?;
    let (index, mut refused) = (fs::read(from.join(".metadata"))?, 0);
    for (at, byte) in (0..index.len()).flat_map(|at| [(at, 0xff), (at, index[at] ^ 1)]) {
        let _ = fs::remove_file(folder.path().join(".metadata"));
        fs::write(
            folder.path().join(".metadata"),
            [&index[..at], &[byte], &index[at + 1..]].concat(),
        )?;
        refused += usize::from(StateDict::read(&folder).is_err());
    }
    assert!(refused > index.len());
    Ok(())
}
