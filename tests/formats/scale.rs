//! Opening takes work in proportion to the number of tensors, and reads none of their data.

use std::fs::File;
use std::io::{Seek, Write};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use paramtree::{Checkpoint, Source, StateDict};

use crate::build::*;
use crate::heap::allocated;

const HOLE: u64 = 5 << 30;

/// Bytes that count how often they are read.
struct Counted(Vec<u8>, Arc<AtomicUsize>);

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        self.1.fetch_add(1, Relaxed);
        &self.0
    }
}

fn state_dict(tensors: usize) -> Vec<u8> {
    dict((0..tensors).map(|n| (string(&format!("h.{n}.w")), tensor(&n.to_string(), 0, &[4], &[1]))))
}

fn zipped(tensors: usize) -> Vec<u8> {
    let mut members = vec![stored("a/data.pkl", &pickle(&state_dict(tensors)))];
    members.extend((0..tensors).map(|n| stored(&format!("a/data/{n}"), &[0; 16])));
    zip(&members)
}

fn unzipped(tensors: usize) -> Vec<u8> {
    let keys: Vec<_> = (0..tensors).map(|n| n.to_string()).collect();
    let storages = [&16_u64.to_le_bytes()[..], &[0; 16]].concat().repeat(tensors);
    legacy(&state_dict(tensors), &Vec::from_iter(keys.iter().map(String::as_str)), &storages)
}

#[test]
fn ten_times_the_tensors_take_about_ten_times_the_work() {
    for make in [zipped, unzipped] {
        let [few, many] = [1000, 10_000].map(|tensors| {
            let reads = Arc::new(AtomicUsize::new(0));
            let file = Counted(make(tensors), reads.clone());
            let (checkpoint, bytes) = allocated(|| Checkpoint::from_bytes(file).unwrap());
            assert_eq!(StateDict::scan(&checkpoint).unwrap().len(), tensors);
            assert!(reads.load(Relaxed) < tensors + 20, "{reads:?} reads");
            bytes
        });
        // Vectors double, so the ratio is not exact.
        assert!(many < 25 * few, "allocated {few} and then {many} bytes");
    }
}

/// The checksum of `data` and then `zeros` zeros, a whole number of MiB.
fn crc_with_zeros(data: &[u8], zeros: u64) -> u32 {
    let (mut whole, mut mib) = (crc32fast::Hasher::new(), crc32fast::Hasher::new());
    whole.update(data);
    mib.update(&vec![0; 1 << 20]);
    (0..zeros >> 20).for_each(|_| whole.combine(&mib));
    whole.finalize()
}

/// An archive with zip64's records, whose first member ends in a hole.
fn write_zip64(path: &Path, members: &[(&str, &[u8])]) {
    let (mut file, mut directory) = (File::create(path).unwrap(), Vec::new());
    for &(name, data) in members {
        let hole = if name == members[0].0 { HOLE } else { 0 };
        let (len, offset) = (data.len() as u64 + hole, file.stream_position().unwrap());
        // Every size and offset is left to the extra field.
        let fields = [
            [45, 0, 0, 0, 0].map(u16::to_le_bytes).as_flattened(),
            [crc_with_zeros(data, hole), u32::MAX, u32::MAX].map(u32::to_le_bytes).as_flattened(),
            [name.len() as u16, 28].map(u16::to_le_bytes).as_flattened(),
        ]
        .concat();
        let sizes = [len, len, offset].map(u64::to_le_bytes);
        let named = [name.as_bytes(), b"\x01\0\x18\0", sizes.as_flattened()].concat();
        directory.extend([b"PK\x01\x02\x2d\0", &fields[..], &[0; 10], &[0xff; 4], &named].concat());
        file.write_all(&[b"PK\x03\x04", &fields[..], &named, data].concat()).unwrap();
        file.seek_relative(hole as i64).unwrap();
    }
    let (start, len) = (file.stream_position().unwrap(), directory.len() as u64);
    let count = members.len() as u64;
    let end = [
        &b"PK\x06\x06\x2c\0\0\0\0\0\0\0\x2d\0\x2d\0"[..],
        [0, count, count, len, start].map(u64::to_le_bytes).as_flattened(),
        b"PK\x06\x07\0\0\0\0",
        &(start + len).to_le_bytes(),
        b"\x01\0\0\0PK\x05\x06\0\0\0\0",
        &[0xff; 12],
        &[0; 2],
    ]
    .concat();
    file.write_all(&[directory, end].concat()).unwrap();
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "may write 10 GiB")]
fn zip_members_past_4_gib_are_exact() {
    let folder = tempfile::tempdir().unwrap();
    let (npz, pt) = (folder.path().join("big.npz"), folder.path().join("big.pt"));
    let arrays = [npy("|u1", &format!("{HOLE},"), &[]), npy("|u1", "3,", &[1, 2, 3])];
    write_zip64(&npz, &[("big.npy", &arrays[0]), ("last.npy", &arrays[1])]);
    let views =
        [("big", tensor("0", 0, &[HOLE as i64], &[1])), ("last", tensor("1", 0, &[3], &[1]))];
    let program = pickle(&dict(views.map(|(key, view)| (string(key), view))));
    write_zip64(&pt, &[("a/data/0", &[]), ("a/data/1", &[1, 2, 3]), ("a/data.pkl", &program)]);

    for path in [npz, pt] {
        let checkpoint = Checkpoint::open(path).unwrap();
        assert_eq!(StateDict::scan(&checkpoint).unwrap()["big"].shape(), [HOLE as usize]);
        assert_eq!(checkpoint.read("last").unwrap().to_bytes().unwrap(), [1, 2, 3]);
        let end = checkpoint.read(Source::key("big").slice(0, HOLE as usize - 64..)).unwrap();
        assert_eq!(end.to_bytes().unwrap(), [0; 64]);
    }
}

/// The hole takes no room where the file system has sparse files.
#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "may write 5 GiB")]
fn offsets_past_4_gib_are_exact() {
    let header = format!(
        r#"{{"big":{{"dtype":"U8","shape":[{HOLE}],"data_offsets":[0,{HOLE}]}},
            "last":{{"dtype":"U8","shape":[3],"data_offsets":[{HOLE},{}]}}}}"#,
        HOLE + 3
    );
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("big.safetensors");
    let mut file = File::create(&path).unwrap();
    file.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()).unwrap();
    file.seek_relative(HOLE as i64).unwrap();
    file.write_all(&[1, 2, 3]).unwrap();

    let (state, bytes) = allocated(|| StateDict::scan(&path).unwrap());
    assert_eq!(state["big"].shape(), [HOLE as usize]);
    assert!(bytes < 1 << 20, "allocated {bytes} bytes");
    assert_eq!(
        Checkpoint::open(&path).unwrap().read("last").unwrap().to_bytes().unwrap(),
        [1, 2, 3]
    );
}
