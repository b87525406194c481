//! One checkpoint inside a tar or zip archive, or inside gzip.

use std::fs;

use paramtree::ErrorKind::{Format, Limit};
use paramtree::{Checkpoint, DeviceResident, StateDict, Tensor};
use tar::EntryType;

use crate::build::*;
use crate::capped::capped;
use crate::conformance::{self, cases};
use crate::hostile::assert_refused;
use crate::{assert_fails, data, read};

fn model() -> Vec<u8> {
    torch(&dict([(string("w"), tensor("0", 2, &[3], &[1]))]))
}

/// The same files as a tar archive, a stored zip archive and a deflated one.
fn archives(files: &[(&str, &[u8])]) -> [Vec<u8>; 3] {
    let zipped = |member: fn(&str, &[u8]) -> Member| {
        zip(&Vec::from_iter(files.iter().map(|(name, data)| member(name, data))))
    };
    [tar(files), zipped(stored), zipped(deflated)]
}

#[test]
fn every_kind_of_file_reads_the_same_inside_each_archive() {
    for (path, expected) in cases() {
        // These two are wrapped twice already.
        if path.extension().is_some_and(|it| it == "gz") || Checkpoint::open(&path).is_err() {
            continue;
        }
        let Ok(file) = fs::read(&path) else { continue };
        println!("{}", path.display());
        let mut wrapped = vec![gzip(&file)];
        // A zip archive that holds an array is NumPy's, whatever the array's name.
        let count = if file.starts_with(b"\x93NUMPY") { 1 } else { 3 };
        let files = [("config.json", &b"{}"[..]), ("run/weights.bin", &file)];
        wrapped.extend(archives(&files).into_iter().take(count));
        for file in wrapped {
            conformance::check(Checkpoint::from_bytes(file), &expected, "");
        }
    }
}

#[test]
fn weights_come_before_training_state_which_is_named() {
    let others = ["policy.optimizer.pth", "pytorch_variables.pth", "vocab.pkl"];
    let model = model();
    let mut files = Vec::from_iter(others.map(|name| (name, &b"?"[..])));
    files.extend([("._policy.pth", &b"?"[..]), ("policy.pth", &model), ("data", b"{}")]);
    for file in archives(&files) {
        let checkpoint = Checkpoint::from_bytes(file).unwrap();
        assert_eq!(checkpoint.read("w").unwrap().to_bytes().unwrap(), [2, 3, 4]);
        let mut named: Vec<_> = checkpoint.unreadable().map(|(key, _)| key).collect();
        named.sort_unstable();
        assert_eq!(named, others);
    }
}

#[test]
fn an_archive_that_is_not_one_checkpoint_is_refused_for_its_cause() {
    let model = model();
    for (other, cause) in [
        ("ema.safetensors", "several checkpoints; unpack it and open one: `common.pt`, `ema"),
        ("weights/__0_0.distcp", "distributed checkpoint"),
        ("weights/embed/.zarray", "Zarr"),
        ("model/archive_format", "`torch.export`"),
        ("sys_info", "first PyTorch releases"),
    ] {
        for file in archives(&[("common.pt", &model), (other, b"?")]) {
            assert_fails(read(file), Format, cause);
        }
    }
    for file in archives(&[("notes.txt", b"?")]) {
        assert_fails(read(file), Format, "like a checkpoint (its first file is `notes.txt`)");
    }
    let unzipped = tar(&[("a/data.pkl", &pickle(b"}")), ("a/data/0", b"?")]);
    assert_fails(read(unzipped), Format, "unzipped `torch.save`");
}

#[test]
fn a_member_cannot_reach_the_bytes_that_follow_it() {
    let cut = npy("|u1", "4,", &[1, 2]);
    assert_fails(read(tar(&[("w.npy", &cut)])), Format, "`w.npy`: the array is truncated");
}

#[test]
fn each_damaged_archive_names_its_fault() {
    let (model, whole) = (model(), tar(&[("a.txt", b"?"), ("m.pt", &model())]));
    let mut renamed = whole.clone();
    renamed[1024] = b'x';
    let mut changed = gzip(&model);
    *changed.iter_mut().nth_back(5).unwrap() ^= 1;
    for (file, part) in [
        (whole[..1100].into(), "tar archive is truncated"),
        (whole[..1600].into(), "the file is truncated"),
        (renamed, "checksum"),
        (tar_header("m.pt", EntryType::Symlink, 0), "no file named like a checkpoint"),
        (changed, "damaged"),
        (zip(&[Member { crc: 1, ..deflated("m.pt", &model) }]), "`m.pt`: it is damaged: its CRC"),
    ] {
        assert_fails(read(file), Format, part);
    }
}

#[test]
fn a_folder_gives_an_archive_only_if_it_has_no_other_checkpoint() {
    let folder = tempfile::tempdir().unwrap();
    fs::copy(data("reported/pt-in-tar.nemo"), folder.path().join("asr.nemo")).unwrap();
    assert_eq!(StateDict::read(&folder).unwrap().len(), 6);
    vec![Tensor::<f32>::zeros(vec![1]).unwrap()].save(folder.path().join("own.pt")).unwrap();
    assert_eq!(StateDict::read(&folder).unwrap().len(), 1);
}

#[test]
fn hostile_archives_cannot_nest_without_bound() {
    capped(|| {
        let three = gzip(&tar(&[("m.keras", &zip(&[stored("m.pt", &model())]))]));
        assert_eq!(read(three.clone()).unwrap().len(), 1);
        assert_refused(gzip(&three), Limit, "nested more than 3 levels", 4);
    });
}

#[test]
fn hostile_compression_cannot_fill_memory() {
    capped(|| {
        let zeros = repeated("m.pt", b"", &[0; 1 << 20], 1 << 10, b"");
        assert_refused(zip(&[zeros]), Limit, "inflates past", 1);
        // The layers share one limit, of which the outer one leaves little.
        let inner = repeated("m.pt", &gzip(&[0; 1 << 20]).repeat(1 << 10), &[0; 1 << 20], 135, b"");
        let opened = Checkpoint::from_bytes(zip(&[inner]));
        assert_fails(opened, Limit, "`m.pt`: it inflates past");
    });
}

#[test]
fn compression_does_not_raise_the_limit_on_reading() {
    let file = gzip(&npy("|u1", "1000000,", &[0; 1_000_000]));
    let limit = (4 << 30) + 64 * file.len() as u64;
    assert_eq!(Checkpoint::from_bytes(file).unwrap().limit(), limit);
}

#[test]
fn hostile_lengths_in_a_tar_archive_are_not_believed() {
    capped(|| {
        for kind in [EntryType::Regular, EntryType::GNULongName, EntryType::XHeader] {
            for len in [1 << 40, i64::MAX as u64, u64::MAX] {
                assert_refused(tar_header("m.pt", kind, len), Format, "truncated", 1);
            }
        }
    });
}

#[test]
fn gzip_may_be_several_streams_and_padded() {
    let model = model();
    let (front, back) = model.split_at(100);
    assert_eq!(read([gzip(front), gzip(back), vec![0; 512]].concat()).unwrap().len(), 1);
}
