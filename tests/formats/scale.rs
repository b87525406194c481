//! Opening takes work in proportion to the number of tensors, and reads none of their data.

use std::fs::File;
use std::io::{Seek, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use paramtree::{Checkpoint, StateDict};

use crate::build::*;
use crate::heap::allocated;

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

/// The hole takes no room where the file system has sparse files.
#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "may write 5 GiB")]
fn offsets_past_4_gib_are_exact() {
    const HOLE: u64 = 5 << 30;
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
